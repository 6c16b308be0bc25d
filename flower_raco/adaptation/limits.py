"""The limits that a site's own model is held to, and their terms in an augmented Lagrangian.

Each bound gives several, which rise in price: a margin inside it, the bound itself, and the shared
model's figure. Predictions here are (records, classes), and each row adds up to 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from flower_raco.adaptation.site_bounds import ROUNDING, OwnBound
from flower_raco.constraints.algebra import Inequalities, Inequality
from flower_raco.core.base.arrays import Floats, Mask

MARGIN_PRICE, GAP_MARGIN_PRICE = 5.0, 1.0
"""The most error that is paid for a unit of margin inside a bound on a rate, and on a gap.

A gap's is lower, since a constant model has every margin that a gap could want.
"""
BOUND_PRICE, SHARED_PRICE = 20.0, 100.0
"""The same for a unit past a bound, and for one further past it than the shared model is."""
CONCEDED_PRICE = 0.5
"""The same for a unit past a bound that no model was found to meet."""
FEW_RECORDS = 30
"""A rate on fewer records is also kept within its bound as the records' chances expect it."""
SELECTED_FOR_RATIO = 200
"""With so many selected in each of two groups, their ratio has a sampling error of about 0.1."""
_STIFFNESS = 30.0
"""How fast a line's multiplier rises with its excess."""


@dataclass(eq=False)
class RateLimit:
    """A limit on some lines of one bound, and the most error to pay for a unit past it."""

    bound: OwnBound
    members: sparse.csr_array
    """The records' weights in the strata, by which the lines are judged."""
    lines: Mask
    allowed: Floats
    """How far past the bound each line may be. It is negative for a margin."""
    price: float

    def excess(self, predicted: Floats) -> Floats:
        """How far each line is past the limit under these predictions, or 0."""
        excess = self.bound.past(self.members @ predicted) - self.allowed
        return np.where(self.lines & (excess > ROUNDING), excess, 0.0)


class Penalty:
    """A limit's term in the augmented Lagrangian, as a function of smoothed predictions."""

    def __init__(self, limit: RateLimit, reads_labels: bool) -> None:
        self._limit, self._rows = limit, limit.bound.rows
        self._members = limit.members if reads_labels else limit.bound.expected
        self._transposed = self._members.T
        self._multipliers = np.zeros(len(limit.lines))
        self._corrections = np.zeros(len(self._rows.rates))
        self._linear = self._rows.linear(self._rows.bound + self._rows.sign * limit.allowed)

    def correct(self, soft: Floats, hard: Floats, share: float) -> None:
        """Close a share of the distance between the smoothed rates and the exact ones."""
        rows, limit = self._rows, self._limit
        mass, smoothed = limit.members @ hard, rows.values(self._members @ soft)
        distances = np.where(rows.sizes(mass) > 0, rows.values(mass) - smoothed, 0.0)
        self._corrections += share * (distances - self._corrections)

    def ascend(self, soft: Floats) -> None:
        """Move the multipliers by the lines' excess."""
        excess, _ = self._excess(self._rows.values(self._members @ soft))
        self._multipliers = self._wanted(excess).clip(0, self._limit.price)

    def __call__(self, soft: Floats) -> tuple[float, Floats | float]:
        """The term, and its gradient with respect to the smoothed predictions."""
        rows, mass = self._rows, self._members @ soft
        values = rows.values(mass)
        excess, by_rate = self._excess(values)
        wanted = self._wanted(excess)
        forces = wanted.clip(0, self._limit.price)
        if not forces.any():
            return 0.0, 0.0
        slopes = rows.slopes(values, np.maximum(rows.sizes(mass), 1e-9))
        prices = np.tensordot(forces @ by_rate, slopes, 1)
        return float(forces @ (wanted - forces / 2)) / _STIFFNESS, self._transposed @ prices

    def _excess(self, smoothed: Floats) -> tuple[Floats, Floats]:
        """Each line's excess, and its gradient with respect to the rates.

        A ratio is divided out, since its linear form would also be met by selecting nobody.
        """
        rows, (matrix, constant) = self._rows, self._linear
        values = smoothed + self._corrections
        divisors = rows.divisors(values)
        excess = (matrix @ values + constant) / divisors
        by_divisor = np.where(divisors == rows.over @ values, excess, 0.0)  # Not at their floor.
        return excess, (matrix - by_divisor[:, None] * rows.over) / divisors[:, None]

    def _wanted(self, excess: Floats) -> Floats:
        return np.where(self._limit.lines, self._multipliers + _STIFFNESS * excess, 0.0)


def as_shared(bound: OwnBound, predicted: Floats) -> RateLimit:
    """The limit of being no further past the bound than these predictions are."""
    past = bound.past(bound.members @ predicted)[bound.measured]
    allowed = np.full(len(bound.measured), past.max(initial=0.0))
    return RateLimit(bound, bound.members, bound.measured, allowed, SHARED_PRICE)


def within_bound(bound: OwnBound) -> RateLimit:
    """The limit of being within the bound itself."""
    allowed = np.full(len(bound.enforced), -bound.clearance)
    return RateLimit(bound, bound.members, bound.enforced, allowed, BOUND_PRICE)


def margins_inside(bound: OwnBound, predicted: Floats) -> list[RateLimit]:
    """The limits that serve new records, for a model that predicts about so."""
    rows, margins = bound.rows, bound.margins(bound.members @ predicted)
    price = GAP_MARGIN_PRICE if rows.compares else MARGIN_PRICE
    limits = [RateLimit(bound, bound.members, bound.sizeable, -margins, price)]
    few = bound.fewest(bound.members) < FEW_RECORDS if rows.on_population else ~bound.measured
    few &= bound.fewest(bound.expected) > 0
    if few.any() and rows.reads_label and not rows.compares:
        limits.append(RateLimit(bound, bound.expected, few, np.zeros(len(few)), price))
    return limits


def selection_for(bound: OwnBound, shared: Floats) -> Iterator[RateLimit]:
    """For a ratio, the limit of selecting enough of the largest group, or as many as `shared`.

    Selecting nobody counts as a ratio of 1, and says nothing of the few new records selected.
    """
    rows, sizes = bound.rows, bound.sizes(bound.members)
    if not (rows.over.any() and bound.enforced.any()):
        return
    at = int(np.argmax(sizes * rows.over.any(axis=0)))
    enough = SELECTED_FOR_RATIO if rows.on_population else FEW_RECORDS
    least = min(enough / sizes[at], rows.values(bound.members @ shared)[at])
    largest = replace(rows.rates[at], is_undeclared=False)
    floor = Inequalities([Inequality("selected", [(1, largest)])], rows.partition, "", least, True)
    yield replace(within_bound(replace(bound, rows=floor)), price=MARGIN_PRICE)
