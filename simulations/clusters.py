"""How well `cluster` finds known clusters, beside scikit-learn's k-means without privacy."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans

import flower_raco as raco
from flower_raco.core.base.arrays import Floats, Ints
from simulations import images
from simulations.runner import Row, Runner, grid

PRIVACY = {"epsilon": 1.0, "delta": 1e-5}
_FLOOR, _SEGMENTS = 0.75, 5


class Known(NamedTuple):
    features: Floats
    """The rows, within [-1, 1]."""
    truth: Ints
    rank: int | None


def subspaces(rows: int, seed: int) -> Known:
    """Five random subspaces of rank 3 in 50 dimensions, with a little noise off them."""
    random = np.random.default_rng(seed)
    bases, truth = np.linalg.qr(random.normal(size=(5, 50, 3)))[0], random.integers(5, size=rows)
    along = random.normal(0, 0.6, (rows, 3))
    features = np.einsum("rdk,rk->rd", bases[truth], along) + random.normal(0, 0.01, (rows, 50))
    return Known(features.clip(-1, 1), truth, 3)


def blobs(rows: int, seed: int) -> Known:
    """Five round clusters in 8 dimensions, of which the smallest has a fifteenth of the rows."""
    random = np.random.default_rng(seed)
    truth = random.choice(5, rows, p=np.arange(1, 6) / 15)
    features = random.uniform(-0.6, 0.6, (5, 8))[truth] + random.normal(0, 0.15, (rows, 8))
    return Known(features.clip(-1, 1), truth, None)


@cache
def _pooled_digits() -> tuple[Floats, Ints]:
    pixels, labels = images.idx("mnist", "train")
    pooled = pixels.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49)
    return pooled / 127.5 - 1, labels.astype(np.int64)


def digits(rank: int | None, rows: int, seed: int) -> Known:
    """MNIST, pooled to 7 by 7 pixels."""
    features, labels = _pooled_digits()
    chosen = np.random.default_rng(seed).permutation(len(labels))[:rows]
    return Known(features[chosen], labels[chosen], rank)


_KNOWN: dict[str, tuple[Callable[[int, int], Known], tuple[int, ...]]] = {
    "subspaces": (subspaces, (5_000, 2_000, 1_000)),
    "blobs": (blobs, (5_000, 2_000, 500)),
    "mnist": (partial(digits, None), (60_000, 5_000)),
    "mnist-rank-3": (partial(digits, 3), (60_000, 5_000)),
}
CASES = (*_KNOWN, "planted")


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    sizes = {name: rows for name, (_, rows) in _KNOWN.items()}
    sizes["planted"] = 20_000, 5_000, 500
    few, seeds = slice(0, 1 if runner.quick else None), runner.seeds(20)
    points = [
        p for name in names for p in grid(case=[name], rows=list(sizes[name])[few], seed=seeds)
    ]
    trials = runner.sweep("clusters", _trial, points).drop(columns="seed")
    return trials.groupby(["case", "rows"], sort=False).mean().round(3).reset_index()


def share_in_right_cluster(found: Ints, truth: Ints) -> float:
    """The share of the rows that are right, under the best pairing of clusters with the truth."""
    counts = pd.crosstab(found, truth).to_numpy()
    return float(counts[linear_sum_assignment(-counts)].sum() / len(truth))


def _trial(case: str, rows: int, seed: int) -> Row:
    if case == "planted":
        return _planted_trial(rows, seed)
    features, truth, rank = _KNOWN[case][0](rows, seed)
    table, count = pd.DataFrame(features).add_prefix("x"), len(set(truth))
    columns = {name: {"min": -1, "max": 1} for name in table}
    job = {"data": {"label": "y", "classes": [0, 1], "columns": columns}, "privacy": PRIVACY}
    found = raco.cluster(job, table.assign(y=truth % 2), k=count, rank=rank, seed=seed)
    exact = KMeans(count, n_init=10, random_state=seed).fit_predict(features)
    return {
        "right": share_in_right_cluster(np.asarray(found.assign(table), np.int64), truth),
        "right_k_means": share_in_right_cluster(exact, truth),
    }


def planted(rows: int, seed: int) -> tuple[Row, pd.DataFrame]:
    """A job, and patients of whom a tenth are young and fit. A model misses their illness.

    The column `planted` marks them. The job does not name it.
    """
    random = np.random.default_rng(seed)
    is_planted, sign = random.random(rows) < 0.1, random.normal(size=rows)
    table = pd.DataFrame(
        {
            "age": np.where(is_planted, random.normal(28, 4, rows), random.normal(62, 9, rows)),
            "exercise": np.where(is_planted, random.normal(9, 1, rows), random.gamma(2, 1, rows)),
            "pressure": random.normal(130, 12, rows) - 15 * is_planted,
            "marker": 5 + sign,
        }
    )
    is_ill = 2 * sign + random.logistic(size=rows) > np.where(is_planted, 2.8, 0)
    bounds = {"age": (18, 90), "exercise": (0, 12), "pressure": (80, 180), "marker": (0, 10)}
    columns = {name: {"min": low, "max": high} for name, (low, high) in bounds.items()}
    job = {"data": {"label": "ill", "classes": [0, 1], "columns": columns}, "privacy": PRIVACY}
    return job, table.assign(ill=is_ill.astype(int), planted=is_planted)


def _planted_trial(rows: int, seed: int) -> Row:
    """Cluster, then train with a recall floor in each cluster, and test on the planted rows."""
    (job, table), (_, test) = planted(rows, seed), planted(100_000, seed + 1_000)
    found = raco.cluster(job, table, k=_SEGMENTS, seed=seed)
    floor = raco.Recall(by=(found.column,), bound=_FLOOR)
    free = raco.fit(job, table, seed=seed)
    held = raco.fit(found.job.replace(constraints=[floor]), table, seed=seed)
    clusters = found.assign(test)
    is_inside = clusters == clusters[test["planted"]].mode()[0]
    ill = test[test["planted"] & (test["ill"] == 1)]
    recall = float(held.predict(ill)["prediction"].mean())
    return {
        "overlap": float((is_inside & test["planted"]).sum() / (is_inside | test["planted"]).sum()),
        "recall_without": float(free.predict(ill)["prediction"].mean()),
        "recall": recall,
        "within": float(recall >= _FLOOR),
        "met": float(held.report["constraints"][0]["verdict"] == "met"),
        "accuracy_without": free.evaluate(test)["accuracy"]["estimate"],
        "accuracy": held.evaluate(test)["accuracy"]["estimate"],
    }
