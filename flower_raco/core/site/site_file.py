"""A site's own names for a job's columns, and its own spellings of their values."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar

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
from flower_raco.core.spec.columns import EncoderName
from flower_raco.core.spec.parsing import PLAIN, DecimalMark, NumberFormat, Thousands, title_key
from flower_raco.core.spec.schema import DateFormat, FileLayout, Schema
from flower_raco.core.spec.strata import NO_EARLIER_MODEL, START
from flower_raco.core.spec.values import CategoryMerging

if TYPE_CHECKING:
    import pandas as pd

    from flower_raco.core.records.reading import Table


class OwnColumn(Settings):
    """One entry of a site file's `[columns]`, which stands under the name that jobs use."""

    source: str | None = optional(key="from")
    """The column's name in the site's files."""
    spellings: CategoryMerging = optional(())
    """For some values that jobs use, what the site's files have in their place."""

    def respelt(self, cells: "pd.Series", number_format: NumberFormat) -> "pd.Series":
        """The column in a job's spellings. Each cell is looked up alone, and others stay."""
        import numpy as np
        import pandas as pd

        from flower_raco.core.records import encoding
        from flower_raco.core.records.cells import stored
        from flower_raco.core.spec import parsing

        words = [
            word.replace(".", number_format.decimal)
            if np.isfinite(parsing.number(word, PLAIN))
            else word
            for word in map(str, self.spellings)
        ]
        codes = encoding.codes(cells, self.spellings, number_format).tolist()
        pairs = zip(codes, stored(cells), strict=True)
        each = (words[code] if code < len(words) else cell for code, cell in pairs)
        return pd.Series(np.fromiter(each, object, len(cells)), cells.index, object)


NameOrEntry = Annotated[
    OwnColumn, BeforeValidator(lambda given: {"from": given} if isinstance(given, str) else given)
]


def _usable(path: Path) -> Path:
    if "\0" in str(path) or not path.name:
        raise ValueError("must name a file or folder")
    return path


Place = Annotated[Path, AfterValidator(_usable)]
Located = TypeVar("Located", bound=Settings)


def _is_an_address(address: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address, re.ASCII):
        raise ValueError('must be written as "HOST:PORT"')
    return address


Address = Annotated[str, AfterValidator(_is_an_address)]


def _by_name(encoders: object) -> object:
    """In a list of encoders, each stands for itself."""
    return {str(name): name for name in encoders} if isinstance(encoders, list) else encoders


class Serve(Settings):
    """The `[serve]` table of a site file."""

    superlink: Address | None = None
    certificate: Place | None = None
    """The certificate of the SuperLink or its authority.

    Without one, the public authorities are trusted.
    """
    node_key: Place = Path("node.key")
    key: Place = Path("serving.key")
    """The secret key for masks that no SuperNode is given. Peers that pin it rely on this site."""
    approvals: Place = Path("approvals")
    max_rows: Annotated[Count, Field(le=10**9)] = 100_000
    """A public ceiling on each table's rows, from which the deadlines follow."""

    @property
    def public_node_key(self) -> Path:
        return self.node_key.with_name(f"{self.node_key.name.removesuffix('.key')}.pub")


