"""The built-in networks, a layer at a time. Like torch, they compute in single precision."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from flower_raco.core.base.arrays import on_host
from flower_raco.core.models.builtin import Residual
from flower_raco.core.spec.inputs import Input
from flower_raco.core.spec.schema import Schema
from flower_raco.export.columns import weighted_sums
from flower_raco.export.graph import Graph, Name

_BRIGHTEST = np.float32(255)


def network_logits(
    graph: Graph, schema: Schema, inputs: Mapping[str, str], module: nn.Module
) -> Name:
    """Declare a built-in network's inputs, and give its logits as doubles of shape [n, outputs]."""
    if isinstance(spec := schema.input, Input):  # A built-in network takes no list of them.
        tensor, shape = _arrays(graph, inputs[spec.column], spec), spec.shape
    else:  # Only the MLP takes a table. Its first dense layer is applied as a linear model is.
        _flatten, dense, *others = module.children()
        weight, bias = (on_host(each).astype(np.float64) for each in dense.parameters())
        tensor = graph.cast(weighted_sums(graph, schema, inputs, weight, bias), np.float32)
        module, shape = nn.Sequential(*others), bias.shape
    with torch.no_grad():
        return graph.cast(_applied(graph, module, tensor, torch.zeros(1, *shape)), np.float64)


def _arrays(graph: Graph, name: str, spec: Input) -> Name:
    """Declare `data.input`, and give it as a network sees it."""
    given = graph.cast(graph.input(name, spec.dtype, spec.shape), np.float32)
    return graph.node("Div", given, _BRIGHTEST) if spec.pixels else given


def _applied(graph: Graph, layer: nn.Module, tensor: Name, example: Tensor) -> Name:
    """The layer's output for `tensor`. `example` is a batch of one with that tensor's shape."""
    weights = [on_host(each) for each in layer.parameters(recurse=False)]
    match layer:
        case nn.Sequential():
            for each in layer:
                tensor, example = _applied(graph, each, tensor, example), each(example)
            return tensor
        case Residual():
            paths = (_applied(graph, way, tensor, example) for way in (layer.body, layer.shortcut))
            return graph.node("Relu", graph.node("Add", *paths))
        case nn.Identity():
            return tensor
        case nn.ReLU():
            return graph.node("Relu", tensor)
        case nn.Flatten():
            return graph.reshaped(tensor, example.numel())
        case nn.Linear():
            return graph.node("Gemm", tensor, *weights, transB=1)
        case nn.Conv2d():
            pads = [*layer.padding, *layer.padding]
            return graph.node("Conv", tensor, *weights, strides=layer.stride, pads=pads)
        case nn.MaxPool2d():
            sides, strides = [layer.kernel_size] * 2, [layer.stride] * 2
            return graph.node("MaxPool", tensor, kernel_shape=sides, strides=strides)
        case nn.AdaptiveAvgPool2d(output_size=1):
            return graph.node("GlobalAveragePool", tensor)
        case nn.GroupNorm():
            return _group_norm(graph, layer, tensor, example.shape[1:], weights)
    raise NotImplementedError(f"a built-in network has a layer with no export: {layer}")


def _group_norm(
    graph: Graph, layer: nn.GroupNorm, tensor: Name, shape: torch.Size, weights: list[NDArray[Any]]
) -> Name:
    """Normalise each group as one instance's channel, since this opset has no group norm."""
    groups = layer.num_groups
    grouped = graph.reshaped(tensor, groups, math.prod(shape) // groups)
    unchanged = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    normal = graph.node("InstanceNormalization", grouped, *unchanged, epsilon=layer.eps)
    scale, shift = (each[:, None, None] for each in weights)
    return graph.node("Add", graph.node("Mul", graph.reshaped(normal, *shape), scale), shift)
