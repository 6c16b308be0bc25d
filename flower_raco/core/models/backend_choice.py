"""Chooses how to compute a network's per-record gradients (its backend), and at what batch size.

The options are tried on synthetic records, so no real record affects the choice.
"""

import timeit
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flower_raco.core.base.device import Device, unless_failing
from flower_raco.core.base.errors import UserError, as_user_error
from flower_raco.core.gradients.backend import GradientBackend, NetworkAdapter
from flower_raco.core.gradients.general import OneByOne, UnfusedDropout, Vectorised
from flower_raco.core.gradients.layered import Layered
from flower_raco.core.gradients.padded import KnownGood, PaddedBackend
from flower_raco.core.gradients.probe import largest_even_size, uneven_step
from flower_raco.core.gradients.tracing import trace_network
from flower_raco.core.models.validation import sharing_copy, synthetic_records, trial_logits

_MAX_BATCH, _MAX_GPU_BATCH = 1024, 4096
"""The largest batch size that is chosen automatically, on a CPU and on a GPU."""
_MANY_PARAMETERS = 2**16
"""From this many parameters on, a CPU takes half of `_MAX_BATCH`, to hold less memory."""
_EFFICIENT_BATCH = 32
"""The smallest efficient batch size. Below it, each parameter's fixed overhead is noticeable."""
_MAX_BYTES = 2**31
"""The most that a batch may allocate if it exceeds `Device.room` to reach `_EFFICIENT_BATCH`."""
_PROBES = 32
"""The number of synthetic records that test whether rounding depends on the position in a batch.

A kernel whose rounding does depend on it can agree on several records by luck, but not on 32.
"""
_TOLERANCE = 2e-2
"""The relative difference allowed from running one record at a time. Rounding can flip a ReLU."""
_NOTABLE_COST = 1.5
"""The network's owner is told if a smaller batch makes each record take this many times as long."""
_UNEVEN = (
    "the network runs in batches of {size} and not {wanted}, which takes about {cost:.1f} times as "
    "long for each record. On this machine, {step} rounds differently from one record of a larger "
    "batch to the next, which the privacy guarantee forbids. That is usually cured by sizes that "
    "are multiples of 16, or by a number of threads that is a power of two"
)
_UNBATCHED = (
    "the network runs on one record at a time, which takes {:.2g} ms for each record in each step. "
    "It cannot be batched safely: the usual causes are a branch on a tensor's value, .item(), and "
    "a custom backward pass"
)


class Backends(NamedTuple):
    """How a network is run for training, and how for predicting.

    Both fields hold the same object if eval mode changes nothing.
    """

    training: PaddedBackend
    """Runs the network for gradients, with its layers in their given mode (train or eval)."""
    prediction: PaddedBackend
    """Runs the network in eval mode."""


def choose_backends(
    network: NetworkAdapter, outputs: int, device: Device, micro_batch: int | None
) -> Backends:
    """Choose the fastest ways to run a network that agree with running one record at a time.

    Args:
        network: A validated network, on the device. Its current weights are kept, to test after any
            later failure whether the machine still works.
        outputs: The number of logits for each record.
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
    parameters = sum(parameter.numel() for parameter in network.parameters())

    def padded(network: NetworkAdapter, limit: int | None) -> PaddedBackend:
        reference = OneByOne(network, outputs)
        # The reference does not batch records, so padding its batches would only waste time.
        chosen = unbatched = PaddedBackend(reference, 1, known_good)
        if (faster := _faster_than(reference, examples)) is not None:
            wanted = limit or _size_that_fits(_record_bytes(faster, known_good), parameters, device)
            chosen = _rounding_evenly(faster, wanted, rounding_probes(unbatched), known_good)
        elif limit != 1:
            chosen = replace(unbatched, slowdown=_UNBATCHED.format(_milliseconds(unbatched)))
        # If this check of the machine could never pass, one bad record would fail a whole round.
        known_good.run(chosen.backend, chosen.size)
        return chosen

    in_eval_mode = sharing_copy(network).eval()
    training = padded(network, micro_batch)
    if torch.equal(trial_logits(network, examples), trial_logits(in_eval_mode, examples)):
        return Backends(training, training)
    with torch.no_grad():  # On a GPU, a recurrent layer in eval mode has no backward pass.
        return Backends(training, padded(in_eval_mode, training.size))


def rounding_probes(padded: PaddedBackend) -> Tensor:
    """Return synthetic records for testing whether rounding depends on the position in a batch.

    Their floating-point inputs have both signs and many magnitudes.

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


