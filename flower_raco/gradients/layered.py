"""The path for networks of known layers: one backward pass, as far as the layers' outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from flower_raco.gradients.clipping import Forward
from flower_raco.gradients.dropout import SharedDropout, reseed
from flower_raco.gradients.layers import formulas_for
from flower_raco.gradients.pieces import Pieces
from flower_raco.gradients.tracing import DROPOUT, operation_of


class Layered:
    """Gets per-record gradients from each layer's input and the gradient at its output.

    It works on a traced copy of the network, and so leaves no hook on the model.
    """

    def __init__(self, graph: fx.GraphModule, trained: Sequence[nn.Parameter]) -> None:
        self._calls: list[tuple[Tensor, GradientEdge]] = []
        layers = []
        for node in graph.graph.nodes:
            if operation_of(graph, node) in DROPOUT:
                _replace(graph, node, SharedDropout(_callee(graph, node)))
            elif node.op == "call_module" and formulas_for(layer := _callee(graph, node)):
                is_trained = any(parameter.requires_grad for parameter in layer.parameters())
                layers += [layer] if is_trained else []
                _replace(graph, node, _Watched(layer, self._calls.append if is_trained else None))
            elif operation_of(graph, node) is nn.ReLU and _is_spent(graph, node.all_input_nodes[0]):
                _replace(graph, node, nn.ReLU(inplace=True))
        graph.recompile()
        self._graph = graph
        owners = {
            id(parameter): (at, layer, (formulas_for(layer) or {})[name])
            for at, layer in enumerate(layers)
            for name, parameter in layer.named_parameters()
        }
        self._formulas = [owners[id(parameter)] for parameter in trained]

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        reseed(seed, inputs.device)
        self._calls.clear()
        logits = self._graph.forward(inputs).reshape(len(inputs), -1)
        calls, self._calls[:] = list(self._calls), []

        def backward(logit_gradients: Tensor) -> Pieces:
            at_logits, edges = logit_gradients.T.to(logits.dtype), [edge for _, edge in calls]
            backs = torch.autograd.grad(logits, edges, at_logits)
            pieces = [
                formula(layer, calls[at][0], backs[at]) for at, layer, formula in self._formulas
            ]
            calls.clear()
            return Pieces(pieces)

        return Forward(logits.detach().T.double().contiguous(), backward)


class _Watched(nn.Module):
    """Reports a layer's input, and where to ask for the gradient at its output."""

    def __init__(self, layer: nn.Module, report: Callable[[Any], None] | None) -> None:
        super().__init__()
        self.layer, self.report = layer, report

    def forward(self, given: Tensor) -> Tensor:
        output: Tensor = self.layer(given)
        if isinstance(self.layer, nn.Conv2d):  # Pooling and convolving are much faster this way.
            output = output.contiguous(memory_format=torch.channels_last)
        if self.report and output.requires_grad:
            self.report((given.detach(), get_gradient_edge(output)))
        return output


def _is_spent(graph: fx.GraphModule, node: fx.Node) -> bool:
    """Whether the one operation that takes this output may overwrite it, which saves memory."""
    return len(node.users) == 1 and operation_of(graph, node) is _Watched and node.meta["is_whole"]


def _callee(graph: fx.GraphModule, node: fx.Node) -> Any:
    return graph.get_submodule(str(node.target)) if node.op == "call_module" else node.target


def _replace(graph: fx.GraphModule, node: fx.Node, operation: nn.Module) -> None:
    node.op, node.target = "call_module", f"operation_{node.name}"
    graph.add_module(node.target, operation)
