"""Checks that a resumed run's simulated sites still have the records with which it began.

A model's private evaluation uses the noisy group sizes from the start of the run. If the records
changed in between, the verdicts on the constraints (met, missed or undecided) would be false. A
fingerprint is a hash of one site's records. It is not differentially private, so it stays in the
stopped run's private folder.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from flower_raco import upgrade
from flower_raco.core.base.arrays import digest_of
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import write_atomically, write_secret_once
from flower_raco.core.base.settings import require_format
from flower_raco.core.records.records import Records

_VERSION = 2
"""The current format version of a fingerprint file."""


def require_unchanged(path: Path, site: str, tables: Sequence[Records]) -> None:
    """Check a site's records against their stored fingerprint (a hash), or store the first one.

    A matching fingerprint in an older format is rewritten in the current format.

    Args:
        path: The site's fingerprint file.
        site: The site's name, for the error message.
        tables: The site's training records, and its held-out records if it has any.

    Raises:
        UserError: If the records have changed, or the file is damaged or from a newer version of
            this package.
    """
    current = _fingerprint((records.arrays for records in tables), _VERSION)
    if not path.exists():  # If two processes get here at once, one is checked against the other.
        write_secret_once(path, json.dumps(current).encode())
    stored = _read(path)
    if stored == current:
        return
    dense = (upgrade.fingerprinted_in_format_1(each.arrays, each.inputs) for each in tables)
    if stored["format_version"] != 1 or stored != _fingerprint(dense, 1):
        raise UserError(
            f"the records of site {site!r} have changed since the run began, so its verdicts "
            "on the constraints would be false. Resume it with the same data, job, split and seed, "
            "or start a new run in another folder. A Flower app's loader must give the same rows "
            "every time"
        )
    write_atomically(path, json.dumps(current), secret=True)


def _read(path: Path) -> dict[str, object]:
    """Read a file with a hash of a site's records. Refuse it if damaged or in a newer format."""
    try:
        stored: dict[str, object] = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"cannot read {path}: it is damaged; restore it or start anew") from None
    require_format(version, path, _VERSION)
    return stored


def _fingerprint(tables: Iterable[Mapping[str, object]], version: int) -> dict[str, object]:
    """Return a hash of the tables (each a dict of arrays) and the format version, to store."""
    digest = digest_of(pair for arrays in tables for pair in sorted(arrays.items()))
    return {"format_version": version, "sha256": digest.hex()}
