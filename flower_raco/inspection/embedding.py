"""How a data owner's own commands embed text and images: with any encoder, and with a cache."""

import os
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from flower_raco.core.base.errors import UserError
from flower_raco.core.records.embedding import Embedder

if TYPE_CHECKING:
    from flower_raco.core.encoders.encoders import Encoder


def default_cache() -> Path | None:
    """Return the default folder for cached embeddings, or None if FLOWER_RACO_CACHE is empty.

    The folder is within FLOWER_RACO_CACHE if that is set, and otherwise in the user's cache folder.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "flower-raco"
    folder = os.environ.get("FLOWER_RACO_CACHE", usual)
    return Path(folder, "embeddings").expanduser() if folder else None


@dataclass(frozen=True)
class OwnerEmbedder(Embedder):
    """Embeds with whichever encoder the owner's own job names, and downloads it if necessary."""

    cache: Path | None = field(default_factory=default_cache)
    """The folder in which embeddings are cached, or None to keep none."""
    may_download: bool = True
    """Whether an encoder that is not on this machine may be downloaded."""

    def beside(self, source: object) -> Self:
        """Look for images in a table's own folder, unless another folder has been named.

        Args:
            source: The table, as a path or in memory.

        Returns:
            An embedder that has a folder of images.

        Raises:
            UserError: If the named folder does not exist.
        """
        if self.images is not None and not Path(self.images).is_dir():
            raise UserError(f"there is no folder {self.images} of images")
        default = Path(source).parent if isinstance(source, str | PathLike) else Path()
        return self if self.images is not None else replace(self, images=default)

    def _location(self, name: str) -> str:
        return name


@dataclass(frozen=True)
class PredictionEmbedder(OwnerEmbedder):
    """Embeds the inputs of a finished model, on which no privacy guarantee rests.

    It therefore accepts an encoder that fails validation, and images of any area.
    """

    for_stored_run: bool = True
    """Whether the job is that of a run that has begun or finished."""

    def _accepted(self, encoder: "Encoder", name: str) -> "Encoder":
        return encoder.for_predicting()
