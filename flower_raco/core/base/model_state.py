"""Fingerprints of what a model holds, which show whether running it changed anything.

Networks and encoders are both vetted with these.
"""

import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from logging import Logger
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

State = dict[str, object]
"""A comparable fingerprint of each value, by its dotted name."""

_PLAIN = type(None), bool, int, float, complex, str, bytes, bytearray, np.generic
_SHARED = type, ModuleType, Logger
"""What belongs to the whole program, and may change for reasons that are not the model's."""


def weights_of(module: nn.Module) -> State:
    """Return the fingerprints of a module's parameters and buffers."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: fingerprint(tensor) for name, tensor in tensors}


def state_of(parts: Mapping[str, object]) -> State:
    """Return the fingerprints of all that some objects hold, through attributes and containers.

    Args:
        parts: The objects, by the names with which their values' names start.
    """
    state: State = {}
    seen: set[int] = set()
    waiting = deque(parts.items())
    while waiting:
        name, value = waiting.popleft()
        state[name] = fingerprint(value)
        if id(value) not in seen:
            seen.add(id(value))
            waiting.extend((f"{name}.{key}", member) for key, member in _members(value))
    return state


def first_change(before: State, after: State) -> str | None:
    """Return the name of a value that was changed, added or removed, or None if none was."""
    return next((name for name in after | before if before.get(name) != after.get(name)), None)


def fingerprint(value: object) -> object:
    """Return what tells a tensor, an array, a random generator or a plain value from another.

    For any other object it is the type. A checksum is enough, since this looks for mistakes.
    """
    if isinstance(value, Tensor):
        entries = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        entries.copy_(value.detach().to_dense().flatten())
        return value.shape, value.dtype, zlib.crc32(entries.view(torch.uint8).numpy().data)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, zlib.crc32(value.tobytes())
    if isinstance(value, torch.Generator):
        return fingerprint(value.get_state())
    if isinstance(value, np.random.Generator):
        return state_of({"": value.bit_generator.state})
    if isinstance(value, np.random.RandomState):
        return state_of({"": value.get_state(legacy=False)})
    if type(value) is random.Random:
        return value.getstate()
    return repr(value) if isinstance(value, _PLAIN) else type(value)


def _members(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | deque | AbstractSet):
        yield from enumerate(value)
    elif not isinstance(value, _SHARED):
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):  # These are named as in a state dict.
            for group in ("_parameters", "_buffers", "_modules"):
                yield from attributes.pop(group).items()
        yield from attributes.items()
