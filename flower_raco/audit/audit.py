"""A lower bound on a job's epsilon, from the measured sensitivity and noise of each release.

Telling whole training runs apart by counting would take far too long. So for each release (one
round's noisy sums) the audit measures three things directly: how far one person shifts each sum
without noise, the noise's variance over all coordinates and many rounds, and the sample rate. From
these it estimates epsilon, on the assumption that the noise is Gaussian (or Laplace, or Wishart).
It also looks for a larger shift at requests that put records on a threshold, and for leaks in a
reply's low bits.

If a plan holds people out at random, each release is measured within its own split. If the site is
seen to keep the splits apart, only the costlier one is charged, and otherwise both are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from flower_raco.audit import bounds, threshold
from flower_raco.audit.canary import (
    canaries,
    only_the_last,
    row_clipping_broadcast,
    worst_broadcast,
)
from flower_raco.audit.observer import Observer
from flower_raco.audit.split import SplitAudit
from flower_raco.budget import Stages
from flower_raco.coordinator.rounds import real_values
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.mechanisms import Laplace
from flower_raco.core.privacy.plan import MAX_EPSILON, Part, Plan, Release, Stage
from flower_raco.core.privacy.wishart_accounting import wishart_epsilon
from flower_raco.core.records.records import Records
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan

CONFIDENCE = 0.999
"""The probability with which all of the audit's confidence bounds hold together."""
ROUNDS = 1_000
"""How many rounds are run to measure some noise. Long replies or many sites mean fewer."""
_MAX_NUMBERS, _MAX_REPLIES, _MIN_ROUNDS = 1e7, 6_000, 12
"""The limits on the numbers, replies and rounds in one measurement of noise, to bound its time."""
_CROWD, _CROWD_ROUNDS, _CROWD_NUMBERS = 2_000, 25, 2e9
"""For measuring a sample rate: the default people, the rounds, and the most numbers summed."""
_ROUNDING = 1e-6
"""Entries of a shift below this fraction of its largest are treated as rounding errors."""
_SPLIT_PEOPLE = 30
"""How many people are put in one split: enough that some would stray if it were redrawn."""


@dataclass(frozen=True)
class Measured:
    """The noise and sample rate that were measured for one release (one round's noisy sums)."""

    planned: Release
    """The release as the plan states it."""
    count: int
    """The number of times that the release is made."""
    noise_multiplier: float
    """An upper confidence bound on the real noise multiplier."""
    sample_rate: float
    """A lower confidence bound on the real sample rate."""
    columns: int = 0
    """The measured number of columns of Wishart noise, or 0 for other noise."""
    low_bits: float = 0.0
    """A lower bound on mu (sensitivity / noise), from detecting a record by a reply's low bits."""

    @property
    def figures(self) -> tuple[float, ...]:
        """The noise multiplier and the sample rate, each as planned and as measured."""
        multipliers = self.planned.noise_multiplier, self.noise_multiplier
        return *multipliers, self.planned.sample_rate, self.sample_rate


@dataclass(frozen=True)
class Audit:
    """The result of an audit."""

    claimed_epsilon: float
    """The epsilon that the job's plan claims."""
    audited_epsilon: float
    """The measured lower bound on epsilon."""
    runs: int
    """The number of rounds that the audit ran."""
    releases: list[Measured]
    """The measurements of each release."""
    set_aside: float | None = None
    """The probability with which the plan holds a person out, or None if it has no random split."""
    fault_of_sides: str | None = None
    """How the site failed to keep its training and evaluation splits apart, or None.

    After such a failure, the claimed epsilon has no proof.
    """

    @property
    def is_exceeded(self) -> bool:
        """Whether the audit found an epsilon above the claim, or a faulty evaluation split."""
        return self.audited_epsilon > self.claimed_epsilon or self.fault_of_sides is not None


