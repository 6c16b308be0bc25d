"""All records in a round get the same dropout masks.

With masks of its own, a record's gradient would depend on its place among the others, and so on
whether they are there. Shared masks just belong to the round's model, and need not be secret.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def mask_for(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    rate: float,
) -> Tensor:
    """The factors by which dropout would multiply one record's tensor of this layout."""
    like = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return torch.nn.functional.dropout(torch.ones_like(like), rate)


def replaying(count: int, device: torch.device) -> Iterator[int]:
    """Count from 0, and have each turn draw the random numbers that the first one draws."""
    is_host = device.type == "cpu"
    generator = torch.default_generator if is_host else torch.cuda.default_generators[device.index]
    state = generator.get_state()
    for turn in range(count):
        generator.set_state(state)
        yield turn


def reseed(seed: int, device: torch.device) -> None:
    """Seed torch's generators before a pass, so that each pass draws the same dropout.

    `torch.manual_seed` would take a millisecond, for devices not in use.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
