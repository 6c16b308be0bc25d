"""Every statistic that a plan can name. The property test in `test_additivity.py` runs on each."""

from flower_raco.statistics.base import Statistic
from flower_raco.statistics.clip_count import ClipCount
from flower_raco.statistics.gradient import Gradient
from flower_raco.statistics.histogram import Histogram
from flower_raco.statistics.lifted_moments import LiftedMoments
from flower_raco.statistics.moments import Moments
from flower_raco.statistics.sizes import Sizes
from flower_raco.statistics.soft_histogram import SoftHistogram

STATISTICS: dict[str, Statistic] = {
    kind.name: kind()
    for kind in (
        Sizes,
        Moments,
        Gradient,
        ClipCount,
        Histogram,
        SoftHistogram,
        LiftedMoments,
    )
}
