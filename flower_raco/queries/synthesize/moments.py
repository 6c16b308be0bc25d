"""The moments that `synthesize` has released."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flower_raco.arrays import Floats, Ints
from flower_raco.data.schema import Schema
from flower_raco.statistics.chebyshev import Pairs, Singles

_SIGMAS = {"sizes": "size_sigma", "singles": "single_sigma", "pairs": "pair_sigma"}


@dataclass(frozen=True, eq=False)
class Moments:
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
