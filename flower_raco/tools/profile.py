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
from flower_raco.inspection.special import split_special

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
_MIN_LETTERED = 3
"""The fewest different codes such as V57 that show a column's numbers to be diagnoses too."""
_MAX_ANSWERS = 3
"""A column such as "doctor" with at most this many values holds answers, and not names."""

_PERSON_WORD = (
    "patient|person|customer|cust|client|member|subject|user|employee|student|participant"
)
_ID_WORD = "id|nbr|no|nr|num|number|key|ref|code|#"
_PERSON_ID = re.compile(rf"^({_PERSON_WORD}) ?({_ID_WORD})?$|\b(ssn|mrn)\b")
"""Matches the name of a column that identifies people, such as "patient nbr"."""
_ROW_ID = re.compile(r"\b(u?uid|guid|index|unnamed|rownames|phone)\b|^id$|#$")
"""Matches the name of a column that is an identifier whatever it holds."""
_OTHER_ID = re.compile(r"(.\b(nbr|no|nr|number|key|ref)\.?|nummer|^id(no|num))$")
"""Matches a name such as "order no", which is an identifier if its values seldom repeat."""
_PERSONAL_NAME = re.compile(
    rf"\b(first|last|given|family|middle|full|sur|fore|maiden|nick|vor|nach|f|l|{_PERSON_WORD})"
    r"('?s)? ?name$|^(name|nom|pr[eé]nom)$|\b(e-?mail|doctor|physician)$"
)
"""Matches the name of a column of people's names, such as "first name"."""
_CODES = re.compile(
    r"^(?!(n|num|number|age)\b|.* (at|since|to|from|of|per|by) )"
    r"(.*(code|\b(diag(nos[ie]s)?|dx|icd|cpt|drg))|(\w+ )?(zip|postal|plz))[ \d]*(cm)?$"
)
"""Matches the name of a column of diagnoses, postcodes or other codes, which are not amounts."""
_ICD_CODE = re.compile(r"([A-Z]\d\d|\d{1,3})(\.?\d{1,4}[A-Z]?)?")
"""Matches a code of ICD-9 or ICD-10, such as 250.01, V57 or I251."""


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

    @property
    def bare(self) -> pd.Series:
        """The cells without their `unit`."""
        return numbers.without_unit(self.cells, self.unit)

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
        return split_special(self.numbers)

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
        have_letters = len(initials) > 1 and len(codes) - initials[""] >= _MIN_LETTERED
        return bool(_CODES.search(self.name)) or (
            have_letters and 2 * len(codes) > len(self.counts)
        )

    @property
    def is_named_as_an_identifier(self) -> bool:
        """Whether the column's name, together with its number of values, marks an identifier."""
        if _PERSONAL_NAME.search(self.name) and self.numbers is None:
            return self.name.endswith("name") or len(self.counts) > _MAX_ANSWERS
        if len(self.counts) <= FEW_VALUES:  # A "student" or a "subject" may be a category.
            return (
                self.is_named_as_person_id and " " in self.name and len(self.counts) > _MAX_ANSWERS
            )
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
        cells = self.cells
        if cells.dtype == object or "list" in str(cells.dtype):
            cells = encoding.with_plain_lists(cells)
        return Counter(parse_cells(cells, lambda text, _: text.strip(), self.number_format))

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
