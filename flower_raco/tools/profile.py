"""Guess what kind of column a table's column is, and draft its entry in a job file.

This reads private data directly, so nothing here is covered by the privacy guarantee.
"""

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
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import ImageColumn, TextColumn
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.values import Value
from flower_raco.inspection import numbers
from flower_raco.inspection.findings import RARE, days_of, filled_among
from flower_raco.inspection.numbers import date_formats

FEW_VALUES = 20
"""A column of integers with at most this many distinct values is treated as categories."""
IDENTIFIER = "an identifier"
"""The reason that is given for leaving out a column of ids, names or addresses."""
PROPOSED_ENCODERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "facebook/dinov2-small",
}
"""The pretrained encoders that `init` suggests. Both are small and have open licences."""
_MAX_CODES = 100
"""A column named "id" is treated as categories only if it has at most this many values."""
_ROWS_PER_CODE = 20
"""The fewest rows per value, on average, for which an id column is treated as categories."""
_MIN_SENTENCE_WORDS = 4
"""The fewest words in a text that counts as a sentence."""
_MAX_NAME_WORDS = 7
"""The most words in a name. A longer text counts as a sentence even without punctuation."""
_SAMPLED_TEXTS = 500
"""How many of a column's distinct texts are examined to decide what kind of text it holds."""
_SAMPLED_CHARACTERS = 1000
"""How many characters are examined at the start of each text."""
_SKEW = 8
"""A quantity gets a log scale if its upper bound is more than this multiple of its median."""
_QUARTER = 92
"""A date column that spans fewer days than this gets bounds of whole months, not whole years."""

_PERSON_WORD = (
    "patient|person|customer|cust|client|member|subject|user|employee|student|participant"
)
_ID_WORD = "id|nbr|no|nr|num|number|key|ref|code|#"
_PERSON_ID = re.compile(rf"^({_PERSON_WORD}) ?({_ID_WORD})?$|\b(ssn|mrn)\b")
"""Matches the name of a column that identifies people, such as "patient nbr"."""
_ROW_ID = re.compile(r"\b(uuid|guid|index|unnamed|phone)\b|^id$|#$")
"""Matches the name of a column that is an identifier whatever it holds."""
_OTHER_ID = re.compile(r".\b(nbr|no|nr|number|key|ref)\.?$")
"""Matches a name such as "order no", which is an identifier if its values seldom repeat."""
_PERSONAL_NAME = re.compile(
    rf"^((first|last|given|family|middle|full|sur|fore|maiden|nick|{_PERSON_WORD})('?s)? ?)?name$"
)
"""Matches the name of a column of people's names, such as "first name"."""
_HOLDS_NAMES = re.compile(r"name|nombre|\b(nom|naam|address|e-?mail)\b|(author|doctor|contact)s?$")
"""Matches the name of a column whose text is probably names or addresses."""
_POSTCODE = re.compile(r"\b(zip|zipcode|postcode|postal)\b")
"""Matches the name of a column of postcodes, which are categories even if they are numbers."""
_PUNCTUATED = re.compile(r"[.!?\u061f]\W*$|\u3002")
"""Matches the punctuation that ends a sentence."""
_UNSPACED = re.compile("[\u0e00-\u0eff]{40}|[\u3040-\u9fff]{12}")
"""Matches a run of characters that is too long for a name, in a script that uses no spaces."""
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp)$", re.IGNORECASE)


