"""Text and images through a frozen encoder, beside the same encoder without privacy."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.linear_model import LogisticRegression

import flower_raco as raco
from flower_raco.tools.guessing import PROPOSED_ENCODERS
from simulations import images
from simulations.runner import Row, Runner, grid, panels
from simulations.sources import at_hand, fetch

CASES = ["banking77", "fashion-mnist"]
_IMAGES, _TEST_IMAGES = 3_000, 1_000
"""How many of Fashion-MNIST's images are used. Two cores embed about ten in a second."""
_QUICK_ROWS = 40
_PENALTIES = 0.3, 3, 30
"""The values of scikit-learn's C, of which the plain model gets the best on the test rows."""


@dataclass(frozen=True)
class Task:
    data: dict[str, Any]
    training: Path | pd.DataFrame
    test: Path | pd.DataFrame
    floor: raco.Recall


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    shared: dict[str, Any] = {"case": names, "quick": [runner.quick], "device": [runner.device]}
    plain = runner.sweep("pretrained-plain", _plain, grid(**shared)).set_index("case")["accuracy"]
    seeds, epsilons = runner.seeds(10), [1.0] if runner.quick else [1.0, 3.0, 8.0]
    points = grid(**shared, epsilon=epsilons, sites=[1, 5], floor=[False], seed=seeds)
    points += grid(**shared, epsilon=[3.0], sites=[1], floor=[True], seed=seeds)
    trials = runner.sweep("pretrained", _trial, points)
    figure, axes = panels(len(names))
    for each, name in zip(axes, names, strict=True):
        free = trials[(trials["case"] == name) & ~trials["floor"]]
        means = free.pivot_table("accuracy", "epsilon", "sites")
        means.plot(ax=each, marker="o", title=name, ylabel="accuracy on the test rows")
        each.axhline(plain[name], color="0.3", lw=1)
    runner.draw("pretrained", figure)
    summary = trials.groupby(["case", "floor", "epsilon", "sites"]).agg(
        runs=("seed", "size"),
        exchanges=("exchanges", "max"),
        accuracy=("accuracy", "mean"),
        worst=("accuracy", "min"),
        within=("within", "sum"),
    )
    return summary.reset_index().join(plain.rename("plain"), on="case").round(4)


@cache
def _task(case: str, quick: bool) -> Task:
    if case == "banking77":
        files = [
            at_hand(f"banking77/{part}.csv.gz") or fetch(f"{case}/{part}.csv", case, f"{part}.csv")
            for part in ("train", "test")
        ]
        data: dict[str, Any] = {
            "label": "category",
            "classes": sorted(set(pd.read_csv(files[1])["category"])),
        }
        tables = [pd.read_csv(f).sample(_QUICK_ROWS, random_state=0) if quick else f for f in files]
        floor = raco.Recall(
            bound=0.85, classes=("card_payment_not_recognised", "pending_transfer"), on="records"
        )
        return Task(
            data | {"columns": {"text": {"text": PROPOSED_ENCODERS["text"]}}},
            tables[0],
            tables[1],
            floor,
        )

    def table(part: str, rows: int) -> pd.DataFrame:
        pixels, labels = images.idx("fashion_mnist", part)
        cells = {"photo": list(pixels[:rows, 0]), "class": labels[:rows]}
        return pd.DataFrame(cells).head(_QUICK_ROWS if quick else rows)

    data = {"label": "class", "classes": list(range(10))}
    shirts = raco.Recall(bound=0.7, classes=(6,), on="records")
    data |= {"columns": {"photo": {"image": PROPOSED_ENCODERS["image"]}}}
    return Task(data, table("train", _IMAGES), table("t10k", _TEST_IMAGES), shirts)


def _fit(task: Task, epsilon: float, floor: bool, **options: Any) -> raco.Run:
    job = {"data": task.data, "privacy": {"epsilon": epsilon, "delta": 1e-5}}
    return raco.fit(job | {"constraints": [task.floor] * floor}, task.training, **options)


def _trial(
    case: str, quick: bool, device: str, epsilon: float, sites: int, floor: bool, seed: int
) -> Row:
    task = _task(case, quick)
    run = _fit(task, epsilon, floor, split=sites, seed=seed, device=device)
    constraint_results = run.evaluate(task.training)["constraints"] if floor else []
    return {
        "accuracy": run.evaluate(task.test)["accuracy"]["estimate"],
        "exchanges": run.report["exchanges"],
        "within": any((each["estimate"] or 0) >= each["bound"] for each in constraint_results),
    }


def _plain(case: str, quick: bool, device: str) -> Row:
    """Logistic regression on the very same features."""
    task = _task(case, quick)
    run, label = _fit(task, 1.0, False, seed=0, device=device), task.data["label"]
    training, test = (
        (run.encode(table), (pd.read_csv(table) if isinstance(table, Path) else table)[label])
        for table in (task.training, task.test)
    )
    models = (LogisticRegression(C=c, max_iter=500).fit(*training) for c in _PENALTIES)
    return {"accuracy": max(model.score(*test) for model in models)}
