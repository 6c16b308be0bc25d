"""One-way migrations of stored files, so that all other code knows only one format of each.

Each function takes plain data as a file holds it, and returns it in the current format. A site's
settings, privacy ledger and approvals need no migration, other than of the plans that they contain.
A user's own job file is never migrated, and so takes the current defaults.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_raco import wildcards
from flower_raco.core.base.arrays import Arrays, Floats, with_prefix, without_prefix

Json = dict[str, Any]

FIRST_RESUMABLE_CHECKPOINT = 5
"""The oldest checkpoint format that can be resumed. `abandoned_training` reads the older ones."""
FINISHES_OLDER_CHECKPOINTS = "flower-raco 0.5 (commit df0fece)"
"""The version that messages recommend for finishing a run with an older checkpoint."""


def job(stored: Json) -> Json:
    """Return a stored job with the old defaults of its model, constraints and floor written out.

    A merged value such as "A*" is marked as literal, which it was. Jobs saved by this version
    always have these keys and marks, so only jobs in earlier formats change.

    Args:
        stored: The parsed contents of a run's job.toml, or of the job in its checkpoint.
    """

    def spelt_out(constraint: Json) -> Json:
        groups = {"undeclared": "exclude"} if "by" in constraint else {}
        return {"on": "records", **groups} | constraint

    if stored.get("strategy", {}).get("name") == "adaptive-clipping":
        stored = stored | {"strategy": {"clip_floor_share": 0.1} | stored["strategy"]}
    return stored | {
        "data": wildcards.escaped(stored.get("data")),
        "model": {"indicators": False} | stored.get("model", {}),
        "constraints": [spelt_out(each) for each in stored.get("constraints", ())],
    }


def manifest(text: bytes) -> str:
    """Return a checkpoint's manifest (the run's id, job, plan and sites) with its job upgraded.

    Args:
        text: The manifest's JSON, from a checkpoint in the current format.
    """
    stored = json.loads(text)
    return json.dumps(stored | {"job": job(stored["job"])})


def report(stored: Json) -> Json:
    """Return a training report with any missing keys set to the values that applied to its run.

    Args:
        stored: The content of report.json.
    """
    # Only the published QOP, which exchanges no messages, has replace-one neighbours.
    neighbours = "add_or_remove" if stored.get("exchanges") else "replace"
    return {"neighbours": neighbours, "priced": bool(stored.get("constraints"))} | stored


def fingerprinted_in_format_1(arrays: Arrays, inputs: object) -> Mapping[str, object]:
    """Return the arrays that format 1 hashed for a fingerprint (a digest of a site's records).

    That format hashed the model's inputs as a dense matrix. If the old fingerprint matches, the
    caller rewrites it in the current format.

    Args:
        arrays: A table's arrays, as a snapshot (a site's stored copy of its encoded records) holds
            them.
        inputs: The same table's inputs, which NumPy can convert to a dense matrix.
    """
    kept = {name: array for name, array in arrays.items() if not name.startswith("rows.")}
    return kept | {"inputs": inputs}


def checkpoint(arrays: Arrays) -> Arrays:
    """Return a checkpoint in format 7, converting it if it is in format 5 or 6.

    Args:
        arrays: The arrays in the checkpoint's file.
    """
    if arrays["format_version"] == 5:
        arrays = _checkpoint_6(arrays)
    return _checkpoint_7(arrays) if arrays["format_version"] == 6 else arrays


def _checkpoint_7(arrays: Arrays) -> Arrays:
    """Convert a checkpoint from format 6 to 7, with neutral values for the new training state.

    That state is the unused one-hot features, the logit offsets, the shape functions and more of
    the whitening. A run that has already released its statistics before training keeps its
    whitening matrix, and treats no feature as unused.
    """
    upgraded = arrays | {"format_version": np.asarray(7)}
    for key in (key for key in arrays if key.endswith(".optimizer.parameters")):
        prefix = key.removesuffix(".optimizer.parameters")
        state = without_prefix(arrays, prefix)
        added: Arrays = {
            "unused.features": np.zeros(0, np.int64),
            "unused.typical": np.zeros(0),
            "unused.evidence": np.zeros((0, 0)),
            "unused.steps": np.asarray(0),
        }
        if "dual.prices" in state:
            zeros = np.zeros(state["dual.prices"].shape[1])
            added |= {"dual.shifts": zeros, "inherited_shifts": zeros}
            added["dual.inherited"] = np.zeros_like(state["dual.multipliers"])
            added["dual.firmness"] = np.asarray(0.0)
            sums = dict.fromkeys(("wanted", "noise", "sampling"), np.zeros((1, 1)))
            added |= with_prefix("curves", sums)
        if "geometry.basis" in state:
            mean = state["geometry.mean"] @ state["geometry.basis"]
            added["geometry.covariance"] = np.eye(len(mean)) - np.outer(mean, mean)
            added |= {"geometry.stiffness": np.ones(1), "geometry.previous": np.zeros((1, 1))}
            added["geometry.directions"] = np.asarray(state["geometry.row_norm"] ** 2)
            added["geometry.reach"] = np.ones(len(mean))
        upgraded |= with_prefix(prefix, added)
    return upgraded


def _checkpoint_6(arrays: Arrays) -> Arrays:
    """Convert a checkpoint from format 5 to 6.

    Format 6 keeps the privacy plan as text, and notes which sites run on Flower's SuperNodes.
    """
    text = arrays["charter"].tobytes().decode()
    # The plan follows the job. Its exact bytes are kept, since the sites' masks depend on them.
    _, after_job = json.JSONDecoder().raw_decode(text, text.index("{", 1))
    start = text.index("{", after_job)
    _, end = json.JSONDecoder().raw_decode(text, start)
    manifest = json.loads(text)
    manifest["plan"] = text[start:end]
    return arrays | {
        "format_version": np.asarray(6),
        "charter": np.frombuffer(json.dumps(manifest).encode(), np.uint8),
        "on_supernode": np.zeros(len(arrays["rota.left_in"]), bool),
    }


@dataclass(frozen=True)
class AbandonedTraining:
    """What can be recovered from a stopped run whose checkpoint is too old to be resumed."""

    manifest: Json
    """The run's id, job, plan and enrolled sites, and any warm start."""
    parameters: Floats
    """The model's parameters so far. In a sweep or a search, those of the model in training."""
    history: Json
    """The recovered model's training history, as an array of per-step values for each column."""
    exchanges: int
    """How often the sites had been asked for something, counting enrolments and rounds."""
    seeded: bool
    """Whether the run had a seed, and so was not private."""


