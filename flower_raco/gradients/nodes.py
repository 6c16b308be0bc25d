"""Reading the nodes of a trace. Each is one of torch's own operations, or a value given to them."""

from typing import Any

import torch
from torch import Tensor, fx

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
