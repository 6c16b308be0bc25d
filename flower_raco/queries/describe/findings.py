"""The estimates that `describe` has made, each with the standard deviation of its noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import FIRST_SPECIAL, DateColumn, NumberColumn
from flower_raco.core.spec.strata import Strata
from flower_raco.queries.columns import ColumnCounts
from flower_raco.queries.describe.quantiles import BinnedColumn, rounded

LEVELS = 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99
"""The levels of the quantiles that are reported for each numeric or date column."""


class Size(NamedTuple):
    """The noisy number of people in one class, category or group.

    Attributes:
        value: The class, category or group that is counted.
        people: The noisy count, which can be negative.
        noise: The standard deviation of the noise in the count.
    """

    value: object
    people: float
    noise: float


@dataclass(frozen=True, eq=False)
class Findings:
    """The noisy counts and histograms that `describe` released, and estimates made from them.

    Attributes:
        strata: The combinations of label and group into which people were counted.
        sizes: The noisy number of people in each stratum.
        size_sigma: The standard deviation of the noise in each of `sizes`.
        counted: Each column's noisy counts of categories or kinds of value, by the column's name.
        binned: The latest usable histogram of each numeric or date column that has one.
    """

    strata: Strata
    sizes: Floats
    size_sigma: float
    counted: dict[str, ColumnCounts]
    binned: dict[str, BinnedColumn]
    """The latest usable histogram of each numeric or date column that has one."""

    @property
    def records(self) -> Size:
        """The noisy number of people at all sites together."""
        sizes = self.sizes[self.strata.partitions[0].span]
        return Size("all", max(float(sizes.sum()), 0), self.size_sigma * len(sizes) ** 0.5)

    def share(self, count: float) -> float:
        """Return a count as a share of all people, clipped to [0, 1].

        Args:
            count: A noisy number of people, or its standard deviation.
        """
        return float(np.clip(count / max(self.records.people, 1), 0, 1))

    @property
    def classes(self) -> list[Size]:
        """The noisy number of people in each class. The list is empty for a regression."""
        schema = self.strata.schema
        if schema.label in schema.sources.values():
            return []
        partition = self.strata.partition_for([schema.label])
        sizes = self.sizes[partition.span].reshape(-1, partition.labels)
        noise = self.size_sigma * len(sizes) ** 0.5
        return [Size(*each, noise) for each in zip(schema.classes, sizes.sum(0), strict=True)]

    @property
    def groups(self) -> list[Size]:
        """The noisy number of people in each group that the job's constraints define."""
        return [
            Size(name, sizes.sum(), self.size_sigma * len(sizes) ** 0.5)
            for partition in self.strata.partitions
            for name, mask in (partition.groups(partition.columns) if partition.columns else ())
            for sizes in [self.sizes[partition.span][mask[:, 0]]]
        ]

    def categories(self, name: str) -> list[Size]:
        """Return the noisy count of each declared value of a column, or [] for numbers or dates.

        Args:
            name: The column's name in the job.
        """
        found, values = self.counted[name], self.strata.schema.columns[name].declared
        return [Size(*each, found.sigma) for each in zip(values, found.counts, strict=False)]

    def special(self, name: str) -> list[Size]:
        """Return the noisy count of each special value of a column of numbers or dates.

        Args:
            name: The column's name in the job.
        """
        found, column = self.counted[name], self.strata.schema.columns[name]
        values = column.special_cells if isinstance(column, NumberColumn) else []
        counts = found.counts[FIRST_SPECIAL:]
        return [Size(*each, found.sigma) for each in zip(values, counts, strict=False)]

    def empty(self, name: str) -> Size:
        """Return the noisy count of cells that are empty, unreadable or in no declared category.

        Args:
            name: The column's name in the job.
        """
        return Size("", float(self.counted[name].counts[-1]), self.counted[name].sigma)

    def quantiles(self, name: str) -> list[object]:
        """Return a column's quantiles at `LEVELS`, as rounded numbers or as dates.

        Args:
            name: The name of a column that has a histogram in `binned`.
        """
        found, is_integer = self.binned[name], self.counted[name].is_integer
        values = found.quantiles(np.array(LEVELS))
        digits = 9 if isinstance(found.column, DateColumn) else 4
        values = rounded(values, values[[0, -1]], digits, is_integer).clip(*found.column.ends)
        return [found.column.cell_of(int(v) if v.is_integer() else v) for v in values.tolist()]

    def table(self) -> pd.DataFrame:
        """Return a table with one row for each estimate, and the standard deviation of its noise.

        A quantile's noise is given for its level (a share of the cells), not in the column's units.
        """
        titles = ["column", "figure", "of", "estimate", "noise"]
        return pd.DataFrame(self._rows(), columns=titles, dtype=object).astype({"noise": float})

    def _rows(self) -> Iterator[tuple[object, ...]]:
        """Yield the rows of `table`: sizes, then class shares, then each column's estimates."""

        def share_row(column: str, kind: str, size: Size) -> tuple[object, ...]:
            estimate, noise = self.share(size.people), self.share(size.noise)
            return column, kind, size.value, round(estimate, 5), round(noise, 5)

        for size in (self.records, *self.groups):
            yield "", "size", size.value, max(round(size.people), 0), round(size.noise, 1)
        yield from (share_row(self.strata.schema.label, "share", each) for each in self.classes)
        for name in self.counted:
            yield from (share_row(name, "share", each) for each in self.categories(name))
            if name in self.binned:
                for pair in zip(LEVELS, self.quantiles(name), strict=True):
                    yield name, "quantile", *pair, round(self.binned[name].level_noise, 5)
            yield from (share_row(name, "special", each) for each in self.special(name))
            yield share_row(name, "empty", self.empty(name))
