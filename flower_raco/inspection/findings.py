"""What a holder is told of a table, and the words that all findings share."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.records.cells import (
    _TEXT_TYPES,
    _distinct,
    _in_arrow,
    meanings,
)
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import (
    _DATE_FORMATS,
    PLAIN,
    _day_in,
)

# Fractions of a column's cells: a few odd ones are normal, and many mean a mistake.
MANY = 0.2
MOST = 0.5


@dataclass(frozen=True)
class Finding:
    text: str
    blocks: bool = False
    """Whether a result from this table would be worthless, so that nothing should be spent."""
    proposes: bool = False
    """Whether the text ends by proposing a setting of how the file is written."""

    def told(self, where: str) -> str:
        """The text, with the place of any setting that it proposes."""
        return f"{self.text} ({where})" if self.proposes else self.text


def filled(cells: pd.Series) -> Mask:
    return meanings(cells, lambda text, _: not parsing.is_missing(text), PLAIN, bool)


def filled_among(cells: pd.Series, chosen: Mask) -> Mask:
    """Which cells are both chosen and filled. Only the chosen ones are looked at."""
    found = chosen.copy()
    if chosen.any():
        found[chosen] = filled(cells[chosen])
    return found


def share(rows: Mask) -> str:
    return f"{rows.sum():,} of {len(rows):,} rows"


def examples(cells: pd.Series) -> str:
    return " or ".join(repr(text[:40]) for text, _ in spellings(cells).most_common(3))


def spellings(cells: pd.Series) -> Counter[str]:
    return Counter(meanings(cells, lambda text, _: text, PLAIN))


RARE = 0.005
"""The share of a column that a draft may leave outside each bound, or in a rare category."""


def texts_in(column: pd.Series) -> Iterator[str]:
    """The column's cells that are stored as text. One that repeats may be given only once."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return iter(())
    return (cell for cell in _distinct(column)[0] if isinstance(cell, str))


def longest_text(column: pd.Series) -> int:
    """How many characters the column's longest text has."""
    if (array := _in_arrow(column)) is not None and array.type in _TEXT_TYPES:
        return int(pc.max(pc.utf8_length(array)).as_py() or 0)
    return max(map(len, texts_in(column)), default=0)


def days_of(cells: pd.Series, date_format: str | None) -> Floats:
    return meanings(cells, lambda text, _: parsing.day(text, date_format), PLAIN, np.float64)


def date_formats(counts: Mapping[str, int]) -> list[str]:
    """The formats that read the most of these texts, if that is nearly all of them.

    This looks at a whole column, so it is only for the data's holder.
    """
    sample = dict(islice(counts.items(), 0, None, len(counts) // 2000 + 1))
    first = list(sample)[:10]
    likely = [f for f in _DATE_FORMATS if any(_day_in(text, f) for text in first)]
    read = {f: sum(n for text, n in sample.items() if _day_in(text, f)) for f in likely}
    enough = max([0.95 * sum(sample.values()), *read.values()])
    return [each for each, count in read.items() if count >= enough]
