"""The histogram of scores: by hand, and at its sensitivity."""

import math

import numpy as np
import pandas as pd
import pytest

from flower_raco.data.encoding import encode
from flower_raco.job.planning import make_plan
from flower_raco.privacy.plan import Part, Release, Role
from flower_raco.series.trials import frontier, search
from flower_raco.statistics.broadcast import Broadcast
from flower_raco.statistics.scores import EDGES

from helpers import CLASSES, PARITY, cohort_of, exact_sums, job

SCORES = Release(name="check", parts=(Part(statistic="scores"),), noise_multiplier=1.0)
ONE_COLUMN = {"columns": {"x": {"min": -1, "max": 1}}}


def counted(rows, parameters, classes=2, **data):
    trained = job(classes=classes, data=ONE_COLUMN | data).replace(model={"indicators": False})
    cohort = cohort_of(encode(pd.DataFrame(rows), trained.data), make_plan(trained, 1))
    return exact_sums(cohort, SCORES, Broadcast(np.array(parameters, float)))["scores"]


def test_rows_fall_in_their_bins_by_label():
    rows = {"x": [-1, 0, 0.01, 0.1, 0.1], "y": ["no", "no", "yes", "yes", "no"]}
    expected, zero = np.zeros((1, 2, len(EDGES) + 1)), list(EDGES).index(0)
    expected[0, 0, [0, zero, zero + 2]] = 1  # Scores of -10, 0 and 1.
    expected[0, 1, [zero + 1, zero + 2]] = 1  # Scores of 0.1 and 1.
    np.testing.assert_allclose(counted(rows, [[10, 0]]), expected, atol=1e-8)


def test_each_of_more_classes_is_set_against_the_rest():
    found = counted({"x": [0], "y": ["mid"]}, [[0, 0], [0, math.log(8)], [0, 0]], classes=3)
    low, high = np.searchsorted(EDGES, [math.log(0.1 / 0.9), math.log(0.8 / 0.2)])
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
    elif classes == 2:
        assert np.linalg.norm(found) == pytest.approx(1)


def test_only_the_checks_of_returned_models_pay_for_scores():
    def scored(trained, stages=None):
        plan = make_plan(trained, 1, stages_with=stages)
        assert all(r.role is Role.CHECK for r, _ in plan.releases if "scores" in plan.spans(r))
        return [r.name for r, _ in plan.releases if "scores" in plan.spans(r)]

    asked = job(PARITY)
    assert scored(job(PARITY, federation={"held_out": True})) == ["check"]
    assert scored(job(strategy={"name": "adaptive-clipping"})) == ["check"]
    assert scored(job(strategy={"name": "qop"})) == ["check"]
    assert scored(asked, frontier(asked, [0.05], 1).stages) == ["check_1", "check_2"]
    assert scored(asked, search(asked, {"strategy.steps": [2, 3]}, "accuracy").stages) == ["check"]
