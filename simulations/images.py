"""Public images, as data sets of (input, label, groups). docs/simulations.md credits them."""

import gzip
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.utils.data import TensorDataset

from simulations.sources import fetch

RARE_DIGIT = 8


@dataclass(frozen=True)
class Images:
    data: dict[str, Any]
    """The `[data]` table of a job."""
    training: Any
    test: Any


@cache
def skewed_mnist(side: int = 28, rows: int | None = None) -> Images:
    """MNIST with only a tenth of the eights to train on."""
    images, labels = _idx("mnist", "train")
    kept = (labels != RARE_DIGIT) | (np.cumsum(labels == RARE_DIGIT) % 10 == 0)
    return _grey((images[kept], labels[kept]), _idx("mnist", "t10k"), side, rows)


@cache
def fashion_mnist(side: int = 28, rows: int | None = None) -> Images:
    return _grey(_idx("fashion_mnist", "train"), _idx("fashion_mnist", "t10k"), side, rows)


_Labelled = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def _idx(name: str, part: str) -> _Labelled:
    def array(kind: str, header: int) -> NDArray[np.uint8]:
        file = f"{part}-{kind}-ubyte.gz"
        content = gzip.decompress(fetch(f"{name}/{file}", name, file).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return array("images-idx3", 16).reshape(-1, 1, 28, 28), array("labels-idx1", 8)


def _grey(training: _Labelled, test: _Labelled, side: int, rows: int | None) -> Images:
    def data_set(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> TensorDataset:
        scaled = functional.adaptive_avg_pool2d(torch.tensor(images[:rows]) / 255, side)
        return TensorDataset(scaled, torch.tensor(labels[:rows]))

    data = {"label": "class", "classes": list(range(10)), "input": {"shape": [1, side, side]}}
    return Images(data, data_set(*training), data_set(*test))
