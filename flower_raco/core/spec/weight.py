"""The column that says how much each record counts, such as a survey's sampling weight."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, model_validator

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.settings import Name, Number, Settings


class Weight(Settings):
    """A job's `data.weight`: the column of weights, and the public bound on a weight."""

    column: Name
    """The column that holds each row's weight."""
    max: Annotated[Number, Field(ge=1e-9, le=1e12)]
    """The largest weight. A larger one is clamped to it."""

    @property
    def repeats(self) -> float:
        """How many repeats of a row a weight of `max` stands for. It is at least 1."""
        return max(self.max, 1.0)

    @model_validator(mode="before")
    @classmethod
    def _is_more_than_a_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError('needs a public bound too, as in { column = "w", max = 10 }')
        return given

    def scaled(self, given: Floats) -> Floats:
        """Return weights from 0 to 1: each is clamped to [0, `max`], and divided by `max`.

        No value raises an error, which would reveal its record.

        Args:
            given: The number in each cell. A weight that is not a finite number becomes 0.
        """
        clamped: Floats = np.where(np.isfinite(given), given, 0.0).clip(0, self.max)
        return clamped / self.max
