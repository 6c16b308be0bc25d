"""The constraints' side of the Lagrangian: their values, multipliers and prices."""

from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats, Ints
from flower_raco.constraints.algebra import Rows


class Linearised:
    """Every line of every constraint, as a linear function of the histogram near `mass`."""

    def __init__(
        self, constraints: Sequence[Rows], mass: Floats, limits: Sequence[Floats], least_size: float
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


def by_constraint(constraints: Sequence[Rows], per_line: Floats) -> list[Floats]:
    ends = np.cumsum([len(rows.lines) for rows in constraints], dtype=np.int64)
    return np.split(per_line, ends)[:-1]


def line_names(constraints: Sequence[Rows]) -> list[str]:
    """A name for each line, which it has in any training with that constraint at any bound."""
    return [f"{rows.name}: {line.about}" for rows in constraints for line in rows.lines]


def line_count(constraints: Sequence[Rows]) -> int:
    return sum(len(rows.lines) for rows in constraints)
