"""The built-in kinds of constraint, such as demographic parity and recall.

A built-in kind only defines its rates, in `measures`. Its base classes split those rates by group
and turn them into inequalities. An *event* is a boolean mask over the table that counts records by
stratum (a combination of label and group) and predicted class.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from flower_raco.constraints.algebra import Inequalities, Inequality, Rate, Scope
from flower_raco.constraints.base import Columns, Constraint, OneOrMore
from flower_raco.constraints.within import Group, groups_of
from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.settings import Number
from flower_raco.core.spec.strata import PREDICTION, SITE, START, Partition, Strata
from flower_raco.core.spec.values import Value

Measure = tuple[str, Mask, Mask]
"""A rate before it is split by group: its name, and masks for its numerator and denominator."""


def _rate_for(group: Group, measure: Measure) -> Rate:
    """Return a rate, such as recall, computed over the members of one group only."""
    what, of, among = measure
    return Rate(of, among & group.members, what, group.name, group.is_undeclared)


class Named(Constraint):
    """The base class of the built-in constraints. By default it bounds each rate in each group.

    Attributes:
        by: The columns whose combinations of values define the groups. If there are none, all the
            records form one group.
        undeclared: "group" treats the records whose group is empty or undeclared as one more
            group. "exclude" leaves them unconstrained.
        floor: Whether this kind of constraint's bound is a minimum.
    """

    bound: Annotated[Number, Field(ge=0, le=1)]
    by: Columns = ()
    undeclared: Literal["group", "exclude"] = "group"
    floor: ClassVar[bool] = False

    @property
    def rate_columns(self) -> tuple[str, ...]:
        return self.by

    @property
    def bounds_undeclared(self) -> bool:
        return self.undeclared == "group"

    @property
    def is_floor(self) -> bool:
        return self.floor

    @property
    def metric_name(self) -> str:
        by = " by " + " and ".join(name.lstrip("@") for name in self.by) if self.by else ""
        return super().metric_name + by

    @abstractmethod
    def measures(self, partition: Partition) -> Iterator[Measure]:
        """Yield the rates that this kind of constraint bounds, before they are split by group.

        Args:
            partition: The strata (combinations of label and group) of the constraint's columns.
        """

    def bounded_classes(self, partition: Partition) -> Sequence[Value]:
        """Return the classes whose rates are bounded, or () if all classes are treated alike.

        Args:
            partition: The strata (combinations of label and group), which also list the label's
                classes.
        """
        return ()

    def scope(self, partition: Partition) -> Scope:
        return Scope(
            classes=self.bounded_classes(partition),
            groups=sum(1 for _ in partition.groups(self.by)),
            is_by_site=SITE in (*self.by, *self.within),
            undeclared=partition.undeclared((*self.by, *self.within)),
            excludes_undeclared=not self.bounds_undeclared,
        )

    def inequalities_in(self, partition: Partition) -> Iterator[Inequality]:
        """Yield one inequality for each rate in each group, which bounds the rate itself."""
        groups = groups_of(partition, self.by, self.bounds_undeclared)
        for measure in self.measures(partition):
            for group in groups:
                rate = _rate_for(group, measure)
                yield Inequality(f"{rate.what} for {rate.group}", [(1, rate)])


class Compared(Named):
    """The base class of the constraints that compare a rate between groups.

    Attributes:
        compare: "pairs" compares every two groups. "rest" compares each group with all the other
            records.
    """

    by: Annotated[Columns, Field(min_length=1)]
    compare: Literal["pairs", "rest"] = "pairs"

    def inequalities(self, strata: Strata) -> Inequalities:
        """Keep the sites that dropped out as groups, if there would be no two sites to compare."""
        if SITE in self.by and len(strata.sites) - len(strata.absent) < 2:
            strata = replace(strata, absent=frozenset())
        return super().inequalities(strata)

    def inequalities_in(self, partition: Partition) -> Iterator[Inequality]:
        """Yield two inequalities for each gap, since either group's rate may be the higher."""
        groups = groups_of(partition, self.by, self.bounds_undeclared)
        for measure in self.measures(partition):
            rates = [_rate_for(group, measure) for group in groups]
            if self.compare == "pairs":
                yield from (self._between(*pair) for pair in permutations(rates, 2))
                continue
            for rate, group in zip(rates, groups, strict=True):
                rest = _rate_for(Group(f"all but {group.name}", ~group.members), measure)
                yield from (self._between(rate, rest), self._between(rest, rate))

    def _between(self, higher: Rate, lower: Rate) -> Inequality:
        """Return the inequality that limits how far `higher` may exceed `lower`."""
        about = f"gap in the {higher.what}, {higher.group} above {lower.group}"
        return Inequality(about, [(1, higher), (-1, lower)])


