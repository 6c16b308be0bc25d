"""Move a linear model until its predictions on one site's exact records meet some bounds.

Rates of hard predictions have no gradient. So an augmented Lagrangian of smoothed rates proposes
models, and each smoothed rate is corrected by its distance from the exact one. Every proposal is
then ranked by its exact metrics, and the best is kept. The shared model is the first candidate, so
the result is never further past a bound than the shared model. This is outside the privacy
guarantee.

Predictions have shape (records, classes), and each row adds up to 1. Steps and widths are measured
in the *spread* of the logits, which is their standard deviation over the records.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, minimize
from scipy.special import expit, softmax

from flower_raco.adaptation.order import InOrder
from flower_raco.adaptation.site_bounds import RateLimit, SiteBound
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.gradients import loss


class _Stage(NamedTuple):
    """The settings of one stage of the search. Later stages fit single records more closely."""

    smoothing: float
    """The width of a prediction's smoothing, as a share of the logits' standard deviation."""
    ridge: float
    """The penalty on the variance of the change in the logits, in units of error."""
    reads_labels: bool
    """Whether gradients come from the labels, instead of from their estimated probabilities."""


_STAGES = _Stage(0.15, 0.1, False), _Stage(0.08, 0.03, True), _Stage(0.03, 0.01, True)
_CONCEDED_PRICE = 0.5
"""The cost, in error rate, per unit of violation of a bound that no model was found to meet."""
_STIFFNESS = 30.0
"""How fast an inequality's multiplier rises with its excess over the limit."""
_GOOD_ENOUGH = 0.01
"""The search ends once the best model within the bounds costs at most this much extra error.

It is compared with the latest proposal, which may only nearly meet the bounds.
"""
_PRIOR_RECORDS = 50.0
"""The ridge term acts as if this many extra records had each feature, which steadies rare ones."""
_PROPOSALS, _ITERATIONS = 12, 25
"""The number of models that a stage proposes, and the L-BFGS iterations that lead to each."""
_MAX_STEP = 1.0
"""The longest step to a proposed model, in standard deviations of the logits.

From further out, no gradient leads back.
"""
_COARSE_STEPS = np.outer(2.0 ** np.arange(-8, 3.5, 0.5), [1, -1]).ravel()
"""The step lengths that `_polish` tries first, in standard deviations of the logits."""
_FINE_STEPS = np.linspace(-0.3, 0.3, 12)
"""The refinements that `_polish` tries next, as shares of the best coarse step."""
_MIN_SPREAD = 0.1
"""A floor on the logits' standard deviation, for a model that is nearly constant."""


class _Rank(NamedTuple):
    """A model's quality by its exact metrics. Ranks compare field by field, and lower is better."""

    worse_than_shared: int
    """The number of bounds that the model is further past than the shared model is."""
    missed: int
    """The number of bounds that the model misses."""
    excess: float
    """How far the model is past the required limits, summed with each limit's `price` as weight."""
    cost: float
    """The expected share of errors, plus the penalty for exceeding the optional limits."""


def best_within_bounds(
    features: sparse.csr_array,
    errors: Floats,
    bounds: Sequence[SiteBound],
    shared: Floats,
    refitted: Floats,
    in_order: InOrder = lambda parameters: parameters,
) -> Floats:
    """Return the parameters with the fewest expected errors that were found within some bounds.

    Comparisons with a tiny group (under 10 records) are not enforced if they would cost over half
    of the model's advantage, which is how many fewer errors it makes than a constant model.

    Args:
        features: The records' features, with shape (records, features). The last is a constant 1.
        errors: What predicting each class adds to the error rate, with shape (records, classes).
        bounds: The bounds to meet.
        shared: The parameters of the shared model, which the sites trained together.
        refitted: The parameters that suit the site best without any bounds.
        in_order: Puts a model's monotone columns in order, as they are in `shared` and `refitted`.
    """

    def advantage(parameters: Floats) -> float:
        predicted = loss.predictions(parameters @ features.T)
        return float(errors.sum(axis=0).min() - errors[np.arange(len(errors)), predicted].sum())

    strict = _Search(features, errors, bounds, shared, refitted, in_order).best()
    if all((bound.sizeable == bound.measured).all() for bound in bounds):
        return strict
    sparing = [replace(bound, spares_tiny_groups=True) for bound in bounds]
    lenient = _Search(features, errors, sparing, shared, refitted, in_order).best()
    gain = advantage(lenient) - advantage(strict)
    return lenient if gain > max(advantage(strict), _GOOD_ENOUGH) else strict


