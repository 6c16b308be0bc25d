"""Which marks a table's numbers seem to have. This looks at whole columns, for their holder."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import texts_in
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.spec.parsing import EVERY, PLAIN, NumberFormat, date_formats
from flower_raco.core.spec.values import Bands
from flower_raco.inspection.findings import (
    MANY,
    MOST,
    RARE,
    Finding,
    days_of,
    examples,
    filled,
    filled_among,
    share,
    spellings,
)

NEARLY_ALL = 0.95
"""The share of a column's cells that must be numbers, for it to be one of numbers."""
_FIGURES = re.compile(r"\W*\d[\d\W]*")
_SAMPLE = 1000
"""How many of a column's plain numbers are tried, and how many of its others."""


def is_figures(text: str) -> bool:
    """Whether a text has digits, and otherwise only marks, signs and symbols."""
    return bool(_FIGURES.fullmatch(text))


def best_number_format(
    columns: Iterable[pd.Series], among: Sequence[NumberFormat] = EVERY
) -> list[NumberFormat]:
    """The marks that read the most of these columns, less those with a needless separator.

    A column counts only if nearly all its figures are read. The number of those settles a tie.
    """
    samples = [sample for cells in columns if (sample := _sample(cells))]

    def score(number_format: NumberFormat) -> tuple[int, int]:
        counts = (
            (sum(_is_read(text, number_format) for text in each), len(each)) for each in samples
        )
        whole = [read for read, tried in counts if read >= NEARLY_ALL * tried]
        return len(whole), sum(whole)

    scores = {number_format: score(number_format) for number_format in among}
    best = [
        number_format for number_format in among if scores[number_format] == max(scores.values())
    ]
    return [each for each in best if not (each.thousands and NumberFormat(each.decimal) in best)]


def readers_of(odd: pd.Series, least: int) -> list[NumberFormat]:
    """The marks under which at least so many of a column's unreadable cells are numbers."""
    some = odd.head(_SAMPLE)
    return [
        number_format
        for number_format in EVERY
        if np.isfinite(encoding.numbers(some, number_format)).sum() >= least
    ]


def doubtful(cells: pd.Series, number_format: NumberFormat) -> list[str]:
    """A column's numbers with a decimal mark, if in every one it could separate thousands."""
    found = []
    for text in texts_in(cells):
        if number_format.decimal in text and _is_read(text, number_format):
            if not _is_read(text, number_format.swapped):
                return []
            found.append(text)
    return found


