"""What a data holder verifies before simulated sites go on with a stopped run."""

from collections.abc import Sequence

from flower_raco.errors import UserError
from flower_raco.job.job import Job
from flower_raco.report.folder import FINGERPRINT, RunFolder
from flower_raco.server.checkpoint import read_checkpoint


def require_resumable(folder: RunFolder, job: Job, names: Sequence[str], stores=None) -> None:
    """Refuse to resume with another job or other sites, or without the records' fingerprints.

    Args:
        folder: The run's folder. If it has no checkpoint, nothing is refused.
        job: The job that the user gave.
        names: The names of the simulated sites.
    """
    if not folder.checkpoint.exists():
        return
    charter, state = read_checkpoint(folder.checkpoint)
    charter.job_to_resume(folder.path, job)
    charter.require_sites(folder.path, names)
    has_rounds_left = state["rota.passed"] < charter.plan.rounds
    if has_rounds_left and len(list(folder.scratch.glob(f"*{FINGERPRINT}"))) < len(names):
        raise UserError(
            f"{folder.scratch} lacks the fingerprints of the run's records, so a change to them "
            "could not be seen; restore that folder, or start a new run in another"
        )
