"""Reading any of a data owner's sources, including a table that a site file describes."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import pandas as pd

from flower_raco.core.base.errors import UserError
from flower_raco.core.records.data_loaders import require_no_data_loader
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Source
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.checks import inspect, read_checked, report_findings
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.reading import as_owners_table, read_table, read_whole


@dataclass(frozen=True, eq=False)
class DescribedTable(PathLike[str], ABC):
    """The path of a table that is read as a site file says, and not as the job says.

    `SiteTable` implements this. It is in a higher layer, since a site file's rules need Flower.

    Attributes:
        path: The table's file.
        site_file: The site file's path, for messages.
    """

    path: Path
    site_file: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    @abstractmethod
    def images(self) -> Path | None:
        """The folder that the table's image paths are relative to, if the site file names one."""

    @abstractmethod
    def reading(self, schema: Schema) -> Schema:
        """Return a job's schema with this table's own number and date formats.

        Args:
            schema: The job's schema.
        """

    @abstractmethod
    def read(self, schema: Schema, names: Sequence[str]) -> pd.DataFrame:
        """Return some of the table's columns, under the job's names and spellings.

        Args:
            schema: The job's schema.
            names: The columns, under the job's names.

        Raises:
            UserError: If a loader fails, or the table is malformed, too large or lacks a column.
        """

    @abstractmethod
    def read_whole(self, schema: Schema) -> pd.DataFrame:
        """Return the job's columns as `read` does, followed by the others as they are stored.

        Args:
            schema: The job's schema.
        """


def is_site_file(source: object) -> bool:
    """Return whether a source is the path of a site file, which ends in .toml as no table does.

    Args:
        source: A path, a table or a data set.
    """
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".toml"


def read_source(
    source: Source, schema: Schema, names: Sequence[str], embedder: OwnerEmbedder
) -> ParsedTable:
    """Read and check a table as `read_checked` does, but follow any site file that it has.

    Args:
        source: A path, a `DescribedTable`, a table or a data set.
        schema: The job's schema.
        names: The columns to read.
        embedder: What embeds text and images. If it has a folder of images, the site's is not used.

    Returns:
        The parsed table.

    Raises:
        UserError: If the table cannot be read, or fits so badly that a result would be worthless.
    """
    require_no_data_loader(source)
    if is_site_file(source):
        raise UserError(f"{source} is a site file, not a table; give it to the command as --site")
    if not isinstance(source, DescribedTable):
        return read_checked(source, schema, names, embedder)
    embedder = replace(embedder, images=embedder.images or source.images).beside(source)
    parsed = ParsedTable(source.read(schema, names), source.reading(schema), embedder)
    report_findings(inspect(parsed), str(source), f"in {source.site_file}")
    return parsed


def read_unchecked(source: Source, schema: Schema, names: Sequence[str]) -> ParsedTable:
    """Return some of a table's columns as `read_source` does, without checks or warnings.

    Args:
        source: A path, a `DescribedTable`, a table or a data set.
        schema: The job's schema.
        names: The columns to read, which the job need not declare.

    Raises:
        UserError: If the table cannot be read, or lacks a column.
    """
    require_no_data_loader(source)
    with warnings.catch_warnings(action="ignore"):
        if isinstance(source, DescribedTable):
            return ParsedTable(source.read(schema, names), source.reading(schema))
        given = as_owners_table(source, schema, names)
        return ParsedTable(read_table(given, names, schema.encoding, schema.header), schema)


def read_whole_source(source: Source, schema: Schema) -> tuple[pd.DataFrame, Schema]:
    """Read all of a table's columns, without checking them and without warnings.

    Args:
        source: A path, a `DescribedTable`, a table or a data set.
        schema: The job's schema. The table need not have an external model's outputs.

    Returns:
        The job's columns followed by the others, and the schema with the table's own formats.
    """
    schema = schema.model_copy(update={"external": None})
    with warnings.catch_warnings(action="ignore"):
        if isinstance(source, DescribedTable):
            return source.read_whole(schema), source.reading(schema)
        given = as_owners_table(source, schema)
        return read_whole(given, schema.names, schema.encoding, schema.header), schema
