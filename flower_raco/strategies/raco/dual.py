"""The default variant's dual step, which moves all the multipliers together.

Plain ascent needs a rate for each constraint and table. This is told how the histogram will answer
a change of prices, and solves for the moves of the multipliers at which

    effects @ moves = closing * excess + the change in the excess that is coming anyway
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats, Ints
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


class Dual(Stateful):
    """The constraints' multipliers, and the prices that follow from them.

    A price is counted in what it adds to the gradient at the logit of a record on the boundary.
    A multiplier is the widest gap between two classes' prices that its line makes in any stratum.
    """

    multipliers: Floats = saved("multipliers")
    prices: Floats = saved("prices")

    def __init__(self, constraints: Sequence[Rows], shape: tuple[int, int]) -> None:
        self._constraints = constraints
        self.multipliers, self.prices = np.zeros(line_count(constraints)), np.zeros(shape)

    def reprice(self, check: NoisyHistogram) -> None:
        """Find the prices of multipliers that were set from outside, at this histogram."""
        if not self.multipliers.any():
            return
        bounds = [np.full(len(rows.lines), rows.bound) for rows in self._constraints]
        linear = Linearised(self._constraints, check.mass, bounds, max(check.size_sigma, 1.0))
        leeway = np.concatenate([leeway_of(rows, check) for rows in self._constraints])
        self.multipliers = np.minimum(self.multipliers, CAP * leeway)
        lines = np.flatnonzero(self.multipliers)
        self.prices = np.tensordot(self.multipliers[lines], _shapes(linear, lines)[0], 1)

    def ascend(
        self,
        check: NoisyHistogram,
        coming: Floats,
        answer: Callable[[Floats], Floats],
        caution: Caution,
    ) -> Floats:
        """Move the multipliers, and return the change of prices that their moves make.

        `check` is the histogram as it is now, with the noise that the final check will have.
        `coming` is its change if no multiplier moves. `answer` gives the further change for each
        of a stack of changes of prices.
        """
        aims = [_aims(rows, check, caution.cushion_for(rows)) for rows in self._constraints]
        linear = Linearised(self._constraints, check.mass, aims, max(check.size_sigma, 1.0))
        wanted = caution.closing * linear.excess + linear.change(coming)
        leeway = np.concatenate([leeway_of(rows, check) for rows in self._constraints])
        by_urgency = np.argsort(np.where(self.multipliers > 0, -np.inf, -wanted), kind="stable")
        lines = by_urgency[leeway[by_urgency] > 0][:_MOST_LINES]

        (shapes, widest), held = _shapes(linear, lines), self.multipliers[lines]
        effects = -np.tensordot(shapes, answer(shapes), ([1, 2], [1, 2]))
        reach = caution.stride * (np.sqrt(leeway[lines]) + held)
        low = -np.minimum(held, reach)
        high = np.clip(CAP * leeway[lines] - held, low, reach)
        moves = solve_in_box(effects, wanted[lines] / widest, low, high)

        self.multipliers = np.zeros_like(self.multipliers)
        self.multipliers[lines] = held + moves
        self.prices = np.tensordot(held + moves, shapes, 1)
        return np.tensordot(moves, shapes, 1)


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


def _shapes(linear: Linearised, lines: Ints) -> tuple[Floats, Floats]:
    """The prices that each line makes at a multiplier of 1, and its slopes' ratio to those."""
    slopes = linear.slopes(lines)
    widest = np.maximum(np.ptp(slopes, axis=2).max(axis=1), 1e-30)
    return slopes / widest[:, None, None], widest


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
