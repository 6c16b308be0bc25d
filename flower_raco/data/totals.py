"""Rows that sum other rows up, as a spreadsheet's last often does, for the data's holder."""

import re
from collections.abc import Iterator

import numpy as np

from flower_raco.arrays import Floats, Mask
from flower_raco.data import parsing
from flower_raco.data.cells import meanings
from flower_raco.data.columns.date import Dated
from flower_raco.data.columns.number import Numeric
from flower_raco.data.encoding import Parsed
from flower_raco.data.findings import Finding, filled_among
from flower_raco.data.marks import PLAIN
from flower_raco.errors import listing

_TITLE = re.compile(r"(grand |sub-? ?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean):?")
_NEAR_AN_END = 3
"""How many of the first and of the last rows are compared with all the others."""
_LEAST_SUMMED = 5
"""With fewer numbers that are not 0, one may be the sum of the others by chance."""
_ROUNDING = 1e-4


def total_rows(parsed: Parsed) -> Iterator[Finding]:
    """A finding that names the rows which look like totals.

    The cell that says so is seldom in a column that the job reads, so the numbers are asked too.
    """
    schema, table = parsed.schema, parsed.table
    numbers = [(parsed.targets, schema.span)] if schema.range and schema.label in table else []
    is_titled, is_described = np.zeros((2, len(table)), bool)
    has_categories = False
    for name, column in schema.columns.items():
        if column.reads(name) not in table or isinstance(column, Dated):
            continue
        cells, values = table[column.reads(name)], parsed.column(name)
        if isinstance(column, Numeric):
            numbers.append((values, column.ends))
        elif column.categories:
            known = column.is_known(values)
            if (odd := filled_among(cells, ~known)).any():
                is_titled[odd] |= meanings(cells[odd], _is_a_title, PLAIN, bool)
            is_described |= known | odd
            has_categories = True
    is_bare = ~is_described & has_categories
    votes = np.zeros(len(table), np.int64)
    for values, (_, high) in numbers:
        is_summary = _sums_up(values, or_averages=is_bare) | is_bare & (values > high)
        votes += np.where(is_summary, 1, np.where(np.isnan(values), 0, -1))
    if len(rows := np.flatnonzero(is_titled | (votes > 0)) + 1):
        which = "row {} looks like a total" if len(rows) == 1 else "rows {} look like totals"
        which = which.format(listing(map(str, rows), 4))
        yield Finding(f"below the header, {which} of other rows; take out any that is no record")


def _is_a_title(text: str, _: object) -> bool:
    return bool(_TITLE.fullmatch(parsing.folded(text)))


def _sums_up(values: Floats, or_averages: Mask) -> Mask:
    """Which values near either end are the sum of the others or, in some rows, their mean."""
    known, found = values[np.isfinite(values)], np.zeros(len(values), bool)
    if np.count_nonzero(known) <= _LEAST_SUMMED or known.min() == known.max():
        return found
    ends = np.r_[:_NEAR_AN_END, -_NEAR_AN_END:0]
    with np.errstate(all="ignore"):
        own, total = values[ends], known.sum()
        is_sum = np.isclose(total - own, own, _ROUNDING, 0)
        is_mean = np.isclose(total / len(known), own, _ROUNDING, 0.005) & or_averages[ends]
    found[ends] = (is_sum | is_mean) & np.isfinite(own) & (own != 0)
    return found
