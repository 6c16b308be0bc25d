"""Gives a slot that no training row is known to use its column's average effect.

A slot is a category, the place for a column's empty and undeclared cells, or a number's indicator.
If no row uses it, its weights are noise, which could multiply the risk of a new row that does.
"""

import math

import numpy as np
from scipy.special import chdtri

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.models.model import ParameterLayout
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.averages import ColumnAverages
from flower_raco.strategies.descent.typical_row import FALSE_ALARM, TypicalRow

_LEAST_SIGMA = 1e-6
"""The noise that is assumed of an exact sum of gradients, which is far above its rounding."""


class UnusedSlots(Stateful):
    """The slots whose released count, and whose gradients so far, cannot be told from zero.

    The gradients have far more of the budget than the counts. So a rare slot that tells of the
    label soon shows in them, and from then on it has an effect of its own.
    """

    features: Ints = saved("features")
    typical: Floats = saved("typical")
    """Each feature's weight in its column's average."""
    evidence: Floats = saved("evidence")
    """The sum of each slot's gradients in deviations of their noise, as (first units, slots)."""
    steps: int = saved("steps", 0)

    def __init__(self, schema: Schema, layout: ParameterLayout, initial: Floats) -> None:
        """Start with no unused slot.

        Args:
            schema: The table's description.
            layout: Where the model's parameters read the features.
            initial: The parameters that the training starts from.
        """
        self._layout, self._initial = layout, initial
        self._averages = ColumnAverages(schema)
        self.features, self.typical = np.zeros(0, np.int64), np.zeros(0)
        self.evidence = np.zeros((0, 0))

    def find(self, row: TypicalRow) -> None:
        """Take the unused slots from the survey's typical row."""
        if self._layout.first_layer:
            self.features, self.typical = np.flatnonzero(row.is_unused), row.filled[:-1]
            self.evidence = np.zeros((self._layout.first_layer[0], len(self.features)))

    def observe(self, gradient: Floats, sigma: float) -> None:
        """Take in a step's sum of gradients, whose entries have noise `sigma`."""
        if not len(self.features):
            return
        self.steps += 1
        own = self._first_layer(gradient)[:, self.features]
        self.evidence = self.evidence + own / max(sigma, _LEAST_SIGMA)
        squares = (self.evidence**2).sum(axis=0) / self.steps
        stays = squares <= chdtri(len(own), FALSE_ALARM)
        self.features, self.evidence = self.features[stays], self.evidence[:, stays]

    def averaged(self, parameters: Floats) -> Floats:
        """The parameters, with each unused slot at its column's average.

        A model that was trained before may have seen the slot, and keeps what it learnt of it.
        """
        if not len(self.features):
            return parameters
        learnt = 0 if self._layout.is_untrained else self._departures(self._initial)
        averaged = parameters.copy()
        self._first_layer(averaged)[:, self.features] += learnt - self._departures(parameters)
        return averaged

    def _departures(self, parameters: Floats) -> Floats:
        """How far the unused slots' weights lie from their columns' averages."""
        return self._averages.departures(self._first_layer(parameters), self.typical, self.features)

    def _first_layer(self, parameters: Floats) -> Floats:
        """A view of the weights that read the features, as (first units, features)."""
        assert self._layout.first_layer
        shape = self._layout.first_layer
        return parameters.reshape(-1)[: math.prod(shape)].reshape(shape)
