"""Fit a smooth histogram of one class's scores to the noisy counts of a private evaluation.

A row's *score* is the model's log-odds for the class. Its *normal score* is the standard normal
quantile of its rank by score. Two smooth functions determine every count: the normal score at each
score, and the actual log-odds of the class at each normal score. Both are fitted together, by
generalised least squares with a prior. So no fitted count is negative, and the noise in empty bins
is not mistaken for rows.

Scores that come from a few categorical columns are not smooth: they form clusters, each of which
may lie anywhere in its bin. `ClusteredHistogram` is the fit for those.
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
_WITHIN_BINS = (np.arange(SLICES) + 0.5) / SLICES - 0.5
"""The offset of each slice of a bin from the bin's centre, in bin widths."""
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
_CLUSTERS_UNEVENNESS = 1.5
"""The same change for scores that form clusters. It lets empty bins lie between full ones."""
_CLUSTERS_MOMENTS_ERROR, _ERROR_PER_NOISE = 0.05, 5.0
"""The moments' error if scores form clusters: a floor, and a factor on a count's noise over rows.

Such scores depend on few features, whose means and covariances are known well.
"""
_EMPTY_SIGMAS, _EMPTY_ROWS = 1.5, 0.1
"""The first guess at clusters treats a bin with up to `_EMPTY_SIGMAS` rows as nearly empty.

It adds `_EMPTY_ROWS` to every bin. Both are in standard deviations of the noise in a bin's rows.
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
        """The parameters from which a fit starts. The first is the curve's intercept."""

    def log_odds(self, parameters: Floats, scores: Floats, normal_scores: Floats) -> Floats:
        """Return the log-odds in each slice (subdivision) of each bin, as (candidates, slices).

        Args:
            parameters: One row of parameters for each candidate curve.
            scores: Each slice's score, shared by all candidates or with one row for each.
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


def slice_scores(edges: Floats) -> Floats:
    """Return the score at each slice (subdivision) of each bin, as (bins, slices).

    The first and last bins are unbounded, so all of their slices get the bin's centre.

    Args:
        edges: The increasing scores between the bins.
    """
    return bin_centres(edges)[:, None] + np.outer(np.pad(np.diff(edges), 1), _WITHIN_BINS)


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

    _unevenness, _moments_error = _UNEVENNESS, _MOMENTS_ERROR

    def __init__(
        self, evidence: Evidence, family: CurveFamily, moments: Floats | None = None
    ) -> None:
        self._evidence, self._family, self._moments = evidence, family, moments
        self._centres, self._widths = bin_centres(evidence.edges), np.diff(evidence.edges)
        self._slice_scores = slice_scores(evidence.edges).ravel()
        self._middle, guess = _first_guess(evidence.reconciled.sum(axis=0), evidence, moments)
        self._start = np.concatenate([guess, family.start])
        self._parameters = self._fit()

    @property
    def curve(self) -> Floats:
        """The fitted parameters of the log-odds curve."""
        return self._parameters[self._curve_span]

    @property
    def clusters(self) -> Floats | None:
        """The score that all of a bin's rows share, for each bin. None if the rows are spread."""
        return None

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood by Laplace's approximation, up to a constant.

        The constant is the same for all fits that weight the counts' errors alike.
        """
        residuals = self._residuals(self._parameters[None])[0]
        jacobian = _jacobian(self._residuals, self._parameters)
        of_prior = _jacobian(self._prior_residuals, self._parameters)
        posterior, prior = (np.linalg.slogdet(each.T @ each)[1] for each in (jacobian, of_prior))
        of_moments = 0.0 if self._moments is None else 2 * np.log(self._moments_error)
        return float((prior - posterior - residuals @ residuals) / 2 - of_moments)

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

    def _fit(self) -> Floats:
        """Return the likeliest parameters, and set the weights of the counts' errors on the way."""
        parameters, counts = self._start, self._evidence.reconciled
        for slack in _SLACKS:
            self._whitener = self._evidence.whitener(counts.clip(min=0), slack)
            parameters = _least_squares(self._residuals, parameters)
            counts = self._slices(parameters[None])[0].sum(axis=-1)
        return parameters

    @property
    def _curve_span(self) -> slice:
        """Where the parameters of the log-odds curve lie among all the parameters."""
        return slice(BINS, BINS + len(self._family.start))

    def _bin_scores(self, parameters: Floats) -> Floats:
        """Return the score that stands for each bin's rows, as (bins,) or (vectors, bins)."""
        return self._centres

    def _log_odds(self, parameters: Floats, normal_scores: Floats) -> Floats:
        """Return the class's log-odds in each slice, in the shape of the slices' normal scores."""
        curve = parameters[:, self._curve_span]
        return self._family.log_odds(curve, self._slice_scores, normal_scores)

    def _slices(self, parameters: Floats) -> Floats:
        """Compute the counts that each parameter vector implies, within equal slices of each bin.

        The shape is (vectors, 2, bins, slices). The 2 is for records without and with the label.
        """
        parameters = parameters.clip(-50, 50)
        cuts = self._cuts(parameters[:, 1:2], parameters[:, 2:BINS])
        ranks = scipy.special.ndtr(cuts)
        rows = np.exp(parameters[:, :1]) * (ranks[:, 1:] - ranks[:, :-1])
        normal_scores = (cuts[:, 1:] + cuts[:, :-1]) / 2
        log_odds = self._log_odds(parameters, normal_scores)
        positives = rows * scipy.special.expit(log_odds)
        return np.stack([rows - positives, positives], axis=1).reshape(-1, 2, BINS, SLICES)

    def _cuts(self, middle: Floats, log_slopes: Floats) -> Floats:
        """Return the normal scores at the ends of all the slices, as (vectors, slices + 1).

        A fit calls this hundreds of times, so it fills arrays in place and does not join them.
        """
        edges = np.zeros((len(middle), BINS + 1))
        edges[:, 2:-1] = (np.exp(log_slopes) * self._widths).cumsum(axis=1)
        edges = middle + edges - edges[:, 1 + self._middle, None]
        edges[:, 0] = np.minimum(edges[:, 1] - 1, -_LAST_NORMAL_SCORE)
        edges[:, -1] = np.maximum(edges[:, -2] + 1, _LAST_NORMAL_SCORE)
        starts, ends = edges[:, :-1, None], edges[:, 1:, None]
        cuts = np.empty((len(middle), BINS * SLICES + 1))
        cuts[:, :-1] = (starts + (ends - starts) * _FRACTIONS).reshape(len(middle), -1)
        cuts[:, -1] = edges[:, -1]
        return cuts

    def _residuals(self, parameters: Floats) -> Floats:
        """Compute the whitened errors of the counts, then the residuals of priors and moments."""
        by_label = self._slices(parameters).sum(axis=-1)
        counts = by_label.reshape(len(parameters), -1)
        misfit = (counts @ self._evidence.design.T - self._evidence.values) @ self._whitener.T
        of_moments = self._moment_residuals(by_label.sum(axis=1), self._bin_scores(parameters))
        return np.hstack([misfit, self._prior_residuals(parameters), of_moments])

    def _prior_residuals(self, parameters: Floats) -> Floats:
        """Compute terms whose squares add up to twice the negative log prior."""
        log_slopes = parameters[:, 2:BINS]
        log_spread = -log_slopes[:, [min(self._middle, log_slopes.shape[1] - 1)]]
        return np.hstack(
            [
                (parameters[:, :2] - [self._start[0], 0]) / _VAGUE_STD,
                (log_spread - np.log(_SPREAD)) / _LOG_SPREAD_STD,
                heavy_tailed(np.diff(log_slopes), self._unevenness),
                self._family.prior_residuals(parameters[:, self._curve_span]),
            ]
        )

    def _moment_residuals(self, rows: Floats, centres: Floats) -> Floats:
        """Compute residuals of each candidate histogram's mean and variance against `moments`."""
        if self._moments is None:
            return np.zeros((len(rows), 0))
        shares = rows / rows.sum(axis=1, keepdims=True)
        means = np.vecdot(shares, centres)
        variances = np.vecdot(shares, (centres - means[:, None]) ** 2)
        mean, std = self._moments
        # Rows that all lie in one bin have no variance, so add that of a narrow bin to both sides.
        floor = np.diff(self._centres).min() ** 2 / 12
        expected = std**2 + floor
        errors = [(means - mean) / np.sqrt(expected), np.log((variances + floor) / expected) / 2]
        return heavy_tailed(np.stack(errors, axis=1), self._moments_error)


