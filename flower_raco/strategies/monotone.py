"""Keeps the effects of the columns that a job declares `monotone` in order.

A column's *levels* are its effects at the values that have an order: each declared category, the
knots of a shape function, or the two ends of a straight line. Blanks, special values and undeclared
values have no level. A column is monotone if no level is below the one before it (or above it, if
the column is decreasing), which is a set of linear inequalities in the model's parameters.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import listing
from flower_raco.core.models.families import ModelFamily
from flower_raco.core.spec.columns import Column
from flower_raco.core.spec.schema import PIECES, Schema

MAX_STEPS = 1_000
"""The most steps from one level to the next in a job. A projection's time is cubic in them."""
_MIN_RISE = 1e-8
"""The least rise of a shape function from knot to knot.

A flat piece is a line plus hat functions that cancel it, so rounding would make it wobble.
"""
_JITTER = 1e-10
"""Added to the inequalities' correlations with themselves, so that rounding keeps them definite."""
_KNOTS = np.linspace(-1, 1, PIECES + 1)
_NONE_UNUSED = np.zeros(0, np.int64)


def require_monotone_fit(schema: Schema, family: ModelFamily, strategy: str) -> None:
    """Check that a job's model can be made to obey its monotone columns exactly.

    Args:
        schema: The description of the data.
        family: The family of the job's model.
        strategy: The name of the job's strategy.

    Raises:
        ValueError: If it cannot. The message names the columns and the cause.
    """
    names = [name for name, column in schema.columns.items() if column.monotone]
    if not names:
        return
    problem = None
    if not family.has_coefficients:
        problem = "needs a linear or an additive model; in a network the columns act together"
    elif strategy == "qop":
        problem = "cannot be kept by qop, and so not in a regression"
    elif len(schema.classes) > 2:
        problem = "needs two classes; with more, there is no single score to keep in order"
    if problem:
        raise ValueError(f"monotone (on {listing(map(repr, names), 3)}) {problem}")
    features = schema.features
    ways = {schema.columns[name].reads(name): name for name in names}
    for name in names:
        if name not in features:
            raise ValueError(f"{name!r} has feature = false, and so cannot be monotone")
    for name, column in features.items():
        twin = ways.get(column.reads(name), name)
        if column.monotone != features[twin].monotone:
            raise ValueError(
                f"{name!r} reads the same cells as {twin!r}, and could reverse its order; "
                f'give both monotone = "{features[twin].monotone}"'
            )
    steps = sum(len(chain.features) - 1 or 1 for chain in _chains(schema))
    if steps > MAX_STEPS:
        raise ValueError(
            f"the monotone columns have {steps:,} steps between categories or knots, and the "
            f"limit is {MAX_STEPS:,}; merge categories, or declare fewer columns monotone"
        )


def without_order(column: Column) -> Column:
    """Return a column without its key `monotone`, which has no part in reading or encoding cells.

    Args:
        column: An entry of `[data.columns]`.
    """
    return column.model_copy(update={"monotone": None})


class _Chain(NamedTuple):
    """Where a monotone column's levels are among the model's parameters."""

    sign: int
    """1 for an increasing column, and -1 for a decreasing one."""
    features: Ints
    """The one-hot or hat feature of each level, in order. A straight line has none."""
    slope: int | None
    """The feature that holds a number or a date itself, or None for categories."""


def _chains(schema: Schema) -> list[_Chain]:
    """Return the levels' features for each monotone column."""
    chains = []
    for name, span in schema.feature_slices.items():
        column = schema.columns[name]
        if not column.monotone:
            continue
        sign = 1 if column.monotone == "increasing" else -1
        if column.categories:
            chains.append(_Chain(sign, np.arange(span.start, span.stop - 1), None))
        else:
            hats = schema.hats_in(span)
            chains.append(_Chain(sign, np.arange(hats.start, hats.stop), span.start))
    return chains


