"""What every path to per-record gradients offers, and the one place where they are clipped."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from flower_raco.core.base.arrays import Placed


class Gradients(Protocol):
    """One gradient for each record, in whatever form is cheapest."""

    @property
    def norms(self) -> Placed:
        """An upper bound on each gradient's L2 norm, or NaN if the gradient is not finite."""

    def sum(self, scales: Placed, onto: Placed | None = None) -> Placed:
        """The exact sum of scale * gradient, each cut to whole numbers, for `Model.finished`.

        No scale may exceed 1 / norm. Records whose norm is NaN are left out. With `onto`, which is
        an earlier such sum, this one is added to that in place.
        """


class Forward(NamedTuple):
    """Some records' pass through a model."""

    logits: Placed
    """The logits, as (outputs, records), in double precision."""
    backward: Callable[[Placed], Gradients]
    """Gives the records' gradients, from those of their losses with respect to their logits."""


def clipped_sum(
    gradients: Gradients,
    weights: Placed,
    clip: float,
    stability: float = 0,
    onto: Placed | None = None,
) -> Placed:
    """The sum of weight * g / max(clip, |g| + stability) over the records, in whole numbers.

    No term's norm exceeds its weight, which bounds what one person adds to the gradient.
    """
    return gradients.sum(weights / (gradients.norms + stability).clip(min=clip), onto)
