"""From an image file's bytes to its pixels."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 2**26
_MOST_ELONGATED = 100
"""The limit on an image's ratio of sides. Scaling its short side up multiplies the long one."""
_FORMATS = "JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP"
"""The formats that are read. Pillow has others, for some of which it starts a program."""


def decoded(content: bytes) -> Image.Image:
    """The image, upright and in colour. A damaged one, or one past the limits, is a ValueError."""
    try:
        opened = Image.open(BytesIO(content), formats=_FORMATS)
        short, long = sorted(opened.size)
        if short * long > MAX_PIXELS or long > _MOST_ELONGATED * short:
            raise ValueError("the image is too large, or a mere line")
        return _in_colour(ImageOps.exif_transpose(opened))
    except Exception as error:  # For some damaged headers, Pillow says that memory ran out.
        raise ValueError("the image cannot be read") from error


def _in_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Converting would turn a 16-bit scan white.
        shades = np.asarray(image, np.float64)
        shades = 255 * (shades - shades.min()) / (np.ptp(shades) or 1)
        image = Image.fromarray(shades.round().astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def as_file(image: object) -> bytes:
    """A PIL image, or an array of its pixels, as the bytes of a file that loses nothing."""
    picture = image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image))
    ImageOps.exif_transpose(picture).save(content := BytesIO(), "TIFF")
    return content.getvalue()


def made_up(height: int = 32, width: int = 32) -> bytes:
    """Return the file of a synthetic image with so many pixels, which is the same in every call."""
    return as_file(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
