"""How much better a model's rates look on the records that it was fitted to than on new ones.

Fitting flips the predictions of about as many records as it has free numbers. So a rate's optimism
grows with their count over the records, while its sampling error falls with the root of the
records. The ratio of the two is the *fit*, and the allowance is a multiple of it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask

WITH_LABELS = 1.5
"""How much sampling error is widened for each unit of fit, where a rate depends on the labels.

With little noise, such a rate's optimism was measured at up to 3 deviations for each unit, and an
interval reaches over 2 deviations.
"""
WITHOUT_LABELS = 0.5
"""The same for other rates, in which records that are flipped either way mostly cancel."""
LIKELY_FIT = 0.7
"""The closest fit that a network is expected to reach, however many numbers it has.

Noise keeps it from using most of them: a rare digit's recall was one or two deviations too good.
"""


def fit_of(freedom: float, records: float) -> float:
    """How closely a model with so many free numbers can be fitted to so many records."""
    return freedom / math.sqrt(max(records, 1))


def widening_for(fit: float, reads_label: bool) -> float:
    """The factor on a rate's sampling error that allows for this fit."""
    return 1 + (WITH_LABELS if reads_label else WITHOUT_LABELS) * fit


def optimism_for(fit: float, reads_label: bool) -> float:
    """By how many deviations of its sampling error a network's rate is expected to flatter it.

    Only training's aim relies on this. The verdict is from people who were set aside.

    Args:
        fit: How closely the network could be fitted, as `fit_of` gives it.
        reads_label: Whether the rate depends on the labels.
    """
    return 2 * (widening_for(min(fit, LIKELY_FIT), reads_label) - 1)


@dataclass(frozen=True, eq=False)
class Histogram(ABC):
    """The mass of each stratum that is predicted as each class, with a model of its error.

    Methods take a stack of `tables` of coefficients, each for the sum `(table * mass).sum()`.
    """

    mass: Floats
    is_sample: ClassVar[bool] = True
    """Whether the error includes that of sampling the records from a population."""

    @abstractmethod
    def within(self, span: slice) -> "Histogram":
        """The histogram of just one partition's strata."""

    @abstractmethod
    def errors(self, tables: Floats) -> Floats:
        """A row for each table, whose inner products are the covariances of the sums."""

    @abstractmethod
    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        """(a, b, c) such that `of - r * among` has variance a - 2br + cr^2 if r is the rate."""

    def merged(self, chosen: Mask) -> "Histogram":
        """The histogram of just two strata: the chosen ones together, and all the others."""
        raise NotImplementedError

    def of_population(self, reads_label: bool) -> "Histogram":
        """The same counts, with the error that they have as a guide to new records' rates."""
        return self

    def total(self, tables: Floats) -> Floats:
        return np.tensordot(tables, self.mass, 2)


class HitsNoise(NamedTuple):
    """How a histogram's right predictions were measured, if that was by the statistic `hits`."""

    is_right: Mask
    """For each stratum, which prediction is the right one."""
    ratio: float
    """The deviation of that statistic's noise, over that of the sizes' noise."""

    def of(self, strata: slice | Ints) -> "HitsNoise":
        return HitsNoise(self.is_right[strata], self.ratio)