class _OnClasses(Named):
    """A constraint with one rate for each class in `classes`.

    The default is the positive (second) class if there are two, and every class if there are more.
    """

    classes: Annotated[tuple[Value, ...], OneOrMore] = ()

    def bounded_classes(self, partition: Partition) -> Sequence[Value]:
        return self.classes or _default_classes(partition.classes)


class _Selection(_OnClasses):
    """A constraint on the selection rate: how often the model predicts a class."""

    def reads(self, label: str) -> bool:
        return False

    def measures(self, partition: Partition) -> Iterator[Measure]:
        for value in self.bounded_classes(partition):
            predicted = partition.where(PREDICTION, value)
            yield f"rate of predicting {value}", predicted, partition.everyone


class PerClass(_OnClasses):
    """The base class of constraints, such as recall, that compare predictions with true labels."""

    def measures(self, partition: Partition) -> Iterator[Measure]:
        for value in self.bounded_classes(partition):
            actual = partition.where(partition.label, value)
            yield self.measure(value, partition.where(PREDICTION, value), actual)

    @abstractmethod
    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        """Return one class's rate as (name, mask of the numerator, mask of the denominator).

        Args:
            value: The class.
            predicted: A mask of the counts in which the model predicts the class.
            actual: A mask of the counts in which the true label is the class.
        """


class _Recall(PerClass):
    """A constraint on recall: how often a class's records are predicted correctly."""

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"recall of {value}", predicted, actual


class DemographicParity(Compared, _Selection):
    """Limit the gap between groups in how often the model predicts a class.

    Args:
        bound: The largest gap allowed, from 0 to 1.
        by: What defines the groups: a categorical column, a list of columns, or `"@site"`.
        compare: `"pairs"` (default) compares every two groups. `"rest"` compares each group with
            all the other records.
        classes: The predicted class or classes. The default is the positive (second) class if there
            are two, or every class if there are more.
        within: `"@site"`, a categorical column or a list of columns. Groups are then compared only
            inside each site or category, and the bound must hold in every one.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Predict the positive class about equally often for each sex, to within 5 percentage points:

        >>> from flower_raco import DemographicParity
        >>> DemographicParity(by="sex", bound=0.05).title
        'demographic parity by sex'
    """

    kind: Literal["demographic_parity"] = "demographic_parity"


class EqualOpportunity(Compared, _Recall):
    """Limit the gap between groups in recall, which is also called the true positive rate.

    Args:
        bound: The largest gap allowed, from 0 to 1.
        by: What defines the groups: a categorical column, a list of columns, or `"@site"`.
        compare: `"pairs"` (default) compares every two groups. `"rest"` compares each group with
            all the other records.
        classes: The class or classes whose recall is compared. The default is the positive (second)
            class if there are two, or every class if there are more.
        within: `"@site"`, a categorical column or a list of columns. Groups are then compared only
            inside each site or category, and the bound must hold in every one.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Keep each region's recall within 0.1 of the recall in all the other regions together:

        >>> from flower_raco import EqualOpportunity
        >>> EqualOpportunity(by="region", compare="rest", bound=0.1).title
        'equal opportunity by region'
    """

    kind: Literal["equal_opportunity"] = "equal_opportunity"


