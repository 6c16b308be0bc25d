"""What the last round says of each cluster: its size, its classes, and what sets it apart."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.spec.columns import Column, NumberColumn, PretrainedColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.queries.columns import CLEAR_SIGMAS

_TRAITS_SHOWN = 3
"""The most columns that are named as setting a cluster apart."""
_LEAST_FIRST_DIFFERENCE, _LEAST_DIFFERENCE = 0.02, 0.1
"""The least differences, in features, that are worth naming: a cluster's largest, and any other."""
_MOST_SHARE_NOISE = 0.25
"""A class's share is left out if the standard deviation of its noise is above this."""
_FALSE_TRAITS = 0.025
"""About how likely it is that noise alone makes any cluster seem to have more of some feature."""
NOTHING_CLEAR = "no column differs clearly"


@dataclass(frozen=True, eq=False)
class Profiles:
    """The noisy description of each cluster."""

    schema: Schema
    """The schema that the sites were sent."""
    sizes: Floats
    """Each cluster's number of people."""
    size_noise: float
    """The standard deviation of the noise in each size."""
    classes: Floats
    """Each cluster's people of each class, which may be negative. A regression has no columns."""
    class_noise: float
    """The standard deviation of the noise in each class's released count."""
    means: Floats
    """Each cluster's mean features."""
    mean_noise: Floats
    """For each cluster, the standard deviation of the noise in each of its means."""
    spreads: Floats | None
    """Each subspace's sum of squares of each feature, over its noise. It is None for k-means."""

    @classmethod
    def of(
        cls,
        schema: Schema,
        sums: Mapping[str, Floats],
        sigmas: Mapping[str, float],
        centres: Floats,
        radius: float,
        spreads: Floats | None,
        has_classes: bool,
    ) -> Self:
        """Return the profiles that the last round's sums give.

        Args:
            schema: The schema that the sites were sent.
            sums: The round's noisy sums for the clusters that were found, by statistic.
            sigmas: The standard deviation of the noise in each statistic's numbers.
            centres: The points from which the rows' offsets were taken.
            radius: The norm to which the offsets were clipped.
            spreads: Each subspace's sums of squares over their noise, or None for k-means.
            has_classes: Whether the job's label has classes, and is not a number.
        """
        labels, label_sigma = sums["cluster_labels"], sigmas["cluster_labels"]
        # The classes add up to a second measure of each size. Each is weighted by its precision.
        weights = np.array([sigmas["cluster_sizes"] ** -2, label_sigma**-2 / labels.shape[1]])
        sizes = weights @ [sums["cluster_sizes"], labels.sum(axis=1)] / weights.sum()
        size_noise = float(weights.sum() ** -0.5)
        scale = radius / np.maximum(sizes, max(size_noise, 1.0))
        means = centres + scale[:, None] * sums["cluster_sums"][:, :-1]
        # Clipping the counts at 0 here would let each absent class take a share from the others.
        classes = labels + (sizes - labels.sum(axis=1))[:, None] / labels.shape[1]
        classes = classes[:, : None if has_classes else 0]
        noise = scale * sigmas["cluster_sums"]
        sizes = sizes.clip(min=0)
        return cls(schema, sizes, size_noise, classes, label_sigma, means, noise, spreads)

    @property
    def is_clear(self) -> Mask:
        """Whether each cluster's size is clearly above its noise."""
        return self.sizes > CLEAR_SIGMAS * self.size_noise

    def table(self) -> pd.DataFrame:
        """Return a row for each cluster. A share that noise hides is NaN."""
        count, sizes = self.classes.shape[1], np.where(self.sizes > 0, self.sizes, np.nan)
        # A share has the noise of its count and of the size. The second is largest at 100%.
        others = 1 - 1 / max(count, 1)
        noise = np.sqrt(others * self.class_noise**2 + (others * self.size_noise) ** 2) / sizes
        is_known = noise < _MOST_SHARE_NOISE
        shares = np.where(is_known[:, None], (self.classes / sizes[:, None]).clip(0, 1), np.nan)
        names = (f"share_{value}" for value in self.schema.classes)
        columns = {
            "cluster": np.arange(1, len(self.sizes) + 1),
            "size": self.sizes.round().astype(int),
            "size_noise": round(self.size_noise, 1),
            "share": (self.sizes / max(self.sizes.sum(), 1)).round(4),
            **dict(zip(names, shares.T.round(4), strict=False)),
            **({"class_noise": noise.round(4)} if count else {}),
            "sets_it_apart": [self.traits(index) for index in range(len(self.sizes))],
        }
        return pd.DataFrame(columns)

    def traits(self, cluster: int) -> str:
        """Return a text on how a cluster differs most from all the rows, in the columns' units.

        Args:
            cluster: The cluster's index, counting from 0.
        """
        if not self.is_clear[cluster]:
            return NOTHING_CLEAR
        weights = self.sizes / self.sizes.sum()
        overall = weights @ self.means
        # The overall mean includes this cluster, so their difference has less of its noise.
        noises = (np.eye(len(weights))[cluster] - weights) * self.mean_noise
        least = self._clear_sigmas * float(np.linalg.norm(noises))
        found = [
            max(self._differences(name, column, self.means[cluster], overall), default=(0.0, ""))
            for name, column in self.schema.columns.items()
        ]
        texts = [
            text
            for place, (size, text) in enumerate(sorted(found, reverse=True)[:_TRAITS_SHOWN])
            if size > max(least, _LEAST_DIFFERENCE if place else _LEAST_FIRST_DIFFERENCE)
        ]
        return "; ".join([*texts, *self._spread(cluster)]) or NOTHING_CLEAR

    @property
    def _clear_sigmas(self) -> float:
        """How many standard deviations are clear, given how many means are searched for them."""
        return max(CLEAR_SIGMAS, -float(ndtri(_FALSE_TRAITS / self.means.size)))

    def _differences(
        self, name: str, column: Column, own: Floats, overall: Floats
    ) -> Iterator[tuple[float, str]]:
        """Yield each way in which a cluster differs in one column, with its size in features."""
        span = self.schema.feature_slices[name]

        def share(at: int, what: str) -> tuple[float, str]:
            ours, all_rows = np.clip([own[at], overall[at]], 0, 1)
            return abs(own[at] - overall[at]), f"{name} {what} in {ours:.0%} (all: {all_rows:.0%})"

        if isinstance(column, NumberColumn):
            indicators = self.schema.indicator_slices[name]
            cells = [*column.special_cells, "empty"]
            yield from (share(at, f"is {cell}") for at, cell in enumerate(cells, indicators.start))
            ours, all_rows = (
                _mean_amount(column, each, span, indicators) for each in (own, overall)
            )
            if ours is not None and all_rows is not None:
                size = abs(own[span.start] - overall[span.start])
                yield size, f"{name} is about {ours} (all: {all_rows})"
        elif not isinstance(column, PretrainedColumn):
            verb = "is" if column.categories else "has"
            values = [*column.declared, *["empty or undeclared"] * bool(column.categories)]
            shares = [share(at, f"{verb} {value}") for at, value in enumerate(values, span.start)]
            # What a cluster has more of says more than what it lacks, so that is preferred.
            is_more = own[span] > overall[span]
            yield from (each for each, more in zip(shares, is_more, strict=False) if more)

    def _spread(self, cluster: int) -> Iterator[str]:
        """Yield a text on the columns in which a subspace's rows clearly vary most."""
        if self.spreads is None:
            return
        clear = np.where(self.spreads[cluster] > self._clear_sigmas, self.spreads[cluster], 0)
        by_column = {
            name: clear[span].sum()
            for name, span in self.schema.feature_slices.items()
            if not isinstance(self.schema.columns[name], PretrainedColumn)
        }
        half = max(by_column.values(), default=0) / 2
        ranked = sorted(by_column, key=by_column.__getitem__, reverse=True)[:_TRAITS_SHOWN]
        if strongest := [name for name in ranked if by_column[name] > half]:
            yield f"it varies most in {listing(strongest)}"


def _mean_amount(column: NumberColumn, means: Floats, span: slice, indicators: slice) -> str | None:
    """Return a column's mean over its filled cells in its own unit, or None if most are empty."""
    filled = 1 - means[indicators].sum().clip(0, 1)
    if filled < 0.5:
        return None
    (cell,) = column.decode(np.clip([means[span.start] / filled], -1, 1))
    if not isinstance(cell, int | float):
        return str(cell)
    low, high = column.ends
    digits = 3 - int(np.floor(np.log10(abs(cell) + 1 if column.scale == "log" else high - low))) - 1
    return f"{round(cell, digits):,.12g}" + (f" {column.unit}" if column.unit else "")
