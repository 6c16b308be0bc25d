"""RaCO-DP as a Flower strategy."""

from collections.abc import Sequence

from flower_raco.arrays import Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.raco import FewRoundSettings, PublishedSettings
from flower_raco.privacy.plan import Plan
from flower_raco.server.algorithm import Algorithm
from flower_raco.server.raco.few_rounds import FewRoundRaCO
from flower_raco.server.raco.published import PublishedRaCO
from flower_raco.server.strategy import PrivateStrategy


class RaCO(PrivateStrategy):
    """Differentially private training under rate constraints. With none, it is DP-SGD."""

    name = "raco"

    def algorithm(self, plan: Plan, constraints: Sequence[Rows], initial: Floats) -> Algorithm:
        settings = self.job.strategy
        if isinstance(settings, PublishedSettings):
            return PublishedRaCO(plan, constraints, initial, settings)
        assert isinstance(settings, FewRoundSettings)
        return FewRoundRaCO(plan, constraints, initial, settings)
