"""A job's constraints at one site: their exact values there, and the limits that they imply.

Each bound gives the search several limits. In increasing order of importance, they are a margin
inside the bound, the bound itself, and doing no worse than the shared model. A limit's *price* is
its penalty weight: exceeding the limit by x counts as much as an error rate of price * x.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
from scipy import sparse

from flower_raco.assessment.remarks import scope_of
from flower_raco.assessment.results import ConstraintResult, GroupRate, Json
from flower_raco.constraints import resolution
from flower_raco.constraints.algebra import Inequalities, Inequality, group_columns_for
from flower_raco.constraints.estimate import Verdict
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.constraints.named import Compared
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.records.records import Records
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.job.job import Job

_MARGIN_ERRORS = 2.0
"""The safety margin for a bound that must hold on new records, in standard errors."""
_TINY_GROUP = 10
"""A group with fewer records is tiny: its rate says almost nothing about its new records.

Only a nearly constant model can match a group of one to the other groups.
"""
_ROUNDING = 1e-12
"""How far past a bound rounding error can put a metric that lies exactly on it."""
_CLEARANCE = 1e-9
"""The smallest margin, which keeps a metric within its bound when it is recomputed elsewhere."""
_EXTRA_RECORDS = 2.0
"""Pseudo-records added to each group's counts, so that a rate of 0 or 1 has sampling error."""
_MIN_DRIFT = 0.005
"""The least change allowed in a site's rate if a bound compares sites. Less would freeze it."""

_RATE_MARGIN_PRICE, _GAP_MARGIN_PRICE = 5.0, 1.0
"""The cost, in error rate, per unit of lost margin: for a rate, and for a gap between groups.

The cost is lower for a gap, because a useless constant model has every margin that a gap could
need.
"""
_BOUND_PRICE, _SHARED_PRICE = 20.0, 100.0
"""The cost, in error rate, per unit past a bound, and per unit worse than the shared model."""
_FEW_RECORDS = 30
"""A rate on fewer records than this should also meet its bound with probabilities for labels."""
_SELECTED_FOR_RATIO = 200
"""With this many predicted positive in each of two groups, their ratio's error is about 0.1."""


@dataclass(eq=False)
class RateLimit:
    """A limit on some of a constraint's inequalities, with the penalty for exceeding it.

    Attributes:
        bound: The constraint that is limited.
        members: Each record's weight in each stratum (combination of label and groups), with shape
            (strata, records).
        selected: A mask of the inequalities that the limit applies to.
        allowed: How far past the bound each inequality may be. It is negative for a margin.
        price: The cost, in error rate, of each unit by which the limit is exceeded.
    """

    bound: "SiteBound"
    members: sparse.csr_array
    selected: Mask
    allowed: Floats
    price: float

    def excess(self, predicted: Floats) -> Floats:
        """Return how far each inequality is past the limit, or 0 where it is within it.

        Args:
            predicted: One-hot predictions, with shape (records, classes).
        """
        excess = self.bound.past(self.members @ predicted) - self.allowed
        return np.where(self.selected & (excess > _ROUNDING), excess, 0.0)


