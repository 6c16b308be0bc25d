"""The interface that sites, the coordinator and finished runs use for every kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flower_raco.core.base.arrays import Arrays, DeviceArray, Floats, Ints, on_host
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Count, Settings
from flower_raco.core.gradients import loss
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.decisions import CostMatrix, decision_logits
from flower_raco.core.records.records import Encoded

if TYPE_CHECKING:
    from torch import nn


MAX_PARAMETERS = 30_000_000
"""The most trained parameters that a model may have. Frozen ones do not count."""
_MICRO_BATCH = 2**16
"""The default micro-batch: enough to hide Python's overhead, and well below `exact.MAX_TERMS`."""
_MAX_LOGITS = 2**20
"""The most logits in a micro-batch, so that an array of them stays at 8 MB with many classes."""


class NetworkSignature(Settings):
    """Identifies a network by its size and a hash, in the plan that the coordinator sends to sites.

    It names nothing that a site could build or import.
    """

    size: Annotated[Count, Field(le=MAX_PARAMETERS)]
    """The number of trained parameters."""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The SHA-256 of the names and shapes of all parameters and buffers, and the frozen values."""


class ParameterLayout(NamedTuple):
    """What a training algorithm needs to know about its initial parameters."""

    biases: Ints = np.zeros(0, np.int64)
    """The indices of the logits' biases in the flat parameters. See `Model.biases`."""
    first_layer: tuple[int, int] | None = None
    """The shape of the first layer's weights, if they come first and have a column per feature."""
    is_untrained: bool = False
    """Whether the parameters are freshly initialised, and not pretrained or from an earlier run."""


