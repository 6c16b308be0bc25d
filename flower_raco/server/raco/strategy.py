"""RaCO-DP as a Flower strategy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flower_raco.arrays import Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.base import Constraint
from flower_raco.data.schema import Schema
from flower_raco.job.job import Job, Privacy
from flower_raco.job.raco import Published
from flower_raco.privacy.plan import Plan
from flower_raco.server.algorithm import Algorithm
from flower_raco.server.raco.few_rounds import FewRoundRaCO
from flower_raco.server.raco.published import PublishedRaCO
from flower_raco.server.strategy import PrivateStrategy


class RaCO(PrivateStrategy):
    """Differentially private training under rate constraints. With none, it is DP-SGD.

    The arguments are the tables of a job file: `sites` and `held_out` are `[federation]`, and
    `settings` are the keys of `[strategy]`. `RaCO.from_job` takes a whole job instead.
    """

    def __init__(
        self,
        *,
        data: Schema | Mapping[str, Any],
        privacy: Privacy,
        constraints: Iterable[Constraint] = (),
        sites: Sequence[str] | int | None = None,
        held_out: bool = False,
        **settings: Any,
    ) -> None:
        tables = {
            "data": data,
            "privacy": privacy,
            "constraints": tuple(constraints),
            "federation": {"sites": sites, "held_out": held_out},
            "strategy": settings,
        }
        self.job = Job.checked(tables, "RaCO")

    def algorithm(self, plan: Plan, constraints: Sequence[Rows], initial: Floats) -> Algorithm:
        settings = self.job.strategy
        if isinstance(settings, Published):
            return PublishedRaCO(plan, constraints, initial, settings)
        return FewRoundRaCO(plan, constraints, initial, settings)
