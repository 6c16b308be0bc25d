"""Write a job's settings as the text of a job file. Every job file is written by `job_toml`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tomli_w

from flower_raco.core.base.errors import printable
from flower_raco.core.base.settings import FORMAT_VERSION

Location = tuple[str | int, ...]
"""The path to a value or a section in a job file, such as ("constraints", 0, "bound")."""
COLUMNS = ("data", "columns")
"""The path to `[data.columns]`, the section of a job file that declares the columns."""


class Comments(NamedTuple):
    """The comments in a job file that is written for a person to edit.

    Attributes:
        head: The lines at the top of the file.
        beside: The comment to put at the end of a key's line or a section's header, by its
            location.
        after_columns: The lines that follow the last entry of `[data.columns]`.
    """

    head: Sequence[str]
    beside: Mapping[Location, str]
    after_columns: Sequence[str] = ()


def job_toml(tables: Mapping[str, Any], comments: Comments | None = None) -> str:
    """Return the text of a job file.

    Args:
        tables: The job's top-level keys and sections, as a dict, without `format_version`. No value
            may be None.
        comments: If given, the file is laid out for editing, with these comments, one line for each
            column, and no empty sections. Otherwise it is formatted like a saved run's `job.toml`,
            whose SHA-256 goes into the report.
    """
    tables = {"format_version": FORMAT_VERSION, **tables}
    if comments is None:
        return tomli_w.dumps(tables)
    lines = [*(f"# {line}" for line in comments.head), *_table_lines((), tables, comments)]
    return "\n".join(lines) + "\n"


def assignment(key: str, value: Any) -> str:
    """Return `key = value` as one line of TOML.

    Args:
        key: The key, which is quoted if necessary.
        value: The value, which is written by `inline`.
    """
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + inline(value)


def inline(value: Any) -> str:
    """Return a value as TOML on one line, as a person would write it. For example, 17.0 becomes 17.

    Args:
        value: A string, number, boolean or date, or a list or dict of such values.
    """
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(assignment(*pair) for pair in value.items()) + " }" if value else "{}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")


def _table_lines(location: Location, table: Mapping[str, Any], comments: Comments) -> Iterator[str]:
    """Yield the lines of one TOML section: its own keys, then each subsection under its header.

    Only the top-level sections and `[data.columns]` get a header. All others are written inline.
    """

    def commented(line: str, at: Location) -> str:
        return f"{line}  # {printable(comments.beside[at])}" if at in comments.beside else line

    subtables: list[tuple[str, Location, Mapping[str, Any]]] = []
    for key, value in table.items():
        at = (*location, key)
        if at == COLUMNS:
            subtables.append(("[data.columns]", at, value))
        elif location or not isinstance(value, dict | list):
            yield commented(assignment(key, value), at)
        elif isinstance(value, list):
            subtables += [(f"[[{key}]]", (key, index), each) for index, each in enumerate(value)]
        elif value:
            subtables.append((f"[{key}]", at, value))
    if location == COLUMNS:
        yield from (f"# {line}" for line in comments.after_columns)
    for header, at, subtable in subtables:
        yield from ("", commented(header, at), *_table_lines(at, subtable, comments))
