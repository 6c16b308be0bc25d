"""What every statistic states about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from flower_raco.core.base.arrays import Ints, Placed, added
from flower_raco.core.models.families import ModelFamily, planned_family
from flower_raco.core.models.model import Model, NetworkSignature
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.micro_batch import MicroBatch

MAX_MOMENTS_WIDTH = 2_000


@dataclass(frozen=True, eq=False)
class Dimensions:
    """The public facts from which a statistic's shape and sensitivity follow."""

    strata: Strata
    network: NetworkSignature | None

    @property
    def family(self) -> ModelFamily:
        """What the plan tells of its model's family."""
        return planned_family(self.network)

    @property
    def width(self) -> int:
        return self.strata.schema.width

    @property
    def outputs(self) -> int:
        return self.strata.schema.outputs

    @property
    def squared_weights(self) -> float:
        """The sum of the partitions' squared weights, which the statistics call P.

        A record is counted in one stratum of each, so a sum's squared sensitivity grows by this.
        Most partitions weigh 1, and P is then their number.
        """
        return sum(weight**2 for weight in self.strata.weights)

    @property
    def parameters(self) -> tuple[int, ...]:
        """The shape of the model's trained parameters."""
        return (self.network.size,) if self.network else (self.outputs, self.width)

    def require_moments(self) -> None:
        if not self.family.has_coefficients or self.width > MAX_MOMENTS_WIDTH:
            raise ValueError("only a linear model on a narrow table has moments")


class Argument(NamedTuple):
    """A value that a statistic takes from the request. A site checks it before it spends a round."""

    name: str
    """The value's name in the broadcast. Statistics that share a name must share the `Argument`."""
    default: Any = None
    is_positive: bool = True
    shape: Callable[[Dimensions], tuple[int, ...] | None] = lambda _: ()
    """Gives the value's shape in a plan, or None if the plan has no use for the value."""

    def value_in(self, rows: MicroBatch) -> Any:
        """Return the value that the broadcast of `rows` gives this argument, or else the default."""
        return rows.broadcast.arguments.get(self.name, self.default)


class Statistic(ABC):
    """A sum over records, in which one person's terms are bounded whatever the broadcast."""

    title: ClassVar[str]
    """What a report calls the statistic."""
    arguments: ClassVar[tuple[Argument, ...]] = ()
    """What the statistic reads from a request, apart from the model and its loss."""
    needs_gradients: ClassVar[bool] = False
    needs_softmax_slope: ClassVar[bool] = False
    """Whether a row's terms follow its nearness, so that the audit must seek a boundary."""
    needs_range: ClassVar[bool] = False
    """Whether it is of a regression, and so has no use where the label has classes."""
    has_l1_sensitivity: ClassVar[bool] = False
    """Whether the class overrides `l1_sensitivity`, and so can take Laplace noise."""
    is_outer_product: ClassVar[bool] = False
    """Whether a row adds the upper triangle of one z zT, and the sensitivity bounds |z|."""

    @abstractmethod
    def shape(self, dimensions: Dimensions) -> tuple[int, ...]: ...

    @abstractmethod
    def sensitivity(self, dimensions: Dimensions) -> float:
        """The largest L2 norm of what one person adds. No coordinate of that may exceed 1."""

    def l1_sensitivity(self, dimensions: Dimensions) -> float:
        """The largest L1 norm of what one person adds."""
        raise NotImplementedError

    def require_fit(self, dimensions: Dimensions) -> None:  # noqa: B027
        """Raise a ValueError if a plan of these dimensions cannot have this statistic."""

    @abstractmethod
    def sum(self, rows: MicroBatch) -> Placed:
        """What these rows add, as an array of whole numbers: `exact.UNIT`s, but see `finished`.

        Each row's terms must be made whole on their own, by `exact.cut` or `exact.portions`, before
        they are added up. The sum over any rows is then exactly that of each row's own sum.
        """

    def added_to(self, total: Placed | None, rows: MicroBatch) -> Placed:
        """The total of the earlier micro-batches, if any, with these rows' `sum` added in place."""
        return added(total, self.sum(rows))

    def finished(self, total: Ints, model: Model) -> Ints:
        """The total of `sum` over all micro-batches, in the statistic's shape and in units.

        If this rounds, `sum` must have left room for that within the sensitivity.
        """
        return total
