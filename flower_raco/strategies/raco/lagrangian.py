"""The constraints' side of the Lagrangian: their values, multipliers and prices.

How a multiplier acts on the model: by prices, or by a shift of the biases.

A line that compares groups or bounds a precision acts by prices alone. A floor on a recall, or
another bound on a single rate, favours the same class in every stratum. For that, a price of m has
a known answer: the odds rise by a factor of 1 + m. So log(1 + m) goes straight into the biases, and
only a small price is sent. A high price on a few records would need a wide clipping norm, whose
noise undoes the model.

Where each group has such a line, they shift the biases by their mean. Each group is then priced by
how far its own line lies from that mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.constraints.algebra import Inequalities
from flower_raco.core.base.arrays import Floats, Ints, Mask


class Linearised:
    """Every line of every constraint, as a linear function of the histogram near `mass`."""

    def __init__(
        self,
        constraints: Sequence[Inequalities],
        mass: Floats,
        limits: Sequence[Floats],
        least_size: float,
    ) -> None:
        self._constraints, self._mass = constraints, mass
        self._starts = np.cumsum([0, *(len(rows.lines) for rows in constraints)])
        self._matrices, self._slopes, excesses = [], [], [np.zeros(0)]
        for rows, limit in zip(constraints, limits, strict=True):
            own = mass[rows.partition.span]
            values, (matrix, constant) = rows.values(own), rows.linear(limit)
            self._matrices.append(matrix)
            self._slopes.append(rows.slopes(values, np.maximum(rows.sizes(own), least_size)))
            excesses.append(matrix @ values + constant)
        self.excess = np.concatenate(excesses)
        """How far each line is past its limit."""

    def slopes(self, lines: Ints) -> Floats:
        """How each of these lines' excess changes with each entry of the histogram."""
        slopes = np.zeros((len(lines), *self._mass.shape))
        for at, rows in enumerate(self._constraints):
            own = (self._starts[at] <= lines) & (lines < self._starts[at + 1])
            matrix = self._matrices[at][lines[own] - self._starts[at]]
            slopes[own, rows.partition.span] = np.tensordot(matrix, self._slopes[at], 1)
        # Only differences between classes move a softmax.
        centred: Floats = slopes - slopes.mean(axis=-1, keepdims=True)
        return centred

    def change(self, moved: Floats) -> Floats:
        """How each line's excess changes if the histogram changes so."""
        each = zip(self._constraints, self._matrices, self._slopes, strict=True)
        return np.concatenate([m @ np.tensordot(s, moved[r.partition.span], 2) for r, m, s in each])

    def prices(self, multipliers: Floats, total: float) -> Floats:
        """The prices, which split the Lagrangian by record: total * sum of multiplier * slope."""
        active = np.flatnonzero(multipliers)
        return total * np.tensordot(multipliers[active], self.slopes(active), 1)


def by_constraint(constraints: Sequence[Inequalities], per_line: Floats) -> list[Floats]:
    ends = np.cumsum([len(rows.lines) for rows in constraints], dtype=np.int64)
    return np.split(per_line, ends)[:-1]


def line_names(constraints: Sequence[Inequalities]) -> list[str]:
    """A name for each line, which it has in any training with that constraint at any bound."""
    return [f"{rows.name}: {line.about}" for rows in constraints for line in rows.lines]


def line_count(constraints: Sequence[Inequalities]) -> int:
    return sum(len(rows.lines) for rows in constraints)


CAP = 30.0
"""The highest price, averaged over a group. Bounds that conflict stop here."""
LONGEST_SHIFT = 1.5
"""The most that one step shifts a logit by. A density holds for no longer a way than this."""
FURTHEST_SHIFT = 12.0
"""The cap on a shift for a rate among all labels. It suffices for any outcome that is seen."""
PRICE_OF_A_SHIFT = 0.3
"""The price that goes with each unit of a shift. It turns the model where shifts pull both ways."""
PRICE_OF_A_LAG = 5.0
"""A group's price for each unit by which its line exceeds the mean of all groups' lines.

A lag of 3 is a factor of 20 in the odds, and takes a price of nearly that.
"""
RARE = 0.1
"""The share of the records below which lines about groups shift. Above it, prices stay low."""
_NEARLY_ALL = 0.9
"""The share of the records that lines must cover to shift them all. Tiny groups have no lines."""
_ALIKE = 0.999
"""The cosine above which two pulls favour the same classes, but for rounding."""