class EqualizedOdds(Compared):
    """Limit the gap between groups in how often each class is predicted, for each true label.

    With two classes, this bounds the gaps in both the true and the false positive rate.

    Args:
        bound: The largest gap allowed, from 0 to 1.
        by: What defines the groups: a categorical column, a list of columns, or `"@site"`.
        compare: `"pairs"` (default) compares every two groups. `"rest"` compares each group with
            all the other records.
        within: `"@site"`, a categorical column or a list of columns. Groups are then compared only
            inside each site or category, and the bound must hold in every one.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Compare every combination of sex and race with every other:

        >>> from flower_raco import EqualizedOdds
        >>> EqualizedOdds(by=["sex", "race"], bound=0.1).title
        'equalized odds by sex and race'
    """

    kind: Literal["equalized_odds"] = "equalized_odds"

    def measures(self, partition: Partition) -> Iterator[Measure]:
        for label in partition.classes:
            for value in _default_classes(partition.classes):
                what = f"rate of predicting {value} when the label is {label}"
                predicted = partition.where(PREDICTION, value)
                yield what, predicted, partition.where(partition.label, label)


class AccuracyParity(Compared):
    """Limit the gap between groups in accuracy.

    Args:
        bound: The largest gap allowed, from 0 to 1.
        by: What defines the groups: a categorical column, a list of columns, or `"@site"`.
        compare: `"pairs"` (default) compares every two groups. `"rest"` compares each group with
            all the other records.
        within: `"@site"`, a categorical column or a list of columns. Groups are then compared only
            inside each site or category, and the bound must hold in every one.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Make the model about equally accurate at every site:

        >>> from flower_raco import AccuracyParity
        >>> AccuracyParity(by="@site", bound=0.05).title
        'accuracy parity by site'
    """

    kind: Literal["accuracy_parity"] = "accuracy_parity"

    def measures(self, partition: Partition) -> Iterator[Measure]:
        yield "accuracy", partition.correct, partition.everyone


class ParityRatio(Compared, _Selection):
    """Set a minimum for the lowest group's selection rate divided by the highest group's.

    A group's selection rate is how often the model predicts a class for its members. If all the
    selection rates are 0, the ratio counts as 1.

    Args:
        bound: The lowest ratio allowed, from 0 to 1.
        by: What defines the groups: a categorical column, a list of columns, or `"@site"`.
        compare: `"pairs"` (default) compares every two groups. `"rest"` compares each group with
            all the other records.
        classes: The predicted class or classes. The default is the positive (second) class if there
            are two, or every class if there are more.
        within: `"@site"`, a categorical column or a list of columns. Groups are then compared only
            inside each site or category, and the bound must hold in every one.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        >>> from flower_raco import ParityRatio
        >>> ParityRatio(by="sex", bound=0.8, name="four-fifths rule").title
        'four-fifths rule'

        Apply the rule to each lender's own applicants:

        >>> ParityRatio(by="sex", within="@site", bound=0.8).title
        'parity ratio by sex within each site'
    """

    kind: Literal["parity_ratio"] = "parity_ratio"
    floor: ClassVar[bool] = True

    def _between(self, higher: Rate, lower: Rate) -> Inequality:
        about = f"ratio of the {lower.what}, {lower.group} over {higher.group}"
        return Inequality(about, [(1, lower)], over=higher)


class FalseNegativeRate(PerClass):
    """Limit the share of a class's records that the model predicts as another class.

    Args:
        bound: The highest false negative rate allowed, from 0 to 1.
        classes: The class or classes that must not be missed. The default is the positive (second)
            class if there are two, or every class if there are more.
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Miss at most one in ten of the positive records:

        >>> from flower_raco import FalseNegativeRate
        >>> FalseNegativeRate(bound=0.1).title
        'false negative rate'
    """

    kind: Literal["false_negative_rate"] = "false_negative_rate"

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"false negative rate of {value}", ~predicted, actual


class FalsePositiveRate(PerClass):
    """Limit how often the model predicts a class for records that belong to other classes.

    Args:
        bound: The highest false positive rate allowed, from 0 to 1.
        classes: The class or classes whose false alarms are limited. The default is the positive
            (second) class if there are two, or every class if there are more.
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Flag at most 5% of the negative records, in every age band:

        >>> from flower_raco import FalsePositiveRate
        >>> FalsePositiveRate(by="age_band", bound=0.05).title
        'false positive rate by age_band'
    """

    kind: Literal["false_positive_rate"] = "false_positive_rate"

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"false positive rate of {value}", predicted, ~actual


