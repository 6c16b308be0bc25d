"""Every statistic that a plan can name. The property test in `test_additivity.py` runs on each."""

from flower_raco.core.statistics.base import Statistic
from flower_raco.core.statistics.columns import Bins, Counts, Pairs, Singles
from flower_raco.core.statistics.counts import Hits, PredictionCounts, Scores, Sizes
from flower_raco.core.statistics.moments import LiftedMoments, Means, Moments
from flower_raco.core.statistics.regression import (
    Deviations,
    FineResiduals,
    Gains,
    Residuals,
    RowLengths,
    SquaredErrors,
)
from flower_raco.core.statistics.training import (
    BoundaryCount,
    ClipCount,
    Gradient,
    Slopes,
    SoftHistogram,
)

STATISTICS: dict[str, type[Statistic]] = {
    "sizes": Sizes,
    "means": Means,
    "moments": Moments,
    "gradient": Gradient,
    "clip_count": ClipCount,
    "histogram": PredictionCounts,
    "hits": Hits,
    "soft_histogram": SoftHistogram,
    "near_count": BoundaryCount,
    "slopes": Slopes,
    "scores": Scores,
    "lifted_moments": LiftedMoments,
    "residuals": Residuals,
    "fine_residuals": FineResiduals,
    "row_lengths": RowLengths,
    "squared_errors": SquaredErrors,
    "gains": Gains,
    "deviations": Deviations,
    "counts": Counts,
    "bins": Bins,
    "singles": Singles,
    "pairs": Pairs,
}
