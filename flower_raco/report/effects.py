"""What a linear or additive model has learnt: each column's effect, in the column's own units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import singledispatch

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.families import LinearFamily, ModelFamily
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


GetParameters = Callable[[], Floats]
"""Gives a model's parameters. It is called only if they are needed, as it may run a user's code."""


@singledispatch
def effects_of(
    family: ModelFamily, schema: Schema, parameters: GetParameters
) -> list[Effect] | None:
    """Work out each column's effect. A family whose columns act separately registers its own way.

    Args:
        family: The model's family.
        schema: The description of the table that the model reads.
        parameters: Gives the model's parameters.

    Returns:
        The effect of each number, date and category, or None if the family has no such effects.
    """
    return None


@effects_of.register
def _linear_effects(
    family: LinearFamily, schema: Schema, parameters: GetParameters
) -> list[Effect]:
    return list(_effects_of_coefficients(schema, parameters()))


def _effects_of_coefficients(schema: Schema, parameters: Floats) -> Iterator[Effect]:
    # With several classes, only the differences between their logits matter.
    weights = parameters - parameters.mean(axis=0) if len(parameters) > 1 else parameters
    curves, indicators = set(schema.curves), schema.indicators
    for name, slot in schema.feature_slices.items():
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


def effects_table(family: ModelFamily, schema: Schema, parameters: GetParameters) -> pd.DataFrame:
    """The effects as rows of `column`, `value` and `effect`, and with more classes `class`."""
    effects = effects_of(family, schema, parameters)
    if effects is None:
        raise UserError("in a network the columns act together, so none has its own effect")
    classes = schema.classes if schema.outputs > 1 else [None]
    rows = [
        (effect.name, value, of, amount)
        for effect in effects
        for of, amounts in zip(classes, effect.amounts, strict=True)
        for value, amount in zip(effect.values, amounts, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["column", "value", "class", "effect"], dtype=object)
    table = table.astype({"column": str, "effect": float})
    return table if schema.outputs > 1 else table.drop(columns="class")
