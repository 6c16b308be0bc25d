"""A run's folder: who may write there, and when a run counts as finished."""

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

REPORT, PAGE, JOB, ANSWER = "report.json", "report.html", "job.toml", "answer.csv"
FILES = ("model.safetensors", JOB, "history.csv", PAGE, REPORT)
"""The files of a finished run. The report is written last, so a folder that has it is finished."""
SYNTHETIC, COMPONENTS = "synthetic.csv", "components.csv"
COVARIANCE, COVARIANCE_NOISE = "covariance.csv", "covariance_noise.csv"
_OF_QUERIES = ANSWER, SYNTHETIC, COMPONENTS, COVARIANCE, COVARIANCE_NOISE
START_MODEL = "start.safetensors"
"""The model that a training started from. A run keeps it if its churn is measured against that."""
FINGERPRINT = ".fingerprint"
"""The ending of a simulated site's digest of its records, which no finished run may hold."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def scratch(self) -> Path:
        """The folder of simulated sites' keys, fingerprints and replies, until the run finishes."""
        return self.path / ".sites"

    @classmethod
    @contextmanager
    def claimed(
        cls, out: "str | PathLike[str] | RunFolder | None", resume: bool = False
    ) -> Iterator["RunFolder"]:
        """Make sure, before anything is spent, that a run can be written here and ruins none."""
        if isinstance(out, RunFolder):
            yield out
            return
        if out is None:
            raise UserError("resuming needs the folder of the stopped run")
        folder = cls(Path(out))
        is_new = not os.path.lexists(folder.path)
        try:
            with folder._locked():
                folder._clear_after_kill()
                folder._require_free(resume)
                if not resume:  # A run that was killed before its first checkpoint leaves this.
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
        """Write the files, with the report last, and then delete the checkpoint.

        The simulated sites have no round left to answer, so their secrets are deleted first.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        for name in sorted(files, key=lambda name: name == REPORT):
            write_atomically(self.path / name, files[name])
        self.checkpoint.unlink(missing_ok=True)

    def _clear_after_kill(self) -> None:
        """Delete what a kill left beside a finished run: its checkpoint and its sites' secrets."""
        try:
            training = json.loads((self.path / REPORT).read_bytes())["training"].encode()
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return
        # Beside another run's report, a checkpoint is still paid for and unfinished.
        if not self.checkpoint.exists() or training in self.checkpoint.read_bytes():
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.checkpoint.unlink(missing_ok=True)

    def _require_free(self, resume: bool) -> None:
        if (self.path / REPORT).exists():
            raise UserError(
                f"{self.path} holds a finished run, whose budget is spent; choose another folder"
            )
        if resume and not self.checkpoint.exists():
            raise UserError(f"{self.path} holds no stopped run to resume")
        if not resume and self.checkpoint.exists():
            raise UserError(
                f"{self.path} holds a stopped run; resume it at no new cost, "
                "or choose another folder"
            )
        others = START_MODEL, "frontier.csv", "frontier.png", "points", *_OF_QUERIES
        for name in () if resume else (*FILES, *others):
            if (self.path / name).exists():
                raise UserError(f"the run would replace {self.path / name}; choose another folder")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        path = self.path / ".lock"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}") from None
        with locked(path, f"another training is running in {self.path}"):
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
