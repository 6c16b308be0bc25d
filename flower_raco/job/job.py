"""The job file: its tables as settings, and how it is read, changed and written."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from flower_raco.constraints.algebra import Inequalities, crossings_for
from flower_raco.constraints.custom import Custom
from flower_raco.constraints.named import Constraint
from flower_raco.constraints.registry import CONSTRAINTS
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import (
    FORMAT_VERSION,
    Count,
    Positive,
    Settings,
    optional,
    parse_toml,
    pick,
    read_toml,
)
from flower_raco.core.models.choice import MakeModel, ModelChoice
from flower_raco.core.privacy.plan import MAX_EPSILON, MAX_SITES, Delta, SiteName, Trust
from flower_raco.core.records.embedding import Embedder
from flower_raco.core.spec.columns import ImageColumn, NumberColumn, TextColumn
from flower_raco.core.spec.schema import MAX_FEATURES, Schema
from flower_raco.core.spec.strata import SITE, START, Strata
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.strategies.base import StrategySettings
from flower_raco.strategies.registry import settings_for

MAX_CONSTRAINTS = 100
SET_BY_THE_MODEL = {"additive", "with_indicators"}
"""The keys of the schema that follow from `[model]`, and so stand in no job file."""
Words = Annotated[str, Field(strict=True, max_length=2_000)]
"""What a job says of itself, for its report."""


def as_constraint(given: Any) -> Any:
    """The constraint that a table describes. Anything else is left for pydantic to judge."""
    is_table = isinstance(given, Mapping)
    return pick(given, "kind", CONSTRAINTS).model_validate(given) if is_table else given


class Privacy(Settings):
    """The guarantee that a job asks for. An epsilon of infinity turns the noise off."""

    epsilon: Annotated[float, Field(strict=True)]
    delta: Delta
    trust: Trust = "secure"
    colluders: Annotated[int, Field(strict=True, ge=0)] = 1

    def __init__(self, *given: float, **settings: Any) -> None:
        super().__init__(
            **dict(zip(("epsilon", "delta")[: len(given)], given, strict=True)), **settings
        )

    @field_validator("epsilon")
    @classmethod
    def _is_in_range(cls, epsilon: float) -> float:
        if not (1e-3 <= epsilon <= MAX_EPSILON / 10 or epsilon == math.inf):
            raise ValueError(
                f"must lie between 0.001 and {MAX_EPSILON // 10}, or be inf for no noise"
            )
        return epsilon


class Federation(Settings):
    sites: tuple[SiteName, ...] | int | None = None
    held_out: bool = False
    min_sites: Count | None = optional()

    @field_validator("sites", mode="before")
    @classmethod
    def _names_or_count(cls, sites: Any) -> Any:
        if isinstance(sites, list | tuple) and all(isinstance(name, str) for name in sites):
            if len(set(sites)) < len(sites):
                raise ValueError("a site is named twice")
        elif sites is not None and type(sites) is not int:
            raise ValueError("must be a list of names, or a count")
        count = len(sites) if isinstance(sites, list | tuple) else sites
        if count is not None and not 1 <= count <= MAX_SITES:
            raise ValueError(f"there must be between 1 and {MAX_SITES:,} sites")
        return sites

    @model_validator(mode="after")
    def _has_enough_sites(self) -> Self:
        if self.min_sites and self.count and self.min_sites > self.count:
            raise ValueError(f"min_sites is {self.min_sites}, and there are only {self.count}")
        return self

    def require_sites(self, source: object) -> None:
        """Refuse a job that does not say which real sites, or how many, to wait for."""
        if self.sites is None:
            needed = "[federation] with sites = [their names], or a count"
            raise UserError(f"{source}: real sites need {needed}")

    @property
    def names(self) -> tuple[str, ...]:
        return self.sites if isinstance(self.sites, tuple) else ()

    @property
    def count(self) -> int | None:
        return len(self.sites) if isinstance(self.sites, tuple) else self.sites


class Described(Settings):
    """A run of `describe` from which a job's bounds came. Without an epsilon it was not private."""

    id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    epsilon: Annotated[Positive, Field(le=2 * MAX_EPSILON)] | None = None
    delta: Delta
    person: str | None = None


