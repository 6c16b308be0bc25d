"""The closed form for linear models: a record's gradient is an outer product.

A matrix product rounds a row by its place among the others, which one more record can change. A
server could choose weights at which that rounding decides a prediction or a gradient's direction.
"""

import numpy as np

from flower_raco.arrays import Placed, namespace
from flower_raco.gradients.clipping import Forward

_CANCELLED = 1e-5
"""A whitened row counts as at least this share of its longest possible, far above its rounding."""


def row_norms(rows: Placed) -> Placed:
    xp = namespace(rows)
    return xp.sqrt(xp.einsum("ij,ij->i", rows, rows))


def _logits(parameters: Placed, rows: Placed) -> Placed:
    """Each row's by the same operations in the same order, wherever it stands."""
    if namespace(rows) is np:
        return np.ascontiguousarray(np.vecdot(rows[:, None], parameters).T)
    return sum(
        weights[:, None] * column for weights, column in zip(parameters.T, rows.T, strict=True)
    )


class Inputs:
    """Input rows with their norms. A row that is not finite is zero."""

    def __init__(self, values: Placed) -> None:
        xp, norms = namespace(values), row_norms(values)
        finite = xp.isfinite(norms)
        self.values = values if finite.all() else xp.where(finite[:, None], values, 0.0)
        self.norms = xp.where(finite, norms, 0.0)
        self._whitened: tuple[Placed, Inputs] | None = None

    def __getitem__(self, rows: Placed) -> "Inputs":
        everyone = isinstance(rows, slice) and len(self.norms[rows]) == len(self.norms)
        return self if everyone else Inputs(self.values[rows])

    def forward(self, parameters: Placed, basis: Placed | None = None) -> Forward:
        """With a basis, the gradients are those of the rows times it."""
        return Forward(
            _logits(parameters, self.values), lambda each: _Outer(each, self._within(basis))
        )

    def moments(self, weights: Placed, radius: float) -> Placed:
        """The weighted sum of x xT, with each x clipped to norm `radius` and divided by it."""
        scaled = self.values * (weights**0.5 / self.norms.clip(min=radius))[:, None]
        return scaled.T @ scaled

    def lifted_moments(self, last: Placed, radius: float) -> Placed:
        """The upper triangle of the sum of z zT, where z is such an x and then its `last`."""
        xp = namespace(last)
        lifted = xp.column_stack([self.values / self.norms.clip(min=radius)[:, None], last])
        places = xp.arange(lifted.shape[1], device=last.device)
        return (lifted.T @ lifted)[places[:, None] <= places]

    def _within(self, basis: Placed | None) -> "Inputs":
        """Rows are whitened before clipping: a matrix applied to the sum would amplify rounding."""
        if basis is None:
            return self
        if self._whitened is None or not (self._whitened[0] == basis).all():
            whitened, longest = Inputs(self.values @ basis), self.norms * (basis**2).sum() ** 0.5
            whitened.norms = whitened.norms.clip(min=_CANCELLED * longest)
            self._whitened = basis, whitened
        return self._whitened[1]


class _Outer:
    def __init__(self, logit_gradients: Placed, inputs: Inputs) -> None:
        xp, is_single = namespace(logit_gradients), len(logit_gradients) == 1
        lengths = abs(logit_gradients[0]) if is_single else row_norms(logit_gradients.T)
        self.norms = lengths * inputs.norms
        self._logit_gradients, self._inputs = logit_gradients, inputs
        self._finite = None if (finite := xp.isfinite(self.norms)).all() else finite
        if self._finite is not None:
            self.norms = xp.where(finite, self.norms, xp.nan)

    def sum(self, scales: Placed) -> Placed:
        scaled = self._logit_gradients * scales
        if self._finite is not None:
            scaled = namespace(scales).where(self._finite, scaled, 0.0)
        return scaled @ self._inputs.values
