"""Move a linear model towards one site's records, as far as cross-validation supports.

This is a ridge regression that is added to the shared model's outputs. It reads exact records for
the data owner's own use, and is outside the privacy guarantee.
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
"""The candidate standard deviations of the prior on the change in each weight.

Cross-validation picks one. The first leaves the shared model unchanged.
"""
BIAS_SPREAD = 5.0
"""How many times wider the bias's prior is. Sites differ most in how common an outcome is."""
FOLDS = 5
"""The number of cross-validation folds."""

Loss = Callable[[Floats, Ints], tuple[float, Floats]]
"""A function from a change in some rows' outputs, and their indices, to a loss and its gradient."""


def cross_entropy(logits: Floats, labels: Ints, weights: Floats | None = None) -> Loss:
    """Return the cross-entropy loss, as a function of a change to the logits.

    Args:
        logits: The current logits, with shape (rows, outputs). With two classes there is one
            output, the log-odds of the second class.
        labels: The index of each row's class.
        weights: How many rows each row counts as. By default, one.
    """
    classes = max(logits.shape[1], 2)

    def loss(change: Floats, rows: Ints) -> tuple[float, Floats]:
        moved = np.pad(logits[rows] + change, ((0, 0), (classes - logits.shape[1], 0)))
        logs, is_label = log_softmax(moved, axis=1), np.eye(classes)[labels[rows]]
        own = 1.0 if weights is None else weights[rows, None]
        gradients = own * (np.exp(logs) - is_label)
        return -float((own * logs * is_label).sum()), gradients[:, -logits.shape[1] :]

    return loss


def squared_error(residuals: Floats, weights: Floats | None = None) -> Loss:
    """Return half the squared error, as a function of a change to the predictions.

    Args:
        residuals: The current errors, with shape (rows, 1), scaled to a mean square of 1.
        weights: How many rows each row counts as. By default, one.
    """

    def loss(change: Floats, rows: Ints) -> tuple[float, Floats]:
        errors, own = change - residuals[rows], 1.0 if weights is None else weights[rows, None]
        return float((own * errors**2).sum() / 2), own * errors

    return loss


def sparse_features(rows: CompactRows) -> sparse.csr_array:
    """Return the features as a sparse matrix with shape (rows, features).

    Args:
        rows: The encoded rows of a table.
    """
    values = np.hstack([rows.numbers, rows.all_values().T])
    indices = np.hstack([np.broadcast_to(rows.numbers_at, rows.numbers.shape), rows.places.T])
    starts = np.arange(len(rows) + 1) * values.shape[1]
    return sparse.csr_array((values.ravel(), indices.ravel(), starts), (len(rows), rows.width))


@dataclass(frozen=True, eq=False)
class Refit:
    """A ridge regression for the change in a linear model's parameters.

    Attributes:
        features: The site's features, with shape (rows, features). The last is a constant 1.
        loss: The loss and its gradient, as a function of a change in the model's outputs.
        outputs: The number of outputs of the model.
    """

    features: sparse.csr_array
    loss: Loss
    outputs: int

    @classmethod
    def of(cls, rows: CompactRows, loss: Loss, outputs: int) -> "Refit":
        """Return the ridge regression for a site's encoded rows, ready to be fitted.

        Args:
            rows: The site's encoded rows.
            loss: The loss and its gradient, as a function of a change in the model's outputs.
            outputs: The number of outputs of the model.
        """
        return cls(sparse_features(rows), loss, outputs)

    def best_change(self, people: Ints) -> Floats:
        """Return the change in the parameters, under the prior that cross-validates best.

        Args:
            people: The index of each row's person. A person's rows all go in the same fold.
        """
        folds = np.random.default_rng(0).permutation(people.max() + 1)[people] % FOLDS

        def held_out_loss(spread: float) -> float:
            total = 0.0
            for fold in range(FOLDS):
                kept, left = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
                total += self.loss(self.features[left] @ self._change(kept, spread).T, left)[0]
            return total

        return self._change(np.arange(len(people)), min(SPREADS, key=held_out_loss))

    def _change(self, rows: Ints, spread: float) -> Floats:
        """Return the most probable change in the parameters, given the rows at indices `rows`.

        `spread` is the standard deviation of the Gaussian prior on each weight's change.
        """
        features, shape = self.features[rows], (self.outputs, self.features.shape[1])
        spreads = spread * np.append(np.ones(shape[1] - 1), BIAS_SPREAD)

        def objective(units: Floats) -> tuple[float, Floats]:
            loss, gradient = self.loss(features @ (units.reshape(shape) * spreads).T, rows)
            by_unit = (features.T @ gradient).T * spreads
            return loss + float(units @ units) / 2, by_unit.ravel() + units

        units = minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B").x
        change: Floats = units.reshape(shape) * spreads
        return change
