"""From an image file's bytes to its pixels.

Encoders of text and of images. Each sees one cell at a time.

In a batch, a cell's neighbours would decide its padding, its place and the kernels' rounding.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import cached_property, lru_cache, partial
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, Self

import numpy as np
import PIL
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from flower_raco.core.base.arrays import on_host
from flower_raco.core.base.device import Device, unless_failing, unless_record_is_bad
from flower_raco.core.base.errors import UserError
from flower_raco.core.encoders import files, validation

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


def synthetic_image(height: int = 32, width: int = 32) -> bytes:
    """Return the file of a synthetic image with so many pixels, which is the same in every call."""
    return as_file(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


MAX_TOKENS = 512
_CHARACTERS_OF_A_TOKEN = 100
"""A text is cut to so many characters for each token that counts, so that no cell takes long."""
_PROBE_SIDES = (1, 1), (48, 16), (320, 480)
"""The heights and widths of the images that vet an encoder, since some keep an image's shape."""
_NARROW_SIDES = 128, 64, 32, 16, 8, 4, 2, 1
"""The short sides of inputs that go straight to a model whose processor keeps an image's shape.

Swin shrinks its windows for good on a narrow input. A narrow image would not do as a probe, since
a processor may refuse it, or scale it up until it fills the memory.
"""
_LONG_SIDE = 256
"""The other side of those inputs: about what encoders are trained on, and so cheap to run."""
_LARGEST_AREA, _MOST_EXAMPLES = 2**20, 4
"""An image is unusable if it is processed to more pixels than this, and than so many examples have.

A processor that keeps an image's shape scales a strip of 100 to 1 up to 224 by 22,400 pixels, and
attention over those takes many gigabytes. The example is square, so a usual photo always passes.
"""
_INERT: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

Embedding = NDArray[np.float32]


