"""Rows that sum other rows up, as a spreadsheet's last often does, for the data's holder."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import meanings
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.core.spec.values import Bands, Value
from flower_raco.inspection.findings import Finding

_TITLE = re.compile(r"(grand |sub-? ?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean):?")
_NEAR_AN_END = 3
"""How many of the first and of the last rows are compared with all the others."""
_LEAST_SUMMED = 5
"""With fewer numbers that are not 0, one may be the sum of the others by chance."""
_STANDS_OUT = 1.5
"""A sum of so many positive numbers is nearly always this many times the largest."""
_ROUNDING = 1e-4


def total_rows(parsed: Parsed) -> Iterator[Finding]:
    """A finding that names the rows which look like totals.

    The cell that says so is seldom in a column that the job reads, so the numbers are asked too.
    """
    schema, table = parsed.schema, parsed.table
    if schema.input or len(table) <= _NEAR_AN_END:
        return
    ends = np.r_[:_NEAR_AN_END, -_NEAR_AN_END:0]
    is_bare, votes = _have_no_category(parsed), np.zeros(len(table), np.int64)
    for values, far_above in _numbers(parsed):
        says = np.where(np.isnan(values), 0, np.where(is_bare & (values > far_above), 1, -1))
        says[ends] = np.maximum(says[ends], _sum_up(values, ends, or_average=is_bare[ends]))
        votes += says
    is_total = votes > 0
    declared = [schema.classes, *(column.categories for column in schema.columns.values())]
    for _, cells in table.items():
        is_total |= _are_titles(cells, declared)
    if len(rows := np.flatnonzero(is_total) + 1):
        which = "row {} looks like a total" if len(rows) == 1 else "rows {} look like totals"
        which = which.format(listing(map(str, rows), 4))
        yield Finding(f"below the header, {which} of other rows; take out any that is no record")


def _numbers(parsed: Parsed) -> Iterator[tuple[Floats, float]]:
    """Each column of numbers, with a value that is above its bounds by their own width."""
    schema, table = parsed.schema, parsed.table
    if schema.label in table and (schema.range or schema.bands):
        low, high = schema.range or (0, np.inf)
        yield parsed.targets, 2 * high - low
    for name, column in schema.columns.items():
        if column.reads(name) not in table or isinstance(column, DateColumn):
            continue
        if isinstance(column, NumberColumn):
            yield parsed.column(name), 2 * column.ends[1] - column.ends[0]
        elif isinstance(column.categories, Bands):
            yield encoding.numbers(table[column.reads(name)], schema.number_format), np.inf


def _have_no_category(parsed: Parsed) -> Mask:
    """Which rows have none of the declared categories, if the job declares any."""
    known = [
        column.is_known(parsed.column(name))
        for name, column in parsed.schema.columns.items()
        if column.categories
        and not isinstance(column.categories, Bands)
        and column.reads(name) in parsed.table
    ]
    return ~np.any(known, axis=0) if known else np.zeros(len(parsed.table), bool)


def _are_titles(cells: pd.Series, declared: Iterable[Sequence[Value]]) -> Mask:
    """Which cells say Total or the like, in a word that an end has and few other rows do."""

    def title(text: str, _: object) -> str:
        return word if _TITLE.fullmatch(word := parsing.folded(text)) else ""

    ends = cells.iloc[:_NEAR_AN_END], cells.iloc[-_NEAR_AN_END:]
    found = np.zeros(len(cells), bool)
    if words := {word for end in ends for word in meanings(end, title, PLAIN) if word}:
        titles = meanings(cells, title, PLAIN)
        listed = (value for values in declared for value, _ in parsing.Matcher(values).listed)
        for word in words - {parsing.folded(str(value)) for value in listed}:
            found |= (is_word := titles == word) & (is_word.sum() <= _NEAR_AN_END)
    return found


def _sum_up(values: Floats, ends: Ints, or_average: Mask) -> Ints:
    """For each value at the ends, 1 if it is the others' sum, or in some rows their mean, or -1.

    Signed numbers add up to one of their own by chance, so a sum that is no larger than they gets
    0. One other value at an end may be left out, since a row of means often follows one of sums.
    """
    known, own = values[np.isfinite(values)], values[ends]
    if np.count_nonzero(known) <= _LEAST_SUMMED or known.min() == known.max():
        return np.full(len(ends), -1)
    with np.errstate(all="ignore"):
        others = known.sum() - own - np.append(own, 0)[:, None]
        np.fill_diagonal(others, np.nan)
        is_sum = np.isclose(others, own, _ROUNDING, 0).any(axis=0) & np.isfinite(own)
        is_mean = np.isclose(known.mean(), own, _ROUNDING, 0.005) & or_average
    is_largest = abs(own) > _STANDS_OUT * np.partition(abs(known), -2)[-2]
    return np.select([is_mean | is_sum & is_largest, is_sum], [1, 0], -1)
