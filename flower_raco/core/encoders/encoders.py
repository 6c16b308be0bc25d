"""Frozen Hugging Face models that embed the text or the image in a table's cell.

An encoder runs on one cell at a time. In a batch, the other cells would affect a cell's padding,
its position and the kernels' rounding, so one record could change another's embedding.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import cached_property, lru_cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, Self

import numpy as np
import PIL
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import normalizers
from torch import Tensor

from flower_raco.core.base.arrays import on_host
from flower_raco.core.base.device import Device, unless_failing, unless_record_is_bad
from flower_raco.core.base.errors import UserError
from flower_raco.core.encoders import files, images, pooling, validation

_MAX_TOKENS = 512
"""The most tokens of a text that are read. An encoder may have a lower limit of its own."""
_BYTES_PER_TOKEN = 100
"""A text is first truncated to this many bytes for each allowed token, to keep tokenizing fast."""
_T5_TYPES = "t5", "mt5", "umt5"
"""The types of encoder-decoder model of which only the encoder is loaded."""
_PROBE_SIDES = (1, 1), (48, 16), (320, 480)
"""The heights and widths of the synthetic images on which an encoder is validated.

They vary, because some image processors keep an image's aspect ratio.
"""
_NARROW_SIDES = 128, 64, 32, 16, 8, 4, 2, 1
"""The short sides of extra validation inputs, for a processor that keeps an image's aspect ratio.

A Swin transformer permanently shrinks its attention windows after a narrow input. These inputs go
straight to the model, because a processor may refuse a narrow image, or scale it up until it fills
the memory.
"""
_LONG_SIDE = 256
"""The long side of the `_NARROW_SIDES` inputs: about a usual training size, so cheap to run."""
_MAX_AREA, _MAX_AREA_RATIO = 2**20, 4
"""A resized image is refused if it has over 2**20 pixels and over 4 times the example's pixels.

A processor that keeps the aspect ratio scales a strip of 100 to 1 up to 224 by 22,400 pixels, and
attention over those takes many gigabytes. The example (`ImageEncoder.example`, resized in the same
way) is square, so ordinary photos always pass.
"""
_SAFE_LOADING: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
"""The options with which transformers neither downloads anything nor runs a model's own code."""

Embedding = NDArray[np.float32]
"""A vector of norm 1 that represents a text or an image."""


