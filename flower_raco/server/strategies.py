"""The strategies under the names that Flower's users import."""

from flower_raco.job.job import Job
from flower_raco.server.strategy import PrivateStrategy


class RaCO(PrivateStrategy):
    """Differentially private training under rate constraints. With none, it is DP-SGD."""

    name = "raco"


class AdaptiveClipping(PrivateStrategy):
    """Private training in which small classes keep their voice as most gradients shrink."""

    name = "adaptive-clipping"


class QOP(PrivateStrategy):
    """Private regression, or two classes, from one release and a check on people set aside.

    `initial_arrays`, if given, is the anchor.
    """

    name = "qop"


def strategy_for(job: Job) -> PrivateStrategy:
    """The Flower strategy that trains the job. A class of its own only names it in logs."""
    named = {kind.name: kind for kind in (RaCO, AdaptiveClipping, QOP)}
    return named.get(job.strategy.name, PrivateStrategy).from_job(job)