def _rounding_evenly(
    backend: GradientBackend, wanted: int, probes: Tensor, known_good: KnownGood
) -> PaddedBackend:
    """Give a backend the largest batch, up to `wanted`, in which all records round alike."""
    chosen = PaddedBackend(backend, largest_even_size(backend, probes, wanted), known_good)
    if 2 * chosen.size > wanted:
        return chosen
    cost = _milliseconds(chosen) / _milliseconds(replace(chosen, size=wanted))
    if cost < _NOTABLE_COST:
        return chosen
    step = uneven_step(backend, probes, 2 * chosen.size)
    slowdown = _UNEVEN.format(size=chosen.size, wanted=wanted, step=step, cost=cost)
    return replace(chosen, slowdown=slowdown)


def _milliseconds(padded: PaddedBackend) -> float:
    """Time a pass on synthetic records, and return the least of a few times for each record."""

    def run() -> None:
        padded.known_good.run(padded.backend, padded.size)
        padded.known_good.record.cpu()  # This waits for a GPU to finish.

    return 1000 * min(timeit.repeat(run, number=1, repeat=3)) / padded.size


class _Allocations(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Adds up the bytes of all new tensors. Unlike a measured peak, that depends only on shapes."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func._schema.is_mutable):
            self.bytes += sum(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each))
        return result


def _record_bytes(backend: GradientBackend, known_good: KnownGood) -> int:
    """Return how many bytes one more record makes a pass allocate. It frees some along the way."""

    def allocated(size: int) -> int:
        with _Allocations() as allocations:  # type: ignore[no-untyped-call]
            known_good.run(backend, size)
        return int(allocations.bytes)

    return max(allocated(3) - allocated(2), 1)


def _size_that_fits(record_bytes: int, parameters: int, device: Device) -> int:
    """Return how many records fit in the device's room, if each allocates this many bytes."""
    efficient = min(_EFFICIENT_BATCH, _MAX_BYTES // record_bytes)
    on_cpu = _MAX_BATCH if parameters < _MANY_PARAMETERS else _MAX_BATCH // 2
    largest = on_cpu if device.is_host else _MAX_GPU_BATCH
    return min(max(device.room // record_bytes, efficient, 1), largest)


def _faster_than(reference: OneByOne, examples: Tensor) -> GradientBackend | None:
    """Return the fastest backend that agrees with running the examples one at a time, or None."""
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
    """Yield the batched backends that cannot mix this network's records, fastest first."""
    if trace := trace_network(sharing_copy(network), network.arguments(record.clone())):
        yield Layered(network, outputs, trace)
    vectorised = Vectorised(network, outputs)
    if unless_failing(lambda: vectorised.keeps_records_apart(record)):
        yield vectorised


def _results(backend: GradientBackend, examples: Tensor) -> list[Tensor]:
    """Compute what backends are compared on: logits, and any gradient norms and clipped sum."""
    with nullcontext() if examples.is_cpu else UnfusedDropout():  # type: ignore[no-untyped-call]
        logits, backward = backend.forward(examples, seed=0)
        if not torch.is_grad_enabled():
            return [logits]
        gradients = backward(logits.cos())
    return [logits, gradients.norms, gradients.sum(1 / (1 + gradients.norms)).double()]
