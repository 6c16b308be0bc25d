"""The forms in which a CPU runs dense layers and convolutions fastest.

Each choice depends on shapes and dtypes alone. `probe` checks that it rounds all records alike.
"""

import math

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor as is_mapped
from torch.nn import functional

_FEWEST_ROWS, _NARROWEST = 512, 96
"""With fewer rows or narrower weights, a dense layer gains nothing as a convolution."""
_IMAGES = 16
"""The most images into which the rows are dealt. With fewer, one thread would not use oneDNN."""


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `torch.nn.functional.linear`. On a CPU, a large one runs as a 1 x 1 convolution.

    Torch gives convolutions to oneDNN and matrix products to MKL, which is half as fast on an AMD
    processor with AVX-512.

    Args:
        inputs: A contiguous tensor, with the features along the last axis.
        weight: The weights, with shape (outputs, features).
        bias: One bias for each output, or None.

    Returns:
        The layer's outputs, in a tensor that is no view.
    """
    *leading, features = inputs.shape
    rows = math.prod(leading)
    is_large = rows >= _FEWEST_ROWS and min(weight.shape) >= _NARROWEST
    # Under `vmap`, each record may have its own weights, which makes a convolution slow.
    if not (is_large and _is_single_precision_on_cpu(inputs)) or is_mapped(weight):
        return functional.linear(inputs, weight, bias)
    images = inputs.view(math.gcd(rows, _IMAGES), -1, 1, features).movedim(-1, 1)
    outputs = functional.conv2d(images, weight[:, :, None, None], bias).movedim(1, -1)
    # Nothing else uses the memory, so autograd need not track a view, and a ReLU can overwrite it.
    result: Tensor = torch.ops.aten._unsafe_view(outputs.contiguous(), (*leading, len(weight)))
    return result


def channels_last(values: Tensor) -> Tensor:
    """Return images or kernels with their channels last, where that is faster.

    On a CPU, a convolution and any pooling after it are then several times as fast. But the
    double-precision kernels would round by position, and a GPU would convert the layout back.

    Args:
        values: Any tensor. Only one with four axes may change its layout.
    """
    is_suited = values.ndim == 4 and _is_single_precision_on_cpu(values)
    return values.to(memory_format=torch.channels_last) if is_suited else values


def _is_single_precision_on_cpu(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32
