"""An assessment as typed data. Its keys are those of report.json and of `evaluate`."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, FiniteFloat, model_validator

from flower_raco.core.base.settings import Validated
from flower_raco.core.statistics.counts import STANDARD_EDGES

Json = dict[str, Any]

NO_LOWER_LIMIT = -1e15
"""The lower end of an interval that has none, since JSON has no infinity."""


def percentage(share: float) -> str:
    """A share as a percentage with two significant digits."""
    return f"{float(f'{100 * share:.2g}'):g}%"


class Reported(Validated):
    """The base of all that a report holds. Its JSON has just the keys that it was given."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were set, from which to build a larger model."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def as_json(self) -> Json:
        return self.model_dump(exclude_unset=True)


class Estimated(Reported):
    """A number with its 95% interval. Either is None where it cannot be told."""

    estimate: float | None
    interval: Annotated[list[float], Field(min_length=2, max_length=2)] | None


class GroupRate(Estimated):
    """One of the rates of which a constraint's figure is made."""

    rate: str
    group: str
    size: int


class Judged(Estimated):
    """A figure with the verdict on it."""

    verdict: Literal["met", "missed", "undecided"]


class ConstraintResult(Estimated):
    """A constraint's figure, and the verdict on it."""

    name: str
    limit: Literal["at most", "at least"]
    bound: float
    verdict: Literal["met", "missed", "undecided"]
    on: Literal["records", "population"] = "records"
    """Whom the verdict is about: the records that were measured, or new ones from their source."""
    worst: str | None
    """Which of the constraint's comparisons gives the figure."""
    rates: list[GroupRate] = Field(default_factory=list)
    scope: str | None = None
    """Words on what the verdict counts, and on any rows that it leaves out."""
    left_out: Estimated | None = None
    """The share that is in no declared group, if the verdict leaves such rows out."""
    figure_with_left_out: float | None = None
    """The figure with those rows too, if that is shown to be past the bound."""
    on_records: Judged | None = None
    """The figure on the training records, where the verdict about new ones is undecided."""
    advice: str | None = None

    @property
    def about(self) -> str:
        return "new records" if self.on == "population" else "these records"

    @property
    def qualified(self) -> str:
        """The verdict for a table that has no room for `scope`, with any share that it left out."""
        share = self.left_out
        if not (share and share.estimate and share.interval and share.interval[0] > 0):
            return self.verdict
        past = "" if self.figure_with_left_out is None else " that are past the bound"
        return f"{self.verdict}, leaving out {percentage(share.estimate)}{past}"

    @property
    def remarks(self) -> str:
        """The verdict's own sentence, then any figure on the training records, and any advice."""
        said = []
        if self.scope:
            said.append(f"{self.verdict.capitalize()} for {self.about}, {self.scope}.")
        own = self.on_records
        if own and own.estimate is not None and own.interval:
            said.append(
                f"On the training records the figure is {own.estimate:.3f} ({own.interval[0]:.3f} "
                f"to {own.interval[1]:.3f}), and the bound is {own.verdict} there."
            )
        return " ".join([*said, *filter(None, [self.advice])])


class ClassRates(Reported):
    """How often a class is the label, is predicted, and is predicted where it is the label."""

    value: str | int | float = Field(alias="class")
    share: Estimated
    predicted: Estimated
    recall: Estimated


class ClassScores(Reported):
    """What the histogram of one class's scores says, with an entry for each bin."""

    value: str | int | float = Field(alias="class")
    log_odds: list[FiniteFloat]
    """The log-odds of the risk at the bin's score. They rise from bin to bin."""
    rows: list[FiniteFloat]
    """The fitted number of rows."""
    released: Annotated[list[list[float]], Field(min_length=2, max_length=2)]
    """The noisy counts of the rows with another label, and of those with this one."""


class Calibration(Reported):
    """The curves that turn scores into risks: straight between the bins, and beyond them."""

    scores: Annotated[list[FiniteFloat], Field(min_length=2)]
    """The score that stands for each bin."""
    edges: list[FiniteFloat] = STANDARD_EDGES.tolist()
    """The scores at which one bin ends and the next begins."""
    noise: float
    """The deviation of the noise in a released count."""
    classes: Annotated[list[ClassScores], Field(min_length=1)]
    slope_beyond: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    """How fast the log-odds rise with the score beyond the outer bins."""
    prediction_leads: bool = False
    """Whether the predicted class is kept the likeliest, as it is if no constraint priced it."""

    @model_validator(mode="after")
    def _has_every_bin(self) -> Self:
        lists = (each for c in self.classes for each in (c.log_odds, c.rows, *c.released))
        if any(len(each) != len(self.scores) for each in lists):
            raise ValueError("each list must have an entry for each of the scores")
        if len(self.edges) != len(self.scores) - 1:
            raise ValueError("there must be an edge between each two of the scores")
        return self


class Assessment(Reported):
    """All that is known of one model on one set of records."""

    records: Annotated[int, Field(ge=0, le=2**63)] | None
    accuracy: Estimated = Estimated(estimate=None, interval=None)
    constraints: list[ConstraintResult]
    classes: list[ClassRates] = Field(default_factory=list)
    warnings: list[str]
    confusion: list[list[int]] | None = None
    """How many records of each label are predicted as each class."""
    auc: Estimated | None = None
    calibration: Calibration | None = None
    calibration_error: Estimated | None = None
    rmse: Estimated | None = None
    r_squared: Estimated | None = None
    checked_sites: list[str] = Field(default_factory=list)
    """The sites whose records the check measured. It is set only where sites may leave."""

    @property
    def has_rates(self) -> bool:
        """Whether predictions were counted, which they are not for least squares."""
        return bool(self.classes)

    @property
    def met(self) -> int:
        return sum(constraint_result.verdict == "met" for constraint_result in self.constraints)

    @property
    def measures(self) -> dict[str, Estimated]:
        """The measures of the model's quality that were taken, by name."""
        measures = {
            "accuracy": self.accuracy if self.has_rates else None,
            "AUC": self.auc,
            "calibration error": self.calibration_error,
            "RMSE": self.rmse,
            "R squared": self.r_squared,
        }
        return {name: measure for name, measure in measures.items() if measure}
