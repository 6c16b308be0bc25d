"""Every kind of column. A later line has the first say, so the most general kinds stand first."""

from collections.abc import Mapping
from typing import Any

from flower_raco.data.columns.base import Column
from flower_raco.registry import Registry

COLUMNS = Registry[str, Column](__package__)
COLUMNS["number"] = ".number:Numeric"
COLUMNS["category"] = ".category:Categorical"
COLUMNS["date"] = ".date:Dated"
COLUMNS["text"] = ".pretrained:Text"
COLUMNS["image"] = ".pretrained:Picture"


def as_column(given: Any) -> Any:
    """The column that a table describes. Anything else is left for pydantic to judge."""
    if not isinstance(given, Mapping):
        return given
    return [kind for kind in COLUMNS.values() if kind.claims(given)][-1].model_validate(given)
