"""The coordinator's side of a training run: an algorithm's steps, then the model's evaluation."""

from collections.abc import Sequence

import numpy as np

from flower_raco.analyses.evaluation import Evaluation, is_final_evaluation
from flower_raco.analyses.purification import rounded
from flower_raco.analysis import Analysis, Stateful, Sums, saved
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.arrays import Arrays, Floats, Mask
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.descent.typical_row import typical_row

_PRIOR_VARIANCE = 1e30
"""The prior variance of a group's size. It is so large that the first measurement decides."""


class SizeEstimates(Stateful):
    """Running estimates of the number of records in each stratum, by a Kalman filter.

    A stratum is one combination of a label and a group.

    Args:
        strata: The plan's strata.
    """

    sizes: Floats = saved("sizes")
    """Each stratum's estimated size."""
    variance: Floats = saved("variance")
    """The variance of each estimate."""

    def __init__(self, strata: Strata) -> None:
        self._strata = strata
        self.sizes = np.zeros(strata.count)
        self.variance = np.full(strata.count, _PRIOR_VARIANCE)

    def observe(self, sizes: Floats, sigma: float, sample_rate: float) -> None:
        """Update the estimates with the sizes that one round released.

        Args:
            sizes: The strata's noisy sizes within the round's sample.
            sigma: The standard deviation of their noise.
            sample_rate: The probability with which each person was sampled.
        """
        measured = sizes / sample_rate
        sampling_variance = np.maximum(measured, 1) * (1 / sample_rate - 1)
        measurement_variance = (sigma / sample_rate) ** 2 + sampling_variance + 1e-12
        gain = self.variance / (self.variance + measurement_variance)
        self.sizes = self.sizes + gain * (measured - self.sizes)
        self.variance = gain * measurement_variance

    def drop_sites(self, sites: list[str], share: float) -> None:
        """Shrink the estimated record counts after sites are dropped, and raise their variance.

        The added variance assumes that a stratum (a combination of label and group) lies wholly at
        one unknown site. If the strata are by site, those of the dropped sites are simply set to 0.

        Args:
            sites: The names of the dropped sites.
            share: Their number, as a share of the sites that took part until now.
        """
        for partition in self._strata.partitions:
            sizes, variance = self.sizes[partition.span], self.variance[partition.span]
            if SITE in partition.columns:
                is_lost: Mask = partition.where(SITE, *sites)[:, 0]
                sizes[is_lost] = variance[is_lost] = 0
            else:
                variance += share * sizes**2
                sizes *= 1 - share


class Training(Analysis):
    """Trains a model from the sums of the sites' replies, then has an `Evaluation` measure it.

    If sites may drop out (`min_sites`), it also keeps up to date the algorithm's estimate of the
    number of records in each stratum (combination of label and group).

    Args:
        schedule: The run's round schedule.
        algorithm: The strategy's algorithm, before its first round.
        is_rounded: Whether the finished model is rounded, as it is for a job with `delta = 0`.

    Attributes:
        size_estimates: The strata's sizes at the remaining sites.
        evaluation: The `Evaluation` that receives every round other than a training step.
    """

    algorithm: Algorithm = saved("algorithm")
    size_estimates: SizeEstimates = saved("census")

    def __init__(
        self, schedule: RoundSchedule, algorithm: Algorithm, is_rounded: bool = False
    ) -> None:
        self.plan, self._schedule, self.algorithm = schedule.plan, schedule, algorithm
        self.size_estimates = SizeEstimates(self.plan.strata_of(schedule.sites))
        self.evaluation = Evaluation(schedule, algorithm, pass_on=algorithm.update)
        self._is_rounded = is_rounded

    @property
    def finished_model(self) -> Floats:
        """The parameters that are evaluated and returned, once the steps are over."""
        if not self._is_rounded:
            return self.algorithm.model
        return rounded(self.plan.data, self.algorithm.model, self.mean_row())

    def mean_row(self) -> Floats | None:
        """Return the mean of each feature over the training rows, if the released sums show it."""
        known, measured = self.algorithm.explanation(), self.evaluation.feature_means()
        if "means" in known or not measured:
            return known.get("means")
        return typical_row(self.plan.data, *measured).mean(self.plan.data)

    def broadcast(self, release: Release) -> Broadcast:
        if is_final_evaluation(release):
            return self.evaluation.with_score_edges(Broadcast(self.finished_model), release)
        return self.evaluation.with_score_edges(self.algorithm.broadcast(release), release)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if self.plan.min_sites and "sizes" in sums and release.role is not Role.EVALUATION:
            sigma = self.plan.sigma(release, "sizes", len(self._schedule.present))
            self.size_estimates.observe(sums["sizes"], sigma, release.sample_rate)
            self.algorithm.update_sizes(self.size_estimates.sizes.copy())
        receiver = self.algorithm if release.role is Role.STEP else self.evaluation
        receiver.update(release, sums, round_number)

    def drop_sites(self, sites: Sequence[str]) -> None:
        self.evaluation.drop_sites(sites)
        self.size_estimates.drop_sites(list(sites), len(sites) / len(self._schedule.present))
        self.algorithm.update_sizes(self.size_estimates.sizes.copy())

    def state(self) -> Arrays:
        # In a checkpoint, the evaluation's keys stand beside the training's own, with no prefix.
        return super().state() | self.evaluation.state()

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.evaluation.restore(state)
