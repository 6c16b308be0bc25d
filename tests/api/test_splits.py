"""Splitting one table over simulated sites."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import Run, UserError, describe, fit, validate
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.simulation.sites import Simulator
from flower_raco.simulation.tables import OwnerTables

from helpers import COLUMNS, quick_job, stop_after, table

ROWS = table(3000).assign(clinic=np.resize(["Oak", "Elm", "Oak", "Ash"], 3000))
JOB = quick_job()


def dealt(split, rows=ROWS, job=JOB, seed=0, held_out=()):
    tables = OwnerTables.of(job, [rows], held_out, split, OwnerEmbedder())
    stores = tables.stores(Simulator(job.data, None, seed, job.model.build(job.data)))
    return dict(zip(tables.names, stores, strict=True))


def positives(stores):
    return {name: (len(s.training), s.training.labels.sum()) for name, s in stores.items()}


def by_pandas(rows, sites):
    return {name: (len(own), own["y"].eq("yes").sum()) for name, own in rows.groupby(sites)}


@pytest.mark.parametrize("column", ["clinic", "region", "y"])
def test_a_split_by_a_column_is_pandas_groupby(column):
    assert positives(dealt(column)) == positives(dealt(f"by={column}")) == by_pandas(ROWS, column)


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_a_file_with_blanks_unusable_rows_and_other_spellings_is_split_as_a_clean_one(tmp_path):
    clean = ROWS.assign(clinic=(ROWS["clinic"] + " Road").mask(ROWS.index % 9 == 0, "(empty)"))
    typed = clean["clinic"].replace("(empty)", None)
    typed = typed.mask(ROWS.index % 5 == 0, typed.str.upper().str.replace(" ", "\xa0") + " ")
    is_labelled = ROWS.index % 7 > 0
    ROWS.assign(clinic=typed, y=ROWS["y"].where(is_labelled)).to_csv(tmp_path / "rows.csv")
    found = positives(dealt("clinic", tmp_path / "rows.csv"))
    assert found == by_pandas(clean[is_labelled], "clinic")


def test_a_sites_name_does_not_tell_which_spelling_is_commonest():
    for spellings in (["Oslo", "oslo", "oslo"], ["Oslo", "Oslo", "oslo"], ["OSLO", "OSLO", "Oslo"]):
        assert list(dealt("Clinic", ROWS.assign(clinic=np.resize(spellings, 3000)))) == ["Oslo"]
    assert list(dealt("REGION")) == ["north", "south", "west"]
    assert list(dealt("Region", ROWS.assign(Region=ROWS["sex"]))) == ["F", "M"]


def test_a_ledger_takes_no_split_by_a_column(tmp_path):
    with pytest.raises(UserError, match="a ledger cannot charge"):
        fit(JOB, ROWS, split="clinic", ledger=tmp_path / "ledger.sqlite")


@pytest.mark.parametrize(("split", "conditions"), [("clinic", 1), ("3,skew=y", 0)])
def test_a_described_job_keeps_the_condition_of_its_querys_split(tmp_path, split, conditions):
    describe(JOB, ROWS, split=split, out=tmp_path)
    assert len(fit(tmp_path / "job.toml", ROWS).report.get("conditions", [])) == conditions


def test_a_jobs_own_categories_make_the_sites():
    merged = {"region": {"categories": {"cold": ["north"], "warm": ["south", "west"]}}}
    found = dealt("region", job=quick_job(data={"columns": COLUMNS | merged}))
    assert positives(found) == by_pandas(ROWS, np.where(ROWS["region"] == "north", "cold", "warm"))


def test_a_column_that_is_named_like_a_number_needs_by():
    assert list(dealt("by=7", ROWS.rename(columns={"clinic": "7"}))) == ["Ash", "Elm", "Oak"]


@pytest.mark.parametrize("split", [3, "clinic", "3,skew=y", "3,skew=sex"])
def test_a_persons_rows_stay_together(split):
    rows = ROWS.assign(id=np.arange(len(ROWS)) % 999)
    stores = dealt(split, rows, quick_job(data={"person": "id"})).values()
    assert sum(store.training.headcount for store in stores) == 999
    assert sum(len(store.training) for store in stores) == len(rows)


@pytest.mark.parametrize("split", [4, "clinic", "4,skew=y,alpha=0.3", "4,skew=region"])
def test_one_more_row_moves_no_other(split):
    """With a seed, both tables' common rows get the same draws, as the argument supposes."""
    for size in range(200, 210):
        fewer, more = (dealt(split, ROWS[:count]).values() for count in (size, size + 1))
        for before, after in zip(fewer, more, strict=True):
            kept = np.asarray(after.training.inputs)[: len(before.training)]
            np.testing.assert_array_equal(kept, np.asarray(before.training.inputs))


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_the_shares_vary_as_a_dirichlet_distribution_does(alpha):
    def shares(seed):
        counts = np.array([*positives(dealt(f"4,skew=y,alpha={alpha}", seed=seed)).values()])
        return counts[:, 1] / counts[:, 1].sum(), (counts @ [1, -1]) / (counts @ [1, -1]).sum()

    of_positives, of_negatives = np.array([shares(seed) for seed in range(60)]).transpose(1, 0, 2)
    spread, rows = 3 / 16, ROWS["y"].eq("yes").sum()
    variance = spread * (1 + 4 * alpha / rows) / (4 * alpha + 1)  # Of a Dirichlet-multinomial.
    assert of_positives.var() == pytest.approx(variance, rel=0.25)
    assert abs(np.corrcoef(of_positives.ravel(), of_negatives.ravel())[0, 1]) < 0.25


