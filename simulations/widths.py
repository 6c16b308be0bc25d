"""Looks for slow cliffs: an MLP's step beside that of one whose width is a multiple of 16.

Kernels treat sizes that fill their vector registers differently from other sizes. If that makes
records round differently by position, a network falls to a small micro-batch, and is far slower.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

import pandas as pd
import torch
from torch.utils.data import TensorDataset

from flower_raco.core.base.device import Device
from simulations.runner import FAILURE, Row, Runner
from simulations.speed import Step, job_on, milliseconds, our_step

WIDTHS = range(4, 261)
CLASSES = range(2, 13)
FEATURES = (108, 37, 130, 201, 15)
"""The numbers of features: every remainder by 4, and sizes on both sides of 128."""
_MULTIPLE = 16
_BATCH = 1024
_TURNS = 31
"""How many steps each of the two networks takes, alternately."""
_CLIFF_RATIO = 10
"""A ratio so far beyond any noise that three steps settle it. More could take minutes."""


def run(runner: Runner, widths: Sequence[int], full: bool) -> pd.DataFrame:
    """Time the networks, and return the worst ratio for each number of classes."""
    compare = partial(_compare, Device(runner.device).torch, runner.quick)
    widths = widths or (WIDTHS[:1] if runner.quick else WIDTHS)
    table = runner.measure("widths", compare, networks(widths, full))
    if FAILURE in table:
        return table[table[FAILURE].notna()].dropna(axis="columns")
    by_classes = table.groupby("classes")
    worst = table.loc[by_classes["ratio"].idxmax()].set_index("classes")
    summary = {
        "networks": by_classes.size(),
        "median_ratio": by_classes["ratio"].median(),
        "worst_ratio": worst["ratio"],
        "worst_width": worst["width"],
        "worst_features": worst["features"],
        "least_micro_batch": by_classes[["micro_batch", "aligned_micro_batch"]].min().min(axis=1),
    }
    return pd.DataFrame(summary).reset_index()


def networks(widths: Sequence[int], full: bool) -> list[Row]:
    """List the networks to time. Those that are compared with the same network are adjacent.

    Args:
        widths: The numbers of hidden units.
        full: Whether each width gets every number of classes. Otherwise it gets one, in rotation.
            There are 11 of them, so any 176 consecutive widths pair each number of classes with
            each remainder of the width by 16.
    """
    found = [
        {"width": width, "classes": classes, "features": _features(width, classes)}
        for width in widths
        for classes in (CLASSES if full else [CLASSES[width % len(CLASSES)]])
    ]
    return sorted(found, key=lambda row: (_aligned(row["width"]), row["classes"]))


def _aligned(width: int) -> int:
    """Round up to a multiple of 16. A multiple is timed against its twin, which shows the noise."""
    return -(-width // _MULTIPLE) * _MULTIPLE


def _features(width: int, classes: int) -> int:
    return FEATURES[(_aligned(width) // _MULTIPLE + classes) % len(FEATURES)]


def _step(device: torch.device, width: int, classes: int, features: int) -> tuple[Step, int]:
    torch.manual_seed(0)
    records = TensorDataset(2 * torch.rand(_BATCH, features) - 1, torch.randint(classes, (_BATCH,)))
    data = {"label": "y", "classes": list(range(classes)), "input": {"shape": [features]}}
    return our_step(job_on(data, {"kind": "mlp", "hidden": [width]}), records, device)


_aligned_step = lru_cache(maxsize=1)(_step)


def _compare(device: torch.device, quick: bool, width: int, classes: int, features: int) -> Row:
    step, micro_batch = _step(device, width, classes, features)
    aligned, aligned_micro_batch = _aligned_step(device, _aligned(width), classes, features)
    rivals = {"own": step, "aligned": aligned}
    times = milliseconds(rivals, 1, 3, device)
    if not quick and times["own"] < _CLIFF_RATIO * times["aligned"]:
        times = milliseconds(rivals, 1, _TURNS, device)
    return {
        "ratio": round(times["own"] / times["aligned"], 3),
        "ms": round(times["own"], 3),
        "aligned_ms": round(times["aligned"], 3),
        "micro_batch": micro_batch,
        "aligned_micro_batch": aligned_micro_batch,
    }
