"""Tells whether a network is made only of operations that are known to treat each record alone."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from flower_raco.gradients.layers import formulas_for

DROPOUT: set[Any] = {nn.Dropout, nn.Dropout1d, nn.Dropout2d, functional.dropout}
_RESHAPING = {"view", "reshape", torch.reshape, operator.getitem}
_SIZING = {"size", getattr, operator.getitem}
_WITHIN_A_RECORD = {
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Hardswish, nn.Identity, nn.Flatten, nn.Unflatten),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
    *(functional.relu, functional.leaky_relu, functional.elu, functional.gelu, functional.silu),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d),
    *(torch.relu, torch.tanh, torch.sigmoid, torch.flatten, torch.add, torch.reshape),
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *("relu", "tanh", "sigmoid", "flatten", "view", "reshape", "contiguous"),
    *("mean", "squeeze", "unsqueeze"),
    *DROPOUT,
}
_SOFTMAX = {nn.LogSoftmax, functional.log_softmax}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def traced(module: nn.Module, examples: Tensor) -> fx.GraphModule | None:
    """The module as a graph with no operation in place, or None if `Layered` cannot take it.

    Every operation must be known to treat each record alone, and each trained parameter must be
    used exactly once.
    """
    if any("forward" in vars(m) or any(getattr(m, h) for h in _HOOKS) for m in module.modules()):
        return None
    try:
        graph = fx.symbolic_trace(nn.Sequential(module))
        for node in graph.graph.nodes:
            _leave_inputs_alone(graph, node)
        sure = all(_keeps_records_apart(graph, examples[:count]) for count in (1, 2, 3))
    except Exception:  # Tracing runs the user's code on stand-ins, which may fail in any way.
        return None
    layers = [graph.get_submodule(n.target) for n in graph.graph.find_nodes(op="call_module")]
    used = sorted(id(p) for layer in layers for p in layer.parameters() if p.requires_grad)
    once_each = used == sorted(id(p) for p in module.parameters() if p.requires_grad)
    return graph if sure and once_each else None


def operation_of(graph: Any, node: fx.Node) -> Any:
    """The operation at a node: a layer's class, a function, or a method's name."""
    return type(graph.get_submodule(node.target)) if node.op == "call_module" else node.target


def _leave_inputs_alone(graph: fx.GraphModule, node: fx.Node) -> None:
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
    if node.op == "call_method" and node.target == "view":
        node.target = "reshape"  # It works in any memory layout.
    if node.op == "call_module" and getattr(
        graph.get_submodule(str(node.target)), "inplace", False
    ):
        layer: Any = copy.copy(graph.get_submodule(str(node.target)))
        layer.inplace = False
        graph.set_submodule(str(node.target), layer)


def _keeps_records_apart(graph: fx.GraphModule, examples: Tensor) -> bool:
    """Whether every operation is a known one, and leaves the records along the first axis."""
    run = fx.Interpreter(graph, garbage_collect_values=False)
    run.run(examples)
    for node, value in run.env.items():
        given = [run.env[each] for each in node.all_input_nodes]
        node.meta["is_whole"] = isinstance(value, Tensor) and not value._is_view()
        tensors = [each for each in given if isinstance(each, Tensor)]
        if not isinstance(value, Tensor):  # The number of records may only serve to reshape.
            only_reshapes = all(user.target in _RESHAPING for user in node.users)
            if operation_of(graph, node) not in _SIZING or not only_reshapes:
                return False
        elif (
            len(value) != len(examples)
            or len({each.ndim for each in tensors}) > 1
            or (node.op not in ("placeholder", "output") and not _is_known(graph, node, value))
        ):
            return False
    return True


def _is_known(graph: fx.GraphModule, node: fx.Node, value: Tensor) -> bool:
    operation = operation_of(graph, node)
    layer = graph.get_submodule(str(node.target)) if node.op == "call_module" else None
    if operation in _SOFTMAX:
        axis: Any = getattr(layer, "dim", node.kwargs.get("dim"))
        return axis is not None and bool(axis % value.ndim)
    if layer is not None and operation in (nn.BatchNorm1d, nn.BatchNorm2d):
        frozen = not any(parameter.requires_grad for parameter in layer.parameters())
        return frozen and not layer.training and layer.running_mean is not None
    if layer is not None and formulas_for(layer):
        return True
    return node.op != "get_attr" and operation in _WITHIN_A_RECORD and "out" not in node.kwargs
