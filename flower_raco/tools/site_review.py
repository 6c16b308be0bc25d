"""Trying a job against a site's rules and its data, in full detail, for the operator alone."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd
import tomlkit

from flower_raco.budget import Stages
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.records.archives import TooLarge
from flower_raco.core.records.cells import ITEMS
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.records.reading import READ_FROM, Table
from flower_raco.core.records.records import Records
from flower_raco.core.site.approvals import Approval, Approvals, Grant
from flower_raco.core.site.deadlines import Deadlines, deadlines_for
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.snapshots import loaded
from flower_raco.core.site.summation import Kind, matching_model
from flower_raco.inspection.checks import MAX_KEPT, inspect
from flower_raco.inspection.findings import Finding
from flower_raco.inspection.reading import find_layout, read_owners_columns
from flower_raco.inspection.size_limits import require_within_size_limit
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.report.guarantee import DRAFTED
from flower_raco.tools.site_setup import quoted


@dataclass(frozen=True)
class Remark:
    level: Literal["ok", "warning", "problem"]
    text: str
    is_of_rows: bool = False
    """Whether the remark depends on what the rows hold. If so, it must not decide an approval."""


class Review:
    """One job, tried against one site's rules and data before its operator approves it.

    Nothing is agreed to before `approve`. A job's own factory is never run: it is not the site's.
    """

    def __init__(
        self, site: SiteFile, job: Job, sites: int | None, stages: Stages | None = None
    ) -> None:
        """Make the job's plan.

        `sites` is for a job that gives no count, and `stages` for all but a single training.
        """
        self.site, self.job = site, job
        self.model = job.model
        if job.model.family.is_user_code:
            self.model = site.model or ModelChoice.checked({"kind": "mlp"}, "a stand-in")
        built = self.model.build(job.data, folder=site.folder)
        count = job.federation.count or sites or len(site.peers) + 1
        self.plan = make_plan(job, count, built, stages)
        self._embedder = site.embedder(may_download=True)
        self._records: dict[Kind, Records] = {}

    def of_rules(self, to_serve: bool = False) -> Iterator[Remark]:
        """Whether the site file and the ledger allow the plan. No data is read."""
        site, plan = self.site, self.plan
        if self.job.data.drafted:
            yield Remark("warning", f"the job's epsilon is conditional. {DRAFTED}")
        if self.job.model.family.is_user_code and to_serve and not site.model:
            yield Remark("problem", "the job has a model of its own; name your copy under [model]")
        elif self.job.model.family.is_user_code:
            text = "the job has a model of its own, which only enrolment can compare"
            yield Remark("warning", text)
        if to_serve and site.serve.max_rows * plan.data.kept > MAX_KEPT:
            size = f"max_rows of {plan.data.kept:,} numbers"
            yield Remark("problem", f"{size} are past the limit of {MAX_KEPT:,} numbers")
        try:
            site.open_key()
            site.require_allowed(plan, site.name)
            model = matching_model(partial(site.own_model, of_app=self.model), plan)
            if to_serve:
                site.require_serving_peers(plan, site.name)
                site.require_servable(model)
            self._embedder.require_ready(plan.data)
            text = f"the site's rules allow trust {plan.trust!r} among {plan.sites} sites"
            yield Remark("ok", text)
        except UserError as error:
            yield Remark("problem", str(error))
        try:
            with closing(site.open_ledger()) as ledger:
                site.require_small(plan, ledger.charged())
                ledger.quote(plan)
            yield Remark("ok", "the ledger has room for a run of this job")
        except UserError as error:
            yield Remark("problem", str(error))

    def deadlines(self) -> Deadlines:
        """Fix the plan's deadlines, by timing made-up rows.

        Call this before `of_data`, so that not even the memory in use depends on the records.
        """
        model = matching_model(partial(self.site.own_model, of_app=self.model), self.plan)
        return deadlines_for(self.plan, model, self.site.serve.max_rows)

    def of_data(self, to_serve: bool = False) -> Iterator[Remark]:
        """Read and encode the site's tables."""
        site = self.site
        yield from self._of_table("training", site.data, to_serve)
        if self.job.federation.held_out and site.held_out:
            yield from self._of_table("held_out", site.held_out, to_serve)
        elif self.job.federation.held_out:
            text = "the job has a held-out check, to which this site adds only noise"
            yield Remark("warning", text)

    def approve(self, title: str, runs: int, deadlines: Deadlines) -> Approval:
        """Store the plan with the records that `of_data` has read."""
        snapshots = dict(self._records)
        if self.job.federation.held_out:
            snapshots.setdefault("held_out", snapshots["training"].nobody())
        grant = Grant(
            title=title,
            plan=self.plan,
            model=self.model,
            runs=runs,
            deadlines=deadlines,
            encoders_vetted=True,
        )
        return Approvals(self.site.serve.approvals).add(grant, snapshots)

    def _of_table(self, kind: Kind, path: Path, to_serve: bool) -> Iterator[Remark]:
        site, schema = self.site, self.site.reading(self.job.data)
        try:
            self._embedder.require_ready(schema)
            source = loaded(site, path, schema)
            table, flaw = self._read(source, to_serve)
        except UserError as error:
            yield Remark("problem", str(error))
            return
        if flaw:
            yield Remark("problem", flaw, is_of_rows=True)
        if site.header and (doubt := self._doubt_of_header(source)):
            yield Remark("warning", f"{path.name}: {doubt}", is_of_rows=True)
        # Which of a data set's items load depends on the job, so those that do not count too.
        rows = max(len(table), table.attrs.get(ITEMS, 0))
        if to_serve and rows > site.serve.max_rows:
            advice = "set max_rows under [serve] to a round number well above that"
            yield Remark("problem", f"{path.name} has {rows:,} rows; {advice}")
            return
        parsed = Parsed(table, schema, self._embedder)
        for finding in _findings(parsed):
            level: Literal["problem", "warning"] = "problem" if finding.blocks else "warning"
            yield Remark(level, f"{path.name}: {finding.told('in the site file')}", is_of_rows=True)
        records = self._records[kind] = parsed.records()
        people = f" of {records.headcount:,} people" if schema.person else ""
        text = f"{path.name}: {len(records):,} usable rows{people}"
        yield Remark("ok" if len(records) else "warning", text)

    def _read(self, source: Table, to_serve: bool) -> tuple[pd.DataFrame, str | None]:
        """The table as any site reads it, and what is wrong with its size, if anything.

        A file that is too large is read all the same when approving, since one record can make it
        so. A malformed file is always an error.
        """
        flaw = None
        try:
            require_within_size_limit(source)
        except TooLarge as error:
            if not to_serve:
                raise
            flaw = str(error)
        try:
            return self.site.read(source, self.job.data.names), flaw
        except UserError as error:
            proposal = self._proposal(source)
            text = f"{proposal}. Without that, {error}" if proposal else str(error)
            raise UserError(text) from None

    def _doubt_of_header(self, source: Table) -> str | None:
        """Why the site file's `header` may not suit the table, which is read by it all the same."""
        site = self.site
        with suppress(UserError), warnings.catch_warnings(action="ignore"):
            found = find_layout(source, site.header, site.encoding, site.header)
            is_laid_out = "header_row" in found.model_fields_set
            if is_laid_out and not found.header and found.header_row >= site.header_row:
                return "it seems to name its own columns; if so, take `header` out of the site file"
            if is_laid_out and found.sheet is None and found.separator != site.separator:
                return f"in the site file, set separator = {quoted(found.separator)}"
        return None

    def _proposal(self, source: Table) -> str | None:
        """What to change in the site file, if the table is laid out otherwise than that says."""
        site = self.site
        names = list(map(site.own_name, self.job.data.names))
        found = find_layout(source, names, site.encoding, site.header)
        changes = [
            f"{key} = {tomlkit.item(value).as_string()}"
            for key, value in found
            if key in found.model_fields_set and value != getattr(site, key)
        ]
        return f"in the site file, set {' and '.join(changes)}" if changes else None


def _findings(parsed: Parsed) -> list[Finding]:
    """What inspection finds. If that fails, a row may be the cause, so it must stop nothing."""
    try:
        return list(dict.fromkeys(inspect(parsed)))
    except Exception as error:
        return [Finding(f"its rows could not be checked: {error!r}", blocks=True)]


def read_site_table(site: SiteFile, path: Path, names: Sequence[str]) -> pd.DataFrame:
    """Read a table for a site's operator, in the layout and the spellings that the site file gives.

    Args:
        site: The site file.
        path: The table's file.
        names: The columns, under the job's names.

    Returns:
        The table under the job's names and spellings.

    Raises:
        UserError: If the file is malformed, lacks a column, or is past a limit on size.
    """
    table = site.translated(read_owners_columns(path, [*map(site.own_name, names)], site), names)
    table.attrs[READ_FROM] = str(path)
    return table
