"""Guess what kind of column a table's column is, and draft its entry in a job file.

This reads private data directly, so nothing here is covered by the privacy guarantee.
"""

import math
import re
from calendar import monthrange
from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.records import encoding
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import ImageColumn, TextColumn
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.inspection import numbers
from flower_raco.inspection.codes import count_items
from flower_raco.inspection.findings import MANY, RARE, days_of, filled_among
from flower_raco.inspection.numbers import mixes_clock_formats
from flower_raco.inspection.special import split_special
from flower_raco.tools.profile import FEW_VALUES, Profile

IDENTIFIER = "an identifier"
"""The reason that is given for leaving out a column of ids, names or addresses."""
_CONSTANT = "constant or nearly constant"
PROPOSED_ENCODERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "facebook/dinov2-small",
}
"""The pretrained encoders that `init` suggests. Both are small and have open licences."""
_MIN_SENTENCE_WORDS = 4
"""The fewest words in a text that counts as a sentence."""
_MAX_NAME_WORDS = 7
"""The most words in a name. A longer text counts as a sentence even without punctuation."""
_SKEW = 8
"""A quantity gets a log scale if its upper bound is more than this multiple of its median."""
_QUARTER = 92
"""A date column that spans fewer days than this gets bounds of whole months, not whole years."""
_CENTURY = 90
"""Years of two digits that seem to span more than this have wrapped around, as 68 means 2068."""
_MAX_DIPS = 0.03
"""Integers count as ordered if this share of the rows would fill every dip in their bar chart."""
_MIN_PEAK = 3
"""The commonest of some ordered integers is at least this many times as common as the rarest."""
_CODE_LENGTHS = 3, 1
"""The prefixes by which codes are gathered: an ICD category if it is common, or else a chapter."""
_SEPARATORS = ";", "|", ",", "\n"
"""The separators that are tried for a list. A plus or a slash is too often part of a value."""

_HOLDS_NAMES = re.compile(r"name|nombre|\b(nom|naam|address|e-?mail)\b|(author|doctor|contact)s?$")
"""Matches the name of a column whose text is probably names or addresses."""
_ORDERED = re.compile(
    r"\b(n|num|number|count|times|grade|level|stage|score|rating|rank|scale|age|years?|days|months)\b"
)
"""Matches the name of a count or a grade."""
_UNORDERED = re.compile(
    r"\b(type|status|category|race|ethnicity|marital|marriage|occupation|industry"
    r"|country|region|state|county|site|branch|ward)$"
)
"""Matches the name of a column whose integers are labels without an order."""
_PUNCTUATED = re.compile(r"[.!?\u061f]\W*$|\u3002")
"""Matches the punctuation that ends a sentence."""
_NO_LIST = re.compile(r"[.!?]$|^\W*\d{1,3}(,\d{3})+(\.\d+)?\D*$")
"""Matches a text whose commas separate no values: a sentence, or an amount such as 1,234."""
_QUOTED_LIST = re.compile(r"""\[["'].*["']\]""", re.DOTALL)
"""Matches a list of texts as a data frame or a Parquet file holds it."""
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


def guess_column(profile: Profile) -> dict[str, Any]:
    """Return a column's entry in `[data.columns]`, from the last of `DRAFTS` that applies.

    Args:
        profile: The column.

    Raises:
        Unusable: If the column should be left out of the job.
    """
    if not profile.counts:
        raise Unusable("empty")
    if profile.is_named_as_an_identifier:
        raise Unusable(IDENTIFIER)
    entry = next(filter(None, (draft(profile) for draft in reversed(DRAFTS.values()))))
    return {key: value for key, value in entry.items() if value not in (None, [])}


def _why_unreadable(profile: Profile) -> str:
    """Return why a column that looks numeric cannot be read as numbers, and what to do."""
    texts = numbers.ambiguous_numbers(profile.bare, NumberFormat(","))
    if texts and profile.number_format == PLAIN:
        ways = "give --thousands , or --decimal ,"
        return f'numbers such as {texts[0]!r}, whose "," could separate thousands; {ways}'
    return "numbers with inconsistent units or separators; save them as plain numbers"


def _why_unusable(profile: Profile) -> str:
    """Return the reason for leaving out a column whose values are mostly rare."""
    if profile.numbers is None and profile.mostly(numbers.looks_numeric):
        return _why_unreadable(profile)
    if _holds_names(profile):
        return IDENTIFIER
    if profile.mostly(lambda text: " " in text):
        return "free text"
    return IDENTIFIER if len(profile.counts) > profile.counts.total() / 2 else "only rare values"


