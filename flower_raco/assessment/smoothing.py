"""The likeliest smooth histogram of one class's scores, given all that a check released.

A row's *place* is the normal quantile of its rank by score. Two smooth functions give every count:
the place at each score, and the log-odds of the class at each place. Both are fitted together, by
generalised least squares with a prior, so that no count is negative and the noise in the empty bins
is not taken for rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
from scipy.optimize import isotonic_regression, least_squares
from scipy.special import expit, ndtr

from flower_raco.assessment.evidence import Evidence, middles_of
from flower_raco.core.base.arrays import Floats
from flower_raco.core.statistics.counts import BINS

SLICES = 12
"""The slices into which a bin is cut, since neither rows nor risk are level within it."""
_FRACTIONS = np.arange(SLICES) / SLICES
_LAST_PLACE = 5.0
"""The open bins reach at least to this place, beyond which lies under one row in a million."""
_SPREAD, _SPREAD_DOUBT = 1.5, 0.8
"""The deviation that scores are expected to have, and how far its logarithm may be off."""
_MOMENTS_DOUBT = 0.3
"""How far released moments are off: the mean in deviations, and the logarithm of the deviation."""
_UNEVENNESS = 0.15
"""How much the logarithm of the places' slope is expected to change from one bin to the next.

At 0, scores would be normal.
"""
_VAGUE = 3.0
"""The prior's deviation for the log of the rows' number, and for the place at the middle edge."""
_SLACKS = 0.05, 0.005, 0.0
"""The error that each pass of a fit allows in a count, as a share of the rows with its label.

Precise counts at once would throw the fit far from a rough first guess, and leave it stuck there.
Each pass takes the sampling error from the counts that the last one fitted.
"""
_STEP = 1e-6
"""The step of the finite differences."""
_TOLERANCE = 1e-4
"""A fit ends when a step lowers its misfit by less than this share."""
_MOST_STEPS = 100
"""A fit ends after so many steps at the latest. Most take about ten."""


class Curve(Protocol):
    """A family of curves for the log-odds of a class. Its methods take a row for each guess."""

    @property
    def start(self) -> Floats:
        """The numbers of the curve from which a fit starts."""

    def log_odds(self, numbers: Floats, places: Floats) -> Floats:
        """The log-odds in each slice of each bin, where the slices lie at these places."""

    def surprises(self, numbers: Floats) -> Floats:
        """Terms whose squares add up to twice the negative log of the prior."""


def mostly_within(amounts: Floats, scale: Floats | float) -> Floats:
    """The surprises of amounts that are usually within the scale, and now and then far beyond."""
    return np.arcsinh(amounts / scale)


class Smoothed:
    """The fit of a smooth histogram to the evidence.

    Its numbers are the log of the rows' number, the place at the middle edge, the log of the
    places' slope in each closed bin, and then the curve's.

    Args:
        evidence: What was released.
        curve: The family of the class's log-odds, with its prior.
        moments: The mean and the deviation of the scores, if earlier releases tell them. On a small
            table they keep the fit from putting rows where there is only noise.
    """

    def __init__(self, evidence: Evidence, curve: Curve, moments: Floats | None = None) -> None:
        self._evidence, self._curve, self._moments = evidence, curve, moments
        counts = evidence.reconciled
        self._middle, rows = _first_guess(counts.sum(axis=0), evidence, moments)
        self._numbers = self._start = np.concatenate([rows, curve.start])
        for slack in _SLACKS:
            self._whitener = evidence.whitener(counts.clip(min=0), slack)
            self._numbers = _least_squares(self._surprises, self._numbers)
            counts = self.slices.sum(axis=-1)

    @property
    def curve(self) -> Floats:
        """The fitted curve's numbers."""
        return self._numbers[BINS:]

    @property
    def slices(self) -> Floats:
        """The fitted counts of other rows and of the class's own, as (2, bins, slices)."""
        slices: Floats = self._slices(self._numbers[None])[0]
        return slices

    def deviation(self, figure: Callable[[Floats], Floats]) -> float:
        """The posterior deviation of a figure, by Laplace's method.

        Args:
            figure: Gives a number for each of a stack of arrays like `slices`.
        """
        slopes = _jacobian(lambda numbers: figure(self._slices(numbers)), self._numbers)
        misfit = _jacobian(self._surprises, self._numbers)
        return float(np.linalg.norm(np.linalg.lstsq(misfit.T, slopes)[0]))

    def _slices(self, numbers: Floats) -> Floats:
        size, place, log_slopes, curve = np.split(numbers.clip(-50, 50), [1, 2, BINS], axis=1)
        widths = np.diff(self._evidence.edges)
        rises = np.pad(np.cumsum(np.exp(log_slopes) * widths, axis=1), ((0, 0), (1, 0)))
        inner = place + rises - rises[:, [self._middle]]
        first = np.minimum(inner[:, :1] - 1, -_LAST_PLACE)
        last = np.maximum(inner[:, -1:] + 1, _LAST_PLACE)
        edges = np.hstack([first, inner, last])
        cuts = edges[:, :-1, None] + np.diff(edges)[:, :, None] * _FRACTIONS
        cuts = np.hstack([cuts.reshape(len(numbers), -1), last])
        rows = np.exp(size) * np.diff(ndtr(cuts))
        risks = expit(self._curve.log_odds(curve, (cuts[:, 1:] + cuts[:, :-1]) / 2))
        own = rows * risks
        return np.stack([rows - own, own], axis=1).reshape(-1, 2, BINS, SLICES)

    def _surprises(self, numbers: Floats) -> Floats:
        by_label = self._slices(numbers).sum(axis=-1)
        counts = by_label.reshape(len(numbers), -1)
        misfit = (counts @ self._evidence.design.T - self._evidence.values) @ self._whitener.T
        log_slopes = numbers[:, 2:BINS]
        spread = -log_slopes[:, [min(self._middle, log_slopes.shape[1] - 1)]]
        return np.hstack(
            [
                misfit,
                (numbers[:, :2] - [self._start[0], 0]) / _VAGUE,
                (spread - np.log(_SPREAD)) / _SPREAD_DOUBT,
                mostly_within(np.diff(log_slopes), _UNEVENNESS),
                self._curve.surprises(numbers[:, BINS:]),
                self._against_moments(by_label.sum(axis=1)),
            ]
        )

    def _against_moments(self, rows: Floats) -> Floats:
        """The surprises of the scores' mean and deviation, for each of a stack of histograms."""
        if self._moments is None:
            return np.zeros((len(rows), 0))
        shares, middles = rows / rows.sum(axis=1, keepdims=True), middles_of(self._evidence.edges)
        means = shares @ middles
        variances = np.vecdot(shares, (middles - means[:, None]) ** 2)
        mean, deviation = self._moments
        # Rows that all lie in one bin have no variance, so both sides get that of a narrow bin.
        least = np.diff(middles).min() ** 2 / 12
        expected = deviation**2 + least
        away = [(means - mean) / np.sqrt(expected), np.log((variances + least) / expected) / 2]
        return mostly_within(np.stack(away, axis=1), _MOMENTS_DOUBT)


