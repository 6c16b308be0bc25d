"""Public images, as data sets of (input, label, groups). docs/simulations.md credits them."""

import gzip
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch.nn import functional
from torch.utils.data import TensorDataset

from simulations.sources import Unavailable, at_hand, fetch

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
    images, labels = idx("mnist", "train")
    kept = (labels != RARE_DIGIT) | (np.cumsum(labels == RARE_DIGIT) % 10 == 0)
    return _grey((images[kept], labels[kept]), idx("mnist", "t10k"), side, rows)


@cache
def fashion_mnist(side: int = 28, rows: int | None = None) -> Images:
    return _grey(idx("fashion_mnist", "train"), idx("fashion_mnist", "t10k"), side, rows)


_Labelled = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def idx(name: str, part: str) -> _Labelled:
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


def celeba(label: str = "Smiling", group: str = "Male") -> Images:
    """From a copy of the publisher's files, whose licence forbids passing them on."""
    folder = at_hand("celeba")
    if folder is None:
        raise Unavailable(
            "put CelebA's img_align_celeba/, list_attr_celeba.txt and list_eval_partition.txt in "
            "celeba/, in the folder that FLOWER_RACO_DATA names"
        )
    attributes = pd.read_csv(folder / "list_attr_celeba.txt", sep=r"\s+", skiprows=1)[
        [label, group]
    ]
    parts = pd.read_csv(folder / "list_eval_partition.txt", sep=r"\s+", header=None, index_col=0)[1]
    data = {
        "label": label,
        "classes": [-1, 1],
        "columns": {group: {"categories": [-1, 1]}},
        "input": {"shape": [3, 64, 64], "pixels": True},
    }
    return Images(data, *(_Faces(folder, attributes[parts == part]) for part in (0, 2)))


@dataclass(frozen=True)
class _Faces:
    folder: Path
    attributes: pd.DataFrame

    def __len__(self) -> int:
        return len(self.attributes)

    def __getitem__(self, at: int) -> tuple[Any, ...]:
        with Image.open(self.folder / "img_align_celeba" / self.attributes.index[at]) as image:
            pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (64, 64)))
        return pixels.transpose(2, 0, 1), *self.attributes.iloc[at]
