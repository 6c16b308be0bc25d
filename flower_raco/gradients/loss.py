"""The per-record loss, as functions of a batch of logits.

A record with logits z, label y and a row w of the server's table of prices has the loss

    cross_entropy(sharpness * z, y) + w . softmax(temperature * z)

and the mean of that over records has the gradient of the Lagrangian. Arrays here are laid out as
(classes, records), since NumPy reduces slowly along a short last axis.
"""

import numpy as np

from flower_raco.arrays import Floats, Ints


def probabilities(logits: Floats) -> Floats:
    """Softmax. A single logit is that of the second of two classes."""
    if len(logits) == 1:
        second = 0.5 + 0.5 * np.tanh(0.5 * logits)
        return np.concatenate([1 - second, second])
    powers = np.exp(logits - logits.max(axis=0))
    shares: Floats = powers / powers.sum(axis=0)
    return shares


def predictions(logits: Floats) -> Ints:
    best: Ints = (logits[0] > 0 if len(logits) == 1 else logits.argmax(axis=0)).astype(np.int64)
    return best


def logit_gradients(
    logits: Floats, labels: Ints, prices: Floats, temperature: float, sharpness: float
) -> Floats:
    """The gradient of each record's loss with respect to its logits."""
    fitted = probabilities(sharpness * logits)
    soft = fitted if temperature == sharpness else probabilities(temperature * logits)
    paid = (soft * prices).sum(axis=0)
    own = slice(-len(logits), None)
    is_label = np.arange(len(fitted))[own, None] == labels
    gradients: Floats = sharpness * (fitted[own] - is_label)
    gradients += temperature * soft[own] * (prices[own] - paid)
    return gradients
