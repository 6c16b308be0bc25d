"""Applies one operation of a traced network to many records at once, without letting them mix.

A *trace* is the list of torch operations that a network runs on a batch of one record.

A value in the trace is *per-record* if it is computed from the inputs or from a trained parameter.
Any other value is *shared* by all records.

A per-record value is *stacked*: one tensor holds it for all records, along a first axis. If the
traced tensor's own first axis has length 1, as in a batch of one, the records' axis replaces it.
Otherwise the records' axis is added in front.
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

from flower_raco.core.gradients import alignment, tracing
from flower_raco.core.gradients.tracing import aten, kind_of, shape_of

Operation = Callable[..., Any]
"""A function that computes a traced operation's result from the values of its `all_input_nodes`."""

_BATCH_RANKS = {
    **dict.fromkeys([aten.conv1d, aten.max_pool1d, aten.avg_pool1d], range(3, 4)),
    **dict.fromkeys([aten.conv2d, aten.max_pool2d, aten.avg_pool2d], range(4, 5)),
    **dict.fromkeys([aten.conv3d, aten.max_pool3d, aten.avg_pool3d], range(5, 6)),
    **dict.fromkeys([aten.linear, aten.group_norm], range(2, 99)),
    aten._native_batch_norm_legit_no_training: range(2, 99),
    aten.adaptive_avg_pool2d: range(4, 5),
}
"""For each layer, the numbers of input dimensions at which it treats the first axis as a batch."""
_RESHAPING = {aten.view, aten.reshape, aten._unsafe_view, aten.squeeze, aten.unsqueeze}
_REDUCING = {
    *(aten.sum, aten.mean, aten.var, aten.std, aten.var_mean),
    *(aten.linalg_vector_norm, aten.adaptive_avg_pool1d),
}
"""Operations that add up entries of their first input, in an order that alignment can change."""
_USING_ONLY_SHAPE = {
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like),
}
"""Operations that read their input's shape and not its values, so all records get one result."""
_INDEX_ARGUMENTS = {"index", "indices", "offsets", "target", "sorter"}
"""The names that torch gives to arguments which hold indices into another tensor."""
_SAFE_INDEXING = {aten.index, aten.index_select, aten.gather, aten.scatter, aten.index_put}
"""The indexing operations for which `vmap` keeps each index within its own record's tensor."""


def may_index_other_records(operation: Any) -> bool:
    """Return whether, under `vmap`, one record's index could reach into another record's tensor.

    For some operations, `vmap` joins all records' tensors into one and offsets each record's
    indices. An index that is out of range then reads or writes a neighbour's values.

    Args:
        operation: An overload of a torch operation, such as `aten.embedding.default`.
    """
    declared = operation._schema.arguments
    has_indices = any(a.name in _INDEX_ARGUMENTS and "Tensor" in str(a.type) for a in declared)
    return has_indices and operation.overloadpacket not in _SAFE_INDEXING


def is_per_record(node: fx.Node, per_record: Container[fx.Node]) -> bool:
    """Return whether a traced operation's result can differ between records.

    Args:
        node: The operation.
        per_record: The earlier nodes whose values can differ between records.
    """
    has_record_input = any(source in per_record for source in node.all_input_nodes)
    return has_record_input and kind_of(node) not in _USING_ONLY_SHAPE


def stacked_copies(value: Tensor, count: int) -> Tensor:
    """Return a view that repeats a tensor for every record along a first axis, without copying.

    Args:
        value: A tensor with the shape that it has for a batch of one record. If its first axis has
            length 1, the records' axis replaces that axis.
        count: The number of records.
    """
    return _stacked(value.expand(count, *value.shape))


def as_traced(node: fx.Node) -> Operation:
    """Return a function that calls a traced operation, given its input nodes' values.

    Args:
        node: The operation. If `alignment` has an equivalent, that is called in its place.
    """
    sources = node.all_input_nodes
    function: Any = alignment.REPLACEMENTS.get(kind_of(node), node.target)
    if function in (aten.view.default, aten._unsafe_view.default):
        function = torch.reshape  # The traced view may not be possible in an aligned layout.

    def apply(*values: Any) -> Any:
        value_of = dict(zip(sources, values, strict=True)).__getitem__
        args, keywords = fx.map_arg((node.args, node.kwargs), value_of)
        return function(*args, **keywords)

    return apply


