"""The fastest way to get a network's per-record gradients: run its trace on a whole batch.

A *trace* is the list of torch operations that the network runs on a batch of one record.

For the common layers, a formula gives the per-record gradients of the weights from the layer's
input and the gradient at its output. This module has the backend first, and then the formulas.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from flower_raco.core.gradients import alignment, batching, per_parameter, tracing
from flower_raco.core.gradients.backend import GradientBackend, NetworkAdapter, reseed
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.kernels import channels_last
from flower_raco.core.gradients.per_parameter import Full, ParameterGradient, outer_products
from flower_raco.core.gradients.tracing import arguments_of, aten, input_of, kind_of, shape_of

_Call = Mapping[str, Any]
"""A layer's arguments in the trace, by name."""
_Formula = Callable[[_Call, Tensor, Tensor], ParameterGradient]
"""Computes a parameter's per-record gradients.

Its arguments are `call` (the layer's traced arguments, by name), the layer's `inputs`, and the
gradient at the layer's output, which the formulas name `upstream`.
"""
_Saved = dict[fx.Node, tuple[Tensor, GradientEdge]]
"""Each layer's input and its output's autograd edge, saved for the per-record gradient formulas."""
_OVERWRITABLE = aten.linear, aten.conv2d, aten.group_norm
"""Layers whose output is a new tensor that their backward pass does not read."""


class Layered(GradientBackend):
    """Runs a network's traced operations on a batch, and gets per-record gradients layer by layer.

    If a parameter is used only once, by a layer in `_FORMULAS`, a *formula* computes its gradients
    from that layer's input and the gradient at its output. Any other parameter is *copied*: each
    record gets its own view of it, and that view's gradient is the record's gradient. The backward
    pass stops at the first trained parameter.

    Args:
        network: The network to run.
        outputs: The number of logits for each record.
        trace: The network's trace, which must refer to the network's own parameters.
    """

    def __init__(self, network: NetworkAdapter, outputs: int, trace: tracing.Trace) -> None:
        super().__init__(network, outputs)
        self.trace = trace
        self.operations: dict[fx.Node, batching.Operation] = {}
        """How each node is applied to a batch. The first pass fills this in."""
        index_of = {id(parameter): index for index, parameter in enumerate(self.trained)}
        used = {node: id(tensor) for node, tensor in trace.tensors.items() if node.users}
        trained = {node: index_of[key] for node, key in used.items() if key in index_of}
        self._layers = _layers_with_formulas(trace, trained)
        self._formulas = {
            trained[weight]: (layer, formula, arguments_of(layer))
            for layer in self._layers
            for weight, formula in _formulas_for(layer).items()
            if weight in trained
        }
        by_formula = {weight for layer in self._layers for weight in _formulas_for(layer)}
        self._copied = {node: index for node, index in trained.items() if node not in by_formula}
        self.per_record = {*trace.inputs, *self._copied}
        """The nodes whose values have a row for each record."""
        for node in trace.operations:
            if node in self._layers or batching.is_per_record(node, self.per_record):
                self.per_record.add(node)
        self._last_user = {src: node for node in trace.operations for src in node.all_input_nodes}

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        reseed(seed, inputs.device)
        count, saved, copies = len(inputs), _Saved(), dict[int, Tensor]()
        values: dict[fx.Node, Any] = dict(self.trace.tensors)
        values |= zip(self.trace.inputs, self.network.arguments(inputs), strict=True)
        for node, i in self._copied.items():  # A tied parameter has several nodes, but one copy.
            values[node] = copies.setdefault(i, batching.stacked_copies(self.trained[i], count))
        for node in self.trace.operations:
            values[node] = self._apply(node, values, count, saved)
            for source in node.all_input_nodes:
                if self._last_user[source] is node and source is not self.trace.logits:
                    del values[source]
        logits = values[self.trace.logits].reshape(count, -1)

        def backward(logit_gradients: Tensor) -> per_parameter.NetworkGradients:
            nonlocal logits
            edges: list[Any] = [*(edge for _, edge in saved.values()), *copies.values()]
            at_logits = logit_gradients.T.to(logits.dtype)
            at_edges = torch.autograd.grad(logits, edges, at_logits, allow_unused=True)
            upstream = dict(zip([*saved, *copies], at_edges, strict=True))
            parts = [self._gradient(i, saved, upstream, count) for i in range(len(self.trained))]
            saved.clear()
            logits = logits.detach()  # This frees what autograd still holds for the first layer.
            return per_parameter.NetworkGradients(per_parameter.join_biases(parts))

        return Forward(logits.detach().T.double().contiguous(), backward)

    def _apply(self, node: fx.Node, values: dict[fx.Node, Any], count: int, saved: _Saved) -> Any:
        """Run one traced operation on the batch, and put what its gradients need in `saved`."""
        per_record = self.per_record
        inputs = {source: values[source] for source in node.all_input_nodes}
        if node in self._layers and input_of(node) not in per_record:  # Such as token positions.
            inputs[input_of(node)] = batching.stacked_copies(inputs[input_of(node)], count)
            per_record = per_record | {input_of(node)}
        if node not in self.operations:
            # Choosing runs the operation once, which must not use up the pass's random numbers.
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                self.operations[node] = _operation_for(node, per_record, list(inputs.values()))
        output = self.operations[node](*inputs.values())
        if node in self._layers and output.requires_grad:
            saved[node] = inputs[input_of(node)].detach(), get_gradient_edge(output)
        return output

    def _gradient(
        self, index: int, saved: _Saved, upstream: dict[Any, Any], count: int
    ) -> ParameterGradient:
        """Return the per-record gradients of the trained parameter with this index.

        `upstream` maps each layer's node to the gradient at that layer's output. For a parameter of
        which each record has its own view, it maps the index to the views' gradients.
        """
        layer, formula, call = self._formulas.get(index, (None, None, {}))
        gradient, parameter = upstream.get(layer or index), self.trained[index]
        if gradient is None:  # The logits do not depend on this parameter.
            return Full([parameter.new_zeros(1, 1).expand(count, parameter.numel())])
        if layer and formula:
            return formula(call, saved[layer][0], gradient)
        return Full([gradient.reshape(count, -1)])


