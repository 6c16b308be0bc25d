"""Splits one table over simulated sites: at random, by a column, or with a Dirichlet skew.

A person's rows always stay together, at the site of the person's first row. That site depends only
on the row and on secret random draws, so adding or removing one person never moves another. A split
by a column also reads which values occur, and the report names that as a condition.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Self

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Ints, Mask
from flower_raco.core.base.errors import UserError, listing, printable, suggestion
from flower_raco.core.privacy.plan import MAX_SITES
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Records
from flower_raco.core.site.summation import TableKind
from flower_raco.core.spec import parsing
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.sources import read_unchecked
from flower_raco.report.simulated_split import SimulatedSplit

_DEFAULT_ALPHA = 0.5
"""The usual concentration in papers on skewed sites. Lower is more skewed."""
_MIN_ALPHA, _MAX_ALPHA = 1e-3, 1e6
"""The range of the concentration. At its ends, each value is at one site, or evenly at all."""
_MIN_ROWS_PER_SITE = 5
"""With fewer rows to a value on average, a column is an identifier, which must not name sites."""
_MAX_NAME = 100
"""The most characters in a site's name."""
_EMPTY, _UNDECLARED = "(empty)", "(empty or undeclared)"
_FORMS = "N, COLUMN or N,skew=COLUMN[,alpha=A]"
_SKEW = re.compile(r"(\d+)\s*,\s*skew\s*=\s*(.+?)(?:\s*,\s*alpha\s*=\s*(.*))?")

Secrets = Callable[[str], Randomness]
"""Gives the secret random stream for a purpose. Each call starts the same stream again."""


@dataclass(frozen=True)
class Split(ABC):
    """A way to split one table over simulated sites. `parse_split` makes one."""

    sites: int
    """The number of sites."""

    @property
    def names(self) -> Sequence[str]:
        """The sites' names, if the split gives them any."""
        return ()

    @property
    def reported(self) -> SimulatedSplit | None:
        """What the report says of the split, or None if it is purely random."""
        return None

    def deal(
        self, records: Records, usable: Mask, use: TableKind, secrets: Secrets
    ) -> list[Records]:
        """Return each site's records.

        Args:
            records: The table's usable rows, encoded.
            usable: Which of the table's rows those are.
            use: Whether this is the training or the held-out table.
            secrets: The run's secret random streams.
        """
        first_rows = np.unique(records.people, return_index=True)[1]
        site_of_person = self._sites_of(records, first_rows, usable, use, secrets)
        return [records.of_people(site_of_person == site) for site in range(self.sites)]

    @abstractmethod
    def _sites_of(
        self, records: Records, first_rows: Ints, usable: Mask, use: TableKind, secrets: Secrets
    ) -> Ints:
        """Return the index of each person's site, given the index of each person's first record."""


class RandomSplit(Split):
    """Sends each person to any of the sites with the same probability."""

    def _sites_of(
        self, records: Records, first_rows: Ints, usable: Mask, use: TableKind, secrets: Secrets
    ) -> Ints:
        return np.floor(secrets(use).uniform(len(first_rows)) * self.sites).astype(np.int64)


