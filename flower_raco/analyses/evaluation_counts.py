"""The noisy counts that one private evaluation has released, with the size of their noise."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from flower_raco.assessment.evidence import Evidence, Outcomes, evidence_of
from flower_raco.assessment.reliability import StatedProbabilities
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats


class NoisyScores(NamedTuple):
    """A released histogram of a model's scores, or a stack of them by site or by group.

    Attributes:
        counts: The noisy counts in the bins.
        sigma: The standard deviation of the noise in each count.
        edges: The edges of the bins.
        moments: The scores' means and standard deviations that the edges were chosen for, if any.
    """

    counts: Floats
    sigma: float
    edges: Floats
    moments: Floats | None

    def of(self, index: int) -> Self:
        """Return one site's or one group's histogram from a stack.

        Args:
            index: The position in the stack.
        """
        return self._replace(counts=self.counts[index])

    def refined_by(self, parts: Floats, sigma: float) -> Self:
        """Return the histogram averaged with a second measurement of it, by their precisions.

        Args:
            parts: The histograms of groups or sites that together hold each of the rows once.
            sigma: The standard deviation of the noise in each count of `parts`.
        """
        if not self.sigma:
            return self
        weight = self.sigma**2 / (self.sigma**2 + len(parts) * sigma**2)
        counts = (1 - weight) * self.counts + weight * parts.sum(axis=0)
        return self._replace(counts=counts, sigma=self.sigma * (1 - weight) ** 0.5)

    def evidence(self, outcomes: Outcomes) -> list[Evidence]:
        """Return each class's histogram, together with the same records' counts by label.

        Args:
            outcomes: The same records' counts by label and prediction.
        """
        return evidence_of(self.counts, self.sigma, self.edges, outcomes)


class EvaluationResult(NamedTuple):
    """The noisy counts from one differentially private evaluation of a model.

    Attributes:
        histogram: The noisy counts of the predictions, by label and group.
        absent: The sites that had been dropped, and so were not counted.
        scores: The histogram of scores, if the evaluation had one.
        group_scores: The histograms of scores of every category of each group column, if released.
        site_histograms: Each site's counts of predictions, if they were released separately.
        site_scores: Each site's histogram of scores, if released.
        stated: The probabilities that the model states in each bin of scores, if released.
    """

    histogram: NoisyHistogram
    absent: Sequence[str] = ()
    scores: NoisyScores | None = None
    group_scores: NoisyScores | None = None
    site_histograms: Sequence[NoisyHistogram] = ()
    site_scores: NoisyScores | None = None
    stated: StatedProbabilities | None = None
