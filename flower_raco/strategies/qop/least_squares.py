"""Least squares from noisy moments, shrunk as far as their noise requires.

The shrinkage is empirical Bayes. The weights are assumed to be normal around those of the anchor
(see below), with one prior variance t that is estimated from the release. Along an eigenvector of
the centred features' Gram matrix, with eigenvalue l, the sum of feature times residual then has the
variance

    t l^2 + (the unexplained variance) l + (the privacy noise's variance)

The most likely t sets a ridge penalty. Its gain in log-likelihood over t = 0 is the *evidence*,
which sets how much of the fit is kept.

For two classes, `Discriminant` converts the fitted scores into logits.

The last functions convert an earlier model into an anchor, the public model towards which QOP
shrinks its fit.

For two classes, a linear model's parameters give either logits or *scores*: least-squares
predictions of a label that is coded as -2 or 2. An anchor must be in the units that QOP fits.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import scipy

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.qop.solvers import Problem, Region, accelerated

_MAX_ITERATIONS = 50_000
"""The most iterations of the solver, which is needed only under an L1 penalty or a box."""
_FLOOR = 0.75
"""The floor on the Gram matrix's eigenvalues, as a share of the largest eigenvalue of its noise."""
_ROUNDING = 1e-11
"""Eigenvalues below this share of the largest are rounding errors, as one-hot columns leave."""
_PRIOR_VARIANCES = np.logspace(-6, 8, 113)
"""The prior variances of the weights that are tried, as multiples of `residual_unit` squared."""
_MIN_EVIDENCE, _HALF_EVIDENCE = 0.5, 1.0
"""The evidence below which none of the fit is kept, and the evidence at which half of it is kept.

The evidence is the fit's gain in log-likelihood. Noise alone reaches the first about once in six
runs.
"""
_HIDDEN_CURVATURE = 0.1
"""The share of the Gram matrix's noise that is assumed to hide true curvature in each direction."""
_USED_SIGMAS = 3.0
"""A one-hot feature counts as used if its count is this many standard deviations above zero."""
_MIN_VISIBILITY = 2.0
"""A declared category can count as unused only if an average category would be clearly visible.

An equal share of the rows must be this multiple of the threshold that `_USED_SIGMAS` sets. With
fewer rows, even a usual category is lost in the noise, so a low count is no sign of absence.
"""
_PASSES = 3
"""How many times the prior variance and the unexplained variance are estimated in turn."""
_MAX_EXPLAINED = 0.9
"""A cap on the share of the variance that is explained. Towards 1, the logits grow without end."""


