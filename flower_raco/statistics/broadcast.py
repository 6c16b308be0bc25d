"""What the coordinator chooses in each round, and sends to every site."""

from dataclasses import dataclass, field, fields

import numpy as np

from flower_raco.arrays import Floats, pack

LARGEST = 1e12
"""No number in a broadcast is larger, so that norms neither overflow nor vanish before clipping."""


@dataclass(frozen=True, eq=False)
class Broadcast:
    """The public state on which a round's sums depend. None of it changes a sensitivity."""

    parameters: Floats = field(default_factory=lambda: np.zeros(0))
    """The model's. Sums that need no model may go without."""
    prices: Floats | None = None
    """What predicting each class costs a record in each stratum."""
    basis: Floats | None = None
    """Rows are multiplied by this before their gradients are clipped."""
    clip: float = 1.0
    temperature: float = 1.0
    sharpness: float = 1.0
    stability: float | None = None
    """Added to each gradient's norm before it is clipped."""
    threshold: float | None = None
    """The clip count is of the gradients that are longer than this. By default it is `clip`."""

    def to_bytes(self) -> bytes:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        sent = {
            name: value for name, value in given.items() if value is not None and np.size(value)
        }
        return pack({name: np.asarray(value, np.float64) for name, value in sent.items()})
