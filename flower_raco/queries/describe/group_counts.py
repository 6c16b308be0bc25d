"""Each group's size, and its counts and shares of categories, with the noise in each.

In the arrays here, the first axis runs over `GroupedCounts.names`: all the records, and then each
group.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.columns import FIRST_SPECIAL, ListColumn
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.columns import consecutive_slices, count_widths
from flower_raco.queries.columns import CLEAR_SIGMAS

Z = 1.96
"""How many standard deviations a 95% interval extends on each side."""
_MAX_SHARE_NOISE = 1 / 6
"""A share is unknown beyond this noise, at which its interval would span two thirds of [0, 1]."""
_DIVISOR_SIGMAS = 4.0
"""A count must exceed this many standard deviations before anything is divided by it.

Below that, the error of a ratio is far from normal, and its stated noise would mislead.
"""
ALL, UNDECLARED = "(all)", "(empty or other)"
"""The names of all the records together, and of those whose group is empty or undeclared."""


class Estimates(NamedTuple):
    """Estimates with their noise. All four arrays are NaN where an estimate is unknown.

    Attributes:
        values: The estimates.
        noise: The standard deviation of each estimate's error.
        low: The lower end of each 95% interval.
        high: The upper end of each 95% interval.
    """

    values: Floats
    noise: Floats
    low: Floats
    high: Floats

    @classmethod
    def normal(cls, values: Floats, noise: Floats, least: float, most: float) -> Self:
        """Return estimates whose errors are normal, clipped to the range that they can take.

        Args:
            values: The unclipped estimates.
            noise: Their standard deviations.
            least: The smallest possible value.
            most: The largest possible value.
        """
        low, high = ((values + side * Z * noise).clip(least, most) for side in (-1, 1))
        return cls(values.clip(least, most), np.broadcast_to(noise, values.shape), low, high)

    def where(self, is_known: Mask) -> Self:
        """Return the estimates with some made unknown.

        Args:
            is_known: Which estimates to keep.
        """
        return type(self)(*(np.where(is_known, each, np.nan) for each in self))

    def of(self, index: int) -> Self:
        """Return every group's estimate for one category, bin or level.

        Args:
            index: The position along the last axis.
        """
        return type(self)(*(each[..., index] for each in self))


class Noisy(NamedTuple):
    """Sums with normal noise.

    Attributes:
        values: The noisy sums.
        variances: The variance of the noise in each, in the same shape.
    """

    values: Floats
    variances: Floats

    @property
    def is_divisor(self) -> Mask:
        """Which counts are so far above their noise that a ratio to them has a normal error."""
        return self.values > _DIVISOR_SIGMAS * np.sqrt(self.variances)

    @property
    def divisors(self) -> Floats:
        """The counts, with NaN for those that are too small to divide by."""
        return np.where(self.is_divisor, self.values, np.nan)

    @property
    def as_counts(self) -> Estimates:
        """The sums as estimates of counts, which cannot be negative."""
        return Estimates.normal(self.values, np.sqrt(self.variances), 0, np.inf)

    def part(self, span: slice) -> Self:
        """Return some of each group's sums.

        Args:
            span: Their positions along the last axis.
        """
        return type(self)(self.values[:, span], self.variances[:, span])


@dataclass(frozen=True, eq=False)
class Distribution:
    """How each group's cells of one column divide among categories or bins.

    Attributes:
        released: The noisy count of each category in each group, with independent noise.
        totals: The noisy number of cells in each group.
        is_exclusive: Whether each cell is in exactly one category, which is not so for a list.
    """

    released: Noisy
    totals: Noisy
    is_exclusive: bool = True

    @cached_property
    def _portions(self) -> Floats:
        """How much of the gap between a group's total and its counts' sum each count takes."""
        variances = self.released.variances
        return np.asarray(self.is_exclusive * variances / variances.sum(1, keepdims=True))

    @cached_property
    def counts(self) -> Noisy:
        """The counts, adjusted by least squares so that each group's add up to its total."""
        (values, variances), portions = self.released, self._portions
        gaps = self.totals.values - values.sum(1)
        of_totals = portions**2 * self.totals.variances[:, None]
        return Noisy(values + portions * gaps[:, None], variances * (1 - portions) + of_totals)

    @cached_property
    def shares(self) -> Noisy:
        """The counts as shares of their totals, unclipped. They are NaN for too small a group."""
        divisors, portions = self.totals.divisors[:, None], self._portions
        shares = self.counts.values / divisors
        own = self.released.variances * (1 - portions)
        of_totals = (portions - shares.clip(0, 1)) ** 2 * self.totals.variances[:, None]
        variances = (own + of_totals) / divisors**2
        is_known = (variances <= _MAX_SHARE_NOISE**2).all(1, keepdims=True)
        return Noisy(np.where(is_known, shares, np.nan), np.where(is_known, variances, np.nan))

    @property
    def share_estimates(self) -> Estimates:
        """The `shares`, clipped to [0, 1] and with their intervals."""
        return Estimates.normal(self.shares.values, np.sqrt(self.shares.variances), 0, 1)