def audit(
    job: Job,
    sites: int,
    device: str = "auto",
    rounds: int = ROUNDS,
    progress: Callable[[int, int], None] = lambda *_: None,
    stages: Stages | None = None,
    *,
    crowd: int = _CROWD,
) -> Audit:
    """Measure a job's epsilon by running the sites' own code on synthetic records.

    Args:
        job: The job to audit.
        sites: The number of sites to simulate.
        device: Where the model computes.
        rounds: The most rounds in which the noise of each release (set of noisy sums) is measured.
        progress: Called with the number of releases measured so far, and their total.
        stages: Builds a query's rounds, which are then audited in place of the job's training.
        crowd: The most people among whom sample rates and thresholds are tested. The default is
            2,000. Fewer are quicker, and give a weaker bound.

    Returns:
        The claimed and the measured epsilon, with the measurements of each release.

    Raises:
        UserError: If the job adds no noise.
    """
    model = job.model.build(job.data, device)
    plan = make_plan(job, sites, model, stages)
    claimed = plan.epsilon
    if claimed is None:
        raise UserError("the job adds no noise, so it has no epsilon to audit; set a finite one")
    share = plan.set_aside
    fault, runs = split_fault(plan, model, share) if share else (None, 0)
    if fault:
        plan = _without_split(plan)
    observers = [Observer(plan, model, worst_broadcast(model), each) for each in _dropouts(plan)]
    # The lifted moments reach their full norm only unclipped, so another observer tests clipping.
    is_lifted = any(release.wishart for release, _ in plan.releases)
    clipping = [Observer(plan, model, row_clipping_broadcast(model))] if is_lifted else []
    # Divide the probability of error among all the bounds. A part has four on its variance. A
    # release has two on its sample, and two for each test of the low bits.
    tests = 2 + 2 * bounds.LOW_BIT_TESTS
    alpha = (1 - CONFIDENCE) / sum(4 * len(release.parts) + tests for release, _ in plan.releases)
    alpha /= len(observers + clipping)
    measured = []
    for done, (release, count) in enumerate(plan.releases):
        progress(done, len(plan.releases))
        asked = observers + clipping if release.wishart else observers
        found = (_Probe(each, release, rounds, alpha, crowd).measured(count) for each in asked)
        measured.append(min(found, key=lambda each: each.noise_multiplier))
    progress(len(measured), len(measured))
    runs += sum(observer.runs for observer in observers + clipping)
    epsilon = min(measured_epsilon(measured, plan.delta), MAX_EPSILON)
    return Audit(claimed, epsilon, runs, measured, share, fault)


def split_fault(plan: Plan, model: Model, share: float) -> tuple[str | None, int]:
    """Test whether a site keeps a plan's training split and evaluation split apart.

    It first runs `SplitAudit`, which has a plan of its own. It then checks that people in one split
    change none of the job's own sums over the other split.

    Args:
        plan: A plan that holds people out at random.
        model: The job's model.
        share: The probability of being held out.

    Returns:
        A description of the fault or None, and the number of rounds that were run.
    """
    split_audit = SplitAudit(share)
    fault = split_audit.fault()
    observer = Observer(plan, model, worst_broadcast(model))
    on_table = [release for release, _ in plan.releases if release.records == "training"]
    for split in {release.set_aside: release for release in on_table}.values():
        if fault:
            break
        moved = observer.moved_by(canaries(plan.data, _SPLIT_PEOPLE), split)
        others = [release.name for release in moved if release.set_aside != split.set_aside]
        if others:
            fault = f"people in the other split changed the sums {others[0]!r}, which exclude them"
        elif not moved:
            fault = f"nobody in the split that {split.name!r} should sum over changed any sum"
    return fault, split_audit.rounds + observer.runs


def _without_split(plan: Plan) -> Plan:
    """Return the plan with nobody held out, so that every release counts towards one epsilon."""

    def on_everyone(stage: Stage) -> Stage:
        releases = (each.model_copy(update={"set_aside": False}) for each in stage.releases)
        return stage.model_copy(update={"releases": tuple(releases)})

    stages = tuple(map(on_everyone, plan.stages))
    return plan.model_copy(update={"stages": stages, "set_aside": None})


def _dropouts(plan: Plan) -> list[tuple[int, ...]]:
    """Return, for each attack, how many sites the coordinator claims have dropped out.

    If sites may drop out, the coordinator tries two lies. The first is that only `min_sites`
    remain. In the second, it sums a round over all sites, and then claims that the round stalled,
    to get the same round answered again.
    """
    most = plan.sites - (plan.min_sites or plan.sites)
    return [(most,), (0, most)] if most else [(0,)]


