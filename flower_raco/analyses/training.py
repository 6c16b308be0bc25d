"""The strata's sizes at the sites that remain, pooled from all the sizes released so far."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flower_raco.analysis import Analysis, Stateful, saved
from flower_raco.assessment.evidence import edges_for
from flower_raco.budget import hits_noise, noise_of, people_of
from flower_raco.constraints.histogram import NoisyHistogram, fit_of
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.arrays import Arrays, Floats, Mask, under, within
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.counts import STANDARD_EDGES, row_weight
from flower_raco.report.blanks import BlankShare, blank_shares
from flower_raco.report.build import EvaluationResult, NoisyScores
from flower_raco.strategies.base import Algorithm, released_total
from flower_raco.strategies.qop.lifted import LiftedQOP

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
    """Gives the algorithm its survey and its steps, and keeps the checks for the report.

    Where sites may leave, it also pools the halves of a survey or a check, and keeps the sizes of
    the strata current.
    """

    algorithm: Algorithm = saved("algorithm")
    census: SizeEstimates = saved("census")
    kept: Arrays = saved("kept")
    """The checks' sums and edges, and a release's first half until its second comes."""

    def __init__(self, rota: RoundSchedule, algorithm: Algorithm) -> None:
        self.plan, self._rota, self.algorithm = rota.plan, rota, algorithm
        self.census, self.kept = SizeEstimates(self.plan.strata_of(rota.sites)), {}

    def broadcast(self, release: Release) -> Broadcast:
        is_final = _is_final_check(release)
        sent = Broadcast(self.algorithm.model) if is_final else self.algorithm.broadcast(release)
        if "scores" not in self.plan.spans(release):
            return sent
        # A second half must have the bins of the first, since their counts are pooled.
        if "training.sizes" in self.kept and not self._rota.answered:
            self._place_bins(release)
        return replace(sent, score_edges=self.kept.get(f"{release.name}.score_edges"))

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if self.plan.min_sites and "sizes" in sums and release.role is not Role.CHECK:
            sigma = self.plan.sigma(release, "sizes", len(self._rota.present))
            self.census.observe(sums["sizes"], sigma, release.sample_rate)
            self.algorithm.recount(self.census.sizes.copy())
        if release.role is Role.STEP:
            self.algorithm.update(release, sums, round_number)
        elif self._rota.answered:  # The stage goes on, with a second half.
            self.kept |= under("half", dict(sums))
        elif first := self._first_half():
            mean = {part: (first[part] + values) / 2 for part, values in sums.items()}
            self._take_whole(release, mean, round_number, rounds=2)
        else:
            self._take_whole(release, sums, round_number, rounds=1)

    def lose(self, sites: Sequence[str]) -> None:
        if first := self._first_half():
            self._take_whole(self._rota.release, first, self._rota.number - 1, rounds=1)
        self.census.lose(list(sites), len(sites) / len(self._rota.present))
        self.algorithm.recount(self.census.sizes.copy())

    def checks(self) -> dict[str, EvaluationResult]:
        """The checks of the finished model, by the people whom each was made on."""
        return {people_of(r): self._check(r) for r, _ in self.plan.releases if _is_final_check(r)}

    def _check(self, release: Release) -> EvaluationResult:
        kept, name, left = self.kept, release.name, self._rota.left
        absent = [site for site, number in left.items() if number <= kept[f"{name}.number"]]
        rounds = int(kept.get(f"{name}.rounds", 1))
        sigmas = noise_of(self.plan, release, self.plan.sites - len(absent), rounds)
        sizes = kept[f"{people_of(release)}.sizes"]
        histogram = NoisyHistogram.released(kept[name], sizes, *sigmas, self._fit(release))
        noise = hits_noise(self.plan, release)
        if noise:
            histogram = histogram.with_hits(kept[f"{name}.hits"], noise)
        return EvaluationResult(histogram, absent, self.scores(release, len(absent), rounds))

    def _fit(self, check: Release) -> float:
        """How closely the model may have been fitted to the people of a check."""
        if check.records == "held_out":
            return 0.0
        counted = released_total(self.plan, self.kept[f"{people_of(check)}.sizes"])
        if check.set_aside and self.plan.set_aside:
            return self.algorithm.fit_aside(counted * (1 / self.plan.set_aside - 1))
        return fit_of(self.algorithm.freedom, counted)

    def scores(self, check: Release, absent: int = 0, rounds: int = 1) -> NoisyScores | None:
        """A check's histogram of scores, if it has one. It lacks so many `absent` sites."""
        if (counts := self.kept.get(f"{check.name}.scores")) is None:
            return None
        sigma = self.plan.sigma(check, "scores", self.plan.sites - absent)
        edges = self.kept.get(f"{check.name}.score_edges", STANDARD_EDGES)
        moments = self.kept.get(f"{check.name}.score_moments")
        return NoisyScores(counts, sigma / rounds**0.5, edges, moments)

    def _place_bins(self, check: Release) -> None:
        """Keep the edges that suit the model at hand, and the released sizes of the classes."""
        plan, partition = self.plan, self.plan.strata.partitions[0]
        sizes = partition.confusion(self.kept["training.sizes"][:, None])[:, 0] / partition.weight
        if check.set_aside and plan.set_aside:
            sizes *= plan.set_aside / (1 - plan.set_aside)
        sigma = plan.sigma(check, "scores") / row_weight(plan.data.person)
        moments = self.algorithm.score_moments()
        self.kept[f"{check.name}.score_edges"] = edges_for(sizes, sigma, moments)
        if moments is not None and np.isfinite(moments).all():
            self.kept[f"{check.name}.score_moments"] = np.stack(moments)

    def blanks(self) -> dict[str, BlankShare]:
        """Each column's share of blanks, if a release gave the features' means."""
        kept = self.algorithm.kept if isinstance(self.algorithm, LiftedQOP) else self.kept
        if "means" not in kept:
            return {}
        return blank_shares(self.plan.data, kept["means"], float(kept["means_noise"]))

    def _keep_means(self, survey: Release, sums: Sums, rounds: int) -> None:
        people = max(float(sums["sizes"].sum()) / sum(self.plan.strata.weights), 1.0)
        unit = self.plan.data.radius / people
        sigma = self.plan.sigma(survey, "means", len(self._rota.present)) / rounds**0.5
        self.kept |= {"means": unit * sums["means"], "means_noise": np.asarray(unit * sigma)}

    def _first_half(self) -> Arrays:
        return {part: self.kept.pop(f"half.{part}") for part in within(self.kept, "half")}

    def _take_whole(self, release: Release, sums: Sums, number: int, rounds: int) -> None:
        """Take in a survey or a check, as the mean of so many rounds that end with this one."""
        if "sizes" in sums:
            self.kept[f"{people_of(release)}.sizes"] = sums["sizes"]
        if {"means", "sizes"} <= sums.keys() and release.role is Role.SURVEY:
            self._keep_means(release, sums, rounds)
        for part in {"scores", "hits"} & sums.keys():
            self.kept[f"{release.name}.{part}"] = sums[part]
        if _is_final_check(release):
            self.kept[release.name] = sums["histogram"]
            self.kept[f"{release.name}.rounds"] = np.asarray(rounds)
            self.kept[f"{release.name}.number"] = np.asarray(number)
        else:
            self.algorithm.update(release, sums, number)


def _is_final_check(release: Release) -> bool:
    """Whether a release checks the model that the training returns, and not one trial's."""
    return release.role is Role.CHECK and not release.trial
