"""Changes to a trace that leave its logits as they are, and make it cheaper to run on a batch."""

from typing import Any

from torch import fx

from flower_raco.gradients.dropout import mask_for
from flower_raco.gradients.nodes import (
    arguments_of,
    aten,
    data_of,
    is_entry_by_entry,
    kind_of,
    shape_of,
)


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
