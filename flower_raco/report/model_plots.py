"""Plots of a trained model: its ROC, precision-recall and calibration curves."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from flower_raco.assessment.calibration import sliced_counts
from flower_raco.assessment.results import Calibration, ClassRates, ProbabilityBin
from flower_raco.core.base.arrays import Floats
from flower_raco.report.panels import QUARTERS, LinePanel, Series, SmallMultiples
from flower_raco.report.plots import BLUE, ORANGE, RED

CLASS_COLOURS = BLUE, ORANGE, "#2a7f45", "#8a4fb0", RED, "#0b7f8a", "#7a6a00", "#555"
"""The colour of each class's curves. Any further classes are not drawn."""
_AXIS_ENDS = 0.04, 0.2, 0.4, 0.6, 1.0
"""The allowed upper ends of a probability axis, chosen so that ticks at its quarters are round."""
_MIN_SIGMAS = 4.0
"""A ratio is drawn only if its denominator exceeds this many standard deviations of the noise."""


def score_plot(
    calibration: Calibration,
    rates: Sequence[ClassRates],
    stated: Sequence[ProbabilityBin] | None = None,
) -> SmallMultiples:
    """Return the ROC curve, the precision-recall curve and the calibration plot of each class.

    Args:
        calibration: The run's score histograms and calibration curves.
        rates: Each class's share, prediction rate and recall. A binary model's recall is marked
            with a dot on the ROC and precision-recall curves.
        stated: A validation's points for the calibration plot. Without them, the plot shows the
            probabilities of the calibration curves.
    """
    roc, precision, observed = list[Series](), list[Series](), list[Series]()
    least = _MIN_SIGMAS * calibration.noise
    for colour, scores in zip(CLASS_COLOURS, calibration.classes, strict=False):
        slices = sliced_counts(calibration, scores)
        false, true = slices.reshape(2, -1)[:, ::-1].cumsum(axis=1)  # Positives at each threshold.
        if min(false[-1], true[-1]) <= 0:
            continue
        roc.append(Series(colour, np.append(0, false / false[-1]), np.append(0, true / true[-1])))
        shown = false + true > least
        precision.append(
            Series(colour, true[shown] / true[-1], true[shown] / (false + true)[shown])
        )
        sizes, fitted = np.sum(scores.released, axis=0), slices.sum(axis=2)
        shown = (sizes > least) & fitted.any(axis=0)
        probabilities = fitted[1, shown] / fitted[:, shown].sum(axis=0)
        shares = np.array(scores.released[1])[shown] / sizes[shown]
        if stated is not None:
            own = [
                (each.probability, each.observed) for each in stated if each.value == scores.value
            ]
            probabilities, shares = np.reshape(own, (-1, 2)).T
        observed.append(Series(colour, probabilities, shares.clip(0, 1)))
    recall = rates[-1].recall.estimate if len(rates) == 2 else None
    on_roc = [_point_at(recall, line, line.y) for line in roc if recall]
    on_precision = [_point_at(recall, line, line.x) for line in precision if recall and len(line.x)]

    highest = max((np.max([dots.x, dots.y], initial=0) for dots in observed), default=1)
    end = next(end for end in _AXIS_ENDS if highest <= end)
    observed = [Series(colour, x / end, y / end) for colour, x, y in observed]
    ticks = [(position, f"{position * end:g}") for position, _ in QUARTERS]
    labels = f"{'calibrated' if stated is None else 'stated'} probability", "share with the label"
    panel = partial(LinePanel, height=170)
    return SmallMultiples(
        [
            panel("ROC curve", "false positive rate", "recall", roc, on_roc, (0, 1)),
            panel("Precision against recall", "recall", "precision", precision, on_precision),
            panel("Calibration", *labels, (), observed, (0, 1), ticks, ticks),
        ]
    )


def _point_at(recall: float, line: Series, recalls: Floats) -> Series:
    """Interpolate the point of a curve at `recall`. `recalls` is the curve's `x` or its `y`."""
    return Series(line.colour, *(np.interp([recall], recalls, each) for each in (line.x, line.y)))
