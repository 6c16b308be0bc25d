"""What a data holder verifies before simulated sites go on with a stopped run."""

from collections.abc import Sequence

from flower_raco.errors import UserError
from flower_raco.report.folder import FINGERPRINT, RunFolder
from flower_raco.server.checkpoint import read_checkpoint


def require_resumable(folder: RunFolder, names: Sequence[str]) -> None:
    """Refuse to resume with other sites, or without the records' fingerprints.

    Args:
        folder: The run's folder. If it has no checkpoint, nothing is refused.
        names: The names of the simulated sites.
    """
    if not folder.checkpoint.exists():
        return
    charter, state = read_checkpoint(folder.checkpoint)
    charter.require_sites(folder.path, names)
    has_rounds_left = state["rota.passed"] < charter.plan.rounds
    if has_rounds_left and len(list(folder.scratch.glob(f"*{FINGERPRINT}"))) < len(names):
        raise UserError(
            f"{folder.scratch} lacks the fingerprints of the run's records, so a change to them "
            "could not be seen; restore that folder, or start a new run in another"
        )
