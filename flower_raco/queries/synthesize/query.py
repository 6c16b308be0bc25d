"""The single round of `synthesize`, and the synthetic table that is made from its sums."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from flower_raco.analysis import Sums, saved
from flower_raco.budget import release
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.privacy.plan import Plan, Release, Role, Stage
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec.columns import Column, ListColumn, NumberColumn
from flower_raco.core.spec.parsing import Matcher, example_cells
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands, MergedCategories
from flower_raco.job.job import Job
from flower_raco.options import MAX_ROWS
from flower_raco.queries.base import Query
from flower_raco.queries.columns import MIN_NOISE, counts_by_column, readable_columns, with_columns
from flower_raco.queries.synthesize.components import ReleasedMoments, principal_components
from flower_raco.queries.synthesize.synthesis import Synthesis
from flower_raco.report.report import QueryReport

_SHARES = {"sizes": 0.01, "counts": 0.03, "singles": 0.26, "pairs": 0.7}
"""Each statistic's share of the privacy budget. "counts" only detects integer or empty cells."""
_MUCH_NOISE = 0.0035
"""Warn if a moment's noise exceeds this share of the number of people.

Beyond it, models scored 0.02 better on the synthetic table than on real data.
"""
_NARROW, _CHECKED_ROWS = 0.1, 10_000
"""Warn if nearly all of a column's first `_CHECKED_ROWS` values lie in `_NARROW` of its range.

The polynomials of the moments cannot tell such values apart.
"""


class Synthesize(Query):
    """The query that releases a table's moments, and fits a synthetic table to them.

    Args:
        plan: The privacy plan that was made from `stages`.
        sites: The names of the sites that take part.
    """

    sums: dict[str, Floats] = saved("sums")
    """Each statistic's noisy sum over all the sites, by the statistic's name."""

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        super().__init__(plan, sites)
        self.sums = {name: np.zeros(plan.shape(name)) for name in _SHARES}

    @classmethod
    def asked(cls, job: Job) -> Job:
        _require_writable(job.data)
        return super().asked(with_columns(job, _finest_entries(job.data), constraints=()))

    @classmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        shares = _SHARES | ({} if len(job.data.columns) > 1 else {"pairs": 0})
        shares = {name: share / sum(shares.values()) for name, share in shares.items()}
        return [Stage(releases=(release(Role.PRELIMINARY, shares, budget),))]

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        self.sums |= sums

    def table(self) -> pd.DataFrame:
        return self._draw_table(None)[0]

    def people(self) -> float:
        return float(self._moments.sums["sizes"].sum())

    def answer(self, job: Job, report: QueryReport, rows: int | None = None) -> Synthesis:
        """Return the synthetic table, with `rows` rows or about as many as there are people."""
        schema, (table, misfit) = self.plan.data, self._draw_table(rows)
        features = [name for name in schema.columns if name in job.data.features]
        found = principal_components(self._moments, features or schema.columns, job.data.indicators)
        warnings = [*self._warnings(table), *_not_copied(job.data, schema)]
        in_order = table.reindex(columns=[*job.data.names[1:], schema.label])
        return Synthesis(in_order, report, *found, warnings, schema, misfit)

    def _draw_table(self, rows: int | None) -> tuple[pd.DataFrame, float]:
        """Fit a mixture model to the noisy moments. Return rows drawn from it, and its error."""
        from flower_raco.queries.synthesize.mixture import Mixture  # It imports torch.

        schema = self.plan.data
        counts = counts_by_column(schema, self.sums["counts"], self._sigma("counts"))
        mixture = Mixture(self._moments, counts)
        rows = rows or int(np.clip(round(self.people()), 1, MAX_ROWS))
        labels, columns = mixture.draw(rows, np.random.default_rng(0))
        cells = dict(zip(schema.sources.values(), columns, strict=True))
        cells.setdefault(schema.label, np.array(example_cells(schema.classes), object)[labels])
        if schema.person_column:
            cells[schema.person_column] = np.char.add(
                "synthetic-", np.arange(1, rows + 1).astype(str)
            )
        return pd.DataFrame(cells).convert_dtypes(), mixture.misfit

    def _warnings(self, table: pd.DataFrame) -> Iterator[str]:
        """Yield warnings about too much noise, and about column bounds that are far too wide."""
        sigmas, labels = self._moments.sigmas, len(self._moments.sums["sizes"])
        noise = max(sigmas["pairs"], sigmas["singles"]) * (labels / 2) ** 0.5
        if noise > _MUCH_NOISE * self.people():
            yield (
                "There are too few records for this many columns and classes at this epsilon. Some "
                "patterns in the table are noise, so models will score better than on real data."
            )
        for name, column in self.plan.data.columns.items():
            if isinstance(column, ListColumn):
                yield (
                    f"Which values {column.reads(name)!r} lists together is not measured, so "
                    "neither the table nor the covariance shows it."
                )
        if narrow := list(_narrow_columns(table, self.plan.data)):
            yield (
                f"The values of {listing(map(repr, narrow))} fill only a small part of their "
                "bounds, so they are poorly reproduced. Run `describe` to find tight bounds."
            )

    @cached_property
    def _moments(self) -> ReleasedMoments:
        """The noisy moments, with the class sizes clipped to be positive.

        A regression is sent to the sites as two classes. The unused second class is dropped here.
        """
        schema = self.plan.data
        labels = slice(1 if schema.label in schema.sources.values() else None)
        sums = {name: self.sums[name][labels] for name in ("sizes", "singles", "pairs")}
        sums["sizes"] = sums["sizes"].clip(min=MIN_NOISE)
        return ReleasedMoments(schema, sums, {name: self._sigma(name) for name in sums})

    def _sigma(self, statistic: str) -> float:
        """Return the standard deviation of a statistic's noise, which is never 0."""
        only = self.plan.release_in(1)
        sigma = self.plan.sigma(only, statistic) if statistic in self.plan.spans(only) else 0
        return max(sigma, MIN_NOISE)


