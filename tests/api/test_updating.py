"""Living with a model: starting from it, comparing runs, and adapting it to a site."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from flower_raco import PrivacyWarning, RaCO, Run, UserError, adapt, fit, frontier
from flower_raco.adaptation import refit
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.site.site_file import SiteFile
from flower_raco.job.planning import make_plan
from flower_raco.strategies.base import WarmStartState

from helpers import (
    COLUMNS,
    DeployedGrid,
    dense_rows,
    edit,
    job,
    make_sites,
    quick_job,
    stop_after,
    table,
)

RECALL = {"kind": "recall", "bound": 0.95}
CHURN = {"kind": "churn", "bound": 0.05}
NEW, TEST = table(400, seed=1), table(10_000, seed=2)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run that is seeded, so that the tests repeat, and then passed off as private."""
    folder = tmp_path_factory.mktemp("runs") / "spring"
    fit(job(RECALL), table(20_000), out=folder, seed=0)
    edit(folder / "report.json", '"private": false', '"private": true')
    return folder


def test_the_new_records_share_by_hand():
    assert WarmStartState({}, worth=3000).new_data_weight(1000, 1.0) == 0.25
    assert (
        WarmStartState({}, worth=3000).new_data_weight(1000, None)
        == WarmStartState({}, 3000).new_data_weight(1000, 9.0)
        == 0.5
    )
    assert WarmStartState({}, worth=1e9).new_data_weight(1000, 1.0) == 0.1
    assert WarmStartState({}, worth=1e9, has_other_bounds=True).new_data_weight(1000, 1.0) == 0.5


def test_a_few_new_rows_keep_what_was_learnt_and_its_penalties(first):
    earlier = Run.load(first)
    warm, cold = (fit(job(RECALL), NEW, seed=3, start=start) for start in (first, None))
    before, after, alone = (r.evaluate(TEST)["auc"]["estimate"] for r in (earlier, warm, cold))
    assert before - 0.005 < after
    assert alone < after
    (inherited,) = earlier.report["multipliers"].values()
    assert warm.history["multiplier_1"][0] == inherited > 0 == cold.history["multiplier_1"][0]


def test_the_report_adds_up_a_chain_of_runs_and_compare_sets_them_side_by_side(first, cli):
    Path("job.toml").write_text(quick_job(RECALL, epsilon=0.5).to_toml())
    NEW.to_csv("new.csv", index=False)
    second = cli("train", "job.toml", "new.csv", "--from", first, "--out", "summer")
    assert "'spring'" in second.out
    assert "add up to epsilon 1.5, delta 2e-05" in " ".join(second.out.split())
    third = fit(quick_job(RECALL, epsilon=0.25), NEW, start="summer")
    assert (third.report["start"]["epsilon"], third.report["epsilon"]) == (0.5, 0.25)
    page = third.files()["report.html"]
    assert "add up to epsilon 1.75, delta 3e-05" in page
    assert "at most 85.2 times in 100" in page

    Path("summer/model.safetensors").unlink()  # Only the reports are read.
    shown = cli("compare", first, "summer").out
    reports = json.loads(cli("compare", first, "summer", "--json").out)
    assert [report["epsilon"] for report in reports] == [1, 0.5]
    assert all(f"{r['constraints'][0]['estimate']:.3f}" in shown for r in reports)
    assert "holds no finished run" in cli("compare", first, "autumn").err


def test_a_start_that_was_not_private_makes_every_later_epsilon_conditional():
    run = fit(quick_job(), NEW, seed=0)
    for _ in range(2):
        with pytest.warns(PrivacyWarning, match="every site is sent its weights"):
            run = fit(quick_job(), NEW, start=run)
        assert "or in any run that it builds on" in run.report["conditions"][0]
        assert "NOT PRIVATE" in run.typed_report.assumptions[-1]


def test_an_anchor_behind_the_start_makes_the_epsilon_conditional(first):
    anchored = fit(job(strategy={"name": "qop", "anchor": str(first)}), NEW)
    assert fit(quick_job(), NEW, start=anchored).report["conditional"]


