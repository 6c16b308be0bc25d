"""Which marks a table's numbers seem to have. This looks at whole columns, for their holder."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from flower_raco.data import encoding, parsing
from flower_raco.data.cells import texts_in
from flower_raco.data.marks import EVERY, PLAIN, Marks

NEARLY_ALL = 0.95
"""The share of a column's cells that must be numbers, for it to be one of numbers."""
_FIGURES = re.compile(r"\W*\d[\d\W]*")
_SAMPLE = 1000
"""How many of a column's plain numbers are tried, and how many of its others."""


def is_figures(text: str) -> bool:
    """Whether a text has digits, and otherwise only marks, signs and symbols."""
    return bool(_FIGURES.fullmatch(text))


def best_marks(columns: Iterable[pd.Series], among: Sequence[Marks] = EVERY) -> list[Marks]:
    """The marks that read the most of these columns, less those with a needless separator.

    A column counts only if nearly all its figures are read. The number of those settles a tie.
    """
    samples = [sample for cells in columns if (sample := _sample(cells))]

    def score(marks: Marks) -> tuple[int, int]:
        counts = ((sum(_is_read(text, marks) for text in each), len(each)) for each in samples)
        whole = [read for read, tried in counts if read >= NEARLY_ALL * tried]
        return len(whole), sum(whole)

    scores = {marks: score(marks) for marks in among}
    best = [marks for marks in among if scores[marks] == max(scores.values())]
    return [each for each in best if not (each.thousands and Marks(each.decimal) in best)]


def readers_of(odd: pd.Series, least: int) -> list[Marks]:
    """The marks under which at least so many of a column's unreadable cells are numbers."""
    some = odd.head(_SAMPLE)
    return [marks for marks in EVERY if np.isfinite(encoding.numbers(some, marks)).sum() >= least]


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
