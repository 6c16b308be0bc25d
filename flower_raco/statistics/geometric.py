"""Histograms of values whose scale is not known in advance, on knots that double in each octave."""

from dataclasses import dataclass

import numpy as np

from flower_raco import exact
from flower_raco.arrays import Floats, Placed, namespace


@dataclass(frozen=True)
class GeometricGrid:
    """Knots from 0 to 1, or from -1 to 1, that crowd towards 0.

    A row splits its weight between the two knots beside its value, so that their weighted mean is
    that value. The knots times the counts then add up to the sum of the values, and the coordinator
    can leave out, after the release, the far knots that hold only noise.
    """

    octaves: int
    steps: int
    """The equal steps into which each octave is cut."""
    is_signed: bool

    @property
    def knots(self) -> Floats:
        octave, step = np.divmod(np.arange(self.octaves * self.steps + 1), self.steps)
        rising: Floats = (2.0**octave * (1 + step / self.steps) - 1) / (2.0**self.octaves - 1)
        return np.concatenate([-rising[:0:-1], rising]) if self.is_signed else rising

    def counts(self, values: Placed, weights: Placed) -> Placed:
        """The weight at each knot, in whole units. A row's two terms add up to its weight or less.

        Every operation is entry by entry, and takes the same work for any value.

        Args:
            values: Each row's value. One beyond the knots counts as the nearest of them.
            weights: Each row's weight.
        """
        xp, count = namespace(values), len(self.knots)
        values = xp.nan_to_num(values).clip(-1 if self.is_signed else 0, 1)
        mantissas, exponents = xp.frexp(abs(values) * (2.0**self.octaves - 1) + 1)
        from_zero = (exponents + 2 * mantissas - 2) * self.steps
        places = xp.sign(values) * from_zero + (count // 2 if self.is_signed else 0)
        below = xp.floor(places).clip(0, count - 2)
        whole, upper = exact.portions(weights), exact.portions(weights * (places - below))
        at = xp.asarray(below, dtype=xp.int64)
        return xp.bincount(at, whole - upper, count) + xp.bincount(at + 1, upper, count)
