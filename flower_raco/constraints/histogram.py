"""Histograms of a model's predictions, each with a model of its error.

There are three sources of error: privacy noise, the sampling of the records from a population, and
overfitting. A model's rates look better on its training records than on new ones, and the
difference is called *optimism*. Fitting flips the predictions of about as many records as the model
has degrees of freedom, d. With n records, optimism therefore grows as d / n, while sampling error
falls as 1 / sqrt(n). Their ratio, d / sqrt(n), is called the *fit*. Overfitting is allowed for by
widening the sampling error in proportion to the fit.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from flower_raco.constraints.weighting import Weighting
from flower_raco.core.base.arrays import Floats, Ints, Mask

_WIDENING_WITH_LABELS = 1.5
"""How much a label-dependent rate's sampling error is widened for overfitting, per unit of fit.

The fit is degrees of freedom / sqrt(records). With little noise, such a rate was measured to look
better on training records than on new ones by up to 3 standard deviations per unit of fit, and an
interval extends over 2 standard deviations to each side.
"""
_WIDENING_WITHOUT_LABELS = 0.5
"""Replaces `_WIDENING_WITH_LABELS` for rates that ignore the label, such as a selection rate.

Overfitting flips predictions in both directions, which mostly cancel in such a rate.
"""
_MAX_LIKELY_FIT = 0.7
"""The highest `fit_of` (scope to overfit) expected of a network, however many parameters it has.

Privacy noise keeps a network from using most of its parameters. In measurements, the training
recall of a rare digit was only one or two standard deviations too high.
"""


def fit_of(freedom: float, records: float) -> float:
    """Return the fit, d / sqrt(n), which says how much a model can overfit its records.

    Args:
        freedom: The model's degrees of freedom, d.
        records: The number of training records, n.
    """
    return freedom / math.sqrt(max(records, 1))


def widening_for(fit: float, reads_label: bool) -> float:
    """Return the factor by which a rate's sampling error is widened to allow for overfitting.

    Args:
        fit: How much the model can overfit, as from `fit_of`.
        reads_label: Whether the rate depends on the labels.
    """
    return 1 + (_WIDENING_WITH_LABELS if reads_label else _WIDENING_WITHOUT_LABELS) * fit


def optimism_for(fit: float, reads_label: bool) -> float:
    """Return how much better a network's rate should look on training records than on new ones.

    The unit is a standard deviation of sampling error. It is used only to tighten the bounds that
    training aims for. Whether a network meets a constraint is judged on held-out people, on whom it
    was not trained.

    Args:
        fit: How much the network could overfit, as from `fit_of`.
        reads_label: Whether the rate depends on the labels.
    """
    return 2 * (widening_for(min(fit, _MAX_LIKELY_FIT), reads_label) - 1)


@dataclass(frozen=True, eq=False)
class Histogram(ABC):
    """Counts of the records in each stratum by predicted class, with a model of their error.

    A stratum is one combination of a label and a group. Some methods take `tables` of coefficients,
    with shape (sums, strata, classes). Each table defines the weighted sum `(table * mass).sum()`.

    Attributes:
        mass: The counts, with shape (strata, classes). Noise can make them negative.
        weighting: The sums over the records' weights, if the counts are weighted by `data.weight`.
        is_sample: Whether the error includes that of sampling the records from a population.
    """

    mass: Floats
    weighting: Weighting | None = field(default=None, kw_only=True)
    is_sample: ClassVar[bool] = True

    @property
    def records(self) -> Floats:
        """The number of records behind each count. Without weights, that is the count itself.

        If the weights' sums are not split by prediction, it is the effective number.
        """
        is_known = self.weighting and self.weighting.records.shape == self.mass.shape
        return self.weighting.records if self.weighting and is_known else self.mass / self.unit

    @property
    def unit(self) -> float:
        """What a typical record adds to a count, as `Weighting` defines it. 1 without weights."""
        return self.weighting.unit if self.weighting else 1.0

    @abstractmethod
    def within(self, span: slice | Ints) -> "Histogram":
        """Return the counts of one partition, that is, of one way of grouping the records.

        Args:
            span: The indices of the partition's strata.
        """

    @abstractmethod
    def errors(self, tables: Floats) -> Floats:
        """Return a matrix E such that `E @ E.T` is the covariance of some weighted sums.

        Args:
            tables: The coefficients of the sums. E has one row for each sum.
        """

    @abstractmethod
    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the coefficients (a, b, c) of the variance that a rate's interval is built on.

        If the true rate is r, `numerator - r * denominator` has variance a - 2br + cr^2.

        Args:
            of: The weight of each count in each rate's numerator.
            among: The weight of each count in each rate's denominator.
        """

    @abstractmethod
    def merged(self, chosen: Mask) -> "Histogram":
        """Return a histogram with two rows: the sum of the chosen rows, and the sum of the rest.

        Args:
            chosen: A mask over the rows, which are strata (combinations of label and group).
        """

    def of_population(self, reads_label: bool) -> "Histogram":
        """Return the same counts, with the error that they have as an estimate for new records.

        Args:
            reads_label: Whether the rates of interest depend on the labels, and so overfit more.
        """
        return self

    def total(self, tables: Floats) -> Floats:
        """Return weighted sums of the counts.

        Args:
            tables: The coefficients of each sum.
        """
        return np.tensordot(tables, self.mass, 2)

    def _weighting_within(self, span: slice | Ints) -> Weighting | None:
        """Return the `weighting` for the result of `within`."""
        return self.weighting and self.weighting.within(span)

    def _merged_weighting(self, chosen: Mask) -> Weighting | None:
        """Return the `weighting` for the result of `merged`."""
        return self.weighting and self.weighting.merged(chosen)


