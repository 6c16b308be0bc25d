"""The strata in which records are counted. A stratum is one combination of groups and a label.

A *partition* is the set of all combinations of the label and some group columns, so each record is
in exactly one of its strata. Constraints on unrelated columns get a partition each, which adds far
less noise to a group's rate than combining every column would. If no constraint reads the label,
the label may get a partition of its own too.

A histogram has a row for each stratum of every partition, and a column for each predicted class.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import suggestion
from flower_raco.core.spec.schema import SITE as SITE
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Value

START = "@start"
"""The built-in group column that holds the warm-start model's prediction for each record."""
NO_EARLIER_MODEL = (
    "a real site has no earlier model for a churn constraint to compare with; store that model's "
    "predictions in a column, and name it as the constraint's `column`"
)
"""The error for a job that needs the warm-start model's predictions at a deployed site."""
PREDICTION = "@prediction"
"""The built-in column name by which a constraint's condition refers to the predicted class."""
MAX_STRATA = 5_000
LABEL_WEIGHT = 1 / 3
"""A record's weight in a partition of the label alone, which serves no constraint.

This adds about 5% to the Gaussian noise of a group's rate, whereas splitting every group by two
classes adds 41%.
"""


class Partition:
    """The strata formed by the label and some group columns.

    An *event* is a boolean mask of shape (strata, classes) over the partition's rows of a
    histogram. Each group column has one extra value, for cells that are empty or undeclared.

    Args:
        schema: The job's schema, for the label and its classes.
        groups: The declared categories of each group column.
        start: The index of the partition's first stratum among those of all partitions.
        absent: The sites that have dropped out of the run, which the method `groups` skips.
        by_label: Whether the strata are split by label.
        weight: The weight of a record here. Rates do not depend on it, but their noise does.
    """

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
        self.columns = tuple(groups)
        self.classes = schema.classes or (0,)  # Regression puts every row in class 0.
        self.label = schema.label
        known = self.classes if schema.labelled else self.classes[:1]
        labels = {schema.label: known} if by_label else {}
        self.shape = (*(len(each) + 1 for each in groups.values()), *map(len, labels.values()))
        self.split_by = (*groups, *labels)
        self.labels = len(known) if by_label else 1
        """The number of consecutive strata that each group has, one for each label."""
        self.span = slice(start, start + math.prod(self.shape))
        self._values = {**groups, **labels, PREDICTION: self.classes}

    @cached_property
    def _codes(self) -> dict[str, Ints]:
        """Each column's value index, and the prediction's, by (stratum, predicted class)."""
        grid = np.indices((*self.shape, len(self.classes)))
        return dict(zip(self._values, grid.reshape(len(grid), -1, len(self.classes)), strict=True))

    def confusion(self, histogram: Floats) -> Floats:
        """Return the confusion matrix, as (labels, predictions), for a partition split by label.

        Args:
            histogram: The counts for the strata of all partitions, as (strata, predictions).
        """
        confusion: Floats = (
            histogram[self.span].reshape(-1, self.labels, histogram.shape[1]).sum(axis=0)
        )
        return confusion

    def codes(self, column: str) -> Ints:
        """Return one column's value index for each stratum (combination of groups and label).

        Args:
            column: A group column or the label.
        """
        return self._codes[column][:, 0]

    @property
    def everyone(self) -> Mask:
        """The mask over (strata, predicted classes) that selects every record."""
        return self._codes[PREDICTION] >= 0

    @property
    def correct(self) -> Mask:
        """The mask over (strata, predicted classes) where the prediction equals the label."""
        return np.equal(self._codes[PREDICTION], self._codes[self.label])

    def where(self, column: str, *values: Value) -> Mask:
        """Return a mask over (strata, predicted classes) of where a column has one of `values`.

        Args:
            column: A group column, the label or `PREDICTION`.
            *values: Declared values of that column, or their texts.

        Raises:
            ValueError: If a value is not declared.
        """
        declared = [str(value) for value in self._values[column]]
        for value in values:
            if value not in self._values[column] and str(value) not in declared:
                hint = suggestion(value, self._values[column])
                raise ValueError(f"{value!r} is not a value of {column!r}; {hint}")
        texts, known = set(map(str, values)), enumerate(self._values[column])
        wanted = [index for index, value in known if value in values or str(value) in texts]
        return np.isin(self._codes[column], wanted)

    def groups(self, columns: Sequence[str]) -> Iterator[tuple[str, Mask]]:
        """Yield the name and the mask of each group: a combination of declared categories.

        A mask has the shape (strata, predicted classes). Sites that have dropped out are skipped.

        Args:
            columns: The group columns. Without any, the only group is "everyone".
        """
        for values in product(*(self._values[column] for column in columns)):
            pairs = list(zip(columns, values, strict=True))
            if dict(pairs).get(SITE) in self._absent:
                continue
            name = ", ".join(f"{column.lstrip('@')} {value}" for column, value in pairs)
            mask = np.logical_and.reduce([self.everyone, *(self.where(*pair) for pair in pairs)])
            yield name or "everyone", mask

    def undeclared(self, columns: Sequence[str]) -> tuple[str, Mask] | None:
        """Return the group of records whose category is empty or undeclared, which `groups` omits.

        Args:
            columns: The group columns. A record is in this group if any of them is empty or
                undeclared. That never happens for `SITE` or `START`.

        Returns:
            The group's name and event, or None if no record can be in it.
        """
        data_columns = [column for column in columns if column not in (SITE, START)]
        if not data_columns:
            return None
        lacking = [self._codes[column] == len(self._values[column]) for column in data_columns]
        return f"an empty or undeclared {' or '.join(data_columns)}", np.logical_or.reduce(lacking)


