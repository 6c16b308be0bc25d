"""Types for a model's metrics. Their fields are the keys of report.json and `evaluate` results."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, FiniteFloat, model_validator

from flower_raco.core.base.settings import Validated
from flower_raco.core.statistics.counts import STANDARD_EDGES

Json = dict[str, Any]

NO_LOWER_LIMIT = -1e15
"""Stands for minus infinity at the lower end of an interval, since JSON has no infinity."""


def percentage(share: float) -> str:
    """Return a share as a percentage with two significant digits.

    Args:
        share: A fraction, where 1 means 100%.
    """
    return f"{float(f'{100 * share:.2g}'):g}%"


class ReportModel(Validated):
    """The pydantic base class of a report's parts. Only fields that were set go into the JSON."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were set explicitly, as keyword arguments for building another model."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def as_json(self) -> Json:
        """Return the fields that were set explicitly, as plain data for `json.dumps`."""
        return self.model_dump(exclude_unset=True)


class Estimated(ReportModel):
    """An estimate with its 95% confidence interval."""

    estimate: float | None
    """The point estimate, or None if the data are too few or too noisy to give one."""
    interval: Annotated[list[float], Field(min_length=2, max_length=2)] | None
    """The lower and upper end, or None if no interval is available."""


class MeanCost(Estimated):
    """The mean cost of a model's predictions under a job's `[costs]`, in the costs' own unit."""

    constant_class: str | int | float | None = None
    """The class that would cost least if it were predicted for every record."""
    constant_cost: float | None = None
    """The estimated mean cost of always predicting `constant_class`."""


class GroupRate(Estimated):
    """One group's rate, such as its recall, from which a constraint's metric is computed."""

    rate: str
    """The name of the rate."""
    group: str
    """The name of the group."""
    size: int
    """The estimated number of records in the rate's denominator."""


class Judged(Estimated):
    """An estimate of a constraint's metric, with a verdict: met, missed or undecided."""

    verdict: Literal["met", "missed", "undecided"]
    """Whether the interval is wholly within the bound, wholly outside it, or neither."""


class ConstraintResult(Estimated):
    """One constraint's estimated metric, its verdict (met, missed or undecided), and why."""

    name: str
    """The constraint's title."""
    limit: Literal["at most", "at least"]
    """Whether `bound` is an upper or a lower bound."""
    bound: float
    """The bound that the job sets on the metric."""
    verdict: Literal["met", "missed", "undecided"]
    """Whether the interval is wholly within the bound, wholly outside it, or neither."""
    on: Literal["records", "population"] = "records"
    """Whether the verdict is about the measured records, or new records from the same source."""
    worst: str | None
    """A description of the worst case that the constraint covers, which gives the estimate.

    A constraint can be several inequalities, such as one for each pair of groups.
    """
    rates: list[GroupRate] = Field(default_factory=list)
    """The rates from which the metric is computed."""
    scope: str | None = None
    """A phrase that says which rows, classes and sites the verdict covers."""
    left_out: Estimated | None = None
    """The share of rows in no group that the job declares, if the verdict excludes them."""
    figure_with_left_out: float | None = None
    """The metric with the `left_out` rows included, if it is then shown to violate the bound."""
    on_records: Judged | None = None
    """The result on the training records, if the verdict about new records is undecided."""
    advice: str | None = None
    """Why the verdict is not `met`, and what would help."""

    @property
    def about(self) -> str:
        """The records on which the constraint was judged: "new records" or "these records"."""
        return "new records" if self.on == "population" else "these records"

    @property
    def qualified(self) -> str:
        """The verdict (met, missed or undecided), with the share of rows that it excludes, if any.

        It is for tables that are too narrow for the full text of `scope`.
        """
        share = self.left_out
        if not (share and share.estimate and share.interval and share.interval[0] > 0):
            return self.verdict
        past = "" if self.figure_with_left_out is None else " that are past the bound"
        return f"{self.verdict}, leaving out {percentage(share.estimate)}{past}"

    @property
    def remarks(self) -> str:
        """Sentences on what the verdict covers, the result on the training records, and advice."""
        sentences = []
        if self.scope:
            sentences.append(f"{self.verdict.capitalize()} for {self.about}, {self.scope}.")
        training = self.on_records
        if training and training.estimate is not None and training.interval:
            low, high = training.interval
            sentences.append(
                f"On the training records the estimate is {training.estimate:.3f} ({low:.3f} to "
                f"{high:.3f}), and the verdict there is {training.verdict}."
            )
        return " ".join(filter(None, [*sentences, self.advice]))