@dataclass(frozen=True, eq=False)
class NoisyMoments:
    """The noisy second moments of each record's (features, 1, residual), in the data's units."""

    matrix: Floats
    """The sum of each record's outer product. The constant is second last and the residual last."""
    noise: float
    """The standard deviation of the noise in an entry as it was released, before rescaling."""
    feature_unit: float
    """What the sites divided the features by."""
    residual_unit: float
    """What the sites divided the residuals by."""

    @property
    def count(self) -> float:
        """The number of records, raised to at least three standard deviations of its noise."""
        return max(float(self.matrix[-2, -2]), 3 * self._gram_noise, 1.0)

    @property
    def feature_means(self) -> Floats:
        """The mean of each feature, followed by the constant 1."""
        return np.append((self.matrix[-2, :-2] / self.count).clip(-1, 1), 1.0)

    @property
    def noise_of_feature_means(self) -> float:
        """The standard deviation of the noise in the mean of a feature."""
        return self._gram_noise / self.count

    @property
    def mean(self) -> float:
        """The mean residual, shrunk towards 0 if its noise nears the residuals' clipping bound."""
        ridge = (3 * self._cross_noise / self.residual_unit) ** 2
        return float(self.matrix[-2, -1] * self.count / (self.count**2 + ridge))

    @property
    def noise_of_mean(self) -> float:
        """The standard deviation of the noise in the mean residual."""
        return self._cross_noise / self.count

    def covariance_with_label(self, start: Floats, parameters: Floats) -> float:
        """Return the covariance of a linear model's scores with the label.

        Args:
            start: The weights and the bias of the model whose residuals the moments hold.
            parameters: The weights and the bias of the model.
        """
        products = self.matrix[:-1] @ np.append(start, 1) / self.count
        return float(parameters @ (products - self.feature_means * products[-1]))

    def variance_of(self, parameters: Floats) -> float:
        """Return the variance of a linear model's scores over the records.

        Args:
            parameters: The weights and the bias of the model.
        """
        square = parameters @ self.matrix[:-1, :-1] @ parameters / self.count
        return max(float(square - (parameters @ self.feature_means) ** 2), 0.0)

    def least_squares(self, ridge: float = 0.0) -> Floats:
        """Return the change in the weights and the bias that best fits the residuals.

        The Gram matrix's eigenvalues have a floor, so directions that the noise hides barely move.

        Args:
            ridge: The weight of a penalty on the squared norm of the change in the weights.
        """
        penalty = np.diag(np.append(np.full(len(self.matrix) - 2, ridge), 0))
        return np.asarray(np.linalg.solve(self._curvature + penalty, self.matrix[:-1, -1]), float)

    def shrunk(self, min_evidence: float = _MIN_EVIDENCE) -> Floats:
        """Return the change that `least_squares` gives, shrunk the more the weaker its evidence is.

        The evidence is the gain in log-likelihood over changing only the bias.

        Args:
            min_evidence: The gain in log-likelihood below which only the bias changes.
        """
        evidence, ridge = self._evidence_and_ridge()
        only_mean = np.append(np.zeros(len(self.matrix) - 2), self.mean)
        if evidence < min_evidence:
            return only_mean
        kept = float(scipy.special.expit(evidence - _HALF_EVIDENCE))
        return np.asarray(kept * self.least_squares(ridge) + (1 - kept) * only_mean)

    def unused(self, schema: Schema) -> Mask:
        """Return which one-hot features have counts that cannot be told from zero.

        A feature's count is its summed product with the constant 1. If its rows are typical in the
        other columns, the count also shows in its products with those columns' features. Pooling
        all these products gives a less noisy count.

        Args:
            schema: The description of the table.
        """
        gram, threshold = self.matrix[:-1, :-1], _USED_SIGMAS * self._gram_noise
        is_unused, indicators = np.zeros(len(gram), bool), schema.indicator_slices
        for name, span in schema.feature_slices.items():
            categories = schema.features[name].declared
            if not (categories or name in indicators):
                continue
            others = self.feature_means
            others[span] = 0
            # The noise on the diagonal has twice the variance, so it gets half the weight.
            gain = math.sqrt(others @ others + 0.5)
            pooled = (gram[span] @ others + gram.diagonal()[span] / 2) / gain
            is_unused[span] = np.maximum(gram[-1, span], pooled) <= threshold
            if not categories:
                is_unused[span.start : indicators[name].start] = False
            elif gain * self.count / len(categories) < _MIN_VISIBILITY * threshold:
                is_unused[span.start : span.stop - 1] = False
        return is_unused

    def select(self, is_kept: Mask) -> Self:
        """Return the moments of some of the features, and of the residual.

        Args:
            is_kept: Which features to keep. The constant must be one of them.
        """
        kept = np.append(is_kept, True)
        return replace(self, matrix=self.matrix[np.ix_(kept, kept)])

    def with_fresh_noise(self, random: np.random.Generator) -> Self:
        """Return the moments with normal noise added, as much as they hold already.

        Args:
            random: The source of the noise. It need not be secret, as no privacy rests on it.
        """
        noise = random.normal(scale=self.noise / 2**0.5, size=self.matrix.shape)
        units = np.append(np.full(len(self.matrix) - 1, self.feature_unit), self.residual_unit)
        return replace(self, matrix=self.matrix + (noise + noise.T) * np.outer(units, units))

    def restricted(self, free: Floats, region: Region) -> Floats:
        """Return the parameters with the least squared error under an L1 penalty and bounds.

        Args:
            free: The parameters that have the least squared error without those restrictions.
            region: The L1 penalty and the bounds of each parameter.
        """
        values, curvature = self._floored_spectrum[0], self._curvature
        convexity = max(values[0], 1e-7 * values[-1])
        problem = Problem(lambda point: curvature @ (point - free), region, convexity, values[-1])
        tolerance = 1e-14 * values[-1] * self.residual_unit**2
        for point in islice(accelerated(problem, free), 0, _MAX_ITERATIONS, 25):
            if problem.gap(point) <= tolerance:
                break
        return point

    @property
    def _gram_noise(self) -> float:
        """The standard deviation of the noise in a sum of feature times feature."""
        return self.noise * self.feature_unit**2

    @property
    def _cross_noise(self) -> float:
        """The standard deviation of the noise in a sum of feature times residual."""
        return self.noise * self.feature_unit * self.residual_unit

    @cached_property
    def _floored_spectrum(self) -> tuple[Floats, Floats]:
        """The Gram matrix's eigenvalues, floored at the noise's scale, and its eigenvectors."""
        values, vectors = np.linalg.eigh(self.matrix[:-1, :-1])
        largest_noise = 2 * self._gram_noise * math.sqrt(len(values))
        floor = max(_FLOOR * largest_noise, _ROUNDING * values[-1], 1e-30)
        return np.maximum(values, floor), vectors

    @cached_property
    def _curvature(self) -> Floats:
        """The features' Gram matrix, with its eigenvalues raised to a floor set by the noise."""
        values, vectors = self._floored_spectrum
        return np.asarray((vectors * values) @ vectors.T)

    def _centred_spectrum(self) -> tuple[Floats, Floats]:
        """Return the centred Gram matrix's eigenvalues, corrected for noise, and eigenvectors."""
        means = self.feature_means[:-1]
        gram = self.matrix[:-2, :-2] - self.count * np.outer(means, means)
        values, vectors = np.linalg.eigh(gram)
        if self.noise:
            # Noise pushes eigenvalues apart. This undoes that: Bun et al., arXiv 1502.06736.
            gaps = values[:, None] - values
            repulsion = (gaps / (gaps**2 + 4 * self._gram_noise**2)).sum(axis=1)
            values = values - 2 * self._gram_noise**2 * repulsion
        return values * (values > _ROUNDING * self.count), vectors

    def _evidence_and_ridge(self) -> tuple[float, float]:
        """Return the gain in log-likelihood and the ridge penalty of the likeliest prior variance.

        The prior is on the weights, and the gain is over a prior variance of 0.
        """
        (values, vectors), means = self._centred_spectrum(), self.feature_means[:-1]
        cross = vectors.T @ (self.matrix[:-2, -1] - self.matrix[-2, -1] * means)
        # Centring carries the noise of the constant's row into the direction of the means.
        carried = 1 + (vectors.T @ means) ** 2
        noise = carried * self._cross_noise**2 + (_ROUNDING * self.count * self.residual_unit) ** 2
        squares = values**2 + _HIDDEN_CURVATURE * carried * len(values) * self._gram_noise**2
        priors = np.append(0, _PRIOR_VARIANCES) * self.residual_unit**2
        variance = unexplained = max(self.matrix[-1, -1] / self.count - self.mean**2, 0)
        for _ in range(_PASSES):
            variances = priors[:, None] * squares + unexplained * values + noise
            likelihoods = -(np.log(variances) + cross**2 / variances).sum(axis=1) / 2
            best = 1 + int(likelihoods[1:].argmax())
            explained = priors[best] * np.sum(values * cross**2 / variances[best]) / self.count
            unexplained = max(variance - explained, 0)
        return likelihoods[best] - likelihoods[0], unexplained / priors[best]


