"""How a network is handed a job's inputs, and what is done to one before it is trained."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from flower_raco.core.base.arrays import Arrays, Floats, Ints, Placed, on_host
from flower_raco.core.base.device import Device
from flower_raco.core.base.errors import UserError, explained
from flower_raco.core.gradients.backend import Called, reseed
from flower_raco.core.gradients.clipping import Forward, Gradients
from flower_raco.core.gradients.padded import Padded
from flower_raco.core.models.model import (
    Model,
    NetworkSignature,
    ParameterLayout,
    require_finite,
    require_size,
)
from flower_raco.core.models.operations import value_dependent_operations
from flower_raco.core.models.validation import Chooser, examples_for, tried, twin, validate_network
from flower_raco.core.records.records import Encoded
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.inputs import Input, Inputs
from flower_raco.core.spec.schema import Schema


def inputs_of(schema: Schema) -> Inputs:
    """What a network takes: `data.input`, or else a table's features without the constant."""
    return schema.inputs or Inputs((Input(shape=(schema.width - 1,)),))


def called(module: nn.Module, inputs: Inputs) -> Called:
    """The module, in double precision if it has any, and otherwise in single.

    Half precision would round too coarsely for a norm to be trusted, so it is widened.
    """
    is_double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    dtype = torch.float64 if is_double else torch.float32
    module.to(dtype).zero_grad()
    _keep_pretrained_statistics(module)
    names = inputs.columns if inputs.are_named else ()
    return Called(module, partial(_arguments, inputs, dtype), names)


def _arguments(inputs: Inputs, dtype: torch.dtype, stored: Tensor) -> list[Tensor]:
    def seen(spec: Input, array: Tensor) -> Tensor:
        given = array.to(torch.int64 if spec.vocabulary else dtype).contiguous()
        return given / 255 if spec.pixels else given

    return [*map(seen, inputs.arrays, inputs.apart(stored))]


def _keep_pretrained_statistics(module: nn.Module) -> None:
    """Rest the batch norms of timm's pretrained models, which come in training mode."""
    for model in (each for each in module.modules() if hasattr(each, "pretrained_cfg")):
        for layer in model.modules():
            variances = layer.running_var if isinstance(layer, _BatchNorm) else None
            if variances is not None and (variances != 1).any():
                layer.eval()


_UNSURE = 1.0
"""The size that no logit of a freshly built network reaches, and that a trained one's soon does."""