class MonotoneProjection:
    """Finds the nearest model whose monotone columns are in order.

    Distance is measured in the whitened space, where it is about the change in the rows' logits. So
    a rare category gives way to a common one, and a correlated column makes up for what a monotone
    column may not do. Without monotone columns, every method returns its argument.

    Args:
        schema: The description of the table.
        whitening: The matrix that whitens the rows, or None to measure in the parameters' space.
        unused: The one-hot features that no row seems to have. Their weights are only noise, so
            they do not move their neighbours.
    """

    def __init__(
        self, schema: Schema, whitening: Floats | None = None, unused: Ints = _NONE_UNUSED
    ) -> None:
        self.whitening, self.unused = whitening, unused
        self._chains = _chains(schema)
        rises = [rise for chain in self._chains for rise in self._rises_of(chain)]
        self.count = len(rises)
        """The number of inequalities."""
        if not rises:
            return
        entries = [(row, *entry) for row, rise in enumerate(rises) for entry in rise.items()]
        rows, features, weights = map(np.array, zip(*entries, strict=True))
        matrix = scipy.sparse.csr_array((weights, (rows, features)), (len(rises), schema.width))
        normals: Any = matrix if whitening is None else matrix @ whitening
        gram = (matrix @ matrix.T).toarray() if whitening is None else normals @ normals.T
        lengths = np.sqrt(gram.diagonal())
        self._rises = scipy.sparse.diags_array(1 / lengths) @ matrix
        self._normals: Any = scipy.sparse.diags_array(1 / lengths) @ normals
        correlations = gram / np.outer(lengths, lengths) + _JITTER * np.eye(len(rises))
        self._root = np.linalg.cholesky(correlations)

    def nearest(self, parameters: Floats) -> Floats:
        """Return the nearest parameters that are in order, up to rounding and unused features.

        Args:
            parameters: One model or several, with the features as the last axis.
        """
        if not self.count:
            return parameters
        moves = self._multipliers(parameters) @ self._normals
        moves = moves if self.whitening is None else moves @ self.whitening.T
        return np.asarray(parameters + moves.reshape(parameters.shape))

    def free_part(self, moves: Floats, parameters: Floats) -> Floats:
        """Return what is left of small moves after the projection, which keeps tied levels tied.

        Args:
            moves: Moves in the whitened space, with the features as the last axis.
            parameters: The model that they start from, before it is projected.
        """
        if not self.count:
            return moves
        tied = scipy.linalg.orth(self._normals[self._multipliers(parameters)[0] > 0].T)
        return np.asarray(moves - moves @ tied @ tied.T)

    def exact(self, parameters: Floats) -> Floats:
        """Return nearly ordered parameters with the order made exact.

        An unused category is moved, if need be, to the level of its neighbour. Any other level
        moves only by a rounding error.

        Args:
            parameters: One model or several from `nearest`, with the features as the last axis.
        """
        exact = parameters.copy() if self._chains else parameters
        for sign, features, slope in self._chains:
            levels = sign * exact[..., features]
            if slope is None:
                used = np.where(np.isin(features, self.unused), np.inf, levels)
                next_used = np.minimum.accumulate(used[..., ::-1], axis=-1)[..., ::-1]
                levels = np.maximum.accumulate(np.minimum(levels, next_used), axis=-1)
            elif len(features):
                line = sign * exact[..., [slope]] * _KNOTS - _MIN_RISE * np.arange(PIECES + 1)
                levels = np.maximum.accumulate(levels + line, axis=-1) - line
            else:
                exact[..., slope] = sign * np.maximum(sign * exact[..., slope], 0)
            exact[..., features] = sign * levels
        return exact

    def _multipliers(self, parameters: Floats) -> Floats:
        """Return how hard each inequality pushes each model, as (models, inequalities).

        They solve the dual of the projection, which is a non-negative least-squares problem.
        """
        rises = self._rises @ parameters.reshape(-1, parameters.shape[-1]).T
        targets = scipy.linalg.solve_triangular(self._root, -rises, lower=True).T
        limit = 30 * self.count  # SciPy's own limit on iterations is too low for long ties.
        return np.array([scipy.optimize.nnls(self._root.T, t, maxiter=limit)[0] for t in targets])

    def _rises_of(self, chain: _Chain) -> list[dict[int, float]]:
        """Return the rise from each level to the next, as the weight of each feature in it."""
        sign, features, slope = chain
        used = features[~np.isin(features, self.unused)].tolist()
        rises = [{low: -1.0 * sign, high: 1.0 * sign} for low, high in pairwise(used)]
        if slope is None:
            return rises
        return [rise | {slope: sign * 2 / PIECES} for rise in rises or [{}]]
