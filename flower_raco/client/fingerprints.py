"""Tells whether a simulated site still has the records with which its training began.

The check of a finished model is completed with the survey's sizes, so records that changed in
between would give false verdicts. A fingerprint stays in the stopped run's private folder.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from flower_raco.arrays import digest_of
from flower_raco.data.records import Records
from flower_raco.errors import UserError
from flower_raco.files import write_atomically
from flower_raco.settings import require_format

_VERSION = 2
"""The format of a fingerprint. Version 1 took in every feature of a table's rows."""


def require_unchanged(path: Path, site: str, tables: Sequence[Records]) -> None:
    """Note the records' fingerprint in this file, or compare it with the one that is there."""
    taken = cache(partial(_fingerprint, tables))
    if not path.exists():
        write_atomically(path, json.dumps(taken(_VERSION)), secret=True)
    try:
        noted = json.loads(path.read_bytes())
        version = noted["format_version"]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"cannot read {path}: it is damaged") from None
    require_format(version, path, _VERSION)
    if noted != taken(int(version)):
        raise changed(f"the records of site {site!r}")


def _fingerprint(tables: Sequence[Records], version: int) -> dict[str, object]:
    def arrays(records: Records) -> Mapping[str, object]:
        return records.arrays if version > 1 else {**records.annotations, "inputs": records.inputs}

    digest = digest_of(pair for records in tables for pair in sorted(arrays(records).items()))
    return {"format_version": version, "sha256": digest.hex()}


def changed(what: str) -> UserError:
    return UserError(
        f"{what} have changed since the run began, and its verdicts would be false. Resume it with "
        "the same data, job, split and seed, or start a new run in another folder"
    )
