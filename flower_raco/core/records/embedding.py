"""Turning cells of text or images into embeddings, each independently of the others."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.errors import UserError
from flower_raco.core.encoders import cache, files
from flower_raco.core.spec.columns import ImageColumn, PretrainedColumn, TextColumn
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    import pandas as pd

    from flower_raco.core.encoders.encoders import Encoder, TextEncoder
    from flower_raco.core.encoders.pooling import Pipeline

MAX_IMAGE_BYTES = 2**28
"""The largest image file that is read. A larger one counts as an empty cell."""
_CELLS_AT_ONCE, _BYTES_AT_ONCE = 128, 2**27
"""The most cells and bytes embedded between writes to the cache, which a stopped run may lose."""

Folder = str | PathLike[str] | None


@dataclass(frozen=True)
class Embedder:
    """Embeds text and images with the encoders that a site's operator has approved.

    By default it accepts no encoder, downloads nothing and caches nothing.
    """

    images: Folder = None
    """The folder that image paths must stay within. Without one, a path counts as an empty cell."""
    device: str = "auto"
    """The torch device on which encoders run, or "auto"."""
    cache: Path | None = None
    """The folder in which embeddings are cached, or None to keep none."""
    approved: Mapping[str, str] = field(default_factory=dict)
    """For each encoder that a job may name, its Hugging Face name or its local folder."""
    may_download: bool = False
    """Whether an encoder that is not on this machine may be downloaded."""
    for_stored_run: bool = False
    """Whether the job is that of a run that has begun or finished.

    Its digest may then stand for a pooling other than the text encoder's own, which the run keeps.
    """

    def require_ready(self, schema: Schema) -> None:
        """Check that every encoder of a schema can be used here. This reads no record.

        Args:
            schema: The job's schema.

        Raises:
            UserError: If an encoder is not approved, cannot be loaded, or differs from the job's.
        """
        for column in schema.stored_columns.values():
            if isinstance(column, PretrainedColumn):
                self._matching_encoder(column)

    def embeddings(
        self, column: PretrainedColumn, cells: "pd.Series", schema: Schema
    ) -> NDArray[Any]:
        """Embed the cells of one column, reusing cached embeddings.

        Args:
            column: The column's entry in the schema, which names the encoder.
            cells: The texts or images.
            schema: The job's schema.

        Returns:
            An array of shape (cells, `column.size`), with zeros for an empty or unreadable cell.
        """
        encoder, result = (
            self._matching_encoder(column),
            np.zeros((len(cells), column.size), np.float32),
        )
        contents = _with_progress_bar(self._contents(column, cells, schema), cells)
        filled = ((row, content) for row, content in enumerate(contents) if content)
        with cache.open_cache(self.cache, encoder.cache_key) as cached:
            for batch in _batches(filled):
                keys = {row: hashlib.sha256(content).digest() for row, content in batch.items()}
                new = {key: batch[row] for row, key in keys.items() if cached.get(key) is None}
                fresh = zip(new, encoder.embeddings(list(new.values())), strict=True)
                cached.add({key: embedding for key, embedding in fresh if embedding is not None})
                for row, key in keys.items():
                    embedding = cached.get(key)
                    if embedding is not None:
                        result[row] = embedding
        return result

    def _contents(
        self, column: PretrainedColumn, cells: "pd.Series", schema: Schema
    ) -> Iterator[bytes]:
        """Return each cell's content: its text in UTF-8, or its image file's bytes."""
        from flower_raco.core.records.cells import parse_cells, stored_values

        if isinstance(column, ImageColumn):
            return map(self._image_bytes, stored_values(cells))
        texts = parse_cells(cells, column.parser(schema), PLAIN)
        return (text.encode(errors="replace") for text in texts)

    def _image_bytes(self, cell: Any) -> bytes:
        """Return a cell's image file, or b"" on failure, since an error would reveal the record."""
        from flower_raco.core.base.device import unless_record_is_bad
        from flower_raco.core.encoders.images import image_to_bytes, synthetic_image

        def content(cell: Any) -> bytes:
            if isinstance(cell, Mapping):  # Hugging Face data sets store images this way.
                return content(cell.get("bytes") or cell["path"])
            if isinstance(cell, str | PathLike):
                return self._read_image_file(str(cell).strip().replace("\\", "/"))
            return cell if isinstance(cell, bytes) else image_to_bytes(cell)

        return unless_record_is_bad(lambda: content(cell), known_good=synthetic_image) or b""

    def _read_image_file(self, name: str) -> bytes:
        """Read a file in the `images` folder. Return b"" if it is outside, missing or too large."""
        if self.images is None:
            return b""
        folder = Path(self.images).resolve()
        file = (folder / name).resolve()
        is_usable = file.is_relative_to(folder) and file.is_file()
        return file.read_bytes() if is_usable and file.stat().st_size <= MAX_IMAGE_BYTES else b""

    def _matching_encoder(self, column: PretrainedColumn) -> "Encoder":
        """Load a column's encoder, and check that its digest and size are those in the job."""
        name = column.encoder
        folder, basic = self._find(name), None
        if isinstance(column, TextColumn):
            basic = next((p for p in _basic(name, folder) if p.digest == column.digest), None)
        encoder = self._load(name, folder, column.takes, basic if self.for_stored_run else None)
        if basic and encoder.digest != column.digest:
            raise UserError(
                f"the job's digest for the encoder {name!r} stands for embeddings without the "
                "encoder's own pooling, prompt or final layers, which only a run that has begun "
                "may keep; remove `size` and `digest` from the column"
            )
        if (encoder.digest, encoder.size) != (column.digest, column.size):
            raise UserError(
                f"the encoder {name!r} here has size {encoder.size} and digest "
                f"{encoder.digest[:12]}, and the job's has {column.size} and {column.digest[:12]}; "
                "use the same encoder files that the job was made with"
            )
        if isinstance(column, TextColumn) and column.prefix is not None:
            with _explaining_load_errors(name):
                return cast("TextEncoder", encoder).with_prefix(column.prefix)
        return encoder

    def pins(self, name: str, takes: str) -> dict[str, Any]:
        """Return the `size` and `digest` for a job's column that names an encoder.

        If a text encoder's own pooling cannot be used, they describe its basic pooling. The job
        can then still resume a run that began with those embeddings, and a new run is refused with
        the cause before it spends any budget.

        Args:
            name: The encoder's name in the job.
            takes: "text" or "image".

        Raises:
            UserError: As for `load`.
        """
        folder = self._find(name)
        try:
            encoder = self._load(name, folder, takes)
        except UserError:
            if takes != "text":
                raise
            encoder = self._load(name, folder, takes, _basic(name, folder)[0])
        return {"size": encoder.size, "digest": encoder.digest}

    def load(self, name: str, takes: str) -> "Encoder":
        """Load an encoder by the name that a job gives it.

        Args:
            name: The encoder's name in the job.
            takes: "text" or "image".

        Returns:
            The encoder, on this embedder's device.

        Raises:
            UserError: If the encoder is not approved, cannot be loaded, or lets one record affect
                another's embedding.
        """
        return self._load(name, self._find(name), takes)

    def _find(self, name: str) -> Path:
        """Return the folder of an approved encoder, after downloading it if that is allowed."""
        location = self._location(name)
        with _explaining_load_errors(name):  # A missing extra is reported before any download.
            import_module("flower_raco.core.encoders.encoders")
        return files.find_encoder(location, self.may_download)

    def _load(
        self, name: str, folder: Path, takes: str, pipeline: "Pipeline | None" = None
    ) -> "Encoder":
        """Load the encoder in a folder. A text encoder gets `pipeline`, or else its own."""
        from flower_raco.core.base.device import Device
        from flower_raco.core.encoders.encoders import load_encoder

        device = Device(self.device)
        if takes == "text" and pipeline is None:
            files.fetch_modules(self._location(name), folder, self.may_download)
        with _explaining_load_errors(name):
            encoder = load_encoder(folder, takes, device, pipeline)
        return self._accepted(encoder, name)

    def _location(self, name: str) -> str:
        """Return the hub name or the folder that the operator approved for an encoder's name."""
        if name not in self.approved:
            raise UserError(f"the site file's `encoders` does not list {name!r}")
        return self.approved[name]

    def _accepted(self, encoder: "Encoder", name: str) -> "Encoder":
        """Return an encoder, or raise UserError if one record could affect another's embedding."""
        if encoder.fault:
            raise UserError(
                f"cannot train with the encoder {name!r}: {encoder.fault}. One record could then "
                "change the embeddings of others, which no noise would cover; choose another one"
            )
        return encoder


