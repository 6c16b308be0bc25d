"""Evaluates a fixed model privately, from the noisy counts of its predictions."""

from collections.abc import Callable, Sequence

import numpy as np

from flower_raco.analyses.evaluation_counts import EvaluationResult, NoisyScores
from flower_raco.analyses.evaluation_results import TrainingInfluence, assess_results
from flower_raco.analysis import Analysis, EvaluatedModel, Sums, saved
from flower_raco.assessment.evidence import edges_for
from flower_raco.assessment.results import Json
from flower_raco.budget import evaluation_noise, hits_noise, people_of
from flower_raco.constraints.histogram import NoisyHistogram, fit_of
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.arrays import Arrays, Floats, with_prefix, without_prefix
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.columns import consecutive_slices
from flower_raco.core.statistics.counts import STANDARD_EDGES, row_weight
from flower_raco.job.job import Job
from flower_raco.report.blanks import BlankShare, blank_shares
from flower_raco.strategies.base import released_total

_KEPT_SUMS = {
    *("scores", "hits", "group_scores", "score_positions"),
    *("sizes_by_site", "histogram_by_site", "scores_by_site"),
    *("weight_spread", "weight_spread_by_site"),
}
"""The statistics that are stored as they were released, under the name of their release."""


class Evaluation(Analysis):
    """Measures a fixed model privately, from the noisy sums of the sites' replies.

    It receives the statistics that are released before training (the preliminary statistics), and
    the counts of the model's predictions (the private evaluations). A validation runs it by itself,
    and `Training` hands it every round that is not a training step. In a plan with `min_sites`,
    each of these is released in two rounds of half the budget. The two halves are averaged, or one
    is used alone if a site is dropped during the other.

    The plan needs an evaluation release with the statistic `histogram`, and the statistic `sizes`
    in that release or in an earlier one.

    Args:
        schedule: The run's round schedule.
        model: The model to evaluate.
        pass_on: Called with each finished release, other than an evaluation of the final model. It
            is given the release, its noisy sums (averaged over any halves) and the round's number.
    """

    kept: Arrays = saved("kept")
    """The noisy sums received so far, and the bin edges of the histograms of scores.

    If a release takes two rounds, this also holds the first round's sums until the second's arrive.
    """

    def __init__(
        self,
        schedule: RoundSchedule,
        model: EvaluatedModel,
        pass_on: Callable[[Release, Sums, int], None] = lambda *_: None,
    ) -> None:
        self.plan, self.kept = schedule.plan, {}
        self._schedule, self._model, self._pass_on = schedule, model, pass_on

    def broadcast(self, release: Release) -> Broadcast:
        return self.with_score_edges(Broadcast(self._model.model), release)

    def with_score_edges(self, broadcast: Broadcast, release: Release) -> Broadcast:
        """Return the state to send to the sites, with bin edges added if they are to count scores.

        Args:
            broadcast: The public state that the sites are about to be sent.
            release: The statistics that the sites will be asked for.
        """
        if "scores" not in self.plan.spans(release):
            return broadcast
        # A second half must have the bins of the first, since their counts are pooled.
        if "training.sizes" in self.kept and not self._schedule.answered:
            self._place_bins(release)
        return broadcast.replace(score_edges=self.kept.get(f"{release.name}.score_edges"))

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if self._schedule.answered:  # The stage is not over, so a second half follows.
            self.kept |= with_prefix("half", dict(sums))
            return
        first = self._pop_first_half()
        if first:
            sums = {part: (first[part] + values) / 2 for part, values in sums.items()}
        self._keep(release, sums, round_number, rounds=2 if first else 1)

    def drop_sites(self, sites: Sequence[str]) -> None:
        first = self._pop_first_half()
        if first:
            self._keep(self._schedule.release, first, self._schedule.number - 1, rounds=1)

    def assessment(self, job: Job, influence: TrainingInfluence | None = None) -> Json:
        """Judge the model by the job's constraints, once the rounds are over.

        Args:
            job: The job, each of whose constraints is judged met, missed or undecided.
            influence: How constraints acted on the model in training, or None in a validation.

        Returns:
            The fields of a report that describe the model: its metrics, verdicts and calibration.
        """
        return assess_results(job, self.plan, self._schedule.sites, self.results(), influence)

    def results(self) -> dict[str, EvaluationResult]:
        """Return the noisy counts from the final model's evaluations, by the records evaluated.

        The keys are "training", "held_out" (the sites' separate test files) and "set_aside" (people
        who were held out at random).
        """
        final = (release for release, _ in self.plan.releases if is_final_evaluation(release))
        return {people_of(release): self._result(release) for release in final}

    def scores(
        self, release: Release, statistic: str = "scores", absent: int = 0, rounds: int = 1
    ) -> NoisyScores | None:
        """Return a release's sums by bin of scores, or None if it has none.

        Args:
            release: A release that has been made.
            statistic: The sum's name. By default it is the histogram of all the records' scores.
            absent: The number of sites that had been dropped by then.
            rounds: The number of rounds that were averaged.
        """
        counts = self.kept.get(f"{release.name}.{statistic}")
        if counts is None:
            return None
        sigma = self.plan.sigma(release, statistic, self.plan.sites - absent)
        edges = self.kept.get(f"{release.name}.score_edges", STANDARD_EDGES)
        moments = self.kept.get(f"{release.name}.score_moments")
        return NoisyScores(counts, sigma / rounds**0.5, edges, moments)

    def blanks(self) -> dict[str, BlankShare]:
        """Return each column's share of blank cells, if the features' noisy means are known."""
        measured = self.feature_means()
        return blank_shares(self.plan.data, *measured) if measured else {}

    def feature_means(self) -> tuple[Floats, float] | None:
        """Return the features' noisy means and their noise's standard deviation, if known."""
        if "means" in self.kept:
            return self.kept["means"], float(self.kept["means_noise"])
        return self._model.feature_means()

    def _result(self, release: Release) -> EvaluationResult:
        """Return the counts from an evaluation of the final model, with their noise level."""
        kept, name, left = self.kept, release.name, self._schedule.left
        absent = [site for site, number in left.items() if number <= kept[f"{name}.number"]]
        rounds = int(kept.get(f"{name}.rounds", 1))
        sigmas = evaluation_noise(self.plan, release, self.plan.sites - len(absent), rounds)
        sizes = kept[f"{people_of(release)}.sizes"]
        fit = self._fit(release, sizes)
        histogram = NoisyHistogram.released(kept[name], sizes, *sigmas, fit)
        noise = hits_noise(self.plan, release)
        if noise:
            histogram = histogram.with_hits(kept[f"{name}.hits"], noise)
        answering = self.plan.sites - len(absent)
        histogram = histogram.with_weights(
            *self._spread(release, "weight_spread", answering, rounds)
        )
        scores, of_groups, of_sites = (
            self.scores(release, statistic, len(absent), rounds)
            for statistic in ("scores", "group_scores", "scores_by_site")
        )
        if scores and of_sites:
            scores = scores.refined_by(of_sites.counts, of_sites.sigma)
        if scores and of_groups:
            groups = [len(each) + 1 for each in self.plan.strata.group_columns.values()]
            for of_column in consecutive_slices(groups):
                scores = scores.refined_by(of_groups.counts[of_column], of_groups.sigma)
        by_site = self._site_histograms(release, answering, rounds, fit)
        return EvaluationResult(histogram, absent, scores, of_groups, by_site, of_sites)

    def _site_histograms(
        self, release: Release, sites: int, rounds: int, fit: float
    ) -> list[NoisyHistogram]:
        """Return each site's counts of predictions, if `sites` sites released them in `rounds`."""
        statistics = "histogram_by_site", "sizes_by_site"
        if statistics[0] not in self.plan.spans(release):
            return []
        centred, of_sizes = (self.plan.sigma(release, s, sites) / rounds**0.5 for s in statistics)
        blocks = zip(*(self.kept[f"{release.name}.{each}"] for each in statistics), strict=True)
        spreads, sigma = self._spread(release, "weight_spread_by_site", sites, rounds)
        return [
            NoisyHistogram.released(own, sizes, centred, of_sizes, fit).with_weights(
                None if spreads is None else spreads[index], sigma
            )
            for index, (own, sizes) in enumerate(blocks)
        ]

    def _spread(
        self, release: Release, statistic: str, sites: int, rounds: int
    ) -> tuple[Floats | None, float]:
        """Return a release's sums over the weights (or None if it has none), and their noise."""
        if statistic not in self.plan.spans(release):
            return None, 0.0
        sigma = self.plan.sigma(release, statistic, sites) / rounds**0.5
        return self.kept[f"{release.name}.{statistic}"], sigma

    def _fit(self, release: Release, sizes: Floats) -> float:
        """Return how far the model may have overfitted the people whom `release` counts."""
        if release.records == "held_out":
            return 0.0
        counted = released_total(self.plan, sizes)
        if release.set_aside and self.plan.set_aside:
            return self._model.overfitting_on_split(counted * (1 / self.plan.set_aside - 1))
        return fit_of(self._model.effective_parameters, counted)

    def _place_bins(self, release: Release) -> None:
        """Choose and store the score histogram's bins, from the model and noisy class sizes."""
        plan, partition = self.plan, self.plan.strata.partitions[0]
        sizes = partition.confusion(self.kept["training.sizes"][:, None])[:, 0] / partition.weight
        if release.set_aside and plan.set_aside:
            sizes *= plan.set_aside / (1 - plan.set_aside)
        sigma = plan.sigma(release, "scores") / row_weight(plan.data.person)
        moments = self._model.score_moments()
        self.kept[f"{release.name}.score_edges"] = edges_for(sizes, sigma, moments)
        if moments is not None and np.isfinite(moments).all():
            self.kept[f"{release.name}.score_moments"] = np.stack(moments)

    def _keep_means(self, release: Release, sums: Sums, rounds: int) -> None:
        """Convert the features' noisy sums to means, and store the means and their noise level."""
        people = max(float(sums["sizes"].sum()) / sum(self.plan.strata.weights), 1.0)
        scale = self.plan.data.radius / people
        sigma = self.plan.sigma(release, "means", len(self._schedule.present)) / rounds**0.5
        self.kept |= {"means": scale * sums["means"], "means_noise": np.asarray(scale * sigma)}

    def _pop_first_half(self) -> Arrays:
        """Remove and return the first round's sums of a two-round release, or {} if none."""
        return {part: self.kept.pop(f"half.{part}") for part in without_prefix(self.kept, "half")}

    def _keep(self, release: Release, sums: Sums, number: int, rounds: int) -> None:
        """Store a finished release's noisy sums, and pass them on unless it is a final evaluation.

        `sums` is the average over `rounds` rounds (1 or 2), of which round `number` was the last.
        """
        if "sizes" in sums:
            self.kept[f"{people_of(release)}.sizes"] = sums["sizes"]
        if {"means", "sizes"} <= sums.keys() and release.role is Role.PRELIMINARY:
            self._keep_means(release, sums, rounds)
        for part in _KEPT_SUMS & sums.keys():
            self.kept[f"{release.name}.{part}"] = sums[part]
        if is_final_evaluation(release):
            self.kept[release.name] = sums["histogram"]
            self.kept[f"{release.name}.rounds"] = np.asarray(rounds)
            self.kept[f"{release.name}.number"] = np.asarray(number)
        else:
            self._pass_on(release, sums, number)


def is_final_evaluation(release: Release) -> bool:
    """Return whether a release evaluates the run's final model, not one of several candidates.

    Args:
        release: Any release of the plan.
    """
    return release.role is Role.EVALUATION and not release.trial
