"""The public description of a data table, and of its file's separator, header and sheet.

Encoding uses the schema and nothing else, so it learns nothing from the private data.
"""

import encodings
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from encodings.aliases import aliases
from functools import cached_property
from itertools import chain
from pkgutil import iter_modules
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from flower_raco.core.base.settings import Count, Name, Number, Settings, optional
from flower_raco.core.spec.clusters import (
    MAX_CLUSTERED_WIDTH,
    ClusterColumn,
    ClusterSearch,
    as_column_or_clusters,
)
from flower_raco.core.spec.columns import (
    FIRST_SPECIAL,
    Column,
    ListColumn,
    NumberColumn,
    Symbol,
)
from flower_raco.core.spec.costs import Matrix
from flower_raco.core.spec.external import ExternalOutputs
from flower_raco.core.spec.inputs import Inputs, OneOrSeveral
from flower_raco.core.spec.parsing import DecimalMark, NumberFormat, Thousands
from flower_raco.core.spec.values import Banding, Bands, MergedCategories, Values
from flower_raco.core.spec.weight import Weight

SITE = "@site"
"""The built-in column that holds each record's site. It can define groups, or be the `person`."""
MAX_FEATURES = 50_000
"""The most features in an encoded row."""
MAX_COLUMNS = 2 * MAX_FEATURES
"""The most columns in a file, including those that the job ignores."""
MAX_CLASSES = 1_000
MAX_RANGES = 5_000
"""The most prefixes and ranges of codes in a job. A cell may be compared with them all."""
MAX_INTERACTIONS = 200
"""The most interactions in a `pairs` model. Each is a feature that a site computes for each row."""
_MAX_DATE_FORMATS = 10
_MAX_CLUSTER_COLUMNS = 4
"""The most columns of clusters in a job. A site encodes its table once more for each."""
PIECES = 8
"""The number of equal intervals on which an additive model's shape function is linear.

More would fit a shape more closely, but each adds a parameter with noise of its own.
"""


_CODECS = {m.name for m in iter_modules(encodings.__path__) if not m.name.endswith("_codec")}


def _text_encoding(name: str) -> str:
    """Validate the name of a text encoding.

    Python caches every name that it looks up, so a peer could fill the memory with invented ones. A
    name is therefore looked up only if it is a known codec.
    """
    normalised = encodings.normalize_encoding(name).lower()
    if (codec := aliases.get(normalised, normalised)) in _CODECS:
        with suppress(LookupError):
            "a".encode(codec)
            return name
    raise ValueError(f'{name!r} is unknown; try "utf-8", "cp1252" or "utf-16"')


def _date_formats(given: Any) -> str | tuple[str, ...]:
    """Validate one `strptime` format or several, by checking that a year survives a round trip."""
    day, formats = date(2001, 2, 1), given if isinstance(given, list | tuple) else [given]
    with suppress(TypeError, ValueError, re.error):
        if 0 < len(formats) <= _MAX_DATE_FORMATS and all(len(each) <= 50 for each in formats):
            years = {datetime.strptime(day.strftime(each), each).year for each in formats}
            if years == {day.year}:
                return given if isinstance(given, str) else tuple(given)
    raise ValueError(f'must be a format such as "%d/%m/%Y", or a list of up to {_MAX_DATE_FORMATS}')


Encoding = Annotated[str, AfterValidator(_text_encoding)]
Bound = Annotated[Number, Field(ge=-1e9, le=1e9)]
DateFormat = Annotated[
    str | tuple[str, ...], PlainValidator(_date_formats), PlainSerializer(lambda given: given)
]
Header = Annotated[tuple[Name, ...], Field(max_length=MAX_COLUMNS)]
"""The names of a file's columns in order, for a file without a header row."""
AnyColumn = Annotated[SerializeAsAny[Column], BeforeValidator(as_column_or_clusters)]


