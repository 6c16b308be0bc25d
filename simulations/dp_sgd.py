"""A logistic regression that is trained by Opacus's DP-SGD, as a peer."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from torch import nn

from flower_raco.core.base.arrays import Floats

_MOMENTUM = 0.9
"""With none, the best settings were behind on large tables, and no better on small ones."""


class Settings(NamedTuple):
    sample_rate: float
    epochs: int
    clip: float
    step: float
    """The learning rate times the clip, so that one range of steps suits every clip."""

    def __str__(self) -> str:
        batches = f"{self.epochs} epochs of {self.sample_rate:.0%}"
        return f"{batches}, clip {self.clip:g}, rate {self.step / self.clip:.2g}"


GRID = [
    Settings(sample_rate, epochs, clip, step)
    for sample_rate, epochs in ((0.1, 5), (0.25, 10))
    for clip in (0.3, 1.0, 2.5)
    for step in (0.03, 0.1, 0.3, 1.0, 3.0)
]


def fitted_weights(
    features: NDArray[np.float32],
    labels: NDArray[np.bool_],
    settings: Settings,
    seed: int,
    *,
    epsilon: float,
    delta: float,
) -> Floats:
    """Train from zero, and return the features' weights. The bias does not change a ranking."""
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = torch.from_numpy(features), torch.tensor(labels, dtype=torch.float32)
    steps = round(settings.epochs / settings.sample_rate)
    layer = nn.Linear(inputs.shape[1], 1)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    model = GradSampleModule(layer)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), settings.step / settings.clip, _MOMENTUM),
        noise_multiplier=noise_multiplier(epsilon, delta, settings.sample_rate, steps),
        max_grad_norm=settings.clip,
        expected_batch_size=round(settings.sample_rate * len(inputs)),
        generator=generator,
    )
    for _ in range(steps):
        # Opacus's loader draws the same Poisson sample, but then collates it a row at a time.
        is_drawn = torch.rand(len(inputs), generator=generator) < settings.sample_rate
        logits = model(inputs[is_drawn])[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, targets[is_drawn])
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return np.asarray(layer.weight.detach().numpy()[0], np.float64)


@cache
def noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """The least noise that Opacus's tightest accountant allows."""
    found: float = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=delta,
        sample_rate=sample_rate,
        steps=steps,
        accountant="prv",
        epsilon_tolerance=0.001,
    )
    return found