def _holds_names(profile: Profile) -> bool:
    """Return whether a column's name or its texts suggest names or addresses."""
    return bool(_HOLDS_NAMES.search(profile.name)) or profile.mostly(_is_a_name)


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


def round_bounds(values: Floats) -> tuple[float, float]:
    """Return round bounds that enclose all but the most extreme of some numbers.

    Args:
        values: The numbers.

    Raises:
        Unusable: If nearly all of them are the same.
    """
    low, high = _bulk(values)
    digits = math.ceil(-math.log10((high - low) / 4)) if high - low > 1e-300 else 0
    digits = digits if (values % 1).any() else min(digits, 0)
    step = 10.0**-digits
    ends = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    return round(ends[0], digits), round(ends[1], digits)


def _bulk(values: Floats) -> tuple[float, float]:
    """Return the range of the values, without the rare ones at each end.

    Raises:
        Unusable: If only one value is left.
    """
    low = np.quantile(values, RARE, method="higher")
    high = np.quantile(values, 1 - RARE, method="lower")
    if low >= high:
        raise Unusable(_CONSTANT)
    return low, high


def _are_ordered(profile: Profile, amounts: Floats) -> bool:
    """Return whether numbers are amounts, counts or grades, and not labels without an order.

    If the column's name does not tell, a few integers are ordered if their bar chart has one peak,
    or tails off.
    """
    distinct, counts = np.unique(amounts, return_counts=True)
    if len(distinct) == 1 or profile.is_named_as_codes or profile.holds_codes:
        return False
    if profile.unit or (amounts % 1).any():
        return True
    if _UNORDERED.search(profile.name) and not _ORDERED.search(profile.name):
        return profile.is_mostly_rare
    if len(distinct) == 2 or _ORDERED.search(profile.name):
        return len(distinct) > 2
    if len(distinct) > min(FEW_VALUES, len(amounts) / 5):
        return True
    filled = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    has_one_peak = (filled - counts).sum() < _MAX_DIPS * len(amounts) + len(amounts) ** 0.5
    is_rare = counts < profile.least  # As categories, these values would count as empty.
    tails_off = is_rare[-2:].all() or counts[is_rare].sum() > _MAX_DIPS * len(amounts)
    return bool(tails_off or (has_one_peak and counts.max() >= _MIN_PEAK * counts.min()))


def _draft_number(profile: Profile) -> dict[str, Any] | None:
    """Draft a range for a numeric column, on a log scale if the numbers are large and skewed."""
    if profile.numbers is None:
        return None
    special, values = profile.amounts
    if not _are_ordered(profile, values):
        return None
    if _are_serial(values) and not profile.unit:
        raise Unusable(IDENTIFIER)
    if mixes_clock_formats(profile.cells):
        raise Unusable(numbers.MIXED_CLOCKS)
    is_unread = np.isnan(encoding.numbers(profile.cells, profile.number_format, profile.unit))
    unreadable = profile.bare[filled_among(profile.cells, is_unread)]
    if numbers.formats_that_parse(unreadable, least=2):
        raise Unusable(_why_unreadable(profile))
    (low, high), (decile, median) = round_bounds(values), np.quantile(values, [0.1, 0.5])
    entry = {"min": low, "max": high, "unit": profile.unit, "special": special}
    if decile < 0 or high < 100 or high <= _SKEW * median:
        return entry
    least = np.quantile(values, RARE)
    low = 10.0 ** math.floor(math.log10(least)) if least >= 1 else 0.0
    return entry | {"min": low, "scale": "log"}


def _draft_category(profile: Profile) -> dict[str, Any]:
    """List the common values of a column, or gather its codes by their first characters."""
    if len(gathered := _gathered(profile)) > 1:
        return {"categories": gathered}
    if profile.is_mostly_rare:
        raise Unusable(_why_unusable(profile))
    categories = profile.categories()
    if profile.share_of(categories).max() > 1 - RARE:
        raise Unusable(_CONSTANT)
    return {"categories": categories}


