"""What a description has found, as figures with the deviation of their noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import DateColumn
from flower_raco.core.spec.strata import Strata
from flower_raco.queries.columns import Counted
from flower_raco.queries.describe.quantiles import Binned, rounded

LEVELS = 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99


class Size(NamedTuple):
    """The noisy number of people who have some value."""

    value: object
    people: float
    noise: float


@dataclass(frozen=True, eq=False)
class Findings:
    strata: Strata
    sizes: Floats
    size_sigma: float
    counted: dict[str, Counted]
    binned: dict[str, Binned]
    """The latest histogram of each number that has been found at all."""

    @property
    def records(self) -> Size:
        own = self.sizes[self.strata.partitions[0].span]
        return Size("all", max(float(own.sum()), 0), self.size_sigma * len(own) ** 0.5)

    def share(self, count: float) -> float:
        return float(np.clip(count / max(self.records.people, 1), 0, 1))

    @property
    def classes(self) -> list[Size]:
        """The classes' sizes. A regression has none."""
        schema = self.strata.schema
        if schema.label in schema.sources.values():
            return []
        partition = self.strata.partition_for([schema.label])
        own = self.sizes[partition.span].reshape(-1, partition.labels)
        noise = self.size_sigma * len(own) ** 0.5
        return [Size(*each, noise) for each in zip(schema.classes, own.sum(0), strict=True)]

    @property
    def groups(self) -> list[Size]:
        """The size of each group that a constraint's columns make."""
        return [
            Size(name, own.sum(), self.size_sigma * len(own) ** 0.5)
            for partition in self.strata.partitions
            for name, mask in (partition.groups(partition.columns) if partition.columns else ())
            for own in [self.sizes[partition.span][mask[:, 0]]]
        ]

    def categories(self, name: str) -> list[Size]:
        found, values = self.counted[name], self.strata.schema.columns[name].categories
        return [Size(*each, found.sigma) for each in zip(values, found.counts, strict=False)]

    def empty(self, name: str) -> Size:
        """How many cells are empty, cannot be read, or have no declared category."""
        return Size("", float(self.counted[name].counts[-1]), self.counted[name].sigma)

    def quantiles(self, name: str) -> list[object]:
        """A number's cells at the `LEVELS`."""
        found, is_whole = self.binned[name], self.counted[name].is_whole
        values = found.quantiles(np.array(LEVELS))
        digits = 9 if isinstance(found.column, DateColumn) else 4
        values = rounded(values, values[[0, -1]], digits, is_whole).clip(*found.column.ends)
        return [found.column.cell_of(int(v) if v.is_integer() else v) for v in values.tolist()]

    def table(self) -> pd.DataFrame:
        """A row for each figure. A quantile's noise is that of its level."""
        titles = ["column", "figure", "of", "estimate", "noise"]
        return pd.DataFrame(self._rows(), columns=titles, dtype=object).astype({"noise": float})

    def _rows(self) -> Iterator[tuple[object, ...]]:
        def of_share(column: str, figure: str, size: Size) -> tuple[object, ...]:
            estimate, noise = self.share(size.people), self.share(size.noise)
            return column, figure, size.value, round(estimate, 5), round(noise, 5)

        for size in (self.records, *self.groups):
            yield "", "size", size.value, max(round(size.people), 0), round(size.noise, 1)
        yield from (of_share(self.strata.schema.label, "share", each) for each in self.classes)
        for name in self.counted:
            yield from (of_share(name, "share", each) for each in self.categories(name))
            if name in self.binned:
                for pair in zip(LEVELS, self.quantiles(name), strict=True):
                    yield name, "quantile", *pair, round(self.binned[name].doubt, 5)
            yield of_share(name, "empty", self.empty(name))
