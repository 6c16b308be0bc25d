"""How many records training takes a weighted count to stand for.

The number decides how far a rare category is damped, when a shape function may bend, and how far
inside a bound on new records training aims. With noise, it is the effective number of records, so
scaling all the weights and their `max` alike changes nothing. Without noise, a weight counts as
that many repeats of its row, as in scikit-learn. Intervals always use the effective number.
"""

import numpy as np

from flower_raco.analysis import Stateful, Sums, saved
from flower_raco.constraints.weighting import Weighting
from flower_raco.core.base.arrays import Arrays
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.spec.weight import Weight

_MIN_HEADROOM = 0.1
"""The least share of its usual clipping norm that a weighted run without noise keeps.

That norm still clips next to nothing.
"""
_MIN_MEAN_WEIGHT = 0.001
"""Below this mean scaled weight, a run without noise would lose its gradients to rounding."""


class RecordCounts(Stateful):
    """What the preliminary statistics show of the records' weights.

    Args:
        plan: The run's plan.
    """

    headroom = 1.0
    """The factor on the clipping norm of a run without noise, once `observe` has been called.

    Small weights shrink each gradient towards the sites' fixed-point unit, and a lower norm makes
    up for that.
    """
    sums: Arrays = saved("sums")
    """The arrays of the strata's `Weighting`, by name. It is empty without `data.weight`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.sums = plan, {}

    def observe(self, release: Release, sums: Sums) -> None:
        """Keep each stratum's sums over the weights, if the job has weights.

        Args:
            release: The release of the preliminary statistics.
            sums: Its noisy sums.

        Raises:
            UserError: If a run without noise has weights so far below their `max` that rounding
                would spoil the model.
        """
        plan = self._plan
        if not plan.data.weight:
            return
        if plan.epsilon is None:
            self._set_headroom(plan.data.weight, sums)
            repeats, ones = plan.data.weight.repeats, np.ones((plan.strata.count, 1))
            self.sums = vars(Weighting.exact(np.stack([ones, ones / repeats, ones * repeats])))
            return
        # The untrained model's predictions say nothing, so the classes are added up.
        spread = sums["weight_spread"]
        pooling = spread.shape[2] / plan.count_of(release)
        sigma = plan.sigma(release, "weight_spread") * pooling**0.5
        totals = sums["sizes"][:, None]
        self.sums = vars(Weighting.released(totals, spread.sum(axis=2, keepdims=True), sigma))

    def _set_headroom(self, weight: Weight, sums: Sums) -> None:
        """Choose `headroom` by the mean scaled weight, from exact preliminary statistics."""
        total = float(sums["sizes"].sum())
        records = total + float(sums["weight_spread"][1].sum())
        if total < _MIN_MEAN_WEIGHT * records:
            raise UserError(
                f"the weights average {weight.max * total / records:.3g}, under a thousandth of "
                f"their max of {weight.max:g}, and would be lost to rounding; lower data.weight.max"
            )
        self.headroom = max(total / records, _MIN_HEADROOM) if records else 1.0

    @property
    def weighting(self) -> Weighting | None:
        """The weighting by which training judges sampling errors, or None without weights."""
        return Weighting(**self.sums) if self.sums else None

    @property
    def unit(self) -> float:
        """What one record adds to a weighted count. It is 1 without weights."""
        return self.weighting.unit if self.weighting else 1.0
