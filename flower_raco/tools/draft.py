"""Draft a job file from a table, for `flower-raco init`. The user must then check the draft."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.schema import MAX_CLASSES, MAX_FEATURES, Schema
from flower_raco.core.spec.values import REST
from flower_raco.inspection import numbers
from flower_raco.inspection.numbers import NUMBER_FORMATS
from flower_raco.inspection.reading import read_all
from flower_raco.job.capacity import resolutions, rows_for_additive_model
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.job.writing import COLUMNS, Comments, Location, assignment, job_toml
from flower_raco.tools.profile import FEW_VALUES, IDENTIFIER, Profile, Unusable

WARNING = (
    "This draft was read from private data, but a job file is public. It is outside the privacy\n"
    "guarantee until you have checked every bound, category and class, and the number of rows,\n"
    "against public knowledge such as a codebook. Then remove `drafted = true`."
)
"""The warning that `init` prints, and puts at the top of the job file."""
_MIN_DISTINCT_SHARE = 0.9
"""An id column with fewer distinct values than this share of its rows may identify people."""
_RARE_CLASS = 1 / 2000
"""A label value with a smaller share of the rows may be a typing error, and not a class."""
_RARE_BESIDE_THE_MEAN = 1 / 20
"""A rare label value counts as a typing error only below this share of the mean class size."""
_BOUNDS = (0.05, 0.1, 0.2)
"""The bounds that a suggested constraint may have, tightest first."""
_NEGATIVES = {"0", "no", "n", "false", "f", "negative", "none"}
"""The label values that are taken to mean the negative class."""
_ON_PROPOSALS = "To use text or images, uncomment the column and install flower-raco[pretrained]."
_COMMENTS: dict[Location, str] = {
    ("data", "drafted"): "remove once [data] is checked; until then epsilon is conditional",
    ("data", "classes"): "with two classes, the second is the positive one",
    ("data", "range"): "the label's range; this makes the job a regression (strategy qop)",
    ("data", "person"): "all the rows that share a value in this column are protected together",
    ("data", "rows"): "a rough public estimate of the number of rows",
    COLUMNS: "numbers are clamped to their range; unlisted categories count as empty",
    ("privacy", "epsilon"): "smaller is more private",
    ("privacy", "delta"): "keep this below 1 / the number of rows",
    ("model", "kind"): 'fits a curve for each numeric column; "linear" fits straight lines',
}
"""The comments that are written beside the settings in a drafted job file."""
_CONSTRAINT_COMMENTS: dict[Location, str] = {
    (): "a suggestion",
    ("kind",): "or equalized_odds, equal_opportunity, accuracy_parity, parity_ratio",
    ("bound",): "the largest gap allowed; `flower-raco plan` shows the group size that it needs",
}
"""The comments that are written beside each suggested constraint in a drafted job file."""


@dataclass
class Draft:
    """A job that is being drafted, with notes for the user who must check it.

    Attributes:
        data: The job file's `[data]` section, without its columns.
        columns: The `[data.columns]` section.
        constraints: The suggested constraints.
        model: The `[model]` section. It is empty for the default model.
        left_out: The reason for leaving out each unused column.
        proposals: Entries for text and image columns, which are written as comments for the user to
            enable.
        remarks: Other notes for the user.
    """

    data: dict[str, Any]
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    constraints: list[dict[str, Any]] = field(default_factory=list)
    model: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    proposals: dict[str, dict[str, Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        """Everything that the user should know about the draft, one line for each point."""
        reasons = (f"Left out {name!r}: {reason}." for name, reason in self.left_out.items())
        return [*reasons, *self.remarks, *([_ON_PROPOSALS] if self.proposals else [])]

    def job(self) -> Job:
        """Return the draft as a validated job.

        A job needs a feature. If the only candidates are the commented-out text or image columns,
        the first is declared as a number here, so that validation does not load a pretrained
        encoder.

        Raises:
            UserError: If the draft is not a valid job.
        """
        has_feature = any(column.get("feature", True) for column in self.columns.values())
        stand_ins = [] if has_feature else list(self.proposals)[:1]
        columns = self.columns | {name: {"min": 0, "max": 1} for name in stand_ins}
        return Job.checked(self._tables(columns), "the drafted job")

    def to_toml(self) -> str:
        """Return the text of the job file, with the warning and the notes as comments."""
        beside = _COMMENTS | {
            ("constraints", index, *key): text
            for index in range(len(self.constraints))
            for key, text in _CONSTRAINT_COMMENTS.items()
        }
        notes = self.notes + [assignment(*proposal) for proposal in self.proposals.items()]
        return job_toml(self._tables(self.columns), Comments(WARNING.splitlines(), beside, notes))

    def _tables(self, columns: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the job file's TOML sections as a dict, with a default privacy budget.

        Epsilon is 1. Delta is a power of ten below 1 / rows, and at most 1e-5.
        """
        privacy = {"epsilon": 1.0, "delta": 10.0 ** -max(len(str(self.data["rows"])), 5)}
        tables = {"data": self.data | {"columns": columns}, "privacy": privacy}
        return tables | {"model": self.model, "constraints": self.constraints}


