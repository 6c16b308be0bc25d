"""The public state that the coordinator sends to every site in a round.

It travels in the safetensors format: the length of a JSON index, the index, and then the arrays.
The library of that name would copy a network's parameters three times, so it is not used here.
"""

import json
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, TypeAdapter

from flower_raco.core.base.arrays import Arrays, Body, Floats
from flower_raco.core.base.blocks import joined
from flower_raco.core.base.settings import Settings

LARGEST = 1e12
"""The largest magnitude of a number that the coordinator may send in a round.

A value that must be positive, such as the clipping norm, must also be at least 1 / `LARGEST`.

Within these limits, norms neither overflow nor underflow before clipping.
"""

_WORD = 8
"""The bytes of a double, and of the index's length."""
_MAX_INDEX_BYTES = 2**16
"""A limit on the index's length. An honest one has under a thousand bytes."""
_Size = Annotated[int, Field(strict=True, ge=0, lt=2**40)]


class _Entry(Settings):
    """What the index says of one array."""

    dtype: Literal["F64"]
    shape: Annotated[tuple[_Size, ...], Field(max_length=8)]
    data_offsets: tuple[_Size, _Size]


_INDEX = TypeAdapter(dict[str, _Entry])


class Broadcast:
    """The values that the coordinator sends to every site in a round. None affects a sensitivity.

    The named parameters describe the model and its loss. Anything else is an argument that a
    statistic declares in `Statistic.arguments`. A site refuses an argument that no statistic
    declares.

    Args:
        parameters: The model's trained parameters. Omit them if no sum needs the model.
        prices: The constraints' penalties: what predicting each class adds to the loss of a record
            in each stratum (combination of label and groups).
        basis: The whitening matrix, by which rows are multiplied before gradients are clipped.
        clip: The clipping norm.
        temperature: The factor on the logits in the softmax that smooths the constrained rates.
        sharpness: The factor on the logits in the cross-entropy.
        shifts: The logit offset of each class, which the model includes to meet a constraint. It
            is subtracted before the cross-entropy is computed.
        **arguments: The statistics' arguments, by name. A value of None is left out.
    """

    def __init__(
        self,
        parameters: Floats | None = None,
        prices: Floats | None = None,
        basis: Floats | None = None,
        clip: float = 1.0,
        temperature: float = 1.0,
        sharpness: float = 1.0,
        *,
        shifts: Floats | None = None,
        **arguments: Any,
    ) -> None:
        self.parameters = np.zeros(0) if parameters is None else parameters
        self.prices, self.basis, self.shifts = prices, basis, shifts
        self.clip, self.temperature, self.sharpness = clip, temperature, sharpness
        self.arguments = {name: value for name, value in arguments.items() if value is not None}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some values replaced.

        Args:
            **changes: The new values, by the names that the constructor takes.
        """
        return type(self)(**self._by_name() | changes)

    def to_body(self) -> memoryview:
        """Return the broadcast as the body of a request, without its unset or empty values."""
        given = ((name, value) for name, value in self._by_name().items() if value is not None)
        arrays = {name: np.asarray(value, "<f8") for name, value in given if np.size(value)}
        index, vectors, end = {}, [], 0
        for name, array in sorted(arrays.items()):
            start, end = end, end + array.nbytes
            index[name] = {"dtype": "F64", "shape": array.shape, "data_offsets": (start, end)}
            vectors.append(array.ravel())
        text = json.dumps(index, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _WORD)
        head = np.frombuffer(len(text).to_bytes(_WORD, "little") + text, "<f8")
        return joined([head, *vectors]).view(np.uint8).data

    def to_bytes(self) -> bytes:
        """Return a copy of `to_body` as bytes."""
        return bytes(self.to_body())

    def _by_name(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "arguments"}
        return own | self.arguments


def arrays_in(body: Body) -> Arrays:
    """Return the named arrays of doubles in a request's body. Their values are not checked.

    Args:
        body: What `Broadcast.to_body` returned, or anything else that a coordinator has sent.

    Returns:
        The arrays. They may share their memory with `body`, and so must not be changed.

    Raises:
        ValueError: If the index is malformed, or its arrays do not fill the rest of the body.
    """
    size = int.from_bytes(body[:_WORD], "little")
    if size > min(_MAX_INDEX_BYTES, len(body) - _WORD):
        raise ValueError("its index is too long")
    index = _INDEX.validate_json(bytes(body[_WORD : _WORD + size]))
    data, arrays, end = memoryview(body)[_WORD + size :], {}, 0
    for name, entry in sorted(index.items(), key=lambda item: item[1].data_offsets):
        start, end = end, end + _WORD * math.prod(entry.shape)
        if entry.data_offsets != (start, end) or end > len(data):
            raise ValueError(f"its array {name!r} is not where the index says")
        array = np.frombuffer(data[start:end], "<f8").reshape(entry.shape)
        # torch takes only arrays that are aligned and that could be written to.
        arrays[name] = array if array.flags.behaved else array.copy()
    if end != len(data):
        raise ValueError("it has bytes after its last array")
    return arrays
