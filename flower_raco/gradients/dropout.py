"""All records in a round get the same dropout masks.

With masks of its own, a record's gradient would depend on its place among the others, and so on
whether they are there. Shared masks just belong to the round's model, and need not be secret.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class SharedDropout(nn.Module):
    """Dropout with one mask for all records, so that a record's place does not decide its mask."""

    def __init__(self, dropout: Callable[..., Tensor]) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, given: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return given * self.dropout(given.new_ones((1, *given.shape[1:])), *arguments, **keywords)


def reseed(seed: int, device: torch.device) -> None:
    """Seed torch's generators before a pass, so that each pass draws the same dropout.

    `torch.manual_seed` would take a millisecond, for devices not in use.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