@dataclass(frozen=True)
class Discriminant:
    """Converts least-squares scores into logits, as in Fisher's linear discriminant.

    Least squares on a label that is coded as -2 or 2 finds the discriminant's direction. But its
    scores are close to logits only if the classes are of similar size. With a rare class, all the
    scores lie near -2. They would then be read as a probability of 12%, and would fall into one bin
    of the private evaluation's histogram.
    """

    share: float
    """The share of the records that are in the second of the two classes."""
    explained: float
    """The share of the labels' variance that the scores explain, up to `_MAX_EXPLAINED`."""

    @classmethod
    def of_fit(cls, moments: NoisyMoments, start: Floats, scores: Floats) -> Self:
        """Return the conversion from a two-class least-squares fit's scores to logits.

        Args:
            moments: The noisy moments to which the model was fitted.
            start: The weights and the bias of the model whose residuals the moments hold.
            scores: The fitted weights and bias.
        """
        least = min(moments.noise_of_mean / 4 + 1 / (2 * moments.count), 0.5)
        share = float(np.clip((scores @ moments.feature_means + 2) / 4, least, 1 - least))
        explained = moments.covariance_with_label(start, scores) / (16 * share * (1 - share))
        return cls(share, min(max(explained, 0), _MAX_EXPLAINED))

    @classmethod
    def of_auc(cls, share: float, auc: float) -> Self:
        """Return the conversion to logits for a known AUC, if each class's scores are normal.

        Args:
            share: The share of the records that are in the second of the two classes.
            auc: The area under the model's ROC curve.
        """
        between = 2 * share * (1 - share) * float(scipy.special.ndtri(auc)) ** 2
        return cls(share, min(between / (1 + between), _MAX_EXPLAINED))

    @property
    def slope(self) -> float:
        """How much the logit rises for each unit of the least-squares score."""
        return 1 / (4 * self.share * (1 - self.share) * (1 - self.explained))

    def to_logits(self, parameters: Floats) -> Floats:
        """Return a linear model's weights and bias, converted from least-squares scores to logits.

        Args:
            parameters: The weights and the bias that give scores.
        """
        return self.slope * parameters + self._offset(len(parameters))

    def to_scores(self, parameters: Floats) -> Floats:
        """Return a linear model's weights and bias, converted from logits to least-squares scores.

        Args:
            parameters: The weights and the bias that give logits.
        """
        return (parameters - self._offset(len(parameters))) / self.slope

    def _offset(self, width: int) -> Floats:
        """Return what `to_logits` adds to the scaled parameters. Only the bias's entry is not 0.

        A score midway between the two classes' mean scores then gets the base rate's logit.
        """
        midway = (4 * self.share - 2) * (1 - self.explained)
        bias = math.log(self.share / (1 - self.share)) - self.slope * midway
        return np.append(np.zeros(width - 1), bias)


