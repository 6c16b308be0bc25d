"""All records in a round get the same dropout masks.

With masks of its own, a record's gradient would depend on its place among the others, and so on
whether they are there. Shared masks just belong to the round's model, and need not be secret.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def shared_dropout(stacked: Tensor, like: Tensor, rate: float) -> tuple[Tensor]:
    """Dropout with the mask that one record would draw, whose layout in memory is as in `like`."""
    ones = torch.empty_like(torch.empty_strided(like.shape, like.stride(), device="meta"))
    ones = torch.ones_like(ones, dtype=stacked.dtype, device=stacked.device)
    return (stacked * torch.nn.functional.dropout(ones, rate),)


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
