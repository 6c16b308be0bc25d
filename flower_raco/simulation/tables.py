"""Reads and checks a data owner's tables, and turns them into the simulated sites' records."""

from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self, cast

import pandas as pd
import pyarrow as pa

from flower_raco.coordinator.checkpoint import read_checkpoint
from flower_raco.core.base.arrays import Ints, Mask
from flower_raco.core.base.errors import UserError, suggestion, warn_of_data
from flower_raco.core.privacy.plan import MAX_SITES
from flower_raco.core.records.cells import repeated_item
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.records.workbooks import SUFFIXES
from flower_raco.core.site.snapshots import LoadTable
from flower_raco.core.site.summation import TableKind
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE, START
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.repeats import (
    find_identical_tables,
    find_overlapping_datasets,
    find_oversampled_class,
)
from flower_raco.inspection.sources import is_site_file, read_source
from flower_raco.job.job import Job
from flower_raco.report.simulated_split import SimulatedSplit
from flower_raco.run.folder import FINGERPRINT, RunFolder
from flower_raco.simulation.site_tables import SiteTable, as_test_table, as_training_table
from flower_raco.simulation.sites import InMemoryStore, Simulator, site_names
from flower_raco.simulation.splits import Split, parse_split

_RECALL_FLOOR = (
    "To favour a rare class, give each record once, and add a recall floor to the job, such as "
    'the constraint { kind = "recall", bound = 0.8 }'
)


Reader = Callable[[Source, Schema, OwnerEmbedder], ParsedTable]
"""A function that reads and checks one table, as `read_job_columns` does."""


def read_job_columns(source: Source, schema: Schema, embedder: OwnerEmbedder) -> ParsedTable:
    """Return a table with all the columns that a job names, after checking them.

    Args:
        source: A path, a table or a data set.
        schema: The job's schema.
        embedder: Embeds the columns of text or images.
    """
    return read_source(source, schema, schema.names, embedder)


def _require_resumable(simulator: Simulator, names: Sequence[str]) -> None:
    """Refuse to resume a run if its sites differ, or the hashes of its records are missing."""
    folder = _stopped_run(simulator)
    if folder is None:
        return
    manifest, state = read_checkpoint(folder.checkpoint)
    manifest.require_sites(folder.path, names)
    has_rounds_left = state["rota.passed"] < manifest.plan.rounds
    if has_rounds_left and len(list(folder.scratch.glob(f"*{FINGERPRINT}"))) < len(names):
        raise UserError(
            f"{folder.scratch} lacks the fingerprints of the run's records, so a change to them "
            "would go unnoticed; restore that folder, or start a new run in another folder"
        )


