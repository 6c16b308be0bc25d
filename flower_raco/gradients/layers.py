"""The layers whose per-record gradients follow from their input and their output's gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from flower_raco.gradients.nodes import arguments_of, aten, kind_of, shape_of
from flower_raco.gradients.pieces import Looked, Piece, Whole, outer_products

Call = Mapping[str, Any]
"""A layer's arguments by name, as in the trace."""
Formula = Callable[[Call, Tensor, Tensor], Piece]
"""Gives a parameter's per-record gradients from its layer's call, input and output's gradient."""


def _by_position(values: Tensor, width: int) -> Tensor:
    return values.reshape(len(values), -1, width)


def _by_channel(values: Tensor) -> Tensor:
    return _by_position(values.movedim(1, -1), values.shape[1])


def _summed(by_position: Tensor) -> Whole:
    return Whole(by_position[:, 0] if by_position.shape[1] == 1 else by_position.sum(1))


def _dense_weight(call: Call, given: Tensor, back: Tensor) -> Piece:
    rows, columns = shape_of(call["weight"])
    return outer_products(_by_position(back, rows), _by_position(given, columns))


def _dense_bias(call: Call, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_position(back, shape_of(call["weight"])[0]))


def _transposed_weight(call: Call, given: Tensor, back: Tensor) -> Piece:
    """The weight of a dense layer that keeps it as (inputs, outputs), as GPT-2 does."""
    rows, columns = shape_of(call["mat2"])
    return outer_products(_by_position(given, rows), _by_position(back, columns))


def _transposed_bias(call: Call, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_position(back, shape_of(call["mat2"])[1]))


def _embedding_weight(call: Call, tokens: Tensor, back: Tensor) -> Piece:
    """The rows of the table that a record looks up. A token's first place stands for all."""
    rows, width = shape_of(call["weight"])
    tokens = tokens.reshape(len(tokens), -1)
    are_same = tokens[:, :, None] == tokens[:, None, :]
    counts = ~are_same.tril(-1).any(2) & (tokens != call["padding_idx"])
    merged = (are_same & counts[:, :, None]).to(back.dtype) @ _by_position(back, width)
    return Looked(merged, tokens.long(), rows)


def _convolution_weight(call: Call, given: Tensor, back: Tensor) -> Piece:
    """The per-record gradients of a convolution's weight.

    A convolution is a dense layer over patches, which copy fastest with channels last.
    """
    outputs, channels, *sizes = shape_of(call["weight"])
    strides, dilations = (_for_each_axis(call[name], sizes) for name in ("stride", "dilation"))
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]
    if call["padding"] == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        given_margins = [0] if call["padding"] == "valid" else call["padding"]
        margins = [(each, each) for each in _for_each_axis(given_margins, sizes)]
    patches = given.movedim(1, -1)
    if any(ends := [end for pair in reversed(margins) for end in pair]):
        patches = functional.pad(patches, [0, 0, *ends])
    for axis, (span, stride, step) in enumerate(zip(spans, strides, dilations, strict=True), 1):
        patches = patches.unfold(axis, span, stride)[..., ::step]
    patches = patches.movedim(given.ndim - 1, -1).flatten(1, len(sizes)).flatten(2)
    shape = (outputs, *sizes, channels)
    return outer_products(_by_channel(back), patches, lambda s: s.view(shape).movedim(-1, 1))


def _for_each_axis(numbers: list[int], axes: list[int]) -> list[int]:
    return list(numbers) * (len(axes) // len(numbers))


def _channel_bias(call: Call, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_channel(back))


def _group_norm_weight(call: Call, given: Tensor, back: Tensor) -> Piece:
    plain = functional.group_norm(given, call["num_groups"], eps=call["eps"])
    return _summed(_by_channel(plain.mul_(back)))


def _layer_norm_weight(call: Call, given: Tensor, back: Tensor) -> Piece:
    plain = functional.layer_norm(given, call["normalized_shape"], eps=call["eps"])
    return _layer_norm_bias(call, given, plain.mul_(back))


def _layer_norm_bias(call: Call, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_position(back, torch.Size(call["normalized_shape"]).numel()))


_CONVOLUTIONS = aten.conv1d, aten.conv2d, aten.conv3d
_FORMULAS: dict[Any, dict[str, Formula]] = {
    aten.linear: {"weight": _dense_weight, "bias": _dense_bias},
    aten.addmm: {"mat2": _transposed_weight, "self": _transposed_bias},
    aten.embedding: {"weight": _embedding_weight},
    aten.layer_norm: {"weight": _layer_norm_weight, "bias": _layer_norm_bias},
    aten.group_norm: {"weight": _group_norm_weight, "bias": _channel_bias},
    **{kind: {"weight": _convolution_weight, "bias": _channel_bias} for kind in _CONVOLUTIONS},
}


def formulas_for(node: fx.Node) -> dict[fx.Node, Formula]:
    """The formulas for the nodes that are a layer's weights. Any other operation has none."""
    formulas = _FORMULAS.get(kind_of(node), {})
    call = arguments_of(node) if formulas else {}
    if not (formulas and _is_usual(node, call)):
        return {}
    return {call[name]: formula for name, formula in formulas.items() if call[name] is not None}


def _is_usual(node: fx.Node, call: Call) -> bool:
    """Whether a layer is called in the way that its formulas are for."""
    kind, shape = kind_of(node), shape_of(node)
    if len(node.all_input_nodes) < sum(isinstance(each, fx.Node) for each in call.values()):
        return False
    if kind in (aten.linear, aten.addmm):
        weight, bias = ("weight", "bias") if kind is aten.linear else ("mat2", "self")
        is_plain = call[bias] is None or shape_of(call[bias]) == shape[-1:]
        is_unscaled = call.get("alpha", 1) == call.get("beta", 1) == 1
        return len(shape_of(call[weight])) == 2 and is_plain and is_unscaled
    if kind is aten.embedding:
        return not call["scale_grad_by_freq"]
    if kind is aten.layer_norm:
        return len(shape) > len(call["normalized_shape"])
    is_batch = kind is aten.group_norm or len(shape) == len(shape_of(call["weight"]))
    return is_batch and shape[0] == 1 and call.get("groups", 1) == 1
