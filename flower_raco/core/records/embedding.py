"""From the cells of a column of text or images to their embeddings, each on its own."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.errors import UserError
from flower_raco.core.encoders import cache, files
from flower_raco.core.spec.columns import ImageColumn, Pretrained
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    import pandas as pd

    from flower_raco.core.encoders.encoders import Encoder


MAX_IMAGE_BYTES = 2**28
_CELLS_AT_ONCE, _BYTES_AT_ONCE = 128, 2**27
"""How much is read and embedded before it goes to the cache. A stopped run loses no more."""

Folder = str | PathLike[str] | None


@dataclass(frozen=True)
class Embedder:
    """Embeds text and images with the encoders that a site's operator has approved.

    By default it knows no encoder, downloads nothing and caches nothing.
    """

    images: Folder = None
    """The folder below which images' paths lead. Without one, a path is an empty cell."""
    device: str = "auto"
    cache: Path | None = None
    approved: Mapping[str, str] = field(default_factory=dict)
    """For each encoder that a job may name, its name on the hub or its folder here."""
    may_download: bool = False

    def require_ready(self, schema: Schema) -> None:
        """Refuse a schema whose encoders cannot be used here. No record has a say in this."""
        for column in schema.columns.values():
            if isinstance(column, Pretrained):
                self._encoder(column)

    def embeddings(self, column: Pretrained, cells: "pd.Series", schema: Schema) -> NDArray[Any]:
        """Each cell's embedding, or zeros for a cell that is empty or cannot be read."""
        encoder, found = self._encoder(column), np.zeros((len(cells), column.size), np.float32)
        contents = _tracked(self._contents(column, cells, schema), cells)
        filled = ((at, content) for at, content in enumerate(contents) if content)
        with cache.opened(self.cache, encoder.arithmetic) as known:
            for batch in _batches(filled):
                keys = {at: hashlib.sha256(content).digest() for at, content in batch.items()}
                new = {key: batch[at] for at, key in keys.items() if known.get(key) is None}
                fresh = zip(new, encoder.embeddings(list(new.values())), strict=True)
                known.add({key: embedding for key, embedding in fresh if embedding is not None})
                for at, key in keys.items():
                    embedding = known.get(key)
                    if embedding is not None:
                        found[at] = embedding
        return found

    def _contents(self, column: Pretrained, cells: "pd.Series", schema: Schema) -> Iterator[bytes]:
        from flower_raco.core.records.cells import meanings, stored

        if isinstance(column, ImageColumn):
            return map(self._image, stored(cells))
        texts = meanings(cells, column.parser(schema), PLAIN)
        return (text.encode(errors="replace") for text in texts)

    def _image(self, cell: Any) -> bytes:
        """The file that a cell holds or leads to. An error would tell that this record is there."""
        from flower_raco.core.base.device import unless_record_is_bad
        from flower_raco.core.encoders.encoders import as_file, synthetic_image

        def content(cell: Any) -> bytes:
            if isinstance(cell, Mapping):  # As Hugging Face's data sets store an image.
                return content(cell.get("bytes") or cell["path"])
            if isinstance(cell, str | PathLike):
                return self._file(str(cell).strip().replace("\\", "/"))
            return cell if isinstance(cell, bytes) else as_file(cell)

        return unless_record_is_bad(lambda: content(cell), known_good=synthetic_image) or b""

    def _file(self, name: str) -> bytes:
        if self.images is None:
            return b""
        folder = Path(self.images).resolve()
        file = (folder / name).resolve()
        is_usable = file.is_relative_to(folder) and file.is_file()
        return file.read_bytes() if is_usable and file.stat().st_size <= MAX_IMAGE_BYTES else b""

    def _encoder(self, column: Pretrained) -> "Encoder":
        encoder = self.load(column.encoder, column.takes)
        if (encoder.digest, encoder.size) != (column.digest, column.size):
            raise UserError(
                f"the encoder {column.encoder!r} here has size {encoder.size} and digest "
                f"{encoder.digest[:12]}, and the job's has {column.size} and {column.digest[:12]}; "
                "get the very files that the job was made with"
            )
        return encoder

    def load(self, name: str, takes: str) -> "Encoder":
        """Load an encoder by the name that a job gives it.

        Args:
            name: The encoder's name in the job.
            takes: "text" or "image".

        Returns:
            The encoder, on this embedder's device.

        Raises:
            UserError: If the encoder is not approved, cannot be loaded, or mixes records.
        """
        location = self._location(name)
        with _loading(name):
            from flower_raco.core.base.device import Device
            from flower_raco.core.encoders.encoders import encoder_in

        device = Device(self.device)
        folder = files.folder_of(location, self.may_download)
        with _loading(name):
            encoder = encoder_in(folder, takes, device)
        return self._accepted(encoder, name)

    def _location(self, name: str) -> str:
        if name not in self.approved:
            raise UserError(f"the site file's `encoders` does not list {name!r}")
        return self.approved[name]

    def _accepted(self, encoder: "Encoder", name: str) -> "Encoder":
        if encoder.fault:
            raise UserError(
                f"cannot train with the encoder {name!r}: {encoder.fault}. One record could then "
                "change the embeddings of others, which no noise would cover; choose another one"
            )
        return encoder


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loading runs a library on any files, and may fail in any way.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = str(cause).strip().partition("\n")[0]
        if "torchvision" in text:
            text += "; install a torchvision that is built for this torch, or uninstall it"
        elif isinstance(cause, ImportError):
            text += "; install flower-raco with its extra `pretrained`"
        raise UserError(f"cannot use the encoder {name!r}: {text}") from error


def _batches(contents: Iterable[tuple[int, bytes]]) -> Iterator[dict[int, bytes]]:
    batch: dict[int, bytes] = {}
    for at, content in contents:
        batch[at] = content
        if len(batch) == _CELLS_AT_ONCE or sum(map(len, batch.values())) > _BYTES_AT_ONCE:
            yield batch
            batch = {}
    yield batch


def _tracked(contents: Iterable[bytes], cells: "pd.Series") -> Iterable[bytes]:
    """The contents, with a progress bar on a terminal or in a notebook."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    console, title = Console(stderr=True), escape(f"Embedding {cells.name!r}")
    is_unseen = not (console.is_terminal or console.is_jupyter)
    return track(contents, title, len(cells), console=console, transient=True, disable=is_unseen)
