"""Which marks a table's numbers seem to have. This looks at whole columns, for their holder."""

import math
import re
from collections.abc import Iterable, Sequence

import pandas as pd

from flower_raco.data import parsing
from flower_raco.data.cells import texts_in
from flower_raco.data.marks import EVERY, PLAIN, Marks

_FIGURES = re.compile(r"\W*\d[\d\W]*")
_SAMPLE = 1000
"""How many of a column's plain numbers are tried, and how many of its others."""


def is_figures(text: str) -> bool:
    """Whether a text has digits, and otherwise only marks, signs and symbols."""
    return bool(_FIGURES.fullmatch(text))


def best_marks(columns: Iterable[pd.Series], among: Sequence[Marks] = EVERY) -> list[Marks]:
    """The marks that read the most of these columns' numbers, less those with a needless one."""
    texts = [text for cells in columns for text in _sample(cells)]
    read = {marks: sum(_is_read(text, marks) for text in texts) for marks in among}
    best = [marks for marks in among if read[marks] == max(read.values())]
    return [each for each in best if not (each.thousands and Marks(each.decimal) in best)]


def readers_of(cells: pd.Series, least: int) -> list[Marks]:
    """The marks under which at least so many of these cells' texts are numbers."""
    texts = _sample(cells)
    least = max(min(least, len(texts)), 1)
    return [marks for marks in EVERY if sum(_is_read(text, marks) for text in texts) >= least]


def doubtful(cells: pd.Series, marks: Marks) -> list[str]:
    """A column's numbers with a decimal mark, if in every one it could separate thousands."""
    found = []
    for text in texts_in(cells):
        if marks.decimal in text and _is_read(text, marks):
            if not _is_read(text, marks.swapped):
                return []
            found.append(text)
    return found


def _sample(cells: pd.Series) -> list[str]:
    """Some of a column's distinct figures. The rare one that is no plain number is among them."""
    figures = [text for text in texts_in(cells) if is_figures(text)]
    odd = [text for text in figures if not _is_read(text, PLAIN)]
    return list(dict.fromkeys(odd[:_SAMPLE] + figures[:: len(figures) // _SAMPLE + 1]))


def _is_read(text: str, marks: Marks) -> bool:
    return math.isfinite(parsing.number(text, marks))
