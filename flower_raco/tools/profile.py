"""What a column of a private table seems to be. All of this is outside the guarantee."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import meanings
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import COLUMNS, FEW_VALUES, RARE, Unusable
from flower_raco.core.spec.parsing import PLAIN, Separators
from flower_raco.core.spec.values import Value
from flower_raco.inspection import numbers
from flower_raco.inspection.findings import filled_among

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
    marks: Separators = PLAIN
    date_format: str | None = None

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text occurs in the column, leaving out those that mean missing."""
        return Counter({t: n for t, n in self._texts.items() if not parsing.is_missing(t)})

    @cached_property
    def numbers(self) -> Floats | None:
        """The column's numbers if nearly all its filled cells are numbers, or else None."""
        values = encoding.numbers(self.cells, self.marks)
        values = values[np.abs(values) < 1e300]
        return values if len(values) >= max(numbers.NEARLY_ALL * self.counts.total(), 1) else None

    @property
    def is_amount(self) -> bool:
        return self.numbers is not None and len(np.unique(self.numbers)) > FEW_VALUES

    def date_formats(self) -> list[str]:
        return [] if self.numbers is not None else parsing.date_formats(self.counts)

    def days(self) -> Floats:
        return encoding.days(self.cells, self.date_format)

    @property
    def mixes_marks(self) -> bool:
        """Whether some of the column's numbers can be read only with other marks."""
        odd = self.cells[
            filled_among(self.cells, np.isnan(encoding.numbers(self.cells, self.marks)))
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
        return next(filter(None, (kind.draft(self) for kind in reversed([*COLUMNS.values()]))))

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
        codes = encoding.codes(self.cells, values, self.marks)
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
        return Counter(meanings(self.cells, lambda text, _: text.strip(), self.marks))

    def _as_value(self, text: str) -> Value:
        value = parsing.number(text, self.marks)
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
        texts = numbers.doubtful(self.cells, Separators(","))
        if texts and self.marks == PLAIN:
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
