"""Reads a finished run's report from its folder, and a stopped run's checkpoint."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from safetensors import SafetensorError

from flower_raco import upgrade
from flower_raco.assessment.results import Json
from flower_raco.core.base.arrays import Arrays, Floats, digest_of, unpack
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import require_format
from flower_raco.core.models.model import NetworkSignature
from flower_raco.core.privacy.plan import Plan
from flower_raco.job.job import Job
from flower_raco.report.build import RunSummary, build_report
from flower_raco.report.costs import EarlierRun
from flower_raco.report.report import Report
from flower_raco.run.folder import REPORT, RunFolder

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


_UNFINISHED = (
    "This training was stopped before its end. Its model was never checked, so it has no verdicts, "
    f"and its whole plan counts as spent. {upgrade.FINISHES_OLDER_CHECKPOINTS} can finish it."
)


class Abandoned(NamedTuple):
    """The parts of a run that an old checkpoint holds."""

    job: Job
    parameters: Floats
    signature: NetworkSignature | None
    report: Report
    history: pd.DataFrame


def is_abandoned(folder: Path) -> bool:
    """Whether the folder holds a stopped run that this version cannot resume."""
    checkpoint = RunFolder(folder).checkpoint
    if (folder / REPORT).exists() or not checkpoint.exists():
        return False
    version = int(checkpoint_arrays(checkpoint)["format_version"])
    return version < upgrade.FIRST_RESUMABLE_CHECKPOINT


def read_abandoned(folder: Path) -> Abandoned:
    """Read the checkpoint in a folder for which `is_abandoned` holds. Nothing there is changed."""
    checkpoint = RunFolder(folder).checkpoint
    arrays = checkpoint_arrays(checkpoint)
    try:
        stored = upgrade.abandoned_training(arrays)
        manifest = stored.manifest
        job, plan = Job.model_validate(manifest["job"]), Plan.model_validate(manifest["plan"])
        sites = tuple(entry["site"] for entry in manifest["roster"])
        run_summary = RunSummary(
            manifest["training"], plan, sites, stored.exchanges, stored.seeded, {}
        )
        start = (
            {"start": EarlierRun.model_validate(manifest["start"])} if "start" in manifest else {}
        )
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise UserError(f"cannot read the checkpoint {checkpoint}: {error!r}") from None
    findings = {"records": None, "constraints": [], "warnings": [_UNFINISHED], **start}
    stopped_at = datetime.fromtimestamp(checkpoint.stat().st_mtime, UTC)
    report = build_report(job, {}, run_summary, findings).model_copy(
        update={
            "stopped": True,
            "priced": bool(job.constraints),
            "finished": stopped_at.isoformat(timespec="seconds"),
            "digests": None,
            "versions": {},
        }
    )
    history = pd.DataFrame(stored.history).astype({"round": int})
    return Abandoned(job, stored.parameters, plan.network, report, history)
