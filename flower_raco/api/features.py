"""Describing the scikit-learn classifier's features as a job's columns of numbers or categories."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_scalar
from sklearn.utils import assert_all_finite

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.base.settings import in_plain_python
from flower_raco.core.records import encoding
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.inspection.findings import count_texts, example_texts, filled_among

_MOST_NUMERIC_CATEGORIES = 20
"""The most different numbers among a column's text that are taken as categories without asking.

Grades such as "1", "2" and "3+" are categories. More numbers suggest amounts with a stray word.
"""
_BLANKS = {"", "nan"}
"""The texts of a missing value. NumPy writes NaN as "nan" in an array of strings."""
_BOUNDS = (
    "bounds must be a dict from features to (low, high), or one (low, high): two numbers, or two "
    "arrays with one number for each feature, or for each numeric feature"
)


class Features:
    """The features that the classifier is fitted on, with the job's entry for each.

    Args:
        cells: The features, under the user's own column names.
        bounds: The classifier's `bounds`.
        categories: The classifier's `categories`.
        monotone: The classifier's `monotone`.

    Attributes:
        table: The features, under their names in the job.
        columns: The entries of the job's `data.columns`.
        read_from_data: Which of "bounds" and "categories" had to be read from the data.

    Raises:
        UserError: If a setting does not fit the features, or a column's kind is unclear.
    """

    def __init__(self, cells: pd.DataFrame, bounds: Any, categories: Any, monotone: Any) -> None:
        self._names = list(cells.columns)
        given = [column for _, column in cells.items()]
        listed = self._by_index(categories, "categories") if isinstance(categories, Mapping) else {}
        ends = self._by_index(bounds, "bounds") if isinstance(bounds, Mapping) else {}
        if both := listed.keys() & ends.keys():
            raise UserError(f"{self._names[min(both)]!r} is in both bounds and categories")
        is_categorical = [
            index in listed or (index not in ends and _holds_categories(column))
            for index, column in enumerate(given)
        ]
        self.table = as_job_table(cells, is_categorical)
        categorical = [index for index in range(len(given)) if is_categorical[index]]
        others = [index for index in range(len(given)) if not is_categorical[index]]
        numeric = [index for index in others if infer_dtype(given[index]) != "boolean"]
        if not isinstance(categories, Mapping | None):
            listed = _categories_in_order(categories, categorical)
        if not isinstance(bounds, Mapping | None):
            ends = _bounds_in_order(bounds, numeric, len(given))
        ends = dict.fromkeys(set(others) - set(numeric), (0, 1)) | ends
        needs = {"bounds": set(numeric) - set(ends), "categories": set(categorical) - set(listed)}
        self.read_from_data = [setting for setting, missing in needs.items() if missing]
        ends |= {index: _range_of(self.table.iloc[:, index]) for index in needs["bounds"]}
        listed |= {index: _categories_of(given[index]) for index in needs["categories"]}
        self.columns = {
            name: {"categories": listed[index]} if index in listed else _entry(ends[index])
            for index, name in enumerate(self.table.columns)
        }
        if not isinstance(monotone, Mapping | None):
            raise UserError('monotone must be a dict from features to "increasing" or "decreasing"')
        for index, direction in self._by_index(monotone or {}, "monotone").items():
            if index in needs["categories"]:
                raise UserError(f"list the order of {self._names[index]!r} in `categories`")
            self.columns[self.table.columns[index]]["monotone"] = direction

    def _by_index(self, given: Mapping[Any, Any], setting: str) -> dict[int, Any]:
        """Return a setting whose keys are the features' names or indices, keyed by index."""
        found = {}
        for key, value in given.items():
            if isinstance(key, Integral) and 0 <= int(key) < len(self._names):
                found[int(key)] = value
            elif key in self._names:
                found[self._names.index(key)] = value
            else:
                hint = suggestion(key, self._names)
                raise UserError(f"{setting} names {key!r}, which is not a feature; {hint}")
        return found


