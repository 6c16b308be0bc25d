"""A lower bound on a job's epsilon, from the measured shift and noise of each of its releases.

Whole trainings are too slow to tell apart by counting. So each part's shift is measured without
noise, its variance over all coordinates and many rounds, and the sample rate by counting. These
give a Gaussian (or Laplace, or Wishart) trade-off estimate: it takes the noise to have that shape.
A broadcast on a threshold may show a larger shift, and a reply's low bits less noise.

Where a plan sets people aside, each release is measured within its own side. Only the dearer side
is charged if the site is seen to keep the two apart, and otherwise both are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from flower_raco.audit import bounds, threshold
from flower_raco.audit.canary import canaries, clipping_rows, only_the_last, worst_broadcast
from flower_raco.audit.observer import Observer
from flower_raco.audit.split import SplitAudit
from flower_raco.budget import Stages
from flower_raco.coordinator.rounds import values_of
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy import accounting, noise, wishart_accounting
from flower_raco.core.privacy.mechanisms import LAPLACE
from flower_raco.core.privacy.plan import MAX_EPSILON, Part, Plan, Release, Stage
from flower_raco.core.records.records import Records
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan

CONFIDENCE = 0.999
ROUNDS = 1_000
"""The rounds in which a release's noise is measured. Long releases and many sites get fewer."""
_MOST_NUMBERS, _MOST_REPLIES, _LEAST_ROUNDS = 1e7, 6_000, 12
_CROWD, _CROWD_ROUNDS, _CROWD_NUMBERS = 2_000, 25, 2e9
_ROUNDING = 1e-6
_FEW = 30
"""So many people are put on one side, so that some would stray if the coins were not kept."""


@dataclass(frozen=True)
class Measured:
    planned: Release
    count: int
    noise_multiplier: float
    sample_rate: float
    columns: int = 0
    """The measured number of columns of Wishart noise, or 0 for other noise."""
    low_bits: float = 0.0
    """The mu that guessing from the low bits reached."""

    @property
    def figures(self) -> tuple[float, ...]:
        """The noise multiplier and the sample rate, each as planned and as measured."""
        planned = self.planned
        return (
            planned.noise_multiplier,
            self.noise_multiplier,
            planned.sample_rate,
            self.sample_rate,
        )


@dataclass(frozen=True)
class Audit:
    claimed_epsilon: float
    audited_epsilon: float
    runs: int
    releases: list[Measured]
    set_aside: float | None = None
    """The plan's chance of being set aside, if it has two sides."""
    fault_of_sides: str | None = None
    """How the site failed to keep the sides apart. The claim then has no proof."""

    @property
    def is_exceeded(self) -> bool:
        return self.audited_epsilon > self.claimed_epsilon or self.fault_of_sides is not None


def audit(
    job: Job,
    sites: int,
    device: str = "auto",
    rounds: int = ROUNDS,
    progress: Callable[[int, int], None] = lambda *_: None,
    stages: Stages | None = None,
    *,
    crowd: int | None = None,
) -> Audit:
    """Audit a job's training, or the plan of a query's job and `stages`."""
    model = job.model.build(job.data, device)
    plan = make_plan(job, sites, model, stages)
    claimed = plan.epsilon
    if claimed is None:
        raise UserError("the job's noise is off, so it claims nothing that an audit could check")
    share = plan.set_aside
    fault, runs = _fault_of_sides(plan, model, share) if share else (None, 0)
    if fault:
        plan = _on_everyone(plan)
    observers = [Observer(plan, model, worst_broadcast(model), claims) for claims in _claims(plan)]
    # The lifted moments reach their full norm only unclipped, so their clipping is tried apart.
    is_lifted = any(release.wishart for release, _ in plan.releases)
    clipping = [Observer(plan, model, clipping_rows(model))] if is_lifted else []
    # A part has four bounds on its variance. A release has two on its sample, and two a guesser.
    each = 2 + 2 * bounds.GUESSERS
    risk = (1 - CONFIDENCE) / sum(4 * len(release.parts) + each for release, _ in plan.releases)
    risk /= len(observers + clipping)
    measured = []
    for done, (release, count) in enumerate(plan.releases):
        progress(done, len(plan.releases))
        asked = observers + clipping if release.wishart else observers
        found = (
            _Probe(each, release, rounds, risk, crowd or _CROWD).measured(count) for each in asked
        )
        measured.append(min(found, key=lambda each: each.noise_multiplier))
    progress(len(measured), len(measured))
    runs += sum(observer.runs for observer in observers + clipping)
    epsilon = min(_epsilon(measured, plan.delta), MAX_EPSILON)
    return Audit(claimed, epsilon, runs, measured, share, fault)