def _first_guess(rows: Floats, evidence: Evidence, moments: Floats | None) -> tuple[int, Floats]:
    """The edge that is nearest to the median score, and the numbers of a normal distribution."""
    total, edges = max(rows.sum(), evidence.sigma, 1.0), evidence.edges
    ranks = isotonic_regression(np.cumsum(rows)[:-1] / total).x
    low, median, high = np.interp(ndtr([-0.7, 0, 0.7]), ranks, edges) if rows.any() else (-1, 0, 1)
    median, spread = (median, (high - low) / 1.4) if moments is None else moments
    spread, middle = max(spread, 0.1), int(np.abs(edges - median).argmin())
    place = (edges[middle] - median) / spread
    return middle, np.array([np.log(total), place, *[-np.log(spread)] * (len(edges) - 1)])


def _least_squares(surprises: Callable[[Floats], Floats], start: Floats) -> Floats:
    def of_one(numbers: Floats) -> Floats:
        return surprises(numbers[None]).ravel()

    found: Floats = least_squares(
        of_one,
        start,
        partial(_jacobian, surprises),
        method="lm",
        x_scale=1.0,
        ftol=_TOLERANCE,
        max_nfev=_MOST_STEPS,
    ).x
    return found


def _jacobian(function: Callable[[Floats], Floats], numbers: Floats) -> Floats:
    """The derivatives of a function that takes a row for each point, from one call of it."""
    found = function(numbers + _STEP * np.eye(len(numbers) + 1, len(numbers), -1))
    jacobian: Floats = (found[1:] - found[0]).T / _STEP
    return jacobian
