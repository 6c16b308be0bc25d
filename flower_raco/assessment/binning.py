"""Where the bins of a histogram of scores lie.

The standard edges are moved to where a class's rows mingle with the others, and stretched to the
spread of the scores. All classes share the edges, since their counts are pooled for a first curve.
"""

import numpy as np
from scipy.special import logit

from flower_raco.arrays import Floats
from flower_raco.statistics.scores import STANDARD_EDGES

_STANDARD_WIDTH = 0.75
"""The width of most of the standard bins."""
_WIDTH_IF_FAINT = 3.0
"""A bin's width, in deviations of the scores, if a class had just as many rows as a count's noise.

The width falls with the cube root of the rows over the noise, as that of any histogram does.
"""
_NARROWEST, _WIDEST = 0.4, 1.2
"""The limits on that width. Narrower bins do not reach the tails, and wider ones hide a slope."""
_USUAL_DEVIATION = 2.0
"""Beyond this deviation of the scores, the rows that mingle are ever fewer of them all."""
_BINS_AMONG_CLASSES = 8
"""The most bins between the centres of two classes. The others are left for the scores beyond."""
_LEAST_STRETCH = 0.1
"""A floor for a model that is nearly constant, so that an error in its mean loses no rows."""
_MOST_STRETCH, _FURTHEST_CENTRE = 2.75, 12.0
"""These keep every edge below a score of 36, at which a probability rounds to 1."""
_STANDARD_REACH = 5.0
"""The log-odds of the rarest class's share for which the standard edges still reach far enough."""
_CLEAR = 3.0
"""A class counts as having at least so many rows for each unit of a count's noise."""


def edges_for(sizes: Floats, sigma: float, moments: tuple[Floats, Floats] | None) -> Floats:
    """Choose the edges of a histogram of scores. They rise, and one is 0, where predictions tip.

    Args:
        sizes: About how many rows each class will have in the histogram. They may be noisy.
        sigma: The deviation of the noise in a count.
        moments: The mean and the deviation of each scored class's score, if they are known. Without
            them the edges are the standard ones, stretched if a class is too rare for those.
    """
    sizes = sizes.clip(min=max(_CLEAR * sigma, 1.0))
    own = sizes[1:] if len(sizes) == 2 else sizes
    shares = own / sizes.sum()
    if moments is None or not np.isfinite(moments).all():
        return _placed(0.0, max(np.abs(logit(shares)).max() / _STANDARD_REACH, 1.0))
    means, deviations = moments
    # Normal scores that are calibrated give a class's rows a lead of one variance over the others.
    leads = deviations * np.minimum(deviations, _USUAL_DEVIATION)
    centres = means + (0.5 - shares) * leads
    rarer = np.median(np.minimum(own, sizes.sum() - own))
    in_deviations = np.clip(_WIDTH_IF_FAINT * np.cbrt(sigma / rarer), _NARROWEST, _WIDEST)
    width = max(in_deviations * np.sqrt(leads.mean()), np.ptp(centres) / _BINS_AMONG_CLASSES)
    return _placed(centres.mean(), width / _STANDARD_WIDTH)


def middles_of(edges: Floats) -> Floats:
    """The score that stands for each bin. An open bin is taken to be as wide as its neighbour.

    Args:
        edges: The rising scores between the bins.
    """
    ends = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
    middles: Floats = (ends[1:] + ends[:-1]) / 2
    return middles


def _placed(centre: float, stretch: float) -> Floats:
    """The standard edges, stretched and moved, with the one that is nearest to 0 put at 0."""
    edges: Floats = STANDARD_EDGES * np.clip(stretch, _LEAST_STRETCH, _MOST_STRETCH)
    edges += np.clip(centre, -_FURTHEST_CENTRE, _FURTHEST_CENTRE)
    edges[np.abs(edges).argmin()] = 0.0
    return edges
