"""The interface of per-record gradients, and the only place where they are clipped."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from flower_raco.core.base.arrays import DeviceArray


class Gradients(Protocol):
    """One gradient for each record of a batch, stored in whichever form is cheapest."""

    @property
    def norms(self) -> DeviceArray:
        """An upper bound on each gradient's L2 norm, or NaN if the gradient is not finite."""

    def sum(self, scales: DeviceArray, onto: DeviceArray | None = None) -> DeviceArray:
        """Scale each gradient, truncate it to fixed point, and add the results exactly.

        Records whose norm is NaN are left out.

        Args:
            scales: The factor for each record. It must not exceed 1 / that record's norm.
            onto: The result of an earlier call, to which this sum is added in place.

        Returns:
            The sum as integers. When all micro-batches are added up, pass the total to
            `Model.finished`.
        """


class Forward(NamedTuple):
    """The result of a model's forward pass on a batch of records."""

    logits: DeviceArray
    """The logits, with shape (outputs, records), in double precision."""
    backward: Callable[[DeviceArray], Gradients]
    """Maps the gradient of each record's loss with respect to its logits to `Gradients`."""


def clipped_sum(
    gradients: Gradients,
    weights: DeviceArray,
    clip: float,
    stability: float = 0,
    onto: DeviceArray | None = None,
) -> DeviceArray:
    """Sum weight * g / max(clip, |g| + stability) over the records' gradients g.

    No term's norm exceeds its record's weight. This bounds what one person adds to the sum.

    Args:
        gradients: The per-record gradients.
        weights: Each record's weight. One person's weights add up to at most 1.
        clip: The clipping norm.
        stability: A constant that is added to each norm, as in the method known as automatic
            clipping.
        onto: The result of an earlier call, to which this sum is added in place.

    Returns:
        The exact sum as integers, in the form that `Gradients.sum` returns.
    """
    return gradients.sum(weights / (gradients.norms + stability).clip(min=clip), onto)
