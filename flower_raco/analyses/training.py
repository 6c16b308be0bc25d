"""A training run as an analysis: an algorithm, followed by the evaluation of its model."""

from collections.abc import Sequence

import numpy as np

from flower_raco.analyses.evaluation import Evaluation, is_final_evaluation
from flower_raco.analysis import Analysis, Stateful, saved
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.arrays import Arrays, Floats, Mask
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm

_UNKNOWN = 1e30
"""The variance of a size of which nothing has been released."""


class SizeEstimates(Stateful):
    """A Kalman filter for each stratum's size."""

    sizes: Floats = saved("sizes")
    variance: Floats = saved("variance")

    def __init__(self, strata: Strata) -> None:
        self._strata = strata
        self.sizes = np.zeros(strata.count)
        self.variance = np.full(strata.count, _UNKNOWN)

    def observe(self, sizes: Floats, sigma: float, sample_rate: float) -> None:
        """Take in the released sizes of one sample, whose noise has this deviation."""
        seen = sizes / sample_rate
        error = (sigma / sample_rate) ** 2 + np.maximum(seen, 1) * (1 / sample_rate - 1) + 1e-12
        gain = self.variance / (self.variance + error)
        self.sizes = self.sizes + gain * (seen - self.sizes)
        self.variance = gain * error

    def lose(self, sites: list[str], share: float) -> None:
        """Allow for the loss of these sites, which were this share of those that took part.

        The doubt that is added is that of a group which lies wholly at one site, not known which.
        A stratum of a named site is simply emptied.
        """
        for partition in self._strata.partitions:
            sizes, variance = self.sizes[partition.span], self.variance[partition.span]
            if SITE in partition.columns:
                theirs: Mask = partition.where(SITE, *sites)[:, 0]
                sizes[theirs] = variance[theirs] = 0
            else:
                variance += share * sizes**2
                sizes *= 1 - share


class Training(Analysis):
    """The analysis that trains a model with an algorithm, and then has an `Evaluation` measure it.

    Where sites may leave, it also keeps the algorithm's sizes of the strata current.

    Args:
        rota: The run's round schedule.
        algorithm: The strategy's algorithm, before its first round.
    """

    algorithm: Algorithm = saved("algorithm")
    size_estimates: SizeEstimates = saved("census")

    def __init__(self, schedule: RoundSchedule, algorithm: Algorithm) -> None:
        self.plan, self._schedule, self.algorithm = schedule.plan, schedule, algorithm
        self.size_estimates = SizeEstimates(self.plan.strata_of(schedule.sites))
        self.evaluation = Evaluation(schedule, algorithm, pass_on=algorithm.update)

    def broadcast(self, release: Release) -> Broadcast:
        if is_final_evaluation(release):
            return self.evaluation.broadcast(release)
        return self.evaluation.with_score_edges(self.algorithm.broadcast(release), release)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if self.plan.min_sites and "sizes" in sums and release.role is not Role.EVALUATION:
            sigma = self.plan.sigma(release, "sizes", len(self._schedule.present))
            self.size_estimates.observe(sums["sizes"], sigma, release.sample_rate)
            self.algorithm.recount(self.size_estimates.sizes.copy())
        receiver = self.algorithm if release.role is Role.STEP else self.evaluation
        receiver.update(release, sums, round_number)

    def lose(self, sites: Sequence[str]) -> None:
        self.evaluation.lose(sites)
        self.size_estimates.lose(list(sites), len(sites) / len(self._schedule.present))
        self.algorithm.recount(self.size_estimates.sizes.copy())

    def state(self) -> Arrays:
        # In a checkpoint, the evaluation's keys stand beside the training's own, with no prefix.
        return super().state() | self.evaluation.state()

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.evaluation.restore(state)