class Job(Settings):
    """A training's public description, as in a job file."""

    title: Words | None = optional()
    purpose: Words | None = optional()
    owner: Words | None = optional()
    descriptions: tuple[Described, ...] = optional(())
    data: Schema
    privacy: Privacy
    constraints: Annotated[
        tuple[Annotated[SerializeAsAny[Constraint], BeforeValidator(as_constraint)], ...],
        Field(max_length=MAX_CONSTRAINTS),
    ] = ()
    federation: Federation = Federation()
    model: ModelChoice = ModelChoice()
    strategy: SerializeAsAny[StrategySettings] = Field(default={}, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _features_follow_the_model(cls, given: Any) -> Any:
        """Set the schema's `SET_BY_THE_MODEL` keys, since a site encodes by the schema alone."""
        if not isinstance(given, Mapping) or "data" not in given:
            return given
        try:
            model = ModelChoice.model_validate(given.get("model", {}))
        except ValidationError:  # It is raised again in its turn, with the name of its key.
            model = ModelChoice()
        data = _with_keys(given["data"], additive=model.kind == "additive", with_indicators=False)
        try:
            plain = Schema.model_validate(data)
        except ValidationError:
            return {**given, "data": data}
        if _has_indicators(plain, model, given.get("strategy")):
            return {**given, "data": _with_keys(data, with_indicators=True)}
        return {**given, "data": plain}

    @model_validator(mode="before")
    @classmethod
    def _encoders_are_pinned(cls, given: Any) -> Any:
        """Read the encoders that the job only names. A plan, which a message holds, never does."""
        return _with_pinned_encoders(given, OwnerEmbedder())

    @field_validator("strategy", mode="plain")
    @classmethod
    def _fits_the_model(cls, given: Any, info: ValidationInfo) -> Any:
        if not {"data", "model"} <= set(info.data):  # Their own errors come first.
            return given
        return settings_for(given, info.data["data"], info.data["model"])

    @model_validator(mode="after")
    def _constraints_fit_the_data(self) -> Self:
        if self.strategy.name == "qop" and self.constraints:
            way = "take them out" + (', or use strategy.name = "raco"' if self.data.classes else "")
            raise ValueError(f"qop takes no rate constraints; {way}")
        if self.strategy.name == "qop" and self.federation.held_out:
            raise ValueError(
                "qop checks its model on people whom it sets aside, and takes no held_out"
            )
        # Until the sites are known, constraints that name one are taken at their word.
        later = not self.federation.names
        sites = self.federation.names or ("1", "2")
        for number, constraint in enumerate(self.constraints, 1):
            if not (later and isinstance(constraint, Custom) and SITE in constraint.columns):
                self._compile(number, crossings_for([self._groups(constraint)]), sites)
        return self

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        changes: Iterable[str] = (),
        *,
        embedder: Embedder | None = None,
    ) -> Self:
        """Read a job file, with changes such as `"privacy.epsilon=3"`.

        A real site gives its `embedder`, so that only encoders which it has approved are read.
        """
        table = read_toml(Path(path))
        for change in changes:
            _apply(change, table)
        if isinstance(table.get("data"), Mapping) and "additive" in table["data"]:
            raise UserError(f'{path}: data: for curves, set model.kind = "additive" instead')
        if isinstance(table.get("data"), Mapping) and "with_indicators" in table["data"]:
            raise UserError(f"{path}: data: take out with_indicators, and set model.indicators")
        if isinstance(table.get("data"), Mapping) and "for_query" in table["data"]:
            raise UserError(f"{path}: data: take out for_query, which a query sets itself")
        return cls.checked(_with_pinned_encoders(table, embedder) if embedder else table, path)

    def with_changes(self, changes: Iterable[str]) -> Self:
        """A copy with changes such as `"privacy.epsilon=3"`, as `load` takes them."""
        table = parse_toml(self.to_toml())
        del table["format_version"]
        # A key that a constraint leaves out stays out, so that a stopped run can supply it.
        table["constraints"] = [
            {"kind": each.kind, **each.model_dump(exclude_unset=True)} for each in self.constraints
        ]
        for change in changes:
            _apply(change, table)
        return self.checked(table, "the job")

    def replace(self, **tables: Any) -> Self:
        """A copy in which these tables, such as `constraints` or `privacy`, are replaced."""
        return self.checked({**dict(self), **tables}, "the job")

    def to_toml(self) -> str:
        """The job file's text, with defaults spelt out so that a later version reads it alike."""
        table = {"format_version": FORMAT_VERSION, **self.model_dump(exclude_none=True)}
        for key in SET_BY_THE_MODEL:
            table["data"].pop(key, None)
        table["data"]["columns"] = {
            name: column.model_dump(exclude_defaults=True)
            for name, column in self.data.columns.items()
        }
        return tomli_w.dumps(table)

    @property
    def crossings(self) -> tuple[tuple[str, ...], ...]:
        return crossings_for(map(self._groups, self.constraints))

    @property
    def needs_start(self) -> bool:
        """Whether a constraint compares with the predictions of the run that it starts from."""
        return any(START in crossing for crossing in self.crossings)

    def inequalities(
        self, sites: Sequence[str], absent: Collection[str] = (), label_apart: bool = False
    ) -> list[Inequalities]:
        """Each constraint as arrays over the strata of a training with these sites.

        `absent` sites form no group, unless that leaves just one and so nothing to compare.
        `label_apart` is as the training's plan has it.
        """
        skipped = frozenset(absent if len(sites) - len(absent) > 1 else ())
        layout = self.crossings, tuple(sites), skipped, label_apart
        return [self._compile(n, *layout) for n in range(1, len(self.constraints) + 1)]

    def _groups(self, constraint: Constraint) -> list[str]:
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
        constraint = self.constraints[number - 1]
        try:
            return constraint.inequalities(Strata(self.data, crossings, sites, absent, label_apart))
        except ValueError as error:
            raise UserError(f"constraints[{number}] ({constraint.kind}): {error}") from None


