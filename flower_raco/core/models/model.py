"""What a site, the server and a finished run need of a model, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flower_raco.core.base.arrays import Arrays, Floats, Ints, Placed, on_host
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Count, Settings
from flower_raco.core.gradients import loss
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.records.records import Encoded

if TYPE_CHECKING:
    from torch import nn


MAX_PARAMETERS = 30_000_000
_MICRO_BATCH = 2**16
"""The default micro-batch: enough to hide Python's overhead, and well below `exact.MAX_TERMS`."""
_LOGITS_AT_ONCE = 2**20
"""With many classes a micro-batch is smaller, so that an array of its logits stays at 8 MB."""


class NetworkSignature(Settings):
    """All that a plan says of a network. It names nothing that a site could build or import."""

    size: Annotated[Count, Field(le=MAX_PARAMETERS)]
    """How many parameters are trained."""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """A digest of the parameters' names and shapes, and of the values that are not trained."""


class ParameterLayout(NamedTuple):
    """What an algorithm is told of the parameters that it starts from."""

    biases: Ints = np.zeros(0, np.int64)
    """The places of the logits' biases: see `Model.biases`."""
    first_layer: tuple[int, int] | None = None
    """The shape of the matrix with which the parameters begin, if its columns read the features."""
    is_untrained: bool = False
    """Whether the parameters hold nothing that was learnt."""


class Predictor(ABC):
    """A model that can make predictions, which is all that evaluating it needs.

    `parameters` are the trained ones, as the one array that broadcasts and gradients hold.
    """

    outputs: int

    @property
    def micro_batch(self) -> int:
        """How many records go through the model at once."""
        return min(_MICRO_BATCH, _LOGITS_AT_ONCE // self.outputs)

    @property
    def signature(self) -> NetworkSignature | None:
        return None

    def prepare(self) -> None:  # noqa: B027
        """Do beforehand whatever could fail in a round."""

    @abstractmethod
    def value_dependent_operations(self) -> list[str]:
        """Describe the operations that a record's values could make fail, or size an array.

        The list is empty only if training and predicting are known to have none, whatever the
        trained parameters are. It follows from the model and the schema, and from no record.
        """

    @abstractmethod
    def initial(self) -> Floats: ...

    @abstractmethod
    def state(self, parameters: Floats) -> Arrays:
        """The state dict of the model as a torch module."""

    @abstractmethod
    def adopt(self, state: Arrays, source: object) -> Floats:
        """Take over a state dict's frozen values, and return its parameters."""

    @abstractmethod
    def module(self, parameters: Floats) -> "nn.Module":
        """A plain torch module of its own, on the CPU, ready to predict."""

    @abstractmethod
    def place(self, array: NDArray[Any]) -> Placed:
        """Move an array to where the model computes."""

    @abstractmethod
    def hold(self, inputs: Encoded) -> Placed:
        """Encoded inputs in the form that `forward` takes. Indexing picks records from it."""

    def picked(self, held: Placed, rows: Placed) -> Placed:
        """These records of the held ones."""
        return held[rows]

    @abstractmethod
    def set_to(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> AbstractContextManager[None]:
        """Set the parameters for the block's `forward` and `predict`.

        `seed` decides any dropout. A linear model's gradients are those of its rows times `basis`.
        """

    @abstractmethod
    def predict(self, inputs: Placed) -> Placed:
        """The logits of the model as it will be used."""

    def micro_batches(self, count: int) -> Iterator[slice]:
        size = self.micro_batch
        return (slice(at, at + size) for at in range(0, count, size))

    def logits(self, parameters: Floats, inputs: Encoded) -> Floats:
        """The logits for a finished model's user."""
        return self._site_logits(parameters, inputs)

    def predictions(self, parameters: Floats, inputs: Encoded) -> Ints:
        """Each record's predicted class, worked out as a site would: from that record alone.

        As at a site, the records go in a random order, so that none decides another's place.
        """
        order, found = np.random.default_rng().permutation(len(inputs)), np.zeros(len(inputs), int)
        for rows in (order[some] for some in self.micro_batches(len(order))):
            found[rows] = loss.predictions(self._site_logits(parameters, inputs[rows]))
        return found

    def _site_logits(self, parameters: Floats, inputs: Encoded) -> Floats:
        held = self.hold(inputs)
        with self.set_to(parameters):
            parts = [on_host(self.predict(held[rows])) for rows in self.micro_batches(len(inputs))]
        return np.hstack(parts) if parts else np.zeros((self.outputs, 0))


class Model(Predictor):
    """A predictor that also gives per-record gradients, and so can be trained."""

    @property
    def predicts_as_it_trains(self) -> bool:
        """False where dropout or the like makes a training pass differ from a prediction."""
        return True

    @property
    @abstractmethod
    def biases(self) -> Ints:
        """The flat places of the parameters that each add to one class's logit alone.

        Of two classes only the second has one here. A model without such parameters has none.
        """

    @abstractmethod
    def layout(self, parameters: Floats) -> ParameterLayout:
        """Describe these parameters for an algorithm that starts from them."""

    @abstractmethod
    def forward(self, inputs: Placed) -> Forward: ...

    def finished(self, total: Ints) -> Ints:
        """The exact total of all micro-batches' gradients or slopes, in whole `exact.UNIT`s.

        It is in the space of the basis that was set last.
        """
        return total

    def predict(self, inputs: Placed) -> Placed:
        return self.forward(inputs).logits


def require_size(trained: int) -> None:
    if not 1 <= trained <= MAX_PARAMETERS:
        raise UserError(
            f"the model has {trained:,} parameters that are not frozen; it must have between 1 and "
            f"{MAX_PARAMETERS:,}"
        )


def require_finite(parameters: Floats, source: object) -> Floats:
    if not np.isfinite(parameters).all():
        raise UserError(f"{source} holds a weight that is not finite")
    return parameters
