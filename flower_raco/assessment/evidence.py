"""Where the bins of a histogram of scores lie.

The standard edges are moved to where a class's rows mingle with the others, and stretched to the
spread of the scores. All classes share the edges, since their counts are pooled for a first curve.

All that a check released about each class's scores, as noisy sums of one histogram.

Beside that histogram, a check counts records by label and prediction. Those counts have a larger
share of the budget, and a few cells where the scores have dozens. So on a small table they alone
tell how common a class is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_triangular
from scipy.special import expit, logit

from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.counts import BINS, STANDARD_EDGES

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
_LEAST_SIZE_IN_SIGMAS = 3.0
"""A class counts as having at least so many rows for each unit of a count's noise."""


def edges_for(sizes: Floats, sigma: float, moments: tuple[Floats, Floats] | None) -> Floats:
    """Choose the edges of a histogram of scores. They rise, and one is 0, where predictions tip.

    Args:
        sizes: About how many rows each class will have in the histogram. They may be noisy.
        sigma: The deviation of the noise in a count.
        moments: The mean and the deviation of each scored class's score, if they are known. Without
            them the edges are the standard ones, stretched if a class is too rare for those.
    """
    sizes = sizes.clip(min=max(_LEAST_SIZE_IN_SIGMAS * sigma, 1.0))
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


_LEAST_NOISE = 0.5
"""A floor on a count's deviation, which keeps an empty bin usable when the noise is off."""
_CLEAR = 2.0
"""How many deviations of its noise a number of rows must exceed, to be told from none."""
_PEOPLE_AGAINST_ROWS = 0.5
"""How far the log-odds of a class's share of the rows may be from those of its share by person."""


class Outcomes(NamedTuple):
    """A check's histogram of predictions, and the strata that it counts in."""

    histogram: NoisyHistogram
    strata: Strata


class Totals(NamedTuple):
    """Sums over a class's histogram of scores, flattened, that were released apart from it."""

    weights: Floats
    """What each count weighs in each sum, as (sums, counts)."""
    values: Floats
    covariance: Floats
    """That of the noise in the values."""
    doubts: Floats
    """How far the weights may be off, as (independent errors, sums, counts)."""


_NO_TOTALS = Totals(
    np.zeros((0, 2 * BINS)), np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0, 2 * BINS))
)


@dataclass(frozen=True, eq=False)
class Evidence:
    """What is known of one class's scores.

    Args:
        counts: The noisy counts of other rows and of the class's own, as (2, bins).
        sigma: The deviation of their noise.
        edges: The scores between the bins. They rise, and one of them is 0.
        totals: Any sums of the same rows that were released too.
    """

    counts: Floats
    sigma: float
    edges: Floats
    totals: Totals = _NO_TOTALS

    @property
    def values(self) -> Floats:
        """The counts and then the totals."""
        return np.append(self.counts, self.totals.values)

    @cached_property
    def design(self) -> Floats:
        """The matrix that takes the true counts, flattened, to the `values` without noise."""
        return np.vstack([np.eye(2 * BINS), self.totals.weights])

    def whitener(self, expected: Floats, slack: float = 0.0) -> Floats:
        """The matrix that makes the errors of `values` standard.

        Args:
            expected: The counts that are expected, which tell the sampling error.
            slack: A further error in every count, as a share of all the rows with its label.
        """
        variances = expected + (slack * expected.sum(axis=1, keepdims=True)) ** 2
        sampling = (self.design * variances.ravel()) @ self.design.T
        root = np.linalg.cholesky(self._covariance(expected) + sampling)
        whitener: Floats = solve_triangular(root, np.eye(len(root)), lower=True)
        return whitener

    @cached_property
    def reconciled(self) -> Floats:
        """The counts, moved by least squares to agree with the totals. Some may be negative."""
        counts: Floats = self._reconciler @ self.values
        return counts.reshape(2, BINS)

    @property
    def is_resolved(self) -> bool:
        """Whether the class's rows, and the others too, can be told from none."""
        sums = self._reconciler.reshape(2, BINS, -1).sum(axis=1)
        variances = np.vecdot(sums @ self._covariance(self.counts.clip(min=0)), sums)
        noise = np.sqrt(variances) if self.sigma else 0
        return bool((self.reconciled.sum(axis=1) > np.maximum(_CLEAR * noise, _LEAST_NOISE)).all())

    @cached_property
    def _reconciler(self) -> Floats:
        weighted = np.linalg.solve(self._covariance(self.counts.clip(min=0)), self.design).T
        return np.linalg.solve(weighted @ self.design, weighted)

    def _covariance(self, expected: Floats) -> Floats:
        """That of the `values` around the sums of these very rows."""
        errors = self.totals.doubts @ expected.ravel()
        of_totals = self.totals.covariance + errors.T @ errors
        covariance: Floats = block_diag(self.sigma**2 * np.eye(2 * BINS), of_totals)
        return covariance + _LEAST_NOISE**2 * np.eye(len(covariance))


