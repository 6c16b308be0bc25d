"""Record how often each column was blank in training, and warn if new rows have far more blanks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from flower_raco.assessment.results import ReportModel, percentage
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    from flower_raco.core.records.encoding import ParsedTable

_NOISE_SIGMAS = 3.0
"""This many standard deviations of noise are added to the training share before comparing."""
_SIGNIFICANCE = 0.001
"""The highest probability that sampling error in the new rows alone triggers a column's warning."""
_ODDS_RATIO = 2.0
"""The odds of a blank must grow by this factor. Unlike a share, odds can double when it is high."""
_MIN_EXCESS = 0.02
"""The extra blanks must be at least this share of the rows, since any large table has a few."""


class BlankShare(ReportModel):
    """The released share of a column's cells that were empty, unreadable or undeclared."""

    share: Annotated[float, Field(ge=0, le=1)]
    """The noisy share, clipped to lie between 0 and 1."""
    noise: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    """The standard deviation of the noise in `share`."""


def blank_shares(schema: Schema, means: Floats, noise: float) -> dict[str, BlankShare]:
    """Return the share of blanks in each column whose last feature indicates a blank.

    Args:
        schema: The job's schema.
        means: The released mean of each feature.
        noise: The standard deviation of the noise in each mean.
    """
    indicators = schema.indicators
    return {
        name: BlankShare(share=float(means[features.stop - 1].clip(0, 1)), noise=noise)
        for name, features in schema.feature_slices.items()
        if name in indicators or schema.columns[name].categories
    }


def excess_blanks(parsed: "ParsedTable", trained: dict[str, BlankShare]) -> Iterator[str]:
    """Yield a warning for each column that is blank far more often than it was in training.

    The excess must be too large to come from the privacy noise or from sampling error.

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
        share, margin = trained[name].share, _NOISE_SIGMAS * trained[name].noise
        at_higher_odds = _ODDS_RATIO * share / (1 + (_ODDS_RATIO - 1) * share)
        threshold = min(max(at_higher_odds, share + _MIN_EXCESS) + margin, 1)
        if bdtrc(blanks - 1, rows, threshold) < _SIGNIFICANCE:  # P(at least this many blanks).
            kind = "undeclared" if column.categories else "unreadable"
            before = f"at most {percentage(share + margin)}" if share + margin else "none"
            yield (
                f"{column.reads(name)!r} is empty or {kind} in {percentage(blanks / rows)} of the "
                f"rows, against {before} in training; check the column, since the predictions for "
                "those rows may be off"
            )