def draft(
    source: Path,
    label: str,
    positive: str | None = None,
    groups: Sequence[str] = (),
    dropped: Sequence[str] = (),
    encoding: str = "utf-8",
    date_format: str | None = None,
    *,
    decimal: str | None = None,
    thousands: str | None = None,
    header: Sequence[str] = (),
) -> Draft:
    """Return a draft job for a data file, guessing each column's type and range or categories.

    The draft's ranges and categories are read from private data, outside the privacy guarantee. The
    job is therefore marked `drafted`, and until the user removes that mark, reports say that its
    epsilon is conditional on those values being public.

    Args:
        source: The table's file.
        label: The column to predict.
        positive: The label's positive class. All other values then form the negative class.
        groups: The columns for which to suggest a fairness constraint.
        dropped: The columns to leave out.
        encoding: The text encoding of a CSV file.
        date_format: The format of dates, such as "%d/%m/%Y". By default it is guessed.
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
    kept = {str(name): cells for name, cells in table.items() if name not in dropped}
    number_format = _guess_number_format(kept.values(), decimal, thousands)
    profiles = {name: Profile(cells, number_format) for name, cells in kept.items()}
    result = Draft({"drafted": True, "label": label, **_label_keys(profiles.pop(label), positive)})
    result.data["rows"] = int(float(f"{len(table):.1g}"))
    date_format = date_format or _guess_date_format(list(profiles.values()))
    settings = {
        "decimal": number_format.decimal,
        "thousands": number_format.thousands or thousands,
        "encoding": encoding,
        "header": tuple(header),
        "date_format": date_format,
    }
    result.data |= {k: v for k, v in settings.items() if v != Schema.model_fields[k].default}
    result.left_out = dict.fromkeys(unusable_names, "its name is used twice, or starts with @")
    grouped: dict[str, Profile] = {}
    for name, profile in profiles.items():
        if name in groups and not profile.is_quantity:
            result.columns[name], grouped[name] = _group_entry(profile), profile
            continue
        try:
            result.columns[name] = replace(profile, date_format=date_format).column()
        except Unusable as reason:
            _leave_out(result, name, profile, reason)
        if name in groups:
            banded = f"{name}_band"
            while banded in table:
                banded += "_"
            result.columns[banded], grouped[banded] = _banded_entry(profile), profile
            result.remarks.append(f"{banded!r} cuts {name!r} into bands; check the cut points.")
    job = result.job()
    result.remarks += _separator_remarks(job.data, kept) if job.data.thousands is None else []
    if number_format.thousands and thousands is None:
        guess = f'"{number_format.thousands}" is read as a thousands separator'
        result.remarks.append(f'{guess}; if it is not one, give --thousands "".')
    has_numbers = any(isinstance(job.data.columns[name], NumberColumn) for name in result.columns)
    if has_numbers and rows_for_additive_model(job, sites=1) <= result.data["rows"]:
        result.model = {"kind": "additive"}
    if groups and "range" in result.data:
        result.remarks.append("A regression takes no fairness constraints, so none is suggested.")
    elif groups:
        _suggest_constraints(result, grouped)
    result.job()  # Fail here if the draft is invalid.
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
    best = numbers.best_number_format(filter(_has_quantities, columns), allowed)
    return PLAIN if NumberFormat(",") in best and NumberFormat(".", ",") in best else best[0]


def _has_quantities(cells: pd.Series) -> bool:
    """Return whether a column looks numeric, and does not look like ids once it is parsed."""
    if not Profile(cells).mostly(numbers.looks_numeric):
        return False
    try:
        Profile(cells, numbers.best_number_format([cells])[0]).column()
    except Unusable as reason:
        return str(reason) != IDENTIFIER
    return True


def _separator_remarks(schema: Schema, table: Mapping[str, pd.Series]) -> Iterator[str]:
    """Yield a note on each column whose decimal separator could be a thousands separator."""
    mark = schema.decimal
    for name in schema.names:
        texts = (
            numbers.ambiguous_numbers(table[name], schema.number_format) if name in table else []
        )
        if texts:
            yield (
                f'In {name!r}, the "{mark}" of {texts[0]!r} is read as a decimal mark. If it is '
                f"a thousands separator, give --thousands {mark} or save the column without it."
            )


def _leave_out(result: Draft, name: str, profile: Profile, reason: Unusable) -> None:
    """Record why a column is left out. If it holds ids that repeat, suggest it as `data.person`."""
    result.left_out[name] = str(reason)
    result.proposals |= {name: reason.proposal} if reason.proposal else {}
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


def _label_keys(profile: Profile, positive: str | None) -> dict[str, Any]:
    """Return the keys of `[data]` that describe the label: its `classes`, or its `range`."""
    name = profile.cells.name
    if profile.is_quantity and positive is None:
        return {"range": list(profile.bounds())}
    rare_share = min(_RARE_CLASS, _RARE_BESIDE_THE_MEAN / max(len(profile.counts), 1))
    classes = profile.categories(least=max(rare_share * len(profile.cells), 2))
    if not 2 <= len(classes) <= MAX_CLASSES:
        advice = "choose another column, or a numeric one for a regression"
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


def _group_entry(profile: Profile) -> dict[str, Any]:
    """Declare a categorical column that defines groups for fairness, and is not a model feature."""
    categories = profile.categories()
    if not 2 <= len(categories) <= 50:
        raise UserError(
            f"--group {profile.cells.name}: a group column needs numbers, or from 2 to 50 "
            "categories that are not rare"
        )
    return {"categories": categories, "feature": False}


def _banded_entry(profile: Profile) -> dict[str, Any]:
    """Declare groups for fairness by binning a numeric column at round values near its tertiles."""
    values = profile.numbers
    assert values is not None
    above = values[values > values.min()]  # A cut at the minimum would leave a band empty.
    tertiles = np.maximum(np.quantile(values, [1 / 3, 2 / 3], method="lower"), above.min())
    digits = -int(np.floor(np.log10(np.ptp(tertiles) or np.ptp(values))))
    for decimals in count(digits):  # Add digits only while every rounded cut is out of range.
        rounded = (round(cut, decimals) for cut in tertiles.tolist())
        if cuts := sorted({cut for cut in rounded if values.min() < cut <= values.max()}):
            break
    return {"from": profile.cells.name, "bands": cuts, "feature": False}


def _guess_date_format(profiles: Sequence[Profile]) -> str | None:
    """Return the non-ISO date format that the most columns have unambiguously, if there is one."""
    readings = (profile.date_formats() for profile in profiles)
    sure = Counter(each[0] for each in readings if len(each) == 1 and each != [parsing.ISO])
    return sure.most_common(1)[0][0] if sure else None


def _suggest_constraints(result: Draft, groups: dict[str, Profile]) -> None:
    """Suggest a demographic parity constraint for each group column.

    Each gets the tightest of `_BOUNDS` for which its smallest group is large enough to tell,
    despite the noise, whether the bound is met. If there is no such bound, it gets the loosest.
    """
    chosen: dict[str, float] = {}
    for bound in _BOUNDS:
        result.constraints = [
            {"kind": "demographic_parity", "by": name, "bound": bound} for name in groups
        ]
        job = result.job()
        needs = resolutions(job, make_plan(job, 1), job.data.rows)
        for (name, profile), needed in zip(groups.items(), needs, strict=True):
            size = profile.share_of(job.data.columns[name].categories).min() * len(profile.cells)
            if needed.size <= size:
                chosen.setdefault(name, bound)
    for constraint in result.constraints:
        name = constraint["by"]
        constraint["bound"] = chosen.get(name, _BOUNDS[-1])
        if name not in chosen:
            result.remarks.append(
                f"A group of {name!r} is too small to tell, at this epsilon, if the bound is met."
            )
    result.remarks.append("Group columns are hidden from the model by `feature = false`.")