def _operation_for(
    node: fx.Node, per_record: set[fx.Node], values: Sequence[Any]
) -> batching.Operation:
    """Choose how to run a traced operation on a batch. A ReLU works in place where it can.

    Working in place saves memory.
    """
    source = node.all_input_nodes[0] if kind_of(node) is aten.relu else None
    if source and len(source.users) == 1 and kind_of(source) in _OVERWRITABLE:
        # Overwriting a view would bypass the edge at which the layer's gradient is read.
        return lambda output: output.relu() if output._is_view() else output.relu_()
    operation = batching.batched(node, per_record, values)
    if kind_of(node) is aten.conv2d and not per_record.intersection(node.all_input_nodes[1:]):
        return lambda *tensors: channels_last(operation(*map(channels_last, tensors)))
    return operation


def _layers_with_formulas(trace: tracing.Trace, trained: dict[fx.Node, int]) -> set[fx.Node]:
    """Return the layers in `_FORMULAS` that have trained weights, none of them used elsewhere."""
    uses = Counter(index for node, index in trained.items() for _ in node.users)
    layers = set()
    for node in trace.operations:
        weights = _formulas_for(node)
        are_unshared = (w in trace.tensors and uses[trained.get(w, -1)] <= 1 for w in weights)
        if any(weight in trained for weight in weights) and all(are_unshared):
            layers.add(node)
    return layers


def _formulas_for(node: fx.Node) -> dict[fx.Node, _Formula]:
    """Return the per-record gradient formula for each weight of a layer, or {} if it has none."""
    if kind_of(node) not in _FORMULAS or not _suits_formulas(node):
        return {}
    call, formulas = arguments_of(node), _FORMULAS[kind_of(node)]
    return {call[name]: formula for name, formula in formulas.items() if call[name] is not None}


def _suits_formulas(layer: fx.Node) -> bool:
    """Return whether a layer is called as its gradient formulas (`_FORMULAS`) assume."""
    kind, shape, call = kind_of(layer), shape_of(layer), arguments_of(layer)
    if len(layer.all_input_nodes) < sum(isinstance(value, fx.Node) for value in call.values()):
        return False  # The same tensor is passed as two arguments.
    if kind in (aten.linear, aten.addmm):
        weight, bias = ("weight", "bias") if kind is aten.linear else ("mat2", "self")
        has_plain_bias = call[bias] is None or shape_of(call[bias]) == shape[-1:]
        is_unscaled = call.get("alpha", 1) == call.get("beta", 1) == 1
        return len(shape_of(call[weight])) == 2 and has_plain_bias and is_unscaled
    if kind is aten.embedding:
        return not call["scale_grad_by_freq"]
    if kind is aten.layer_norm:
        return len(shape) > len(call["normalized_shape"])
    has_batch_axis = kind is aten.group_norm or len(shape) == len(shape_of(call["weight"]))
    return has_batch_axis and shape[0] == 1 and call.get("groups", 1) == 1


