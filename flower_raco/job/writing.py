"""Job files as a person would write them: short, with a line for each column, and comments."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import tomlkit
from tomlkit.items import Table

from flower_raco.core.base.errors import printable
from flower_raco.core.base.settings import FORMAT_VERSION, Settings
from flower_raco.job.job import SET_BY_THE_MODEL, Job

Commented = TypeVar("Commented", Table, tomlkit.TOMLDocument)


def commented_toml(
    job: Job, head: Sequence[str], on_columns: Mapping[str, str], on_constraints: Mapping[int, str]
) -> str:
    """A job's file without its defaults. The constraints' comments are by index, from 0."""
    file = with_comments(tomlkit.document(), head)
    file["format_version"] = FORMAT_VERSION
    file.update(job.model_dump(include={"title", "purpose", "owner"}))
    data = job.data.model_dump(exclude_defaults=True, exclude=SET_BY_THE_MODEL)
    entries = {name: _in_order(entry) for name, entry in data.pop("columns").items()}
    columns = table_of(entries, on_columns)
    file["data"] = table_of(data).add("columns", columns)
    tables = {name: _set_in(getattr(job, name)) for name in ("privacy", "federation", "model")}
    is_usual = job.strategy.given == {"name": "raco"}
    for name, table in (tables | {"strategy": {} if is_usual else job.strategy.given}).items():
        if table := {key: value for key, value in table.items() if value is not None}:
            file[name] = table_of(table).add(tomlkit.nl())
    for at, constraint in enumerate(job.constraints):
        table = _in_order({"kind": constraint.kind, **_set_in(constraint)})
        remarks = {"bound": on_constraints[at]} if at in on_constraints else {}
        entry = table_of(table, remarks)
        is_last = (
            at == len(job.constraints) - 1
        )  # Between the others, tomlkit leaves a line itself.
        file.setdefault("constraints", tomlkit.aot()).append(
            entry.add(tomlkit.nl()) if is_last else entry
        )
    for each in job.descriptions:
        file.setdefault("descriptions", tomlkit.aot()).append(table_of(_set_in(each)))
    return file.as_string()


def _in_order(entry: Mapping[str, Any]) -> dict[str, Any]:
    """What an entry is about, and then how it is used."""
    return dict(sorted(entry.items(), key=lambda pair: pair[0] in ("feature", "bound", "on")))


def _set_in(settings: Settings) -> dict[str, Any]:
    """The keys that differ from their defaults, each with the whole of its value."""
    keys = settings.model_dump(exclude_defaults=True)
    return {k: v for k, v in settings.model_dump(exclude_none=True).items() if k in keys}


def table_of(entries: Mapping[str, Any], remarks: Mapping[str, str] | None = None) -> Table:
    table = tomlkit.table()
    for key, value in entries.items():
        item = tomlkit.item(plain(value))
        table[key] = item.comment(printable(remarks[key])) if remarks and key in remarks else item
    return table


def plain(value: Any) -> Any:
    """A value as a person would write it: a table on one line, and 17.0 as 17."""
    if isinstance(value, dict):
        (table := tomlkit.inline_table()).update({key: plain(each) for key, each in value.items()})
        return table
    if isinstance(value, list | tuple):
        (array := tomlkit.array()).extend(map(plain, value))
        return array
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return int(value) if is_whole else value


def with_comments(place: Commented, lines: Sequence[str]) -> Commented:
    for line in lines:
        place.add(tomlkit.comment(line))
    return place
