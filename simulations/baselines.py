"""This package beside Flower's FedAvg, Flower's DP wrapper, and Opacus at each site.

All train a logistic regression on the same features, at the same sites, and are tested on the same
rows. Each peer gets the setting of its grid that does best on the test rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from fairlearn.metrics import demographic_parity_difference, false_negative_rate
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.records.encoding import encode
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.simulation.sites import Simulator
from flower_raco.simulation.tables import OwnerTables
from flower_raco.transport.in_process import InProcessGrid
from simulations import flower_peers, tables
from simulations.flower_peers import DELTA, EPSILON, PEERS, Settings
from simulations.runner import Row, Runner, grid

CASES = ("adult-even", "adult-skewed", "heart-even", "heart-skewed")
SITES = 10
ROWS = 32_561
"""All of Adult's training rows, and as many of Heart's."""
_QUICK_SITES, _QUICK_ROWS = 3, 6_000
_ALPHA = 0.5
_CONSTRAINTS: dict[str, Row] = {
    "adult": {"kind": "demographic_parity", "by": "sex", "bound": 0.05},
    "heart": {"kind": "false_negative_rate", "bound": 0.2},
}
_OURS = {
    "ours": ("secure", True),
    "ours, local": ("local", True),
    "ours, no constraint": ("secure", False),
    "ours, local, no constraint": ("local", False),
}
"""The trust mode of each of our runs, and whether it has the constraint."""
_PROTECTS = {
    "secure": "each record, if the other sites add their noise",
    "local": "each record, from everyone",
}
_TUNING_SEEDS = range(100, 106)
"""The seeds by which a peer's setting is chosen. The figures come from other seeds."""


class Traffic:
    """A Flower mod that counts the messages and their content's bytes, in both directions."""

    def __init__(self) -> None:
        self.messages, self.bytes, self.nodes = 0, 0, set[int]()

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        reply = call_next(message, context)
        records = [*message.content.values(), *reply.content.values()]
        self.bytes += sum(record.count_bytes() for record in records)
        self.messages += 1
        self.nodes.add(context.node_id)
        return reply

    @property
    def per_site(self) -> Row:
        sites = len(self.nodes)
        return {"exchanges": self.messages / sites, "kilobytes": self.bytes / sites / 1000}


@dataclass(frozen=True)
class Case:
    name: str
    quick: bool

    @property
    def table(self) -> tables.Table:
        return tables.BY_NAME[self.name.partition("-")[0]]()

    @property
    def constraint(self) -> Row:
        return _CONSTRAINTS[self.name.partition("-")[0]]

    @property
    def sites(self) -> int:
        return _QUICK_SITES if self.quick else SITES

    @property
    def rows(self) -> pd.DataFrame:
        return self.table.sites[0].sample(_QUICK_ROWS if self.quick else ROWS, random_state=0)

    @property
    def split(self) -> str:
        skew = f",skew={self.table.data['label']},alpha={_ALPHA}"
        return f"{self.sites}{skew if self.name.endswith('skewed') else ''}"

    def job(self, trust: str = "secure", is_constrained: bool = False) -> raco.Job:
        sections = {
            "data": self.table.data,
            "privacy": {"epsilon": EPSILON, "delta": DELTA, "trust": trust},
            "constraints": [self.constraint] * is_constrained,
        }
        return raco.Job(**sections)

    def measured(self, predicted: Mask, scores: Floats) -> Row:
        """The accuracy, the AUC and the constraint's figure on the test rows."""
        test, data = self.table.test, self.table.data
        labels = (test[data["label"]] == data["classes"][1]).to_numpy()
        if by := self.constraint.get("by"):
            figure = demographic_parity_difference(labels, predicted, sensitive_features=test[by])
        else:
            figure = false_negative_rate(labels, predicted)
        return {
            "accuracy": float((labels == predicted).mean()),
            "auc": float(roc_auc_score(labels, scores)),
            "figure": float(figure),
            "within": float(figure <= self.constraint["bound"]),
        }


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    trial, seeds = partial(_trial, runner.quick), runner.seeds(10)
    best = _best_settings(runner, names)
    points = [{**each, "seed": seed} for each in best for seed in seeds]
    points += grid(case=names, method=_OURS, settings=[None], seed=seeds)
    trials = runner.sweep("baselines", trial, points)
    by_method = trials.drop(columns=["seed", "settings"]).groupby(
        ["case", "method", "protects", "setting"], sort=False
    )
    summary = by_method.mean().assign(accuracy_sd=by_method["accuracy"].std()).round(3)
    return summary.reset_index().sort_values("case", kind="stable")


