"""Parsing one cell's text as a number with a unit, such as 63.7%, $1,200 or 2 days 04:30:00."""

import math
import re
import unicodedata
from collections.abc import Callable
from functools import partial

from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import NumberFormat

PERCENT = "%"
SECONDS_IN = {
    "seconds": 1,
    "minutes": 60,
    "hours": 3_600,
    "days": 86_400,
    "weeks": 604_800,
    "months": 2_629_800,
    "years": 31_557_600,
}
"""The length of each unit of time. A year has 365.25 days, and a month is a twelfth of a year."""
_ABBREVIATIONS = {
    "seconds": "s sec secs",
    "minutes": "m min mins",
    "hours": "h hr hrs",
    "days": "d",
    "weeks": "w wk wks",
    "months": "mo mos mon mons mth mths",
    "years": "y yr yrs",
}
TIME_UNITS = {
    word: unit
    for unit, short in _ABBREVIATIONS.items()
    for word in (unit, unit[:-1], *short.split())
}
"""The unit of time that each word or abbreviation stands for."""
CLOCK = re.compile(r"([-+]?)(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?$")
"""Matches the sign, hours, minutes and any seconds at the end of a duration."""
_PART = re.compile(r"([-+]?[.,]?\d+(?:[.,]\d+)*) ?([a-z]+)\.?,? ?(?:and )?")
_MAX_LENGTH = 100
"""A longer cell is not a duration. This keeps parsing fast."""


class Percentage(float):
    """A fraction that a spreadsheet shows as a percentage."""


def number_parser(unit: str | None) -> Callable[[str, NumberFormat], float]:
    """Return a function from a cell's text and number format to its number, or to NaN.

    Args:
        unit: The unit that a cell may carry, or None for plain numbers. A cell without a unit is
            taken to be in this one. Only units of time are converted into each other.
    """
    if unit is None:
        return parsing.number
    return partial(_duration if unit.casefold() in TIME_UNITS else _with_symbol, unit)


def without_symbol(text: str, symbol: str) -> str:
    """Return a number's text without the symbol before or after its digits, as in -$5 or 72 kg.

    Args:
        text: The cell's text.
        symbol: A unit that is not one of time. Its letter case matters, as mg is not Mg.
    """
    text, symbol = (unicodedata.normalize("NFKC", each) for each in (text, symbol))
    before, found, after = (part.strip() for part in text.partition(symbol))
    if found and before + after == "-" and unicodedata.category(found[-1]) == "Sc":
        return "0"  # A spreadsheet's accounting format shows no money as "$ -".
    return text if before[-1:].isdigit() and after.strip(")-") else before + after


def _with_symbol(symbol: str, text: str, number_format: NumberFormat) -> float:
    """Return the number in a cell that may also hold `symbol`, or NaN if there is none."""
    plain = parsing.number(text, number_format)  # Or the unit "1" would turn 15 into 5.
    return parsing.number(without_symbol(text, symbol), number_format) if plain != plain else plain


def _duration(unit: str, text: str, number_format: NumberFormat) -> float:
    """Return a duration in `unit`, from text such as 1:30, 1h 30m, PT1H30M or 3 days 04:05:06."""
    plain = parsing.number(text, number_format)
    if not math.isnan(plain) or len(text) > _MAX_LENGTH:
        return plain
    text, unit = parsing.normalised_text(text), TIME_UNITS[unit.casefold()]
    # The sign of -1h 30m covers both parts. That of pandas's P-1DT23H covers only the days.
    sign_covers_all = text.startswith("-")
    if text.startswith(("p", "-p")):  # In ISO 8601, M means months before the T, and minutes after.
        days, _, time = text.replace("p", "", 1).partition("t")
        text = days.replace("m", "mo") + time.replace("m", "min")
    clock_seconds = []
    if clock := CLOCK.search(text):
        sign, first, second, third = clock.groups("0")
        size = 3_600 * int(first) + 60 * int(second) + float(third.replace(",", "."))
        size /= 60 if unit == "seconds" and clock[4] is None else 1  # There 3:45 is M:SS, not H:MM.
        text, clock_seconds = text[: clock.start()], [-size if sign == "-" else size]
    parts, meanings = _PART.findall(text), TIME_UNITS
    found = {meanings.get(word) for _, word in parts}
    if _PART.sub("", text) or None in found or not (parts or clock_seconds):
        return math.nan
    if {"months", "years"} & {unit, *found} and not {"months", "hours"} & found:
        meanings = meanings | {"m": "months"}  # As in the age 1y 6m.
    sizes = [parsing.number(size, number_format) * SECONDS_IN[meanings[w]] for size, w in parts]
    # No such sign covers a clock: Python's -1 day, 23:00:00 is an hour before zero.
    total = (-sum(map(abs, sizes)) if sign_covers_all else sum(sizes)) + sum(clock_seconds)
    return float(f"{total / SECONDS_IN[unit]:.15g}")  # Or 0.7 days might not come back as 0.7.
