"""Detecting rows that are totals or averages of others, such as a spreadsheet's last row."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.core.spec.values import Bands, Value
from flower_raco.inspection.findings import Finding

_TITLE = re.compile(
    r"(grand |sub-? ?)?(totals?( g[eé]n[eé]ral)?|totale|totaal"
    r"|sum|summe|(ins)?gesamt|average|mean):?"
)
"""Matches words such as "total" and "average", after normalisation."""
_END_ROWS = 3
"""The number of rows at each end of a table that are compared with all the others."""
_MIN_SUMMED = 5
"""Skip a column with at most this many non-zero values, as one may be the sum by chance."""
_MIN_RATIO_TO_LARGEST = 1.5
"""A total nearly always exceeds the largest value that it sums by at least this factor.

That holds for more than `_MIN_SUMMED` positive values.
"""
_RELATIVE_TOLERANCE = 1e-4


def total_rows(parsed: ParsedTable) -> Iterator[Finding]:
    """Yield one finding that names the rows which look like totals, if there are any.

    Args:
        parsed: The table and its schema.
    """
    if len(rows := np.flatnonzero(are_totals(parsed)) + 1):
        which = "row {} looks like a total" if len(rows) == 1 else "rows {} look like totals"
        which = which.format(listing(map(str, rows), 4))
        yield Finding(
            f"below the header, {which} of other rows; remove any row that is not a record"
        )


def are_totals(parsed: ParsedTable) -> Mask:
    """Return a mask of the rows that look like totals.

    The cell that says "Total" is seldom in a column that the job reads, so each numeric column also
    votes on whether a row is a total.

    Args:
        parsed: The table and its schema.
    """
    schema, table = parsed.schema, parsed.table
    if schema.input or len(table) <= _END_ROWS:
        return np.zeros(len(table), bool)
    ends = np.r_[:_END_ROWS, -_END_ROWS:0]
    no_category, votes = _have_no_category(parsed), np.zeros(len(table), np.int64)
    for values, far_above in _numeric_columns(parsed):
        column_votes = np.where(
            np.isnan(values), 0, np.where(no_category & (values > far_above), 1, -1)
        )
        column_votes[ends] = np.maximum(
            column_votes[ends], _sum_votes(values, ends, or_average=no_category[ends])
        )
        votes += column_votes
    is_total = votes > 0
    declared = [schema.classes, *(column.declared for column in schema.columns.values())]
    for _, cells in table.items():
        is_total |= _are_titles(cells, declared)
    return is_total


def _numeric_columns(parsed: ParsedTable) -> Iterator[tuple[Floats, float]]:
    """Yield each numeric column's values, and its upper bound plus the width of its bounds."""
    schema, table = parsed.schema, parsed.table
    if schema.label in table and (schema.range or schema.bands):
        low, high = schema.range or (0, np.inf)
        yield parsed.targets, 2 * high - low
    for name, column in schema.columns.items():
        if column.reads(name) not in table or isinstance(column, DateColumn):
            continue
        if isinstance(column, NumberColumn):
            yield column.amounts(parsed.column(name)), 2 * column.ends[1] - column.ends[0]
        elif isinstance(column.categories, Bands):
            cells = table[column.reads(name)]
            yield encoding.numbers(cells, schema.number_format, column.unit), np.inf


def _have_no_category(parsed: ParsedTable) -> Mask:
    """Return a mask of the rows that match no category in any column, if the job declares any."""
    known = [
        column.is_known(parsed.column(name))
        for name, column in parsed.schema.columns.items()
        if column.categories
        and not isinstance(column.categories, Bands)
        and column.reads(name) in parsed.table
    ]
    return ~np.any(known, axis=0) if known else np.zeros(len(parsed.table), bool)


def _are_titles(cells: pd.Series, declared: Iterable[Sequence[Value]]) -> Mask:
    """Return a mask of the cells that hold a word such as "Total".

    The word must occur at an end of the table, be rare, and not be a declared class or category.
    """

    def title(text: str, _: object) -> str:
        return word if _TITLE.fullmatch(word := parsing.normalised_text(text)) else ""

    ends = cells.iloc[:_END_ROWS], cells.iloc[-_END_ROWS:]
    found = np.zeros(len(cells), bool)
    if words := {word for end in ends for word in parse_cells(end, title, PLAIN) if word}:
        titles = parse_cells(cells, title, PLAIN)
        listed = (value for values in declared for value, _ in parsing.Matcher(values).listed)
        for word in words - {parsing.normalised_text(str(value)) for value in listed}:
            found |= (is_word := titles == word) & (is_word.sum() <= _END_ROWS)
    return found


def _sum_votes(values: Floats, ends: Ints, or_average: Mask) -> Ints:
    """Vote on whether each value at the `ends` of a column is a total: 1 for yes, -1 for no.

    A value gets 1 if it is the sum of the others or, where `or_average` is set, their mean. Signed
    numbers can add up to one of themselves by chance, so a sum that is not clearly the largest
    value gets 0. The sum may leave out one other end value, since a row of means often follows a
    row of sums.
    """
    known, at_ends = values[np.isfinite(values)], values[ends]
    if np.count_nonzero(known) <= _MIN_SUMMED or known.min() == known.max():
        return np.full(len(ends), -1)
    with np.errstate(all="ignore"):
        others = known.sum() - at_ends - np.append(at_ends, 0)[:, None]
        np.fill_diagonal(others, np.nan)
        is_sum = np.isclose(others, at_ends, _RELATIVE_TOLERANCE, 0).any(axis=0) & np.isfinite(
            at_ends
        )
        is_mean = np.isclose(known.mean(), at_ends, _RELATIVE_TOLERANCE, 0.005) & or_average
    is_largest = abs(at_ends) > _MIN_RATIO_TO_LARGEST * np.partition(abs(known), -2)[-2]
    return np.select([is_mean | is_sum & is_largest, is_sum], [1, 0], -1)
