"""The strategy that a job names."""

from flower_raco.job.job import Job
from flower_raco.server.adaptive_clipping import AdaptiveClipping
from flower_raco.server.qop import QOP
from flower_raco.server.raco.strategy import RaCO
from flower_raco.server.strategy import PrivateStrategy

_BY_NAME = {kind.name: kind for kind in (RaCO, AdaptiveClipping, QOP)}


def strategy_for(job: Job) -> PrivateStrategy:
    return _BY_NAME[job.strategy.name].from_job(job)
