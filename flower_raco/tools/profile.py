"""What `init` can see in one column of a table: its values, its special values and its name.

This reads private data directly, so nothing here is covered by the privacy guarantee.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from string import digits

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.values import Value
from flower_raco.inspection import numbers
from flower_raco.inspection.findings import RARE

FEW_VALUES = 20
"""A column of integers with at most this many distinct values may be categories."""
_MAX_CODES = 100
"""A column named "id" is treated as categories only if it has at most this many values."""
_ROWS_PER_CODE = 20
"""The fewest rows per value, on average, for which an id column is treated as categories."""
_SAMPLED_TEXTS = 500
"""How many of a column's distinct texts are examined to decide what kind of text it holds."""
_SAMPLED_CHARACTERS = 1000
"""How many characters are examined at the start of each text."""
_MAX_SPECIAL = 5
"""The most special values that are looked for at each end of a column."""
_MIN_REPEATS = 3
"""A value that occurs less often is an outlier and not a code, unless it looks like 999."""
_FAR = 3
"""Repeated values are special if they lie this many times as far from the rest as that is wide."""

_PERSON_WORD = (
    "patient|person|customer|cust|client|member|subject|user|employee|student|participant"
)
_ID_WORD = "id|nbr|no|nr|num|number|key|ref|code|#"
_PERSON_ID = re.compile(rf"^({_PERSON_WORD}) ?({_ID_WORD})?$|\b(ssn|mrn)\b")
"""Matches the name of a column that identifies people, such as "patient nbr"."""
_ROW_ID = re.compile(r"\b(u?uid|guid|index|unnamed|rownames|phone)\b|^id$|#$")
"""Matches the name of a column that is an identifier whatever it holds."""
_OTHER_ID = re.compile(r".\b(nbr|no|nr|number|key|ref)\.?$")
"""Matches a name such as "order no", which is an identifier if its values seldom repeat."""
_PERSONAL_NAME = re.compile(
    rf"(^|\b(first|last|given|family|middle|full|sur|fore|maiden|nick|{_PERSON_WORD})('?s)? ?)name$"
)
"""Matches the name of a column of people's names, such as "first name"."""
_CODES = re.compile(
    r"^((primary|main|principal|secondary|other) )?(diag(nos[ie]s)?|dx)[ \d]*$"
    r"|(code|\b(zip|postal|icd|cpt|drg))[ \d]*(cm)?$"
)
"""Matches the name of a column of diagnoses, postcodes or other codes, which are not amounts."""
_ICD_CODE = re.compile(r"([A-Z]\d\d|\d{1,3})(\.?\d{1,4}[A-Z]?)?")
"""Matches a code of ICD-9 or ICD-10, such as 250.01, V57 or I251."""
_LIKE_A_CODE = re.compile(r"9+[5-8]?|7+|8+")
"""Matches the digits with which surveys write "refused" or "not asked", such as 77 or 998."""


