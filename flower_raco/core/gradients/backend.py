"""What every way to run a network and get per-record gradients has.

All records in a round get the same dropout masks.

With masks of its own, a record's gradient would depend on its place among the others, and so on
whether they are there. Shared masks just belong to the round's model, and need not be secret.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flower_raco.core.gradients.clipping import Forward


class Called(nn.Module):
    """A user's network, as a function from its arguments to its logits.

    `arguments` makes those of some records' stored inputs. With `names`, they are passed by name.
    """

    def __init__(
        self,
        module: nn.Module,
        arguments: Callable[[Tensor], list[Tensor]] = lambda inputs: [inputs],
        names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.module, self.arguments, self.names = module, arguments, names

    def forward(self, *given: Tensor) -> Any:
        named = dict(zip(self.names, given, strict=False))
        output = self.module(**named) if named else self.module(*given)
        if isinstance(output, Mapping) and "logits" in output:
            return output["logits"]
        return getattr(output, "logits", output)

    def logits(self, inputs: Tensor) -> Any:
        """The network's logits for stored inputs, which it may overwrite without harm."""
        return self(*self.arguments(inputs.clone()))


class GradientBackend(ABC):
    def __init__(self, called: Called, outputs: int) -> None:
        self.called, self.outputs = called, outputs
        self.trained = [p for p in called.parameters() if p.requires_grad]
        self.device = self.trained[0].device

    @property
    def whole_entries(self) -> int:
        """How many entries of each record's gradient the path holds in full."""
        return sum(parameter.numel() for parameter in self.trained)

    @abstractmethod
    def forward(self, inputs: Tensor, seed: int) -> Forward:
        """Some records' pass, in which `seed` decides the dropout. It raises if any one fails."""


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
