"""The interface of a gradient backend: a way to run a network and get per-record gradients.

Every backend gives all records of a round the same dropout masks. If each record drew its own
masks, its gradient would depend on its position in the batch, and so on which other records are
present. Shared masks are simply part of the model that the round trains, and need not be secret.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.spec.inputs import Inputs


class NetworkAdapter(nn.Module):
    """Wraps a torch module so that it takes records as `Inputs` stores them, and returns logits.

    Args:
        module: The network. It is converted in place: to double precision if any parameter is a
            double, and otherwise to single precision. Half precision rounds too coarsely to bound a
            norm.
        inputs: The description of the arrays that the network takes.
    """

    def __init__(self, module: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        is_double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
        self._dtype = torch.float64 if is_double else torch.float32
        self.module, self.inputs = module.to(self._dtype), inputs
        module.zero_grad()

    def arguments(self, stored: Tensor) -> list[Tensor]:
        """Convert stored inputs to the module's arguments, with pixels scaled to [0, 1].

        Args:
            stored: A batch of records, as `Inputs` stores them.

        Returns:
            One tensor for each of the job's inputs. It may share memory with `stored`.
        """
        arguments = []
        for spec, array in zip(self.inputs.arrays, self.inputs.split_arrays(stored), strict=True):
            converted = array.to(torch.int64 if spec.vocabulary else self._dtype).contiguous()
            arguments.append(converted / 255 if spec.pixels else converted)
        return arguments

    def forward(self, *arguments: Tensor) -> Any:
        """Return the module's output, or that output's `logits` if it has them.

        Args:
            *arguments: The result of the method `arguments`. If the job's `data.input` is a list,
                they are passed to the module as keyword arguments.
        """
        named = dict(zip(self.inputs.columns, arguments, strict=True))
        output = self.module(**named) if self.inputs.are_named else self.module(*arguments)
        if isinstance(output, Mapping) and "logits" in output:
            return output["logits"]
        return getattr(output, "logits", output)

    def logits(self, stored: Tensor) -> Any:
        """Return the network's logits for a batch of records.

        Args:
            stored: The records' stored inputs. The network gets a copy, which it may overwrite.
        """
        return self(*self.arguments(stored.clone()))


class GradientBackend(ABC):
    """A way to run a network on a batch and get each record's own gradient.

    Args:
        network: The network to run. Its parameters that require a gradient are the trained ones.
        outputs: The number of logits for each record.
    """

    def __init__(self, network: NetworkAdapter, outputs: int) -> None:
        self.network, self.outputs = network, outputs
        self.trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.device = self.trained[0].device

    @abstractmethod
    def forward(self, inputs: Tensor, seed: int) -> Forward:
        """Run the forward pass. If the network fails on any record, its error is raised.

        Args:
            inputs: The stored inputs of a batch of records.
            seed: The seed for dropout and any other random numbers in the network.

        Returns:
            The logits, and a function that runs the backward pass.
        """


def reseed(seed: int, device: torch.device) -> None:
    """Seed torch's generators before a pass, so that every pass draws the same dropout masks.

    `torch.manual_seed` would spend a millisecond on devices that are not in use.

    Args:
        seed: The new seed.
        device: Where the network runs. The CPU's generator is always seeded too.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
