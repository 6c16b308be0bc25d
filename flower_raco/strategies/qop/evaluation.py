"""A regression's RMSE and R squared on new records, from its private evaluation.

The evaluation is over the evaluation split: people held out at random, to whom the model was not
fitted. It compares the model with a constant prediction, the `centre`, which is the label's mean as
the fit estimated it. It gives three sums over those people:

- `error`, the model's squared error;
- `gain`, the centre's squared error minus the model's;
- the labels' differences from the centre.

The centre's squared error is `baseline = error + gain`. The third sum tells what share of it,
`bias_share`, arises because the centre is not the true mean. So

    R squared = 1 - error / (baseline * (1 - bias_share))

Each interval combines the worst ends of the three sums, and holds for any labels in the range.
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
    "The model predicts the mean for everyone. With this epsilon and this many records, no effect "
    "of the columns on the label could be told from noise."
)
_TOO_FEW = "There are too few records for this epsilon, so even the label's mean is uncertain."
_HIDDEN_TAILS = (
    "The intervals are wide because the noise could hide a few labels near the ends of data.range, "
    "which the estimates would miss. If no label lies beyond those that the evaluation saw, the "
    "RMSE is {:.4g} to {:.4g}, and R squared {:.2f} to {:.2f}. Declare a narrower range if you can."
)
_SLACK = 0.001
"""What is added to the upper end of the interval of R squared.

A constant model's true R squared is at most 0. But measured against a table's unbiased variance, it
can be one over the number of rows.
"""
_RMSE_WIDENING = 1.5
"""The report warns if allowing for hidden labels raises the RMSE's upper end by this factor."""
_R_SQUARED_DROP = 0.2
"""The report warns if allowing for hidden labels takes this much off the lower end of R squared."""


class SplitAssessment(Assessment):
    """A model's metrics on the evaluation split, the people held out at random from training."""

    records_set_aside: int
    """How many of the `records` are in the evaluation split."""


class _Interval(NamedTuple):
    """An estimate with the ends of its 95% interval."""

    estimate: float
    low: float
    high: float

    def reported(self, is_known: bool) -> Estimated:
        """Return the report's entry: the interval and, if `is_known`, the estimate within it."""
        low, high = sorted((self.low, self.high))
        estimate = min(max(self.estimate, low), high) if is_known else None
        return Estimated(estimate=estimate, interval=[low, high])


def evaluation_broadcast(
    parameters: Floats, centre: float, clip: float, schema: Schema
) -> Broadcast:
    """Return the public values that the sites need to evaluate a regression model.

    These include the ends of the histograms that the sites fill, which are set at the most extreme
    errors that the model could make.

    Args:
        parameters: The linear model to evaluate, as (1, features).
        centre: The constant prediction with which the model is compared.
        clip: A distance from the centre within which nearly all labels lie.
        schema: The description of the table, which bounds the labels and the features.
    """
    labels, predictions = np.meshgrid(schema.span, _prediction_span(parameters[0], schema))
    errors = (labels - predictions) ** 2
    gains = (labels - centre) ** 2 - errors
    ends = np.array([errors.max(), gains.max(), -gains.min()])
    error, gain, loss = np.sqrt(ends.clip(min=4 / LARGEST**2))
    limits = {"largest_error": error, "largest_gain": gain, "largest_loss": loss}
    return Broadcast(parameters, clip=clip, centre=centre, **limits)


def _prediction_span(parameters: Floats, schema: Schema) -> Floats:
    """Return a lower and an upper bound on the model's prediction for any row."""
    ends, indicators = np.full(2, parameters[-1]), schema.indicator_slices
    for name, span in schema.feature_slices.items():
        column, weights = schema.features[name], parameters[span]
        if column.categories:
            ends += weights.min(), weights.max()
            continue
        indicated = parameters[indicators.get(name, slice(0))]
        weights = weights[: len(weights) - len(indicated)]
        linear, hats = weights[: column.width], weights[column.width :]
        largest = column.radius * np.linalg.norm(linear)
        effects = np.append(
            indicated, [hats.min(initial=0) - largest, hats.max(initial=0) + largest]
        )
        ends += effects.min(), effects.max()
    return ends.clip(*schema.span)


