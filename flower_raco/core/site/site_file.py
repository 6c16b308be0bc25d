"""The site file, `site.toml`: everything that the operator decides, and no coordinator can.

The threat is a job that controls how the records are read. By choosing a separator, an encoding or
a date format, a coordinator could probe for a record. By naming a network or an encoder, it could
choose the code that runs on the records. So all of those come from the site file.

The file can also map the site's own column names and spellings to those that jobs use.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import read_secret
from flower_raco.core.base.settings import Count, Settings, optional, read_toml
from flower_raco.core.models.choice import DeviceName, FunctionName, ModelChoice
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.ledger import Budget, Ledger
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.plan import Plan, SiteName
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.embedding import Embedder
from flower_raco.core.site.policy import Limits, Policy
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import EncoderName, Symbol
from flower_raco.core.spec.parsing import PLAIN, DecimalMark, NumberFormat, Thousands, title_key
from flower_raco.core.spec.schema import DateFormat, FileLayout, Schema
from flower_raco.core.spec.strata import NO_EARLIER_MODEL, START
from flower_raco.core.spec.values import CategoryMerging

if TYPE_CHECKING:
    import pandas as pd

    from flower_raco.core.records.reading import Table


def _validate_path(path: Path) -> Path:
    if "\0" in str(path) or not path.name:
        raise ValueError("must name a file or folder")
    return path


def _validate_address(address: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address, re.ASCII):
        raise ValueError('must be written as "HOST:PORT"')
    return address


def _as_mapping(encoders: object) -> object:
    """Accept a list of encoders' names as short for a dict that maps each name to itself."""
    return {str(name): name for name in encoders} if isinstance(encoders, list) else encoders


def _name_as_entry(given: object) -> object:
    """Accept `job_name = "own_name"` under `[columns]` as short for `{ from = "own_name" }`."""
    return {"from": given} if isinstance(given, str) else given


_Path = Annotated[Path, AfterValidator(_validate_path)]
_WithPaths = TypeVar("_WithPaths", bound=Settings)


class OwnColumn(Settings):
    """One entry under `[columns]`: what the site's files call a job's column and its values."""

    source: str | None = optional(key="from")
    """The column's name in the site's files, if that differs from its name in jobs."""
    spellings: CategoryMerging = optional(())
    """Values as jobs spell them, each with the spellings that the site's files use instead."""
    separator: Symbol | None = optional()
    """The text between the values of a cell that lists several. Each value is respelt alone."""

    def respelt(self, cells: "pd.Series", number_format: NumberFormat) -> "pd.Series":
        """Return a column in the spellings that jobs use. Values that are not listed are kept.

        Each cell is looked up by itself, so no record affects another.

        Args:
            cells: The column as the site stores it.
            number_format: The decimal and thousands separators of the site's files.
        """
        import pandas as pd

        from flower_raco.core.records import encoding
        from flower_raco.core.records.cells import parse_cells, stored_values

        def in_own_format(word: str) -> str:  # The new cell will be parsed like the site's others.
            is_number = np.isfinite(parsing.number(word, PLAIN))
            return word.replace(".", number_format.decimal) if is_number else word

        words = [in_own_format(str(word)) for word in self.spellings]
        if separator := self.separator:
            index_of = parsing.index_parser(self.spellings, number_format)

            def as_list(text: str, cell_format: NumberFormat) -> str:
                """Write a cell's values in brackets, which a job reads whatever its separator."""
                items = parsing.list_items(text, separator)
                pairs = ((index_of(item, cell_format), item) for item in items if item)
                return str([words[at] if at < len(words) else item for at, item in pairs] or "")

            lists = parse_cells(encoding.with_plain_lists(cells), as_list, number_format)
            return pd.Series(lists, cells.index, object)
        codes = encoding.codes(cells, self.spellings, number_format).tolist()
        pairs = zip(codes, stored_values(cells), strict=True)
        respelt = (words[code] if code < len(words) else cell for code, cell in pairs)
        return pd.Series(np.fromiter(respelt, object, len(cells)), cells.index, object)


class Serve(Settings):
    """The `[serve]` section of a site file: the settings of `flower-raco site serve`."""

    superlink: Annotated[str, AfterValidator(_validate_address)] | None = None
    """The address of the coordinator's SuperLink, as "HOST:PORT"."""
    certificate: _Path | None = None
    """The TLS certificate of the SuperLink or its authority. None trusts the public authorities."""
    node_key: _Path = Path("node.key")
    """The private key that identifies the site to the SuperLink. It is not used to mask replies."""
    key: _Path = Path("serving.key")
    """The key for masking replies. No SuperNode may read it, as peers rely on it staying secret."""
    approvals: _Path = Path("approvals")
    """The private folder for the approved plans, each with its stored copy of the records."""
    max_rows: Annotated[Count, Field(le=10**9)] = 100_000
    """A public upper limit on the rows of each table, from which fixed reply times are computed."""

    @property
    def public_node_key(self) -> Path:
        """The file with the public half of `node_key`, which the coordinator registers."""
        return self.node_key.with_name(f"{self.node_key.name.removesuffix('.key')}.pub")


