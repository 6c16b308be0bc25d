"""The columns that `describe` and `synthesize` ask about, and the counts that both release."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.spec.columns import FRACTION, WHOLE, Column, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.columns import end_to_end
from flower_raco.job.job import Job

CLEAR = 3.0
"""How many deviations of its noise a count must exceed to be told from nothing."""
LEAST_NOISE = 0.01
"""The deviation that is assumed of a count without noise, in people, so that none divides by 0."""
_ONE_CLASS = {"finite": -np.inf, "infinite": np.inf}
"""The classes of a regression's rows. Only the first is trained on."""


def readable(schema: Schema) -> dict[str, Column]:
    """A job's numbers, dates and categories. A regression's label is one more number."""
    if schema.input:
        raise UserError("a query reads a table's columns, and this job's model reads data.input")
    columns = {
        name: column
        for name, column in schema.columns.items()
        if column.categories or isinstance(column, NumberColumn)
    }
    if schema.range:
        ends = dict(zip(("min", "max"), schema.range, strict=True))
        columns[label_entry(schema)] = NumberColumn.model_validate({"from": schema.label, **ends})
    if not columns:
        raise UserError("the job has no number, date or category to ask about")
    return columns


def label_entry(schema: Schema) -> str:
    """The name under which a regression's label stands among the columns."""
    name = f"{schema.label} (label)"
    while name in (*schema.columns, schema.person):
        name += "'"
    return name


def with_columns(job: Job, columns: Mapping[str, Column], **tables: Any) -> dict[str, Any]:
    """The tables to replace, so that a query reads these columns, all of them as features."""
    shown = {name: column.model_copy(update={"feature": True}) for name, column in columns.items()}
    data = job.data.as_table() | {"columns": shown, "for_query": True, "additive": False}
    if job.data.range:
        data |= {"range": None, "bands": _ONE_CLASS}
    return {"data": data, "model": {}, "strategy": {}, **tables}


@dataclass(frozen=True, eq=False)
class Counted:
    """One column's released counts: of its categories and then all else, or of a number's forms."""

    counts: Floats
    sigma: float

    def bears_out(self, people: float) -> bool:
        """Whether a number clearly has filled cells, and a histogram of so many found most."""
        filled = self.counts[WHOLE] + self.counts[FRACTION]
        return bool(CLEAR * self.sigma * 2**0.5 < filled < 2 * people)

    @property
    def is_whole(self) -> bool:
        """Whether a number is clearly whole in most cells, and cannot be told to be less so."""
        whole, fraction = self.counts[WHOLE], self.counts[FRACTION]
        return bool(fraction < CLEAR * self.sigma < whole / 2)

    @property
    def has_empty_cells(self) -> bool:
        return bool(self.counts[-1] > CLEAR * self.sigma)


def counted(schema: Schema, counts: Floats, sigma: float) -> dict[str, Counted]:
    spans = zip(schema.coded, end_to_end(schema.coded.values()), strict=True)
    return {name: Counted(counts[span], max(sigma, LEAST_NOISE)) for name, span in spans}
