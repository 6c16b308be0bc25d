"""Chooses a network's gradient backend and batch size, by trying them on synthetic records.

No real record affects the choice.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flower_raco.core.base.device import Device, unless_failing
from flower_raco.core.base.errors import UserError, as_user_error
from flower_raco.core.gradients.backend import GradientBackend, NetworkAdapter
from flower_raco.core.gradients.general import OneByOne, Vectorised
from flower_raco.core.gradients.layered import Layered
from flower_raco.core.gradients.padded import KnownGood, PaddedBackend
from flower_raco.core.gradients.tracing import trace_network
from flower_raco.core.models.validation import Traits, sharing_copy, synthetic_records, trial_logits

_MAX_BATCH = 1024
"""The largest batch size that is chosen automatically."""
_EFFICIENT_BATCH = 32
"""With fewer records in a batch, the fixed work for each parameter takes a noticeable share."""
_MAX_BYTES = 2**30
"""The most memory that a batch may take when it exceeds `Device.room` in order to be efficient."""
_PROBES = 32
"""The number of synthetic records that test whether rounding depends on the position in a batch.

A kernel whose rounding does depend on it can agree on several records by luck, but not on 32.
"""
_TOLERANCE = 2e-2
"""The relative error allowed against the reference, since rounding alone can flip a ReLU."""


class Backends(NamedTuple):
    """The two ways in which a network is run. They are one object if eval mode changes nothing."""

    training: PaddedBackend
    """Runs the network in the mode in which it was given, for gradients."""
    prediction: PaddedBackend
    """Runs the network in eval mode."""


def choose_backends(
    network: NetworkAdapter, traits: Traits, device: Device, micro_batch: int | None
) -> Backends:
    """Choose the fastest backends that agree with running one record at a time.

    Args:
        network: A validated network, on the device. Its current weights become the known good ones.
        traits: The result of validating the network.
        device: Where the network computes.
        micro_batch: The largest batch size to use, or None to choose one that fits in memory.

    Returns:
        The backends, each at a batch size where a record's position does not change its rounding.

    Raises:
        UserError: If the network has no gradient, or none that is finite.
    """
    examples = device.tensor(synthetic_records(network.inputs))
    weights = [p.detach().clone() for p in network.parameters() if p.requires_grad]
    known_good = KnownGood(examples[:1], weights)

    def padded(network: NetworkAdapter) -> PaddedBackend:
        reference = OneByOne(network, traits.outputs)
        # The reference does not batch records, so padding its batches would only waste time.
        chosen = unbatched = PaddedBackend(reference, 1, known_good)
        if (faster := _faster_than(reference, examples)) is not None:
            size = micro_batch or _size_that_fits(faster, traits.activations, device.room)
            probes = rounding_probes(unbatched)
            chosen = PaddedBackend(faster, size, known_good).rounding_evenly(probes)
        # If this check of the machine could never pass, one bad record would fail a whole round.
        known_good.run(chosen.backend, chosen.size)
        return chosen

    in_eval_mode = sharing_copy(network).eval()
    training = padded(network)
    if torch.equal(trial_logits(network, examples), trial_logits(in_eval_mode, examples)):
        return Backends(training, training)
    with torch.no_grad():  # On a GPU, a recurrent layer in eval mode has no backward pass.
        return Backends(training, padded(in_eval_mode))


def rounding_probes(padded: PaddedBackend) -> Tensor:
    """Return synthetic records of both signs and many magnitudes, for testing a batch size.

    Args:
        padded: Runs the network. Records for which it gives no finite logits are left out.
    """
    inputs = padded.backend.network.inputs
    records, magnitudes = synthetic_records(inputs, _PROBES), np.logspace(-1, 2, _PROBES - 1)
    for spec, array in zip(inputs.arrays, inputs.split_arrays(records), strict=True):
        if not spec.end:
            array[1:] = (2 * array[1:] - 1) * magnitudes.reshape(-1, *[1] * len(spec.shape))
    probes = torch.as_tensor(records, device=padded.backend.device)
    with torch.no_grad():
        return probes[[bool(padded.forward(p[None], 0).logits.isfinite().all()) for p in probes]]


def _size_that_fits(backend: GradientBackend, activations: int, room: int) -> int:
    """Return how many records' activations and stored gradients fit in `room` bytes."""
    record_bytes = backend.trained[0].itemsize * (3 * activations + 2 * backend.full_entries)
    efficient = min(_EFFICIENT_BATCH, _MAX_BYTES // record_bytes)
    return min(max(room // record_bytes, efficient, 1), _MAX_BATCH)


def _faster_than(reference: OneByOne, examples: Tensor) -> GradientBackend | None:
    """Return the fastest backend that agrees with the reference on the examples, if any does."""
    with as_user_error("the model has no gradient"):
        expected = _results(reference, examples)
    if not all(result.isfinite().all() for result in expected):
        raise UserError("the model has no finite gradient on synthetic inputs between 0 and 1")

    def agrees(backend: GradientBackend) -> bool:
        pairs = zip(_results(backend, examples), expected, strict=True)
        return all(torch.dist(found, true) <= _TOLERANCE * true.norm() for found, true in pairs)

    candidates = _candidates(reference.network, reference.outputs, examples[:1])
    return next((each for each in candidates if unless_failing(partial(agrees, each))), None)


def _candidates(network: NetworkAdapter, outputs: int, record: Tensor) -> Iterator[GradientBackend]:
    """Yield the batched backends that are safe for the network, fastest first."""
    if trace := trace_network(sharing_copy(network), network.arguments(record.clone())):
        yield Layered(network, outputs, trace)
    vectorised = Vectorised(network, outputs)
    if unless_failing(lambda: vectorised.keeps_records_apart(record)):
        yield vectorised


def _results(backend: GradientBackend, examples: Tensor) -> list[Tensor]:
    """Compute the logits and, if gradients are on, the norms and a clipped sum, for comparison."""
    logits, backward = backend.forward(examples, seed=0)
    if not torch.is_grad_enabled():
        return [logits]
    gradients = backward(logits.cos())
    return [logits, gradients.norms, gradients.sum(1 / (1 + gradients.norms)).double()]
