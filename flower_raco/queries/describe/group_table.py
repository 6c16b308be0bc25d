"""The results of `describe --by`, as tidy tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from flower_raco.core.spec.columns import DateColumn
from flower_raco.queries.describe.distances import PROXY_DISTANCE, Distance, largest_distance
from flower_raco.queries.describe.group_counts import Distribution, Estimates, GroupedCounts, Noisy
from flower_raco.queries.describe.group_numbers import QUARTILES, GroupedNumber

_EPOCH = date(1970, 1, 1).toordinal()
_ON_THE_CALENDAR = {"mean", "lower_limit", "upper_limit", *QUARTILES}
"""The figures of a date column that are dates themselves."""
_DIGITS = 7
"""The significant digits that results keep. The sites encode a value to about this precision."""


class Figure(NamedTuple):
    """One statistic, for all the records and then for each group.

    Attributes:
        column: The column that it describes, or "" for the groups' sizes.
        name: What it is, such as "mean" or "share".
        of: The category or special value that it counts, if any.
        found: The estimates.
    """

    column: str
    name: str
    of: str
    found: Estimates


class Comparison(NamedTuple):
    """How far one column differs between the groups. A distance is None if it is unknown.

    Attributes:
        column: The column's name.
        in_records: The distance in the records, corrected for the noise.
        beyond_chance: The distance corrected for sampling too.
        is_proxy: Whether the column clearly tells groups apart. The label is never a proxy.
    """

    column: str
    in_records: Distance | None
    beyond_chance: Distance | None
    is_proxy: bool


@dataclass(frozen=True, eq=False)
class GroupTable:
    """Every statistic of every group, and each column's distance between the groups.

    Attributes:
        counts: The groups, with their sizes and their counts of categories.
        numbers: The sums of each numeric or date column, by the column's name.
    """

    counts: GroupedCounts
    numbers: dict[str, GroupedNumber]

    @cached_property
    def figures(self) -> list[Figure]:
        """The groups' sizes, then the label's statistics, and then each column's."""
        schema = self.counts.strata.schema
        figures = [Figure("", "size", "", self.counts.sizes.as_counts)]
        for name, distribution in self._distributions.items():
            is_label = name == schema.label
            if name in self.numbers:
                figures += self._of_number(name)
                values = dict(enumerate(self.numbers[name].binning.column.special_cells, 1))
            else:
                values = dict(
                    enumerate(schema.classes if is_label else schema.columns[name].declared)
                )
            counts, shares = distribution.counts.as_counts, distribution.share_estimates
            for at, value in values.items():
                figures.append(Figure(name, "count", str(value), counts.of(at)))
                figures.append(Figure(name, "share", str(value), shares.of(at)))
            if not is_label:
                figures.append(Figure(name, "empty", "", shares.of(-1)))
        return figures

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Each column's distance between the groups, with the most clearly large first."""
        schema, found = self.counts.strata.schema, []
        for name, distribution in self._distributions.items():
            cells = self._with_bins(name) if name in self.numbers else distribution
            in_records, beyond = (
                largest_distance(cells, self.counts.declared, beyond_chance=each) if cells else None
                for each in (False, True)
            )
            is_label = schema.sources.get(name, name) == schema.label
            is_proxy = bool(in_records and beyond and beyond.low > PROXY_DISTANCE and not is_label)
            found.append(Comparison(name, in_records, beyond, is_proxy))
        known = {each.column: each.beyond_chance for each in found if each.beyond_chance}
        ranks = {name: (-each.low, -each.value) for name, each in known.items()}
        return sorted(found, key=lambda each: ranks.get(each.column, (1, 1)))

    @property
    def proxies(self) -> list[str]:
        """The names of the columns that clearly tell groups apart, with the strongest first."""
        return [each.column for each in self.comparisons if each.is_proxy]

    def is_date(self, figure: Figure) -> bool:
        """Return whether a statistic's estimates are dates, as their days' ordinals.

        Args:
            figure: One of `figures`.
        """
        column = self.counts.strata.schema.columns.get(figure.column)
        return isinstance(column, DateColumn) and figure.name in _ON_THE_CALENDAR

    def by_group(self) -> pd.DataFrame:
        """Return a table with a row for each statistic and group. Unknown estimates are NaN."""
        titles = ["column", "figure", "of", "group", "estimate", "noise", "low", "high", "date"]
        return pd.DataFrame(self._rows(), columns=titles)

    def distances(self) -> pd.DataFrame:
        """Return a table with a row for each column. Unknown distances are NaN."""
        rows = []
        for name, own, beyond, is_proxy in self.comparisons:
            numbers, between = [np.nan] * 6, ["", ""]
            if own and beyond:
                numbers = [own.value, own.noise, own.low, own.high, beyond.value, beyond.low]
                between = [self.counts.names[at] for at in own.between]
            rows.append((name, *np.round(numbers, 5), *between, is_proxy))
        titles = "column distance noise low high beyond_chance beyond_chance_low group other proxy"
        return pd.DataFrame(rows, columns=titles.split())

    @cached_property
    def _distributions(self) -> dict[str, Distribution]:
        """The counts of the label and of each column, except the one that defines the groups."""
        counts, schema = self.counts, self.counts.strata.schema
        of_label = {schema.label: counts.classes} if counts.classes else {}
        return of_label | {n: counts.distribution(n) for n in schema.columns if n != counts.by}

    def _with_bins(self, name: str) -> Distribution | None:
        """Return a number's counts of each bin, each special value and empty cells, if usable."""
        number, others = self.numbers[name], self._distributions[name].released.part(slice(1, None))
        joined = Noisy(*map(np.hstack, zip(number.histogram.released, others, strict=True)))
        return Distribution(joined, self.counts.sizes) if number.is_located else None

    def _of_number(self, name: str) -> Iterator[Figure]:
        """Yield the statistics of a column's amounts, and the limits of its means."""
        number = self.numbers[name]
        quartiles, zeros = number.quartiles, np.zeros(len(self.counts.names))
        yield Figure(name, "filled", "", number.filled.as_counts)
        yield Figure(name, "mean", "", number.means)
        yield Figure(name, "sd", "", number.deviations)
        yield from (Figure(name, each, "", quartiles.of(at)) for at, each in enumerate(QUARTILES))
        for each, limit in zip(("lower_limit", "upper_limit"), number.binning.limits, strict=True):
            yield Figure(name, each, "", Estimates.normal(zeros + limit, zeros, limit, limit))
        outer = {"clamped": number.clamped, "at_bounds": number.at_bounds}
        yield from (Figure(name, each, "", found) for each, found in outer.items() if found)

    def _rows(self) -> Iterator[tuple[object, ...]]:
        """Yield the rows of `by_group`. A date is given as days since 1970, and also as text."""
        for figure in self.figures:
            is_date, is_amount = self.is_date(figure), figure.name in (*_ON_THE_CALENDAR, "sd")
            found = np.array(figure.found).T
            numbers = found - _EPOCH * is_date * np.array([1, 0, 1, 1])
            if is_amount:
                width = np.ptp(self.numbers[figure.column].binning.limits)
                numbers = numbers.round(_DIGITS - int(np.ceil(np.log10(width))))
            else:
                numbers = numbers.round(1 if figure.name in ("size", "count", "filled") else 5)
            for group, own, day in zip(self.counts.names, numbers + 0.0, found[:, 0], strict=True):
                text = str(date.fromordinal(round(day))) if is_date and np.isfinite(day) else ""
                yield figure.column, figure.name, figure.of, group, *own.tolist(), text
