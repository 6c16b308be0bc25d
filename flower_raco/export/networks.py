"""Translate the built-in networks to ONNX, layer by layer, in single precision as in torch."""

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

_MAX_PIXEL = np.float32(255)


def network_logits(
    graph: Graph, schema: Schema, inputs: Mapping[str, str], module: nn.Module
) -> Name:
    """Declare a built-in network's inputs, and add its layers to a graph.

    Args:
        graph: The graph to add to.
        schema: The job's description of the data.
        inputs: The name of the graph's input for each column.
        module: The trained network.

    Returns:
        The logits, as doubles of shape [n, outputs].
    """
    if isinstance(spec := schema.input, Input):  # A built-in network takes at most one array.
        tensor = graph.cast(graph.input(inputs[spec.column], spec.dtype, spec.shape), np.float32)
        tensor = graph.node("Div", tensor, _MAX_PIXEL) if spec.pixels else tensor
        shape = spec.shape
    else:  # Only the MLP takes a table. Its first layer is exported like a linear model.
        _flatten, dense, *others = module.children()
        weight, bias = (on_host(each).astype(np.float64) for each in dense.parameters())
        tensor = graph.cast(weighted_sums(graph, schema, inputs, weight, bias), np.float32)
        module, shape = nn.Sequential(*others), bias.shape
    with torch.no_grad():
        return graph.cast(_add_layer(graph, module, tensor, torch.zeros(1, *shape)), np.float64)


def _add_layer(graph: Graph, layer: nn.Module, tensor: Name, example: Tensor) -> Name:
    """Add the nodes that apply a torch layer to `tensor`, and return the result's name.

    `example` is a dummy input to the layer, as a batch of one row. It gives the tensor's shape.
    """
    weights = [on_host(each) for each in layer.parameters(recurse=False)]
    match layer:
        case nn.Sequential():
            for each in layer:
                tensor, example = _add_layer(graph, each, tensor, example), each(example)
            return tensor
        case Residual():
            branches = (_add_layer(graph, b, tensor, example) for b in (layer.body, layer.shortcut))
            return graph.node("Relu", graph.node("Add", *branches))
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
            kernel, strides = [layer.kernel_size] * 2, [layer.stride] * 2
            return graph.node("MaxPool", tensor, kernel_shape=kernel, strides=strides)
        case nn.AdaptiveAvgPool2d(output_size=1):
            return graph.node("GlobalAveragePool", tensor)
        case nn.GroupNorm():
            return _group_norm(graph, layer, tensor, example.shape[1:], weights)
    raise NotImplementedError(f"a built-in network has a layer with no export: {layer}")


def _group_norm(
    graph: Graph, layer: nn.GroupNorm, tensor: Name, shape: torch.Size, weights: list[NDArray[Any]]
) -> Name:
    """Apply GroupNorm, which opset 17 lacks, as instance normalisation with a channel per group."""
    groups = layer.num_groups
    grouped = graph.reshaped(tensor, groups, math.prod(shape) // groups)
    unchanged = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    normal = graph.node("InstanceNormalization", grouped, *unchanged, epsilon=layer.eps)
    scale, shift = (each[:, None, None] for each in weights)
    return graph.node("Add", graph.node("Mul", graph.reshaped(normal, *shape), scale), shift)
