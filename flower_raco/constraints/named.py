"""The base class of every constraint."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, field_validator

from flower_raco.constraints.algebra import Inequalities, Inequality, Rate, Scope
from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.settings import Name, Number, Settings
from flower_raco.core.spec.strata import PREDICTION, SITE, START, Partition, Strata
from flower_raco.core.spec.values import Value


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


OneOrMore = BeforeValidator(_as_list)
Columns = Annotated[tuple[Name, ...], OneOrMore]


class Constraint(Settings, ABC):
    """A bound on a figure that is made of rates of the model's hard predictions."""

    kind: str
    bound: Number
    name: str | None = None
    on: Literal["records", "population"] = "population"
    """Whether the bound is on the training records, or on new records from the same source."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The group columns on which the constraint's rates depend."""

    @abstractmethod
    def lines(self, partition: Partition) -> Iterator[Inequality]:
        """The figures that the constraint limits. The worst of them must be within the bound."""

    @property
    @abstractmethod
    def is_floor(self) -> bool: ...

    def reads(self, label: str) -> bool:
        """Whether any of the constraint's rates may depend on the label, which has this name."""
        return True

    def scope(self, partition: Partition) -> Scope:
        """What the constraint counts, beyond what its lines say.

        Args:
            partition: The strata of the constraint's columns.
        """
        return Scope(is_by_site=SITE in self.columns)

    @property
    def title(self) -> str:
        return self.name or self.kind.replace("_", " ")

    @property
    def reach(self) -> tuple[float, float]:
        """The least and the most that the constraint's figure can be."""
        return 0.0, 1.0

    def inequalities(self, strata: Strata) -> Inequalities:
        partition = strata.partition_for(self.columns)
        return Inequalities(
            self.lines(partition),
            partition,
            self.title,
            self.bound,
            self.is_floor,
            self.reach,
            on_population=self.on == "population",
            reads_label=self.reads(partition.label),
            scope=self.scope(partition),
        )


Measure = tuple[str, Mask, Mask]
"""A rate before it is split by group: its name, its event, and the records that it is among."""


class _Group(NamedTuple):
    name: str
    members: Mask
    is_undeclared: bool = False

    def rate(self, measure: Measure) -> Rate:
        what, of, among = measure
        return Rate(of, among & self.members, what, self.name, self.is_undeclared)


class Named(Constraint):
    bound: Annotated[Number, Field(ge=0, le=1)]
    by: Columns = ()
    undeclared: Literal["group", "exclude"] = "group"
    """Whether the rows of an empty or undeclared group are bounded as a group, or not at all."""
    floor: ClassVar[bool] = False

    @field_validator("by")
    @classmethod
    def _once_each(cls, by: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(by))

    @property
    def columns(self) -> tuple[str, ...]:
        return self.by

    @property
    def is_floor(self) -> bool:
        return self.floor

    @property
    def title(self) -> str:
        by = " by " + " and ".join(name.lstrip("@") for name in self.by) if self.by else ""
        return self.name or super().title + by

    @abstractmethod
    def measures(self, partition: Partition) -> Iterator[Measure]: ...

    def chosen(self, partition: Partition) -> Sequence[Value]:
        """The classes whose rates are bounded, or none if all classes are treated alike."""
        return ()

    def scope(self, partition: Partition) -> Scope:
        return Scope(
            classes=self.chosen(partition),
            groups=sum(1 for _ in partition.groups(self.by)),
            is_by_site=SITE in self.by,
            undeclared=partition.undeclared(self.by),
            excludes_undeclared=self.undeclared == "exclude",
        )

    def lines(self, partition: Partition) -> Iterator[Inequality]:
        """A line for each rate in each group, so that the bound is on the rate itself."""
        groups = self._groups(partition)
        for measure in self.measures(partition):
            for group in groups:
                rate = group.rate(measure)
                yield Inequality(f"{rate.what} for {rate.group}", [(1, rate)])

    def _groups(self, partition: Partition) -> list[_Group]:
        groups = [_Group(*each) for each in partition.groups(self.by)]
        undeclared = partition.undeclared(self.by)
        if undeclared and self.undeclared == "group":
            name, members = undeclared
            if SITE not in self.by:
                return [*groups, _Group(name, members, is_undeclared=True)]
            for site, at_site in partition.groups([SITE]):
                groups.append(_Group(f"{site}, {name}", members & at_site, is_undeclared=True))
        return groups


class Compared(Named):
    """A bound on the gap in a rate between groups."""

    by: Annotated[Columns, Field(min_length=1)]
    compare: Literal["pairs", "rest"] = "pairs"

    def lines(self, partition: Partition) -> Iterator[Inequality]:
        groups = self._groups(partition)
        for measure in self.measures(partition):
            rates = [group.rate(measure) for group in groups]
            if self.compare == "pairs":
                yield from (self.line(*pair) for pair in permutations(rates, 2))
                continue
            for rate, group in zip(rates, groups, strict=True):
                rest = _Group(f"all but {group.name}", ~group.members).rate(measure)
                yield from (self.line(rate, rest), self.line(rest, rate))

    def line(self, higher: Rate, lower: Rate) -> Inequality:
        about = f"gap in the {higher.what}, {higher.group} above {lower.group}"
        return Inequality(about, [(1, higher), (-1, lower)])


