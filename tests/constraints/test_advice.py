"""Advice on a missed bound names the cause that the released numbers support."""

import numpy as np
import pytest

from flower_raco.assessment.advice import advise
from flower_raco.constraints.estimate import estimate
from flower_raco.constraints.histogram import NoisyHistogram

from helpers import job

RECALL, PRECISION = {"kind": "recall", "bound": 0.8}, {"kind": "precision", "bound": 0.8}


@pytest.mark.parametrize(
    ("constraint", "positives", "rivals", "cause"),
    [
        (RECALL, 100, [], "The cause is the privacy noise"),
        (RECALL, 100, ["precision"], "The cause is the privacy noise"),
        (RECALL, 10_000, ["precision"], "may conflict with precision"),
        (RECALL, 10_000, [], "ended before it got there"),
        (PRECISION, 10_000, [], "The features may not allow"),
    ],
)
def test_a_miss_is_attributed_to_its_cause(constraint, positives, rivals, cause):
    (compiled,) = job(constraint).inequalities([])
    mass = np.array([[40_000, 0.2 * positives], [0.8 * positives, 0.2 * positives]])
    histogram = NoisyHistogram(mass, 9.0, 15.0)
    found = estimate(compiled, histogram)
    advice = advise(found, histogram, 1.0, rivals)
    assert (found.verdict, cause in advice) == ("missed", True)
    assert positives > 100 or "features" not in advice
