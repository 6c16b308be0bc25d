"""The one round of `synthesize`."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from flower_raco.analysis import saved
from flower_raco.budget import release
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Plan, Release, Role, Stage
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.spec.columns import Column, NumberColumn
from flower_raco.core.spec.parsing import example_cells
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands
from flower_raco.job.job import Job
from flower_raco.options import MAX_ROWS
from flower_raco.queries.base import Query
from flower_raco.queries.columns import LEAST_NOISE, counted, readable, with_columns
from flower_raco.queries.synthesize.components import Components, ReleasedMoments
from flower_raco.queries.synthesize.support import Support
from flower_raco.queries.synthesize.synthesis import Synthesis
from flower_raco.report.report import QueryReport

if TYPE_CHECKING:
    from flower_raco.queries.synthesize.mixture import Mixture

_SHARES = {"sizes": 0.01, "counts": 0.03, "singles": 0.26, "pairs": 0.7}
"""The parts' shares of the budget. The counts only say which numbers are whole, or ever empty."""
_MUCH_NOISE = 0.0035
"""The noise in a moment, as a share of the people, past which rehearsals flattered by 0.02."""
_SLIVER, _JUDGED_ROWS = 0.1, 10_000
"""The polynomials cannot tell apart cells that lie within this share of a range."""


class Synthesize(Query):
    """Release moments privately, and write a synthetic table that has them, to rehearse on."""

    sums: dict[str, Floats] = saved("sums")

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        super().__init__(plan, sites)
        self.sums = {name: np.zeros(plan.shape(name)) for name in _SHARES}

    @classmethod
    def asked(cls, job: Job) -> Job:
        _require_writable(job.data)
        return super().asked(job.replace(**with_columns(job, finest(job.data), constraints=())))

    @classmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        shares = _SHARES | ({} if len(job.data.columns) > 1 else {"pairs": 0})
        shares = {name: share / sum(shares.values()) for name, share in shares.items()}
        return [Stage(releases=(release(Role.PRELIMINARY, shares, budget),))]

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        self.sums |= sums

    def table(self, rows: int | None = None) -> pd.DataFrame:
        """So many synthetic rows, with the columns that the sites were asked about."""
        schema, random = self.plan.data, np.random.default_rng(0)
        rows = rows or int(np.clip(self._moments.sizes.sum().round(), 1, MAX_ROWS))
        labels, points = self._mixture.draw(rows, random)
        each = zip(schema.sources.values(), self._supports, points, strict=True)
        cells = {source: support.cells(own, random) for source, support, own in each}
        cells.setdefault(schema.label, np.array(example_cells(schema.classes), object)[labels])
        if schema.person:
            cells[schema.person] = np.char.add("synthetic-", np.arange(1, rows + 1).astype(str))
        return pd.DataFrame(cells).convert_dtypes()

    def people(self) -> float:
        return float(self._moments.sizes.sum())

    def answer(self, job: Job, report: QueryReport, rows: int | None = None) -> Synthesis:
        schema, table = self.plan.data, self.table(rows)
        features = [name for name in schema.columns if name in job.data.features]
        found = Components.of(self._moments, features or schema.columns, job.data.indicators)
        return Synthesis(
            table.reindex(columns=[*job.data.names[1:], schema.label]),
            report,
            found.table,
            found.covariance,
            found.covariance_noise,
            [*self._warnings(table), *_not_copied(job.data, schema)],
            schema,
            self._mixture.misfit,
        )

    def _warnings(self, table: pd.DataFrame) -> Iterator[str]:
        moments, schema = self._moments, self.plan.data
        noise = max(moments.pair_sigma, moments.single_sigma) * (len(moments.sizes) / 2) ** 0.5
        if noise > _MUCH_NOISE * moments.sizes.sum():
            yield (
                "The records are few for so many columns and classes at this epsilon. Some of the "
                "table's patterns are noise, so a rehearsal on it is likely to flatter."
            )
        if cramped := list(_cramped(table, schema)):
            yield (
                f"The cells of {listing(map(repr, cramped))} fill a sliver of their bounds, and "
                "are poorly copied. `describe` finds tight bounds."
            )

    @cached_property
    def _mixture(self) -> "Mixture":
        from flower_raco.queries.synthesize.mixture import fitted  # It imports torch.

        return fitted(self._moments, self._supports)

    @cached_property
    def _supports(self) -> list[Support]:
        schema, singles = self.plan.data, self._moments.by_column
        counts = counted(schema, self.sums["counts"], self._sigma("counts"))
        return [Support(own, counts[name], singles[name]) for name, own in schema.columns.items()]

    @cached_property
    def _moments(self) -> ReleasedMoments:
        schema = self.plan.data
        labels = slice(1 if schema.label in schema.sources.values() else None)
        names = "sizes", "singles", "pairs"
        sizes, singles, pairs = (self.sums[name][labels] for name in names)
        return ReleasedMoments(
            schema, sizes.clip(min=LEAST_NOISE), singles, pairs, *map(self._sigma, names)
        )

    def _sigma(self, statistic: str) -> float:
        only = self.plan.release_in(1)
        sigma = self.plan.sigma(only, statistic) if statistic in self.plan.spans(only) else 0
        return max(sigma, LEAST_NOISE)


def _require_writable(schema: Schema) -> None:
    for title, count in Counter(" ".join(name.split()) for name in schema.names).items():
        if count > 1:
            raise UserError(f"{count} columns are named {title!r} but for spacing; rename one")
    columns = (column.categories for column in schema.columns.values())
    for word in chain(schema.names, *map(example_cells, (schema.classes, *columns))):
        try:
            str(word).encode(schema.encoding)
        except UnicodeError:
            raise UserError(
                f"synthetic.csv cannot hold {word!r} in the job's encoding, {schema.encoding}; "
                'save the files as UTF-8, and set encoding = "utf-8"'
            ) from None


def _not_copied(given: Schema, asked: Schema) -> Iterator[str]:
    """Warnings on the job's entries that the sites were not asked about."""
    copied = {source: name for name, source in asked.sources.items()}
    for name, column in given.columns.items():
        if name in asked.columns:
            continue
        if (other := copied.get(column.reads(name))) is None:
            yield f"Text and images are not copied, so {column.reads(name)!r} is left empty."
            continue
        own, bands = asked.columns[other], column.categories
        if not (isinstance(own, NumberColumn) and isinstance(bands, Bands)):
            yield f"{name!r} is not copied on its own, and follows only from {other!r}."
        elif not all(own.ends[0] < cut <= own.ends[1] for cut in bands.starts[1:]):
            yield f"A band of {name!r} lies beyond the bounds of {other!r}, and has no rows."
        if column.feature:
            yield f"The components and the covariance leave out {name!r}."


def _cramped(table: pd.DataFrame, schema: Schema) -> Iterator[str]:
    """The numbers of which nearly all the cells lie in a sliver of the range."""
    parsed = Parsed(table.head(_JUDGED_ROWS), schema)
    for name, column in schema.columns.items():
        if isinstance(column, NumberColumn) and np.isfinite(values := parsed.column(name)).any():
            ends = np.nanquantile(values, [0.015, 0.985])
            if np.ptp(column.features_of(ends)) < 2 * _SLIVER:
                yield column.reads(name)


def finest(schema: Schema) -> dict[str, Column]:
    """One entry for each of the table's columns: a number, or else that with most categories."""
    entries = readable(schema)
    ranked = sorted(entries, key=lambda n: (isinstance(entries[n], NumberColumn), entries[n].width))
    chosen = {entries[name].reads(name): name for name in ranked}.values()
    return {name: column for name, column in entries.items() if name in chosen}