class SiteFile(Policy, FileLayout):
    """A real site's settings: its policy, its paths, and the format of its data files."""

    format_version: Literal[1] = 1
    """The version of the site file's format."""
    name: SiteName
    """The site's name, as jobs list it."""
    data: _Path
    """The training table."""
    held_out: _Path | None = None
    """A separate test table."""
    loader: FunctionName | None = None
    """A function that reads `data` and `held_out` in place of the built-in reader."""
    decimal: DecimalMark = "."
    """The decimal separator in the site's files."""
    thousands: Thousands | None = None
    """The thousands separator in the site's files, if they have one."""
    date_format: DateFormat | None = None
    """The format of dates in the site's files, unless they are written like 2020-12-31."""
    columns: dict[str, Annotated[OwnColumn, BeforeValidator(_name_as_entry)]] = Field({})
    """The site's own names and spellings, by the column's name in jobs."""
    ledger: _Path = Path("ledger.sqlite")
    """The file that records how much of the privacy budget has been spent."""
    key: _Path = Path("site.key")
    """The secret key for masking replies on a stock SuperNode, or if `serve.key` is missing."""
    snapshots: _Path = Path("snapshots")
    """The private folder in which a stock SuperNode keeps its encoded records."""
    log: _Path = Path("site.log")
    """The private log, which has the details of each refusal and error."""
    budget: Budget
    """The epsilon and delta that all runs together may spend."""
    limits: Limits = Limits()
    serve: Serve = Serve()
    """The settings of `flower-raco site serve`."""
    model: ModelChoice | None = None
    """The network that the site trains, in place of any that the app or the approval names."""
    encoders: Annotated[dict[EncoderName, EncoderName], BeforeValidator(_as_mapping)] = Field({})
    """The text and image encoders that jobs may name, each with its Hugging Face id or folder."""
    images: Path | None = None
    """The folder that the paths in a column of images are relative to."""
    cache: _Path | None = None
    """A private folder that keeps embeddings from one job to the next."""
    device: DeviceName = "auto"
    """Where to compute: "auto", "cpu", "cuda" or "cuda:N"."""
    allow_value_dependent_networks: Annotated[bool, Field(strict=True)] = False
    """Whether `site serve` accepts a network in which a record can cause an error or extra work.

    Such a record can make an operation fail or an array grow, and a late reply could reveal it.
    """
    _folder: Path = Path()

    @model_validator(mode="after")
    def _validate_separators(self) -> Self:
        NumberFormat.of(self.decimal, self.thousands)
        return self

    @property
    def folder(self) -> Path:
        """The folder that holds the site file."""
        return self._folder

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the settings in a site file, with their paths made absolute.

        Args:
            path: The site file.

        Raises:
            UserError: If the file is missing, unreadable or invalid.
        """
        if not path.exists():
            advice = "name yours with --site, or make one with `flower-raco site init`"
            raise UserError(f"there is no site file {path}; {advice}")
        return cls.checked(read_toml(path), path).beside(path)

    def beside(self, path: Path) -> Self:
        """Return a copy whose relative paths are resolved against the site file's folder.

        Args:
            path: Where the site file is, or will be written.
        """
        folder = path.absolute().parent
        copy = _resolved(folder, self).model_copy(update={"serve": _resolved(folder, self.serve)})
        copy._folder = folder
        return copy

    def require_allowed(self, plan: Plan, site: str) -> None:
        """Refuse a plan that breaks the site's rules, or groups rows by a past model's output."""
        if any(START in group_columns for group_columns in plan.crossings):
            raise Refusal(Code.DATA, NO_EARLIER_MODEL)
        super().require_allowed(plan, site)

    def require_servable(self, model: Model) -> None:
        """Refuse a network with which a coordinator could detect chosen records by a late reply.

        Args:
            model: The site's own model for a plan.

        Raises:
            Refusal: If the network's work depends on values, and the site file does not allow that.
        """
        found = [] if self.allow_value_dependent_networks else model.value_dependent_operations()
        if found:
            raise Refusal(
                Code.NETWORK,
                f"the network's work can depend on a record's values: {'; '.join(found[:5])}. A "
                "late reply could then reveal a record to the coordinator. Change the network, or "
                "set allow_value_dependent_networks = true at the top of the site file",
            )

    def own_model(self, plan: Plan, default: ModelChoice) -> Model:
        """Return the site's model for a plan. Linear and additive models need no setting.

        Args:
            plan: The plan, which gives the columns and says whether it trains a network.
            default: The network to use if the site file has no `[model]` section. It comes from the
                Flower app, or from the operator's approval.

        Raises:
            UserError: If the plan trains a network and the site names none.
        """
        choice = (self.model or default) if plan.network else ModelChoice()
        if plan.network and choice.family.has_coefficients:
            raise UserError("the job trains a network; name it under [model] in the site file")
        return choice.build(plan.data, self.device, self._folder)

    def embedder(self, *, may_download: bool) -> Embedder:
        """Return an embedder for text and images that uses only the site's listed encoders.

        Args:
            may_download: Whether to download a missing encoder. Only the operator's own commands
                may do so. A coordinator's message must never cause a download.
        """
        paths = {name: self._folder / Path(own).expanduser() for name, own in self.encoders.items()}
        local = {name: str(path) for name, path in paths.items() if path.is_dir()}
        return Embedder(self.images, self.device, self.cache, self.encoders | local, may_download)

    def ready_embedder(self, schema: Schema, *, for_stored_run: bool = False) -> Embedder:
        """Return an embedder with a job's text and image encoders validated. Nothing is downloaded.

        Args:
            schema: The job's `[data]` section, which declares the columns.
            for_stored_run: Whether the records are embedded already, with whichever pooling the
                job's digests stand for.

        Raises:
            Refusal: If one of the job's encoders is not listed, is missing, or fails validation.
        """
        embedder = replace(self.embedder(may_download=False), for_stored_run=for_stored_run)
        try:
            embedder.require_ready(schema)
        except UserError as error:
            raise Refusal(Code.ENCODER, str(error)) from None
        return embedder

    def open_ledger(self) -> Ledger:
        """Return the ledger of privacy spending, with its budget set. The caller must close it."""
        ledger = Ledger(self.ledger)
        ledger.set_budget(self.budget)
        return ledger

    def open_key(self) -> MaskKey:
        """Return the secret key with which the site masks its replies on a stock SuperNode."""
        return _read_key(self.key)

    def open_serving_key(self) -> MaskKey | None:
        """Return the key with which only `site serve` masks replies, or None if there is none."""
        return _read_key(self.serve.key) if self.serve.key.exists() else None

    def own_name(self, name: str) -> str:
        source = self.columns.get(name, OwnColumn()).source
        return name if source is None else source

    def reading(self, schema: Schema) -> Schema:
        """Return a job's schema with the site's own encoding, header, and number and date formats.

        Args:
            schema: The job's `[data]` section, which declares the columns.
        """
        own = {"decimal", "thousands", "encoding", "header", "date_format"}
        return schema.model_copy(update=self.model_dump(include=own))

    def read(self, source: "Table", names: Sequence[str]) -> "pd.DataFrame":
        """Read a job's columns from one of the site's tables.

        Args:
            source: A data frame, or the path of a file.
            names: The columns, under the job's names.

        Returns:
            The table under the job's names and spellings.

        Raises:
            UserError: If the file is malformed or lacks a column.
        """
        from flower_raco.core.records.reading import READ_FROM, read_columns, source_name

        table = self.translated(read_columns(source, [*map(self.own_name, names)], self), names)
        table.attrs[READ_FROM] = source_name(source)
        return table

    def translated(self, table: "pd.DataFrame", names: Sequence[str]) -> "pd.DataFrame":
        """Return a copy of a table with the job's column names and spellings.

        The ids in the `person` column are never respelt. Respelling them could only merge people or
        lose them.

        Args:
            table: The site's columns, in the order of `names`.
            names: The job's names for those columns.
        """
        table = table.set_axis(list(names), axis=1)
        number_format = NumberFormat.of(self.decimal, self.thousands)
        for name in names:
            entry = self._entry_for(name, names)
            if (entry.spellings or entry.separator) and self.own_name(name) != self.person:
                table[name] = entry.respelt(table[name], number_format)
        return table

    def _entry_for(self, name: str, names: Sequence[str]) -> OwnColumn:
        """Return the `[columns]` entry for the column `name`, one of the job's columns `names`.

        If no entry has exactly that name, names are compared by `title_key`, as those in a file's
        header are. This looser match applies only to entries that rename nothing, and that match
        none of the job's other columns exactly.
        """
        similar = (
            entry
            for key, entry in self.columns.items()
            if key not in names
            and title_key(key) == title_key(entry.source or key) == title_key(name)
        )
        return self.columns.get(name) or next(similar, OwnColumn())


def _read_key(path: Path) -> MaskKey:
    """Read a secret key for masking replies, or raise a `Refusal` if the file cannot be read."""
    try:
        return MaskKey(read_secret(path))
    except OSError as error:
        raise Refusal(Code.NO_SITE_FILE, f"cannot read the key {path}: {error.strerror}") from None


def _resolved(folder: Path, settings: _WithPaths) -> _WithPaths:
    """Copy the settings, with `~` expanded and relative paths resolved against `folder`."""
    paths = {key: folder / value.expanduser() for key, value in settings if isinstance(value, Path)}
    return settings.model_copy(update=paths)