class HitsNoise(NamedTuple):
    """The noise in `hits`: (correct - wrong predictions) / 2, for each label and group (stratum).

    Attributes:
        is_right: A mask of each stratum's correct prediction, with shape (strata, classes).
        ratio: The standard deviation of the noise in `hits`, divided by that in the strata's sizes.
    """

    is_right: Mask
    ratio: float

    def of(self, strata: slice | Ints) -> "HitsNoise":
        """Return a `HitsNoise` for only some of the strata (combinations of label and group).

        Args:
            strata: The indices of the strata to keep.
        """
        return HitsNoise(self.is_right[strata], self.ratio)


@dataclass(frozen=True, eq=False)
class NoisyHistogram(Histogram):
    """Counts of a model's predictions whose only error is the noise that was added for privacy.

    The sites release the size of each stratum (a combination of label and group), and a *centred*
    histogram, in which each stratum's mean count has been subtracted from its counts.

    Attributes:
        centred_sigma: The standard deviation of the noise in each entry of the centred histogram.
        size_sigma: The standard deviation of the noise in each stratum's size.
        fit: How much the model can have overfitted the counted records, as from `fit_of`.
        merged_count: How many released strata were added up in each stratum, after `merged`.
        hits: The noise in the statistic `hits`, if the correct predictions were taken from it.
    """

    is_sample: ClassVar[bool] = False
    centred_sigma: float
    size_sigma: float
    fit: float = 0.0
    merged_count: Floats | float = 1.0
    hits: HitsNoise | None = None

    @classmethod
    def released(
        cls,
        centred: Floats,
        sizes: Floats,
        centred_sigma: float,
        size_sigma: float,
        fit: float = 0.0,
    ) -> "NoisyHistogram":
        """Return the counts of predictions, rebuilt from two noisy statistics that sites release.

        Args:
            centred: The counts by stratum (label and group) and predicted class, minus each
                stratum's mean count, with shape (strata, classes).
            sizes: The released size of each stratum.
            centred_sigma: The standard deviation of the noise in `centred`.
            size_sigma: The standard deviation of the noise in `sizes`.
            fit: How much the model can have overfitted the counted records, as from `fit_of`.
        """
        mass = _centre(centred) + sizes[:, None] / centred.shape[1]
        return cls(mass, centred_sigma, size_sigma, fit)

    def with_weights(self, spread: Floats | None, sigma: float) -> "NoisyHistogram":
        """Return a copy that knows the spread of the records' weights, if they have any.

        The copy's `fit` is that of the effective number of records, and not of their total weight.

        Args:
            spread: The statistic `weight_spread` for the same records, or None without weights.
            sigma: The standard deviation of the noise in `spread`.
        """
        if spread is None:
            return self
        weighted = replace(self, weighting=Weighting.released(self.mass, spread, sigma))
        return replace(weighted, fit=self.fit * math.sqrt(weighted.unit))

    def with_hits(self, released: Floats, noise: HitsNoise) -> "NoisyHistogram":
        """Return a copy whose correct predictions come from the less noisy statistic `hits`.

        In each stratum (combination of label and group), the counts of the wrong predictions all
        shift equally, so that the stratum's size stays the same.

        Args:
            released: The statistic `hits`: for each stratum, (correct - wrong predictions) / 2.
            noise: The noise in `released`.
        """
        gained = released + self.mass.sum(axis=1) / 2 - self.mass[noise.is_right]
        shares = np.where(noise.is_right, 1, -1 / (self.mass.shape[1] - 1))
        return replace(self, mass=self.mass + gained[:, None] * shares, hits=noise)

    def within(self, span: slice | Ints) -> "NoisyHistogram":
        hits, weighting = self.hits and self.hits.of(span), self._weighting_within(span)
        return replace(self, mass=self.mass[span], hits=hits, weighting=weighting)

    def merged(self, chosen: Mask) -> "NoisyHistogram":
        both = np.array([chosen, ~chosen], np.float64)
        # Use the correct prediction of each half's first stratum. The other labels are
        # interchangeable in one label's rates.
        hits = self.hits and self.hits.of(both.argmax(axis=1))
        merged_count = both.sum(axis=1, keepdims=True)
        mass, weighting = both @ self.mass, self._merged_weighting(chosen)
        return replace(self, mass=mass, merged_count=merged_count, hits=hits, weighting=weighting)

    def of_population(self, reads_label: bool) -> "Histogram":
        return NoisySample.of(self, widening_for(self.fit, reads_label))

    def errors(self, tables: Floats) -> Floats:
        tables = tables * np.sqrt(self.merged_count)
        if self.hits:
            return self._errors_with_hits(tables, self.hits)
        centred = self.centred_sigma * _centre(tables).reshape(len(tables), -1)
        return np.hstack([centred, self.size_sigma * tables.mean(axis=-1)])

    def _errors_with_hits(self, tables: Floats, hits: HitsNoise) -> Floats:
        """Compute `errors` if the counts of correct predictions come from the statistic `hits`.

        The released histogram then only says how the wrong predictions divide among the classes.
        """
        right = tables[:, hits.is_right]
        wrong = tables[:, ~hits.is_right].reshape(*right.shape, -1)
        centred = self.centred_sigma * _centre(wrong).reshape(len(tables), -1)
        of_hits = hits.ratio * self.size_sigma * (right - wrong.mean(axis=-1))
        return np.hstack([centred, of_hits, self.size_sigma * (right + wrong.mean(axis=-1)) / 2])

    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        top, bottom = self.errors(of), self.errors(among)
        return np.vecdot(top, top), np.vecdot(top, bottom), np.vecdot(bottom, bottom)


