"""The `Job` class, which holds a validated job file, and classes for some of its TOML sections."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from flower_raco import wildcards
from flower_raco.constraints.algebra import Inequalities, group_columns_for
from flower_raco.constraints.base import Constraint
from flower_raco.constraints.custom import Custom
from flower_raco.constraints.registry import CONSTRAINTS
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import (
    FORMAT_VERSION,
    Count,
    Number,
    Positive,
    Settings,
    optional,
    parse_toml,
    pick,
    read_toml,
    require_format,
)
from flower_raco.core.models.choice import MakeModel, ModelChoice
from flower_raco.core.privacy.plan import MAX_EPSILON, MAX_SITES, MIN_DELTA, Delta, SiteName, Trust
from flower_raco.core.records.embedding import Embedder
from flower_raco.core.spec.columns import ImageColumn, NumberColumn, TextColumn
from flower_raco.core.spec.schema import MAX_FEATURES, Schema
from flower_raco.core.spec.strata import SITE, START, Strata
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.job.clusters import with_stored_clusters
from flower_raco.job.costs import Costs, matrix_for
from flower_raco.job.writing import job_toml
from flower_raco.strategies.base import StrategySettings
from flower_raco.strategies.monotone import require_monotone_fit
from flower_raco.strategies.registry import settings_for

MAX_CONSTRAINTS = 100
"""The most constraints that a job may have."""
SET_BY_THE_MODEL = {"additive", "interactions", "with_indicators", "costs"}
"""The `[data]` settings that follow from other sections, and so never appear in a job file."""
_Text = Annotated[str, Field(strict=True, max_length=2_000)]
"""Free text about a job, which is shown at the top of its report."""
_RESERVED_DATA_KEYS = {
    "additive": 'remove additive, and set model.kind = "additive" instead',
    "interactions": "remove interactions, and set model.interactions instead",
    "with_indicators": "remove with_indicators, and set model.indicators instead",
    "costs": "costs are a section of their own, [costs]",
    "for_query": "remove for_query; it is set automatically when a query is run",
    "cluster_search": "remove cluster_search, and give `cluster` its --k and --rank",
    "external": "remove external, and give `validate` the model's --scores or --predictions",
    "labelled": "remove labelled, and give `validate` the flag --no-labels",
}
"""The `[data]` settings that a job file must not set, each with advice for the user."""
_PINS = frozenset({"size", "digest"})
"""The keys that tie a text or image column to its encoder's files."""


def as_constraint(given: Any) -> Any:
    """Convert one `[[constraints]]` entry of a job file into the class that its `kind` key names.

    Args:
        given: The entry as a dict, or any other value.

    Returns:
        The constraint. A value that is not a dict is returned unchanged, for pydantic to validate.

    Raises:
        ValueError: If `kind` is unknown, or the other keys are invalid for that kind of constraint.
    """
    is_table = isinstance(given, Mapping)
    return pick(given, "kind", CONSTRAINTS).model_validate(given) if is_table else given


class Privacy(Settings):
    """The differential privacy guarantee that a job asks for: its `[privacy]` section.

    Args:
        *given: `epsilon` and then `delta`, if they are passed by position.
        **settings: The arguments below, by name.

    Keyword Args:
        epsilon: The privacy budget of the whole run, from 0.001 to 1,000. Smaller is more private.
            `math.inf` turns the noise off, for a baseline without privacy.
        delta: The probability with which the guarantee may fail. A run needs at most 0.001. Choose
            a value well below 1 / the number of records. With 0, the training of a linear or
            additive model takes far more noise, and also gives a model with a pure guarantee.
        trust: Who adds the noise. With `"secure"` (default) the sites share the noise and mask
            their replies, with `"local"` each site adds all of it, and with `"trusted"` the
            coordinator adds it.
        colluders: Under `"secure"`, how many sites may collude with the coordinator without
            breaking the guarantee. The default is 1.

    Examples:
        >>> from flower_raco import Privacy
        >>> Privacy(1.0, 1e-5, trust="local")
        Privacy(epsilon=1.0, delta=1e-05, trust='local', colluders=1)
    """

    epsilon: Annotated[float, Field(strict=True)]
    delta: Annotated[Number, Field(ge=0, lt=1)]
    trust: Trust = "secure"
    colluders: Annotated[int, Field(strict=True, ge=0)] = 1

    def __init__(self, *given: float, **settings: Any) -> None:
        by_position = dict(zip(("epsilon", "delta")[: len(given)], given, strict=True))
        super().__init__(**by_position, **settings)

    @field_validator("epsilon")
    @classmethod
    def _check_epsilon(cls, epsilon: float) -> float:
        if not (1e-3 <= epsilon <= MAX_EPSILON / 10 or epsilon == math.inf):
            raise ValueError(f"must be from 0.001 to {MAX_EPSILON // 10}, or inf for no noise")
        return epsilon

    @field_validator("delta")
    @classmethod
    def _check_delta(cls, delta: float) -> float:
        if 0 < delta < MIN_DELTA:
            raise ValueError(f"must be at least {MIN_DELTA:g}, or 0 for a pure guarantee")
        return delta