def _by_position(values: Tensor, width: int) -> Tensor:
    """Reshape a tensor whose features come last to (records, positions, width)."""
    return values.reshape(len(values), -1, width)


def _by_channel(values: Tensor) -> Tensor:
    """Reshape a tensor whose channels come second to (records, positions, channels)."""
    return _by_position(values.movedim(1, -1), values.shape[1])


def _sum_positions(values: Tensor) -> Full:
    """Sum a tensor of shape (records, positions, width) over its positions."""
    return Full([values[:, 0] if values.shape[1] == 1 else alignment.for_reducing(values).sum(1)])


def _dense_weight(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    rows, columns = shape_of(call["weight"])
    return outer_products(_by_position(upstream, rows), _by_position(inputs, columns))


def _transposed_weight(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    """Return the per-record gradients of a dense weight of shape (inputs, outputs) (GPT-2)."""
    rows, columns = shape_of(call["mat2"])
    return outer_products(_by_position(inputs, rows), _by_position(upstream, columns))


def _dense_bias(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    (width,) = shape_of(call["bias"] if "bias" in call else call["self"])
    return _sum_positions(_by_position(upstream, width))


def _embedding_weight(call: _Call, tokens: Tensor, upstream: Tensor) -> ParameterGradient:
    """Return an embedding table's per-record gradients, as only the rows that each record looks up.

    If a record repeats a token, the token's gradients are summed at its first position.
    """
    rows, width = shape_of(call["weight"])
    tokens = tokens.reshape(len(tokens), -1)
    are_same = tokens[:, :, None] == tokens[:, None, :]
    is_kept = ~are_same.tril(-1).any(2) & (tokens != call["padding_idx"])
    merged = (are_same & is_kept[:, :, None]).to(upstream.dtype) @ _by_position(upstream, width)
    return per_parameter.TableRows([merged], indices=tokens.long(), table_rows=rows)


def _convolution_weight(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    """Return the per-record gradients of a convolution's weight, as a dense layer over patches.

    The channels are moved to the last axis, because the patches are then fastest to copy.
    """
    outputs, channels, *sizes = shape_of(call["weight"])
    strides, dilations = (_for_each_axis(call[name], sizes) for name in ("stride", "dilation"))
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]
    if call["padding"] == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        padding = [0] if call["padding"] == "valid" else call["padding"]
        margins = [(margin, margin) for margin in _for_each_axis(padding, sizes)]
    patches = inputs.movedim(1, -1)
    if any(ends := [end for pair in reversed(margins) for end in pair]):
        patches = functional.pad(patches, [0, 0, *ends])
    for axis, (span, stride, step) in enumerate(zip(spans, strides, dilations, strict=True), 1):
        patches = patches.unfold(axis, span, stride)[..., ::step]
    patches = patches.movedim(inputs.ndim - 1, -1).flatten(1, len(sizes)).flatten(2)
    shape = (outputs, *sizes, channels)
    return outer_products(_by_channel(upstream), patches, lambda s: s.view(shape).movedim(-1, 1))


def _for_each_axis(setting: list[int], axes: list[int]) -> list[int]:
    """Repeat a convolution's stride, padding or dilation if it is given once for all axes."""
    return list(setting) * (len(axes) // len(setting))


def _channel_bias(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    return _sum_positions(_by_channel(upstream))


def _group_norm_weight(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    normalised = functional.group_norm(inputs, call["num_groups"], eps=call["eps"])
    return _sum_positions(_by_channel(normalised.mul_(upstream)))


def _layer_norm_weight(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    normalised = functional.layer_norm(inputs, call["normalized_shape"], eps=call["eps"])
    return _layer_norm_bias(call, inputs, normalised.mul_(upstream))


def _layer_norm_bias(call: _Call, inputs: Tensor, upstream: Tensor) -> ParameterGradient:
    return _sum_positions(_by_position(upstream, torch.Size(call["normalized_shape"]).numel()))


_CONVOLUTIONS = aten.conv1d, aten.conv2d, aten.conv3d
_FORMULAS: dict[Any, dict[str, _Formula]] = {
    aten.linear: {"weight": _dense_weight, "bias": _dense_bias},
    aten.addmm: {"mat2": _transposed_weight, "self": _dense_bias},
    aten.embedding: {"weight": _embedding_weight},
    aten.layer_norm: {"weight": _layer_norm_weight, "bias": _layer_norm_bias},
    aten.group_norm: {"weight": _group_norm_weight, "bias": _channel_bias},
    **{kind: {"weight": _convolution_weight, "bias": _channel_bias} for kind in _CONVOLUTIONS},
}
"""For each supported layer, the function that gives each of its weights' per-record gradients."""
