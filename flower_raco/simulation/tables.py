"""What a data holder verifies before simulated sites go on with a stopped run."""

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
from flower_raco.core.site.summation import Kind
from flower_raco.core.spec.strata import START
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.repeats import identical, overlapping
from flower_raco.job.job import Job
from flower_raco.run.folder import FINGERPRINT, RunFolder
from flower_raco.simulation.sites import InMemory, Simulator, site_names


def require_resumable(folder: RunFolder, names: Sequence[str]) -> None:
    """Refuse to resume with other sites, or without the records' fingerprints.

    Args:
        folder: The run's folder. If it has no checkpoint, nothing is refused.
        names: The names of the simulated sites.
    """
    if not folder.checkpoint.exists():
        return
    manifest, state = read_checkpoint(folder.checkpoint)
    manifest.require_sites(folder.path, names)
    has_rounds_left = state["rota.passed"] < manifest.plan.rounds
    if has_rounds_left and len(list(folder.scratch.glob(f"*{FINGERPRINT}"))) < len(names):
        raise UserError(
            f"{folder.scratch} lacks the fingerprints of the run's records, so a change to them "
            "could not be seen; restore that folder, or start a new run in another"
        )


@dataclass(frozen=True)
class OwnerTables:
    """One table for each site, or one table to `split` among so many sites.

    Records that are given twice are refused, since they would count twice and be charged once. Only
    a held-out table may be named by several sites, and it serves the first of them.
    """

    job: Job
    training: Sequence[Source]
    held_out: Sequence[Source] = ()
    split: int | None = None
    embedder: OwnerEmbedder = field(default_factory=OwnerEmbedder)
    earlier: Callable[[Encoded], Ints] | None = None
    """What the run that the training starts from predicts, where a constraint needs that."""

    def __post_init__(self) -> None:
        if not self.training:
            raise UserError("give at least one table to train on")
        if len(self.training) > 1 and any(hasattr(source, "dtype") for source in self.training):
            raise UserError("data must be data frames, paths or data sets; join X and y into one")
        if self.split is not None and len(self.training) > 1:
            raise UserError("--split deals out one table; several tables are sites already")
        if not 1 <= self.count <= MAX_SITES:
            raise UserError(f"there must be between 1 and {MAX_SITES:,} sites, not {self.count:,}")
        if len(self.held_out) not in (0, len(self.training)):
            raise UserError("give one held-out table for each training table, in the same order")
        if self.job.federation.held_out and not self.held_out:
            raise UserError("the job has federation.held_out; give --held-out, or set it to false")
        if repeats := [self.training[at] for at in _repeats(self.training)]:
            raise UserError(f"{source_name(repeats[0])} is given twice, and would be charged once")

    @property
    def count(self) -> int:
        return len(self.training) if self.split is None else self.split

    @property
    def names(self) -> list[str]:
        files = [Path(s) for s in self.training if isinstance(s, str | PathLike)]
        return site_names(self.job.federation.names, files, self.count)

    @property
    def complete_job(self) -> Job:
        """The job, with the held-out check that held-out tables ask for."""
        federation = self.job.federation.model_copy(update={"held_out": bool(self.held_out)})
        return self.job.replace(federation=federation)

    def stores(self, simulator: Simulator) -> list[InMemory]:
        """Each site's records, which must be those that it had when the training began."""
        training = self._records(self.training, simulator, "training")
        if not any(map(len, training)):
            raise UserError(f"{source_name(self.training[0])} has no rows to train on")
        held_out = [self._records(self.held_out, simulator, "held_out")] if self.held_out else []
        self._require_no_repeats(self.training, training, simulator, "training")
        for records in held_out:
            self._require_no_repeats(self.held_out, records, simulator, "held_out")
        stores = [InMemory(*tables) for tables in zip(training, *held_out, strict=True)]
        for at in _repeats(self.held_out):
            warn_of_data(
                f"{source_name(self.held_out[at])} is held out twice, and counts only once"
            )
            stores[at] = InMemory(training[at])
        if simulator.folder:
            require_resumable(RunFolder(simulator.folder.parent), self.names)
        for index, (name, store) in enumerate(zip(self.names, stores, strict=True)):
            simulator.require_unchanged(index, name, store)
        return stores

    def store(self, index: int, simulator: Simulator) -> InMemory:
        """One site's records, without reading the other sites' tables unless they share one."""
        if self.split is not None or _repeats(self.held_out):
            return self.stores(simulator)[index]
        own = [tables[index] for tables in (self.training, self.held_out) if tables]
        store = InMemory(*(self._records([table], simulator, "training")[0] for table in own))
        simulator.require_unchanged(index, self.names[index], store)
        return store

    def _records(self, sources: Sequence[Source], simulator: Simulator, use: Kind) -> list[Records]:
        """Each site's records, from its own table or dealt out from the one table under `split`.

        `Simulator.deal` places each person independently, so that none displaces another. A person
        who is in several tables is protected less, of which the holder is warned.
        """
        schema, records, people = self.job.data, [], set[object]()
        repeats = _repeats(sources)
        for at, source in enumerate(sources):
            parsed = read_checked(source, schema, embedder=self.embedder)
            own = parsed.records()
            records.append(own.with_codes(START, self.earlier(own.inputs)) if self.earlier else own)
            if schema.person and len(sources) > 1 and at not in repeats:
                here = set(parsed.people) - {None}
                if shared := here & people:
                    warn_of_data(
                        f"{source_name(source)}: {len(shared):,} values of {schema.person!r} are at "
                        "another site too; if they are the same people, they are protected less"
                    )
                people |= here
        return records if self.split is None else simulator.deal(records[0], self.split, use)

    def _require_no_repeats(
        self, sources: Sequence[Source], records: Sequence[Records], simulator: Simulator, use: Kind
    ) -> None:
        """Refuse a record that would count twice. A resumed run is paid for, and is only warned."""
        named_again = _repeats(sources)
        places = [at for at in range(len(sources)) if at not in named_again]
        repeat = self._first_repeat({at: (sources[at], records[at]) for at in places}, use)
        if repeat and _has_begun(simulator):
            warn_of_data(f"such records are protected less than the report says: {repeat}")
        elif repeat:
            raise UserError(repeat)

    def _first_repeat(self, tables: dict[int, tuple[Source, Records]], use: Kind) -> str | None:
        """Say what is repeated among these sites' tables, if anything is."""
        schema, kind = self.job.data, "training" if use == "training" else "held-out"
        names = [repr(self.names[at]) for at in tables]
        sources, records = zip(*tables.values(), strict=True)
        for name, source in zip(names, sources, strict=True):
            # With `person`, a person's rows at a site weigh 1 together, however many there are.
            repeat = None if schema.person else repeated_item(source)
            if repeat:
                site = f" of site {name}" if len(tables) > 1 else ""
                return f"in the {kind} data{site}, {repeat}"
        pair = identical(sources, records, schema) or overlapping(sources, schema)
        if pair is None:
            return None
        advice = "give each record to one site"
        if use == "held_out":
            advice += ", or give these sites the very same file or object, which then counts once"
        return (
            f"the sites {names[pair[0]]} and {names[pair[1]]} have the same {kind} records, which "
            f"would count twice and be charged once; {advice}"
        )


def _has_begun(simulator: Simulator) -> bool:
    return simulator.folder is not None and RunFolder(simulator.folder.parent).checkpoint.exists()


def _repeats(sources: Sequence[Source]) -> list[int]:
    """The places of the files and objects that stand earlier in the list too, unless empty."""
    seen = [Path(s).resolve() if isinstance(s, str | PathLike) else id(s) for s in sources]
    is_empty = [isinstance(source, Sized) and not len(source) for source in sources]
    return [at for at, each in enumerate(seen) if each in seen[:at] and not is_empty[at]]
