"""Draft a job file from a table, for `flower-raco init`. The user must then check the draft."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, listing, suggestion
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.schema import MAX_CLASSES, MAX_FEATURES, MAX_RANGES, Schema
from flower_raco.core.spec.values import REST
from flower_raco.inspection import numbers
from flower_raco.inspection.numbers import NUMBER_FORMATS
from flower_raco.inspection.reading import read_all
from flower_raco.inspection.totals import are_totals
from flower_raco.tools.draft_file import Draft
from flower_raco.tools.guessing import IDENTIFIER, Unusable, guess_column, round_bounds
from flower_raco.tools.profile import FEW_VALUES, Profile
from flower_raco.tools.suggestions import fit_to_budget, suggest_constraints

_MIN_DISTINCT_SHARE = 0.9
"""An id column with fewer distinct values than this share of its rows may identify people."""
_RARE_CLASS = 1 / 2000
"""A label value with a smaller share of the rows may be a typing error, and not a class."""
_RARE_BESIDE_THE_MEAN = 1 / 20
"""A rare label value counts as a typing error only below this share of the mean class size."""
_SAMPLED_ROWS = 2000
"""How many rows show whether a column has numbers, when the separators are guessed."""
_MAX_GROUPS = 50
"""The most categories of a column for which a fairness constraint is suggested."""
_NEGATIVES = {"0", "no", "n", "false", "f", "negative", "none", "nein", "non", "nee"}
"""The label values that are taken to mean the negative class."""
_ON_PROPOSALS = "To use text or images, uncomment the column and install flower-raco[pretrained]."


def draft(
    source: Path,
    label: str,
    positive: str | None = None,
    groups: Sequence[str] = (),
    dropped: Sequence[str] = (),
    encoding: str = "utf-8",
    date_formats: Sequence[str] = (),
    *,
    decimal: str | None = None,
    thousands: str | None = None,
    header: Sequence[str] = (),
) -> Draft:
    """Return a draft job for a data file, guessing each column's type and range or categories.

    The draft's columns, ranges and categories are read from private data, outside the privacy
    guarantee. The job is therefore marked `drafted`, and until the user removes that mark, reports
    say that its epsilon is conditional on those values being public.

    Args:
        source: The table's file.
        label: The column to predict.
        positive: The label's positive class. All other values then form the negative class.
        groups: The columns for which to suggest a fairness constraint.
        dropped: The columns to leave out.
        encoding: The text encoding of a CSV file.
        date_formats: Formats of dates, such as "%d/%m/%Y". Any others are guessed.
        decimal: The decimal separator. By default it is guessed.
        thousands: The thousands separator, or "" for none. By default it is guessed.
        header: The column names, if the file has no header row.

    Raises:
        UserError: If the file cannot be read or has no rows or too many columns, or if the label or
            a group column is unsuitable.
    """
    if parsing.normalised_text(label) in map(parsing.normalised_text, [*groups, *dropped]):
        raise UserError(f"{label!r} is the label, so it can be neither a group nor dropped")
    asked = [label, *groups, *dropped]
    table, (label, *named), unusable_names = read_all(source, asked, encoding, header)
    groups, dropped = named[: len(groups)], named[len(groups) :]
    if table.empty:
        raise UserError(f"{source} has no rows")
    if table.shape[1] > MAX_FEATURES:
        raise UserError(f"{source} has over {MAX_FEATURES:,} columns; save only those needed")
    table = table.drop(columns=dropped)
    given: dict[str, Any] = {"decimal": decimal, "thousands": thousands, "encoding": encoding}
    given |= {"header": tuple(header), "date_format": tuple(date_formats)}
    result = _with_columns(table, label, positive, groups, given)
    parsed = result.parse(table)
    if (is_total := are_totals(parsed)).any():
        table = table[~is_total]
        result = _with_columns(table, label, positive, groups, given)
        result.remarks.append("Rows that look like totals were ignored; remove them from the file.")
        parsed = result.parse(table)
    result.left_out |= dict.fromkeys(unusable_names, "its name is used twice, or starts with @")
    if set(parsed.schema.features) <= set(result.columns):  # Otherwise there are only proposals.
        fit_to_budget(result, parsed)
    suggest_constraints(result, parsed)
    result.job()  # Fail here if the draft is invalid.
    return result


def _with_columns(
    table: pd.DataFrame,
    label: str,
    positive: str | None,
    groups: Sequence[str],
    given: Mapping[str, Any],
) -> Draft:
    """Draft `[data]` with every usable column. `given` has the user's settings of the format."""
    kept = {str(name): cells for name, cells in table.items()}
    number_format = _guess_number_format(kept.values(), given["decimal"], given["thousands"])
    profiles = {n: Profile(cells, number_format, given["date_format"]) for n, cells in kept.items()}
    result = Draft({"drafted": True, "label": label})
    _add_label(result, profiles[label], positive)
    result.data["rows"] = int(float(f"{len(table):.1g}"))
    others = {name: profile for name, profile in profiles.items() if name != label}
    formats = _guess_date_formats(others.values(), given["date_format"])
    settings = {
        **given,
        "decimal": number_format.decimal,
        "thousands": number_format.thousands or given["thousands"],
        "date_format": formats[0] if len(formats) == 1 else formats or None,
    }
    result.data |= {k: v for k, v in settings.items() if v != Schema.model_fields[k].default}
    ranges = 0
    for name, profile in others.items():
        profile.date_format = formats
        if name in groups:
            _add_groups(result, profile, taken=kept)
            continue
        try:
            entry = guess_column(profile)
            rules = entry.get("categories") or entry.get("any_of")
            ranges += sum(map(len, rules.values())) if isinstance(rules, dict) else 0
            if isinstance(rules, dict) and ranges > MAX_RANGES:
                raise Unusable(f"codes, of which a job can gather at most {MAX_RANGES:,}")
            result.columns[name] = entry
        except Unusable as reason:
            _leave_out(result, name, profile, reason)
    if special := [repr(name) for name, entry in result.columns.items() if "special" in entry]:
        result.remarks.append(
            f"The `special` values of {listing(special)} look like codes or placeholders, so "
            "they are not read as amounts."
        )
    if "thousands" not in result.data:
        read = result.job().data.names
        result.remarks += _separator_remarks(p for n, p in profiles.items() if n in read)
    for key, what in (("decimal", "the decimal mark"), ("thousands", "a thousands separator")):
        if result.data.get(key) and given[key] is None:
            other = '"."' if key == "decimal" else '""'
            guess = f'"{result.data[key]}" is read as {what}'
            result.remarks.append(f"{guess}; if it is not one, give --{key} {other}.")
    return result


