"""Canaries: synthetic records that change every sum as much as one person can."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.records import Records
from flower_raco.core.site.summation import split_of
from flower_raco.core.spec.parsing import example_cells
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE, START
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.inspection.embedding import OwnerEmbedder

_ROWS_OF_A_PERSON = 8
"""Enough rows for one person to reach the largest total weight in every sum, even `Scores`."""
_HEAVY = 1_000
"""The canaries' weight, as a multiple of the job's `max`."""
_TINY = 1e-6
_SPARE_PEOPLE = 30
"""Extra person numbers that `in_split_of` tries, so that enough land in the wanted split."""


def canaries(schema: Schema, people: int) -> Records:
    """Return the records of identical people, whose features have the largest possible norm.

    Args:
        schema: The job's schema. If it has a `person` column, each person gets several rows.
        people: The number of people.
    """
    cells: dict[str, object] = {schema.label: example_cells(schema.classes or schema.span)[0]}
    # Every category gives the same norm, so where two entries read one column, the number wins.
    entries = sorted(schema.stored_columns.items(), key=lambda entry: not entry[1].categories)
    cells |= {column.reads(name): column.extreme for name, column in entries}
    if schema.weight:  # Far past the bound, to show that a site clamps it.
        cells[schema.weight.column] = _HEAVY * schema.weight.max
    if schema.external:  # A score of 1 lies at the very end of its bin.
        cells |= dict.fromkeys(schema.external.columns, cells[schema.label])
        cells |= {name: float(not index) for index, name in enumerate(schema.external.scores)}
    for spec in schema.inputs.arrays if schema.inputs else ():
        cells[spec.column] = spec.synthetic(np.random.default_rng(1), 1)[0]
    rows_each = _ROWS_OF_A_PERSON if schema.person else 1
    table = pd.DataFrame([cells] * (people * rows_each), dtype=object)
    if schema.person_column:
        table[schema.person_column] = np.arange(len(table)) // rows_each
    records = ParsedTable(table, schema, OwnerEmbedder(cache=None)).records()
    if schema.person == SITE:  # The audit needs a crowd, so one site holds many such tables.
        records = records.in_runs_of(rows_each)
    return records.with_codes(START, np.zeros(len(table), np.int64))


def only_the_last(records: Records) -> Records:
    """Return the last person's records alone, under the same person number.

    Keeping the number makes a seed draw the same sample and noise as for all the records.

    Args:
        records: The records of several people.
    """
    last = records.of_people(np.arange(records.headcount) == records.headcount - 1)
    people = last.people + records.headcount - 1
    return replace(last, people=people)


def in_split_of(release: Release, plan: Plan, records: Records, training: str) -> Records:
    """Return the same people, renumbered so that all fall in the split that a release sums over.

    The split, training or evaluation, is drawn at random by person number. In the other split they
    would change nothing, and the audit would mistake the share that is held out for a sample rate.

    Args:
        release: The release that must include the people.
        plan: The plan that the site runs.
        records: The people's records, which carry the site's secret key for the random split.
        training: The run's id, from which the site draws the split together with that secret.
    """
    assert plan.set_aside
    probability = plan.set_aside if release.set_aside else 1 - plan.set_aside
    indices = np.arange(math.ceil(2 * (records.headcount + _SPARE_PEOPLE) / probability))
    numbered = Records(indices, indices, {}, indices, secret=records.secret)
    in_split = split_of(numbered, plan, release, training).labels
    return replace(records, people=in_split[records.people])


def row_clipping_broadcast(model: Model) -> Broadcast:
    """Return the `worst_broadcast`, changed so that least squares' sums clip every row too.

    Args:
        model: The job's model.
    """
    return worst_broadcast(model).replace(radius=_TINY, feature_share=0.75)


def worst_broadcast(model: Model) -> Broadcast:
    """Return a request's values at which every gradient is clipped and every prediction certain.

    Args:
        model: The job's model, whose initial parameters are perturbed slightly.
    """
    nudge = np.random.default_rng(0).normal(0, 1e-3, model.initial().shape)
    norms = {"row_norm": _TINY, "residual_norm": _TINY, "interaction_norm": _TINY}
    norms["cluster_radius"] = _TINY
    return Broadcast(model.initial() + nudge, clip=_TINY, temperature=1 / _TINY).replace(**norms)
