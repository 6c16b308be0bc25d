"""The strata into which records are counted.

A *partition* crosses the label with some group columns, and puts each record in one of its strata.
Constraints on unrelated columns get a partition each, which adds far less noise to a group's rate
than crossing every column would. Where no constraint reads the label, the label too may get a
partition of its own. A histogram has a row for each stratum of every partition and a column for
each predicted class.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import suggestion
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Value

SITE = "@site"
START = "@start"
"""The group column of what the run from which a training starts predicts."""
NO_EARLIER_MODEL = "a real site has no earlier model; give the churn a column of its predictions"
PREDICTION = "@prediction"
MAX_STRATA = 5_000
LABEL_WEIGHT = 1 / 3
"""What a record counts for in a partition of the label alone, which serves no constraint.

It adds about 5% to the Gaussian noise of a group's rate, where crossing two classes adds 41%.
"""


class Partition:
    """The strata of the label and some group columns. Events are masks over their histogram."""

    def __init__(
        self,
        schema: Schema,
        groups: Mapping[str, Sequence[Value]],
        start: int,
        absent: frozenset[str] = frozenset(),
        *,
        by_label: bool = True,
        weight: float = 1.0,
    ) -> None:
        self._absent = absent
        self.weight = weight
        """What a record counts for here. Rates do not depend on it, but their noise does."""
        self.columns = tuple(groups)
        self.classes = schema.classes or (0,)  # A regression's rows are all of one class.
        self.label = schema.label
        labels = {schema.label: self.classes} if by_label else {}
        self.shape = (*(len(each) + 1 for each in groups.values()), *map(len, labels.values()))
        self.split_by = (*groups, *labels)
        self.labels = len(self.classes) if by_label else 1
        """How many strata each group has, side by side."""
        self.span = slice(start, start + math.prod(self.shape))
        self._values = {**groups, **labels, PREDICTION: self.classes}

    @cached_property
    def _codes(self) -> dict[str, Ints]:
        grid = np.indices((*self.shape, len(self.classes)))
        return dict(zip(self._values, grid.reshape(len(grid), -1, len(self.classes)), strict=True))

    def confusion(self, mass: Floats) -> Floats:
        """A whole histogram's mass by label and prediction, if this partition has the labels."""
        confusion: Floats = mass[self.span].reshape(-1, self.labels, mass.shape[1]).sum(axis=0)
        return confusion

    def codes(self, column: str) -> Ints:
        """The index of each stratum's value in a group column, or of its label."""
        return self._codes[column][:, 0]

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

    def undeclared(self, columns: Sequence[str]) -> tuple[str, Mask] | None:
        """The group of rows that are in none of `groups`, with its name, if there can be any.

        Args:
            columns: The group columns. A row is in the group if any one of its cells in them is
                empty or not a declared category. Every row has a site and an earlier prediction.
        """
        own = [column for column in columns if column not in (SITE, START)]
        if not own:
            return None
        lacking = [self._codes[column] == len(self._values[column]) for column in own]
        return f"an empty or undeclared {' or '.join(own)}", np.logical_or.reduce(lacking)


@dataclass(frozen=True, eq=False)
class Strata:
    """All the strata of a training, in one or more partitions. They follow from public values."""

    schema: Schema
    crossings: tuple[tuple[str, ...], ...]
    """The group columns of each partition."""
    sites: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    """The sites that have left. They keep their strata, but `Partition.groups` skips them."""
    label_apart: bool = False
    """Whether the label has the first partition to itself, and is crossed with no group."""

    def __post_init__(self) -> None:
        if self.label_apart and not all(self.crossings):
            raise ValueError("the label can stand apart only from group columns")
        if self.count > MAX_STRATA:
            raise ValueError(
                f"the constraints split the records into {self.count:,} cells and the limit is "
                f"{MAX_STRATA:,}; cross fewer columns, or merge categories"
            )

    @cached_property
    def partitions(self) -> tuple[Partition, ...]:
        """The partitions in the order of their strata. The first is always split by label."""
        found = [Partition(self.schema, {}, 0, weight=LABEL_WEIGHT)] if self.label_apart else []
        for names in self.crossings:
            groups = {name: self._categories(name) for name in names}
            start, by_label = found[-1].span.stop if found else 0, not self.label_apart
            found.append(Partition(self.schema, groups, start, self.absent, by_label=by_label))
        return tuple(found)

    @property
    def crossed(self) -> slice:
        """The strata of the `crossings`: all but those of a label that stands apart."""
        return slice(self.partitions[-len(self.crossings)].span.start, self.count)

    @property
    def weights(self) -> list[float]:
        """What a record counts for in each partition."""
        return [partition.weight for partition in self.partitions]

    @cached_property
    def count(self) -> int:
        return self.partitions[-1].span.stop

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.count, len(self.schema.classes)

    def partition_for(self, columns: Iterable[str]) -> Partition:
        """The partition with these columns that has the fewest strata, and so the least noise.

        That of a label which stands apart serves only where no other will.
        """
        able = [p for p in self.partitions if set(columns) <= set(p.split_by)]
        return min(able, key=lambda partition: (-partition.weight, math.prod(partition.shape)))

    def locate(self, labels: Ints, codes: Mapping[str, Ints], site: str | None) -> Ints:
        """Each record's stratum in each partition, as (partitions, records).

        The sensitivities of the sizes and histograms rest on a record having just one in each.
        """
        index = self.sites.index(site) if site in self.sites else len(self.sites)
        codes = {**codes, SITE: np.full(len(labels), index), self.schema.label: labels}
        places = [([codes[name] for name in p.split_by], p) for p in self.partitions]
        return np.stack([p.span.start + np.ravel_multi_index(at, p.shape) for at, p in places])

    def _categories(self, name: str) -> Sequence[Value]:
        if name == SITE:
            return self.sites
        if name == START:
            return self.schema.classes
        if name not in self.schema.columns:
            hint = suggestion(name, [*self.schema.columns, SITE])
            raise ValueError(f"{name!r} is not in [data.columns]; {hint}")
        if not self.schema.columns[name].categories:
            raise ValueError(f"{name!r} is a number, and groups need a column with categories")
        return self.schema.columns[name].categories