@dataclass(frozen=True, eq=False)
class GroupedCounts:
    """The noisy counts of the first round of `describe --by`.

    Attributes:
        strata: The combinations of group and label into which people were counted.
        stratum_sizes: The noisy number of people in each stratum.
        counts: Each group's noisy counts of categories or kinds of value, for all columns.
        size_sigma: The standard deviation of the noise in each of `stratum_sizes`.
        count_sigma: The standard deviation of the noise in each of `counts`.
    """

    strata: Strata
    stratum_sizes: Floats
    counts: Floats
    size_sigma: float
    count_sigma: float

    @property
    def by(self) -> str:
        """What defines the groups: the label's name, a column's name, or "@site"."""
        return self.strata.partitions[-1].split_by[0]

    @property
    def has_undeclared(self) -> bool:
        """Whether there is a last group, for the records whose `by` cell is empty or undeclared."""
        return self.by in self.strata.schema.columns

    @cached_property
    def names(self) -> list[str]:
        """The name of all the records together, and then each group's name. No two are equal."""
        schema = self.strata.schema
        others = self.strata.sites if self.by == SITE else schema.classes
        own = schema.columns[self.by].categories if self.has_undeclared else others
        declared = [str(each) for each in own]

        def unused(name: str) -> str:
            return unused(f"{name}'") if name in declared else name

        return [unused(ALL), *declared, *[unused(UNDECLARED)] * self.has_undeclared]

    @property
    def declared(self) -> slice:
        """The positions in `names` of the groups that the job declares, or of the sites."""
        return slice(1, len(self.names) - self.has_undeclared)

    @property
    def shown(self) -> range:
        """The positions in `names` to display, without the last group if it seems to be empty."""
        size, variance = (each[-1] for each in self.sizes)
        is_absent = self.has_undeclared and size <= CLEAR_SIGMAS * variance**0.5
        return range(len(self.names) - is_absent)

    def by_group(self, sums: Floats, sigma: float) -> Noisy:
        """Return released sums by group, preceded by their totals over all the records.

        Args:
            sums: The sums, as (groups, anything). By site, a last group that no record can be in
                is dropped, so that its noise does not enter the totals.
            sigma: The standard deviation of the noise in each sum.
        """
        sums = sums[: len(self.names) - 1]
        parts = sums, np.full(sums.shape, sigma**2)
        return Noisy(*(np.concatenate([each.sum(0, keepdims=True), each]) for each in parts))

    @cached_property
    def _labels(self) -> Noisy:
        """The number of people of each class in each group. By label, that is one number."""
        return self.by_group(self.stratum_sizes.reshape(len(self.counts), -1), self.size_sigma)

    @cached_property
    def _columns(self) -> dict[str, Noisy]:
        """Each column's released counts, by the column's name."""
        widths, counts = (
            count_widths(self.strata.schema),
            self.by_group(self.counts, self.count_sigma),
        )
        spans = zip(widths, consecutive_slices(widths.values()), strict=True)
        return {name: counts.part(span) for name, span in spans}

    @cached_property
    def sizes(self) -> Noisy:
        """Each group's size. Every column but a list adds up to it, so those sums are pooled."""
        parts = [self._labels, *(c for n, c in self._columns.items() if not self._is_list(n))]
        precisions = np.array([1 / each.variances.sum(1) for each in parts])
        totals = np.array([each.values.sum(1) for each in parts])
        return Noisy(np.average(totals, 0, precisions), 1 / precisions.sum(0))

    @property
    def classes(self) -> Distribution | None:
        """The label's classes in each group, or None for a regression or if they are the groups."""
        schema = self.strata.schema
        is_left_out = self.by == schema.label or schema.label in schema.sources.values()
        return None if is_left_out else Distribution(self._labels, self.sizes)

    def distribution(self, name: str) -> Distribution:
        """Return a column's counts in each group.

        Args:
            name: The column's name in the job. For a number or a date, the counts are of its
                amounts, of each special value, and of its empty cells.
        """
        counts = self._columns[name]
        if not self.strata.schema.columns[name].declared:  # Add the integers to the fractions.
            starts = [0, *range(FIRST_SPECIAL, counts.values.shape[1])]
            counts = Noisy(*(np.add.reduceat(each, starts, 1) for each in counts))
        return Distribution(counts, self.sizes, not self._is_list(name))

    def filled(self, name: str) -> Noisy:
        """Return each group's number of cells that are neither empty nor a special value.

        Args:
            name: The name of a column of numbers or dates.
        """
        return Noisy(*(each[:, 0] for each in self.distribution(name).counts))

    def _is_list(self, name: str) -> bool:
        return isinstance(self.strata.schema.columns[name], ListColumn)
