"""Tries a network on made-up inputs, and refuses one that the guarantee cannot cover."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from flower_raco.core.base.device import Device, unless_failing
from flower_raco.core.base.errors import UserError, explained
from flower_raco.core.base.model_state import first_change, weights_of
from flower_raco.core.gradients.backend import Called, GradientBackend, reseed
from flower_raco.core.gradients.general import OneByOne, Vectorised
from flower_raco.core.gradients.layered import Layered
from flower_raco.core.gradients.padded import KnownGood, Padded
from flower_raco.core.gradients.tracing import traced
from flower_raco.core.spec.inputs import Inputs

_ROUNDING = 1e-3


class Traits(NamedTuple):
    outputs: int
    activations: int
    """About how many numbers one record's pass holds."""


def examples_for(inputs: Inputs, count: int = 5) -> NDArray[Any]:
    """Made-up records, among whose whole numbers are the largest that the job allows."""
    examples = inputs.synthetic(np.random.default_rng(0), count)
    for spec, array in zip(inputs.arrays, inputs.apart(examples), strict=True):
        if spec.end:
            array.flat[0] = spec.end - 1
    return examples


def validate_network(network: Called, inputs: Inputs, classes: int) -> Traits:
    """Refuse a network that is seen to mix records, to remember them, or to give no logits.

    This is a test on made-up inputs, and no proof. The network is left as it was.
    """
    module, examples = network.module, torch.from_numpy(examples_for(inputs))
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise UserError(
                f"{_named(name, layer)} is scripted and cannot be checked; give its source"
            )
        if isinstance(layer, _NormBase) and _learns_statistics(layer):
            raise UserError(
                f"{_named(name, layer)} takes statistics over records, which mixes them; use "
                "torch.nn.GroupNorm or LayerNorm, or keep pretrained statistics with its .eval()"
            )
    probe = copy.deepcopy(network)
    seen: list[tuple[str, Tensor]] = []
    for name, layer in probe.module.named_modules():
        layer.register_forward_hook(lambda m, _, out, at=name: seen.extend(_noted(at, m, out)))
    logits = tried(probe, examples[:3])
    first, seen[:] = list(seen), []
    if not (isinstance(logits, Tensor) and logits.shape in _shapes(3, classes)):
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(f"for 3 records the model must return logits [3, {classes}], not {found}")
    _require_unchanged(module, probe.module)
    if _differ(logits[1], tried(probe, examples[[3, 1, 4]])[1]):
        pairs = zip(first, seen, strict=False)
        culprit = next((name for (name, a), (_, b) in pairs if _is_mixed(a, b)), "the model")
        raise UserError(
            f"{culprit} mixes records: its output for one depends on the others in the batch, or "
            "on earlier ones; normalise within a record, as torch.nn.GroupNorm and LayerNorm do"
        )
    if examples.is_floating_point():
        with suppress(UserError):
            tried(probe, 1e6 * examples[2:])
    if not torch.equal(logits.nan_to_num(), tried(probe, examples[:3]).nan_to_num()):
        raise UserError(
            "the model mixes records: it remembers earlier ones, or draws random numbers that are "
            "not torch's"
        )
    for name, output in first:
        if name.endswith(("(Sigmoid)", "(Softmax)")) and torch.equal(
            output.flatten(), logits.flatten()
        ):
            raise UserError(f"the model must return logits, not probabilities; take out {name}")
    if tried(probe, examples[:1]).numel() != logits[0].numel():
        raise UserError("the model must work on a batch of one record too")
    return Traits(logits[0].numel(), sum(output.numel() for _, output in first) // 3)


def tried(network: Called, inputs: Tensor) -> Any:
    """The network's output for these inputs, under a fixed seed. A failure is a `UserError`."""
    reseed(0, inputs.device)
    try:
        with torch.no_grad():
            return network.logits(inputs)
    except Exception as error:
        given = [
            f"of shape {list(a.shape[1:])} and type {a.dtype}" for a in network.arguments(inputs)
        ]
        named = [f"{name!r} {each}" for name, each in zip(network.names, given, strict=False)]
        raise UserError(
            f"the model fails on the job's inputs, {', '.join(named or given)}: {error}"
        ) from error


def _shapes(records: int, classes: int) -> list[tuple[int, ...]]:
    """The shapes that a model's logits may have. Two classes need only one logit."""
    return [(records, classes), *([(records, 1), (records,)] if classes == 2 else [])]


def _learns_statistics(layer: _NormBase) -> bool:
    if isinstance(layer, _BatchNorm):
        return layer.training or layer.running_mean is None
    return layer.training and layer.track_running_stats


def _require_unchanged(module: nn.Module, probe: nn.Module) -> None:
    """Refuse a model whose parameters or buffers changed as records passed, with no noise."""
    name = first_change(weights_of(module), weights_of(probe))
    if name is not None:
        owner = name.rpartition(".")[0]
        raise UserError(
            f"{_named(owner, probe.get_submodule(owner))} changes {name!r} as records pass, "
            "which no noise would cover; use a layer that learns by gradients alone"
        )


def _noted(name: str, layer: nn.Module, output: Any) -> Iterator[tuple[str, Tensor]]:
    first = output[0] if isinstance(output, tuple) and output else output
    if isinstance(first, Tensor):
        yield _named(name, layer), first.clone()


def _is_mixed(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.shape[:1] == (3,) and _differ(one[1], other[1])


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() > _ROUNDING * one.abs().max() + 1e-6)


def _named(name: str, layer: nn.Module) -> str:
    return f"the model's layer {name!r} ({type(layer).__name__})" if name else "the model"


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

    def _fitting(self, path: GradientBackend) -> int:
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

    def _fastest(self, network: Called) -> GradientBackend:
        """The fastest path that agrees with one record at a time."""
        reference = OneByOne(network, self.traits.outputs)
        with explained("the model has no gradient"):
            expected = self._outcome(reference)
        if not all(each.isfinite().all() for each in expected):
            raise UserError("the model has no finite gradient on made-up inputs between 0 and 1")

        def agrees(path: GradientBackend) -> bool:
            try:
                pairs = zip(self._outcome(path), expected, strict=True)
            except Exception:
                return False
            return all(torch.dist(a, b) <= _AGREEMENT * b.norm() for a, b in pairs)

        return next(filter(agrees, self._faster(network)), reference)

    def _faster(self, network: Called) -> Iterator[GradientBackend]:
        example, outputs = network.arguments(self._examples[:1].clone()), self.traits.outputs
        if trace := traced(twin(network), example):  # Tracing can leave stand-ins in a module.
            yield Layered(network, outputs, trace)
        lifted = Vectorised(network, outputs)
        if unless_failing(lambda: lifted.keeps_apart(self._examples[:1])):
            yield lifted

    def _outcome(self, path: GradientBackend) -> list[Tensor]:
        forward = path.forward(self._examples, seed=0)
        if not torch.is_grad_enabled():
            return [forward.logits]
        gradients = forward.backward(forward.logits.cos())
        return [forward.logits, gradients.norms, gradients.sum(1 / (1 + gradients.norms)).double()]


def twin(network: Called) -> Called:
    """A copy with the very same parameters and buffers."""
    return copy.deepcopy(network, {id(t): t for t in (*network.parameters(), *network.buffers())})
