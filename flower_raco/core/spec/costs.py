"""The matrix of misclassification costs, as a job and a plan hold it."""

from typing import Annotated

from pydantic import AfterValidator, Field

from flower_raco.core.base.settings import Number

MAX_COSTED_CLASSES = 50
"""The most classes that a job with costs may have. A site's work grows with their square."""
MAX_COST_RATIO = 1e6
"""The most that one mistake may cost as a multiple of another, unless that other is free.

No table has enough rows to show probabilities that would decide between costs further apart.
"""
_MIN_REGRET = 1e-12
"""The least that a mistake may cost, unless it is free. A site flushes tiny numbers to zero."""

Cost = Annotated[Number, Field(ge=-1e12, le=1e12)]


def _usable(matrix: tuple[tuple[float, ...], ...]) -> tuple[tuple[float, ...], ...]:
    """Check that a matrix is square, and that the correct prediction is each label's cheapest."""
    if any(len(row) != len(matrix) for row in matrix):
        raise ValueError("must have a row for each label, and in it a cost for each prediction")
    regrets = []
    for index, row in enumerate(matrix):
        if min(row) < row[index]:
            raise ValueError(f"in row {index + 1}, a mistake costs less than the right prediction")
        if max(row) == row[index]:
            raise ValueError(f"in row {index + 1}, no mistake costs more than the right prediction")
        regrets += [cost - row[index] for cost in row if cost > row[index]]
    if regrets and min(regrets) < _MIN_REGRET:
        raise ValueError(f"a mistake that is not free must cost at least {_MIN_REGRET:g}")
    if regrets and max(regrets) > MAX_COST_RATIO * min(regrets):
        raise ValueError(f"one mistake may cost at most {MAX_COST_RATIO:,.0f} times another")
    return matrix


_Row = Annotated[tuple[Cost, ...], Field(max_length=MAX_COSTED_CLASSES)]
Matrix = Annotated[tuple[_Row, ...], Field(max_length=MAX_COSTED_CLASSES), AfterValidator(_usable)]
"""The cost of each prediction (column) for each label (row), both in the order of the classes."""
