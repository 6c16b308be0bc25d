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
from flower_raco.job.job import Job, require_pinned_encoders
from flower_raco.report.build import RunSummary, build_report
from flower_raco.report.costs import EarlierRun
from flower_raco.report.report import Report
from flower_raco.run.folder import REPORT, RunFolder

CHECKPOINT_VERSION = 7
"""The format in which checkpoints are written. `upgrade` converts the earlier formats."""


def read_report(folder: Path) -> Json:
    """Return the content of a finished run's report.json, after validating it.

    Args:
        folder: The run's folder.

    Raises:
        UserError: If the report is missing, damaged or too new, or is that of a query.
    """
    report = read_any_report(folder)
    if "query" in report:
        raise UserError(f"{folder} holds the answer of a query, not a trained model")
    Report.checked(report, f"cannot read {folder / REPORT}")
    return report


def read_any_report(folder: Path) -> Json:
    """Return the content of the report.json of a training run, a validation or a query.

    Args:
        folder: The finished run's folder.

    Raises:
        UserError: If the report is missing, is not JSON or is too new.
    """
    file = folder / REPORT
    if not file.is_file():
        stopped = RunFolder(folder).checkpoint.exists()
        elsewhere = f"it has no {REPORT}; give the --out folder of a training run"
        advice = "resume its training first" if stopped else elsewhere
        raise UserError(f"{folder} holds no finished run; {advice}")
    try:
        report: Json = json.loads(file.read_bytes())
        require_format(report["format_version"], file)
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {error!r}") from None
    return report


def checkpoint_arrays(path: Path) -> Arrays:
    """Return a checkpoint's arrays in their stored format, after verifying the checksum.

    Args:
        path: The checkpoint's file.

    Raises:
        UserError: If the file is unreadable, damaged or too new.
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
    """Return the checksum of a checkpoint's arrays.

    It detects damage, since resuming from a damaged state would waste the remaining privacy budget.

    Args:
        arrays: The checkpoint's arrays. A stored digest among them is left out.
    """
    return digest_of((name, arrays[name]) for name in sorted(set(arrays) - {"digest"}))


_UNFINISHED = (
    "This run was stopped before its end. Its model was never evaluated, so it has no verdicts, "
    f"and its whole budget counts as spent. {upgrade.FINISHES_OLDER_CHECKPOINTS} can finish it."
)


class Abandoned(NamedTuple):
    """The parts of a `Run` that can be recovered from a checkpoint that is too old to resume.

    Attributes:
        job: The run's job.
        parameters: The model so far.
        signature: What identifies the network's layers and frozen weights, or None for a model that
            is not a network.
        report: A report with the run's privacy cost, but no evaluation of the model.
        history: One row for each finished step.
    """

    job: Job
    parameters: Floats
    signature: NetworkSignature | None
    report: Report
    history: pd.DataFrame


def is_abandoned(folder: Path) -> bool:
    """Return whether a folder holds a stopped run that this version cannot resume.

    Args:
        folder: The run's folder.
    """
    checkpoint = RunFolder(folder).checkpoint
    if (folder / REPORT).exists() or not checkpoint.exists():
        return False
    version = int(checkpoint_arrays(checkpoint)["format_version"])
    return version < upgrade.FIRST_RESUMABLE_CHECKPOINT


def read_abandoned(folder: Path) -> Abandoned:
    """Return what is left of a run that is too old to resume. Its folder is not changed.

    Args:
        folder: A folder for which `is_abandoned` is true.

    Raises:
        UserError: If the checkpoint is damaged.
    """
    checkpoint = RunFolder(folder).checkpoint
    arrays = checkpoint_arrays(checkpoint)
    try:
        stored = upgrade.abandoned_training(arrays)
        manifest = stored.manifest
        require_pinned_encoders(manifest["job"])
        job, plan = Job.model_validate(manifest["job"]), Plan.model_validate(manifest["plan"])
        sites = tuple(entry["site"] for entry in manifest["roster"])
        summary = RunSummary(manifest["training"], plan, sites, stored.exchanges, stored.seeded, {})
        findings: Json = {"records": None, "constraints": [], "warnings": [_UNFINISHED]}
        if "start" in manifest:
            findings["start"] = EarlierRun.model_validate(manifest["start"])
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise UserError(f"cannot read the checkpoint {checkpoint}: {error!r}") from None
    stopped_at = datetime.fromtimestamp(checkpoint.stat().st_mtime, UTC)
    report = build_report(job, {}, summary, findings).model_copy(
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
