"""Tracks the one-hot features that no training row is known to have, and neutralises their weights.

A one-hot feature stands for a category, a blank or an undeclared value. If no training row has it,
its weights are pure noise, which could multiply the predicted probability for a new row that does.
Such a feature therefore gets the average effect of its column.
"""

import math
from functools import cache

import numpy as np
import scipy

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.models.model import ParameterLayout
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.averages import ColumnAverages
from flower_raco.strategies.descent.typical_row import FALSE_ALARM, TypicalRow

_MIN_SIGMA = 1e-6
"""The noise assumed for a sum of gradients in a run without any. It far exceeds the rounding."""


@cache
def evidence_limit(units: int) -> float:
    """Return the chi-squared of a feature's summed gradients above which it counts as used.

    Args:
        units: The number of units in the first layer, each of which has a gradient for the feature.
    """
    return float(scipy.special.chdtri(units, FALSE_ALARM))


class UnusedFeatures(Stateful):
    """The one-hot features that no training row seems to have.

    A feature counts as unused while neither its noisy count nor its gradients so far can be told
    from zero.

    The gradients get far more of the budget than the counts. So a rare feature that predicts the
    label soon shows in the gradients, and from then on it keeps its own weights.

    Args:
        schema: The description of the table.
        layout: Which of the model's parameters are the weights of the features.
        initial: The parameters that training starts from.
    """

    features: Ints = saved("features")
    """The indices of the unused features. There are none until `find` is called."""
    typical: Floats = saved("typical")
    """Each feature's typical value, by which it is weighted in its column's average effect."""
    evidence: Floats = saved("evidence")
    """The sum so far of the gradients, each divided by the standard deviation of its noise.

    Its shape is (first-layer units, unused features).
    """
    steps: int = saved("steps", 0)
    """The number of gradients in `evidence`."""

    def __init__(self, schema: Schema, layout: ParameterLayout, initial: Floats) -> None:
        self._layout, self._initial = layout, initial
        self._averages = ColumnAverages(schema)
        self.features, self.typical = np.zeros(0, np.int64), np.zeros(0)
        self.evidence = np.zeros((0, 0))

    def find(self, row: TypicalRow) -> None:
        """Start tracking one-hot features that no row seems to have, if the first layer is dense.

        Args:
            row: The typical row, which marks the features whose counts cannot be told from zero.
        """
        if self._layout.first_layer:
            self.features, self.typical = np.flatnonzero(row.is_unused), row.filled[:-1]
            self.evidence = np.zeros((self._layout.first_layer[0], len(self.features)))

    def observe(self, gradient: Floats, sigma: float) -> None:
        """Count a feature as used once its summed gradients exceed the noise in a chi-squared test.

        Args:
            gradient: A step's noisy sum of gradients.
            sigma: The standard deviation of the noise in each of its entries.
        """
        if not len(self.features):
            return
        self.steps += 1
        of_unused = self._first_layer(gradient).take(self.features, 1)
        self.evidence = self.evidence + of_unused / max(sigma, _MIN_SIGMA)
        chi_squared = (self.evidence**2).sum(axis=0) / self.steps
        is_unused = chi_squared <= evidence_limit(len(of_unused))
        if not is_unused.all():
            self.features, self.evidence = self.features[is_unused], self.evidence[:, is_unused]

    def averaged(self, parameters: Floats) -> Floats:
        """Return the parameters with each unused feature at the average effect of its column.

        If training starts from an already trained model, that model may have seen the feature. The
        feature's weight then keeps its initial difference from the column's average.

        Args:
            parameters: The model's parameters, which are not changed.
        """
        if not len(self.features):
            return parameters
        learnt = 0 if self._layout.is_untrained else self._differences(self._initial)
        averaged = parameters.copy()
        self._first_layer(averaged)[:, self.features] += learnt - self._differences(parameters)
        return averaged

    def with_unused(self, weights: Floats, is_unused: Mask) -> Floats:
        """Return what `averaged` would for several linear models, had other features been unused.

        Args:
            weights: The models' weights, with the features as the last axis.
            is_unused: Which features each model takes to be unused. It is broadcast to `weights`.
        """
        features = np.flatnonzero(is_unused.reshape(-1, is_unused.shape[-1]).any(axis=0))
        if not len(features):
            return weights
        learnt = weights if self._layout.is_untrained else weights - self._initial
        averaged = weights.copy()
        differences = self._averages.differences(learnt, self.typical, features)
        averaged[..., features] -= is_unused[..., features] * differences
        return averaged

    def _differences(self, parameters: Floats) -> Floats:
        """Return the unused features' weights minus the average effects of their columns."""
        weights = self._first_layer(parameters)
        return self._averages.differences(weights, self.typical, self.features)

    def _first_layer(self, parameters: Floats) -> Floats:
        """Return a view of the first layer's weights, as (units, features)."""
        shape = self._layout.first_layer
        assert shape
        return parameters.reshape(-1)[: math.prod(shape)].reshape(shape)
