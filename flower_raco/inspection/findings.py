"""The problems in a table that its owner is told of, and helpers for describing cells."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.records.cells import TEXT_TYPES, arrow_array, distinct_values, parse_cells
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import PLAIN, DateFormats

MANY = 0.2
"""A few odd cells are normal, but more than this fraction of a column suggests a mistake."""
MOST = 0.5
"""If more than this fraction of a column's non-empty cells is unreadable, that is an error."""
RARE = 0.005
"""The fraction of a column's cells that a drafted job may leave beyond each bound.

It is also the fraction that a rare category may hold.
"""


@dataclass(frozen=True)
class Finding:
    """One problem that was found in a table."""

    text: str
    """The message for the data's owner."""
    blocks: bool = False
    """Whether the problem is an error: a result would be worthless, and waste privacy budget."""
    proposes: bool = False
    """Whether the text ends by proposing a setting, such as `decimal` or `date_format`."""

    def told(self, where: str) -> str:
        """Return the message, followed by where to put any setting that it proposes.

        Args:
            where: The place for settings, such as "in the site file".
        """
        return f"{self.text} ({where})" if self.proposes else self.text


def is_filled(cells: pd.Series) -> Mask:
    """Return a mask of the cells that are neither empty nor a placeholder such as "NA".

    Args:
        cells: A table's column.
    """
    return parse_cells(cells, lambda text, _: not parsing.is_missing(text), PLAIN, bool)


def filled_among(cells: pd.Series, chosen: Mask) -> Mask:
    """Return a mask of the cells that are both chosen and not missing.

    Args:
        cells: A table's column.
        chosen: A mask of the cells to examine. The others are skipped, which saves time.
    """
    found = chosen.copy()
    if chosen.any():
        found[chosen] = is_filled(cells[chosen])
    return found


def rows_in_words(rows: Mask) -> str:
    """Return a count such as "3 of 1,000 rows".

    Args:
        rows: A mask of the rows to count.
    """
    return f"{rows.sum():,} of {len(rows):,} rows"


def example_texts(cells: pd.Series) -> str:
    """Return the three commonest texts, quoted, shortened and joined by "or".

    Args:
        cells: The cells to take examples from.
    """
    return " or ".join(repr(text[:40]) for text, _ in count_texts(cells).most_common(3))


def count_texts(cells: pd.Series) -> Counter[str]:
    """Return how often each text occurs.

    Args:
        cells: A table's column. A cell that is not stored as text is converted.
    """
    return Counter(parse_cells(cells, lambda text, _: text, PLAIN))


def days_of(cells: pd.Series, date_format: DateFormats) -> Floats:
    """Return the ordinal of the date in each cell, or NaN where there is none.

    Args:
        cells: A table's column.
        date_format: The `strptime` formats to try before ISO 8601.
    """
    return parse_cells(cells, lambda text, _: parsing.day(text, date_format), PLAIN, np.float64)


def text_cells(column: pd.Series) -> Iterator[str]:
    """Return an iterator over the cells that are stored as text. Repeats may be left out.

    Args:
        column: A table's column.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind not in "OS":
        return iter(())
    return (cell for cell in distinct_values(column)[0] if isinstance(cell, str))


def longest_text(column: pd.Series) -> int:
    """Return the number of characters in a column's longest text, or 0 if it has no text.

    Args:
        column: A table's column.
    """
    array = arrow_array(column)
    if array is not None and array.type in TEXT_TYPES:
        return int(pc.max(pc.utf8_length(array)).as_py() or 0)
    return max(map(len, text_cells(column)), default=0)
