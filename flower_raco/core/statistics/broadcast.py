"""What the coordinator chooses in each round, and sends to every site."""

from dataclasses import dataclass, field, fields

import numpy as np

from flower_raco.core.base.arrays import Floats, pack

LARGEST = 1e12
"""The limit on a broadcast's numbers, so that norms neither overflow nor vanish before clipping."""


@dataclass(frozen=True, eq=False)
class Broadcast:
    """The public state on which a round's sums depend. None of it changes a sensitivity."""

    parameters: Floats = field(default_factory=lambda: np.zeros(0))
    """The model's trained parameters. Sums that need no model may go without."""
    prices: Floats | None = None
    """What predicting each class adds to the loss of a record in each stratum."""
    basis: Floats | None = None
    """A matrix by which rows are multiplied before their gradients are clipped."""
    clip: float = 1.0
    temperature: float = 1.0
    sharpness: float = 1.0
    stability: float | None = None
    """A constant that is added to each gradient's norm before it is clipped."""
    threshold: float | None = None
    """The norm above which the clip count takes a gradient as long. By default it is `clip`."""
    row_norm: float | None = None
    """The norm to which the slopes clip a row times the basis. By default it is 1."""
    edges: Floats | None = None
    """For each number, the features at which one of its bins ends and the next begins."""
    score_edges: Floats | None = None
    """The same for the histogram of scores. By default they are its `STANDARD_EDGES`."""
    radius: float | None = None
    """The norm to which the lifted moments clip a row. By default it is the schema's radius."""
    feature_share: float | None = None
    """The features' share of a lifted row's squared norm. By default it is a half."""
    centre: float | None = None
    """The constant prediction with which a regression's check compares the model. By default, 0."""
    largest_error: float | None = None
    """The error at which the histogram of squared errors ends. By default it is 1."""
    largest_gain: float | None = None
    """The root of the gain at which the histogram of gains ends. By default it is 1."""
    largest_loss: float | None = None
    """The same for a loss, at that histogram's other end."""
    shifts: Floats | None = None
    """What each class's logit holds for a bound's sake, and the cross-entropy leaves out."""

    def to_bytes(self) -> bytes:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        sent = {
            name: value for name, value in given.items() if value is not None and np.size(value)
        }
        return pack({name: np.asarray(value, np.float64) for name, value in sent.items()})
