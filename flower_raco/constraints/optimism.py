"""How much better a model's rates look on the records that it was fitted to than on new ones."""

import math

OPTIMISM = 1.0
"""The allowance for each free number, in a rate's sampling deviations, times the root of the rows.

Fitting flips the predictions of about as many records as it has free numbers, so a rate's optimism
grows with their count over the rows, while its sampling error falls with the root of the rows.
The factor is measured, on tables with few rows and many features.
"""


def widening_for(freedom: float, records: float) -> float:
    """The factor on sampling error that allows for fitting `freedom` numbers to so many records."""
    return 1 + OPTIMISM * freedom / math.sqrt(max(records, 1))
