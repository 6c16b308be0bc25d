"""How a descent algorithm trains for a job's misclassification costs.

With two classes, the cheaper prediction is the positive class if its log-odds exceed -log(ratio),
where the ratio is a false negative's cost over a false positive's. The model's bias therefore
includes the *cost offset*, log(ratio). With more classes, the sites and the finished model predict
the class of least expected cost (see `core/gradients/decisions.py`).

Either rule needs true probabilities, and clipping distorts them: it shortens the gradients of the
records whose label was unlikely, so that small probabilities come out too small. There are two
remedies.

- *A wider clipping norm*, which leaves a typical record's gradient whole at the decision threshold.
  The cross-entropy does not see the cost offset. This needs the gradients' length to be known.
- *Label weights*, with two classes. The sites multiply each clipped gradient by its label's cost,
  so that the model learns the offset. At the threshold both labels' gradients are then equally
  long, and no clipping norm can move it. But the cheaper label's records count for less against the
  noise, which costs a linear model on a small table more than a wider norm does.
"""

import math

import numpy as np

from flower_raco.assessment.costs import cost_offset
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.gradients.decisions import CostMatrix, decides_by_costs, regrets_of

_MAX_WIDENING = 1.8
"""The largest factor on the clipping norm. On a small table, more would add too much noise."""


class CostTerms:
    """What a job's costs add to training. Without costs, every term is neutral.

    Args:
        costs: The job's matrix of costs, which may be empty.
        knows_norms: Whether the algorithm sets the clipping norm from the gradients' known length.

    Attributes:
        offset: What the costs add to the logit of a model of two classes.
        label_weights: The factor on each label's clipped gradients, or None if there are none.
        shifts: The offset of each class that the cross-entropy does not see, or 0 if there is none.
    """

    def __init__(self, costs: CostMatrix, knows_norms: bool) -> None:
        self._costs, self.offset = costs, cost_offset(costs)
        self.label_weights: Floats | None = None
        self.shifts: Floats | float = 0.0
        if self.offset and knows_norms:
            self.shifts = np.array([0.0, self.offset])
        elif self.offset:
            self.label_weights = regrets_of(costs).max(axis=1) / regrets_of(costs).max()

    def weighted(self, sizes: Floats) -> Floats:
        """Return each class's size, with each record counted by its label's weight.

        Args:
            sizes: The number or the share of the records in each class.
        """
        return sizes if self.label_weights is None else sizes * self.label_weights

    def mean_weight(self, sizes: Floats) -> float:
        """Return the mean of the records' label weights.

        Args:
            sizes: The positive number or share of the records in each class.
        """
        return float(self.weighted(sizes).sum() / sizes.sum())

    def widened(self, clip: float, row_norm: float) -> float:
        """Return a clipping norm that spares the gradients of records near the decision threshold.

        Args:
            clip: The clipping norm that would suit the noise without costs.
            row_norm: The typical norm of the gradient of a logit.
        """
        if decides_by_costs(self._costs):
            residual = math.sqrt(2)  # The distance between two classes' one-hot labels.
        elif np.any(self.shifts):
            residual = 1 / (1 + math.exp(-abs(self.offset)))
        else:
            return clip
        return max(clip, min(_MAX_WIDENING * clip, residual * row_norm))


def with_moved_threshold(
    parameters: Floats, biases: Ints, earlier: CostMatrix, costs: CostMatrix
) -> Floats:
    """Return a warm start's parameters, with the earlier costs' offset replaced by the new costs'.

    Args:
        parameters: The earlier run's parameters.
        biases: The indices of the logits' biases in the flat parameters.
        earlier: The earlier run's costs, which may be empty.
        costs: The new run's costs, which may be empty.
    """
    moved = parameters.copy()
    moved.flat[biases] += cost_offset(costs) - cost_offset(earlier)
    return moved
