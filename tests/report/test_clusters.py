"""Calibration of scores that form a few clusters, against each cluster's known risk."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from flower_raco import fit
from flower_raco.assessment.calibration import (
    calibrated,
    exact_calibration,
    exact_counts,
    scored_probabilities,
    sliced_counts,
)
from flower_raco.assessment.evidence import edges_for
from flower_raco.assessment.results import Calibration
from flower_raco.core.statistics.counts import STANDARD_EDGES

from helpers import job

SIGMA = 25.0
"""About the noise in a count of scores at epsilon 1."""


def clustered_rows(sizes, risks):
    """Return each row's cluster and label. A cluster's share of positives is exactly its risk."""
    labels = [np.arange(size) < round(size * risk) for size, risk in zip(sizes, risks, strict=True)]
    return np.repeat(range(len(sizes)), sizes), 1 * np.concatenate(labels)


def calibration_of(scores, labels, is_penalised, seed=0):
    moments = np.array([[scores.mean()], [scores.std()]])
    edges = edges_for(1.0 * np.bincount(labels), SIGMA, moments)
    released = np.random.default_rng(seed).normal(exact_counts(scores[None], labels, edges), SIGMA)
    return calibrated(released, SIGMA, edges, job().data, 1.0, is_penalised, moments=moments)[0]


@pytest.mark.parametrize(("stretch", "shift"), [(1, 0), (0.8, 1.5)], ids=["plain", "recall floor"])
@pytest.mark.parametrize(
    ("sizes", "risks"),
    [
        ([10_000, 10_000], [0.2, 0.8]),
        ([16_000, 4000], [0.05, 0.4]),
        ([12_000, 6000, 4000], [0.03, 0.15, 0.6]),
        ([4000] * 8, [0.1, 0.12, 0.15, 0.2, 0.7, 0.75, 0.8, 0.85]),
    ],
)
def test_each_cluster_gets_its_own_risk(sizes, risks, stretch, shift):
    clusters, labels = clustered_rows(sizes, risks)
    scores = stretch * logit(risks) + shift
    found = calibration_of(scores[clusters], labels, is_penalised=shift != 0)
    assert scored_probabilities(found, scores[None])[0] == pytest.approx(risks, abs=0.02)


def test_a_small_cluster_far_from_the_rest_is_not_taken_for_noise():
    risks, scores = [0.03, 0.15, 0.6], np.array([-0.6, 0.5, 3.0])
    clusters, labels = clustered_rows([1200, 600, 200], risks)
    fits = [calibration_of(scores[clusters], labels, True, seed) for seed in range(5)]
    errors = [np.abs(scored_probabilities(each, scores[None]) - risks).max() for each in fits]
    assert np.median(errors) < 0.1


@pytest.mark.integration
def test_each_of_three_classes_gets_its_own_risk_in_each_cluster():
    counts = np.array([[7000, 1000], [2000, 3000], [1000, 6000]])  # By class and cluster.
    rows = pd.DataFrame(
        [(label, region) for label in ("low", "mid", "high") for region in ("north", "south")],
        columns=["y", "region"],
    )
    columns = {"region": {"categories": ["north", "south"]}}
    run = fit(
        job(classes=3, data={"columns": columns}),
        rows.loc[rows.index.repeat(counts.ravel())],
        seed=0,
    )
    np.testing.assert_allclose(run.risk(rows[:2]).T, counts / 10_000, atol=0.025)


def test_smooth_scores_are_not_taken_for_clusters():
    rng = np.random.default_rng(0)
    scores = rng.normal(-1, 1.5, 20_000)
    found = calibration_of(scores, 1 * (rng.logistic(size=len(scores)) < scores), False)
    assert "clusters" not in found.as_json()["classes"][0]


def test_the_charts_of_a_stored_calibration_put_each_cluster_at_its_risk():
    clusters, labels = clustered_rows([5000, 5000], [0.23, 0.77])
    counts = exact_counts(logit([0.23, 0.77])[None, clusters], labels, STANDARD_EDGES)
    stored = exact_calibration(counts, STANDARD_EDGES, job().data, None).as_json()
    found = Calibration.model_validate(stored)
    negatives, positives = sliced_counts(found, found.classes[0]).sum(axis=2)[:, counts[0, 0] > 0]
    assert positives / (negatives + positives) == pytest.approx([0.23, 0.77], abs=0.005)


def test_the_auc_of_clusters_is_near_the_true_one_on_a_small_table():
    clusters, labels = clustered_rows([1400, 1000, 600], [0.13, 0.13, 0.55])
    scores = np.array([-2.7, -2.1, 0.6])[clusters]
    moments = np.array([[scores.mean()], [scores.std()]])
    edges = edges_for(1.0 * np.bincount(labels), SIGMA, moments)
    exact, errors = exact_counts(scores[None], labels, edges), []
    for seed in range(12):
        counts = np.random.default_rng(seed).normal(exact, SIGMA)
        auc = calibrated(counts, SIGMA, edges, job().data, 1.0, False, moments=moments)[1]
        errors.append(auc.estimate - roc_auc_score(labels, scores))
    assert np.std(errors) < 0.04
    assert np.abs(errors).mean() < 0.08
