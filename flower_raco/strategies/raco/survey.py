"""What the server makes of the survey's noisy feature moments."""

import math

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats

_LEAST_FLOOR = 1e-3
_USUAL_SPREAD = 2.0
_FEW_COLUMNS = 15


class Geometry(Stateful):
    """The space in which gradients are clipped and steps are taken.

    This base class is the parameters' own space, which a network uses.
    """

    basis: Floats | None = None
    floor = _LEAST_FLOOR
    row_norm = 1.0
    """The root mean square norm of a row in this space."""

    def folded_back(self, direction: Floats) -> Floats:
        return direction

    def spread(self, parameters: Floats) -> float:
        """The standard deviation, over records, of the gap between two classes' logits."""
        return _USUAL_SPREAD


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
    covariance: Floats = saved("covariance")
    floor: float = saved("floor", _LEAST_FLOOR)
    row_norm: float = saved("row_norm", 1.0)

    def __init__(self, width: int) -> None:
        self.basis = np.eye(width)
        self.covariance = np.eye(width)

    def folded_back(self, direction: Floats) -> Floats:
        # With a logit for each class, the gap between two of them moves twice as fast.
        return direction @ self.basis.T / min(len(direction), 2)

    def fit(self, moments: Floats, sigma: float) -> None:
        """Find the whitening basis from the noisy mean of x xT, whose entries have noise `sigma`.

        Directions whose variance is below the noise's own largest eigenvalue, the floor, are
        stretched no further. The basis is the symmetric root, which rounding cannot flip.
        """
        moments = (moments + moments.T) / 2
        values, vectors = np.linalg.eigh(moments)
        values = np.maximum(values, 0)
        floor = self.floor = max(sigma * math.sqrt(2 * len(moments)), _LEAST_FLOOR)
        self.basis = (vectors / np.sqrt(values + floor)) @ vectors.T
        self.row_norm = math.sqrt(max((values / (values + floor)).sum(), 1))
        mean = moments[-1]  # The last feature is a constant 1.
        self.covariance = moments - np.outer(mean, mean) / max(mean[-1], 0.5)

    def spread(self, parameters: Floats) -> float:
        outputs = len(parameters)
        if outputs > 1:
            parameters = (parameters - parameters.mean(axis=0)) * math.sqrt(
                2 * outputs / (outputs - 1)
            )
        return math.sqrt(max(np.vecdot(parameters @ self.covariance, parameters).mean(), 0))
