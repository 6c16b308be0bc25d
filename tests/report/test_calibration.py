"""Probabilities and the AUC, against scikit-learn and against curves that are known."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score

from flower_raco import Run, UserError, fit, frontier
from flower_raco.assessment.calibration import (
    calibrated,
    calibrated_probabilities,
    exact_counts,
    scored_probabilities,
    scores_of,
)
from flower_raco.assessment.evidence import Outcomes
from flower_raco.assessment.ranking import exact_auc
from flower_raco.constraints.estimate import z_score
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.gradients import loss
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.counts import BINS, STANDARD_EDGES

from helpers import COLUMNS, ROOT, job, quick_job, table

RECALL = {"kind": "recall", "bound": 0.95}
TEST = table(10_000, seed=1)


@pytest.fixture(scope="module")
def run():
    return fit(job(RECALL), table(20_000), seed=0)


def evaluated(logits, labels, rng, is_penalised=True, noise=1.0):
    """Return the calibration and the AUC under the noise of epsilon 1, times `noise`."""
    count = max(len(logits), 2)
    schema, sigma = job(data={"classes": list(range(count))}).data, noise * 25 * len(logits) ** 0.5
    mass = confusion_matrix(labels, loss.predictions(logits), labels=range(count))
    centred, sizes = rng.normal(mass, 10 * noise), rng.normal(mass.sum(axis=1), 15 * noise)
    histogram = NoisyHistogram.released(centred, sizes, 10 * noise, 15 * noise)
    outcomes = Outcomes(histogram, Strata(schema, ((),), ("site",)))
    released = rng.normal(exact_counts(logits, labels, STANDARD_EDGES), sigma)
    return calibrated(released, sigma, STANDARD_EDGES, schema, 1.0, is_penalised, outcomes)


def test_probabilities_are_calibrated_where_the_scores_are_not(run):
    found, outcomes = run.predict(TEST, risk=True, scores=True), TEST["y"] == "yes"
    pd.testing.assert_frame_equal(found.iloc[:, :3], run.predict(TEST))
    assert list(found)[3:] == ["risk", "score_no", "score_yes"]
    pd.testing.assert_series_equal(found["risk"], run.risk(TEST))
    np.testing.assert_array_equal(found["risk"], found["probability_yes"])
    np.testing.assert_allclose(found["probability_no"] + found["probability_yes"], 1)
    np.testing.assert_array_equal(found["prediction"] == "yes", found["score_yes"] > 0.5)

    def gap(column):
        shares, means = calibration_curve(outcomes, found[column], n_bins=10, strategy="quantile")
        return np.abs(shares - means).mean()

    assert gap("probability_yes") < 0.015 < 0.08 < gap("score_yes")
    assert found.sort_values("score_yes")["risk"].is_monotonic_increasing
    exact, auc = run.evaluate(TEST), roc_auc_score(outcomes, found["score_yes"])
    assert exact["calibration_error"]["estimate"] == pytest.approx(gap("risk"), abs=2e-4)
    assert exact["auc"]["estimate"] == pytest.approx(auc)
    assert run.report["auc"]["estimate"] == pytest.approx(auc, abs=0.015)
    low, high = run.report["auc"]["interval"]
    assert low <= auc <= high < low + 0.03
    assert run.report["exchanges"] == 20


def test_more_classes_have_a_risk_each(cli):
    trained, test = (
        fit(job(classes=3), table(20_000, classes=3), seed=0, out="run"),
        table(4000, 1, 3),
    )
    test.to_csv("test.csv", index=False)
    printed = pd.read_csv(io.StringIO(cli("predict", "run", "test.csv", "--risk", "--scores").out))
    risks = trained.risk(test)
    assert list(risks) == list(printed)[4:7] == ["risk_low", "risk_mid", "risk_high"]
    np.testing.assert_allclose(printed[list(risks)], risks, atol=1e-6)
    np.testing.assert_allclose(risks.sum(axis=1), 1)
    np.testing.assert_allclose(printed.filter(like="probability"), risks, atol=1e-6)
    each = [roc_auc_score(test["y"] == c, printed[f"score_{c}"]) for c in ("low", "mid", "high")]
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
        places = np.searchsorted(STANDARD_EDGES, scores) + BINS * labels
        counts = np.bincount(places, minlength=2 * BINS).reshape(1, 2, -1)
        calibration, auc = calibrated(
            rng.normal(counts, 25), 25, STANDARD_EDGES, schema, widening=1, is_penalised=True
        )
        covered += auc.interval[0] <= truth <= auc.interval[1]
        assert auc.estimate == pytest.approx(truth, abs=0.025)
        assert (
            np.abs(scored_probabilities(calibration, scores[None]) - expit(0.6 * scores - 2)).mean()
            < 0.012
        )
    assert covered >= 38


def test_with_nothing_to_count_a_probability_is_the_score():
    calibration, auc = calibrated(
        np.zeros((1, 2, BINS)), 25, STANDARD_EDGES, job().data, widening=1, is_penalised=True
    )
    assert (auc.estimate, auc.interval) == (None, [0, 1])
    scores = np.linspace(-5, 5, 11)[None]
    np.testing.assert_allclose(scored_probabilities(calibration, scores), expit(scores), atol=1e-3)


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
    found = Run.load("old").predict("test.csv", scores=True)
    np.testing.assert_array_equal(found.filter(like="probability_"), found.filter(like="score_"))
    exact = Run.load("old").evaluate("test.csv")
    assert ("auc" in exact, "calibration_error" in exact) == (True, False)
    with pytest.raises(UserError, match="a regression has no classes"):
        Run.load(stored.with_name("checkpoint-2") / "qop" / "finished").risk("test.csv")


def test_many_small_classes_get_probabilities_no_worse_than_their_scores():
    rng, count = np.random.default_rng(0), 30
    logits = 3 * rng.normal(size=(count, 6000))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(0)  # So the softmax is calibrated.
    calibration, _ = evaluated(logits, labels, rng, is_penalised=False)
    chances = calibrated_probabilities(calibration, scores_of(logits))
    assert log_loss(labels, chances.T) < log_loss(labels, softmax(logits, 0).T) + 0.03


def test_shifted_classes_get_their_shares_back_from_few_rows():
    rng, count = np.random.default_rng(0), 10
    logits = 1.5 * rng.normal(size=(count, 4000)) - np.linspace(0, 2.5, count)[:, None]
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(0)
    shifted, shares = logits + np.linspace(0, 3, count)[:, None], np.bincount(labels) / len(labels)
    chances = calibrated_probabilities(evaluated(shifted, labels, rng)[0], scores_of(shifted))
    assert np.abs(chances.mean(axis=1) - shares).sum() < 0.12
    assert np.abs(softmax(shifted, 0).mean(axis=1) - shares).sum() > 0.5


def test_a_small_table_under_a_recall_floor_has_probabilities_near_its_released_share():
    rows = table(9000)
    rows = rows[(rows["y"] == "no") | (rows.index % 6 == 0)]  # About 7 in 100 are left positive.
    ratios = []
    for seed in range(5):
        trained = fit(job(RECALL | {"bound": 0.8}), rows.sample(1500, random_state=seed), seed=seed)
        ratios.append(trained.risk(rows).mean() / trained.report["classes"][1]["share"]["estimate"])
    assert np.median(np.abs(np.log(ratios))) < 0.2


@pytest.mark.parametrize("outputs", [1, 4])
def test_an_unpenalised_prediction_is_the_likeliest_class_even_if_the_counts_disagree(outputs):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(outputs, 20_000))
    truth = np.vstack([np.ones(20_000), logits[-3:]]) + rng.gumbel(size=(max(outputs, 2), 20_000))
    for is_penalised in (False, True):
        calibration, _ = evaluated(logits, truth.argmax(0), rng, is_penalised)
        likeliest = calibrated_probabilities(calibration, scores_of(logits)).argmax(0)
        assert (likeliest == loss.predictions(logits)).all() == (not is_penalised)


def test_new_probabilities_keep_the_order_of_all_scores_and_stored_ones_stay_flat(run):
    scores = np.linspace(-60, 60, 1201)[None]
    stored = Run.load(ROOT / "tests" / "fixtures" / "checkpoint-5" / "finished")
    new, old = (
        scored_probabilities(each.typed_report.calibration, scores)[0] for each in (run, stored)
    )
    assert (np.diff(new) > 0).all()
    assert np.ptp(old[scores[0] > 9]) == 0


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize(
    ("scale", "shift"), [(0.02, -5.2), (0.3, -5.5), (1, -30), (40, 0), (-1, 0), (0, 0)]
)
def test_the_interval_covers_however_few_bins_the_scores_fall_into(scale, shift, noise):
    rng = np.random.default_rng(0)
    merits = rng.normal(size=300_000)
    labels, scores = 1 * (rng.random(len(merits)) < expit(2 * merits - 7)), scale * merits + shift
    low, high = evaluated(scores[None, :40_000], labels[:40_000], rng, noise=noise)[1].interval
    assert low <= roc_auc_score(labels, scores) <= high


def test_a_regression_has_no_scores():
    trained = Run.load(ROOT / "tests" / "fixtures" / "checkpoint-2" / "qop" / "finished")
    trained.job = trained.job.replace(data={"label": "y", "range": [0, 1], "columns": COLUMNS})
    with pytest.raises(UserError, match="a regression has no classes"):
        trained.predict(TEST, scores=True)
