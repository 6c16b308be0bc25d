"""Checking a table's lists and its codes that a job gathers by prefix, for the data's owner."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.core.base.errors import listing
from flower_raco.core.records.encoding import with_plain_lists
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import MAX_LIST_LENGTH, MAX_LISTED, ListColumn
from flower_raco.core.spec.parsing import NumberFormat
from flower_raco.core.spec.values import REST, MergedCategories, Value
from flower_raco.inspection.findings import MANY, Finding, count_texts, rows_in_words
from flower_raco.wildcards import ends_in_star

SEPARATORS = ";", "|", ",", "+", "/", "\n"
"""The usual separators of the values in one cell."""
_TRIED_PARTS = 3
"""How often a value is split at another separator. The limit keeps a long cell quick."""
_MISSPLIT_TO_BLOCK = 5
"""Stop with an error if this many cells list declared values with another separator."""


def count_items(counts: Mapping[str, int], separator: str) -> Counter[str]:
    """Return how many cells list each value, leaving out those that mean a missing value.

    Args:
        counts: How often each text occurs in a column.
        separator: The text between two values in a cell.
    """
    items: Counter[str] = Counter()
    for text, count in counts.items():
        for item in (
            () if parsing.is_missing(text) else dict.fromkeys(parsing.list_items(text, separator))
        ):
            items[item] += count
    return Counter({item: count for item, count in items.items() if not parsing.is_missing(item)})


def check_list(
    cells: pd.Series, parsed: NDArray[Any], column: ListColumn, number_format: NumberFormat
) -> Iterator[Finding]:
    """Yield the problems of a column of lists: another separator, and values that do not count.

    Args:
        cells: The column's cells, as they were stored.
        parsed: The indices of the declared values that each cell lists.
        column: The column's declaration.
        number_format: The file's decimal and thousands separators.
    """
    index_of, name = parsing.Matcher(column.any_of, number_format), cells.name
    texts = count_texts(with_plain_lists(cells))
    if any(column.items_in(text) is None for text in texts):
        limits = f"{MAX_LISTED} values or {MAX_LIST_LENGTH:,} characters"
        yield Finding(f"a cell of {name!r} lists over {limits}; shorten it", blocks=True)
        return
    items = count_items(texts, column.separator)
    undeclared = Counter({item: n for item, n in items.items() if index_of(item) == index_of.rest})
    suspects = items if index_of.ranges else undeclared  # A prefix also matches 250.01,401.
    for other in SEPARATORS:
        missplit = Counter(
            {
                item: count
                for item, count in suspects.items()
                if sum(index_of(part) != index_of.rest for part in item.split(other, _TRIED_PARTS))
                > 1
                and np.isnan(parsing.number(item, number_format))
            }
        )
        if missplit.total() >= _MISSPLIT_TO_BLOCK:
            yield Finding(
                f"{name!r} has cells such as {missplit.most_common(1)[0][0][:40]!r}, but its "
                f"separator is {column.separator!r}; use one separator in the job and the file",
                blocks=True,
            )
    if index_of.rest == len(column.any_of) and undeclared.total() > MANY * items.total():
        examples = listing((repr(item[:40]) for item, _ in undeclared.most_common(3)))
        share = undeclared.total() / items.total()
        yield Finding(
            f"{share:.0%} of the values that {name!r} lists are not in `any_of`, such as "
            f"{examples}; they are ignored"
        )
    if (
        too_long := np.array([len(each) > column.at_most for each in parsed], bool)
    ).sum() > MANY * len(cells):
        yield Finding(
            f"in {rows_in_words(too_long)}, {name!r} lists more than `at_most` = {column.at_most} "
            "values; only the first in the order of `any_of` count"
        )
    yield from _check_stars(name, items, column.any_of)


def check_stars(cells: pd.Series, values: Sequence[Value]) -> Iterator[Finding]:
    """Yield a problem if a value such as "250*" is taken literally or as a prefix by mistake.

    Args:
        cells: The column's cells, as they were stored.
        values: The declared classes or categories.
    """
    if values.ranges if isinstance(values, MergedCategories) else any(map(ends_in_star, values)):
        yield from _check_stars(cells.name, count_texts(cells), values)


def _check_stars(
    name: object, counts: Mapping[str, int], values: Sequence[Value]
) -> Iterator[Finding]:
    """Compare the declared values that end in a star with the texts that a column holds."""
    texts, index_of = {text.strip().lower(): text for text in counts}, parsing.Matcher(values)
    listed = {str(value).lower() for value, _ in index_of.listed}
    for codes, _ in index_of.ranges:
        literal = f"{codes.min}{REST}"
        if codes.min == codes.max and literal.lower() in texts.keys() - listed:
            yield Finding(
                f"{name!r} has the cell {literal!r}, but in the job that means every value that "
                f"starts with {codes.min!r}; to match that cell alone, write "
                f'{{ exactly = "{literal}" }}'
            )
    for value in () if isinstance(values, MergedCategories) else filter(ends_in_star, values):
        prefix = str(value).strip().lower()[:-1]
        longer = (text for key, text in texts.items() if key.startswith(prefix) and key != prefix)
        if prefix + REST not in texts and any(index_of(text) == index_of.rest for text in longer):
            yield Finding(
                f"no cell of {name!r} is {value!r}; to gather the codes with that prefix, write "
                f'the values as a table, as in {{ name = ["{value}"], other = "*" }}',
            )
