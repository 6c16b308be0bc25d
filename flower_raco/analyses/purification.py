"""Rounds a model to the grid of a job with `delta = 0`, and makes the run's folder `pure/`.

`flower_raco.job.purity` has the argument. It needs everything in that folder to follow from public
values and from one list of indices into the grids, which `mixed` may replace.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flower_raco.assessment.results import ConstraintResult, Json
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.job.purity import BIAS_GRID, MIXING_BITS, VERDICTS, WEIGHT_GRID
from flower_raco.report.build import digests_of
from flower_raco.report.report import Report
from flower_raco.run.run import Run

_PUBLIC_KEYS = (
    *("format_version", "private", "epsilon", "neighbours", "conditional", "conditions", "pure"),
    *("trust", "colluders", "person", "weight", "sites", "site_names", "supernodes", "releases"),
    *("title", "purpose", "owner", "strategy", "model", "cost_matrix", "training", "versions"),
)
"""The keys of a run's report that no record affects. Any other is left out of `pure/`."""
_PUBLIC_OF_A_CONSTRAINT = {"name", "limit", "bound", "on"}


def rounded(schema: Schema, model: Floats, means: Floats | None) -> Floats:
    """Return the nearest model on the grids, with a bias that keeps the mean row's logits.

    Args:
        schema: The job's schema.
        model: A linear or additive model's parameters, as (outputs, width) with the bias last.
        means: The noisy mean of each feature, or None if that is not known.
    """
    model = _with_slopes_in_curves(schema, np.nan_to_num(model))
    # Shrinking all the logits alike keeps the likeliest class, where cutting one weight would not.
    model /= max(np.abs(model[:, :-1]).max(initial=0) / WEIGHT_GRID[-1], 1)
    weights = WEIGHT_GRID[_nearest(WEIGHT_GRID, model[:, :-1])]
    lost = 0.0 if means is None else (model[:, :-1] - weights) @ means[:-1]
    return np.column_stack([weights, BIAS_GRID[_nearest(BIAS_GRID, model[:, -1] + lost)]])


def _with_slopes_in_curves(schema: Schema, model: Floats) -> Floats:
    """Return the same additive model, with each monotone curve given by its knots' weights alone.

    Rounding keeps the order of single weights, but not that of a slope plus a knot's weight.
    """
    model = model.copy()
    for name in (name for name in schema.curves if schema.columns[name].monotone):
        features = schema.feature_slices[name]
        line = np.outer(model[:, features.start], np.linspace(-1, 1, PIECES + 1))
        model[:, schema.hats_in(features)] += line
        model[:, features.start] = 0
    return model


def _nearest(grid: Floats, values: Floats) -> Ints:
    """Return the index of the value of a sorted grid that is nearest to each given value."""
    return np.searchsorted((grid[1:] + grid[:-1]) / 2, values)


def mixed(indices: Ints, counts: Ints, bits: int, randomness: Randomness) -> Ints:
    """Return some indices or, with probability exactly 2**-bits, uniformly random ones instead.

    Args:
        indices: One possible output, as an index for each of its parts.
        counts: How many values each part may take.
        bits: The number of random bits that must all be 0 for the output to be replaced.
        randomness: A secret stream.
    """
    if randomness.bits(1, bits)[0]:
        return indices
    drawn, lengths = counts.copy(), np.frexp(counts)[1].astype(np.int64)
    while (is_too_large := drawn >= counts).any():  # Rejecting keeps the draws exactly uniform.
        drawn[is_too_large] = randomness.bits(int(is_too_large.sum()), lengths[is_too_large])
    return drawn


def pure_run(run: Run, randomness: Randomness) -> Run:
    """Return the part of a finished run that may be published with a delta of zero.

    Args:
        run: A run with `delta = 0`, whose model has been `rounded` and then evaluated.
        randomness: A secret stream, for the mixing.
    """
    report, model = run.typed_report, run.parameters
    parts: list[tuple[Ints, int]] = [
        (_nearest(WEIGHT_GRID, model[:, :-1].ravel()), len(WEIGHT_GRID)),
        (_nearest(BIAS_GRID, model[:, -1]), len(BIAS_GRID)),
        (np.array([VERDICTS.index(c.verdict) for c in report.constraints], int), len(VERDICTS)),
    ]
    sizes = [len(indices) for indices, _ in parts]
    counts = np.repeat([count for _, count in parts], sizes)
    output = mixed(np.concatenate([each for each, _ in parts]), counts, MIXING_BITS, randomness)
    weights, biases, verdicts = np.split(output, np.cumsum(sizes[:-1]))
    parameters = np.column_stack([WEIGHT_GRID[weights].reshape(len(biases), -1), BIAS_GRID[biases]])
    state = Linear(run.job.data).state(parameters)
    fields = _public_fields(report) | {
        "constraints": _bare(report.constraints, verdicts),
        "digests": digests_of(run.job, state),
    }
    history = pd.DataFrame({"round": pd.Series(dtype=int)})
    pure = Run(run.job, state, Report(**fields).with_total().as_json(), history)
    pure._earlier = run._earlier  # The model that the run started from is pure too.
    return pure


def _public_fields(report: Report) -> Json:
    """Return the fields of the report of `pure/` that do not depend on the records."""
    fields = {key: value for key, value in report.given.items() if key in _PUBLIC_KEYS}
    if report.start:  # The weight that the new data got follows from their noisy number.
        fields["start"] = report.start.model_copy(update={"share": 1.0})
    return fields | {
        "delta": 0.0,
        "exchanges": 1 + sum(release.count for release in report.releases),
        "priced": bool(report.constraints),
        "finished": "",  # How long a run takes can depend on its records.
        "records": None,
        "warnings": [],
    }


def _bare(results: Sequence[ConstraintResult], verdicts: Ints) -> list[ConstraintResult]:
    """Return the constraints with the verdicts of the given indices, and without any figure."""
    unknown: Json = {"estimate": None, "interval": None, "worst": None}
    return [
        ConstraintResult(
            **result.model_dump(include=_PUBLIC_OF_A_CONSTRAINT), **unknown, verdict=VERDICTS[index]
        )
        for result, index in zip(results, verdicts, strict=True)
    ]
