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
"""The standard deviations of noise added to a column's share of blanks in training, as a margin."""
_SIGNIFICANCE = 0.001
"""The highest probability that sampling error in the new rows alone triggers a column's warning."""
_ODDS_RATIO = 2.0
"""A warning needs the odds of a blank to grow by this factor from training to the new rows.

Odds are compared because, unlike a share, they can double when blanks are already common.
"""
_MIN_EXCESS = 0.02
"""A warning needs extra blanks in at least this share of rows, since any large table has a few."""


class BlankShare(ReportModel):
    """The noisy share of a column's training values that were blank.

    A value is blank if it is empty, unreadable, or a category that the job does not declare.
    """

    share: Annotated[float, Field(ge=0, le=1)]
    """The noisy share, clipped to lie between 0 and 1."""
    noise: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    """The standard deviation of the noise in `share`."""


def blank_shares(schema: Schema, means: Floats, noise: float) -> dict[str, BlankShare]:
    """Return the noisy share of blank (missing) training values in each column that flags them.

    Such a column's last encoded feature is 1 for a blank, so the mean of that feature is the share.

    Args:
        schema: The job's schema.
        means: The noisy mean of each encoded feature over the training records.
        noise: The standard deviation of the noise in each mean.
    """
    indicators = schema.indicators
    return {
        name: BlankShare(share=float(means[features.stop - 1].clip(0, 1)), noise=noise)
        for name, features in schema.feature_slices.items()
        if name in indicators or schema.columns[name].declared
    }


def excess_blanks(parsed: "ParsedTable", trained: dict[str, BlankShare]) -> Iterator[str]:
    """Yield a warning for each column that is blank far more often than it was in training.

    The excess must be too large to come from the privacy noise or from sampling error.

    Args:
        parsed: The rows to predict.
        trained: Each column's noisy share of blanks in training.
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
            kind = "undeclared" if column.declared else "unreadable"
            before = f"at most {percentage(share + margin)}" if share + margin else "none"
            yield (
                f"{column.reads(name)!r} is empty or {kind} in {percentage(blanks / rows)} of the "
                f"rows, compared with {before} in training; check the column, as predictions for "
                "those rows may be off"
            )
