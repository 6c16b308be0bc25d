"""How often each column was blank in training, and whether new rows are blank far more often."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from flower_raco.assessment.results import Reported, percentage
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    from flower_raco.core.records.encoding import Parsed

_DEVIATIONS = 3.0
"""How many deviations of the noise are added to a share in training, before it is compared."""
_CHANCE = 0.001
"""The most chance that a column is named because of the new rows' sampling error alone."""
_TIMES_THE_ODDS = 2.0
"""By how much the odds of a blank must have grown. Odds can double also where most were blank."""
_LEAST_EXCESS = 0.02
"""The share of the rows that the further blanks must make up. Any large table has a few."""


class BlankShare(Reported):
    """The released share of a column's cells that were empty, unreadable or undeclared."""

    share: Annotated[float, Field(ge=0, le=1)]
    noise: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    """The deviation of the noise in the share."""


def blank_shares(schema: Schema, means: Floats, noise: float) -> dict[str, BlankShare]:
    """The share of blanks in each column that has a feature for them.

    Args:
        schema: The table's description.
        means: The released mean of each feature.
        noise: The deviation of the noise in each of those.
    """
    indicators = schema.indicators
    return {
        name: BlankShare(share=float(means[slot.stop - 1].clip(0, 1)), noise=noise)
        for name, slot in schema.feature_slices.items()
        if name in indicators or schema.columns[name].categories
    }


def excess_blanks(parsed: "Parsed", trained: dict[str, BlankShare]) -> Iterator[str]:
    """Describe each column that is blank far more often than it was in training.

    The excess must be clear of both the noise in the released share and the rows' sampling error.

    Args:
        parsed: The rows to predict.
        trained: Each column's released share of blanks in training.
    """
    from scipy.special import bdtrc

    rows = len(parsed.table)
    for name, column in parsed.schema.features.items():
        if name not in trained or not rows:
            continue
        blanks = int((~column.is_known(parsed.column(name))).sum())
        share, doubt = trained[name].share, _DEVIATIONS * trained[name].noise
        at_more_odds = _TIMES_THE_ODDS * share / (1 + (_TIMES_THE_ODDS - 1) * share)
        far_more = min(max(at_more_odds, share + _LEAST_EXCESS) + doubt, 1)
        if bdtrc(blanks - 1, rows, far_more) < _CHANCE:  # The chance of so many blanks or more.
            kind = "undeclared" if column.categories else "unreadable"
            before = f"at most {percentage(share + doubt)}" if share + doubt else "none"
            yield (
                f"{column.reads(name)!r} is empty or {kind} in {percentage(blanks / rows)} of the "
                f"rows, against {before} in training; check the column, since the predictions for "
                "those rows may be off"
            )
