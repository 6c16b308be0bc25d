"""Closes in on a number's distribution, by placing each round's bins where the last found it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.statistics.columns import EDGES

_STANDS_OUT = 3.7
"""How many deviations some bins' count must reach. Noise does that in 2% of histograms."""
_WINDOWS = 1, 2, 4
"""How many neighbouring bins are judged together, so that a thin tail stands out too."""
_DEVIATIONS_IN_A_BIN, _FEWEST_EDGES = 4, 12
"""Few rows get fewer bins, each of which should hold so many deviations of the noise."""
_UNUSED = 2.0
"""An edge that is above every feature, and so makes no bin."""


@dataclass(frozen=True, eq=False)
class Binned:
    """One round's noisy histogram of one number, whose edges are features."""

    column: NumberColumn
    sent: Floats
    released: Floats
    sigma: float

    @cached_property
    def edges(self) -> Floats:
        return self.sent[self.sent < _UNUSED]

    @property
    def counts(self) -> Floats:
        """The counts below the first edge, between each two, and above the last."""
        return self.released[: len(self.edges) + 1]

    @cached_property
    def occupied(self) -> Mask:
        """The bins in a window that stands out. A full one so takes its neighbours, as a margin."""
        found = np.zeros(len(self.counts), dtype=bool)
        for width in _WINDOWS[: len(found)]:
            window = np.ones(min(width, len(found)))
            sums = np.convolve(self.counts, window, "valid")
            found |= np.convolve(sums > _STANDS_OUT * self.sigma * width**0.5, window) > 0
        return found

    @cached_property
    def total(self) -> float:
        """How many people the occupied bins hold."""
        return max(float(self.counts[self.occupied].sum()), 0)

    @cached_property
    def _shares(self) -> Floats:
        """The share of the cells below each edge. Noise can make a count negative, but not this."""
        below = (self.counts * self.occupied).cumsum()[:-1] / self.total
        rising: Floats = isotonic_regression(below).x.clip(0, 1)
        return rising

    def shares_below(self, values: Floats) -> Floats:
        found: Floats = np.interp(self.column.features_of(values), self.edges, self._shares)
        return found

    def quantiles(self, levels: Floats) -> Floats:
        """The values below which these shares of the cells lie.

        None is beyond the outermost edges, since the bins there may reach a million times too far.
        """
        return self.column.values_at(np.interp(levels, self._shares, self.edges))

    @property
    def doubt(self) -> float:
        """The deviation that the noise gives the share of cells below the median."""
        return float(self.sigma * self.occupied.sum() ** 0.5 / 2 / self.total)

    def next_edges(self, is_whole: bool) -> Floats:
        """Edges across the occupied bins, and closest where those are fullest.

        A bin gets them by the root of its count, so that one common value does not take them all.
        """
        nodes, chosen = np.concatenate([[-1], self.edges, [1]]), self.occupied.copy()
        chosen[[0, -1]] = self.counts[[0, -1]] > _STANDS_OUT * self.sigma
        if not chosen.any():
            return self.sent
        borders = nodes[np.diff(chosen, prepend=False, append=False)]
        wanted = np.clip(self.total // (_DEVIATIONS_IN_A_BIN * self.sigma), _FEWEST_EDGES, EDGES)
        roots = np.sqrt(self.counts.clip(min=0) + self.sigma)
        pull = np.append(0, roots * chosen * (np.diff(nodes) > 0))
        levels = np.linspace(0, pull.sum(), max(int(wanted) - len(borders), 0) + 2)[1:-1]
        edges = np.append(borders, np.interp(levels, pull.cumsum(), nodes))
        if is_whole:  # Between whole numbers, with the outermost moved outwards.
            values = self.column.values_at(edges)
            ends = np.ceil(values.min()) - 0.5, np.floor(values.max()) + 0.5
            edges = self.column.features_of(np.append(np.floor(values) + 0.5, ends))
        edges = np.unique(edges)
        edges = np.delete(edges, np.s_[1 : 1 + max(len(edges) - EDGES, 0)])
        return np.pad(edges, (0, EDGES - len(edges)), constant_values=_UNUSED)


_TAILS = 0.01, 0.003, 0.001
"""The share of cells beyond each bound. Where that leaves no range, the next is tried."""
_QUARTILES = np.array([0.25, 0.75])
_CRAMPED, _ROOMIER = 0.15, 1.5
"""A log scale helps where the middle half of the cells fills less than the first share of the
range, and would fill the second many times as much."""
_LEAST_RANGE = 2.0**-21
"""A range of features below this is one value: sites round them to 2**-24."""


def tightened(own: NumberColumn, found: Binned, is_whole: bool) -> NumberColumn | None:
    """The job's entry with bounds that leave out the tails, or None if it seems to be constant."""
    for tail in _TAILS:
        ends = found.quantiles(np.array([tail, 1 - tail]))
        if np.ptp(found.column.features_of(ends)) > _LEAST_RANGE:
            low, high = rounded(ends, ends, 2, is_whole).clip(*own.ends).tolist()
            if low < high:
                break
    else:
        return None
    linear = _between(own, low, high, "linear")
    quartiles = rounded(found.quantiles(_QUARTILES), ends, 6, is_whole)
    if (
        isinstance(own, DateColumn)
        or (plain := np.ptp(linear.features_of(quartiles)) / 2) >= _CRAMPED
    ):
        return linear
    # On a log scale each bound needs digits of its own, since a small one matters as much.
    least, most = np.clip(
        [float(f"{end:.2g}") * (abs(end) >= 1) for end in ends], *own.ends
    ).tolist()
    if least >= most:
        return linear
    log = _between(own, least, most, "log")
    is_roomier = np.ptp(log.features_of(quartiles)) / 2 > max(_ROOMIER * plain, _CRAMPED / 2)
    return log if is_roomier else linear


def _between(own: NumberColumn, low: float, high: float, scale: str) -> NumberColumn:
    ends = {"min": own.cell_of(low + 0.0), "max": own.cell_of(high + 0.0)}
    return own.model_copy(update=ends | {"scale": scale})


def rounded(values: Floats, ends: Floats, digits: int, is_whole: bool) -> Floats:
    """The values to so many digits of the range between two ends, and to none that they lack."""
    spread = float(np.ptp(ends)) or abs(float(ends[0])) or 1.0
    places = digits - math.ceil(math.log10(spread / 2))
    places = min(places, 0) if is_whole else places
    return np.array([round(value, places) + 0.0 for value in values.tolist()])
