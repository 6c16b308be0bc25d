"""From an image file's bytes to its pixels."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 2**26
_FORMATS = "JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP"
"""The formats that are read. Pillow has others, for some of which it starts a program."""


def decoded(content: bytes) -> Image.Image:
    """The image, upright and in colour. A damaged one, or one past `MAX_PIXELS`, is an error."""
    opened = Image.open(BytesIO(content), formats=_FORMATS)
    if opened.width * opened.height > MAX_PIXELS:
        raise ValueError("the image is too large")
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # Converting would turn a 16-bit scan white.
        shades = np.asarray(image, np.float64)
        shades = 255 * (shades - shades.min()) / (np.ptp(shades) or 1)
        image = Image.fromarray(shades.round().astype(np.uint8))
    return image.convert("RGB")


def as_file(image: object) -> bytes:
    """A PIL image, or an array of its pixels, as the bytes of a file that loses nothing."""
    picture = image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image))
    ImageOps.exif_transpose(picture).save(content := BytesIO(), "TIFF")
    return content.getvalue()


def made_up() -> bytes:
    return as_file(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