class ClusteredHistogram(SmoothedHistogram):
    """A histogram in which all the rows of a bin have one score, which may lie anywhere in the bin.

    The counts alone cannot tell a cluster that lies high in its bin from a curve that is high
    there. The moments and the prior on the curve decide between the two.

    The parameters are those of a `SmoothedHistogram`, followed by each cluster's position in its
    bin as a standard normal quantile. A standard normal prior therefore favours no position.

    Args:
        smooth: The smooth fit to the same counts. Its weights of the counts' errors are kept, so
            that the `log_evidence` of the two fits can be compared.
        family: The family of the class's log-odds curve, with its prior.
    """

    _unevenness = _CLUSTERS_UNEVENNESS

    def __init__(self, smooth: SmoothedHistogram, family: CurveFamily) -> None:
        self._whitener, self._by_label = smooth._whitener, smooth.slices.sum(axis=(1, 2))
        of_noise = _ERROR_PER_NOISE * smooth._evidence.sigma / self._by_label.sum()
        self._moments_error = min(np.hypot(_CLUSTERS_MOMENTS_ERROR, of_noise), _MOMENTS_ERROR)
        super().__init__(smooth._evidence, family, smooth._moments)

    @property
    def clusters(self) -> Floats:
        return self._bin_scores(self._parameters)

    def _fit(self) -> Floats:
        # Start from the counts: a normal first guess can miss a small cluster far from the rest.
        evidence = self._evidence
        rows, noise = evidence.reconciled.sum(axis=0), max(np.sqrt(2) * evidence.sigma, 1.0)
        rows = np.where(rows > _EMPTY_SIGMAS * noise, rows, 0) + _EMPTY_ROWS * noise
        normal_scores = scipy.special.ndtri(rows.cumsum()[:-1] / rows.sum())
        log_slopes = np.log(np.diff(normal_scores) / np.diff(evidence.edges))
        of_rows = [np.log(self._by_label.sum()), normal_scores[self._middle], *log_slopes]
        start = np.concatenate([of_rows, self._family.start, np.zeros(BINS)])
        # Shift the curve towards the class's share, or the first steps would throw clusters away.
        guessed = self._slices(start[None])[0].sum(axis=(1, 2))
        start[BINS] += np.diff(np.log((self._by_label + 1) / (guessed + 1))).item()
        return _least_squares(self._residuals, start)

    def _bin_scores(self, parameters: Floats) -> Floats:
        offsets = scipy.special.ndtr(parameters[..., -BINS:]) - 0.5
        scores: Floats = self._centres + np.concatenate([[0], self._widths, [0]]) * offsets
        return scores

    def _log_odds(self, parameters: Floats, normal_scores: Floats) -> Floats:
        curve, scores = parameters[:, self._curve_span], self._bin_scores(parameters)
        of_bins = self._family.log_odds(curve, scores, normal_scores[:, SLICES // 2 :: SLICES])
        return of_bins.repeat(SLICES, axis=1)

    def _prior_residuals(self, parameters: Floats) -> Floats:
        return np.hstack([super()._prior_residuals(parameters), parameters[:, -BINS:]])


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
