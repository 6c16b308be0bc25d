"""An ONNX graph under construction."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

Name = str
"""The name of one of the graph's tensors."""

ML = "ai.onnx.ml"
"""The domain of the operator that looks up a string."""
_OPSETS = {"": 17, ML: 2}
"""Operator sets from 2022, so that a runtime need not be as new as the installed `onnx`."""
_ROWS = "n"


class Graph:
    """Collects inputs, nodes and outputs. Each input and output has its rows on the first axis."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="flower-raco")
        # A schema lets no column's name start with @, so no input can have one of these names.
        self._names = (f"@{number}" for number in count())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int] = ()) -> Name:
        self._graph.input.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, tensor: Name, dtype: DTypeLike, shape: Sequence[int] = ()) -> None:
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self._graph.output.append(_declared(name, dtype, shape))

    def node(self, operator: str, *operands: ArrayLike, **attributes: Any) -> Name:
        """Apply an operator to operands, of which each is a tensor's name or else a constant."""
        given = [each if isinstance(each, Name) else self._constant(each) for each in operands]
        name = next(self._names)
        self._graph.node.append(helper.make_node(operator, given, [name], name, **attributes))
        return name

    def cast(self, tensor: Name, dtype: DTypeLike) -> Name:
        return self.node("Cast", tensor, to=_element_type(dtype))

    def reshaped(self, tensor: Name, *shape: int) -> Name:
        """The tensor with this shape for each of its rows."""
        return self.node("Reshape", tensor, np.array([-1, *shape], np.int64))

    def model(self, **fields: Any) -> onnx.ModelProto:
        """The finished model, in the oldest file format that holds its operator sets."""
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        return helper.make_model_gen_version(self._graph, opset_imports=opsets, **fields)

    def _constant(self, values: ArrayLike) -> Name:
        name = next(self._names)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), [_ROWS, *shape])
