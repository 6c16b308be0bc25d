"""Closes in on a number's distribution, by placing each round's bins where the last found it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from flower_raco.arrays import Floats, Mask
from flower_raco.data.columns.number import Numeric
from flower_raco.statistics.bins import EDGES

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

    column: Numeric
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
