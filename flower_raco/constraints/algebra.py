"""The common form of all constraints: a set of inequalities on weighted sums of rates.

Demographic parity between groups A and B, for example, is the two inequalities `rate(A) - rate(B)
<= bound` and `rate(B) - rate(A) <= bound`. The left side of an inequality is its *metric*, and the
metric of a constraint is the worst of these. An *event* is a boolean mask over the histogram, which
counts the records by *stratum* (a combination of label and group) and predicted class, and so has
shape (strata, classes).
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from flower_raco.constraints.histogram import Histogram
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.strata import Partition
from flower_raco.core.spec.values import Value

MAX_INEQUALITIES = 5_000
"""The most inequalities that one constraint may have, over the groups that the job declares."""
_MAX_ENTRIES = 20_000_000
"""The limit on (number of inequalities) * (number of histogram counts), to bound memory use."""


@dataclass(frozen=True, eq=False)
class Rate:
    """A conditional probability, P(`of` | `among`), such as the recall within one group.

    Attributes:
        of: A mask of the counts in the numerator, by stratum (label and group) and predicted class.
        among: A mask of the counts in the denominator, with the same shape.
        what: The rate's name in reports, such as "recall of yes".
        group: The group's name in reports, such as "sex F".
        is_undeclared: Whether the rate is of the records whose group is empty or undeclared.
        segment: Under `within`, the name and the mask of the segment that the rate is counted in.
    """

    of: Mask
    among: Mask
    what: str
    group: str
    is_undeclared: bool = False
    segment: tuple[str, Mask] | None = None


@dataclass(frozen=True, eq=False)
class Inequality:
    """One metric that must be within a constraint's bound: (sum of weight * rate + offset) / over.

    Attributes:
        about: The metric's name in reports, such as "recall of yes for sex F".
        terms: The (weight, rate) pairs that are summed.
        offset: A constant that is added to the sum.
        over: The rate by which the sum is divided, if the metric is a ratio.
    """

    about: str
    terms: Sequence[tuple[float, Rate]]
    offset: float = 0.0
    over: Rate | None = None

    @property
    def rates(self) -> list[Rate]:
        """All the rates on which the metric depends, including a ratio's divisor."""
        return [rate for _, rate in self.terms] + ([self.over] if self.over else [])


@dataclass(frozen=True, eq=False)
class Scope:
    """Which records and classes a constraint covers. Reports show this beside its result.

    Attributes:
        classes: The classes whose rates are bounded. Empty if all classes are treated alike.
        groups: The number of declared groups.
        is_by_site: Whether the rates are measured at each site separately.
        within: The columns inside each of whose categories the bound must hold.
        segments: The number of declared combinations of those categories.
        undeclared: The name and the mask of the records whose group is empty or not a declared
            category, if there can be any.
        excludes_undeclared: Whether the job exempts those records from the bound.
    """

    classes: Sequence[Value] = ()
    groups: int = 1
    is_by_site: bool = False
    within: Sequence[str] = ()
    segments: int = 1
    undeclared: tuple[str, Mask] | None = None
    excludes_undeclared: bool = False


class Rates:
    """Several rates, stacked into arrays so that they can be evaluated together.

    Args:
        events: An (of, among) pair for each rate P(of | among). Both are masks over the counts of
            records by stratum (a combination of label and group) and predicted class.

    Attributes:
        of: 1 where an entry counts in a rate's numerator, with shape (rates, strata, classes).
        among: 1 where an entry counts in a rate's denominator, with the same shape.
    """

    def __init__(self, events: Iterable[tuple[Mask, Mask]]) -> None:
        of, among = np.array([*zip(*events, strict=True)])
        self.of: Floats = (of & among).astype(np.float64)
        self.among: Floats = among.astype(np.float64)

    def sizes(self, mass: Floats) -> Floats:
        """Return the number of records in each rate's denominator.

        Args:
            mass: The counts of records by stratum (label and group) and predicted class, with shape
                (strata, classes).
        """
        return np.tensordot(self.among, mass, 2)

    def values(self, mass: Floats) -> Floats:
        """Return each rate, clipped to [0, 1]. A rate with an empty denominator is 0.

        Args:
            mass: The counts of records by stratum (label and group) and predicted class, with shape
                (strata, classes).
        """
        top, sizes = np.tensordot(self.of, mass, 2), self.sizes(mass)
        return np.clip(np.divide(top, sizes, out=np.zeros_like(top), where=sizes > 0), 0, 1)

    def slopes(self, values: Floats, sizes: Floats) -> Floats:
        """Return the derivative of each rate with respect to each count in the histogram.

        Args:
            values: The rates at which to differentiate.
            sizes: The rates' denominators, which must not be 0.
        """
        return (self.of - values[:, None, None] * self.among) / sizes[:, None, None]