def _sample(cells: pd.Series) -> list[str]:
    """Some of a column's distinct figures. The rare one that is no plain number is among them."""
    figures = [text for text in texts_in(cells) if is_figures(text)]
    odd = [text for text in figures if not _is_read(text, PLAIN)]
    return list(dict.fromkeys(odd[:_SAMPLE] + figures[:: len(figures) // _SAMPLE + 1]))


def _is_read(text: str, number_format: NumberFormat) -> bool:
    return math.isfinite(parsing.number(text, number_format))


SLIVER = 0.1
"""A column that spans less of its bounds than this is all but lost to a model of 2,000 rows."""
_ROWS_OF_A_SLIVER = 20
"""Fewer rows may lie close together by chance."""
_NO_CHANCE = 5
"""So many different numbers, each with three decimals and a thousand times too small, are none."""
_SAVE_ALIKE = "the file's numbers differ in decimal mark or thousands separator; save them alike"


@dataclass(frozen=True, eq=False)
class NumberChecks:
    """The findings on one of a parsed table's columns, whose `cells` mean these `values`."""

    parsed: Parsed
    cells: pd.Series
    values: Floats

    def within(self, column: NumberColumn) -> Iterator[Finding]:
        is_date, name = isinstance(column, DateColumn), self.cells.name
        yield from self._unreadable(type(column))
        if not is_date and (doubt := self._doubt(*column.ends)):
            yield doubt
            return
        low, high = (f"{e:g}" if isinstance(e, float) else e for e in (column.min, column.max))
        outside = (self.values < column.ends[0]) | (self.values > column.ends[1])
        if outside.sum() > MANY * len(outside):
            yield Finding(
                f"in {share(outside)}, {name!r} lies outside its bounds {low} to {high}; "
                "such values are clamped"
            )
        elif sliver := self._sliver(column):
            first, last = (column.cell_of(end) if is_date else f"{end:g}" for end in sliver)
            harm = "a model can hardly tell its values apart"
            if name == self.parsed.schema.label:
                harm = "the intervals of a model's errors will be wide"
            yield Finding(
                f"{name!r} lies between {first} and {last}, a sliver of its bounds {low} to "
                f"{high}, so {harm}; check its unit, or train "
                "with tighter bounds from public knowledge or from `describe`"
            )

    def in_bands(self, bands: Bands) -> Iterator[Finding]:
        yield from self._unreadable(NumberColumn)
        if any(1000 <= abs(start) < np.inf for start in bands.starts):
            yield from filter(None, [self._doubt(bands.starts[0], np.inf)])
        if (below := self.values < bands.starts[0]).any():
            where = f"below its first band, which starts at {bands.starts[0]:g}"
            text = f"in {share(below)}, {self.cells.name!r} lies {where}"
            yield Finding(f"{text}; such cells count as empty")

    @property
    def _known(self) -> Floats:
        return self.values[np.isfinite(self.values)]

    def _sliver(self, column: NumberColumn) -> tuple[float, float] | None:
        """The ends of nearly all the values, if those span only a sliver of the bounds.

        A query is asked with wide bounds on purpose, and new rows often share their dates.
        """
        schema, known = self.parsed.schema, self._known
        is_recent = isinstance(column, DateColumn) and schema.label not in self.parsed.table
        if schema.for_query or is_recent or len(known) < _ROWS_OF_A_SLIVER:
            return None
        ends = np.quantile(known, [RARE, 1 - RARE], method="nearest")
        ends = ends if np.ptp(ends) else np.array([known.min(), known.max()])
        is_sliver = 0 < np.ptp(column.features_of(ends)) / 2 < SLIVER
        return (ends[0], ends[1]) if is_sliver else None

    def _doubt(self, low: float, high: float) -> Finding | None:
        """A finding if the decimal mark could separate thousands, which would suit the bounds."""
        schema, known = self.parsed.schema, self._known
        suits = (abs(known) < 1000) & (low / 1000 <= known) & (known <= high / 1000)
        could_be_thousands = suits | (known % 1 == 0) & (abs(known) < 1000)
        if schema.thousands is not None or could_be_thousands.sum() <= (1 - MANY) * len(known):
            return None
        if not (suits.any() and (texts := doubtful(self.cells, schema.number_format))):
            return None
        swapped, mark = schema.number_format.swapped, schema.number_format.decimal
        if swapped in best_number_format(self._numeric_columns, [schema.number_format, swapped]):
            way = f"set {self._settings(swapped)}"
        else:
            way = "save the column without it, since other columns have it as their decimal mark"
        return Finding(
            f'{self.cells.name!r} has numbers such as {texts[0]!r}, in which "{mark}" could be a '
            f'thousands separator; if it is, {way}; if not, set thousands = ""',
            blocks=len(texts) >= _NO_CHANCE,
            proposes=True,
        )

    def _unreadable(self, kind: type[NumberColumn]) -> Iterator[Finding]:
        if not (unreadable := filled_among(self.cells, np.isnan(self.values))).any():
            return
        is_date, odd = issubclass(kind, DateColumn), self.cells[unreadable]
        advice = self._date_advice(unreadable) if is_date else self._mark_advice(odd)
        others = (~np.isnan(self.values)).sum()
        blocks = bool(len(odd) > max(1, 0 if advice else MOST * (len(odd) + others)))
        plain = "as 2020-12-31" if is_date else "as plain numbers, without units"
        proposes = advice not in (None, _SAVE_ALIKE)
        advice = advice or (f"save it {plain}" if blocks else "such cells count as empty")
        text = f"in {share(unreadable)}, {self.cells.name!r} is not {kind.expected}"
        yield Finding(f"{text} but {examples(odd)}; {advice}", blocks, proposes)

    def _date_advice(self, unreadable: Mask) -> str | None:
        formats = date_formats(spellings(self.cells[filled(self.cells)]))
        able = [f for f in formats if np.isfinite(days_of(self.cells[unreadable], f)).any()]
        return "set date_format = " + " or ".join(f'"{each}"' for each in able) if able else None

    def _mark_advice(self, odd: pd.Series) -> str | None:
        """What to do about cells that other marks would read, if there are such."""
        if not (able := readers_of(odd, least=min(2, len(odd)))):
            return None
        best = [each for each in best_number_format(self._numeric_columns) if each in able]
        if NumberFormat(",") in best and NumberFormat(".", ",") in best:
            thousands, decimal = (
                self._settings(NumberFormat(".", ",")),
                self._settings(NumberFormat(",")),
            )
            return f'if "," separates thousands, set {thousands}; if not, set {decimal}'
        if not best:
            return _SAVE_ALIKE
        what = "thousands separator" if best[0].thousands else "decimal mark"
        return f"for its {what}, set {self._settings(best[0])}"

    @property
    def _numeric_columns(self) -> list[pd.Series]:
        """The table's columns that the job reads as numbers."""
        schema, table = self.parsed.schema, self.parsed.table
        names = [
            column.reads(name)
            for name, column in schema.columns.items()
            if isinstance(column.categories, Bands) or isinstance(column.min, float)
        ]
        names += [schema.label] if schema.range or schema.bands else []
        return [table[name] for name in dict.fromkeys(names) if name in table]

    def _settings(self, number_format: NumberFormat) -> str:
        """The settings to change, so that the file is read with these marks."""
        pairs = zip(
            NumberFormat._fields, number_format, self.parsed.schema.number_format, strict=True
        )
        return " and ".join(f'{key} = "{new}"' for key, new, old in pairs if new != old)