def _fault_of_sides(plan: Plan, model: Model, share: float) -> tuple[str | None, int]:
    """How the site fails to keep a plan's two sides apart, if it does, and the rounds that it took.

    The roll call has a plan of its own, so the job's own releases are tried too.
    """
    roll_call = SplitAudit(share)
    fault = roll_call.fault()
    observer = Observer(plan, model, worst_broadcast(model))
    on_table = [release for release, _ in plan.releases if release.records == "training"]
    for side in {release.set_aside: release for release in on_table}.values():
        if fault:
            break
        moved = observer.moved_by(canaries(plan.data, _FEW), side)
        others = [release.name for release in moved if release.set_aside != side.set_aside]
        if others:
            fault = f"people of the other side moved the release {others[0]!r}"
        elif not moved:
            fault = f"nobody on the side of the release {side.name!r} moved anything"
    return fault, roll_call.rounds + observer.runs


def _on_everyone(plan: Plan) -> Plan:
    """The plan without sides, in which one person moves every release and pays for them all."""

    def unmarked(stage: Stage) -> Stage:
        releases = (each.model_copy(update={"set_aside": False}) for each in stage.releases)
        return stage.model_copy(update={"releases": tuple(releases)})

    return plan.model_copy(update={"stages": tuple(map(unmarked, plan.stages)), "set_aside": None})


def _claims(plan: Plan) -> list[tuple[int, ...]]:
    """For each observer, the numbers of sites that its coordinator says have left a round.

    Where sites may leave, the coordinator tries two lies. It says that all but the fewest have
    left. And it sums a round among all, and then says that it stalled, to be given the same round
    again.
    """
    most = plan.sites - (plan.min_sites or plan.sites)
    return [(most,), (0, most)] if most else [(0,)]


def _epsilon(measured: list[Measured], delta: float) -> float:
    """The epsilon of the dearer side. Wishart noise composes with no other, so its own is added."""
    by_name = {each.planned.name: each for each in measured}
    epsilons = []
    for side in accounting.sides(tuple((each.planned, each.count) for each in measured)):
        own = [by_name[release.name] for release, _ in side]
        composed = _composed([each for each in own if not each.planned.wishart], delta)
        epsilons.append(composed + sum(_of_wishart(m, delta) for m in own if m.planned.wishart))
    return max(epsilons)


def _of_wishart(found: Measured, delta: float) -> float:
    assert found.planned.wishart
    rows = found.planned.wishart[0]
    if found.noise_multiplier < 1e-3 or found.columns < rows + 2:
        return math.inf
    shown = wishart_accounting.wishart_epsilon(
        found.noise_multiplier**-2, found.columns - rows + 1, delta
    )
    return max(shown, accounting.gaussian_epsilon(found.low_bits**2, delta))


def _composed(measured: list[Measured], delta: float) -> float:
    releases = []
    for m in measured:
        if math.isfinite(m.noise_multiplier) and m.sample_rate:
            found = {"noise_multiplier": m.noise_multiplier, "sample_rate": m.sample_rate}
            releases.append((m.planned.model_copy(update=found), m.count))
    return accounting.epsilon_of(tuple(releases), delta) if releases else 0.0


def _without_noise(release: Release) -> Release:
    return release.model_copy(update={"noise_multiplier": 0.0})


