"""The closed form for linear models: a record's gradient is an outer product.

Every matrix product here is exact, so each record's numbers are its own to the last bit.
"""

from dataclasses import dataclass
from functools import cached_property

from flower_raco import exact
from flower_raco.arrays import Placed, added
from flower_raco.data.rows import Rows
from flower_raco.gradients.basis import Basis, Whitened
from flower_raco.gradients.clipping import Forward


class Features:
    """A site's rows, after `exact.round_features`. Indexing picks some of them."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._known: Whitened | None = None

    def __getitem__(self, chosen: Placed) -> "Inputs":
        return Inputs(self, chosen)

    def whitened(self, basis: Basis) -> Whitened:
        """The rows as they are summed, with their norms under the basis.

        The last result is cached, since a training keeps one basis throughout.
        """
        if self._known is None or self._known.basis is not basis:
            self._known = None  # The old copy of the rows goes before the new one is made.
            self._known = basis.whitened(self.rows)
        return self._known


@dataclass(frozen=True, eq=False)
class Inputs:
    """Some of a site's rows."""

    features: Features
    chosen: Placed

    @cached_property
    def rows(self) -> Rows:
        return self.features.rows[self.chosen]

    def whitened(self, basis: Basis) -> Whitened:
        return self.features.whitened(basis)[self.chosen]

    def forward(self, parameters: Placed, basis: Basis) -> Forward:
        """The rows' pass through the linear model. The gradients are in the basis's space.

        The parameters must have been through `exact.coefficients`.
        """
        return Forward(self.rows.times(parameters), lambda each: _Outer(each, self.whitened(basis)))


class _Outer:
    """Per-record gradients, each the outer product of a logit gradient and a row."""

    def __init__(self, logit_gradients: Placed, rows: Whitened) -> None:
        self._logit_gradients, self._rows = logit_gradients, rows
        self.norms = exact.lengths(logit_gradients) * rows.norms

    def sum(self, scales: Placed, onto: Placed | None = None) -> Placed:
        return added(onto, self._rows.sum(self._logit_gradients * scales))
