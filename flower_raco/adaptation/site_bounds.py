"""A job's constraints as they stand at one site, and their exact figures on its records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
from scipy import sparse

from flower_raco.assessment.remarks import scope_of
from flower_raco.assessment.results import ConstraintResult, GroupRate, Json
from flower_raco.constraints import resolution
from flower_raco.constraints.algebra import Inequalities, Inequality, crossings_for
from flower_raco.constraints.estimate import Estimate, Verdict
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.constraints.named import Compared
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.records.records import Records
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.job.job import Job

DEVIATIONS = 2.0
"""How many deviations of the sampling error to aim inside a bound that is about new records."""
FEWEST_COMPARED = 10
"""A smaller group is tiny: its rate here says next to nothing of its new records.

A group of one is matched to the others only by a nearly constant model.
"""
ROUNDING = 1e-12
"""How far past a bound a figure may be found that lies exactly on it."""
_CLEARANCE = 1e-9
"""The least margin, so that a figure is within its bound however its reader rounds."""
_EXTRA_RECORDS = 2.0
"""What each stratum gains when its error is reckoned, so that a rate of 0 or 1 has some too."""
_LEAST_DRIFT = 0.005
"""How far a site's rate may always move under a bound between sites. Less would freeze it."""

_UNKNOWN: Json = {"estimate": None, "interval": [0.0, 1.0]}


@dataclass(frozen=True, eq=False)
class OwnBound:
    """One constraint, with the site's records placed in its strata."""

    rows: Inequalities
    members: sparse.csr_array
    """Each record's weight in each stratum, as (strata, records)."""
    expected: sparse.csr_array
    """The same, with each record shared out over the labels by its chances of them."""
    spares_tiny_groups: bool = False

    @classmethod
    def of(cls, rows: Inequalities, strata: Strata, records: Records, chances: Floats) -> Self:
        """Place the records of the only site in `strata`. `chances` is (classes, records)."""
        (site,), span = strata.sites, rows.partition.span
        at = [each.span for each in strata.partitions].index(span)

        def placed(labels: Ints, weights: Floats) -> sparse.csr_array:
            places = strata.locate(labels, records.codes, site)[at], np.arange(len(records))
            return sparse.csr_array((weights, places), (strata.count, len(records)))[span]

        members = placed(records.labels, records.weights)
        first, *others = (
            placed(np.full(len(records), label), records.weights * chance)
            for label, chance in enumerate(chances)
        )
        return cls(rows, members, sum(others, first))

    def sizes(self, members: sparse.csr_array) -> Floats:
        """The most records that each rate can rest on, whatever is predicted."""
        sizes: Floats = self.rows.among.max(axis=2) @ members.sum(axis=1)
        return sizes

    def fewest(self, members: sparse.csr_array) -> Floats:
        """For each line, the least of its rates' `sizes`."""
        fewest: Floats = np.where(self.rows.uses, self.sizes(members), np.inf).min(axis=1)
        return fewest

    @cached_property
    def measured(self) -> Mask:
        """The lines whose rates all have records here."""
        return self.fewest(self.members) > 0

    @cached_property
    def sizeable(self) -> Mask:
        """The measured lines, but for those about new records that compare a tiny group."""
        if self.rows.compares and self.rows.on_population:
            return self.fewest(self.members) >= FEWEST_COMPARED - ROUNDING
        return self.measured

    @property
    def enforced(self) -> Mask:
        """The lines that the model is fitted to keep within the bound."""
        return self.sizeable if self.spares_tiny_groups else self.measured

    def past(self, mass: Floats) -> Floats:
        """How far each line's figure is past the bound in a histogram of these strata."""
        rows = self.rows
        return rows.sign * (rows.figures(rows.values(mass)) - rows.bound)

    @property
    def clearance(self) -> float:
        """How far inside the bound a figure must be, which is 0 if nothing can be inside it."""
        return min(_CLEARANCE, resolution.room(self.rows))

    def margins(self, mass: Floats) -> Floats:
        """How far inside the bound to aim on each line, for a model with about this histogram."""
        rows = self.rows
        errors = np.zeros(len(rows.lines))
        if rows.on_population:
            extra = np.minimum(mass.sum(axis=1, keepdims=True), _EXTRA_RECORDS) / mass.shape[1]
            errors = resolution.deviations(rows, self._histogram(mass + extra))
        margins: Floats = np.minimum(DEVIATIONS * errors, resolution.room(rows))
        return margins

    def constraint_result(self, predicted: Ints, schema: Schema) -> ConstraintResult:
        """The exact verdict on a model's predictions, which is about these very records.

        The model was fitted to them, so an interval for sampling alone would promise too much.
        """
        mass = self.members @ np.eye(len(schema.classes))[predicted]
        exact = self._histogram(mass)
        (estimate,) = estimate_all([self.rows.about_records()], exact)
        rows, has_records = estimate.rows, estimate.rates.known
        worst = None if estimate.worst is None else rows.lines[estimate.worst].about
        figure: Json = {"estimate": None, "interval": list(rows.reach)}
        if estimate.value is not None:
            figure = _exactly(estimate.value)
        past, advice = self.past(mass), []
        # A precision is unknown if nothing is predicted, although its strata have records.
        known = ~self.rows.lines_using(self.rows.sizes(mass) == 0)
        verdict: Verdict = "met" if known.any() and (known == self.measured).all() else "undecided"
        if (past[known] > ROUNDING).any():
            verdict = "missed"
            advice.append(f"Past the bound is the {worst}. {self._why_missed(past)}")
        if not has_records.all():
            empty = (f"the {r.what} for {r.group}" for r in compress(rows.rates, ~has_records))
            names = listing(dict.fromkeys(empty), 3)
            advice.append(f"No record here counts towards {names}, so that is not measured.")
        return ConstraintResult(
            name=rows.name,
            limit="at most" if rows.sign > 0 else "at least",
            bound=rows.bound,
            **figure,
            verdict=verdict,
            on="records",
            worst=worst,
            rates=list(_group_rates(estimate)),
            **scope_of(estimate, exact, schema, sites=1),
            advice=" ".join(advice) or None,
        )

    def _histogram(self, mass: Floats) -> NoisyHistogram:
        """The histogram with no noise that has this mass in the constraint's own strata."""
        return NoisyHistogram(np.pad(mass, ((self.rows.partition.span.start, 0), (0, 0))), 0.0, 0.0)

    def _why_missed(self, past: Floats) -> str:
        if (past[self.sizeable] <= ROUNDING).all():
            return (
                f"A group of fewer than {FEWEST_COMPARED} records says little of new ones, "
                "and no useful model was found that matches its rate. Merge small groups, or set "
                'on = "records" to insist.'
            )
        return (
            "No model was found that meets it here, and that is no further past any other "
            "bound than the shared model is, be it one between sites. Loosen a bound, or add more "
            "telling features."
        )


