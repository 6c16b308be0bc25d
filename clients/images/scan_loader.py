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
        with index.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            csv.field_size_limit(2**31 - 1)  # Or one long cell would refuse the file.
            self.rows = list(csv.DictReader(file, strict=True))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, at: int) -> tuple[NDArray[np.uint8], str, dict[str, str]]:
        row = self.rows[at]
        with Image.open(self.folder / row["file"]) as image:
            pixels = np.asarray(image.convert("L").resize((SIDE, SIDE)))
        return pixels, row["finding"], {"sex": row["sex"]}
