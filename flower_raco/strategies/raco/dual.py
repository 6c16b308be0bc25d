"""The default variant's dual step, which moves all the multipliers together.

Plain ascent needs a rate for each constraint and table. This is told how the histogram will answer
a change of prices, and solves for the moves of the multipliers at which

    effects @ moves = closing * excess + the change in the excess that is coming anyway
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats
from flower_raco.constraints import resolution, undeclared
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.strategies.raco.lagrangian import Linearised, line_count

CAP = 30.0
"""The highest price, averaged over a group. Bounds that conflict stop here."""
RIDGE = 0.02
"""What is added to a line's effect on itself, as a share, so that like lines share one move."""
EMPTY = 2.0
"""A group whose size is within so many deviations of zero may be empty, and gets no price."""
LONGEST_SHIFT = 1.5
"""The most that one step shifts a logit by. A density holds for no longer a way than this."""
PRICE_OF_A_SHIFT = 0.3
"""The price that goes with each unit of a shift. It turns the model where shifts pull both ways."""
_ALIKE = 0.999
"""The agreement above which a line's strata all favour the same classes, but for rounding."""
_MOST_LINES = 200
"""The most lines that one step moves, which keeps its time and memory bounded."""
_SWEEPS = 40
"""The passes of coordinate descent. What they leave undone, the next step takes up."""


class Caution(NamedTuple):
    """How far a dual step relies on what it is told of the histogram's answer."""

    closing: float
    """The share of each excess that the step sets out to close."""
    stride: float
    """The most that a multiplier moves, as a share of itself plus the root of its leeway."""
    cushion: float
    """How far inside a bound to aim, beyond the check's noise, for the steps' own error."""
    gap_cushion: float
    """The same for a bound on a gap or a ratio between rates."""

    def cushion_for(self, rows: Rows) -> float:
        return self.gap_cushion if rows.compares else self.cushion


class Pull(NamedTuple):
    """What multipliers do to a model. Both arrays may be stacks, with one entry for each line."""

    prices: Floats
    """What predicting each class adds to the loss in each stratum."""
    shifts: Floats
    """What is added to each class's logit, for all records alike."""


class Levers:
    """How some lines' multipliers act on the model.

    A line that compares groups acts by prices alone. One such as a floor on a recall favours the
    same classes in every stratum. For that, a price of m has a known answer: the odds rise by a
    factor of 1 + m. So log(1 + m) goes straight into the biases, and only a small price is sent.
    A high price on a few records would need a wide clipping norm, whose noise undoes the model.

    A lever's *position* is that logarithm for such a line, and else the multiplier itself.
    """

    def __init__(self, slopes: Floats, can_shift: bool) -> None:
        """Take the lines' slopes, as (lines, strata, classes), and whether the model has biases."""
        self.widest = np.maximum(np.ptp(slopes, axis=2).max(axis=1), 1e-30)
        """The widest gap between two classes' slopes in any stratum, for each line."""
        self.shapes = slopes / self.widest[:, None, None]
        centred = self.shapes - self.shapes.mean(axis=2, keepdims=True)
        shared, lengths = centred.sum(axis=1), np.linalg.norm(centred, axis=2).sum(axis=1)
        self.is_shifting = can_shift & (np.linalg.norm(shared, axis=1) > _ALIKE * lengths)
        scales = self.is_shifting / np.maximum(np.ptp(shared, axis=1), 1e-30)
        priced = np.where(self.is_shifting, PRICE_OF_A_SHIFT, 1.0)
        self.each = Pull(priced[:, None, None] * self.shapes, -scales[:, None] * shared)
        """What each line does for each unit of its position."""

    def positions(self, multipliers: Floats) -> Floats:
        return np.where(self.is_shifting, np.log1p(multipliers), multipliers)

    def multipliers(self, positions: Floats) -> Floats:
        return np.where(self.is_shifting, np.expm1(positions * self.is_shifting), positions)

    def pulled(self, positions: Floats) -> Pull:
        """What the lines do together at these positions."""
        return Pull(np.tensordot(positions, self.each.prices, 1), positions @ self.each.shifts)


