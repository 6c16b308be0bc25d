"""An algorithm's state, from the checkpoints of earlier formats."""

import math

import numpy as np

from flower_raco.arrays import Arrays
from flower_raco.job.descent import DescentSettings
from flower_raco.job.job import Job
from flower_raco.server.descent import UNCLIPPED
from flower_raco.server.raco.few_rounds import CLIP

_UNCLIPPED_IN_VERSION_2 = 1e4


def from_version_1(old: Arrays, fresh: Arrays, job: Job) -> Arrays:
    """Linear RaCO-DP under constant clipping. `fresh` is the state of one that has not begun."""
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


def from_version_2(old: Arrays, job: Job) -> Arrays:
    """Where the noise was off, RaCO-DP's clipping norm was too large for exact sums."""
    settings = job.strategy
    is_raised = isinstance(settings, DescentSettings) and settings.clipping == "constant"
    if not (is_raised and settings.name == "raco" and math.isinf(job.privacy.epsilon)):
        return old
    factor = UNCLIPPED / _UNCLIPPED_IN_VERSION_2
    return {k: factor * v if k.endswith("clipper.norm") else v for k, v in old.items()}
