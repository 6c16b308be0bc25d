"""Mechanisms whose releases can be sampled, repeated and joined in one plan."""

import math
from abc import abstractmethod
from typing import Any

from flower_raco.errors import UserError
from flower_raco.privacy.mechanisms.base import Mechanism

MAX_NOISE_MULTIPLIER = 1e9


class Composable(Mechanism):
    def calibrate(self, mu_squared: float, sample_rate: float) -> float:
        """The noise multiplier at which one release takes this much of a budget.

        That is exact for an unsampled Gaussian. Otherwise it holds in the central limit, and is a
        first guess which `accounting.calibrate` corrects.
        """
        full = mu_squared if sample_rate == 1 else math.log1p(mu_squared / sample_rate**2)
        if (noise_multiplier := float(full**-0.5)) > MAX_NOISE_MULTIPLIER:
            raise UserError("epsilon is too small for these releases; use a larger one")
        return noise_multiplier

    @abstractmethod
    def losses(self, noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
        """One release's privacy loss distribution, as dp-accounting holds it."""
