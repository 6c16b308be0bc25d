"""What a query leaves: a table, and the report of what that cost."""

import json
from dataclasses import dataclass
from os import PathLike

import pandas as pd
from rich.console import Group, RenderableType

from flower_raco.assessment.model import Json
from flower_raco.report import text
from flower_raco.report.folder import ANSWER, REPORT, RunFolder
from flower_raco.report.model import QueryReport


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    table: pd.DataFrame
    guarantee: QueryReport

    @property
    def report(self) -> Json:
        """What report.json holds."""
        return self.guarantee.as_json()

    def files(self) -> dict[str, bytes | str]:
        """The folder's files, but for report.json."""
        return {ANSWER: as_csv(self.table)}

    def save(self, out: str | PathLike[str] | RunFolder) -> None:
        """Write the answer's folder. One that holds a run or an answer already is refused."""
        with RunFolder.claimed(out) as folder:
            folder.finish(self.files() | {REPORT: json.dumps(self.report, indent=2) + "\n"})

    def _shown(self) -> list[RenderableType]:
        return [text.table(list(self.table.columns), self.table.itertuples(index=False))]

    def __rich__(self) -> Group:
        return Group(*self._shown(), "", *text.spending(self.guarantee))

    def __repr__(self) -> str:
        return text.as_string(self)


def as_csv(table: pd.DataFrame, decimal: str = ".") -> str:
    """A table in which no text can become a spreadsheet's formula."""
    cells = table.copy()
    for name in table.select_dtypes(exclude="number"):
        cells[name] = table[name].map(text.as_cell, na_action="ignore")
    titles = [text.as_cell(" ".join(str(name).split())) for name in cells]  # Each on one line.
    return cells.set_axis(titles, axis=1).to_csv(
        index=False, lineterminator="\n", sep="," if decimal == "." else ";", decimal=decimal
    )