class Encoder(ABC):
    """A frozen model that turns the text or image in one cell of a table into an embedding.

    As it loads, it is tested for random draws and for memory of earlier inputs. See `fault`.

    Args:
        folder: The folder with the encoder's files.
        digest: The digest of the encoder's files, which ties a job to exactly this encoder.
        device: Where the encoder computes.

    Attributes:
        digest: As given.
        size: The number of entries in an embedding.

    Raises:
        UserError: If the files are incomplete, or are not safe to load.
    """

    example: ClassVar[bytes]
    """A synthetic text or image that every encoder of this class must be able to embed."""
    fault: str | None
    """Why an embedding may depend on more than its own text or image, or None if tests passed."""

    def __init__(self, folder: Path, digest: str, device: Device) -> None:
        files.require_safe_to_load(folder)
        self.digest, self._device = digest, device
        self._load(folder)
        with self._single_threaded():
            embed = partial(self._embedding_unless_bad, known_good=self.example)
            self.fault, self._known_good = validation.validate_encoder(
                self._parts, embed, [self.example, *self._probes()], self._extra_passes(), device
            )
        # A finished run may still predict with a faulty encoder, so undo what the probes changed.
        if self.fault:
            self._load(folder)

    def _load(self, folder: Path) -> None:
        """Load the model and its tokenizer or image processor, and embed `example`."""
        # A model's own choice of attention could name a kernel on the hub, which is code.
        options = _SAFE_LOADING | {"use_safetensors": True, "attn_implementation": "eager"}
        model, report = self._model_class(folder).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
        self._model = model.eval().to(self._device.torch)
        self._parts: dict[str, object] = {"model": self._model}
        """The objects that are used for every text or image, and so must never change, by name."""
        self._has_pooler = not report["missing_keys"]
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise UserError(f"its weights lack {missing[0]!r}, whose values would be random")
        self._load_preprocessor(folder)
        with self._single_threaded():
            self._example = self._unit_vector(self.example)
        self.size = len(self._example)

    @cached_property
    def cache_key(self) -> str:
        """A digest of everything that can change an embedding, apart from the text or image."""
        chip = "cpu" if self._device.is_host else torch.cuda.get_device_name(self._device.torch)
        versions = torch.__version__, transformers.__version__, PIL.__version__
        about = repr((type(self).__name__, self.digest, chip, versions, *self._options())).encode()
        return hashlib.sha256(about + self._example.tobytes()).hexdigest()

    def for_predicting(self) -> Self:
        """Return the encoder to use when predicting, without training's limits on input size."""
        return self

    def embeddings(self, contents: Sequence[bytes]) -> list[Embedding | None]:
        """Embed each text or image separately. Only a failure of the machine raises an error.

        Args:
            contents: For each cell of a table's column, its text in UTF-8, or the bytes of its
                image file.

        Returns:
            Each cell's embedding, or None if the encoder cannot embed the cell.
        """

        def first_try(content: bytes) -> Embedding | None:
            return unless_failing(lambda: self._checked_embedding(content))

        with self._single_threaded() as threads:
            with ThreadPoolExecutor(threads) as pool:
                found = list(pool.map(first_try, contents))
            # Failed cells are retried one at a time, so that no other cell competes for memory.
            for index, content in enumerate(contents):
                if found[index] is None and self._is_readable(content):
                    found[index] = self._embedding_unless_bad(content, self._known_good)
        return found

    def _embedding_unless_bad(self, content: bytes, known_good: bytes) -> Embedding | None:
        """Embed a text or image, or return None if it keeps failing while `known_good` works.

        `known_good` is a synthetic input that has worked before. If it fails too, the machine is at
        fault, and the error is raised.
        """
        embed = partial(self._checked_embedding, content)
        return unless_record_is_bad(embed, partial(self._unit_vector, known_good))

    def _checked_embedding(self, content: bytes) -> Embedding:
        """Embed a text or image, and raise an error unless the result has `size` entries."""
        embedding = self._unit_vector(content)
        if len(embedding) != self.size:
            raise ValueError("the embedding's size depends on the input's shape, but must be fixed")
        return embedding

    @contextmanager
    def _single_threaded(self) -> Iterator[int]:
        """Limit each forward pass to one thread, because the thread count changes its rounding.

        This yields the number of threads that torch had, so that as many passes can run at once.
        """
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with self._device.settings():
                yield threads
        finally:
            torch.set_num_threads(threads)

    def _unit_vector(self, content: bytes) -> Embedding:
        """Run the model on one text or image, and scale its output to norm 1."""
        with torch.no_grad(), np.errstate(all="ignore"):
            vector = self._vector(content).flatten()
        if not (unit := vector / vector.norm()).isfinite().all():
            raise ValueError("the embedding is zero, or is not finite")
        return on_host(unit)

    def _is_readable(self, content: bytes) -> bool:
        """Return whether a text or image can be decoded, a far cheaper test than embedding it."""
        return True

    def _model_class(self, folder: Path) -> Any:
        """Return the class of transformers that loads the model."""
        return transformers.AutoModel

    def _options(self) -> tuple[object, ...]:
        """Return whatever affects an embedding and is not set by the files, for `cache_key`."""
        return ()

    def _extra_passes(self) -> Iterator[Callable[[], object]]:
        """Yield functions that run the model on possible input shapes that `_probes` lacks."""
        yield from ()

    @abstractmethod
    def _load_preprocessor(self, folder: Path) -> None:
        """Load the tokenizer or the image processor."""

    @abstractmethod
    def _probes(self) -> list[bytes]:
        """Return synthetic texts or images of various sizes for validation, the largest last."""

    @abstractmethod
    def _vector(self, content: bytes) -> Tensor:
        """Return the model's pooled output for one text or image, before it is normalised."""


