"""Weighted records, against repeated rows, Fairlearn, scikit-learn and sums by hand."""

import math

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from sklearn.linear_model import LinearRegression
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

import flower_raco as raco
from flower_raco import DataWarning, RaCOClassifier, UserError
from flower_raco.constraints.algebra import Rates
from flower_raco.constraints.estimate import rate_intervals
from flower_raco.constraints.histogram import SampledHistogram
from flower_raco.constraints.weighting import Weighting
from flower_raco.core.records.encoding import encode
from flower_raco.core.records.records import Records
from flower_raco.job.planning import make_plan

from helpers import (
    COLUMNS,
    PARITY,
    DeployedGrid,
    Serving,
    approve,
    edit,
    job,
    make_sites,
    stop_after,
    table,
)

WEIGHT = {"column": "w", "max": 10}
FEW_STEPS = {"steps": 4}


def surveyed(rows=2000, seed=0):
    """Whole weights from 1 to 8, which are larger for men and for high scores."""
    found = table(rows, seed)
    base = np.random.default_rng(seed).integers(1, 3, rows)
    return found.assign(w=base * (1 + (found["sex"] == "M")) * (1 + (found["score"] > 0.5)))


def weighted(*constraints, data=None, **settings):
    return job(*constraints, data={"weight": WEIGHT, **(data or {})}, **settings)


def kish(weights):
    return weights.sum() ** 2 / (weights**2).sum()


ROWS = surveyed()


@pytest.fixture(scope="module")
def noiseless():
    return raco.fit(weighted(PARITY | {"on": "records"}, epsilon=math.inf), ROWS, split=2)


@pytest.mark.parametrize(
    ("kind", "constraints", "largest"),
    [("linear", [], 8), ("additive", [PARITY], 50)],
)
def test_whole_weights_give_the_model_of_repeated_rows(kind, constraints, largest):
    def probabilities(rows, **data):
        asked = job(*constraints, data=data, epsilon=math.inf).replace(model={"kind": kind})
        return raco.fit(asked, rows).predict(ROWS.drop(columns="w"))["probability_yes"]

    rows = ROWS[:600]
    repeated = probabilities(rows.loc[rows.index.repeat(rows["w"])])
    own = probabilities(rows, weight={"column": "w", "max": largest})
    assert np.abs(own - repeated).max() < 0.002


@pytest.mark.parametrize("is_private_evaluation", [True, False])
def test_figures_are_fairlearns_and_scikit_learns(noiseless, is_private_evaluation):
    found = noiseless.report if is_private_evaluation else noiseless.evaluate(ROWS)
    predicted, weights = noiseless.predict(ROWS), {"sample_weight": ROWS["w"]}
    actual, positive = ROWS["y"] == "yes", predicted["prediction"] == "yes"
    gap = demographic_parity_difference(actual, positive, sensitive_features=ROWS["sex"], **weights)
    assert found["constraints"][0]["estimate"] == pytest.approx(gap, abs=1e-6)
    assert found["accuracy"]["estimate"] == pytest.approx(
        accuracy_score(actual, positive, **weights)
    )
    auc = roc_auc_score(actual, predicted["probability_yes"], **weights)
    assert found["auc"]["estimate"] == pytest.approx(
        auc, abs=0.01 if is_private_evaluation else 1e-6
    )
    assert found["records"] == 2000 == pytest.approx(np.sum(found["confusion"]), abs=2)
    assert found["weights"]["total"] == pytest.approx(ROWS["w"].sum())
    assert found["weights"]["effective_records"] == pytest.approx(kish(ROWS["w"]), rel=0.01)
    sizes = {rate["size"] for rate in found["constraints"][0]["rates"]}
    assert sizes >= set(ROWS["sex"].value_counts())


def test_the_mean_cost_is_weighted():
    costs = {"false_negative": 5, "false_positive": 1}
    run = raco.fit(weighted(strategy=FEW_STEPS, epsilon=math.inf).replace(costs=costs), ROWS)
    is_wrong = run.predict(ROWS)["prediction"] != ROWS["y"]
    expected = np.average(is_wrong * np.where(ROWS["y"] == "yes", 5, 1), weights=ROWS["w"])
    assert run.report["mean_cost"]["estimate"] == pytest.approx(expected)


def test_equal_weights_give_the_intervals_of_no_weights(noiseless):
    plain = raco.Run(
        noiseless.job.replace(data=job().data),
        noiseless.parameters,
        noiseless.report,
        noiseless.history,
    )
    own, expected = noiseless.evaluate(ROWS.assign(w=6)), plain.evaluate(ROWS)
    for name in ("accuracy", "auc"):
        assert own[name]["interval"] == pytest.approx(expected[name]["interval"])


