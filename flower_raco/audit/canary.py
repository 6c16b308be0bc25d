"""Made-up records that move every sum as far as they can, and the broadcast that makes them."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.records.records import Records
from flower_raco.core.site.summation import split_of
from flower_raco.core.spec.parsing import example_cells
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import START
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.inspection.embedding import OwnerEmbedder

_ROWS_OF_A_PERSON = 8
"""Enough rows for a person to weigh as much as anyone can, in the histogram of scores too."""
_TINY = 1e-6
_SPARE_PLACES = 30
"""With twice the places that so many more people would need, a side never has too few."""


def canaries(schema: Schema, people: int) -> Records:
    """The records of so many worst-case people, all alike. With `person`, each has several rows."""
    cells: dict[str, object] = {schema.label: example_cells(schema.classes or schema.span)[0]}
    # A category's features are as long for any cell, so a number has the say on a shared column.
    entries = sorted(schema.columns.items(), key=lambda entry: not entry[1].categories)
    cells |= {column.reads(name): column.extreme for name, column in entries}
    for spec in schema.inputs.arrays if schema.inputs else ():
        cells[spec.column] = spec.synthetic(np.random.default_rng(1), 1)[0]
    each = _ROWS_OF_A_PERSON if schema.person else 1
    table = pd.DataFrame([cells] * (people * each), dtype=object)
    if schema.person:
        table[schema.person] = np.arange(len(table)) // each
    return (
        Parsed(table, schema, OwnerEmbedder(cache=None))
        .records()
        .with_codes(START, np.zeros(len(table), np.int64))
    )


def only_the_last(records: Records) -> Records:
    """The last person's records alone, in their old place, so that a seed draws the same noise."""
    last = records.of_people(np.arange(records.headcount) == records.headcount - 1)
    return Records(
        last.inputs, last.labels, last.codes, last.people + records.headcount - 1, last.targets
    )


def in_split_of(release: Release, plan: Plan, records: Records, training: str) -> Records:
    """The same people, moved to places in the table whose coins put them on a release's side.

    Elsewhere they would move nothing, and the share set aside would pass for a sample rate.

    Args:
        release: The release whose side is wanted.
        plan: The plan that the site runs.
        records: The people, with the site's secret.
        training: The id from which the site draws its coins, with that secret.
    """
    assert plan.set_aside
    chance = plan.set_aside if release.set_aside else 1 - plan.set_aside
    places = np.arange(math.ceil(2 * (records.headcount + _SPARE_PLACES) / chance))
    numbered = Records(places, places, {}, places, secret=records.secret)
    return replace(
        records, people=split_of(numbered, plan, release, training).labels[records.people]
    )


def clipping_rows(model: Model) -> Broadcast:
    """The `worst_broadcast`, at which the lifted moments must also clip every row."""
    return worst_broadcast(model).replace(radius=_TINY, feature_share=0.75)


def worst_broadcast(model: Model) -> Broadcast:
    """A broadcast at which all that can be clipped is, and every prediction is sure."""
    nudge = np.random.default_rng(0).normal(0, 1e-3, model.initial().shape)
    return Broadcast(model.initial() + nudge, clip=_TINY, temperature=1 / _TINY, row_norm=_TINY)
