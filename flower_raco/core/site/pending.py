"""Building an approval: encoding the site's data, from which `site serve` will answer a plan.

A coordinator can see whether its job was approved. So a table is refused here only for reasons that
no job can influence: a malformed file, or more rows than the site's public limit, `max_rows`. What
the rows hold may be shown to the operator, but it must not stop an approval.
"""

from flower_raco.core.base.errors import UserError
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.records.cells import ITEMS
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Table
from flower_raco.core.records.records import Records
from flower_raco.core.site.approvals import Approval, Approvals, Grant
from flower_raco.core.site.deadlines import Deadlines
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import TableKind


class TooManyRows(UserError):
    """A table has more rows than `max_rows`, the limit for which the reply times are set."""


class PendingApproval:
    """A plan and the encoded tables for it, which become an approval once the operator agrees.

    Args:
        site: The site file.
        plan: The plan to approve.
        model: The model that the site will train.

    Attributes:
        records: The encoded records of each table that has been added so far.
    """

    def __init__(self, site: SiteFile, plan: Plan, model: ModelChoice) -> None:
        self._site, self._plan, self._model = site, plan, model
        self.records: dict[TableKind, Records] = {}

    def add_table(self, kind: TableKind, source: Table) -> ParsedTable:
        """Read and encode one of the site's tables, and keep its records for the approval.

        Args:
            kind: Whether this is the training table or the held-out one.
            source: The table as a data frame or a path, as `load_source` returns it.

        Returns:
            The parsed table, which `flower-raco site approve` may inspect for problems.

        Raises:
            TooManyRows: If the table has more rows than the site file's `max_rows`.
            UserError: If the file is malformed, or an encoder cannot be used.
        """
        schema = self._site.reading(self._plan.data)
        embedder = self._site.embedder(may_download=True)
        embedder.require_ready(schema)
        table = self._site.read(source, schema.names)
        # Count a data set's unreadable items too, because which are readable depends on the job.
        rows = max(len(table), table.attrs.get(ITEMS, 0))
        if rows > self._site.serve.max_rows:
            advice = "in the site file, set max_rows under [serve] to a round number well above it"
            raise TooManyRows(f"has {rows:,} rows; {advice}")
        parsed = ParsedTable(table, schema, embedder)
        self.records[kind] = parsed.records()
        return parsed

    def approve(self, title: str, runs: int, deadlines: Deadlines) -> Approval:
        """Store the approval with its encoded records. The training table must be added first.

        Args:
            title: The approval's label: the job file, command and options, as the operator typed
                them.
            runs: How many runs of the plan may begin.
            deadlines: The fixed time of each round. These must have been measured before any table
                was added, so that no record affects them.

        Returns:
            The new approval.
        """
        plan, snapshots = self._plan, dict(self.records)
        if any(release.records == "held_out" for release, _ in plan.releases):
            snapshots.setdefault("held_out", snapshots["training"].without_rows())
        # `add_table` embeds only with encoders that have passed validation.
        grant = Grant(
            title=title,
            plan=plan,
            model=self._model,
            runs=runs,
            deadlines=deadlines,
            encoders_vetted=True,
        )
        return Approvals(self._site.serve.approvals).add(grant, snapshots)
