"""One-way upgrades of the files that a site has stored in older formats.

A plan lists a run's releases (noisy sums). A snapshot holds the site's encoded records.
"""

import re
from typing import Any

import numpy as np

from flower_raco.core.base.arrays import Arrays, with_prefix

Json = dict[str, Any]

_ROLES = {"survey": "survey", "check": "check", "held_out": "check"}
"""The role that the name of a release (a noisy sum) implied in a plan of format 1.

Any other name meant "step".
"""


def plan(stored: Any) -> Any:
    """Upgrade a stored plan, which lists a run's releases (noisy sums), from format 1 to 2.

    Format 1 left out a release's role and trial number where the release's name implied them.

    Args:
        stored: The plan's JSON as a dict. Anything else is returned unchanged, for pydantic to
            reject.

    Returns:
        The plan's JSON in format 2.

    Raises:
        ValueError: If the stages of a plan of format 1 are malformed.
    """
    if not isinstance(stored, dict) or stored.get("format_version") != 1:
        return stored
    try:
        stages = [
            stage | {"releases": [_with_role(release) for release in stage["releases"]]}
            for stage in stored["stages"]
        ]
    except (LookupError, TypeError):
        raise ValueError("the plan's stages are malformed") from None
    return stored | {"format_version": 2, "stages": stages}


def _with_role(release: Json) -> Json:
    """Return a stored release (a noisy sum) with the role and trial that its name implies.

    For example, "check_2" has the role "check" (private evaluation) and the trial number 2.
    """
    numbered = re.fullmatch(r"(.*)_(\d\d?)", release["name"])
    stem, trial = numbered.groups() if numbered else (release["name"], "0")
    return {"role": _ROLES.get(stem, "step"), "trial": int(trial)} | release


def snapshot(arrays: Arrays) -> Arrays:
    """Upgrade a snapshot (a site's file of encoded records) from format 1 to format 2.

    Format 1 stored a dense feature matrix.

    Args:
        arrays: The arrays in the snapshot's file, in format 1.

    Returns:
        The arrays in format 2, which stores the fields of `CompactRows`.
    """
    dense = arrays.get("inputs")
    if dense is None or dense.dtype != np.float64:  # `data.input` is never stored as float64.
        return arrays
    count, width = dense.shape
    rows: Arrays = {
        "width": np.asarray(width),
        "numbers": dense,
        "numbers_at": np.arange(width),
        "places": np.zeros((0, count), np.int32),
        "values": np.zeros((0, count)),
    }
    return {name: array for name, array in arrays.items() if name != "inputs"} | with_prefix(
        "rows", rows
    )