class PositiveRate(_Selection):
    """Set a maximum for how often the model predicts a class. `Coverage` sets a minimum.

    Args:
        bound: The largest share of the records that may be predicted as the class, from 0 to 1.
        classes: The predicted class or classes. The default is the positive (second) class if there
            are two, or every class if there are more.
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Flag at most a fifth of the records at each site:

        >>> from flower_raco import PositiveRate
        >>> PositiveRate(by="@site", bound=0.2).title
        'positive rate by site'
    """

    kind: Literal["positive_rate"] = "positive_rate"


class Coverage(_Selection):
    """Set a minimum for how often the model predicts a class. `PositiveRate` sets a maximum.

    Args:
        bound: The smallest share of the records that must be predicted as the class, from 0 to 1.
        classes: The predicted class or classes. The default is the positive (second) class if there
            are two, or every class if there are more.
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Approve at least 30% of the applicants:

        >>> from flower_raco import Coverage
        >>> Coverage(classes="approved", bound=0.3).classes
        ('approved',)
    """

    kind: Literal["coverage"] = "coverage"
    floor: ClassVar[bool] = True


class Recall(_Recall):
    """Set a minimum for the share of a class's records that the model predicts correctly.

    Args:
        bound: The lowest recall allowed, from 0 to 1.
        classes: The class or classes that must be found. The default is the positive (second) class
            if there are two, or every class if there are more.
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Find at least 80% of the records of each of two classes:

        >>> from flower_raco import Recall
        >>> Recall(classes=["moderate", "severe"], bound=0.8).classes
        ('moderate', 'severe')
    """

    kind: Literal["recall"] = "recall"
    floor: ClassVar[bool] = True


class Precision(PerClass):
    """Set a minimum for the share of the model's predictions of a class that are correct.

    Args:
        bound: The lowest precision allowed, from 0 to 1.
        classes: The predicted class or classes. The default is the positive (second) class if there
            are two, or every class if there are more.
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Require that 70% of the positive predictions on the training records are correct:

        >>> from flower_raco import Precision
        >>> Precision(bound=0.7, on="records").title
        'precision'
    """

    kind: Literal["precision"] = "precision"
    floor: ClassVar[bool] = True

    def measure(self, value: Value, predicted: Mask, actual: Mask) -> Measure:
        return f"precision of {value}", actual, predicted


class Churn(Named):
    """Limit how often the model disagrees with an earlier model.

    Only the records that have an earlier prediction are counted.

    Args:
        bound: The largest share of the predictions that may change, from 0 to 1.
        column: The column that holds the earlier predictions, declared with the classes as its
            categories. By default, the predictions come from the warm-start model (`start`).
        by: A categorical column, a list of columns, or `"@site"`. If it is given, the bound must
            hold in every group.
        within: `"@site"`, a categorical column or a list of columns. The bound must then hold
            inside each site or category.
        undeclared: `"group"` (default) treats records whose `by` or `within` value is empty or not
            a declared category as one more category. `"exclude"` leaves them unconstrained.
        on: `"population"` (default) applies the bound to new records from the same source.
            `"records"` applies it to the training records only.
        name: The constraint's name in reports.

    Examples:
        Change at most 5% of the decisions that are stored in the column `last_year`:

        >>> from flower_raco import Churn
        >>> Churn(column="last_year", bound=0.05).title
        'churn'
    """

    kind: Literal["churn"] = "churn"
    column: str = START

    @property
    def rate_columns(self) -> tuple[str, ...]:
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


def _default_classes(classes: Sequence[Value]) -> Sequence[Value]:
    """Return the classes to constrain by default: all, or only the second if there are two.

    With two classes, the rate of predicting one determines the rate of predicting the other.
    """
    return classes[1:] if len(classes) == 2 else classes
