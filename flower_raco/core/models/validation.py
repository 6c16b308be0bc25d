"""Runs a network on synthetic inputs, and refuses one that the privacy guarantee cannot cover.

The guarantee needs each record's gradient to depend on that record alone. So a network must not mix
the records of a batch, and must not remember earlier records.
"""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.model_state import first_change, weights_of
from flower_raco.core.gradients.backend import NetworkAdapter, reseed
from flower_raco.core.spec.inputs import Inputs

_TOLERANCE = 1e-3
"""The relative difference between two outputs that is put down to rounding."""


def validate_network(network: NetworkAdapter, classes: int) -> int:
    """Check that a network returns logits, and neither mixes nor remembers records.

    This is a test on synthetic inputs, and not a proof.

    Args:
        network: The network, on the CPU. Any lazy layers are initialised; nothing else changes.
        classes: The number of classes in the job.

    Returns:
        The network's number of logits for each record.

    Raises:
        UserError: If the network fails a check. The message names the layer where it can.
    """
    examples = torch.from_numpy(synthetic_records(network.inputs))
    if any(map(nn.parameter.is_lazy, network.parameters())):
        trial_logits(network, examples)
    for name, layer in network.module.named_modules():
        _require_allowed_layer(_described(name, layer), layer)
    probe, layer_outputs = copy.deepcopy(network), list[tuple[str, Tensor]]()

    def note_output(description: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) and output else output
        if isinstance(tensor, Tensor):
            layer_outputs.append((description, tensor.clone()))

    for name, layer in probe.module.named_modules():
        layer.register_forward_hook(partial(note_output, _described(name, layer)))
    logits = trial_logits(probe, examples[:3])
    first_outputs = layer_outputs.copy()
    layer_outputs.clear()
    shapes = [(3, 2), (3, 1), (3,)] if classes == 2 else [(3, classes)]
    if not (isinstance(logits, Tensor) and logits.shape in shapes):
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(f"for 3 records the model must return logits [3, {classes}], not {found}")
    _require_unchanged(network.module, probe.module)

    # The middle record is the same in both batches, and its neighbours differ.
    if _differ(logits[1], trial_logits(probe, examples[[3, 1, 4]])[1]):
        pairs = zip(first_outputs, layer_outputs, strict=False)
        culprit = next((name for (name, a), (_, b) in pairs if _middle_differs(a, b)), "the model")
        raise UserError(
            f"{culprit} mixes records: its output for one record depends on others in this or an "
            "earlier batch; normalise within each record, as torch.nn.GroupNorm and LayerNorm do"
        )
    if examples.is_floating_point():  # Huge inputs show up even a slowly moving average.
        with suppress(UserError):
            trial_logits(probe, 1e6 * examples[2:])
    if not torch.equal(logits.nan_to_num(), trial_logits(probe, examples[:3]).nan_to_num()):
        raise UserError(
            "the model mixes records: it remembers earlier ones, or draws random numbers from "
            "outside torch; keep no state between calls, and use only torch's random functions"
        )
    for name, output in first_outputs:
        is_probability = name.endswith(("(Sigmoid)", "(Softmax)"))
        if is_probability and torch.equal(output.flatten(), logits.flatten()):
            raise UserError(f"the model must return logits, not probabilities; remove {name}")
    if trial_logits(probe, examples[:1]).numel() != logits[0].numel():
        raise UserError("the model must return the same number of logits per record in any batch")
    return logits[0].numel()


def synthetic_records(inputs: Inputs, count: int = 5) -> NDArray[Any]:
    """Return the stored inputs of some synthetic records, which are the same in every call.

    Args:
        inputs: The job's inputs. Each integer input gets its largest allowed value at least once.
        count: The number of records.
    """
    records = inputs.synthetic(np.random.default_rng(0), count)
    for spec, array in zip(inputs.arrays, inputs.split_arrays(records), strict=True):
        if spec.end:
            array.flat[0] = spec.end - 1
    return records


def trial_logits(network: NetworkAdapter, records: Tensor) -> Any:
    """Run a network on synthetic records, with a fixed seed and without gradients.

    Args:
        network: The network to run.
        records: The records' stored inputs.

    Returns:
        The network's output, which is not yet known to be a tensor.

    Raises:
        UserError: If the network fails. The message describes the inputs that it was given.
    """
    reseed(0, records.device)
    try:
        with torch.no_grad():
            return network.logits(records)
    except Exception as error:
        inputs = network.inputs
        names = [f"{name!r} " if inputs.are_named else "" for name in inputs.columns]
        pairs = zip(names, network.arguments(records), strict=True)
        given = ", ".join(f"{n}of shape {list(a.shape[1:])} and type {a.dtype}" for n, a in pairs)
        raise UserError(f"the model fails on the job's inputs, {given}: {error}") from error


def sharing_copy(network: NetworkAdapter) -> NetworkAdapter:
    """Return a copy of a network's layers that shares the original's parameters and buffers.

    Args:
        network: The original. The copy can be traced or put in eval mode without affecting it.
    """
    return copy.deepcopy(network, {id(t): t for t in (*network.parameters(), *network.buffers())})


def _require_allowed_layer(description: str, layer: nn.Module) -> None:
    """Refuse a TorchScript layer, and a normalisation layer that takes statistics over records."""
    if isinstance(layer, torch.jit.ScriptModule):
        raise UserError(f"{description} is scripted, so cannot be checked; use a plain nn.Module")
    uses_batch = isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)
    keeps_average = isinstance(layer, _NormBase) and layer.training and layer.track_running_stats
    if uses_batch or keeps_average:
        raise UserError(
            f"{description} takes statistics over records, which mixes them; use "
            "torch.nn.GroupNorm or LayerNorm, or keep pretrained statistics by calling its .eval()"
        )


def _require_unchanged(original: nn.Module, probe: nn.Module) -> None:
    """Refuse a network whose parameters or buffers changed during a forward pass."""
    if (name := first_change(weights_of(original), weights_of(probe))) is not None:
        owner = name.rpartition(".")[0]
        raise UserError(
            f"{_described(owner, probe.get_submodule(owner))} changes {name!r} in its forward "
            "pass, which could reveal records; use layers that learn only from gradients"
        )


def _middle_differs(one: Tensor, other: Tensor) -> bool:
    """Return whether a layer's outputs for two batches of three records differ in the middle row.

    Both batches have the same middle record, so a difference means that records were mixed.
    """
    return one.shape == other.shape and one.shape[:1] == (3,) and _differ(one[1], other[1])


def _differ(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors differ by more than rounding can explain."""
    return bool((one - other).abs().max() > _TOLERANCE * one.abs().max() + 1e-6)


def _described(name: str, layer: nn.Module) -> str:
    """Name a layer for an error message. An empty `name` stands for the whole model."""
    return f"the model's layer {name!r} ({type(layer).__name__})" if name else "the model"