class Encoder(ABC):
    """A frozen model that gives each cell's content a direction."""

    example: ClassVar[bytes]
    """A made-up cell's content."""
    fault: str | None
    """Why a cell's embedding may depend on more than that cell, or None if vetting saw no cause."""

    def __init__(self, folder: Path, device: Device) -> None:
        files.require_inert(folder)
        self.digest, self._device = files.digest_of(folder), device
        self._load(folder)
        with self._alone():
            self.fault, self._known_good = validation.validate_encoder(
                self._parts(),
                partial(self._embedding, known_good=self.example),
                [self.example, *self._probes()],
                self._odd_passes(),
                device,
            )
        if self.fault:  # The probes may have changed the model, with which a run can still predict.
            self._load(folder)

    def _load(self, folder: Path) -> None:
        # A model's own choice of attention could name a kernel on the hub, which is code.
        model, report = transformers.AutoModel.from_pretrained(
            folder,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
            **_INERT,
        )
        self._model = model.eval().to(self._device.torch)
        self._has_pooler = not report["missing_keys"]
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise UserError(f"its weights lack {missing[0]!r}, which would be random")
        self._prepare(folder)
        with self._alone():
            self._example = self._direction(self.example)
        self.size = len(self._example)

    @cached_property
    def arithmetic(self) -> str:
        """A digest of all that decides an embedding's last bits here, beside the cell itself."""
        place = "cpu" if self._device.is_host else torch.cuda.get_device_name(self._device.torch)
        versions = torch.__version__, transformers.__version__, PIL.__version__
        about = repr((type(self).__name__, self.digest, place, versions, *self._limits())).encode()
        return hashlib.sha256(about + self._example.tobytes()).hexdigest()

    def for_predicting(self) -> Self:
        """The encoder that feeds a finished model, which must predict as it always has."""
        return self

    def embeddings(self, contents: Sequence[bytes]) -> list[Embedding | None]:
        """Embed each cell on its own. If the machine fails, and not a cell, its error is raised.

        Args:
            contents: Each cell's text in UTF-8, or its image's file.

        Returns:
            Each cell's embedding, of length 1, or None if the encoder cannot embed the cell.
        """

        def first_try(content: bytes) -> Embedding | None:
            return unless_failing(lambda: self._sized_direction(content))

        with self._alone() as threads:
            with ThreadPoolExecutor(threads) as pool:
                found = list(pool.map(first_try, contents))
            # Failures are looked into one at a time, so that no other cell competes for memory.
            for at, content in enumerate(contents):
                if found[at] is None and self._is_readable(content):
                    found[at] = self._embedding(content, self._known_good)
        return found

    def _embedding(self, content: bytes, known_good: bytes) -> Embedding | None:
        return unless_record_is_bad(
            lambda: self._sized_direction(content), lambda: self._direction(known_good)
        )

    def _sized_direction(self, content: bytes) -> Embedding:
        direction = self._direction(content)
        if len(direction) != self.size:
            raise ValueError("the embedding has another size, since the model pools by the shape")
        return direction

    @contextmanager
    def _alone(self) -> Iterator[int]:
        """Have each pass take one thread, since their number changes its rounding. Give that."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with self._device.settings():
                yield threads
        finally:
            torch.set_num_threads(threads)

    def _direction(self, content: bytes) -> Embedding:
        with torch.no_grad(), np.errstate(all="ignore"):
            vector = self._vector(content).flatten()
        if not (direction := vector / vector.norm()).isfinite().all():
            raise ValueError("the embedding is zero, or is not finite")
        return on_host(direction)

    def _is_readable(self, content: bytes) -> bool:
        """Whether a cell gets as far as the model. Asking is far cheaper than a pass."""
        return True

    def _limits(self) -> tuple[float, ...]:
        """The limits that decide whether a cell is embedded at all, beside the encoder's files."""
        return ()

    def _parts(self) -> dict[str, object]:
        """The objects that all cells share, and that must therefore never change."""
        return {"model": self._model}

    def _odd_passes(self) -> Iterator[Callable[[], object]]:
        """Passes of the model on inputs that some cell could give, and that no probe does."""
        yield from ()

    @abstractmethod
    def _prepare(self, folder: Path) -> None: ...

    @abstractmethod
    def _probes(self) -> list[bytes]:
        """Synthetic cells for vetting, of other sizes than the example. The largest comes last."""

    @abstractmethod
    def _vector(self, content: bytes) -> Tensor: ...


class TextEncoder(Encoder):
    """Takes the mean over a text's tokens, or the first if a sentence encoder asks for that."""

    example = b"A made-up sentence."

    def _prepare(self, folder: Path) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_INERT)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise UserError("it has no tokenizer; save that too, with `save_pretrained`")
        files.require_covered(folder, self._tokenizer.vocab_files_names.values())
        self._vocabulary = getattr(self._model.config.get_text_config(), "vocab_size", math.inf)
        self._turn = Lock()  # A tokenizer keeps its settings from call to call.
        limits = (
            files.settings_in(folder, files.SENTENCES).get("max_seq_length"),
            getattr(self._model.config, "max_position_embeddings", None),
            self._tokenizer.model_max_length,
        )
        self._tokens = min(MAX_TOKENS, *filter(None, limits))
        self._takes_first = files.settings_in(folder, files.POOLING).get("pooling_mode_cls_token")

    def _probes(self) -> list[bytes]:
        """Texts of the tokenizer's own words, since some tokenizers split those at random."""
        known = min(len(self._tokenizer), self._vocabulary)
        tokens = np.random.default_rng(0).integers(int(known), size=2 * self._tokens).tolist()
        texts = (
            self._tokenizer.decode(some, skip_special_tokens=True) for some in (tokens[:2], tokens)
        )
        return [text.encode(errors="replace") for text in texts]

    def _vector(self, content: bytes) -> Tensor:
        text = content[: _CHARACTERS_OF_A_TOKEN * self._tokens].decode(errors="replace")
        with self._turn:
            given = self._tokenizer(
                text, truncation=True, max_length=self._tokens, return_tensors="pt"
            )
        if given["input_ids"].max() >= self._vocabulary:
            raise ValueError("a token is not in the table, which on a GPU would end the process")
        states: Tensor = self._model(**given.to(self._device.torch)).last_hidden_state[0]
        return states[0] if self._takes_first else states.mean(0)


