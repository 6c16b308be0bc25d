"""The path for networks that have a trace: one backward pass, as far as the trained layers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from flower_raco.gradients import batching
from flower_raco.gradients.batching import Operation
from flower_raco.gradients.clipping import Forward
from flower_raco.gradients.dropout import reseed
from flower_raco.gradients.layers import formulas_for
from flower_raco.gradients.nodes import arguments_of, aten, data_of, kind_of
from flower_raco.gradients.path import Called, Path
from flower_raco.gradients.pieces import Piece, Pieces, Whole, with_biases
from flower_raco.gradients.tracing import Trace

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


class Layered(Path):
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

        def backward(logit_gradients: Tensor) -> Pieces:
            edges: list[Any] = [*(edge for _, edge in noted.values()), *copies.values()]
            at_logits = logit_gradients.T.to(logits.dtype)
            found = torch.autograd.grad(logits, edges, at_logits, allow_unused=True)
            backs = dict(zip([*noted, *copies], found, strict=True))
            pieces = [self._piece(at, noted, backs, count) for at in range(len(self.trained))]
            noted.clear()
            return Pieces(with_biases(pieces))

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