def _require_writable(schema: Schema) -> None:
    """Refuse, before any budget is spent, names and categories that synthetic.csv cannot hold."""
    for title, count in Counter(" ".join(name.split()) for name in schema.names).items():
        if count > 1:
            raise UserError(f"{count} columns are named {title!r} apart from spacing; rename one")
    declared = schema.classes, *(column.declared for column in schema.columns.values())
    for values in filter(lambda values: isinstance(values, MergedCategories), declared):
        index_of = Matcher(values)
        for index, cell in enumerate(example_cells(values)):
            if index_of(str(cell)) != index:
                raise UserError(
                    f"no code was found to write for {values[index]!r}; list one of its codes too"
                )
    for word in chain(schema.names, *map(example_cells, declared)):
        try:
            str(word).encode(schema.encoding)
        except UnicodeError:
            raise UserError(
                f"synthetic.csv cannot hold {word!r} in the job's encoding, {schema.encoding}; "
                'save the files as UTF-8, and set encoding = "utf-8"'
            ) from None


def _not_copied(given: Schema, asked: Schema) -> Iterator[str]:
    """Yield warnings about columns that the synthetic table does not model directly.

    These are the columns of the user's schema (`given`) that the sites' schema (`asked`) lacks.
    """
    copied = {source: name for name, source in asked.sources.items()}
    for name, column in given.columns.items():
        if name in asked.columns or name in given.cluster_columns:
            continue
        other = copied.get(column.reads(name))
        if other is None:
            yield f"Text and images are not synthesised, so {column.reads(name)!r} is left empty."
            continue
        own, bands = asked.columns[other], column.categories
        if not (isinstance(own, NumberColumn) and isinstance(bands, Bands)):
            yield f"{name!r} is not fitted separately; its values follow from those of {other!r}."
        elif not all(own.ends[0] < cut <= own.ends[1] for cut in bands.starts[1:]):
            yield f"A band of {name!r} lies beyond the bounds of {other!r}, and has no rows."
        if column.feature:
            yield f"The principal components and the covariance leave out {name!r}."


def _narrow_columns(table: pd.DataFrame, schema: Schema) -> Iterator[str]:
    """Yield the numeric columns whose values nearly all lie in a small part of their bounds."""
    parsed = ParsedTable(table.head(_CHECKED_ROWS), schema)
    for name, column in schema.columns.items():
        if not isinstance(column, NumberColumn):
            continue
        if np.isfinite(values := column.amounts(parsed.column(name))).any():
            ends = np.nanquantile(values, [0.015, 0.985])
            if np.ptp(column.features_of(ends)) < 2 * _NARROW:
                yield column.reads(name)


def _finest_entries(schema: Schema) -> dict[str, Column]:
    """Choose the most detailed `data.columns` entry for each column of the data file.

    Several entries can read one column, such as age as a number and age in bands. A numeric entry
    is preferred, and then the entry with the most categories.
    """
    entries = readable_columns(schema)
    entries = {name: each for name, each in entries.items() if name not in schema.cluster_columns}
    ranked = sorted(entries, key=lambda n: (isinstance(entries[n], NumberColumn), entries[n].width))
    chosen = {entries[name].reads(name): name for name in ranked}.values()
    return {name: column for name, column in entries.items() if name in chosen}
