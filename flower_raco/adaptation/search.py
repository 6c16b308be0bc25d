"""Moves a linear model until its predictions on one site's exact records are within some bounds.

Rates of hard predictions have no gradient. So an augmented Lagrangian of smoothed rates proposes
models, each smoothed line being corrected by how far it is from the exact one. Every proposal is
then judged by its exact figures, and the best is kept. The shared model is the first of them, so
the result is never further past a bound than that is. This is outside the guarantee.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, minimize
from scipy.special import expit, softmax

from flower_raco.adaptation.limits import (
    CONCEDED_PRICE,
    Penalty,
    RateLimit,
    as_shared,
    margins_inside,
    selection_for,
    within_bound,
)
from flower_raco.adaptation.site_bounds import OwnBound
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.gradients import loss


class SearchStage(NamedTuple):
    """One search. Each is freer than the last to fit single records, and so to overfit."""

    blur: float
    """The width over which a prediction is smoothed, in deviations of the scores."""
    pull: float
    """What a change of the scores costs in error, for each unit of its variance."""
    reads_labels: bool
    """Whether the gradients come from the labels, and not from the records' chances of them."""


STAGES = SearchStage(0.15, 0.1, False), SearchStage(0.08, 0.03, True), SearchStage(0.03, 0.01, True)
GOOD_ENOUGH = 0.01
"""The search ends if meeting the bounds exactly costs no more error than this over nearly so."""
_PRIOR_RECORDS = 50.0
"""A feature that fewer records have is pulled as if so many had it."""
_PROPOSALS, _ITERATIONS = 12, 25
"""How many models a stage proposes, and the iterations of L-BFGS that lead to each."""
_REACH = 1.0
"""The longest step to a proposal, in deviations of the scores. Far out, no gradient leads back."""
_STEPS = np.outer(2.0 ** np.arange(-8, 3.5, 0.5), [1, -1]).ravel()
"""The steps that polish a model, in deviations of the scores."""
_FINE_STEPS = np.linspace(-0.3, 0.3, 12)
"""The further steps, as shares of the best of those."""
_LEAST_DEVIATION = 0.1
"""A floor on the scores' deviation, for a model that is nearly constant."""


class Standing(NamedTuple):
    """How good a model is by its exact figures. The lesser of two is the better."""

    worse_than_shared: int
    missed: int
    excess: float
    """The priced sum of how far the model is past what is required of it."""
    cost: float
    """The expected share of errors, plus the price of falling short of what is only wished."""