class ClassRates(ReportModel):
    """How common one class is among the labels and the predictions, and its recall."""

    value: str | int | float = Field(alias="class")
    """The class, as it appears in the label column."""
    share: Estimated
    """The share of records that have this label."""
    predicted: Estimated
    """The share of records that are predicted as this class."""
    recall: Estimated
    """The share of records with this label that are predicted correctly."""


class ClassScores(ReportModel):
    """One class's score histogram and calibration curve. Each list has one entry per bin."""

    value: str | int | float = Field(alias="class")
    """The class, as it appears in the label column."""
    log_odds: list[FiniteFloat]
    """The calibrated log-odds of the class at each bin's centre. They increase from bin to bin."""
    rows: list[FiniteFloat]
    """The number of rows in the bin, after smoothing."""
    released: Annotated[list[list[float]], Field(min_length=2, max_length=2)]
    """Two lists of noisy counts per bin: rows with any other label, then rows with this label."""
    clusters: list[FiniteFloat] | None = None
    """The estimated score of the bin's rows. Set only if the scores form a few clusters."""


class Calibration(ReportModel):
    """Piecewise linear curves that map scores to the log-odds of calibrated probabilities."""

    scores: Annotated[list[FiniteFloat], Field(min_length=2)]
    """The score at the centre of each bin, as log-odds. These are the knots of the curves."""
    edges: list[FiniteFloat] = STANDARD_EDGES.tolist()
    """The scores at which one bin ends and the next begins."""
    noise: float
    """The standard deviation of the noise in a released count."""
    classes: Annotated[list[ClassScores], Field(min_length=1)]
    """One curve per class. A binary model has only the curve of its second (positive) class."""
    slope_beyond: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    """The slope of the curves below the first knot and above the last."""
    prediction_leads: bool = False
    """Whether the predicted class is always given the highest probability.

    This is true unless training has shifted the model's scores to meet a constraint.
    """

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        lists = [each for c in self.classes for each in (c.log_odds, c.rows, *c.released)]
        lists += [c.clusters for c in self.classes if c.clusters]
        if any(len(each) != len(self.scores) for each in lists):
            raise ValueError(
                "the report's calibration is damaged: a class's curve has a wrong length"
            )
        if len(self.edges) != len(self.scores) - 1:
            raise ValueError("the calibration's `edges` must have one entry fewer than `scores`")
        return self


class ProbabilityBin(ReportModel):
    """One point of a validation's calibration plot: the rows with about the same probability."""

    value: str | int | float = Field(alias="class")
    """The class whose probability it is."""
    rows: int
    """The noisy number of rows in the bin."""
    probability: float
    """The mean probability that the model states for those rows."""
    observed: float
    """The noisy share of those rows that have the class as their label."""


class Quality(ReportModel):
    """The metrics of a model's quality on some records. Those not measured are None."""

    accuracy: Estimated = Estimated(estimate=None, interval=None)
    """The share of records that are predicted correctly."""
    mean_cost: MeanCost | None = None
    """The mean cost of a prediction, if the job has `[costs]`."""
    auc: Estimated | None = None
    """The area under the ROC curve, averaged over the classes, each against the rest."""
    calibration_error: Estimated | None = None
    """The mean absolute gap between stated probability and observed frequency, over bins."""
    calibration_gap: Estimated | None = None
    """With two classes, the mean stated probability minus the share of the second class."""

    @property
    def measures(self) -> dict[str, Estimated]:
        """The metrics that were measured, keyed by their names for display."""
        measures = {
            "cost per record": self.mean_cost,
            "accuracy": self.accuracy if self.accuracy.interval else None,
            "AUC": self.auc,
            "calibration gap": self.calibration_gap,
            "calibration error": self.calibration_error,
        }
        return {name: measure for name, measure in measures.items() if measure}


