"""The default RaCO-DP for a `pairs` model, which gains its interactions in the middle of training.

The run takes as many steps as an additive model's, and the further sums travel with some of them:

1. The first steps train the additive model.
2. The next ones also release the residuals by pairs of the strongest columns.
3. The contrasts that stand out become features, and one step releases their second moments.
4. The remaining steps train all the features together.

A model that has interactions already, from a warm start or a sweep's earlier point, keeps them and
its groups, and gains more only while it has room.
"""

import numpy as np

from flower_raco.analysis import Sums, saved
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.models.pairs import joined_parameters, split_parameters
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.interactions import CONSTANT_SHARE
from flower_raco.strategies.raco.few_rounds import FewRoundRaCO
from flower_raco.strategies.raco.geometry import WhitenedGeometry
from flower_raco.strategies.raco.interaction_search import (
    FACTOR_SCALE,
    Evidence,
    picked_columns,
    with_found,
)
from flower_raco.strategies.raco.whitening import WhiteningEstimate, largest_noise

_SEARCHED = "picked_sizes", "pair_residuals"
"""The statistics in which interactions are sought."""
_UNIT = FACTOR_SCALE**-2
"""The standard deviation of an interaction of two independent columns, as a site computes it."""
_LENGTH = 0.85
"""The standard deviation of a whitened interaction.

It is below 1 because the interactions overlap with the other features, which are whitened apart.
"""
_SQUARED_NORM = 3.0
"""The limit on a row's mean square over the interactions, in `_UNIT`s, for their moments."""
_FLOOR = 1.0
"""The least variance that whitening assumes, as a multiple of the noise's largest eigenvalue."""
_MIN_FLOOR = 0.05
"""The same without noise. Interactions overlap, and what sets two apart is mostly chance."""
_RARE_VALUE = 3.0
"""How many standard deviations from its mean an interaction lies in a rare row."""