def _group_rates(estimate: Estimate) -> Iterator[GroupRate]:
    found = estimate.rates
    for at, rate in enumerate(estimate.rows.rates):
        figure = _exactly(found.values[at]) if found.known[at] else _UNKNOWN
        yield GroupRate(rate=rate.what, group=rate.group, size=round(found.sizes[at]), **figure)


def _exactly(figure: float) -> Json:
    return {"estimate": float(figure), "interval": [float(figure)] * 2}


def own_bounds(job: Job, site: str, records: Records, chances: Floats) -> list[OwnBound]:
    """Each of the job's constraints at one site.

    Args:
        job: A job whose constraints can all be measured at one site.
        site: The site's name.
        records: The site's records.
        chances: Each record's chance of each class, as (classes, records).
    """
    strata = Strata(job.data, job.crossings, (site,))
    return [OwnBound.of(rows, strata, records, chances) for rows in job.inequalities((site,))]


def held_rates(
    job: Job,
    constraint_results: Sequence[ConstraintResult],
    records: Records,
    chances: Floats,
    shared: Ints,
) -> Iterator[OwnBound]:
    """Bounds that keep a site's rates near the shared model's, where the job compares sites.

    One site cannot measure such a gap. It may use half of the room that the shared run's check
    found, so that the gap stays about within its bound if every site adapts.

    Args:
        job: The shared run's job.
        rulings: The shared run's verdicts. A stopped run has none.
        records: The site's records.
        chances: Each record's chance of each class, as (classes, records).
        shared: The class that the shared model predicts for each record.
    """
    estimates = {
        at: constraint_result.estimate for at, constraint_result in enumerate(constraint_results)
    }
    for at, constraint in enumerate(job.constraints):
        if not (isinstance(constraint, Compared) and SITE in constraint.by):
            continue
        strata = Strata(job.data, crossings_for([constraint.by]), ("here",))
        partition = strata.partition_for(constraint.by)
        singles = Inequalities(super(Compared, constraint).lines(partition), partition)
        members = OwnBound.of(singles, strata, records, chances).members
        before = singles.figures(singles.values(members @ np.eye(len(chances))[shared]))
        estimate = estimates.get(at)
        left = 0.0 if estimate is None else constraint.bound - estimate
        # A ratio's room is a share of the rate, and a gap's is the same at any rate.
        drifts = -left * before / 2 if constraint.is_floor else np.full_like(before, left / 2)
        lines = [
            Inequality(
                line.about, [(side, line.terms[0][1])], -side * value - max(drift, _LEAST_DRIFT)
            )
            for line, value, drift in zip(singles.lines, before, drifts, strict=True)
            for side in (1, -1)
        ]
        rows = Inequalities(lines, partition, constraint.title, bound=0.0, reach=(-1.0, 1.0))
        yield OwnBound.of(rows, strata, records, chances)
