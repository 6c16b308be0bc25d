"""Risks and the AUC, against scikit-learn and against curves that are known."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, roc_auc_score

from flower_raco import Run, UserError, fit, frontier
from flower_raco.assessment.calibration import (
    MIDDLES,
    calibrated,
    exact_counts,
    risks_of,
    scores_of,
)
from flower_raco.assessment.ranking import exact_auc
from flower_raco.constraints.estimate import z_score
from flower_raco.statistics.scores import EDGES

from helpers import ROOT, job, quick_job, table

RECALL = {"kind": "recall", "bound": 0.95}
TEST = table(10_000, seed=1)


@pytest.fixture(scope="module")
def run():
    return fit(job(RECALL), table(20_000), seed=0)


def test_risks_are_calibrated_where_the_probabilities_are_not(run):
    found, outcomes = run.predict(TEST, risk=True), TEST["y"] == "yes"
    pd.testing.assert_frame_equal(found.drop(columns="risk"), run.predict(TEST))
    pd.testing.assert_series_equal(found["risk"], run.risk(TEST))

    def gap(column):
        shares, means = calibration_curve(outcomes, found[column], n_bins=10, strategy="quantile")
        return np.abs(shares - means).mean()

    assert gap("risk") < 0.015 < 0.08 < gap("probability_yes")
    assert found.sort_values("probability_yes")["risk"].is_monotonic_increasing
    exact, auc = run.evaluate(TEST), roc_auc_score(outcomes, found["probability_yes"])
    assert exact["calibration_error"]["estimate"] == pytest.approx(gap("risk"), abs=2e-4)
    assert exact["auc"]["estimate"] == pytest.approx(auc)
    assert run.report["auc"]["estimate"] == pytest.approx(auc, abs=0.015)
    assert run.report["exchanges"] == 20


def test_more_classes_have_a_risk_each(cli):
    trained, test = (
        fit(job(classes=3), table(20_000, classes=3), seed=0, out="run"),
        table(4000, 1, 3),
    )
    test.to_csv("test.csv", index=False)
    printed = pd.read_csv(io.StringIO(cli("predict", "run", "test.csv", "--risk").out))
    risks = trained.risk(test)
    assert list(risks) == list(printed)[-3:] == ["risk_low", "risk_mid", "risk_high"]
    np.testing.assert_allclose(printed[list(risks)], risks, atol=1e-6)
    np.testing.assert_allclose(risks.sum(axis=1), 1)
    each = [
        roc_auc_score(test["y"] == c, printed[f"probability_{c}"]) for c in ("low", "mid", "high")
    ]
    exact = trained.evaluate(test)
    assert exact["auc"]["estimate"] == pytest.approx(np.mean(each), abs=1e-4)
    assert exact["calibration_error"]["estimate"] < 0.025


def test_risks_are_of_rows_where_people_with_many_rows_are_unlike_the_others():
    rows = table(30_000).assign(id=lambda t: np.where(t["y"] == "yes", -t.index // 4, t.index))
    trained = fit(job(data={"person": "id"}, epsilon=10.0), rows, seed=0)
    share = (rows["y"] == "yes").mean()
    assert trained.report["classes"][1]["share"]["estimate"] < share - 0.05
    assert trained.risk(rows).mean() == pytest.approx(share, abs=0.01)


def test_a_known_curve_is_found_and_the_intervals_cover():
    rng, schema, covered = np.random.default_rng(0), job().data, 0

    def sample(size):
        scores = rng.normal(0, 1.5, size)
        return scores, rng.random(size) < expit(0.6 * scores - 2)

    truth = roc_auc_score(*sample(400_000)[::-1])
    for _ in range(40):
        scores, labels = sample(30_000)
        places = np.searchsorted(EDGES, scores) + len(MIDDLES) * labels
        counts = np.bincount(places, minlength=2 * len(MIDDLES)).reshape(1, 2, -1)
        calibration, auc = calibrated(
            rng.normal(counts, 25), 25, schema, widening=1, is_priced=True
        )
        covered += auc.interval[0] <= truth <= auc.interval[1]
        assert auc.estimate == pytest.approx(truth, abs=0.025)
        assert np.abs(risks_of(calibration, scores[None]) - expit(0.6 * scores - 2)).mean() < 0.012
    assert covered >= 38


def test_with_nothing_to_count_a_risk_is_the_probability():
    calibration, auc = calibrated(
        np.zeros((1, 2, len(MIDDLES))), 25, job().data, widening=1, is_priced=True
    )
    assert auc.estimate is None
    scores = np.linspace(-5, 5, 11)[None]
    np.testing.assert_allclose(risks_of(calibration, scores), expit(scores))


def test_the_exact_auc_by_hand():
    # Of the four pairs, one is tied and the others are in order.
    found = exact_auc(np.array([[1.0, 2, 2, 3]]), np.array([[False, False, True, True]]))
    assert found.estimate == 0.875
    assert found.interval == pytest.approx([0.875 - z_score(1) * 0.125, 1], abs=1e-4)
    assert exact_auc(np.array([[1.0, 2]]), np.array([[True, True]])).estimate is None


def test_every_point_of_a_frontier_has_risks():
    points = frontier(quick_job(epsilon=10.0), table(), [0.1], seed=0).points.values()
    assert [point.report["auc"]["estimate"] > 0.8 for point in points] == [True, True]
    assert len({point.risk(TEST[:1]).item() for point in points}) == 2


def test_a_run_saved_without_a_calibration_says_so(cli):
    stored = ROOT / "tests" / "fixtures" / "format-1"
    shutil.copytree(stored / "finished", "old")
    shutil.copy(stored / "north.csv", "test.csv")
    refused = cli("predict", "old", "test.csv", "--risk")
    assert (refused.status, refused.out, "has no calibration" in refused.err) == (2, "", True)
    exact = Run.load("old").evaluate("test.csv")
    assert ("auc" in exact, "calibration_error" in exact) == (True, False)
    with pytest.raises(UserError, match="no calibration, since qop"):
        fit(job(strategy={"name": "qop"}), TEST).risk(TEST)


def test_many_small_classes_get_risks_no_worse_than_their_probabilities():
    rng, count = np.random.default_rng(0), 60
    logits = 3 * rng.normal(size=(count, 9000))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(0)  # So the softmax is calibrated.
    schema = job(data={"classes": list(range(count))}).data
    released = rng.normal(exact_counts(logits, labels), 100)
    calibration, _ = calibrated(released, 100, schema, 1.0, is_priced=False)
    risks = risks_of(calibration, scores_of(logits))
    assert log_loss(labels, risks.T) < log_loss(labels, softmax(logits, 0).T) + 0.03
