"""How much a plan may make a site build and keep, whether or not it pays.

No record counts towards this. A limit on the whole table would tell its number of rows.
"""

import math

from flower_raco.data.schema import Schema
from flower_raco.models.model import MAX_PARAMETERS
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.settings import Count, Settings

_BESIDE_THE_COLUMNS = 4
"""The numbers in a row beside its columns: the constant feature, class, target and person."""


class Limits(Settings):
    """The `[limits]` table of a site file."""

    row_bytes: Count = 2**16
    """The most bytes in one row's encoded columns.

    The default admits 4,000 columns of numbers with their indicators, or 5,400 of categories.
    """
    input_numbers: Count = 2**16
    """The most numbers in one record's arrays of `data.input`.

    The default admits colour images of 128 by 128 pixels.
    """
    parameters: Count = MAX_PARAMETERS
    plan_bytes: Count = 2**20
    """The most bytes in a plan as the ledger keeps it.

    A plan with 4,000 long category names takes a quarter of the default.
    """
    snapshots: Count = 24
    """The most snapshots of unfinished trainings.

    Token payments would otherwise keep any number of them.
    """
    trainings: Count = 250
    """The most charged trainings. The ledger keeps the plan and last reply of each for ever."""

    def require_within(self, plan: Plan, charged: int) -> None:
        """Refuse a plan that is past a limit. No record has a say in this.

        `charged` is the number of trainings that the ledger has charged so far.
        """
        if charged >= self.trainings:
            detail = f"{charged} trainings are charged; [limits] needs trainings = {charged + 1}"
            raise Refusal(Code.FULL, detail)
        needs = {
            "row_bytes": row_bytes(plan.data),
            "input_numbers": math.prod(plan.data.inputs.shape) if plan.data.inputs else 0,
            "parameters": math.prod(plan.dimensions.parameters),
            "plan_bytes": len(plan.text.encode()),
        }
        for key, need in needs.items():
            if need > (limit := getattr(self, key)):
                detail = f"the job needs {key} = {need}, and [limits] allows {limit}"
                raise Refusal(Code.TOO_LARGE, detail)


def row_bytes(schema: Schema) -> int:
    """The most bytes that one row's encoded columns take.

    A column of categories takes its code and its feature's place, however many it declares. A curve
    takes the places and values of two hats, and an indicator as much as its number.
    """
    own = sum(4 if column.categories else 8 * column.width for column in schema.columns.values())
    own += 8 * len(schema.indicators)
    return own + 8 * len(schema.coded) + 24 * len(schema.curves) + 8 * _BESIDE_THE_COLUMNS
