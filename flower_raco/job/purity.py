"""The terms of a job with `delta = 0`: the outputs that it may have, and the noise that it needs.

Gaussian noise always has a delta above zero. But suppose that a mechanism with (epsilon, delta) has
only K possible outputs, and that with probability w its output is replaced by one of the K, chosen
uniformly. If an output has the probabilities P and Q on two neighbouring data sets, it then has

    (1 - w) P + w / K  <=  (1 - w) (e^epsilon Q + delta) + w / K.

That is at most e^epsilon times its new probability on the neighbour, (1 - w) Q + w / K, provided
that delta <= (e^epsilon - 1) w / K. The result then has the same epsilon, and a delta of zero.

So the weights are rounded to a fixed grid, which makes K finite, and the plan gets the noise for
that delta. It is far below the smallest double, so only its logarithm is ever computed.

The argument takes the cipher's stream to be truly random, as the argument for the noise does.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri_exp

from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.plan import MIN_DELTA
from flower_raco.job.job import Job

WEIGHT_GRID = 0.5 * np.sinh(np.arange(-63, 64) * math.asinh(256 / 0.5) / 63)
"""The 127 values that a weight may take. They are 0.055 apart near 0, and 12% apart far from it.

A column with loose bounds needs a large weight, so the grid reaches 256. Halving the number of
values would save only 7% of the noise, and would double the error of rounding.
"""
BIAS_GRID = np.arange(-(2**16), 2**16 + 1) / 64
"""The values that a bias may take. It is a constraint's threshold, so it is far finer."""
VERDICTS = "met", "missed", "undecided"
MIXING_BITS = 30
"""The output is replaced with probability 2**-30. Seven bits cost as much as one weight."""

_ADVICE = "or set a delta above 0"


@dataclass(frozen=True)
class Purity:
    """What decides the noise of a job with `delta = 0`."""

    epsilon: float
    """The job's epsilon."""
    weights: int
    """The number of the model's weights, without its biases."""
    biases: int
    """The number of the model's biases."""
    verdicts: int
    """The number of the job's constraints."""

    @classmethod
    def of(cls, job: Job) -> Self:
        """Return a job's terms, after checking that nothing else in it depends on records.

        Args:
            job: A job with `delta = 0`.

        Raises:
            UserError: If the job cannot have a delta of zero, or its model has too many weights.
        """
        if obstacle := _obstacle_in(job):
            raise UserError(f"with privacy.delta = 0, {obstacle}, {_ADVICE}")
        schema = job.data
        weights = schema.outputs * (schema.width - 1)
        terms = cls(job.privacy.epsilon, weights, schema.outputs, len(job.constraints))
        if weights > terms.most_weights:
            raise UserError(
                f"with privacy.delta = 0, the model has {weights:,} weights, and at most "
                f"{terms.most_weights:,} would do; declare fewer columns, categories or classes, "
                + _ADVICE
            )
        return terms

    @property
    def log_outputs(self) -> float:
        """The logarithm of K, the number of possible outputs."""
        counts = {
            len(WEIGHT_GRID): self.weights,
            len(BIAS_GRID): self.biases,
            len(VERDICTS): self.verdicts,
        }
        return sum(count * math.log(values) for values, count in counts.items())

    @property
    def log_delta(self) -> float:
        """The logarithm of the delta for which the noise is calibrated."""
        return min(log_delta_for(self.epsilon, self.log_outputs, MIXING_BITS), math.log(MIN_DELTA))

    @property
    def most_weights(self) -> int:
        """The most weights for which delta still covers the noise sampler's truncated tails."""
        least = self.epsilon - accounting.largest_epsilon(1.0)
        spare = log_delta_for(self.epsilon, self.log_outputs, MIXING_BITS) - least
        return max(self.weights + math.floor(spare / math.log(len(WEIGHT_GRID))), 0)

    @property
    def mu_squared(self) -> float:
        """The most that the plan's Gaussian releases may cost, as their total mu^2.

        A Gaussian mechanism's delta is below Phi(mu / 2 - epsilon / mu), which is solved for mu.
        Half of delta is left for the sampler's tails and for rounding.
        """
        z = -float(ndtri_exp(self.log_delta - math.log(2)))
        return (2 * self.epsilon / (z + math.sqrt(z**2 + 2 * self.epsilon))) ** 2

    @staticmethod
    def require_accountable(releases: accounting.Counted) -> float:
        """Return the total mu^2 of a plan's releases, which gives their cost at any delta.

        Args:
            releases: Each release, with the number of times that it is made.

        Raises:
            UserError: If they are not all Gaussian and unsampled.
        """
        spent = accounting.mu_squared(releases)
        if spent is None:
            raise UserError(
                "with privacy.delta = 0, every round must have Gaussian noise and read all the "
                f"records; use the default variant with strategy.sample_rate = 1, {_ADVICE}"
            )
        return spent

    def require_enough_noise(self, releases: accounting.Counted) -> None:
        """Check that a plan's releases have the noise on which the delta of zero rests.

        Args:
            releases: Each release, with the number of times that it is made.

        Raises:
            UserError: If they cost more than `mu_squared`.
        """
        if self.require_accountable(releases) > self.mu_squared:
            raise UserError("the run's plan has too little noise for privacy.delta = 0")


def log_delta_for(epsilon: float, log_outputs: float, mixing_bits: int) -> float:
    """Return the logarithm of the largest delta that mixing removes, (e^epsilon - 1) w / K.

    Args:
        epsilon: The mechanism's epsilon, which the mixed one keeps.
        log_outputs: The logarithm of K, the number of possible outputs.
        mixing_bits: The output is replaced with probability w = 2**-mixing_bits.
    """
    return epsilon + math.log(-math.expm1(-epsilon)) - mixing_bits * math.log(2) - log_outputs


def _obstacle_in(job: Job) -> str | None:
    """Say what in a job rules out a delta of zero, and how to remove it."""
    if job.model.kind not in ("linear", "additive"):
        return 'the model must be linear or additive; set model.kind = "linear"'
    if math.isinf(job.privacy.epsilon):
        return "epsilon must be finite; lower it"
    if job.data.drafted:
        return "the job must be public, and not drafted; check it and remove `drafted`"
    if job.descriptions:
        return "the job cannot come from a query, which has a delta; write it from public knowledge"
    if job.federation.min_sites:
        return "the verdicts must be about every site; remove federation.min_sites"
    return None
