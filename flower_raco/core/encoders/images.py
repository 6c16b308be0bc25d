"""Converts between image files and pixels, with limits that keep a hostile file harmless."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

_MAX_PIXELS = 2**26
"""The most pixels that an image may have. This is checked before the image is decoded."""
_MAX_ASPECT_RATIO = 100
"""The limit on an image's long side divided by its short side.

Scaling a very narrow image up to a model's input size would make its long side huge.
"""
_FORMATS = "JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP"
"""The image formats that are read. For some other formats, Pillow would start another program."""


def decode_image(content: bytes) -> Image.Image:
    """Decode an image file.

    Args:
        content: The bytes of the file.

    Returns:
        The image in RGB, rotated as its EXIF data says, with any transparent parts on white.

    Raises:
        ValueError: If the file is damaged, in another format, too large or too narrow.
    """
    try:
        image = Image.open(BytesIO(content), formats=_FORMATS)
        short, long = sorted(image.size)
        if short * long > _MAX_PIXELS or long > _MAX_ASPECT_RATIO * short:
            raise ValueError("the image is too large, or too narrow for its length")
        return _as_rgb(ImageOps.exif_transpose(image))
    except Exception as error:  # For some damaged headers, Pillow even raises MemoryError.
        raise ValueError("the image cannot be read") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Without rescaling, a 16-bit scan would turn white.
        shades = np.asarray(image, np.float64)
        shades = 255 * (shades - shades.min()) / (np.ptp(shades) or 1)
        image = Image.fromarray(shades.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_to_bytes(image: object) -> bytes:
    """Return an image as the bytes of a lossless TIFF file.

    Args:
        image: A PIL image, or an array of pixels.
    """
    picture = image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image))
    ImageOps.exif_transpose(picture).save(content := BytesIO(), "TIFF")
    return content.getvalue()


def synthetic_image(height: int = 32, width: int = 32) -> bytes:
    """Return the bytes of a TIFF image of random noise, which is the same in every call.

    Args:
        height: The number of rows of pixels.
        width: The number of columns of pixels.
    """
    return image_to_bytes(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    )