class _OnClasses(Named):
    """A constraint on the chosen classes: by default the second of two, or each of more."""

    classes: Annotated[tuple[Value, ...], OneOrMore] = ()

    def chosen(self, partition: Partition) -> Sequence[Value]:
        return self.classes or _informative(partition.classes)


class _Selection(_OnClasses):
    def reads(self, label: str) -> bool:
        return False

    def measures(self, partition: Partition) -> Iterator[Measure]:
        for value in self.chosen(partition):
            predicted = partition.where(PREDICTION, value)
            yield f"rate of predicting {value}", predicted, partition.everyone


class PerClass(_OnClasses):
    """A constraint on a rate that sets predicting each chosen class against being of it."""

    def measures(self, partition: Partition) -> Iterator[Measure]:
        for value in self.chosen(partition):
            actual = partition.where(partition.label, value)
            yield self.measure(value, partition.where(PREDICTION, value), actual)

    @abstractmethod
    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure: ...


class _Recall(PerClass):
    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"recall of {value}", predicted, actual


class DemographicParity(Compared, _Selection):
    """A ceiling on the gap between groups in how often a class is predicted."""

    kind: Literal["demographic_parity"] = "demographic_parity"


class EqualOpportunity(Compared, _Recall):
    """A ceiling on the gap between groups in recall."""

    kind: Literal["equal_opportunity"] = "equal_opportunity"


class EqualizedOdds(Compared):
    """A ceiling on the gap between groups in how often a class is predicted, within each label."""

    kind: Literal["equalized_odds"] = "equalized_odds"

    def measures(self, partition: Partition) -> Iterator[Measure]:
        for label in partition.classes:
            for value in _informative(partition.classes):
                what = f"rate of predicting {value} when the label is {label}"
                predicted = partition.where(PREDICTION, value)
                yield what, predicted, partition.where(partition.label, label)


class AccuracyParity(Compared):
    """A ceiling on the gap between groups in accuracy."""

    kind: Literal["accuracy_parity"] = "accuracy_parity"

    def measures(self, partition: Partition) -> Iterator[Measure]:
        yield "accuracy", partition.correct, partition.everyone


class ParityRatio(Compared, _Selection):
    """A floor on the lowest selection rate over the highest, as in the four-fifths rule."""

    kind: Literal["parity_ratio"] = "parity_ratio"
    floor: ClassVar[bool] = True

    def line(self, higher: Rate, lower: Rate) -> Inequality:
        about = f"ratio of the {lower.what}, {lower.group} over {higher.group}"
        return Inequality(about, [(1, lower)], over=higher)


class FalseNegativeRate(PerClass):
    """A ceiling on the share of a class's records that are predicted as another class."""

    kind: Literal["false_negative_rate"] = "false_negative_rate"

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"false negative rate of {value}", ~predicted, actual


class FalsePositiveRate(PerClass):
    """A ceiling on the share of the other classes' records that are predicted as a class."""

    kind: Literal["false_positive_rate"] = "false_positive_rate"

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"false positive rate of {value}", predicted, ~actual


class PositiveRate(_Selection):
    """A ceiling on how often a class is predicted."""

    kind: Literal["positive_rate"] = "positive_rate"


class Coverage(_Selection):
    """A floor on how often a class is predicted."""

    kind: Literal["coverage"] = "coverage"
    floor: ClassVar[bool] = True


class Recall(_Recall):
    """A floor on the share of a class's records that are predicted as it."""

    kind: Literal["recall"] = "recall"
    floor: ClassVar[bool] = True


class Precision(PerClass):
    """A floor on the share of a class's predictions that are right."""

    kind: Literal["precision"] = "precision"
    floor: ClassVar[bool] = True

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"precision of {value}", actual, predicted


class Churn(Named):
    """A ceiling on disagreement with a column of earlier predictions.

    By default they are those of the run from which the training starts.
    """

    kind: Literal["churn"] = "churn"
    column: str = START

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.by, self.column)

    def reads(self, label: str) -> bool:
        return self.column == label

    def measures(self, partition: Partition) -> Iterator[Measure]:
        known = partition.where(self.column, *partition.classes)
        changed = known.copy()
        for value in partition.classes:
            changed &= ~(partition.where(self.column, value) & partition.where(PREDICTION, value))
        earlier = "the earlier model" if self.column == START else self.column
        yield f"disagreement with {earlier}", changed, known


def _informative(classes: Sequence[Value]) -> Sequence[Value]:
    """The classes worth a rate: of two, only the second, since the first's rate follows from it."""
    return classes[1:] if len(classes) == 2 else classes
