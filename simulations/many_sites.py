"""The time of a step in one process as the sites grow, beside that with a mask for every pair."""

import time
from contextlib import nullcontext, suppress
from unittest.mock import patch

import numpy as np
import pandas as pd

import flower_raco as raco
from flower_raco.data.adult import JOB
from flower_raco.simulation.sites import Simulator
from simulations.runner import Runner, tracked

CASES = ("100", "1000")
_STEPS = 3


class _Enough(Exception):
    """Ends a training once its first steps are timed."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """Time the demo's job on Adult, dealt out to so many `secure` sites."""
    rows, found = raco.load_adult()[0], []
    for name in tracked(names, "many sites"):
        sites = 5 if runner.quick else int(name)
        ours, pairs = (_seconds_a_step(rows, sites, every_pair) for every_pair in (False, True))
        found.append({"sites": sites, "ours": ours, "every_pair": pairs, "ratio": ours / pairs})
    return runner.write("many_sites", pd.DataFrame(found).round(3))


def _seconds_a_step(rows: pd.DataFrame, sites: int, every_pair: bool) -> float:
    ends: list[float] = []

    def progress(done: int, _: int) -> None:
        ends.append(time.process_time())
        if done > _STEPS:
            raise _Enough

    masks = (
        patch.object(Simulator, "masking_in_a_ring", lambda simulator: simulator)
        if every_pair
        else nullcontext()
    )
    with masks, suppress(_Enough):
        raco.fit(JOB, rows, split=sites, progress=progress)
    return float(np.median(np.diff(ends)[1:]))  # The first round is the survey.
