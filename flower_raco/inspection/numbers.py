"""Checking a table's numbers and dates, and guessing their separators, units and formats.

These functions look at whole columns, so their results are only for the data's owner.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import mode
from typing import get_args

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec import parsing, units
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.spec.parsing import (
    ISO,
    PLAIN,
    DecimalMark,
    NumberFormat,
    Thousands,
    day_in_format,
)
from flower_raco.core.spec.values import Bands
from flower_raco.inspection.findings import (
    MANY,
    MOST,
    RARE,
    Finding,
    count_texts,
    days_of,
    example_texts,
    filled_among,
    is_filled,
    rows_in_words,
    text_cells,
)
from flower_raco.inspection.special import REAL_DAYS, split_special

NUMBER_FORMATS = [
    NumberFormat(d, t) for t in get_args(Thousands) for d in get_args(DecimalMark) if d != t
]
"""Every number format that a file can have, with the simplest first."""

_DATE_FORMATS = (
    *(ISO, "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
    *(f"%{a}{sep}%{b}{sep}%{year}" for a, b in ("dm", "md") for sep in "/.-" for year in "Yy"),
    *("%Y%m%d", "%d%b%Y", "%d%b%y", "%Y-%m", "%Y/%m", "%Y%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y"),
    *("%b-%y", "%m.%Y", "%d%m%Y", "%m%d%Y"),
)
"""The formats that `date_formats` tries."""
_NO_DATE = re.compile(r"[0\W]+|[9\W]+0?")
"""Matches what databases write for a missing date, such as 0, 0000-00-00 or 99999999."""
_NUMBER_PARTS = re.compile(r"[\d\s.,'()+\N{MINUS SIGN}-]")
_WITH_UNIT = re.compile(
    r".*([%$£€¥₹]|USD|EUR|GBP|CHF).*|[^a-z]*\d ?°?[a-zµ]{1,5}(/[a-z]{1,3})?", re.IGNORECASE
)
"""Matches a percentage, an amount of money, or a number before a short word, as in 72 kg."""

NEARLY_ALL = 0.95
"""The fraction of a column's cells that must parse as numbers for the column to be numeric."""
_NUMERIC_TEXT = re.compile(r"\W*\d[\d\W]*")
_MAX_WITH_UNIT = 50
"""The most characters in a number with its unit."""
_SAMPLE = 1000
"""About how many ordinary cells, and how many unparsed ones, are tried in each number format."""
_MIN_SPAN = 0.1
"""Warn if a column spans less than this fraction of its bounds.

A model trained on 2,000 rows can then hardly use the column.
"""
_MIN_ROWS_FOR_SPAN = 20
"""The fewest values for a warning that they span little of their bounds.

Fewer may lie close together by chance.
"""
_MIN_CODED = 0.01
"""Warn of undeclared codes in more than this share of the rows. Fewer may be capped amounts."""
_AMBIGUOUS_TO_BLOCK = 5
"""Stop with an error if this many values look like 1.234 where 1,234 would fit the bounds."""
_MIXED_FORMATS = "the file's numbers differ in decimal mark or thousands separator; use one format"
MIXED_CLOCKS = (
    "durations with and without seconds, so 45:10 could be in hours or in minutes; write them all "
    "as H:MM:SS"
)
"""What the data's owner is told of a column for which `mixes_clock_formats` is true."""


def looks_numeric(text: str) -> bool:
    """Return whether a text has digits, and otherwise only punctuation, spaces and symbols.

    Args:
        text: A cell's text.
    """
    return bool(_NUMERIC_TEXT.fullmatch(text))


