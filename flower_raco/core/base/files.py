"""Writing files so that a crash leaves the old content or the new, and locking them."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flower_raco.core.base.errors import UserError

SECRET_BYTES = 32


def write_atomically(path: Path, content: bytes | str, *, secret: bool = False) -> None:
    with _draft(path, content.encode() if isinstance(content, str) else content, secret) as draft:
        draft.replace(path)


def write_secret_once(path: Path, content: bytes) -> None:
    """Write a file atomically and for its owner alone, unless another writer was first."""
    with _draft(path, content, secret=True) as draft, suppress(FileExistsError):
        path.hardlink_to(draft)


def secret_at(path: Path) -> bytes:
    """Random bytes kept in a file for its owner alone, made by whoever asks first."""
    if not path.exists():
        write_secret_once(path, secrets.token_bytes(SECRET_BYTES))
    return read_secret(path)


def read_secret(path: Path) -> bytes:
    content = path.read_bytes()
    if len(content) != SECRET_BYTES:
        raise UserError(f"{path} is not a key: it must hold exactly {SECRET_BYTES} bytes")
    return content


@contextmanager
def locked(path: Path, if_taken: str) -> Iterator[None]:
    """Hold a lock that ends with this process, or raise a UserError with the text `if_taken`."""
    import filelock  # It takes a tenth of a second, which a SuperNode would pay in every round.

    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(if_taken) from None
    with lock:
        yield


@contextmanager
def _draft(path: Path, content: bytes, secret: bool) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    draft.touch(0o600 if secret else 0o666, exist_ok=False)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            _sync(file.fileno())
        yield draft
        if os.name == "posix":  # The new name is durable only once its folder is.
            folder = os.open(path.parent, os.O_RDONLY)
            _sync(folder)
            os.close(folder)
    finally:
        draft.unlink(missing_ok=True)


def _sync(descriptor: int) -> None:
    """Wait until a file is on the disk. On macOS, `fsync` leaves it in the drive's own cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # A network share has no such call, and no cache that it reaches.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