def as_job_table(cells: pd.DataFrame, is_categorical: Sequence[bool]) -> pd.DataFrame:
    """Return features under their names in the job, with numbers and booleans as floats.

    Args:
        cells: The features, under the user's own column names.
        is_categorical: Whether each column holds categories, which are left as they are.

    Raises:
        ValueError: If a numeric feature holds infinity, or text that is not a number.
    """
    pairs = zip(cells.items(), is_categorical, strict=True)
    columns = [column if keep else _numbers(column) for (_, column), keep in pairs]
    return pd.DataFrame({f"feature {index}": column for index, column in enumerate(columns)})


def _numbers(cells: pd.Series) -> Floats:
    """Return a numeric feature's values, with NaN for blanks. Refuse any other cell."""
    if cells.dtype.kind in "biuf":
        values: Floats = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        values = encoding.numbers(cells, PLAIN)
        if (words := filled_among(cells, np.isnan(values))).any():
            raise UserError(
                f"the feature {cells.name!r} holds numbers, and also {example_texts(cells[words])}"
                "; replace such values with NaN, or list all its values in `categories`"
            )
    assert_all_finite(values, allow_nan=True, input_name="X")
    return values


def _holds_categories(cells: pd.Series) -> bool:
    """Return whether a feature that neither `bounds` nor `categories` names is categorical."""
    if isinstance(cells.dtype, pd.CategoricalDtype) or _is_arrow_dictionary(cells.dtype):
        return True
    if cells.dtype.kind in "biuf":
        return False
    kind = infer_dtype(cells)
    if cells.dtype.kind in "cmM" or kind.startswith(("date", "time", "period", "complex")):
        raise UserError(f"the feature {cells.name!r} holds {kind} values; convert them to numbers")
    for cell in cells if kind.startswith("mixed") else ():
        if not is_scalar(cell):
            raise TypeError(f"argument must be a string or a number, not {type(cell).__name__!r}")
    values = encoding.numbers(cells, PLAIN)
    has_words = bool(filled_among(cells, np.isnan(values)).any())
    return has_words and pd.Series(values).nunique() <= _MOST_NUMERIC_CATEGORIES


def _is_arrow_dictionary(dtype: object) -> bool:
    """Return whether a dtype is that of a polars `Categorical` or `Enum`, in a pandas frame."""
    return isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(dtype.pyarrow_dtype)


def _categories_in_order(categories: Any, categorical: Sequence[int]) -> dict[int, Any]:
    """Return one list of categories for each categorical feature, keyed by the feature's index."""
    lists = in_plain_python(categories)
    is_nested = isinstance(lists, list | tuple) and all(np.ndim(each) == 1 for each in lists)
    if not is_nested or len(lists) != len(categorical):
        raise UserError(
            "categories must be a dict from features to lists, or have one list for each of the "
            f"{len(categorical)} features that hold text or have a categorical dtype"
        )
    return dict(zip(categorical, lists, strict=True))


def _bounds_in_order(bounds: Any, numeric: Sequence[int], count: int) -> dict[int, Any]:
    """Return the (low, high) of each numeric feature among `count` features, by its index."""

    def of_numeric(end: Any) -> Floats:
        values = np.asarray(end, float)
        is_for_all = values.shape == (count,)
        return values[list(numeric)] if is_for_all else np.broadcast_to(values, len(numeric))

    try:
        lows, highs = map(of_numeric, bounds)
    except (ValueError, TypeError):
        raise UserError(_BOUNDS) from None
    return dict(zip(numeric, zip(lows, highs, strict=True), strict=True))


def _entry(ends: Any) -> dict[str, float]:
    """Return the job's entry for a numeric feature with the bounds (low, high)."""
    try:
        low, high = map(float, ends)
    except (ValueError, TypeError):
        raise UserError(_BOUNDS) from None
    return {"min": low, "max": high}


def _range_of(values: pd.Series) -> tuple[float, float]:
    """Return a feature's lowest and highest value, moved apart if they are equal."""
    low, high = np.nan_to_num([values.min(), values.max()])
    return low, high if high > low else low + 1 + abs(low)


def _categories_of(cells: pd.Series) -> list[str]:
    """Return the values that occur in a feature, as text. A blank feature gets a stand-in."""
    return sorted({text.strip() for text in count_texts(cells)} - _BLANKS) or ["unused"]
