"""Carries a built-in model's weights over to a table whose blanks have indicators."""

import numpy as np

from flower_raco.arrays import Arrays
from flower_raco.data.schema import PIECES, Schema

_FIRST_LAYERS = "weight", "1.weight"
"""What a linear model and the MLP call the weights that they apply to a row's features."""


def with_indicators(state: Arrays, schema: Schema) -> Arrays:
    """Give a model that lacks the schema's indicators weights for them, so that it predicts alike.

    Without an indicator, a blank sits at the middle of its bounds. There a number's own feature is
    0, and of a curve only the middle hat is 1.

    Args:
        state: The state dict of a linear model, an additive one or the MLP. It is returned as it is
            unless its first layer takes just the features other than the indicators.
        schema: The description of the table that the model is to read.
    """
    indicators = np.array(list(schema.indicators.values()), np.int64)
    others = np.delete(np.arange(schema.width - 1), indicators)
    for name in _FIRST_LAYERS:
        if name in state and state[name].shape[1:] == others.shape:
            weight = np.zeros((len(state[name]), schema.width - 1), state[name].dtype)
            weight[:, others] = state[name]
            if schema.additive:
                weight[:, indicators] = weight[:, indicators - 1 - PIECES // 2]
            return state | {name: weight}
    return state