class Pull(NamedTuple):
    """What multipliers do to a model. Both arrays may be stacks, with one entry for each line."""

    prices: Floats
    """What predicting each class adds to the loss in each stratum."""
    shifts: Floats
    """What is added to each class's logit, for all records alike."""


class Extents(NamedTuple):
    """Whom some lines are about. Each array has an entry for each line."""

    constraint: Ints
    """The index of the line's constraint."""
    groups: Floats
    """The share of all the records that its groups hold."""
    leeway: Floats
    """One over the share of those that it counts, or 0 if the line gets no price."""
    reads_label: Mask
    counts_predictions: Mask
    """Whether its denominator depends on the predictions. Its pull then turns as they change."""

    def of(self, lines: Ints) -> "Extents":
        """The extents of just these lines."""
        return Extents(*(each[lines] for each in self))  # type: ignore[arg-type]


class Levers:
    """What some lines do for each unit of their *positions*.

    A position is log(1 + multiplier) for a line that shifts, and else the multiplier itself.
    """

    def __init__(self, slopes: Floats, extents: Extents, can_shift: bool) -> None:
        """Work out which lines shift, and what each does.

        Args:
            slopes: The lines' slopes, as (lines, strata, classes), centred over the classes.
            extents: Whom the lines are about. None has a leeway of 0.
            can_shift: Whether the model has biases.
        """
        self._extents = extents
        self.widest = np.maximum(np.ptp(slopes, axis=2).max(axis=1), 1e-30)
        """The widest gap between two classes' slopes in any stratum, for each line."""
        self.shapes = shapes = slopes / self.widest[:, None, None]
        shared, lengths = shapes.sum(axis=1), np.linalg.norm(shapes, axis=2).sum(axis=1)
        # A direction has a length of 1 only if all of its line's strata agree.
        directions = shared / np.maximum(lengths, 1e-30)[:, None]
        is_kin = (directions @ directions.T > _ALIKE) & can_shift
        is_kin &= extents.constraint[:, None] == extents.constraint
        counted = extents.groups / extents.leeway
        of_kin = is_kin @ counted
        is_whole = ((is_kin.sum(axis=1) == 1) | (of_kin < RARE)) & ~extents.counts_predictions
        self.is_shifting: Mask = is_whole & (is_kin @ extents.groups > _NEARLY_ALL)

        weights = self.is_shifting * counted / np.maximum(of_kin, 1e-30)
        shifts = -(weights / np.maximum(np.ptp(shared, axis=1), 1e-30))[:, None] * shared
        # A price on most records would swamp what the few others tell, so it gets their odds.
        small = PRICE_OF_A_SHIFT * (extents.leeway - 1).clip(0, 1) * self.is_shifting
        of_mean = np.tensordot(is_kin * weights[:, None], shapes, 1)
        apart = np.where(self.is_shifting, PRICE_OF_A_LAG, 1.0)
        prices = small[:, None, None] * shapes + apart[:, None, None] * (shapes - of_mean)
        self.each = Pull(prices, shifts)
        """What each line does for each unit of its position."""

    @property
    def caps(self) -> Floats:
        """The highest position of each line. A rare label's is higher, since few bear its price."""
        is_free = self.is_shifting & ~self._extents.reads_label
        return np.where(is_free, FURTHEST_SHIFT, self.positions(CAP * self._extents.leeway))

    def reach(self, positions: Floats) -> Floats:
        """How far a step may move each line from these positions. A price may about double."""
        return np.where(self.is_shifting, LONGEST_SHIFT, np.sqrt(self._extents.leeway) + positions)

    def positions(self, multipliers: Floats) -> Floats:
        """The lines' positions at these multipliers."""
        return np.where(self.is_shifting, np.log1p(multipliers), multipliers)

    def multipliers(self, positions: Floats) -> Floats:
        """The lines' multipliers at these positions."""
        return np.where(self.is_shifting, np.expm1(positions * self.is_shifting), positions)

    def pulled(self, positions: Floats) -> Pull:
        """What the lines do together at these positions."""
        return Pull(np.tensordot(positions, self.each.prices, 1), positions @ self.each.shifts)