class Inequalities(Rates):
    """One constraint in array form: its inequalities, and the distinct rates that they use.

    Args:
        inequalities: The metrics that must all be within the bound.
        partition: The strata (combinations of label and group) over which the rates are defined.
        name: The constraint's name in reports.
        bound: The limit on every metric.
        is_floor: Whether the bound is a minimum. Otherwise it is a maximum.
        reach: The lowest and the highest value that the constraint's metric can take.
        on_population: Whether the bound applies to new records from the same source. Otherwise it
            applies to the training records only.
        reads_label: Whether any rate may depend on the label.
        scope: Which records and classes the constraint covers.

    Attributes:
        sign: 1 if the bound is a maximum, and -1 if it is a minimum.
        rates: The distinct rates, in order of first use.
        weights: Each rate's weight in each inequality, with shape (inequalities, rates).
        over: 1 where a rate is the divisor of an inequality, with the same shape.
        offsets: The constant term of each inequality.
        is_undeclared: Which rates are of the records whose group is empty or undeclared.

    Raises:
        ValueError: If the declared groups have no inequalities, or too many.
    """

    def __init__(
        self,
        inequalities: Iterable[Inequality],
        partition: Partition,
        name: str = "",
        bound: float = 1.0,
        is_floor: bool = False,
        reach: tuple[float, float] = (0.0, 1.0),
        *,
        on_population: bool = False,
        reads_label: bool = True,
        scope: Scope | None = None,
    ) -> None:
        self.partition, self.name, self.scope = partition, name, scope or Scope()
        self.bound, self.reach = bound, reach
        self.sign = -1 if is_floor else 1
        self.on_population, self.reads_label = on_population, reads_label
        self._build_arrays(_checked_list(inequalities, partition))

    def _build_arrays(self, inequalities: list[Inequality]) -> None:
        self.inequalities = inequalities
        self.rates = list(dict.fromkeys(rate for each in inequalities for rate in each.rates))
        super().__init__((rate.of, rate.among) for rate in self.rates)
        self.is_undeclared: Mask = np.array([rate.is_undeclared for rate in self.rates])
        self.offsets = np.array([each.offset for each in inequalities])
        self.weights: Floats = np.zeros((len(inequalities), len(self.rates)))
        self.over = np.zeros_like(self.weights)
        index_of = {rate: index for index, rate in enumerate(self.rates)}
        for index, inequality in enumerate(inequalities):
            for weight, rate in inequality.terms:
                self.weights[index, index_of[rate]] += weight
            if inequality.over:
                self.over[index, index_of[inequality.over]] = 1

    @property
    def uses(self) -> Mask:
        """Which rates each inequality depends on, with shape (inequalities, rates)."""
        return np.asarray((self.weights != 0) | (self.over != 0))

    @property
    def compares(self) -> bool:
        """Whether any inequality involves more than one rate, as a gap between groups does."""
        return bool(self.uses.sum(axis=1).max() > 1)

    @property
    def counts_predictions(self) -> bool:
        """Whether any rate's denominator depends on the predictions, as that of precision does."""
        return bool(np.ptp(self.among, axis=-1).any())

    def inequalities_using(self, rates: Mask) -> Mask:
        """Return a mask of the inequalities that depend on any of the selected rates.

        Args:
            rates: A mask over the constraint's rates.
        """
        return np.asarray(self.uses[:, rates].any(axis=1))

    def without(self, rates: Mask) -> Self:
        """Return the constraint without the inequalities that depend on the selected rates.

        Args:
            rates: A mask over the constraint's rates. At least one inequality must remain.
        """
        if not rates.any():
            return self
        reduced = copy(self)
        reduced._build_arrays(list(compress(self.inequalities, ~self.inequalities_using(rates))))
        return reduced

    def on_counted_records(self) -> Self:
        """Return a copy whose bound applies only to the evaluated records, and not to new ones."""
        changed = copy(self)
        changed.on_population = False
        return changed

    def own_part(self, histogram: Histogram) -> Histogram:
        """Return the counts that this constraint's rates need, with the error that applies to it.

        Args:
            histogram: The counts of predictions by label and group, for all the constraints.
                Sampling error is added to their noise if the bound applies to new records.
        """
        part = histogram.within(self.partition.span)
        return part.of_population(self.reads_label) if self.on_population else part

    def metrics(self, values: Floats) -> Floats:
        """Return the value that each inequality bounds, such as a gap or a ratio between groups.

        A ratio whose divisor is 0 counts as 1, as nobody is favoured.

        Args:
            values: The value of each rate.
        """
        top = self.weights @ values + self.offsets
        bottom = np.where(self.over.any(axis=1), self.over @ values, 1.0)
        return np.asarray(np.divide(top, bottom, out=np.ones_like(top), where=bottom > 0))

    def divisors(self, values: Floats) -> Floats:
        """Return each inequality's divisor: for a ratio its denominator, and otherwise 1.

        A denominator is raised to 0.01 if it is smaller.

        Args:
            values: The value of each rate.
        """
        return np.where(self.over.any(axis=1), np.maximum(self.over @ values, 0.01), 1.0)

    def linear(self, limit: float | Floats) -> tuple[Floats, Floats]:
        """Write the inequalities in linear form, by multiplying out the divisor of any ratio.

        Args:
            limit: The bound to use, either one for all the inequalities or one for each.

        Returns:
            (A, c) such that an inequality holds if its entry of `A @ rates + c` is at most 0.
        """
        limits = np.asarray(limit)
        matrix = self.weights - limits[..., None] * self.over
        constant = self.offsets - limits * ~self.over.any(axis=1)
        return self.sign * matrix, self.sign * constant