class Federation(Settings):
    """The sites that take part in a run: a job's `[federation]` section.

    Attributes:
        sites: The names of the sites to wait for, or their number. It is required unless the sites
            are simulated.
        held_out: Whether the model is also evaluated privately on each site's separate test file.
        min_sites: The fewest sites with which the run continues. By default it needs all of them.
        by_site: Whether the report also has each site's own figures, which all parties then see.
    """

    sites: tuple[SiteName, ...] | int | None = None
    held_out: bool = False
    min_sites: Count | None = optional()
    by_site: Annotated[bool, Field(strict=True)] = optional(False)

    @field_validator("sites", mode="before")
    @classmethod
    def _check_sites(cls, sites: Any) -> Any:
        if isinstance(sites, list | tuple) and all(isinstance(name, str) for name in sites):
            if len(set(sites)) < len(sites):
                raise ValueError("a site is named twice; list each site once")
        elif sites is not None and type(sites) is not int:
            raise ValueError("must be a list of site names, or the number of sites")
        count = len(sites) if isinstance(sites, list | tuple) else sites
        if count is not None and not 1 <= count <= MAX_SITES:
            raise ValueError(f"there must be between 1 and {MAX_SITES:,} sites")
        return sites

    @model_validator(mode="after")
    def _check_min_sites(self) -> Self:
        if self.min_sites and self.count and self.min_sites > self.count:
            raise ValueError(
                f"min_sites is {self.min_sites}, but there are only {self.count} sites"
            )
        return self

    def require_sites(self, source: object) -> None:
        """Check that the job says which sites to wait for, as it must unless they are simulated.

        Args:
            source: The job's path or name, for the message.

        Raises:
            UserError: If `sites` is not set.
        """
        if self.sites is None:
            advice = "set sites in [federation] to a list of their names, or to their number"
            raise UserError(f"{source}: to run on real sites, {advice}")

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the sites. It is empty if the job gives only their number, or nothing."""
        return self.sites if isinstance(self.sites, tuple) else ()

    @property
    def count(self) -> int | None:
        """The number of sites, or None if the job does not say."""
        return len(self.sites) if isinstance(self.sites, tuple) else self.sites


QueryKind = Literal["description", "clustering"]
"""What a job took from a private query: its columns' bounds, or a column of clusters."""


class DescribeRun(Settings):
    """A private query that a job builds on: a run of `describe` or of `cluster`.

    Attributes:
        id: The query run's id.
        epsilon: The epsilon that the query spent, or None if it was not private.
        delta: The delta that the query spent.
        person: The query's `person` column, if it protected people rather than single rows.
        split_by: The column whose values made the query's simulated sites, if there was one.
        kind: What the job took from the query.
    """

    id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    epsilon: Annotated[Positive, Field(le=2 * MAX_EPSILON)] | None = None
    delta: Delta
    person: str | None = None
    split_by: str | None = optional()
    kind: QueryKind = optional("description")