def _gathered(profile: Profile) -> dict[str, Any]:
    """Gather many codes by three characters where that is common enough, and the others by one.

    The result is empty for any other column.
    """
    are_many = FEW_VALUES < len(profile.counts) < profile.counts.total() / 2
    if not (are_many and profile.holds_codes and profile.mostly(re.compile(r"\d").search)):
        return {}
    codes = pd.Series(profile.counts).rename(lambda text: re.split("[.,]", text.upper())[0])
    # As a number, the code 038 loses its zero, and "3*" would take it. A range of numbers does not.
    are_numbers, rules = not codes.index.str.fullmatch(r"\d{4,}").any(), {}
    codes = codes.rename(lambda code: code.zfill(3) if code.isdecimal() else code)
    for length in _CODE_LENGTHS:
        sizes = codes.groupby(codes.index.str[:length]).transform("sum")
        for head in sorted(set(sizes[sizes >= profile.least].index.str[:length])):
            rule: list[Any] = [f"{head}*"]
            if are_numbers and head.isdecimal() and int(head) < 100:
                ends = {"min": int(head.ljust(3, "0")), "max": int(head.ljust(3, "9"))}
                rule = [*rule, ends] if head[0] == "0" else [ends]
            rules[head.ljust(3, "x")] = rule
        codes = codes[sizes < profile.least]
    return rules


def _draft_list(profile: Profile) -> dict[str, Any] | None:
    """Draft a list for a column whose cells each combine a varying number of a few values."""
    if profile.numbers is not None or profile.mostly(_NO_LIST.search):
        return None
    for separator in _SEPARATORS:
        items, counts = count_items(profile.counts, separator), list(profile.counts.values())
        lengths = np.repeat([len(parsing.list_items(t, separator)) for t in profile.counts], counts)
        # If nearly all cells have as many commas, they are names such as "Smith, Tom".
        share = np.bincount(lengths)[2:].max(initial=0) / len(lengths)
        is_varied = (
            share > 0 and (share < 1 - MANY or separator != ",") and len(items) < len(counts)
        )
        if not items or not (is_varied or profile.mostly(_QUOTED_LIST.fullmatch)):
            continue
        listed = Profile(pd.Series(list(items.elements()), name=profile.cells.name))
        values = _gathered(listed) or listed.categories(profile.least)
        if isinstance(values, dict) or listed.share_of(values).sum() >= 1 - MANY:
            at_most = int(np.clip(np.quantile(lengths, 1 - RARE, method="higher"), 1, len(values)))
            return {"any_of": values, "separator": separator, "at_most": at_most}
    return None


def _draft_date(profile: Profile) -> dict[str, Any] | None:
    """Draft a range of whole years, or of whole months, for a column of dates."""
    formats = profile.date_formats
    if not formats:
        return None
    if not {*profile.date_format, parsing.ISO} & set(formats):
        raise Unusable(f"dates; give --date-format {' or '.join(formats)}")
    days = days_of(profile.cells, profile.date_format)
    special, days = split_special(days[days > 0], are_days=True)
    first, last = (date.fromordinal(int(end)) for end in _bulk(days))
    if all("%y" in each for each in formats) and last.year - first.year > _CENTURY:
        raise Unusable("dates whose century is unclear; save them with four digits for the year")
    ends = date(first.year, 1, 1), date(last.year, 12, 31)
    if (last - first).days < _QUARTER:
        ends = first.replace(day=1), last.replace(day=monthrange(last.year, last.month)[1])
    return {"min": ends[0], "max": ends[1], "special": [date.fromordinal(int(d)) for d in special]}


def _draft_text(profile: Profile) -> None:
    """Leave a column of free text out of the job, and suggest a pretrained encoder for it.

    The suggestion is only a comment in the job file, as using the encoder would download a model.
    """
    is_text = profile.mostly(_is_a_sentence) and not _holds_names(profile)
    if is_text and profile.is_mostly_rare:
        raise Unusable(TextColumn.expected, proposal={"text": PROPOSED_ENCODERS["text"]})


def _draft_image(profile: Profile) -> None:
    """Leave a column of image paths out of the job, and suggest a pretrained encoder for it.

    The suggestion is only a comment in the job file, as using the encoder would download a model.
    """
    if profile.mostly(lambda text: _IMAGE_FILE.search(text) and "://" not in text):
        raise Unusable(ImageColumn.expected, proposal={"image": PROPOSED_ENCODERS["image"]})


DRAFTS: dict[str, Callable[[Profile], dict[str, Any] | None]] = {
    "category": _draft_category,
    "number": _draft_number,
    "text": _draft_text,
    "list": _draft_list,
    "date": _draft_date,
    "image": _draft_image,
}
"""For each kind of column, the function that drafts its entry in `[data.columns]`.

A function returns None for a column of another kind, and raises `Unusable` for one that should be
left out. The functions are tried from the last to the first, so add more specific kinds at the end.
"""