def guess_unit(counts: Mapping[str, int]) -> str | None:
    """Return the unit that a column's numbers carry, such as "%" or "days", or None.

    Args:
        counts: How often each text occurs in the column.
    """
    texts = [text for text in islice(counts, _SAMPLE) if len(text) <= _MAX_WITH_UNIT]
    examples = {_NUMBER_PARTS.sub("", text): text for text in texts}
    symbol = mode(_NUMBER_PARTS.sub("", text) for text in texts) if texts else ""
    is_ambiguous = {"m", "y"} <= set(map(str.lower, examples))  # 3M beside 1Y is not minutes.
    if not symbol or is_ambiguous or _is_read(examples[symbol], PLAIN):
        return None
    if symbol.casefold() in units.TIME_UNITS:  # A lone letter may be another unit, as m is.
        return units.TIME_UNITS[symbol.casefold()] if len(symbol) > 1 else symbol
    hours = np.abs([units.number_parser("hours")(text, PLAIN) for text in texts])
    if np.isfinite(hours).mean() > MOST:
        return "minutes" if np.nanmax(hours) < 2 else "hours" if np.nanmax(hours) < 100 else "days"
    return symbol if _WITH_UNIT.fullmatch(examples[symbol]) else None


def without_unit(cells: pd.Series, unit: str | None) -> pd.Series:
    """Return a column without the unit in its texts, so that its separators can be examined.

    Args:
        cells: A table's column.
        unit: The unit that its cells carry, or None.
    """
    if unit is None:
        return cells
    return cells.map(lambda c: units.without_symbol(c, unit) if isinstance(c, str) else c)


def mixes_clock_formats(cells: pd.Series) -> bool:
    """Return whether durations are written both as 1:02:03 and as 45:10, which is then unclear.

    Args:
        cells: A table's column.
    """
    clocks = filter(None, (units.CLOCK.fullmatch(text.strip()) for text in text_cells(cells)))
    return len({clock[4] is None for clock in clocks}) > 1


def best_number_format(
    columns: Iterable[pd.Series], among: Sequence[NumberFormat] = NUMBER_FORMATS
) -> list[NumberFormat]:
    """Find the number formats that parse the most columns.

    A column counts only if nearly all of its numeric-looking cells parse. Ties are broken by the
    number of cells that parse.

    Args:
        columns: The columns, which are assumed to share one format.
        among: The formats to try.

    Returns:
        The best formats, without any whose thousands separator makes no difference.
    """
    samples = [sample for cells in columns if (sample := _sample(cells))]

    def score(candidate: NumberFormat) -> tuple[int, int]:
        counts = ((sum(_is_read(text, candidate) for text in each), len(each)) for each in samples)
        readable = [read for read, tried in counts if read >= NEARLY_ALL * tried]
        return len(readable), sum(readable)

    scores = {each: score(each) for each in among}
    best = [each for each in among if scores[each] == max(scores.values())]
    return [each for each in best if not (each.thousands and NumberFormat(each.decimal) in best)]


def formats_that_parse(unparsed: pd.Series, least: int) -> list[NumberFormat]:
    """Return the number formats that would parse some of a column's unreadable cells.

    Args:
        unparsed: The cells that the current format cannot parse. Only the first 1,000 are tried.
        least: How many of those cells a format must parse.
    """
    some = unparsed.head(_SAMPLE)
    return [
        each for each in NUMBER_FORMATS if np.isfinite(encoding.numbers(some, each)).sum() >= least
    ]


def ambiguous_numbers(cells: pd.Series, number_format: NumberFormat) -> list[str]:
    """Find numbers such as "1.234", whose decimal separator could be a thousands separator.

    Args:
        cells: A table's column.
        number_format: The format with which the column is being read.

    Returns:
        The texts that have a decimal separator, if every one of them is ambiguous. Otherwise, none.
    """
    found = []
    for text in text_cells(cells):
        if number_format.decimal in text and _is_read(text, number_format):
            if not _is_read(text, number_format.swapped):
                return []
            found.append(text)
    return found