class TextEncoder(Encoder):
    """Embeds a text by pooling its tokens' final hidden states.

    Args:
        folder: The folder with the encoder's files.
        pipeline: The pooling, and the other steps around the transformer.
        device: Where the encoder computes.
    """

    example = b"A made-up sentence."

    def __init__(self, folder: Path, pipeline: pooling.Pipeline, device: Device) -> None:
        self._pipeline = pipeline
        super().__init__(folder, pipeline.digest, device)

    def with_prefix(self, prefix: str) -> Self:
        """Return a copy of the encoder that reads a prefix in place of its default prompt.

        Args:
            prefix: The text to put before each cell's text.

        Returns:
            The copy, which shares the model and has its own cache.

        Raises:
            ValueError: If the prefix leaves no room for a text, or cannot be embedded.
        """
        prefixed = copy(self)
        vars(prefixed).pop("cache_key", None)
        prefixed._use_prompt(prefix)
        # A prefix that fails must do so now, and not once a record's cell turns out to be filled.
        with self._single_threaded():
            prefixed._example = prefixed._unit_vector(self.example)
        return prefixed

    def _use_prompt(self, prompt: str) -> None:
        """Set the text that precedes each cell's text, and count its tokens."""
        self._prompt, self._prompt_tokens = prompt, 0
        if not prompt:
            return
        ids = self._tokenized(prompt)["input_ids"][0].tolist()
        if len(ids) >= self._max_tokens:
            raise UserError(f"the prefix leaves no room in the {self._max_tokens} tokens it reads")
        # A special token at the end, such as [SEP], will follow the cell's text instead.
        self._prompt_tokens = len(ids) - bool(ids and ids[-1] in self._tokenizer.all_special_ids)

    def _options(self) -> tuple[object, ...]:
        return (self._prompt,) if self._prompt else ()

    def _model_class(self, folder: Path) -> Any:
        is_t5 = files.read_settings(folder, "config.json").get("model_type") in _T5_TYPES
        return transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel

    def _load_preprocessor(self, folder: Path) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFE_LOADING)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise UserError("it has no tokenizer; save one in its folder with `save_pretrained`")
        files.require_covered(folder, self._tokenizer.vocab_files_names.values())
        self._vocabulary = getattr(self._model.config.get_text_config(), "vocab_size", math.inf)
        self._lock = Lock()  # A tokenizer stores its settings, so threads must take turns.
        limits = (
            self._pipeline.max_tokens,
            getattr(self._model.config, "max_position_embeddings", None),
            self._tokenizer.model_max_length,
        )
        self._max_tokens = min(_MAX_TOKENS, *filter(None, limits))
        if self._pipeline.lower_case:
            backend = self._tokenizer.backend_tokenizer
            existing = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
        layers = pooling.load_layers(folder, self._pipeline)
        self._layers = self._parts["layers"] = layers.to(self._device.torch)
        self._use_prompt(self._pipeline.prompt)

    def _probes(self) -> list[bytes]:
        """Return a short and a long text of random words from the tokenizer's vocabulary.

        Real words are needed to expose a tokenizer that splits words at random.
        """
        known = min(len(self._tokenizer), self._vocabulary)
        tokens = np.random.default_rng(0).integers(int(known), size=2 * self._max_tokens).tolist()
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        return [decode(some).encode(errors="replace") for some in (tokens[:2], tokens)]

    def _vector(self, content: bytes) -> Tensor:
        text = content[: _BYTES_PER_TOKEN * self._max_tokens].decode(errors="replace")
        ids = self._tokenized(self._prompt + text)
        if ids["input_ids"].max() >= self._vocabulary:  # On a GPU, this would end the process.
            raise ValueError("a token is outside the model's vocabulary")
        try:
            states = self._model(**ids.to(self._device.torch)).last_hidden_state[0]
        except ValueError as error:
            if not self._model.config.is_encoder_decoder:
                raise
            supported = "of such models, only T5, mT5, UMT5 and those like BART are supported"
            raise UserError(f"it has a decoder; {supported} ({error})") from None
        vector: Tensor = self._layers(self._pipeline.pool(states, self._prompt_tokens))
        return vector[: self._pipeline.truncate_dim]

    def _tokenized(self, text: str) -> Any:
        """Return the model's inputs for one text. They are never padded, on either side."""
        with self._lock:
            return self._tokenizer(
                text, truncation=True, max_length=self._max_tokens, return_tensors="pt"
            )


