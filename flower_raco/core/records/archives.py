"""Compressed files: opening one as text, and refusing one that unpacks to far more than it is."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from flower_raco.core.base.errors import UserError, listing

MAX_UNPACKED, MAX_RATIO = 2**28, 200
"""A file may unpack to so many bytes, or to so many times its size. Real tables reach about 30."""
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ZIP = ".zip"
_NOT_CSV = ".arff", ".npz", ".parquet", ".xls", ".xlsx"
_AT_ONCE = 2**24


class TooLarge(UserError):
    """A whole file is past a limit, whichever job reads it."""


@contextmanager
def opened(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """A text file, which may be compressed, or be the only file in a zip archive."""
    with _unpacking(path) as file, TextIOWrapper(file, encoding, errors, newline="") as text:
        yield text


def first_undecodable_line(path: Path, encoding: str) -> int:
    """Find the first line with bytes that are not text. A decoder's error names no line."""
    with opened(path, encoding, "replace") as marked, opened(path, encoding, "ignore") as unmarked:
        pairs = enumerate(zip_longest(marked, unmarked), 1)
        return next((number for number, (one, other) in pairs if one != other), 1)


def require_modest_text(path: Path) -> None:
    """Refuse a compressed text that is past the limit. Only unpacking it tells its size."""
    if path.suffix.lower() in (*_OPENERS, _ZIP):
        with _unpacking(path) as file:
            size = 0
            while piece := file.read(_AT_ONCE):
                require_modest(path, size := size + len(piece), "unpack it yourself")


def require_modest_parts(path: Path) -> None:
    """Refuse a workbook, or another zip archive of several parts, that is past the limit."""
    with ZipFile(path) as archive:  # It reads no more of a part than the size that is listed.
        size = sum(part.file_size for part in archive.infolist())
    require_modest(path, size, "save it without compression, or as CSV")


def require_modest(path: Path, unpacked: int, advice: str) -> None:
    if unpacked > max(MAX_UNPACKED, MAX_RATIO * path.stat().st_size):
        raise TooLarge(
            f"it unpacks to over {MAX_UNPACKED // 2**20} MiB and over {MAX_RATIO} times its size, "
            f"which is the limit; if it is a real table, {advice}"
        )


@contextmanager
def _unpacking(path: Path) -> Iterator[IO[bytes]]:
    if (suffix := path.suffix.lower()) != _ZIP:
        if suffix in _OPENERS:
            _require_csv(path.stem)
        with _OPENERS.get(suffix, open)(path, "rb") as file:
            yield file
        return
    with ZipFile(path) as archive:
        # A Mac adds hidden files of its own.
        names = [n for n in archive.namelist() if not (n.endswith("/") or Path(n).name[0] == ".")]
        if len(names) != 1:
            held = f"{len(names):,} files" + f" ({listing(map(repr, names), 4)})" * bool(names)
            raise UserError(f"the archive holds {held}; unpack it, and give the table itself")
        _require_csv(names[0])
        with archive.open(names[0]) as file:
            yield file


def _require_csv(name: str) -> None:
    if name.lower().endswith(_NOT_CSV):
        raise UserError(f"only CSV is read from a compressed file; unpack {name!r}")