@dataclass(frozen=True, eq=False)
class SiteBound:
    """One constraint, with a site's records assigned to its strata of label and group.

    Attributes:
        constraint: The constraint's inequalities.
        members: Each record's weight in each stratum, with shape (strata, records).
        expected: Like `members`, but each record is split over the labels by their probabilities.
        people: As `members`, but without any `data.weight`, to count the records.
        spares_tiny_groups: Whether comparisons with a group of under 10 records are left
            unenforced.
    """

    constraint: Inequalities
    members: sparse.csr_array
    expected: sparse.csr_array
    people: sparse.csr_array
    spares_tiny_groups: bool = False

    @classmethod
    def of(
        cls, constraint: Inequalities, strata: Strata, records: Records, probabilities: Floats
    ) -> Self:
        """Return a constraint with a site's records assigned to its strata.

        Args:
            constraint: The constraint's inequalities.
            strata: The strata (combinations of label and groups) of a job that has only this site.
            records: The site's records.
            probabilities: The estimated probability of each label, with shape (classes, records).
        """
        (site,), span = strata.sites, constraint.partition.span
        index = [each.span for each in strata.partitions].index(span)

        def placed(labels: Ints, weights: Floats) -> sparse.csr_array:
            indices = strata.locate(labels, records.codes, site)[index], np.arange(len(records))
            return sparse.csr_array((weights, indices), (strata.count, len(records)))[span]

        first, *others = (
            placed(np.full(len(records), label), records.weights * probability)
            for label, probability in enumerate(probabilities)
        )
        members, people = (placed(records.labels, w) for w in (records.weights, records.portions))
        return cls(constraint, members, sum(others, first), people)

    @cached_property
    def measured(self) -> Mask:
        """A mask of the inequalities whose rates all have records at this site."""
        return self._fewest(self.members) > 0

    @cached_property
    def sizeable(self) -> Mask:
        """A mask of the inequalities that have enough records at this site.

        It is `measured`, except that a bound that must hold on new records leaves out comparisons
        with a group of under 10 records.
        """
        if self.constraint.compares and self.constraint.on_population:
            return self._fewest(self.members) >= _TINY_GROUP - _ROUNDING
        return self.measured

    def past(self, mass: Floats) -> Floats:
        """Return how far each inequality's metric is past the bound. It is negative if within.

        Args:
            mass: The counts of predictions by label and group, with shape (strata, classes).
        """
        metrics = self.constraint.metrics(self.constraint.values(mass))
        return self.constraint.sign * (metrics - self.constraint.bound)

    def no_worse_than(self, predicted: Floats) -> RateLimit:
        """Return a limit that allows no worse a violation of the bound than the shared model's.

        Args:
            predicted: The shared model's one-hot predictions, with shape (records, classes).
        """
        past = self.past(self.members @ predicted)[self.measured]
        allowed = np.full(len(self.measured), past.max(initial=0.0))
        return RateLimit(self, self.members, self.measured, allowed, _SHARED_PRICE)

    def limit(self, price: float = _BOUND_PRICE) -> RateLimit:
        """Return a limit that requires the constraint's own bound to be met.

        Args:
            price: The cost, in error rate, of each unit by which the bound is exceeded.
        """
        enforced = self.sizeable if self.spares_tiny_groups else self.measured
        clearance = min(_CLEARANCE, resolution.max_margin(self.constraint))
        return RateLimit(self, self.members, enforced, np.full(len(enforced), -clearance), price)

    def margins(self, predicted: Floats) -> Iterator[RateLimit]:
        """Yield the tighter limits that make the bound likely to hold on new records too.

        Args:
            predicted: The one-hot predictions of a model like the final one, from which the
                sampling error is estimated. The shape is (records, classes).
        """
        constraint, mass = self.constraint, self.members @ predicted
        errors, few = np.zeros(len(self.measured)), ~self.measured
        if constraint.on_population:
            extra = np.minimum(mass.sum(axis=1, keepdims=True), _EXTRA_RECORDS) / mass.shape[1]
            errors = resolution.standard_errors(constraint, self._histogram(mass + extra))
            few = self._fewest(self.members) < _FEW_RECORDS
        margins = np.minimum(_MARGIN_ERRORS * errors, resolution.max_margin(constraint))
        price = _GAP_MARGIN_PRICE if constraint.compares else _RATE_MARGIN_PRICE
        yield RateLimit(self, self.members, self.sizeable, -margins, price)
        few &= self._fewest(self.expected) > 0
        if few.any() and constraint.reads_label and not constraint.compares:
            yield RateLimit(self, self.expected, few, np.zeros(len(few)), price)

    def selection_floor(self, predicted: Floats) -> Iterator[RateLimit]:
        """Yield a floor on the largest group's rate, if the bound is on a ratio of rates.

        Selecting nobody (never predicting the class) counts as a ratio of 1, but says nothing about
        the few new records that will be selected. The floor is never above the shared model's rate.

        Args:
            predicted: The shared model's one-hot predictions, with shape (records, classes).
        """
        ratio, sizes = self.constraint, self._sizes(self.members)
        if not (ratio.over.any() and self.limit().selected.any()):
            return
        largest = int(np.argmax(sizes * ratio.over.any(axis=0)))
        enough = _SELECTED_FOR_RATIO if ratio.on_population else _FEW_RECORDS
        least = min(enough / sizes[largest], ratio.values(self.members @ predicted)[largest])
        rate = replace(ratio.rates[largest], is_undeclared=False)
        selected = Inequality("selected", [(1, rate)])
        floor = Inequalities([selected], ratio.partition, bound=least, is_floor=True)
        yield replace(self, constraint=floor).limit(_RATE_MARGIN_PRICE)

    def result(self, predicted: Ints, schema: Schema) -> ConstraintResult:
        """Return the constraint's exact value and verdict (met, missed or undecided) at this site.

        Both describe the site's records only. The model was fitted to those records, so an interval
        for sampling error would promise too much.

        Args:
            predicted: The index of the class that is predicted for each record.
            schema: The job's description of the data.
        """
        one_hot = np.eye(len(schema.classes))[predicted]
        mass = self.members @ one_hot
        exact = self._histogram(mass)
        (estimate,) = estimate_all([self.constraint.on_counted_records()], exact)
        constraint, has_records = estimate.constraint, estimate.rates.known
        worst = None if estimate.worst is None else constraint.inequalities[estimate.worst].about
        past, advice = self.past(mass), []
        # A precision is unknown if nothing is predicted, although its strata have records.
        known = ~self.constraint.inequalities_using(self.constraint.sizes(mass) == 0)
        verdict: Verdict = "met" if known.any() and (known == self.measured).all() else "undecided"
        if (past[known] > _ROUNDING).any():
            verdict = "missed"
            advice.append(f"The {worst} is past the bound. {self._why_missed(past)}")
        if not has_records.all():
            empty = compress(constraint.rates, ~has_records)
            names = listing(dict.fromkeys(f"the {r.what} for {r.group}" for r in empty), 3)
            advice.append(f"No record here counts towards {names}, so that is not measured.")
        rates, sizes = [], constraint.sizes(self.people @ one_hot)
        for index, rate in enumerate(constraint.rates):
            value = _exactly(estimate.rates.values[index] if has_records[index] else None)
            size = round(sizes[index])
            rates.append(GroupRate(rate=rate.what, group=rate.group, size=size, **value))
        counted = schema.model_copy(update={"person": schema.person_column})  # Rows, not sites.
        return ConstraintResult(
            name=constraint.name,
            limit="at most" if constraint.sign > 0 else "at least",
            bound=constraint.bound,
            **_exactly(estimate.value, constraint.reach),
            verdict=verdict,
            on="records",
            worst=worst,
            rates=rates,
            **scope_of(estimate, exact, counted, sites=1),
            advice=" ".join(advice) or None,
        )

    def _sizes(self, members: sparse.csr_array) -> Floats:
        """Return the most records that each rate's denominator can have, under any predictions."""
        return np.asarray(self.constraint.among.max(axis=2) @ members.sum(axis=1))

    def _fewest(self, members: sparse.csr_array) -> Floats:
        """Return, for each inequality, the smallest denominator among its rates (see `_sizes`)."""
        return np.asarray(np.where(self.constraint.uses, self._sizes(members), np.inf).min(axis=1))

    def _histogram(self, mass: Floats) -> NoisyHistogram:
        """Wrap `mass`, the predictions counted by the bound's groups, as an exact histogram."""
        start = self.constraint.partition.span.start
        return NoisyHistogram(np.pad(mass, ((start, 0), (0, 0))), 0.0, 0.0)

    def _why_missed(self, past: Floats) -> str:
        """Explain a missed bound, and say what the user can do about it."""
        if (past[self.sizeable] <= _ROUNDING).all():
            return (
                f"A group of fewer than {_TINY_GROUP} records says little about new ones, "
                "and no useful model was found that matches its rate. Merge small groups, or set "
                'on = "records" on the constraint to enforce it for such groups too.'
            )
        return (
            "No model was found that meets this bound without doing worse than the shared model on "
            "another bound, including any between sites. Loosen a bound, or add better features."
        )


