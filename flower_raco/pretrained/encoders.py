"""Encoders of text and of images. Each sees one cell at a time.

In a batch, a cell's neighbours would decide its padding, its place and the kernels' rounding.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar

import numpy as np
import PIL
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from flower_raco.arrays import on_host
from flower_raco.device import Device, unless_failing
from flower_raco.errors import UserError
from flower_raco.pretrained import files, images

MAX_TOKENS = 512
_CHARACTERS_OF_A_TOKEN = 100
"""A text is cut to so many characters for each token that counts, so that no cell takes long."""
_INERT: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

Embedding = NDArray[np.float32]


class Encoder(ABC):
    """A frozen model that gives each cell's content a direction."""

    example: ClassVar[bytes]
    """A made-up cell's content."""

    def __init__(self, folder: Path, device: Device) -> None:
        files.require_inert(folder)
        self.digest, self._device = files.digest_of(folder), device
        # A model's own choice of attention could name a kernel on the hub, which is code.
        model, report = transformers.AutoModel.from_pretrained(
            folder,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
            **_INERT,
        )
        self._model, self._has_pooler = model.eval().to(device.torch), not report["missing_keys"]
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
        about = repr((type(self).__name__, self.digest, place, versions)).encode()
        return hashlib.sha256(about + self._example.tobytes()).hexdigest()

    def embeddings(self, contents: Iterable[bytes]) -> list[Embedding]:
        """Each cell's embedding, of length 1. It is zeros if the encoder fails on the cell."""

        def embedding(content: bytes) -> Embedding:
            found = unless_failing(lambda: self._direction(content))
            if found is None or len(found) != self.size:  # Some models pool by an image's shape.
                return np.zeros(self.size, np.float32)
            return found

        with self._alone() as threads, ThreadPoolExecutor(threads) as pool:
            return list(pool.map(embedding, contents))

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

    @abstractmethod
    def _prepare(self, folder: Path) -> None: ...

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

    example = images.made_up()

    def _prepare(self, folder: Path) -> None:
        # Pillow resizes alike at every site, whether or not that has torchvision.
        load: Any = transformers.AutoImageProcessor.from_pretrained
        self._processor = load(folder, backend="pil", **_INERT)

    def _vector(self, content: bytes) -> Tensor:
        pixels = self._processor(images.decoded(content), return_tensors="pt")["pixel_values"]
        model = getattr(self._model, "vision_model", self._model)
        output = model(pixel_values=pixels.to(self._device.torch))
        pooled = output.get("pooler_output") if self._has_pooler else None
        vector: Tensor = output.last_hidden_state[0, 0] if pooled is None else pooled
        return vector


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
