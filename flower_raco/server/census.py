"""The strata's sizes at the sites that remain, pooled from all the sizes released so far."""

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats, Mask
from flower_raco.constraints.strata import SITE, Strata

_UNKNOWN = 1e30
"""The variance of a size of which nothing has been released."""


class Census(Stateful):
    """A Kalman filter for each stratum's size."""

    sizes: Floats = saved("sizes")
    variance: Floats = saved("variance")

    def __init__(self, strata: Strata) -> None:
        self._strata = strata
        self.sizes = np.zeros(strata.count)
        self.variance = np.full(strata.count, _UNKNOWN)

    def observe(self, sizes: Floats, sigma: float, sample_rate: float) -> None:
        """Take in the released sizes of one sample, whose noise has this deviation."""
        seen = sizes / sample_rate
        error = (sigma / sample_rate) ** 2 + np.maximum(seen, 1) * (1 / sample_rate - 1) + 1e-12
        gain = self.variance / (self.variance + error)
        self.sizes = self.sizes + gain * (seen - self.sizes)
        self.variance = gain * error

    def lose(self, sites: list[str], share: float) -> None:
        """Allow for the loss of these sites, which were this share of those that took part.

        The doubt that is added is that of a group which lies wholly at one site, not known which.
        A stratum of a named site is simply emptied.
        """
        for partition in self._strata.partitions:
            sizes, variance = self.sizes[partition.span], self.variance[partition.span]
            if SITE in partition.columns:
                theirs: Mask = partition.where(SITE, *sites)[:, 0]
                sizes[theirs] = variance[theirs] = 0
            else:
                variance += share * sizes**2
                sizes *= 1 - share
