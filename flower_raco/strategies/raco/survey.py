"""What the server makes of the survey's noisy feature moments."""

import math
from functools import cached_property

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats

_LEAST_FLOOR = 1e-3
"""The least floor. One-hot columns are collinear, so even exact moments need one."""
_FEW_COLUMNS = 15
"""The number of columns up to which a wide table takes whole steps."""
_FEW_CLASSES, _FEW_UNDER_CONSTRAINTS = 3, 10
"""Up to so many classes take the plain steps. Harder clipping dulls prices, so it begins later."""
_MOST_BOLDNESS = 4.0
"""More gained nothing, on 77 classes."""
_LONGER = 1.5
"""The power of the boldness by which steps grow. A clipped record's pull so grows by its root."""


class Geometry(Stateful):
    """The space in which gradients are clipped and steps are taken.

    This base class is the parameters' own space, which a network uses.
    """

    basis: Floats | None = None
    row_norm = 1.0
    """The root mean square norm of a row in this space."""
    boldness = 1.0
    """What the clipping norm is divided by, for steps that are longer by more: `boldness_for`."""

    def folded_back(self, direction: Floats) -> Floats:
        """The change of the parameters that an optimizer's direction in this space stands for."""
        return direction


class Wide(Geometry):
    """The features' own space. Steps shrink with the number of columns, which all move a logit."""

    def __init__(self, radius: float) -> None:
        self.row_norm = radius / 2
        self._pace = math.pow(min(_FEW_COLUMNS / radius**2, 1), 0.75)

    def folded_back(self, direction: Floats) -> Floats:
        return self._pace * direction


class Whitening(Geometry):
    """The space in which the features' second moments are about the identity."""

    basis: Floats = saved("basis")
    mean: Floats = saved("mean")
    """The mean row, before it is whitened."""
    row_norm: float = saved("row_norm", 1.0)
    boldness: float = saved("boldness", 1.0)

    def __init__(self, outputs: int, width: int, boldness: float = 1.0) -> None:
        self.basis, self.mean = np.eye(width), np.eye(1, width, width - 1)[0]
        self._outputs, self.boldness = outputs, boldness

    @property
    def pace(self) -> float:
        """The factor on a step. A gap between two logits moves twice as far as one logit does."""
        return math.pow(self.boldness, _LONGER) / min(self._outputs, 2)

    def folded_back(self, direction: Floats) -> Floats:
        return self.pace * direction @ self.basis.T

    def whitened(self, parameters: Floats) -> Floats:
        """The parameters that give the same logits from whitened rows."""
        return parameters @ self._inverse

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(self.basis.T).astype(np.float64)

    def fit(self, moments: Floats, sigma: float) -> None:
        """Find the whitening basis from the noisy mean of x xT, whose entries have noise `sigma`.

        Directions whose variance is below the `floor_of` the noise are stretched no further. The
        basis is the symmetric root, which rounding cannot flip.
        """
        moments = (moments + moments.T) / 2
        values, vectors = np.linalg.eigh(moments)
        values, floor = np.maximum(values, 0), floor_of(sigma, len(moments))
        self.basis = (vectors / np.sqrt(values + floor)) @ vectors.T
        self.row_norm = math.sqrt(max((values / (values + floor)).sum(), 1))
        self.mean = np.append(moments[-1, :-1].clip(-1, 1), 1)  # The last feature is a constant 1.


def boldness_for(classes: int, constrained: bool) -> float:
    """How much harder to clip, and so how much further to step, than with few classes.

    Each of many classes is unlikely, so the loss is flat and the model has far to go. Long steps
    then leave most gradients far below the usual clipping norm, whose noise would drown them.
    """
    few = _FEW_UNDER_CONSTRAINTS if constrained else _FEW_CLASSES
    return min(math.sqrt(max(classes / few, 1)), _MOST_BOLDNESS)


def floor_of(sigma: float, width: int) -> float:
    """The largest eigenvalue of the noise in mean moments whose entries have noise `sigma`."""
    return max(sigma * math.sqrt(2 * width), _LEAST_FLOOR)
