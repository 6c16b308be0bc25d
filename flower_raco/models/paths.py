"""Picks the fastest gradient path that is sure to be right for a network, and its batch size."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flower_raco.data.inputs import Inputs
from flower_raco.device import Device, unless_failing
from flower_raco.errors import UserError, explained
from flower_raco.gradients.failures import KnownGood
from flower_raco.gradients.general import OneByOne, Vectorised
from flower_raco.gradients.layered import Layered
from flower_raco.gradients.padded import Padded
from flower_raco.gradients.path import Called, Path
from flower_raco.gradients.tracing import traced
from flower_raco.models.vetting import Traits, examples_for, tried

_LARGEST_BATCH = 1024
_EFFICIENT_BATCH = 32
"""With fewer records, the work that each batch does once for every parameter begins to tell."""
_MOST_BYTES = 2**30
"""How far a batch may outgrow the device's room in order to be efficient."""
_PROBES = 32
"""How many made-up records test a batch size for even rounding.

Kernels that round by a row's place agree on many a record by luck, but not on so many.
"""
_AGREEMENT = 2e-2
"""How far a path may be from the reference. Rounding alone can flip a unit of a deep network."""


@dataclass(frozen=True)
class Chooser:
    """Tries a network's paths on made-up records. No real one has a say."""

    inputs: Inputs
    traits: Traits
    device: Device
    micro_batch: int | None

    def paths(self, network: Called) -> tuple[Padded, Padded]:
        """The paths for training and for predicting."""
        resting, known_good = twin(network).eval(), self._known_good(network)
        training = self._padded(network, known_good)
        if torch.equal(tried(network, self._examples), tried(resting, self._examples)):
            return training, training
        with torch.no_grad():  # On a GPU, a resting recurrent layer has no backward pass.
            return training, self._padded(resting, known_good)

    @cached_property
    def _examples(self) -> Tensor:
        return self.device.tensor(examples_for(self.inputs))

    def _known_good(self, network: Called) -> KnownGood:
        trained = (parameter for parameter in network.parameters() if parameter.requires_grad)
        return KnownGood(self._examples[:1], [each.detach().clone() for each in trained])

    def _padded(self, network: Called, known_good: KnownGood) -> Padded:
        path = self._fastest(network)
        if type(path) is OneByOne:  # It takes no batches, so padding would only waste time.
            padded = Padded(path, 1, known_good)
        else:
            size = self.micro_batch or self._fitting(path)
            padded = Padded.evenly(path, size, self.probes(network, known_good), known_good)
        known_good.run(path, padded.size)  # If it could not work, a bad record would fail a round.
        return padded

    def _fitting(self, path: Path) -> int:
        """How many records' activations and whole gradients fit the device's room."""
        numbers = 3 * self.traits.activations + 2 * path.whole_entries
        each = path.trained[0].itemsize * numbers
        efficient = min(_EFFICIENT_BATCH, _MOST_BYTES // each)
        return min(max(self.device.room // each, efficient, 1), _LARGEST_BATCH)

    def probes(self, network: Called, known_good: KnownGood) -> Tensor:
        """Made-up records of either sign and many sizes, on which the network does not fail."""
        probes = examples_for(self.inputs, _PROBES)
        sizes = np.logspace(-1, 2, _PROBES - 1)
        for spec, array in zip(self.inputs.arrays, self.inputs.apart(probes), strict=True):
            if not spec.end:
                array[1:] = (2 * array[1:] - 1) * sizes.reshape(-1, *[1] * len(spec.shape))
        placed = self.device.tensor(probes)
        alone = Padded(OneByOne(network, self.traits.outputs), 1, known_good)
        with torch.no_grad():
            return placed[[bool(alone.forward(p[None], 0).logits.isfinite().all()) for p in placed]]

    def _fastest(self, network: Called) -> Path:
        """The fastest path that agrees with one record at a time."""
        reference = OneByOne(network, self.traits.outputs)
        with explained("the model has no gradient"):
            expected = self._outcome(reference)
        if not all(each.isfinite().all() for each in expected):
            raise UserError("the model has no finite gradient on made-up inputs between 0 and 1")

        def agrees(path: Path) -> bool:
            try:
                pairs = zip(self._outcome(path), expected, strict=True)
            except Exception:
                return False
            return all(torch.dist(a, b) <= _AGREEMENT * b.norm() for a, b in pairs)

        return next(filter(agrees, self._faster(network)), reference)

    def _faster(self, network: Called) -> Iterator[Path]:
        example, outputs = network.arguments(self._examples[:1].clone()), self.traits.outputs
        if trace := traced(twin(network), example):  # Tracing can leave stand-ins in a module.
            yield Layered(network, outputs, trace)
        lifted = Vectorised(network, outputs)
        if unless_failing(lambda: lifted.keeps_apart(self._examples[:1])):
            yield lifted

    def _outcome(self, path: Path) -> list[Tensor]:
        forward = path.forward(self._examples, seed=0)
        if not torch.is_grad_enabled():
            return [forward.logits]
        gradients = forward.backward(forward.logits.cos())
        return [forward.logits, gradients.norms, gradients.sum(1 / (1 + gradients.norms)).double()]


def twin(network: Called) -> Called:
    """A copy with the very same parameters and buffers."""
    return copy.deepcopy(network, {id(t): t for t in (*network.parameters(), *network.buffers())})
