"""What a column of a private table seems to be. All of this is outside the guarantee."""

import math
import re
from calendar import monthrange
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import meanings
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import (
    ImageColumn,
    TextColumn,
)
from flower_raco.core.spec.parsing import PLAIN, NumberFormat, date_formats
from flower_raco.core.spec.values import Value
from flower_raco.inspection import numbers
from flower_raco.inspection.findings import RARE, days_of, filled_among

_PERSON = "patient|person|customer|cust|client|member|subject|user|employee|student|participant"
_NUMBERED = "id|nbr|no|nr|num|number|key|ref|code|#"
_NUMBERS_PEOPLE = re.compile(rf"^({_PERSON}) ?({_NUMBERED})?$|\b(ssn|mrn)\b")
_IDENTIFIES = re.compile(r"\b(uuid|guid|index|unnamed|phone)\b|^id$|#$")
_NUMBERS_THINGS = re.compile(r".\b(nbr|no|nr|number|key|ref)\.?$")
_MOST_CODES, _ROWS_OF_A_CODE = 100, 20
"""An id with at most so many values, each in so many rows on average, lists kinds of thing."""
_PERSONAL_NAME = re.compile(
    rf"^((first|last|given|family|middle|full|sur|fore|maiden|nick|{_PERSON})('?s)? ?)?name$"
)
_HOLDS_NAMES = re.compile(r"name|nombre|\b(nom|naam|address|e-?mail)\b|(author|doctor|contact)s?$")
_LEAST_WORDS, _WORDS_OF_A_NAME = 4, 7
"""A sentence has at least the first many words. Past the second, it needs no punctuation."""
_PUNCTUATED = re.compile(r"[.!?\u061f]\W*$|\u3002")
_UNSPACED = re.compile("[\u0e00-\u0eff]{40}|[\u3040-\u9fff]{12}")
"""More characters than a name has, of a script that puts no spaces between words."""
_SAMPLE, _START = 500, 1000
"""A column's kind of text is judged by so many of its texts, each by its first characters."""


