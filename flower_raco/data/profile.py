"""What a column of a private table seems to be. All of this is outside the guarantee."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.arrays import Floats
from flower_raco.data import encoding, parsing
from flower_raco.data.cells import meanings
from flower_raco.data.schema import Value

FEW_VALUES = 20
"""Whole numbers with no more values than this are taken for codes."""
_NEARLY_ALL = 0.95
_TAIL = 0.005
_NAMES_SOMEONE = re.compile(r"\b(id|uuid|guid|ssn|mrn|index|unnamed|phone)\b|#$")
_NAMES_A_PLACE = re.compile(r"\b(zip|zipcode|postcode|postal)\b")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


class Unusable(Exception):
    """Why a column is left out."""


@dataclass(frozen=True, eq=False)
class Profile:
    cells: pd.Series
    decimal: str = "."

    @cached_property
    def counts(self) -> Counter[str]:
        """Of the texts that are not missing."""
        return Counter({t: n for t, n in self._texts.items() if not parsing.is_missing(t)})

    @cached_property
    def numbers(self) -> Floats | None:
        """The column's numbers, if nearly all its cells are."""
        values = encoding.numbers(self.cells, self.decimal)
        values = values[np.abs(values) < 1e300]
        return values if len(values) >= max(_NEARLY_ALL * self.counts.total(), 1) else None

    @property
    def has_decimal_commas(self) -> bool:
        """Commas that could all separate thousands are no evidence."""
        marked = [text for text in self.counts if "," in text and not _THOUSANDS.fullmatch(text)]
        return (
            bool(marked) and self.numbers is None and Profile(self.cells, ",").numbers is not None
        )

    @property
    def is_amount(self) -> bool:
        return self.numbers is not None and len(np.unique(self.numbers)) > FEW_VALUES

    def date_formats(self) -> list[str]:
        return [] if self.numbers is not None else parsing.date_formats(self.counts)

    def column(self, date_format: str | None) -> dict[str, Any]:
        """Its entry in `[data.columns]`."""
        name = parsing.folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(self.cells.name)))
        if not self.counts:
            raise Unusable("empty")
        if _NAMES_SOMEONE.search(name) and len(self.counts) > FEW_VALUES:
            raise Unusable("an identifier")
        if formats := self.date_formats():
            return self._dates(formats, date_format)
        if (values := self.numbers) is None or _NAMES_A_PLACE.search(name):
            return {"categories": self._telling_categories()}
        distinct, is_whole = np.unique(values), not (values % 1).any()
        if len(distinct) == 1 or (is_whole and len(distinct) <= min(FEW_VALUES, len(values) / 5)):
            return {"categories": self._telling_categories()}
        if is_whole and len(distinct) == len(values) > FEW_VALUES and _are_serial(distinct):
            raise Unusable("an identifier")
        return self._amounts(values)

    def categories(self, least: float | None = None) -> list[Value]:
        """Those that are not rare, each in its commonest spelling."""
        rows = len(self.cells)
        least = least or max(min(10, rows / 20), _TAIL * rows, 2)
        # Among words, None is one of them; and among two-letter codes, so is NA.
        words = ["None", "none", *(["NA"] if all(len(t) == 2 for t in self.counts) else [])]
        texts = self.counts + Counter({w: self._texts[w] for w in words if self.numbers is None})
        spelling: dict[object, Value] = {}
        counts: Counter[Value] = Counter()
        for text, count in texts.most_common():
            value = self._as_value(text)
            key = parsing.folded(value).removesuffix(".") if isinstance(value, str) else value
            counts[spelling.setdefault(key, value)] += count
        common = [value for value, count in counts.items() if count >= least]
        return sorted(common, key=lambda value: (isinstance(value, str), value))

    def share_of(self, values: list[Value]) -> Floats:
        codes = encoding.codes(self.cells, tuple(values), self.decimal)
        return np.bincount(codes, minlength=len(values) + 1)[:-1] / len(codes)

    def bounds(self) -> tuple[float, float]:
        """Round figures about all but the most extreme numbers."""
        assert self.numbers is not None
        low, high = np.quantile(self.numbers, [_TAIL, 1 - _TAIL])
        if low == high:
            low, high = self.numbers.min(), self.numbers.max()
        digits = math.ceil(-math.log10((high - low) / 4)) if high - low > 1e-300 else 0
        step = 10.0**-digits
        ends = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        return round(ends[0], digits), round(ends[1], digits)

    @cached_property
    def _texts(self) -> Counter[str]:
        return Counter(meanings(self.cells, lambda text, _: text.strip(), self.decimal))

    def _as_value(self, text: str) -> Value:
        value = parsing.number(text, self.decimal)
        if self.numbers is None or not math.isfinite(value) or text.isalpha():
            return text
        return int(value) if value.is_integer() else value

    def _telling_categories(self) -> list[Value]:
        categories = self.categories()
        shares = self.share_of(categories) if categories else np.zeros(0)
        if shares.sum() * len(self.cells) < self.counts.total() / 2:
            raise Unusable(self._kind_of_text())
        if shares.max() > 1 - _TAIL:
            raise Unusable("constant, or nearly")
        return categories

    def _kind_of_text(self) -> str:
        texts = list(self.counts)[:500]
        if sum(bool(re.fullmatch(r"\W*\d[\d,.' ]*\W*", text)) for text in texts) > len(texts) / 2:
            return (
                "numbers with thousands separators, units or mixed decimal marks; save them plain"
            )
        if sum(" " in text for text in texts) > len(texts) / 2:
            return "free text"
        return "an identifier" if len(self.counts) > self.counts.total() / 2 else "only rare values"

    def _amounts(self, values: Floats) -> dict[str, Any]:
        other_mark = encoding.numbers(self.cells, "," if self.decimal == "." else ".")
        if (
            np.isfinite(other_mark) & np.isnan(encoding.numbers(self.cells, self.decimal))
        ).sum() > 1:
            raise Unusable("numbers with thousands separators or mixed decimal marks")
        low, high = self.bounds()
        first, middle = np.quantile(values, [0.1, 0.5])
        if first >= 0 and high >= 100 and high > 8 * middle:
            return {
                "min": _rounded_down(max(np.quantile(values, _TAIL), 0)),
                "max": high,
                "scale": "log",
            }
        return {"min": low, "max": high}

    def _dates(self, formats: list[str], date_format: str | None) -> dict[str, Any]:
        if not {date_format, parsing.ISO} & set(formats):
            raise Unusable(f"dates; give --date-format {' or '.join(formats)}")
        days = encoding.days(self.cells, date_format)
        first, last = (date.fromordinal(int(d)) for d in np.nanquantile(days, [_TAIL, 1 - _TAIL]))
        if first == last:
            raise Unusable("constant, or nearly")
        return {"min": date(first.year, 1, 1), "max": date(last.year, 12, 31)}


def _are_serial(distinct: Floats) -> bool:
    """Numbers that run on with few gaps, or that all have one great length."""
    same_length = distinct[0] >= 1e5 and len(str(int(distinct[0]))) == len(str(int(distinct[-1])))
    return bool(np.ptp(distinct) < 3 * len(distinct) or (same_length and len(distinct) > 1000))


def _rounded_down(value: float) -> float:
    return 10.0 ** math.floor(math.log10(value)) if value >= 1 else 0.0
