"""Any torch module as a model, on the fastest gradient path that is sure to be right for it."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from flower_raco.arrays import Arrays, Floats, Ints, Placed, on_host
from flower_raco.data.records import Encoded
from flower_raco.data.rows import Rows
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.gradients.clipping import Forward, Gradients, Path
from flower_raco.gradients.dropout import reseed
from flower_raco.gradients.general import OneByOne, Vectorised
from flower_raco.gradients.layered import Layered
from flower_raco.gradients.padded import Padded
from flower_raco.gradients.tracing import traced
from flower_raco.models.device import Device
from flower_raco.models.model import Blueprint, Model, require_finite, require_size
from flower_raco.models.vetting import tried, vet

_LARGEST_BATCH = 1024
_PROBES = 32
"""How many made-up records test a batch size for even rounding.

Kernels that round by a row's place agree on many a record by luck, but not on so many.
"""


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
        self._schema, self._device, self._micro_batch = schema, device, micro_batch
        self._shape = schema.input.shape if schema.input else (schema.width - 1,)
        self._seed = 0
        with self._device.settings():
            reseed(0, device.torch)
            made = make(self._shape)
            with _explained("cannot copy the model to the CPU"):
                module = copy.deepcopy(made).cpu()
            is_double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
            self._dtype = torch.float64 if is_double else torch.float32
            module.to(self._dtype).zero_grad()
            examples = self._examples().cpu()
            if any(map(is_lazy, module.parameters())):
                tried(module, examples)
            self.outputs, self._activations = vet(module, examples, len(schema.classes))
        self._module = module.to(device.torch)
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._trained.values()]
        require_size(sum(self._sizes))
        self._initial = require_finite(self._parameters(), "the model")

    @cached_property
    def blueprint(self) -> Blueprint:
        digest = hashlib.sha256()
        for name, value in (*self._module.named_parameters(), *self._module.named_buffers()):
            digest.update(f"{name} {list(value.shape)} {name in self._trained};".encode())
            if name not in self._trained:
                digest.update(on_host(value).tobytes())
        return Blueprint(size=sum(self._sizes), digest=digest.hexdigest())

    @cached_property
    def biases(self) -> Ints:
        """The last trained tensor, if adding to it moves the gaps between logits as a bias does."""
        places = np.arange(len(self._initial))[-self.outputs :]
        if self._sizes[-1] != self.outputs:
            return places[:0]
        loaded, shifted = self._parameters(), self._initial.copy()
        shifted[places] += (shift := 1.0 + np.arange(self.outputs))
        resting, examples, logits = _twin(self._module).eval(), self._examples(), []
        with self._device.settings():
            for parameters in (self._initial, shifted):
                self._load(parameters)
                logits.append(on_host(tried(resting, examples)).reshape(len(examples), -1))
        self._load(loaded)
        missed = logits[1] - logits[0] - shift
        is_bias = np.allclose(np.diff(missed) if self.outputs > 1 else missed, 0, atol=1e-3)
        return places[-self._schema.outputs :] if is_bias else places[:0]

    def prepare(self) -> None:
        _ = self.paths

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
        vars(self).pop("blueprint", None)
        return require_finite(self._parameters(), source)

    def module(self, parameters: Floats) -> nn.Module:
        self._load(parameters)
        return copy.deepcopy(self._module).cpu().eval()

    def place(self, array: NDArray[Any]) -> Placed:
        return self._device.place(array)

    def hold(self, inputs: Encoded) -> Tensor | Rows:
        if isinstance(inputs, Rows):
            return inputs.mapped(lambda kept: kept.astype(np.float32)).placed(self.place)
        return self._device.tensor(inputs)

    @contextmanager
    def set_to(
        self, parameters: Floats, seed: int = 0, basis: Floats | None = None
    ) -> Iterator[None]:
        self.prepare()
        self._load(parameters)
        self._seed = seed
        with self._device.settings():
            yield

    def forward(self, inputs: Tensor | Rows) -> Forward:
        logits, backward = self.paths[0].forward(self._as_seen(inputs), self._seed)
        device = self._device
        return Forward(
            device.place(logits), lambda each: _Placed(backward(device.tensor(each)), device)
        )

    def predict(self, inputs: Tensor | Rows) -> Placed:
        with torch.no_grad():
            return self.place(self.paths[1].forward(self._as_seen(inputs), self._seed).logits)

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
                return self._chosen_paths(self._examples())
        finally:
            self._load(loaded)

    def _chosen_paths(self, examples: Tensor) -> tuple[Padded, Padded]:
        resting, training = _twin(self._module).eval(), self._padded(self._module, examples)
        if torch.equal(tried(self._module, examples), tried(resting, examples)):
            return training, training
        with torch.no_grad():  # On a GPU, a resting recurrent layer has no backward pass.
            return training, self._padded(resting, examples)

    def _padded(self, module: nn.Module, examples: Tensor) -> Padded:
        path = self._fastest_path(module, examples)
        kept = 0 if isinstance(path, Layered) else sum(self._sizes)
        each = self._dtype.itemsize * (3 * self._activations + 2 * kept)
        fitting = 2 ** max(self._device.room // each, 16 if kept < 10**6 else 4).bit_length() // 2
        if type(path) is OneByOne:  # It takes no batches, so padding would only waste time.
            return Padded(path, 1)
        size = self._micro_batch or min(fitting, _LARGEST_BATCH)
        return Padded.evenly(path, size, self._probes(module))

    def _probes(self, module: nn.Module) -> Tensor:
        """Made-up records of either sign and many sizes, on which the model does not fail."""
        probes = self._examples(_PROBES)
        if probes.is_floating_point():
            sizes = torch.logspace(-1, 2, _PROBES - 1, device=probes.device)
            probes[1:] = (2 * probes[1:] - 1) * sizes.view(-1, *[1] * len(self._shape))
        with torch.no_grad():
            logits = OneByOne(module, self.outputs).forward(probes, seed=0).logits
        return probes[logits.isfinite().all(0)]

    def _fastest_path(self, module: nn.Module, examples: Tensor) -> Path:
        """The fastest path that agrees with one record at a time, on made-up inputs."""

        def outcome(path: Path) -> list[Tensor]:
            forward = path.forward(examples, seed=0)
            if not torch.is_grad_enabled():
                return [forward.logits, forward.logits]
            gradients = forward.backward(forward.logits.cos())
            return [forward.logits, gradients.norms, gradients.sum(1 / (1 + gradients.norms))]

        def agrees(path: Path) -> bool:
            try:
                pairs = zip(outcome(path), expected, strict=True)
            except RuntimeError:
                return False
            return all(torch.dist(a, b) <= 2e-2 * b.norm() for a, b in pairs)

        reference = OneByOne(module, self.outputs)
        if not (expected := outcome(reference))[1].isfinite().all():
            with _explained("the model has no gradient"):
                copy.deepcopy(module)(examples[:1].clone()).sum().backward()
            raise UserError("the model has no finite gradient on made-up inputs between 0 and 1")
        graph = traced(_twin(module), examples)  # Tracing can leave its stand-ins in a module.
        layered = [Layered(graph, list(self._trained.values()))] if graph is not None else []
        faster: list[Path] = [*layered, Vectorised(module, self.outputs)]
        return next((path for path in faster if agrees(path)), reference)

    def _examples(self, count: int = 5) -> Tensor:
        spec = self._schema.input
        values = np.random.default_rng(0).random((count, *self._shape))
        if spec and (end := 256 if spec.pixels else spec.vocabulary):
            values = (values * end).astype(spec.dtype)
            values.flat[0] = end - 1
        return self._as_seen(self._device.tensor(values))

    def _as_seen(self, inputs: Tensor | Rows) -> Tensor:
        if isinstance(inputs, Rows):  # Only a micro-batch is ever dense. It needs no constant.
            inputs = self._device.tensor(inputs.dense())[:, :-1].contiguous()
        if inputs.dtype == torch.uint8:
            return inputs.to(self._dtype) / 255
        return inputs.to(self._dtype) if inputs.is_floating_point() else inputs

    def _parameters(self) -> Floats:
        return np.concatenate(
            [on_host(p).ravel() for p in self._trained.values()], dtype=np.float64
        )

    def _load(self, parameters: Floats) -> None:
        pieces = self._device.tensor(parameters).split_with_sizes(self._sizes)
        for parameter, values in zip(self._trained.values(), pieces, strict=True):
            parameter.detach().copy_(values.view(parameter.shape))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{what}: {error}") from error


def _twin(module: nn.Module) -> nn.Module:
    """A copy with the very same parameters and buffers."""
    return copy.deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})


class _Placed:
    """A network's gradients, with their norms and sums where the site's other arrays are."""

    def __init__(self, gradients: Gradients, device: Device) -> None:
        self._gradients, self._device = gradients, device
        self.norms = device.place(gradients.norms)

    def sum(self, scales: Placed) -> Placed:
        return self._device.place(self._gradients.sum(self._device.tensor(scales)))
