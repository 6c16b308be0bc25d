"""How much better a model's rates look on the records that it was fitted to than on new ones.

Fitting flips the predictions of about as many records as it has free numbers. So a rate's optimism
grows with their count over the records, while its sampling error falls with the root of the
records. The ratio of the two is the *fit*, and the allowance is a multiple of it.
"""

import math

WITH_LABELS = 1.5
"""How much sampling error is widened for each unit of fit, where a rate depends on the labels.

With little noise, such a rate's optimism was measured at up to 3 deviations for each unit, and an
interval reaches over 2 deviations.
"""
WITHOUT_LABELS = 0.5
"""The same for other rates, in which records that are flipped either way mostly cancel."""
LIKELY_FIT = 0.7
"""The closest fit that a network is expected to reach, however many numbers it has.

Noise keeps it from using most of them: a rare digit's recall was one or two deviations too good.
"""


def fit_of(freedom: float, records: float) -> float:
    """How closely a model with so many free numbers can be fitted to so many records."""
    return freedom / math.sqrt(max(records, 1))


def widening_for(fit: float, reads_label: bool) -> float:
    """The factor on a rate's sampling error that allows for this fit."""
    return 1 + (WITH_LABELS if reads_label else WITHOUT_LABELS) * fit


def optimism_for(fit: float, reads_label: bool) -> float:
    """By how many deviations of its sampling error a network's rate is expected to flatter it.

    Only training's aim relies on this. The verdict is from people who were set aside.

    Args:
        fit: How closely the network could be fitted, as `fit_of` gives it.
        reads_label: Whether the rate depends on the labels.
    """
    return 2 * (widening_for(min(fit, LIKELY_FIT), reads_label) - 1)
