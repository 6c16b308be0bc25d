"""Keeps a model's monotone columns in order while `adapt` fits it to one site's records."""

from collections.abc import Callable

import numpy as np
import scipy
from scipy import sparse

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.strategies.monotone import MonotoneProjection

InOrder = Callable[[Floats], Floats]
"""A function from a model's weights to the nearest weights whose monotone columns are in order."""
_PRIOR_ROWS = 10.0
"""Moving a weight costs as if this many more rows had its feature, so that none moves freely."""


def ordering_for(schema: Schema, features: sparse.csr_array, weights: Floats) -> InOrder:
    """Return the function that orders a model with the least change in a site's logits.

    A table that is too wide for its second moments gets the least change in the weights instead.

    Args:
        schema: The job's schema.
        features: The site's features, as (rows, features).
        weights: How many rows each row counts as.
    """
    projection = MonotoneProjection(schema)
    if projection.count and schema.width <= MAX_MOMENTS_WIDTH:
        moments = (features.T @ sparse.diags_array(weights) @ features).toarray()
        root = scipy.linalg.cholesky(moments + _PRIOR_ROWS * np.eye(schema.width))
        projection = MonotoneProjection(schema, np.linalg.inv(root).astype(np.float64))
    return lambda parameters: projection.exact(projection.nearest(parameters))
