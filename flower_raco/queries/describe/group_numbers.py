"""Each group's mean, standard deviation and quartiles of one column, with the noise in each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import ndtri

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.statistics.by_group import GroupMoments
from flower_raco.queries.columns import CLEAR_SIGMAS
from flower_raco.queries.describe.group_bins import Binning
from flower_raco.queries.describe.group_counts import Distribution, Estimates, Noisy, Z

QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
"""The level of each quartile, by its name in the results."""
_ERRORS = ndtri((np.arange(40) + 0.5) / 40)
"""Evenly likely values of a standard normal error, over which a quartile's error is averaged."""
_INTERPOLATION_ERROR = 0.06
"""The error of interpolating within a bin, as a share of the bin's cells.

It grows where a group's share of the bin is unlike that of all the records, whose spread is used.
"""
_MOST_IN_ONE_BIN = 0.8
"""If one even bin holds a larger share of the cells, the job's bounds are far too wide."""
_MAX_MEAN_NOISE = 1 / 6
"""A mean is unknown if its noise exceeds this share of half the distance between the limits."""
_MAX_CLAMPED = 0.25
"""A group's mean is unknown if clearly more of its values than this lie beyond the limits."""
_MAX_LEVEL_NOISE = 1 / 8
"""A quartile is unknown beyond this noise in its level, as it could then be the next quartile."""
_ROUNDING = 1e-5
"""A variance of values from -1 to 1 with less noise than this counts as exact, even if it is 0."""