def _with_pinned_encoders(tables: Any, embedder: Embedder) -> Any:
    """Add the size and the digest of each encoder that a job's tables only name."""

    def pinned(entry: Any) -> Any:
        keys = set(entry) if isinstance(entry, Mapping) else set()
        takes = next((kind.takes for kind in (ImageColumn, TextColumn) if kind.takes in keys), None)
        if not (takes and isinstance(entry[takes], str)) or {"size", "digest"} <= keys:
            return entry
        encoder = dataclasses.replace(embedder, device="cpu").load(entry[takes], takes)
        return {"size": encoder.size, "digest": encoder.digest, **entry}

    data = tables.get("data") if isinstance(tables, Mapping) else None
    if not (isinstance(data, Mapping) and isinstance(data.get("columns"), Mapping)):
        return tables
    columns = {name: pinned(entry) for name, entry in data["columns"].items()}
    return {**tables, "data": {**data, "columns": columns}}


def _with_keys(data: Any, **keys: bool) -> Any:
    """A schema, or its table, with these keys. Anything else is left for pydantic to judge."""
    if isinstance(data, Schema) and any(getattr(data, key) != keys[key] for key in keys):
        data = {key: getattr(data, key) for key in data.model_fields_set}
    return {**data, **keys} if isinstance(data, Mapping) else data


def _has_indicators(plain: Schema, model: ModelChoice, strategy: Any) -> bool:
    """Whether a job's numbers and dates get indicators.

    Stored jobs say "auto" too, so a change to what that comes to needs a migration.

    Args:
        plain: The job's schema without indicators.
        model: The job's `[model]`.
        strategy: The job's `[strategy]`, as a table or as settings.
    """
    count = sum(isinstance(column, NumberColumn) for column in plain.features.values())
    if plain.for_query or not count:  # A query's records note their empty cells as codes.
        return False
    if model.indicators != "auto":
        return model.indicators
    keys = dict(strategy) if isinstance(strategy, Mapping | StrategySettings) else {}
    # The published QOP's noise grows with every feature, whether or not any row uses it.
    is_published_qop = (keys.get("name"), keys.get("variant")) == ("qop", "published")
    if model.family.is_user_code or is_published_qop:
        return False
    # A table that can be whitened without indicators would lose more by them than it gains.
    is_narrow = model.family.has_coefficients and plain.width <= MAX_MOMENTS_WIDTH
    return plain.width + count <= (MAX_MOMENTS_WIDTH if is_narrow else MAX_FEATURES)


JobSource = Job | Mapping[str, Any] | str | PathLike[str]


def as_job(source: JobSource, model: MakeModel | None = None) -> Job:
    """The job from a `Job`, its tables or a path. `model` replaces the one that the job names."""
    job = Job.checked(source, "the job") if isinstance(source, Job | Mapping) else Job.load(source)
    if model is None:
        return job
    kept = job.model.model_dump(include={"factory", "micro_batch", "indicators"}, exclude_none=True)
    return job.replace(model={**kept, "module": model})


def value_of(text: str) -> Any:
    """A TOML value from the command line, where a bare word is text."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        return text.strip() or text


def _apply(change: str, table: dict[str, Any]) -> None:
    """Set a dotted key. A number picks from a list, counting from 1."""
    key, equals, text = change.partition("=")
    if not equals:
        raise UserError(f"--set {change}: write KEY=VALUE, as in privacy.epsilon=3")
    *steps, last = key.strip().replace("[", ".").replace("]", "").split(".")
    place: Any = table
    try:
        for step in steps:
            if isinstance(place, list):
                place = dict(enumerate(place, 1))[int(step)]
            else:
                place = place.setdefault(step, {})
        place[last] = value_of(text)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"--set {change}: the job has no table {'.'.join(steps)!r}; lists count from 1, "
            "as in constraints.1.bound=0.02"
        ) from None