@dataclass(frozen=True, eq=False)
class NoisyHistogram(Histogram):
    """A released centred histogram, completed with released stratum sizes."""

    is_sample: ClassVar[bool] = False
    centred_sigma: float
    size_sigma: float
    fit: float = 0.0
    """How closely the model was fitted to these very records, as `optimism.fit_of` gives it."""
    merges: Floats | float = 1.0
    """How many released strata each of these stands for, if they were `merged`."""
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
        mass = _centre(centred) + sizes[:, None] / centred.shape[1]
        return cls(mass, centred_sigma, size_sigma, fit)

    def with_hits(self, released: Floats, noise: HitsNoise) -> "NoisyHistogram":
        """Take the right predictions from a release of `hits`, which has less noise.

        The wrong ones all move alike, so that each stratum keeps its size.

        Args:
            released: For each stratum, half of its right predictions less its wrong ones.
            noise: What is known of that release.
        """
        gained = released + self.mass.sum(axis=1) / 2 - self.mass[noise.is_right]
        shares = np.where(noise.is_right, 1, -1 / (self.mass.shape[1] - 1))
        return replace(self, mass=self.mass + gained[:, None] * shares, hits=noise)

    def within(self, span: slice) -> "NoisyHistogram":
        return replace(self, mass=self.mass[span], hits=self.hits and self.hits.of(span))

    def merged(self, chosen: Mask) -> "NoisyHistogram":
        both = np.array([chosen, ~chosen], np.float64)
        # For one label's rates, any other label's right prediction is as good as the next.
        hits = self.hits and self.hits.of(both.argmax(axis=1))
        merges = both.sum(axis=1, keepdims=True)
        return replace(self, mass=both @ self.mass, merges=merges, hits=hits)

    def of_population(self, reads_label: bool) -> "Histogram":
        return NoisySample(self.mass, self, widening_for(self.fit, reads_label))

    def errors(self, tables: Floats) -> Floats:
        tables = tables * np.sqrt(self.merges)
        if self.hits:
            return self._errors_with_hits(tables, self.hits)
        centred = self.centred_sigma * _centre(tables).reshape(len(tables), -1)
        return np.hstack([centred, self.size_sigma * tables.mean(axis=-1)])

    def _errors_with_hits(self, tables: Floats, hits: HitsNoise) -> Floats:
        """The histogram itself then only tells a stratum's wrong predictions apart."""
        right = tables[:, hits.is_right]
        wrong = tables[:, ~hits.is_right].reshape(*right.shape, -1)
        centred = self.centred_sigma * _centre(wrong).reshape(len(tables), -1)
        of_hits = hits.ratio * self.size_sigma * (right - wrong.mean(axis=-1))
        return np.hstack([centred, of_hits, self.size_sigma * (right + wrong.mean(axis=-1)) / 2])

    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        top, bottom = self.errors(of), self.errors(among)
        return np.vecdot(top, top), np.vecdot(top, bottom), np.vecdot(bottom, bottom)


class CheckAside(NamedTuple):
    """What is known beforehand of a check on the people who are set aside."""

    share: float
    """The chance of being set aside."""
    centred_sigma: float
    size_sigma: float
    fit: float = 0.0
    """How closely the model may have been fitted to those people, in an earlier run."""
    hits: HitsNoise | None = None


@dataclass(frozen=True, eq=False)
class FittedHistogram(NoisyHistogram):
    """A histogram of the records that a model is fitted to, where others have been set aside.

    As a guide to new records, it has the error that the check on those others will have.
    """

    _: KW_ONLY
    aside: CheckAside

    def within(self, span: slice) -> "FittedHistogram":
        aside = self.aside._replace(hits=self.aside.hits and self.aside.hits.of(span))
        return replace(self, mass=self.mass[span], aside=aside)

    def of_population(self, reads_label: bool) -> "Histogram":
        share, centred_sigma, size_sigma, fit, hits = self.aside
        mass = share / (1 - share) * self.mass
        expected = NoisyHistogram(mass, centred_sigma, size_sigma, fit, hits=hits)
        return expected.of_population(reads_label)


@dataclass(frozen=True, eq=False)
class SampledHistogram(Histogram):
    """Exact counts of records that are a random sample of a population."""

    def within(self, span: slice) -> "SampledHistogram":
        return SampledHistogram(self.mass[span])

    def merged(self, chosen: Mask) -> "SampledHistogram":
        return SampledHistogram(np.array([chosen, ~chosen], np.float64) @ self.mass)

    def errors(self, tables: Floats) -> Floats:
        return (tables * np.sqrt(self.mass)).reshape(len(tables), -1)

    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        size = self.total(among)  # The binomial size * r * (1 - r), as in Wilson's interval.
        return np.zeros_like(size), -size / 2, -size


@dataclass(frozen=True, eq=False)
class NoisySample(Histogram):
    """A released histogram of records that are a sample of a population. The two errors add."""

    released: NoisyHistogram
    widening: float
    """The factor on the sampling error."""

    @property
    def _sample(self) -> SampledHistogram:
        return SampledHistogram(self.widening**2 * np.maximum(self.mass, 0))

    def within(self, span: slice) -> "NoisySample":
        return NoisySample(self.mass[span], self.released.within(span), self.widening)

    def merged(self, chosen: Mask) -> "NoisySample":
        released = self.released.merged(chosen)
        return NoisySample(released.mass, released, self.widening)

    def errors(self, tables: Floats) -> Floats:
        return np.hstack([self.released.errors(tables), self._sample.errors(tables)])

    def variance(self, of: Floats, among: Floats) -> tuple[Floats, Floats, Floats]:
        a, b, c = np.add(self.released.variance(of, among), self._sample.variance(of, among))
        return a, b, c


def _centre(tables: Floats) -> Floats:
    centred: Floats = tables - tables.mean(axis=-1, keepdims=True)
    return centred
