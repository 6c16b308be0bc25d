"""Embeddings that were worked out before, by the digests of their cells.

An embedding tells much of its cell, so the cache is as private as the data.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.errors import UserError

_VERSION = 1
"""The format of a cache's file. It is in the file's name, so no release meets another's."""
_PATIENCE_SECONDS = 60
"""How long to wait while another process, such as a simulated site, writes."""


class Cache:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS known (cell PRIMARY KEY, embedding)")

    def get(self, cell: bytes) -> NDArray[np.float32] | None:
        """Return the embedding of the cell with this digest, or None if it has to be worked out.

        An embedding has length 1. Stored zeros record only a failure, perhaps of the machine.
        """
        found = self._connection.execute("SELECT embedding FROM known WHERE cell = ?", [cell])
        stored = (np.frombuffer(kept, np.float32) for (kept,) in found.fetchall())
        return next((embedding for embedding in stored if embedding.any()), None)

    def add(self, embeddings: Mapping[bytes, NDArray[np.float32]]) -> None:
        rows = [(cell, embedding.tobytes()) for cell, embedding in embeddings.items()]
        with self._connection as writing:
            writing.executemany("INSERT OR REPLACE INTO known VALUES (?, ?)", rows)


@contextmanager
def opened(folder: Path | None, arithmetic: str) -> Iterator[Cache]:
    """The cache of one encoder's `arithmetic`. Without a folder, it lasts for the block.

    Another arithmetic rounds otherwise. Were it shared, a record's last bits would depend on
    whether someone with the same cell had been embedded before.
    """
    path = folder / f"{arithmetic[:32]}.{_VERSION}.sqlite" if folder else None
    try:
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(0o600)
        with closing(sqlite3.connect(path or ":memory:", _PATIENCE_SECONDS)) as connection:
            yield Cache(connection)
    except (sqlite3.Error, OSError) as error:
        advice = "delete it, or name another folder in FLOWER_RACO_CACHE or as a site's `cache`"
        raise UserError(f"cannot use the cache {path}: {error}; {advice}") from None