class Unusable(Exception):
    """Raised for a column that `init` leaves out of the job.

    Args:
        reason: What the column holds, such as "free text". The user is shown this.
        proposal: A declaration of the column, if there is one to write as a comment for the user to
            enable.
    """

    def __init__(self, reason: str, proposal: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.proposal = proposal


@dataclass(frozen=True, eq=False)
class Profile:
    """One column of a private table, with the tests that decide how a job should declare it.

    Attributes:
        cells: The column's values, as they were read from the file.
        number_format: The table's decimal and thousands separators.
        date_format: The table's date format, if it has one other than ISO.
    """

    cells: pd.Series
    number_format: NumberFormat = PLAIN
    date_format: str | None = None

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text occurs in the column, without texts that mean a missing value."""
        return Counter({t: n for t, n in self._texts.items() if not parsing.is_missing(t)})

    @cached_property
    def numbers(self) -> Floats | None:
        """The column's numbers, if nearly all its non-empty cells are numbers. Otherwise None."""
        values = encoding.numbers(self.cells, self.number_format)
        values = values[np.abs(values) < 1e300]
        return values if len(values) >= max(numbers.NEARLY_ALL * self.counts.total(), 1) else None

    @property
    def is_quantity(self) -> bool:
        """Whether the column is numeric, with too many distinct values to be categories."""
        return self.numbers is not None and len(np.unique(self.numbers)) > FEW_VALUES

    def date_formats(self) -> list[str]:
        """Return the date formats that can read the column. There are none if it is numeric."""
        return [] if self.numbers is not None else date_formats(self.counts)

    def days(self) -> Floats:
        """Return each cell's date as a day number, or NaN if it is not a date."""
        return days_of(self.cells, self.date_format)

    @property
    def mixes_number_formats(self) -> bool:
        """Whether some cells are numbers only with other decimal or thousands separators."""
        is_unread = np.isnan(encoding.numbers(self.cells, self.number_format))
        unreadable = self.cells[filled_among(self.cells, is_unread)]
        return bool(numbers.formats_that_parse(unreadable, least=2))

    @property
    def name(self) -> str:
        """The column's name as lower-case words, with camelCase split up."""
        return parsing.normalised_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(self.cells.name)))

    @property
    def is_named_as_person_id(self) -> bool:
        """Whether the column's name suggests that it identifies people, as `patient_nbr` does."""
        return bool(_PERSON_ID.search(self.name))

    @property
    def is_named_as_codes(self) -> bool:
        """Whether the column's name has the word "id", but it has few values, like categories."""
        few = min(_MAX_CODES, len(self.cells) / _ROWS_PER_CODE)
        return "id" in self.name.split() and len(self.counts) <= few

    @property
    def _is_named_as_an_identifier(self) -> bool:
        """Whether the column's name, together with its number of values, marks an identifier."""
        if _PERSONAL_NAME.search(self.name) and self.numbers is None:
            return self.name != "name" or len(self.counts) > FEW_VALUES
        if len(self.counts) <= FEW_VALUES:
            return False
        if self.is_named_as_person_id or _ROW_ID.search(self.name):
            return True
        if "id" in self.name.split():
            return not self.is_named_as_codes
        is_whole = self.numbers is None or not (self.numbers % 1).any()
        seldom_repeats = len(self.counts) > self.counts.total() / _ROWS_PER_CODE
        return bool(_OTHER_ID.search(self.name)) and is_whole and seldom_repeats

    def column(self) -> dict[str, Any]:
        """Return the column's entry for a job file's `[data.columns]`, by guessing its type.

        The functions in `DRAFTS` are tried from the last to the first, until one applies.

        Raises:
            Unusable: If the column should be left out of the job.
        """
        if not self.counts:
            raise Unusable("empty")
        if self._is_named_as_an_identifier:
            raise Unusable(IDENTIFIER)
        return next(filter(None, (draft(self) for draft in reversed(DRAFTS.values()))))

    def categories(self, least: float | None = None) -> list[Value]:
        """Return the column's values that are not rare, sorted, each in its commonest spelling.

        Args:
            least: The fewest rows in which a value must occur. The default depends on the number
                of rows.
        """
        rows = len(self.cells)
        least = least or max(min(10, rows / 20), RARE * rows, 2)
        # In a text column "None" is a real value, and among two-letter codes so is "NA".
        words = ["None", "none", *(["NA"] if all(len(t) == 2 for t in self.counts) else [])]
        texts = self.counts + Counter({w: self._texts[w] for w in words if self.numbers is None})
        spelling: dict[object, Value] = {}
        counts: Counter[Value] = Counter()
        for text, count in texts.most_common():
            value = self._as_value(text)
            key = (
                parsing.normalised_text(value).removesuffix(".")
                if isinstance(value, str)
                else value
            )
            counts[spelling.setdefault(key, value)] += count
        common = [value for value, count in counts.items() if count >= least]
        return sorted(common, key=lambda value: (isinstance(value, str), value))

    def share_of(self, values: Sequence[Value]) -> Floats:
        """Return, for each of `values`, the share of the rows that have that value.

        Args:
            values: The categories to count.
        """
        codes = encoding.codes(self.cells, values, self.number_format)
        return np.bincount(codes, minlength=len(values) + 1)[:-1] / len(codes)

    def bounds(self) -> tuple[float, float]:
        """Return round bounds that enclose all but the most extreme numbers of a numeric column."""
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
        """How often each text occurs in the column, including texts that mean a missing value."""
        return Counter(parse_cells(self.cells, lambda text, _: text.strip(), self.number_format))

    def _as_value(self, text: str) -> Value:
        """Convert a text to a number if the column is numeric, and otherwise keep the text."""
        value = parsing.number(text, self.number_format)
        if self.numbers is None or not math.isfinite(value) or text.isalpha():
            return text
        return int(value) if value.is_integer() else value

    @cached_property
    def is_mostly_rare(self) -> bool:
        """Whether under half of the non-empty cells have a value common enough to be a category."""
        categories = self.categories()
        common = self.share_of(categories).sum() if categories else 0
        return bool(common * len(self.cells) < self.counts.total() / 2)

    def mostly(self, test: Callable[[str], object]) -> bool:
        """Return whether over half of a sample of the column's distinct texts pass a test.

        Args:
            test: A function of a text, whose result is treated as true or false.
        """
        texts = list(islice(self.counts, _SAMPLED_TEXTS))
        return sum(bool(test(text[:_SAMPLED_CHARACTERS])) for text in texts) > len(texts) / 2

    @property
    def is_prose(self) -> bool:
        """Whether the cells are mostly sentences. People's names never count as sentences."""
        is_text = self.mostly(_is_a_sentence) and not self._holds_names
        return is_text and self.is_mostly_rare and not self.date_formats()

    @property
    def _holds_names(self) -> bool:
        """Whether the column's name or its texts suggest names or addresses."""
        return bool(_HOLDS_NAMES.search(self.name)) or self.mostly(_is_a_name)

    def why_numbers_are_unreadable(self) -> str:
        """Return why a column that looks numeric cannot be read as numbers, and what to do."""
        texts = numbers.ambiguous_numbers(self.cells, NumberFormat(","))
        if texts and self.number_format == PLAIN:
            ways = "give --thousands , or --decimal ,"
            return f'numbers such as {texts[0]!r}, whose "," could separate thousands; {ways}'
        return "numbers with units or inconsistent separators; save them as plain numbers"

    def why_text_is_unusable(self) -> str:
        """Return the reason for leaving out a column whose values are mostly rare."""
        if self.mostly(numbers.looks_numeric):
            return self.why_numbers_are_unreadable()
        if self._holds_names:
            return IDENTIFIER
        if self.mostly(lambda text: " " in text):
            return "free text"
        return IDENTIFIER if len(self.counts) > self.counts.total() / 2 else "only rare values"