def test_costs_for_a_record_and_for_a_person_are_not_added_up(first):
    run = fit(quick_job(data={"person": "id"}), NEW.assign(id=NEW.index), start=first)
    page = run.files()["report.html"]
    assert ("not added up" in page, "the limit is not known" in page) == (True, True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda report: report.update(epsilon=None),
        lambda report: report.update(epsilon=-0.5),
        lambda report: report.update(delta=float("inf")),
        lambda report: report.update(records=10**400),
        lambda report: report["calibration"]["classes"].extend(report["calibration"]["classes"]),
        lambda report: report["calibration"]["classes"][0]["log_odds"].pop(),
    ],
)
def test_a_damaged_report_is_refused_as_a_warm_start(first, tmp_path, damage):
    report = json.loads((shutil.copytree(first, tmp_path / "run") / "report.json").read_text())
    damage(report)
    (tmp_path / "run" / "report.json").write_text(json.dumps(report))
    with pytest.raises(UserError, match="cannot read"):
        fit(job(), NEW, start=tmp_path / "run")


@pytest.mark.parametrize(
    ("data", "difference"),
    [
        ({"columns": COLUMNS | {"age": {"min": 18, "max": 90}}}, "'age' was .18.0 to 80.0. and is"),
        ({"columns": COLUMNS | {"more": {"min": 0, "max": 1}}}, "'more' is new"),
        ({"columns": {"age": COLUMNS["age"]}}, "'score' is gone"),
        ({"columns": dict(reversed(COLUMNS.items()))}, "in the order .score, age"),
        ({"classes": ["yes", "no"]}, "data.classes was"),
    ],
)
def test_a_schema_that_differs_is_refused_before_anything_is_spent(
    first, tmp_path, data, difference
):
    with pytest.raises(UserError, match=difference):
        fit(job(data=data), NEW, start=first, ledger=tmp_path / "ledger", out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_what_cannot_start_from_a_run_says_so(first):
    with pytest.raises(UserError, match=r"model\.kind was 'linear'"):
        fit(job().replace(model={"kind": "additive"}), NEW, start=first)
    with pytest.raises(UserError, match=r"strategy\.anchor"):
        fit(job(strategy={"name": "qop"}), NEW, start=first)
    with pytest.raises(UserError, match="cannot have a warm start"):
        frontier(quick_job(), NEW, start=first)
    with pytest.raises(UserError, match="earlier run to start from"):
        fit(job(CHURN), NEW)


def test_churn_is_bounded_against_the_start(first, tmp_path):
    rows, before = table(20_000, seed=3), Run.load(first)
    free = fit(job(), rows, start=first, seed=0)
    fit(job(CHURN), rows, start=first, seed=0, out=tmp_path)
    bounded = Run.load(tmp_path)

    def churn(run):
        return (run.predict(rows)["prediction"] != before.predict(rows)["prediction"]).mean()

    assert churn(bounded) <= 0.05 < churn(free)
    for said in (bounded.report, bounded.evaluate(rows)):
        assert said["constraints"][0]["estimate"] == pytest.approx(churn(bounded), abs=0.004)


def test_real_sites_start_from_a_run_but_have_no_earlier_predictions(first, tmp_path):
    paths = make_sites(tmp_path, {"a": NEW})
    with pytest.raises(Refusal, match="no earlier model"):
        SiteFile.load(paths["a"]).require_allowed(make_plan(job(CHURN), 1), "a")
    strategy = RaCO.from_job(quick_job(RECALL, federation={"sites": 1}))
    strategy.start_from(first)
    assert strategy.start(DeployedGrid(paths)).evaluate(TEST)["auc"]["estimate"] > 0.85


def test_a_stopped_run_resumes_only_from_its_own_start(first, tmp_path):
    asked, options = quick_job(RECALL, CHURN), {"seed": 0, "out": tmp_path / "run"}
    whole = fit(asked, NEW, start=first, seed=0)
    with pytest.raises(KeyboardInterrupt):
        fit(asked, NEW, start=first, progress=stop_after(3), **options)
    with pytest.raises(UserError, match="started from the run 'spring'"):
        fit(asked, NEW, start=fit(asked, NEW, start=first), resume=True, **options)
    resumed = fit(asked, NEW, start=first, resume=True, **options)
    np.testing.assert_array_equal(resumed.parameters, whole.parameters)


def test_the_refit_is_scikit_learns_ridge(monkeypatch):
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.uniform(-1, 1, (300, 3)), np.ones(300)])
    labels = 1 * (rng.random(300) < expit(features @ [2, -1, 0, 0.5]))
    monkeypatch.setattr(refit, "SPREADS", (0.0, 0.5))
    monkeypatch.setattr(refit, "BIAS_SPREAD", 1.0)
    loss = refit.cross_entropy(np.zeros((300, 1)), labels)
    found = refit.Refit.of(dense_rows(features), loss, 1).best_change(np.arange(300))
    ridge = LogisticRegression(C=0.25, fit_intercept=False, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(found, ridge.coef_, atol=1e-3)


def unlike(rows, seed):
    """A site at which the west does far better than it does elsewhere."""
    own = table(rows, seed)
    return own.assign(score=own["score"] - 1.5 * (own["region"] == "west"))


def test_adapting_learns_what_differs_keeps_the_threshold_and_is_not_private(first, cli):
    unlike(3000, 4).to_csv("clinic.csv", index=False)
    shown = cli("adapt", first, "clinic.csv", "--out", "own")
    own, shared, test = Run.load("own"), Run.load(first), unlike(10_000, 5)
    before, after = shared.evaluate(test), own.evaluate(test)
    assert after["auc"]["estimate"] > before["auc"]["estimate"] + 0.02
    assert after["calibration_error"]["estimate"] < 0.025
    assert after["constraints"][0]["estimate"] > 0.92  # A plain refit would find about 0.7.
    assert (own.report["private"], own.report["epsilon"]) == (False, None)
    assert own.report["adapted"]["training"] == shared.report["training"]
    for text in (shown.out, Path("own/report.html").read_text()):
        assert "outside the guarantee" in " ".join(text.split())
        assert "Private evaluation" not in text
    assert "holds a finished run" in cli("adapt", first, "clinic.csv", "--out", "own").err


def test_adapting_three_classes_and_a_regression():
    own = table(1000, 4, classes=3).assign(score=lambda rows: rows["score"] + 1)
    shared = fit(job(classes=3), table(10_000, classes=3), seed=0)
    before, after = (
        run.evaluate(own)["accuracy"]["estimate"] for run in (shared, adapt(shared, own))
    )
    assert after > before + 0.1

    data = {"label": "score", "classes": [], "range": [-5, 5], "columns": {"sex": COLUMNS["sex"]}}
    shared = fit(job(data=data, strategy={"name": "qop"}), table(10_000), seed=0)
    mean = adapt(shared, own).predict(own)["prediction"].mean()
    assert mean == pytest.approx(own["score"].mean(), abs=0.02)


def test_a_noisy_calibration_does_not_spoil_an_unconstrained_model():
    own, test = table(1500, 4, classes=3), table(5000, 5, classes=3)
    slack = {"kind": "demographic_parity", "by": "sex", "bound": 1.0}
    for seed, constraints in enumerate([[], [], [slack]]):
        shared = fit(job(*constraints, classes=3), table(1500, classes=3), seed=seed)
        before, after = (run.evaluate(test) for run in (shared, adapt(shared, own)))
        assert after["accuracy"]["estimate"] > before["accuracy"]["estimate"] - 0.005
        assert after["calibration_error"]["estimate"] < 0.03


def test_adapting_keeps_an_inherited_logit_offset(first):
    second = fit(job(), table(3000, seed=6), start=first, seed=0)
    own = adapt(second, table(1000, seed=7))
    before, after = (r.evaluate(TEST)["classes"][1]["recall"]["estimate"] for r in (second, own))
    assert after == pytest.approx(before, abs=0.04)
    assert own.report["priced"]