@dataclass(frozen=True, eq=False)
class RegressionEvaluation:
    """The noisy sums of a regression's private evaluation, and the metrics that they give."""

    broadcast: Broadcast
    """The public values that the sites were sent for the evaluation, by `evaluation_broadcast`."""
    sums: dict[str, Floats]
    """The evaluation's noisy sums, and the preliminary `row_lengths`, which count the people."""
    sigmas: dict[str, float]
    """The standard deviation of the noise in each of the sums."""
    optimism: float = 0.0
    """The share by which the error may be higher on new records than on the evaluated ones.

    It allows for an anchor (the public model that the fit starts from) that was trained on them.
    """

    @property
    def people(self) -> float:
        """The noisy number of people who were held out from training for the evaluation."""
        return max(float(self.sums["row_lengths"].sum()), 1.0)

    @property
    def favours_the_mean(self) -> bool:
        """Whether the model did worse than predicting the mean label, by over a standard error."""
        return self._gains.with_tails < -self._gains.standard_error

    def assessment(self, is_mean: bool, schema: Schema, share: float) -> Assessment:
        """Return the RMSE, R squared and any warnings about them, for the report.

        Args:
            is_mean: Whether the run returns the constant `centre`, and not the evaluated model.
            schema: The description of the table.
            share: The probability with which each person was put in the evaluation split.
        """
        width = schema.span[1] - schema.span[0]
        rmse, r2 = self._metrics(self._errors, self._gains, is_mean, width)
        bodies = self._errors.without_tails, self._gains.without_tails
        seen_rmse, seen_r2 = self._metrics(*bodies, is_mean, width)
        is_known, is_wide = self._errors.people > 0, rmse.high > _RMSE_WIDENING * seen_rmse.high
        warnings = [_FALLBACK] if is_mean else []
        if not is_known:
            warnings.append(_TOO_FEW)
        elif (is_wide or r2.low < seen_r2.low - _R_SQUARED_DROP) and seen_r2.low > NO_LOWER_LIMIT:
            ends = seen_rmse.low, seen_rmse.high, seen_r2.low, seen_r2.high
            warnings.append(_HIDDEN_TAILS.format(*ends))
        return SplitAssessment(
            records=round(self.people / share),
            records_set_aside=round(self.people),
            constraints=[],
            warnings=warnings,
            rmse=rmse.reported(is_known),
            r_squared=r2.reported(is_known),
        )

    @cached_property
    def _errors(self) -> Total:
        """The total of the model's squared errors."""
        knots = SquaredErrors.grid.knots * self.broadcast.arguments["largest_error"] ** 2
        return total_of(self.sums["squared_errors"], knots, self.sigmas["squared_errors"])

    @cached_property
    def _gains(self) -> Total:
        """The total gain: the squared error of predicting the mean label, minus the model's."""
        return self._gains_above(-math.inf)

    def _gains_above(self, least: float) -> Total:
        """Return the sum of the per-row gains (reductions in squared error) of at least `least`."""
        knots, limits = Gains.grid.knots, self.broadcast.arguments
        knots = knots * np.where(knots > 0, limits["largest_gain"], limits["largest_loss"]) ** 2
        is_counted = knots >= least
        return total_of(self.sums["gains"][is_counted], knots[is_counted], self.sigmas["gains"])

    def _metrics(
        self, errors: Total, gains: Total, is_mean: bool, width: float
    ) -> tuple[_Interval, _Interval]:
        """Return the RMSE and R squared, from the summed squared errors and gains.

        A gain is how much lower the model's squared error is than that of predicting the mean. With
        `is_mean`, the metrics are those of predicting the mean. `width` is that of the label's
        range.
        """
        allowance = self.optimism * max(errors.estimate, 0)
        error = _Interval(max(errors.with_tails, 0), max(errors.low, 0), errors.high + allowance)
        gain = _Interval(gains.with_tails, gains.low - allowance, gains.high)
        # A row's gain is at least minus its error. So the rows in the body of the errors' histogram
        # give a lower bound on the baseline.
        least_gain = max(gains.low, self._gains_above(-errors.largest).low)
        baseline = _Interval(
            max(error.estimate + gain.estimate, 0),
            max(error.low + least_gain, 0),
            max(errors.high + gains.high, 0),
        )
        unexplained = _Interval(1.0, 1.0, 1.0) if is_mean else _unexplained(error, gain, baseline)
        bias_share = self._bias_share(baseline)
        r_squared = _Interval(
            _r_squared(unexplained.estimate, bias_share.estimate),
            _r_squared(unexplained.high, bias_share.high),
            min(_r_squared(unexplained.low, bias_share.low) + _SLACK, 1.0),
        )
        return self._rmse(baseline if is_mean else error, width), r_squared

    @property
    def _headcount(self) -> _Interval:
        """The number of people in the evaluation split, which is the sum of two noisy counts."""
        margin = z_score(1) * math.sqrt(2) * self.sigmas["row_lengths"]
        return _Interval(self.people, self.people - margin, self.people + margin)

    def _rmse(self, error: _Interval, width: float) -> _Interval:
        """Return the RMSE for a total squared error, capped at the width of the label's range."""
        people = self._headcount
        pairs = zip(error, (people.estimate, people.high, people.low), strict=True)
        return _Interval(*(min(math.sqrt(_ratio(max(total, 0), n)), width) for total, n in pairs))

    def _bias_share(self, baseline: _Interval) -> _Interval:
        """Return the share of the centre's squared error that is due to missing the true mean.

        The centre is the label's mean as the fit estimated it. Labels farther than `clip` from the
        centre are only counted. By the Cauchy-Schwarz inequality, they raise the result's square
        root by at most the square root of their share of the people.
        """
        z, sigma, people = z_score(1), self.sigmas["deviations"], self._headcount
        if min(baseline.estimate, baseline.low, people.low) <= 0:
            return _Interval(0.0, 0.0, 1.0)
        near_sum, far_count = self.sums["deviations"]
        total, far_count = abs(near_sum) * self.broadcast.clip, max(far_count, 0)
        margin = z * math.sqrt((sigma * self.broadcast.clip) ** 2 + baseline.estimate)
        most_far = far_count + z**2 / 2 + z * math.sqrt(sigma**2 + far_count + z**2 / 4)
        high = ((total + margin) / math.sqrt(baseline.low) + math.sqrt(most_far)) ** 2 / people.low
        estimate = max(total**2 - margin**2, 0) / (people.estimate * baseline.estimate)
        return _Interval(estimate, 0.0, high)


def _unexplained(error: _Interval, gain: _Interval, baseline: _Interval) -> _Interval:
    """Return the model's squared error over that of predicting the mean: error / (error + gain)."""
    # The ratio falls as the gain rises. It rises with the error only if the gain is positive.
    if gain.low > 0:
        high = _ratio(error.high, error.high + gain.low)
    else:
        high = 1 + _ratio(-gain.low, baseline.low)
    best_error = error.low if gain.high > 0 else error.high
    low = best_error / (best_error + gain.high) if best_error + gain.high > 0 else 0.0
    estimate = error.estimate / baseline.estimate if baseline.estimate else 1.0
    return _Interval(estimate, low, min(high, _ratio(error.high, baseline.low)))


def _r_squared(unexplained: float, bias_share: float) -> float:
    return max(1 - _ratio(unexplained, 1 - bias_share), NO_LOWER_LIMIT)


def _ratio(part: float, whole: float) -> float:
    """Divide, with infinity as the result if the denominator is not positive."""
    return part / whole if whole > 0 else math.inf
