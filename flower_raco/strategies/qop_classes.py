"""Between the least-squares scores of two classes and their logits."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from flower_raco.arrays import Floats
from flower_raco.strategies.qop_fit import NoisyMoments

_MOST_EXPLAINED = 0.9
"""A cap on the share of the variance explained, beyond which the logits would grow without end."""


@dataclass(frozen=True)
class Discriminant:
    """Fisher's linear discriminant, which has the same direction as least squares on -2 and 2.

    Those scores are near logits only for classes of like size. For a rare class they all lie near
    -2, where they would pass for a chance of 12%, and fall into one bin of the check.
    """

    share: float
    """The second class's share of the records."""
    explained: float
    """The share of the labels' variance that the scores explain."""

    @classmethod
    def of_fit(cls, moments: NoisyMoments, anchor: Floats, scores: Floats) -> Self:
        """The discriminant of a least-squares fit.

        Args:
            moments: The release that was fitted.
            anchor: The weights and the bias under which its residuals were taken.
            scores: The weights and the bias that were fitted.
        """
        least = min(moments.noise_of_mean / 4 + 1 / (2 * moments.count), 0.5)
        share = float(np.clip((scores @ moments.feature_means + 2) / 4, least, 1 - least))
        explained = moments.covariance_with_label(anchor, scores) / (16 * share * (1 - share))
        return cls(share, max(explained, 0))

    @classmethod
    def of_auc(cls, share: float, auc: float) -> Self:
        """The discriminant of a model with this AUC, if each class's scores are normal."""
        between = 2 * share * (1 - share) * float(ndtri(auc)) ** 2
        return cls(share, between / (1 + between))

    @property
    def slope(self) -> float:
        """How fast the logit rises with the score."""
        return 1 / (4 * self.share * (1 - self.share) * (1 - self._explained))

    def to_logits(self, parameters: Floats) -> Floats:
        """The weights and the bias of the logit, from those of the score."""
        return self.slope * parameters + self._offset(len(parameters))

    def to_scores(self, parameters: Floats) -> Floats:
        """The weights and the bias of the score, from those of the logit."""
        return (parameters - self._offset(len(parameters))) / self.slope

    @property
    def _explained(self) -> float:
        return min(self.explained, _MOST_EXPLAINED)

    def _offset(self, width: int) -> Floats:
        """Midway between the two classes' mean scores, the logit is that of the base rate."""
        midway = (4 * self.share - 2) * (1 - self._explained)
        bias = math.log(self.share / (1 - self.share)) - self.slope * midway
        return np.append(np.zeros(width - 1), bias)
