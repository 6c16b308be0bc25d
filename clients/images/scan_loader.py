"""The loader of a site that holds images.

A site's `data` is a CSV file with the columns `file`, `finding` and `sex`, beside its images.
"""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32


class Scans:
    """Each item is made from one record alone: no statistics of the whole collection."""

    def __init__(self, index: Path) -> None:
        self.folder = index.parent
        text = index.read_text(encoding="utf-8-sig", errors="replace")
        self.lines = [line for line in text.split("\n") if line]

    def __len__(self) -> int:
        return len(self.lines) - 1

    def __getitem__(self, at: int) -> tuple[NDArray[np.uint8], str, dict[str, str]]:
        (row,) = csv.DictReader([self.lines[0], self.lines[at + 1]])
        with Image.open(self.folder / row["file"]) as image:
            pixels = np.asarray(image.convert("L").resize((SIDE, SIDE)))
        return pixels, row["finding"], {"sex": row["sex"]}
