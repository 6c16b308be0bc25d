"""The base classes of all settings, which are frozen, strict about keys, and clear when refused."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from flower_raco.errors import UserError, suggestion

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(gt=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1)]

Steps = Annotated[Count, Field(le=100_000)]
SampleRate = Annotated[Share, Field(ge=1e-6)]
Setting = Annotated[Positive, Field(ge=1e-6, le=1e4)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]

FORMAT_VERSION = 1


def optional(default: Any = None, key: str | None = None) -> Any:
    """A field that is left out of dumps at its default, so that adding it changes no digest.

    `key` is what files call it, if Python cannot.
    """
    return Field(default=default, alias=key, exclude_if=lambda value: value == default)


# pydantic's own messages for these errors speak of Python, not of a TOML file.
_PLAINER = {
    "missing": "is missing",
    "path_type": "must be a path, in quotes",
    "tuple_type": "must be a list",
    "dict_type": "must be a table",
    "model_type": "must be a table",
}


class Validated(BaseModel):
    """A frozen model whose faults can be told in a user's words."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def checked(cls, given: Any, source: object) -> Self:
        """Validate, or raise one message that names the source and the first key at fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            key = "".join(f"[{s + 1}]" if isinstance(s, int) else f".{s}" for s in first["loc"])
            problem = _PLAINER.get(first["type"], first["msg"].removeprefix("Value error, "))
            parts = (str(source), key.lstrip("."), problem.replace("Input should", "must"))
            raise UserError(": ".join(filter(None, parts))) from None


class Settings(Validated):
    """The base of every table that a user or a peer writes. It refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants", serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {suggestion(key, known)}")
        return given


Choice = TypeVar("Choice")


def pick(
    given: Mapping[str, Any], key: str, choices: Mapping[str, Choice], default: str = ""
) -> Choice:
    """The choice that a table's `key` names."""
    name = given.get(key, default)
    if not isinstance(name, str) or name not in choices:
        problem = f"unknown {key} {name!r}" if key in given else f"{key} is missing"
        raise ValueError(f"{problem}; {suggestion(name, choices)}")
    return choices[name]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    require_format(table.pop("format_version", FORMAT_VERSION), path)
    return table


def require_format(version: object, source: object, latest: int = FORMAT_VERSION) -> None:
    if str(version) not in map(str, range(1, latest + 1)):
        raise UserError(
            f"{source} has format version {version}, and this flower-raco reads version "
            f"{latest}; upgrade flower-raco"
        )
