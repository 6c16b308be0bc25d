"""`Constraint`: the keys and the behaviour that built-in and custom constraints share.

A kind of constraint defines inequalities between rates. This class repeats them in each segment of
`within`, and puts them in array form.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from flower_raco.constraints.algebra import Inequalities, Inequality, Scope
from flower_raco.constraints.within import groups_of, phrase_for, restricted
from flower_raco.core.base.settings import Name, Number, Settings, optional
from flower_raco.core.spec.strata import Partition, Strata

OneOrMore = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
"""A validator that accepts a single value in place of a list."""
Columns = Annotated[
    tuple[Name, ...], OneOrMore, AfterValidator(lambda names: tuple(dict.fromkeys(names)))
]
"""One column name or several. Repeats are dropped."""


class Constraint(Settings, ABC):
    """The base class of all constraints: a bound on a metric of the model's predicted classes.

    Attributes:
        kind: The name by which a job file selects the class.
        bound: The maximum or minimum that is allowed for the metric.
        name: The constraint's name in reports, in place of the default.
        on: "population" applies the bound to new records from the same source as the training
            records. "records" applies it to the training records only.
        within: The columns whose combinations of values define *segments*, such as sites. The bound
            must hold inside each segment, and nothing is compared across them.
    """

    kind: str
    bound: Number
    name: str | None = None
    on: Literal["records", "population"] = "population"
    within: Columns = optional(())

    @model_validator(mode="after")
    def _check_within(self) -> Self:
        for name in self.within:
            if name in self.rate_columns:
                raise ValueError(
                    f"{name!r} is in `within`, so it cannot also be in `by` or in a rate: it has "
                    "only one value among the records that are compared"
                )
        return self

    @property
    @abstractmethod
    def rate_columns(self) -> tuple[str, ...]:
        """The columns that define the constraint's rates, apart from the prediction."""

    @property
    def columns(self) -> tuple[str, ...]:
        """All the columns that the constraint needs: those of its rates, and those in `within`."""
        return (*self.rate_columns, *self.within)

    @property
    def bounds_undeclared(self) -> bool:
        """Whether the bound also applies to records whose category is empty or undeclared."""
        return True

    @property
    @abstractmethod
    def is_floor(self) -> bool:
        """Whether the bound is a minimum. Otherwise it is a maximum."""

    @property
    def title(self) -> str:
        """The constraint's name in reports."""
        return self.name or self.metric_name + phrase_for(self.within)

    @property
    def metric_name(self) -> str:
        """The default name of what the constraint bounds, such as "recall by sex"."""
        return self.kind.replace("_", " ")

    @property
    def reach(self) -> tuple[float, float]:
        """The lowest and the highest value that the constraint's metric can take."""
        return 0.0, 1.0

    def reads(self, label: str) -> bool:
        """Return whether any of the constraint's rates may depend on the label.

        Args:
            label: The name of the label column.
        """
        return True

    @abstractmethod
    def scope(self, partition: Partition) -> Scope:
        """Return which records and classes the constraint covers.

        Args:
            partition: The strata (combinations of label and group) of the constraint's columns.
        """

    @abstractmethod
    def inequalities_in(self, partition: Partition) -> Iterator[Inequality]:
        """Yield the inequalities that must all hold, before they are repeated for each segment.

        Args:
            partition: The strata (combinations of label and group) of the constraint's columns.
        """

    def in_each_segment(
        self, inequalities_in: Callable[[Partition], Iterable[Inequality]], partition: Partition
    ) -> Iterator[Inequality]:
        """Yield some inequalities once for each segment of `within`, or just once without it.

        Args:
            inequalities_in: A function that gives the inequalities over all the records.
            partition: The strata (combinations of label and group) of the constraint's columns.
        """
        if not self.within:
            yield from inequalities_in(partition)
            return
        for segment in groups_of(partition, self.within, self.bounds_undeclared):
            yield from restricted(inequalities_in(partition), segment)

    def inequalities(self, strata: Strata) -> Inequalities:
        """Return the constraint in the array form that training and evaluation use.

        Args:
            strata: All the combinations of label and group by which the run counts records. One of
                their partitions must include all of the constraint's `columns`.

        Raises:
            ValueError: If the constraint names a value that the job's `[data]` does not declare,
                has the label in `within`, or has no inequalities or too many.
        """
        if strata.schema.label in self.within:
            raise ValueError(
                "`within` cannot be the label; to compare groups for each label, use equalized_odds"
            )
        partition = strata.partition_for(self.columns)
        segments = sum(1 for _ in partition.groups(self.within))
        return Inequalities(
            self.in_each_segment(self.inequalities_in, partition),
            partition,
            self.title,
            self.bound,
            self.is_floor,
            self.reach,
            on_population=self.on == "population",
            reads_label=self.reads(partition.label),
            scope=replace(self.scope(partition), within=self.within, segments=segments),
        )
