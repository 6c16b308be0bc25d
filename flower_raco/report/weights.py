"""What a report says about a job's weights."""

from flower_raco.assessment.results import WeightSummary
from flower_raco.core.spec.weight import Weight


def weights_caveat(weight: Weight | None) -> str:
    """Return the sentences on what the guarantee assumes of the weights, or "" without weights.

    Args:
        weight: The job's `data.weight`.
    """
    if not weight:
        return ""
    return (
        f"The weights in “{weight.column}” are taken as given. Weights that were fitted to these "
        "records, as by raking or balancing the classes, are outside the guarantee."
    )


def weighting_note(weight: Weight, measured: WeightSummary | None) -> str:
    """Return the sentences on how the records are weighted, and how many they are worth.

    Args:
        weight: The job's `data.weight`.
        measured: The weights of the records on which the model was measured, if it was.
    """
    text = f"Every figure weights them by “{weight.column}”, up to {weight.max:g}."
    if measured:
        text += (
            " For the intervals, the measured ones are worth about "
            f"{measured.effective_records:,} of equal weight (the effective number)."
        )
    return text
