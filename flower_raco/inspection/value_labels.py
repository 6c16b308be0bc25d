"""Choosing between the codes and the value labels of a Stata or SPSS file, a column at a time.

Such a file stores a code, such as 1, and may give it a label, such as "Male". A job can be written
with either, so each column is read in the form that the job declares.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import CategoryColumn, Column, NumberColumn, PretrainedColumn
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
    entries: dict[str, list[Column]] = defaultdict(list)
    for name, entry in _entries(schema):
        entries[title_key(name)].append(entry)
    columns = {}
    for name, variable in variables.items():
        own = entries[title_key(name)]
        forms = {form for entry in own if (form := _fitting_form(variable, entry, schema))}
        if len(forms) > 1:
            raise UserError(
                f"the job reads {name!r} both by its codes and by its value labels; write the "
                f"codes in every entry: {_described(variable.labels)}"
            )
        form = forms.pop() if forms else _usual_form(variable)
        columns[name] = _cells(variable, form, [*filter(None, map(_listed_values, own))])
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


def _entries(schema: Schema) -> Iterator[tuple[str, Column]]:
    """Yield each column that a job reads, with its entry. The label, person and weight too."""
    if schema.bands or schema.range:
        yield schema.label, NumberColumn(min=0, max=1, unit=schema.unit)
    else:
        yield schema.label, CategoryColumn(categories=schema.classes)
    for name in filter(
        None, [schema.person_column, schema.weight.column if schema.weight else None]
    ):
        yield name, NumberColumn(min=0, max=1)
    for name, entry in schema.stored_columns.items():
        if not isinstance(entry, PretrainedColumn):
            yield entry.reads(name), entry


def _listed_values(entry: Column) -> Sequence[Value]:
    """Return the values that an entry names one by one."""
    if isinstance(entry, NumberColumn):
        return tuple(map(str, entry.special_cells))
    return () if isinstance(entry.categories, Bands) else entry.declared


def _usual_form(variable: Variable) -> Form:
    """Return the form of a column that no job decides: labels, if every value has one."""
    if not variable.labels:
        return "codes"
    is_fully_labelled = _present_codes(variable) <= variable.labels.keys()
    return "labels" if is_fully_labelled or _has_numbers_as_labels(variable) else "codes"


def _fitting_form(variable: Variable, entry: Column, schema: Schema) -> Form | None:
    """Return the form that suits an entry of the job, or None if both suit it equally.

    Only the file's list of labels decides, so the rows that it happens to hold do not.
    """
    if not variable.labels:
        return None
    parse = entry.parser(schema)

    def known(given: Iterable[Code]) -> set[object]:
        parsed: NDArray[Any] = np.array(
            [parse(str(each), PLAIN) for each in given], entry.parsed_type
        )
        return set(parsed[entry.is_known(parsed)])

    if entry.categories and not isinstance(entry.categories, Bands):
        by_code, by_label = len(known(variable.labels)), len(known(variable.labels.values()))
        return None if by_code == by_label else "codes" if by_code > by_label else "labels"
    # Every code is a number, so the codes always fit. They yield to labels that are numbers too.
    pairs = (pair for pair in variable.labels.items() if pair[0] not in variable.missing)
    return "labels" if any(known([text]) - known([code]) for code, text in pairs) else "codes"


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
