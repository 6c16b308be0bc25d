"""How a site on a stock SuperNode stores its records: as a snapshot for each run.

A snapshot is a file of encoded records, written once at enrolment. It answers two threats. Records
that changed during a run would make the run's results false. And a refusal that depends on both the
job and a row would let a coordinator look that row up without spending privacy budget, so in a
well-formed file no cell can stop an enrolment.

Snapshots also save time. A SuperNode starts a new process for every message, and with a snapshot a
round only reads arrays, and never parses a table.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flower_raco.core.base.errors import UserError
from flower_raco.core.models.families import import_function
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.data_loaders import require_no_data_loader
from flower_raco.core.records.records import Records, secret_of
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import Store, TableKind
from flower_raco.core.spec.schema import Schema

if TYPE_CHECKING:
    from flower_raco.core.records.reading import Source, Table


LoadTable = Callable[[Path], "Source"]
"""A function that takes a path from the site file, and returns a data frame or a data set."""


@dataclass(frozen=True)
class Snapshots(Store):
    """Keeps a snapshot (a file of encoded records) for each run, at a site on a stock SuperNode."""

    site: SiteFile
    """The site file, which names the data files and the folder for snapshots."""
    load_table: LoadTable | None = None
    """The app's function for reading a table. A `loader` in the site file overrides it."""

    def prepare(self, training: str, plan: Plan) -> None:
        """Encode and store the tables that the plan reads, unless that is done already."""
        if self.holds(training, plan):
            return
        kept = len(list(self.site.snapshots.glob("*.training")))
        if kept >= self.site.limits.snapshots:
            advice = f"delete those of abandoned runs, or set snapshots = {kept + 1} under [limits]"
            raise Refusal(Code.FULL, f"{self.site.snapshots} holds {kept} snapshots; {advice}")
        self.site.snapshots.mkdir(mode=0o700, parents=True, exist_ok=True)
        records = self._encode(self.site.data, plan.data)
        if any(release.records == "held_out" for release, _ in plan.releases):
            source = self.site.held_out
            held_out = self._encode(source, plan.data) if source else records.without_rows()
            # An enrolment that was killed may have left older held-out rows. No run has used them
            # unless the training snapshot, which is written last, exists too.
            is_unused = not self.holds(training, plan)
            held_out.save(self._path(training, plan, "held_out"), replaces=is_unused)
        records.save(self._path(training, plan, "training"))

    def holds(self, training: str, plan: Plan) -> bool:
        return self._path(training, plan, "training").exists()

    def records(self, training: str, plan: Plan, kind: TableKind) -> Records:
        try:
            return Records.load(self._path(training, plan, kind))
        except FileNotFoundError:
            raise Refusal(Code.SNAPSHOT, "the run's stored records have been deleted") from None

    def split_digest(self, training: str, plan: Plan) -> bytes:
        """Return a hash of the secret that decides which records are held out for evaluation."""
        return hashlib.sha256(secret_of(self._path(training, plan, "training"))).digest()

    def discard(self, training: str) -> None:
        for path in self.site.snapshots.glob(f"{training}.*"):
            path.unlink(missing_ok=True)

    def _path(self, training: str, plan: Plan, kind: TableKind) -> Path:
        """Return the path of a run's file of encoded records. Its name includes the plan's hash.

        A snapshot must never serve another plan. One of its rows could be out of that plan's range,
        and the failed round would reveal the row.
        """
        return self.site.snapshots / f"{training}.{plan.digest.hex()}.{kind}"

    def _encode(self, path: Path, schema: Schema) -> Records:
        """Read and encode a table, in the format that the site file gives.

        An invalid cell never stops an enrolment, because the refusal would reveal that cell. A
        malformed file does, but it stops every job alike.
        """
        from flower_raco.core.records.encoding import ParsedTable

        schema = self.site.reading(schema)
        embedder = self.site.ready_embedder(schema)
        try:
            source = load_source(self.site, path, schema, self.load_table)
            return ParsedTable(self.site.read(source, schema.names), schema, embedder).records()
        except UserError as error:
            raise Refusal(Code.DATA, str(error)) from None


def load_source(
    site: SiteFile, path: Path, schema: Schema, load_table: LoadTable | None = None
) -> "Table":
    """Load a table with the site's own loader function, or return its path if there is none.

    A data set that repeats an item is refused whatever the job, because that record would count
    twice. Repeats are allowed if the site file sets `person`: all of one person's rows together
    then count only as much as one row.

    Args:
        site: The site file.
        path: The site file's `data` or `held_out`.
        schema: The job's `[data]` section, which declares the columns.
        load_table: The loader to use if the site file names none.

    Returns:
        A data frame under the site's own column names, or a path if there is no loader.

    Raises:
        UserError: If the site file's loader fails, or the data set repeats an item.
    """
    import pandas as pd

    from flower_raco.core.records.cells import as_table, is_dataset, repeated_item

    source = call_loader(site, path, load_table)
    table = as_table(source, schema)
    if not site.person and (repeat := repeated_item(source)):
        raise UserError(f"{path.name}: {repeat}")
    if isinstance(table, pd.DataFrame) and is_dataset(source):  # Items use the job's column names.
        return table.rename(columns=site.own_name)
    return table


def call_loader(site: SiteFile, path: Path, load_table: LoadTable | None = None) -> "Source":
    """Return what the site's loader makes of a path, or the path itself if there is no loader.

    Args:
        site: The site file.
        path: The site file's `data` or `held_out`.
        load_table: The loader to use if the site file names none.

    Raises:
        UserError: If the site file's loader fails, or a loader returns a PyTorch `DataLoader`.
    """
    if not site.loader:
        source = load_table(path) if load_table else path
    else:
        try:
            source = import_function(site.loader, site.folder)(path)
        except Exception as error:
            raise UserError(f"the loader {site.loader} failed on {path}: {error!r}") from error
    require_no_data_loader(source)
    return source