@dataclass(frozen=True, eq=False)
class GroupedNumber:
    """One numeric or date column's noisy sums. The first axis is as in `GroupedCounts.names`.

    Attributes:
        binning: The limits and the bin edges that the sites were sent.
        is_integer: Whether the column holds only integers.
        filled: Each group's number of cells that are neither empty nor a special value.
        padded_bins: Each group's histogram, including the bins of the padding.
        moments: Each group's two sums of `GroupMoments`.
    """

    binning: Binning
    is_integer: bool
    filled: Noisy
    padded_bins: Noisy
    moments: Noisy

    @cached_property
    def histogram(self) -> Distribution:
        """How each group's filled cells divide among the bins."""
        return Distribution(self.padded_bins.part(slice(len(self.binning.edges) + 1)), self.filled)

    @cached_property
    def is_located(self) -> bool:
        """Whether the limits suit the values. If not, the bounds were too wide to find them."""
        fullest = self.histogram.shares.values[0].max()
        return self.binning.overall is not None or bool(fullest <= _MOST_IN_ONE_BIN)

    @property
    def means(self) -> Estimates:
        """Each group's mean of the values, after they are clamped to the limits."""
        (mean, _), (variance, _) = self._averages
        noise = np.sqrt(variance + mean.clip(-1, 1) ** 2 * self._divisor_variance)
        limits, half = self.binning.limits, np.ptp(self.binning.limits) / 2
        found = Estimates.normal(limits.mean() + half * mean, half * noise, *limits)
        is_cut_off = self.clamped.low > _MAX_CLAMPED if self.clamped else np.False_
        return found.where(self.is_located & (noise <= _MAX_MEAN_NOISE) & ~is_cut_off)

    @property
    def deviations(self) -> Estimates:
        """Each group's standard deviation of the clamped values, with the divisor n - 1."""
        (mean, second), (of_mean, of_second) = self._averages
        mean = mean.clip(-1, 1)
        # Noise in the mean adds to its square, on average, as much as its variance.
        variance = ((second + 1) / 2 - mean**2 + of_mean).clip(0, 1).round(8)
        slope = second / 2 - 2 * mean**2
        noise = np.sqrt(of_second / 4 + 4 * mean**2 * of_mean + slope**2 * self._divisor_variance)
        people = np.where(self.filled.values > 1.5, self.filled.values, np.nan)
        scale = np.ptp(self.binning.limits) / 2 * np.sqrt(people / (people - 1))
        value, low, high = (scale * np.sqrt((variance + z * noise).clip(0, 1)) for z in (0, -Z, Z))
        # Judging a variance by its own estimate would keep those that the noise made too large.
        expected = self.binning.overall_variance
        is_large = (variance if expected is None else expected) > CLEAR_SIGMAS * noise
        is_clear = (is_large & (variance > noise)) | (noise < _ROUNDING)
        found = Estimates(value, (high - low) / (2 * Z), low, high)
        return found.where(np.isfinite(self.means.values) & is_clear)

    @property
    def clamped(self) -> Estimates | None:
        """Each group's share of values beyond the limits, or None if those are the job's bounds."""
        return self._outer_share(np.array(self.binning.is_inside_bounds))

    @property
    def at_bounds(self) -> Estimates | None:
        """Each group's share of values at or beyond the limits that are also the job's bounds."""
        return self._outer_share(~np.array(self.binning.is_inside_bounds))

    def _outer_share(self, sides: Mask) -> Estimates | None:
        """Return each group's share in the first bin, the last or both, or None for neither."""
        bins = np.array([0, -1])[sides]
        shares, variances = (each[:, bins].sum(1) for each in self.histogram.shares)
        return Estimates.normal(shares, np.sqrt(variances), 0, 1) if sides.any() else None

    @property
    def quartiles(self) -> Estimates:
        """Each group's quartiles, as (groups, `QUARTILES`)."""
        groups, levels = range(len(self.filled.values)), QUARTILES.values()
        found = [[self._quantile(group, level) for level in levels] for group in groups]
        return Estimates(*np.moveaxis(np.array(found), -1, 0))

    @cached_property
    def _averages(self) -> Noisy:
        """Each group's means of t and of 2 t^2 - 1, with the variance from the sums' own noise."""
        divisors = np.outer(GroupMoments.factors, self.filled.divisors)
        return Noisy(self.moments.values.T / divisors, self.moments.variances.T / divisors**2)

    @property
    def _divisor_variance(self) -> Floats:
        """The variance of the relative error in each group's number of filled cells."""
        return self.filled.variances / self.filled.divisors**2

    def _quantile(self, group: int, level: float) -> tuple[float, ...]:
        """Return a group's quantile, its noise and the ends of its interval, or NaN for each.

        The noise in the share of cells below a value is turned into the column's units by reading
        the histogram at other levels. It also allows for the error of interpolating in a bin.
        """
        shares, unknown = self.histogram.shares.values[group], (np.nan,) * 4
        if not self.is_located or np.isnan(shares).any():
            return unknown
        count = len(shares)
        inner = isotonic_regression(shares.cumsum()[:-1]).x
        below = np.concatenate([[0], inner, [1]]).clip(0, 1)

        def position_at(levels: Floats) -> Floats:
            return np.asarray(np.interp(levels, below, np.arange(count + 1)))

        position = float(position_at(np.array(level)))
        own = int(position)
        portion, people = position / count, self.filled.values[group]
        bins_below = (position - np.arange(count)).clip(0, 1)
        of_bins = self.histogram.released.variances[group] @ (bins_below - portion) ** 2
        of_total = self.filled.variances[group] * (portion - level) ** 2
        noise = np.sqrt(of_bins + of_total) / people
        is_beyond = dict(zip((0, count - 1), self.binning.is_inside_bounds, strict=True))
        if noise > _MAX_LEVEL_NOISE or is_beyond.get(own):
            return unknown
        bins, within = np.divmod(position_at(level + noise * _ERRORS)[:, None], 1)
        share = below[own + 1] - below[own]
        mismatch = min(abs(np.log(share / self.binning.overall_shares[own])), 2)
        error = np.hypot(_INTERPOLATION_ERROR * (1 + mismatch), 0.5 / np.sqrt(share * people))
        within = within + error * _ERRORS * 2 * np.sqrt(within - within**2)
        values = self.binning.values_at(np.append(position, bins + within.clip(0.01, 0.99)))
        values = values.round() if self.is_integer else values
        value, (low, high) = values[0], np.quantile(values, [0.025, 0.975])
        return value, np.sqrt(np.mean((values - value) ** 2)), min(low, value), max(high, value)
