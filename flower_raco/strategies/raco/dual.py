"""The default variant's dual update, which has about fifty rounds to find the multipliers.

Plain ascent needs a rate for each constraint and table. This uses Newton's method instead: it
forecasts where the rates will settle under the present prices, and moves all the multipliers
together to where the forecast meets every aim.
"""

from collections.abc import Sequence

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats
from flower_raco.constraints import resolution
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.privacy.budget import noise_of
from flower_raco.privacy.plan import Plan, Role
from flower_raco.strategies.base import released_total
from flower_raco.strategies.raco.gains import Gains
from flower_raco.strategies.raco.lagrangian import Linearised, line_count
from flower_raco.strategies.raco.response import Response
from flower_raco.strategies.raco.tracker import WARM_UP, Tracker

STEP = 0.28
"""The most that an update moves a line's prices, as a share of the loss that they add to."""
CAP = 30.0
"""The highest price, averaged over a group. Bounds that conflict stop here."""
NOISY_CAP = 0.15
"""A second cap on a line's price, once divided by the noise in the line's measurement.

It keeps noise from flipping a whole small group.
"""
_MOST_LINES = 200
_RIDGE = 0.05


class Dual(Stateful):
    """The constraints' multipliers and the prices that follow, updated from noisy histograms.

    Each multiplier is scaled to be the highest price that its line puts on any stratum.
    """

    sizes: Floats = saved("sizes")
    total: float = saved("total", 1.0)
    tracker: Tracker = saved("tracker")
    gains: Gains = saved("gains")
    multipliers: Floats = saved("multipliers")
    prices: Floats = saved("prices")
    unfelt: Floats = saved("unfelt")
    """The changes of price whose effect on the rates is still to come."""

    def __init__(self, plan: Plan, constraints: Sequence[Rows]) -> None:
        self.plan, self.constraints = plan, constraints
        self.check_noise = noise_of(plan)
        shape, lines = plan.strata.shape, line_count(constraints)
        self.sizes = np.ones(shape[0])
        self.tracker = Tracker(shape)
        self.gains = Gains(lines)
        self.multipliers = np.zeros(lines)
        self.prices = np.zeros(shape)
        self.unfelt = np.zeros(shape)

    def start(self, sizes: Floats) -> None:
        self.total = released_total(self.plan, sizes)
        self.sizes = np.maximum(sizes, max(0.01 * self.check_noise[1], 1e-3))

    @property
    def mass(self) -> Floats:
        return self._mass(self.tracker.rates)

    @property
    def loss_scale(self) -> float:
        """How much the prices enlarge a typical gradient. Clipping must not take that away."""
        growth = (1 + np.ptp(self.prices, axis=1) / 4) ** 2 - 1
        return float(np.sqrt(1 + self.sizes @ growth / self.total))

    def update(self, histogram: Floats, pooled: int, step: int, response: Response) -> None:
        """Take in the mean of `pooled` centred histograms, and set the next prices."""
        release, classes = self.plan.release(Role.STEP), histogram.shape[1]
        sample_rate = release.sample_rate
        sigma = self.plan.sigma(release, "histogram") / sample_rate / pooled**0.5
        seen = NoisyHistogram.released(histogram / sample_rate, self.sizes, sigma, 0.0)
        sampling = (1 / sample_rate - 1) / (4 * pooled * self.sizes)
        variance = (sigma / self.sizes) ** 2 * (1 - 1 / classes) + sampling + 1e-12

        self.tracker.expect(response.to(response.lags * self.unfelt), response.density, step)
        self.unfelt = (1 - response.lags) * self.unfelt
        self.tracker.observe(seen.mass / self.sizes[:, None], variance, step)
        if self.constraints and step >= WARM_UP:
            self._ascend(seen, response)

    def _ascend(self, seen: NoisyHistogram, response: Response) -> None:
        settled = self._mass(self.tracker.rates + response.to(self.unfelt))
        check = NoisyHistogram(settled, *self.check_noise)
        aims = [resolution.aims(rows, check) for rows in self.constraints]
        linear = Linearised(self.constraints, settled, aims, max(self.check_noise[1], 1.0))
        leeway = np.concatenate([self._leeway(rows) for rows in self.constraints])
        urgency = np.where(self.multipliers > 0, np.inf, np.where(leeway > 0, linear.excess, 0))
        lines = np.argsort(-urgency, kind="stable")[: min((urgency > 0).sum(), _MOST_LINES)]
        measured, noise = linear.measure(seen)
        gains = self.gains.adapt(measured, noise, lines)[lines]
        if not len(lines):
            return

        slopes = linear.slopes(lines)
        steepest = np.maximum(np.abs(slopes).max(axis=(1, 2)), 1e-30)
        shapes = slopes / steepest[:, None, None]
        effects = -np.tensordot(shapes, self.sizes[:, None] * response.to(shapes), ([1, 2], [1, 2]))
        caps = leeway[lines] * np.minimum(CAP, NOISY_CAP * gains / np.maximum(noise[lines], 1e-9))
        low, high = self._limits(shapes, self.multipliers[lines], caps)
        moves = _newton(effects, linear.excess[lines] / steepest, low / gains, high / gains)

        moved = self.multipliers[lines] + gains * moves
        self.multipliers[lines] = np.where(moved > 1e-9, moved, 0)
        self.prices = np.tensordot(self.multipliers[lines], shapes, 1)
        self.unfelt = self.unfelt + np.tensordot(moves, shapes, 1)

    def _limits(self, shapes: Floats, multipliers: Floats, caps: Floats) -> tuple[Floats, Floats]:
        """How far down and up each multiplier may move. Lines on one stratum share its cap."""
        flat, prices = shapes.reshape(len(shapes), -1), self.prices.ravel()
        footprint = np.repeat(self.sizes, shapes.shape[-1]) * flat**2 + 1e-30
        step = STEP * (1 + footprint @ np.abs(prices) / footprint.sum(axis=1))
        peak = np.abs(flat).argmax(axis=1)
        paid = np.maximum(prices[peak] * flat[np.arange(len(flat)), peak], multipliers)
        low = np.maximum(-multipliers, -step)
        return low, np.clip(caps - paid, low, step)

    def _leeway(self, rows: Rows) -> Floats:
        """How far a line's price may pass the cap, as it falls on only a part of its group.

        A line with a group that may well be empty gets no price at all.
        """
        sizes, classes = self.sizes[rows.partition.span], len(rows.partition.classes)
        strata = rows.among.any(axis=2)
        counted = strata @ sizes
        doubtful = counted <= 2 * self.check_noise[1] * np.sqrt(strata.sum(axis=1)) + 0.5
        groups = strata.reshape(len(rows.rates), -1, classes).any(axis=2)
        concentration = groups @ sizes.reshape(-1, classes).sum(axis=1) / np.maximum(counted, 1e-3)
        leeway = (rows.uses * concentration).max(axis=1)
        return np.where((rows.uses & doubtful).any(axis=1), 0.0, leeway)

    def _mass(self, rates: Floats) -> Floats:
        return self.sizes[:, None] * np.clip(rates, 0, 1)


def _newton(effects: Floats, excess: Floats, low: Floats, high: Floats) -> Floats:
    """The moves within their limits that best cancel the excess, by coordinate descent."""
    effects = (effects + effects.T) / 2 + np.diag(_RIDGE * np.abs(np.diag(effects)) + 1e-12)
    moves = np.zeros(len(excess))
    for _ in range(12):
        for line, row in enumerate(effects):
            best = moves[line] + (excess[line] - row @ moves) / row[line]
            moves[line] = min(max(best, low[line]), high[line])
    return moves