class SplitEvaluation(NamedTuple):
    """The size and noise of the planned evaluation on people who are held out from training.

    Attributes:
        share: The probability with which each person is held out for that evaluation.
        centred_sigma: The standard deviation of the noise in that evaluation's centred counts of
            predictions.
        size_sigma: The standard deviation of the noise in its count of each label and group.
        fit: How much an earlier run may have overfitted the held-out people, as from `fit_of`.
        hits: The noise in its count of correct minus wrong predictions, if it releases that.
    """

    share: float
    centred_sigma: float
    size_sigma: float
    fit: float = 0.0
    hits: HitsNoise | None = None


@dataclass(frozen=True, eq=False)
class FittedHistogram(NoisyHistogram):
    """Noisy counts of predictions on the training records, in a run that holds out other people.

    Constraints on new records will be judged on the held-out people (the evaluation split). So
    `of_population` rescales the counts to the size of that split, and gives them the error that its
    evaluation will have.

    Attributes:
        aside: The size of the evaluation split, and the noise in its private evaluation.
    """

    _: KW_ONLY
    aside: SplitEvaluation

    def within(self, span: slice | Ints) -> "FittedHistogram":
        aside = self.aside._replace(hits=self.aside.hits and self.aside.hits.of(span))
        return replace(
            self, mass=self.mass[span], aside=aside, weighting=self._weighting_within(span)
        )

    def of_population(self, reads_label: bool) -> "Histogram":
        share, centred_sigma, size_sigma, fit, hits = self.aside
        mass = share / (1 - share) * self.mass
        expected = NoisyHistogram(
            mass, centred_sigma, size_sigma, fit, hits=hits, weighting=self.weighting
        )
        return expected.of_population(reads_label)


