"""Simulated sites read site files as real sites do, and leave those sites' own files alone."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flower_raco import DataWarning, Run, UserError, describe, fit, frontier, synthesize, tune

from helpers import COLUMNS, PARITY, edit, job, make_sites, quick_job, stop_after, table
from simulated import simulated_tables

DATA = {"columns": COLUMNS | {"seen": {"min": "2020-01-01", "max": "2020-12-31"}}}
JOB = job(PARITY, data=DATA, strategy={"steps": 2})
GERMAN = """
separator = ";"
header_row = 2
encoding = "cp1252"
decimal = ","
date_format = "%d.%m.%Y"
[columns]
score = "Größe"
age = { from = "Alter", spellings = { NA = [-9] } }
sex = { spellings = { F = ["w"], M = ["männlich"] } }
y = { from = "Ziel", spellings = { yes = [1], no = [2] } }
"""


def clean(seed):
    rows = table(200, seed).assign(seen=pd.date_range("2020-01-01", periods=200))
    return rows.assign(age=rows["age"].mask(rows.index % 9 == 0))


def write_german(rows, path):
    own = rows.fillna({"age": -9}).replace({"F": "w", "M": "männlich", "yes": "1", "no": "2"})
    own = own.rename(columns={"score": "Größe", "age": "Alter", "y": "Ziel"})
    text = own.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    Path(path).write_bytes(f"Auszug\n{text}".encode("cp1252"))


def site(name, data="data.csv", settings="", folder=None):
    path = Path(folder or name, "site.toml")
    path.parent.mkdir(exist_ok=True)
    budget = "budget = { epsilon = 0.01, delta = 1e-6 }"
    path.write_text(f'name = "{name}"\ndata = "{data}"\n{budget}\n{settings}')
    return path


NORTH, SOUTH = Path("north/site.toml"), Path("south/site.toml")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Write a German site with a held-out table, a plain site, and each table in clean form."""
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB.to_toml())
    for seed, name in enumerate(["north", "south", "test"]):
        clean(seed).to_csv(f"{name}.csv", index=False)
    site("north", settings=f'held_out = "test.csv"{GERMAN}')
    site("south", "../south.csv")
    write_german(clean(0), "north/data.csv")
    write_german(clean(2), "north/test.csv")


def assert_same_model(one, other):
    np.testing.assert_array_equal(one.parameters, other.parameters)
    assert one.report["site_names"] == other.report["site_names"]


@pytest.mark.filterwarnings("error::flower_raco.DataWarning")
@pytest.mark.integration
def test_train_and_its_test_file_give_what_clean_tables_give(cli):
    def trained(out, *data):
        shown = cli("train", "job.toml", *data, "--seed", 0, "--out", out)
        assert shown.status == 0, shown.err
        return Run.load(out), shown.out.rpartition("test.csv")[2]

    expected, metrics = trained("clean", "north.csv", "south.csv", "--test", "test.csv")
    assert "(200 records)" in metrics
    for out, south, test in (("a", SOUTH, NORTH), ("b", "south.csv", "north/test.csv")):
        run, shown = trained(out, NORTH, south, "--test", test)
        assert_same_model(run, expected)
        assert shown.split() == metrics.split()
    evaluated = cli("evaluate", "a", NORTH, SOUTH, "--json").out
    assert json.loads(evaluated) == expected.evaluate(["test.csv", "south.csv"])
    assert "as --site" in cli("predict", "a", NORTH).err


@pytest.mark.parametrize(
    "result",
    [
        lambda data: fit(JOB, data[0], split=3, seed=0).parameters,
        lambda data: frontier(JOB, data, [0.1], seed=0).parameters,
        lambda data: tune(JOB, data, {"strategy.steps": [1, 2]}, seed=0).parameters,
        lambda data: describe(JOB, data, seed=0).table.to_csv(),
        lambda data: synthesize(JOB, data, rows=20, seed=0).table.to_csv(),
    ],
    ids=["split", "frontier", "tune", "describe", "synthesize"],
)
@pytest.mark.integration
def test_every_function_takes_site_files(result, monkeypatch):
    monkeypatch.setattr("flower_raco.queries.synthesize.mixture.FIT_STEPS", 2)
    np.testing.assert_array_equal(result([NORTH, SOUTH]), result(["north.csv", "south.csv"]))