@dataclass(frozen=True, eq=False)
class Profile:
    cells: pd.Series
    number_format: NumberFormat = PLAIN
    date_format: str | None = None

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text occurs in the column, leaving out those that mean missing."""
        return Counter({t: n for t, n in self._texts.items() if not parsing.is_missing(t)})

    @cached_property
    def numbers(self) -> Floats | None:
        """The column's numbers if nearly all its filled cells are numbers, or else None."""
        values = encoding.numbers(self.cells, self.number_format)
        values = values[np.abs(values) < 1e300]
        return values if len(values) >= max(numbers.NEARLY_ALL * self.counts.total(), 1) else None

    @property
    def is_amount(self) -> bool:
        return self.numbers is not None and len(np.unique(self.numbers)) > FEW_VALUES

    def date_formats(self) -> list[str]:
        return [] if self.numbers is not None else date_formats(self.counts)

    def days(self) -> Floats:
        return days_of(self.cells, self.date_format)

    @property
    def mixes_marks(self) -> bool:
        """Whether some of the column's numbers can be read only with other marks."""
        odd = self.cells[
            filled_among(self.cells, np.isnan(encoding.numbers(self.cells, self.number_format)))
        ]
        return bool(numbers.readers_of(odd, least=2))

    @property
    def name(self) -> str:
        """The column's name as plain words."""
        return parsing.folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(self.cells.name)))

    @property
    def numbers_people(self) -> bool:
        """Whether the column is named as one that tells people apart, as `patient_nbr` is."""
        return bool(_NUMBERS_PEOPLE.search(self.name))

    @property
    def is_named_as_codes(self) -> bool:
        """Whether the column is named as an id, and has few enough values to list kinds."""
        few = min(_MOST_CODES, len(self.cells) / _ROWS_OF_A_CODE)
        return "id" in self.name.split() and len(self.counts) <= few

    @property
    def _is_named_as_an_identifier(self) -> bool:
        if _PERSONAL_NAME.search(self.name) and self.numbers is None:
            return self.name != "name" or len(self.counts) > FEW_VALUES
        if len(self.counts) <= FEW_VALUES:
            return False
        if self.numbers_people or _IDENTIFIES.search(self.name):
            return True
        if "id" in self.name.split():
            return not self.is_named_as_codes
        is_whole = self.numbers is None or not (self.numbers % 1).any()
        seldom_repeats = len(self.counts) > self.counts.total() / _ROWS_OF_A_CODE
        return bool(_NUMBERS_THINGS.search(self.name)) and is_whole and seldom_repeats

    def column(self) -> dict[str, Any]:
        """The column's entry in `[data.columns]`, from the first kind that can draft one."""
        if not self.counts:
            raise Unusable("empty")
        if self._is_named_as_an_identifier:
            raise Unusable("an identifier")
        return next(filter(None, (draft(self) for draft in reversed(DRAFTS.values()))))

    def categories(self, least: float | None = None) -> list[Value]:
        """The column's values that are not rare, each in its commonest spelling."""
        rows = len(self.cells)
        least = least or max(min(10, rows / 20), RARE * rows, 2)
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

    def share_of(self, values: Sequence[Value]) -> Floats:
        codes = encoding.codes(self.cells, values, self.number_format)
        return np.bincount(codes, minlength=len(values) + 1)[:-1] / len(codes)

    def bounds(self) -> tuple[float, float]:
        """Round bounds that enclose all but the column's most extreme numbers."""
        assert self.numbers is not None
        low, high = np.quantile(self.numbers, [RARE, 1 - RARE])
        if low == high:
            low, high = self.numbers.min(), self.numbers.max()
        digits = math.ceil(-math.log10((high - low) / 4)) if high - low > 1e-300 else 0
        step = 10.0**-digits
        ends = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        return round(ends[0], digits), round(ends[1], digits)

    @cached_property
    def _texts(self) -> Counter[str]:
        return Counter(meanings(self.cells, lambda text, _: text.strip(), self.number_format))

    def _as_value(self, text: str) -> Value:
        value = parsing.number(text, self.number_format)
        if self.numbers is None or not math.isfinite(value) or text.isalpha():
            return text
        return int(value) if value.is_integer() else value

    @cached_property
    def is_mostly_rare(self) -> bool:
        """Whether under half of the filled cells have a value that could be a category."""
        common = self.share_of(categories).sum() if (categories := self.categories()) else 0
        return bool(common * len(self.cells) < self.counts.total() / 2)

    def mostly(self, test: Callable[[str], object]) -> bool:
        """Whether over half of the column's first distinct texts pass a test."""
        texts = list(islice(self.counts, _SAMPLE))
        return sum(bool(test(text[:_START])) for text in texts) > len(texts) / 2

    @property
    def is_prose(self) -> bool:
        """Whether the cells are mostly sentences. People's names are not, however long."""
        is_text = self.mostly(_is_a_sentence) and not self._holds_names
        return is_text and self.is_mostly_rare and not self.date_formats()

    @property
    def _holds_names(self) -> bool:
        return bool(_HOLDS_NAMES.search(self.name)) or self.mostly(_is_a_name)

    def kind_of_figures(self) -> str:
        """Why a column that looks like numbers cannot be read as such."""
        texts = numbers.doubtful(self.cells, NumberFormat(","))
        if texts and self.number_format == PLAIN:
            ways = "give --thousands , or --decimal ,"
            return f'numbers such as {texts[0]!r}, whose "," could separate thousands; {ways}'
        return "numbers with units, or with other marks than the rest; save them plain"

    def kind_of_text(self) -> str:
        """Why a column of mostly rare values is of no use."""
        if self.mostly(numbers.is_figures):
            return self.kind_of_figures()
        if self._holds_names:
            return "an identifier"
        if self.mostly(lambda text: " " in text):
            return "free text"
        return "an identifier" if len(self.counts) > self.counts.total() / 2 else "only rare values"


def _is_a_name(text: str) -> bool:
    """Whether a text is a few words, most of them with a capital or a digit, as a name is."""
    words = text.split()
    marked = sum(word[0].isupper() or word[0].isdigit() for word in words)
    return 1 < len(words) <= _WORDS_OF_A_NAME and marked > len(words) / 2


def _is_a_sentence(text: str) -> bool:
    """Whether a text is too long for a name, or has a sentence's capital or punctuation."""
    words = len(text.split())
    is_marked = (text[0].isupper() and not _is_a_name(text)) or _PUNCTUATED.search(text)
    return bool(
        words > _WORDS_OF_A_NAME or (words >= _LEAST_WORDS and is_marked) or _UNSPACED.search(text)
    )