def _is_a_name(text: str) -> bool:
    """Return whether a text is a few words that mostly start with a capital or a digit."""
    words = text.split()
    marked = sum(word[0].isupper() or word[0].isdigit() for word in words)
    return 1 < len(words) <= _MAX_NAME_WORDS and marked > len(words) / 2


def _is_a_sentence(text: str) -> bool:
    """Return whether a text is too long for a name, or is written like a sentence."""
    words = len(text.split())
    is_marked = (text[0].isupper() and not _is_a_name(text)) or _PUNCTUATED.search(text)
    return bool(
        words > _MAX_NAME_WORDS
        or (words >= _MIN_SENTENCE_WORDS and is_marked)
        or _UNSPACED.search(text)
    )


def _are_serial(values: Floats) -> bool:
    """Return whether numbers look like ids: distinct integers with few gaps between them.

    Over 1,000 distinct integers that have the same number of digits, at least six, also count.
    """
    if (values % 1).any() or not len(np.unique(values)) == len(values) > FEW_VALUES:
        return False
    least, most = int(values.min()), int(values.max())
    same_length = least >= 1e5 and len(str(least)) == len(str(most))
    return most - least < 3 * len(values) or (same_length and len(values) > 1000)


def _are_codes(values: Floats) -> bool:
    """Return whether numbers have so few values, so often repeated, that they are categories."""
    count = len(np.unique(values))
    return count == 1 or (not (values % 1).any() and count <= min(FEW_VALUES, len(values) / 5))


