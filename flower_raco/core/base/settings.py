"""Base classes and field types for settings, and safe reading of the TOML files that hold them."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from flower_raco.core.base.errors import UserError, suggestion

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(gt=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1)]
Name = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]
"""A column's name. An integer is taken as text, since a data frame's columns may be numbered."""

Choice = TypeVar("Choice")

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**23
"""The size limit of a job file or a site file. 50,000 long category names fill half of it."""
MAX_DEPTH = 32
"""How deeply TOML tables and lists may be nested. A custom constraint needs eight levels."""
_TOO_DEEP = f"tables and lists are nested past the limit of {MAX_DEPTH} levels"
_PART_OF_A_KEY = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?<![\w\\-])(?:{_PART_OF_A_KEY}){{{2 * MAX_DEPTH}}}")
"""Matches a key with far too many dots. The TOML parser's memory is quadratic in their number."""


def optional(default: Any = None, key: str | None = None) -> Any:
    """Return a pydantic field that is left out of files and messages while it has its default.

    Args:
        default: The field's default value.
        key: The field's name in files, if that is not a valid Python name, such as "from".
    """
    return Field(default=default, alias=key, exclude_if=lambda value: value == default)


_TOML_MESSAGES = {
    "missing": "is missing",
    "path_type": "must be a path, in quotes",
    "tuple_type": "must be a list",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "too_long": "may have at most {max_length:,} entries",
}
"""Replacements for those pydantic messages that use Python's terms where TOML's are needed."""


class Validated(BaseModel):
    """A frozen pydantic model that can report a validation error in one plain sentence."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def checked(cls, given: Any, source: object) -> Self:
        """Return a validated instance.

        Args:
            given: The values, usually as a dict.
            source: Where the values came from, such as a file's path, for the error message.

        Raises:
            UserError: If validation fails. The message names the source and the first invalid key.
        """
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            key = "".join(f"[{s + 1}]" if isinstance(s, int) else f".{s}" for s in first["loc"])
            reworded = _TOML_MESSAGES.get(first["type"], "").format(**first.get("ctx", {}))
            problem = reworded or first["msg"].removeprefix("Value error, ")
            parts = (str(source), key.lstrip("."), problem.replace("Input should", "must"))
            raise UserError(": ".join(filter(None, parts))) from None


class Settings(Validated):
    """The base class of settings that come from a user or another machine.

    Each subclass describes one TOML table (a section of a file), and rejects unknown keys.
    """

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants", serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any, info: ValidationInfo) -> Any:
        given = in_plain_python(given) if info.mode == "python" else given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {suggestion(key, known)}")
        return given


def in_plain_python(given: Any, depth: int = 0) -> Any:
    """Return settings with NumPy and pandas values converted to built-in Python types.

    Args:
        given: A value, or nested dicts, lists and tuples of values.
        depth: How deeply `given` is itself nested.

    Raises:
        ValueError: If the nesting is deeper than `MAX_DEPTH`.
    """
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if type(given) in (str, int, float):
        return given
    if isinstance(given, dict):
        return {in_plain_python(k): in_plain_python(v, depth + 1) for k, v in given.items()}
    if type(given) in (list, tuple) or (hasattr(given, "tolist") and np.ndim(given)):
        items = [in_plain_python(each, depth + 1) for each in given]
        return tuple(items) if type(given) is tuple else items
    if isinstance(given, np.floating):  # float() alone would turn a float32 0.1 into 0.10000000149.
        return float(str(given))
    if isinstance(given, np.datetime64) or type(given).__name__ == "Interval":  # As from `pd.cut`.
        return str(given)
    return given.tolist() if hasattr(given, "tolist") else given


def pick(
    given: Mapping[str, Any], key: str, choices: Mapping[str, Choice], default: str = ""
) -> Choice:
    """Return the option that a TOML section selects, such as the class for a constraint's `kind`.

    Args:
        given: The section that the user wrote, as a mapping.
        key: The key whose value names the choice.
        choices: The choices by name.
        default: The name to use if the key is absent.

    Raises:
        ValueError: If the name is unknown, or is missing and has no default.
    """
    name = given.get(key, default)
    if not isinstance(name, str) or name not in choices:
        problem = f"unknown {key} {name!r}" if key in given else f"{key} is missing"
        raise ValueError(f"{problem}; {suggestion(name, choices)}")
    return choices[name]


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of a TOML file as a nested dict, without its `format_version`.

    Args:
        path: A job file or a site file.

    Raises:
        UserError: If the file is unreadable, invalid, too large, or of a newer format.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES // 2**20} MiB")
        table = parse_toml(TextIOWrapper(BytesIO(content), "utf-8-sig").read())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = "" if path.suffix == ".toml" else "; is it the file that you meant here?"
        raise UserError(f"{path} is not valid TOML: {error}{hint}") from None
    except ValueError as error:
        raise UserError(f"cannot read {path}: {error}") from None
    require_format(table.pop("format_version", FORMAT_VERSION), path)
    return table


def parse_toml(text: str) -> dict[str, Any]:
    """Return the contents of a TOML text as a nested dict.

    Args:
        text: The TOML source.

    Raises:
        ValueError: If the text is not valid TOML, or is nested too deeply.
    """
    with suppress(RecursionError):
        if not _DEEP_KEY.search(text):
            return dict(in_plain_python(tomllib.loads(text)))
    raise ValueError(_TOO_DEEP)


def require_format(version: object, source: object, latest: int = FORMAT_VERSION) -> None:
    """Check that this version of flower-raco can read a file's format version.

    Args:
        version: The version found in the file, as a number or as text.
        source: The file, for the error message.
        latest: The newest version that flower-raco reads. It also reads all earlier ones.

    Raises:
        UserError: If the version is unknown.
    """
    if str(version) not in map(str, range(1, latest + 1)):
        raise UserError(
            f"{source} has format version {version}, and this flower-raco reads version "
            f"{latest}; upgrade flower-raco"
        )


def listed_in(registry: Mapping[str, Any]) -> AfterValidator:
    """Return a pydantic validator that accepts only the names in a registry.

    Args:
        registry: The mapping whose keys are valid.

    Raises:
        ValueError: From the validator, for any other name.
    """

    def listed(name: str) -> str:
        if name not in registry:
            raise ValueError(f"{name!r} is unknown; {suggestion(name, registry)}")
        return name

    return AfterValidator(listed)