@pytest.mark.integration
def test_a_sites_held_out_table_is_used_only_when_it_is_asked_for():
    asking = JOB.replace(federation={"held_out": True})
    with pytest.warns(DataWarning, match="no rows, so the site 'south' adds only noise to the"):
        expected = fit(JOB, ["north.csv", "south.csv"], held_out=["test.csv", clean(0)[:0]], seed=0)
    for asked, held_out in ((asking, []), (JOB, [NORTH, SOUTH]), (JOB, ["north/test.csv", SOUTH])):
        with pytest.warns(DataWarning, match="'south' has no held-out table"):
            run = fit(asked, [NORTH, SOUTH], held_out=held_out, seed=0)
        assert run.report["held_out"] == expected.report["held_out"]
    assert not fit(JOB, NORTH).report.get("held_out")
    with pytest.raises(UserError, match="or a site file with `held_out`"):
        fit(asking, SOUTH)
    with pytest.raises(UserError, match="none of the site files"):
        fit(JOB, SOUTH, held_out=SOUTH)


def test_a_site_file_names_its_site():
    listed = JOB.replace(federation={"sites": ["north", "south", "west"]})
    run = fit(listed, [SOUTH, clean(5), NORTH], seed=0)
    assert run.report["site_names"] == ["south", "west", "north"]
    with pytest.raises(UserError, match="sites lacks; did you mean 'north'"):
        fit(listed, [SOUTH, clean(5), site("nort", "../test.csv")])
    with pytest.raises(UserError, match="give each its own name"):
        fit(JOB, [NORTH, site("north", "../test.csv", folder="other")])


def test_the_same_records_are_refused_however_they_are_named():
    for again in (NORTH, "north/data.csv", site("east", "../north/data.csv", GERMAN)):
        with pytest.raises(UserError, match=r"data\.csv is given twice"):
            fit(JOB, [NORTH, again])
    copy = site("east", settings=GERMAN)
    write_german(clean(0)[::-1], "east/data.csv")
    for again in (copy, clean(0)):
        with pytest.raises(UserError, match="the same training records"):
            fit(JOB, [NORTH, again])


def test_sites_may_be_different_sheets_of_one_workbook():
    with pd.ExcelWriter("all.xlsx") as book:
        for name, ids in (("a", [1, 2]), ("b", [3, 4]), ("c", [1, 2])):
            clean(0)[1:3].assign(id=ids).to_excel(book, sheet_name=name, index=False)
    a, b, c = (site(name, "../all.xlsx", f'sheet = "{name}"') for name in "abc")
    assert fit(JOB, [a, b]).report["site_names"] == ["a", "b"]
    with pytest.raises(UserError, match="'a' and 'c' have the same training records"):
        fit(JOB, [a, b, c])


def test_a_sites_spellings_choose_between_a_stata_files_codes_and_labels():
    rows = clean(0).rename(columns={"sex": "gender"}).replace({"F": 2, "M": 1})
    rows["region"] = rows["region"].map({"north": 1, "south": 2, "west": 3})
    labels = {"gender": {1: "man", 2: "woman"}, "region": {1: "north", 2: "south", 3: "w"}}
    rows.astype({"gender": int}).to_stata("north/data.dta", value_labels=labels)
    columns = """[columns]
    sex = { from = "gender", spellings = { F = [2], M = [1] } }
    region = { spellings = { west = ["w"] } }"""
    site("north", "data.dta", columns)
    assert_same_model(fit(JOB, NORTH, seed=0), fit(JOB, "north.csv", seed=0))


def test_ranges_of_codes_choose_a_stata_files_codes_beside_a_sites_spellings():
    rows = clean(0)
    rows["region"] = rows["region"].map({"north": 1, "south": 2, "west": 3})
    rows.to_csv("north.csv", index=False)
    rows.to_stata("north/data.dta", value_labels={"region": {1: "n", 2: "s", 3: "w"}})
    site("north", "data.dta", "[columns]\nregion = { spellings = { NA = [9] } }")
    region = {"categories": {"cold": {"min": 0, "max": 1}, "warm": {"min": 2, "max": 5}}}
    asked = job(data={"columns": {"region": region}}, strategy={"steps": 2})
    assert_same_model(fit(asked, NORTH, seed=0), fit(asked, "north.csv", seed=0))


def test_each_site_runs_its_own_loader_though_they_have_one_name():
    pd.concat([clean(0), clean(1)], keys=["north", "south"]).to_pickle("all.pkl")
    for name in ("north", "south"):
        site(name, "../all.pkl", 'loader = "reader:load"\n[columns]\nage = "Alter"')
        Path(name, "rows_wanted.py").write_text(f"KEY = {name!r}")
        Path(name, "reader.py").write_text(
            "import pandas, rows_wanted\n"
            "def load(path):\n"
            "    rows = pandas.read_pickle(path).loc[rows_wanted.KEY]\n"
            "    return rows.rename(columns={'age': 'Alter'})"
        )
    expected = fit(JOB, ["north.csv", "south.csv"], seed=0)
    assert_same_model(fit(JOB, [NORTH, SOUTH], seed=0), expected)


