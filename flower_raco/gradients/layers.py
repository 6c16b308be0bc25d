"""The layers whose per-record gradients follow from their input and their output's gradient."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from flower_raco.gradients.pieces import Piece, Whole, outer_products

Formula = Callable[[Any, Tensor, Tensor], Piece]
"""Gives a parameter's per-record gradients from its layer, input and output's gradient."""


def _by_position(values: Tensor, width: int) -> Tensor:
    return values.reshape(len(values), -1, width)


def _by_channel(values: Tensor) -> Tensor:
    return _by_position(values.movedim(1, -1), values.shape[1])


def _summed(by_position: Tensor) -> Whole:
    return Whole(by_position[:, 0] if by_position.shape[1] == 1 else by_position.sum(1))


def _dense_weight(layer: nn.Linear, given: Tensor, back: Tensor) -> Piece:
    return outer_products(
        _by_position(back, layer.out_features), _by_position(given, layer.in_features)
    )


def _dense_bias(layer: nn.Linear, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_position(back, layer.out_features))


def _convolution_weight(layer: nn.Conv2d, given: Tensor, back: Tensor) -> Piece:
    """The per-record gradients of a convolution's weight.

    A convolution is a dense layer over patches, which copy fastest with channels last.
    """
    margins = layer._reversed_padding_repeated_twice
    patches = given.movedim(1, -1)
    if any(margins):
        patches = functional.pad(patches, [0, 0, *margins])
    steps = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(steps, 1):
        patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    patches = _by_position(patches.movedim(given.ndim - 1, -1), layer.weight[0].numel())
    shape = (layer.out_channels, *layer.kernel_size, layer.in_channels)
    return outer_products(_by_channel(back), patches, lambda s: s.view(shape).movedim(-1, 1))


def _channel_bias(layer: nn.Module, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_channel(back))


def _group_norm_weight(layer: nn.GroupNorm, given: Tensor, back: Tensor) -> Piece:
    return _summed(
        _by_channel(back * functional.group_norm(given, layer.num_groups, eps=layer.eps))
    )


def _layer_norm_weight(layer: nn.LayerNorm, given: Tensor, back: Tensor) -> Piece:
    plain = functional.layer_norm(given, layer.normalized_shape, eps=layer.eps)
    return _layer_norm_bias(layer, given, back * plain)


def _layer_norm_bias(layer: nn.LayerNorm, given: Tensor, back: Tensor) -> Piece:
    return _summed(_by_position(back, layer.weight.numel()))


_CONVOLUTION: dict[str, Formula] = {"weight": _convolution_weight, "bias": _channel_bias}
_FORMULAS: dict[type[nn.Module], dict[str, Formula]] = {
    nn.Linear: {"weight": _dense_weight, "bias": _dense_bias},
    nn.Conv1d: _CONVOLUTION,
    nn.Conv2d: _CONVOLUTION,
    nn.GroupNorm: {"weight": _group_norm_weight, "bias": _channel_bias},
    nn.LayerNorm: {"weight": _layer_norm_weight, "bias": _layer_norm_bias},
}


def formulas_for(layer: nn.Module) -> dict[str, Formula] | None:
    """A layer's formulas by parameter name, or None for a layer that is not known.

    A subclass is not known, since it could compute anything.
    """
    unusual = getattr(layer, "groups", 1) != 1 or getattr(layer, "padding_mode", "zeros") != "zeros"
    is_plain = not unusual or not any(p.requires_grad for p in layer.parameters())
    return _FORMULAS.get(type(layer)) if is_plain else None
