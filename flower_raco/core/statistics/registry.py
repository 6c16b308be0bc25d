"""Every statistic (sum over a site's records) that a privacy plan can ask a site to release.

The tests in `tests/statistics/test_additivity.py` run on every entry, including any new one.
"""

from flower_raco.core.statistics import (
    by_group,
    by_site,
    clusters,
    columns,
    counts,
    interactions,
    moments,
    regression,
    training,
    weights,
)
from flower_raco.core.statistics.base import Statistic

STATISTICS: dict[str, type[Statistic]] = {
    "sizes": counts.Sizes,
    "means": moments.Means,
    "moments": moments.Moments,
    "gradient": training.Gradient,
    "clip_count": training.ClipCount,
    "histogram": counts.PredictionCounts,
    "hits": counts.CorrectMinusWrong,
    "soft_histogram": training.SoftHistogram,
    "near_count": training.BoundaryCount,
    "slopes": training.Slopes,
    "picked_sizes": interactions.PickedGroupSizes,
    "pair_residuals": interactions.PairResiduals,
    "interaction_moments": interactions.InteractionMoments,
    "scores": counts.Scores,
    "group_scores": counts.GroupScores,
    "score_positions": counts.ScorePositions,
    "sizes_by_site": by_site.SizesBySite,
    "histogram_by_site": by_site.PredictionCountsBySite,
    "scores_by_site": by_site.ScoresBySite,
    "weight_spread": weights.WeightSpread,
    "weight_spread_by_site": weights.WeightSpreadBySite,
    "total_weight_spread": weights.TotalWeightSpread,
    "lifted_moments": moments.LiftedMoments,
    "residuals": regression.Residuals,
    "fine_residuals": regression.FineResiduals,
    "row_lengths": regression.RowLengths,
    "squared_errors": regression.SquaredErrors,
    "gains": regression.Gains,
    "deviations": regression.Deviations,
    "counts": columns.Counts,
    "bins": columns.Bins,
    "group_counts": by_group.GroupCounts,
    "group_bins": by_group.GroupBins,
    "group_moments": by_group.GroupMoments,
    "singles": columns.Singles,
    "pairs": columns.Pairs,
    "cluster_sizes": clusters.ClusterSizes,
    "cluster_labels": clusters.ClusterLabels,
    "cluster_sums": clusters.ClusterSums,
    "cluster_moments": clusters.ClusterMoments,
    "cluster_distances": clusters.ClusterDistances,
}
"""The statistics, by the names that plans and reports store."""