class _Penalty:
    """A limit's term in the augmented Lagrangian, as a function of smoothed predictions."""

    def __init__(self, limit: RateLimit, reads_labels: bool) -> None:
        constraint = limit.bound.constraint
        self._limit, self._constraint = limit, constraint
        self._members = limit.members if reads_labels else limit.bound.expected
        self._transposed = self._members.T
        self._multipliers = np.zeros(len(limit.selected))
        self._corrections = np.zeros(len(self._constraint.rates))
        self._linear = constraint.linear(constraint.bound + constraint.sign * limit.allowed)

    def correct(self, soft: Floats, hard: Floats, share: float) -> None:
        """Update the offsets that bring the smoothed rates into line with the exact rates.

        Each offset moves `share` of the way to the exact rate minus the smoothed one.
        """
        constraint, limit = self._constraint, self._limit
        mass, smoothed = limit.members @ hard, constraint.values(self._members @ soft)
        distances = np.where(constraint.sizes(mass) > 0, constraint.values(mass) - smoothed, 0.0)
        self._corrections += share * (distances - self._corrections)

    def ascend(self, soft: Floats) -> None:
        """Take one step of dual ascent on the multipliers, capped at the limit's `price`."""
        excess, _ = self._excess(self._constraint.values(self._members @ soft))
        self._multipliers = self._unclipped(excess).clip(0, self._limit.price)

    def __call__(self, soft: Floats) -> tuple[float, Floats | float]:
        """Return the term, and its gradient with respect to the smoothed predictions."""
        constraint, mass = self._constraint, self._members @ soft
        values = constraint.values(mass)
        excess, by_rate = self._excess(values)
        unclipped = self._unclipped(excess)
        multipliers = unclipped.clip(0, self._limit.price)
        if not multipliers.any():
            return 0.0, 0.0
        slopes = constraint.slopes(values, np.maximum(constraint.sizes(mass), 1e-9))
        by_stratum = np.tensordot(multipliers @ by_rate, slopes, 1)
        term = float(multipliers @ (unclipped - multipliers / 2)) / _STIFFNESS
        return term, self._transposed @ by_stratum

    def _excess(self, smoothed: Floats) -> tuple[Floats, Floats]:
        """Return how far each inequality is past its limit, and the gradient by the rates.

        A bound on a ratio is kept as a ratio. Multiplied out, it could also be met by predicting
        the class for nobody.
        """
        constraint, (matrix, constant) = self._constraint, self._linear
        values = smoothed + self._corrections
        divisors = constraint.divisors(values)
        excess = (matrix @ values + constant) / divisors
        # A divisor that is held at its floor has no gradient.
        by_divisor = np.where(divisors == constraint.over @ values, excess, 0.0)
        return excess, (matrix - by_divisor[:, None] * constraint.over) / divisors[:, None]

    def _unclipped(self, excess: Floats) -> Floats:
        """Return the multipliers after one step of ascent, before they are clipped."""
        return np.where(self._limit.selected, self._multipliers + _STIFFNESS * excess, 0.0)


