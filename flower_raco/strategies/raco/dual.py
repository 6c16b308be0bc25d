"""The default variant's dual step, which moves all the multipliers together.

Plain ascent needs a rate for each constraint and table. This is told how the histogram will answer
a change of prices, and solves for the moves of the multipliers at which

    effects @ moves = closing * excess + the change in the excess that is coming anyway
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.constraints import resolution, undeclared
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.strategies.raco.lagrangian import (
    Extents,
    Levers,
    Linearised,
    Pull,
    by_constraint,
    line_count,
)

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

    def cushion_for(self, rows: Inequalities) -> float:
        return self.gap_cushion if rows.compares else self.cushion


class Tether(NamedTuple):
    """What holds lines where a start had them."""

    home: Floats
    """The move that would bring each line back there."""
    grip: Floats
    """How much of its wanted effect each line forgoes to stay there."""


class Dual(Stateful):
    """The constraints' multipliers, and the prices that follow from them.

    A price is counted in what it adds to the gradient at the logit of a record on the boundary.
    A multiplier is the widest gap between two classes' prices that its line makes in any stratum.
    """

    multipliers: Floats = saved("multipliers")
    prices: Floats = saved("prices")
    shifts: Floats = saved("shifts")
    """What the multipliers add to each class's logit."""
    inherited: Floats = saved("inherited")
    """The multipliers with which the start ended. They are 0 without one."""
    firmness: float = saved("firmness", 0.0)
    """How far the start's records are trusted to tell the shifts, from 0 to 1."""

    def __init__(
        self, constraints: Sequence[Inequalities], shape: tuple[int, int], can_shift: bool = False
    ) -> None:
        """Start with every multiplier at 0.

        Args:
            constraints: The constraints, as arrays over the strata.
            shape: The number of strata and of classes.
            can_shift: Whether the model has biases, by which its logits can be shifted.
        """
        self._constraints, self._can_shift = constraints, can_shift
        self.multipliers, self.prices = np.zeros(line_count(constraints)), np.zeros(shape)
        self.shifts, self.inherited = np.zeros(shape[1]), np.zeros_like(self.multipliers)

    def inherit(self, multipliers: Floats, firmness: float, check: NoisyHistogram) -> None:
        """Begin at a start's multipliers. A shift then moves only if its rate is clearly off.

        Args:
            multipliers: Each line's multiplier at the end of the earlier run, or 0.
            firmness: How far the earlier records are trusted to tell the shifts, from 0 to 1.
            check: The present histogram, with the noise that the final check will have.
        """
        self.multipliers, self.inherited, self.firmness = multipliers, multipliers, firmness
        self.reprice(check)

    def reprice(self, check: NoisyHistogram) -> None:
        """Find the prices and shifts of multipliers that were set from outside."""
        if not self.multipliers.any():
            return
        bounds = [np.full(len(rows.lines), rows.bound) for rows in self._constraints]
        linear = Linearised(self._constraints, check.mass, bounds, max(check.size_sigma, 1.0))
        extents = self._extents(check)
        lines = np.flatnonzero(extents.leeway)
        lines = lines[np.argsort(self.multipliers[lines] == 0, kind="stable")][:_MOST_LINES]
        levers = Levers(linear.slopes(lines), extents.of(lines), self._can_shift)
        self._set(lines, levers, np.minimum(levers.positions(self.multipliers[lines]), levers.caps))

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
        extents = self._extents(check)
        by_urgency = np.argsort(np.where(self.multipliers > 0, -np.inf, -wanted), kind="stable")
        lines = by_urgency[extents.leeway[by_urgency] > 0][:_MOST_LINES]

        levers = Levers(linear.slopes(lines), extents.of(lines), self._can_shift)
        held = levers.positions(self.multipliers[lines])
        effects = -np.tensordot(levers.shapes, answer(levers.each), ([1, 2], [1, 2]))
        reach = caution.stride * levers.reach(held)
        low = -np.minimum(held, reach)
        high = np.clip(levers.caps - held, low, reach)
        # Prices are tempered by the new records' share already, but a shift acts in full.
        doubts = self._doubts(check, aims)[lines]
        doubts = np.where(levers.is_shifting | np.isinf(doubts), doubts, 0.0)
        grip = caution.closing * doubts / levers.widest
        home = levers.positions(self.inherited[lines]) - held
        moves = solve_in_box(effects, wanted[lines] / levers.widest, low, high, Tether(home, grip))
        self._set(lines, levers, held + moves)
        return levers.pulled(moves)

    def _set(self, lines: Ints, levers: Levers, positions: Floats) -> None:
        """Put these lines at these positions, and all others at 0."""
        self.multipliers = np.zeros_like(self.multipliers)
        self.multipliers[lines] = levers.multipliers(positions)
        self.prices, self.shifts = levers.pulled(positions)

    def _extents(self, check: NoisyHistogram) -> Extents:
        inherited = by_constraint(self._constraints, self.inherited)
        each = [
            extents_of(rows, check, at, inherited[at] > 0)
            for at, rows in enumerate(self._constraints)
        ]
        return Extents(*map(np.concatenate, zip(*each, strict=True)))

    def _doubts(self, check: NoisyHistogram, aims: list[Floats]) -> Floats:
        """How much of each line's excess is too doubtful to move it from where the start had it.

        A verdict needs a margin of several deviations of the noise. The doubt is the firmness times
        what the aim lacks of that margin. It is infinite if the line may count no records.
        """
        if not self.inherited.any():
            return self.inherited
        doubts = []
        for rows, aim in zip(self._constraints, aims, strict=True):
            margin = resolution.DEVIATIONS * resolution.deviations(rows.about_records(), check)
            doubt = self.firmness * np.maximum(margin - np.abs(aim - rows.bound), 0)
            doubts.append(np.where(_may_be_empty(rows, check, _counted(rows)), np.inf, doubt))
        return np.where(self.inherited > 0, np.concatenate(doubts), 0.0)


