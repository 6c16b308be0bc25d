"""The base class of every constraint."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from flower_raco.constraints.algebra import Line, Rows, Scope
from flower_raco.constraints.strata import SITE, Partition, Strata
from flower_raco.settings import Name, Number, Settings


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
    def lines(self, partition: Partition) -> Iterator[Line]:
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

    def rows(self, strata: Strata) -> Rows:
        partition = strata.partition_for(self.columns)
        return Rows(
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