def test_a_rates_interval_allows_for_heavy_records_in_its_numerator():
    # 1,000 records of weight 1 are predicted as the class, and 40,000 of weight 0.1 are not.
    sums = np.array([[[4_000, 1_000]], [[400, 1_000]], [[40_000, 1_000]]], float)
    counts = SampledHistogram(sums[0], weighting=Weighting.exact(sums))
    rate = Rates([(np.array([[False, True]]), np.array([[True, True]]))])
    found = rate_intervals(rate, counts, z=1.0)
    by_delta_method = math.sqrt(1_000 * 0.8**2 + 400 * 0.2**2) / 5_000
    assert (found.high - found.low)[0] / 2 == pytest.approx(by_delta_method, rel=1e-3)


def test_noise_seldom_makes_the_effective_number_too_large():
    noises = np.random.default_rng(0).normal(0, 30, (500, 2, 1, 1))
    units = [Weighting.released(np.array([[1000.0]]), 200 + each, 30).unit for each in noises]
    assert np.quantile(units, 0.05) > 0.2
    assert max(units) < 0.4
    assert Weighting.released(np.array([[-5.0]]), noises[0], 30).unit == 1


def test_a_site_gives_every_odd_weight_a_fixed_treatment_and_stores_it(tmp_path):
    rows = ROWS[:9].assign(
        w=[2.5, "5", 11, 1e300, 0, -1, None, "heavy", math.inf], id=list("aabcdefgh")
    )
    encode(rows, weighted(data={"person": "id"}).data).save(tmp_path / "snapshot")
    assert Records.load(tmp_path / "snapshot").weights.tolist() == [0.125, 0.25, 1, 1]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "1 of 2,000 rows have no weight"),
        (-1, "negative or infinite"),
        (12, "above its max of 10"),
    ],
)
def test_the_owner_is_told_of_odd_weights(noiseless, cell, message):
    with pytest.warns(DataWarning, match=message):
        noiseless.evaluate(ROWS.assign(w=[cell, *ROWS["w"][1:]]))


def test_weights_that_cannot_work_are_refused(noiseless):
    with pytest.raises(UserError, match="no row has a weight above 0"):
        noiseless.evaluate(ROWS.assign(w=0))
    with pytest.raises(UserError, match="'age' is the weight"):
        job(data={"weight": {"column": "age", "max": 80}})
    published = {"name": "qop", "variant": "published", "assume_interpolation": True}
    with pytest.raises(UserError, match=r"takes no data\.weight"):
        weighted(data={"rows": 2000}, strategy=published)
    with pytest.warns(DataWarning, match="lower one"), pytest.raises(UserError, match="rounding"):
        raco.fit(weighted(epsilon=math.inf), ROWS.assign(w=1e-4))


def test_only_a_weighted_plan_has_sums_of_weights():
    assert "weight" not in make_plan(job(PARITY), 2).text
    assert make_plan(weighted(PARITY), 2).rounds == make_plan(job(PARITY), 2).rounds