@dataclass(frozen=True)
class OwnerTables:
    """A data owner's tables: one for each simulated site, or one to split over several sites.

    Records that are given twice are refused, since they would have twice the influence that the
    privacy guarantee allows for. The exception is a held-out table that is given for several sites:
    only the first of those sites gets it.

    Attributes:
        job: The job, which says how the tables are encoded.
        training: The tables to train on.
        held_out: Test tables for a private evaluation: none, or one for each training table. None
            stands for a site that has no test table.
        split: How to split a single table over the sites.
        embedder: Embeds the columns of text or images.
        predict_with_start: Gives the predictions of the earlier model that training starts from, if
            a constraint needs them.
        read: Reads and checks one table.

    Raises:
        UserError: If the numbers of tables and sites do not fit, a table is given twice, or a site
            file's `name` or `person` does not fit the job.
    """

    job: Job
    training: Sequence[Source]
    held_out: Sequence[Source | None] = ()
    split: Split | None = None
    embedder: OwnerEmbedder = field(default_factory=OwnerEmbedder)
    predict_with_start: Callable[[Encoded], Ints] | None = None
    read: Reader = read_job_columns

    def __post_init__(self) -> None:
        if not self.training:
            raise UserError("give at least one table")
        if len(self.training) > 1 and any(hasattr(source, "dtype") for source in self.training):
            raise UserError("data must be data frames, paths or data sets; join X and y into one")
        if not 1 <= self.count <= MAX_SITES:
            raise UserError(f"there must be between 1 and {MAX_SITES:,} sites, not {self.count:,}")
        if len(self.held_out) not in (0, len(self.training)):
            raise UserError("give one held-out table for each training table, in the same order")
        if (self.job.federation.held_out or self.held_out) and all(
            source is None for source in self.held_out
        ):
            raise UserError(
                "the job has federation.held_out; give --held-out or a site file with `held_out`, "
                "or set it to false"
                if self.job.federation.held_out
                else "none of the site files given as held-out tables has `held_out`"
            )
        if repeats := [self.training[index] for index in _repeats(self.training)]:
            raise UserError(f"{source_name(repeats[0])} is given twice, which weakens its privacy")
        for source in (*self.training, *self.held_out):
            if isinstance(source, SiteTable):
                _require_same_person(source, self.job)
        self._require_usable_names()

    @classmethod
    def of(
        cls,
        job: Job,
        training: Sequence[Source],
        held_out: Sequence[Source],
        split: int | str | None,
        embedder: OwnerEmbedder,
        load_table: LoadTable | None = None,
    ) -> Self:
        """Return the tables that a user gave, with each site file replaced by its table.

        Args:
            job: The job. If it has `federation.held_out` and `held_out` is empty, the site files'
                own test tables are used, as at real sites.
            training: The tables or site files to train on.
            held_out: Test tables or site files: none, or one for each of `training`.
            split: How to split a single table over the sites, in a form of `parse_split`.
            embedder: Embeds the columns of text or images.
            load_table: A Flower app's function that reads the tables of a site file with no loader.

        Raises:
            UserError: If a site file or the split is invalid, or the tables do not fit the job or
                each other.
        """
        tables = [as_training_table(source, load_table) for source in training]

        def own_test_table(table: Source) -> Source | None:
            return table.held_out if isinstance(table, SiteTable) else None

        tests = [
            own_test_table(as_training_table(source, load_table))
            if is_site_file(source)
            else as_test_table(source, tables)
            for source in held_out
        ]
        if job.federation.held_out and not held_out:
            tests = [own_test_table(table) for table in tables]
        if split is None or not tables:
            return cls(job, tables, tests, None, embedder)
        if len(tables) > 1:
            raise UserError("--split needs a single table; with several, each is already a site")
        parsed = parse_split(split, tables[0], tests[0] if tests else None, job.data)
        return cls(job, tables, tests, parsed, embedder)

    @property
    def count(self) -> int:
        """The number of sites."""
        return len(self.training) if self.split is None else self.split.sites

    @property
    def reported_split(self) -> SimulatedSplit | None:
        """What the report must say of how a single table was split, if anything."""
        return self.split.reported if self.split else None

    @property
    def names(self) -> list[str]:
        """The sites' names, in the order of their tables. A site file names its own site."""
        if self.split and self.split.names:
            return list(self.split.names)
        own = {index: table.site.name for index, table in self._site_tables.items()}
        declared = [name for name in self.job.federation.names if name not in own.values()]
        others = (source for index, source in enumerate(self.training) if index not in own)
        files = [Path(source) for source in others if isinstance(source, str | PathLike)]
        chosen = iter(site_names(declared, files, self.count - len(own)))
        return [own[index] if index in own else next(chosen) for index in range(self.count)]

    @property
    def _site_tables(self) -> dict[int, SiteTable]:
        """The tables that come from site files, by their site's index. A split one has no site."""
        whole = self.training if self.count == len(self.training) else ()
        return {index: each for index, each in enumerate(whole) if isinstance(each, SiteTable)}

    def _require_usable_names(self) -> None:
        """Refuse a site file whose name another site has too, or the job does not list."""
        declared, names = self.job.federation.names, self.names
        for table in self._site_tables.values():
            named = f"{table.site_file} has name = {table.site.name!r}"
            if names.count(table.site.name) > 1:
                raise UserError(f"{named}, and so has another site; give each its own name")
            if declared and table.site.name not in declared:
                hint = suggestion(table.site.name, declared)
                raise UserError(f"{named}, which the job's federation.sites lacks; {hint}")

    @property
    def complete_job(self) -> Job:
        """The job, with `federation.held_out` set to whether there are held-out tables."""
        federation = self.job.federation.model_copy(update={"held_out": bool(self.held_out)})
        return self.job.replace(federation=federation)

    def stores(self, simulator: Simulator) -> list[InMemoryStore]:
        """Read, check and encode the tables of all the sites.

        Args:
            simulator: Splits a single table over the sites, and stores hashes of the records so
                that a resumed run can detect changes.

        Returns:
            Each site's records.

        Raises:
            UserError: If a table is invalid, there are no rows, records are repeated, or a stopped
                run began with other records or sites.
        """
        training = self._site_records(self.training, simulator, "training")
        held_out = (
            [self._site_records(self.held_out, simulator, "held_out")] if self.held_out else []
        )
        stores = [InMemoryStore(*tables) for tables in zip(training, *held_out, strict=True)]
        for index in _repeats(self.held_out):
            name = source_name(cast(Source, self.held_out[index]))
            warn_of_data(f"{name} is held out twice; only the first site that has it uses it")
            stores[index] = InMemoryStore(training[index])
        _require_resumable(simulator, self.names)
        for index, (name, store) in enumerate(zip(self.names, stores, strict=True)):
            simulator.require_unchanged(index, name, store)
        return stores

    def store(self, index: int, simulator: Simulator) -> InMemoryStore:
        """Return one site's records. Other sites' tables are read only if the sites share one.

        Args:
            index: The site's position, counting from 0.
            simulator: Splits a single table over the sites, and stores hashes of the records so
                that a resumed run can detect changes.
        """
        if self.split is not None or _repeats(self.held_out):
            return self.stores(simulator)[index]
        own = [tables[index] for tables in (self.training, self.held_out) if tables]
        store = InMemoryStore(*(self._records([table])[0][0] for table in own))
        _require_resumable(simulator, self.names)
        simulator.require_unchanged(index, self.names[index], store)
        return store

    def _site_records(
        self, sources: Sequence[Source | None], simulator: Simulator, use: TableKind
    ) -> list[Records]:
        """Return each site's checked records, from its own table or from the one that is split."""
        records, usable = self._records(sources)
        pa.default_memory_pool().release_unused()  # Arrow would keep the memory of the cells' text.
        if use == "training" and not any(map(len, records)):
            raise UserError(f"{source_name(self.training[0])} has no rows that can be used")
        self._require_no_repeats(sources, records, simulator, use)
        self._warn_of_empty(sources, records, use)
        if self.split is None:
            return records
        if self.job.data.person != SITE:
            return self.split.deal(records[0], usable[0], use, simulator.dealing_stream)
        # The unit of privacy is each site's table, so the rows are dealt first and joined after.
        dealt = self.split.deal(records[0].in_runs_of(1), usable[0], use, simulator.dealing_stream)
        return [own.in_runs_of(len(own)) for own in dealt]

    def _records(self, sources: Sequence[Source | None]) -> tuple[list[Records], list[Mask]]:
        """Return the records of each table, and which of the table's rows they are.

        A site that has no table gets no records. A person who is in several tables gets a weaker
        privacy guarantee, so this warns of them.
        """
        schema, records, usable, people = self.job.data, [], [], set[object]()
        repeats = _repeats(sources)
        for index, source in enumerate(sources):
            given = pd.DataFrame(columns=schema.names) if source is None else source
            parsed = self.read(given, schema, self.embedder)
            own = parsed.records()
            if self.predict_with_start:
                own = own.with_codes(START, self.predict_with_start(own.inputs))
            records.append(own)
            usable.append(parsed.usable)
            if schema.person_column and len(sources) > 1 and index not in repeats:
                here = set(parsed.people) - {None}
                if shared := here & people:
                    warn_of_data(
                        f"{source_name(given)}: {len(shared):,} values of {schema.person!r} are "
                        "at another site too; if they are the same people, they are protected less"
                    )
                people |= here
        return records, usable

    def _warn_of_empty(
        self, sources: Sequence[Source | None], records: Sequence[Records], use: TableKind
    ) -> None:
        """Tell the data owner of each table that has no rows. The report never shows that."""
        outcome = "adds only noise" + (" to the held-out evaluation" if use == "held_out" else "")
        for name, source, own in zip(self.names, sources, records, strict=False):
            site = "each site" if self.split else f"the site {name!r}"
            if source is None:
                warn_of_data(f"{site} has no held-out table, so it {outcome}")
            elif not len(own):
                warn_of_data(f"{source_name(source)} has no rows, so {site} {outcome}")

    def _require_no_repeats(
        self,
        sources: Sequence[Source | None],
        records: Sequence[Records],
        simulator: Simulator,
        use: TableKind,
    ) -> None:
        """Refuse duplicated records, which would get a weaker privacy guarantee than reported.

        A resumed run has already been charged its privacy cost, so it only gets a warning.
        """
        named_again = _repeats(sources)
        pairs = enumerate(zip(sources, records, strict=True))
        tables = {
            index: (source, own)
            for index, (source, own) in pairs
            if source is not None and index not in named_again
        }
        repeat = self._first_repeat(tables, use)
        if repeat and _stopped_run(simulator):
            warn_of_data(f"repeated records are protected less than the report says: {repeat}")
        elif repeat:
            raise UserError(repeat)

    def _first_repeat(
        self, tables: dict[int, tuple[Source, Records]], use: TableKind
    ) -> str | None:
        """Return a message about the first duplicated records, or None if there are none.

        `tables` maps each site's index to its data source and its encoded records.
        """
        schema, kind = self.job.data, "training" if use == "training" else "held-out"
        names = [repr(self.names[index]) for index in tables]
        sources, records = zip(*tables.values(), strict=True)
        loaded = [each.loaded if isinstance(each, SiteTable) else each for each in sources]
        # With `person`, repeats are allowed: a person's rows at a site weigh 1 in total.
        for at in () if schema.person else range(len(sources)):
            repeat = repeated_item(loaded[at]) or find_oversampled_class(
                sources[at], records[at], schema
            )
            if repeat:
                site = f" of site {names[at]}" if len(tables) > 1 else ""
                return f"in the {kind} data{site}, {repeat}. {_RECALL_FLOOR}"
        pair = find_identical_tables(sources, records, schema) or find_overlapping_datasets(
            loaded, schema
        )
        if pair is None:
            return None
        advice = "give each record to one site"
        if use == "held_out":
            advice += ", or give these sites the very same file or object, which then counts once"
        return (
            f"the sites {names[pair[0]]} and {names[pair[1]]} have the same {kind} records, which "
            f"would count twice, and so be protected less than the report says; {advice}"
        )


