"""The layers whose per-record gradients follow from their input and their output's gradient."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from flower_raco.core.gradients import batching
from flower_raco.core.gradients.backend import Called, GradientBackend, reseed
from flower_raco.core.gradients.batching import Operation
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.per_parameter import (
    Looked,
    ParameterGradients,
    Piece,
    Whole,
    outer_products,
    with_biases,
)
from flower_raco.core.gradients.tracing import Trace, arguments_of, aten, data_of, kind_of, shape_of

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


_FRESH = aten.linear, aten.conv2d, aten.group_norm
"""Layers whose output is a new tensor, which their backward pass does not read."""
_Noted = dict[fx.Node, tuple[Tensor, GradientEdge]]
"""For a layer or a copied parameter: its input, and where to ask for its output's gradient."""


@dataclass
class _Step:
    node: fx.Node
    operation: Operation | None = None
    """How the node is applied to a batch, which the first pass finds out."""
    spent: list[fx.Node] = field(default_factory=list)
    """The nodes whose values no later step needs."""


class Layered(GradientBackend):
    """Runs a trace on a batch, and gets each parameter's per-record gradients in its cheapest way.

    A parameter that one known layer uses has a formula. Any other is *copied*: each record gets a
    view of its own, whose gradient is that record's. Nothing below those has a backward pass.
    """

    def __init__(self, called: Called, outputs: int, trace: Trace) -> None:
        super().__init__(called, outputs)
        self.trace, places = trace, {id(p): at for at, p in enumerate(self.trained)}
        trained = {
            n: places[id(t)] for n, t in trace.tensors.items() if n.users and id(t) in places
        }
        self._layers = _known_layers(trace, trained)
        by_formula = {weight for layer in self._layers for weight in formulas_for(layer)}
        self._copied = {node: at for node, at in trained.items() if node not in by_formula}
        self._formulas: dict[int, tuple[fx.Node, Callable[[Tensor, Tensor], Piece]]] = {
            trained[weight]: (layer, partial(formula, arguments_of(layer)))
            for layer in self._layers
            for weight, formula in formulas_for(layer).items()
            if weight in trained
        }
        self._own = {*trace.inputs, *self._copied}
        for node in trace.operations:
            if node in self._layers or batching.is_own(node, self._own):
                self._own.add(node)
        self._steps = _steps_of(trace)

    @property
    def whole_entries(self) -> int:
        return sum(self.trained[at].numel() for at in set(self._copied.values()))

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        reseed(seed, inputs.device)
        count, noted, copies = len(inputs), _Noted(), dict[int, Tensor]()
        values: dict[fx.Node, Any] = dict(self.trace.tensors)
        values |= zip(self.trace.inputs, self.called.arguments(inputs), strict=True)
        for node, at in self._copied.items():  # Tied parameters have several nodes, and one copy.
            values[node] = copies.setdefault(at, batching.stacked(self.trained[at], count))
        for step in self._steps:
            values[step.node] = self._applied(step, values, count, noted)
            for node in step.spent:
                del values[node]
        logits = values[self.trace.logits].reshape(count, -1)

        def backward(logit_gradients: Tensor) -> ParameterGradients:
            edges: list[Any] = [*(edge for _, edge in noted.values()), *copies.values()]
            at_logits = logit_gradients.T.to(logits.dtype)
            found = torch.autograd.grad(logits, edges, at_logits, allow_unused=True)
            backs = dict(zip([*noted, *copies], found, strict=True))
            pieces = [self._piece(at, noted, backs, count) for at in range(len(self.trained))]
            noted.clear()
            return ParameterGradients(with_biases(pieces))

        return Forward(logits.detach().T.double().contiguous(), backward)

    def _applied(self, step: _Step, values: dict[fx.Node, Any], count: int, noted: _Noted) -> Any:
        node, own = step.node, self._own
        given = {each: values[each] for each in node.all_input_nodes}
        if node in self._layers and (data := data_of(node)) not in own:  # Such as positions.
            given[data], own = batching.stacked(given[data], count), own | {data}
        if step.operation is None:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                step.operation = self._operation(node, own, list(given.values()))
        output = step.operation(*given.values())
        if kind_of(node) is aten.conv2d and output.ndim == 4:  # Pooling is much faster this way.
            output = output.contiguous(memory_format=torch.channels_last)
        if node in self._layers and output.requires_grad:
            noted[node] = given[data_of(node)].detach(), get_gradient_edge(output)
        return output

    def _operation(self, node: fx.Node, own: set[fx.Node], values: Sequence[Any]) -> Operation:
        source = node.all_input_nodes[0] if kind_of(node) is aten.relu else None
        if source and len(source.users) == 1 and kind_of(source) in _FRESH:
            return _relu_in_place
        return batching.batched(node, own, values)

    def _piece(self, at: int, noted: _Noted, backs: dict[Any, Any], count: int) -> Piece:
        layer, formula = self._formulas.get(at, (None, None))
        if (back := backs.get(layer or at)) is None:  # The logits do not depend on it.
            return Whole(self.trained[at].new_zeros(1, 1).expand(count, self.trained[at].numel()))
        return (
            formula(noted[layer][0], back) if layer and formula else Whole(back.reshape(count, -1))
        )


def _relu_in_place(fresh: Tensor) -> Tensor:
    """It saves memory. But overwriting a view would bypass where its gradient is asked for."""
    return fresh.relu() if fresh._is_view() else fresh.relu_()


def _known_layers(trace: Trace, trained: dict[fx.Node, int]) -> set[fx.Node]:
    """The layers with a trained weight, all of whose weights are frozen or used nowhere else."""
    uses = Counter(at for node, at in trained.items() for _ in node.users)
    layers = set()
    for node in trace.operations:
        weights = formulas_for(node)
        are_plain = (w in trace.tensors and uses[trained.get(w, -1)] <= 1 for w in weights)
        if any(weight in trained for weight in weights) and all(are_plain):
            layers.add(node)
    return layers


def _steps_of(trace: Trace) -> list[_Step]:
    steps = [_Step(node) for node in trace.operations]
    last_use = {given: step for step in steps for given in step.node.all_input_nodes}
    for node, step in last_use.items():
        if node is not trace.logits:
            step.spent.append(node)
    return steps
