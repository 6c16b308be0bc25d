"""Converts checkpoints of formats 1 and 2, which only trainings wrote, to format 3.

Formats 4 and 5 differ from that only in the state of RaCO-DP, which `raco/earlier.py` converts.
"""

import math

import numpy as np

from flower_raco.arrays import Arrays, under, within
from flower_raco.job.job import Job
from flower_raco.strategies.descent import UNCLIPPED
from flower_raco.strategies.descent_settings import DescentSettings
from flower_raco.strategies.raco import earlier
from flower_raco.strategies.raco.few_rounds import CLIP

_ALGORITHM = "analysis.algorithm"
_UNCLIPPED_IN_VERSION_2 = 1e4


def with_earlier_defaults(job: Job) -> Job:
    """The job as version 0.2 and before read it, where its strategy's defaults were others."""
    given = job.strategy.given
    defaults = earlier.defaults_of(job.strategy)
    return job.replace(strategy=defaults | given) if defaults else job


def renamed(old: Arrays) -> Arrays:
    """The arrays under their current names. The algorithm's own are left for `completed`."""
    of_training = {k: v for k, v in old.items() if k.startswith(("kept.", "algorithm."))}
    moved = under("analysis", of_training) | {"rota.passed": old["finished_rounds"]}
    pending: Arrays = {name: old[name] for name in ("header", "body") if name in old}
    return old | moved | under("request", pending)


def completed(old: Arrays, fresh: Arrays, job: Job) -> Arrays:
    """A checkpoint's state, with what an older format lacks filled in from `fresh`.

    `fresh` is the state of the same training before its first round.
    """
    fresh = {key: value for key, value in fresh.items() if not key.endswith(".boldness")}
    own, unbegun = (within(each, _ALGORITHM) for each in (old, fresh))
    if old["format_version"] == 1:
        own = _from_version_1(own, unbegun, job)
    elif old["format_version"] == 2:
        own = _from_version_2(own, job)
    else:
        return old
    return fresh | old | under(_ALGORITHM, own)


def _from_version_1(old: Arrays, fresh: Arrays, job: Job) -> Arrays:
    """Convert an algorithm's state from format 1: always linear RaCO-DP with constant clipping."""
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


def _from_version_2(old: Arrays, job: Job) -> Arrays:
    """Convert an algorithm's state from format 2.

    Where the noise is off, that format's clipping norm for RaCO-DP is too large for exact sums.
    """
    settings = job.strategy
    is_raised = isinstance(settings, DescentSettings) and settings.clipping == "constant"
    if not (is_raised and settings.name == "raco" and math.isinf(job.privacy.epsilon)):
        return old
    factor = UNCLIPPED / _UNCLIPPED_IN_VERSION_2
    return {k: factor * v if k.endswith("clipper.norm") else v for k, v in old.items()}
