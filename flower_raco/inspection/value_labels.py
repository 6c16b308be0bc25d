"""Choosing between the codes and the value labels of a Stata or SPSS file, a column at a time.

Such a file stores a code, such as 1, and may give it a label, such as "Male". A job can be written
with either, so each column is read in the form that the job declares.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import PretrainedColumn
from flower_raco.core.spec.parsing import PLAIN, Matcher, title_key
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands, Value
from flower_raco.inspection.statistical import Code, Variable

Form = Literal["codes", "labels"]

_MAX_SHOWN = 4
"""The most columns that the warning about partly labelled columns quotes."""


def as_shown(variables: Mapping[str, Variable]) -> pd.DataFrame:
    """Return a table for which there is no job, with labels in each column that is fully labelled.

    Args:
        variables: The file's columns, by name.
    """
    return pd.DataFrame({name: _cells(each, _usual_form(each)) for name, each in variables.items()})


def as_declared(variables: Mapping[str, Variable], schema: Schema) -> pd.DataFrame:
    """Return a table in which each column has its codes or its labels, whichever the job declares.

    A value that the file declares as missing is empty, unless the job lists it.

    Args:
        variables: The file's columns, by name.
        schema: The job's schema.

    Raises:
        UserError: If the job reads one column both by its codes and by its labels.
    """
    uses: dict[str, list[Sequence[Value] | None]] = {}
    for name, values in _uses(schema):
        uses.setdefault(title_key(name), []).append(values)
    columns = {}
    for name, variable in variables.items():
        own = uses.get(title_key(name), [])
        forms = {form for values in own if (form := _fitting_form(variable, values))}
        if len(forms) > 1:
            raise UserError(
                f"the job reads {name!r} both by its codes and by its value labels; write the "
                f"codes in every entry: {_described(variable.labels)}"
            )
        form = forms.pop() if forms else _usual_form(variable)
        columns[name] = _cells(variable, form, [values for values in own if values])
    return pd.DataFrame(columns)


def partly_labelled_warning(variables: Mapping[str, Variable]) -> str | None:
    """Describe the labels that `as_shown` ignores, as they may mark numbers that are no amounts.

    Args:
        variables: The file's columns, by name.

    Returns:
        A sentence, or None if no label of a number that occurs is ignored.
    """
    found = []
    for name, variable in variables.items():
        if variable.labels and _usual_form(variable) == "codes":
            numbers: set[Code] = {
                code for code in _present_codes(variable) if not isinstance(code, str)
            }
            if ignored := {c: text for c, text in variable.labels.items() if c in numbers}:
                found.append(f"{name!r} ({_described(ignored)})")
    if not found:
        return None
    return (
        f"only some values have labels in {listing(found, _MAX_SHOWN)}, so all are read as "
        "numbers; check that none of those stands for a missing answer"
    )


def _uses(schema: Schema) -> Iterator[tuple[str, Sequence[Value] | None]]:
    """Yield each column that a job reads, with its classes or categories, or None for a number."""
    entries = [(schema.label, schema.classes)]
    for name, column in schema.columns.items():
        if not isinstance(column, PretrainedColumn):
            entries.append((column.reads(name), column.categories))
    for name, values in entries:
        yield name, None if isinstance(values, Bands) else values or None
    if schema.person:
        yield schema.person, None


def _usual_form(variable: Variable) -> Form:
    """Return the form of a column that no job decides: labels, if every value has one."""
    if not variable.labels:
        return "codes"
    is_fully_labelled = _present_codes(variable) <= variable.labels.keys()
    return "labels" if is_fully_labelled or _has_numbers_as_labels(variable) else "codes"


def _fitting_form(variable: Variable, values: Sequence[Value] | None) -> Form | None:
    """Return the form that reaches more of the declared values, or None if they reach as many.

    Only the file's list of labels decides, so the rows that it happens to hold do not.
    """
    if values is None:
        return "labels" if _has_numbers_as_labels(variable) else "codes"
    index_of = Matcher(values)
    by_code, by_label = (
        len({index_of(str(each)) for each in form} - {len(values)})
        for form in (variable.labels.keys(), variable.labels.values())
    )
    if by_code == by_label:
        return None
    return "codes" if by_code > by_label else "labels"


def _has_numbers_as_labels(variable: Variable) -> bool:
    """Return whether a label is a number other than its code, as Stata's `encode` makes them."""
    labels = variable.labels.items()
    pairs = ((c, parsing.number(text, PLAIN)) for c, text in labels if c not in variable.missing)
    return any(math.isfinite(shown) and shown != code for code, shown in pairs)


def _present_codes(variable: Variable) -> set[Code]:
    """Return the codes that occur in a column, other than empty and missing ones."""
    return set(variable.cells.dropna().unique().tolist()) - variable.missing - {""}


def _cells(variable: Variable, form: Form, declared: Sequence[Sequence[Value]] = ()) -> pd.Series:
    """Return a column in one form, with its missing values empty unless `declared` lists them."""
    labels = variable.labels if form == "labels" else {}
    shown: dict[Code, object] = {code: text for code, text in labels.items() if text.strip()}
    matchers = list(map(Matcher, declared))
    for code in variable.missing:
        text = str(shown.get(code, code))
        if all(each(text) in (each.rest, each("")) for each in matchers):  # "*" lists no value.
            shown[code] = np.nan
    if not shown:
        return variable.cells
    indices, distinct = pd.factorize(variable.cells, use_na_sentinel=False)
    cells = pd.Series([shown.get(code, code) for code in distinct])
    return cells.take(indices).reset_index(drop=True)


def _described(labels: Mapping[Code, str]) -> str:
    """Return some labels as a text such as `1 = 'Male', 2 = 'Female'`."""
    pairs = (f"{str(code).removesuffix('.0')} = {text!r}" for code, text in labels.items())
    return listing(pairs, _MAX_SHOWN)
