"""How much a plan may make a site build before anything is paid.

Only the plan and the site file count. A limit on the whole table would tell its number of rows.
"""

import math

from flower_raco.data.schema import Schema
from flower_raco.models.model import MAX_PARAMETERS
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.settings import Count, Settings

_BESIDE_THE_COLUMNS = 4
"""A row's constant feature, class, target and person."""


class Limits(Settings):
    """The `[limits]` table of a site file."""

    row_bytes: Count = 2**15
    """Of one row's encoded columns. It admits the widest table that has a survey, twice over."""
    input_numbers: Count = 2**16
    """In one array of `data.input`. It admits colour images of 128 by 128 pixels."""
    parameters: Count = MAX_PARAMETERS
    snapshots: Count = 24
    """Of unfinished trainings. A token payment would otherwise keep any number of them."""

    def check(self, plan: Plan) -> None:
        needs = {
            "row_bytes": row_bytes(plan.data),
            "input_numbers": math.prod(plan.data.input.shape) if plan.data.input else 0,
            "parameters": plan.network.size if plan.network else 0,
        }
        for key, need in needs.items():
            if need > (limit := getattr(self, key)):
                detail = f"the job needs {key} = {need}, and [limits] allows {limit}"
                raise Refusal(Code.TOO_LARGE, detail)


def row_bytes(schema: Schema) -> int:
    """At most. A hidden column's categories count too, since reading has to hold them."""
    numbers = sum(column.width + bool(column.categories) for column in schema.columns.values())
    return 8 * (numbers + _BESIDE_THE_COLUMNS)
