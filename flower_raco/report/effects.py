"""What a linear or additive model has learnt: each column's effect, in the column's own units."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import Column, NumberColumn
from flower_raco.core.spec.schema import PIECES, Schema

_ENDS = np.linspace(-1, 1, PIECES + 1)
"""The features at which the pieces of a curve end."""
POINTS = np.linspace(-1, 1, 4 * PIECES + 1)
"""The features at which a number's effect is given. They include the ends of every piece."""


@dataclass(frozen=True, eq=False)
class Effect:
    """What a column adds to each of the model's outputs, at some of its values."""

    name: str
    column: Column
    values: list[object]
    """A number's values at the `POINTS`, or the categories. Then None stands for all other cells,
    unless the column is a number without an indicator."""
    amounts: Floats
    """The effects as (outputs, values): 0 at a number's middle, or in the categories' mean."""


def effects_of(schema: Schema, parameters: Floats) -> Iterator[Effect]:
    """The effect of each number, date and category. Only gaps between several classes count."""
    weights = parameters - parameters.mean(axis=0) if len(parameters) > 1 else parameters
    curves, indicators = set(schema.curves), schema.indicators
    for name, slot in schema.slots.items():
        column, own = schema.columns[name], weights[:, slot]
        if column.categories:
            centred = own - own[:, :-1].mean(axis=1, keepdims=True)
            yield Effect(name, column, [*column.categories, None], centred)
        elif isinstance(column, NumberColumn):
            amounts = own[:, :1] * POINTS
            if name in curves:
                amounts += [np.interp(POINTS, _ENDS, hats) for hats in own[:, 1 : PIECES + 2]]
            values, middle = column.decode(POINTS), amounts[:, [len(POINTS) // 2]]
            if name in indicators:
                values, amounts = [*values, None], np.hstack([amounts, own[:, -1:]])
            yield Effect(name, column, values, amounts - middle)


def effects_table(schema: Schema, parameters: Floats) -> pd.DataFrame:
    """The effects as rows of `column`, `value` and `effect`, and with more classes `class`."""
    classes = schema.classes if schema.outputs > 1 else [None]
    rows = [
        (effect.name, value, of, amount)
        for effect in effects_of(schema, parameters)
        for of, amounts in zip(classes, effect.amounts, strict=True)
        for value, amount in zip(effect.values, amounts, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["column", "value", "class", "effect"], dtype=object)
    table = table.astype({"column": str, "effect": float})
    return table if schema.outputs > 1 else table.drop(columns="class")
