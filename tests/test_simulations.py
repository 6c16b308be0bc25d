import os

import pytest

from simulations import satisfaction
from simulations.runner import Runner

needs_data = pytest.mark.skipif(
    "FLOWER_RACO_DATA" not in os.environ, reason="needs FLOWER_RACO_DATA"
)


@pytest.mark.parametrize(
    ("task", "accuracy"),
    [
        ("adult-precision", 0.825),
        pytest.param("income-odds-and-misses-0.3", 0.7, marks=needs_data),
        pytest.param("schooling-recall", 0.53, marks=needs_data),
        pytest.param("employment-parity-3", 0.69, marks=needs_data),
        pytest.param("parkinsons-parity-1", 0.92, marks=needs_data),
    ],
)
def test_the_defaults_hold_on_real_tables(tmp_path, task, accuracy):
    (summary,) = satisfaction.run(Runner(tmp_path, quick=True), [task]).to_dict("records")
    assert summary["within"] == 1
    assert summary["accuracy"] > accuracy
