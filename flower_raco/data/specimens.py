"""From a class or a category back to a cell that is read as it, for made-up records."""

import math
from collections.abc import Sequence
from itertools import chain, count

from flower_raco.data.parsing import Matcher
from flower_raco.data.values import REST, Bands, Gathered, Value


def specimens(values: Sequence[Value]) -> list[Value]:
    """For each class or category, a value that a cell of it could hold."""
    if isinstance(values, Bands):
        first, *others = values.starts
        if first == -math.inf:
            above = min(others, default=math.inf)
            first = above - max(1, abs(above) / 10) if math.isfinite(above) else 0.0
        return [int(start) if start.is_integer() else start for start in (first, *others)]
    if isinstance(values, Gathered):
        firsts = (next((v for v in own if v != REST), None) for own in values.rules.values())
        return [_of_the_rest(values) if first is None else first for first in firsts]
    return list(values)


def _of_the_rest(values: Gathered) -> Value:
    """The name that takes the rest, or another word if that name is a listed value."""
    index_of = Matcher(values)
    words = chain([values[index_of.rest]], (f"other {number}" for number in count(1)))
    return next(word for word in words if index_of(str(word)) == index_of.rest)
