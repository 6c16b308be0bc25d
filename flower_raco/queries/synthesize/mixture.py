"""Fits a distribution over rows to released moments, and draws rows from it.

Each label's rows are a mixture of *kinds*, within which the columns are independent. A mixture's
moments have a closed form, so it is fitted by descent on their squared errors. It starts from
columns that are independent of each other and of the label, and a prior holds it near there, so
that it fits little of the noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.statistics.columns import Pairs, Singles
from flower_raco.queries.synthesize.components import ReleasedMoments
from flower_raco.queries.synthesize.support import Support

_KINDS, _FEWEST_KINDS = 200, 4
"""How many kinds the labels share. Twice as many fitted the public tables no better."""
_STEPS, _RATE = 400, 0.1
"""On the public tables, so many steps of Adam bring the errors down to the noise."""
_SPREAD = 0.2
"""How far apart the kinds' tilts start, so that they can part ways."""
_STEEPNESS = 3.0
"""The factor on a number's tilts. Closely tied numbers need kinds that are narrow in each."""
_TILT_PRIOR, _LABEL_PRIOR = 50.0, 12.0
"""The precisions of the priors on the mean kind's tilts, and on a category's logit by label.

Without them, noise makes rare categories tell the label, and a rehearsal flatters.
"""


@dataclass(frozen=True, eq=False)
class Mixture:
    weights: Floats
    """Each kind's share of all rows, as (labels, kinds)."""
    chances: list[Floats]
    """For each column, the chance of each point of its support, as (labels, kinds, points)."""
    misfit: float
    """The root of the moments' mean squared error, in deviations of their noise."""

    def draw(self, rows: int, random: np.random.Generator) -> tuple[Ints, list[Ints]]:
        """So many rows in a random order: their labels, and their points in each column."""
        spaced = (np.arange(rows) + random.random()) / rows  # So each kind gets just its share.
        kinds = np.searchsorted(self.weights.cumsum()[:-1], random.permutation(spaced), "right")

        def points(chances: Floats) -> Ints:
            flat = chances.reshape(self.weights.size, -1)
            below = flat.cumsum(1) / flat.sum(1, keepdims=True) + np.arange(len(flat))[:, None]
            found = np.searchsorted(below.ravel(), kinds + random.random(rows), "right")
            within: Ints = (found - kinds * flat.shape[1]).clip(0, flat.shape[1] - 1)
            return within

        return kinds // self.weights.shape[1], [points(each) for each in self.chances]


def fitted(moments: ReleasedMoments, supports: Sequence[Support]) -> Mixture:
    with torch.inference_mode(False), torch.enable_grad():
        model = _Model(moments, supports)
        optimizer = torch.optim.Adam(model.parameters(), _RATE, betas=(0.9, 0.99))
        for _ in range(_STEPS):
            optimizer.zero_grad()
            torch.autograd.backward(model.errors().sum() + model.prior())
            optimizer.step()
    with torch.no_grad():
        people, *chances = (each.double().numpy() for each in (model.people(), *model.chances()))
        return Mixture(people / people.sum(), chances, model.errors().mean().sqrt().item())


class _Model:
    """A point's logit is that of its label, plus the kind's own tilt towards the point's terms."""

    def __init__(self, moments: ReleasedMoments, supports: Sequence[Support]) -> None:
        self._moments, labels = moments, len(moments.sizes)
        kinds, random = max(_KINDS // labels, _FEWEST_KINDS), torch.Generator().manual_seed(0)
        self._singles, self._pairs = _tensor(moments.singles), _tensor(moments.pairs)
        self._sizes, self._places = _tensor(moments.sizes), torch.as_tensor(moments.places)
        self._supports = supports
        self._in_singles = [_tensor(each.blocks(Singles())) for each in supports]
        self._in_pairs = [_tensor(each.blocks(Pairs())) for each in supports]
        self._logits = [_tensor(np.log(each.first_guess)).repeat(labels, 1, 1) for each in supports]
        self._tilts = [
            _SPREAD * torch.randn(labels, kinds, blocks.shape[1], generator=random)
            for blocks in self._in_pairs
        ]
        self._shares = torch.zeros(labels, kinds)

    def parameters(self) -> list[Tensor]:
        return [each.requires_grad_() for each in (self._shares, *self._logits, *self._tilts)]

    def people(self) -> Tensor:
        return self._sizes[:, None] * self._shares.softmax(1)

    def chances(self) -> list[Tensor]:
        each = zip(self._supports, self._logits, self._tilts, self._in_pairs, strict=True)
        return [
            (logits + (tilts if own.column.categories else _STEEPNESS * tilts @ blocks.T)).softmax(
                2
            )
            for own, logits, tilts, blocks in each
        ]

    def prior(self) -> Tensor:
        """The cost of straying from independent columns, in the unit of the `errors`."""
        each = zip(self._supports, self._logits, strict=True)
        apart = [logits - logits.mean(0) for own, logits in each if own.column.categories]
        of_tilts = torch.cat(self._tilts, 2).square().sum(2).mean()
        return _TILT_PRIOR * of_tilts + _LABEL_PRIOR * sum(gaps.square().sum() for gaps in apart)

    def errors(self) -> Tensor:
        """The squared error of each moment, in variances of its noise."""
        people, chances = self.people()[:, :, None], self.chances()
        of_labels = [(people * each).sum(1) for each in chances]
        singles = torch.cat(list(map(torch.matmul, of_labels, self._in_singles)), 1)
        means = zip(self._supports, chances, self._in_pairs, strict=True)
        terms = torch.cat([c if own.column.categories else c @ b for own, c, b in means], 2)
        pairs = ((people * terms).mT @ terms).flatten(1).index_select(1, self._places)
        errors = (
            (singles - self._singles) / self._moments.single_sigma,
            (pairs - self._pairs) / self._moments.pair_sigma,
        )
        return torch.cat(errors, 1).square()


def _tensor(array: Floats) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
