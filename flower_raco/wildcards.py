"""The shorthand `"250*"` that a job may write in a merged category, for codes with that prefix.

The schema, and so a plan, knows only literal values and ranges of codes. A job therefore expands
the shorthand when it is read, and writes a literal value with a final star as `{ exactly = ... }`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from flower_raco.core.spec.values import REST


def expanded(data: Any) -> Any:
    """Return a job's `[data]` in the schema's terms, with each prefix as a range of codes.

    Args:
        data: The section as a job gives it. Anything but a mapping is returned unchanged.

    Raises:
        ValueError: If the wildcard "*" itself is marked as literal.
    """

    def expand(entry: Any) -> Any:
        if isinstance(entry, Mapping) and set(entry) == {"exactly"}:
            if entry["exactly"] == REST:
                raise ValueError(f'"{REST}" alone always means the rest, and cannot be literal')
            return entry["exactly"]
        return dict.fromkeys(("min", "max"), entry.strip()[:-1]) if ends_in_star(entry) else entry

    return _with_entries_changed(data, expand)


def escaped(data: Any) -> Any:
    """Return a schema's keys as a job must write them, so that no value is taken for a prefix.

    Args:
        data: The keys of a schema, in which every text is literal.
    """
    return _with_entries_changed(data, lambda v: {"exactly": v} if ends_in_star(v) else v)


def abbreviated(data: Any) -> Any:
    """Return a job's `[data]` with each prefix in its shorthand again, for a person to read.

    Args:
        data: The section as a job serialises it.
    """

    def abbreviate(entry: Any) -> Any:
        code = entry.get("min") if isinstance(entry, Mapping) else None
        is_prefix = isinstance(code, str) and entry["max"] == code == code.lstrip()
        return f"{code}{REST}" if is_prefix else entry

    return _with_entries_changed(data, abbreviate)


def ends_in_star(value: object) -> bool:
    """Return whether a value is a text such as "250*". The wildcard "*" alone is not.

    Args:
        value: A declared value.
    """
    return isinstance(value, str) and value.strip().endswith(REST) and value.strip() != REST


def _with_entries_changed(data: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of `[data]` in which every entry of every merged category is changed."""

    def changed(listed: Any) -> Any:
        return list(map(change, listed)) if isinstance(listed, list | tuple) else change(listed)

    def within(table: Any, *keys: str) -> Any:
        if not isinstance(table, Mapping):
            return table
        merged = {key: table[key] for key in keys if isinstance(table.get(key), Mapping)}
        rules = {key: {name: changed(v) for name, v in m.items()} for key, m in merged.items()}
        return {**table, **rules}

    data = within(data, "classes")
    if isinstance(data, Mapping) and isinstance(data.get("columns"), Mapping):
        columns = {name: within(c, "categories", "any_of") for name, c in data["columns"].items()}
        return {**data, "columns": columns}
    return data
