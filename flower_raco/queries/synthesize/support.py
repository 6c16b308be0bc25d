"""The points that a synthetic column can take, with their terms and the cells that they become."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.spec.columns import Column, NumberColumn
from flower_raco.core.spec.parsing import example_cells
from flower_raco.core.statistics.columns import OfBlocks
from flower_raco.queries.columns import Counted

_POINTS = 65
"""How many points a number has. They are closest at the bounds, as the polynomials' zeros are."""
_MOST_WHOLE = 128
"""A range with no more whole numbers than this has each of them as a point."""
_AT_A_BOUND = 8
"""How much likelier a bound starts than another point. Zeros and clamped cells gather there."""
_NEVER = 1e-30
"""The chance of an empty cell in a column that has shown none. No descent raises it to matter."""


@dataclass(frozen=True, eq=False)
class Support:
    """A column's points, of which the last is the empty cell."""

    column: Column
    counted: Counted
    released: Floats
    """The column's singles, by label."""

    @property
    def _whole_numbers(self) -> Floats | None:
        assert isinstance(self.column, NumberColumn)
        low, high = math.ceil(self.column.ends[0]), math.floor(self.column.ends[1])
        is_few = self.counted.is_whole and 0 < high - low < _MOST_WHOLE
        return np.arange(float(low), high + 1) if is_few else None

    @property
    def features(self) -> Floats:
        """A number's points."""
        assert isinstance(self.column, NumberColumn)
        if (whole := self._whole_numbers) is not None:
            return self.column.features_of(whole)
        return -np.cos(np.linspace(0, np.pi, _POINTS))

    def blocks(self, statistic: OfBlocks) -> Floats:
        """Each point's block of terms in one of the released sums."""
        if self.column.categories:
            return np.eye(self.column.width)
        features = np.append(self.features, 0)
        blocks: Floats = statistic.blocks(features, np.arange(len(features)) < len(features) - 1)
        return blocks

    @property
    def first_guess(self) -> Floats:
        """A weight for each point, from which a fit starts."""
        if self.column.categories:
            weights: Floats = self.released.sum(0).clip(min=0) + self.counted.sigma
        else:
            weights = np.ones(len(self.features) + 1)
            weights[[0, -2]] = _AT_A_BOUND if self._whole_numbers is None else 1
        weights[-1] *= 1 if self.counted.has_empty_cells else _NEVER
        return weights

    def cells(self, points: Ints, random: np.random.Generator) -> NDArray[Any]:
        """The cells of rows at these points, or None. A number is spread about its point."""
        if not isinstance(column := self.column, NumberColumn):
            return np.array([*example_cells(column.categories), None], dtype=object)[points]
        last = len(features := self.features) - 1
        is_inner = (points > 0) & (points < last) & (self._whole_numbers is None)
        places = points + is_inner * random.uniform(-0.5, 0.5, len(points))
        values = column.values_at(np.interp(places, np.arange(last + 1), features))
        low, high = column.ends
        if self.counted.is_whole and math.ceil(low) <= high:
            whole = values.round().clip(np.ceil(low), np.floor(high))
            numbers: list[float] = list(map(int, whole))
        else:  # To one digit more than tells the closest points apart.
            digits = 1 - math.floor(math.log10(np.diff(column.values_at(features)).min() or 1e-300))
            numbers = [min(max(round(value, digits), low), high) for value in values.tolist()]
        cells = np.array(list(map(column.cell_of, numbers)), dtype=object)
        cells[points > last] = None
        return cells