class Network(Model):
    """A torch module that is vetted for mixing records, and run at a fixed, padded batch size."""

    def __init__(
        self,
        make: Callable[[tuple[int, ...]], nn.Module],
        schema: Schema,
        device: Device,
        micro_batch: int | None = None,
    ) -> None:
        """`make` is given one input's shape. It runs under a fixed seed, so all parties agree."""
        self._schema, self._device, self._inputs = schema, device, inputs_of(schema)
        self._seed = 0
        with self._device.settings():
            reseed(0, device.torch)
            made = make(self._inputs.shape)
            with explained("cannot copy the model to the CPU"):
                module = copy.deepcopy(made).cpu()
            self._called, examples = called(module, self._inputs), examples_for(self._inputs)
            if any(map(is_lazy, module.parameters())):
                tried(self._called, torch.from_numpy(examples))
            traits = validate_network(self._called, self._inputs, len(schema.classes))
        self.outputs, self._module = traits.outputs, module.to(device.torch)
        self._chooser = Chooser(self._inputs, traits, device, micro_batch)
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._trained.values()]
        require_size(sum(self._sizes))
        self._initial = require_finite(self._parameters(), "the model")

    @cached_property
    def signature(self) -> NetworkSignature:
        digest = hashlib.sha256()
        for name, value in (*self._module.named_parameters(), *self._module.named_buffers()):
            digest.update(f"{name} {list(value.shape)} {name in self._trained};".encode())
            if name not in self._trained:
                digest.update(on_host(value).tobytes())
        return NetworkSignature(size=sum(self._sizes), digest=digest.hexdigest())

    @cached_property
    def biases(self) -> Ints:
        """The last trained tensor, if adding to it moves the gaps between logits as a bias does."""
        places = np.arange(len(self._initial))[-self.outputs :]
        if self._sizes[-1] != self.outputs:
            return places[:0]
        shifted = self._initial.copy()
        shifted[places] += (shift := 1.0 + np.arange(self.outputs))
        missed = self._made_up_logits(shifted) - self._made_up_logits(self._initial) - shift
        is_bias = np.allclose(np.diff(missed) if self.outputs > 1 else missed, 0, atol=1e-3)
        return places[-self._schema.outputs :] if is_bias else places[:0]

    def layout(self, parameters: Floats) -> ParameterLayout:
        """A user's network may come trained. It counts as untrained if it is sure of nothing."""
        is_untrained = np.array_equal(parameters, self._initial)
        is_untrained = is_untrained and np.abs(self._made_up_logits(parameters)).max() < _UNSURE
        return ParameterLayout(self.biases, self._first_layer(), bool(is_untrained))

    def _first_layer(self) -> tuple[int, int] | None:
        """The shape of the trained dense layer that alone reads a table's features, if any."""
        layers = self._module if type(self._module) is nn.Sequential else [self._module]
        first = next((layer for layer in layers if type(layer) is not nn.Flatten), None)
        if self._schema.input or type(first) is not nn.Linear:
            return None
        is_first_trained = first.weight is next(iter(self._trained.values()))
        return (first.out_features, first.in_features) if is_first_trained else None

    def _made_up_logits(self, parameters: Floats) -> Floats:
        """The logits of some made-up records under these parameters, as (records, outputs)."""
        loaded, examples = self._parameters(), self._device.tensor(examples_for(self._inputs))
        self._load(parameters)
        with self._device.settings():
            logits: Floats = on_host(tried(twin(self._called).eval(), examples))
        self._load(loaded)
        return logits.reshape(len(examples), -1)

    def prepare(self) -> None:
        _ = self.paths

    def value_dependent_operations(self) -> list[str]:
        paths = dict.fromkeys(padded.path for padded in self.paths)
        example = self._device.tensor(examples_for(self._inputs)[:1])
        with self._device.settings():
            found = [value_dependent_operations(path, self._inputs, example) for path in paths]
        return list(dict.fromkeys(text for texts in found for text in texts))

    def initial(self) -> Floats:
        return self._initial

    def state(self, parameters: Floats) -> Arrays:
        self._load(parameters)
        return {name: on_host(value).copy() for name, value in self._module.state_dict().items()}

    def adopt(self, state: Arrays, source: object) -> Floats:
        try:
            self._module.load_state_dict({name: torch.tensor(a) for name, a in state.items()})
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{source} does not fit the job's model: {cause}") from None
        vars(self).pop("signature", None)
        return require_finite(self._parameters(), source)

    def module(self, parameters: Floats) -> nn.Module:
        self._load(parameters)
        return copy.deepcopy(self._module).cpu().eval()

    def place(self, array: NDArray[Any]) -> Placed:
        return self._device.place(array)

    def hold(self, inputs: Encoded) -> Tensor | CompactRows:
        if isinstance(inputs, CompactRows):
            return inputs.mapped(lambda kept: kept.astype(np.float32)).placed(self.place)
        return self._device.tensor(inputs)

    def picked(self, held: Tensor | CompactRows, rows: Placed) -> Tensor | CompactRows:
        if isinstance(held, CompactRows) or isinstance(rows, slice):
            return held[rows]
        return held.index_select(0, self._device.tensor(rows))  # Indexing is far slower.

    @contextmanager
    def set_to(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> Iterator[None]:
        self.prepare()
        self._load(parameters)
        self._seed = seed
        with self._device.settings():
            yield

    def forward(self, inputs: Tensor | CompactRows) -> Forward:
        logits, backward = self.paths[0].forward(self._as_stored(inputs), self._seed)
        device = self._device
        return Forward(
            device.place(logits), lambda each: _Placed(backward(device.tensor(each)), device)
        )

    def predict(self, inputs: Tensor | CompactRows) -> Placed:
        with torch.no_grad():
            return self.place(self.paths[1].forward(self._as_stored(inputs), self._seed).logits)

    @property
    def predicts_as_it_trains(self) -> bool:
        return self.paths[0] is self.paths[1]

    @property
    def micro_batch(self) -> int:
        return min(path.size for path in self.paths)

    @cached_property
    def paths(self) -> tuple[Padded, Padded]:
        """The paths for training and for predicting.

        They are chosen at made-up weights, since zeros would hide a fault.
        """
        loaded = self._parameters()
        self._load(self._initial + np.random.default_rng(0).normal(0, 1e-3, len(loaded)))
        try:
            with self._device.settings():
                return self._chooser.paths(self._called)
        finally:
            self._load(loaded)

    def _as_stored(self, inputs: Tensor | CompactRows) -> Tensor:
        if isinstance(
            inputs, CompactRows
        ):  # Only a micro-batch is ever dense. It needs no constant.
            return self._device.tensor(inputs.dense())[:, :-1]
        return inputs

    def _parameters(self) -> Floats:
        return np.concatenate(
            [on_host(p).ravel() for p in self._trained.values()], dtype=np.float64
        )

    def _load(self, parameters: Floats) -> None:
        pieces = self._device.tensor(parameters).split_with_sizes(self._sizes)
        for parameter, values in zip(self._trained.values(), pieces, strict=True):
            parameter.detach().copy_(values.view(parameter.shape))


class _Placed:
    """A network's gradients, with their norms and sums where the site's other arrays are."""

    def __init__(self, gradients: Gradients, device: Device) -> None:
        self._gradients, self._device = gradients, device
        self.norms = device.place(gradients.norms)

    def sum(self, scales: Placed, onto: Placed | None = None) -> Placed:
        device = self._device
        total = None if onto is None else device.tensor(onto)
        return device.place(self._gradients.sum(device.tensor(scales), total))
