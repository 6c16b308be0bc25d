"""Checkpoints of format 1, which hold a linear RaCO-DP training under constant clipping."""

import math

import numpy as np

from flower_raco.arrays import Arrays
from flower_raco.job.descent import DescentSettings
from flower_raco.job.job import Job
from flower_raco.server.descent import UNCLIPPED
from flower_raco.server.raco.few_rounds import CLIP


def from_version_1(old: Arrays, fresh: Arrays, job: Job) -> Arrays:
    """An algorithm's state, where `fresh` is that of one which has not begun."""
    assert isinstance(job.strategy, DescentSettings)
    history = old["history"]
    unrecorded = np.full((len(history), fresh["history"].shape[1] - history.shape[1]), np.nan)
    clip = job.strategy.clip or CLIP * old["geometry.row_norm"]
    return {
        **fresh,
        **old,
        "history": np.hstack([history, unrecorded]),
        "optimizer.steps": np.asarray(len(history)),
        "optimizer.parameters": old["parameters"],
        "optimizer.average": old.get("average", old["parameters"]),
        "optimizer.velocity": old.get("velocity", fresh["optimizer.velocity"]),
        "clipper.norm": np.asarray(clip * (UNCLIPPED if math.isinf(job.privacy.epsilon) else 1)),
    }
