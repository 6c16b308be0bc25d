"""How the score histogram's bins are chosen, and that every kind of run uses the right ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from flower_raco import Run, adapt, fit, frontier, tune
from flower_raco.assessment.calibration import (
    calibrated,
    exact_counts,
    scored_probabilities,
    scores_of,
    sliced_counts,
)
from flower_raco.assessment.evidence import edges_for
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.counts import STANDARD_EDGES
from flower_raco.strategies.raco.few_rounds import FewRoundRaCO

from helpers import CLASSES, job, quick_job, stop_after, table

SIGMA = 25.0
"""About the noise in a count of scores at epsilon 1."""


def moments(mean, deviation, classes=1):
    return np.full(classes, mean, float), np.full(classes, deviation, float)


def widths(edges):
    return np.median(np.diff(edges))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(-1e3, 1e9), min_size=2, max_size=4),
    st.sampled_from([0.0, SIGMA, 1e6]),
    st.one_of(st.floats(-1e15, 1e15), st.just(np.nan)),
    st.one_of(st.floats(0, 1e15), st.just(np.inf)),
)
def test_the_edges_rise_and_hold_the_boundary_whatever_was_released(sizes, sigma, mean, deviation):
    scored = 1 if len(sizes) == 2 else len(sizes)
    for known in (moments(mean, deviation, scored), None):
        edges = edges_for(np.array(sizes), sigma, known)
        assert (np.diff(expit(edges)) > 0).all()
        assert 0 in edges


def test_without_moments_only_a_very_rare_class_moves_the_standard_edges():
    for sizes in ([200, 100], [300, -9], [49_500, 500], [900, 600, 200]):
        np.testing.assert_array_equal(
            edges_for(np.array(sizes, float), SIGMA, None), STANDARD_EDGES
        )
    assert edges_for(np.array([1e6, 300]), SIGMA, None)[0] < logit(3e-4) - 4


def test_bins_narrow_as_the_rows_rise_above_the_noise():
    found = [widths(edges_for(np.full(2, rows), SIGMA, moments(0, 1))) for rows in (1e2, 1e3, 1e6)]
    assert found[0] > found[1] > found[2] > 0.3


def test_the_bins_reach_the_scores_of_every_class():
    means = np.array([4.0, -4, -10])
    edges = edges_for(np.array([1e6, 2e4, 50]), 0.0, (means, np.full(3, 0.2)))
    assert edges[1] < means.min() < means.max() < edges[-2]


@pytest.mark.parametrize("error", [1 / 1.5, 1.5])
@pytest.mark.parametrize(
    ("rows", "intercept", "stretch", "shift"),
    [
        pytest.param(100_000, -6.3, 1.0, -0.7, id="rare, with odds that are too low"),
        pytest.param(50_000, -4.9, 4.0, 16.0, id="stretched and shifted by a recall floor"),
        pytest.param(400_000, -8.0, 1.0, -1.1, id="mostly below the standard edges"),
    ],
)
def test_the_top_percent_of_scores_is_calibrated(rows, intercept, stretch, shift, error):
    rng, ratios, covered = np.random.default_rng(0), [], 0
    log_odds = rng.normal(intercept, 1.5, rows)
    labels, scores = 1 * (rng.random(rows) < expit(log_odds)), stretch * log_odds + shift
    top, auc = np.argsort(scores)[-rows // 100 :], roc_auc_score(labels, scores)
    known = moments(scores.mean(), error * scores.std())
    edges = edges_for(1.0 * np.bincount(labels), SIGMA, known)
    for _ in range(5):
        released = rng.normal(exact_counts(scores[None], labels, edges), SIGMA)
        calibration, found = calibrated(
            released, SIGMA, edges, job().data, 1.0, stretch > 1, moments=np.stack(known)
        )
        ratios.append(
            scored_probabilities(calibration, scores[None, top]).mean() / labels[top].mean()
        )
        covered += found.interval[0] <= auc <= found.interval[1]
    assert covered >= 4
    assert 0.7 < np.median(ratios) < 1.4


def test_the_charts_find_a_rare_class_in_wide_bins():
    rng = np.random.default_rng(0)
    scores = rng.normal(-5, 1.5, 200_000)
    labels, edges = 1 * (rng.random(len(scores)) < expit(scores)), 2.5 * STANDARD_EDGES
    found, _ = calibrated(
        exact_counts(scores[None], labels, edges), 0.0, edges, job().data, 1, False
    )
    own = sliced_counts(found, found.classes[0])[1].sum()
    assert own == pytest.approx(labels.sum(), rel=0.03)


def mean_errors(rows, known, draws):
    """Return the error of the calibrated probabilities in each draw, for calibrated scores."""
    rng, errors = np.random.default_rng(0), []
    for _ in range(draws):
        scores = rng.normal(-1, 0.7, (1, rows))
        labels = 1 * (rng.random(rows) < expit(scores[0]))
        edges = edges_for(1.0 * np.bincount(labels), SIGMA, known)
        released = rng.normal(exact_counts(scores, labels, edges), SIGMA)
        found, _ = calibrated(released, SIGMA, edges, job().data, 1.0, False, None, np.stack(known))
        errors.append(np.abs(scored_probabilities(found, scores) - expit(scores)).mean())
    return errors


def test_on_300_rows_the_curve_does_not_follow_the_noise():
    errors = mean_errors(300, moments(-1, 0.7), 10)
    assert np.median(errors) < 0.05
    assert max(errors) < 0.15


@pytest.mark.parametrize(("mean", "deviation"), [(0.5, 0.4), (-3, 2.0)])
def test_clear_counts_overrule_moments_that_are_far_off(mean, deviation):
    assert max(mean_errors(50_000, moments(mean, deviation), 1)) < 0.02


@pytest.fixture
def moments_by_model(monkeypatch):
    """Moments that differ from model to model, so that a mix-up of edges shows."""

    def score_moments(algorithm):
        return algorithm.model[:, -1], np.linalg.norm(algorithm.model, axis=1) / 3

    monkeypatch.setattr(FewRoundRaCO, "score_moments", score_moments)


def assert_counted_in_its_own_bins(run, rows):
    calibration, classes = run.report["calibration"], run.job.data.classes
    assert calibration["edges"] != STANDARD_EDGES.tolist()
    ends = [-np.inf, *calibration["edges"], np.inf]
    scores = scores_of(run._logits(encode(rows, run.job.data).inputs))
    for each, own, value in zip(
        calibration["classes"], scores, classes[-len(scores) :], strict=True
    ):
        expected = [np.histogram(own[(rows.y == value) == kind], ends)[0] for kind in (False, True)]
        np.testing.assert_allclose(each["released"], expected, atol=0.01)


@pytest.mark.usefixtures("moments_by_model")
@pytest.mark.parametrize("classes", CLASSES)
def test_a_run_and_its_adaptation_are_counted_in_their_own_bins(classes):
    rows = table(600, classes=classes)
    run = fit(job(classes=classes, strategy={"steps": 4}, epsilon=np.inf), rows)
    assert_counted_in_its_own_bins(run, rows)
    assert_counted_in_its_own_bins(adapt(run, rows[:300]), rows[:300])


@pytest.mark.usefixtures("moments_by_model")
def test_each_point_of_a_frontier_has_its_own_bins():
    rows = table(600)
    points = frontier(quick_job(epsilon=np.inf), rows, [0.05]).points.values()
    assert len({tuple(point.report["calibration"]["edges"]) for point in points}) == 2
    for point in points:
        assert_counted_in_its_own_bins(point, rows)


@pytest.mark.usefixtures("moments_by_model")
def test_a_resumed_search_places_the_bins_for_its_winner(tmp_path):
    rows, asked = table(600), job(strategy={"steps": 2}, epsilon=np.inf)
    choices = {"strategy.learning_rate": [3, 1e-6]}
    with pytest.raises(KeyboardInterrupt):
        tune(asked, rows, choices, out=tmp_path, progress=stop_after(5))
    run = tune(asked, rows, choices, out=tmp_path, resume=True)
    assert_counted_in_its_own_bins(run, rows)
    assert widths(run.report["calibration"]["edges"]) > 0.15


@pytest.mark.usefixtures("moments_by_model")
def test_both_halves_of_an_evaluation_have_the_same_bins_across_a_stop(tmp_path):
    rows, asked = table(600), quick_job(epsilon=np.inf, federation={"min_sites": 2})

    def stop_between_halves(done, rounds):
        stop_after(rounds - 1)(done, rounds)

    with pytest.raises(KeyboardInterrupt):
        fit(asked, rows, split=3, out=tmp_path, progress=stop_between_halves)
    fit(asked, rows, split=3, out=tmp_path, resume=True)
    assert_counted_in_its_own_bins(Run.load(tmp_path), rows)
