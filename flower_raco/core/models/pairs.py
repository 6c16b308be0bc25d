"""The `pairs` model: an additive model with interactions that the coordinator chooses in training.

Its parameters are one flat array: a linear model's matrix, and then the definition of the
interactions. So whatever stores or sends the parameters has the whole model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from flower_raco.core.base.arrays import Arrays, DeviceArray, Floats, with_prefix
from flower_raco.core.base.errors import UserError
from flower_raco.core.gradients.linear import LinearBatch, LinearInputs
from flower_raco.core.models.interactions import Interactions, bins_of
from flower_raco.core.models.linear import Linear
from flower_raco.core.models.model import require_finite
from flower_raco.core.records.records import Encoded
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    from flower_raco.core.base.device import Device

_PREFIX = "interactions"
"""What the names of the interactions' arrays start with in a state dict."""


def split_parameters(schema: Schema, parameters: Floats) -> tuple[Floats, Interactions]:
    """Return a `pairs` model's coefficients, as (outputs, features), and its interactions.

    Args:
        schema: The description of the table.
        parameters: The model's flat parameters.
    """
    weights, rest = np.split(parameters, [schema.outputs * schema.width])
    return weights.reshape(schema.outputs, schema.width), Interactions.from_flat(schema, rest)


def joined_parameters(coefficients: Floats, interactions: Interactions) -> Floats:
    """Return a `pairs` model's flat parameters. This inverts `split_parameters`.

    Args:
        coefficients: The weight of each feature in each logit.
        interactions: The model's interactions.
    """
    return np.concatenate([coefficients.ravel(), interactions.flat])


class Pairs(Linear):
    """A model that is linear in an additive model's features and in its interactions.

    Args:
        schema: The description of the data, with the most interactions that the model may have.
        device: Where to compute with torch. Without a device, the model uses only NumPy.
    """

    def __init__(self, schema: Schema, device: "Device | None" = None) -> None:
        super().__init__(schema, device)
        self.schema = schema
        self.interactions = split_parameters(schema, self.initial())[1]
        """The interactions that `using_parameters` last set. Equal ones keep the same object."""

    def initial(self) -> Floats:
        return np.zeros(math.prod(self._shape) + Interactions.size(self.schema))

    def coefficients(self, parameters: Floats) -> Floats:
        return split_parameters(self.schema, parameters)[0]

    def with_coefficients(self, parameters: Floats, coefficients: Floats) -> Floats:
        return joined_parameters(coefficients, split_parameters(self.schema, parameters)[1])

    def features(self, parameters: Floats, inputs: Encoded) -> CompactRows:
        rows, chosen = super().features(parameters, inputs), self.interactions_in(parameters)
        return chosen.added_to(rows, chosen.groups_of(bins_of(self.schema, rows)))

    def state(self, parameters: Floats) -> Arrays:
        arrays = self.interactions_in(parameters).arrays
        return super().state(parameters) | with_prefix(_PREFIX, arrays)

    def adopt(self, state: Arrays, source: object) -> Floats:
        shapes = {f"{_PREFIX}.{k}": shape for k, shape in Interactions.shapes(self.schema).items()}
        if any(name not in state or state[name].shape != shape for name, shape in shapes.items()):
            raise UserError(
                f"{source} must hold a pairs model with the job's columns and "
                f"{self.schema.interactions} interactions"
            )
        weights = super().adopt({k: v for k, v in state.items() if k not in shapes}, source)
        flat = np.concatenate([state[name].ravel() for name in shapes], dtype=np.float64)
        chosen = Interactions.from_flat(self.schema, require_finite(flat, source))
        return joined_parameters(weights, chosen)

    def place_inputs(self, inputs: Encoded) -> "PairsInputs":
        return PairsInputs(super().place_inputs(inputs).rows, self)

    @contextmanager
    def using_parameters(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> Iterator[None]:
        chosen = self.interactions_in(parameters)
        if not np.array_equal(chosen.flat, self.interactions.flat):
            self.interactions = chosen
        with super().using_parameters(parameters, seed, basis):
            yield

    def interactions_in(self, parameters: Floats) -> Interactions:
        return split_parameters(self.schema, parameters)[1]


class InteractingInputs(LinearInputs):
    """All of a site's rows, with the features of one set of interactions.

    Args:
        rows: The encoded rows, without those features.
        bins: The rows' bins, from `bins_of`.
        model: The model, whose current interactions are used.
    """

    def __init__(self, rows: CompactRows, bins: DeviceArray, model: Pairs) -> None:
        self.interactions = model.interactions
        self.groups = self.interactions.groups_of(bins, model.place)
        """Each row's group in each picked column, as (picked columns, rows)."""
        super().__init__(self.interactions.added_to(rows, self.groups, model.place))


class PairsInputs(LinearInputs):
    """All of a site's encoded rows. Indexing gives a batch with the model's current interactions.

    Args:
        rows: The encoded rows, already rounded by `exact.round_features`.
        model: The model that they are for.
    """

    def __init__(self, rows: CompactRows, model: Pairs) -> None:
        super().__init__(rows)
        self._model = model
        self._current: InteractingInputs | None = None

    def __getitem__(self, indices: DeviceArray) -> LinearBatch:
        if self._current is None or self._current.interactions is not self._model.interactions:
            self._current = None  # Free the old copy of the rows before making the new one.
            self._current = InteractingInputs(self.rows, self._bins, self._model)
        return self._current[indices]

    @cached_property
    def _bins(self) -> DeviceArray:
        return bins_of(self._model.schema, self.rows)
