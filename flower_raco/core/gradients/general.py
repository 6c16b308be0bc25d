"""Two ways to get per-record gradients from a network that `torch.export` cannot trace.

With either backend, the network's own code only ever sees a batch of one record.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from flower_raco.core.gradients.alignment import Aligned
from flower_raco.core.gradients.backend import GradientBackend, reseed
from flower_raco.core.gradients.batching import may_index_other_records
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.per_parameter import Full, NetworkGradients
from flower_raco.core.gradients.tracing import aten, has_custom_backward

_BRANCHING = aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose
"""The operations that pass a tensor's value to Python code, which can then branch on it."""
_LEAKING_ATTRIBUTES = {"tolist", "numpy", "__array__", "__dlpack__", "register_hook", "grad_fn"}
"""The attributes of a tensor that expose its values or gradient without running any operation."""
_BatchFunction = Callable[..., Sequence[Tensor]]
"""A function whose arguments and results all have one row for each record."""


class OneByOne(GradientBackend):
    """Runs the network on one record at a time, so that no two records ever share a batch.

    The other backends are checked against this one. It is used for training only if none of them
    works.
    """

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        with torch.no_grad():
            (logits,) = self._map(self._logits, seed, inputs)

        def backward(logit_gradients: Tensor) -> NetworkGradients:
            gradients = self._map(self._gradients, seed, inputs, logit_gradients.T.to(logits.dtype))
            return NetworkGradients([Full([values]) for values in gradients])

        return Forward(logits.T.double().contiguous(), backward)

    def _map(self, function: _BatchFunction, seed: int, *batches: Tensor) -> Sequence[Tensor]:
        """Apply a function to each record separately. Each result has shape (records, entries)."""
        results = []
        for index in range(len(batches[0])):
            reseed(seed, self.device)
            record = (batch[index : index + 1] for batch in batches)
            results.append([values.to_dense().flatten() for values in function(*record)])
        return [torch.stack(values) for values in zip(*results, strict=True)]

    def _logits(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self.network.logits(inputs).reshape(self.outputs)]

    def _gradients(self, inputs: Tensor, logit_gradients: Tensor) -> Sequence[Tensor]:
        loss = (self.network.logits(inputs).flatten() * logit_gradients.flatten()).sum()
        return torch.autograd.grad(loss, self.trained, materialize_grads=True)


class Vectorised(OneByOne):
    """Runs the network on many batches of one record at once, with `torch.func.vmap`."""

    def keeps_records_apart(self, example: Tensor) -> bool:
        """Return whether it is certain that `vmap` will never let one record reach another's data.

        This watches the operations in a forward pass on the example. That is conclusive only if the
        network never branches on a value and has no custom backward pass. Logits are computed with
        gradients off, so a pass with gradients off is watched as well.

        Args:
            example: A batch of one synthetic record.
        """
        with _OperationWatcher(self.network) as operations, _AttributeWatcher() as attributes:
            logits = self.network.logits(example)
            with torch.no_grad():
                self.network.logits(example)
        return not (operations.saw_risk or attributes.saw_risk or has_custom_backward(logits))

    def _map(self, function: _BatchFunction, seed: int, *batches: Tensor) -> Sequence[Tensor]:
        reseed(seed, self.device)
        with Aligned():
            return [values.reshape(len(batches[0]), -1) for values in function(*batches)]

    def _logits(self, inputs: Tensor) -> Sequence[Tensor]:
        return [vmap(lambda record: self.network.logits(record[None]), randomness="same")(inputs)]

    def _gradients(self, inputs: Tensor, logit_gradients: Tensor) -> Sequence[Tensor]:
        def loss(trained: list[Tensor], record: Tensor, logit_gradient: Tensor) -> Tensor:
            named = {name: trained[index] for name, index in self._indices.items()}
            arguments = tuple(self.network.arguments(record[None].clone()))
            logits: Tensor = functional_call(self.network, named, arguments, tie_weights=False)
            return (logits.flatten() * logit_gradient).sum()

        trained = [parameter.detach() for parameter in self.trained]
        per_record = vmap(grad(loss), in_dims=(None, 0, 0), randomness="same")
        return [gradients.detach() for gradients in per_record(trained, inputs, logit_gradients)]

    @cached_property
    def _indices(self) -> dict[str, int]:
        """Each trained parameter's index in `trained`, under its name in every layer that owns it.

        A layer that is used twice is listed once, because `functional_call` would fail to restore
        its parameters afterwards.
        """
        index_of = {id(parameter): index for index, parameter in enumerate(self.trained)}
        return {
            name: index_of[id(parameter)]
            for prefix, layer in self.network.named_modules()
            for name, parameter in layer.named_parameters(prefix, False, remove_duplicate=False)
            if parameter.requires_grad
        }


class UnfusedDropout(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A context in which dropout draws its mask as it does on a CPU, and under `vmap`.

    A GPU's fused kernel draws other masks from the same seed. Either kind is fit for training, but
    two backends can be compared only if they draw the same masks.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not aten.native_dropout.default or args[2] is False or args[1] == 1:
            return func(*args, **(kwargs or {}))
        values, rate, _ = args
        mask = values.new_empty(values.shape).bernoulli_(1 - rate)
        return values * mask / (1 - rate), mask.bool()


class _OperationWatcher(TorchDispatchMode):
    """Notices operations that let Python branch on a value, or that may index other records.

    A look-up in one of the network's own embedding tables is safe, since all records share it.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared = {id(tensor) for tensor in (*network.parameters(), *network.buffers())}
        self.saw_risk = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_shared = func is aten.embedding.default and id(args[0]) in self._shared
        leaks = func.overloadpacket in _BRANCHING or torch.Tag.dynamic_output_shape in func.tags
        self.saw_risk |= leaks or (may_index_other_records(func) and not is_shared)
        return func(*args, **(kwargs or {}))


class _AttributeWatcher(TorchFunctionMode):
    """Notices a tensor's values or gradient being read without a torch operation, as by `tolist`.

    `_LEAKING_ATTRIBUTES` lists these ways, which `_OperationWatcher` cannot see.
    """

    saw_risk = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = func.__self__ if func.__name__ == "__get__" else func  # A property's getter.
        self.saw_risk |= getattr(attribute, "__name__", "") in _LEAKING_ATTRIBUTES
        return func(*args, **(kwargs or {}))