class Job(Settings):
    """The description of a training run: its data, privacy budget, constraints and model.

    The arguments are the top-level keys and the sections of a job file (TOML), and each section can
    be given as a dict. Everything in a job is treated as public, so do not copy ranges or
    categories from private data. A job is immutable; `replace` returns a changed copy.

    Args:
        data: The label, its classes, and the columns with their ranges or categories.
        privacy: The privacy budget and who is trusted, as a `Privacy` or a dict.
        constraints: Up to 100 constraints, such as `DemographicParity`, a comparison built with
            `rate`, or a dict with a `kind`.
        costs: What each kind of mistake costs, as a `Costs` or a dict. Training minimises the mean.
        federation: The sites that take part, under the keys `sites`, `min_sites`, `held_out` and
            `by_site`.
        model: The kind of model and its settings. The default is a linear model.
        strategy: The training algorithm's `name` and its settings. The default is `"raco"`, or
            `"qop"` for a regression.
        title: A title for the report.
        purpose: What the model is for, to be shown in the report.
        owner: Who is responsible for the model, to be shown in the report.
        descriptions: The queries from which the columns' bounds or clusters came. `describe` and
            `cluster` set this, so that reports can state the queries' privacy cost.
        format_version: The version of the job file's format, if the arguments come from a file.

    Raises:
        ValueError: If a key is unknown or invalid, or if a constraint does not fit the data.

    Examples:
        >>> from flower_raco import DemographicParity, Job, Privacy
        >>> columns = {"age": {"min": 18, "max": 90}, "sex": {"categories": ["F", "M"]}}
        >>> job = Job(
        ...     data={"label": "default", "classes": ["no", "yes"], "columns": columns},
        ...     privacy=Privacy(epsilon=1.0, delta=1e-5),
        ...     constraints=[DemographicParity(by="sex", bound=0.05)],
        ... )
        >>> job.replace(privacy=Privacy(3.0, 1e-5)).privacy.epsilon
        3.0
    """

    title: _Text | None = optional()
    purpose: _Text | None = optional()
    owner: _Text | None = optional()
    descriptions: tuple[DescribeRun, ...] = optional(())
    data: Schema
    privacy: Privacy
    constraints: Annotated[
        tuple[Annotated[SerializeAsAny[Constraint], BeforeValidator(as_constraint)], ...],
        Field(max_length=MAX_CONSTRAINTS),
    ] = ()
    costs: Costs | None = optional()
    federation: Federation = Federation()
    model: ModelChoice = ModelChoice()
    strategy: SerializeAsAny[StrategySettings] = Field(default={}, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _derive_schema_keys(cls, given: Any) -> Any:
        """Set the keys of `SET_BY_THE_MODEL` in the job's `[data]`, to match its `[model]`.

        They must be in `[data]` (the schema), because a site encodes its records by that alone. A
        prefix such as "250*" is put in the schema's terms too.
        """
        if not isinstance(given, Mapping) or "data" not in given:
            return given
        try:
            model = ModelChoice.model_validate(given.get("model", {}))
        except ValidationError:  # Validating the field raises this again, with the key's name.
            model = ModelChoice()
        data = _with_keys(
            wildcards.expanded(given["data"]),
            additive=model.kind in ("additive", "pairs"),
            interactions=model.interactions or 0,
            with_indicators=False,
            costs=(),
        )
        try:
            plain = Schema.model_validate(data)
        except ValidationError:
            return {**given, "data": data}
        has_indicators = _has_indicators(plain, model, given.get("strategy"))
        costs = matrix_for(given.get("costs"), plain)
        if has_indicators or costs:
            return {**given, "data": _with_keys(data, with_indicators=has_indicators, costs=costs)}
        return {**given, "data": plain}

    @model_validator(mode="wrap")
    @classmethod
    def _pin_encoders(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Fill in each pretrained encoder's output size and digest, where the job omits them.

        That means loading the text or image encoder, which only a job does. A plan arrives in a
        message from another machine, so validating a plan never loads an encoder.
        """
        job = validate(_with_pinned_encoders(_with_clusters(given, Path()), OwnerEmbedder()))
        # What the user did not give stays unset, so that a resumed run keeps its stored values.
        for name, entry in _column_entries(given).items():
            if isinstance(entry, Mapping):
                column = job.data.columns[str(name)]
                column.model_fields_set.difference_update(_PINS - set(entry))
        return job

    @model_validator(mode="before")
    @classmethod
    def _check_format_version(cls, given: Any) -> Any:
        """Check and drop `format_version`, which a dict has if it was parsed from a job file."""
        if not isinstance(given, Mapping):
            return given
        tables = dict(given)
        require_format(tables.pop("format_version", FORMAT_VERSION), "it")
        return tables

    @field_serializer("data", mode="wrap")
    def _write_data(self, data: Schema, serialize: SerializerFunctionWrapHandler) -> Any:
        """Mark each literal value that ends in a star, so that it is not read back as a prefix."""
        return wildcards.escaped(serialize(data))

    @field_validator("strategy", mode="plain")
    @classmethod
    def _choose_strategy(cls, given: Any, info: ValidationInfo) -> Any:
        """Validate `[strategy]` with the class that suits its name, the data and the model."""
        if not {"data", "model"} <= set(info.data):  # Let pydantic report their errors first.
            return given
        return settings_for(given, info.data["data"], info.data["model"])

    @model_validator(mode="after")
    def _carry_costs_of_clusters(self) -> Self:
        """Add the queries behind any clusters to `descriptions`, so that reports count them."""
        behind = (each for column in self.data.cluster_columns.values() for each in column.queries)
        queries = tuple(
            dict.fromkeys((*self.descriptions, *map(DescribeRun.model_validate, behind)))
        )
        if self.data.cluster_columns:
            vars(self)["descriptions"] = queries
        return self

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        require_monotone_fit(self.data, self.model.family, self.strategy.name)
        if self.costs:
            self.costs.require_fit(self.data, self.strategy)
        if self.strategy.name == "qop" and self.constraints:
            alternative = ', or use strategy.name = "raco"' if self.data.classes else ""
            raise ValueError(f"qop takes no rate constraints; remove them{alternative}")
        if self.strategy.name == "qop" and not self.privacy.delta:
            raise ValueError("qop, and so any regression, needs a privacy.delta above 0")
        if self.strategy.name == "qop" and self.federation.held_out:
            raise ValueError("qop evaluates on a random split, not on test files; remove held_out")
        if self.strategy.name == "qop" and self.federation.by_site:
            raise ValueError(
                "qop gives no figures by site; `validate` a classifier's run for those"
            )
        # If the sites have no names yet, a custom constraint on a named site is checked later.
        is_unnamed = not self.federation.names
        sites = self.federation.names or ("1", "2")
        for number, constraint in enumerate(self.constraints, 1):
            if not (
                is_unnamed and isinstance(constraint, Custom) and SITE in constraint.rate_columns
            ):
                self._compile(number, group_columns_for([self._group_columns(constraint)]), sites)
        return self

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        changes: Iterable[str] = (),
        *,
        embedder: Embedder | None = None,
    ) -> Self:
        """Read and validate a job file.

        Args:
            path: The TOML file.
            changes: Keys to override, as `--set` takes them, such as `"privacy.epsilon=3"`.
            embedder: What loads the pretrained encoders that the job names. A real site passes its
                own, so that only encoders that it has approved are loaded.

        Returns:
            The job, with the changes applied.

        Raises:
            UserError: If the file cannot be read, a change is malformed, or the job is invalid.
        """
        table = read_toml(Path(path))
        for change in changes:
            _apply_change(change, table)
        table = _with_clusters(table, Path(path).parent)
        for key, advice in _RESERVED_DATA_KEYS.items():
            if isinstance(table.get("data"), Mapping) and key in table["data"]:
                raise UserError(f"{path}: data: {advice}")
        return cls.checked(_with_pinned_encoders(table, embedder) if embedder else table, path)

    def with_changes(self, changes: Iterable[str]) -> Self:
        """Return a copy of the job with single keys overridden.

        Args:
            changes: The keys and their new values, as for `load`, such as `"privacy.epsilon=3"`.

        Raises:
            UserError: If a change is malformed, or makes the job invalid.
        """
        table = parse_toml(self.to_toml())
        # Keys that a constraint omits stay unset, so that a resumed run keeps its stored values.
        table["constraints"] = [
            {"kind": each.kind, **each.model_dump(exclude_unset=True)} for each in self.constraints
        ]
        for change in changes:
            _apply_change(change, table)
        return self.checked(table, "the job")

    def replace(self, **tables: Any) -> Self:
        """Return a copy of the job with whole sections, such as `privacy`, replaced.

        Args:
            **tables: Any of the arguments of `Job`, such as `constraints` or `privacy`.

        Raises:
            UserError: If the new job is invalid.
        """
        return self.checked({**dict(self), **tables}, "the job")

    def with_figures_by_site(self, by_site: bool = True) -> Self:
        """Return the job with `federation.by_site` set.

        Args:
            by_site: If false, the job is returned as it is.

        Raises:
            UserError: If the job's strategy gives no figures by site.
        """
        federation = self.federation.model_copy(update={"by_site": True})
        return self.replace(federation=federation) if by_site else self

    def to_toml(self) -> str:
        """Return the job as the text of a job file.

        Default settings are written out, so that the file keeps its meaning if a default changes.
        """
        table = self.model_dump(exclude_none=True)
        for key in (*SET_BY_THE_MODEL, "cluster_search", "external", "labelled"):
            table["data"].pop(key, None)
        table["data"]["columns"] = {
            name: column.model_dump(exclude_defaults=True)
            for name, column in self.data.columns.items()
        }
        table["data"] = wildcards.escaped(table["data"])
        return job_toml(table)

    @property
    def crossings(self) -> tuple[tuple[str, ...], ...]:
        """The sets of columns by which records are counted, so that the constraints can be checked.

        Each set, such as ("race", "sex"), defines one partition of the records into groups.
        """
        return group_columns_for(map(self._group_columns, self.constraints))

    @property
    def needs_start(self) -> bool:
        """Whether a constraint (such as churn) needs the warm-start model's predictions."""
        return any(START in crossing for crossing in self.crossings)

    def inequalities(
        self, sites: Sequence[str], absent: Collection[str] = (), label_apart: bool = False
    ) -> list[Inequalities]:
        """Return each constraint as inequalities in array form, for a run with these sites.

        The arrays are indexed by stratum (a combination of label and group) and predicted class.

        Args:
            sites: The names of the run's sites.
            absent: The sites that have dropped out. They form no group or segment, unless that
                leaves a bound between sites nothing to compare.
            label_apart: Whether the plan counts the records by label and by group separately, and
                not by their combinations.

        Raises:
            UserError: If a constraint does not fit the data or the sites.
        """
        layout = self.crossings, tuple(sites), frozenset(absent), label_apart
        return [self._compile(n, *layout) for n in range(1, len(self.constraints) + 1)]

    def _group_columns(self, constraint: Constraint) -> list[str]:
        """List the columns, other than the label, that define a constraint's groups of records."""
        if self.data.label in getattr(constraint, "by", ()):
            raise UserError("constraints: `by` cannot be the label; rates are split by it already")
        return [name for name in constraint.columns if name != self.data.label]

    def _compile(
        self,
        number: int,
        crossings: tuple[tuple[str, ...], ...],
        sites: tuple[str, ...],
        absent: frozenset[str] = frozenset(),
        label_apart: bool = False,
    ) -> Inequalities:
        """Return constraint `number` (from 1) in array form. Any error names the constraint."""
        constraint = self.constraints[number - 1]
        try:
            return constraint.inequalities(Strata(self.data, crossings, sites, absent, label_apart))
        except ValueError as error:
            raise UserError(f"constraints[{number}] ({constraint.kind}): {error}") from None


def require_pinned_encoders(tables: Any) -> None:
    """Check that a stored run's job gives the size and the digest of each pretrained encoder.

    Every run is saved with them. Filling them in would download and load whichever encoder the
    folder names, although the folder may come from someone else.

    Args:
        tables: The job's dict.

    Raises:
        ValueError: If an encoder lacks either.
    """
    for name, entry in _column_entries(tables).items():
        if _unpinned_kind(entry):
            raise ValueError(f"the encoder of the column {name!r} lacks its size or its digest")


def _unpinned_kind(entry: Any) -> str | None:
    """Return "text" or "image" if a column names such an encoder without its size and digest."""
    keys = set(entry) if isinstance(entry, Mapping) else set()
    takes = next((kind.takes for kind in (ImageColumn, TextColumn) if kind.takes in keys), None)
    return takes if takes and isinstance(entry[takes], str) and not keys >= _PINS else None


def _with_pinned_encoders(tables: Any, embedder: Embedder) -> Any:
    """Return a job's dict with each pretrained encoder's output size and digest filled in."""

    def pinned(entry: Any) -> Any:
        if not (takes := _unpinned_kind(entry)):
            return entry
        return {**dataclasses.replace(embedder, device="cpu").pins(entry[takes], takes), **entry}

    columns = {name: pinned(entry) for name, entry in _column_entries(tables).items()}
    return {**tables, "data": {**tables["data"], "columns": columns}} if columns else tables


def _with_clusters(tables: Any, folder: Path) -> Any:
    """Return a job's dict with each folder of clusters read. Its path starts from `folder`."""
    columns = with_stored_clusters(_column_entries(tables), folder)
    return {**tables, "data": {**tables["data"], "columns": columns}} if columns else tables


def _column_entries(tables: Any) -> Mapping[str, Any]:
    """Return `[data.columns]` of a job's dict, or nothing if the job has any other form."""
    data = tables.get("data") if isinstance(tables, Mapping) else None
    columns = data.get("columns") if isinstance(data, Mapping) else None
    return columns if isinstance(columns, Mapping) else {}


def _with_keys(data: Any, **keys: object) -> Any:
    """Return `[data]`, given as a `Schema` or a dict, with `keys` set to the given values.

    A value of any other type is returned unchanged, for pydantic to reject.
    """
    if isinstance(data, Schema) and any(getattr(data, key) != keys[key] for key in keys):
        data = {key: getattr(data, key) for key in data.model_fields_set}
    return {**data, **keys} if isinstance(data, Mapping) else data


def _has_indicators(plain: Schema, model: ModelChoice, strategy: Any) -> bool:
    """Decide whether each number or date column gets an indicator: a feature for "is missing".

    The jobs saved with earlier runs can have `model.indicators = "auto"` too. So if the rule for
    "auto" changes, those jobs need a migration in `upgrade.py`.

    Args:
        plain: The job's schema without indicators.
        model: The job's `[model]`.
        strategy: The job's `[strategy]`, as a dict or as a settings object.
    """
    count = sum(isinstance(column, NumberColumn) for column in plain.features.values())
    if plain.for_query or not count:  # A query marks empty cells with codes instead.
        return False
    if model.indicators != "auto":
        return model.indicators
    keys = dict(strategy) if isinstance(strategy, Mapping | StrategySettings) else {}
    # The published QOP's noise grows with every feature, whether or not any row uses it.
    is_published_qop = (keys.get("name"), keys.get("variant")) == ("qop", "published")
    if model.family.is_user_code or is_published_qop:
        return False
    # Indicators must not make a table too wide to whiten, which would cost more than they gain.
    is_narrow = model.family.has_coefficients and plain.width <= MAX_MOMENTS_WIDTH
    return plain.width + count <= (MAX_MOMENTS_WIDTH if is_narrow else MAX_FEATURES)


JobSource = Job | Mapping[str, Any] | str | PathLike[str]
"""A job as the API accepts it: a `Job`, a dict of its sections, or the path of a job file."""


def as_job(source: JobSource, model: MakeModel | None = None) -> Job:
    """Return the `Job` for any of the forms that the API accepts.

    Args:
        source: A `Job`, a dict of its sections, or the path of a job file.
        model: The user's own network, which replaces the model that the job names.

    Raises:
        UserError: If the file cannot be read, or the job is invalid.
    """
    job = Job.checked(source, "the job") if isinstance(source, Job | Mapping) else Job.load(source)
    if model is None:
        return job
    kept = job.model.model_dump(include={"factory", "micro_batch", "indicators"}, exclude_none=True)
    return job.replace(model={**kept, "module": model})


def parse_value(text: str) -> Any:
    """Return a command-line value, parsed as TOML if possible, and as a string otherwise.

    Args:
        text: The value as it was typed, such as `3`, `[64, 32]` or `adam`.
    """
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        return text.strip() or text


def _apply_change(change: str, table: dict[str, Any]) -> None:
    """Apply one override, such as `constraints.1.bound=0.02`, to a job's dict, in place.

    A number in the dotted key is a position in a list, counting from 1.
    """
    key, equals, text = change.partition("=")
    if not equals:
        raise UserError(f"--set {change}: write KEY=VALUE, as in privacy.epsilon=3")
    *steps, last = key.strip().replace("[", ".").replace("]", "").split(".")
    parent: Any = table
    try:
        for step in steps:
            if isinstance(parent, list):
                parent = dict(enumerate(parent, 1))[int(step)]
            else:
                parent = parent.setdefault(step, {})
        parent[last] = parse_value(text)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"--set {change}: the job has no table {'.'.join(steps)!r} (a TOML section); "
            "lists count from 1, as in constraints.1.bound=0.02"
        ) from None
