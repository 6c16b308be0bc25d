"""The path for any network. The model only ever sees a batch of one record."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from flower_raco.gradients.clipping import Forward
from flower_raco.gradients.dropout import reseed
from flower_raco.gradients.pieces import Pieces, Whole

_Each = Callable[..., Sequence[Tensor]]
"""A function from arrays with a row for each record to other such arrays."""


class OneByOne:
    """Runs the network on one record at a time, so that none is in a batch with another.

    It is the reference for the other paths, and the last resort.
    """

    def __init__(self, module: nn.Module, outputs: int) -> None:
        self._module, self._outputs = module, outputs
        self._trained = [p for p in module.parameters() if p.requires_grad]

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        with torch.no_grad():
            (logits,) = self._for_all(self._logits, [self._outputs], seed, inputs)

        def backward(logit_gradients: Tensor) -> Pieces:
            sizes = [parameter.numel() for parameter in self._trained]
            backs = logit_gradients.T.to(logits.dtype)
            return Pieces([*map(Whole, self._for_all(self._gradients, sizes, seed, inputs, backs))])

        return Forward(logits.T.double().contiguous(), backward)

    def _for_all(self, each: _Each, sizes: list[int], seed: int, *rows: Tensor) -> Sequence[Tensor]:
        """Apply `each` to every record alone.

        A record on which the model fails gets NaN and adds nothing, unless memory ran out.
        """
        like = self._trained[0].detach()
        results = [like.new_empty((len(rows[0]), size)) for size in sizes]
        for at in range(len(rows[0])):
            reseed(seed, like.device)
            try:
                for result, value in zip(
                    results, each(*(r[at : at + 1] for r in rows)), strict=True
                ):
                    result[at] = value.to_dense().reshape(result.shape[1])
            except Exception as error:
                _raise_if_out_of_memory(error)
                for result in results:
                    result[at] = torch.nan
        return results

    def _logits(self, inputs: Tensor) -> Sequence[Tensor]:
        return [self._module(inputs.clone())]

    def _gradients(self, inputs: Tensor, backs: Tensor) -> Sequence[Tensor]:
        loss = (self._module(inputs.clone()).flatten() * backs.flatten()).sum()
        return torch.autograd.grad(loss, self._trained, materialize_grads=True)


class Vectorised(OneByOne):
    """Runs the network on many batches of one record at once, by `torch.func.vmap`."""

    def _for_all(self, each: _Each, sizes: list[int], seed: int, *rows: Tensor) -> Sequence[Tensor]:
        """Apply `each` to all records, and give NaN to those on which the model fails.

        Halving finds a failing record. The others keep the batch size, and so their rounding.
        """
        count, like = len(rows[0]), self._trained[0].detach()
        places = torch.arange(count, device=like.device)

        def among(some: Tensor) -> list[Tensor]:
            reseed(seed, like.device)
            try:
                found = each(*(given[some[places % len(some)]] for given in rows))
                whole = [v.reshape(count, size) for v, size in zip(found, sizes, strict=True)]
                # A view would keep a whole batch's gradients for each half.
                return whole if len(some) == count else [v[: len(some)].clone() for v in whole]
            except Exception as error:
                _raise_if_out_of_memory(error)
                if len(some) == 1:
                    return [like.new_full((1, size), torch.nan) for size in sizes]
            return [torch.cat(pair) for pair in zip(*map(among, some.chunk(2)), strict=True)]

        return among(places)

    def _logits(self, inputs: Tensor) -> Sequence[Tensor]:
        return [vmap(lambda one: self._module(one[None].clone()), randomness="same")(inputs)]

    def _gradients(self, inputs: Tensor, backs: Tensor) -> Sequence[Tensor]:
        def loss(trained: list[Tensor], one: Tensor, back: Tensor) -> Tensor:
            given = {name: trained[at] for name, at in self._places.items()}
            logits: Tensor = functional_call(
                self._module, given, one[None].clone(), tie_weights=False
            )
            return (logits.flatten() * back).sum()

        trained = [parameter.detach() for parameter in self._trained]
        each = vmap(grad(loss), in_dims=(None, 0, 0), randomness="same")(trained, inputs, backs)
        return [gradients.detach() for gradients in each]

    @cached_property
    def _places(self) -> dict[str, int]:
        """Each trained parameter's index, under its name in each layer that owns it.

        A reused layer is listed once, since torch's tying fails to restore it.
        """
        index = {id(parameter): at for at, parameter in enumerate(self._trained)}
        return {
            name: index[id(parameter)]
            for prefix, layer in self._module.named_modules()
            for name, parameter in layer.named_parameters(prefix, False, remove_duplicate=False)
            if parameter.requires_grad
        }


def _raise_if_out_of_memory(error: Exception) -> None:
    """Raise the error again if memory ran out, since going on would drop other records' terms.

    On a CPU, only the error's words tell it.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
        raise error
