"""The loader of a site that holds images.

A site's `data` is a CSV file with the columns `file`, `finding` and `sex`, beside its images.
"""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32
"""The width and height in pixels to which each image is resized, as `job.toml` declares."""


class Scans:
    """A data set of greyscale scans. Each item is the pixels, the label and the group columns.

    Each item must be made from one record alone. For example, do not normalise the images by the
    mean of the whole collection.

    Args:
        index: The CSV file that lists the images.
    """

    def __init__(self, index: Path) -> None:
        self.folder = index.parent
        with index.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            csv.field_size_limit(2**31 - 1)  # Otherwise one long cell would fail the file.
            self.rows = list(csv.DictReader(file, strict=True))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[NDArray[np.uint8], str, dict[str, str]]:
        row = self.rows[index]
        with Image.open(self.folder / row["file"]) as image:
            pixels = np.asarray(image.convert("L").resize((SIDE, SIDE)))
        return pixels, row["finding"], {"sex": row["sex"]}