def evidence_of(
    released: Floats, sigma: float, edges: Floats, outcomes: Outcomes | None
) -> list[Evidence]:
    """All that is known of each scored class.

    Args:
        released: The noisy histogram of scores, as (scored classes, 2, bins).
        sigma: The deviation of its noise.
        edges: The scores between its bins.
        outcomes: The same check's counts by label and prediction, if it has them.
    """
    if outcomes is None:
        return [Evidence(counts, sigma, edges) for counts in released]
    schema, found = outcomes.strata.schema, []
    for at, counts in enumerate(released, len(schema.classes) - len(released)):
        totals = _confusion(outcomes, at, edges)
        if schema.person:
            totals = _share_alone(totals, rows=max(counts.sum(), sigma * counts.size**0.5))
        found.append(Evidence(counts, sigma, edges, totals))
    return found


def pooled(classes: Sequence[Evidence]) -> Evidence:
    """The sum of the classes' counts, with any totals that mean the same for them all."""
    first, totals = classes[0], _NO_TOTALS
    if all(np.array_equal(each.totals.weights, first.totals.weights) for each in classes):
        totals = first.totals._replace(
            values=np.sum([each.totals.values for each in classes], axis=0),
            covariance=np.sum([each.totals.covariance for each in classes], axis=0),
        )
    counts = np.sum([each.counts for each in classes], axis=0)
    return Evidence(counts, first.sigma * len(classes) ** 0.5, first.edges, totals)


def _confusion(outcomes: Outcomes, at: int, edges: Floats) -> Totals:
    """The other records and a class's own, each as those not predicted as it and those that are."""
    partition = outcomes.strata.partition_for([outcomes.strata.schema.label])
    is_other = partition.codes(partition.label) != at
    merged = outcomes.histogram.within(partition.span).merged(is_other)
    is_class = np.arange(len(partition.classes)) == at
    tables = np.kron(np.eye(2), [~is_class, is_class]).reshape(4, 2, -1) / partition.weight
    errors, (wins, doubt) = merged.errors(tables), _wins(len(partition.classes), middles_of(edges))
    return Totals(
        weights=np.kron(np.eye(2), [1 - wins, wins]),
        values=merged.total(tables),
        covariance=errors @ errors.T,
        doubts=np.array([np.kron(np.diag(kind), [-doubt, doubt]) for kind in np.eye(2)]),
    )


def _wins(classes: int, middles: Floats) -> tuple[Floats, Floats]:
    """The share of each bin's rows that is predicted as the class, and how far that may be off.

    A class always wins with a probability above a half, and never with one below 1 / classes. In
    between, the share is a guess that rises from the one to the other.
    """
    if classes == 2:
        return (middles > 0).astype(np.float64), np.zeros(BINS)
    along = np.interp(expit(middles), [1 / classes, 1 / 2], [0, 1])
    return along**1.5, np.sqrt(along * (1 - along))


def _share_alone(of_people: Totals, rows: float) -> Totals:
    """What counts of people say of about so many rows: roughly the class's share, and no more."""
    is_own = np.array([False, False, True, True])
    people = max(of_people.values.sum(), np.sqrt(of_people.covariance.sum()), 1.0)
    share = np.clip(of_people.values[is_own].sum() / people, 0, 1)
    excess = is_own - share
    noise = excess @ of_people.covariance @ excess / people**2
    variance = rows**2 * (noise + (_PEOPLE_AGAINST_ROWS * share * (1 - share)) ** 2)
    weights = excess[None] @ of_people.weights
    return Totals(weights, np.zeros(1), np.array([[variance]]), np.zeros((0, *weights.shape)))
