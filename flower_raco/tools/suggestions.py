"""What `init` suggests once the columns are declared: which to keep, the model and constraints.

This reads private data directly, so nothing here is covered by the privacy guarantee.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.job.capacity import resolutions, rows_for_additive_model, rows_needed
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.tools.draft_file import Draft
from flower_raco.tools.relevance import MIN_COLUMNS, Relevance

_BOUNDS = (0.05, 0.1, 0.2)
"""The bounds that a suggested constraint may have, tightest first."""
_RARE_LABEL, _RECALL_FLOOR = 0.15, 0.5
"""A positive class with a smaller share of the rows gets this floor on its recall.

Without one, the most accurate model may never predict the class.
"""
_AMPLE_FOR_ANY_COLUMN = 40
"""With this multiple of `rows_needed`, leaving out weak columns no longer made a model better."""
_ADDITIVE_SHARE, _MIN_ADDITIVE_ROWS = 0.25, 1_000
"""A classifier is additive from this share of `rows_for_additive_model`, given this many rows.

The default strategy keeps a curve straight where it would only fit noise, so it needs fewer rows.
"""
_PAIRS_MULTIPLE, _MIN_PAIRS_ROWS = 3, 10_000
"""A classifier has pairs from this multiple of `rows_for_additive_model`, given this many rows.

With fewer, or with a rare class, the interactions do not repay the budget that their search takes.
"""


def fit_to_budget(result: Draft, parsed: ParsedTable) -> None:
    """Choose the columns and the model that the rows can carry, and remark on giveaway columns.

    Args:
        result: The draft, which is changed in place.
        parsed: The table, as the draft reads it.
    """
    schema, relevance = parsed.schema, Relevance(parsed)
    result.remarks += [
        f"{name!r} predicts the label almost perfectly. If it is not known until the label "
        "is, give --drop for it."
        for name in relevance.giving_the_label_away()
    ]
    people = len(set(parsed.people))
    rarest = 0.5 if schema.range else max(_shares(parsed.labels, schema.classes).min(), 1 / people)
    is_narrow = len(schema.features) <= MIN_COLUMNS
    if not is_narrow and people < _AMPLE_FOR_ANY_COLUMN * rows_needed(
        make_plan(result.job(), 1), rarest
    ):
        kept = relevance.worth_keeping()
        if weak := [name for name in schema.features if name not in kept]:
            result.proposals |= {name: result.columns.pop(name) for name in weak}
            result.remarks.append(
                f"Left out {listing(map(repr, weak))}: at this epsilon, the budget cannot carry "
                "more columns with so few rows, and in this table these say the least about the "
                "label. Their entries are comments in the job."
            )
    job = result.job()
    has_numbers = any(isinstance(column, NumberColumn) for column in job.data.features.values())
    least = rows_for_additive_model(job, sites=1)
    may_be_early = schema.classes and people >= _MIN_ADDITIVE_ROWS
    carries_pairs = people >= max(_PAIRS_MULTIPLE * least, _MIN_PAIRS_ROWS)
    if carries_pairs and rarest >= _RARE_LABEL and _allows_pairs(job):
        result.model = {"kind": "pairs"}
    elif has_numbers and people >= least * (_ADDITIVE_SHARE if may_be_early else 1):
        result.model = {"kind": "additive"}


def _allows_pairs(job: Job) -> bool:
    """Return whether a job's label and columns suit a `pairs` model."""
    try:
        job.replace(model={"kind": "pairs"})
    except UserError:
        return False
    return True


def _shares(codes: Ints, values: Sequence[object]) -> Floats:
    """Return each declared value's share of the rows."""
    return np.bincount(codes, minlength=len(values))[: len(values)] / len(codes)


def suggest_constraints(result: Draft, parsed: ParsedTable) -> None:
    """Suggest a demographic parity constraint for each group column, and a floor for a rare label.

    A group column gets the tightest of `_BOUNDS` for which its smallest group is large enough to
    tell, despite the noise, whether the bound is met. If there is none, it gets the loosest.

    Args:
        result: The draft, which is changed in place.
        parsed: The table, as the draft reads it.
    """
    schema, floors = parsed.schema, []
    groups = {name: each.categories for name, each in schema.columns.items() if not each.feature}
    if schema.range:
        result.remarks += [
            "A regression takes no fairness constraints, so none is suggested."
        ] * bool(groups)
        return
    counted = {"classes": [schema.classes[1]]} if len(schema.classes) == 2 else {}
    if counted and _shares(parsed.labels, schema.classes)[1] < _RARE_LABEL:
        floors = [{"kind": "recall", **counted, "bound": _RECALL_FLOOR}]
        result.remarks.append(
            f"The class {schema.classes[1]!r} is rare, so a model might never predict it. A recall "
            "floor is proposed; set its bound to the share that you need to find."
        )

    def constraints(bounds: Mapping[str, float]) -> list[dict[str, Any]]:
        kind = {"kind": "demographic_parity"}
        return [kind | {"by": n, **counted, "bound": b} for n, b in bounds.items()] + floors

    chosen: dict[str, float] = {}
    for bound in _BOUNDS if groups else ():
        result.constraints = constraints(dict.fromkeys(groups, bound))
        job = result.job()
        needs = resolutions(job, make_plan(job, 1), job.data.rows)
        for (name, categories), needed in zip(groups.items(), needs, strict=False):
            if needed.size <= _shares(parsed.column(name), categories).min() * len(
                set(parsed.people)
            ):
                chosen.setdefault(name, bound)
    result.constraints = constraints({name: chosen.get(name, _BOUNDS[-1]) for name in groups})
    result.remarks += [
        f"A group of {name!r} is too small to tell, at this epsilon, if the bound is met."
        for name in groups
        if name not in chosen
    ]