class PairsRaCO(FewRoundRaCO):
    """The default RaCO-DP, which also chooses the interactions of a `pairs` model.

    Its optimizer holds only the coefficients. `model` and the broadcasts add the interactions.
    """

    geometry: WhitenedGeometry
    choice: Floats = saved("choice")
    """The model's interactions, as `Interactions.flat`."""
    gathered: Arrays = saved("gathered")
    """The total of each of the `_SEARCHED` statistics, over the steps since the last search."""
    gathered_steps: int = saved("gathered_steps", 0)
    """The number of those steps."""
    is_whitened: Floats = saved("is_whitened")
    """For each interaction, 1 if its moments are known so that it can be trained, or else 0."""

    def prepare(self, initial: Floats) -> None:
        coefficients, interactions = split_parameters(self.plan.data, initial)
        super().prepare(coefficients)
        self.choice, self.is_whitened = interactions.flat, np.zeros(len(interactions.pairs))
        self.gathered = {}

    @property
    def interactions(self) -> Interactions:
        """The interactions that the model has now."""
        return Interactions.from_flat(self.plan.data, self.choice)

    @property
    def model(self) -> Floats:
        return joined_parameters(super().model, self.interactions)

    def explanation(self) -> Arrays:
        return super().explanation() | {"interactions": self.choice}

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.PRELIMINARY:
            return Broadcast()
        statistics = self.plan.spans(release)
        if "pair_residuals" in statistics and not (
            self.gathered or self.interactions.is_used.any()
        ):
            self._pick_columns(release)
        if "interaction_moments" in statistics and self.gathered:
            self._search()
        broadcast = super().broadcast(release)
        return broadcast.replace(
            parameters=joined_parameters(broadcast.parameters, self.interactions),
            residual_norm=self._residual_norm if "pair_residuals" in statistics else None,
            interaction_norm=self._interaction_norm
            if "interaction_moments" in statistics
            else None,
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if "slopes" in sums:
            sums = {**sums, "slopes": sums["slopes"] * self._is_trained}
        super().update(release, sums, round_number)
        if release.role is Role.PRELIMINARY:
            self._whiten(np.zeros(len(self.is_whitened)), np.eye(len(self.is_whitened)), floor=1.0)
        if "pair_residuals" in sums:
            self.gathered = {name: self.gathered.get(name, 0) + sums[name] for name in _SEARCHED}
            self.gathered_steps += 1
        if "interaction_moments" in sums and self.interactions.is_used.any():
            self._adopt_moments(release, sums["interaction_moments"])

    def _shrink_bends(self, direction: Floats, noise: float) -> Floats:
        return super()._shrink_bends(direction * self._is_trained, noise)

    @property
    def _is_trained(self) -> Floats:
        """For each feature, 0 if it is an interaction that cannot be trained yet, or else 1."""
        is_trained = np.ones(self.plan.data.width)
        is_trained[self.plan.data.interaction_slots] = self.is_whitened
        return is_trained

    @property
    def _residual_norm(self) -> float:
        """The norm at which a typical row's gradient is clipped, in terms of its residual."""
        return min(self.clipper.norm / self.geometry.row_norm, 1.0) * self._clip_scale

    @property
    def _interaction_norm(self) -> float:
        """The norm to which a row's interactions are clipped for their moments."""
        return float(_UNIT * np.sqrt(_SQUARED_NORM * max(self.interactions.is_used.sum(), 1)))

    def _pick_columns(self, release: Release) -> None:
        """Choose the columns and the groups that the steps of `release` are to sum over."""
        plan, mean = self.plan, self.geometry.mean
        sigma = plan.sigma(release, "pair_residuals") / plan.count_of(release) ** 0.5
        noise = sigma / (release.sample_rate * self.total)
        self.choice = picked_columns(
            plan.data, self.interactions, self.parameters, mean, noise
        ).flat

    def _search(self) -> None:
        """Add the interactions that the tables of residuals show, and clear the tables."""
        plan = self.plan
        release = next(r for r, _ in plan.releases if "pair_residuals" in plan.spans(r))
        passes = self.gathered_steps * release.sample_rate
        sizes, tables = (self.gathered[name] / passes for name in _SEARCHED)
        of_sizes, of_tables = (
            plan.sigma(release, name) * self.gathered_steps**0.5 / passes for name in _SEARCHED
        )
        evidence = Evidence(sizes, of_sizes, tables, of_tables, self.total * self.counts.unit)
        self.choice = with_found(plan.data, self.interactions, evidence).flat
        self.gathered, self.gathered_steps = {}, 0

    def _adopt_moments(self, release: Release, sums: Floats) -> None:
        """Whiten the interactions by their noisy moments, and begin to train them."""
        is_used, count = self.interactions.is_used, self.total * release.sample_rate
        stretch = self._interaction_norm / _UNIT / np.sqrt(1 - CONSTANT_SHARE)
        sums = (sums + sums.T) / 2 / count
        mean = is_used * sums[-1, :-1] * stretch / np.sqrt(CONSTANT_SHARE)
        covariance = np.outer(is_used, is_used) * sums[:-1, :-1] * stretch**2 - np.outer(mean, mean)
        sigma = self.plan.sigma(release, "interaction_moments") * stretch**2 / count
        floor = max(_FLOOR * largest_noise(sigma, is_used.sum()), _MIN_FLOOR)
        before = self.geometry.row_norm
        self._whiten(mean, covariance, floor)
        if self.settings.clip is None:
            self.clipper.norm *= self.geometry.row_norm / before
        # The momentum so far is noise, or belongs to the interactions' former whitening.
        if self.settings.momentum:
            self.optimizer.velocity[:, self.plan.data.interaction_slots] = 0
        self.is_whitened = is_used.astype(np.float64)

    def _whiten(self, mean: Floats, covariance: Floats, floor: float) -> None:
        """Replace the interactions' part of the geometry, given their moments in `_UNIT`s."""
        is_used = self.interactions.is_used
        values, vectors = np.linalg.eigh(covariance * np.outer(is_used, is_used))
        kept, shown = np.maximum(values, floor), values.clip(min=0)
        own = WhiteningEstimate(
            matrix=_LENGTH / _UNIT * (vectors / np.sqrt(kept)) @ vectors.T,
            covariance=_LENGTH**2 * (vectors * shown / kept) @ vectors.T,
            rare_values=np.full(len(values), _RARE_VALUE),
            floor=floor,
            directions=float((shown / kept).sum()),
        )
        before = self.geometry.covariance.diagonal()[self.plan.data.interaction_slots].sum()
        self.geometry.directions -= before / _LENGTH**2
        self.geometry.adopt_block(self.plan.data.interaction_slots, own, _UNIT * mean)
