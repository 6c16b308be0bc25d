"""What a site asks of the place where its records are kept."""

from typing import Literal, Protocol

from flower_raco.data.records import Records
from flower_raco.privacy.plan import Plan

Kind = Literal["training", "held_out"]


class Store(Protocol):
    """Where a site's encoded records are kept for the length of a training."""

    def prepare(self, training: str, plan: Plan) -> None: ...

    def holds(self, training: str, plan: Plan) -> bool: ...

    def records(self, training: str, plan: Plan, kind: Kind) -> Records: ...

    def discard(self, training: str) -> None: ...
