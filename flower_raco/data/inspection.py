"""How well a table fits its schema. The findings are exact, and only for the data's holder."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from flower_raco.arrays import Floats, Ints, Mask
from flower_raco.data import encoding, parsing
from flower_raco.data.cells import meanings
from flower_raco.data.columns.date import Dated
from flower_raco.data.columns.number import Numeric
from flower_raco.data.columns.pretrained import Picture
from flower_raco.data.datasets import as_table
from flower_raco.data.embedding import Embedder
from flower_raco.data.encoding import Parsed
from flower_raco.data.reading import Source, describe, read_table
from flower_raco.data.schema import Schema
from flower_raco.data.tensors import Judged
from flower_raco.data.values import Bands, Gathered, Value, told
from flower_raco.errors import DataWarning, UserError, listing

# Fractions of a column's cells: a few odd ones are normal, and many mean a mistake.
_MANY = 0.2
_MOST = 0.5

MAX_KEPT = 2_000_000_000
"""The most features that a site's encoded rows may keep in all, which take up to 40 GB."""


@dataclass(frozen=True)
class Finding:
    text: str
    blocks: bool = False
    """Whether a result from this table would be worthless, so that nothing should be spent."""


def read_checked(
    source: Source,
    schema: Schema,
    names: Sequence[str] | None = None,
    embedder: Embedder | None = None,
) -> Parsed:
    """Read a table for its holder: warn of what is odd, and refuse what is clearly wrong."""
    names, embedder = names or schema.names, (embedder or Embedder()).beside(source)
    table = read_table(as_table(source, schema, names), names, schema.encoding)
    findings = dict.fromkeys(inspect(parsed := Parsed(table, schema, embedder)))
    for finding in findings:
        if finding.blocks:
            raise UserError(f"{describe(source)}: {finding.text}")
    for finding in findings:
        warnings.warn(f"{describe(source)}: {finding.text}", DataWarning, stacklevel=3)
    return parsed


def inspect(parsed: Parsed) -> Iterator[Finding]:
    table, schema = parsed.table, parsed.schema
    if schema.label in table and len(table) * schema.kept > MAX_KEPT:
        size = f"{len(table):,} rows of {schema.kept:,} numbers"
        yield Finding(f"{size} are past the limit of {MAX_KEPT:,} numbers at a site", blocks=True)
        return
    featureless = np.ones(len(table), dtype=bool)
    for name, column in schema.columns.items():
        if (source := column.reads(name)) not in table:
            continue
        cells, values = table[source], parsed.column(name)
        known = column.is_known(values)
        if isinstance(column, Numeric):
            yield from _numbers(cells, values, column, schema.decimal)
        elif isinstance(column.categories, Bands):
            yield from _banded(cells, column.categories, schema.decimal)
        elif isinstance(column, Picture):
            yield from _images(cells, known, parsed.embedder.images)
        elif (odd := _filled_among(cells, ~known)).sum() > _MANY * len(cells):
            yield Finding(
                f"in {_share(odd)}, {source!r} is not {column.expected} but "
                f"{_examples(cells[odd])}; such cells count as empty"
            )
        yield from _swallowed(source, values, column.categories)
        featureless &= ~(known & column.feature)
        if len(cells) and not known.any() and not _filled(cells).any():
            yield Finding(f"{source!r} is empty in every row")
    if schema.input:
        yield from _inputs(parsed.arrays, schema.label in table)
    elif featureless.any():
        yield Finding(f"{_share(featureless)} have no usable feature")
    if schema.label in table:
        yield from (_targets if schema.range else _labels)(table[schema.label], parsed)
    if schema.person in table and (nobody := pd.isna(parsed.people)).any():
        text = f"{_share(nobody)} have no {schema.person!r} and are left out"
        yield Finding(text, blocks=bool(nobody.all()))


def _labels(cells: pd.Series, parsed: Parsed) -> Iterator[Finding]:
    labels, schema = parsed.labels, parsed.schema
    unusable = labels == len(schema.classes)
    if isinstance(schema.classes, Bands):
        yield from _banded(cells, schema.classes, schema.decimal)
    yield from _swallowed(schema.label, labels, schema.classes)
    if unusable.any():
        misspelt = _filled_among(cells, unusable)
        lacks_a_class = len(np.unique(labels[~unusable])) < len(schema.classes)
        yield Finding(
            f"in {_share(unusable)}, {schema.label!r} is none of the classes "
            f"{listing(told(schema.classes))} but {_examples(cells[unusable])}; "
            "such rows are left out",
            blocks=bool(unusable.all() or (lacks_a_class and _repeats(cells[misspelt]))),
        )


def _swallowed(name: str, codes: Ints, values: Sequence[Value]) -> Iterator[Finding]:
    """A misspelt value leaves no cell unknown if another name takes the rest, so it is told of."""
    if isinstance(values, Gathered) and values.rest is not None and (codes == values.rest).any():
        counts = np.bincount(codes, minlength=len(values))
        if absent := [each for each, count in zip(told(values), counts, strict=False) if not count]:
            yield Finding(
                f"no cell of {name!r} is {listing(absent, 4)}; check the spelling, since "
                f"{values[values.rest]!r} takes all the rest"
            )


