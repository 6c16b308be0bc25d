"""Tries a network on made-up inputs, and refuses one that the guarantee cannot cover."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from flower_raco.data.inputs import Inputs
from flower_raco.errors import UserError
from flower_raco.gradients.dropout import reseed
from flower_raco.gradients.path import Called
from flower_raco.state import first_change, weights_of

_ROUNDING = 1e-3


class Traits(NamedTuple):
    outputs: int
    activations: int
    """About how many numbers one record's pass holds."""


def examples_for(inputs: Inputs, count: int = 5) -> NDArray[Any]:
    """Made-up records, among whose whole numbers are the largest that the job allows."""
    examples = inputs.made_up(np.random.default_rng(0), count)
    for spec, array in zip(inputs.arrays, inputs.apart(examples), strict=True):
        if spec.end:
            array.flat[0] = spec.end - 1
    return examples


def vet(network: Called, inputs: Inputs, classes: int) -> Traits:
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
