"""The strata into which records are counted.

A *partition* crosses the label with some group columns, and puts each record in one of its strata.
Constraints on unrelated columns get a partition each, which adds far less noise to a group's rate
than crossing every column would. A histogram has a row for each stratum of every partition and a
column for each predicted class.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

import numpy as np

from flower_raco.arrays import Ints, Mask
from flower_raco.data.schema import Schema
from flower_raco.data.values import Value
from flower_raco.errors import suggestion

SITE = "@site"
PREDICTION = "@prediction"
MAX_STRATA = 5_000


class Partition:
    """The strata of the label and some group columns. Events are masks over their histogram."""

    def __init__(
        self,
        schema: Schema,
        groups: Mapping[str, Sequence[Value]],
        start: int,
        absent: frozenset[str] = frozenset(),
    ) -> None:
        self._absent = absent
        self.columns = tuple(groups)
        self.classes = schema.classes or (0,)  # A regression's rows are all of one class.
        self.label = schema.label
        self.shape = (*(len(values) + 1 for values in groups.values()), len(self.classes))
        self.span = slice(start, start + math.prod(self.shape))
        self._values = {**groups, schema.label: self.classes, PREDICTION: self.classes}

    @cached_property
    def _codes(self) -> dict[str, Ints]:
        grid = np.indices((*self.shape, len(self.classes)))
        return dict(zip(self._values, grid.reshape(len(grid), -1, len(self.classes)), strict=True))

    @property
    def everyone(self) -> Mask:
        return self._codes[PREDICTION] >= 0

    @property
    def correct(self) -> Mask:
        return np.equal(self._codes[PREDICTION], self._codes[self.label])

    def where(self, column: str, *values: Value) -> Mask:
        """The event that a column, the label or the prediction has one of these values."""
        declared = [str(value) for value in self._values[column]]
        for value in values:
            if value not in self._values[column] and str(value) not in declared:
                hint = suggestion(value, self._values[column])
                raise ValueError(f"{value!r} is not a value of {column!r}; {hint}")
        texts, known = set(map(str, values)), enumerate(self._values[column])
        wanted = [index for index, value in known if value in values or str(value) in texts]
        return np.isin(self._codes[column], wanted)

    def groups(self, columns: Sequence[str]) -> Iterator[tuple[str, Mask]]:
        """Each crossing of the columns' declared categories, with its name."""
        for values in product(*(self._values[column] for column in columns)):
            pairs = list(zip(columns, values, strict=True))
            if dict(pairs).get(SITE) in self._absent:
                continue
            name = ", ".join(f"{column.lstrip('@')} {value}" for column, value in pairs)
            mask = np.logical_and.reduce([self.everyone, *(self.where(*pair) for pair in pairs)])
            yield name or "everyone", mask


@dataclass(frozen=True, eq=False)
class Strata:
    """All the strata of a training, in one or more partitions. They follow from public values."""

    schema: Schema
    crossings: tuple[tuple[str, ...], ...]
    """The group columns of each partition."""
    sites: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    """The sites that have left. They keep their strata, but `Partition.groups` skips them."""

    def __post_init__(self) -> None:
        if self.count > MAX_STRATA:
            raise ValueError(
                f"the constraints split the records into {self.count:,} cells and the limit is "
                f"{MAX_STRATA:,}; cross fewer columns, or merge categories"
            )

    @cached_property
    def partitions(self) -> tuple[Partition, ...]:
        groups = [{name: self._categories(name) for name in names} for names in self.crossings]
        sizes = [Partition(self.schema, columns, 0).span.stop for columns in groups]
        starts = accumulate(sizes[:-1], initial=0)
        pairs = zip(groups, starts, strict=True)
        return tuple(Partition(self.schema, *pair, self.absent) for pair in pairs)

    @cached_property
    def count(self) -> int:
        return self.partitions[-1].span.stop

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.count, len(self.schema.classes)

    def partition_for(self, columns: Iterable[str]) -> Partition:
        """The partition with these columns that has the fewest strata, and so the least noise."""
        able = [p for p in self.partitions if set(columns) <= {*p.columns, p.label}]
        return min(able, key=lambda partition: math.prod(partition.shape))

    def locate(self, labels: Ints, codes: Mapping[str, Ints], site: str | None) -> Ints:
        """Each record's stratum in each partition, as (partitions, records).

        The sensitivities of the sizes and histograms rest on a record having just one in each.
        """
        index = self.sites.index(site) if site in self.sites else len(self.sites)
        codes = {**codes, SITE: np.full(len(labels), index)}
        places = [([*(codes[name] for name in p.columns), labels], p) for p in self.partitions]
        return np.stack([p.span.start + np.ravel_multi_index(at, p.shape) for at, p in places])

    def _categories(self, name: str) -> Sequence[Value]:
        if name == SITE:
            return self.sites
        if name not in self.schema.columns:
            hint = suggestion(name, [*self.schema.columns, SITE])
            raise ValueError(f"{name!r} is not in [data.columns]; {hint}")
        if not self.schema.columns[name].categories:
            raise ValueError(f"{name!r} is a number, and groups need a column with categories")
        return self.schema.columns[name].categories


def crossings_for(needs: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
    """The fewest partitions that serve these sets of columns without crossing any two of them."""
    sets = {frozenset(columns) for columns in needs} | {frozenset[str]()}
    widest = [columns for columns in sets if not any(columns < other for other in sets)]
    return tuple(sorted(tuple(sorted(columns)) for columns in widest))
