"""The closed form for linear models: a record's gradient is an outer product."""

import numpy as np

from flower_raco.arrays import Floats


def row_norms(rows: Floats) -> Floats:
    norms: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


class Inputs:
    """Input rows with their norms. A row that is not finite is zero."""

    def __init__(self, values: Floats) -> None:
        norms = row_norms(values)
        finite = np.isfinite(norms)
        self.values = values if finite.all() else np.where(finite[:, None], values, 0.0)
        self.norms = np.where(finite, norms, 0.0)

    def clipped_sum(self, logit_gradients: Floats, weights: Floats, clip: float) -> Floats:
        """The weighted sum of the gradients, each clipped to norm `clip` and divided by it."""
        norms = row_norms(logit_gradients.T) * self.norms
        scaled = logit_gradients * (weights / np.maximum(norms, clip))
        return np.where(np.isfinite(norms), scaled, 0.0) @ self.values

    def moments(self, weights: Floats, radius: float) -> Floats:
        """The weighted sum of x xT, with each x clipped to norm `radius` and divided by it."""
        scaled = self.values * (np.sqrt(weights) / np.maximum(self.norms, radius))[:, None]
        return scaled.T @ scaled
