"""Reading the nodes of a trace. Each is one of torch's own operations, or a value given to them.

What a network does to a batch of one record, as a fixed list of torch's own operations.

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

from flower_raco.core.gradients.backend import mask_for

aten: Any = torch.ops.aten


def kind_of(node: fx.Node) -> Any:
    """A node's operation, whichever of its overloads it is."""
    return getattr(node.target, "overloadpacket", node.target)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An operation's arguments by their names, with the defaults filled in."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def data_of(layer: fx.Node) -> Any:
    """The argument of a layer that is its input, and not one of its weights."""
    return layer.args[1 if kind_of(layer) in (aten.embedding, aten.addmm) else 0]


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """The shape of a node's tensor in a batch of one record."""
    return tuple(node.meta["val"].shape)


def is_entry_by_entry(node: fx.Node) -> bool:
    """Whether each entry of the node's tensor follows from its inputs' entries in that place."""
    tags = getattr(node.target, "tags", ())
    is_random = torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not is_random and isinstance(node.meta["val"], Tensor)


def rewrite(graph: fx.Graph) -> None:
    for check in _nodes(graph, aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    for dropout in _nodes(graph, aten.native_dropout.default):
        _draw_mask_apart(dropout)
    for norm in _nodes(graph, aten._native_batch_norm_legit_no_training.default):
        _scale_apart(norm)
    for pick in _nodes(graph, aten.select.int):
        _skip_other_positions(pick)


def _draw_mask_apart(dropout: fx.Node) -> None:
    """Make dropout a product with a mask that no record has a part in, and that all share."""
    given: Any
    given, rate, is_on = dropout.args
    if not is_on or any(user.args[1:] != (0,) for user in dropout.users):
        return
    like = given.meta["val"]
    layout = tuple(like.shape), like.stride(), like.dtype, like.device
    mask = _before(dropout, mask_for, (*layout, rate), like)
    product = _before(dropout, aten.mul.Tensor, (given, mask), like)
    for user in list(dropout.users):
        user.replace_all_uses_with(product)
        dropout.graph.erase_node(user)
    dropout.graph.erase_node(dropout)


def _scale_apart(norm: fx.Node) -> None:
    """Apply a resting batch norm's trained weight and bias after it, as plain arithmetic."""
    weight: Any
    bias: Any
    _, weight, bias, *_ = norm.args
    if not (weight and bias and weight.meta["val"].requires_grad) or len(norm.users) != 1:
        return
    (plain,) = norm.users
    users, like = list(plain.users), plain.meta["val"]
    shape, result, following = [-1, *[1] * (like.ndim - 2)], plain, plain.next
    for operation, given in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
        by_channel = _before(
            following, aten.view.default, (given, shape), given.meta["val"].view(shape)
        )
        result = _before(following, operation, (result, by_channel), like)
    for user in users:
        user.replace_input_with(plain, result)
    norm.args = (norm.args[0], None, None, *norm.args[3:])


def _skip_other_positions(pick: fx.Node) -> None:
    """Where one position of a sequence is picked, have the layers before that work on it alone.

    A transformer classifies by its first token, so most of its last block is of no use elsewhere.
    """
    source: Any
    axis: Any
    place: Any
    source, axis, place = pick.args
    shape = shape_of(source)
    axis, place = axis % len(shape) - len(shape), place % shape[axis]  # Counted from the last axis.
    if axis in (-1, -len(shape)):
        return

    def is_long(node: fx.Node) -> bool:
        return shape_of(node)[axis:][:1] == (shape[axis],) and len(shape_of(node)) >= -axis

    narrowed = {pick}
    for node in reversed(pick.graph.nodes):
        serves_the_pick = node.users and narrowed.issuperset(node.users)
        if serves_the_pick and _by_position(node, axis) and len(shape_of(node)) == len(shape):
            narrowed |= {node} if is_long(node) else set()
    for node in narrowed - {pick}:
        for given in filter(is_long, set(_by_position(node, axis)) - narrowed):
            arguments = given, axis, place, place + 1
            node.replace_input_with(
                given, _before(node, aten.slice.Tensor, arguments, _one(given, axis))
            )
    for node in narrowed - {pick}:
        node.meta["val"] = _one(node, axis)
    if source in narrowed:
        pick.update_arg(2, 0)


def _by_position(node: fx.Node, axis: int) -> list[fx.Node]:
    """If an operation treats each position along an axis alone, its inputs that may have that."""
    if is_entry_by_entry(node):
        return node.all_input_nodes
    is_norm = (
        kind_of(node) is aten.layer_norm and len(arguments_of(node)["normalized_shape"]) < -axis
    )
    is_dense = kind_of(node) is aten.linear and len(shape_of(arguments_of(node)["weight"])) == 2
    has_plain_weights = all(each.op == "placeholder" for each in node.all_input_nodes[1:])
    return [data_of(node)] if (is_norm or is_dense) and has_plain_weights else []


def _one(node: fx.Node, axis: int) -> Any:
    """A stand-in for the node's tensor, with one position along an axis."""
    return node.meta["val"].narrow(axis, 0, 1)


def _before(node: fx.Node, target: Any, arguments: Any, like: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, arguments)
    new.meta["val"] = like
    return new


def _nodes(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=target))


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
