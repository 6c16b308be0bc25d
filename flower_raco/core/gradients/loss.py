"""The per-record loss, as functions of a batch of logits.

A record with logits z, label y and a row w of the server's table of prices has the loss

    cross_entropy(sharpness * (z - shifts), y) + w . softmax(temperature * z)

and the mean of that over records has the gradient of the Lagrangian. Arrays here are laid out as
(classes, records), since NumPy reduces slowly along a short last axis.
"""

import math
from typing import NamedTuple

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Placed, namespace

MAX_SOFTMAX_SLOPE_NORM = math.sqrt(2)
"""The limit on the norm of a nearness with more than two classes: that of a tie between two."""


class Penalties(NamedTuple):
    """Each record's prices, and its `shares` at the temperature."""

    prices: Placed
    shares: Placed
    temperature: float


def shares(logits: Placed, factor: float = 1.0) -> Placed:
    """The probability of each class that has a logit, from the logits times the factor."""
    xp = namespace(logits)
    if len(logits) == 1:
        odds = exact.exp(-factor * abs(logits))  # Of the less likely class.
        return xp.maximum(odds, logits > 0) / (1 + odds)
    powers = exact.exp(factor * (logits - xp.amax(logits, 0)))
    return powers / exact.ordered_sum(powers)


def probabilities(logits: Placed) -> Placed:
    """The softmax of the logits. A single logit is that of the second of two classes."""
    found = shares(logits)
    return namespace(logits).concatenate([1 - found, found]) if len(logits) == 1 else found


def predictions(logits: Placed) -> Placed:
    if len(logits) > 2:
        return logits.argmax(0)
    return 1 * (logits[-1] > (logits[0] if len(logits) == 2 else 0))


def softmax_slope(soft: Placed) -> Placed:
    """4 p (1 - p) for each of the `shares` p. It is 1 where a class ties with one other.

    Two classes have one such number. More are scaled down to a norm of `MAX_SOFTMAX_SLOPE_NORM`, which
    ties among three to five would exceed. Shares that are not numbers get zeros.
    """
    xp, soft = namespace(soft), soft[1:] if len(soft) == 2 else soft
    near = 4 * soft * (1 - soft)
    near[xp.isnan(near)] = 0
    return (
        near
        if len(near) == 1
        else near / (exact.lengths(near) / MAX_SOFTMAX_SLOPE_NORM).clip(min=1)
    )


def logit_gradients(
    fitted: Placed, labels: Placed, sharpness: float, priced: Penalties | None = None
) -> Placed:
    """The gradient of each record's loss with respect to its logits.

    Args:
        fitted: The `shares` that the cross-entropy sees.
        labels: Each record's class.
        sharpness: The factor on the logits in `fitted`.
        priced: The loss's second term, if there are prices.
    """
    xp = namespace(labels)
    own = xp.arange(max(len(fitted), 2), device=labels.device)[-len(fitted) :, None]
    gradients = sharpness * (fitted - 1.0 * (own == labels))
    if priced:
        prices, soft, temperature = priced
        relative = prices[1:] - prices[0] if len(fitted) == 1 else prices
        gradients += temperature * soft * (relative - exact.ordered_sum(soft * relative))
    return gradients
