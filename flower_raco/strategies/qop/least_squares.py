"""Least squares from noisy moments, drawn towards the mean as far as their noise requires.

The weights are taken to be normal about the anchor's, with one variance t that the release itself
tells. Along an eigenvector of the centred features' Gram matrix, with eigenvalue l, the sum of
feature times residual then has the variance

    t l^2 + (the unexplained variance) l + (the privacy noise's variance)

The likeliest t sets a ridge. How much likelier it is than t = 0 sets how much of the fit is kept.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, ndtri

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.qop.solvers import Problem, Region, accelerated

_MOST_ITERATIONS = 50_000
"""The most iterations of the solver, which runs where a penalty or a box leaves no closed form."""
_FLOOR = 0.75
"""No curvature counts as less than this share of the noise's largest eigenvalue."""
_FLAT = 1e-11
"""A share of the largest eigenvalue below which another is rounding. One-hot columns leave such."""
_PRIORS = np.logspace(-6, 8, 113)
"""The values of t that are tried, in units of the residual's unit squared."""
_LEAST_EVIDENCE, _EVEN_EVIDENCE = 0.5, 1.0
"""The gains in log-likelihood over t = 0 below which none of the fit is kept, and at which half is.

Noise alone reaches the first about once in six.
"""
_BLUR = 0.1
"""The share of the Gram matrix's noise that is taken to hide true curvature in each direction."""
_SURE_OF_USE = 3.0
"""The deviations of the noise that a count must pass to show that a feature is in use."""
_PLAIN_TO_SEE = 2.0
"""How many times that count an even share of a column's rows must be, for a category to be judged.

With fewer rows even the usual category is lost in the noise, so a low count is no sign of absence.
"""
_PASSES = 3
"""How often t is sought, each time with the variance that the last one left unexplained."""


class _Signal(NamedTuple):
    evidence: float
    """The gain in log-likelihood of the likeliest t over t = 0."""
    ridge: float


