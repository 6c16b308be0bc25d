"""Fit a smooth histogram of one class's scores to the noisy counts of a private evaluation.

A row's *score* is the model's log-odds for the class. Its *normal score* is the standard normal
quantile of its rank by score. Two smooth functions determine every count: the normal score at each
score, and the actual log-odds of the class at each normal score. Both are fitted together, by
generalised least squares with a prior. So no fitted count is negative, and the noise in empty bins
is not mistaken for rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import scipy

from flower_raco.assessment.evidence import Evidence, bin_centres
from flower_raco.core.base.arrays import Floats
from flower_raco.core.statistics.counts import BINS

SLICES = 12
"""The number of slices per histogram bin. Row density and class probability vary within a bin."""
_FRACTIONS = np.arange(SLICES) / SLICES
_LAST_NORMAL_SCORE = 5.0
"""The first and last bins extend at least this far on the standard normal scale of the ranks.

Under one row in a million is beyond.
"""
_SPREAD, _LOG_SPREAD_STD = 1.5, 0.8
"""The prior on the scores' standard deviation: its centre, and its width on a log scale."""
_MOMENTS_ERROR = 0.3
"""The typical error of the scores' mean and standard deviation (std) from earlier noisy sums.

For the mean it is in units of std, and for std it is on a log scale.
"""
_UNEVENNESS = 0.15
"""The typical change in the log slope of the normal scores from one bin to the next.

A value of 0 would force the scores to be normally distributed.
"""
_VAGUE_STD = 3.0
"""The prior's standard deviation for log(rows), and for the normal score at the middle bin edge."""
_SLACKS = 0.05, 0.005, 0.0
"""The extra error allowed in a count, per pass of the fit, as a share of the rows with its label.

Treating the counts as precise from the start would throw the fit far from its rough first guess,
and leave it stuck there. Each pass takes its sampling error from the previous pass's counts.
"""
_STEP = 1e-6
"""The step of the finite differences."""
_TOLERANCE = 1e-4
"""A pass of the fit ends when a step lowers the sum of squares by less than this fraction."""
_MAX_STEPS = 100
"""A pass of the fit ends after this many steps at the latest. Most take about ten."""


class CurveFamily(Protocol):
    """A parametric family of curves for a class's log-odds, with a prior on the parameters."""

    @property
    def start(self) -> Floats:
        """The parameters from which a fit starts."""

    def log_odds(self, parameters: Floats, normal_scores: Floats) -> Floats:
        """Return the log-odds in each slice (subdivision) of each bin, as (candidates, slices).

        Args:
            parameters: One row of parameters for each candidate curve.
            normal_scores: The standard normal quantile of each slice's rank by score, with one row
                for each candidate.
        """

    def prior_residuals(self, parameters: Floats) -> Floats:
        """Return terms whose squares add up to twice the negative log prior, a row per candidate.

        Args:
            parameters: One row of parameters for each candidate curve.
        """


def heavy_tailed(amounts: Floats, scale: Floats | float) -> Floats:
    """Return least-squares residuals for a prior with heavier tails than a normal distribution.

    Args:
        amounts: Differences from the prior's centre.
        scale: The size within which the differences usually lie.
    """
    return np.arcsinh(amounts / scale)


