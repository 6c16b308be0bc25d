"""The per-record loss, as functions of a batch of logits.

A record with logits z, label y and a row w of the server's table of prices has the loss

    cross_entropy(sharpness * z, y) + w . softmax(temperature * z)

and the mean of that over records has the gradient of the Lagrangian. Arrays here are laid out as
(classes, records), since NumPy reduces slowly along a short last axis.
"""

import math

from flower_raco import exact
from flower_raco.arrays import Placed, namespace

LONGEST_NEARNESS = math.sqrt(2)
"""The limit on the norm of a nearness with more than two classes: that of a tie between two."""


def probabilities(logits: Placed) -> Placed:
    """The softmax of the logits. A single logit is that of the second of two classes."""
    shares = _shares(logits)
    return namespace(logits).concatenate([1 - shares, shares]) if len(logits) == 1 else shares


def predictions(logits: Placed) -> Placed:
    if len(logits) > 2:
        return logits.argmax(0)
    return 1 * (logits[-1] > (logits[0] if len(logits) == 2 else 0))


def nearness(logits: Placed) -> Placed:
    """4 p (1 - p) for each class's probability p. It is 1 where a class ties with one other.

    Two classes share one such number. More are scaled down to a norm of `LONGEST_NEARNESS`, which
    ties among three to five would exceed. Logits that give no probabilities get zeros.
    """
    shares = _shares(logits)[1:] if len(logits) == 2 else _shares(logits)
    near = namespace(logits).nan_to_num(4 * shares * (1 - shares))
    return near if len(near) == 1 else near / (exact.lengths(near) / LONGEST_NEARNESS).clip(min=1)


def logit_gradients(
    logits: Placed, labels: Placed, prices: Placed | None, temperature: float, sharpness: float
) -> Placed:
    """The gradient of each record's loss with respect to its logits."""
    xp, fitted = namespace(logits), _shares(logits, sharpness)
    own = xp.arange(max(len(logits), 2), device=labels.device)[-len(logits) :, None]
    gradients = sharpness * (fitted - 1.0 * (own == labels))
    if prices is not None:
        soft = fitted if temperature == sharpness else _shares(logits, temperature)
        relative = prices[1:] - prices[0] if len(logits) == 1 else prices
        gradients += temperature * soft * (relative - exact.ordered_sum(soft * relative))
    return gradients


def _shares(logits: Placed, factor: float = 1.0) -> Placed:
    """The probability of each class that has a logit, from the logits times the factor."""
    xp = namespace(logits)
    if len(logits) == 1:
        odds = exact.exp(-factor * abs(logits))  # Of the less likely class.
        return xp.where(logits > 0, 1.0, odds) / (1 + odds)
    powers = exact.exp(factor * (logits - xp.amax(logits, 0)))
    return powers / exact.ordered_sum(powers)