@dataclass(frozen=True, eq=False)
class Strata:
    """All the strata (combinations of groups and label) in which a run counts records.

    They form one or more partitions, each of which holds every record once. They follow from public
    values alone.
    """

    schema: Schema
    """The job's schema."""
    crossings: tuple[tuple[str, ...], ...]
    """The group columns of each partition."""
    sites: tuple[str, ...] = ()
    """The names of the sites, which are the categories of `SITE`."""
    absent: frozenset[str] = frozenset()
    """The sites that dropped out. They keep their strata, but `Partition.groups` skips them."""
    label_apart: bool = False
    """Whether the first partition holds the label alone, and no other is split by label."""

    def __post_init__(self) -> None:
        if self.label_apart and not all(self.crossings):
            raise ValueError("the label can have its own partition only if all others have groups")
        if self.count > MAX_STRATA:
            raise ValueError(
                f"the constraints split the records into {self.count:,} strata and the limit is "
                f"{MAX_STRATA:,}; group by fewer columns, or merge categories"
            )

    @cached_property
    def partitions(self) -> tuple[Partition, ...]:
        """The partitions, in the order of their strata. The first is always split by label."""
        found = [Partition(self.schema, {}, 0, weight=LABEL_WEIGHT)] if self.label_apart else []
        for names in self.crossings:
            groups = {name: self._categories(name) for name in names}
            start, by_label = found[-1].span.stop if found else 0, not self.label_apart
            found.append(Partition(self.schema, groups, start, self.absent, by_label=by_label))
        return tuple(found)

    @property
    def crossed(self) -> slice:
        """The slice of all strata except those of the label's own partition, if it has one."""
        return slice(self.partitions[-len(self.crossings)].span.start, self.count)

    @property
    def weights(self) -> list[float]:
        """The weight of a record in each partition."""
        return [partition.weight for partition in self.partitions]

    @cached_property
    def count(self) -> int:
        """The number of strata in all partitions."""
        return self.partitions[-1].span.stop

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of a histogram of predictions: (strata, predicted classes)."""
        return self.count, len(self.schema.classes)

    def partition_for(self, columns: Iterable[str]) -> Partition:
        """Return the partition that measures some columns with the least noise.

        That is the one with the fewest strata. The label's own partition has a lower weight, so it
        is chosen only if no other has the columns.

        Args:
            columns: The group columns, and perhaps the label, by which the partition must be split.
        """
        candidates = [p for p in self.partitions if set(columns) <= set(p.split_by)]
        return min(
            candidates, key=lambda partition: (-partition.weight, math.prod(partition.shape))
        )

    @cached_property
    def group_columns(self) -> dict[str, Sequence[Value]]:
        """The categories of each of the table's columns by which any partition is split."""
        names = (name for names in self.crossings for name in names if name not in (SITE, START))
        return {name: self._categories(name) for name in names}

    def locate(self, labels: Ints, codes: Mapping[str, Ints], site: str | None) -> Ints:
        """Find each record's stratum (its combination of groups and label) in each partition.

        The sensitivities of the sizes and the histograms rely on a record being in exactly one
        stratum of each partition.

        Args:
            labels: The index of each record's class.
            codes: The index of each record's category, for each group column.
            site: The name of the site that holds the records.

        Returns:
            Indices among all strata, as (partitions, records).
        """
        index = self.sites.index(site) if site in self.sites else len(self.sites)
        codes = {**codes, SITE: np.full(len(labels), index), self.schema.label: labels}
        pairs = [(p, [codes[name] for name in p.split_by]) for p in self.partitions]
        return np.stack([p.span.start + np.ravel_multi_index(key, p.shape) for p, key in pairs])

    def _categories(self, name: str) -> Sequence[Value]:
        """Return a group column's categories, or raise ValueError if it has none."""
        if name == SITE:
            return self.sites
        if name == START:
            return self.schema.classes
        if name not in self.schema.columns:
            hint = suggestion(name, [*self.schema.columns, SITE])
            raise ValueError(f"{name!r} is not in [data.columns]; {hint}")
        if not self.schema.columns[name].categories:
            kind = self.schema.columns[name].expected
            raise ValueError(f"{name!r} is {kind}, and groups need a column with categories")
        return self.schema.columns[name].categories
