"""Merged categories, bands, `from`, and a site's own names and spellings, compared with pandas."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import DataWarning, Job, RaCO, Run, UserError, fit
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.records.encoding import ParsedTable, encode
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.snapshots import Snapshots
from flower_raco.core.spec.parsing import example_cells
from flower_raco.job.planning import make_plan

from helpers import COLUMNS, DeployedGrid, edit, job, make_sites, table

BY_AGE = {"kind": "demographic_parity", "by": "band", "bound": 0.1}
RECODED = {
    "classes": {"no": ["low", "mid"], "yes": "high"},
    "columns": COLUMNS
    | {
        "region": {"categories": {"north": ["north"], "elsewhere": "*"}},
        "band": {"from": "age", "bands": {"young": 0, "old": 50}, "feature": False},
    },
}
STEPS = {"steps": 3}


def test_a_recoding_job_trains_as_one_on_a_table_recoded_by_hand(tmp_path):
    raw = table(3000, classes=3)
    by_hand = raw.assign(
        y=raw["y"].eq("high").map({True: "yes", False: "no"}),
        region=raw["region"].where(raw["region"] == "north", "elsewhere"),
        band=pd.cut(raw["age"], [0, 50, 99], right=False, labels=["young", "old"]),
    )
    columns = COLUMNS | {
        "region": {"categories": ["north", "elsewhere"]},
        "band": {"categories": ["young", "old"], "feature": False},
    }
    plain = fit(job(BY_AGE, data={"columns": columns}, strategy=STEPS), by_hand, seed=0)
    fit(job(BY_AGE, data=RECODED, strategy=STEPS), raw, seed=0, out=tmp_path / "run")
    run = Run.load(tmp_path / "run")
    np.testing.assert_array_equal(run.parameters, plain.parameters)
    pd.testing.assert_frame_equal(run.predict(raw.drop(columns="y")), plain.predict(by_hand))
    assert run.evaluate(raw) == plain.evaluate(by_hand)
    swapped = RECODED | {"classes": {"no": ["low"], "yes": ["mid", "high"]}}
    with pytest.raises(UserError, match=r"data\.classes was"):
        fit(job(data=swapped), raw, start=run)


@pytest.mark.parametrize(
    ("entry", "cells", "expected"),
    [
        (
            {"categories": {"a": ["x", 1], "b": ["y"]}},
            [" X", "1.0", "y", "a", "?"],
            [0, 0, 1, 2, 2],
        ),
        ({"categories": {"a": ["x", "X"], "b": "*"}}, ["x.", "z", 5, "NA", None], [0, 1, 1, 2, 2]),
        ({"categories": {"a": ["?"], "b": ["*", "x"]}}, ["?", "x", "y", ""], [0, 1, 1, 2]),
        ({"categories": {"only": "*"}}, ["x", ""], [0, 1]),
        ({"categories": [1824, "25_34"]}, ["18_24", "25_34", "2534"], [2, 1, 2]),
        ({"bands": [25, 60]}, [-1e9, "24.9", 25, "(60)", 60.0, "x", None], [0, 0, 1, 0, 2, 3, 3]),
        ({"bands": {"young": 0, "old": 65}}, [-1, 0, "inf"], [2, 0, 1]),
    ],
)
def test_each_cell_goes_where_its_rule_says(entry, cells, expected):
    asked = job(data={"columns": {"x": entry}})
    column, plan = asked.data.columns["x"], make_plan(asked, 1)

    def codes(cells):
        rows = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
        return ParsedTable(rows, asked.data).column("x").tolist()

    assert codes(cells) == expected
    assert codes(example_cells(column.categories)) == list(range(len(column.categories)))
    for copy in (
        Plan.model_validate_json(plan.model_dump_json()),
        pickle.loads(pickle.dumps(plan)),
    ):
        assert (copy.data, copy.digest) == (plan.data, plan.digest)


def test_a_label_is_cut_into_bands(tmp_path):
    columns = {name: COLUMNS[name] for name in ("age", "sex")}
    data = {"label": "score", "bands": {"low": -np.inf, "high": 0.5}, "columns": columns}
    asked = Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}).replace(
        model={"kind": "additive"}
    )
    (tmp_path / "job.toml").write_text(asked.to_toml())
    loaded, rows = Job.load(tmp_path / "job.toml"), table(200)
    assert (loaded.data, list(loaded.data.classes)) == (asked.data, ["low", "high"])
    np.testing.assert_array_equal(encode(rows, loaded.data).labels, rows["score"] >= 0.5)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"classes": {"no": ["a"], "yes": ["a"]}}, "'a' is listed twice"),
        ({"classes": {"no": "*", "yes": "*"}}, "listed twice"),
        ({"classes": {"no": [], "yes": "a"}}, "has no values"),
        ({"classes": {"no": [["a"]], "yes": "b"}}, "text or a finite number"),
        ({"bands": [1]}, "take out `classes`"),
        ({"columns": {"x": {"bands": [60, 25]}}}, "rising order"),
        ({"columns": {"x": {"bands": {"young": [0, 25]}}}}, "the number at which each band starts"),
        ({"columns": {"x": {"bands": []}}}, "the number at which each band starts"),
        ({"columns": {"x": {"bands": [1], "min": 0, "max": 2}}}, "add an entry with `from`"),
        ({"columns": {"x": {"from": "y", "bands": [1]}}}, "which is the label"),
        ({"columns": {"x": {"form": "z", "bands": [1]}}}, "did you mean 'from'"),
    ],
)
def test_a_faulty_recoding_is_named(data, words):
    with pytest.raises(UserError, match=words):
        job(data=data)


def test_the_owner_is_told_of_cells_that_a_recoding_misses():
    rows = table(300, classes=3)
    misspelt = job(data={"classes": {"no": "*", "yes": ["hihg"]}}, strategy=STEPS)
    with pytest.warns(DataWarning, match="no cell of 'y' is 'yes' .* takes all the rest"):
        fit(misspelt, rows)
    banded = job(classes=3, data={"columns": {"score": {"bands": [0.5]}}})
    with pytest.raises(UserError, match='set decimal = ","'):
        fit(banded, rows.assign(score=rows["score"].astype(str).str.replace(".", ",")))


OWN = """[columns]
age = "Alter"
id = "Nummer"
y = { from = "Befund", spellings = { yes = ["ja", "J"], no = ["nein"] } }
SCORE = { spellings = { NA = [-999], "0.5" = ["halb"] } }
"""


def test_a_site_maps_its_own_names_and_spellings(cli, tmp_path):
    rows = table(1500).assign(id=np.arange(1500) // 2)
    rows.loc[:1, "score"] = np.nan, 0.5
    own = rows.assign(y=rows["y"].map({"yes": "JA", "no": "nein"}))
    own["score"] = ["-999", "halb", *rows["score"][2:].astype(str).str.replace(".", ",")]
    own = own.rename(columns={"age": "Alter", "y": "Befund", "id": "Nummer"})
    paths = make_sites(tmp_path, {"a": own}, person="Nummer")
    edit(paths["a"], "[columns]", OWN)
    edit(paths["a"], 'decimal = "."', 'decimal = ","')
    asked = job(data={"person": "id"}, strategy=STEPS, federation={"sites": 1})
    store, plan = Snapshots(SiteFile.load(paths["a"])), make_plan(asked, 1)
    store.prepare("training", plan)
    read, expected = store.records("training", plan, "training"), encode(rows, asked.data)
    np.testing.assert_equal(read.arrays, expected.arrays)

    Path("job.toml").write_text(asked.to_toml())
    checked = cli("site", "check", "job.toml", "--site", paths["a"])
    assert (checked.status, "warning" in checked.out) == (0, False)
    RaCO.from_job(asked).start(DeployedGrid(paths), out="run")
    rows.to_csv("clean.csv", index=False)
    for command in (["predict"], ["evaluate", "--json"]):
        at_site = cli(*command, "run", "a/data.csv", "--site", paths["a"])
        assert (at_site.status, at_site.out) == (0, cli(*command, "run", "clean.csv").out)


def test_an_entry_takes_over_no_other_column():
    budget = {"epsilon": 1.0, "delta": 1e-5}
    columns = {
        "T": "Temp",
        "U": {"spellings": {"NA": [5]}},
        "sex": {"from": "SEX", "spellings": {"M": [1]}},
    }
    site = SiteFile(name="a", data="a.csv", budget=budget, columns=columns)
    own = pd.DataFrame({"Temp": [37], "t": [5], "'a": [1], "a": [2]})
    assert site.read(own, ["T", "t", "A"]).iloc[0].tolist() == [37, 5, 2]
    own = pd.DataFrame({"U": [5], "u": [5], "SEX": [1]})
    assert site.read(own, ["U", "u", "Sex"]).iloc[0].tolist() == ["NA", 5, "M"]


def test_no_name_leads_round_the_sites_own_person(tmp_path):
    paths = make_sites(tmp_path, {"a": table(50).assign(id=1, visit=range(50))}, person="id")
    edit(paths["a"], "[columns]", '[columns]\nid = "visit"\n')
    with pytest.raises(UserError, match="person"):
        RaCO.from_job(job(data={"person": "id"}, federation={"sites": 1})).start(
            DeployedGrid(paths)
        )