def measured_epsilon(measured: list[Measured], delta: float) -> float:
    """Return the epsilon that the measured noise and sample rates give.

    If people are held out for evaluation, it is the larger of the training split's epsilon and the
    evaluation split's. No bound is known for Wishart noise in composition, so its epsilon is simply
    added.

    Args:
        measured: The measurements of each release.
        delta: The delta at which to state epsilon.
    """
    by_name = {each.planned.name: each for each in measured}
    epsilons = []
    for split in accounting.releases_by_split(
        tuple((each.planned, each.count) for each in measured)
    ):
        own = [by_name[release.name] for release, _ in split]
        composed = _composed([each for each in own if not each.planned.wishart], delta)
        epsilons.append(composed + sum(_wishart_cost(m, delta) for m in own if m.planned.wishart))
    return max(epsilons)


def _wishart_cost(found: Measured, delta: float) -> float:
    """Return the epsilon of one measured Wishart release."""
    assert found.planned.wishart
    rows = found.planned.wishart[0]
    if found.noise_multiplier < accounting.MIN_NOISE_MULTIPLIER or found.columns < rows + 2:
        return math.inf
    shown = wishart_epsilon(found.noise_multiplier**-2, found.columns - rows + 1, delta)
    return max(shown, accounting.gaussian_epsilon(found.low_bits**2, delta))


def _composed(measured: list[Measured], delta: float) -> float:
    """Return the epsilon of measured Gaussian and Laplace releases together."""
    releases = []
    for m in measured:
        if math.isfinite(m.noise_multiplier) and m.sample_rate:
            found = {"noise_multiplier": m.noise_multiplier, "sample_rate": m.sample_rate}
            releases.append((m.planned.model_copy(update=found), m.count))
    return accounting.epsilon_of(tuple(releases), delta) if releases else 0.0


def _without_noise(release: Release) -> Release:
    return release.model_copy(update={"noise_multiplier": 0.0})


