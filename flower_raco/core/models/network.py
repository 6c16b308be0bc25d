"""A torch module as a `Model`, which is validated for privacy and gives per-record gradients."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flower_raco.core.base.arrays import Arrays, DeviceArray, Floats, Ints, on_host
from flower_raco.core.base.device import Device
from flower_raco.core.base.errors import UserError, as_user_error
from flower_raco.core.gradients.backend import NetworkAdapter, reseed
from flower_raco.core.gradients.clipping import Forward, Gradients
from flower_raco.core.models import model, validation
from flower_raco.core.models.backend_choice import Backends, choose_backends
from flower_raco.core.models.model import Model, NetworkSignature, ParameterLayout
from flower_raco.core.models.operations import value_dependent_operations
from flower_raco.core.records.records import Encoded
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.inputs import Input, Inputs
from flower_raco.core.spec.schema import Schema

_TRAINED_LOGIT = 1.0
"""A network counts as already trained if a logit on synthetic records is at least this large.

A freshly initialised network's logits stay below it.
"""


class Network(Model):
    """A torch module that was tested not to mix records, and that runs at a fixed batch size.

    Args:
        make: Builds the module from the shape of one record's input. It runs under a fixed seed, so
            that the coordinator and all sites get the same weights. The network works on a copy of
            its result.
        schema: The description of the data. Without `data.input`, the module gets the table's
            features, without the constant feature that a linear model uses for its bias.
        device: Where the network computes.
        micro_batch: The largest batch size to use. By default it is chosen to fit in memory.

    Raises:
        UserError: If the module does not suit the data, or the privacy guarantee cannot cover it.
    """

    def __init__(
        self,
        make: Callable[[tuple[int, ...]], nn.Module],
        schema: Schema,
        device: Device,
        micro_batch: int | None = None,
    ) -> None:
        self.device, self._schema, self._max_batch = device, schema, micro_batch
        inputs = schema.inputs or Inputs((Input(shape=(schema.width - 1,)),))
        with device.settings():
            reseed(0, device.torch)
            original = make(inputs.shape)
            with as_user_error("cannot copy the model to the CPU"):
                module = copy.deepcopy(original).cpu()
            self.adapter = NetworkAdapter(module, inputs)
            """The network's own copy of the module, wrapped to take the job's inputs."""
            _keep_pretrained_statistics(module)
            self.outputs = validation.validate_network(self.adapter, len(schema.classes))
        self._module = module.to(device.torch)
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._trained.values()]
        model.require_size(sum(self._sizes))
        self._initial = model.require_finite(self._current_parameters(), "the model")

    @cached_property
    def backends(self) -> Backends:
        """The ways to run the network (gradient backends) for training and for predicting.

        They are tested with a little noise on the weights, because weights of zero could hide a
        backend's wrong results. If the network must run in small batches, a warning says why.
        """
        noise = np.random.default_rng(0).normal(0, 1e-3, len(self._initial))
        with self._temporarily(self._initial + noise):
            chosen = choose_backends(self.adapter, self.outputs, self.device, self._max_batch)
        if slowdown := min(chosen, key=lambda padded: padded.size).slowdown:
            warnings.warn(slowdown, stacklevel=1)
        return chosen

    @property
    def predicts_as_it_trains(self) -> bool:
        return self.backends.training is self.backends.prediction

    @property
    def micro_batch(self) -> int:
        return min(padded.size for padded in self.backends)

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
        """The indices of the output biases in the flat parameters, or an empty array.

        The last trained tensor counts as the biases if changing it moves the logits as a bias
        would. Only the gaps between logits are compared, so a final log-softmax makes no
        difference.
        """
        indices = np.arange(len(self._initial))[-self.outputs :]
        if self._sizes[-1] != self.outputs:
            return indices[:0]
        shifted, shift = self._initial.copy(), 1.0 + np.arange(self.outputs)
        shifted[indices] += shift
        error = self._synthetic_logits(shifted) - self._synthetic_logits(self._initial) - shift
        is_bias = np.allclose(np.diff(error) if self.outputs > 1 else error, 0, atol=1e-3)
        return indices[-self._schema.outputs :] if is_bias else indices[:0]

    def layout(self, parameters: Floats) -> ParameterLayout:
        """Return where the biases and the first layer are, and whether the network is untrained.

        A user's network counts as pretrained if it gives a large logit on synthetic records.
        """
        is_initial = np.array_equal(parameters, self._initial)
        is_untrained = is_initial and abs(self._synthetic_logits(parameters)).max() < _TRAINED_LOGIT
        return ParameterLayout(self.biases, self._first_layer(), bool(is_untrained))

    def prepare(self) -> None:
        _ = self.backends

    def value_dependent_operations(self) -> list[str]:
        backends = dict.fromkeys(padded.backend for padded in self.backends)
        inputs, example = self.adapter.inputs, self.backends.training.known_good.record
        with self.device.settings():
            found = [value_dependent_operations(backend, inputs, example) for backend in backends]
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
        vars(self).pop("signature", None)  # It covers the frozen values, which may have changed.
        return model.require_finite(self._current_parameters(), source)

    def module(self, parameters: Floats) -> nn.Module:
        self._load(parameters)
        return copy.deepcopy(self._module).cpu().eval()

    def place(self, array: NDArray[Any]) -> DeviceArray:
        return self.device.place(array)

    def place_inputs(self, inputs: Encoded) -> Tensor | CompactRows:
        if isinstance(inputs, CompactRows):
            return inputs.mapped(lambda values: values.astype(np.float32)).placed(self.place)
        return self.device.tensor(inputs)

    def select_batch(self, held: Tensor | CompactRows, rows: DeviceArray) -> Tensor | CompactRows:
        if isinstance(held, CompactRows) or isinstance(rows, slice):
            return held[rows]
        return held.index_select(0, self.device.tensor(rows))  # Plain indexing is far slower.

    @contextmanager
    def using_parameters(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> Iterator[None]:
        self.prepare()
        self._load(parameters)
        self._seed = seed
        with self.device.settings():
            yield

    def forward(self, inputs: Tensor | CompactRows) -> Forward:
        logits, backward = self.backends.training.forward(self._dense(inputs), self._seed)

        def placed_backward(logit_gradients: DeviceArray) -> Gradients:
            return _PlacedGradients(backward(self.device.tensor(logit_gradients)), self.device)

        return Forward(self.place(logits), placed_backward)

    def predict(self, inputs: Tensor | CompactRows) -> DeviceArray:
        with torch.no_grad():
            return self.place(self.backends.prediction.forward(self._dense(inputs), self._seed)[0])

    def _dense(self, inputs: Tensor | CompactRows) -> Tensor:
        """Convert a micro-batch of sparse rows to a tensor, without the constant (bias) feature."""
        return inputs if isinstance(inputs, Tensor) else self.device.tensor(inputs.dense())[:, :-1]

    def _first_layer(self) -> tuple[int, int] | None:
        """Return the first layer's weight shape, or None unless that layer meets two conditions.

        It must be a dense layer that alone reads a table's features, and its weight must be the
        first trained parameter.
        """
        layers = self._module if type(self._module) is nn.Sequential else [self._module]
        first = next((layer for layer in layers if type(layer) is not nn.Flatten), None)
        if self._schema.input or type(first) is not nn.Linear:
            return None
        is_first_trained = first.weight is next(iter(self._trained.values()))
        return (first.out_features, first.in_features) if is_first_trained else None

    def _synthetic_logits(self, parameters: Floats) -> Floats:
        """Compute the eval-mode logits of a few synthetic records, as (records, outputs)."""
        examples = self.device.tensor(validation.synthetic_records(self.adapter.inputs))
        with self._temporarily(parameters):
            logits = validation.trial_logits(validation.sharing_copy(self.adapter).eval(), examples)
        return on_host(logits).reshape(len(examples), -1)

    @contextmanager
    def _temporarily(self, parameters: Floats) -> Iterator[None]:
        """Use these parameters and the device's torch settings in a `with` block only."""
        previous = self._current_parameters()
        self._load(parameters)
        try:
            with self.device.settings():
                yield
        finally:
            self._load(previous)

    def _current_parameters(self) -> Floats:
        return np.concatenate([on_host(p).ravel() for p in self._trained.values()], dtype=float)

    def _load(self, parameters: Floats) -> None:
        pieces = self.device.tensor(parameters).split_with_sizes(self._sizes)
        for parameter, values in zip(self._trained.values(), pieces, strict=True):
            parameter.detach().copy_(values.view(parameter.shape))


def _keep_pretrained_statistics(module: nn.Module) -> None:
    """Put the batch norms of pretrained timm models in eval mode, so that they do not mix records.

    timm returns its models in training mode. A layer counts as pretrained if its running variance
    has moved from the initial 1. Any other batch norm in training mode is refused by validation.
    """
    for timm_model in (each for each in module.modules() if hasattr(each, "pretrained_cfg")):
        for layer in timm_model.modules():
            variances = layer.running_var if isinstance(layer, _BatchNorm) else None
            if variances is not None and (variances != 1).any():
                layer.eval()


class _PlacedGradients:
    """A network's gradients, with norms and sums converted by `Device.place`: to NumPy on a CPU."""

    def __init__(self, gradients: Gradients, device: Device) -> None:
        self._gradients, self._device = gradients, device
        self.norms = device.place(gradients.norms)

    def sum(self, scales: DeviceArray, onto: DeviceArray | None = None) -> DeviceArray:
        total = None if onto is None else self._device.tensor(onto)
        return self._device.place(self._gradients.sum(self._device.tensor(scales), total))