@dataclass(frozen=True)
class SkewedSplit(Split):
    """Draws each class's or category's shares of the sites from a Dirichlet distribution.

    Each person is then sent to a site with those probabilities. The usual method cuts each class
    into parts of exactly those sizes, so that one more row can move others. This one does not.
    """

    column: str
    """The label, or a column with categories."""
    alpha: float
    """The distribution's concentration."""
    values: int
    """The number of the column's classes or categories, with one for undeclared cells."""
    is_label: bool
    """Whether the column is the label."""

    @classmethod
    def of(cls, sites: int, column: str, alpha: str | None, schema: Schema) -> Self:
        """Return the split, after checking that the job's data can be skewed in this way.

        Args:
            sites: The number of sites.
            column: The column's name in the job.
            alpha: The concentration as the user wrote it, or None for the default.
            schema: The job's schema.

        Raises:
            UserError: If `alpha` is out of range, or the column has no classes or categories.
        """
        values = {name: each.width for name, each in schema.columns.items() if each.categories}
        if schema.classes and schema.labelled:
            values[schema.label] = len(schema.classes)
        if column not in values:
            raise UserError(
                f"a split can be skewed on a label with classes or on a column with categories, "
                f"and {column!r} is neither" + (f"; {suggestion(column, values)}" if values else "")
            )
        with suppress(ValueError):
            concentration = _DEFAULT_ALPHA if alpha is None else float(alpha)
            if _MIN_ALPHA <= concentration <= _MAX_ALPHA:
                return cls(sites, column, concentration, values[column], column == schema.label)
        limits = f"from {_MIN_ALPHA:g} to {_MAX_ALPHA:,.0f}"
        raise UserError(f"a split's alpha must be a number {limits}, not {alpha!r}")

    @property
    def reported(self) -> SimulatedSplit:
        return SimulatedSplit(column=self.column, alpha=self.alpha)

    def _sites_of(
        self, records: Records, first_rows: Ints, usable: Mask, use: TableKind, secrets: Secrets
    ) -> Ints:
        # The training and the held-out table get the same shares, so each site's two are alike.
        generator = np.random.default_rng(secrets("skew").words(4))
        shares = generator.dirichlet(np.full(self.sites, self.alpha), self.values)
        codes = (records.labels if self.is_label else records.codes[self.column])[first_rows]
        draws, sites = secrets(use).uniform(len(codes)), np.zeros(len(codes), np.int64)
        for code in np.unique(codes):
            ends, has_code = shares[code, :-1].cumsum(), codes == code
            sites[has_code] = np.searchsorted(ends, draws[has_code], side="right")
        return sites


