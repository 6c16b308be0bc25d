"""Applies one operation of a trace to many records at once, and keeps them apart.

A value is a record's *own* if it follows from the inputs or from a trained parameter, and is
*shared* otherwise. All records' own values are stacked along a first axis. That takes the place
of the trace's first axis if its length is 1, as in a batch of one, and otherwise goes before it.
"""

import operator
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.func import vmap
from torch.utils._pytree import tree_map_only

from flower_raco.core.gradients.backend import replaying
from flower_raco.core.gradients.tracing import (
    arguments_of,
    aten,
    data_of,
    is_entry_by_entry,
    kind_of,
    shape_of,
)

Operation = Callable[..., Any]
"""A function of the values of a node's `all_input_nodes`."""

_BATCH_RANKS = {
    **dict.fromkeys([aten.conv1d, aten.max_pool1d, aten.avg_pool1d], range(3, 4)),
    **dict.fromkeys([aten.conv2d, aten.max_pool2d, aten.avg_pool2d], range(4, 5)),
    **dict.fromkeys([aten.conv3d, aten.max_pool3d, aten.avg_pool3d], range(5, 6)),
    **dict.fromkeys([aten.linear, aten.group_norm], range(2, 99)),
    aten._native_batch_norm_legit_no_training: range(2, 99),
    aten.adaptive_avg_pool2d: range(4, 5),
}
"""Layers that treat each entry of their input's first axis alone, at inputs of these ranks."""
_RESHAPING = {aten.view, aten.reshape, aten._unsafe_view, aten.squeeze, aten.unsqueeze}
_OF_SHAPE_ALONE = {
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like),
}
"""Operations that read no value of their input. All records share what they give."""
_INDICES = {"index", "indices", "offsets", "target", "sorter"}
"""The names that torch gives to arguments whose entries are places in another tensor."""
_INDEXING_APART = {aten.index, aten.index_select, aten.gather, aten.scatter, aten.index_put}
"""The operations with such an argument whose rule in `vmap` keeps each index within its record."""


def may_cross(operation: Any) -> bool:
    """Whether, under `vmap`, one record's index could reach into another record's tensor.

    Some of its rules join all the records' tensors into one, and shift each record's indices.
    """
    declared = operation._schema.arguments
    has_indices = any(a.name in _INDICES and "Tensor" in str(a.type) for a in declared)
    return has_indices and operation.overloadpacket not in _INDEXING_APART


def is_own(node: fx.Node, own: Container[fx.Node]) -> bool:
    return kind_of(node) not in _OF_SHAPE_ALONE and any(n in own for n in node.all_input_nodes)


def stacked(value: Tensor, count: int) -> Tensor:
    """The same value of the trace for each of so many records, with nothing copied."""
    return _stacked(value.expand(count, *value.shape))


def alone(node: fx.Node) -> Operation:
    """The node's operation as it stands in the trace."""
    inputs = node.all_input_nodes

    def apply(*values: Any) -> Any:
        known = dict(zip(inputs, values, strict=True)).__getitem__
        args, keywords = fx.map_arg((node.args, node.kwargs), known)
        return node.target(*args, **keywords)  # type: ignore[operator]

    return apply


def batched(node: fx.Node, own: Container[fx.Node], values: Sequence[Any]) -> Operation:
    """The fastest way to apply an operation to stacked values, such as these.

    A known layer takes the stack as its batch. Torch's `vmap` lifts most other operations, and the
    rest go a record at a time.
    """
    inputs, kind = node.all_input_nodes, kind_of(node)
    if kind is operator.getitem or not any(each in own for each in inputs):
        return alone(node)
    if kind in _OF_SHAPE_ALONE:
        return lambda first, *more: alone(node)(first[0].reshape(shape_of(inputs[0])), *more)
    if kind in _RESHAPING and node.target is not aten.view.dtype:
        shape = _stacked(torch.empty(1, *shape_of(node), device="meta")).shape[1:]
        return lambda given: given.reshape(len(given), *shape)
    if _takes_a_batch(node, own):
        return alone(node)
    if may_cross(node.target):
        return partial(_one_by_one, node, own)
    lifted = partial(_vectorised, node, own)
    with suppress(RuntimeError):
        lifted(*values)
        return lifted
    return partial(_one_by_one, node, own)


def _takes_a_batch(node: fx.Node, own: Container[fx.Node]) -> bool:
    """Whether the operation itself is known to keep apart the entries of its first axis."""
    kind, given = kind_of(node), [each for each in node.all_input_nodes if each in own]
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if kind is aten.embedding:
        return given == [data_of(node)] and len(shape_of(given[0])) > 0
    if any(shape_of(each)[:1] != (1,) for each in given):
        return False
    ranks, arguments = {len(shape_of(each)) for each in given}, arguments_of(node)
    if kind is aten.scaled_dot_product_attention:
        are_own = all(arguments[name] in own for name in ("query", "key", "value"))
        return are_own and ranks == {4} and not arguments["dropout_p"]
    if is_entry_by_entry(node):
        return ranks == {len(shape_of(node))} and shape_of(node)[0] == 1
    if given != [data_of(node)]:
        return False
    if kind is aten.layer_norm:
        return min(ranks) > len(arguments["normalized_shape"])
    return min(ranks) in _BATCH_RANKS.get(kind, ())


def _vectorised(node: fx.Node, own: Container[fx.Node], *values: Any) -> Any:
    axes = tuple(0 if each in own else None for each in node.all_input_nodes)
    found = vmap(alone(node), axes, randomness="same")(*_apart(node, own, values))
    return tree_map_only(Tensor, _stacked, found)


def _one_by_one(node: fx.Node, own: Container[fx.Node], *values: Any) -> Any:
    apart = _apart(node, own, values)
    rows = {at: apart[at].unbind() for at, n in enumerate(node.all_input_nodes) if n in own}
    first, operation = next(iter(rows.values())), alone(node)
    found = [
        operation(*(rows[at][record] if at in rows else each for at, each in enumerate(apart)))
        for record in replaying(len(first), first[0].device)
    ]
    if isinstance(found[0], Tensor):
        return _stacked(torch.stack(found))
    return [_stacked(torch.stack(each)) for each in zip(*found, strict=True)]


def _apart(node: fx.Node, own: Container[fx.Node], values: Sequence[Any]) -> list[Any]:
    """The values, with each own one as (records, *its shape in the trace)."""
    pairs = zip(node.all_input_nodes, values, strict=True)
    return [v.unsqueeze(1) if n in own and shape_of(n)[:1] == (1,) else v for n, v in pairs]


def _stacked(apart: Tensor) -> Tensor:
    return apart.squeeze(1) if apart.shape[1:2] == (1,) else apart