@dataclass(eq=False)
class Profile:
    """One column of a private table, with the tests that decide how a job should declare it.

    Attributes:
        cells: The column's values, as they were read from the file.
        number_format: The table's decimal and thousands separators.
        date_format: The table's date formats other than ISO.
    """

    cells: pd.Series
    number_format: NumberFormat = PLAIN
    date_format: tuple[str, ...] = ()

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text occurs in the column, without texts that mean a missing value."""
        return Counter({t: n for t, n in self._texts.items() if not parsing.is_missing(t)})

    @cached_property
    def unit(self) -> str | None:
        """The unit that the column's cells seem to carry, such as "%" or "days"."""
        return numbers.guess_unit(self.counts)

    @cached_property
    def numbers(self) -> Floats | None:
        """The column's numbers, if nearly all its non-empty cells are numbers. Otherwise None."""
        values = encoding.numbers(self.cells, self.number_format, self.unit)
        values = values[np.abs(values) < 1e300]
        return values if len(values) >= max(numbers.NEARLY_ALL * self.counts.total(), 1) else None

    @cached_property
    def amounts(self) -> tuple[list[float], Floats]:
        """The special values of a numeric column, and its other numbers."""
        assert self.numbers is not None
        return split_special(self.numbers, _is_numeric_code)

    @property
    def is_quantity(self) -> bool:
        """Whether the column is numeric, with too many distinct values to be categories."""
        return self.numbers is not None and len(np.unique(self.numbers)) > FEW_VALUES

    @cached_property
    def date_formats(self) -> list[str]:
        """The date formats that can read the column."""
        return numbers.date_formats(self.counts, self.date_format)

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
    def holds_codes(self) -> bool:
        """Whether the column's name or its texts suggest codes, as of diagnoses or postal areas."""
        codes = [text for text in self.counts if _ICD_CODE.fullmatch(text)]
        initials = Counter(code[0].strip(digits) for code in codes)
        have_letters = len(initials) > 1 and len(codes) - initials[""] >= _MIN_REPEATS
        return bool(_CODES.search(self.name)) or (
            have_letters and 2 * len(codes) > len(self.counts)
        )

    @property
    def is_named_as_an_identifier(self) -> bool:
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

    @property
    def least(self) -> float:
        """The fewest rows in which a value must occur to be a category."""
        return max(min(10, len(self.cells) / 20), RARE * len(self.cells), 2)

    def categories(self, least: float | None = None) -> list[Value]:
        """Return the column's values that are not rare, sorted, each in its commonest spelling.

        Args:
            least: The fewest rows in which a value must occur, if not the profile's own `least`.
        """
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
        common = [value for value, count in counts.items() if count >= (least or self.least)]
        return sorted(common, key=lambda value: (isinstance(value, str), value))

    def share_of(self, values: Sequence[Value]) -> Floats:
        """Return, for each of `values`, the share of the rows that have that value.

        Args:
            values: The categories to count.
        """
        codes = encoding.codes(self.cells, values, self.number_format)
        return np.bincount(codes, minlength=len(values) + 1)[:-1] / len(codes)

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


def split_special(
    values: Floats, is_code: Callable[[float, Floats], bool]
) -> tuple[list[float], Floats]:
    """Separate a column's special values from its amounts.

    A few values at one end are special if they repeat and lie far from the rest. Values that look
    like codes need only lie far, or else repeat and stand out by a gap or by their number.

    Args:
        values: The column's numbers, or the ordinals of its dates.
        is_code: Tells whether a value looks like a code, given the other distinct values.

    Returns:
        The special values in rising order, and the column's other numbers.
    """
    distinct, counts = np.unique(values, return_counts=True)
    for _ in ("highest", "lowest"):
        for size in range(min(_MAX_SPECIAL, len(distinct) - 2), 0, -1):
            rest, end = distinct[:-size], distinct[-size:]
            gap, repeats = abs(end[0] - rest[-1]), counts[-size:].min() >= _MIN_REPEATS
            are_codes = all(is_code(value, rest) for value in end)
            is_far = gap > (np.ptp(rest) if are_codes else max(_FAR * np.ptp(rest), np.ptp(end)))
            stands_out = gap > 1 or counts[-1] > max(counts.mean() / 2, RARE * len(values))
            if (is_far and (repeats or are_codes)) or (are_codes and repeats and stands_out):
                distinct, counts = rest, counts[:-size]
                break
        distinct, counts = distinct[::-1], counts[::-1]
    is_amount = np.isin(values, distinct)
    return np.unique(values[~is_amount]).tolist(), values[is_amount]


def _is_numeric_code(value: float, rest: Floats) -> bool:
    """Return whether a value is 99 or the like above all amounts, or -9 below amounts from 0."""
    if value < 0:
        is_on_a_scale = -value <= _MAX_SPECIAL and len(rest) <= -2 * value  # As in -2 to 2.
        return value % 1 == 0 and rest.min() >= 0 and not is_on_a_scale
    return value > rest.max() + 1 and bool(_LIKE_A_CODE.fullmatch(f"{value:.15g}".replace(".", "")))