def _banded(cells: pd.Series, bands: Bands, decimal: str) -> Iterator[Finding]:
    values = encoding.numbers(cells, decimal)
    yield from _unreadable(cells, values, Numeric, decimal)
    if (below := values < bands.starts[0]).any():
        where = f"below its first band, which starts at {bands.starts[0]:g}"
        yield Finding(f"in {_share(below)}, {cells.name!r} lies {where}; such cells count as empty")


def _targets(cells: pd.Series, parsed: Parsed) -> Iterator[Finding]:
    schema = parsed.schema
    values, (low, high) = parsed.targets, schema.span
    yield from _numbers(cells, values, Numeric(min=low, max=high), schema.decimal)
    if (unusable := ~np.isfinite(values)).any():
        text = f"{_share(unusable)} have no number as {schema.label!r} and are left out"
        yield Finding(text, blocks=bool(unusable.all()))


def _inputs(arrays: Sequence[Judged], labelled: bool) -> Iterator[Finding]:
    """Findings on arrays that do not fit `data.input`.

    A labelled row can be left out, but every row of an unlabelled table needs its prediction.
    """
    flaws = pd.Series([a if isinstance(a, str) else None for a in arrays], dtype=object)
    if (flawed := flaws.notna().to_numpy()).any():
        blocks = not labelled or flawed.mean() > _MANY
        yield Finding(
            f"in {_share(flawed)}, the input does not fit data.input; in row "
            f"{flawed.argmax() + 1} {flaws[flawed].iloc[0]}"
            + ("" if blocks else "; such rows are left out"),
            blocks=bool(blocks),
        )


def _images(cells: pd.Series, known: Mask, folder: object) -> Iterator[Finding]:
    if (unread := _filled_among(cells, ~known)).any():
        blocks = bool(unread.sum() > max(known.sum(), 1))
        where = (
            f"paths lead from {Path(str(folder)).absolute()}" if folder else "no folder is named"
        )
        advice = (
            f"{where}; name the right one as `images`" if blocks else "such cells count as empty"
        )
        text = f"in {_share(unread)}, {cells.name!r} is no image that can be read"
        yield Finding(f"{text}, as with {_examples(cells[unread])}; {advice}", blocks)


def _unreadable(
    cells: pd.Series, values: Floats, kind: type[Numeric], decimal: str
) -> Iterator[Finding]:
    unreadable = _filled_among(cells, np.isnan(values))
    if unreadable.any():
        is_date, odd = issubclass(kind, Dated), cells[unreadable]
        advice = _date_advice(cells, unreadable) if is_date else _mark_advice(odd, decimal)
        filled = unreadable.sum() + (~np.isnan(values)).sum()
        blocks = bool(unreadable.sum() > max(1, 0 if advice else _MOST * filled))
        plain = "as 2020-12-31" if is_date else "without units or thousands separators"
        advice = advice or (f"save it {plain}" if blocks else "such cells count as empty")
        text = f"in {_share(unreadable)}, {cells.name!r} is not {kind.expected}"
        yield Finding(f"{text} but {_examples(odd)}; {advice}", blocks)


def _numbers(cells: pd.Series, values: Floats, column: Numeric, decimal: str) -> Iterator[Finding]:
    yield from _unreadable(cells, values, type(column), decimal)
    outside = (values < column.ends[0]) | (values > column.ends[1])
    if outside.sum() > _MANY * len(cells):
        low, high = (
            f"{end:g}" if isinstance(end, float) else end for end in (column.min, column.max)
        )
        yield Finding(
            f"in {_share(outside)}, {cells.name!r} lies outside its bounds {low} to {high}; "
            "such values are clamped"
        )


def _mark_advice(unreadable: pd.Series, decimal: str) -> str | None:
    other = "," if decimal == "." else "."
    if np.isfinite(encoding.numbers(unreadable, other)).sum() < min(2, len(unreadable)):
        return None
    advice = f'if "{other}" is the decimal mark, set decimal = "{other}"'
    return f"{advice}; if it separates thousands, remove it"


def _date_advice(cells: pd.Series, unreadable: Mask) -> str | None:
    formats = parsing.date_formats(_texts(cells[_filled(cells)]))
    able = [f for f in formats if np.isfinite(encoding.days(cells[unreadable], f)).any()]
    return "set date_format = " + " or ".join(f'"{each}"' for each in able) if able else None


def _filled(cells: pd.Series) -> Mask:
    return meanings(cells, lambda text, _: not parsing.is_missing(text), ".", bool)


def _filled_among(cells: pd.Series, chosen: Mask) -> Mask:
    """Which cells are both chosen and filled. Only the chosen ones are looked at."""
    filled = chosen.copy()
    if chosen.any():
        filled[chosen] = _filled(cells[chosen])
    return filled


def _repeats(cells: pd.Series) -> bool:
    return len(_texts(cells)) < len(cells)


def _share(rows: Mask) -> str:
    return f"{rows.sum():,} of {len(rows):,} rows"


def _examples(cells: pd.Series) -> str:
    return " or ".join(repr(text[:40]) for text, _ in _texts(cells).most_common(3))


def _texts(cells: pd.Series) -> Counter[str]:
    return Counter(meanings(cells, lambda text, _: text, "."))
