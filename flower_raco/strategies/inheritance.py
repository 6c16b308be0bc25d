"""What a training takes over from an earlier run beside its weights, and how firmly it keeps them.

Steps on a few new records would wash the earlier weights out with noise. So the new records get
only their share of the say, as if the two sets of records had been pooled.
"""

from collections.abc import Mapping
from typing import NamedTuple

LEAST_SHARE = 0.1
"""The least say that new records get, so that a model still follows a source that changes."""
LEAST_SHARE_IF_CHANGED = 0.5
"""The same where the bounds have changed, so that the model must be free to move far."""
_AMPLE_EPSILON = 3.0
"""The epsilon beyond which less noise no longer makes a record tell more."""


class Inheritance(NamedTuple):
    multipliers: Mapping[str, float]
    """The multipliers with which the earlier run ended, by the names of their lines."""
    worth: float
    """What the earlier run's records, and those of any before it, are worth: see `worth_of`."""
    has_other_bounds: bool = False
    """Whether the new job's bounds are others than those that the earlier run was held to."""

    def share(self, records: float, epsilon: float | None) -> float:
        """The say that so many new records get, beside the earlier ones."""
        own = worth_of(records, epsilon)
        least = LEAST_SHARE_IF_CHANGED if self.has_other_bounds else LEAST_SHARE
        return max(own / (own + self.worth), least)


def worth_of(records: float, epsilon: float | None) -> float:
    """How much records tell at an epsilon, or with no noise. Noise falls with the product."""
    return records * min(epsilon or _AMPLE_EPSILON, _AMPLE_EPSILON)
