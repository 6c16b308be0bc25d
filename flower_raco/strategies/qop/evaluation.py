"""A regression's errors on new records, from the check on people whom it was not fitted to.

With m the mean that the fit released, the check gives three totals: the model's squared error E,
its gain G over predicting m, and the labels' deviation from m. Predicting m has the error E + G, of
which some share q is due to m not being the true mean. So

    R squared = 1 - E / ((E + G) (1 - q))

Each interval takes the worst ends of those three, and holds for any labels within the range.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flower_raco.assessment.results import NO_LOWER_LIMIT, Assessment, Estimated
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.regression import Gains, SquaredErrors
from flower_raco.strategies.qop.counts import Total, total_of

_FALLBACK = (
    "The model predicts the mean for everyone: at this budget and size, nothing that the columns "
    "say of the label could be told from noise."
)
_TOO_FEW = "There are too few records for this budget, so even the label's mean is uncertain."
_HIDDEN_TAILS = (
    "The intervals are wide because a few labels near the ends of data.range could go unseen, and "
    "the estimates would miss them. If no label lies beyond those that the check could see, the "
    "RMSE is {:.4g} to {:.4g}, and R squared {:.2f} to {:.2f}. Declare a narrower range if you can."
)
_SLACK = 0.001
"""What is added to the upper end of R squared.

A constant's true figure is at most 0. Measured against a table's unbiased variance, it can be one
over that table's rows.
"""
_MUCH_WIDER, _MUCH_LOWER = 1.5, 0.2
"""How far hidden tails must raise the RMSE's end, or lower that of R squared, to be told of."""


class CheckedAside(Assessment):
    """An assessment that says how many of the `records` it is of."""

    records_set_aside: int


class _Bounded(NamedTuple):
    estimate: float
    low: float
    high: float

    def reported(self, is_known: bool) -> Estimated:
        low, high = sorted((self.low, self.high))
        estimate = min(max(self.estimate, low), high) if is_known else None
        return Estimated(estimate=estimate, interval=[low, high])


def check_broadcast(parameters: Floats, centre: float, clip: float, schema: Schema) -> Broadcast:
    """The broadcast for a check, whose histograms end at the worst that the model could do.

    Args:
        parameters: The linear model that is checked.
        centre: The constant prediction with which it is compared.
        clip: A distance from the centre within which nearly all labels lie.
        schema: The table's description, which bounds the labels and the features.
    """
    labels, predictions = np.meshgrid(schema.span, _prediction_span(parameters[0], schema))
    errors = (labels - predictions) ** 2
    gains = (labels - centre) ** 2 - errors
    ends = np.array([errors.max(), gains.max(), -gains.min()])
    error, gain, loss = np.sqrt(ends.clip(min=4 / LARGEST**2))
    limits = {"largest_error": error, "largest_gain": gain, "largest_loss": loss}
    return Broadcast(parameters, clip=clip, centre=centre, **limits)


def _prediction_span(parameters: Floats, schema: Schema) -> Floats:
    """The lowest and the highest prediction that any row can get."""
    ends, indicators = np.full(2, parameters[-1]), schema.indicators
    for name, slot in schema.feature_slices.items():
        column, weights = schema.features[name], parameters[slot]
        if column.categories:
            ends += weights.min(), weights.max()
            continue
        weights, blank = np.split(weights, [len(weights) - (name in indicators)])
        own, hats = weights[: column.width], weights[column.width :]
        reach = column.radius * np.linalg.norm(own)
        effects = np.append(blank, [hats.min(initial=0) - reach, hats.max(initial=0) + reach])
        ends += effects.min(), effects.max()
    return ends.clip(*schema.span)


