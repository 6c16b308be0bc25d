"""A first job file for a table, for a person to check."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomlkit

from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.parsing import EVERY, PLAIN, NumberFormat
from flower_raco.core.spec.schema import MAX_CLASSES, MAX_FEATURES, Schema
from flower_raco.core.spec.values import REST
from flower_raco.inspection import numbers
from flower_raco.inspection.reading import read_all
from flower_raco.job.capacity import resolutions, rows_for_curves
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.job.writing import plain, table_of, with_comments
from flower_raco.tools.profile import FEW_VALUES, Profile, Unusable

WARNING = (
    "This schema was read from private data, and a job file is public. It is outside the privacy\n"
    "guarantee until a person has checked every bound, category and class, and the number\n"
    "of rows, against public knowledge such as a codebook, and taken out `drafted = true`."
)
_DISTINCT = 0.9
"""With fewer values than this share of the rows, an identifier may tie several rows together."""
_RARE_CLASS, _RARE_BESIDE_THE_MEAN = 1 / 2000, 1 / 20
"""A label is taken for a slip if it has less of the rows, and less of a mean label's rows."""
_BOUNDS = (0.05, 0.1, 0.2)
_NEGATIVES = {"0", "no", "n", "false", "f", "negative", "none"}


@dataclass
class Draft:
    data: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    constraints: list[dict[str, Any]] = field(default_factory=list)
    model: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    proposals: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Entries for columns that are left out, which the job has as comments."""
    remarks: list[str] = field(default_factory=list)

    @property
    def privacy(self) -> dict[str, float]:
        return {"epsilon": 1.0, "delta": 10.0 ** -max(len(str(self.data["rows"])), 5)}

    @property
    def notes(self) -> list[str]:
        reasons = (f"Left out {name!r}: {reason}." for name, reason in self.left_out.items())
        return [*reasons, *self.remarks, *([_ON_PROPOSALS] if self.proposals else [])]

    def job(self) -> Job:
        """The job. If it has only proposals for features, a number stands in for the first."""
        has_feature = any(column.get("feature", True) for column in self.columns.values())
        stand_ins = [] if has_feature else list(self.proposals)[:1]
        data = {**self.data, "columns": self.columns | {n: {"min": 0, "max": 1} for n in stand_ins}}
        tables = {"data": data, "privacy": self.privacy, "constraints": self.constraints}
        return Job.checked(tables | {"model": self.model}, "the drafted job")

    def to_toml(self) -> str:
        job = with_comments(tomlkit.document(), WARNING.splitlines())
        job["format_version"] = FORMAT_VERSION
        proposed = [tomlkit.dumps({n: plain(e)}).strip() for n, e in self.proposals.items()]
        columns = with_comments(table_of(self.columns), self.notes + proposed)
        columns.comment(_ON_COLUMNS)
        job["data"] = table_of(self.data, _REMARKS).add("columns", columns)
        job["privacy"] = table_of(self.privacy, _REMARKS).add(tomlkit.nl())
        if self.model:
            job["model"] = table_of(self.model, {"kind": _ON_CURVES}).add(tomlkit.nl())
        for constraint in self.constraints:
            job.setdefault("constraints", tomlkit.aot()).append(
                table_of(constraint, _REMARKS).comment("a suggestion")
            )
        return job.as_string()


_ON_COLUMNS = "numbers are clamped; other categories count as empty"
_ON_PROPOSALS = "To use text or images, take the # off their line and get the extra `pretrained`."
_ON_AMOUNTS = "; leave out --positive, and put `bands` in place of the job's `range`"
_ON_CURVES = 'a curve for each number; "linear" gives straight lines'
_REMARKS = {
    "drafted": "reports call epsilon conditional; take this out once the schema is checked",
    "classes": "with two, the second is the positive one",
    "range": "a regression, which the strategy qop fits",
    "person": "all the rows with one value of this are protected together",
    "rows": "a rough public figure",
    "epsilon": "smaller is more private",
    "delta": "below one over the number of rows",
    "kind": "or equalized_odds, equal_opportunity, accuracy_parity, parity_ratio",
    "bound": "the largest gap allowed; `flower-raco plan` shows the group size that it needs",
    "on": 'new records from the same source; "records" means only the training records',
}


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
    """Draft a job from a table. Its schema is read from private data, outside the guarantee.

    The job is marked `drafted`, so reports call its epsilon conditional until a person has checked
    it.
    """
    if parsing.folded(label) in map(parsing.folded, [*groups, *dropped]):
        raise UserError(f"{label!r} is the label, so it can be neither a group nor dropped")
    asked = [label, *groups, *dropped]
    table, (label, *named), doubled = read_all(source, asked, encoding, header)
    groups, dropped = named[: len(groups)], named[len(groups) :]
    if table.empty:
        raise UserError(f"{source} has no rows")
    if table.shape[1] > MAX_FEATURES:
        raise UserError(f"{source} has over {MAX_FEATURES:,} columns; save only those needed")
    kept = {str(name): cells for name, cells in table.items() if name not in dropped}
    number_format = _marks(kept.values(), decimal, thousands)
    profiles = {name: Profile(cells, number_format) for name, cells in kept.items()}
    found = Draft({"drafted": True, "label": label, **_labels(profiles.pop(label), positive)})
    found.data["rows"] = int(float(f"{len(table):.1g}"))
    date_format = date_format or _only_date_format(list(profiles.values()))
    settings = {
        "decimal": number_format.decimal,
        "thousands": number_format.thousands or thousands,
        "encoding": encoding,
        "header": tuple(header),
        "date_format": date_format,
    }
    found.data |= {k: v for k, v in settings.items() if v != Schema.model_fields[k].default}
    found.left_out = dict.fromkeys(doubled, "its name is used twice, or starts with @")
    grouped: dict[str, Profile] = {}
    for name, profile in profiles.items():
        if name in groups and not profile.is_amount:
            found.columns[name], grouped[name] = _group(profile), profile
            continue
        try:
            found.columns[name] = replace(profile, date_format=date_format).column()
        except Unusable as reason:
            _leave_out(found, name, profile, reason)
        if name in groups:
            banded = f"{name}_band"
            while banded in table:
                banded += "_"
            found.columns[banded], grouped[banded] = _banded(profile), profile
            found.remarks.append(f"{banded!r} cuts {name!r} into bands; choose your own cuts.")
    job = found.job()
    found.remarks += _doubts(job.data, kept) if job.data.thousands is None else []
    if number_format.thousands and thousands is None:
        guess = f'"{number_format.thousands}" is taken to separate thousands'
        found.remarks.append(f'{guess}; if it does not, give --thousands "".')
    has_numbers = any(isinstance(job.data.columns[name], NumberColumn) for name in found.columns)
    if has_numbers and rows_for_curves(job, sites=1) <= found.data["rows"]:
        found.model = {"kind": "additive"}
    if groups and "range" in found.data:
        found.remarks.append("A regression takes no rate constraints, so none is suggested.")
    elif groups:
        _suggest(found, grouped)
    found.job()
    return found


def _marks(
    columns: Iterable[pd.Series], decimal: str | None, thousands: str | None
) -> NumberFormat:
    """The marks that read the most of a table's numbers, among those that the user allows.

    Commas that could all separate thousands are not guessed at, so their columns are left out.
    """
    allowed = [
        m for m in EVERY if decimal in (None, m.decimal) and thousands in (None, m.thousands)
    ]
    if not allowed:
        raise UserError(
            "--decimal takes a point or a comma, and --thousands the other, a space, an apostrophe "
            'or ""'
        )
    best = numbers.best_number_format(filter(_has_amounts, columns), allowed)
    return PLAIN if NumberFormat(",") in best and NumberFormat(".", ",") in best else best[0]


def _has_amounts(cells: pd.Series) -> bool:
    """Whether a column has figures and, under the marks that suit it best, is no identifier."""
    if not Profile(cells).mostly(numbers.is_figures):
        return False
    try:
        Profile(cells, numbers.best_number_format([cells])[0]).column()
    except Unusable as reason:
        return str(reason) != "an identifier"
    return True


def _doubts(schema: Schema, table: Mapping[str, pd.Series]) -> Iterator[str]:
    """Remarks on the columns in which the decimal mark could separate thousands."""
    mark = schema.decimal
    for name in schema.names:
        if name in table and (texts := numbers.doubtful(table[name], schema.number_format)):
            yield (
                f'In {name!r}, the "{mark}" of {texts[0]!r} is taken for a decimal mark. If it is '
                f"a thousands separator, give --thousands {mark} or save the column without it."
            )


def _leave_out(found: Draft, name: str, profile: Profile, reason: Unusable) -> None:
    """Note why a column is no feature. An identifier that repeats may tie a person's rows."""
    found.left_out[name] = str(reason)
    found.proposals |= {name: reason.proposal} if reason.proposal else {}
    distinct, filled = len(profile.counts), profile.counts.total()
    if str(reason) != "an identifier" or distinct == filled:
        return
    is_whole = filled == len(profile.cells)  # A row without its person would be left out.
    if profile.numbers_people and is_whole and "person" not in found.data:
        found.data["person"] = name
        found.remarks.append(f"Values of {name!r} repeat, so it is proposed as data.person.")
    elif profile.numbers_people or distinct < _DISTINCT * filled:
        advice = "if it names people, set it as data.person"
        found.remarks.append(f"Values of {name!r} repeat; {advice}.")