@dataclass(frozen=True, eq=False)
class NoisyMoments:
    """The released second moments of (features, 1, residual), each in its own units."""

    matrix: Floats
    noise: float
    """The deviation of the noise in an entry as it was released."""
    feature_unit: float
    """What the features were divided by for the release."""
    residual_unit: float

    @property
    def count(self) -> float:
        """The number of records, kept clear of zero."""
        return max(float(self.matrix[-2, -2]), 3 * self._gram_noise, 1.0)

    @property
    def feature_means(self) -> Floats:
        """The mean of each feature, and last the constant 1."""
        return np.append((self.matrix[-2, :-2] / self.count).clip(-1, 1), 1.0)

    @property
    def noise_of_feature_means(self) -> float:
        """The deviation of the noise in the mean of a feature."""
        return self._gram_noise / self.count

    @property
    def mean(self) -> float:
        """The mean residual. It is drawn towards 0 where its noise nears a residual's own size."""
        doubt = (3 * self._pull_noise / self.residual_unit) ** 2
        return float(self.matrix[-2, -1] * self.count / (self.count**2 + doubt))

    @property
    def noise_of_mean(self) -> float:
        """The deviation of the noise in the mean residual."""
        return self._pull_noise / self.count

    def covariance_with_label(self, start: Floats, parameters: Floats) -> float:
        """The covariance of a model's scores with the label, given the residuals' own model."""
        products = self.matrix[:-1] @ np.append(start, 1) / self.count
        return float(parameters @ (products - self.feature_means * products[-1]))

    def variance_of(self, parameters: Floats) -> float:
        """The variance of a linear model's scores over the records."""
        square = parameters @ self.matrix[:-1, :-1] @ parameters / self.count
        return max(float(square - (parameters @ self.feature_means) ** 2), 0.0)

    def least_squares(self, ridge: float = 0.0) -> Floats:
        """What to add to the weights and the bias. Directions within the noise barely move.

        Args:
            ridge: The weight of the squared norm of the change in the weights.
        """
        penalty = np.diag(np.append(np.full(len(self.matrix) - 2, ridge), 0))
        return np.asarray(np.linalg.solve(self._curvature + penalty, self.matrix[:-1, -1]), float)

    def shrunk(self, least_evidence: float = _LEAST_EVIDENCE) -> Floats:
        """The same, but only as much of it as can be told from noise.

        Args:
            least_evidence: The gain in log-likelihood below which only the bias moves.
        """
        signal, only_mean = self._signal(), np.append(np.zeros(len(self.matrix) - 2), self.mean)
        if signal.evidence < least_evidence:
            return only_mean
        kept = float(expit(signal.evidence - _EVEN_EVIDENCE))
        change: Floats = kept * self.least_squares(signal.ridge) + (1 - kept) * only_mean
        return change

    def unused(self, schema: Schema) -> Mask:
        """Mark the categories and the indicators whose counts cannot be told from zero.

        A slot's count stands in its product with the constant. It also shows, with less noise in
        all, in its products with the other columns, if its rows are like the others there.

        Args:
            schema: The description of the table whose moments these are.
        """
        gram, least = self.matrix[:-1, :-1], _SURE_OF_USE * self._gram_noise
        is_unused, indicators = np.zeros(len(gram), bool), schema.indicators
        for name, slot in schema.feature_slices.items():
            categories = schema.features[name].categories
            if not (categories or name in indicators):
                continue
            others = self.feature_means
            others[slot] = 0
            # The noise on the diagonal has twice the variance, so it gets half the weight.
            gain = math.sqrt(others @ others + 0.5)
            pooled = (gram[slot] @ others + gram.diagonal()[slot] / 2) / gain
            is_unused[slot] = np.maximum(gram[-1, slot], pooled) <= least
            if not categories or gain * self.count / len(categories) < _PLAIN_TO_SEE * least:
                is_unused[slot.start : slot.stop - 1] = False
        return is_unused

    def among(self, is_read: Mask) -> Self:
        """The moments of just some features, among which is the constant.

        Args:
            is_read: Which features to keep.
        """
        kept = np.append(is_read, True)
        return replace(self, matrix=self.matrix[np.ix_(kept, kept)])

    def restricted(self, free: Floats, region: Region) -> Floats:
        """The parameters nearest to `free` in squared error, under a penalty and within a box."""
        values, curvature = self._floored[0], self._curvature
        problem = Problem(
            lambda p: curvature @ (p - free), region, max(values[0], 1e-7 * values[-1]), values[-1]
        )
        tolerance = 1e-14 * values[-1] * self.residual_unit**2
        for point in islice(accelerated(problem, free), 0, _MOST_ITERATIONS, 25):
            if problem.gap(point) <= tolerance:
                break
        return point

    @property
    def _gram_noise(self) -> float:
        return self.noise * self.feature_unit**2

    @property
    def _pull_noise(self) -> float:
        return self.noise * self.feature_unit * self.residual_unit

    @cached_property
    def _floored(self) -> tuple[Floats, Floats]:
        """The spectrum of the whole Gram matrix, with no eigenvalue within the noise."""
        values, vectors = np.linalg.eigh(self.matrix[:-1, :-1])
        swing = 2 * self._gram_noise * math.sqrt(len(values))
        return np.maximum(values, max(_FLOOR * swing, _FLAT * values[-1], 1e-30)), vectors

    @cached_property
    def _curvature(self) -> Floats:
        values, vectors = self._floored
        curvature: Floats = (vectors * values) @ vectors.T
        return curvature

    def _centred(self) -> tuple[Floats, Floats]:
        """The spectrum of the centred Gram matrix, with the eigenvalues cleaned of their noise."""
        means = self.feature_means[:-1]
        gram = self.matrix[:-2, :-2] - self.count * np.outer(means, means)
        values, vectors = np.linalg.eigh(gram)
        if self.noise:
            # Noise pushes eigenvalues apart. This undoes that: Bun et al., arXiv 1502.06736.
            gaps = values[:, None] - values
            repulsion = (gaps / (gaps**2 + 4 * self._gram_noise**2)).sum(axis=1)
            values = values - 2 * self._gram_noise**2 * repulsion
        return values * (values > _FLAT * self.count), vectors

    def _signal(self) -> _Signal:
        (values, vectors), means = self._centred(), self.feature_means[:-1]
        pull = vectors.T @ (self.matrix[:-2, -1] - self.matrix[-2, -1] * means)
        # Centring carries the noise of the constant's row into the direction of the means.
        carried = 1 + (vectors.T @ means) ** 2
        of_release = carried * self._pull_noise**2 + (_FLAT * self.count * self.residual_unit) ** 2
        squares = values**2 + _BLUR * carried * len(values) * self._gram_noise**2
        priors = np.append(0, _PRIORS) * self.residual_unit**2
        variance = unexplained = max(self.matrix[-1, -1] / self.count - self.mean**2, 0)
        for _ in range(_PASSES):
            variances = priors[:, None] * squares + unexplained * values + of_release
            likelihoods = -(np.log(variances) + pull**2 / variances).sum(axis=1) / 2
            best = 1 + int(likelihoods[1:].argmax())
            explained = priors[best] * np.sum(values * pull**2 / variances[best]) / self.count
            unexplained = max(variance - explained, 0)
        return _Signal(likelihoods[best] - likelihoods[0], unexplained / priors[best])