class ImageEncoder(Encoder):
    """Takes the model's pooled output, or its first token if it has no weights to pool with."""

    example = synthetic_image()

    def _prepare(self, folder: Path) -> None:
        # Pillow resizes alike at every site, whether or not that has torchvision.
        load: Any = transformers.AutoImageProcessor.from_pretrained
        self._processor = load(folder, backend="pil", **_INERT)
        self._largest_area = math.inf
        example = self._pixels(self.example)
        self._largest_area = max(_LARGEST_AREA, _MOST_EXAMPLES * _area(example))

    def for_predicting(self) -> Self:
        """The same encoder with no limit on an image's area.

        Its cache is apart, or an image that it has embedded would get past the limit in training.
        """
        if not self._keeps_shapes:
            return self
        unlimited = copy(self)
        unlimited._largest_area = math.inf
        vars(unlimited).pop("arithmetic", None)
        return unlimited

    def _limits(self) -> tuple[float, ...]:
        return (self._largest_area,) if self._keeps_shapes and self._largest_area < math.inf else ()

    @cached_property
    def _keeps_shapes(self) -> bool:
        """Whether images of other shapes reach the model in other shapes."""
        shape = self._pixels(self.example).shape
        probes = (unless_failing(partial(self._pixels, probe)) for probe in self._probes())
        return not all(each is not None and each.shape == shape for each in probes)

    def _is_readable(self, content: bytes) -> bool:
        image = unless_record_is_bad(lambda: decoded(content), lambda: decoded(self.example))
        return image is not None

    def _parts(self) -> dict[str, object]:
        return {**super()._parts(), "processor": self._processor}

    def _probes(self) -> list[bytes]:
        return [synthetic_image(*sides) for sides in _PROBE_SIDES]

    def _odd_passes(self) -> Iterator[Callable[[], object]]:
        if not self._keeps_shapes:
            return
        example = self._pixels(self.example)
        for side in _NARROW_SIDES:
            for sides in ((side, _LONG_SIDE), (_LONG_SIDE, side)):
                yield partial(self._pooled, example.new_ones(*example.shape[:-2], *sides))

    def _vector(self, content: bytes) -> Tensor:
        return self._pooled(self._pixels(content))

    def _pixels(self, content: bytes) -> Tensor:
        pixels: Tensor = self._processor(decoded(content), return_tensors="pt")["pixel_values"]
        if _area(pixels) > self._largest_area:
            raise ValueError("the processed image is too large for the model's memory")
        return pixels

    def _pooled(self, pixels: Tensor) -> Tensor:
        model = getattr(self._model, "vision_model", self._model)
        output = model(pixel_values=pixels.to(self._device.torch))
        pooled = output.get("pooler_output") if self._has_pooler else None
        vector: Tensor = output.last_hidden_state[0, 0] if pooled is None else pooled
        return vector


def _area(pixels: Tensor) -> int:
    return pixels.shape[-2] * pixels.shape[-1]


_ENCODERS: dict[str, type[TextEncoder | ImageEncoder]] = {
    "text": TextEncoder,
    "image": ImageEncoder,
}


def encoder_in(folder: Path, takes: str, device: Device) -> Encoder:
    """The encoder of "text" or of an "image" in a folder. The latest few stay loaded."""
    written = tuple((file.name, file.stat().st_mtime_ns) for file in folder.glob("*.*"))
    return _loaded(folder, takes, str(device.torch), written)


@lru_cache(maxsize=4)
def _loaded(folder: Path, takes: str, device: str, written: object) -> Encoder:
    with _quietly(), (place := Device(device)).settings():
        return _ENCODERS[takes](folder, place)


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep transformers from listing the weights of a head that an encoder does not use."""
    logging: Any = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
