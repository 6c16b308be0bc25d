"""Every statistic that a plan can name. The property test in `test_additivity.py` runs on each."""

from flower_raco.registry import Registry
from flower_raco.statistics.base import Statistic

STATISTICS = Registry[str, Statistic](
    __package__,
    {
        "sizes": ".sizes:Sizes",
        "moments": ".moments:Moments",
        "gradient": ".gradient:Gradient",
        "clip_count": ".clip_count:ClipCount",
        "histogram": ".histogram:Histogram",
        "soft_histogram": ".soft_histogram:SoftHistogram",
        "lifted_moments": ".lifted_moments:LiftedMoments",
    },
)