@dataclass(frozen=True, eq=False)
class SampledHistogram(Histogram):
    """Exact counts of a random sample from a population. The only error is sampling error."""

    def within(self, span: slice | Ints) -> "SampledHistogram":
        return SampledHistogram(self.mass[span], weighting=self._weighting_within(span))

    def merged(self, chosen: Mask) -> "SampledHistogram":
        mass = np.array([chosen, ~chosen], np.float64) @ self.mass
        return SampledHistogram(mass, weighting=self._merged_weighting(chosen))

    def errors(self, tables: Floats) -> Floats:
        variances = self.mass * self.weighting.units if self.weighting else self.mass
        return (tables * np.sqrt(variances)).reshape(len(tables), -1)

    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        size = self.total(among)  # The binomial size * r * (1 - r), as in Wilson's interval.
        if self.weighting:
            rates = np.divide(self.total(of), size, out=np.zeros_like(size), where=size > 0)
            size = size * self.weighting.units_of_rates(of, among, rates)
        return np.zeros_like(size), -size / 2, -size


@dataclass(frozen=True, eq=False)
class NoisySample(Histogram):
    """A noisy histogram of a random sample, which has both privacy noise and sampling error.

    Attributes:
        released: The same counts, with the privacy noise as their only error.
        widening: The factor on the sampling error that allows for overfitting.
    """

    released: NoisyHistogram
    widening: float

    @classmethod
    def of(cls, released: NoisyHistogram, widening: float) -> "NoisySample":
        """Return released counts with their sampling error added.

        Args:
            released: The counts, with the privacy noise as their only error.
            widening: The factor on the sampling error that allows for overfitting.
        """
        return cls(released.mass, released, widening, weighting=released.weighting)

    @property
    def _sample(self) -> SampledHistogram:
        """A histogram whose error is the widened sampling error alone."""
        return SampledHistogram(
            self.widening**2 * np.maximum(self.mass, 0), weighting=self.weighting
        )

    def within(self, span: slice | Ints) -> "NoisySample":
        return NoisySample.of(self.released.within(span), self.widening)

    def merged(self, chosen: Mask) -> "NoisySample":
        return NoisySample.of(self.released.merged(chosen), self.widening)

    def errors(self, tables: Floats) -> Floats:
        return np.hstack([self.released.errors(tables), self._sample.errors(tables)])

    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        a, b, c = np.add(self.released.variance(of, among), self._sample.variance(of, among))
        return a, b, c


def _centre(tables: Floats) -> Floats:
    """Centre each row of counts, by subtracting the row's mean over the predicted classes."""
    return np.asarray(tables - tables.mean(axis=-1, keepdims=True))
