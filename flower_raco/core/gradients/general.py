"""The paths for a network with no trace. It only ever sees a batch of one record."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from flower_raco.core.gradients.backend import GradientBackend, reseed
from flower_raco.core.gradients.batching import may_cross
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.per_parameter import ParameterGradients, Whole
from flower_raco.core.gradients.tracing import aten, has_own_backward

_BRANCHING = aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose
"""The operations that hand a tensor's value to Python, which may then take another way."""
_UNSEEN = {"tolist", "numpy", "__array__", "__dlpack__", "register_hook", "grad_fn"}
"""A tensor's attributes that hand out its values or its gradient without any operation."""
_Each = Callable[..., Sequence[Tensor]]
"""A function from arrays with a row for each record to other such arrays."""


class OneByOne(GradientBackend):
    """Runs the network on one record at a time, so that none is in a batch with another.

    It is the reference for the other paths, and the last resort.
    """

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        with torch.no_grad():
            (logits,) = self._for_all(self._logits, seed, inputs)

        def backward(logit_gradients: Tensor) -> ParameterGradients:
            backs = logit_gradients.T.to(logits.dtype)
            return ParameterGradients(
                [*map(Whole, self._for_all(self._gradients, seed, inputs, backs))]
            )

        return Forward(logits.T.double().contiguous(), backward)

    def _for_all(self, each: _Each, seed: int, *rows: Tensor) -> Sequence[Tensor]:
        """Apply `each` to every record alone. Each result is (records, entries)."""
        found = []
        for at in range(len(rows[0])):
            reseed(seed, self.device)
            found.append([v.to_dense().flatten() for v in each(*(r[at : at + 1] for r in rows))])
        return [torch.stack(values) for values in zip(*found, strict=True)]

    def _logits(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self.called.logits(inputs).reshape(self.outputs)]

    def _gradients(self, inputs: Tensor, backs: Tensor) -> Sequence[Tensor]:
        loss = (self.called.logits(inputs).flatten() * backs.flatten()).sum()
        return torch.autograd.grad(loss, self.trained, materialize_grads=True)


class Vectorised(OneByOne):
    """Runs the network on many batches of one record at once, by `torch.func.vmap`."""

    def keeps_apart(self, example: Tensor) -> bool:
        """Whether no pass can have an operation in which `vmap` could let records cross.

        A pass tells that only if it takes no branch, and if torch itself makes the way back. The
        logits are worked out with no gradient, so that pass is watched too.
        """
        with _Watch(self.called) as watch, _Peeking() as peeking:
            logits = self.called.logits(example)
            with torch.no_grad():
                self.called.logits(example)
        return not (watch.is_in_doubt or peeking.is_seen or has_own_backward(logits))

    def _for_all(self, each: _Each, seed: int, *rows: Tensor) -> Sequence[Tensor]:
        reseed(seed, self.device)
        return [values.reshape(len(rows[0]), -1) for values in each(*rows)]

    def _logits(self, inputs: Tensor) -> Sequence[Tensor]:
        return [vmap(lambda one: self.called.logits(one[None]), randomness="same")(inputs)]

    def _gradients(self, inputs: Tensor, backs: Tensor) -> Sequence[Tensor]:
        def loss(trained: list[Tensor], one: Tensor, back: Tensor) -> Tensor:
            given = {name: trained[at] for name, at in self._places.items()}
            arguments = tuple(self.called.arguments(one[None].clone()))
            logits: Tensor = functional_call(self.called, given, arguments, tie_weights=False)
            return (logits.flatten() * back).sum()

        trained = [parameter.detach() for parameter in self.trained]
        each = vmap(grad(loss), in_dims=(None, 0, 0), randomness="same")(trained, inputs, backs)
        return [gradients.detach() for gradients in each]

    @cached_property
    def _places(self) -> dict[str, int]:
        """Each trained parameter's index, under its name in each layer that owns it.

        A reused layer is listed once, since torch's tying fails to restore it.
        """
        index = {id(parameter): at for at, parameter in enumerate(self.trained)}
        return {
            name: index[id(parameter)]
            for prefix, layer in self.called.named_modules()
            for name, parameter in layer.named_parameters(prefix, False, remove_duplicate=False)
            if parameter.requires_grad
        }


class _Watch(TorchDispatchMode):
    """Notes branching, and any operation that `may_cross` but for a look-up in a shared table."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared = {id(tensor) for tensor in (*network.parameters(), *network.buffers())}
        self.is_in_doubt = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_shared = func is aten.embedding.default and id(args[0]) in self._shared
        shows = func.overloadpacket in _BRANCHING or torch.Tag.dynamic_output_shape in func.tags
        self.is_in_doubt |= shows or (may_cross(func) and not is_shared)
        return func(*args, **(kwargs or {}))


class _Peeking(TorchFunctionMode):
    """Notes any use of the `_UNSEEN` attributes, which `_Watch` is not told of."""

    is_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = func.__self__ if func.__name__ == "__get__" else func  # A property's getter.
        self.is_seen |= getattr(named, "__name__", "") in _UNSEEN
        return func(*args, **(kwargs or {}))