def _labels(profile: Profile, positive: str | None) -> dict[str, Any]:
    name = profile.cells.name
    if profile.is_amount and positive is None:
        return {"range": list(profile.bounds())}
    rare_share = min(_RARE_CLASS, _RARE_BESIDE_THE_MEAN / max(len(profile.counts), 1))
    classes = profile.categories(least=max(rare_share * len(profile.cells), 2))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"the label {name!r} has {len(classes)} values that are not rare, and needs between 2 "
            f"and {MAX_CLASSES:,}"
            + (_ON_AMOUNTS if profile.is_amount else ", or else to be a number")
        )
    if len(classes) > 2 and positive is None:
        return {"classes": classes}
    if positive is None:  # A no is negative; or else the commoner class is.
        shares = dict(zip(classes, profile.share_of(classes), strict=True))
        return {
            "classes": sorted(classes, key=lambda c: (str(c).lower() not in _NEGATIVES, -shares[c]))
        }
    if (index := parsing.Matcher(classes)(positive)) == len(classes):
        raise UserError(
            f"--positive: {name!r} has no value {positive!r}; {suggestion(positive, classes)}"
        )
    chosen, others = classes[index], classes[:index] + classes[index + 1 :]
    if len(others) == 1:
        return {"classes": [*others, chosen]}
    return {"classes": {"no": others if len(others) <= FEW_VALUES else REST, "yes": [chosen]}}


