"""Takes a query through its rounds, and writes its answer."""

import json
from dataclasses import dataclass
from functools import partial

import pandas as pd
from rich.console import Group

from flower_raco.analysis import Analysis
from flower_raco.job.job import Job
from flower_raco.queries.registry import QUERIES
from flower_raco.report import text
from flower_raco.report.build import guarantee_kept
from flower_raco.report.folder import ANSWER, REPORT, RunFolder
from flower_raco.report.guarantee import Guarantee
from flower_raco.server.coordinator import Coordinator
from flower_raco.server.rota import Rota


@dataclass(frozen=True, eq=False)
class Answer:
    table: pd.DataFrame
    guarantee: Guarantee

    def save(self, out: RunFolder) -> None:
        cells = self.table.rename(columns=text.as_cell).map(text.as_cell)
        table = cells.to_csv(index=False, lineterminator="\n")
        out.finish({ANSWER: table, REPORT: json.dumps(self.guarantee.as_json(), indent=2) + "\n"})

    def __rich__(self) -> Group:
        table = text.table(list(self.table.columns), self.table.itertuples(index=False))
        return Group(table, "", *text.spending(self.guarantee))


class Asking(Coordinator[Answer]):
    """The coordinator of the query with this name. It runs on any grid, in process or not."""

    def __init__(self, name: str, job: Job) -> None:
        self.job = job.replace(model={}, strategy={})  # No site builds a network for a query.
        self._kind, self._trials = QUERIES[name], (name,)
        self.stages = partial(self._kind.stages, self.job)

    def _analysis(self, rota: Rota) -> Analysis:
        self._query = self._kind(rota.plan, rota.sites)
        return self._query

    def _outcome(self) -> Answer:
        return Answer(self._query.table(), guarantee_kept(self._rounds.conduct))