def _basic(name: str, folder: Path) -> "tuple[Pipeline, ...]":
    """Return a text encoder's `basic_pipelines`. An error gives the encoder's name."""
    from flower_raco.core.encoders.pooling import basic_pipelines

    with _explaining_load_errors(name):
        return basic_pipelines(folder)


@contextmanager
def _explaining_load_errors(name: str) -> Iterator[None]:
    """Turn any failure to load an encoder into a UserError that gives the root cause."""
    try:
        yield
    except Exception as error:  # A library that loads arbitrary files can raise anything.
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
    """Group (row, content) pairs into batches that are limited in count and in bytes."""
    batch: dict[int, bytes] = {}
    for row, content in contents:
        batch[row] = content
        if len(batch) == _CELLS_AT_ONCE or sum(map(len, batch.values())) > _BYTES_AT_ONCE:
            yield batch
            batch = {}
    yield batch


def _with_progress_bar(contents: Iterable[bytes], cells: "pd.Series") -> Iterable[bytes]:
    """Iterate over a column's contents, with a progress bar on a terminal or in a notebook."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    console, title = Console(stderr=True), escape(f"Embedding {cells.name!r}")
    is_hidden = not (console.is_terminal or console.is_jupyter)
    return track(contents, title, len(cells), console=console, transient=True, disable=is_hidden)
