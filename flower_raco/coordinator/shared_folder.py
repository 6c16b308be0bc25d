"""The folder that a coordinator shares with the sites of a Flower simulation, on the same machine.

Flower may answer each message in another process, so simulated sites keep their keys and their
ledger on disk. The coordinator chooses the folder and names it in each message, since only the
coordinator knows where the run is stored and when it is over. One data owner runs all of a
simulation, so the sites also leave there what that owner should be told.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.serverapp import Grid
from pydantic import BaseModel

from flower_raco.core.base.files import write_atomically, write_secret_once
from flower_raco.report.simulated_split import SimulatedSplit
from flower_raco.run.folder import RunFolder
from flower_raco.transport.in_process import reaches_real_sites


class TableNotes(BaseModel):
    """What the simulated site that checks all the tables has to tell the data owner."""

    warnings: list[str] = []
    """The warnings about the tables, which may quote cells."""
    split: SimulatedSplit | None = None
    """What the report must say of how one table was split."""


@dataclass(frozen=True)
class SharedFolder:
    """The private folder of a run's simulated sites."""

    path: Path
    """The folder's absolute path."""

    @property
    def notes(self) -> TableNotes:
        """The notes that a site has left, or empty ones."""
        file = self.path / "notes.json"
        return TableNotes.model_validate_json(file.read_bytes()) if file.exists() else TableNotes()

    def leave_notes(self, notes: TableNotes) -> None:
        """Store notes for the coordinator.

        Args:
            notes: What was found when the tables were checked.
        """
        write_atomically(self.path / "notes.json", notes.model_dump_json(), secret=True)

    def leave_fault(self, details: str) -> None:
        """Store why a site failed, since its reply holds only a fixed code. Only the first is kept.

        Args:
            details: The error's message or traceback.
        """
        write_secret_once(self._fault, details.encode(errors="backslashreplace"))

    @property
    def fault(self) -> str | None:
        """Why a site has failed, if one has."""
        return self._fault.read_text(encoding="utf-8") if self._fault.exists() else None

    @property
    def _fault(self) -> Path:
        return self.path / "fault.txt"


@contextmanager
def shared_with_sites(grid: Grid, folder: RunFolder | None) -> Iterator[SharedFolder | None]:
    """Provide the folder of a run's simulated sites, for the length of the run.

    Args:
        grid: The Flower grid that connects to the sites.
        folder: The run's own folder. With None, the sites get a temporary one, which is deleted.

    Yields:
        The sites' folder, or None if the sites are real.
    """
    if reaches_real_sites(grid):
        yield None
        return
    with TemporaryDirectory(prefix="flower-raco-", ignore_cleanup_errors=True) as temporary:
        shared = SharedFolder((folder or RunFolder(Path(temporary))).scratch.absolute())
        shared.path.mkdir(mode=0o700, exist_ok=True)
        shared._fault.unlink(missing_ok=True)
        yield shared
