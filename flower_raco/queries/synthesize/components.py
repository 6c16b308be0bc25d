"""The moments that `synthesize` has released."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import eigh

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.columns import Pairs, Singles

_SIGMAS = {"sizes": "size_sigma", "singles": "single_sigma", "pairs": "pair_sigma"}


@dataclass(frozen=True, eq=False)
class ReleasedMoments:
    """Noisy sums, each with a row for each label, and the deviations of their noise."""

    schema: Schema
    sizes: Floats
    singles: Floats
    pairs: Floats
    size_sigma: float
    single_sigma: float
    pair_sigma: float

    @property
    def places(self) -> Ints:
        return Pairs().places(self.schema)

    @property
    def by_column(self) -> dict[str, Floats]:
        """Each column's block of the singles."""
        spans = zip(self.schema.columns, Singles().spans(self.schema), strict=True)
        return {name: self.singles[:, span] for name, span in spans}

    def pooled(self) -> Self:
        """The sums over all labels together, as if there were one."""
        sums = {name: getattr(self, name).sum(0, keepdims=True) for name in _SIGMAS}
        sigmas = {name: getattr(self, name) * len(self.sizes) ** 0.5 for name in _SIGMAS.values()}
        return replace(self, **sums, **sigmas)

    def noised_again(self, random: np.random.Generator) -> Self:
        """The sums with a second helping of their noise, which shows what the first has done."""
        each = ((name, getattr(self, name), getattr(self, of)) for name, of in _SIGMAS.items())
        return replace(self, **{name: random.normal(sums, sigma) for name, sums, sigma in each})


RANK = 10
"""How many components are kept. Later ones are mostly noise, or too alike to tell apart."""
_DRAWS = 30
"""How often the noise is drawn anew to see its effect. That is then known to about an eighth."""


def covariance_of(
    pooled: ReleasedMoments, columns: Collection[str], indicators: Collection[str]
) -> pd.DataFrame:
    """The covariance of some columns' features, as a linear model sees them, but for its constant.

    A number's square follows from its second polynomial, which is 2 x**2 - 1.

    Args:
        pooled: The moments of all labels together.
        columns: The columns whose features are wanted.
        indicators: The numbers and dates that have an indicator.
    """
    schema, people = pooled.schema, max(float(pooled.sizes[0]), 1.0)
    spans = dict(zip(schema.columns, Pairs().spans(schema), strict=True))
    products = np.zeros((max(span.stop for span in spans.values()),) * 2)
    products.flat[pooled.places] = pooled.pairs[0]
    features: dict[str, tuple[int, float, float, float]] = {}
    """For each: its place among the terms, its weight there, its sum and that of its square."""
    for name, (own,) in pooled.by_column.items():
        start, categories = spans[name].start, schema.columns[name].categories
        if name in columns and categories:
            for at, title in enumerate([*(f"= {value}" for value in categories), "is empty"]):
                features[f"{name} {title}"] = start + at, 1.0, own[at], own[at]
        elif name in columns:
            first, second = own[:2] / Singles.weights[:2]
            features[name] = start, Pairs.weights[0], first, (second + people - own[-1]) / 2
            if name in indicators:
                features[f"{name} is empty"] = spans[name].stop - 1, 1.0, own[-1], own[-1]
    places, weights, sums, squares = map(np.array, zip(*features.values(), strict=True))
    moments = (products + products.T)[np.ix_(places, places)] / np.outer(weights, weights)
    covariance = (moments + np.diag(squares)) / people - np.outer(sums, sums) / people**2
    return pd.DataFrame(covariance, list(features), list(features))


@dataclass(frozen=True, eq=False)
class Components:
    """The top components. Each `noise` is the deviation that the privacy noise gives a figure."""

    table: pd.DataFrame
    """A row for each component and feature."""
    covariance: pd.DataFrame
    """The covariance that these components alone make up."""
    covariance_noise: pd.DataFrame

    @classmethod
    def of(
        cls, moments: ReleasedMoments, columns: Collection[str], indicators: Collection[str]
    ) -> Self:
        """The components of some columns' features.

        Args:
            moments: The released moments.
            columns: The columns whose features are wanted.
            indicators: The numbers and dates that have an indicator.
        """
        pooled, random = moments.pooled(), np.random.default_rng(0)
        whole = covariance_of(pooled, columns, indicators)
        variances, directions = _top(whole)
        low_rank = directions * variances @ directions.T
        squares = [np.zeros_like(each) for each in (variances, variances, directions, low_rank)]
        for _ in range(_DRAWS):
            others, turned = _top(covariance_of(pooled.noised_again(random), columns, indicators))
            cosines = (turned * directions).sum(0)
            errors = (
                others - variances,
                np.degrees(np.arccos(np.abs(cosines).clip(max=1))),
                turned * np.copysign(1, cosines) - directions,
                turned * others @ turned.T - low_rank,
            )
            squares = [total + error**2 for total, error in zip(squares, errors, strict=True)]
        of_variances, degrees, of_directions, of_low_rank = (np.sqrt(s / _DRAWS) for s in squares)
        each = {
            "component": np.arange(1, len(variances) + 1),
            "variance": variances,
            "variance_noise": of_variances,
            "share": variances / max(np.trace(whole), variances.sum(), 1e-300),
            "angle_noise": degrees,
        }
        loadings = {
            "feature": np.tile(whole.index, len(variances)),
            "loading": directions.T.ravel(),
            "loading_noise": of_directions.T.ravel(),
        }
        table = pd.DataFrame({k: v.repeat(len(whole)) for k, v in each.items()} | loadings)
        matrices = (pd.DataFrame(m, whole.index, whole.columns) for m in (low_rank, of_low_rank))
        return cls(table, *matrices)


def _top(covariance: pd.DataFrame) -> tuple[Floats, Floats]:
    """The largest variances, and their directions as columns whose largest entries are positive."""
    width = len(covariance)
    variances, directions = eigh(covariance, subset_by_index=(max(width - RANK, 0), width - 1))
    largest = np.take_along_axis(directions, np.abs(directions).argmax(0)[None], 0)
    return variances[::-1].clip(min=0), (directions * np.sign(largest))[:, ::-1]