class SmoothedHistogram:
    """The maximum a posteriori histogram of one class's scores. The constructor runs the fit.

    The parameters are, in order: the log of the number of rows, the normal score (the standard
    normal quantile of the rank) at the bin edge nearest the median, the log slope of the normal
    scores in each inner bin, and the parameters of the log-odds curve.

    Args:
        evidence: The noisy counts to fit.
        family: The family of the class's log-odds curve, with its prior.
        moments: The scores' mean and standard deviation, if earlier releases give them. On a small
            table they keep the fit from putting rows where there is only noise.
    """

    def __init__(
        self, evidence: Evidence, family: CurveFamily, moments: Floats | None = None
    ) -> None:
        self._evidence, self._family, self._moments = evidence, family, moments
        counts = evidence.reconciled
        self._middle, guess = _first_guess(counts.sum(axis=0), evidence, moments)
        self._parameters = self._start = np.concatenate([guess, family.start])
        for slack in _SLACKS:
            self._whitener = evidence.whitener(counts.clip(min=0), slack)
            self._parameters = _least_squares(self._residuals, self._parameters)
            counts = self.slices.sum(axis=-1)

    @property
    def curve(self) -> Floats:
        """The fitted parameters of the log-odds curve."""
        return self._parameters[BINS:]

    @property
    def slices(self) -> Floats:
        """The fitted counts of negative and of positive rows, as (2, bins, slices of a bin)."""
        slices: Floats = self._slices(self._parameters[None])[0]
        return slices

    def posterior_std(self, metric: Callable[[Floats], Floats]) -> float:
        """Return the posterior standard deviation of a metric, by Laplace's approximation.

        Args:
            metric: Maps a stack of arrays shaped like `slices` to one number for each.
        """
        gradient = _jacobian(lambda each: metric(self._slices(each)), self._parameters)
        jacobian = _jacobian(self._residuals, self._parameters)
        return float(np.linalg.norm(np.linalg.lstsq(jacobian.T, gradient)[0]))

    def _slices(self, parameters: Floats) -> Floats:
        """Compute the counts that each parameter vector implies, within equal slices of each bin.

        The shape is (vectors, 2, bins, slices). The 2 is for records without and with the label.
        """
        size, middle, log_slopes, curve = np.split(parameters.clip(-50, 50), [1, 2, BINS], axis=1)
        widths = np.diff(self._evidence.edges)
        rises = np.pad(np.cumsum(np.exp(log_slopes) * widths, axis=1), ((0, 0), (1, 0)))
        inner = middle + rises - rises[:, [self._middle]]
        first = np.minimum(inner[:, :1] - 1, -_LAST_NORMAL_SCORE)
        last = np.maximum(inner[:, -1:] + 1, _LAST_NORMAL_SCORE)
        edges = np.hstack([first, inner, last])
        cuts = edges[:, :-1, None] + np.diff(edges)[:, :, None] * _FRACTIONS
        cuts = np.hstack([cuts.reshape(len(parameters), -1), last])
        rows = np.exp(size) * np.diff(scipy.special.ndtr(cuts))
        positives = rows * scipy.special.expit(
            self._family.log_odds(curve, (cuts[:, 1:] + cuts[:, :-1]) / 2)
        )
        return np.stack([rows - positives, positives], axis=1).reshape(-1, 2, BINS, SLICES)

    def _residuals(self, parameters: Floats) -> Floats:
        """Compute the whitened errors of the counts, followed by the residuals of every prior."""
        by_label = self._slices(parameters).sum(axis=-1)
        counts = by_label.reshape(len(parameters), -1)
        misfit = (counts @ self._evidence.design.T - self._evidence.values) @ self._whitener.T
        log_slopes = parameters[:, 2:BINS]
        log_spread = -log_slopes[:, [min(self._middle, log_slopes.shape[1] - 1)]]
        return np.hstack(
            [
                misfit,
                (parameters[:, :2] - [self._start[0], 0]) / _VAGUE_STD,
                (log_spread - np.log(_SPREAD)) / _LOG_SPREAD_STD,
                heavy_tailed(np.diff(log_slopes), _UNEVENNESS),
                self._family.prior_residuals(parameters[:, BINS:]),
                self._moment_residuals(by_label.sum(axis=1)),
            ]
        )

    def _moment_residuals(self, rows: Floats) -> Floats:
        """Compute residuals of each candidate histogram's mean and variance against `moments`."""
        if self._moments is None:
            return np.zeros((len(rows), 0))
        shares, centres = rows / rows.sum(axis=1, keepdims=True), bin_centres(self._evidence.edges)
        means = shares @ centres
        variances = np.vecdot(shares, (centres - means[:, None]) ** 2)
        mean, std = self._moments
        # Rows that all lie in one bin have no variance, so add that of a narrow bin to both sides.
        floor = np.diff(centres).min() ** 2 / 12
        expected = std**2 + floor
        errors = [(means - mean) / np.sqrt(expected), np.log((variances + floor) / expected) / 2]
        return heavy_tailed(np.stack(errors, axis=1), _MOMENTS_ERROR)


def _first_guess(rows: Floats, evidence: Evidence, moments: Floats | None) -> tuple[int, Floats]:
    """Return the index of the bin edge nearest the median score, and the fit's first parameters.

    Those parameters describe normally distributed scores. They exclude the log-odds curve's.
    """
    total, edges = max(rows.sum(), evidence.sigma, 1.0), evidence.edges
    ranks = scipy.optimize.isotonic_regression(np.cumsum(rows)[:-1] / total).x
    low, median, high = (
        np.interp(scipy.special.ndtr([-0.7, 0, 0.7]), ranks, edges) if rows.any() else (-1, 0, 1)
    )
    median, spread = (median, (high - low) / 1.4) if moments is None else moments
    spread, middle = max(spread, 0.1), int(np.abs(edges - median).argmin())
    normal_score = (edges[middle] - median) / spread
    return middle, np.array([np.log(total), normal_score, *[-np.log(spread)] * (len(edges) - 1)])


def _least_squares(residuals: Callable[[Floats], Floats], start: Floats) -> Floats:
    """Minimise the sum of squares of `residuals`, a function of a batch of parameter vectors."""

    def at_point(parameters: Floats) -> Floats:
        return residuals(parameters[None]).ravel()

    solution: Floats = scipy.optimize.least_squares(
        at_point,
        start,
        partial(_jacobian, residuals),
        method="lm",
        x_scale=1.0,
        ftol=_TOLERANCE,
        max_nfev=_MAX_STEPS,
    ).x
    return solution


def _jacobian(function: Callable[[Floats], Floats], point: Floats) -> Floats:
    """Return the Jacobian at `point` by forward differences, in one batched call of `function`."""
    values = function(point + _STEP * np.eye(len(point) + 1, len(point), -1))
    jacobian: Floats = (values[1:] - values[0]).T / _STEP
    return jacobian
