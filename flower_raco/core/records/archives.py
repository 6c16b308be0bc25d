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

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ZIP = ".zip"
_NOT_CSV = ".arff", ".npz", ".parquet", ".xls", ".xlsx"


class TooLarge(UserError):
    """A whole file is past a limit, whichever job reads it."""


@contextmanager
def opened(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """A text file, which may be compressed, or be the only file in a zip archive."""
    with unpacking(path) as file, TextIOWrapper(file, encoding, errors, newline="") as text:
        yield text


def first_undecodable_line(path: Path, encoding: str) -> int:
    """Find the first line with bytes that are not text. A decoder's error names no line."""
    with opened(path, encoding, "replace") as marked, opened(path, encoding, "ignore") as unmarked:
        pairs = enumerate(zip_longest(marked, unmarked), 1)
        return next((number for number, (one, other) in pairs if one != other), 1)


@contextmanager
def unpacking(path: Path) -> Iterator[IO[bytes]]:
    if (suffix := path.suffix.lower()) != ZIP:
        if suffix in OPENERS:
            _require_csv(path.stem)
        with OPENERS.get(suffix, open)(path, "rb") as file:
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