def abandoned_training(arrays: Arrays) -> AbandonedTraining:
    """Return the contents of a checkpoint in formats 1 to 4, which only training runs wrote.

    Args:
        arrays: The arrays in the checkpoint's file.
    """
    manifest = json.loads(arrays["charter"].tobytes())
    manifest["job"] = job(manifest["job"])
    strategy = manifest["job"]["strategy"]
    state = without_prefix(arrays, "analysis.algorithm") or without_prefix(arrays, "algorithm")
    if manifest.get("trials"):
        # A search's label looks like "temperature=2, clip=1".
        label = manifest["trials"][int(state["index"])]
        strategy = strategy | dict(re.findall(r"(\w+)=([^,]+)", label))
        state = without_prefix(state, "current")
    keys = "optimizer.average", "average", "parameters"
    parameters = next(state[key] for key in keys if key in state)
    is_published_raco = (strategy["name"], strategy["variant"]) == ("raco", "published")
    if is_published_raco and not manifest["plan"].get("network"):
        # That algorithm keeps a linear model's weights divided by its temperature.
        parameters = parameters * float(strategy.get("temperature", 1))
    names = ["round", "accuracy"]
    for number in range(1, len(manifest["job"]["constraints"]) + 1):
        names += [f"constraint_{number}", f"multiplier_{number}"]
    names += ["clip", *(f"class_accuracy_{at + 1}" for at in range(state["history"].shape[1]))]
    history = dict(zip(names, state["history"].T, strict=False))
    exchanges, seeded = int(arrays["exchanges"]), bool(arrays["seeded"])
    return AbandonedTraining(manifest, parameters, history, exchanges, seeded)