def batched(node: fx.Node, per_record: Container[fx.Node], values: Sequence[Any]) -> Operation:
    """Choose the fastest way to apply a traced operation to a batch without mixing its records.

    A *stacked* value is one tensor that holds all records' values along its first axis. A layer
    that is known to keep records apart takes that tensor as its batch. `vmap` handles most other
    operations, and the rest run on one record at a time.

    Args:
        node: The operation.
        per_record: The nodes whose values are stacked.
        values: Example values of the node's inputs, on which `vmap` is tried.

    Returns:
        A function of the values of the node's inputs. Its result is stacked if it can differ
        between records.
    """
    sources, kind = node.all_input_nodes, kind_of(node)
    if kind is operator.getitem or not any(source in per_record for source in sources):
        return as_traced(node)
    if kind in _USING_ONLY_SHAPE:
        return lambda first, *more: as_traced(node)(first[0].reshape(shape_of(sources[0])), *more)
    if kind in _RESHAPING and node.target is not aten.view.dtype:
        shape = _stacked(torch.empty(1, *shape_of(node), device="meta")).shape[1:]
        return lambda value: value.reshape(len(value), *shape)
    if _takes_a_batch(node, per_record):
        return as_traced(node)
    if not may_index_other_records(node.target):
        with suppress(RuntimeError):
            _apply_by_vmap(node, per_record, *values)
            return partial(_apply_by_vmap, node, per_record)
    return partial(_apply_one_by_one, node, per_record)


def _takes_a_batch(node: fx.Node, per_record: Container[fx.Node]) -> bool:
    """Return whether the operation is known to treat each index of its first axis separately."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    kind, arguments = kind_of(node), tracing.arguments_of(node)
    stacked = [source for source in node.all_input_nodes if source in per_record]
    if kind is aten.embedding:
        return stacked == [tracing.input_of(node)] and len(shape_of(stacked[0])) > 0
    if any(shape_of(source)[:1] != (1,) for source in stacked):
        return False
    ranks = {len(shape_of(source)) for source in stacked}
    if kind is aten.scaled_dot_product_attention:
        are_stacked = all(arguments[name] in per_record for name in ("query", "key", "value"))
        return are_stacked and ranks == {4} and not arguments["dropout_p"]
    if tracing.is_elementwise(node):
        return ranks == {len(shape_of(node))} and shape_of(node)[0] == 1
    if stacked != [tracing.input_of(node)]:
        return False
    if kind is aten.layer_norm:
        return min(ranks) > len(arguments["normalized_shape"])
    return min(ranks) in _BATCH_RANKS.get(kind, ())


def _apply_by_vmap(node: fx.Node, per_record: Container[fx.Node], *values: Any) -> Any:
    axes = tuple(0 if source in per_record else None for source in node.all_input_nodes)
    if kind_of(node) in _REDUCING and axes[0] == 0:
        values = alignment.for_reducing(values[0]), *values[1:]
    result = vmap(as_traced(node), axes, randomness="same")(*_unstacked(node, per_record, values))
    return tree_map_only(Tensor, _stacked, result)


def _apply_one_by_one(node: fx.Node, per_record: Container[fx.Node], *values: Any) -> Any:
    """Apply the operation to each record in turn. All records draw the same random numbers."""
    inputs = dict(zip(node.all_input_nodes, _unstacked(node, per_record, values), strict=True))
    rows = {source: value.unbind() for source, value in inputs.items() if source in per_record}
    device = inputs[next(iter(rows))].device
    is_cpu = device.type == "cpu"
    generator = torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]
    state, operation, results = generator.get_state(), as_traced(node), []
    for record in zip(*rows.values(), strict=True):
        generator.set_state(state)
        results.append(operation(*(inputs | dict(zip(rows, record, strict=True))).values()))
    if isinstance(results[0], Tensor):
        return _stacked(torch.stack(results))
    return [_stacked(torch.stack(output)) for output in zip(*results, strict=True)]


def _unstacked(node: fx.Node, per_record: Container[fx.Node], values: Sequence[Any]) -> list[Any]:
    """Give each per-record input of a node the shape (records, *its shape in a batch of one)."""
    pairs = zip(node.all_input_nodes, values, strict=True)
    return [v.unsqueeze(1) if n in per_record and shape_of(n)[:1] == (1,) else v for n, v in pairs]


def _stacked(value: Tensor) -> Tensor:
    """Drop the second axis of a (records, ...) tensor if its length is 1, as for a batch of one."""
    return value.squeeze(1) if value.shape[1:2] == (1,) else value