_MOST_EXPLAINED = 0.9
"""A cap on the share of the variance explained, beyond which the logits would grow without end."""


@dataclass(frozen=True)
class Discriminant:
    """Fisher's linear discriminant, which has the same direction as least squares on -2 and 2.

    Those scores are near logits only for classes of like size. For a rare class they all lie near
    -2, where they would pass for a chance of 12%, and fall into one bin of the check.
    """

    share: float
    """The second class's share of the records."""
    explained: float
    """The share of the labels' variance that the scores explain."""

    @classmethod
    def of_fit(cls, moments: NoisyMoments, anchor: Floats, scores: Floats) -> Self:
        """The discriminant of a least-squares fit.

        Args:
            moments: The release that was fitted.
            anchor: The weights and the bias under which its residuals were taken.
            scores: The weights and the bias that were fitted.
        """
        least = min(moments.noise_of_mean / 4 + 1 / (2 * moments.count), 0.5)
        share = float(np.clip((scores @ moments.feature_means + 2) / 4, least, 1 - least))
        explained = moments.covariance_with_label(anchor, scores) / (16 * share * (1 - share))
        return cls(share, max(explained, 0))

    @classmethod
    def of_auc(cls, share: float, auc: float) -> Self:
        """The discriminant of a model with this AUC, if each class's scores are normal."""
        between = 2 * share * (1 - share) * float(ndtri(auc)) ** 2
        return cls(share, between / (1 + between))

    @property
    def slope(self) -> float:
        """How fast the logit rises with the score."""
        return 1 / (4 * self.share * (1 - self.share) * (1 - self._explained))

    def to_logits(self, parameters: Floats) -> Floats:
        """The weights and the bias of the logit, from those of the score."""
        return self.slope * parameters + self._offset(len(parameters))

    def to_scores(self, parameters: Floats) -> Floats:
        """The weights and the bias of the score, from those of the logit."""
        return (parameters - self._offset(len(parameters))) / self.slope

    @property
    def _explained(self) -> float:
        return min(self.explained, _MOST_EXPLAINED)

    def _offset(self, width: int) -> Floats:
        """Midway between the two classes' mean scores, the logit is that of the base rate."""
        midway = (4 * self.share - 2) * (1 - self._explained)
        bias = math.log(self.share / (1 - self.share)) - self.slope * midway
        return np.append(np.zeros(width - 1), bias)
