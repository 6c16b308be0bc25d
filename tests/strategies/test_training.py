"""Whole training runs, judged by exact metrics on their own records."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference, false_negative_rate
from sklearn.linear_model import LogisticRegression

from flower_raco import FalseNegativeRate, Job, fit, rate
from flower_raco.core.records.encoding import encode
from flower_raco.data.adult import JOB
from flower_raco.job.planning import make_plan
from flower_raco.strategies.raco.published import PublishedRaCO

from helpers import COLUMNS, PARITY, exact_sums, job, summation_of, table

ROWS = table(20_000)


def excesses(run, data):
    return [
        (entry["estimate"] - entry["bound"]) * (1 if entry["limit"] == "at most" else -1)
        for entry in run.evaluate(data)["constraints"]
    ]


def accuracy(run, data):
    return run.evaluate(data)["accuracy"]["estimate"]


@pytest.mark.parametrize("trust", ["local", "secure", "trusted"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.integration
def test_without_noise_ten_unlike_sites_give_one_sites_model(trust, classes):
    rows = table(3000, classes=classes).sort_values(["sex", "y", "age"])
    edges = [0, 0, 1, 40, 500, 900, 1500, 1600, 2200, 2900, 3000]
    sites = [rows.iloc[start:stop] for start, stop in pairwise(edges)]
    asked = job(PARITY, classes=classes, epsilon=math.inf, trust=trust)
    one, ten = fit(asked, rows), fit(asked, sites)
    # Each site rounds once, after it has applied the whitening matrix to its exact sum.
    np.testing.assert_allclose(ten.parameters, one.parameters, rtol=0, atol=1e-5)
    assert ten.predict(rows)["prediction"].equals(one.predict(rows)["prediction"])
    assert (ten.report["private"], ten.report["epsilon"], ten.report["sites"]) == (False, None, 10)


def test_without_whitening_the_spread_over_sites_changes_no_bit():
    rows = table(600)
    strategy = {"variant": "published", "sample_rate": 1.0, "steps": 10}
    asked = job(PARITY, epsilon=math.inf, strategy=strategy)
    one, three = fit(asked, rows), fit(asked, [rows[:1], rows[1:250], rows[250:]])
    np.testing.assert_array_equal(three.parameters, one.parameters)


@pytest.mark.parametrize(
    "strategy",
    [
        {"steps": 300},
        {"variant": "published", "sample_rate": 1.0, "steps": 600, "learning_rate": 0.6},
    ],
)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.integration
def test_without_noise_or_constraints_it_is_logistic_regression(strategy, classes):
    rows, asked = (
        table(1500, classes=classes),
        job(classes=classes, epsilon=math.inf, strategy=strategy),
    )
    records = encode(rows, asked.data)
    features = records.inputs.dense()
    expected = LogisticRegression(C=1e6, max_iter=2000).fit(features, records.labels)
    found = fit(asked, rows).predict(rows, scores=True).iloc[:, -1]
    assert np.abs(found - expected.predict_proba(features)[:, -1]).mean() < 0.01


@pytest.mark.parametrize(
    "constraint",
    [
        PARITY,
        {"kind": "demographic_parity", "by": ["sex", "region"], "bound": 0.12},
        {"kind": "demographic_parity", "by": "region", "compare": "rest", "bound": 0.04},
        {"kind": "equalized_odds", "by": "sex", "bound": 0.04},
        {"kind": "equal_opportunity", "by": "sex", "bound": 0.04},
        {"kind": "accuracy_parity", "by": "sex", "bound": 0.02},
        {"kind": "parity_ratio", "by": "sex", "bound": 0.8},
        {"kind": "false_negative_rate", "by": "sex", "bound": 0.1},
        {"kind": "false_positive_rate", "bound": 0.02},
        {"kind": "positive_rate", "by": "region", "bound": 0.25},
        {"kind": "precision", "bound": 0.9},
        {"kind": "recall", "bound": 0.88},
        {"kind": "coverage", "bound": 0.5},
        {"kind": "churn", "column": "old", "bound": 0.12},
        rate("yes", among={"sex": "F"}) >= 0.9 * rate("yes", among={"sex": "M"}),
    ],
    ids=lambda c: dict(c)["kind"],
)
@pytest.mark.integration
def test_the_defaults_meet_a_bound_that_a_free_model_misses(constraint):
    rows = ROWS.assign(old=np.where(ROWS["score"] > 0.5, "yes", "no"))
    data = {"columns": COLUMNS | {"old": {"categories": ["no", "yes"], "feature": False}}}
    asked = job(dict(constraint) | {"on": "records"}, data=data)
    free, run = fit(asked.replace(constraints=()), rows, seed=0), fit(asked, rows, seed=0)
    free.job = asked
    assert excesses(free, rows)[0] > 0.005
    assert excesses(run, rows)[0] <= 0
    assert accuracy(run, rows) > 0.72
    assert run.report["exchanges"] == 20


def test_several_bounds_on_three_classes():
    rows = table(30_000, classes=3)
    asked = job(PARITY, {"kind": "recall", "classes": "mid", "bound": 0.75}, classes=3)
    run = fit(asked, rows, seed=0)
    assert max(excesses(run, rows)) <= 0
    assert accuracy(run, rows) > 0.58


def test_a_bound_on_the_gap_between_sites():
    lucky = np.random.default_rng(0).random(len(ROWS)) < np.where(
        ROWS["region"] == "west", 0.9, 0.3
    )
    sites = [ROWS[lucky], ROWS[~lucky]]
    run = fit(job({"kind": "demographic_parity", "by": "@site", "bound": 0.02}), sites, seed=0)
    shares = [(run.predict(site)["prediction"] == "yes").mean() for site in sites]
    assert abs(shares[0] - shares[1]) == pytest.approx(excesses(run, sites)[0] + 0.02)
    assert excesses(run, sites)[0] <= 0 < run.history["multiplier_1"].iloc[-1]
    assert run.evaluate(ROWS)["constraints"][0]["verdict"] == "undecided"


@pytest.mark.integration
def test_the_default_variant_takes_a_sample_rate():
    run = fit(job(PARITY | {"on": "records"}, strategy={"sample_rate": 0.25}), ROWS, seed=0)
    assert run.report["releases"][1]["sample_rate"] == 0.25
    assert excesses(run, ROWS)[0] <= 0.003
    assert accuracy(run, ROWS) > 0.8


def test_bounds_that_conflict_leave_a_useful_model_and_name_each_other():
    kinds = ["false_negative_rate", "false_positive_rate"]
    run = fit(job(*({"kind": kind, "bound": 0.02} for kind in kinds)), ROWS, seed=0)
    first, second = run.report["constraints"]
    assert (first["verdict"], second["verdict"]) == ("missed", "missed")
    assert "conflict with false positive rate" in first["advice"]
    misses, false_alarms = excesses(run, ROWS)
    assert misses == pytest.approx(false_alarms, abs=0.04)
    assert accuracy(run, ROWS) > accuracy(fit(job(), ROWS, seed=0), ROWS) - 0.02


@pytest.mark.parametrize(
    ("kept", "advice"), [(0, "merging small groups"), (500, "an epsilon of about")]
)
def test_a_group_too_small_to_resolve_is_named_and_does_no_harm(kept, advice):
    west = ROWS["region"] == "west"
    rows = pd.concat([ROWS[~west], ROWS[west].head(kept)])
    odds = {"kind": "equalized_odds", "by": "region", "bound": 0.08, "on": "records"}
    run = fit(job(odds), rows, seed=0)
    (entry,) = run.report["constraints"]
    assert entry["verdict"] == "undecided"
    assert "region west" in entry["advice"]
    assert advice in entry["advice"]
    assert accuracy(run, rows) > accuracy(fit(job(), rows, seed=0), rows) - 0.01


def test_a_constant_model_is_flagged():
    run = fit(job({"kind": "positive_rate", "bound": 0.0}), ROWS, seed=0)
    assert "constant" in run.report["warnings"][0]
    assert fit(job(PARITY), ROWS, seed=0).report["warnings"] == []


@pytest.mark.parametrize("variant", ["default", "published"])
@pytest.mark.parametrize(("rows", "epsilon"), [(1, 1.0), (30, 0.001), (200, 1000.0), (3, math.inf)])
@pytest.mark.integration
def test_any_size_and_budget_gives_a_finite_model(variant, rows, epsilon):
    constraints = (
        PARITY,
        {"kind": "precision", "bound": 1.0},
        {"kind": "parity_ratio", "by": "region", "bound": 1.0},
    )
    strategy = {"variant": variant, "sample_rate": 1.0, "steps": 56}
    run = fit(job(*constraints, epsilon=epsilon, strategy=strategy), table(rows), seed=0)
    assert np.isfinite(run.parameters).all()
    assert run.files()["report.json"]


def test_rates_are_averages_over_people():
    frequent = pd.concat([ROWS[ROWS["y"] == "yes"].head(1)] * 5000).assign(id="frequent")
    rows = pd.concat([ROWS.assign(id=[f"p{n}" for n in range(len(ROWS))]), frequent])
    report = fit(job(PARITY, data={"person": "id"}), rows, split=3, seed=0).report
    assert report["person"] == "id"
    assert report["records"] == pytest.approx(len(ROWS), abs=200)
    assert report["classes"][1]["share"]["estimate"] == pytest.approx(
        (ROWS["y"] == "yes").mean(), abs=0.01
    )


def test_adult_meets_its_bounds_by_fairlearns_measure(adult):
    training, test = adult
    asked = Job.load(JOB)
    asked = asked.replace(constraints=[*asked.constraints, FalseNegativeRate(bound=0.45)])
    run = fit(asked, training, split=5, seed=0)
    truth, predicted = training["income"] == ">50K", run.predict(training)["prediction"] == ">50K"
    exact = [
        demographic_parity_difference(truth, predicted, sensitive_features=training["sex"]),
        false_negative_rate(truth, predicted),
    ]
    for entry, value in zip(run.report["constraints"], exact, strict=True):
        assert entry["interval"][0] <= value <= min(entry["interval"][1], entry["bound"])
    assert accuracy(run, test) > 0.82


@pytest.mark.integration
def test_the_published_variant_on_adult(adult):
    training, test = adult
    run = fit(Job.load(JOB, ["strategy.variant=published"]), training, seed=0)
    assert run.report["exchanges"] == 2002
    assert accuracy(run, test) >= 0.825
    assert excesses(run, training)[0] <= 0


def test_one_published_step_by_hand():
    """Two records, x = +1 (F, yes) and x = -1 (M, no), with weight ln(3)/2 and temperature 2.

    Their probabilities of yes are 3/4 and 1/4, so M - F is -1/2 and F - M is 1/2. With a
    multiplier of 1 on F - M, a total of 2 and groups of size 1, predicting yes costs +2 in F and
    -2 in M. A logit's gradient is 2 (p - y) + 2 p (1 - p) * penalty: -1/2 + 3/4 for the first and
    1/2 - 3/4 for the second. Both gradients have norm sqrt(2)/4, and are clipped to sqrt(2)/8.
    """
    columns = {"x": {"min": -1, "max": 1}, "sex": {"categories": ["F", "M"], "feature": False}}
    settings = {"sample_rate": 1.0, "learning_rate": 0.4, "dual_rate": 0.2, "clip": 2**0.5 / 8}
    asked = job(
        PARITY | {"undeclared": "exclude"},
        data={"columns": columns},
        strategy={"variant": "published", **settings},
        epsilon=1000.0,
    ).replace(model={"indicators": False})
    plan = make_plan(asked, 1)
    rows = pd.DataFrame({"x": [1, -1], "sex": ["F", "M"], "y": ["yes", "no"]})
    batch, weight = summation_of(encode(rows, asked.data), plan), math.log(3) / 2
    algorithm = PublishedRaCO(
        asked.strategy, plan, asked.inequalities(["1"]), np.array([[2 * weight, 0.0]])
    )
    algorithm.multipliers = np.array([1.0, 0.0])
    for number in (1, 2):
        release = plan.release_in(number).model_copy(update={"noise_multiplier": 0.0})
        algorithm.update(release, exact_sums(batch, release, algorithm.broadcast(release)), number)
    np.testing.assert_allclose(
        algorithm.optimizer.parameters, [[weight - 0.4 * (1 / 8 + 1 / 8) / 2, 0]], atol=2**-14 / 8
    )
    np.testing.assert_allclose(algorithm.multipliers, [1 + 0.2 * (0.5 - 0.05), 0])


@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.integration
def test_a_recall_floor_on_a_rare_label_that_is_hard_to_tell_among_people(model):
    """A free model predicts nobody as `yes`, so at first no record is near the boundary."""
    rng, rows = np.random.default_rng(0), table(12_000)
    is_rare = rng.random(len(rows)) < 0.05 * np.exp(0.5 * rows["score"])
    rows = rows.assign(y=np.where(is_rare, "yes", "no"), id=rng.integers(9000, size=len(rows)))
    asked = job({"kind": "recall", "bound": 0.6}, data={"person": "id"}, epsilon=3.0)
    run = fit(asked.replace(model={"kind": model}), rows, seed=0)
    assert excesses(run, rows)[0] <= 0
    assert accuracy(run, rows) > 0.5


def test_groups_are_counted_without_labels_only_where_no_constraint_reads_them():
    def apart(*constraints, **settings):
        return make_plan(job(*constraints, **settings), 1).label_apart

    of_women = rate("yes", among={"sex": "F"}) <= 0.3
    assert apart(PARITY, {"kind": "coverage", "bound": 0.1}, of_women)
    assert not apart(PARITY, {"kind": "recall", "bound": 0.5})
    assert not apart(rate("yes", among={"sex": "F", "y": "no"}) <= 0.3)
    assert not apart({"kind": "coverage", "bound": 0.1})
    assert not apart(PARITY, strategy={"variant": "published", "sample_rate": 1.0})


def test_a_bound_on_everyone_is_counted_in_full_beside_many_groups():
    columns = COLUMNS | {"sex": {"categories": ["F", "M", *range(20)]}}
    asked = job(PARITY, {"kind": "coverage", "bound": 0.1}, data={"columns": columns}, epsilon=10.0)
    _, overall = fit(asked.replace(strategy={"steps": 2}), table(3000), seed=0).report[
        "constraints"
    ]
    assert overall["rates"][0]["size"] == pytest.approx(3000, abs=50)