def _guess_number_format(
    columns: Iterable[pd.Series], decimal: str | None, thousands: str | None
) -> NumberFormat:
    """Choose the decimal and thousands separators that parse the most cells as numbers.

    Only separators that fit the user's options are tried.

    If every comma could be either separator, no guess is made, and those columns are left out.
    """
    allowed = [
        m
        for m in NUMBER_FORMATS
        if decimal in (None, m.decimal) and thousands in (None, m.thousands)
    ]
    if not allowed:
        raise UserError(
            "--decimal must be a point or a comma, and --thousands must be the other of the two, a "
            'space, an apostrophe or ""'
        )
    bare = (
        numbers.without_unit(cells, Profile(cells.head(_SAMPLED_ROWS)).unit) for cells in columns
    )
    numeric = (cells for cells in bare if _has_quantities(cells.head(_SAMPLED_ROWS)))
    best = numbers.best_number_format(numeric, allowed)
    return PLAIN if NumberFormat(",") in best and NumberFormat(".", ",") in best else best[0]


def _has_quantities(cells: pd.Series) -> bool:
    """Return whether a column looks numeric, and is neither ids nor lists once it is parsed."""
    if not Profile(cells).mostly(numbers.looks_numeric):
        return False
    try:
        return "any_of" not in guess_column(Profile(cells, numbers.best_number_format([cells])[0]))
    except Unusable as reason:
        return str(reason) != IDENTIFIER


def _separator_remarks(profiles: Iterable[Profile]) -> Iterator[str]:
    """Yield a note on each column whose decimal separator could be a thousands separator."""
    for profile in profiles:
        name, mark = profile.cells.name, profile.number_format.decimal
        for text in numbers.ambiguous_numbers(profile.bare, profile.number_format)[:1]:
            yield (
                f'In {name!r}, the "{mark}" of {text!r} is read as a decimal mark. If it is '
                f"a thousands separator, give --thousands {mark} or save the column without it."
            )


def _leave_out(result: Draft, name: str, profile: Profile, reason: Unusable) -> None:
    """Record why a column is left out. If it holds ids that repeat, suggest it as `data.person`."""
    result.left_out[name] = str(reason)
    if reason.proposal:
        result.proposals[name] = reason.proposal
        result.remarks.append(_ON_PROPOSALS)
    distinct, filled = len(profile.counts), profile.counts.total()
    if str(reason) != IDENTIFIER or distinct == filled:
        return
    is_complete = filled == len(profile.cells)  # Training would drop rows that have no person.
    if profile.is_named_as_person_id and is_complete and "person" not in result.data:
        result.data["person"] = name
        result.remarks.append(f"Values of {name!r} repeat, so it is proposed as data.person.")
    elif profile.is_named_as_person_id or distinct < _MIN_DISTINCT_SHARE * filled:
        advice = "if it identifies people, set it as data.person"
        result.remarks.append(f"Values of {name!r} repeat; {advice}.")