def _best_settings(runner: Runner, names: list[str]) -> list[Row]:
    """For each case and peer, the setting with the highest sum of test accuracy and AUC."""
    few = slice(1 if runner.quick else None)
    points = [
        point
        for method, peer in PEERS.items()
        for point in grid(
            case=names, method=[method], settings=peer.grid[few], seed=_TUNING_SEEDS[few]
        )
    ]
    trials = runner.sweep("baselines-grid", partial(_trial, runner.quick), points)
    trials = trials.assign(settings=trials["settings"].map(tuple))
    keys = ["case", "method", "settings"]
    scores = trials.groupby(keys, sort=False)[["accuracy", "auc"]].mean().sum(axis=1)
    best = scores.groupby(keys[:2], sort=False).idxmax()
    return [dict(zip(keys, each, strict=True)) for each in best]


def _trial(quick: bool, case: str, method: str, settings: Any, seed: int) -> Row:
    traffic = Traffic()
    if method in PEERS:
        found = _peers_trial(Case(case, quick), method, Settings(*settings), seed, traffic)
    else:
        found = _our_trial(Case(case, quick), *_OURS[method], seed, traffic)
    return found | traffic.per_site


def _our_trial(case: Case, trust: str, is_constrained: bool, seed: int, traffic: Traffic) -> Row:
    job = case.job(trust, is_constrained)
    config: Row = {"data": "rows", "split": case.split, "seed": seed}
    client = raco.simulation_apps(job, lambda _: case.rows, add_to=ClientApp(mods=[traffic]))[1]

    def configured(message: Message, context: Context) -> Message:
        return client(message, replace(context, run_config=config))

    result = raco.RaCO.from_job(job).start(InProcessGrid(configured, case.sites), sites=case.sites)
    found, positive = result.predict(case.table.test, scores=True), job.data.classes[1]
    predicted, scores = found["prediction"] == positive, found[f"score_{positive}"]
    described = {"protects": _PROTECTS[trust], "setting": "default"}
    return described | case.measured(predicted.to_numpy(), scores.to_numpy())


def _peers_trial(case: Case, method: str, settings: Settings, seed: int, traffic: Traffic) -> Row:
    layer = flower_peers.trained_layer(PEERS[method], settings, _sites(case, seed), seed, traffic)
    with torch.no_grad():
        scores = layer(_test_features(case))[:, 0].numpy()
    described = {"protects": PEERS[method].protects, "setting": str(settings)}
    return described | case.measured(scores > 0, scores)


def _sites(case: Case, seed: int) -> list[flower_peers.Site]:
    """The sites that our own run with this seed has."""
    job = case.job()
    simulator = Simulator(job.data, None, seed, job.model.build(job.data))
    stores = OwnerTables.of(job, [case.rows], (), case.split, OwnerEmbedder()).stores(simulator)
    return [
        (_features(store.training.inputs), torch.tensor(store.training.labels, dtype=torch.float32))
        for store in stores
    ]


@cache
def _test_features(case: Case) -> torch.Tensor:
    return _features(encode(case.table.test, case.job().data).inputs)


def _features(encoded: object) -> torch.Tensor:
    """Our encoding of some rows, without its last column, which stands for the bias."""
    return torch.from_numpy(np.asarray(encoded, np.float32)[:, :-1].copy())