def _exactly(value: float | None, reach: tuple[float, float] = (0.0, 1.0)) -> Json:
    """Report an exact value with an interval of zero width. An unknown one spans `reach`."""
    if value is None:
        return {"estimate": None, "interval": list(reach)}
    return {"estimate": float(value), "interval": [float(value)] * 2}


def held_rates(
    job: Job,
    results: Sequence[ConstraintResult],
    records: Records,
    probabilities: Floats,
    shared: Ints,
) -> Iterator[SiteBound]:
    """Yield bounds that keep a site's rates near the shared model's, if the job compares sites.

    One site cannot measure a gap between sites. It may use half of the slack (the distance from the
    bound) that the shared run's private evaluation found, so that the gap stays roughly within its
    bound if every site adapts.

    Args:
        job: The shared run's job.
        results: The shared run's result for each constraint. It is empty if that run was stopped
            early.
        records: The site's records.
        probabilities: The estimated probability of each label, with shape (classes, records).
        shared: The index of the class that the shared model predicts for each record.
    """
    for index, constraint in enumerate(job.constraints):
        if not (isinstance(constraint, Compared) and SITE in constraint.by):
            continue
        strata = Strata(job.data, group_columns_for([constraint.columns]), ("here",))
        partition = strata.partition_for(constraint.columns)
        uncompared = super(Compared, constraint).inequalities_in
        singles = Inequalities(constraint.in_each_segment(uncompared, partition), partition)
        members = SiteBound.of(singles, strata, records, probabilities).members
        before = singles.metrics(singles.values(members @ np.eye(len(probabilities))[shared]))
        estimate = results[index].estimate if index < len(results) else None
        slack = 0.0 if estimate is None else constraint.bound - estimate
        # A ratio's slack is a share of the rate, while a gap's is the same at any rate.
        drifts = -slack * before / 2 if constraint.is_floor else np.full_like(before, slack / 2)
        drifts = drifts.clip(min=_MIN_DRIFT)
        inequalities = [
            Inequality(each.about, [(side, each.terms[0][1])], -side * value - drift)
            for each, value, drift in zip(singles.inequalities, before, drifts, strict=True)
            for side in (1, -1)
        ]
        held = Inequalities(inequalities, partition, constraint.title, bound=0.0, reach=(-1.0, 1.0))
        yield SiteBound.of(held, strata, records, probabilities)
