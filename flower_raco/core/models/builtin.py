"""The built-in networks. None of them has a layer that mixes records, such as batch norm."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from flower_raco.core.base.errors import UserError


def mlp(
    shape: Sequence[int], outputs: int, hidden: Sequence[int], indicators: Sequence[int] = ()
) -> nn.Sequential:
    """Build a multilayer perceptron with ReLU activations.

    Args:
        shape: The shape of one record's input, which the network flattens.
        outputs: The number of logits.
        hidden: The width of each hidden layer.
        indicators: The indices of the features that mark a blank cell. Their weights start at 0,
            and all other weights start as they would without these features. If a column has no
            blanks in the training data, a random initial weight for its indicator would never be
            corrected.

    Returns:
        A new network, initialised from torch's random generator.
    """
    features = math.prod(shape)
    widths = [features - len(indicators), *hidden, outputs]
    dense = [nn.Linear(*pair) for pair in pairwise(widths)]
    if indicators:
        weight = torch.zeros(widths[1], features)
        weight[:, sorted(set(range(features)) - set(indicators))] = dense[0].weight.detach()
        dense[0].weight, dense[0].in_features = nn.Parameter(weight), features
    layers = [layer for linear in dense[:-1] for layer in (linear, nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, dense[-1])


def cnn(shape: Sequence[int], outputs: int) -> nn.Sequential:
    """Build the CNN of Zhao, Rehn, Heikkilä, Tajeddine and Honkela (arXiv 2506.01396).

    Args:
        shape: An image's channels, height and width.
        outputs: The number of logits.

    Returns:
        A new network of two convolutions with pooling, and then three dense layers.

    Raises:
        UserError: If the shape is not that of an image with sides of at least 13.
    """
    _require_image(shape, min_side=13)
    channels, *sides = shape
    layers: list[nn.Module] = []
    for in_channels in (channels, 64):
        layers += [nn.Conv2d(in_channels, 64, 3), nn.ReLU(), nn.MaxPool2d(3, stride=2)]
        sides = [(side - 3) // 2 for side in sides]
    return nn.Sequential(*layers, *mlp((64, *sides), outputs, [512, 512]))


def resnet16(shape: Sequence[int], outputs: int) -> nn.Sequential:
    """Build a residual network with group norm, meant for images of 64 x 64 pixels.

    Args:
        shape: An image's channels, height and width.
        outputs: The number of logits.

    Returns:
        A new network of one convolution, seven residual blocks and a dense layer.

    Raises:
        UserError: If the shape is not that of an image with sides of at least 8.
    """
    _require_image(shape, min_side=8)
    widths = [32, 32, 64, 64, 128, 128, 256, 256]
    stem = _convolution(shape[0], widths[0], 3, stride=2), nn.ReLU()
    blocks = [Residual(*pair) for pair in pairwise(widths)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], outputs)
    return nn.Sequential(*stem, *blocks, *head)


class Residual(nn.Module):
    """A residual block of two convolutions.

    Args:
        in_width: The number of input channels.
        width: The number of output channels. If it differs from `in_width`, the block halves the
            image's sides.
    """

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        stride = 1 if in_width == width else 2
        first = _convolution(in_width, width, 3, stride)
        self.body = nn.Sequential(first, nn.ReLU(), _convolution(width, width, 3))
        self.shortcut = nn.Identity() if stride == 1 else _convolution(in_width, width, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        """Return the ReLU of the body's output plus the shortcut's.

        Args:
            images: A batch with shape (records, channels, height, width).
        """
        return torch.relu(self.body(images) + self.shortcut(images))


def _convolution(in_width: int, width: int, size: int, stride: int = 1) -> nn.Sequential:
    """Build a padded convolution that is followed by group norm."""
    convolution = nn.Conv2d(in_width, width, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(8, width))


def _require_image(shape: Sequence[int], min_side: int) -> None:
    if len(shape) != 3 or min(shape[1:]) < min_side:
        raise UserError(
            "this model needs images: data.input.shape must be [channels, height, width], with "
            f"sides of at least {min_side}"
        )