class Dual(Stateful):
    """The constraints' multipliers, and the prices that follow from them.

    A price is counted in what it adds to the gradient at the logit of a record on the boundary.
    A multiplier is the widest gap between two classes' prices that its line makes in any stratum.
    """

    multipliers: Floats = saved("multipliers")
    prices: Floats = saved("prices")
    shifts: Floats = saved("shifts")
    """What the multipliers add to each class's logit."""

    def __init__(
        self, constraints: Sequence[Rows], shape: tuple[int, int], can_shift: bool = False
    ) -> None:
        """Start with every multiplier at 0.

        Args:
            constraints: The constraints, as arrays over the strata.
            shape: The number of strata and of classes.
            can_shift: Whether the model has biases, by which its logits can be shifted.
        """
        self._constraints, self._can_shift = constraints, can_shift
        self.multipliers, self.prices = np.zeros(line_count(constraints)), np.zeros(shape)
        self.shifts = np.zeros(shape[1])

    def reprice(self, check: NoisyHistogram) -> None:
        """Find the prices and shifts of multipliers that were set from outside."""
        if not self.multipliers.any():
            return
        bounds = [np.full(len(rows.lines), rows.bound) for rows in self._constraints]
        linear = Linearised(self._constraints, check.mass, bounds, max(check.size_sigma, 1.0))
        leeway = np.concatenate([leeway_of(rows, check) for rows in self._constraints])
        self.multipliers = np.minimum(self.multipliers, CAP * leeway)
        lines = np.flatnonzero(self.multipliers)
        levers = Levers(linear.slopes(lines), self._can_shift)
        self.prices, self.shifts = levers.pulled(levers.positions(self.multipliers[lines]))

    def ascend(
        self,
        check: NoisyHistogram,
        coming: Floats,
        answer: Callable[[Pull], Floats],
        caution: Caution,
    ) -> Pull:
        """Move the multipliers, and return the change of prices and shifts that their moves make.

        Args:
            check: The histogram as it is now, with the noise that the final check will have.
            coming: Its change if no multiplier moves.
            answer: Gives the further change for each of a stack of changes of prices and shifts.
            caution: How far to rely on that answer.
        """
        aims = [_aims(rows, check, caution.cushion_for(rows)) for rows in self._constraints]
        linear = Linearised(self._constraints, check.mass, aims, max(check.size_sigma, 1.0))
        wanted = caution.closing * linear.excess + linear.change(coming)
        leeway = np.concatenate([leeway_of(rows, check) for rows in self._constraints])
        by_urgency = np.argsort(np.where(self.multipliers > 0, -np.inf, -wanted), kind="stable")
        lines = by_urgency[leeway[by_urgency] > 0][:_MOST_LINES]

        levers = Levers(linear.slopes(lines), self._can_shift)
        held = levers.positions(self.multipliers[lines])
        effects = -np.tensordot(levers.shapes, answer(levers.each), ([1, 2], [1, 2]))
        reach = np.where(levers.is_shifting, LONGEST_SHIFT, np.sqrt(leeway[lines]) + held)
        low = -np.minimum(held, caution.stride * reach)
        high = np.clip(levers.positions(CAP * leeway[lines]) - held, low, caution.stride * reach)
        moves = solve_in_box(effects, wanted[lines] / levers.widest, low, high)

        self.multipliers = np.zeros_like(self.multipliers)
        self.multipliers[lines] = levers.multipliers(held + moves)
        self.prices, self.shifts = levers.pulled(held + moves)
        return levers.pulled(moves)


def _aims(rows: Rows, check: NoisyHistogram, cushion: float) -> Floats:
    """The limit that training sets itself on each line.

    Undeclared rows that are too few for a verdict may lie one deviation past the bound. So their
    noise seldom steers the model, while a plain gap is closed until no check shows it.
    """
    aims = resolution.aims(rows, check, cushion)
    is_left_out = rows.lines_using(undeclared.too_few_for_a_margin(rows, check))
    if not is_left_out.any():
        return aims
    return np.where(is_left_out, rows.bound + rows.sign * resolution.deviations(rows, check), aims)


def leeway_of(rows: Rows, check: NoisyHistogram) -> Floats:
    """How many times `CAP` each line's multiplier may reach, or 0 if a group may be empty.

    A rate among a rare label needs a high price, since few of its group bear it.
    """
    partition = rows.partition
    sizes, strata = check.mass[partition.span].sum(axis=1), rows.among.any(axis=2)
    counted = strata @ sizes
    may_be_empty = counted <= EMPTY * check.size_sigma * np.sqrt(strata.sum(axis=1)) + 0.5
    may_be_empty |= undeclared.ignored(rows, check)
    groups = strata.reshape(len(rows.rates), -1, partition.labels).any(axis=2)
    rarity = groups @ sizes.reshape(-1, partition.labels).sum(axis=1) / np.maximum(counted, 0.5)
    return np.where(rows.lines_using(may_be_empty), 0.0, (rows.uses * rarity).max(axis=1))


def solve_in_box(effects: Floats, wanted: Floats, low: Floats, high: Floats) -> Floats:
    """The moves within their limits whose effects come nearest to those wanted."""
    effects = effects + np.diag(RIDGE * np.diag(effects) + 1e-12)
    moves = np.zeros(len(wanted))
    for _ in range(_SWEEPS):
        for line, row in enumerate(effects):
            best = moves[line] + (wanted[line] - row @ moves) / row[line]
            moves[line] = min(max(best, low[line]), high[line])
    return moves
