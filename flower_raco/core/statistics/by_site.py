"""Statistics with a block of coordinates for each site, from which each site's figures follow.

A site fills its own block and leaves zeros in the others. It then adds noise to every coordinate,
and masks its reply, as for any other sum. So each block of the total has the full noise, and no
site's reply is ever read alone.
"""

import math
from typing import ClassVar

from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.statistics.base import Dimensions, Statistic
from flower_raco.core.statistics.counts import SCORE_EDGES, PredictionCounts, Scores, Sizes
from flower_raco.core.statistics.micro_batch import MicroBatch


class BySite(Statistic):
    """The statistic `inner`, in the block of the site that holds the rows.

    A person's rows at a site all add to that site's block, so the sensitivity is that of `inner`.
    """

    inner: ClassVar[Statistic]
    """The statistic that each block holds."""
    needs_features = False
    is_by_site = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return len(dimensions.strata.sites), *self.inner.shape(dimensions)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return self.inner.sensitivity(dimensions)

    def require_fit(self, dimensions: Dimensions) -> None:
        self.require_small(math.prod(self.shape(dimensions)))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        own, sites = self.inner.sum(rows), rows.strata.sites
        blocks = rows.xp.zeros((len(sites), *own.shape), dtype=own.dtype, device=own.device)
        blocks[sites.index(rows.site)] = own
        return blocks


class SizesBySite(BySite):
    """Each site's number of people in each stratum (combination of label and groups)."""

    title, inner = f"{Sizes.title}, for each site", Sizes()


class PredictionCountsBySite(BySite):
    """Each site's centred histogram of predictions."""

    title, inner = f"{PredictionCounts.title}, for each site", PredictionCounts()


class ScoresBySite(BySite):
    """Each site's histograms of scores."""

    title, inner = f"{Scores.title}, for each site", Scores()
    arguments = (SCORE_EDGES,)
