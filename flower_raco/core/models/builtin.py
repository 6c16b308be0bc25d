"""The built-in networks. None has a layer that mixes records."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from flower_raco.core.base.errors import UserError

Shape = tuple[int, ...]


def mlp(shape: Shape, outputs: int, hidden: Sequence[int]) -> nn.Sequential:
    widths = [math.prod(shape), *hidden]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], outputs))


def mlp_with_indicators(
    features: int, indicators: Sequence[int], outputs: int, hidden: Sequence[int]
) -> nn.Sequential:
    """An MLP that starts as it would without the indicators, whose weights are 0.

    Random weights would stay as they are for a column that is never blank in training.

    Args:
        features: How many features a row has, the indicators included.
        indicators: Which features are indicators.
        outputs: How many logits the network gives.
        hidden: The widths of the hidden layers.
    """
    others = sorted(set(range(features)) - set(indicators))
    network = mlp((len(others),), outputs, hidden)
    first = network[1]
    assert isinstance(first, nn.Linear)
    weight = torch.zeros(first.out_features, features)
    weight[:, others] = first.weight.detach()
    first.weight, first.in_features = nn.Parameter(weight), features
    return network


def cnn(shape: Shape, outputs: int) -> nn.Sequential:
    """The CNN of Zhao, Rehn, Heikkilä, Tajeddine and Honkela (arXiv 2506.01396)."""
    channels, *sides = _image(shape, least=13)
    layers: list[nn.Module] = []
    for given in (channels, 64):
        layers += [nn.Conv2d(given, 64, 3), nn.ReLU(), nn.MaxPool2d(3, stride=2)]
        sides = [(side - 3) // 2 for side in sides]
    return nn.Sequential(*layers, *mlp((64, *sides), outputs, [512, 512]))


def resnet16(shape: Shape, outputs: int) -> nn.Sequential:
    """A stem, seven blocks of two convolutions, and a dense layer; meant for 64 x 64 images."""
    widths = [32, 32, 64, 64, 128, 128, 256, 256]
    return nn.Sequential(
        _convolution(_image(shape, least=8)[0], widths[0], 3, stride=2),
        nn.ReLU(),
        *(Residual(*pair) for pair in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], outputs),
    )


class Residual(nn.Module):
    """A residual block of two convolutions. One that widens also halves the image's sides."""

    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        stride = 1 if given == width else 2
        self.body = nn.Sequential(
            _convolution(given, width, 3, stride), nn.ReLU(), _convolution(width, width, 3)
        )
        self.shortcut = nn.Identity() if given == width else _convolution(given, width, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        joined: Tensor = self.body(images) + self.shortcut(images)
        return joined.relu()


def _convolution(given: int, width: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(given, width, size, stride, padding=size // 2, bias=False), nn.GroupNorm(8, width)
    )


def _image(shape: Shape, least: int) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise UserError(
            "this model needs images: data.input.shape must be [channels, height, width], with "
            f"sides of at least {least}"
        )
    return shape
