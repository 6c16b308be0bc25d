"""Tells whether a simulated site still has the records with which its training began.

The check of a finished model is completed with the survey's sizes, so records that changed in
between would give false verdicts. A fingerprint stays in the stopped run's private folder.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from flower_raco import upgrade
from flower_raco.arrays import digest_of
from flower_raco.data.records import Records
from flower_raco.errors import UserError
from flower_raco.files import write_atomically
from flower_raco.settings import require_format

_VERSION = 2
"""The format of a fingerprint."""


def require_unchanged(path: Path, site: str, tables: Sequence[Records]) -> None:
    """Note the records' fingerprint in this file, or compare it with the one that is there."""
    current = _fingerprint((records.arrays for records in tables), _VERSION)
    noted = _read(path) if path.exists() else None
    if noted == current:
        return
    dense = (upgrade.fingerprinted_in_format_1(each.arrays, each.inputs) for each in tables)
    if noted is not None and (noted["format_version"] != 1 or noted != _fingerprint(dense, 1)):
        raise UserError(
            f"the records of site {site!r} have changed since the run began, and its verdicts "
            "would be false. Resume it with the same data, job, split and seed, or start a new run "
            "in another folder"
        )
    write_atomically(path, json.dumps(current), secret=True)


def _read(path: Path) -> dict[str, object]:
    try:
        noted: dict[str, object] = json.loads(path.read_bytes())
        version = noted["format_version"]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"cannot read {path}: it is damaged") from None
    require_format(version, path, _VERSION)
    return noted


def _fingerprint(tables: Iterable[Mapping[str, object]], version: int) -> dict[str, object]:
    digest = digest_of(pair for arrays in tables for pair in sorted(arrays.items()))
    return {"format_version": version, "sha256": digest.hex()}