def _sample(cells: pd.Series) -> list[str]:
    """Sample a column's distinct numeric-looking texts, including rare ones that need a format."""
    numeric = [text for text in text_cells(cells) if looks_numeric(text)]
    unparsed = [text for text in numeric if not _is_read(text, PLAIN)]
    return list(dict.fromkeys(unparsed[:_SAMPLE] + numeric[:: len(numeric) // _SAMPLE + 1]))


def _is_read(text: str, number_format: NumberFormat) -> bool:
    """Return whether a text parses to a finite number."""
    return math.isfinite(parsing.number(text, number_format))


@dataclass(frozen=True, eq=False)
class NumberChecks:
    """The checks on one column of numbers or dates."""

    parsed: ParsedTable
    """The whole table, with its schema."""
    cells: pd.Series
    """The column's cells, as they were stored."""
    values: Floats
    """The parsed number of each cell, or NaN."""
    unit: str | None = None
    """The unit that the job gives the column."""

    def within(self, column: NumberColumn) -> Iterator[Finding]:
        """Yield problems with values that do not parse, are ambiguous or suit the bounds badly.

        Args:
            column: The column's declared kind and bounds.
        """
        yield from self._unreadable(type(column))
        yield from replace(self, values=column.amounts(self.values))._unsuitable(column)

    def _unsuitable(self, column: NumberColumn) -> Iterator[Finding]:
        """Report amounts that are ambiguous, or that suit the column's bounds badly."""
        is_date, name = isinstance(column, DateColumn), self.cells.name
        if not is_date and (finding := self._ambiguous_separator(*column.ends)):
            yield finding
            return
        low, high = (f"{e:g}" if isinstance(e, float) else e for e in (column.min, column.max))
        outside = (self.values < column.ends[0]) | (self.values > column.ends[1])
        if outside.sum() > MANY * len(outside):
            yield Finding(
                f"in {rows_in_words(outside)}, {name!r} lies outside its bounds {low} to {high}; "
                "such values are clamped"
            )
        elif codes := self._undeclared_codes(column, outside):
            yield Finding(
                f"{name!r} has values that look like codes, and that are clamped to its bounds "
                f"{low} to {high}: {listing(codes)}; list them under `special`, or empty them"
            )
        elif span := self._narrow_span(column):
            first, last = (column.cell_of(end) if is_date else f"{end:g}" for end in span)
            harm = "a model can hardly tell its values apart"
            if name == self.parsed.schema.label:
                harm = "confidence intervals for a model's error will be wide"
            yield Finding(
                f"{name!r} lies between {first} and {last}, a sliver of its bounds {low} to "
                f"{high}, so {harm}; check its unit, or train with tighter bounds from public "
                "knowledge or from `describe`"
            )

    def of_weights(self, largest: float) -> Iterator[Finding]:
        """Yield problems with weights that do not parse or are ambiguous.

        Args:
            largest: The `max` of the job's weights.
        """
        yield from self._unreadable(NumberColumn)
        yield from filter(None, [self._ambiguous_separator(0, largest)])

    def in_bands(self, bands: Bands) -> Iterator[Finding]:
        """Yield problems with values that do not parse, are ambiguous or are below every bin.

        Args:
            bands: The bands into which the column is divided.
        """
        yield from self._unreadable(NumberColumn)
        if any(1000 <= abs(start) < np.inf for start in bands.starts):
            yield from filter(None, [self._ambiguous_separator(bands.starts[0], np.inf)])
        if (below := self.values < bands.starts[0]).any():
            where = f"below its first band, which starts at {bands.starts[0]:g}"
            text = f"in {rows_in_words(below)}, {self.cells.name!r} lies {where}"
            yield Finding(f"{text}; such cells count as empty")

    @property
    def _bare(self) -> pd.Series:
        return without_unit(self.cells, self.unit)

    @property
    def _finite(self) -> Floats:
        return self.values[np.isfinite(self.values)]

    def _undeclared_codes(self, column: NumberColumn, outside: Mask) -> list[str]:
        """Return the values beyond the bounds that look like special values, unless few rows do."""
        if outside.sum() <= _MIN_CODED * len(outside):
            return []
        is_date, (low, high) = isinstance(column, DateColumn), column.ends
        special, _ = split_special(np.append(self._finite, [low, high]), is_date)
        codes = [value for value in special if not low <= value <= high]
        if np.isin(self.values, codes).sum() <= _MIN_CODED * len(outside):
            return []
        return [str(column.cell_of(value)) if is_date else f"{value:.15g}" for value in codes]

    def _narrow_span(self, column: NumberColumn) -> tuple[float, float] | None:
        """Return the range of nearly all values if it is a small part of the bounds, or else None.

        Two cases are exempt: a query has wide bounds on purpose, and rows to predict often have
        only recent dates.
        """
        schema, finite = self.parsed.schema, self._finite
        is_recent = isinstance(column, DateColumn) and schema.label not in self.parsed.table
        if schema.for_query or is_recent or len(finite) < _MIN_ROWS_FOR_SPAN:
            return None
        ends = np.quantile(finite, [RARE, 1 - RARE], method="nearest")
        ends = ends if np.ptp(ends) else np.array([finite.min(), finite.max()])
        is_narrow = 0 < np.ptp(column.features_of(ends)) / 2 < _MIN_SPAN
        return (ends[0], ends[1]) if is_narrow else None

    def _ambiguous_separator(self, low: float, high: float) -> Finding | None:
        """Return a finding if the values would fit the bounds with "1.234" read as 1234."""
        schema, finite = self.parsed.schema, self._finite
        suits = (abs(finite) < 1000) & (low / 1000 <= finite) & (finite <= high / 1000)
        could_be_thousands = suits | (finite % 1 == 0) & (abs(finite) < 1000)
        if schema.thousands is not None or could_be_thousands.sum() <= (1 - MANY) * len(finite):
            return None
        if not (suits.any() and (texts := ambiguous_numbers(self._bare, schema.number_format))):
            return None
        swapped, decimal = schema.number_format.swapped, schema.number_format.decimal
        if swapped in best_number_format(self._numeric_columns, [schema.number_format, swapped]):
            advice = f"set {self._settings(swapped)}"
        else:
            advice = "save the column without it, since other columns have it as their decimal mark"
        return Finding(
            f'{self.cells.name!r} has numbers such as {texts[0]!r}, in which "{decimal}" could be '
            f'a thousands separator; if it is, {advice}; if not, set thousands = ""',
            blocks=len(texts) >= _AMBIGUOUS_TO_BLOCK,
            proposes=True,
        )

    def _unreadable(self, kind: type[NumberColumn]) -> Iterator[Finding]:
        """Report non-empty cells that do not parse, and any setting that would fix them."""
        yield from self._unclear_units()
        unreadable = filled_among(self.cells, np.isnan(self.values))
        if is_date := issubclass(kind, DateColumn):
            unreadable[unreadable] = parse_cells(
                self.cells[unreadable], lambda text, _: not _NO_DATE.fullmatch(text), PLAIN, bool
            )
        if not unreadable.any():
            return
        unparsed = self.cells[unreadable]
        advice = (
            self._date_advice(unreadable)
            if is_date
            else self._separator_advice(self._bare[unreadable])
        )
        others = (~np.isnan(self.values)).sum()
        blocks = bool(len(unparsed) > max(1, 0 if advice else MOST * (len(unparsed) + others)))
        plain = "as 2020-12-31" if is_date else "as plain numbers, without units"
        proposes = advice not in (None, _MIXED_FORMATS)
        if not (is_date or advice or self.unit) and (unit := guess_unit(count_texts(unparsed))):
            advice = f'to read such cells, give it unit = "{unit}" in the job'
        advice = advice or (f"save it {plain}" if blocks else "such cells count as empty")
        text = f"in {rows_in_words(unreadable)}, {self.cells.name!r} is not {kind.expected}"
        yield Finding(f"{text} but {example_texts(unparsed)}; {advice}", blocks, proposes)

    def _unclear_units(self) -> Iterator[Finding]:
        """Report cells that parse, but that may be in another unit than their neighbours."""
        name = self.cells.name
        if (
            self.unit
            and self.unit.casefold() in units.TIME_UNITS
            and mixes_clock_formats(self.cells)
        ):
            yield Finding(f"{name!r} has {MIXED_CLOCKS}", blocks=True)
        if self.unit != units.PERCENT:
            return
        is_plain = self.values == encoding.numbers(self.cells, self.parsed.schema.number_format)
        plain, signed = (self.values[each & (self.values > 0)] for each in (is_plain, ~is_plain))
        if len(plain) and plain.max() <= 1 and (not len(signed) or np.median(signed) > 1):
            yield Finding(
                f"{name!r} is in percent, but has what look like fractions, such as {plain[0]:g}; "
                "write every value with %",
                blocks=bool(len(signed) and len(plain) >= _AMBIGUOUS_TO_BLOCK),
            )

    def _date_advice(self, unreadable: Mask) -> str | None:
        """Propose the date formats that would parse the unreadable cells, or return None."""
        formats = date_formats(count_texts(self.cells[is_filled(self.cells)]))
        suitable = [f for f in formats if np.isfinite(days_of(self.cells[unreadable], f)).any()]
        return (
            "set date_format = " + " or ".join(f'"{each}"' for each in suitable)
            if suitable
            else None
        )

    def _separator_advice(self, unparsed: pd.Series) -> str | None:
        """Propose the separators that would parse the unreadable cells, or return None."""
        if not (suitable := formats_that_parse(unparsed, least=min(2, len(unparsed)))):
            return None
        best = [each for each in best_number_format(self._numeric_columns) if each in suitable]
        if NumberFormat(",") in best and NumberFormat(".", ",") in best:
            thousands = self._settings(NumberFormat(".", ","))
            decimal = self._settings(NumberFormat(","))
            return f'if "," separates thousands, set {thousands}; if not, set {decimal}'
        if not best:
            return _MIXED_FORMATS
        what = "thousands separator" if best[0].thousands else "decimal mark"
        return f"for its {what}, set {self._settings(best[0])}"

    @property
    def _numeric_columns(self) -> list[pd.Series]:
        """The table's columns that the job reads as numbers."""
        schema, table = self.parsed.schema, self.parsed.table
        found = {
            column.reads(name): column.unit
            for name, column in schema.columns.items()
            if isinstance(column.categories, Bands) or isinstance(column.min, float)
        }
        found |= {schema.label: schema.unit} if schema.range or schema.bands else {}
        return [without_unit(table[name], unit) for name, unit in found.items() if name in table]

    def _settings(self, wanted: NumberFormat) -> str:
        """Describe the settings to change so that the file is read in the `wanted` format."""
        pairs = zip(NumberFormat._fields, wanted, self.parsed.schema.number_format, strict=True)
        return " and ".join(f'{key} = "{new}"' for key, new, old in pairs if new != old)


def date_formats(counts: Mapping[str, int], given: Sequence[str] = ()) -> list[str]:
    """Guess the date format of a column.

    This looks at many records together, so only a data owner's own tools may call it.

    Args:
        counts: How often each text occurs in the column.
        given: Formats to try besides the usual ones.

    Returns:
        The formats that parse the most cells, or none if the best parses under 95% of a sample.
    """
    some = islice(counts.items(), 0, None, len(counts) // 2000 + 1)
    sample = {text: count for text, count in some if not _NO_DATE.fullmatch(text)}
    first, read = list(sample)[:10], {}
    for each in dict.fromkeys([*given, *_DATE_FORMATS]):
        if any(_is_a_likely_date(text, each) for text in first):
            read[each] = sum(n for text, n in sample.items() if day_in_format(text, each))
    enough = max([NEARLY_ALL * sum(sample.values()), *read.values()])
    return [each for each, count in read.items() if count >= enough]


def _is_a_likely_date(text: str, date_format: str) -> bool:
    """Return whether a text is a date. A number counts only in a likely year, unlike 500012."""
    day = day_in_format(text, date_format) or 0
    return day in REAL_DAYS or (day > 0 and not _is_read(text, PLAIN))
