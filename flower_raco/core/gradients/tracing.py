"""Traces a network: records what it does to a batch of one record as a list of torch operations.

A trace has no branches, keeps no state between passes, and overwrites no tensor. The network's own
code never sees a second record, so it cannot mix two records.

This module makes a trace, has helpers that read its nodes, and rewrites a few operations so that
they run faster on a batch.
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

aten: Any = torch.ops.aten
"""The namespace of torch's built-in operations."""


@dataclass(frozen=True)
class Trace:
    """A network's forward pass on a batch of one record, as nodes of a `torch.fx` graph."""

    operations: list[fx.Node]
    """The operations, in the order in which they run."""
    inputs: list[fx.Node]
    """The nodes that stand for the network's arguments."""
    logits: fx.Node
    """The node that holds the network's result."""
    tensors: dict[fx.Node, Tensor]
    """The network's own parameters, buffers and constants, by the nodes that stand for them."""


def trace_network(module: nn.Module, example: list[Tensor]) -> Trace | None:
    """Trace a network with `torch.export`.

    Args:
        module: The network. Tracing may leave fake tensors in its attributes, so pass a copy.
        example: The network's arguments for a batch of one synthetic record.

    Returns:
        The trace, or None if the network cannot be traced. That happens if it branches on a
        record's values, sizes an array by them, or has a custom backward pass.
    """
    try:
        if has_custom_backward(module(*(argument.clone() for argument in example))):
            return None
        with _silenced():
            program = torch.export.export(module, tuple(example)).run_decompositions({})
    except Exception:  # Tracing runs the user's code on fake tensors, which may fail in any way.
        return None
    graph, signature = program.graph, program.graph_signature
    if not all(map(_has_fixed_shape, graph.nodes)) or graph.find_nodes(op="get_attr"):
        return None
    for target, rewrite in _REWRITES.items():
        for node in graph.find_nodes(op="call_function", target=target):
            rewrite(node)
    named: dict[Any, Any] = dict(program.constants)
    named |= module.named_parameters(remove_duplicate=False)
    named |= module.named_buffers(remove_duplicate=False)
    sources = list(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    results = zip(graph.output_node().args[0], signature.output_specs, strict=True)
    (logits,) = (node for node, spec in results if spec.kind is OutputKind.USER_OUTPUT)
    inputs = [node for node, spec in sources if spec.kind is InputKind.USER_INPUT]
    tensors: dict[fx.Node, Any] = {n: named.get(s.target) for n, s in sources if n not in inputs}
    operations = [node for node in graph.nodes if node.op == "call_function"]
    is_complete = all(isinstance(tensor, Tensor) for tensor in tensors.values())
    return Trace(operations, inputs, logits, tensors) if is_complete else None


def has_custom_backward(logits: Tensor) -> bool:
    """Return whether a custom autograd function or a module's hook is part of the backward pass.

    A trace would lose such a step, and compute another gradient.

    Args:
        logits: The output of a forward pass that ran with gradients on.
    """
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += (earlier for earlier, _ in step.next_functions)
    return any(isinstance(step, BackwardCFunction) for step in seen)


def _has_fixed_shape(node: fx.Node) -> bool:
    """Return whether a node holds only tensors, with shapes that do not depend on any values."""
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    present = (each for each in values if each is not None)
    return all(isinstance(t, Tensor) and all(type(n) is int for n in t.shape) for t in present)


@contextmanager
def _silenced() -> Iterator[None]:
    """Stop torch from printing a graph that it failed to trace. Another backend will be used."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def kind_of(node: fx.Node) -> Any:
    """Return a node's operation without its overload, such as `aten.add` for `aten.add.Tensor`.

    Args:
        node: Any node of a trace.
    """
    return getattr(node.target, "overloadpacket", node.target)


def name_of(node: fx.Node) -> str:
    """Return an operation's name without its namespace and overload, such as "add".

    Args:
        node: A node that calls one of torch's operations.
    """
    return str(node.target).removeprefix("aten.").rpartition(".")[0]


def described(node: fx.Node) -> str:
    """Return the names of an operation and of the innermost layer that calls it, for a message.

    Args:
        node: A node that calls one of torch's operations.
    """
    layers = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    layer = layers[-1].removeprefix("module").removeprefix(".") if layers else ""
    return f"{name_of(node)} in the layer {layer!r}" if layer else name_of(node)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return an operation's arguments by name, with the defaults filled in.

    Args:
        node: A node that calls one of torch's operations.
    """
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    passed = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    return {each.name: passed.get(each.name, each.default_value) for each in declared}


def input_of(layer: fx.Node) -> Any:
    """Return the argument of a layer that holds its input, as opposed to its weights.

    Args:
        layer: A node that calls a layer, such as `aten.linear`.
    """
    return layer.args[1 if kind_of(layer) in (aten.embedding, aten.addmm) else 0]


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """Return the shape that a node's tensor has in a batch of one record.

    Args:
        node: A node whose value is a single tensor.
    """
    return tuple(node.meta["val"].shape)


def is_elementwise(node: fx.Node) -> bool:
    """Return whether each entry of a node's result depends only on the same entry of its inputs.

    Args:
        node: Any node of a trace. An operation that draws random numbers does not count.
    """
    tags = getattr(node.target, "tags", ())
    is_random = torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not is_random and isinstance(node.meta["val"], Tensor)


def dropout_mask(shape: list[int], strides: list[int], rate: float, **options: Any) -> Tensor:
    """Draw the factors by which dropout would multiply one record's tensor.

    Args:
        shape: The tensor's shape.
        strides: The tensor's strides, which decide the order of the draws.
        rate: The probability that an entry is dropped.
        **options: The tensor's `dtype` and `device`.

    Returns:
        A tensor that holds 0 for each dropped entry, and 1 / (1 - rate) elsewhere.
    """
    ones = torch.ones_like(torch.empty_strided(shape, strides, **options))
    return nn.functional.dropout(ones, rate)


def _share_dropout_mask(dropout: fx.Node) -> None:
    """Rewrite dropout as a product with a mask that is drawn once and shared by all records."""
    source, rate, is_training = arguments_of(dropout).values()
    if not is_training or any(user.args[1:] != (0,) for user in dropout.users):
        return
    like = source.meta["val"]
    mask = _insert_before(dropout, dropout_mask, ([*like.shape], [*like.stride()], rate), like)
    mask.kwargs = {"dtype": like.dtype, "device": like.device}
    product = _insert_before(dropout, aten.mul.Tensor, (source, mask), like)
    for user in list(dropout.users):
        user.replace_all_uses_with(product)
        dropout.graph.erase_node(user)
    dropout.graph.erase_node(dropout)


def _split_batch_norm(norm: fx.Node) -> None:
    """Apply the trained weight and bias of an eval-mode batch norm as separate, later operations.

    The normalisation itself then uses only values that are the same for all records, so it can run
    on the whole batch.
    """
    _, weight, bias, *_ = arguments_of(norm).values()
    if not (weight and bias and weight.meta["val"].requires_grad) or len(norm.users) != 1:
        return
    (normalised,) = norm.users
    users, like = list(normalised.users), normalised.meta["val"]
    shape, result, following = [-1, *[1] * (like.ndim - 2)], normalised, normalised.next
    for operation, parameter in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
        reshaped = parameter.meta["val"].view(shape)
        by_channel = _insert_before(following, aten.view.default, (parameter, shape), reshaped)
        result = _insert_before(following, operation, (result, by_channel), like)
    for user in users:
        user.replace_input_with(normalised, result)
    norm.args = (norm.args[0], None, None, *norm.args[3:])


def _skip_unused_positions(select: fx.Node) -> None:
    """If a trace selects one position of a sequence, run earlier layers on only that position.

    This applies only to layers that treat each position separately.

    A transformer classifies by its first token, so most of its last block is wasted on the other
    tokens.
    """
    source, axis, position = arguments_of(select).values()
    shape = shape_of(source)
    position = position % shape[axis]
    axis = axis % len(shape) - len(shape)  # Count from the last axis, as broadcasting does.
    if axis in (-1, -len(shape)):
        return

    def has_all_positions(node: fx.Node) -> bool:
        return bool(len(shape_of(node)) >= -axis and shape_of(node)[axis] == shape[axis])

    narrowed = {select}
    for node in reversed(select.graph.nodes):
        is_only_selected = node.users and narrowed.issuperset(node.users)
        can_narrow = is_only_selected and _positionwise_inputs(node, axis)
        if can_narrow and len(shape_of(node)) == len(shape) and has_all_positions(node):
            narrowed.add(node)
    for node in narrowed - {select}:
        for wide in filter(has_all_positions, set(_positionwise_inputs(node, axis)) - narrowed):
            arguments = wide, axis, position, position + 1
            like = wide.meta["val"].narrow(axis, 0, 1)
            node.replace_input_with(wide, _insert_before(node, aten.slice.Tensor, arguments, like))
        node.meta["val"] = node.meta["val"].narrow(axis, 0, 1)
    if source in narrowed:
        select.update_arg(2, 0)


def _positionwise_inputs(node: fx.Node, axis: int) -> list[fx.Node]:
    """Return an operation's inputs, if it treats each sequence position along `axis` separately.

    A layer's weights are left out. The list is empty for an operation that may mix positions.
    """
    if is_elementwise(node):
        return node.all_input_nodes
    kind = kind_of(node)
    is_norm = kind is aten.layer_norm and len(arguments_of(node)["normalized_shape"]) < -axis
    is_dense = kind is aten.linear and len(shape_of(arguments_of(node)["weight"])) == 2
    has_plain_weights = all(weight.op == "placeholder" for weight in node.all_input_nodes[1:])
    return [input_of(node)] if (is_norm or is_dense) and has_plain_weights else []


def _insert_before(node: fx.Node, target: Any, arguments: Any, like: Any) -> fx.Node:
    """Insert a call before a node, and return it. `like` is a fake tensor like its result."""
    with node.graph.inserting_before(node):
        inserted = node.graph.call_function(target, arguments)
    inserted.meta["val"] = like
    return inserted


_REWRITES = {
    aten._assert_tensor_metadata.default: lambda check: check.graph.erase_node(check),
    aten.native_dropout.default: _share_dropout_mask,
    aten._native_batch_norm_legit_no_training.default: _split_batch_norm,
    aten.select.int: _skip_unused_positions,
}
"""For each operation that is rewritten in a new trace, the function that does so, in run order."""
