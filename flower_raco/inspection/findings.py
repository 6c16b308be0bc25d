"""What a holder is told of a table, and the words that all findings share."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.records.cells import (
    meanings,
)
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import (
    PLAIN,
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


def days_of(cells: pd.Series, date_format: str | None) -> Floats:
    return meanings(cells, lambda text, _: parsing.day(text, date_format), PLAIN, np.float64)
