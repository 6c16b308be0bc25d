"""The constraints' terms in the Lagrangian, which both variants of RaCO-DP use.

A constraint consists of inequalities, each with its own Lagrange multiplier. Each inequality is a
function of the histogram of predictions, which has a row for each stratum (combination of label and
group) and a column for each class. Arrays with an entry for each inequality list those of all the
constraints in order.
"""

from collections.abc import Sequence

import numpy as np

from flower_raco.constraints.algebra import Inequalities
from flower_raco.core.base.arrays import Floats, Ints


class LinearisedConstraints:
    """The constraints' inequalities, as linear approximations in the histogram of predictions.

    The histogram counts the records that are predicted as each class, in each stratum (combination
    of label and group).

    Args:
        constraints: The inequalities of each constraint.
        mass: The histogram at which to linearise, as (strata, classes).
        min_size: A floor on each rate's denominator, which noise could otherwise bring near 0.
        bounds: For each constraint, a bound for each inequality. The default is the job's bounds.
    """

    def __init__(
        self,
        constraints: Sequence[Inequalities],
        mass: Floats,
        min_size: float,
        bounds: Sequence[Floats] = (),
    ) -> None:
        self._constraints, self._mass = constraints, mass
        self._starts = np.cumsum([0, *(len(constraint.inequalities) for constraint in constraints)])
        self._matrices, self._slopes, excesses = [], [], [np.zeros(0)]
        for index, constraint in enumerate(constraints):
            own_mass = mass[constraint.partition.span]
            rates, sizes = constraint.values(own_mass), constraint.sizes(own_mass)
            matrix, constant = constraint.linear(bounds[index] if bounds else constraint.bound)
            self._matrices.append(matrix)
            self._slopes.append(constraint.slopes(rates, np.maximum(sizes, min_size)))
            excesses.append(matrix @ rates + constant)
        self.excess = np.concatenate(excesses)
        """How far each inequality is past its bound. It is negative if the inequality holds."""

    def slopes(self, indices: Ints) -> Floats:
        """Differentiate some inequalities with respect to the histogram of predictions.

        Args:
            indices: The indices of the inequalities.

        Returns:
            The gradients, as (inequalities, strata, classes). They are centred over the classes,
            because only differences between classes affect a softmax.
        """
        slopes = np.zeros((len(indices), *self._mass.shape))
        for at, constraint in enumerate(self._constraints):
            is_own = (self._starts[at] <= indices) & (indices < self._starts[at + 1])
            matrix = self._matrices[at][indices[is_own] - self._starts[at]]
            slopes[is_own, constraint.partition.span] = np.tensordot(matrix, self._slopes[at], 1)
        return np.asarray(slopes - slopes.mean(axis=-1, keepdims=True))

    def excess_change(self, change: Floats) -> Floats:
        """Return how much further past its bound each inequality goes if the predictions change.

        Args:
            change: The change in the histogram of predictions, as (strata, classes).
        """
        own_changes = (change[constraint.partition.span] for constraint in self._constraints)
        parts = zip(self._matrices, self._slopes, own_changes, strict=True)
        return np.concatenate([matrix @ np.tensordot(s, own, 2) for matrix, s, own in parts])

    def penalties(self, multipliers: Floats, total: float) -> Floats:
        """Return what predicting each class adds to the loss of a record in each stratum.

        With `penalties = total * sum(multipliers * slopes)`, the Lagrangian is a mean over records.

        Args:
            multipliers: The Lagrange multiplier of each inequality.
            total: The number of records in the histogram.
        """
        active = np.flatnonzero(multipliers)
        return total * np.tensordot(multipliers[active], self.slopes(active), 1)


def by_constraint(constraints: Sequence[Inequalities], values: Floats) -> list[Floats]:
    """Return `values` split into one array for each constraint.

    Args:
        constraints: The inequalities of each constraint.
        values: A value for each inequality.
    """
    ends = np.cumsum([len(constraint.inequalities) for constraint in constraints], dtype=np.int64)
    return np.split(values, ends)[:-1]


def inequality_names(constraints: Sequence[Inequalities]) -> list[str]:
    """Return a name for each inequality, by which a later run finds its Lagrange multiplier.

    A name is the same in any run with that constraint, whatever the bound.

    Args:
        constraints: The inequalities of each constraint.
    """
    return [
        f"{each.name}: {inequality.about}"
        for each in constraints
        for inequality in each.inequalities
    ]
