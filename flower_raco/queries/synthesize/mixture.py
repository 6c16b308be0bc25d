"""Fit a distribution over rows to the released moments, and draw synthetic rows from it.

Each label's rows are a mixture of components, within which the columns are independent. Each column
takes one of a finite set of *points*. The mixture's moments then have a closed form, so it is
fitted by gradient descent on their squared errors. It starts with columns that are independent of
each other and of the label, and a prior keeps it near there, so that it fits little of the noise.
A component's *tilts* are the parameters by which it departs from its label's distribution.

This module imports torch, so import it only when a table is needed.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import block_diag
from torch import Tensor

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.spec.columns import FIRST_SPECIAL, Column, ListColumn, NumberColumn
from flower_raco.core.spec.parsing import example_cells
from flower_raco.core.statistics.columns import BlockStatistic, Pairs, Singles
from flower_raco.queries.columns import ColumnCounts
from flower_raco.queries.synthesize.components import ReleasedMoments

FIT_STEPS = 400
"""The number of Adam steps. On public data sets, it brings the errors down to the noise level."""
_LEARNING_RATE = 0.1
_COMPONENTS, _MIN_COMPONENTS = 200, 4
"""The number of mixture components over all labels, and the fewest that one label gets.

Twice as many fitted public data sets no better.
"""
_INITIAL_TILT = 0.2
"""The standard deviation of the components' initial tilts. Identical ones would never separate."""
_STEEPNESS = 3.0
"""The factor on a numeric column's tilts.

To fit strongly correlated columns, a component must be narrow in each of them.
"""
_TILT_PRIOR, _LABEL_PRIOR = 50.0, 12.0
"""The precisions of the priors on the tilts, and on how a category's logit varies with the label.

Without them, noise makes rare categories predict the label. A model then scores better on the
synthetic table than it will on real data.
"""
_POINTS = 65
"""The size of a numeric column's grid. Like Chebyshev nodes, its points are densest at the ends."""
_MAX_INTEGERS = 128
"""An integer column with at most this many possible values has each of them as a point."""
_BOUND_WEIGHT = 8
"""The initial weight of a column's `min` and `max`, relative to its other points.

Zeros and clipped values pile up there.
"""
_NEVER = 1e-30
"""The initial weight of "empty" in a column with no sign of empty cells: too small to grow."""


