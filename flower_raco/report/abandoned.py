"""Opens a stopped training whose checkpoint is too old to resume, as a run without verdicts."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from flower_raco import upgrade
from flower_raco.arrays import Floats
from flower_raco.errors import UserError
from flower_raco.job.job import Job
from flower_raco.models.model import Blueprint
from flower_raco.privacy.plan import Plan
from flower_raco.report.build import Conduct, build_report
from flower_raco.report.folder import REPORT, RunFolder
from flower_raco.report.model import Report
from flower_raco.report.origin import Origin
from flower_raco.report.stored import checkpoint_arrays

_UNFINISHED = (
    "This training was stopped before its end. Its model was never checked, so it has no verdicts, "
    f"and its whole plan counts as spent. {upgrade.FINISHES_OLDER_CHECKPOINTS} can finish it."
)


class Abandoned(NamedTuple):
    """The parts of a run that an old checkpoint holds."""

    job: Job
    parameters: Floats
    blueprint: Blueprint | None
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
        charter = stored.charter
        job, plan = Job.model_validate(charter["job"]), Plan.model_validate(charter["plan"])
        sites = tuple(entry["site"] for entry in charter["roster"])
        conduct = Conduct(charter["training"], plan, sites, stored.exchanges, stored.seeded, {})
        start = {"start": Origin.model_validate(charter["start"])} if "start" in charter else {}
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise UserError(f"cannot read the checkpoint {checkpoint}: {error!r}") from None
    findings = {"records": None, "constraints": [], "warnings": [_UNFINISHED], **start}
    stopped_at = datetime.fromtimestamp(checkpoint.stat().st_mtime, UTC)
    report = build_report(job, {}, conduct, findings).model_copy(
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
