"""The base class of all statistics, and the public values on which a statistic depends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from flower_raco.core.base.arrays import DeviceArray, Ints, add_to_total
from flower_raco.core.models.families import ModelFamily, planned_family
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.models.model import Model, NetworkSignature
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.micro_batch import MicroBatch

MAX_MOMENTS_WIDTH = 2_000
"""The most features for which a site releases second moments: n features give n^2 numbers."""
MAX_BREAKDOWN = 2**20
"""The most numbers in a sum by site or by group, whose array a site fills for each micro-batch."""


@dataclass(frozen=True, eq=False)
class Dimensions:
    """The public facts that determine a statistic's shape and sensitivity."""

    strata: Strata
    """The strata (combinations of label and groups) in which records are counted."""
    network: NetworkSignature | None
    """The public description of the neural network that is trained, or None for a linear model."""

    @property
    def family(self) -> ModelFamily:
        """The kind of model, as far as the plan shows it: a plan never names a network."""
        return planned_family(self.strata.schema, self.network)

    @property
    def width(self) -> int:
        """The number of features in an encoded row."""
        return self.strata.schema.width

    @property
    def outputs(self) -> int:
        """The number of logits of a linear model: one for two classes or for a regression."""
        return self.strata.schema.outputs

    @property
    def squared_weights(self) -> float:
        """The sum of the partitions' squared weights, which the statistics' docstrings call P.

        A partition is one way of dividing the records into strata, such as by label and sex. A
        record is counted in one stratum of each partition, so a sum by stratum has P times the
        squared sensitivity. Most partitions have weight 1, and P is then the number of partitions.
        """
        return sum(weight**2 for weight in self.strata.weights)

    @property
    def gradient(self) -> tuple[int, ...]:
        """The shape of the model's trained parameters, and so of a gradient."""
        return (self.network.size,) if self.network else (self.outputs, self.width)

    @property
    def parameters(self) -> tuple[int, ...]:
        """The shape of a request's parameters. A `pairs` model's also define its interactions."""
        schema = self.strata.schema
        if schema.interactions and not self.network:
            return (self.outputs * self.width + Interactions.size(schema),)
        return self.gradient

    def require_moments(self) -> None:
        """Check that a site can release the second moments of the features.

        Raises:
            ValueError: If the model is not linear, or has over `MAX_MOMENTS_WIDTH` features.
        """
        if not self.family.has_coefficients or self.width > MAX_MOMENTS_WIDTH:
            raise ValueError(f"moments need a linear model of at most {MAX_MOMENTS_WIDTH} features")


class Argument(NamedTuple):
    """A value, such as a threshold, that a statistic reads from the coordinator's request.

    A site validates the value before it uses up a round on the request.
    """

    name: str
    """The value's name in the request. Statistics that read one name must share one `Argument`."""
    default: Any = None
    """The value to use if the request has none."""
    is_positive: bool = True
    """Whether a site refuses a value that is zero or negative."""
    shape: Callable[[Dimensions], tuple[int, ...] | None] = lambda _: ()
    """A function from a plan's sizes to the value's shape, or to None if the value is unused."""

    def value_in(self, rows: MicroBatch) -> Any:
        """Return the value that the request gives this argument, or else the default.

        Args:
            rows: The records being summed, whose `broadcast` holds the values in the request.
        """
        return rows.broadcast.arguments.get(self.name, self.default)


class Statistic(ABC):
    """A sum over records, to which one person adds a bounded amount whatever the request holds."""

    title: ClassVar[str]
    """The statistic's name in reports and on a site operator's approval screen."""
    arguments: ClassVar[tuple[Argument, ...]] = ()
    """What the statistic reads from a request, apart from the model and its loss."""
    needs_features: ClassVar[bool] = True
    """Whether the statistic may read more than a row's strata, label, logits and prediction.

    Nothing else is known of an external model's rows.
    """
    is_by_site: ClassVar[bool] = False
    """Whether the sum keeps each site's rows apart, and so shows them to the other parties."""
    needs_gradients: ClassVar[bool] = False
    """Whether the statistic reads per-record gradients."""
    needs_softmax_slope: ClassVar[bool] = False
    """Whether a row's contribution is proportional to its softmax slope, 4p(1-p).

    The slope is largest where two classes tie, so the audit must look for such a tie.
    """
    needs_range: ClassVar[bool] = False
    """Whether the statistic needs a numeric label with a range, and not a label with classes."""
    has_l1_sensitivity: ClassVar[bool] = False
    """Whether the class overrides `l1_sensitivity`, and so can take Laplace noise."""
    is_outer_product: ClassVar[bool] = False
    """Whether a row adds the upper triangle of z z^T for one vector z.

    The sensitivity is then a bound on the norm of z.
    """

    @abstractmethod
    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        """Return the shape of the released sum.

        Args:
            dimensions: The plan's strata, and the sizes of its data and model.
        """

    @abstractmethod
    def sensitivity(self, dimensions: Dimensions) -> float:
        """Return the largest L2 norm of what one person adds to the sum.

        Whatever this norm is, a person must add at most 1 to any single coordinate.

        Args:
            dimensions: The plan's strata, and the sizes of its data and model.
        """

    def l1_sensitivity(self, dimensions: Dimensions) -> float:
        """Return the largest L1 norm of what one person adds to the sum.

        Args:
            dimensions: The plan's strata, and the sizes of its data and model.
        """
        raise NotImplementedError

    def require_fit(self, dimensions: Dimensions) -> None:  # noqa: B027
        """Check that a plan can include this statistic. By default, any plan can.

        Args:
            dimensions: The plan's strata, and the sizes of its data and model.

        Raises:
            ValueError: If the statistic does not suit the plan's data or model.
        """

    def require_small(self, size: int) -> None:
        """Check the size of a sum that has a part for each site or each group.

        Args:
            size: How many numbers the sum has.

        Raises:
            ValueError: If that is more than `MAX_BREAKDOWN`.
        """
        if size > MAX_BREAKDOWN:
            raise ValueError(
                f"the sum “{self.title}” needs {size:,} numbers, and the limit is "
                f"{MAX_BREAKDOWN:,}; use fewer sites, groups or classes"
            )

    @abstractmethod
    def sum(self, rows: MicroBatch) -> DeviceArray:
        """Sum the statistic over some rows, exactly.

        Truncate each row's terms to fixed point, with `exact.truncate` or `exact.weights_in_units`,
        before adding them up. The sum over any rows then equals the total of the single rows' sums,
        to the last bit.

        Args:
            rows: One micro-batch of records.

        Returns:
            An array of integer values. They are in fixed-point units (`exact.UNIT`), unless the
            subclass's `finished` converts them to those units later.
        """

    def added_to(self, total: DeviceArray | None, rows: MicroBatch) -> DeviceArray:
        """Return the running total with the `sum` of more rows added in place.

        Args:
            total: The total of the earlier micro-batches, or None if there were none.
            rows: The next micro-batch.
        """
        return add_to_total(total, self.sum(rows))

    def finished(self, total: Ints, model: Model) -> Ints:
        """Return the sum over all rows in the statistic's shape, in fixed-point `exact.UNIT`s.

        If an override rounds the result, `sum` must keep each person's contribution far enough
        below the sensitivity that the rounding cannot take it over.

        Args:
            total: The total of `sum` over all micro-batches.
            model: The site's model, set to the request's parameters.
        """
        return total
