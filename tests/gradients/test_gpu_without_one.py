"""The GPU's code paths, on fake CUDA tensors which have no values, and on mocks."""

from unittest.mock import Mock, patch

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import vmap
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from flower_raco.core.base.device import Device, _repeatable_cudnn
from flower_raco.core.gradients import per_parameter
from flower_raco.core.gradients.general import UnfusedDropout
from flower_raco.core.gradients.tracing import aten, trace_network
from flower_raco.core.models.backend_choice import _record_bytes, _size_that_fits
from flower_raco.shortage import shortage

from networks import NETWORKS, built


class Reductions(TorchDispatchMode):
    """Notes the distance between records in each floating-point sum or norm over a record."""

    def __init__(self):
        super().__init__()
        self.strides = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_reduction = func.overloadpacket in (aten.sum, aten.linalg_vector_norm)
        if is_reduction and args[0].is_floating_point():
            self.strides.append(args[0].stride(0))
        return func(*args, **(kwargs or {}))


class WithoutCudaBuild(TorchFunctionMode):
    """Stands in for two methods that ask for a real device, which a CPU-only torch refuses."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.Tensor.__getitem__, torch.Tensor.contiguous):
            return func(*args, **(kwargs or {}))
        own, *more = args
        like = func(torch.empty_strided(own.shape, own.stride(), device="cpu"), *more)
        return own.new_empty_strided(like.shape, like.stride())


def cuda(*shape, dtype=torch.float32):
    return torch.empty(8, *shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize(
    "make",
    [
        lambda: per_parameter.Full([cuda(130)]),
        lambda: per_parameter.Full([cuda(201 * 1024 + 1)]),
        lambda: per_parameter.OuterProduct([cuda(130), cuda(201)], has_bias=True),
        lambda: per_parameter.OuterProductSum([cuda(197, 130), cuda(197, 201)]),
        lambda: per_parameter.TableRows(
            [cuda(13, 11)], indices=cuda(13, dtype=torch.int64), table_rows=50
        ),
    ],
)
def test_norms_and_sums_stay_on_the_gpu_read_no_value_and_reduce_aligned_rows(make):
    """A fake tensor raises an error if it meets a CPU tensor, or if its value is read."""
    with FakeTensorMode(), WithoutCudaBuild(), Reductions() as reductions:
        part = make()
        total = torch.zeros(part.entries, dtype=torch.int64, device="cuda")
        part.add(1 / part.norms, total)
    assert reductions.strides
    assert not any(stride % 4 for stride in reductions.strides)  # CUDA loads four at a time.


def gpu_with(total, free, fraction=1.0):
    return patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda _: Mock(total_memory=total),
        get_per_process_memory_fraction=lambda _: fraction,
        mem_get_info=lambda *_: (free, total),
    )


def test_the_batch_follows_the_size_of_the_gpu_and_not_what_is_on_it():
    def size(*memory):
        with gpu_with(*memory):
            return _size_that_fits(2**24, 1000, Device("cuda"))

    assert size(2**35, 2**35) == size(2**35, 2**30) == 512
    assert size(2**33, 2**33) == size(2**35, 2**35, 1 / 4) == 128
    assert size(2**37, 2**37) == 1024  # No GPU needs a larger batch to stay busy.


def test_a_records_memory_includes_the_patches_of_its_convolutions():
    def make():
        return nn.Sequential(nn.Conv2d(8, 1, 7), nn.Flatten(), nn.Linear(400, 3))

    padded = built(make, {"shape": [8, 26, 26]}, micro_batch=2).backends.training
    patches = 400 * 8 * 7 * 7 * 4
    assert patches < _record_bytes(padded.backend, padded.known_good) < 4 * patches


def precision_settings():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.deterministic, cudnn.benchmark


@pytest.fixture(params=["tf32", "ieee"])
def own_choice(request):
    """The precision that the user's program has chosen for convolutions."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision = True, request.param
    yield request.param
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = False, True


def test_convolutions_are_precise_and_repeatable_and_are_still_traced(own_choice):
    spec, _, make = NETWORKS["by hand"]
    model = built(make, spec, micro_batch=2)
    assert type(model.backends.training.backend).__name__ == "Layered"
    with model.using_parameters(model.initial()):
        assert own_choice == "ieee" or precision_settings() == ("tf32", "tf32", False, True)
    with _repeatable_cudnn(is_used=True):
        assert trace_network(nn.Conv2d(1, 1, 1), [torch.zeros(1, 1, 2, 2)])
        assert precision_settings() == ("ieee", "ieee", True, False)
    assert precision_settings() == (own_choice, "tf32", False, True)


def test_unfused_dropout_draws_the_masks_that_vmap_draws():
    class Fused(TorchDispatchMode):
        """Like a GPU's kernel, it draws other masks from the same seed."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten.native_dropout.default:
                torch.rand(1)
            return func(*args, **(kwargs or {}))

    def dropped(run):
        torch.manual_seed(0)
        return run(lambda row: torch.native_dropout(row, 0.3, True)[0])

    rows = torch.ones(2, 99)
    with Fused():
        batched = dropped(lambda dropout: vmap(dropout, randomness="same")(rows))[1]
        assert not torch.allclose(dropped(lambda dropout: dropout(rows[1])), batched)
        with UnfusedDropout():
            torch.testing.assert_close(dropped(lambda dropout: dropout(rows[1])), batched)


def test_a_failed_allocation_in_cublas_is_a_lack_of_memory():
    assert "memory ran out" in shortage(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"))
