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

    def coins_digest(self, training: str, plan: Plan) -> bytes:
        """What tells this store's coins for the training from any others. It reads no record."""

    def discard(self, training: str) -> None: ...