@pytest.mark.parametrize("split", ["clinic", "3,skew=y,alpha=0.2"])
def test_a_held_out_table_is_split_alike(split):
    test = table(6000, 1).assign(clinic=np.resize(["Ash", "Oak", "Oak", "Elm"], 6000))
    for store in dealt(split, held_out=[test], seed=None).values():
        assert len(store.held_out) / 6000 == pytest.approx(len(store.training) / 3000, abs=0.06)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("clinc", "cannot split by the column 'clinc'.*did you mean 'clinic'"),
        ("regoin", "the job's own columns, did you mean 'region'"),
        ("score", "too many to make a site of each"),
        ("3,skew=age", "'age' is neither"),
        ("3,skew=regoin", "did you mean 'region'"),
        ("0,skew=y", "between 1 and 1,000 sites"),
        ("1000000000000,skew=y", "between 1 and 1,000 sites"),
        *((f"3,skew=y,alpha={alpha}", "alpha must be") for alpha in ("0", "-1", "nan", "x", "")),
        *((form, "a split is N, COLUMN") for form in ("", "2.5", "3,y", "skew=y", 2.5, True, [3])),
    ],
)
def test_an_invalid_split_is_refused(tmp_path, split, message):
    with pytest.raises(UserError, match=message):
        fit(JOB, ROWS, split=split, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_people_and_held_out_values_without_a_site_are_refused():
    with pytest.raises(UserError, match="identifies a person"):
        dealt("clinic", job=quick_job(data={"person": "clinic"}))
    with pytest.raises(UserError, match="have no site: 'Yew'"):
        dealt("clinic", held_out=[table(50, 1).assign(clinic="Yew")])


def test_the_report_says_that_a_split_by_a_column_read_the_rows(cli):
    Path("job.toml").write_text(JOB.to_toml())
    ROWS.replace("Oak", "<b>Oak").to_csv("rows.csv")
    shown = " ".join(
        cli("train", "job.toml", "rows.csv", "--split", "clinic", "--out", "run").out.split()
    )
    report, page = (
        json.loads(Path("run/report.json").read_text()),
        Path("run/report.html").read_text(),
    )
    assert report["simulated_split"] == {"column": "clinic", "alpha": None}
    assert report["site_names"] == ["<b>Oak", "Ash", "Elm"]
    assert "<b>Oak" not in page
    for words in ("only for simulations", "CONDITIONAL", "without noise"):
        assert words in shown
        assert words in page
    later = fit(JOB, table(500, 2), start=Run.load("run"))
    assert later.report["conditional"]


def test_every_kind_of_run_reports_a_skew_and_none_reports_a_random_split():
    def reports(split):
        scored = ROWS.assign(score=0.5)
        return [
            fit(JOB, ROWS, split=split).report,
            describe(JOB, ROWS, split=split).report,
            validate(JOB, scored, scores="score", split=split).report,
        ]

    skewed = reports("3,skew=sex,alpha=2")
    assert all(each["simulated_split"] == {"column": "sex", "alpha": 2} for each in skewed)
    assert "conditional" not in skewed[0]
    assert not any("simulated_split" in each for each in reports(np.int64(3)))


@pytest.mark.parametrize("split", ["clinic", "3,skew=y"])
def test_an_unseeded_run_resumes_with_its_own_split_and_no_other(tmp_path, split):
    with pytest.raises(KeyboardInterrupt):
        fit(JOB, ROWS, split=split, out=tmp_path, progress=stop_after(2))
    with pytest.raises(UserError, match=r"has the sites|have changed"):
        fit(JOB, ROWS, split=3, out=tmp_path, resume=True)
    assert fit(JOB, ROWS, split=split, out=tmp_path, resume=True).report["simulated_split"]


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_a_strong_skew_of_a_small_table_may_leave_sites_empty():
    rows = ROWS[:500].assign(age=pd.NA)
    stores = dealt("20,skew=y,alpha=0.001", rows).values()
    assert sum(bool(len(store.training)) for store in stores) <= 3
    assert fit(JOB, ROWS[:500], split="20,skew=y,alpha=0.001").report["sites"] == 20
