"""The columns in which each site stores the outputs of an external model, one trained elsewhere."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from flower_raco.core.base.settings import Name, Number, Settings, optional

DEFAULT_THRESHOLD = 0.5
"""The score from which the second of two classes is predicted, unless another is given."""


class ExternalOutputs(Settings):
    """Where a table holds an external model's predictions or scores. A validation sets this."""

    predictions: Name | None = optional()
    """The column of predicted classes. Without it, the scores decide the prediction."""
    scores: tuple[Name, ...] = optional(())
    """The columns of probabilities: that of the second of two classes, or one for each class."""
    threshold: Annotated[Number, Field(ge=0, le=1)] | None = optional()
    """With two classes, the least score at which the second class is predicted."""

    @model_validator(mode="after")
    def _has_one_prediction(self) -> Self:
        if not self.columns:
            raise ValueError("name a column of predictions or of scores")
        if self.threshold is not None and (self.predictions is not None or len(self.scores) > 1):
            raise ValueError("a threshold needs one column of scores, and no column of predictions")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("a column of predictions or scores is named twice")
        return self

    @property
    def columns(self) -> list[str]:
        """The names of all the columns."""
        return [*self.scores, *([] if self.predictions is None else [self.predictions])]

    @property
    def cutoff(self) -> float:
        """The `threshold`, or its default."""
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold

    @property
    def summary(self) -> str:
        """A phrase that names the columns, and says how they give the prediction."""
        scores = f"the scores in {', '.join(self.scores)}"
        if self.predictions is not None:
            return f"the predictions in {self.predictions}" + (f" and {scores}" * bool(self.scores))
        return f"{scores}, with a threshold of {self.cutoff:g}" if len(self.scores) == 1 else scores
