"""Checkpoints hold what is declared, under keys that outlast a rename."""

import numpy as np
import pandas as pd
import pytest

from flower_raco import fit
from flower_raco.analysis import Stateful, saved

from helpers import PARITY, job, stop_after, table


class Before(Stateful):
    count = saved("count", 0)
    weights = saved("weights")

    def __init__(self):
        self.weights, self.scratch = np.zeros(2), np.ones(3)


class After(Stateful):
    steps_taken = saved("count", 0)
    parameters = saved("weights")

    def __init__(self):
        self.parameters = np.zeros(2)


def test_a_state_outlasts_a_rename_and_holds_only_what_is_declared():
    before, after = Before(), After()
    before.count, before.weights = 3, np.array([1.0, 2.0])
    after.restore(before.state())
    assert set(before.state()) == {"count", "weights"}
    assert (after.steps_taken, after.parameters.tolist()) == (3, [1, 2])


@pytest.mark.parametrize(
    "strategy",
    [
        {"clipping": "bounded", "optimizer": "adam"},
        {"variant": "published"},
        {"name": "adaptive-clipping"},
    ],
)
@pytest.mark.filterwarnings("ignore:adaptive-clipping only measures")
@pytest.mark.integration
def test_an_algorithm_declares_all_that_it_needs(tmp_path, strategy):
    """It is stopped after every round, so whatever it left undeclared would be lost each time."""
    trained, rows = job(PARITY, strategy={"steps": 7, **strategy}), table(3000)
    for rounds in range(1, 9):
        with pytest.raises(KeyboardInterrupt):
            fit(trained, rows, out=tmp_path, seed=0, resume=rounds > 1, progress=stop_after(rounds))
    resumed, whole = (
        fit(trained, rows, out=tmp_path, seed=0, resume=True),
        fit(trained, rows, seed=0),
    )
    np.testing.assert_array_equal(resumed.parameters, whole.parameters)
    pd.testing.assert_frame_equal(resumed.history, whole.history)
