"""A dense layer that runs as a convolution gives the results of torch's own."""

import pytest
import torch
from torch.nn import functional

from flower_raco.core.base.device import Device
from flower_raco.core.gradients import kernels


@pytest.mark.parametrize("leading", [(512,), (16, 33), (2, 8, 35)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_large_dense_layer_and_its_gradients_equal_torchs(leading, has_bias, is_mapped):
    torch.manual_seed(0)
    inputs = torch.randn(*[2] * is_mapped, *leading, 112, requires_grad=True)
    weight, bias = torch.randn(96, 112, requires_grad=True), torch.randn(96) if has_bias else None

    def results(linear):
        layer = torch.vmap(linear, (0, None, None)) if is_mapped else linear
        outputs = layer(inputs, weight, bias).relu_()
        return outputs, *torch.autograd.grad(outputs.square().mean(), [inputs, weight])

    with torch.profiler.profile() as profile:
        found = results(kernels.linear)
    assert "aten::mkldnn_convolution" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(found, results(functional.linear), atol=1e-4, rtol=1e-4)


def test_a_convolution_keeps_full_precision_whatever_the_program_has_chosen():
    convolutions = torch.backends.mkldnn.conv
    convolutions.fp32_precision = "bf16"
    try:
        with Device("cpu").settings():
            assert convolutions.fp32_precision == "ieee"
        assert convolutions.fp32_precision == "bf16"
    finally:
        convolutions.fp32_precision = "none"


def test_a_precision_that_was_inherited_is_inherited_afterwards():
    with torch.backends.mkldnn.flags(enabled=True, fp32_precision="bf16"), Device("cpu").settings():
        pass
    assert torch.backends.mkldnn.conv.fp32_precision != "bf16"
