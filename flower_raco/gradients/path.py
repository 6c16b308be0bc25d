"""What every way to run a network and get per-record gradients has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from flower_raco.gradients.clipping import Forward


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


class Path(ABC):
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
