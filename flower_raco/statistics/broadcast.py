"""What the coordinator chooses in each round, and sends to every site."""

from dataclasses import dataclass, fields

import numpy as np

from flower_raco.arrays import Floats, pack


@dataclass(frozen=True, eq=False)
class Broadcast:
    """The public state on which a round's sums depend. None of it changes a sensitivity."""

    parameters: Floats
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
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return pack({k: np.asarray(v, np.float64) for k, v in given.items() if v is not None})
