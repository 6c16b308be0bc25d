"""The closed form for linear models: a record's gradient is an outer product.

Every matrix product here is exact, so each record's numbers are its own to the last bit.
"""

from dataclasses import dataclass
from typing import NamedTuple

from flower_raco import exact
from flower_raco.arrays import Placed, namespace
from flower_raco.gradients.clipping import Forward

_DIRECTION_BITS = 14
_SIZE_BITS = exact.BITS - _DIRECTION_BITS
"""The bits of a term's size. It gets more than the direction, since it may be far below 1."""
_ENTRIES_AT_ONCE = 2**18
"""How many entries are worked on at a time, to stay in the cache and keep copies small."""


class _Polar(NamedTuple):
    """Rows as their norms, and their directions in whole units of 2**-_DIRECTION_BITS."""

    norms: Placed
    directions: Placed


class Features:
    """A site's rows, after `exact.round_features`. Indexing picks some of them."""

    def __init__(self, values: Placed) -> None:
        self.values = values
        self._known: tuple[Placed | None, _Polar] | None = None

    def __getitem__(self, rows: Placed) -> "Inputs":
        return Inputs(self, rows)

    def polar(self, basis: Placed | None) -> _Polar:
        """The norms and directions of the rows, times the basis if there is one.

        The last result is cached, since a training keeps one basis throughout.
        """
        if self._known is None or not _is_same(self._known[0], basis):
            self._known = None  # The old directions go before the new ones are made.
            self._known = basis, self._polar(basis)
        return self._known[1]

    def _polar(self, basis: Placed | None) -> _Polar:
        xp, step = namespace(self.values), max(_ENTRIES_AT_ONCE // self.values.shape[1], 16)
        found = _Polar(xp.empty_like(self.values[:, 0]), xp.empty_like(self.values))
        for at in range(0, len(self.values), step):
            some = slice(at, at + step)
            columns = self.values[some].T if basis is None else basis.T @ self.values[some].T
            norms = found.norms[some] = exact.lengths(columns)
            found.directions[some] = exact.cut(columns / (norms + (norms == 0)), _DIRECTION_BITS).T
        return found


@dataclass(frozen=True, eq=False)
class Inputs:
    """Some of a site's rows."""

    features: Features
    rows: Placed

    def forward(self, parameters: Placed, basis: Placed | None = None) -> Forward:
        """The rows' pass through the linear model.

        With a basis, the gradients are those of the rows times it.

        The parameters' rows and the basis's columns must have been through `exact.coefficients`.
        """

        def backward(logit_gradients: Placed) -> _Outer:
            norms, directions = self.features.polar(basis)
            return _Outer(logit_gradients, _Polar(norms[self.rows], directions[self.rows]))

        return Forward(parameters @ self.features.values[self.rows].T, backward)

    def within(self, radius: float) -> Placed:
        """Each row clipped to norm `radius` and divided by it, as (features, records).

        This bounds what a row adds to the moments.
        """
        columns = self.features.values[self.rows].T
        return columns / exact.lengths(columns).clip(min=radius)


class _Outer:
    """Per-record gradients, each the outer product of a logit gradient and a row."""

    def __init__(self, logit_gradients: Placed, rows: _Polar) -> None:
        self._logit_gradients, self._rows = logit_gradients, rows
        self.norms = exact.lengths(logit_gradients) * rows.norms

    def sum(self, scales: Placed) -> Placed:
        """The exact sum of scale * gradient. Each record's factors are cut to whole units first."""
        sizes = exact.cut(self._logit_gradients * (scales * self._rows.norms), _SIZE_BITS)
        return sizes @ self._rows.directions


def _is_same(one: Placed | None, other: Placed | None) -> bool:
    return one is other or (one is not None and other is not None and bool((one == other).all()))