@dataclass(frozen=True, eq=False)
class RegressionCheck:
    """What a regression's check released."""

    asked: Broadcast
    sums: dict[str, Floats]
    sigmas: dict[str, float]
    """The deviation of the noise in each of the sums, which include the survey's `row_lengths`."""
    optimism: float = 0.0
    """The share by which the error may be higher on new records, if an anchor saw these."""

    @property
    def people(self) -> float:
        """The number of people set aside."""
        return max(float(self.sums["row_lengths"].sum()), 1.0)

    @property
    def favours_the_mean(self) -> bool:
        """Whether the model did worse than the mean, by more than a standard error."""
        return self._gain.with_tails < -self._gain.deviation

    def assessment(self, is_mean: bool, schema: Schema, share: float) -> Assessment:
        """The figures of the model that the training returns.

        Args:
            is_mean: Whether that is the constant `centre`, and not the model that was checked.
            schema: The table's description.
            share: The chance with which each person was set aside.
        """
        width = schema.span[1] - schema.span[0]
        rmse, fit = self._figures(self._error, self._gain, is_mean, width)
        seen_rmse, seen_fit = self._figures(self._error.of_body, self._gain.of_body, is_mean, width)
        is_known = self._error.people > 0
        is_wide = rmse.high > _MUCH_WIDER * seen_rmse.high or fit.low < seen_fit.low - _MUCH_LOWER
        warnings = [_FALLBACK] if is_mean else []
        if not is_known:
            warnings.append(_TOO_FEW)
        elif is_wide and seen_fit.low > NO_LOWER_LIMIT:
            ends = seen_rmse.low, seen_rmse.high, seen_fit.low, seen_fit.high
            warnings.append(_HIDDEN_TAILS.format(*ends))
        return CheckedAside(
            records=round(self.people / share),
            records_set_aside=round(self.people),
            constraints=[],
            warnings=warnings,
            rmse=rmse.reported(is_known),
            r_squared=fit.reported(is_known),
        )

    @cached_property
    def _error(self) -> Total:
        knots = SquaredErrors.grid.knots * (self.asked.arguments.get("largest_error", 1.0)) ** 2
        return total_of(self.sums["squared_errors"], knots, self.sigmas["squared_errors"])

    @cached_property
    def _gain(self) -> Total:
        return self._gain_from(-math.inf)

    def _gain_from(self, least: float) -> Total:
        """The total of the gains that are at least so high."""
        signs = Gains.grid.knots
        ends = np.where(
            signs > 0,
            self.asked.arguments.get("largest_gain", 1.0),
            self.asked.arguments.get("largest_loss", 1.0),
        )
        knots = signs * ends**2
        is_counted = knots >= least
        return total_of(self.sums["gains"][is_counted], knots[is_counted], self.sigmas["gains"])

    def _figures(
        self, errors: Total, gains: Total, is_mean: bool, width: float
    ) -> tuple[_Bounded, _Bounded]:
        """The RMSE and R squared that follow from these totals, in a range of this width."""
        allowance = self.optimism * max(errors.estimate, 0)
        error = _Bounded(max(errors.with_tails, 0), max(errors.low, 0), errors.high + allowance)
        gain = _Bounded(gains.with_tails, gains.low - allowance, gains.high)
        # A row loses no more than its own error. So the rows of the errors' body bound the spread.
        least_gain = max(gains.low, self._gain_from(-errors.largest).low)
        spread = _Bounded(
            max(error.estimate + gain.estimate, 0),
            max(error.low + least_gain, 0),
            max(errors.high + gains.high, 0),
        )
        left = _Bounded(1.0, 1.0, 1.0) if is_mean else _unexplained(error, gain, spread)
        bias = self._bias_share(spread)
        fit = _Bounded(
            _r_squared(left.estimate, bias.estimate),
            _r_squared(left.high, bias.high),
            min(_r_squared(left.low, bias.low) + _SLACK, 1.0),
        )
        return self._rmse(spread if is_mean else error, width), fit

    @property
    def _headcount(self) -> _Bounded:
        margin = z_score(1) * math.sqrt(2) * self.sigmas["row_lengths"]
        return _Bounded(self.people, self.people - margin, self.people + margin)

    def _rmse(self, error: _Bounded, width: float) -> _Bounded:
        def root(total: float, people: float) -> float:
            return min(math.sqrt(_ratio(max(total, 0), people)), width)

        people = self._headcount
        return _Bounded(
            root(error.estimate, people.estimate),
            root(error.low, people.high),
            root(error.high, people.low),
        )

    def _bias_share(self, spread: _Bounded) -> _Bounded:
        """The share q of the centre's squared error that is its distance from the true mean.

        Labels beyond `clip` are only counted. By the Cauchy-Schwarz inequality, they add to the
        root of q at most the root of their share of the people.
        """
        z, sigma, people = z_score(1), self.sigmas["deviations"], self._headcount
        if min(spread.estimate, spread.low, people.low) <= 0:
            return _Bounded(0.0, 0.0, 1.0)
        near, far = self.sums["deviations"]
        total, far = abs(near) * self.asked.clip, max(far, 0)
        margin = z * math.sqrt((sigma * self.asked.clip) ** 2 + spread.estimate)
        most_far = far + z**2 / 2 + z * math.sqrt(sigma**2 + far + z**2 / 4)
        most = ((total + margin) / math.sqrt(spread.low) + math.sqrt(most_far)) ** 2 / people.low
        shown = max(total**2 - margin**2, 0) / (people.estimate * spread.estimate)
        return _Bounded(shown, 0.0, most)


def _unexplained(error: _Bounded, gain: _Bounded, spread: _Bounded) -> _Bounded:
    """The model's squared error over the centre's: E / (E + G), where E + G is the `spread`."""
    # The ratio falls as G rises. It rises with E where G is above 0, and else falls with it.
    if gain.low > 0:
        high = _ratio(error.high, error.high + gain.low)
    else:
        high = 1 + _ratio(-gain.low, spread.low)
    kindest = error.low if gain.high > 0 else error.high
    low = kindest / (kindest + gain.high) if kindest + gain.high > 0 else 0.0
    estimate = error.estimate / spread.estimate if spread.estimate else 1.0
    return _Bounded(estimate, low, min(high, _ratio(error.high, spread.low)))


def _r_squared(unexplained: float, bias_share: float) -> float:
    return max(1 - _ratio(unexplained, 1 - bias_share), NO_LOWER_LIMIT)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.inf
