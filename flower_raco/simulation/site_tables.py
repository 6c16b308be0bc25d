"""Reading a data owner's table as its site file describes it, outside any real site.

Only the site file's description of the data is used. Nothing here opens the site's ledger, keys,
approvals, log or cache.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from pkgutil import iter_modules
from typing import cast

import pandas as pd

from flower_raco.core.base.errors import UserError
from flower_raco.core.records import workbooks
from flower_raco.core.records.cells import is_dataset
from flower_raco.core.records.reading import READ_FROM, Source, Table
from flower_raco.core.site.site_file import OwnColumn, SiteFile
from flower_raco.core.site.snapshots import LoadTable, call_loader
from flower_raco.core.spec.parsing import Matcher
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands, MergedCategories, Value
from flower_raco.inspection.layout import column_titles
from flower_raco.inspection.reading import as_owners_table, read_owners_columns, read_whole
from flower_raco.inspection.sources import DescribedTable, is_site_file


@dataclass(frozen=True, eq=False)
class SiteTable(DescribedTable):
    """The path of a table, together with the site file that says how to read it.

    Attributes:
        site: The site file's settings.
        load_table: A Flower app's function for reading the file, if the site file names no loader.
    """

    site: SiteFile
    load_table: LoadTable | None = None

    @property
    def images(self) -> Path | None:
        return self.site.images

    @property
    def held_out(self) -> "SiteTable | None":
        """The same site's separate test table, if it has one."""
        return replace(self, path=self.site.held_out) if self.site.held_out else None

    @cached_property
    def loaded(self) -> Source:
        """The data frame or data set that the loader returns, or the path if there is no loader."""
        with _with_own_modules(self.site):
            return call_loader(self.site, self.path, self.load_table)

    def reading(self, schema: Schema) -> Schema:
        return self.site.reading(schema)

    def read(self, schema: Schema, names: Sequence[str]) -> pd.DataFrame:
        own_names = [self.site.own_name(name) for name in names]
        try:
            own = read_owners_columns(self._table(schema, names), own_names, self.site)
        except UserError as error:
            how = f"read as {self.site_file} says; `site check` suggests changes"
            raise UserError(f"{error} ({how})") from None
        table = self.site.translated(own, names)
        table.attrs[READ_FROM] = str(self)
        return table

    def read_whole(self, schema: Schema) -> pd.DataFrame:
        site, names = self.site, schema.names
        source = self._table(schema)
        if isinstance(source, Path) and site.sheet and source.suffix.lower() in workbooks.SUFFIXES:
            counts = Counter(column_titles(source, site))
            titles = [title for title, count in counts.items() if title and count == 1]
            source = read_owners_columns(source, titles, site)
        whole = read_whole(source, [*map(site.own_name, names)], site.encoding, site.header)
        named, others = whole.iloc[:, : len(names)], whole.iloc[:, len(names) :]
        return pd.concat([site.translated(named, names), others], axis=1)

    def _table(self, schema: Schema, names: Sequence[str] = ()) -> Table:
        """Return the table's path, or a frame with the site's own names and at least `names`."""
        if is_dataset(self.loaded):  # A data set's items use the job's column names.
            items = cast(pd.DataFrame, as_owners_table(self.loaded, schema, names))
            table: Table = items.rename(columns=self.site.own_name)
        else:
            own_names = [self.site.own_name(name) for name in names]
            table = as_owners_table(self.loaded, _in_own_words(self.site, schema), own_names)
        if isinstance(table, pd.DataFrame):
            table = table.copy(deep=False)
            table.attrs[READ_FROM] = str(self)
        return table


def _in_own_words(site: SiteFile, schema: Schema) -> Schema:
    """Return a schema with a site's own column names, and its spellings among the declared values.

    From this schema, the reader of a Stata or SPSS file chooses between codes and value labels.
    """

    def with_spellings(name: str, values: Sequence[Value]) -> Sequence[Value]:
        spellings = site.columns.get(name, OwnColumn()).spellings
        if not (values and spellings) or isinstance(values, Bands):
            return values
        matchers = map(Matcher, (values, spellings))
        entries = dict.fromkeys(entry for m in matchers for entry, _ in (*m.listed, *m.ranges))
        return MergedCategories({str(index): [entry] for index, entry in enumerate(entries)})

    columns = {}
    for name, source in schema.sources.items():
        column = schema.stored_columns[name]
        categories = with_spellings(source, column.categories)
        columns[name] = column.model_copy(
            update={"source": site.own_name(source), "categories": categories}
        )
    own: dict[str, object] = {
        "label": site.own_name(schema.label),
        "classes": with_spellings(schema.label, schema.classes),
        "person": schema.person and site.own_name(schema.person),
        "columns": columns,
    }
    if weight := schema.weight:
        own["weight"] = weight.model_copy(update={"column": site.own_name(weight.column)})
    return site.reading(schema).model_copy(update=own)


@contextmanager
def _with_own_modules(site: SiteFile) -> Iterator[None]:
    """Keep the modules beside a site file apart from other sites' modules with the same names.

    Python imports each name once, so a second site would otherwise run the first one's `loader.py`.
    """
    own = {module.name for module in iter_modules([str(site.folder)])} if site.loader else set()
    package = str(site.loader).partition(":")[0].partition(".")[0]
    if package not in own:
        yield
        return
    names = [name for name in sys.modules if name.partition(".")[0] == package]
    hidden = {name: sys.modules.pop(name) for name in names}
    earlier = set(sys.modules)
    try:
        yield
        found = Path(sys.modules[package].__file__ or "").resolve()
    finally:
        for name in set(sys.modules) - earlier:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.modules.update(hidden)
    is_own = found.is_relative_to((site.folder / package).resolve())
    if not is_own and found != (site.folder / f"{package}.py").resolve():
        raise UserError(f"{found} hides the module {package!r} in {site.folder}; rename one")


def as_training_table(source: Source, load_table: LoadTable | None = None) -> Source:
    """Return a site file's `data` as a `SiteTable`, and any other source unchanged.

    Args:
        source: A path, a table or a data set.
        load_table: A Flower app's function for reading the file, if the site file names no loader.

    Raises:
        UserError: If the site file is missing or invalid.
    """
    if not (isinstance(source, str | PathLike) and is_site_file(source)):
        return source
    if not (path := Path(source)).exists():
        raise UserError(f"there is no site file {path}")
    site = SiteFile.load(path)
    return SiteTable(site.data, path, site, load_table)


def as_test_table(source: Source, training: Sequence[Source] = ()) -> Source:
    """Return the table on which a model is measured when a user names `source`.

    Args:
        source: A path, a table or a data set.
        training: The tables or site files to train on.

    Returns:
        For a site file, its `held_out` table, or its `data` if it has none. A path that one of
        `training` names as its `held_out` gets that site's settings. Other sources are unchanged.

    Raises:
        UserError: If a site file is missing or invalid.
    """
    table = as_training_table(source)
    if isinstance(table, SiteTable):
        return (table.held_out if is_site_file(source) else None) or table
    if isinstance(source, str | PathLike):
        for each in map(as_training_table, training):
            held_out = each.held_out if isinstance(each, SiteTable) else None
            if held_out and held_out.path.resolve() == Path(source).resolve():
                return held_out
    return source