class GroupResult(Quality):
    """One category of a constraint's group column. Only a validation measures its quality."""

    column: str
    """The group column."""
    group: str | None
    """The category, or None for the records whose cell is empty or undeclared."""
    records: int
    """The noisy number of records (or people) in the group."""
    share: Estimated
    """The group's share of all the records."""

    @property
    def title(self) -> str:
        """The group's name in reports, such as "sex F"."""
        return f"{self.column} {'empty or undeclared' if self.group is None else self.group}"


DriftingKind = Literal["label", "prediction", "group", "score"]
"""What a share that may drift is a share of."""


class ShareChange(Estimated):
    """How one share has moved since a model's training. `estimate` is `after` minus `before`."""

    of: DriftingKind
    """Whether the records are counted by label, prediction, group or band of scores."""
    name: str
    """The class, the group, or the class and the range of its probability."""
    before: float
    """The share in the training's private evaluation."""
    after: float
    """The share in the validation."""
    shifted: bool
    """Whether the interval of the change leaves out zero."""

    @property
    def title(self) -> str:
        """The share's name in reports, such as "predicted yes"."""
        opening = {"prediction": "predicted", "score": "probability of"}.get(self.of, self.of)
        return f"{opening} {self.name}"


class Drift(ReportModel):
    """How a validation's records differ from those on which the model was trained."""

    shifted: bool
    """Whether any share has shifted. If none really has, this is true in at most 5% of runs."""
    shares: list[ShareChange]
    """Each share that both runs measured. The intervals of all the changes hold together."""


class WeightSummary(ReportModel):
    """The weights of the records on which a model was measured, if the job has `data.weight`."""

    total: float
    """The sum of the weights, after each was clamped to its `max`."""
    effective_records: int
    """The sum of the weights, squared, over the sum of their squares. Under noise it errs low."""


class Assessment(Quality):
    """One model's metrics on one set of records, and whether it meets each constraint there."""

    records: Annotated[int, Field(ge=0, le=2**63)] | None
    """The number of records (or people), which is noisy in a private run. None if unknown."""
    weights: WeightSummary | None = None
    """The total weight and the effective number of the measured records, if they are weighted."""
    constraints: list[ConstraintResult]
    """The result for each of the job's constraints, in the job's order."""
    classes: list[ClassRates] = Field(default_factory=list)
    """Each class's share, prediction rate and recall. Empty if no predictions were counted."""
    warnings: list[str]
    """Sentences that warn of a model that may be of little use."""
    confusion: list[list[int]] | None = None
    """The confusion matrix, with a row per label and a column per predicted class.

    Weighted counts are scaled to add up to the number of records.
    """
    calibration: Calibration | None = None
    """The curves that turn scores into calibrated probabilities."""
    probability_bins: list[ProbabilityBin] = Field(default_factory=list)
    """In a validation, the model's stated probabilities against the observed frequencies."""
    groups: list[GroupResult] = Field(default_factory=list)
    """The results for each category of the constraints' group columns, in a private evaluation."""
    rmse: Estimated | None = None
    """A regression's root mean squared error."""
    r_squared: Estimated | None = None
    """The share of the label's variance that a regression explains."""
    checked_sites: list[str] = Field(default_factory=list)
    """The sites that took part in the private evaluation. Set only if sites may drop out."""

    @property
    def has_rates(self) -> bool:
        """Whether predictions were counted by class. A least-squares fit does not count them."""
        return bool(self.classes)

    @property
    def met(self) -> int:
        """The number of constraints whose verdict is `met`."""
        return sum(result.verdict == "met" for result in self.constraints)

    @property
    def measures(self) -> dict[str, Estimated]:
        errors = {"RMSE": self.rmse, "R squared": self.r_squared}
        measured = super().measures if self.has_rates else {}
        return measured | {name: error for name, error in errors.items() if error}
