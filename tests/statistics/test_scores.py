"""The histogram of scores: by hand, and at its sensitivity."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_raco.analyses.trials import frontier_trials, search_trials
from flower_raco.core.privacy.plan import Part, Release, Role
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.protocol import read_broadcast
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.counts import STANDARD_EDGES
from flower_raco.job.planning import make_plan

from helpers import CLASSES, PARITY, exact_sums, job, summation_of

SCORES = Release(name="check", parts=(Part(statistic="scores"),), noise_multiplier=1.0)
ONE_COLUMN = {"columns": {"x": {"min": -1, "max": 1}}}


def counted(rows, parameters, classes=2, edges=None, **data):
    trained = job(classes=classes, data=ONE_COLUMN | data)
    plan = make_plan(trained, 1)
    weights = np.zeros(plan.dimensions.parameters)
    weights[:, [0, -1]] = parameters  # Each logit's slope and bias.
    body = Broadcast(weights, score_edges=edges).to_bytes()
    summation = summation_of(encode(pd.DataFrame(rows), trained.data), plan)
    return exact_sums(summation, SCORES, read_broadcast(body, plan))["scores"]


def test_rows_fall_in_their_bins_by_label():
    rows = {"x": [-1, 0, 0.01, 0.1, 0.1], "y": ["no", "no", "yes", "yes", "no"]}
    expected, zero = np.zeros((1, 2, len(STANDARD_EDGES) + 1)), list(STANDARD_EDGES).index(0)
    expected[0, 0, [0, zero, zero + 2]] = 1  # Scores of -10, 0 and 1.
    expected[0, 1, [zero + 1, zero + 2]] = 1  # Scores of 0.1 and 1.
    np.testing.assert_allclose(counted(rows, [[10, 0]]), expected, atol=1e-8)


def test_each_of_more_classes_is_set_against_the_rest():
    found = counted({"x": [0], "y": ["mid"]}, [[0, 0], [0, math.log(8)], [0, 0]], classes=3)
    low, high = np.searchsorted(STANDARD_EDGES, [math.log(0.1 / 0.9), math.log(0.8 / 0.2)])
    assert np.argwhere(found > 0.5).tolist() == [[0, 0, low], [1, 1, high], [2, 0, low]]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("counts", [(1, 0), (3, 2), (5, 0), (12, 5), (7, 7), (1, 300)])
def test_a_person_stays_within_the_sensitivity_and_few_rows_count_in_full(classes, counts):
    labels = np.repeat(CLASSES[classes][:2], counts)
    outputs = 1 if classes == 2 else classes
    found = counted({"x": 0, "y": labels, "id": 7}, np.zeros((outputs, 2)), classes, person="id")
    assert np.linalg.norm(found) <= math.sqrt(outputs)
    if sum(counts) <= 5:
        assert found[0].sum() == pytest.approx(sum(counts) / 5)
    else:
        assert found[0].sum() == pytest.approx(1, abs=1e-4)


EDGE = st.one_of(st.sampled_from([0.0, 5e-324, 0.5, -720.0, 37.0]), st.floats(-LARGEST, LARGEST))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(EDGE, min_size=17, max_size=17), st.sampled_from([2, 3]), st.sampled_from([1, 1e9]))
def test_a_row_is_in_just_one_bin_whatever_the_edges(edges, classes, weight):
    outputs = 1 if classes == 2 else classes
    parameters = weight * np.outer(np.arange(1, outputs + 1), [1, 0])
    alone, crowd = (
        counted({"x": [0.5] * rows, "y": CLASSES[classes][1]}, parameters, classes, np.array(edges))
        for rows in (1, 129)
    )
    assert np.count_nonzero(alone, axis=(1, 2)).tolist() == [1] * outputs
    assert 1 - 1e-8 < alone.max() <= 1
    np.testing.assert_array_equal(crowd, 129 * alone)


@pytest.mark.parametrize(
    "edges", [np.zeros(18), np.zeros((1, 17)), np.full(17, np.nan), np.full(17, 2 * LARGEST)]
)
def test_edges_that_do_not_fit_the_plan_are_refused(edges):
    with pytest.raises(Refusal, match="score_edges"):
        counted({"x": [0], "y": ["no"]}, [[0, 0]], edges=edges)


def test_only_the_evaluations_of_returned_models_pay_for_scores():
    def scored(trained, stages=None):
        plan = make_plan(trained, 1, stages_with=stages)
        assert all(r.role is Role.EVALUATION for r, _ in plan.releases if "scores" in plan.spans(r))
        return [r.name for r, _ in plan.releases if "scores" in plan.spans(r)]

    asked = job(PARITY)
    assert scored(job(PARITY, federation={"held_out": True})) == ["check"]
    assert scored(job(strategy={"name": "adaptive-clipping"})) == ["check"]
    assert scored(job(strategy={"name": "qop"})) == ["check"]
    assert scored(asked, frontier_trials(asked, [0.05], 1).stages) == ["check_1", "check_2"]
    assert scored(asked, search_trials(asked, {"strategy.steps": [2, 3]}, "accuracy").stages) == [
        "check"
    ]