class _Support:
    """The finite set of values (points) that a synthetic column can take. The last is "empty".

    A number's special values come just before that. A list can take several points at once, each
    independently of the others, and keeps the first `at_most`. It is empty if it takes none.

    Args:
        column: The column as the sites encoded it.
        counts: The column's noisy counts, which show whether it has fractions or empty cells.
        singles: The column's own noisy moments, with shape (labels, terms).
        people: The noisy number of people.

    Attributes:
        features: The encoded value of each point that is an amount, for a number or a date.
        first_guess: The weight of each point at the start of the fit. For a list, its odds.
    """

    def __init__(
        self, column: Column, counts: ColumnCounts, singles: Floats, people: float
    ) -> None:
        self.column, self._counts = column, counts
        if isinstance(column, NumberColumn):
            low, high = math.ceil(column.ends[0]), math.floor(column.ends[1])
            self._lists_integers = counts.is_integer and 0 < high - low < _MAX_INTEGERS
            self.features = -np.cos(np.linspace(0, np.pi, _POINTS))
            if self._lists_integers:
                self.features = column.features_of(np.arange(float(low), high + 1))
            weights = np.ones(len(self.features))
            weights[[0, -1]] = 1 if self._lists_integers else _BOUND_WEIGHT
            if self._lists_integers:
                weights[np.isin(np.arange(low, high + 1), column.parsed_special)] = _NEVER
            found = counts.counts.clip(min=0) + counts.sigma
            special = found[FIRST_SPECIAL:-1] / found[:FIRST_SPECIAL].sum() * weights.sum()
            self.first_guess = np.concatenate([weights, special, [1]])
        elif isinstance(column, ListColumn):
            listed = (column.radius * singles.sum(0)).clip(0, people)
            self.first_guess = (listed + counts.sigma) / (people - listed + counts.sigma)
        else:
            self.first_guess = singles.sum(0).clip(min=0) + counts.sigma
        self.first_guess[-1] *= 1 if counts.has_empty_cells else _NEVER

    def terms(self, statistic: BlockStatistic) -> Tensor:
        """Return what each possible value adds to a statistic, with shape (points, terms)."""
        column = self.column
        if not isinstance(column, NumberColumn):
            return _tensor(np.eye(column.width) / column.radius)
        indicators = np.eye(len(column.special) + 1)
        return _tensor(block_diag(statistic.polynomials(self.features), indicators))

    def probabilities(self, logits: Tensor, tilts: Tensor, pair_terms: Tensor) -> Tensor:
        """Return the probability of each point, with shape (labels, components, points)."""
        if isinstance(self.column, NumberColumn):
            return (logits + _STEEPNESS * tilts @ pair_terms.T).softmax(2)
        if not isinstance(self.column, ListColumn):
            return (logits + tilts).softmax(2)
        listed = (logits + tilts)[..., :-1].sigmoid()
        return torch.cat([listed, (1 - listed).prod(2, keepdim=True)], 2)

    def kept(self, probabilities: Tensor) -> Tensor:
        """Return the probability that each point is drawn, and is not cut off by a list's cap."""
        column = self.column
        if not isinstance(column, ListColumn) or column.at_most == len(column.any_of):
            return probabilities
        # The probability of each number of earlier values, among the numbers that leave room.
        earlier = torch.eye(1, column.at_most).expand(*probabilities.shape[:2], -1)
        has_room = []
        for listed in probabilities[..., :-1, None].unbind(2):
            has_room.append(earlier.sum(2))
            earlier = torch.lerp(earlier, torch.nn.functional.pad(earlier, (1, -1)), listed)
        return probabilities * torch.stack([*has_room, has_room[0]], 2)

    def points(
        self, probabilities: Floats, components: Ints, random: np.random.Generator
    ) -> NDArray[Any]:
        """Draw each row's point, given its component and the (components, points) probabilities.

        The result has an index for each row, or for a list, a mask of shape (rows, values).
        """
        if isinstance(self.column, ListColumn):
            draws = (
                random.random(len(components)) < each[components] for each in probabilities.T[:-1]
            )
            listed = np.column_stack(list(draws))
            return np.asarray(listed & (listed.cumsum(1, np.int16) <= self.column.at_most))
        # Adding i to the CDF of component i lets one search serve all components.
        count, points = probabilities.shape
        below = (
            probabilities.cumsum(1) / probabilities.sum(1, keepdims=True)
            + np.arange(count)[:, None]
        )
        found = np.searchsorted(below.ravel(), components + random.random(len(components)), "right")
        return np.asarray((found - components * points).clip(0, points - 1))

    def cells(self, points: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
        """Convert the result of `points` to table values, with None for empty.

        A number on a grid is jittered around its grid point, unless that point is a bound or the
        grid lists every integer.
        """
        column = self.column
        if isinstance(column, ListColumn):
            words = np.array(list(map(str, example_cells(column.any_of))), dtype=object)
            return np.array([column.separator.join(words[row]) or None for row in points], object)
        if not isinstance(column, NumberColumn):
            return np.array([*example_cells(column.categories), None], dtype=object).take(points)
        last, (low, high) = len(self.features) - 1, column.ends
        is_spread = (points > 0) & (points < last) & (not self._lists_integers)
        positions = points + is_spread * random.uniform(-0.5, 0.5, len(points))
        values = column.values_at(np.interp(positions, np.arange(last + 1), self.features))
        if self._counts.is_integer and math.ceil(low) <= high:
            numbers: list[float] = list(map(int, values.round().clip(np.ceil(low), np.floor(high))))
        else:  # Keep one digit more than is needed to tell the closest points apart.
            gap = np.diff(column.values_at(self.features)).min()
            digits = 1 - math.floor(math.log10(gap or 1e-300))
            numbers = [min(max(round(value, digits), low), high) for value in values.tolist()]
        cells = np.array(list(map(column.cell_of, numbers)), dtype=object)
        others = np.array([*column.special_cells, None], dtype=object)
        cells[points > last] = others[points[points > last] - last - 1]
        return cells


class Mixture:
    """A distribution over rows, which is fitted to noisy moments as soon as it is created.

    Each label has a mixture of components. Within a component, each column independently takes one
    of a finite set of values (points). A point's logit is the sum of a part that depends only on
    the label, and of the component's *tilt*: a weight on each of the point's terms in the moments
    of pairs of columns.

    Args:
        moments: The noisy moments, summed over the sites.
        counts: Each column's noisy counts, by its name.

    Attributes:
        misfit: The root mean squared error of the fitted moments, in standard deviations of their
            noise.
    """

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(self, moments: ReleasedMoments, counts: Mapping[str, ColumnCounts]) -> None:
        schema, singles = moments.schema, moments.singles_by_column
        people = float(moments.sums["sizes"].sum())
        supports = [
            _Support(own, counts[n], singles[n], people) for n, own in schema.columns.items()
        ]
        self._supports, self._sigmas = supports, moments.sigmas
        self._sums = {name: _tensor(sums) for name, sums in moments.sums.items()}
        self._pair_indices = torch.as_tensor(Pairs().indices(schema))
        self._single_terms = [each.terms(Singles()) for each in supports]
        self._pair_terms = [each.terms(Pairs()) for each in supports]

        labels, random = len(moments.sums["sizes"]), torch.Generator().manual_seed(0)
        self._share_logits = torch.zeros(labels, max(_COMPONENTS // labels, _MIN_COMPONENTS))
        self._logits = [_tensor(np.log(each.first_guess)).repeat(labels, 1, 1) for each in supports]
        self._tilts = [
            _INITIAL_TILT * torch.randn(*self._share_logits.shape, terms.shape[1], generator=random)
            for terms in self._pair_terms
        ]
        parameters = [p.requires_grad_() for p in (self._share_logits, *self._logits, *self._tilts)]
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE, betas=(0.9, 0.99))
        for _ in range(FIT_STEPS):
            optimizer.zero_grad()
            torch.autograd.backward(self._errors().sum() + self._prior())
            optimizer.step()
        self.misfit = self._errors().mean().sqrt().item()

    @torch.no_grad()
    def draw(self, rows: int, random: np.random.Generator) -> tuple[Ints, list[NDArray[Any]]]:
        """Draw rows from the distribution, in a random order.

        Args:
            rows: The number of rows.
            random: The source of randomness. It need not be secret, as the moments are already
                differentially private.

        Returns:
            The index of each row's label, and an array of cells for each column.
        """
        people = self._people().double().numpy()
        # Systematic sampling gives each component exactly its share of the rows.
        spaced = random.permutation((np.arange(rows) + random.random()) / rows)
        components = np.searchsorted((people / people.sum()).cumsum()[:-1], spaced, "right")
        points = [
            own.points(each.double().numpy().reshape(people.size, -1), components, random)
            for own, each in zip(self._supports, self._probabilities(), strict=True)
        ]
        cells = [
            own.cells(drawn, random) for own, drawn in zip(self._supports, points, strict=True)
        ]
        return components // people.shape[1], cells

    def _people(self) -> Tensor:
        """Return how many people each mixture component has, with shape (labels, components)."""
        return self._sums["sizes"][:, None] * self._share_logits.softmax(1)

    def _probabilities(self) -> list[Tensor]:
        """Return the probabilities of each column's values, shaped (labels, components, values)."""
        columns = zip(self._supports, self._logits, self._tilts, self._pair_terms, strict=True)
        return [own.probabilities(*parameters) for own, *parameters in columns]

    def _prior(self) -> Tensor:
        """Return the penalty for straying from independent columns, in the unit of `_errors`."""
        columns = zip(self._supports, self._logits, strict=True)
        gaps = [logits - logits.mean(0) for own, logits in columns if own.column.declared]
        tilt_squares = torch.cat(self._tilts, 2).square().sum(2).mean()
        return _TILT_PRIOR * tilt_squares + _LABEL_PRIOR * sum(gap.square().sum() for gap in gaps)

    def _errors(self) -> Tensor:
        """Return the squared error of each moment, divided by the variance of its noise."""
        people = self._people()[:, :, None]
        probabilities = list(map(_Support.kept, self._supports, self._probabilities()))
        by_label = [(people * each).sum(1) for each in probabilities]
        singles = torch.cat(list(map(torch.matmul, by_label, self._single_terms)), 1)
        columns = zip(self._supports, probabilities, self._pair_terms, strict=True)
        means = torch.cat([p if own.column.categories else p @ t for own, p, t in columns], 2)
        pairs = ((people * means).mT @ means).flatten(1).index_select(1, self._pair_indices)
        fitted = {"singles": singles, "pairs": pairs}
        errors = [(fitted[name] - self._sums[name]) / self._sigmas[name] for name in fitted]
        return torch.cat(errors, 1).square()


def _tensor(array: Floats) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