class Predictor(ABC):
    """A model that can make predictions, which is all that an evaluation needs.

    In every method, `parameters` is one array of all the trained parameters. The parameters that
    the coordinator sends each round, and the gradients, have their entries in the same order.
    """

    outputs: int
    """The number of logits for each record. A binary model may have just one."""

    @property
    def micro_batch(self) -> int:
        """The number of records that go through the model at once."""
        return min(_MICRO_BATCH, _MAX_LOGITS // self.outputs)

    @property
    def signature(self) -> NetworkSignature | None:
        """The size and hash by which sites recognise a network, or None for a linear model.

        A linear model needs none, because the description of the data determines it.
        """
        return None

    def prepare(self) -> None:  # noqa: B027
        """Do now any setup that could fail, so that it cannot fail in the middle of a round."""

    @abstractmethod
    def value_dependent_operations(self) -> list[str]:
        """List the operations whose success or output shape can depend on a record's values.

        The answer depends only on the model and the schema, and never on a record.

        Returns:
            A description of each operation. The list is empty only if training and predicting are
            known to have none, for any values of the trained parameters.
        """

    @abstractmethod
    def initial(self) -> Floats:
        """Return the parameters with which the model was built."""

    @abstractmethod
    def state(self, parameters: Floats) -> Arrays:
        """Return the state dict that the model has as a torch module, as NumPy arrays.

        Args:
            parameters: The values of the trained parameters.
        """

    @abstractmethod
    def adopt(self, state: Arrays, source: object) -> Floats:
        """Load a state dict. The model keeps its frozen weights and buffers from now on.

        Args:
            state: The state dict, as NumPy arrays.
            source: Where the state came from, for error messages.

        Returns:
            The values of the trained parameters in the state.

        Raises:
            UserError: If the state does not fit the model, or a trained value is not finite.
        """

    @abstractmethod
    def module(self, parameters: Floats) -> "nn.Module":
        """Return the model as a new, plain torch module, on the CPU and in eval mode.

        Args:
            parameters: The values of the trained parameters.
        """

    @abstractmethod
    def place(self, array: NDArray[Any]) -> DeviceArray:
        """Return an array on the device where the model computes.

        Args:
            array: The array to move. On a CPU it is returned as it is.
        """

    @abstractmethod
    def place_inputs(self, inputs: Encoded) -> DeviceArray:
        """Convert encoded inputs to the form that the model computes with, on its device.

        Args:
            inputs: The inputs of any number of records. They may be rounded in place.

        Returns:
            An object that can be sliced, or passed to `select_batch`, to get a micro-batch.
        """

    def select_batch(self, held: DeviceArray, rows: DeviceArray) -> DeviceArray:
        """Return a micro-batch of inputs for `predict` or `forward`.

        Args:
            held: The result of `place_inputs`.
            rows: The records to select, as an array of indices or a slice.
        """
        return held[rows]

    @abstractmethod
    def using_parameters(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager within which `predict` and `forward` use these parameters.

        Args:
            parameters: The values of the trained parameters.
            seed: The seed for dropout and any other random numbers in the model.
            basis: A whitening matrix. A linear model's gradients are then computed from each
                record's features times this matrix.
        """

    @abstractmethod
    def predict(self, inputs: DeviceArray) -> DeviceArray:
        """Compute logits in eval mode, as a trained model does. Use within `using_parameters`.

        Args:
            inputs: One micro-batch, from `select_batch`.

        Returns:
            The logits, with shape (outputs, records).
        """

    def decisions(self, inputs: DeviceArray, logits: DeviceArray) -> DeviceArray:
        """Return the index of each record's predicted class. By default it has the highest logit.

        Args:
            inputs: One micro-batch, from `select_batch`.
            logits: The decision logits of that micro-batch, as `decision_logits` gives them.
        """
        return loss.predictions(logits)

    def micro_batches(self, count: int) -> Iterator[slice]:
        """Return the slices that split some records into micro-batches.

        Args:
            count: The number of records.
        """
        size = self.micro_batch
        return (slice(start, start + size) for start in range(0, count, size))

    def logits(self, parameters: Floats, inputs: Encoded) -> Floats:
        """Compute the logits of any number of records, for the user of a trained model.

        Args:
            parameters: The values of the trained parameters.
            inputs: The records' encoded inputs.

        Returns:
            The logits, with shape (outputs, records).
        """
        return self._site_logits(parameters, inputs)

    def predictions(self, parameters: Floats, inputs: Encoded, costs: CostMatrix = ()) -> Ints:
        """Predict each record's class exactly as a site would, from that record alone.

        As at a site, the records are shuffled, so that no record decides another record's position
        in a batch.

        Args:
            parameters: The values of the trained parameters.
            inputs: The records' encoded inputs.
            costs: The costs that the model was trained for, if any.

        Returns:
            The index of each record's predicted class, in the order of `inputs`.
        """
        order = np.random.default_rng().permutation(len(inputs))
        predicted = np.zeros(len(inputs), int)
        for rows in (order[batch] for batch in self.micro_batches(len(order))):
            logits = self._site_logits(parameters, inputs[rows])
            predicted[rows] = loss.predictions(decision_logits(logits, costs))
        return predicted

    def _site_logits(self, parameters: Floats, inputs: Encoded) -> Floats:
        """Compute logits with the same rounding and batching as a site."""
        held = self.place_inputs(inputs)
        with self.using_parameters(parameters):
            parts = [on_host(self.predict(held[rows])) for rows in self.micro_batches(len(inputs))]
        return np.hstack(parts) if parts else np.zeros((self.outputs, 0))


class Model(Predictor):
    """A predictor that also gives per-record gradients, and so can be trained."""

    @property
    def predicts_as_it_trains(self) -> bool:
        """Whether `forward` gives the same logits as `predict`. With dropout it does not."""
        return True

    @property
    @abstractmethod
    def biases(self) -> Ints:
        """The indices of the output biases in the flat parameters. Each adds to one class's logit.

        With two classes, only the second class's bias is listed. The array is empty if the model
        has no such biases.
        """

    @abstractmethod
    def layout(self, parameters: Floats) -> ParameterLayout:
        """Return the biases' indices, the first layer's shape, and whether the model is untrained.

        Args:
            parameters: The initial values of the trained parameters.
        """

    @abstractmethod
    def forward(self, inputs: DeviceArray) -> Forward:
        """Run the forward pass in training mode. Call this within `using_parameters`.

        Args:
            inputs: One micro-batch, from `select_batch`.

        Returns:
            The logits, and a function that gives the per-record gradients.
        """

    def finished(self, total: Ints) -> Ints:
        """Convert a sum over all micro-batches to its final form, by applying any whitening matrix.

        Args:
            total: The sum of the micro-batches' clipped gradients, or of their whitened rows.

        Returns:
            The sum in units of `exact.UNIT`, whitened by any matrix that the latest call of
            `using_parameters` was given.
        """
        return total

    def predict(self, inputs: DeviceArray) -> DeviceArray:
        return self.forward(inputs).logits


def require_size(trained: int) -> None:
    """Check that a model has something to train, and is not too large.

    Args:
        trained: The number of parameters that are not frozen.

    Raises:
        UserError: If the number is 0, or more than `MAX_PARAMETERS`.
    """
    if not 1 <= trained <= MAX_PARAMETERS:
        raise UserError(
            f"the model has {trained:,} parameters that are not frozen; it must have between 1 and "
            f"{MAX_PARAMETERS:,}"
        )


def require_finite(parameters: Floats, source: object) -> Floats:
    """Return the parameters unchanged, after checking that all are finite.

    Args:
        parameters: The values of the trained parameters.
        source: Where they came from, for the error message.

    Raises:
        UserError: If any value is infinite or NaN.
    """
    if not np.isfinite(parameters).all():
        raise UserError(f"{source} holds a weight that is not finite")
    return parameters
