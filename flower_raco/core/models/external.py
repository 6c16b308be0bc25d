"""An external model as a site sees it: each record already holds the model's outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Arrays, DeviceArray, Floats, Ints
from flower_raco.core.models.model import Model, ParameterLayout
from flower_raco.core.records.records import Encoded
from flower_raco.core.spec.schema import Schema

_NO_WEIGHTS = "only the outputs of an external model are known, so it has no weights or gradients"


class ExternalModel(Model):
    """Looks up the logits and the prediction that are stored with each record. No code is run.

    A record's input is its logits, followed by the index of its predicted class. Any parameters in
    a request are ignored.

    Args:
        schema: The description of the data, which gives the number of logits.
    """

    def __init__(self, schema: Schema) -> None:
        self.outputs, self._shape = schema.outputs, (schema.outputs, schema.width)

    def predict(self, inputs: DeviceArray) -> DeviceArray:
        return inputs[:, :-1].T

    def decisions(self, inputs: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return inputs[:, -1].astype(np.int64)

    def value_dependent_operations(self) -> list[str]:
        return []

    def place(self, array: NDArray[Any]) -> DeviceArray:
        return array

    def place_inputs(self, inputs: Encoded) -> DeviceArray:
        return inputs

    @contextmanager
    def using_parameters(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> Iterator[None]:
        yield

    def initial(self) -> Floats:
        return np.zeros(self._shape)

    @property
    def biases(self) -> Ints:
        raise TypeError(_NO_WEIGHTS)

    def layout(self, parameters: Floats) -> ParameterLayout:
        raise TypeError(_NO_WEIGHTS)

    def state(self, parameters: Floats) -> Arrays:
        raise TypeError(_NO_WEIGHTS)

    def adopt(self, state: Arrays, source: object) -> Floats:
        raise TypeError(_NO_WEIGHTS)

    def module(self, parameters: Floats) -> NoReturn:
        raise TypeError(_NO_WEIGHTS)

    def forward(self, inputs: DeviceArray) -> NoReturn:
        raise TypeError(_NO_WEIGHTS)
