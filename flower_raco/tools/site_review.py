"""Checking a job against a site's rules and data, for `site check` and `site approve`.

The results are for the operator alone, and may quote records. A coordinator does learn whether the
site takes part, though. So a problem that depends on the values in the rows is marked as such, and
must not stop an approval, because the refusal would reveal something about the rows.
"""

import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from flower_raco.budget import Stages
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.model import Model
from flower_raco.core.records.archives import TooLarge
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Table
from flower_raco.core.site.deadlines import Deadlines, deadlines_for
from flower_raco.core.site.pending import PendingApproval, TooManyRows
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.snapshots import load_source
from flower_raco.core.site.summation import TableKind, matching_model
from flower_raco.inspection.checks import MAX_KEPT, inspect
from flower_raco.inspection.findings import Finding
from flower_raco.inspection.reading import find_layout
from flower_raco.inspection.size_limits import require_within_size_limit
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.job.writing import assignment
from flower_raco.report.guarantee import schema_conditions
from flower_raco.tools.site_setup import quoted


@dataclass(frozen=True)
class Remark:
    """One result of checking a job against a site's rules and data, for the operator to read."""

    level: Literal["ok", "warning", "problem"]
    """How serious the result is."""
    text: str
    """What was found, and what to do about it."""
    depends_on_rows: bool = False
    """Whether the remark depends on the values in the rows.

    If so, it must not stop an approval, because the refusal would reveal something about the rows.
    """