class _Search:
    """One search for the best model within some bounds. See `best_within_bounds` for arguments."""

    def __init__(
        self,
        features: sparse.csr_array,
        errors: Floats,
        bounds: Sequence[SiteBound],
        shared: Floats,
        refitted: Floats,
        in_order: InOrder,
    ) -> None:
        self._in_order = in_order
        self._features, self._transposed = features, features.T
        self._errors, self._bounds, self._refitted = errors, bounds, refitted
        self._refitted_logits = self._logits(refitted)
        self._unit = _spread(self._refitted_logits)[0]
        self._means = np.append(features.mean(axis=0)[:-1], 0.0)
        variances = features.power(2).mean(axis=0) - self._means**2
        self._scales = self._unit / np.sqrt(variances + _PRIOR_RECORDS / len(errors))

        predicted = self._hard(self._logits(shared))
        self._no_worse = [bound.no_worse_than(predicted) for bound in bounds]
        self._within = [bound.limit() for bound in bounds]
        self._selections = [each for bound in bounds for each in bound.selection_floor(predicted)]
        self._optional: list[RateLimit] = []
        """The limits that are worth some error but are not required, such as margins."""
        self._best = self._shared = shared
        self._rank = self._rank_of(self._logits(shared))

    def best(self) -> Floats:
        """Search, and return the parameters of the best model that was found."""
        self._set_optional(self._bounds, near=self._refitted)
        # The sampling error, and so the margins, depend on where the model ends.
        near = self._propose(_STAGES[0], self._within, self._refitted, _PROPOSALS // 3)[-1]
        self._set_optional(self._bounds, near)
        rank = self._rank_of(self._refitted_logits)
        if rank <= self._rank:
            self._best, self._rank = self._refitted, rank
        self._pursue(self._within)
        for limit in self._within:
            # Where the bounds conflict, one more of them may still be met without the rest.
            met = self._met()
            if limit not in met and len(met) + 1 < len(self._within):
                self._pursue([*met, limit])
        return self._best if self._met() == self._within else self._conceded()

    def _conceded(self) -> Floats:
        """Search again, with only a small penalty on the bounds that no model was found to meet.

        Insisting on them costs accuracy and the other bounds' margins, and overfits single records.
        """
        strictest, met = self._best, self._met()
        conceded = [each.bound.limit(_CONCEDED_PRICE) for each in self._within if each not in met]
        self._best, self._within = self._shared, met
        self._set_optional([each.bound for each in met], strictest, *conceded)
        self._pursue(met)
        return self._best if self._met() == met else strictest

    def _met(self) -> list[RateLimit]:
        """List the required limits that the best model so far meets."""
        predicted = self._hard(self._logits(self._best))
        return [each for each in self._within if not each.excess(predicted).any()]

    def _set_optional(self, bounds: Sequence[SiteBound], near: Floats, *more: RateLimit) -> None:
        """Set the limits that are worth some error but are not required.

        They are the safety margins inside `bounds` for a model like `near`, the floors on selection
        rates that keep a ratio meaningful, and `more`.
        """
        predicted = self._hard(self._logits(near))
        margins = [limit for bound in bounds for limit in bound.margins(predicted)]
        self._optional = [*margins, *self._selections, *more]
        self._rank = self._rank_of(self._logits(self._best))

    def _pursue(self, within: Sequence[RateLimit]) -> None:
        """Run the search's stages until a model meets the given limits with few extra errors."""
        # Moving the threshold meets a bound on a rate, but closing a gap may ruin the model.
        has_gap = any(each.bound.constraint.compares for each in within)
        tolerance = _GOOD_ENOUGH if has_gap else np.inf
        last = self._refitted
        for stage in _STAGES:
            proposals = self._propose(stage, within, last, _PROPOSALS)
            last = proposals[-1]
            for proposal in proposals:
                self._try(proposal)
            before = self._best
            self._polish(last, proposals)
            if self._best is before and before is not last:
                self._polish(before, proposals)
            if len(last) == 1:  # Moving only the threshold is cheap to try, and often the best.
                self._polish(self._refitted, proposals)
            extra = self._rank.cost - self._rank_of(self._logits(last)).cost
            if np.ptp(self._hard(self._logits(last)), axis=0).max() == 0:
                last = self._shared  # No gradient leads away from a constant model, so restart.
            elif extra <= tolerance and set(within) <= set(self._met()):
                return

    def _propose(
        self, stage: _Stage, within: Sequence[RateLimit], start: Floats, count: int
    ) -> list[Floats]:
        """Minimise the augmented Lagrangian `count` times, updating the multipliers in between."""
        limits = [*self._no_worse, *within, *self._optional]
        penalties = [_Penalty(each, stage.reads_labels) for each in limits if each.selected.any()]
        proposals = [start]
        for step in range(count):
            logits = self._logits(proposals[-1])
            soft = _smoothed(logits / _spread(logits)[0] / stage.smoothing)
            hard = self._hard(logits)
            for penalty in penalties:
                if step:
                    penalty.ascend(soft)
                # Exact rates move in jumps, which would keep a full correction from settling.
                penalty.correct(soft, hard, share=1.0 if step < count // 2 else 0.5)
            proposals.append(self._in_order(self._descend(stage, penalties, proposals[-1])))
        return proposals[1:]

    def _descend(self, stage: _Stage, penalties: Sequence[_Penalty], start: Floats) -> Floats:
        """Minimise the Lagrangian in standardised features, where L-BFGS needs few iterations."""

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
            bounds=Bounds(-_MAX_STEP, _MAX_STEP),
            options={"maxiter": _ITERATIONS},
        )
        return moved(found.x)

    def _lagrangian(
        self, stage: _Stage, penalties: Sequence[_Penalty], parameters: Floats
    ) -> tuple[float, Floats]:
        """Return the sum of the smoothed errors, penalties and ridge term, and its gradient."""
        logits = self._logits(parameters)
        # Smoothing scales with the logits' spread. Otherwise shrinking them would close every gap.
        spread, spread_gradient = _spread(logits)
        sharpened = logits / (spread * stage.smoothing)
        soft = _smoothed(sharpened)
        value, costs = float(np.vdot(self._errors, soft)), self._errors
        for penalty in penalties:
            term, gradient = penalty(soft)
            value, costs = value + term, costs + gradient
        slopes = soft * (costs - np.einsum("ij,ij->i", costs, soft)[:, None])
        slopes = slopes[:, -logits.shape[1] :]
        through_spread = np.vdot(slopes, sharpened) * spread_gradient
        by_logit = (slopes / stage.smoothing - through_spread) / spread

        # The ridge term leaves out the biases, since moving a threshold keeps the records' order.
        ridge = stage.ridge / self._unit**2 / logits.size
        change = logits - self._refitted_logits
        change -= change.mean(axis=0)
        weights = parameters - self._refitted
        weights[:, -1] = 0
        value += ridge / 2 * (np.vdot(change, change) + _PRIOR_RECORDS * np.vdot(weights, weights))
        by_parameter = (self._transposed @ (by_logit + ridge * change)).T
        return value, by_parameter + ridge * _PRIOR_RECORDS * weights

    def _polish(self, parameters: Floats, proposals: Sequence[Floats]) -> None:
        """Improve a model by line searches along each bias, and towards the last proposals."""
        shifts = np.zeros((len(parameters), *parameters.shape))
        shifts[:, :, -1] = self._unit * np.eye(len(parameters))
        logits = self._logits(parameters)
        rank = self._rank_of(logits)
        towards = [each - parameters for each in proposals[-3:]]
        for direction in (*shifts, *towards, *shifts):
            change, length = self._logits(direction), 0.0
            for steps in (_COARSE_STEPS, _FINE_STEPS):
                # All lengths are tried, since a long step to a constant model may come first.
                for tried in length + steps * (abs(length) or 1.0):
                    found = self._rank_of(logits + tried * change)
                    if found < rank:
                        rank, length = found, float(tried)
                if not length:
                    break
            parameters, logits = parameters + length * direction, logits + length * change
        self._try(self._in_order(parameters))  # A long step may have gone past a tie.

    def _try(self, parameters: Floats) -> None:
        """Keep a model if it ranks better than the best so far."""
        rank = self._rank_of(self._logits(parameters))
        if rank < self._rank:
            self._best, self._rank = parameters, rank

    def _rank_of(self, logits: Floats) -> _Rank:
        """Rank a model by the exact metrics of its logits."""
        predicted = self._hard(logits)
        worse, missed, short = (
            [each.price * float(each.excess(predicted).sum()) for each in limits]
            for limits in (self._no_worse, self._within, self._optional)
        )
        cost = float(np.vdot(self._errors, predicted)) + sum(short)
        return _Rank(sum(map(bool, worse)), sum(map(bool, missed)), sum(worse + missed), cost)

    def _logits(self, parameters: Floats) -> Floats:
        return np.asarray(self._features @ parameters.T)

    def _hard(self, logits: Floats) -> Floats:
        """Return one-hot predictions, with shape (records, classes)."""
        predicted: Ints = loss.predictions(logits.T)
        return np.eye(self._errors.shape[1]).take(predicted, axis=0)


def _smoothed(logits: Floats) -> Floats:
    """Return the softmax, with shape (records, classes). One logit means two classes."""
    return np.asarray(expit(logits * [-1, 1]) if logits.shape[1] == 1 else softmax(logits, axis=1))


def _spread(logits: Floats) -> tuple[float, Floats]:
    """Return the logits' standard deviation over the records, and its gradient."""
    centred = logits - logits.mean(axis=0)
    if logits.shape[1] > 1:  # Adding a constant to all of a record's logits changes nothing.
        centred -= centred.mean(axis=1, keepdims=True)
    spread = float(np.sqrt(np.vdot(centred, centred) / centred.size + _MIN_SPREAD**2))
    return spread, centred / (spread * centred.size)
