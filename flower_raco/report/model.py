"""A linear model's parameters, under the names that `torch.nn.Linear` gives them."""

import numpy as np

from flower_raco.arrays import Arrays, Floats
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError


def to_state_dict(parameters: Floats) -> Arrays:
    return {"weight": parameters[:, :-1].copy(), "bias": parameters[:, -1].copy()}


def from_state_dict(state: Arrays, schema: Schema, source: object) -> Floats:
    shapes = {"weight": (schema.outputs, schema.width - 1), "bias": (schema.outputs,)}
    if {name: array.shape for name, array in state.items()} != shapes:
        raise UserError(
            f"{source} must hold the weight and bias of a torch.nn.Linear("
            f"{schema.width - 1}, {schema.outputs}), as the job's columns and classes require"
        )
    parameters = np.column_stack([state["weight"], state["bias"]]).astype(np.float64)
    if not np.isfinite(parameters).all():
        raise UserError(f"{source} holds a weight that is not finite")
    return parameters
