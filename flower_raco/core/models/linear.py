"""The linear model. Its parameters are a matrix with a row for each logit, and the bias last."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Arrays, DeviceArray, Floats, Ints
from flower_raco.core.base.blocks import reuse_freed_memory
from flower_raco.core.base.errors import UserError
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.linear import Basis, LinearBatch, LinearInputs, MatrixBasis
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.models.model import Model, ParameterLayout, require_finite, require_size
from flower_raco.core.records.records import Encoded
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    import torch

    from flower_raco.core.base.device import Device


class Linear(Model):
    """A linear model with exact matrix products, so that no record affects another's logits.

    Args:
        schema: The description of the data, which gives the numbers of features and logits.
        device: Where to compute with torch. Without a device, the model uses only NumPy.

    Raises:
        UserError: If the model would have more than `MAX_PARAMETERS` parameters.
    """

    def __init__(self, schema: Schema, device: "Device | None" = None) -> None:
        self._shape = schema.outputs, schema.width
        self.outputs, self.device = schema.outputs, device
        require_size(math.prod(self._shape))
        self.basis = Basis()
        """The space in which gradients are clipped, as `using_parameters` last set it.

        It stays the same object until the whitening matrix changes.
        """
        self._whitening: Floats | None = None

    @property
    def biases(self) -> Ints:
        return np.arange(math.prod(self._shape)).reshape(self._shape)[:, -1]

    def layout(self, parameters: Floats) -> ParameterLayout:
        return ParameterLayout(self.biases, self._shape, is_untrained=not parameters.any())

    def coefficients(self, parameters: Floats) -> Floats:
        """Return the weight of each feature in each logit, as (outputs, features).

        Args:
            parameters: The model's parameters.
        """
        return parameters

    def with_coefficients(self, parameters: Floats, coefficients: Floats) -> Floats:
        """Return the parameters of a model that has the same features, and other coefficients.

        Args:
            parameters: The model's parameters.
            coefficients: The new weight of each feature in each logit.
        """
        return coefficients

    def interactions_in(self, parameters: Floats) -> Interactions | None:
        """Return the interactions that the parameters define, or None unless the model has any.

        Args:
            parameters: The model's parameters.
        """
        return None

    def features(self, parameters: Floats, inputs: Encoded) -> CompactRows:
        """Return the features that the coefficients multiply.

        Args:
            parameters: The model's parameters.
            inputs: A table's encoded rows.
        """
        assert isinstance(inputs, CompactRows)
        return inputs

    def value_dependent_operations(self) -> list[str]:
        return []

    def initial(self) -> Floats:
        return np.zeros(self._shape)

    def state(self, parameters: Floats) -> Arrays:
        coefficients = self.coefficients(parameters)
        return {"weight": coefficients[:, :-1].copy(), "bias": coefficients[:, -1].copy()}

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
        state = self.state(parameters)
        layer.load_state_dict({name: torch.from_numpy(state[name]) for name in ("weight", "bias")})
        return layer.eval()

    def place(self, array: NDArray[Any]) -> DeviceArray:
        return self.device.place(array) if self.device else array

    def place_inputs(self, inputs: Encoded) -> LinearInputs:
        """Round the inputs so that products with them are exact, and move them to the device.

        They are rounded in place, because a site's table may fill half of its memory.
        """
        assert isinstance(inputs, CompactRows)
        reuse_freed_memory()
        rows = inputs.mapped(lambda values: np.require(values, np.float64, ["C", "WRITEABLE"]))
        for values in (rows.numbers.reshape(-1), rows.values.reshape(-1)):
            for chunk in self.micro_batches(len(values)):
                exact.round_features(values[chunk])
        return LinearInputs(rows.placed(lambda array: self.place(np.ascontiguousarray(array))))

    @contextmanager
    def using_parameters(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> Iterator[None]:
        self._parameters = self.place(exact.coefficients(self.coefficients(parameters)))
        has_none = basis is None and self._whitening is None
        # NumPy compares None as an object, which equals no matrix.
        if not (has_none or np.array_equal(basis, self._whitening)):  # type: ignore[arg-type]
            self.basis = Basis() if basis is None else MatrixBasis(basis, self.place)
            self._whitening = None if basis is None else basis.copy()
        yield

    def forward(self, inputs: LinearBatch) -> Forward:
        return inputs.forward(self._parameters, self.basis)

    def finished(self, total: Ints) -> Ints:
        return self.basis.apply_matrix(total)

    def logits(self, parameters: Floats, inputs: Encoded) -> Floats:
        """Compute a trained model's logits from the unrounded features and parameters."""
        rows, weights = self.features(parameters, inputs), self.coefficients(parameters)
        of_numbers = np.vecdot(rows.numbers[:, None], weights[:, rows.numbers_at])
        logits: Floats = rows.add_entries(np.ascontiguousarray(of_numbers.T), weights)
        return logits