@dataclass(frozen=True, eq=False)
class ColumnSplit(Split):
    """Makes a site of each value of a column. Rows without a value make one more."""

    column: str
    """The column, which the job need not declare."""
    values: tuple[str, ...]
    """The values that occur in the training table, in the order of the sites."""
    site_of_row: dict[TableKind, Ints]
    """The index of each row's site, in the training table and in any held-out table."""

    @classmethod
    def of(cls, column: str, training: Source, held_out: Source | None, schema: Schema) -> Self:
        """Return the split, after reading the column.

        Args:
            column: The column's name, in the job or else in the table.
            training: The table to split.
            held_out: The test table to split in the same way, if there is one.
            schema: The job's schema.

        Raises:
            UserError: If a table lacks the column, it has too many values, or the held-out table
                has a value that the training table lacks.
        """
        column = _as_the_job_spells_it(column, training, schema)
        if column == schema.person:
            raise UserError(f"{column!r} identifies a person, so its values must not name sites")
        cells = _values_in(training, column, schema)
        # Values that differ only in letter case are one site. Its name must not depend on which
        # spelling is commonest, since the report's condition covers only which ones occur.
        spellings = sorted(cells.unique(), key=lambda name: (name.isupper(), name), reverse=True)
        by_key = {name.casefold(): name for name in spellings}
        keys = pd.Index(sorted(by_key))
        if len(keys) > min(MAX_SITES, max(len(cells) // _MIN_ROWS_PER_SITE, 1)):
            raise UserError(
                f"{column!r} has {len(keys):,} values in {len(cells):,} rows, which is too many to "
                f"make a site of each. The limit is {MAX_SITES:,} sites, with an average of "
                f"{_MIN_ROWS_PER_SITE} rows or more"
            )

        def sites_of(values: "pd.Series[str]") -> Ints:
            return np.asarray(keys.get_indexer(pd.Index(values.str.casefold())))

        site_of_row: dict[TableKind, Ints] = {"training": sites_of(cells)}
        if held_out is not None:
            cells = _values_in(held_out, column, schema)
            site_of_row["held_out"] = sites = sites_of(cells)
            if unknown := sorted(set(cells[sites < 0])):
                raise UserError(
                    f"{source_name(held_out)} has values of {column!r} that the training table "
                    f"lacks, and that so have no site: {listing(map(repr, unknown))}"
                )
        return cls(max(len(keys), 1), column, tuple(by_key[key] for key in keys), site_of_row)

    @property
    def names(self) -> Sequence[str]:
        return self.values

    @property
    def reported(self) -> SimulatedSplit:
        return SimulatedSplit(column=self.column, alpha=None)

    def _sites_of(
        self, records: Records, first_rows: Ints, usable: Mask, use: TableKind, secrets: Secrets
    ) -> Ints:
        return self.site_of_row[use][usable][first_rows]


def _as_the_job_spells_it(column: str, source: Source, schema: Schema) -> str:
    """Return the job's name for a column that was typed in other letter case, or else `column`."""
    declared = (*schema.names, *schema.columns)
    alike = [name for name in declared if parsing.title_key(name) == parsing.title_key(column)]
    if not alike or column in alike:
        return column
    try:
        _values_in(source, column, schema)  # The table may have another column of this very name.
    except UserError:
        return alike[0]
    return column


def _values_in(source: Source, column: str, schema: Schema) -> "pd.Series[str]":
    """Return each row's value as a site's name. A job's classes or categories are matched first."""
    schema = schema.model_copy(update={"external": None})  # A model may add its outputs later.
    stored = (
        schema.label if column in schema.cluster_columns else schema.sources.get(column, column)
    )
    try:
        parsed = read_unchecked(source, schema, list(dict.fromkeys([*schema.names, stored])))
    except UserError as error:
        # The reader suggests only the columns that the job does not use.
        is_misspelt = stored not in schema.names and get_close_matches(column, schema.names)
        hint = (
            f". Of the job's own columns, {suggestion(column, schema.names)}" if is_misspelt else ""
        )
        raise UserError(f"cannot split by the column {column!r}: {error}{hint}") from None
    if column == schema.label and schema.classes and schema.labelled:
        names = _named(schema.classes, parsed.labels)
    elif column in schema.columns and schema.columns[column].categories:
        names = _named(schema.columns[column].categories, parsed.column(column))
    else:
        names = _as_written(parsed, stored)
    tidied = {name: printable(" ".join(name.split()))[:_MAX_NAME] for name in names.unique()}
    return names.map(tidied).astype(str)


def _named(declared: Sequence[object], codes: Ints) -> "pd.Series[str]":
    """Return the declared class or category that each code stands for."""
    return pd.Series(np.array([*map(str, declared), _UNDECLARED], object)[codes])


def _as_written(parsed: ParsedTable, column: str) -> "pd.Series[str]":
    """Return each cell's text, tidied as a person's id is, so that 7 and 7.0 are one value."""
    texts = parse_cells(parsed.table[column], parsing.person, parsed.schema.number_format)
    return pd.Series(texts).fillna(_EMPTY)


def parse_split(
    given: int | str, training: Source, held_out: Source | None, schema: Schema
) -> Split:
    """Return the split that a user asked for.

    Args:
        given: A number of sites, a column's name, or "N,skew=COLUMN" with an optional ",alpha=A".
            "by=COLUMN" names a column whose name looks like one of the other forms.
        training: The table to split.
        held_out: The test table to split in the same way, if there is one.
        schema: The job's schema.

    Raises:
        UserError: If `given` has none of those forms, or does not fit the job or the tables.
    """
    if isinstance(given, bool) or not isinstance(given, Integral | str):
        raise UserError(f"a split is {_FORMS}, not {given!r}")
    text = str(given).strip()
    if re.fullmatch(r"[-+]?\d{1,9}", text):
        return RandomSplit(int(text))
    if skew := _SKEW.fullmatch(text):
        return SkewedSplit.of(int(skew[1]), skew[2], skew[3], schema)
    if not text or re.match(r"[-+]?[\d.]+\s*($|[,:])|(skew|alpha)\s*=", text):
        raise UserError(f"a split is {_FORMS}, not {given!r}")
    return ColumnSplit.of(text.removeprefix("by="), training, held_out, schema)
