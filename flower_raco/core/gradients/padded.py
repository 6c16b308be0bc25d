"""A record on which a network fails adds nothing, stops nothing and moves no other record.

A failure of the machine is another matter: it stops the round, and drops no record.

Runs a path at one batch size only, so that no record changes how another's numbers round.

Kernels round by a batch's shape, and some by a row's place in it. A server could choose weights at
which that rounding decides other records' predictions, and so multiply what one record moves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from flower_raco.core.base.device import unless_failing, unless_record_is_bad
from flower_raco.core.gradients.backend import GradientBackend
from flower_raco.core.gradients.clipping import Forward, Gradients
from flower_raco.core.gradients.per_parameter import ParameterGradients

Found = TypeVar("Found")


@dataclass(frozen=True)
class KnownGood:
    """A synthetic record, and values of the trained parameters at which the network works on it.

    The round's own weights would not do. A coordinator could choose some at which the synthetic
    record fails along with one real record, and the round would then fail only if that is there.
    """

    record: Tensor
    """The record, as a batch of one."""
    weights: Sequence[Tensor]

    def run(self, path: GradientBackend, size: int) -> None:
        """Run a batch of `size` copies of the record, and backward too if gradients are on."""
        loaded = [parameter.data for parameter in path.trained]
        try:
            # Swapping the data leaves valid any pass that still waits for its backward pass.
            for parameter, weights in zip(path.trained, self.weights, strict=True):
                parameter.data = weights
            logits, backward = path.forward(torch.cat([self.record] * size), seed=0)
            if torch.is_grad_enabled():
                backward(logits.cos())
        finally:
            for parameter, weights in zip(path.trained, loaded, strict=True):
                parameter.data = weights


def forward_despite_failures(
    path: GradientBackend, inputs: Tensor, seed: int, known_good: KnownGood
) -> Forward:
    """The path's pass, with NaN for the logits or the norm of a record on which it fails.

    Args:
        path: The way to run the network.
        inputs: A full batch of records.
        seed: Decides any dropout.
        known_good: Tells a bad record from a broken machine, whose error is raised.
    """
    check = partial(known_good.run, path, len(inputs))

    def logits_of(rows: Tensor) -> Tensor:
        logits: Tensor = path.forward(inputs[rows], seed).logits
        return logits

    def gradients_of(rows: Tensor, logit_gradients: Tensor) -> Gradients:
        return path.forward(inputs[rows], seed).backward(logit_gradients[:, rows])

    def sifted(logit_gradients: Tensor) -> Gradients:
        found, failed = _sifted(lambda rows: gradients_of(rows, logit_gradients), check, inputs)
        return _Without(found, failed, sum(parameter.numel() for parameter in path.trained))

    if (whole := unless_failing(lambda: path.forward(inputs, seed))) is not None:
        return Forward(
            whole.logits, lambda g: unless_failing(lambda: whole.backward(g)) or sifted(g)
        )
    logits, failed = _sifted(logits_of, check, inputs)
    if logits is None:
        logits = inputs.new_zeros(path.outputs, len(inputs), dtype=torch.float64)
    return Forward(logits.masked_fill(failed, torch.nan), sifted)


def _sifted(
    work: Callable[[Tensor], Found], known_good: Callable[[], None], inputs: Tensor
) -> tuple[Found | None, Tensor]:
    """What `work` makes of all the rows but those on which it fails, and which those are.

    Halving finds them, and a sound row takes their places. Each try has as many rows as the
    batch, so the others round as they would have.
    """
    places = torch.arange(len(inputs), device=inputs.device)

    def failing(some: Tensor) -> Tensor:
        attempt = partial(work, some[places % len(some)])
        if len(some) == 1:
            return some if unless_record_is_bad(attempt, known_good) is None else some[:0]
        if unless_failing(attempt) is not None:
            return some[:0]
        return torch.cat([failing(half) for half in some.chunk(2)])

    failed = torch.isin(places, failing(places))
    return None if failed.all() else work(torch.where(failed, places[~failed][0], places)), failed


@dataclass(frozen=True)
class _Without:
    """A batch's gradients of so many entries, less those that stand in for failed records."""

    gradients: Gradients | None
    failed: Tensor
    entries: int

    @property
    def norms(self) -> Tensor:
        norms = self.gradients.norms if self.gradients else self.failed.double()
        return norms.masked_fill(self.failed, torch.nan)

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        if self.gradients:
            total: Tensor = self.gradients.sum(scales.masked_fill(self.failed, 0), onto)
            return total
        return scales.new_zeros(self.entries, dtype=torch.int64) if onto is None else onto


@dataclass(frozen=True)
class Padded:
    """A path that always runs at `size` rows, so that rounding cannot depend on their number."""

    path: GradientBackend
    size: int
    known_good: KnownGood

    @classmethod
    def evenly(
        cls, path: GradientBackend, size: int, probes: Tensor, known_good: KnownGood
    ) -> "Padded":
        """Pad a path to the largest power of two within `size` at which it rounds evenly.

        That is, copies of each probe agree to the last bit in every place of the batch.
        """
        size = 2 ** size.bit_length() // 2
        while size > 1 and not all(
            _is_even(path, one.expand(size, *one.shape), sums_too=at == 0)
            for at, one in enumerate(probes)
        ):
            size //= 2
        return cls(path, size, known_good)

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        count = len(inputs)
        assert count <= self.size
        # Always a new tensor, since where one starts in memory can change its rounding too.
        spare = inputs[:1].expand(self.size - count, *inputs.shape[1:])
        filled = torch.cat([inputs, spare]).contiguous()
        logits, backward = whole = forward_despite_failures(
            self.path, filled, seed, self.known_good
        )
        if count == self.size:
            return whole
        return Forward(
            logits[:, :count], lambda each: _First(backward(_filled(each, self.size)), count)
        )


class _First:
    """The gradients of a padded batch's real records. The padding adds zero."""

    def __init__(self, gradients: Gradients, count: int) -> None:
        self._gradients, self.norms = gradients, gradients.norms[:count]

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        total: Tensor = self._gradients.sum(_filled(scales, len(self._gradients.norms)), onto)
        return total


def _filled(values: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, size - values.shape[-1]))


def _is_even(path: GradientBackend, copies: Tensor, sums_too: bool) -> bool:
    """Whether the copies agree in their logits and their gradients' factors, to the last bit."""
    logits, backward = path.forward(copies.contiguous(), seed=0)
    if not torch.is_grad_enabled():
        return _are_alike(logits.T)
    gradients = backward(logits[:, :1].cos().expand_as(logits).contiguous())
    assert isinstance(gradients, ParameterGradients)
    tensors = [tensor for piece in gradients.pieces for tensor in piece.tensors]
    if not all(map(_are_alike, (logits.T, gradients.norms, *tensors))):
        return False
    if not sums_too:
        return True
    scales = 1 / (1 + gradients.norms)
    first = gradients.sum(_filled(scales[:1], len(scales)))
    return torch.equal(gradients.sum(scales), len(scales) * first)


def _are_alike(rows: Tensor) -> bool:
    return bool(((rows == rows[:1]) | (rows.isnan() & rows[:1].isnan())).all())
