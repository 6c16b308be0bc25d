"""The class of least expected cost, which a model of three or more classes predicts under costs.

With p the softmax of a record's logits, predicting class k is expected to cost

    expected[k] = sum over labels j of p[j] * regrets[j, k]

where `regrets` is what each prediction costs beyond the correct one. No offsets on the logits can
make the highest logit pick the cheapest class for every matrix. The *decision logits*,
-log(expected), do. They stand in for the logits wherever predictions are made, counted or smoothed.
On the boundary between two classes that leave no probability for a third, they are as steep as the
logits.

A model of two classes needs none of this, as its bias includes the threshold that the costs imply.
Arrays have the shape (classes, records), and no record affects another's values.
"""

from collections.abc import Sequence

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, namespace
from flower_raco.core.gradients import loss

CostMatrix = Sequence[Sequence[float]]
"""The cost of each prediction (column) for each label (row). It is empty in a job without costs."""

_MIN_EXPECTED = 1e-100
"""A floor on an expected cost, which is 0 for a class that is certain.

The largest penalty of any request can be divided by it, and then squared, without overflow.
"""


def decides_by_costs(costs: CostMatrix) -> bool:
    """Return whether a model's prediction can differ from the class with the highest logit.

    Args:
        costs: The costs that the model was trained for, if any.
    """
    return len(costs) > 2


def regrets_of(costs: CostMatrix) -> Floats:
    """Return what each prediction costs beyond the correct one, as (labels, predictions).

    Args:
        costs: A square matrix of costs.
    """
    matrix = np.array(costs, np.float64)
    regrets: Floats = matrix - matrix.diagonal()[:, None]
    return regrets


def decision_logits(logits: DeviceArray, costs: CostMatrix) -> DeviceArray:
    """Return values of which the highest is the prediction. Most models' logits are returned as is.

    Args:
        logits: The model's logits, with shape (outputs, records).
        costs: The costs that the model was trained for, if any.
    """
    if not decides_by_costs(costs):
        return logits
    return -exact.log(_expected(loss.tempered_softmax(logits), regrets_of(costs)))


def predictions(logits: DeviceArray, costs: CostMatrix) -> DeviceArray:
    """Return the index of each record's predicted class. A tie goes to the earlier class.

    Args:
        logits: The model's logits, with shape (outputs, records).
        costs: The costs that the model was trained for, if any.
    """
    return loss.predictions(decision_logits(logits, costs))


def gradients_at_logits(
    at_decisions: DeviceArray, logits: DeviceArray, costs: CostMatrix
) -> DeviceArray:
    """Return a gradient with respect to the logits, from one for the decision logits.

    Args:
        at_decisions: The gradient of a function of the decision logits' softmax. Each record's
            entries therefore add up to 0.
        logits: The model's logits, with shape (outputs, records).
        costs: The costs that the model was trained for, if any.
    """
    if not decides_by_costs(costs):
        return at_decisions
    probabilities, regrets = loss.tempered_softmax(logits), regrets_of(costs)
    relative = at_decisions / _expected(probabilities, regrets)
    return -probabilities * _product(regrets, relative)


def _expected(probabilities: DeviceArray, regrets: Floats) -> DeviceArray:
    """Return each prediction's expected regret, as a share of the largest regret."""
    return _product(regrets.T, probabilities).clip(min=_MIN_EXPECTED)


def _product(regrets: Floats, columns: DeviceArray) -> DeviceArray:
    """Return `regrets @ columns / regrets.max()`, adding each record's terms in a fixed order."""
    rows = (regrets / regrets.max()).tolist()
    terms = (zip(row, columns, strict=True) for row in rows)
    return namespace(columns).stack([sum(cost * each for cost, each in row) for row in terms])