class Schema(Settings):
    """The `[data]` section of a job: the label, the columns and how their cells are written."""

    label: Name
    """The column to predict."""
    classes: Values = Field((), exclude_if=lambda values: not values or isinstance(values, Bands))
    """The label's classes. It is empty for regression."""
    bands: Banding = optional(())
    """Intervals that turn a numeric label into classes. If set, they are the `classes`."""
    range: tuple[Bound, Bound] | None = optional()
    """The public bounds of the label, for regression."""
    unit: Symbol | None = optional()
    """The unit that the cells of a numeric label may carry, as for a column."""
    columns: dict[Name, AnyColumn] = Field(default_factory=dict)
    """The columns that are features or define groups, by name."""
    input: OneOrSeveral | None = optional()
    """The arrays that a network takes instead of features from `columns`."""
    person: Name | None = None
    """The column of people's ids. Rows that share an id are protected together.

    With `SITE`, all of a site's rows are one person's, so its whole table is protected.
    """
    weight: Weight | None = optional()
    """The column that says how much each row counts in the loss and in every rate."""
    rows: Annotated[Count, Field(le=10**9)] | None = None
    """A public estimate of the number of rows."""
    decimal: DecimalMark = "."
    """The decimal separator in cells of text."""
    thousands: Thousands | None = optional()
    """The thousands separator in cells of text, or None if the job does not say."""
    encoding: Encoding = "utf-8"
    """The text encoding of the files."""
    header: Header = optional(())
    """The names of all columns in order, for files without a header row."""
    date_format: DateFormat | None = optional()
    """The `strptime` format of dates that are not in ISO 8601, or several to try in order."""
    drafted: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether the schema was drafted from private data and not yet checked against public facts."""
    additive: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether each number and date gets a piecewise linear function, for an additive model.

    A job sets this from its model's kind.
    """
    interactions: Annotated[int, Field(strict=True, ge=0, le=MAX_INTERACTIONS)] = optional(0)
    """The most interactions that training may add to a `pairs` model. A job's model sets it."""
    with_indicators: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether numbers and dates get a missing-value feature. A job's `model.indicators` sets it."""
    costs: Matrix = optional(())
    """The cost of each prediction (column) for each label (row). A job's `[costs]` sets it."""
    for_query: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether records store if each number was an integer, a fraction or empty, as queries need."""
    cluster_search: ClusterSearch | None = optional()
    """The size of the sums that look for clusters, in the query `cluster`."""
    external: ExternalOutputs | None = optional()
    """The columns with an external model's outputs, which records then hold instead of features."""
    labelled: Annotated[bool, Field(strict=True)] = optional(True)
    """Whether the label is read. In a validation without labels, every row has the first class."""

    @field_validator("columns", mode="before")
    @classmethod
    def _are_not_too_many(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and len(given) > MAX_COLUMNS:
            raise ValueError(f"there are {len(given):,}, and the limit is {MAX_COLUMNS:,}")
        return given

    @model_validator(mode="after")
    def _copy_bands_to_classes(self) -> Self:
        if self.bands and (self.range or self.classes not in ((), self.bands)):
            raise ValueError("the label's bands are its classes; take out `classes` or `range`")
        vars(self)["classes"] = self.bands or self.classes
        return self

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        NumberFormat.of(self.decimal, self.thousands)
        if self.range and self.classes:
            raise ValueError("give either classes, or a range for regression, not both")
        if self.range and self.range[1] - self.range[0] < 1e-6:
            raise ValueError("range must be [lowest, highest], at least 1e-6 apart")
        if self.unit and not (self.range or self.bands):
            raise ValueError("only a label with a range or bands has a unit")
        if self.costs and len(self.costs) != len(self.classes):
            raise ValueError("costs must have a row for each class")
        if not self.range and not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ValueError(
                f"classes must list between 2 and {MAX_CLASSES:,} values; regression takes a range"
            )
        for role, name in (("label", self.label), ("person", self.person)):
            if name in self.columns:
                raise ValueError(f"{name!r} is the {role}; take it out of [data.columns]")
            readers = (
                entry for entry, column in self.stored_columns.items() if column.source == name
            )
            if name is not None and not (self.for_query and role == "label"):
                for entry in readers:
                    raise ValueError(f"{entry!r} cannot be from {name!r}, which is the {role}")
        if self.person == self.label:
            raise ValueError("person and label must be different columns")
        if reserved := [name for name in (*self.names, *self.columns) if name.startswith("@")]:
            raise ValueError(f"a column's name cannot start with @, as {reserved[0]!r} does")
        if self.inputs:
            self.inputs.require_usable()
        for name in self.inputs.columns if self.inputs else ():
            others = self.label, self.person, *self.columns, *self.sources.values()
            if name in others or self.read_by_model.count(name) > 1:
                raise ValueError(f"{name!r} is the input, and cannot be another column")
        if self.input and not all(column.categories for column in self.columns.values()):
            raise ValueError("with data.input, columns only define groups, and need categories")
        declared = self.classes, *(column.declared for column in self.stored_columns.values())
        if (
            sum(len(each.ranges) for each in declared if isinstance(each, MergedCategories))
            > MAX_RANGES
        ):
            raise ValueError(f"a job may have at most {MAX_RANGES:,} prefixes and ranges of codes")
        if self.width > MAX_FEATURES:
            raise ValueError(
                f"the columns encode to {self.width:,} features and the limit is "
                f"{MAX_FEATURES:,}; declare fewer categories"
                + (", or use the linear model" if self.curves else "")
            )
        return self

    @model_validator(mode="after")
    def _has_usable_clusters(self) -> Self:
        if len(self.cluster_columns) > _MAX_CLUSTER_COLUMNS:
            raise ValueError(f"a job may have at most {_MAX_CLUSTER_COLUMNS} columns of clusters")
        entries = Counter(chain(self.columns, *map(self._clustered_entries, self.cluster_columns)))
        for name, column in self.cluster_columns.items():
            if column.feature and not self.for_query:
                raise ValueError(f"{name!r} holds clusters, which define groups and are no feature")
            if self.input or any(entries[each] > 1 for each in self._clustered_entries(name)):
                raise ValueError(f"the clusters of {name!r} do not fit the job's other columns")
            width = self.clustered_by(column).width
            if width > MAX_CLUSTERED_WIDTH:
                raise ValueError(f"clusters can have at most {MAX_CLUSTERED_WIDTH:,} features")
            column.forms_for(width)
        return self

    @model_validator(mode="after")
    def _weight_has_its_own_column(self) -> Self:
        others = self.label, self.person, *self.columns, *self.sources.values(), *self.read_by_model
        if self.weight and self.weight.column in others:
            raise ValueError(
                f"{self.weight.column!r} is the weight, and cannot also be the label, the person, "
                "a model's input or output, or in [data.columns]"
            )
        return self

    @model_validator(mode="after")
    def _has_columns_to_pair(self) -> Self:
        if self.interactions and (len(self.pairable) < 2 or not self.additive or self.for_query):
            raise ValueError(
                "a pairs model needs two features that are numbers, dates or categories, and are "
                'not monotone; use model.kind = "additive"'
            )
        return self

    @model_validator(mode="after")
    def _suits_a_validation(self) -> Self:
        if self.range and (self.external or not self.labelled):
            raise ValueError(
                "a regression needs its labels, and has no scores or predicted classes"
            )
        if not self.external:
            return self
        if self.features or self.input or self.for_query:
            raise ValueError("with an external model's outputs, columns only define groups")
        if len(self.external.scores) not in (0, self.outputs):
            needed = f"{self.outputs} columns of scores, one for each class in order"
            if self.outputs == 1:
                needed = f"one column of scores, with the probability of {self.classes[1]!r}"
            raise ValueError(f"the job's {len(self.classes)} classes need {needed}")
        for role, name in (("label", self.label), ("person", self.person)):
            if name in self.external.columns:
                raise ValueError(f"{name!r} is the {role}, and cannot be a model's output too")
        return self

    def as_table(self) -> dict[str, Any]:
        """Return the fields that are not empty as a dict, from which to build a modified schema."""
        given = {key: getattr(self, key) for key in type(self).model_fields}
        return {key: value for key, value in given.items() if value not in (None, ())}

    @property
    def number_format(self) -> NumberFormat:
        """The decimal and thousands separators."""
        return NumberFormat.of(self.decimal, self.thousands)

    @property
    def person_column(self) -> str | None:
        """The table column that holds people's ids, if there is one."""
        return None if self.person == SITE else self.person

    @property
    def sources(self) -> dict[str, str]:
        """The table column that each entry of `stored_columns` reads."""
        return {name: column.reads(name) for name, column in self.stored_columns.items()}

    @property
    def cluster_columns(self) -> dict[str, ClusterColumn]:
        """The entries of `columns` that are clusters, which no table holds."""
        return {name: c for name, c in self.columns.items() if isinstance(c, ClusterColumn)}

    @property
    def stored_columns(self) -> dict[str, Column]:
        """The entries that read a table's cells. Clustered columns stand in for their clusters."""
        stored = {n: c for n, c in self.columns.items() if not isinstance(c, ClusterColumn)}
        for name in self.cluster_columns:
            stored |= self._clustered_entries(name)
        return stored

    def _clustered_entries(self, name: str) -> dict[str, Column]:
        """Return the columns behind one column of clusters, under names of their own."""
        return {
            f"{entry} (for {name})": column.model_copy(update={"source": column.reads(entry)})
            for entry, column in self.cluster_columns[name].columns.items()
        }

    def clustered_by(self, clusters: ClusterColumn) -> "Schema":
        """Return the schema that encodes this table's rows as they were when they were clustered.

        Args:
            clusters: A column of clusters.
        """
        kept = "label", "decimal", "thousands", "encoding", "header", "date_format"
        formats = {key: getattr(self, key) for key in kept}
        return Schema(**formats, range=(0, 1), columns=clusters.columns, with_indicators=True)

    @property
    def names(self) -> list[str]:
        """The names of all the table columns that a run reads, with any label first."""
        arrays = self.inputs.columns if self.inputs else []
        weight = self.weight.column if self.weight else None
        others = filter(None, [self.person_column, weight, *arrays])
        label = [self.label] if self.labelled else []
        outputs = self.external.columns if self.external else []
        return list(dict.fromkeys([*label, *self.sources.values(), *others, *outputs]))

    @property
    def inputs(self) -> Inputs | None:
        """The arrays of `data.input`, or None if the model takes a table's features."""
        return Inputs.of(self.input) if self.input else None

    @property
    def read_by_model(self) -> list[str]:
        """The names of the table columns that are needed to make a prediction."""
        if self.external:
            return self.external.columns
        sources = (column.reads(name) for name, column in self.features.items())
        return self.inputs.columns if self.inputs else list(dict.fromkeys(sources))

    @property
    def features(self) -> dict[str, Column]:
        """The entries of `columns` that the model sees."""
        return {name: c for name, c in self.columns.items() if c.feature and not self.input}

    @property
    def from_other_models(self) -> list[str]:
        """The table columns that hold an external model's outputs, as features or to validate."""
        marked = [c.reads(name) for name, c in self.stored_columns.items() if c.model_output]
        return list(dict.fromkeys([*marked, *(self.external.columns if self.external else ())]))

    @property
    def coded(self) -> dict[str, int]:
        """The number of possible codes, for each column that records store as small integers.

        A category's code is its index. For a query, a number also has one of its `codes`, and a
        list has the code 1 if it lists no declared value.
        """
        counts = {}
        for name, column in self.columns.items():
            if column.categories:
                counts[name] = column.width
            elif self.for_query and isinstance(column, NumberColumn):
                counts[name] = FIRST_SPECIAL + len(column.special) + 1
            elif self.for_query and isinstance(column, ListColumn):
                counts[name] = 2
        return counts

    @property
    def curves(self) -> list[str]:
        """The columns that get a piecewise linear shape function, in an additive model.

        Such a column's own feature is followed by `PIECES + 1` hat functions, one for each knot. A
        hat is 1 at its knot and falls to 0 at the neighbouring knots. So at most two hats are not
        0, and they add up to 1. For a cell that has an indicator, all are 0.
        """
        features = self.features.items() if self.additive else ()
        return [name for name, column in features if isinstance(column, NumberColumn)]

    @property
    def pairable(self) -> dict[str, Column]:
        """The features that may interact. A monotone column may not, and so stays monotone."""
        return {
            name: column
            for name, column in self.features.items()
            if (column.categories or isinstance(column, NumberColumn)) and not column.monotone
        }

    @property
    def interaction_slots(self) -> slice:
        """The slice of an encoded row for a `pairs` model's interactions, which the model fills."""
        return slice(self.width - 1 - self.interactions, self.width - 1)

    @property
    def feature_slices(self) -> dict[str, slice]:
        """The slice of an encoded row that each feature column occupies.

        A number's slice holds its own feature, then any hat functions, and last any indicators.
        """
        slices, start = {}, 0
        for name, column in self.features.items():
            width = column.width
            if isinstance(column, NumberColumn):
                width += (PIECES + 1) * self.additive + self.with_indicators
                width += 0 if self.for_query else len(column.special)
            slices[name] = slice(start, start + width)
            start += width
        return slices

    def hats_in(self, features: slice) -> slice:
        """Return the slice of an encoded row that holds a numeric column's hat functions.

        These are the piecewise linear basis of an additive model. The slice is empty unless
        `additive` is set.

        Args:
            features: The column's entry in `feature_slices`.
        """
        return slice(features.start + 1, features.start + 1 + (PIECES + 1) * self.additive)

    @property
    def indicator_slices(self) -> dict[str, slice]:
        """For each number and date that has indicators, their slice of an encoded row.

        There is one for each special value, and then any indicator of a missing value. At most one
        is 1, and the column's other features are then 0. So indicators never make a row's norm
        exceed `radius`.
        """
        slices = self.feature_slices.items()
        numbers = {n: span for n, span in slices if isinstance(self.columns[n], NumberColumn)}
        after_hats = {n: slice(self.hats_in(span).stop, span.stop) for n, span in numbers.items()}
        return {name: span for name, span in after_hats.items() if span.start < span.stop}

    @property
    def all_indicators(self) -> list[int]:
        """The index of every indicator of a special or a missing value."""
        return [
            at for span in self.indicator_slices.values() for at in range(span.start, span.stop)
        ]

    @property
    def indicators(self) -> dict[str, int]:
        """For each number and date, the index of the indicator of an empty or unreadable cell."""
        slices = self.feature_slices.items() if self.with_indicators else ()
        return {n: s.stop - 1 for n, s in slices if isinstance(self.columns[n], NumberColumn)}

    @cached_property
    def width(self) -> int:
        """The number of features in an encoded row, including the constant 1 at its end."""
        of_columns = sum(span.stop - span.start for span in self.feature_slices.values())
        return of_columns + self.interactions + 1

    @cached_property
    def kept(self) -> int:
        """The number of features that `CompactRows` stores for each row.

        A category stores only its one-hot feature that is 1, and a shape function only two hats.
        """
        total = sum(1 if column.categories else column.width for column in self.features.values())
        return total + 2 * len(self.curves) + len(self.all_indicators) + self.interactions + 1

    @cached_property
    def radius(self) -> float:
        """The largest possible L2 norm of an encoded row, without any interactions."""
        total = sum(column.radius**2 for column in self.features.values())
        return math.sqrt(total + len(self.curves) + 1)

    @property
    def outputs(self) -> int:
        """The number of outputs of a linear or built-in model. Two classes need only one logit."""
        return 1 if len(self.classes) <= 2 else len(self.classes)

    @property
    def span(self) -> tuple[float, float]:
        """The range of the targets for least squares.

        Two classes are mapped to -2 and 2, which makes the fitted score approximate a logit.
        """
        return self.range or (-2.0, 2.0)


Separator = Literal[",", ";", "\t", "|"]


class FileLayout(Settings):
    """Where the records are in a CSV file or a workbook, and how the file is written."""

    separator: Separator = ","
    """The character between the cells of a CSV file."""
    header_row: Count = 1
    """The header's row number, from 1. If `header` is set, the first record's row number."""
    header: Header = ()
    """The names of all columns in order, for a file without a header row."""
    sheet: str | None = None
    """The workbook's sheet to read, or None for the first visible one."""
    encoding: Encoding = "utf-8"
    """The text encoding of a CSV file."""
