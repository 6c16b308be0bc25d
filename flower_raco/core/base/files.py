"""Atomic and durable file writes, secret key files, and file locks."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flower_raco.core.base.errors import UserError

SECRET_BYTES = 32


def write_atomically(path: Path, content: bytes | str, *, secret: bool = False) -> None:
    """Write a file so that a crash leaves either the old content or the new.

    Args:
        path: The file to create or replace.
        content: Bytes, or text to write as UTF-8.
        secret: Whether only the file's owner may read it.
    """
    data = content.encode() if isinstance(content, str) else content
    with _temporary_copy(path, data, secret) as temporary:
        temporary.replace(path)


def write_secret_once(path: Path, content: bytes) -> None:
    """Atomically create a file that only its owner can read, unless the file already exists.

    Args:
        path: The file to create. If several processes race, the first one's content stays.
        content: The bytes to write.
    """
    with _temporary_copy(path, content, secret=True) as temporary, suppress(FileExistsError):
        path.hardlink_to(temporary)


def read_or_create_secret(path: Path) -> bytes:
    """Return the secret key in a file, after creating a random one if the file is missing.

    Args:
        path: The key's file.
    """
    if not path.exists():
        write_secret_once(path, secrets.token_bytes(SECRET_BYTES))
    return read_secret(path)


def read_secret(path: Path) -> bytes:
    """Return the secret key in a file.

    Args:
        path: The key's file.

    Raises:
        UserError: If the file does not hold exactly `SECRET_BYTES` bytes.
    """
    content = path.read_bytes()
    if len(content) != SECRET_BYTES:
        raise UserError(f"{path} is not a key: it must hold exactly {SECRET_BYTES} bytes")
    return content


@contextmanager
def locked(path: Path, if_taken: str) -> Iterator[None]:
    """Hold an exclusive lock during a block. The lock is also released if the process dies.

    Args:
        path: The lock's file.
        if_taken: The error message for when another process holds the lock.

    Raises:
        UserError: If the lock is taken.
    """
    import filelock  # Imported late: it takes 0.1 s, which a SuperNode would pay in every round.

    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(if_taken) from None
    with lock:
        yield


@contextmanager
def _temporary_copy(path: Path, content: bytes, secret: bool) -> Iterator[Path]:
    """Yield a synced temporary file beside `path`, for the caller to rename or link to `path`.

    Afterwards the folder is synced too, and the temporary name is removed.
    """
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    temporary.touch(0o600 if secret else 0o666, exist_ok=False)
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            _sync(file.fileno())
        yield temporary
        if os.name == "posix":  # The new name survives a crash only once its folder is synced.
            folder = os.open(path.parent, os.O_RDONLY)
            _sync(folder)
            os.close(folder)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(descriptor: int) -> None:
    """Wait until a file is on the disk. On macOS, `fsync` alone leaves it in the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network shares do not support this call.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
