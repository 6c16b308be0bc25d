"""Reads a finished run's report from its folder, and a stopped run's checkpoint."""

import json
from pathlib import Path

from safetensors import SafetensorError

from flower_raco.arrays import Arrays, digest_of, unpack
from flower_raco.assessment.model import Json
from flower_raco.errors import UserError
from flower_raco.report.folder import REPORT, RunFolder
from flower_raco.report.model import Report
from flower_raco.settings import require_format

CHECKPOINT_VERSION = 7


def report_in(folder: Path) -> Json:
    """The folder's report.json, once it is found to be whole."""
    if not (file := folder / REPORT).is_file():
        stopped = RunFolder(folder).checkpoint.exists()
        elsewhere = f"it has no {REPORT}; give the folder that was a training's --out"
        advice = "resume its training first" if stopped else elsewhere
        raise UserError(f"{folder} holds no finished run; {advice}")
    try:
        report: Json = json.loads(file.read_bytes())
        require_format(report["format_version"], file)
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {error!r}") from None
    if "query" in report:
        raise UserError(f"{folder} holds the answer of a query, and no trained model")
    Report.checked(report, f"cannot read {file}")
    return report


def checkpoint_arrays(path: Path) -> Arrays:
    """Read a checkpoint's arrays in whichever format it has, once it is found to be whole.

    Args:
        path: The checkpoint's file.
    """
    try:
        arrays = unpack(path.read_bytes())
        version = arrays["format_version"]
        require_format(version, path, CHECKPOINT_VERSION)
        has_checksum = "digest" in arrays or version != 1
        if has_checksum and arrays["digest"].tobytes() != checksum(arrays):
            raise ValueError("it is damaged")
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"cannot read the checkpoint {path}: {error}") from None
    return arrays


def checksum(arrays: Arrays) -> bytes:
    """The digest of a checkpoint's arrays. A damaged state would waste the remaining rounds."""
    return digest_of((name, arrays[name]) for name in sorted(set(arrays) - {"digest"}))