def _aims(rows: Inequalities, check: NoisyHistogram, cushion: float) -> Floats:
    """The limit that training sets itself on each line.

    The cushion is at least one record, since a rare label's rate moves in such steps.

    Undeclared rows that are too few for a verdict may lie one deviation past the bound. So their
    noise seldom steers the model, while a plain gap is closed until no check shows it.
    """
    sizes = np.maximum(rows.sizes(check.mass[rows.partition.span]), 1)
    one_record = (rows.uses / sizes).max(axis=1)
    aims = resolution.tightened_bounds(rows, check, np.maximum(cushion, one_record))
    is_left_out = rows.lines_using(undeclared.too_few_for_a_margin(rows, check))
    if not is_left_out.any():
        return aims
    return np.where(is_left_out, rows.bound + rows.sign * resolution.deviations(rows, check), aims)


def extents_of(
    rows: Inequalities,
    check: NoisyHistogram,
    constraint: int = 0,
    is_inherited: Mask | bool = False,
) -> Extents:
    """Whom each of a constraint's lines is about.

    Args:
        rows: The constraint.
        check: The present histogram, with the noise that the final check will have.
        constraint: The constraint's index among the job's.
        is_inherited: Which lines have a start's multiplier. They keep it while their groups have
            records, even if the label that they count may have none.
    """
    partition, count = rows.partition, len(rows.lines)
    sizes, strata = check.mass[partition.span].sum(axis=1), _counted(rows)
    groups = strata.reshape(len(rows.rates), -1, partition.labels).any(axis=2)
    in_groups = groups @ sizes.reshape(-1, partition.labels).sum(axis=1)
    rarity = in_groups / np.maximum(strata @ sizes, 0.5)
    is_kept = is_inherited & ~_may_be_empty(rows, check, groups.repeat(partition.labels, axis=1))
    is_priced = is_kept | ~_may_be_empty(rows, check, strata)
    return Extents(
        np.full(count, constraint),
        (rows.uses * in_groups).max(axis=1) / sizes.sum(),
        is_priced * (rows.uses * rarity).max(axis=1),
        np.full(count, rows.reads_label),
        np.full(count, rows.counts_predictions),
    )


def _counted(rows: Inequalities) -> Mask:
    """The strata that each rate counts, as (rates, strata)."""
    return np.asarray(rows.among.any(axis=2))


def _may_be_empty(rows: Inequalities, check: NoisyHistogram, strata: Mask) -> Mask:
    """Which lines use a rate whose given strata the noise does not tell from empty ones."""
    sizes = check.mass[rows.partition.span].sum(axis=1)
    is_small = strata @ sizes <= EMPTY * check.size_sigma * np.sqrt(strata.sum(axis=1)) + 0.5
    return rows.lines_using(is_small | undeclared.ignored(rows, check))


def solve_in_box(
    effects: Floats, wanted: Floats, low: Floats, high: Floats, tether: Tether | None = None
) -> Floats:
    """The moves within their limits whose effects come nearest to those wanted.

    Args:
        effects: What a unit of each line's move, by column, takes off each line's excess, by row.
            A line is taken to lessen its own excess, even if noisy slopes say otherwise.
        wanted: What should be taken off each excess.
        low: The least that each line may move.
        high: The most that each line may move.
        tether: What holds the lines where a start had them, if anything does.
    """
    moves, effects = np.zeros(len(wanted)), effects.copy()
    np.fill_diagonal(effects, (1 + RIDGE) * np.abs(effects.diagonal()) + 1e-12)
    home, grip = tether or np.zeros((2, len(wanted)))
    for _ in range(_SWEEPS):
        for line, row in enumerate(effects):
            away = moves[line] + (wanted[line] - row @ moves) / row[line] - home[line]
            best = home[line] + math.copysign(max(abs(away) - grip[line] / row[line], 0), away)
            moves[line] = min(max(best, low[line]), high[line])
    return moves