class SiteFile(Policy, FileLayout):
    """A deployed site's settings: its policy, its paths, and how its files are written.

    How they are written is the site's to say, since a coordinator could probe records by it.
    """

    format_version: Literal[1] = 1
    name: SiteName
    data: Place
    held_out: Place | None = None
    loader: FunctionName | None = None
    """A function that reads `data` and `held_out` in place of the built-in reader."""
    decimal: DecimalMark = "."
    thousands: Thousands | None = None
    date_format: DateFormat | None = None
    columns: dict[str, NameOrEntry] = Field({})
    """The site's own names and spellings, under the names that jobs use."""
    ledger: Place = Path("ledger.sqlite")
    key: Place = Path("site.key")
    snapshots: Place = Path("snapshots")
    log: Place = Path("site.log")
    budget: Budget
    limits: Limits = Limits()
    serve: Serve = Serve()
    model: ModelChoice | None = None
    encoders: Annotated[dict[EncoderName, EncoderName], BeforeValidator(_by_name)] = Field({})
    """For each encoder that a job may name, its name on the hub or its folder here."""
    images: Path | None = None
    """The folder below which images' paths lead."""
    cache: Place | None = None
    """A folder in which embeddings are kept from one job to the next."""
    device: DeviceName = "auto"
    allow_value_dependent_networks: Annotated[bool, Field(strict=True)] = False
    """Whether to serve a network whose operations can fail or size an array by a record."""
    _folder: Path = Path()

    @model_validator(mode="after")
    def _has_two_marks(self) -> Self:
        NumberFormat.of(self.decimal, self.thousands)
        return self

    @property
    def folder(self) -> Path:
        return self._folder

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            advice = "name yours with --site, or make one with `flower-raco site init`"
            raise UserError(f"there is no site file {path}; {advice}")
        return cls.checked(read_toml(path), path).beside(path)

    def beside(self, path: Path) -> Self:
        """A copy whose relative paths start from the folder of the site file at `path`."""
        folder = path.absolute().parent
        placed = _within(folder, self).model_copy(update={"serve": _within(folder, self.serve)})
        placed._folder = folder
        return placed

    def require_allowed(self, plan: Plan, site: str) -> None:
        if any(START in crossing for crossing in plan.crossings):
            raise Refusal(Code.DATA, NO_EARLIER_MODEL)
        super().require_allowed(plan, site)

    def require_small(self, plan: Plan, charged: int) -> None:
        self.limits.require_within(plan, charged)

    def own_model(self, plan: Plan, of_app: ModelChoice) -> Model:
        """The site file's network, or else the app's. Any site will train a linear model."""
        choice = (self.model or of_app) if plan.network else ModelChoice()
        if plan.network and choice.family.has_coefficients:
            raise UserError("the job trains a network, and neither the app nor [model] names one")
        return choice.build(plan.data, self.device, self._folder)

    def embedder(self, *, may_download: bool) -> Embedder:
        """How the site embeds. Only its operator's own commands may download, and no message."""
        folders = {
            name: self._folder / Path(own).expanduser() for name, own in self.encoders.items()
        }
        approved = self.encoders | {name: str(f) for name, f in folders.items() if f.is_dir()}
        return Embedder(self.images, self.device, self.cache, approved, may_download)

    def open_ledger(self) -> Ledger:
        ledger = Ledger(self.ledger)
        ledger.set_budget(self.budget)
        return ledger

    def require_servable(self, model: Model) -> None:
        """Refuse a network with which a coordinator could make chosen records overrun a deadline.

        Args:
            model: The site's own model for a plan.
        """
        found = [] if self.allow_value_dependent_networks else model.value_dependent_operations()
        if found:
            raise Refusal(
                Code.NETWORK,
                f"the network's work can depend on a record's values: {'; '.join(found[:5])}. A "
                "coordinator could then tell from an overrun that a record is there. Change the "
                "network, or set allow_value_dependent_networks = true at the top of the site file",
            )

    def open_key(self) -> MaskKey:
        return _opened(self.key)

    def open_serving_key(self) -> MaskKey | None:
        """The key that `site serve` uses in place of `open_key`'s, if the site has one."""
        return _opened(self.serve.key) if self.serve.key.exists() else None

    def own_name(self, name: str) -> str:
        source = self.columns.get(name, OwnColumn()).source
        return name if source is None else source

    def _column(self, name: str, names: Sequence[str]) -> OwnColumn:
        """The entry for one of a job's columns, which are `names`.

        One that renames nothing is found as loosely as a header, unless it is another's own.
        """
        alike = (
            own
            for key, own in self.columns.items()
            if key not in names
            and title_key(key) == title_key(own.source or key) == title_key(name)
        )
        return self.columns.get(name) or next(alike, OwnColumn())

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
        """Give a table the job's column names and spellings in place of the site's own.

        The person's ids are never respelt, since that could only join people or lose them.

        Args:
            table: The site's columns, in the order of `names`.
            names: The job's names for them.

        Returns:
            A new table.
        """
        table = table.set_axis(list(names), axis=1)
        for name in names:
            if (own := self._column(name, names)).spellings and self.own_name(name) != self.person:
                table[name] = own.respelt(
                    table[name], NumberFormat.of(self.decimal, self.thousands)
                )
        return table

    def reading(self, schema: Schema) -> Schema:
        """The job's schema, with this site's own way of writing files."""
        own = {"decimal", "thousands", "encoding", "header", "date_format"}
        return schema.model_copy(update=self.model_dump(include=own))


def _opened(key: Path) -> MaskKey:
    try:
        return MaskKey(read_secret(key))
    except OSError as error:
        raise Refusal(Code.NO_SITE_FILE, f"cannot read the key {key}: {error.strerror}") from None


def _within(folder: Path, settings: Located) -> Located:
    paths = {key: folder / value.expanduser() for key, value in settings if isinstance(value, Path)}
    return settings.model_copy(update=paths)
