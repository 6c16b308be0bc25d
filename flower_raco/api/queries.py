"""`describe` and `synthesize` as functions, which run in this process."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Unpack, cast

from flower_raco.api.fit import in_process
from flower_raco.core.base.errors import UserError
from flower_raco.core.records.reading import Source
from flower_raco.job.job import JobSource, as_job
from flower_raco.options import KEYWORDS, MAX_ROWS, Options, spelt_out
from flower_raco.queries.asking import Asking
from flower_raco.queries.base import Answer
from flower_raco.queries.describe.description import Description
from flower_raco.queries.synthesize.synthesis import Synthesis

_OF_A_TRAINING = "model", "held_out", "start"
_KEYWORDS = [each for each in KEYWORDS if each.name not in _OF_A_TRAINING]


@spelt_out(_KEYWORDS)
def describe(
    job: JobSource, data: Source | Sequence[Source], **options: Unpack[Options]
) -> Description:
    """Find each column's quantiles or shares privately, at the cost of the job's epsilon.

    The job's bounds may be far too wide. The result's `job` has tight ones, and its `table` has
    the figures. `options` are those of `fit` that need no model.
    """
    return cast(Description, ask("describe", job, data, options))


@spelt_out(_KEYWORDS)
def synthesize(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    rows: int | None = None,
    **options: Unpack[Options],
) -> Synthesis:
    """Make a synthetic table privately, at the cost of the job's epsilon. Using it costs no more.

    The result's `table` has so many `rows`, by default as many as the released count. It also has
    `components`, `covariance` and `covariance_noise`. `options` are those of `fit` that need no
    model.
    """
    if rows is not None and not (isinstance(rows, Integral) and 1 <= rows <= MAX_ROWS):
        raise UserError(f"rows must be a whole number from 1 to {MAX_ROWS:,}")
    return cast(Synthesis, ask("synthesize", job, data, options, rows=rows))


def ask(
    name: str, job: JobSource, data: Source | Sequence[Source], options: Options, **settings: Any
) -> Answer:
    """Answer a query on sites in this process."""
    if unused := [key for key in _OF_A_TRAINING if key in options]:
        raise TypeError(f"a query takes no option {unused[0]!r}")
    asking = Asking(name, as_job(job), **settings)
    return in_process(lambda _: asking, asking.job, data, options)
