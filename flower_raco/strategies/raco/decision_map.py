"""How the predictions of a model that decides by costs respond to a change of its logits.

The controllers take each logit to win records for its own class. With costs for three or more
classes, that is true of the decision logits (see `core/gradients/decisions.py`), and not of the
logits: a higher probability of one class can move a record between two others. So the coordinator
fits an affine map from the logits to the decision logits, where it matters: near the boundaries.
It fits the map to synthetic rows, and needs no further release.
"""

from typing import NamedTuple, Self

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.gradients import decisions, loss

_DRAWS = 1000
"""The number of synthetic rows."""
_RIDGE = 1e-3
"""The weight of the identity map for each row, which settles a class that is near no boundary."""


class DecisionMap(NamedTuple):
    """An affine map that approximates the decision logits as `matrix @ logits + constant`."""

    matrix: Floats | None = None
    """The change in each decision logit (row) for a unit rise in each logit (column).

    It is None if the logits are the decision logits.
    """
    constant: Floats | float = 0.0
    """The decision logits where all the logits are 0."""

    @classmethod
    def fitted(
        cls, weights: Floats, covariance: Floats, costs: decisions.CostMatrix, temperature: float
    ) -> Self:
        """Return the map that best fits the gaps between the classes that compete for each row.

        Args:
            weights: A linear model's parameters in the whitened space, with the constant's last.
            covariance: The whitened rows' covariance. The rows are taken to be normal.
            costs: The job's costs, if any.
            temperature: The factor on the decision logits in the softmax that smooths the rates.
        """
        if not decisions.decides_by_costs(costs):
            return cls()
        normal, spread = np.random.default_rng(0).multivariate_normal, weights @ covariance
        logits = normal(weights[:, -1], spread @ weights.T, _DRAWS, "ignore", method="eigh").T
        decided, identity = decisions.decision_logits(logits, costs), np.eye(len(logits))
        softmax = loss.tempered_softmax(decided, temperature)
        # For each class, the gradient of its smoothed prediction at the decision logits.
        slopes = softmax[:, None] * (identity[:, :, None] - softmax)
        at_logits = np.array([decisions.gradients_at_logits(s, logits, costs) for s in slopes])
        overlaps = slopes.mean(axis=2) + _RIDGE * identity
        matrix = np.linalg.solve(overlaps, at_logits.mean(axis=2) + _RIDGE * identity)
        left = np.einsum("klr,lr->k", slopes, decided - matrix @ logits) / _DRAWS
        return cls(matrix, np.linalg.solve(overlaps, left))

    def forward(self, moves: Floats) -> Floats:
        """Return the change in the decision logits' parameters, for a change in the logits'.

        Args:
            moves: Changes in the parameters, as (..., logits, features).
        """
        return moves if self.matrix is None else self.matrix @ moves

    def backward(self, gradients: Floats) -> Floats:
        """Return gradients at the logits' parameters, from gradients at the decision logits'.

        Args:
            gradients: The gradients, as (..., logits, features).
        """
        return gradients if self.matrix is None else self.matrix.T @ gradients

    def parameters(self, weights: Floats) -> Floats:
        """Return the parameters of the linear model whose logits are the mapped ones.

        Args:
            weights: A linear model's parameters in the whitened space, with the constant's last.
        """
        mapped = self.forward(weights).copy()
        mapped[:, -1] += self.constant
        return mapped
