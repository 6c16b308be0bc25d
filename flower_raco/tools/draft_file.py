"""A job that `flower-raco init` is drafting, and its text with comments for the user."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from flower_raco.core.records.encoding import ParsedTable
from flower_raco.job.job import Job
from flower_raco.job.writing import COLUMNS, Comments, Location, assignment, job_toml

WARNING = (
    "This draft was read from private data, but a job file is public. It is outside the privacy\n"
    "guarantee until you have checked all of it against public knowledge such as a codebook: the\n"
    "choice of columns, every bound, value and class, the number of rows, the model and the\n"
    "constraints. Then remove `drafted = true` and the comments."
)
"""The warning that `init` prints, and puts at the top of the job file."""
_COMMENTS: dict[Location, str] = {
    ("data", "drafted"): "remove once the job is checked; until then epsilon is conditional",
    ("data", "classes"): "with two classes, the second is the positive one",
    ("data", "range"): "the label's range; this makes the job a regression (strategy qop)",
    ("data", "person"): "all the rows that share a value in this column are protected together",
    ("data", "rows"): "a rough public estimate of the number of rows",
    COLUMNS: "numbers are clamped to their range; unlisted categories count as empty",
    ("privacy", "epsilon"): "smaller is more private",
    ("privacy", "delta"): "keep this below 1 / the number of rows",
    ("model", "kind"): 'fits a curve for each numeric column; "linear" fits straight lines',
}
"""The comments that are written beside the settings in a drafted job file."""
_CONSTRAINT_COMMENTS: dict[str, dict[str, str]] = {
    "demographic_parity": {
        "kind": "or equalized_odds, equal_opportunity, accuracy_parity, parity_ratio",
        "classes": "the predicted class that is counted; for parity_ratio, name the favourable one",
        "bound": "the largest gap allowed; `flower-raco plan` shows the group size that it needs",
    },
    "recall": {"bound": "the smallest share of this class that the model must find"},
}
"""The comments that are written beside the keys of each kind of suggested constraint."""


@dataclass
class Draft:
    """A job that is being drafted, with notes for the user who must check it.

    Attributes:
        data: The job file's `[data]` section, without its columns.
        columns: The `[data.columns]` section.
        constraints: The suggested constraints.
        model: The `[model]` section. It is empty for the default model.
        left_out: The reason for leaving out each unused column.
        proposals: Entries that are written as comments for the user to enable: columns of text or
            images, and those that the budget cannot carry.
        remarks: Other notes for the user.
    """

    data: dict[str, Any]
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    constraints: list[dict[str, Any]] = field(default_factory=list)
    model: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    proposals: dict[str, dict[str, Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        """Everything that the user should know about the draft, one line for each point."""
        reasons = (f"Left out {name!r}: {reason}." for name, reason in self.left_out.items())
        return [*reasons, *dict.fromkeys(self.remarks)]

    def job(self) -> Job:
        """Return the draft as a validated job.

        A job needs a feature. If the only candidates are the commented-out text or image columns,
        the first is declared as a number here, so that validation does not load a pretrained
        encoder.

        Raises:
            UserError: If the draft is not a valid job.
        """
        has_feature = any(column.get("feature", True) for column in self.columns.values())
        stand_ins = [] if has_feature else list(self.proposals)[:1]
        columns = self.columns | {name: {"min": 0, "max": 1} for name in stand_ins}
        return Job.checked(self._tables(columns), "the drafted job")

    def parse(self, table: pd.DataFrame) -> ParsedTable:
        """Return a table as the draft reads it.

        Args:
            table: The table from which the draft was made.
        """
        return ParsedTable(table, self.job().data)

    def to_toml(self) -> str:
        """Return the text of the job file, with the warning and the notes as comments."""
        beside = dict(_COMMENTS)
        for index, constraint in enumerate(self.constraints):
            comments = _CONSTRAINT_COMMENTS[constraint["kind"]].items()
            beside["constraints", index] = "a suggestion"
            beside |= {("constraints", index, key): text for key, text in comments}
        notes = self.notes + [assignment(*proposal) for proposal in self.proposals.items()]
        return job_toml(self._tables(self.columns), Comments(WARNING.splitlines(), beside, notes))

    def _tables(self, columns: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the job file's TOML sections as a dict, with a default privacy budget.

        Epsilon is 1. Delta is a power of ten below 1 / rows, and at most 1e-5.
        """
        privacy = {"epsilon": 1.0, "delta": 10.0 ** -max(len(str(self.data["rows"])), 5)}
        tables = {"data": self.data | {"columns": columns}, "privacy": privacy}
        return tables | {"model": self.model, "constraints": self.constraints}
