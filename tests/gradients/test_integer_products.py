"""Both ways of multiplying 16-bit integers give the sums of 64-bit integer arithmetic."""

import pytest
import torch

from flower_raco.core.gradients import integer_products
from flower_raco.core.gradients.integer_products import LARGEST, summed_products
from flower_raco.core.gradients.per_parameter import NetworkGradients, OuterProduct

EDGES = [-LARGEST, -257, -256, -129, -128, -127, -1, 0, 1, 127, 128, 129, 255, 256, LARGEST]


def integers(kind, *shape):
    if kind == "random":
        return torch.randint(-LARGEST, LARGEST + 1, shape, dtype=torch.int16)
    choices = torch.tensor({"edges": EDGES, "largest": [LARGEST], "least": [-LARGEST]}[kind])
    return choices[torch.randint(len(choices), shape)].short()


def product(left, right):
    return sum(multiplier * sums.long() for sums, multiplier in summed_products(left, right))


@pytest.fixture
def byte_products(monkeypatch):
    """Take the way of bytes on any CPU, with a given stand-in for torch's kernel."""

    def use(kernel):
        monkeypatch.setattr(integer_products, "_has_fast_bytes", lambda: True)
        monkeypatch.setattr(torch, "_int_mm", kernel)

    integer_products._bytes_are_exact.cache_clear()
    yield use
    integer_products._bytes_are_exact.cache_clear()


def exact_kernel(left, right):
    return (left.double() @ right.double()).int()


def saturating_kernel(left, right):
    """As with AVX2: one side is shifted to be unsigned, and pairs of products add in 16 bits."""
    terms = (left.int() + 128)[:, :, None] * right.int()
    pairs = (terms[:, 0::2] + terms[:, 1::2]).clamp(-(2**15), 2**15 - 1)
    return (pairs.sum(1) - 128 * right.sum(0)).int()


@pytest.mark.parametrize("kernel", [None, exact_kernel, saturating_kernel])
@pytest.mark.parametrize("kind", ["random", "edges", "largest", "least"])
@pytest.mark.parametrize("shape", [(512, 64, 65), (1030, 67, 64), (7, 3, 1)])
def test_the_sum_is_exact_whatever_the_kernel_for_bytes(byte_products, kernel, kind, shape):
    if kernel:
        byte_products(kernel)
    torch.manual_seed(0)
    records, rows, columns = shape
    left, right = integers(kind, records, rows), integers(kind, records, columns)
    assert torch.equal(product(left, right), left.long().T @ right.long())


@pytest.mark.parametrize(("kernel", "is_used"), [(exact_kernel, True), (saturating_kernel, False)])
def test_only_a_kernel_that_proves_exact_is_used(byte_products, kernel, is_used):
    byte_products(kernel)
    zeros = torch.zeros(256, 64, dtype=torch.int16)
    assert (len(list(summed_products(zeros, zeros))) == 2) == is_used


@pytest.mark.parametrize("size", [1e-15, 1.0, 1e9])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_gradient_that_is_all_in_one_entry_stays_within_its_bound(size, has_bias):
    left, right = torch.zeros(256, 64), torch.zeros(256, 64)
    left[:, 3], right[:, 5] = size, 0 if has_bias else -size
    gradients = NetworkGradients([OuterProduct([left, right], has_bias=has_bias)])
    each = gradients.sum(1 / gradients.norms) / 256 / 2**32
    assert each.count_nonzero() == 1
    assert 0.99 < (each.max() if has_bias else -each.min()) <= 1
