"""The columns that `describe` and `synthesize` read, and the counts that both release."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.spec.columns import FRACTION, WHOLE, Column, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.columns import consecutive_slices, count_widths
from flower_raco.job.job import Job
from flower_raco.strategies.monotone import without_order

CLEAR_SIGMAS = 3.0
"""A noisy count is taken to be above zero if it exceeds this many standard deviations."""
MIN_NOISE = 0.01
"""The floor on a count's standard deviation, which avoids dividing by 0 when there is no noise."""
ONE_CLASS = {"finite": -np.inf, "infinite": np.inf}
"""Label bins that put every finite label of a regression in one class. The second is unused."""


def readable_columns(schema: Schema) -> dict[str, Column]:
    """Return the columns that a query can read: all but text and images, and a numeric label.

    A query counts every record once. So it reads `data.weight` as one more column of numbers.

    Args:
        schema: The job's description of the data.

    Raises:
        UserError: If the job reads arrays instead of a table, or has no such column.
    """
    if schema.input:
        raise UserError("a query needs a job with data.columns, but this job has data.input")
    columns = {
        name: column
        for name, column in schema.columns.items()
        if column.declared or isinstance(column, NumberColumn)
    }
    if schema.weight:
        columns[schema.weight.column] = NumberColumn(min=0, max=schema.weight.max)
    if schema.range:
        ends = dict(zip(("min", "max"), schema.range, strict=True))
        columns[label_column_name(schema)] = NumberColumn.model_validate(
            {"from": schema.label, "unit": schema.unit, **ends}
        )
    if not columns:
        raise UserError("a query needs a number, date, category or list in data.columns; add one")
    return columns


def label_column_name(schema: Schema) -> str:
    """Return an unused column name under which a query can list a regression's label.

    Args:
        schema: The job's description of the data.
    """
    name = f"{schema.label} (label)"
    while name in (*schema.columns, schema.person):
        name += "'"
    return name


def with_columns(job: Job, columns: Mapping[str, Column], **tables: Any) -> Job:
    """Return a job that has exactly the given columns, all as features of a linear model.

    Args:
        job: The job as the user wrote it.
        columns: The columns for the query to read, by name.
        **tables: Any other sections of the job to replace, as in `Job.replace`.
    """
    marked = {n: without_order(c).model_copy(update={"feature": True}) for n, c in columns.items()}
    data = job.data.as_table() | {"columns": marked, "for_query": True, "additive": False}
    data.pop("weight", None)
    if job.data.range:
        data |= {"range": None, "bands": ONE_CLASS}
    return job.replace(data=data, model={}, strategy={}, costs=None, **tables)


@dataclass(frozen=True, eq=False)
class ColumnCounts:
    """Noisy counts of the kinds of value in one column. A cell is one row's value.

    Attributes:
        counts: For categories or a list, each declared value's count and then that of all other
            cells. For a number or a date, the counts of integers, of fractions, of each special
            value and of empty cells.
        sigma: The standard deviation of the noise in each count.
    """

    counts: Floats
    sigma: float

    def agrees_with_histogram(self, people: float) -> bool:
        """Return whether these counts show that a numeric column's histogram is usable.

        The count of non-empty cells must be clearly above its noise, and the histogram must account
        for more than half of those cells.

        Args:
            people: The histogram's total count, over the bins that stand out from the noise.
        """
        filled = self.counts[WHOLE] + self.counts[FRACTION]
        return bool(CLEAR_SIGMAS * self.sigma * 2**0.5 < filled < 2 * people)

    @property
    def is_integer(self) -> bool:
        """Whether the count of integers is clearly above noise, and that of fractions is not."""
        return bool(self.counts[FRACTION] < CLEAR_SIGMAS * self.sigma < self.counts[WHOLE] / 2)

    @property
    def has_empty_cells(self) -> bool:
        """Whether the count of cells that are empty or in no listed category clearly exceeds 0."""
        return bool(self.counts[-1] > CLEAR_SIGMAS * self.sigma)


def counts_by_column(schema: Schema, counts: Floats, sigma: float) -> dict[str, ColumnCounts]:
    """Return each column's part of the concatenated noisy counts, by the column's name.

    Args:
        schema: The description of the columns that was sent to the sites.
        counts: The noisy counts of all columns, concatenated.
        sigma: The standard deviation of the noise in each count. It must be positive.
    """
    widths = count_widths(schema)
    spans = zip(widths, consecutive_slices(widths.values()), strict=True)
    return {name: ColumnCounts(counts[span], sigma) for name, span in spans}
