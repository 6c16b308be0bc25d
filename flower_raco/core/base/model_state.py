"""Fingerprints of a model's state, to detect whether running the model changed it.

A network or an encoder that remembers one record could let it affect the results for others, so
both are validated with these fingerprints.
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

_SCALAR_TYPES = type(None), bool, int, float, complex, str, bytes, bytearray, np.generic
_GLOBAL_TYPES = type, ModuleType, Logger
"""Types that are shared by the whole program. They are not searched, as other code changes them."""


def weights_of(module: nn.Module) -> State:
    """Return the fingerprints of a module's parameters and buffers.

    Args:
        module: The torch module.
    """
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: fingerprint(tensor) for name, tensor in tensors}


def state_of(parts: Mapping[str, object]) -> State:
    """Return the fingerprint of every value reachable through attributes and containers.

    Args:
        parts: The objects to start from. Each key becomes the prefix of its values' dotted names.
    """
    state: State = {}
    seen: set[int] = set()
    queue = deque(parts.items())
    while queue:
        name, value = queue.popleft()
        state[name] = fingerprint(value)
        if id(value) not in seen:
            seen.add(id(value))
            queue.extend((f"{name}.{key}", member) for key, member in _members(value))
    return state


def first_change(before: State, after: State) -> str | None:
    """Return the name of a value that was changed, added or removed, or None if none was.

    Args:
        before: The earlier fingerprints.
        after: The later fingerprints.
    """
    return next((name for name in after | before if before.get(name) != after.get(name)), None)


def fingerprint(value: object) -> object:
    """Return a small comparable summary that changes when a value does.

    A checksum is enough, since the aim is to catch mistakes and not attacks.

    Args:
        value: A tensor, an array, a random generator or a scalar. Any other object is summarised by
            its type alone.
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
    return repr(value) if isinstance(value, _SCALAR_TYPES) else type(value)


def _members(value: object) -> Iterator[tuple[object, object]]:
    """Yield the name and the value of each item or attribute that an object holds directly."""
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | deque | AbstractSet):
        yield from enumerate(value)
    elif not isinstance(value, _GLOBAL_TYPES):
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):  # Name these members as a state dict does.
            for group in ("_parameters", "_buffers", "_modules"):
                yield from attributes.pop(group).items()
        yield from attributes.items()
