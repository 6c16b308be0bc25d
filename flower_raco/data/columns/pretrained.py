"""The kinds of column whose cells a frozen, pretrained encoder turns into features."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from flower_raco.arrays import Floats, Mask
from flower_raco.data import parsing
from flower_raco.data.columns.base import Column, Parser, Unusable
from flower_raco.settings import Count

if TYPE_CHECKING:
    from flower_raco.data.profile import Profile
    from flower_raco.data.schema import Schema

EncoderName = Annotated[str, Field(strict=True, min_length=1, max_length=1_000)]
"""A model's name on the Hugging Face hub, or a folder."""

_IMAGE_FILE = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp)$", re.IGNORECASE)


class Pretrained(Column):
    """A column that encodes to its cell's embedding, of a fixed length. An empty cell is zeros.

    A job may leave out `size` and `digest`, which it then takes from the encoder's files.
    """

    size: Annotated[Count, Field(le=8_192)]
    """How many numbers an embedding has."""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The digest of the encoder's files. Nobody embeds with any others."""

    takes: ClassVar[str]
    """The key that names the encoder, and says what it takes."""
    proposed: ClassVar[str]
    """The encoder that `init` proposes: a small one, under an open licence."""
    radius: ClassVar[float] = 3.0
    """The length of an embedding. It is longer than the constant feature, which would else take
    half of what the survey can tell."""

    @model_validator(mode="after")
    def _is_only_an_encoder(self) -> Self:
        if self.categories or self.min is not None or self.max is not None or self.scale == "log":
            raise ValueError(f"a column with `{self.takes}` has no bounds, scale or categories")
        if not self.feature:
            raise ValueError(f"a column with `{self.takes}` can only be a feature; take it out")
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return cls.takes in given

    @classmethod
    def draft(cls, profile: "Profile") -> dict[str, Any] | None:
        """Propose the column in a comment, since it would download a model."""
        if cls._describes(profile):
            raise Unusable(cls.expected, proposal={cls.takes: cls.proposed})
        return None

    @classmethod
    @abstractmethod
    def _describes(cls, profile: "Profile") -> bool: ...

    @property
    def encoder(self) -> str:
        return str(getattr(self, self.takes))

    @property
    def width(self) -> int:
        return self.size

    @property
    def summary(self) -> str:
        return f"{self.takes} through {self.encoder!r}, digest {self.digest[:12]}"

    def parser(self, schema: "Schema") -> Parser:
        """A cell's text or path, or nothing. `Embedder` takes it from there."""
        return lambda text, _: "" if parsing.is_missing(text) else text.strip()

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return np.asarray(parsed.any(axis=1))

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        np.clip(self.radius * parsed, -1, 1, out=features)


class Text(Pretrained):
    """A column of free text."""

    text: EncoderName

    takes: ClassVar[str] = "text"
    expected: ClassVar[str] = "free text"
    proposed: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"

    @classmethod
    def _describes(cls, profile: "Profile") -> bool:
        return profile.is_prose

    @property
    def extreme(self) -> object:
        return "Every text's embedding is as long as any other's."


class Picture(Pretrained):
    """A column of images, each a path or a file's bytes."""

    image: EncoderName

    takes: ClassVar[str] = "image"
    expected: ClassVar[str] = "an image"
    proposed: ClassVar[str] = "facebook/dinov2-small"

    @classmethod
    def _describes(cls, profile: "Profile") -> bool:
        return profile.mostly(lambda text: _IMAGE_FILE.search(text) and "://" not in text)

    @property
    def extreme(self) -> object:
        return np.eye(32, dtype=np.uint8) * 255
