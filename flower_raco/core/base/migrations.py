"""One-way migrations of what a site has stored: plans and snapshots."""

import re
from typing import Any

import numpy as np

from flower_raco.core.base.arrays import Arrays, under

Json = dict[str, Any]

_ROLES = {"survey": "survey", "check": "check", "held_out": "check"}
"""The role that a release's name implied in a plan of format 1. Any other name was a step's."""


def plan(stored: Any) -> Any:
    """Bring a plan from format 1, which left out a role or a trial that the name implied, to 2.

    Args:
        stored: The plan's JSON as a dict. Anything else is returned as it is, for validation.
    """
    if not isinstance(stored, dict) or stored.get("format_version") != 1:
        return stored
    try:
        stages = [
            stage | {"releases": [_with_role(release) for release in stage["releases"]]}
            for stage in stored["stages"]
        ]
    except (LookupError, TypeError):
        raise ValueError("its stages are malformed") from None
    return stored | {"format_version": 2, "stages": stages}


def _with_role(release: Json) -> Json:
    numbered = re.fullmatch(r"(.*)_(\d\d?)", release["name"])
    stem, trial = numbered.groups() if numbered else (release["name"], "0")
    return {"role": _ROLES.get(stem, "step"), "trial": int(trial)} | release


def snapshot(arrays: Arrays) -> Arrays:
    """Bring a snapshot from format 1, which kept every feature of a table's rows, to 2.

    Args:
        arrays: The arrays in the snapshot's file.
    """
    dense = arrays.get("inputs")
    if dense is None or dense.dtype != np.float64:  # No `data.input` is of this type.
        return arrays
    count, width = dense.shape
    rows: Arrays = {
        "width": np.asarray(width),
        "numbers": dense,
        "numbers_at": np.arange(width),
        "places": np.zeros((0, count), np.int32),
        "values": np.zeros((0, count)),
    }
    return {name: array for name, array in arrays.items() if name != "inputs"} | under("rows", rows)
