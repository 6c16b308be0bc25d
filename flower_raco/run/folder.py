"""A run's folder: the names of its files, its lock, and when the run counts as finished."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import locked, write_atomically
from flower_raco.job.clusters import CLUSTERS_FILE

REPORT, PAGE, JOB, ANSWER = "report.json", "report.html", "job.toml", "answer.csv"
FILES = ("model.safetensors", JOB, "history.csv", PAGE, REPORT)
"""The files of a finished run. The report is written last, so a folder that has it is finished."""
SYNTHETIC, COMPONENTS = "synthetic.csv", "components.csv"
COVARIANCE, COVARIANCE_NOISE = "covariance.csv", "covariance_noise.csv"
BY_GROUP, DISTANCES = "by_group.csv", "distances.csv"
_QUERY_FILES = ANSWER, BY_GROUP, DISTANCES, SYNTHETIC, COMPONENTS, COVARIANCE, COVARIANCE_NOISE
START_MODEL = "start.safetensors"
"""The file of the warm-start model, saved if a churn constraint compares predictions with it."""
PURE = "pure"
"""The folder, within the run of a job with `delta = 0`, that has the pure guarantee."""
FINGERPRINT = ".fingerprint"
"""The suffix of files with a digest of a simulated site's records. No finished run may keep one."""


@dataclass(frozen=True)
class RunFolder:
    """The folder for one run's checkpoint and results. Use `claimed` before writing to it."""

    path: Path
    """The folder, which need not exist yet."""

    @property
    def checkpoint(self) -> Path:
        """The checkpoint's file, which exists while the run is unfinished."""
        return self.path / "checkpoint.safetensors"

    @property
    def scratch(self) -> Path:
        """The folder for simulated sites' keys, data digests and replies, until the run ends."""
        return self.path / ".sites"

    @classmethod
    @contextmanager
    def claimed(
        cls, out: "str | PathLike[str] | RunFolder | None", resume: bool = False
    ) -> Iterator["RunFolder"]:
        """Lock a folder for one run, after checking that it is writable and holds no other run.

        Call this before any budget is spent. A new folder that stays empty is removed afterwards.

        Args:
            out: The folder's path. A `RunFolder` is taken to be locked already, and is passed
                through.
            resume: Whether the folder should hold a stopped run.

        Yields:
            The locked folder.

        Raises:
            UserError: If the folder is unwritable or in use, if the run would overwrite a file, or
                if `resume` does not match whether the folder has a checkpoint.
        """
        if isinstance(out, RunFolder):
            yield out
            return
        if out is None:
            raise UserError("resuming needs the folder of the stopped run; give it as `out`")
        folder = cls(Path(out))
        is_new = not os.path.lexists(folder.path)
        try:
            with folder._locked():
                folder._clear_after_kill()
                folder._require_free(resume)
                if (
                    not resume
                ):  # A run killed before its first checkpoint leaves this folder behind.
                    shutil.rmtree(folder.scratch, ignore_errors=True)
                try:
                    yield folder
                finally:
                    if not folder.checkpoint.exists():
                        shutil.rmtree(folder.scratch, ignore_errors=True)
        finally:
            if is_new:
                with suppress(OSError):
                    folder.path.rmdir()

    def finish(self, files: Mapping[str, bytes | str]) -> None:
        """Write a finished run's files, with the report last, and then delete the checkpoint.

        The simulated sites have no round left to answer, so their secrets are deleted first.

        Args:
            files: Each file's content, by name.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        for name in sorted(files, key=lambda name: name == REPORT):
            write_atomically(self.path / name, files[name])
        self.checkpoint.unlink(missing_ok=True)

    def _clear_after_kill(self) -> None:
        """Delete the checkpoint and secrets of a run that was killed after writing its report."""
        try:
            training = json.loads((self.path / REPORT).read_bytes())["training"].encode()
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return
        # Keep a checkpoint of a different run than the report's: its budget is already spent.
        if not self.checkpoint.exists() or training in self.checkpoint.read_bytes():
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.checkpoint.unlink(missing_ok=True)

    def _require_free(self, resume: bool) -> None:
        """Refuse a folder in which starting or resuming a run would overwrite something."""
        if (self.path / REPORT).exists():
            raise UserError(
                f"{self.path} holds a finished run, whose budget is spent; choose another folder"
            )
        if resume and not self.checkpoint.exists():
            raise UserError(f"{self.path} holds no stopped run to resume")
        if not resume and self.checkpoint.exists():
            raise UserError(
                f"{self.path} holds a stopped run; resume it at no new cost in privacy, "
                "or choose another folder"
            )
        others = (
            START_MODEL,
            CLUSTERS_FILE,
            "frontier.csv",
            "frontier.png",
            "points",
            PURE,
            *_QUERY_FILES,
        )
        for name in () if resume else (*FILES, *others):
            if (self.path / name).exists():
                raise UserError(f"the run would replace {self.path / name}; choose another folder")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Create the folder, and hold its lock file for the duration of the block."""
        path = self.path / ".lock"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}") from None
        with locked(path, f"another training is running in {self.path}; wait for it to end"):
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
