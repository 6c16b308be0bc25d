"""Tests on synthetic records that a record's result does not depend on the rest of its batch.

A kernel may round a row differently at each position in a batch, or beside other rows. `alignment`
prevents the known cases. The tests here find any others, and the operation that is responsible.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from flower_raco.core.gradients.backend import GradientBackend
from flower_raco.core.gradients.batching import Operation
from flower_raco.core.gradients.layered import Layered
from flower_raco.core.gradients.per_parameter import NetworkGradients
from flower_raco.core.gradients.tracing import described


def largest_even_size(backend: GradientBackend, probes: Tensor, limit: int) -> int:
    """Find a batch size at which a record's result depends on neither position nor neighbours.

    Args:
        backend: Runs the network. Its gradients are tested too, if gradients are on.
        probes: Synthetic records. A batch of copies of each must give bit-identical rows.
        limit: The largest size to consider.

    Returns:
        The largest power of two, up to `limit`, that passes the tests.
    """
    size: int = 2 ** limit.bit_length() // 2
    while size > 1 and not _passes(backend, probes, size):
        size //= 2
    return size


def uneven_step(backend: GradientBackend, probes: Tensor, size: int) -> str:
    """Name the first step of a pass at which copies of one record stop being bit-identical.

    Args:
        backend: Runs the network.
        probes: Synthetic records.
        size: A batch size that failed the tests of `largest_even_size`.

    Returns:
        A phrase for the network's owner, such as "linear in the layer 'head'".
    """
    for probe in probes:
        with _watching(backend) as found:
            _, gradients = _run(backend, _copies(probe, size))
        if step := next(iter(found), None) or (gradients and _uneven_parameter(backend, gradients)):
            return step
    return "an operation that could not be identified"


def _passes(backend: GradientBackend, probes: Tensor, size: int) -> bool:
    """Return whether all tests pass at one batch size. The costlier ones use the first probe."""
    if not len(probes):
        return True
    first, gradients = _run(backend, _copies(probes[0], size))
    if not (all(map(_has_equal_rows, first)) and (gradients is None or _sums_evenly(gradients))):
        return False
    expected = [rows[:1].clone() for rows in first]
    del first, gradients
    if not all(all(map(_has_equal_rows, _run(backend, _copies(p, size))[0])) for p in probes[1:]):
        return False
    # The neighbours start from the last probe, whose inputs are the largest.
    mixed, _ = _run(backend, probes[-torch.arange(size, device=probes.device) % len(probes)])
    pairs = zip(expected, mixed, strict=True)
    return all(_has_equal_rows(torch.cat([alone, rows[:1]])) for alone, rows in pairs)


def _copies(record: Tensor, size: int) -> Tensor:
    return record.expand(size, *record.shape).contiguous()


def _run(backend: GradientBackend, batch: Tensor) -> tuple[list[Tensor], NetworkGradients | None]:
    """Run a pass. Return all its results that have a row for each record, and any gradients."""
    logits, backward = backend.forward(batch, seed=0)
    if not torch.is_grad_enabled():
        return [logits.T], None
    gradients = backward(logits[:, :1].cos().expand_as(logits).contiguous())
    assert isinstance(gradients, NetworkGradients)
    tensors = [tensor for part in gradients.parts for tensor in part.tensors]
    return [logits.T, gradients.norms, *tensors], gradients


def _sums_evenly(copies: NetworkGradients) -> bool:
    """Return whether the scaled sum of all copies is exactly one copy's term times their number."""
    return not _sum_errors(copies).any()


def _sum_errors(copies: NetworkGradients) -> Tensor:
    """Return the scaled sum of all copies, minus the first copy's term times their number."""
    scales = 1 / (1 + copies.norms)
    only_first = torch.cat([scales[:1], torch.zeros_like(scales[1:])])
    return copies.sum(scales) - len(scales) * copies.sum(only_first)


def _has_equal_rows(rows: Tensor) -> bool:
    """Return whether every row equals the first. NaN counts as equal to NaN."""
    first = rows[:1].expand_as(rows)
    return torch.equal(rows, first) or torch.allclose(rows, first, 0, 0, equal_nan=True)


@contextmanager
def _watching(backend: GradientBackend) -> Iterator[list[str]]:
    """List the traced operations that give copies of a record different results, as they run."""
    found: list[str] = []
    if not isinstance(backend, Layered):
        yield found
        return

    def check_gradient(node: fx.Node, gradient: Tensor | None) -> None:
        if gradient is not None and not _has_equal_rows(gradient):
            found.append(f"the backward pass of {described(next(iter(node.users)))}")

    def watched(node: fx.Node, operation: Operation, *values: Any) -> Any:
        result = operation(*values)
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, Tensor) and node in backend.per_record:
                found.extend([] if _has_equal_rows(output) else [described(node)])
                if output.requires_grad:
                    output.register_hook(partial(check_gradient, node))  # type: ignore[no-untyped-call]
        return result

    operations = backend.operations
    backend.operations = {node: partial(watched, node, each) for node, each in operations.items()}
    try:
        yield found
    finally:
        backend.operations = operations


def _uneven_parameter(backend: GradientBackend, copies: NetworkGradients) -> str | None:
    """Name the last parameter whose gradient differs between copies of one record, if any."""
    named = [(name, p) for name, p in backend.network.module.named_parameters() if p.requires_grad]
    spans = _sum_errors(copies).split_with_sizes([part.entries for part in copies.parts])
    start, culprit = 0, None
    for part, errors in zip(copies.parts, spans, strict=True):
        if errors.any() or not all(map(_has_equal_rows, (*part.tensors, part.norms))):
            culprit = start
        start += part.entries
    start = 0
    for name, parameter in named:
        if start == culprit:
            return f"the gradient of {name!r}"
        start += parameter.numel()
    return None