def test_a_resumed_run_notices_a_changed_spelling():
    with pytest.raises(KeyboardInterrupt):
        fit(JOB, [NORTH, SOUTH], out="run", seed=0, progress=stop_after(2))
    edit(NORTH, "NA = [-9]", "NA = [-9, 50]")
    with pytest.raises(UserError, match="records of site 'north' have changed"):
        fit(JOB, [NORTH, SOUTH], out="run", seed=0, resume=True)
    edit(NORTH, "NA = [-9, 50]", "NA = [-9]")
    resumed = fit(JOB, [NORTH, SOUTH], out="run", seed=0, resume=True)
    assert_same_model(resumed, fit(JOB, ["north.csv", "south.csv"], seed=0))


def test_a_real_sites_own_files_are_left_alone():
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path("real").rglob("*")}

    paths = make_sites(Path("real"), {"a": clean(0), "b": clean(1)}, epsilon=0.01)
    paths["b"].with_name("site.key").unlink()
    paths["b"].with_name("ledger.sqlite").write_text("not a ledger")
    before = contents()
    assert fit(JOB, list(paths.values()), out="run").report["epsilon"] == 1
    assert contents() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('decimal = ","', "", r'set decimal = ",".* \(in north.site\.toml\)'),
        ('"Alter"', '"Altr"', r"did you mean 'Alter'.*read as north.site\.toml says"),
        ("header_row", 'person = "id"\nheader_row', "'id' identifies a person; set `person`"),
        ('name = "north"', "", r"site\.toml.*name"),
    ],
)
def test_a_mistake_is_traced_to_the_site_file(old, new, message):
    edit(NORTH, old, new)
    with pytest.raises(UserError, match=message):
        fit(JOB, NORTH)


@pytest.mark.parametrize("loader", [None, pd.read_csv])
def test_flowers_simulation_takes_site_files(loader):
    def records(data):
        tables, simulator = simulated_tables(JOB, {"data": data}, loader)
        return tables.names, [tables.store(at, simulator).training.arrays for at in range(2)]

    site("north", settings='[columns]\nage = "Alter"')
    clean(0).rename(columns={"age": "Alter"}).to_csv("north/data.csv")
    names, found = records(f"{NORTH},{SOUTH}")
    assert names == ["north", "south"]
    np.testing.assert_equal(found, records("north.csv,south.csv")[1])


@pytest.mark.integration
def test_each_site_has_its_own_folder_of_images(image_encoder):
    asked = quick_job(data={"columns": COLUMNS | {"scan": {"image": str(image_encoder)}}})
    for seed, name in enumerate(["north", "south"]):
        Path(name, "scans").mkdir()
        site(name, settings='images = "scans"')
        Image.new("RGB", (8, 8), (200 * seed, 50, 0)).save(f"{name}/scans/1.png")
        clean(seed).assign(scan="1.png").to_csv(f"{name}/data.csv")
        clean(seed).assign(scan=f"{name}/scans/1.png").to_csv(f"{name}.csv")
    expected = fit(asked, ["north.csv", "south.csv"], seed=0)
    assert_same_model(fit(asked, [NORTH, SOUTH], seed=0), expected)


@pytest.mark.integration
def test_loaders_may_return_data_sets_that_share_no_item():
    asked = {
        "data": {"label": "y", "classes": [0, 1], "input": {"shape": [3]}},
        "privacy": {"epsilon": float("inf"), "delta": 1e-5},
        "model": {"kind": "mlp", "hidden": [2]},
        "strategy": {"steps": 1},
        "federation": {"held_out": True},
    }

    def sites(**indices):
        for name, own in indices.items():
            held_out = 'held_out = "test"' if name == "north" else ""
            yield site(name, settings=f'loader = "items:load"\n{held_out}\n[columns]\ny = "Ziel"')
            Path(name, "items.py").write_text(
                "from torch.utils.data import Subset\n"
                "ALL = [([at, 0.0, 1.0], at % 2) for at in range(30)]\n"
                "def load(path):\n"
                f"    return Subset(ALL, range(20, 30) if path.name == 'test' else {own})"
            )

    with pytest.warns(DataWarning, match="'south' has no held-out table"):
        report = fit(asked, list(sites(north=range(10), south=range(10, 20)))).report
    assert (report["records"], report["held_out"]["records"]) == pytest.approx((20, 10), abs=0.01)
    with pytest.raises(UserError, match="the same training records"):
        fit(asked, list(sites(north=range(10), east=range(9, 20))))
