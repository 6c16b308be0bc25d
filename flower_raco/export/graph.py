"""A small builder for ONNX graphs, which names the tensors and constants automatically."""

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
"""The ONNX domain of LabelEncoder, the operator that looks up a string."""
_OPSETS = {"": 17, ML: 2}
"""Operator sets from 2022, so that the runtime need not be as new as the installed `onnx`."""
_TEXT_OPERATORS, _TEXT_OPSETS = {"RegexFullMatch", "StringConcat", "StringSplit"}, {"": 20}
"""The operators that lists and ranges of codes need, and the later operator set that has them."""


class Graph:
    """An ONNX graph under construction. The first axis of each input and output is the rows."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="flower-raco")
        # No column's name may start with @, so these names cannot clash with an input's.
        self._names = (f"@{number}" for number in count())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int] = ()) -> Name:
        """Declare an input of the graph.

        Args:
            name: The name under which the caller of the model supplies the input.
            dtype: The NumPy type of its elements. Use `object` for strings.
            shape: The shape of one row.

        Returns:
            The tensor's name, to pass to `node`.
        """
        self._graph.input.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, tensor: Name, dtype: DTypeLike, shape: Sequence[int] = ()) -> None:
        """Declare a tensor to be an output of the graph.

        Args:
            name: The name under which the caller of the model receives the output.
            tensor: The tensor that holds its values.
            dtype: The NumPy type of its elements.
            shape: The shape of one row.
        """
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self._graph.output.append(_declared(name, dtype, shape))

    def node(self, operator: str, *operands: ArrayLike, **attributes: Any) -> Name:
        """Apply an ONNX operator.

        Args:
            operator: The operator's name, such as "Add".
            *operands: Its inputs. A string names a tensor, and anything else becomes a constant.
            **attributes: Its attributes, and its `domain` if that is not the default.

        Returns:
            The name of the resulting tensor.
        """
        inputs = [each if isinstance(each, Name) else self._constant(each) for each in operands]
        name = next(self._names)
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def split(self, texts: Name, separator: str) -> Name:
        """Return the parts of each text, padded with "" to the shape [n, most parts].

        Args:
            texts: A tensor of n strings.
            separator: The text between two parts.
        """
        # A final separator gives every text a part, even an empty one.
        ended = self.node("StringConcat", texts, np.array(separator, object))
        parts = self.node("StringSplit", ended, delimiter=separator)
        self._graph.node[-1].output.append(next(self._names))  # The operator also counts the parts.
        return parts

    def cast(self, tensor: Name, dtype: DTypeLike) -> Name:
        """Return a tensor converted to another element type.

        Args:
            tensor: The tensor to convert.
            dtype: The new type, as NumPy names it.
        """
        return self.node("Cast", tensor, to=_element_type(dtype))

    def reshaped(self, tensor: Name, *shape: int) -> Name:
        """Return a tensor with each of its rows reshaped.

        Args:
            tensor: The tensor to reshape.
            *shape: The new shape of one row. Give none for a single number in each row.
        """
        return self.node("Reshape", tensor, np.array([-1, *shape], np.int64))

    def model(self, **fields: Any) -> onnx.ModelProto:
        """Return the finished model, in the oldest file format that supports its operator sets.

        Args:
            **fields: Fields of `onnx.ModelProto`, such as `producer_name`.
        """
        needs_later = any(node.op_type in _TEXT_OPERATORS for node in self._graph.node)
        for node in self._graph.node if needs_later else ():
            if node.op_type == "ReduceMax":  # There its axes are an input, and not an attribute.
                node.input.append(self._constant(np.array(node.attribute.pop().ints, np.int64)))
        versions = _OPSETS | (_TEXT_OPSETS if needs_later else {})
        opsets = [helper.make_opsetid(*each) for each in versions.items()]
        return helper.make_model_gen_version(self._graph, opset_imports=opsets, **fields)

    def _constant(self, values: ArrayLike) -> Name:
        name = next(self._names)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["n", *shape])
