"""The default training on small tables, rare outcomes and blanks, beside scikit-learn."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

from flower_raco import fit
from flower_raco.core.models.choice import ModelChoice
from flower_raco.strategies.raco.geometry import WhitenedGeometry

from helpers import job, table


def synthetic(rows, seed=0, bias=-1.0):
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(rows, 4))
    is_positive = rng.random(rows) < expit(numbers @ [1.2, 0.8, 0.5, 0] + bias)
    return pd.DataFrame(numbers).add_prefix("x").assign(y=1 * is_positive)


def job_for(rows, *constraints, epsilon=1.0, columns=(), **tables):
    columns = {name: {"min": -4, "max": 4} for name in rows.filter(regex="^x")} | dict(columns)
    data = {"label": "y", "classes": sorted(map(int, set(rows["y"]))), "columns": columns}
    privacy = {"epsilon": epsilon, "delta": 1e-5}
    return {"data": data, "privacy": privacy, "constraints": list(constraints), **tables}


def auc_of(run, rows):
    return roc_auc_score(rows["y"], run.risk(rows))


def near_duplicates(rng):
    rows, hidden = synthetic(4000), rng.normal(size=4000)
    labels = rng.random(4000) < expit(hidden + rows["x2"] - 1)
    return rows.assign(x1=rows["x0"] + 0.01 * hidden, y=1 * labels)


def rare_and_strong(rng):
    """1% are positive, and a flag that one row in 200 has raises the odds 150 times."""
    rows, flag = synthetic(8000), rng.random(8000) < 0.005
    labels = rng.random(8000) < expit(rows["x0"] + 5 * flag - 5.5)
    return rows.assign(x3=8.0 * flag - 4, y=1 * labels)


@pytest.mark.parametrize("make", [near_duplicates, rare_and_strong])
def test_without_noise_the_auc_is_scikit_learns(make):
    rows = make(np.random.default_rng(1))
    run = fit(job_for(rows, epsilon=math.inf), rows)
    peer = LogisticRegression(C=1e6, max_iter=1000).fit(rows.filter(regex="^x"), rows["y"])
    theirs = roc_auc_score(rows["y"], peer.decision_function(rows.filter(regex="^x")))
    assert auc_of(run, rows) == pytest.approx(theirs, abs=0.005)


def test_without_noise_uneven_classes_have_scikit_learns_mean_recall_and_meet_a_floor():
    rng, shares = np.random.default_rng(2), 0.6 ** np.arange(10)
    labels = rng.choice(10, 6000, p=shares / shares.sum())
    numbers = pd.DataFrame(rng.normal(size=(10, 8))[labels] + rng.normal(size=(6000, 8)))
    numbers = numbers.clip(-4, 4).add_prefix("x")
    rows = numbers.assign(y=labels)
    ours = fit(job_for(rows, epsilon=math.inf), rows).predict(rows)["prediction"]
    theirs = LogisticRegression(max_iter=1000).fit(numbers, labels).predict(numbers)
    recalls = [balanced_accuracy_score(labels, each) for each in (ours, theirs)]
    assert recalls[0] == pytest.approx(recalls[1], abs=0.03)
    floor = {"kind": "recall", "bound": 0.6, "on": "records"}
    floored = fit(job_for(rows, floor, epsilon=math.inf), rows).predict(rows)["prediction"]
    least = [(each == labels).groupby(labels).mean().min() for each in (ours, floored)]
    assert least[0] < 0.6 <= least[1]


def test_without_noise_rare_categories_are_held_back_as_by_scikit_learns_penalty():
    def coded(count, seed):
        return synthetic(count, seed).assign(code=np.random.default_rng(seed).choice(100, count))

    rows, new, codes = coded(400, 0), coded(5000, 99), {"code": {"categories": list(range(100))}}
    run = fit(job_for(rows, epsilon=math.inf, columns=codes), rows)

    def auc_of_peer(**settings):
        peer = LogisticRegression(max_iter=1000, **settings).fit(run.encode(rows), rows["y"])
        return roc_auc_score(new["y"], peer.decision_function(run.encode(new)))

    assert auc_of_peer(C=1e4) + 0.05 < auc_of_peer() < auc_of(run, new) + 0.005


def test_sampling_error_is_not_mistaken_for_overshooting(monkeypatch):
    seen, set_step_scale = [], WhitenedGeometry.set_step_scale

    def noted(space, *given):
        seen.append(space.curvature_factors.item())
        set_step_scale(space, *given)

    monkeypatch.setattr(WhitenedGeometry, "set_step_scale", noted)
    rows = synthetic(5000)
    fit(job_for(rows, epsilon=math.inf, strategy={"sample_rate": 0.05, "steps": 100}), rows, seed=0)
    assert np.median(seen) < 4


@pytest.mark.parametrize("count", [1500, 4000])
@pytest.mark.integration
def test_a_warm_start_keeps_its_floor_if_the_new_positives_are_too_few_to_measure_it(count):
    first, floor = synthetic(10_000, bias=-5.6), {"kind": "recall", "bound": 0.8}
    earlier = fit(job_for(first, floor, epsilon=3.0), first, seed=0)
    before = earlier.predict(first)["prediction"].mean()
    for seed in range(3):
        later = fit(job_for(first, floor), synthetic(count, 3, bias=-5.6), seed=seed, start=earlier)
        flagged = later.predict(first)["prediction"]
        assert flagged[first["y"] == 1].mean() >= 0.8
        assert flagged.mean() == pytest.approx(before, abs=0.1)


def test_a_warm_start_closes_a_gap_that_the_source_has_widened_also_on_few_rows():
    def grouped(count, seed, effect):
        rows = synthetic(count, seed).assign(group=np.resize(["a", "b"], count))
        noise = np.random.default_rng(seed + 1).logistic(size=count)
        rows["x0"] += effect * (rows["group"] == "a")
        return rows.assign(y=1 * (rows["x0"] + rows["x1"] + noise > 1))

    first, gap = (
        grouped(10_000, 0, 0.5),
        {"kind": "demographic_parity", "by": "group", "bound": 0.05},
    )
    asked = job_for(first, gap, epsilon=3.0, columns={"group": {"categories": ["a", "b"]}})
    earlier, rows = fit(asked, first, seed=0), grouped(1000, 2, 1.2)
    later = fit(asked, rows, seed=0, start=earlier)
    gaps = [run.evaluate(rows)["constraints"][0]["estimate"] for run in (later, earlier)]
    assert gaps[0] <= 0.05 < gaps[1] / 2


@pytest.mark.parametrize("epsilon", [0.1, 1.0])
def test_three_hundred_rows_are_no_worse_than_naming_the_majority(epsilon):
    new, accuracies = synthetic(3000, seed=99, bias=-1.5), []
    for seed in range(8):
        rows = synthetic(300, seed, bias=-1.5)
        predicted = fit(job_for(rows, epsilon=epsilon), rows, seed=seed).predict(new)["prediction"]
        accuracies.append((predicted == new["y"]).mean())
    assert np.median(accuracies) >= 1 - new["y"].mean() - 0.01


def test_a_floor_on_a_rare_outcome_is_met_and_leaves_the_ranking():
    new, floor = synthetic(20_000, seed=99, bias=-5.6), {"kind": "recall", "bound": 0.8}
    for seed in range(3):
        rows = synthetic(10_000, seed, bias=-5.6)
        run, free = (fit(job_for(rows, *c, epsilon=3.0), rows, seed=seed) for c in ([floor], []))
        assert run.predict(rows)["prediction"][rows["y"] == 1].mean() >= 0.8
        assert auc_of(run, new) > auc_of(free, new) - 0.02


def test_a_floor_in_each_group_leaves_alone_the_group_that_needs_no_help():
    def grouped(rows, seed):
        easy, hard = synthetic(rows, seed, bias=-0.5), synthetic(rows, seed + 1, bias=-3)
        return pd.concat([easy.assign(group="a"), hard.assign(group="b")], ignore_index=True)

    rows, floor = grouped(5000, 0), {"kind": "recall", "bound": 0.7, "by": "group"}
    asked = job_for(rows, floor, epsilon=3.0, columns={"group": {"categories": ["a", "b"]}})
    flagged = fit(asked, rows, seed=0).predict(rows)["prediction"]
    recalls = flagged[rows["y"] == 1].groupby(rows["group"]).mean()
    assert recalls.between(0.7, 0.87).all()


def test_a_floor_on_coverage_far_above_the_outcomes_share_is_met_and_leaves_the_ranking():
    rows = synthetic(10_000, bias=-5.6)
    run = fit(job_for(rows, {"kind": "coverage", "bound": 0.5}, epsilon=3.0), rows, seed=0)
    assert 0.5 <= run.predict(rows)["prediction"].mean() < 0.56
    assert auc_of(run, rows) > auc_of(fit(job_for(rows, epsilon=3.0), rows, seed=0), rows) - 0.01


def test_without_noise_loose_bounds_cost_nothing_and_a_constant_has_no_effect():
    rows = synthetic(2000).assign(x3=1.0)
    loose = {"x0": {"min": -4, "max": 400}, "x1": {"min": -1000, "max": 1000}}
    tight, run = (fit(job_for(rows, epsilon=math.inf, columns=c), rows) for c in ({}, loose))
    assert auc_of(run, rows) == pytest.approx(auc_of(tight, rows), abs=0.002)
    np.testing.assert_allclose(run.risk(rows.assign(x3=-3.0)), run.risk(rows), atol=1e-3)


def test_shape_functions_stay_straight_where_the_truth_is_and_bend_where_it_does():
    rows, new = synthetic(3000), synthetic(5000, seed=99)
    linear, additive = (
        fit(job_for(rows, model={"kind": kind}), rows, seed=0) for kind in ("linear", "additive")
    )
    assert auc_of(additive, new) > auc_of(linear, new) - 0.005
    rows, new = (each.assign(y=1 * (each["x3"].abs() > 1)) for each in (rows, new))
    assert auc_of(fit(job_for(rows, model={"kind": "additive"}), rows, seed=0), new) > 0.95


HOUSING = {"housing": {"categories": ["own", "rent", "boat"]}}


def with_housing(rows, seed=0):
    return rows.assign(housing=np.random.default_rng(seed).choice(["own", "rent"], len(rows)))


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"model": {"kind": "additive"}},
        {"model": {"kind": "mlp", "hidden": [16]}, "strategy": {"steps": 20}},
        {"strategy": {"name": "adaptive-clipping", "steps": 60}},
        {"strategy": {"variant": "published", "steps": 60}},
    ],
    ids=["linear", "additive", "mlp", "adaptive", "published"],
)
@pytest.mark.integration
def test_an_unused_one_hot_feature_leaves_the_probability_as_it_was(tables):
    rows = with_housing(synthetic(4000, bias=-2.5))
    columns, changes = HOUSING, [{"housing": None}, {"x3": np.nan}, {"housing": "boat"}]
    if "variant" in tables.get("strategy", {}):  # It releases no counts that show an absence.
        columns = {"housing": {"categories": ["own", "rent"]}}
    run, some = fit(job_for(rows, columns=columns, **tables), rows, seed=0), rows[:500]
    for change in changes:
        ratio = run.risk(some.assign(**change)).mean() / run.risk(some).mean()
        assert ratio == pytest.approx(1, abs=0.05)


def test_a_category_that_the_counts_hide_gets_its_effect_from_the_gradients():
    rows = with_housing(synthetic(6000, bias=-2.5))
    rows.loc[:49, ["housing", "y"]] = "boat", 1
    run = fit(job_for(rows, columns=HOUSING), rows, seed=0)
    assert run.risk(rows[:50]).mean() > 2 * run.risk(rows[:50].assign(housing="own")).mean()


def test_a_warm_start_keeps_what_it_learnt_of_a_category_that_is_now_unused():
    first, second = with_housing(synthetic(6000)), with_housing(synthetic(3000, seed=1))
    first.loc[:599, ["housing", "y"]] = "boat", 1
    asked = job_for(first, columns=HOUSING)
    earlier = fit(asked, first, seed=0)
    boats = second.assign(housing="boat")
    later = fit(asked, second, seed=0, start=earlier)
    assert later.risk(boats).mean() > 2 * later.risk(second).mean()


def test_a_network_starts_at_the_base_rate():
    rows = synthetic(3000, bias=-4)
    still = {"steps": 1, "learning_rate": 1e-6}
    run = fit(job_for(rows, epsilon=8.0, model={"kind": "mlp"}, strategy=still), rows, seed=0)
    mean = run.predict(rows, scores=True)["score_1"].mean()
    assert mean == pytest.approx(rows["y"].mean(), rel=0.25)


@pytest.mark.parametrize(("bias", "is_untrained"), [(0.9, True), (-1.1, False)])
def test_a_users_network_that_is_sure_of_something_counts_as_trained(bias, is_untrained):
    schema = job().replace(model={"indicators": False}).data
    layer = nn.Linear(schema.width - 1, 1)
    with torch.no_grad():
        layer.weight.zero_(), layer.bias.fill_(bias)
    model = ModelChoice(module=layer).build(schema)
    layout = model.layout(model.initial())
    assert (layout.is_untrained, layout.first_layer) == (is_untrained, (1, schema.width - 1))
    assert not model.layout(model.initial() + 1e-3).is_untrained


def test_the_evaluations_bins_lie_where_the_scores_are():
    rows = table(5000)
    run = fit(job(epsilon=8.0), rows, seed=0)
    scores = np.log(run.predict(rows, scores=True).pipe(lambda p: p["score_yes"] / p["score_no"]))
    counts = np.bincount(np.searchsorted(run.report["calibration"]["edges"], scores))
    assert counts.max() < 0.25 * len(rows)