class _Probe:
    """The measurements of one release."""

    def __init__(
        self, observer: Observer, release: Release, rounds: int, risk: float, crowd: int
    ) -> None:
        self._observer, self._plan = observer, observer.plan
        self._release, self._risk = release, risk
        self._whole = release.model_copy(update={"sample_rate": 1.0})
        self._length = self._plan.length(release)
        draws = math.prod(release.wishart) / 20 if release.wishart else self._length
        most = min(rounds, _MOST_NUMBERS / draws, _MOST_REPLIES / self._plan.sites)
        self._people = int(np.clip(_CROWD_NUMBERS / _CROWD_ROUNDS / self._length, 20, crowd))
        self._share = observer.share
        self._rounds = max(int(most) // 2 * 2, _LEAST_ROUNDS)

    def measured(self, count: int) -> Measured:
        (own,) = self._shifts(_without_noise(self._whole), 1, 1)
        shift, record = self._largest_shift(own), canaries(self._plan.data, 1)
        empty = self._watch(self._release, record.nobody())
        filled = self._watch(self._whole, record)
        # With a record there, pairs of rounds differ by their noise alone.
        present = [(each[::2] - each[1::2]) / math.sqrt(2) for each in filled]
        if bounds.repeats_too_often(empty[0], self._risk):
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
        """How far one person moves each coordinate: alone, in a crowd, or at a threshold."""
        plan, people = self._plan, self._people
        (crowd,) = self._shifts(self._whole, people, 1)
        ticks = values_of(np.ones(self._length, np.int64), plan, self._release, self._share)
        of_crowd = (np.abs(crowd) - ticks) / people  # Rounding may add a tick.
        shift = np.maximum(np.abs(own), of_crowd)
        found = threshold.largest_shifts(plan, self._observer.model, self._whole, people | 1)
        for name, span in plan.spans(self._release).items():
            if name in found and np.linalg.norm(found[name]) > np.linalg.norm(shift[span]):
                shift[span] = found[name]
        return shift

    def _low_bits(self, absent: Floats, present: Floats, own: Floats) -> float:
        plan, release, deviations = self._plan, self._release, np.empty(self._length)
        for span, scale, _ in release.noise.slots(plan, release, self._share):
            planned = release.noise.deviation(release, scale, self._share)
            deviations[span] = release.noise.widening(plan, release) * planned
        return bounds.revealed_mu(absent, present, own, deviations, self._risk)

    def _watch(self, release: Release, records: Records) -> list[Floats]:
        views = self._observer.views(release, records, self._rounds, seed=None)
        return [np.stack(each) for each in zip(*views, strict=True)]

    def _shifts(self, release: Release, people: int, rounds: int) -> list[Floats]:
        """What so many more people change, where both sides draw the same samples and noise."""
        more = canaries(self._plan.data, people + 1)
        sides = (
            self._observer.views(release, r, rounds, seed=0) for r in (more, only_the_last(more))
        )
        return [one.seen - other.seen for one, other in zip(*sides, strict=True)]

    def _part(self, vectors: Floats, part: Part) -> Floats:
        return np.stack(
            [noise.split(v, self._plan, self._release)[part.statistic] for v in vectors]
        )

    def _ratio(self, shift: Floats, seen: Floats, known: Floats) -> float:
        """The shift over the noise's scale. For Laplace noise, that of one coordinate."""
        laplace = self._release.noise is LAPLACE
        shift = np.where(np.abs(shift[0]) > _ROUNDING * np.abs(shift).max(), np.abs(shift[0]), 0)
        pooled = bounds.most_variance(*bounds.unexplained(seen, known), self._risk, laplace)
        # One coordinate may have less noise than the rest, or none.
        squares = len(seen) * seen.var(axis=0)
        each = bounds.most_variance(squares, len(seen) - 1, self._risk / shift.size, laplace)
        scales = np.sqrt(np.maximum(np.minimum(each, pooled), 1e-30) / (2 if laplace else 1))
        return float(np.linalg.norm((shift / scales).ravel(), np.inf if laplace else 2))

    def _rate(self, shift: Floats) -> float:
        """A lower bound on the sample rate, from a crowd of like people.

        Each of them who is sampled moves the sums by `shift`, so they can be counted.
        """
        if not shift.any():
            return 0.0
        people, rounds = self._people, _CROWD_ROUNDS if self._release.sample_rate < 1 else 1
        shifts = self._shifts(_without_noise(self._release), people, rounds)
        taken = np.clip(
            [round(float(each @ shift / (shift @ shift))) for each in shifts], 0, people
        )
        if taken.min() == people or bounds.is_too_steady(taken, people, self._risk):
            return 1.0
        return bounds.least_rate(int(taken.sum()), people * rounds, self._risk)

    def _wishart(self, shift: Floats, seen: Floats, known: Floats, present: Floats) -> Measured:
        assert self._release.wishart
        rows = self._release.wishart[0]
        scale, columns = bounds.wishart_terms(seen, rows, self._risk)
        others = ~np.equal(*np.triu_indices(rows))
        pairs = (seen[:, others], known[:, others]), (present[:, others], 0 * present[:, others])
        least = min(
            bounds.most_variance(*bounds.unexplained(*pair), self._risk, False) for pair in pairs
        )
        is_fresh = least > np.mean(seen[:, others] ** 2) / 2 and seen.std(axis=0).all()
        length = np.abs(shift[~others]).sum()  # The trace of z zT is |z|^2.
        return Measured(
            self._release, 1, math.sqrt(scale / length) if is_fresh else 0.0, 1.0, columns
        )
