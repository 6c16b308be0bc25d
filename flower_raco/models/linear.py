"""The linear model. Its parameters are a matrix whose last column is the bias."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flower_raco import exact
from flower_raco.arrays import Arrays, Floats, Placed
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.gradients.clipping import Forward
from flower_raco.gradients.linear import Features, Inputs
from flower_raco.models.model import Model, require_finite

if TYPE_CHECKING:
    import torch

    from flower_raco.models.device import Device


class Linear(Model):
    """A linear model whose matrix products are exact, so each record's logits are its own."""

    def __init__(self, schema: Schema, device: "Device | None" = None) -> None:
        """Without a device, the model computes with NumPy."""
        self._shape, self._device = (schema.outputs, schema.width), device
        self.outputs = schema.outputs

    def initial(self) -> Floats:
        return np.zeros(self._shape)

    def state(self, parameters: Floats) -> Arrays:
        return {"weight": parameters[:, :-1].copy(), "bias": parameters[:, -1].copy()}

    def adopt(self, state: Arrays, source: object) -> Floats:
        outputs, features = self._shape[0], self._shape[1] - 1
        shapes = {"weight": (outputs, features), "bias": (outputs,)}
        if {name: array.shape for name, array in state.items()} != shapes:
            raise UserError(
                f"{source} must hold the weight and bias of a torch.nn.Linear("
                f"{features}, {outputs}), as the job's columns and classes require"
            )
        parameters = np.column_stack([state["weight"], state["bias"]]).astype(np.float64)
        return require_finite(parameters, source)

    def module(self, parameters: Floats) -> "torch.nn.Module":
        import torch

        layer = torch.nn.Linear(self._shape[1] - 1, self._shape[0])
        layer.load_state_dict({k: torch.from_numpy(v) for k, v in self.state(parameters).items()})
        return layer.eval()

    def place(self, array: NDArray[Any]) -> Placed:
        return self._device.place(array) if self._device else array

    def hold(self, inputs: NDArray[Any]) -> Features:
        """Round the inputs so that products with them are exact, and place them.

        They are rounded where they lie, since a site's table may fill half its memory.
        """
        values = np.require(inputs, np.float64, ["C_CONTIGUOUS", "WRITEABLE"])
        for rows in self.micro_batches(len(values)):
            exact.round_features(values[rows])
        return Features(self.place(values))

    @contextmanager
    def set_to(self, parameters: Floats, seed: int = 0) -> Iterator[None]:
        self._parameters = self.place(exact.coefficients(parameters))
        yield

    def forward(self, inputs: Inputs, basis: Floats | None = None) -> Forward:
        rounded = None if basis is None else self.place(exact.coefficients(basis.T).T)
        return inputs.forward(self._parameters, rounded)

    def logits(self, parameters: Floats, inputs: NDArray[Any]) -> Floats:
        """The logits for a finished model's user, from unrounded features and parameters."""
        return np.ascontiguousarray(np.vecdot(inputs[:, None], parameters).T)