def _add_label(result: Draft, profile: Profile, positive: str | None) -> None:
    """Declare the label's `classes`, or the `range` of a quantity."""
    if not profile.is_quantity or positive is not None:
        result.data |= _classes(profile, positive)
        return
    try:
        result.data["range"] = list(round_bounds(_amounts(result, profile)))
    except Unusable as reason:
        raise UserError(f"the label {profile.cells.name!r} is {reason}") from None
    result.data |= {"unit": profile.unit} if profile.unit else {}


def _amounts(result: Draft, profile: Profile) -> Floats:
    """Return the amounts of a label or a group column, and remark on any special values in it."""
    special, amounts = profile.amounts
    if special:
        result.remarks.append(
            f"{profile.cells.name!r} has {listing(f'{value:g}' for value in special)}, which look "
            "like codes. A label or a band would read them as amounts, so empty those cells."
        )
    return amounts


def _classes(profile: Profile, positive: str | None) -> dict[str, Any]:
    """Return the key `classes` of `[data]`, for a label that is not a quantity."""
    name = profile.cells.name
    rare_share = min(_RARE_CLASS, _RARE_BESIDE_THE_MEAN / max(len(profile.counts), 1))
    classes = profile.categories(least=max(rare_share * len(profile.cells), 2))
    if not 2 <= len(classes) <= MAX_CLASSES:
        advice = "choose another column, or a numeric one for a regression"
        if len(profile.counts) == 2:
            advice = "{!r} is in too few rows to learn from: {}".format(
                *profile.counts.most_common()[1]
            )
        if profile.is_quantity:
            advice = "leave out --positive, and replace `range` with `bands` in the drafted job"
        raise UserError(
            f"the label {name!r} has {len(classes)} values that are not rare, and needs between 2 "
            f"and {MAX_CLASSES:,}; {advice}"
        )
    if len(classes) > 2 and positive is None:
        return {"classes": classes}
    if positive is None:  # The negative class is one named like "no", or else the commoner one.
        shares = dict(zip(classes, profile.share_of(classes), strict=True))
        classes.sort(key=lambda value: (str(value).lower() not in _NEGATIVES, -shares[value]))
        return {"classes": classes}
    index = parsing.Matcher(classes)(positive)
    if index == len(classes):
        hint = suggestion(positive, classes)
        raise UserError(f"--positive: {name!r} has no value {positive!r}; {hint}")
    chosen, others = classes[index], classes[:index] + classes[index + 1 :]
    if len(others) == 1:
        return {"classes": [*others, chosen]}
    return {"classes": {"no": others if len(others) <= FEW_VALUES else REST, "yes": [chosen]}}


def _add_groups(result: Draft, profile: Profile, taken: Collection[str]) -> None:
    """Declare a column that defines groups for fairness, and hide it from the model.

    A quantity is cut into bands, under a new name that is not among `taken`.
    """
    name, entry = str(profile.cells.name), dict[str, Any]()
    if profile.is_quantity:
        entry = {"from": name, "bands": _cut_points(_amounts(result, profile))}
        entry |= {"unit": profile.unit} if profile.unit else {}
        name = next(each for n in count() if (each := f"{name}_band{'_' * n}") not in taken)
        result.remarks.append(f"{name!r} cuts {entry['from']!r} into bands; check the cut points.")
    elif 2 <= len(categories := profile.categories()) <= _MAX_GROUPS:
        entry = {"categories": categories}
    else:
        raise UserError(
            f"--group {name}: a group column needs numbers, or from 2 to {_MAX_GROUPS} categories "
            "that are not rare"
        )
    result.columns[name] = entry | {"feature": False}
    result.remarks.append("Group columns are hidden from the model by `feature = false`.")


def _cut_points(values: Floats) -> list[float]:
    """Return round values near the tertiles of some numbers."""
    above = values[values > values.min()]  # A cut at the minimum would leave a band empty.
    tertiles = np.maximum(np.quantile(values, [1 / 3, 2 / 3], method="lower"), above.min())
    digits = -int(np.floor(np.log10(np.ptp(tertiles) or np.ptp(values))))
    for decimals in count(digits):  # Add digits only while every rounded cut is out of range.
        rounded = (round(cut, decimals) for cut in tertiles.tolist())
        if cuts := sorted({cut for cut in rounded if values.min() < cut <= values.max()}):
            break
    return cuts


def _guess_date_formats(profiles: Iterable[Profile], given: Sequence[str]) -> tuple[str, ...]:
    """Return the given date formats, then those that columns clearly have, commonest first.

    A format is skipped if an earlier one would read its dates as other days.
    """
    readings = (profile.date_formats for profile in profiles)
    sure = Counter(each[0] for each in readings if len(each) == 1 and each != [parsing.ISO])
    formats, day = list(given), date(2001, 2, 3)
    for candidate, _ in sure.most_common():
        if not any(parsing.day_in_format(day.strftime(candidate), each) for each in formats):
            formats.append(candidate)
    return tuple(formats)