PROPOSED_ENCODERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "facebook/dinov2-small",
}
"""The encoders that `init` proposes: small ones, under open licences."""


def _draft_number(profile: Profile) -> dict[str, Any] | None:
    values = profile.numbers
    if values is None:
        return None
    if _are_serial(values):
        raise Unusable("an identifier")
    if profile.mixes_marks:
        raise Unusable(profile.kind_of_figures())
    (low, high), (first, middle) = profile.bounds(), np.quantile(values, [0.1, 0.5])
    if first < 0 or high < 100 or high <= _SKEW * middle:
        return {"min": low, "max": high}
    least = np.quantile(values, RARE)
    low = 10.0 ** math.floor(math.log10(least)) if least >= 1 else 0.0
    return {"min": low, "max": high, "scale": "log"}


def _draft_category(profile: Profile) -> dict[str, Any] | None:
    values = profile.numbers
    is_named_so = _NAMES_A_PLACE.search(profile.name) or profile.is_named_as_codes
    if not (values is None or is_named_so or _are_codes(values)):
        return None
    if profile.is_mostly_rare:
        raise Unusable(profile.kind_of_text())
    categories = profile.categories()
    if profile.share_of(categories).max() > 1 - RARE:
        raise Unusable("constant, or nearly")
    return {"categories": categories}


def _draft_date(profile: Profile) -> dict[str, Any] | None:
    formats = profile.date_formats()
    if not formats:
        return None
    if not {profile.date_format, parsing.ISO} & set(formats):
        raise Unusable(f"dates; give --date-format {' or '.join(formats)}")
    ends = np.nanquantile(profile.days(), [RARE, 1 - RARE])
    first, last = (date.fromordinal(int(end)) for end in ends)
    if first == last:
        raise Unusable("constant, or nearly")
    if (last - first).days < _QUARTER:
        month_end = last.replace(day=monthrange(last.year, last.month)[1])
        return {"min": first.replace(day=1), "max": month_end}
    return {"min": date(first.year, 1, 1), "max": date(last.year, 12, 31)}


def _draft_text(profile: Profile) -> None:
    """Propose free text only in a comment, since using it would download a model."""
    if profile.is_prose:
        raise Unusable(TextColumn.expected, proposal={"text": PROPOSED_ENCODERS["text"]})


def _draft_image(profile: Profile) -> None:
    """Propose images only in a comment, since using them would download a model."""
    if profile.mostly(lambda text: _IMAGE_FILE.search(text) and "://" not in text):
        raise Unusable(ImageColumn.expected, proposal={"image": PROPOSED_ENCODERS["image"]})


DRAFTS: dict[str, Callable[[Profile], dict[str, Any] | None]] = {
    "number": _draft_number,
    "category": _draft_category,
    "date": _draft_date,
    "text": _draft_text,
    "image": _draft_image,
}
"""For each kind of column, the function that proposes its entry, or returns None for a column of
another kind. Later ones are asked first."""


FEW_VALUES = 20
"""A column of whole numbers with no more distinct values than this is taken for codes."""


class Unusable(Exception):
    """Why `init` leaves a column out, and any entry for it that the user may choose to put in."""

    def __init__(self, reason: str, proposal: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.proposal = proposal


_SKEW = 8
"""An amount whose upper bound is so many times its median is drafted on a log scale."""


def _are_serial(values: Floats) -> bool:
    """Whether the values are distinct whole numbers with few gaps, or all of one great length."""
    if (values % 1).any() or not len(np.unique(values)) == len(values) > FEW_VALUES:
        return False
    least, most = int(values.min()), int(values.max())
    same_length = least >= 1e5 and len(str(least)) == len(str(most))
    return most - least < 3 * len(values) or (same_length and len(values) > 1000)


_NAMES_A_PLACE = re.compile(r"\b(zip|zipcode|postcode|postal)\b")


def _are_codes(values: Floats) -> bool:
    """Whether numbers are so few and so often repeated that they name categories."""
    count = len(np.unique(values))
    return count == 1 or (not (values % 1).any() and count <= min(FEW_VALUES, len(values) / 5))


_QUARTER = 92
"""Dates within fewer days would fill a sliver of whole years, so their draft has whole months."""

_IMAGE_FILE = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp)$", re.IGNORECASE)