class ImageEncoder(Encoder):
    """Embeds an image as the model's pooled output.

    If the model has no pooling layer with saved weights, the first token's final state is used.
    """

    example = images.synthetic_image()

    def _load_preprocessor(self, folder: Path) -> None:
        # With Pillow, every site resizes identically, whether or not it has torchvision.
        load: Any = transformers.AutoImageProcessor.from_pretrained
        self._processor = self._parts["processor"] = load(folder, backend="pil", **_SAFE_LOADING)
        self._max_area = math.inf
        example_area = self._pixels(self.example).shape[-2:].numel()
        self._max_area = max(_MAX_AREA, _MAX_AREA_RATIO * example_area)

    def for_predicting(self) -> Self:
        """Return a copy of the encoder that has no limit on an image's area.

        The copy has its own cache. Otherwise training could find an oversized image's embedding
        there, and so bypass the limit.
        """
        if not self._keeps_shapes:
            return self
        unlimited = copy(self)
        unlimited._max_area = math.inf
        vars(unlimited).pop("cache_key", None)
        return unlimited

    def _options(self) -> tuple[object, ...]:
        return (self._max_area,) if self._keeps_shapes and self._max_area < math.inf else ()

    @cached_property
    def _keeps_shapes(self) -> bool:
        """Whether the shape of a processed image depends on that of the original."""
        shape = self._pixels(self.example).shape
        probes = (unless_failing(partial(self._pixels, probe)) for probe in self._probes())
        return not all(each is not None and each.shape == shape for each in probes)

    def _is_readable(self, content: bytes) -> bool:
        decode, decode_example = (partial(images.decode_image, c) for c in (content, self.example))
        return unless_record_is_bad(decode, decode_example) is not None

    def _probes(self) -> list[bytes]:
        return [images.synthetic_image(*sides) for sides in _PROBE_SIDES]

    def _extra_passes(self) -> Iterator[Callable[[], object]]:
        if not self._keeps_shapes:
            return
        example = self._pixels(self.example)
        for side in _NARROW_SIDES:
            for sides in ((side, _LONG_SIDE), (_LONG_SIDE, side)):
                yield partial(self._pooled, example.new_ones(*example.shape[:-2], *sides))

    def _vector(self, content: bytes) -> Tensor:
        return self._pooled(self._pixels(content))

    def _pixels(self, content: bytes) -> Tensor:
        """Decode an image file, and resize and normalise it as the model expects."""
        image = images.decode_image(content)
        pixels: Tensor = self._processor(image, return_tensors="pt")["pixel_values"]
        if pixels.shape[-2:].numel() > self._max_area:
            raise ValueError("the processed image is too large for the model's memory")
        return pixels

    def _pooled(self, pixels: Tensor) -> Tensor:
        model = getattr(self._model, "vision_model", self._model)
        output = model(pixel_values=pixels.to(self._device.torch))
        pooled = output.get("pooler_output") if self._has_pooler else None
        vector: Tensor = output.last_hidden_state[0, 0] if pooled is None else pooled
        return vector


def load_encoder(
    folder: Path, takes: str, device: Device, pipeline: pooling.Pipeline | None = None
) -> Encoder:
    """Load and validate an encoder. The four most recently used ones stay loaded.

    Args:
        folder: The folder with the encoder's files.
        takes: "text" or "image".
        device: Where the encoder computes.
        pipeline: For text, the steps to use in place of the encoder's own.

    Returns:
        The encoder. Check its `fault` before training with it.
    """
    if takes == "text":
        pipeline = pipeline or pooling.own_pipeline(folder)
    digest = pipeline.digest if pipeline else files.folder_digest(folder)
    modified_times = tuple((file.name, file.stat().st_mtime_ns) for file in folder.glob("*.*"))
    return _loaded(folder, digest, pipeline, str(device.torch), modified_times)


@lru_cache(maxsize=4)
def _loaded(
    folder: Path,
    digest: str,
    pipeline: pooling.Pipeline | None,
    device: str,
    modified_times: object,
) -> Encoder:
    """Load an encoder. `modified_times` is only part of the key, so changed files are reloaded."""
    with _quietly(), (target := Device(device)).settings():
        if pipeline:
            return TextEncoder(folder, pipeline, target)
        return ImageEncoder(folder, digest, target)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars, and its warnings about a head that is not used."""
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