def _group(profile: Profile) -> dict[str, Any]:
    if not 2 <= len(categories := profile.categories()) <= 50:
        raise UserError(
            f"--group {profile.cells.name}: a group column needs numbers, or from 2 to 50 "
            "categories that are not rare"
        )
    return {"categories": categories, "feature": False}


def _banded(profile: Profile) -> dict[str, Any]:
    """A group column that cuts a number at round values near its thirds."""
    numbers = profile.numbers
    assert numbers is not None
    above = numbers[numbers > numbers.min()]  # A cut at the least would leave a band empty.
    thirds = np.maximum(np.quantile(numbers, [1 / 3, 2 / 3], method="lower"), above.min())
    digits = -int(np.floor(np.log10(np.ptp(thirds) or np.ptp(numbers))))
    for places in count(digits):  # With more digits only where every rounded cut is of no use.
        rounded = (round(cut, places) for cut in thirds.tolist())
        if cuts := sorted({cut for cut in rounded if numbers.min() < cut <= numbers.max()}):
            break
    return {"from": profile.cells.name, "bands": cuts, "feature": False}


def _only_date_format(profiles: Sequence[Profile]) -> str | None:
    """The non-ISO date format that most columns leave no doubt of, or None if none does."""
    readings = (profile.date_formats() for profile in profiles)
    sure = Counter(each[0] for each in readings if len(each) == 1 and each != [parsing.ISO])
    return sure.most_common(1)[0][0] if sure else None


def _suggest(found: Draft, groups: dict[str, Profile]) -> None:
    """Suggest parity for each group column, at the tightest usual bound the budget resolves."""
    chosen: dict[str, float] = {}
    for bound in _BOUNDS:
        found.constraints = [
            {"kind": "demographic_parity", "by": name, "bound": bound} for name in groups
        ]
        job = found.job()
        needs = resolutions(job, make_plan(job, 1), job.data.rows)
        for (name, profile), needed in zip(groups.items(), needs, strict=True):
            size = profile.share_of(job.data.columns[name].categories).min() * len(profile.cells)
            if needed.size <= size:
                chosen.setdefault(name, bound)
    for constraint in found.constraints:
        constraint["bound"] = chosen.get(name := constraint["by"], _BOUNDS[-1])
        if name not in chosen:
            found.remarks.append(f"A group of {name!r} is too small for a verdict at this epsilon.")
    found.remarks.append(
        "Groups are hidden from the model; take out `feature = false` to show one."
    )
