"""Checking the columns that hold an external model's scores and predictions, for their owner."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import listing
from flower_raco.core.records import encoding
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.findings import (
    MANY,
    Finding,
    count_texts,
    example_texts,
    filled_among,
    rows_in_words,
)

_MAX_CODES = 3
"""The most different numbers outside 0 to 1 that may be codes for "no score", such as -1.

More than that means that the column is on another scale.
"""
_SUM_TOLERANCE = 0.05
"""How far from 1 a row's probabilities may add up, which allows for rounding each one."""
_REVERSED_SIGMAS = 5.0
"""Scores are taken to be of the wrong class if they are lower for the right one by this many
standard errors."""


def check_outputs(parsed: ParsedTable) -> Iterator[Finding]:
    """Yield a problem for each way in which an external model's columns are unusable or suspect.

    Args:
        parsed: The table, whose schema has `external`. Nothing is checked if it lacks a column.
    """
    table, schema, external = parsed.table, parsed.schema, parsed.schema.external
    if not (external and len(table) and all(name in table for name in external.columns)):
        return
    for name, scores in zip(external.scores, parsed.scores.T, strict=True):
        yield from _check_scores(table[name], scores, schema)
    if external.predictions is not None:
        yield from _check_predictions(table[external.predictions], parsed)
    if len(external.scores) > 1:
        is_off = np.abs(parsed.scores.sum(axis=1) - 1) > _SUM_TOLERANCE
        if is_off.mean() > MANY:
            text = f"in {rows_in_words(is_off)}, the scores do not add up to 1"
            yield Finding(f"{text}; give each class's probability", blocks=True)
        # A wrong order moves at least two columns.
        names = [name for at, name in enumerate(external.scores) if _is_reversed(parsed, at, at)]
        if len(names) > 1:
            yield Finding(
                f"{listing(map(repr, names))} are clearly lower where the label is their class; "
                f"give the scores in the order of the classes, {listing(map(str, schema.classes))}",
                blocks=True,
            )
    elif external.scores and _is_reversed(parsed, column=0, label=1):
        first, second = schema.classes
        yield Finding(
            f"{external.scores[0]!r} is clearly lower where the label is {second!r}, so it seems "
            f"to be the probability of {first!r}; a score must be that of the job's second class",
            blocks=True,
        )


def _check_scores(cells: pd.Series, scores: Floats, schema: Schema) -> Iterator[Finding]:
    """Report the cells of one column that hold no probability."""
    unusable = np.isnan(scores)
    wrong = filled_among(cells, unusable)
    if wrong.any():
        are_numbers = ~np.isnan(encoding.numbers(cells[wrong], schema.number_format))
        blocks = wrong.mean() > MANY or len(count_texts(cells[wrong])) > _MAX_CODES
        advice = "a score is a number from 0 to 1"
        if not are_numbers.any() and any("," in text for text in count_texts(cells[wrong])):
            advice += ', and 0,25 needs decimal = ","'
        yield Finding(
            f"in {rows_in_words(wrong)}, {cells.name!r} is not a probability but "
            f"{example_texts(cells[wrong])}; {advice if blocks else 'such rows are left out'}",
            blocks=bool(blocks),
        )
    if (empty := unusable & ~wrong).any():
        text = f"in {rows_in_words(empty)}, {cells.name!r} is empty; such rows are left out"
        yield Finding(text, blocks=bool(unusable.all()))


def _check_predictions(cells: pd.Series, parsed: ParsedTable) -> Iterator[Finding]:
    """Report the cells of the column of predictions that name no class.

    This is an error if a class is never predicted while another text repeats, or is common.
    """
    classes, predictions = parsed.schema.classes, parsed.predictions
    unusable = predictions == len(classes)
    wrong = filled_among(cells, unusable)
    if wrong.any():
        lacks_a_class = len(np.unique(predictions[~unusable])) < len(classes)
        repeats = len(count_texts(cells[wrong])) < wrong.sum()
        blocks = wrong.mean() > MANY or (lacks_a_class and repeats)
        numbers = encoding.numbers(cells[wrong], parsed.schema.number_format)
        are_scores = ((numbers > 0) & (numbers < 1)).mean() > MANY
        advice = "give probabilities as --scores" if are_scores else spelling_advice(parsed.schema)
        yield Finding(
            f"in {rows_in_words(wrong)}, {cells.name!r} is none of the classes "
            f"{listing(map(str, classes))} but {example_texts(cells[wrong])}; "
            + (advice if blocks else "such rows are left out"),
            blocks=bool(blocks),
        )
    if (empty := unusable & ~wrong).any():
        text = f"in {rows_in_words(empty)}, {cells.name!r} is empty; such rows are left out"
        yield Finding(text, blocks=bool(unusable.all()))


def spelling_advice(schema: Schema) -> str:
    """Return advice for a model that spells the classes differently from the job.

    Args:
        schema: The job's schema.
    """
    first, second = (f'"{value}"' for value in schema.classes[:2])
    example = f"{{ {first} = [{first}, 0], {second} = [{second}, 1] }}"
    return f"list the model's spellings in the job too, as in classes = {example}"


def _is_reversed(parsed: ParsedTable, column: int, label: int) -> bool:
    """Return whether a column of scores is clearly lower in the rows that have a label."""
    if not (parsed.schema.labelled and parsed.schema.label in parsed.table):
        return False
    scores, has_label = parsed.scores[:, column], parsed.labels == label
    is_usable = ~np.isnan(scores) & np.isin(parsed.labels, range(len(parsed.schema.classes)))
    by_label = [scores[is_usable & ~has_label], scores[is_usable & has_label]]
    if not all(map(len, by_label)):
        return False
    error = np.sqrt(np.nanvar(scores) * sum(1 / len(each) for each in by_label))
    return bool(by_label[0].mean() - by_label[1].mean() > _REVERSED_SIGMAS * error + 1e-9)
