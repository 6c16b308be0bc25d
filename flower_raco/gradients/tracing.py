"""What a network does to a batch of one record, as a fixed list of torch's own operations.

A trace has no branch, keeps nothing from one pass to the next, and overwrites nothing. It never
sees a second record, so no code of the network's author can mix two.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import BackwardCFunction
from torch.export.graph_signature import InputKind, OutputKind

from flower_raco.gradients.rewriting import rewrite


@dataclass(frozen=True)
class Trace:
    operations: list[fx.Node]
    inputs: list[fx.Node]
    logits: fx.Node
    tensors: dict[fx.Node, Tensor]
    """The network's own parameters, buffers and constants, by the nodes that stand for them."""


def traced(module: nn.Module, example: list[Tensor]) -> Trace | None:
    """The module's trace on one record's inputs, or None if it has none.

    A network has none if it branches on a record's values, or has a backward pass of its own.
    """
    try:
        if has_own_backward(module(*(each.clone() for each in example))):
            return None
        with _silence():
            program = torch.export.export(module, tuple(example)).run_decompositions({})
    except Exception:  # Tracing runs the user's code on stand-ins, which may fail in any way.
        return None
    graph, signature = program.graph, program.graph_signature
    if not all(map(_has_fixed_shape, graph.nodes)) or graph.find_nodes(op="get_attr"):
        return None
    rewrite(graph)
    named = {
        **program.constants,
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    given = list(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    results = zip(graph.output_node().args[0], signature.output_specs, strict=True)
    (logits,) = (node for node, spec in results if spec.kind is OutputKind.USER_OUTPUT)
    inputs = [node for node, spec in given if spec.kind is InputKind.USER_INPUT]
    tensors: dict[fx.Node, Any] = {
        n: named.get(s.target or "") for n, s in given if n not in inputs
    }
    operations = [node for node in graph.nodes if node.op == "call_function"]
    is_whole = all(isinstance(tensor, Tensor) for tensor in tensors.values())
    return Trace(operations, inputs, logits, tensors) if is_whole else None


def _has_fixed_shape(node: fx.Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return all(
        each is None or (isinstance(each, Tensor) and all(type(n) is int for n in each.shape))
        for each in values
    )


def has_own_backward(logits: Tensor) -> bool:
    """Whether a custom function or a module's hook shapes the gradient, which a trace loses."""
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += (earlier for earlier, _ in step.next_functions)
    return any(isinstance(step, BackwardCFunction) for step in seen)


@contextmanager
def _silence() -> Iterator[None]:
    """Keep torch from printing a graph that it could not finish. There are other paths."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
