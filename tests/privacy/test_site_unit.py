"""`person = "@site"`, which protects each site's whole table."""

import math
from pathlib import Path

import numpy as np
import pytest

from flower_raco import RaCO, UserError, adapt, cluster, describe, fit, synthesize, validate
from flower_raco.audit.audit import audit
from flower_raco.audit.canary import worst_broadcast
from flower_raco.core.models.linear import Linear
from flower_raco.core.records.encoding import encode
from flower_raco.job.planning import make_plan

from helpers import (
    PARITY,
    DeployedGrid,
    edit,
    exact_sums,
    job,
    make_sites,
    quick_job,
    summation_of,
    table,
)

UNIT = {"person": "@site"}


@pytest.mark.parametrize("rows", [1, 7, 3000])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_a_whole_table_moves_no_sum_by_more_than_its_sensitivity(rows, is_uniform):
    plan = make_plan(job(PARITY, data=UNIT, federation={"by_site": True}), 2)
    cells = table(1).loc[[0] * rows] if is_uniform else table(rows)
    broadcast = worst_broadcast(Linear(plan.data))
    for release, _ in plan.releases:
        full, empty = (
            exact_sums(summation_of(encode(each, plan.data), plan), release, broadcast)
            for each in (cells, cells[:0])
        )
        for name in full:
            assert not empty[name].any()
            assert np.linalg.norm(full[name]) <= plan.sensitivity(release, name)
        assert any(each.any() for each in full.values())


def test_each_site_counts_once_whatever_its_size():
    sites = [table(10, 1), table(1000, 2), table(90, 3)]
    run = fit(quick_job(data=UNIT, epsilon=math.inf), sites)
    own = [(run.predict(each)["prediction"] == each["y"]).mean() for each in sites]
    assert run.report["records"] == 3
    assert run.report["accuracy"]["estimate"] == pytest.approx(np.mean(own), abs=1e-4)


@pytest.mark.parametrize("split", [3, "region", "3,skew=y,alpha=100"])
def test_a_split_deals_the_rows_and_each_part_is_one_unit(split):
    exact = quick_job(data=UNIT, epsilon=math.inf)
    report = fit(exact, table(900), held_out=table(300, 1), split=split).report
    assert report["records"] == report["held_out"]["records"] == 3


def test_the_report_names_the_unit_and_a_site_adapts_the_model_on_its_own_rows():
    run = fit(job(PARITY, data=UNIT, epsilon=8.0), table(6000), split=150)
    for text in (" ".join(repr(run).split()), run.files()["report.html"].replace("&#39;", "'")):
        assert "for each site's whole table" in text
        assert "its column names and its max_rows are public" in text
        assert "counting sites, each once" in text
    assert "emptying one site" in run.files()["report.html"]
    own = table(800, 5).assign(y=lambda rows: np.where(rows["age"] > 50, "yes", "no"))
    shared = fit(job(data=UNIT, epsilon=8.0), table(6000), split=150)
    adapted = adapt(shared, own)
    assert not adapted.report["private"]
    bounded = " ".join(repr(adapt(run, own)).split())
    assert "counting rows" in bounded
    assert "is protected against an empty one" not in bounded
    assert adapted.evaluate(own)["records"] == 800
    assert (
        adapted.evaluate(own)["accuracy"]["estimate"]
        > shared.evaluate(own)["accuracy"]["estimate"] + 0.1
    )


def test_plan_says_how_many_sites_the_budget_needs(cli):
    Path("job.toml").write_text(job(data=UNIT | {"rows": 10**6}).to_toml())
    shown = " ".join(cli("plan", "job.toml", "--sites", 5).out.split())
    assert "sites to learn half" in shown
    assert "5 sites are too few" in shown
    assert "too few" not in cli("plan", "job.toml", "--sites", 1000).out


def test_a_real_site_takes_the_unit_only_if_its_site_file_names_it(tmp_path):
    tables, trained = {"a": table(50), "b": table(0)}, RaCO.from_job(quick_job(data=UNIT))
    agreed = DeployedGrid(make_sites(tmp_path / "agreed", tables, person="@site"))
    assert trained.start(agreed, sites=2).report["person"] == "@site"
    with pytest.raises(UserError, match="`person` column is not the one"):
        trained.start(DeployedGrid(make_sites(tmp_path / "other", tables)), sites=2)
    with pytest.raises(UserError, match="`person` column is not the one"):
        RaCO.from_job(quick_job()).start(agreed, sites=2)


def test_a_total_over_runs_and_a_split_by_a_column_state_what_they_assume():
    asked, rows = quick_job(data=UNIT), table(300)
    first = fit(asked, rows, split=20)
    assert "conditional" not in first.report
    assert "at one single site" in fit(asked, rows, split=2, start=first).report["conditions"][0]
    assert "sites has rows" in fit(asked, rows, split="region").report["conditions"][1]


def test_a_ledger_says_when_its_runs_have_different_units(cli, tmp_path):
    paths = make_sites(tmp_path, {"a": table(50)}, person="@site")
    RaCO.from_job(quick_job(data=UNIT)).start(DeployedGrid(paths), sites=1)
    assert "different units" not in cli("site", "ledger", "--site", paths["a"]).out
    edit(paths["a"], 'person = "@site"', "")
    RaCO.from_job(quick_job()).start(DeployedGrid(paths), sites=1)
    shown = cli("site", "ledger", "--site", paths["a"]).out
    assert all(words in shown for words in ("different units", "@site", "record"))


def test_the_queries_and_a_validation_count_sites(monkeypatch):
    monkeypatch.setattr("flower_raco.queries.synthesize.mixture.FIT_STEPS", 5)
    exact, rows = job(PARITY, data=UNIT, epsilon=math.inf), table(600)
    assert "About 4 sites with rows" in repr(describe(exact, rows, split=4))
    assert "@site" not in synthesize(exact, rows, split=4).table
    assert cluster(exact, rows, k=2, split=4).table["size"].sum() == 4
    assert validate(exact, rows.assign(s=0.4), scores="s", split=4).report["records"] == 4


@pytest.mark.integration
def test_the_unit_passes_the_audit():
    assert 0.7 <= audit(quick_job(data=UNIT), 2, rounds=80, crowd=200).audited_epsilon <= 1
