"""Every statistic that a plan can name. The property test in `test_additivity.py` runs on each."""

from flower_raco.registry import Registry
from flower_raco.statistics.base import Statistic

STATISTICS = Registry[str, Statistic](__package__)
STATISTICS["sizes"] = ".sizes:Sizes"
STATISTICS["means"] = ".means:Means"
STATISTICS["moments"] = ".moments:Moments"
STATISTICS["gradient"] = ".gradient:Gradient"
STATISTICS["clip_count"] = ".clip_count:ClipCount"
STATISTICS["histogram"] = ".histogram:Histogram"
STATISTICS["hits"] = ".hits:Hits"
STATISTICS["soft_histogram"] = ".soft_histogram:SoftHistogram"
STATISTICS["near_count"] = ".near_count:NearCount"
STATISTICS["slopes"] = ".slopes:Slopes"
STATISTICS["scores"] = ".scores:Scores"
STATISTICS["lifted_moments"] = ".lifted_moments:LiftedMoments"
STATISTICS["residuals"] = ".regression:Residuals"
STATISTICS["fine_residuals"] = ".regression:FineResiduals"
STATISTICS["row_lengths"] = ".regression:RowLengths"
STATISTICS["squared_errors"] = ".regression:SquaredErrors"
STATISTICS["gains"] = ".regression:Gains"
STATISTICS["deviations"] = ".regression:Deviations"
STATISTICS["counts"] = ".counts:Counts"
STATISTICS["bins"] = ".bins:Bins"
STATISTICS["singles"] = ".chebyshev:Singles"
STATISTICS["pairs"] = ".chebyshev:Pairs"
