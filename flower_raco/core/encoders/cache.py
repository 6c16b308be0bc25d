"""A cache of embeddings on disk, keyed by the SHA-256 of each text or image.

An embedding reveals much about its text or image, so the cache is as private as the data.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.errors import UserError

_VERSION = 1
"""The cache's file format. It is part of the file's name, so two formats never share a file."""
_TIMEOUT_SECONDS = 60
"""How long to wait while another process, such as a simulated site, writes to the cache."""


class Cache:
    """The embeddings that one encoder has already computed.

    Args:
        connection: The SQLite database that stores them. Its table is created if necessary.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS known (cell PRIMARY KEY, embedding)")

    def get(self, cell: bytes) -> NDArray[np.float32] | None:
        """Return a stored embedding, or None if it has to be computed.

        A real embedding has norm 1. A stored vector of zeros means only that an earlier attempt
        failed, perhaps through a fault of the machine, so it counts as missing.

        Args:
            cell: The SHA-256 of the text or image.
        """
        rows = self._connection.execute("SELECT embedding FROM known WHERE cell = ?", [cell])
        stored = (np.frombuffer(blob, np.float32) for (blob,) in rows.fetchall())
        return next((embedding for embedding in stored if embedding.any()), None)

    def add(self, embeddings: Mapping[bytes, NDArray[np.float32]]) -> None:
        """Store embeddings in one transaction, replacing any earlier ones.

        Args:
            embeddings: Each embedding, under the SHA-256 of its text or image.
        """
        rows = [(cell, embedding.tobytes()) for cell, embedding in embeddings.items()]
        with self._connection as transaction:
            transaction.executemany("INSERT OR REPLACE INTO known VALUES (?, ?)", rows)


@contextmanager
def open_cache(folder: Path | None, key: str) -> Iterator[Cache]:
    """Open an encoder's cache, in a file that only the current user can read.

    Each device and library version rounds differently, so each has its own file. With a shared
    file, the last bits of a record's embedding would depend on whether another person's identical
    text or image had been embedded before.

    Args:
        folder: The folder for cache files, or None for a cache in memory that lasts until the
            `with` block ends.
        key: The encoder's `cache_key`, which identifies everything that affects its rounding.

    Yields:
        The cache.

    Raises:
        UserError: If the file cannot be created, read or written.
    """
    path = folder / f"{key[:32]}.{_VERSION}.sqlite" if folder else None
    try:
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(0o600)
        with closing(sqlite3.connect(path or ":memory:", _TIMEOUT_SECONDS)) as connection:
            yield Cache(connection)
    except (sqlite3.Error, OSError) as error:
        advice = "delete it, or name another folder in FLOWER_RACO_CACHE or a site file's `cache`"
        raise UserError(f"cannot use the cache {path}: {error}; {advice}") from None
