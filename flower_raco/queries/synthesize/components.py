"""The noisy moments that `synthesize` releases, and the principal components that they imply."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.linalg import eigh

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import ListColumn, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.columns import Pairs, Singles

_RANK = 10
"""The number of components that are kept. Later ones are mostly noise, or too alike to separate."""
_DRAWS = 30
"""The number of simulated noise draws. They estimate the noise's effect to within about 1/8."""


@dataclass(frozen=True, eq=False)
class ReleasedMoments:
    """The noisy sums to which a synthetic table is fitted.

    Attributes:
        schema: The description of the columns that was sent to the sites.
        sums: The statistics "sizes", "singles" and "pairs", each with one row for each label. They
            hold the numbers of people, and the moments of single columns and of pairs of columns.
        sigmas: The standard deviation of the noise in each statistic.
    """

    schema: Schema
    sums: dict[str, Floats]
    sigmas: dict[str, float]

    @property
    def singles_by_column(self) -> dict[str, Floats]:
        """The noisy moments of each single column, by its name, with shape (labels, moments)."""
        spans = zip(self.schema.columns, Singles().spans(self.schema), strict=True)
        return {name: self.sums["singles"][:, span] for name, span in spans}


def principal_components(
    moments: ReleasedMoments, columns: Collection[str], indicators: Collection[str]
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Find the top principal components of some columns' features, over all labels.

    The effect of the privacy noise is estimated by adding simulated noise of the same size again.

    Args:
        moments: The noisy moments, summed over the sites.
        columns: The names of the columns to include.
        indicators: The numeric and date columns that also have an "is empty" feature.

    Returns:
        A table with one row for each component and feature, the covariance matrix rebuilt from
        these components, and the standard deviation of the noise in each entry of that matrix.
    """
    random, labels = np.random.default_rng(0), len(moments.sums["sizes"])
    pooled = {name: sums.sum(0, keepdims=True) for name, sums in moments.sums.items()}
    sigmas = {name: sigma * labels**0.5 for name, sigma in moments.sigmas.items()}
    full = _covariance(replace(moments, sums=pooled), columns, indicators)
    variances, directions = _top_eigenvectors(full)
    low_rank = directions * variances @ directions.T
    squares = [np.zeros_like(each) for each in (variances, variances, directions, low_rank)]
    for _ in range(_DRAWS):
        noisier = replace(moments, sums={n: random.normal(pooled[n], sigmas[n]) for n in pooled})
        new_variances, turned = _top_eigenvectors(_covariance(noisier, columns, indicators))
        cosines = (turned * directions).sum(0)
        errors = (
            new_variances - variances,
            np.degrees(np.arccos(np.abs(cosines).clip(max=1))),
            turned * np.copysign(1, cosines) - directions,
            turned * new_variances @ turned.T - low_rank,
        )
        squares = [total + error**2 for total, error in zip(squares, errors, strict=True)]
    variance_noise, angle_noise, loading_noise, noise = (np.sqrt(s / _DRAWS) for s in squares)
    by_component = {
        "component": np.arange(1, len(variances) + 1),
        "variance": variances,
        "variance_noise": variance_noise,
        "share": variances / max(np.trace(full), variances.sum(), 1e-300),
        "angle_noise": angle_noise,
    }
    table = pd.DataFrame(
        {title: values.repeat(len(full)) for title, values in by_component.items()}
    )
    table["feature"] = np.tile(full.index, len(variances))
    table["loading"], table["loading_noise"] = directions.T.ravel(), loading_noise.T.ravel()
    names = full.index
    return table, pd.DataFrame(low_rank, names, names), pd.DataFrame(noise, names, names)


def _covariance(
    pooled: ReleasedMoments, columns: Collection[str], indicators: Collection[str]
) -> pd.DataFrame:
    """Compute the covariance of a linear model's features from moments summed over all labels.

    The sum of a number's squares follows from its second Chebyshev polynomial, 2 x**2 - 1.
    """
    schema, people = pooled.schema, max(float(pooled.sums["sizes"][0]), 1.0)
    spans = dict(zip(schema.columns, Pairs().spans(schema), strict=True))
    products = np.zeros((max(span.stop for span in spans.values()),) * 2)
    products.flat[Pairs().indices(schema)] = pooled.sums["pairs"][0]
    # For each feature: its index in `products`, its weight there, its sum and its sum of squares.
    features: dict[str, tuple[int, float, float, float]] = {}
    for name, (singles,) in pooled.singles_by_column.items():
        column, indices = schema.columns[name], range(spans[name].start, spans[name].stop)
        if name not in columns:
            continue
        if isinstance(column, NumberColumn):
            first, second = singles[:2] / Singles.weights[:2]
            amounts = people - singles[len(Singles.weights) :].sum()
            features[name] = indices[0], Pairs.weights[0], first, (second + amounts) / 2
        values = column.special_cells if isinstance(column, NumberColumn) else column.declared
        titles = [f"{'has' if isinstance(column, ListColumn) else '='} {value}" for value in values]
        titles += ["is empty"] * (name in indicators or bool(column.declared))
        for at, title in enumerate(titles, -len(values) - 1):
            count = singles[at] * column.radius
            features[f"{name} {title}"] = indices[at], 1 / column.radius, count, count
    chosen, weights, sums, squares = map(np.array, zip(*features.values(), strict=True))
    for name, column in schema.columns.items():
        if isinstance(column, ListColumn):
            own = slice(spans[name].start, spans[name].stop - 1)
            listed = pooled.singles_by_column[name][0, :-1].clip(min=0)
            # No moment pairs a list's values. Assume independence, as far as the cap allows.
            together = np.triu(np.outer(listed, listed), 1) / people
            most = (column.at_most - 1) / 2 * listed.sum() / column.radius
            products[own, own] = together * (most / together.sum() if together.sum() > most else 1)
    moments = (products + products.T)[np.ix_(chosen, chosen)] / np.outer(weights, weights)
    covariance = (moments + np.diag(squares)) / people - np.outer(sums, sums) / people**2
    return pd.DataFrame(covariance, list(features), list(features))


def _top_eigenvectors(covariance: pd.DataFrame) -> tuple[Floats, Floats]:
    """Return the top eigenvalues, and their vectors as columns whose largest entry is positive."""
    width = len(covariance)
    variances, directions = eigh(covariance, subset_by_index=(max(width - _RANK, 0), width - 1))
    largest = np.take_along_axis(directions, np.abs(directions).argmax(0)[None], 0)
    return variances[::-1].clip(min=0), (directions * np.sign(largest))[:, ::-1]
