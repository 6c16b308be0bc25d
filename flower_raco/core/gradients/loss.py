"""The per-record loss and its gradient, as functions of a batch of logits.

A record with logits z and label y has the loss

    cross_entropy(sharpness * (z - offsets), y) + w . softmax(temperature * z)

where w holds the coordinator's penalty for each class in the record's strata (the groups of records
on which the constraints are measured). The mean of this loss over the records has the same gradient
as the Lagrangian of the constrained problem.

Arrays have the shape (classes, records), because NumPy reduces slowly along a short last axis. A
binary model may have a single logit, which is the log-odds of the second class.
"""

import math
from typing import NamedTuple

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, namespace

MAX_SOFTMAX_SLOPE_NORM = math.sqrt(2)
"""The limit on the L2 norm of a record's values of 4p(1 - p), with more than two classes.

Here p is each class's probability. The limit is the norm when two classes tie at p = 1/2.
"""


class Penalties(NamedTuple):
    """The inputs to the loss's penalty term, which enforces the constraints.

    For each record, that term is the dot product of `by_class` and `softmax`.
    """

    by_class: DeviceArray
    """Each record's penalty for predicting each class, with shape (classes, records)."""
    softmax: DeviceArray
    """The class probabilities `tempered_softmax(logits, temperature)`."""
    temperature: float
    """The factor on the logits. A larger one brings the softmax closer to a hard prediction."""


def tempered_softmax(logits: DeviceArray, factor: float = 1.0) -> DeviceArray:
    """Compute the softmax of the scaled logits, or the sigmoid of a single logit.

    Args:
        logits: The logits, with shape (outputs, records).
        factor: The number by which the logits are multiplied first.

    Returns:
        The probability of each class that has a logit, in the shape of `logits`.
    """
    xp = namespace(logits)
    if len(logits) == 1:
        odds = exact.exp(-factor * abs(logits))  # The odds of the less likely class.
        return xp.maximum(odds, logits > 0) / (1 + odds)
    powers = exact.exp(factor * (logits - xp.amax(logits, 0)))
    return powers / exact.ordered_sum(powers)


def probabilities(logits: DeviceArray) -> DeviceArray:
    """Compute the probability of every class.

    Args:
        logits: The logits, with shape (outputs, records).

    Returns:
        The probabilities, with shape (classes, records). A single logit gives two rows.
    """
    softmax = tempered_softmax(logits)
    return namespace(logits).concatenate([1 - softmax, softmax]) if len(logits) == 1 else softmax


def predictions(logits: DeviceArray) -> DeviceArray:
    """Return the index of each record's most likely class. A tie goes to the earlier class.

    Args:
        logits: The logits, with shape (outputs, records).
    """
    if len(logits) > 2:
        return logits.argmax(0)
    return 1 * (logits[-1] > (logits[0] if len(logits) == 2 else 0))


def softmax_slope(softmax: DeviceArray) -> DeviceArray:
    """Compute the softmax slope 4p(1 - p) of each probability p. It peaks at 1, where p is 1/2.

    With more than two classes, a record's slopes are clipped to a norm of `MAX_SOFTMAX_SLOPE_NORM`,
    which a tie among three to five classes would exceed.

    Args:
        softmax: The result of `tempered_softmax`. A probability that is NaN gets a slope of 0.

    Returns:
        The slopes, with a column for each record. There is one row for a binary model, and
        otherwise a row for each class.
    """
    xp = namespace(softmax)
    softmax = softmax[1:] if len(softmax) == 2 else softmax
    slopes = 4 * softmax * (1 - softmax)
    slopes = xp.where(xp.isnan(slopes), 0.0, slopes)
    if len(slopes) == 1:
        return slopes
    return slopes / (exact.lengths(slopes) / MAX_SOFTMAX_SLOPE_NORM).clip(min=1)


def logit_gradients(
    fitted: DeviceArray, labels: DeviceArray, sharpness: float, penalties: Penalties | None = None
) -> DeviceArray:
    """Compute the gradient of each record's loss with respect to its logits.

    Args:
        fitted: The probabilities in the cross-entropy: `tempered_softmax` of the logits minus any
            offsets.
        labels: The index of each record's class.
        sharpness: The factor by which the logits were multiplied to compute `fitted`.
        penalties: The term of the loss that enforces the constraints, or None to leave it out.

    Returns:
        The gradients, with shape (outputs, records).
    """
    xp = namespace(labels)
    classes = xp.arange(max(len(fitted), 2), device=labels.device)[-len(fitted) :, None]
    gradients = fitted - xp.asarray(classes == labels, dtype=fitted.dtype, device=labels.device)
    if sharpness != 1:
        gradients *= sharpness
    if penalties:
        gradients += penalty_gradients(penalties)
    return gradients


def penalty_gradients(penalties: Penalties) -> DeviceArray:
    """Compute the gradient of each record's penalty term with respect to the softmax's logits.

    Args:
        penalties: The term of the loss that enforces the constraints.

    Returns:
        The gradients, with shape (outputs, records).
    """
    by_class, softmax, temperature = penalties
    relative = by_class[1:] - by_class[0] if len(softmax) == 1 else by_class
    return temperature * softmax * (relative - exact.ordered_sum(softmax * relative))