class Review:
    """A check of one job against a site's rules and data, before the operator approves it.

    Nothing is agreed to until `pending.approve` is called. If the job names a function that builds
    its model, that function is never run, because it is the coordinator's code.

    Args:
        site: The site file.
        job: The job to check.
        sites: The number of sites, for a job that does not give it. If this is None too, the site
            and the peers under its `[peers]` are counted.
        stages: A function that divides the privacy budget among the plan's noisy sums. Leave it out
            for a single training run.

    Attributes:
        model: The model that the site would train.
        plan: The plan that the site would agree to.
        pending: The approval, to which `check_data` adds the tables if `to_serve` is set.
    """

    def __init__(
        self, site: SiteFile, job: Job, sites: int | None, stages: Stages | None = None
    ) -> None:
        self.site, self.job = site, job
        self.model = job.model
        if job.model.family.is_user_code:
            self.model = site.model or ModelChoice.checked({"kind": "mlp"}, "a stand-in")
        built = self.model.build(job.data, folder=site.folder)
        count = job.federation.count or sites or len(site.peers) + 1
        self.plan = make_plan(job, count, built, stages)
        self._embedder = site.embedder(may_download=True)
        self.pending = PendingApproval(site, self.plan, self.model)

    def check_rules(self, to_serve: bool = False) -> Iterator[Remark]:
        """Yield remarks on whether the site file and the ledger allow the plan. No data is read.

        Args:
            to_serve: Whether to apply the extra rules of `site serve` too.
        """
        site, plan = self.site, self.plan
        for condition in schema_conditions(self.job.data):
            yield Remark("warning", f"the job's epsilon is conditional. {condition}")
        if self.job.model.family.is_user_code and to_serve and not site.model:
            yield Remark("problem", "the job has a custom model; set [model] in the site file")
        elif self.job.model.family.is_user_code:
            text = "the job's custom model is compared with the site's only when a run starts"
            yield Remark("warning", text)
        if to_serve and site.serve.max_rows * plan.data.kept > MAX_KEPT:
            size = f"{site.serve.max_rows:,} rows of {plan.data.kept:,} numbers each"
            yield Remark("problem", f"{size} exceed the limit of {MAX_KEPT:,}; lower max_rows")
        try:
            site.open_key()
            site.require_allowed(plan, site.name)
            model = self._own_model
            if to_serve:
                self._require_serving_peers()
                site.require_servable(model)
            self._embedder.require_ready(plan.data)
            text = f"the site's rules allow trust {plan.trust!r} among {plan.sites} sites"
            yield Remark("ok", text)
        except UserError as error:
            yield Remark("problem", str(error))
        try:
            with closing(site.open_ledger()) as ledger:
                site.limits.require_within(plan, ledger.charged())
                ledger.quote(plan)
            yield Remark("ok", "the ledger has room for a run of this job")
        except UserError as error:
            yield Remark("problem", str(error))

    def deadlines(self) -> Deadlines:
        """Return the fixed time to allow for each round, measured on synthetic rows.

        Call this before `check_data`, so that the records cannot affect the timing, even through
        the amount of memory in use.
        """
        return deadlines_for(self.plan, self._own_model, self.site.serve.max_rows)

    def check_data(self, to_serve: bool = False) -> Iterator[Remark]:
        """Read, inspect and encode the site's tables.

        Args:
            to_serve: Whether the tables are added to `pending`, and so must fit `max_rows`.

        Yields:
            Remarks on each table.
        """
        site = self.site
        yield from self._check_table("training", site.data, to_serve)
        if self.job.federation.held_out and site.held_out:
            yield from self._check_table("held_out", site.held_out, to_serve)
        elif self.job.federation.held_out:
            text = "the job uses held-out test files; this site has none, so adds only noise there"
            yield Remark("warning", text)

    @cached_property
    def _own_model(self) -> Model:
        """The site's own model, which is refused unless it matches the plan."""
        return matching_model(partial(self.site.own_model, default=self.model), self.plan)

    def _require_serving_peers(self) -> None:
        """Raise an error if the keys under `[peers]` show that too many peers use stock SuperNodes.

        A coordinator can read such a peer's key. This check only tells the operator early: `site
        serve` checks each run's actual sites itself.
        """
        site, plan = self.site, self.plan
        terms = site.serving_terms(plan)
        pins = {name: pin for name, pin in terms.pins.items() if name != site.name}
        exposed = [name for name, pin in pins.items() if not pin.serving]
        if not plan.invited:  # Assume the best case, in which every serving peer takes part.
            needed = 0 if site.trust_roster else plan.sites - 1 - (len(pins) - len(exposed))
            exposed = exposed[: max(needed, 0)]
        if objection := terms.objection_to_exposed(exposed):
            raise UserError(f"this site {objection}")

    def _check_table(self, kind: TableKind, path: Path, to_serve: bool) -> Iterator[Remark]:
        """Read, inspect and encode one table, and yield remarks on it."""
        site, schema = self.site, self.site.reading(self.job.data)
        try:
            self._embedder.require_ready(schema)
            source = load_source(site, path, schema)
            parsed, size_problem = self._read(kind, source, to_serve)
        except TooManyRows as error:
            yield Remark("problem", f"{path.name} {error}")
            return
        except UserError as error:
            yield Remark("problem", str(error))
            return
        if size_problem:
            yield Remark("problem", size_problem, depends_on_rows=True)
        if site.header and (doubt := self._header_doubt(source)):
            yield Remark("warning", f"{path.name}: {doubt}", depends_on_rows=True)
        for finding in _findings(parsed):
            level: Literal["problem", "warning"] = "problem" if finding.blocks else "warning"
            yield Remark(
                level, f"{path.name}: {finding.told('in the site file')}", depends_on_rows=True
            )
        records = self.pending.records[kind] if to_serve else parsed.records()
        people = f" of {records.headcount:,} people" if schema.person_column else ""
        text = f"{path.name}: {len(records):,} usable rows{people}"
        if len(records):
            yield Remark("ok", text)
        else:
            outcome = "this site would spend privacy budget, and add only noise from that table"
            yield Remark("warning", f"{text}, so {outcome}", depends_on_rows=True)

    def _read(
        self, kind: TableKind, source: Table, to_serve: bool
    ) -> tuple[ParsedTable, str | None]:
        """Read a table as a site does, and return it with any problem with the file's size.

        For an approval, a file that is too large is read anyway, because one record could be what
        makes it too large. A malformed file is always an error.
        """
        size_problem = None
        try:
            require_within_size_limit(source)
        except TooLarge as error:
            if not to_serve:
                raise
            size_problem = str(error)
        try:
            if to_serve:
                return self.pending.add_table(kind, source), size_problem
            schema = self.site.reading(self.job.data)
            return ParsedTable(self.site.read(source, schema.names), schema, self._embedder), None
        except TooManyRows:
            raise
        except UserError as error:
            advice = self._layout_advice(source)
            text = f"{advice}. With the present settings, {error}" if advice else str(error)
            raise UserError(text) from None

    def _header_doubt(self, source: Table) -> str | None:
        """Return a warning if the site file's column names (`header`) or separator look wrong."""
        site = self.site
        with suppress(UserError), warnings.catch_warnings(action="ignore"):
            found = find_layout(source, site.header, site.encoding, site.header)
            is_laid_out = "header_row" in found.model_fields_set
            if is_laid_out and not found.header and found.header_row >= site.header_row:
                return "it seems to name its own columns; if so, take `header` out of the site file"
            if is_laid_out and found.sheet is None and found.separator != site.separator:
                return f"in the site file, set separator = {quoted(found.separator)}"
        return None

    def _layout_advice(self, source: Table) -> str | None:
        """Return advice if a site setting, such as `separator`, does not fit the data file."""
        site = self.site
        names = list(map(site.own_name, self.job.data.names))
        found = find_layout(source, names, site.encoding, site.header)
        changes = [
            assignment(key, value)
            for key, value in found
            if key in found.model_fields_set and value != getattr(site, key)
        ]
        return f"in the site file, set {' and '.join(changes)}" if changes else None


def _findings(parsed: ParsedTable) -> list[Finding]:
    """Return the problems found in a table's rows, with any exception reported as one more.

    One row could cause the exception, so raising it would let that row stop an approval.
    """
    try:
        return list(dict.fromkeys(inspect(parsed)))
    except Exception as error:
        return [Finding(f"its rows could not be checked: {error!r}", blocks=True)]