class BoundedSearch:
    """The search for the model with the fewest expected errors within some bounds.

    Args:
        features: The records' features, as (records, features). The last is a constant 1.
        errors: What predicting each class adds to the share of errors, as (records, classes).
        bounds: The bounds to keep.
        shared: The shared model's parameters.
        free: The parameters that suit the site best if no bound is kept.
    """

    def __init__(
        self,
        features: sparse.csr_array,
        errors: Floats,
        bounds: Sequence[OwnBound],
        shared: Floats,
        free: Floats,
    ) -> None:
        self._features, self._transposed = features, features.T
        self._errors, self._bounds, self._free = errors, bounds, free
        self._free_logits = self._logits(free)
        self._unit = _deviation(self._free_logits)[0]
        self._means = np.append(features.mean(axis=0)[:-1], 0.0)
        variances = features.power(2).mean(axis=0) - self._means**2
        self._scales = self._unit / np.sqrt(variances + _PRIOR_RECORDS / len(errors))

        predicted = self._hard(self._logits(shared))
        self._as_shared = [as_shared(bound, predicted) for bound in bounds]
        self._within = [within_bound(bound) for bound in bounds]
        self._selections = [each for bound in bounds for each in selection_for(bound, predicted)]
        self._wishes: list[RateLimit] = []
        """The limits that are worth a price and are not required, such as margins."""
        self._best = self._shared = shared
        self._standing = self._standing_of(self._logits(shared))

    def best(self) -> Floats:
        """Search, and return the parameters of the best model that was found."""
        self._aim(self._bounds, near=self._free)
        # The sampling error, and so the margins, depend on where the model ends.
        near = self._propose(STAGES[0], self._within, self._free, _PROPOSALS // 3)[-1]
        self._aim(self._bounds, near)
        standing = self._standing_of(self._free_logits)
        if standing <= self._standing:
            self._best, self._standing = self._free, standing
        self._pursue(self._within)
        for limit in self._within:
            # Where the bounds conflict, one more of them may still be met without the rest.
            met = self._met()
            if limit not in met and len(met) + 1 < len(self._within):
                self._pursue([*met, limit])
        return self._best if self._met() == self._within else self._conceded()

    def _conceded(self) -> Floats:
        """Search again at a low price for the bounds that are out of reach.

        Pressing for those costs accuracy and the others' margins, and fits single records.
        """
        pressed, met = self._best, self._met()
        conceded = [replace(each, price=CONCEDED_PRICE) for each in self._within if each not in met]
        self._best, self._within = self._shared, met
        self._aim([each.bound for each in met], pressed, conceded)
        self._pursue(met)
        return self._best if self._met() == met else pressed

    def _met(self) -> list[RateLimit]:
        predicted = self._hard(self._logits(self._best))
        return [each for each in self._within if not each.excess(predicted).any()]

    def _aim(
        self, bounds: Sequence[OwnBound], near: Floats, more: Sequence[RateLimit] = ()
    ) -> None:
        """Set the wishes: the margins of these bounds for a model like `near`, and any more."""
        predicted = self._hard(self._logits(near))
        margins = [limit for bound in bounds for limit in margins_inside(bound, predicted)]
        self._wishes = [*margins, *self._selections, *more]
        self._standing = self._standing_of(self._logits(self._best))

    def _pursue(self, within: Sequence[RateLimit]) -> None:
        """Go through the stages until a model is within these limits at little cost."""
        # A threshold meets a bound on a rate. A gap may be closed only by a nearly constant model.
        tolerance = GOOD_ENOUGH if any(each.bound.rows.compares for each in within) else np.inf
        last = self._free
        for stage in STAGES:
            proposals = self._propose(stage, within, last, _PROPOSALS)
            last = proposals[-1]
            for proposal in proposals:
                self._try(proposal)
            before = self._best
            self._polish(last, proposals)
            if self._best is before and before is not last:
                self._polish(before, proposals)
            if len(last) == 1:  # A mere change of threshold is cheap to try, and often the best.
                self._polish(self._free, proposals)
            extra = self._standing.cost - self._standing_of(self._logits(last)).cost
            if np.ptp(self._hard(self._logits(last)), axis=0).max() == 0:
                last = self._shared  # A constant model is a dead end, which need not be the best.
            elif extra <= tolerance and set(within) <= set(self._met()):
                return

    def _propose(
        self, stage: SearchStage, within: Sequence[RateLimit], start: Floats, count: int
    ) -> list[Floats]:
        """Minimise the augmented Lagrangian so many times, moving the multipliers in between."""
        limits = [*self._as_shared, *within, *self._wishes]
        penalties = [Penalty(each, stage.reads_labels) for each in limits if each.lines.any()]
        proposals = [start]
        for at in range(count):
            logits = self._logits(proposals[-1])
            soft, hard = _smoothed(logits / _deviation(logits)[0] / stage.blur), self._hard(logits)
            for penalty in penalties:
                if at:
                    penalty.ascend(soft)
                # Exact rates move in jumps, which would keep a full correction from settling.
                penalty.correct(soft, hard, share=1.0 if at < count // 2 else 0.5)
            proposals.append(self._descend(stage, penalties, proposals[-1]))
        return proposals[1:]

    def _descend(self, stage: SearchStage, penalties: Sequence[Penalty], start: Floats) -> Floats:
        """Minimise over steps in standardised features, in which L-BFGS needs few iterations."""

        def moved(steps: Floats) -> Floats:
            change: Floats = steps.reshape(start.shape) * self._scales
            change[:, -1] -= change @ self._means
            return start + change

        def objective(steps: Floats) -> tuple[float, Floats]:
            value, gradient = self._lagrangian(stage, penalties, moved(steps))
            return value, ((gradient - gradient[:, -1:] * self._means) * self._scales).ravel()

        found = minimize(
            objective,
            np.zeros(start.size),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-_REACH, _REACH),
            options={"maxiter": _ITERATIONS},
        )
        return moved(found.x)

    def _lagrangian(
        self, stage: SearchStage, penalties: Sequence[Penalty], parameters: Floats
    ) -> tuple[float, Floats]:
        """The smoothed errors, penalties and pull, with their gradient."""
        logits = self._logits(parameters)
        # The blur follows the scores' deviation, or shrinking them would close every smoothed gap.
        deviation, widening = _deviation(logits)
        sharpened = logits / (deviation * stage.blur)
        soft = _smoothed(sharpened)
        value, costs = float(np.vdot(self._errors, soft)), self._errors
        for penalty in penalties:
            term, prices = penalty(soft)
            value, costs = value + term, costs + prices
        slopes = soft * (costs - np.einsum("ij,ij->i", costs, soft)[:, None])
        slopes = slopes[:, -logits.shape[1] :]
        by_logit = (slopes / stage.blur - np.vdot(slopes, sharpened) * widening) / deviation

        # The biases are not pulled, since moving a threshold keeps the records' order.
        pull = stage.pull / self._unit**2 / logits.size
        change = logits - self._free_logits
        change -= change.mean(axis=0)
        weights = parameters - self._free
        weights[:, -1] = 0
        value += pull / 2 * (np.vdot(change, change) + _PRIOR_RECORDS * np.vdot(weights, weights))
        gradient = (self._transposed @ (by_logit + pull * change)).T
        return value, gradient + pull * _PRIOR_RECORDS * weights

    def _polish(self, parameters: Floats, proposals: Sequence[Floats]) -> None:
        """Improve a model's exact standing by moving each bias, and towards the last proposals."""
        shifts = np.zeros((len(parameters), *parameters.shape))
        shifts[:, :, -1] = self._unit * np.eye(len(parameters))
        logits = self._logits(parameters)
        standing = self._standing_of(logits)
        towards = [each - parameters for each in proposals[-3:]]
        for direction in (*shifts, *towards, *shifts):
            change, length = self._logits(direction), 0.0
            for steps in (_STEPS, _FINE_STEPS):
                # All lengths are tried, since a long step to a constant model may come first.
                for tried in length + steps * (abs(length) or 1.0):
                    found = self._standing_of(logits + tried * change)
                    if found < standing:
                        standing, length = found, float(tried)
                if not length:
                    break
            parameters, logits = parameters + length * direction, logits + length * change
        self._try(parameters)

    def _try(self, parameters: Floats) -> None:
        standing = self._standing_of(self._logits(parameters))
        if standing < self._standing:
            self._best, self._standing = parameters, standing

    def _standing_of(self, logits: Floats) -> Standing:
        predicted = self._hard(logits)
        worse, missed, short = (
            [each.price * float(each.excess(predicted).sum()) for each in limits]
            for limits in (self._as_shared, self._within, self._wishes)
        )
        cost = float(np.vdot(self._errors, predicted)) + sum(short)
        return Standing(sum(map(bool, worse)), sum(map(bool, missed)), sum(worse + missed), cost)

    def _logits(self, parameters: Floats) -> Floats:
        logits: Floats = self._features @ parameters.T
        return logits

    def _hard(self, logits: Floats) -> Floats:
        """The predictions, as (records, classes) with a 1 in each row."""
        predicted: Ints = loss.predictions(logits.T)
        return np.eye(self._errors.shape[1]).take(predicted, axis=0)


def bounded(
    features: sparse.csr_array,
    errors: Floats,
    bounds: Sequence[OwnBound],
    shared: Floats,
    free: Floats,
) -> Floats:
    """The best parameters within the bounds. The arguments are those of `BoundedSearch`.

    A tiny group is spared if matching its rate would take most of the model's worth, which is how
    many fewer errors it makes than a constant model.
    """

    def worth(parameters: Floats) -> float:
        predicted = loss.predictions(parameters @ features.T)
        return float(errors.sum(axis=0).min() - errors[np.arange(len(errors)), predicted].sum())

    strict = BoundedSearch(features, errors, bounds, shared, free).best()
    if all((bound.sizeable == bound.measured).all() for bound in bounds):
        return strict
    sparing = [replace(bound, spares_tiny_groups=True) for bound in bounds]
    lenient = BoundedSearch(features, errors, sparing, shared, free).best()
    return lenient if worth(lenient) - worth(strict) > max(worth(strict), GOOD_ENOUGH) else strict


def _smoothed(logits: Floats) -> Floats:
    """The softmax, as (records, classes). A lone logit is of the second of two classes."""
    soft: Floats = expit(logits * [-1, 1]) if logits.shape[1] == 1 else softmax(logits, axis=1)
    return soft


def _deviation(logits: Floats) -> tuple[float, Floats]:
    """How widely the logits vary from record to record, and the gradient of that."""
    centred = logits - logits.mean(axis=0)
    if logits.shape[1] > 1:  # What all of a record's logits share decides nothing.
        centred -= centred.mean(axis=1, keepdims=True)
    deviation = float(np.sqrt(np.vdot(centred, centred) / centred.size + _LEAST_DEVIATION**2))
    return deviation, centred / (deviation * centred.size)
