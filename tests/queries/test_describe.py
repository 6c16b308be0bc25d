"""`describe`, beside pandas's own quantiles and shares."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, UserError, describe, fit, rate

from helpers import COLUMNS, PARITY, job, stop_after, table

WIDE = {"min": -1e6, "max": 1e6}
ROWS = 20_000
RNG = np.random.default_rng(0)
NUMBERS = {
    "year": (RNG.integers(2000, 2021, ROWS), {"min": -2e9, "max": 2e9}),
    "latitude": (RNG.normal(40.7, 0.1, ROWS), WIDE),
    "jitter": (RNG.uniform(0, 1e-4, ROWS), {"min": -100, "max": 100}),
    "amount": (RNG.lognormal(8, 1.5, ROWS), {"min": 0, "max": 1e12}),
    "coded": (np.where(RNG.random(ROWS) < 0.1, -999, RNG.integers(18, 90, ROWS)), WIDE),
    "sparse": (np.where(RNG.random(ROWS) < 0.3, np.nan, RNG.normal(-50, 5, ROWS)), WIDE),
}


def estimates(found, column, kind):
    own = found.table[(found.table["column"] == column) & (found.table["figure"] == kind)]
    return own.set_index("of")["estimate"]


@pytest.fixture(scope="module")
def described():
    rows = table(ROWS).assign(
        **{name: cells for name, (cells, _) in NUMBERS.items()}, one=7, none=None
    )
    rows["day"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(RNG.integers(2000, size=ROWS), "D")
    rows.loc[:149, "region"] = "east"
    columns = COLUMNS | {name: entry for name, (_, entry) in NUMBERS.items()}
    columns |= {"day": {"min": date(1, 1, 1), "max": date(9999, 1, 1)}, "one": WIDE, "none": WIDE}
    columns["region"] = {"categories": ["north", "south", "east", "nowhere"]}
    columns["area"] = {"from": "region", "categories": {"east": "east", "rest": "*"}}
    asked = job(PARITY, PARITY | {"by": "area"}, data={"columns": columns})
    with pytest.warns(UserWarning, match="'none' is empty"):
        return rows, describe(asked, rows, split=3, seed=0)


@pytest.mark.parametrize("name", NUMBERS)
def test_quantiles_are_found_from_bounds_a_million_times_too_wide(described, name):
    rows, found = described
    cells, column = rows[name].dropna(), found.job.data.columns[name]
    for level, value in estimates(found, name, "quantile").items():
        near = 0.02 * abs(value) * (value < -900)  # A far code's few bins do not single it out.
        assert (
            (cells < value - near).mean() - 0.02 <= level <= (cells <= value + near).mean() + 0.02
        )
    assert cells.between(column.min, column.max).mean() > 0.95
    assert column.max - column.min < 1.3 * np.ptp(cells.quantile([0.002, 0.998]))
    assert (column.scale == "log") == (name == "amount")
    assert estimates(found, name, "empty").item() == pytest.approx(
        rows[name].isna().mean(), abs=0.01
    )


def test_dates_shares_and_group_sizes_are_estimated(described):
    rows, found = described
    day = found.job.data.columns["day"]
    assert date(2015, 1, 1) <= day.min < date(2015, 3, 1) < date(2020, 4, 1) < day.max
    assert day.max < date(2020, 8, 1)
    for name in ("y", "sex", "region"):
        shares = estimates(found, name, "share")
        exact = rows[name].value_counts(normalize=True).reindex(shares.index, fill_value=0)
        np.testing.assert_allclose(shares.astype(float), exact, atol=0.01)
    assert estimates(found, "", "size")["sex F"] == pytest.approx(
        rows["sex"].eq("F").sum(), abs=150
    )
    assert (found.report["exchanges"], found.job.data.rows) == (5, ROWS)


def test_the_written_job_is_the_revised_one_with_remarks(described, tmp_path):
    _, found = described
    found.save(tmp_path / "out")
    assert Job.load(tmp_path / "out" / "job.toml").to_toml() == found.job.to_toml()
    lines = (tmp_path / "out" / "job.toml").read_text().splitlines()
    remarks = {
        line.split()[0]: line.partition("#")[2] for line in lines if " = " in line and "#" in line
    }
    assert list(remarks) == ["region", "sparse", "one", "none", "bound"]
    assert "'nowhere'" in remarks["region"]
    assert "too few cells" in remarks["none"]
    assert "nearly constant" in remarks["one"]
    assert "area east has about" in remarks["bound"]
    assert found.job.data.drafted  # A seed made it known, so its bounds are not private.


def test_a_run_names_its_description_and_both_are_charged(cli):
    table(6000).to_csv("a.csv", index=False)
    custom = abs(rate("yes", among={"sex": "F"}) - rate("yes")) <= 0.9
    asked = job(custom, data={"columns": COLUMNS | {"age": WIDE}}, strategy={"steps": 2})
    Path("job.toml").write_text(asked.replace(title="<b>\n[[x").to_toml())
    cli("site", "ledger", "budget.sqlite", "--new", "--epsilon", 2.5)
    charged = "a.csv", "--ledger", "budget.sqlite", "--out"
    assert "New bounds" in cli("describe", "job.toml", *charged, "found").out
    assert "<b>" not in Path("found/report.html").read_text()
    revised = Job.load("found/job.toml")
    assert (revised.title, revised.constraints) == ("<b>\n[[x", asked.constraints)
    shown = " ".join(cli("train", "found/job.toml", *charged, "run").out.split())
    own = json.loads(Path("found/report.json").read_text())["training"]
    assert f"the description {own[:12]}, which cost epsilon 1," in shown
    assert "add up to epsilon 2, delta 2e-05" in Path("run/report.html").read_text()
    report = json.loads(Path("run/report.json").read_text())
    assert (report["descriptions"][0]["id"], "conditional" in report) == (own, False)
    later = cli("train", "found/job.toml", "a.csv", "--from", "run", "--out", "later").out
    assert "Privacy spent: epsilon 3, delta 3e-05" in " ".join(later.split())
    assert "budget" in cli("describe", "job.toml", *charged, "again").err
    assert "answer of a query" in cli("predict", "found", "a.csv").err
    assert "would replace" in cli("describe", "job.toml", "a.csv", "--out", ".").err


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_stopped_description_goes_on(tmp_path, rounds):
    asked, rows, options = job(data={"columns": {"age": WIDE}}), table(), {"split": 2, "seed": 0}
    with pytest.raises(KeyboardInterrupt):
        describe(asked, rows, out=tmp_path / "out", progress=stop_after(rounds), **options)
    resumed = describe(asked, rows, out=tmp_path / "out", resume=True, **options)
    pd.testing.assert_frame_equal(resumed.table, describe(asked, rows, **options).table)


def test_a_regression_gets_its_range_and_a_network_stays_one():
    data = {"label": "age", "range": [-1e6, 1e6], "columns": {"score": WIDE}}
    found = describe({"data": data, "privacy": job().privacy}, table(8000), seed=0)
    assert found.job.data.range == pytest.approx((18, 80), abs=2)
    assert fit(found.job, table(8000)).report["descriptions"][0]["epsilon"] is None
    network = job(PARITY, federation={"held_out": True}).replace(model={"factory": "absent:make"})
    kept = describe(network, table()).job
    assert (kept.model, kept.federation) == (network.model, network.federation)


def test_a_job_of_arrays_is_refused():
    arrays = job().replace(data={"label": "y", "classes": [0, 1], "input": {"shape": [2]}})
    with pytest.raises(UserError, match=r"data\.input"):
        describe(arrays, table())
