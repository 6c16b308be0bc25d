"""The values that a job can declare: classes and categories, and the ends of a range."""

import math
import re
from collections import Counter
from datetime import date
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator


def _text_or_number(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and not value.strip():
        raise ValueError("cannot be empty; empty cells have a slot of their own")
    if not isinstance(value, str | int | float) or value in (math.inf, -math.inf) or value != value:
        raise ValueError("must be text or a finite number")
    return value


Value = Annotated[str | int | float, BeforeValidator(_text_or_number)]


def _distinct(values: tuple[Value, ...]) -> tuple[Value, ...]:
    for counts in (Counter(values), Counter(str(value).strip() for value in values)):
        for value, count in counts.items():
            if count > 1:
                raise ValueError(f"{value!r} is listed twice")
    return values


def _number_or_date(value: Any) -> float | date:
    if isinstance(value, str | date) and re.match(r"\d{4}-\d\d-\d\d", str(value)):
        return date.fromisoformat(str(value)[:10])
    if type(value) is not bool and isinstance(value, int | float) and abs(value) < 1e308:
        return float(value)
    raise ValueError("must be a finite number, or a date such as 2020-12-31")


Values = Annotated[tuple[Value, ...], AfterValidator(_distinct)]
End = Annotated[float | date, BeforeValidator(_number_or_date)]
