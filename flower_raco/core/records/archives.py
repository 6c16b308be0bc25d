"""Opening a text file that may be compressed with gzip, bzip2, xz or zip."""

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
STATISTICAL = ".sas7bdat", ".xpt", ".dta", ".sav", ".zsav"
"""The extensions of the files of SAS, Stata and SPSS."""
_NOT_CSV = ".arff", ".npz", ".parquet", ".xls", ".xlsx", *STATISTICAL


class TooLarge(UserError):
    """A whole file exceeds a size limit. Whether this happens does not depend on the job."""


@contextmanager
def opened(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """Open a possibly compressed file as text, leaving its line endings as they are.

    Args:
        path: The file. Its extension says how it is compressed.
        encoding: The text encoding.
        errors: How to handle bytes that cannot be decoded, as for `open`.
    """
    with open_unpacked(path) as file, TextIOWrapper(file, encoding, errors, newline="") as text:
        yield text


def first_undecodable_line(path: Path, encoding: str) -> int:
    """Return the number of the first line that cannot be decoded. A UnicodeError does not say.

    Args:
        path: The file.
        encoding: The text encoding that failed.
    """
    with opened(path, encoding, "replace") as replaced, opened(path, encoding, "ignore") as dropped:
        pairs = enumerate(zip_longest(replaced, dropped), 1)
        return next((number for number, (one, other) in pairs if one != other), 1)


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a possibly compressed file as a stream of uncompressed bytes.

    Args:
        path: The file. Its extension says how it is compressed.

    Raises:
        UserError: If a zip archive does not hold exactly one file, or the compressed file is in a
            format other than CSV.
    """
    suffix = path.suffix.lower()
    if suffix != ZIP:
        if suffix in OPENERS:
            _require_csv(path.stem)
        with OPENERS.get(suffix, open)(path, "rb") as file:
            yield file
        return
    with ZipFile(path) as archive:
        # Skip folders, and the hidden files that macOS adds.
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