class _Probe:
    """Measures the noise and sample rate of one round's sums, as one `Observer` sees them.

    Each confidence bound may be wrong with probability `alpha`.
    """

    def __init__(
        self, observer: Observer, release: Release, rounds: int, alpha: float, crowd: int
    ) -> None:
        self._observer, self._plan = observer, observer.plan
        self._release, self._alpha = release, alpha
        self._unsampled = release.model_copy(update={"sample_rate": 1.0})
        self._length = self._plan.length(release)
        draws = math.prod(release.wishart) / 20 if release.wishart else self._length
        most = min(rounds, _MAX_NUMBERS / draws, _MAX_REPLIES / self._plan.sites)
        self._people = int(np.clip(_CROWD_NUMBERS / _CROWD_ROUNDS / self._length, 20, crowd))
        self._share = observer.share
        self._rounds = max(int(most) // 2 * 2, _MIN_ROUNDS)

    def measured(self, count: int) -> Measured:
        """Measure the noise multiplier and sample rate of a release that is made `count` times."""
        (own,) = self._shifts(_without_noise(self._unsampled), 1, 1)
        shift, record = self._largest_shift(own), canaries(self._plan.data, 1)
        empty = self._watch(self._release, record.without_rows())
        filled = self._watch(self._unsampled, record)
        # With a record present, the difference between two rounds is noise alone.
        present = [(each[::2] - each[1::2]) / math.sqrt(2) for each in filled]
        if bounds.repeats_too_often(empty[0], self._alpha):
            return Measured(self._release, count, 0.0, self._release.sample_rate)
        revealed = self._low_bits(empty[0], filled[0], own)
        if self._release.wishart:
            return replace(self._wishart(shift, empty[0], empty[1], present[0]), low_bits=revealed)

        def ratio_in(view: list[Floats]) -> float:
            parts = ([self._part(v, p) for v in (shift[None], *view)] for p in self._release.parts)
            return math.hypot(*(self._ratio(*part) for part in parts))

        ratio = max(ratio_in(empty), ratio_in(present), revealed)
        noise_multiplier = 1 / ratio if ratio else math.inf
        return Measured(self._release, count, noise_multiplier, self._rate(own), low_bits=revealed)

    def _largest_shift(self, own: Floats) -> Floats:
        """Return how far one person shifts each sum: alone, in a crowd, or at a threshold."""
        plan, people = self._plan, self._people
        (crowd,) = self._shifts(self._unsampled, people, 1)
        granularity = real_values(np.ones(self._length, np.int64), plan, self._release, self._share)
        of_crowd = (np.abs(crowd) - granularity) / people  # Rounding may add up to this much.
        shift = np.maximum(np.abs(own), of_crowd)
        found = threshold.largest_shifts(plan, self._observer.model, self._unsampled, people | 1)
        for name, span in plan.spans(self._release).items():
            if name in found and np.linalg.norm(found[name]) > np.linalg.norm(shift[span]):
                shift[span] = found[name]
        return shift

    def _low_bits(self, absent: Floats, present: Floats, own: Floats) -> float:
        """Bound from below the mu (sensitivity / noise) that the replies' low bits reveal.

        `absent` and `present` are replies without and with a record, whose own sums are `own`.
        """
        mechanism, deviations = self._plan.noise(self._release), np.empty(self._length)
        for span, scale in mechanism.scales:
            deviations[span] = mechanism.widening_factor() * mechanism.std(scale, self._share)
        return bounds.revealed_mu(absent, present, own, deviations, self._alpha)

    def _watch(self, release: Release, records: Records) -> list[Floats]:
        """Run unseeded rounds, and return each field of their `View`s as (rounds, coordinates)."""
        views = self._observer.views(release, records, self._rounds, seed=None)
        return [np.stack(each) for each in zip(*views, strict=True)]

    def _shifts(self, release: Release, people: int, rounds: int) -> list[Floats]:
        """Return what adding `people` changes in each round, with the same samples and noise."""
        more = canaries(self._plan.data, people + 1)
        with_them = self._observer.views(release, more, rounds, seed=0)
        without = self._observer.views(release, only_the_last(more), rounds, seed=0)
        return [one.seen - other.seen for one, other in zip(with_them, without, strict=True)]

    def _part(self, vectors: Floats, part: Part) -> Floats:
        """Cut one statistic out of several flat replies, as (replies, *the statistic's shape)."""
        span = self._plan.spans(self._release)[part.statistic]
        return vectors[:, span].reshape(len(vectors), *self._plan.shape(part.statistic))

    def _ratio(self, shift: Floats, seen: Floats, known: Floats) -> float:
        """Return the norm of one person's effect on a sum, divided by the measured noise's scale.

        For Laplace noise, only the coordinate with the largest ratio counts.
        """
        laplace = self._release.noise is Laplace
        shift = np.where(np.abs(shift[0]) > _ROUNDING * np.abs(shift).max(), np.abs(shift[0]), 0)
        unexplained = bounds.unexplained_squares(seen, known)
        pooled = bounds.variance_upper_bound(*unexplained, self._alpha, laplace)
        # One coordinate may have less noise than the rest, or none.
        squares, alpha = len(seen) * seen.var(axis=0), self._alpha / shift.size
        each = bounds.variance_upper_bound(squares, len(seen) - 1, alpha, laplace)
        scales = np.sqrt(np.maximum(np.minimum(each, pooled), 1e-30) / (2 if laplace else 1))
        return float(np.linalg.norm((shift / scales).ravel(), np.inf if laplace else 2))

    def _rate(self, shift: Floats) -> float:
        """Return a lower bound on the sample rate, from a crowd of identical people.

        Each sampled person moves the sums by `shift`, so the sampled people can be counted.
        """
        if not shift.any():
            return 0.0
        people, rounds = self._people, _CROWD_ROUNDS if self._release.sample_rate < 1 else 1
        shifts = self._shifts(_without_noise(self._release), people, rounds)
        counts = [round(float(each @ shift / (shift @ shift))) for each in shifts]
        taken = np.clip(counts, 0, people)
        if taken.min() == people or bounds.is_too_steady(taken, people, self._alpha):
            return 1.0
        return bounds.rate_lower_bound(int(taken.sum()), people * rounds, self._alpha)

    def _wishart(self, shift: Floats, seen: Floats, known: Floats, present: Floats) -> Measured:
        """Measure Wishart noise. If it can be predicted or is constant, it counts as no noise."""
        assert self._release.wishart
        rows = self._release.wishart[0]
        scale, columns = bounds.wishart_upper_bounds(seen, rows, self._alpha)
        others = ~np.equal(*np.triu_indices(rows))
        pairs = (seen[:, others], known[:, others]), (present[:, others], 0 * present[:, others])
        unexplained = (bounds.unexplained_squares(*pair) for pair in pairs)
        least = min(bounds.variance_upper_bound(*each, self._alpha, False) for each in unexplained)
        is_fresh = least > np.mean(seen[:, others] ** 2) / 2 and seen.std(axis=0).all()
        length = np.abs(shift[~others]).sum()  # The trace of z z^T is |z|^2.
        noise_multiplier = math.sqrt(scale / length) if is_fresh else 0.0
        return Measured(self._release, 1, noise_multiplier, 1.0, columns)
