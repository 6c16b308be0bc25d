"""Moves a linear model towards one site's own records, as far as they bear that out.

This is ridge regression on top of the shared model's outputs. It reads records exactly, for their
holder, and is outside the guarantee.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.records.rows import CompactRows

SPREADS = 0.0, 0.03, 0.1, 0.3, 1.0
"""The deviations by which a site's weights may be expected to differ from the shared ones.

Cross-validation picks one. The first keeps the shared model as it is.
"""
BIAS_SPREAD = 5.0
"""How many times further the bias may move. Sites differ most in how common an outcome is."""
FOLDS = 5

Loss = Callable[[Floats, Ints], tuple[float, Floats]]
"""From a change in the outputs of some rows, as (rows, outputs), to their loss and its gradient."""


def cross_entropy(logits: Floats, labels: Ints) -> Loss:
    """The loss of a change to logits, as (rows, outputs). A lone one is of the second class."""
    classes = max(logits.shape[1], 2)

    def loss(change: Floats, rows: Ints) -> tuple[float, Floats]:
        moved = np.pad(logits[rows] + change, ((0, 0), (classes - logits.shape[1], 0)))
        logs, is_label = log_softmax(moved, axis=1), np.eye(classes)[labels[rows]]
        return -float((logs * is_label).sum()), (np.exp(logs) - is_label)[:, -logits.shape[1] :]

    return loss


def squared_error(residuals: Floats) -> Loss:
    """The loss of a change to predictions whose errors, as (rows, 1), have a variance of 1."""

    def loss(change: Floats, rows: Ints) -> tuple[float, Floats]:
        errors = change - residuals[rows]
        return float((errors**2).sum() / 2), errors

    return loss


def sparse_features(rows: CompactRows) -> sparse.csr_array:
    """The rows' features as a matrix, of (rows, features)."""
    values = np.hstack([rows.numbers, rows.all_values().T])
    places = np.hstack([np.broadcast_to(rows.numbers_at, rows.numbers.shape), rows.places.T])
    starts = np.arange(len(rows) + 1) * values.shape[1]
    return sparse.csr_array((values.ravel(), places.ravel(), starts), (len(rows), rows.width))


@dataclass(frozen=True, eq=False)
class Refit:
    features: sparse.csr_array
    loss: Loss
    outputs: int

    @classmethod
    def of(cls, rows: CompactRows, loss: Loss, outputs: int) -> "Refit":
        return cls(sparse_features(rows), loss, outputs)

    def best_change(self, people: Ints) -> Floats:
        """The change of the parameters, at the spread that best foretells other people's rows."""
        folds = np.random.default_rng(0).permutation(people.max() + 1)[people] % FOLDS

        def foretold(spread: float) -> float:
            total = 0.0
            for fold in range(FOLDS):
                kept, left = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
                total += self.loss(self.features[left] @ self._change(kept, spread).T, left)[0]
            return total

        return self._change(np.arange(len(people)), min(SPREADS, key=foretold))

    def _change(self, rows: Ints, spread: float) -> Floats:
        """The likeliest change given these rows, found in units of each parameter's spread."""
        features, shape = self.features[rows], (self.outputs, self.features.shape[1])
        spreads = spread * np.append(np.ones(shape[1] - 1), BIAS_SPREAD)

        def objective(units: Floats) -> tuple[float, Floats]:
            loss, gradient = self.loss(features @ (units.reshape(shape) * spreads).T, rows)
            by_unit = (features.T @ gradient).T * spreads
            return loss + float(units @ units) / 2, by_unit.ravel() + units

        units = minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B").x
        change: Floats = units.reshape(shape) * spreads
        return change