_MIN_DISTANCE = 0.001
"""How far a class's share or an AUC is kept from 0 and 1, so that the conversion stays finite."""


def constant_model(schema: Schema, value: float) -> Floats:
    """Return the parameters of a linear model that predicts one value, as (1, features).

    Args:
        schema: The description of the table.
        value: The prediction for every row.
    """
    return np.array([[*np.zeros(schema.width - 1), value]])


def rescaled(parameters: Floats, has_scores: bool, wants_scores: bool) -> Floats:
    """Return a two-class model's parameters, converted between least-squares scores and logits.

    A score predicts a label that is coded as -2 or 2. A logit is about twice as large.

    Args:
        parameters: The model's parameters.
        has_scores: Whether `parameters` give scores, and not logits.
        wants_scores: Whether the result should give scores, and not logits.
    """
    return parameters * 2.0 ** (has_scores - wants_scores)


def scores_from_logits(
    parameters: Floats, schema: Schema, share: float | None, auc: float | None
) -> Floats:
    """Return roughly the least-squares fit that a default QOP run converted into its classifier.

    The fit predicts a label that is coded as -2 or 2. The median weight of each column's categories
    is moved into the bias, which changes no prediction. Large weights would multiply the noise in
    the base rate, and so swamp a rare class.

    Args:
        parameters: The run's parameters, as (1, features).
        schema: The description of the table.
        share: The second class's share of the records in the run's report, or None if unknown.
        auc: The AUC in the run's report, or None if unknown.
    """
    known = (float(np.clip(each or 0.5, _MIN_DISTANCE, 1 - _MIN_DISTANCE)) for each in (share, auc))
    scores = Discriminant.of_auc(*known).to_scores(parameters[0])
    for name, span in schema.feature_slices.items():
        if schema.features[name].categories:
            common = np.median(scores[span])
            scores[span] -= common
            scores[-1] += common
    return scores[None]
