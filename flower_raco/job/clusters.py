"""Lets a job name the folder of a `cluster` query as a group column, and carries its cost."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import require_format

CLUSTERS_FILE = "clusters.json"
"""The file, in the folder of a `cluster` query, that holds the clusters as a job's column."""
CLUSTERS_VERSION = 1
"""The format version of that file."""


def with_stored_clusters(columns: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a job's columns, with the clusters themselves in place of each `clusters = "DIR"`.

    The job then needs that folder no more, and a later change to it cannot change the job.

    Args:
        columns: The job's `[data.columns]`, before validation.
        folder: The folder that a relative path starts from.

    Raises:
        UserError: If a folder holds no clusters.
    """

    def resolved(entry: Any) -> Any:
        path = entry.get("clusters") if isinstance(entry, Mapping) else None
        if not isinstance(path, str | PathLike):
            return entry
        others = {key: value for key, value in entry.items() if key != "clusters"}
        return _stored_column(folder / Path(path).expanduser() / CLUSTERS_FILE) | others

    return {name: resolved(entry) for name, entry in columns.items()}


def _stored_column(file: Path) -> dict[str, Any]:
    """Return the column in a `CLUSTERS_FILE`."""
    if not file.is_file():
        raise UserError(f"{file.parent} holds no clusters; name the --out folder of `cluster`")
    try:
        stored = json.loads(file.read_bytes())
        version, column = stored["format_version"], dict(stored["column"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {error!r}") from None
    require_format(version, file, CLUSTERS_VERSION)
    return column