def _stopped_run(simulator: Simulator) -> RunFolder | None:
    """Return the folder of the simulator's run if it has a checkpoint, and otherwise None."""
    folder = RunFolder(simulator.folder.parent) if simulator.folder else None
    return folder if folder and folder.checkpoint.exists() else None


def _require_same_person(table: SiteTable, job: Job) -> None:
    """Refuse a job that would not protect the people whom a site file identifies."""
    site, person = table.site, job.data.person
    if site.person and site.person != (person and site.own_name(person)):
        raise UserError(
            f"{table.site_file} says that the column {site.person!r} identifies a person; set "
            "`person` under [data] in the job to the job's name for that column"
        )


def _repeats(sources: Sequence[Source | None]) -> list[int]:
    """Return the indices of the sources that repeat an earlier file or non-empty object."""
    seen = list(map(_identity, sources))
    is_empty = [each is None or (isinstance(each, Sized) and not len(each)) for each in sources]
    return [i for i, each in enumerate(seen) if each in seen[:i] and not is_empty[i]]


def _identity(source: Source | None) -> Hashable:
    """Return a value that two sources share only if they are certainly the same table.

    Sites may take different sheets of one workbook, or different rows of one database. Whether
    those hold the same records shows only after they have been read.
    """
    if not isinstance(source, str | PathLike):
        return id(source)
    path = Path(source).resolve()
    if isinstance(source, SiteTable) and source.site.loader:
        return path, source.site.loader, source.site.folder.resolve()
    if isinstance(source, SiteTable) and source.site.sheet and path.suffix.lower() in SUFFIXES:
        return path, source.site.sheet
    return path