def _checked_list(inequalities: Iterable[Inequality], partition: Partition) -> list[Inequality]:
    """List one constraint's inequalities, and fail if there are none or too many in total.

    Those about rows with an empty or undeclared group are not counted. The limit is checked on the
    way, so that a huge constraint fails before it fills the memory.
    """
    limit = min(MAX_INEQUALITIES, _MAX_ENTRIES // partition.everyone.size)
    collected, declared = [], 0
    for inequality in inequalities:
        collected.append(inequality)
        declared += not any(rate.is_undeclared for rate in inequality.rates)
        if declared > limit:
            advice = 'merge groups, name fewer classes, or set compare = "rest"'
            raise ValueError(f"it makes more than {limit:,} comparisons, the limit; {advice}")
    if not declared:
        advice = "to compare sites, give several files or --split"
        raise ValueError(f"it needs at least two groups to compare; {advice}")
    return collected


def group_columns_for(needs: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
    """Choose the sets of columns by which to count records, so as to cover every constraint.

    Each set defines a partition of the records into groups. Columns are combined only if one
    constraint needs them together, because finer groups mean more noisy counts to add up in each
    rate. A set of columns that is contained in another needs no partition.

    Args:
        needs: The group columns of each constraint.

    Returns:
        The group columns of each partition, sorted. With no constraints there is one partition,
        which has no group columns.
    """
    sets = {frozenset(columns) for columns in needs} | {frozenset[str]()}
    widest = [columns for columns in sets if not any(columns < other for other in sets)]
    return tuple(sorted(tuple(sorted(columns)) for columns in widest))