def test_a_run_resumes_only_with_the_same_weights_and_reports_the_caveat(tmp_path):
    asked, options = weighted(PARITY, strategy=FEW_STEPS), {"seed": 0, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        raco.fit(asked, ROWS, progress=stop_after(3), **options)
    with pytest.raises(UserError, match="have changed"):
        raco.fit(asked, ROWS.assign(w=[9, *ROWS["w"][1:]]), resume=True, **options)
    resumed = raco.fit(asked, ROWS, resume=True, **options)
    # The weights' own scale must not matter under noise.
    scaled = asked.with_changes(["data.weight.max=10240"])
    whole = raco.fit(scaled, ROWS.assign(w=1024 * ROWS["w"]), seed=0)
    np.testing.assert_array_equal(resumed.parameters, whole.parameters)
    assert raco.Run.load(tmp_path).report["weight"] == WEIGHT
    assert "fitted to these records, as by raking" in (tmp_path / "report.html").read_text()


def test_a_regression_is_weighted_least_squares():
    # The slope is 1 in the light rows and 3 in the heavy ones.
    rows = ROWS.assign(w=np.resize([1, 9], 2000), y=np.resize([1, 3], 2000) * ROWS["score"])
    data = {"classes": [], "range": [-12, 12], "columns": {"score": COLUMNS["score"]}}
    run = raco.fit(weighted(data=data, epsilon=math.inf), rows, seed=0)
    expected = (
        LinearRegression().fit(rows[["score"]], rows["y"], rows["w"]).predict(rows[["score"]])
    )
    predicted = run.predict(rows)["prediction"]
    assert np.abs(predicted - expected).mean() < 0.05
    truth = r2_score(rows["y"], predicted, sample_weight=rows["w"])
    assert run.evaluate(rows)["r_squared"]["estimate"] == pytest.approx(truth)
    low, high = run.report["r_squared"]["interval"]
    assert low < truth < high
    assert run.report["records"] == pytest.approx(2000, rel=0.1)


def test_a_validation_weights_each_sites_figures(noiseless):
    parts = [ROWS[:500], ROWS[500:]]
    report = raco.validate(noiseless.job, parts, run=noiseless, by_site=True).report
    for rows, own in zip(parts, report["by_site"].values(), strict=True):
        is_right = noiseless.predict(rows)["prediction"].to_numpy() == rows["y"]
        assert own["accuracy"]["estimate"] == pytest.approx(np.average(is_right, weights=rows["w"]))
        assert own["weights"]["effective_records"] == pytest.approx(kish(rows["w"]), abs=1)
    assert not report["drift"]["shifted"]


def test_adapting_follows_the_heavy_rows():
    shared = raco.fit(weighted(strategy=FEW_STEPS, epsilon=math.inf), ROWS)
    site = pd.concat([ROWS[:300].assign(y="yes", w=9), ROWS[:300].assign(y="no", w=1)])
    adapted = raco.adapt(shared, site)
    assert adapted.predict(site)["probability_yes"].mean() == pytest.approx(0.9, abs=0.03)
    assert adapted.report["records"] == 600


def test_a_description_counts_each_record_once_and_describes_the_weights():
    with pytest.warns(UserWarning, match="counts every record once"):
        found = raco.describe(weighted(epsilon=math.inf), ROWS)
    assert found.job.data.rows == 2000
    assert found.job.data.weight == weighted().data.weight
    assert "w" in set(found.table["column"])


def test_the_classifier_takes_sample_weight_only_with_a_declared_max():
    settings = {"bounds": (-4, 4), "classes": ["no", "yes"], "epsilon": math.inf}
    rows = ROWS[:300].sample(frac=1, random_state=0)
    features, labels, weights = rows[["score"]], rows["y"], rows["w"]
    with pytest.raises(UserError, match="needs max_weight"):
        RaCOClassifier(**settings).fit(features, labels, sample_weight=weights)
    own = RaCOClassifier(**settings, max_weight=8).fit(features, labels, sample_weight=weights)
    repeats = rows.index.repeat(weights)
    expected = RaCOClassifier(**settings).fit(features.loc[repeats], labels[repeats])
    assert own.predict_proba(features) == pytest.approx(expected.predict_proba(features), abs=0.002)


@pytest.mark.integration
def test_a_serving_site_reads_weights_under_its_own_name_and_odd_ones_stop_nothing(tmp_path):
    odd = ROWS[:3].assign(w=[None, -1, math.inf])
    rows = pd.concat([ROWS, odd]).rename(columns={"w": "Gewicht"})
    paths = make_sites(tmp_path, {"north": rows}, epsilon=20.0)
    edit(paths["north"], "[columns]", '[columns]\nw = "Gewicht"')
    asked = weighted(strategy=FEW_STEPS, epsilon=10.0, federation={"sites": ["north"]})
    approve(paths, asked)
    served = raco.RaCO.from_job(asked).start(DeployedGrid(paths, app=Serving()))
    for run in (served, raco.fit(asked, paths["north"])):
        assert run.report["weights"]["total"] == pytest.approx(ROWS["w"].sum(), rel=0.1)


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": {"name": "qop"}},
        {"strategy": {"name": "adaptive-clipping", "steps": 12, "sample_rate": 1.0}},
        {"strategy": FEW_STEPS, "federation": {"min_sites": 2, "by_site": True}},
    ],
)
def test_other_plans_follow_the_heavy_rows(settings):
    # The heavy rows say the opposite of the light ones.
    flipped = ROWS.assign(y=ROWS["y"].map({"yes": "no", "no": "yes"}), w=10)
    rows = pd.concat([ROWS.assign(w=1), flipped], ignore_index=True)
    run = raco.fit(weighted(epsilon=10.0, **settings), rows, split=3, seed=0)
    assert run.evaluate(flipped)["auc"]["estimate"] > 0.8
    assert run.report["records"] == pytest.approx(4000, rel=0.1)