def _draft_number(profile: Profile) -> dict[str, Any] | None:
    """Draft a range for a numeric column, on a log scale if the numbers are large and skewed."""
    values = profile.numbers
    if values is None:
        return None
    if _are_serial(values):
        raise Unusable(IDENTIFIER)
    if profile.mixes_number_formats:
        raise Unusable(profile.why_numbers_are_unreadable())
    low, high = profile.bounds()
    decile, median = np.quantile(values, [0.1, 0.5])
    if decile < 0 or high < 100 or high <= _SKEW * median:
        return {"min": low, "max": high}
    least = np.quantile(values, RARE)
    low = 10.0 ** math.floor(math.log10(least)) if least >= 1 else 0.0
    return {"min": low, "max": high, "scale": "log"}


def _draft_category(profile: Profile) -> dict[str, Any] | None:
    """List the categories of a text column, or of numbers that are codes, such as postcodes."""
    values = profile.numbers
    has_code_name = _POSTCODE.search(profile.name) or profile.is_named_as_codes
    if not (values is None or has_code_name or _are_codes(values)):
        return None
    if profile.is_mostly_rare:
        raise Unusable(profile.why_text_is_unusable())
    categories = profile.categories()
    if profile.share_of(categories).max() > 1 - RARE:
        raise Unusable("constant or nearly constant")
    return {"categories": categories}


def _draft_date(profile: Profile) -> dict[str, Any] | None:
    """Draft a range of whole years, or of whole months, for a column of dates."""
    formats = profile.date_formats()
    if not formats:
        return None
    if not {profile.date_format, parsing.ISO} & set(formats):
        raise Unusable(f"dates; give --date-format {' or '.join(formats)}")
    ends = np.nanquantile(profile.days(), [RARE, 1 - RARE])
    first, last = (date.fromordinal(int(end)) for end in ends)
    if first == last:
        raise Unusable("constant or nearly constant")
    if (last - first).days < _QUARTER:
        month_end = last.replace(day=monthrange(last.year, last.month)[1])
        return {"min": first.replace(day=1), "max": month_end}
    return {"min": date(first.year, 1, 1), "max": date(last.year, 12, 31)}


def _draft_text(profile: Profile) -> None:
    """Leave a column of free text out of the job, and suggest a pretrained encoder for it.

    The suggestion is only a comment in the job file, as using the encoder would download a model.
    """
    if profile.is_prose:
        raise Unusable(TextColumn.expected, proposal={"text": PROPOSED_ENCODERS["text"]})


def _draft_image(profile: Profile) -> None:
    """Leave a column of image paths out of the job, and suggest a pretrained encoder for it.

    The suggestion is only a comment in the job file, as using the encoder would download a model.
    """
    if profile.mostly(lambda text: _IMAGE_FILE.search(text) and "://" not in text):
        raise Unusable(ImageColumn.expected, proposal={"image": PROPOSED_ENCODERS["image"]})


DRAFTS: dict[str, Callable[[Profile], dict[str, Any] | None]] = {
    "number": _draft_number,
    "category": _draft_category,
    "date": _draft_date,
    "text": _draft_text,
    "image": _draft_image,
}
"""For each kind of column, the function that drafts its entry in `[data.columns]`.

A function returns None for a column of another kind, and raises `Unusable` for one that should be
left out. The functions are tried from the last to the first, so add more specific kinds at the end.
"""
