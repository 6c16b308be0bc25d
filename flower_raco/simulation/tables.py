"""Reads and checks a data owner's tables, and turns them into the simulated sites' records."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from flower_raco.coordinator.checkpoint import read_checkpoint
from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.errors import UserError, warn_of_data
from flower_raco.core.privacy.plan import MAX_SITES
from flower_raco.core.records.cells import repeated_item
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.site.summation import TableKind
from flower_raco.core.spec.strata import START
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.repeats import find_identical_tables, find_overlapping_datasets
from flower_raco.job.job import Job
from flower_raco.run.folder import FINGERPRINT, RunFolder
from flower_raco.simulation.sites import InMemoryStore, Simulator, site_names


def _require_resumable(folder: RunFolder, names: Sequence[str]) -> None:
    """Refuse to resume a run if its sites differ, or the hashes of its records are missing."""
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
        held_out: Test tables for a private evaluation: none, or one for each training table.
        split: The number of sites to split a single table over.
        embedder: Embeds the columns of text or images.
        predict_with_start: Gives the predictions of the earlier model that training starts from, if
            a constraint needs them.

    Raises:
        UserError: If the numbers of tables and sites do not fit, or a table is given twice.
    """

    job: Job
    training: Sequence[Source]
    held_out: Sequence[Source] = ()
    split: int | None = None
    embedder: OwnerEmbedder = field(default_factory=OwnerEmbedder)
    predict_with_start: Callable[[Encoded], Ints] | None = None

    def __post_init__(self) -> None:
        if not self.training:
            raise UserError("give at least one table to train on")
        if len(self.training) > 1 and any(hasattr(source, "dtype") for source in self.training):
            raise UserError("data must be data frames, paths or data sets; join X and y into one")
        if self.split is not None and len(self.training) > 1:
            raise UserError("--split needs a single table; with several, each is already a site")
        if not 1 <= self.count <= MAX_SITES:
            raise UserError(f"there must be between 1 and {MAX_SITES:,} sites, not {self.count:,}")
        if len(self.held_out) not in (0, len(self.training)):
            raise UserError("give one held-out table for each training table, in the same order")
        if self.job.federation.held_out and not self.held_out:
            raise UserError("the job has federation.held_out; give --held-out, or set it to false")
        if repeats := [self.training[index] for index in _repeats(self.training)]:
            raise UserError(f"{source_name(repeats[0])} is given twice, which weakens its privacy")

    @property
    def count(self) -> int:
        """The number of sites."""
        return len(self.training) if self.split is None else self.split

    @property
    def names(self) -> list[str]:
        """The sites' names, in the order of their tables."""
        files = [Path(s) for s in self.training if isinstance(s, str | PathLike)]
        return site_names(self.job.federation.names, files, self.count)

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
        training = self._records(self.training, simulator, "training")
        if not any(map(len, training)):
            raise UserError(f"{source_name(self.training[0])} has no rows to train on")
        held_out = [self._records(self.held_out, simulator, "held_out")] if self.held_out else []
        self._require_no_repeats(self.training, training, simulator, "training")
        for records in held_out:
            self._require_no_repeats(self.held_out, records, simulator, "held_out")
        stores = [InMemoryStore(*tables) for tables in zip(training, *held_out, strict=True)]
        for index in _repeats(self.held_out):
            name = source_name(self.held_out[index])
            warn_of_data(f"{name} is held out twice; only the first site that has it uses it")
            stores[index] = InMemoryStore(training[index])
        if stopped := _stopped_run(simulator):
            _require_resumable(stopped, self.names)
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
        store = InMemoryStore(*(self._records([table], simulator, "training")[0] for table in own))
        simulator.require_unchanged(index, self.names[index], store)
        return store

    def _records(
        self, sources: Sequence[Source], simulator: Simulator, use: TableKind
    ) -> list[Records]:
        """Return each site's records, from its own table or from the one table that is split.

        A person who is in several tables gets a weaker privacy guarantee, so this warns of them.
        """
        schema, records, people = self.job.data, [], set[object]()
        repeats = _repeats(sources)
        for index, source in enumerate(sources):
            parsed = read_checked(source, schema, embedder=self.embedder)
            own = parsed.records()
            if self.predict_with_start:
                own = own.with_codes(START, self.predict_with_start(own.inputs))
            records.append(own)
            if schema.person and len(sources) > 1 and index not in repeats:
                here = set(parsed.people) - {None}
                if shared := here & people:
                    warn_of_data(
                        f"{source_name(source)}: {len(shared):,} values of {schema.person!r} are "
                        "at another site too; if they are the same people, they are protected less"
                    )
                people |= here
        return simulator.split_at_random(records[0], self.split, use) if self.split else records

    def _require_no_repeats(
        self,
        sources: Sequence[Source],
        records: Sequence[Records],
        simulator: Simulator,
        use: TableKind,
    ) -> None:
        """Refuse duplicated records, which would get a weaker privacy guarantee than reported.

        A resumed run has already been charged its privacy cost, so it only gets a warning.
        """
        named_again = _repeats(sources)
        pairs = enumerate(zip(sources, records, strict=False))  # `split` makes `records` longer.
        repeat = self._first_repeat({i: pair for i, pair in pairs if i not in named_again}, use)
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
        for name, source in zip(names, sources, strict=True):
            # With `person`, repeats are allowed: a person's rows at a site weigh 1 in total.
            repeat = None if schema.person else repeated_item(source)
            if repeat:
                site = f" of site {name}" if len(tables) > 1 else ""
                return f"in the {kind} data{site}, {repeat}"
        pair = find_identical_tables(sources, records, schema) or find_overlapping_datasets(
            sources, schema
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


def _repeats(sources: Sequence[Source]) -> list[int]:
    """Return the indices of the sources that repeat an earlier file or non-empty object."""
    seen = [Path(s).resolve() if isinstance(s, str | PathLike) else id(s) for s in sources]
    is_empty = [isinstance(source, Sized) and not len(source) for source in sources]
    return [i for i, each in enumerate(seen) if each in seen[:i] and not is_empty[i]]
