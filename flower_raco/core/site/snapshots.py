"""The records of a site on a stock SuperNode, encoded once at enrolment.

Every message starts a new process there, so a round reads arrays and never parses a table.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flower_raco.core.base.errors import UserError
from flower_raco.core.models.families import imported
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.records import Records, secret_of
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import Kind
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    from flower_raco.core.records.reading import Source, Table


LoadTable = Callable[[Path], "Source"]


@dataclass(frozen=True)
class Snapshots:
    """A SuperNode's `Store`: files of encoded records, one set for each training."""

    site: SiteFile
    load_table: LoadTable | None = None

    def prepare(self, training: str, plan: Plan) -> None:
        if self.holds(training, plan):
            return
        kept = len(list(self.site.snapshots.glob("*.training")))
        if kept >= self.site.limits.snapshots:
            advice = f"delete abandoned ones, or set snapshots = {kept + 1} under [limits]"
            raise Refusal(Code.FULL, f"{self.site.snapshots} holds {kept} trainings; {advice}")
        self.site.snapshots.mkdir(mode=0o700, parents=True, exist_ok=True)
        records = self._encoded(self.site.data, plan.data)
        if any(release.records == "held_out" for release, _ in plan.releases):
            source = self.site.held_out
            held_out = self._encoded(source, plan.data) if source else records.nobody()
            # A killed enrolment may have left older rows, which no run has used.
            is_unused = not self.holds(training, plan)
            held_out.save(self._path(training, plan, "held_out"), replaces=is_unused)
        records.save(self._path(training, plan, "training"))

    def holds(self, training: str, plan: Plan) -> bool:
        return self._path(training, plan, "training").exists()

    def records(self, training: str, plan: Plan, kind: Kind) -> Records:
        try:
            return Records.load(self._path(training, plan, kind))
        except FileNotFoundError:
            raise Refusal(Code.SNAPSHOT, "the snapshot is gone") from None

    def split_digest(self, training: str, plan: Plan) -> bytes:
        return hashlib.sha256(secret_of(self._path(training, plan, "training"))).digest()

    def discard(self, training: str) -> None:
        for path in self.site.snapshots.glob(f"{training}.*"):
            path.unlink(missing_ok=True)

    def _path(self, training: str, plan: Plan, kind: Kind) -> Path:
        """The path of a snapshot, which is named for the plan as well as the training.

        Under another plan, a row could be out of range and fail a round.
        """
        return self.site.snapshots / f"{training}.{plan.digest.hex()}.{kind}"

    def _encoded(self, path: Path, schema: Schema) -> Records:
        """Read and encode a table as the site file lays it out.

        Odd cells never stop an enrolment, since a refusal would say that they are there. A
        malformed file stops every enrolment alike, whatever its job.
        """
        from flower_raco.core.records.encoding import Parsed

        schema, embedder = self.site.reading(schema), self.site.embedder(may_download=False)
        try:
            embedder.require_ready(schema)
        except UserError as error:
            raise Refusal(Code.ENCODER, str(error)) from None
        try:
            source = loaded(self.site, path, schema, self.load_table)
            table = self.site.read(source, schema.names)
            return Parsed(table, schema, embedder).records()
        except UserError as error:
            raise Refusal(Code.DATA, str(error)) from None


def loaded(site: SiteFile, path: Path, schema: Schema, of_app: LoadTable | None = None) -> "Table":
    """What the site file's loader, or else the app's, makes of a path. Without one, the path.

    A data set that repeats an item is refused, whatever the job. With the site's `person`, it is
    not: a person's rows weigh 1 together, however many there are.
    """
    import pandas as pd

    from flower_raco.core.records.cells import as_table, is_dataset, repeated_item

    if not site.loader:
        source = of_app(path) if of_app else path
    else:
        try:
            source = imported(site.loader, site.folder)(path)
        except Exception as error:
            raise UserError(f"the loader {site.loader} failed on {path}: {error!r}") from error
    table = as_table(source, schema)
    repeat = None if site.person else repeated_item(source)
    if repeat:
        raise UserError(f"{path.name}: {repeat}")
    if isinstance(table, pd.DataFrame) and is_dataset(source):  # Its items had the job's names.
        return table.rename(columns=site.own_name)
    return table
