"""The AUC against the number of rows, beside private peers and a model that is not private.

The peers' trials are kept apart from ours, so that ours can be measured again alone.
"""

from functools import partial
from typing import Any

import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from simulations import dp_sgd, models
from simulations.models import PRIVACY, boosting_machine, columns_of
from simulations.runner import Row, Runner, grid, panels

CASES = models.CASES
_SIZES = 300, 1000, 3000, 10_000
"""The numbers of rows that are drawn, beside the whole table."""
_FEW_ROWS = 3000
_SEEDS_OF_FEW, _SEEDS_OF_MANY = 10, 3
"""Up to `_FEW_ROWS`, the AUC varies much more from one sample to the next."""
_OURS = "linear", "additive"
_STYLES: dict[str, dict[str, Any]] = {
    "linear": {"color": "#1f5fa8", "marker": "o"},
    "additive": {"color": "#e07b00", "marker": "s"},
    "DP-SGD": {"color": "#b3261e", "marker": "x", "linestyle": "-."},
    "DP-EBM": {"color": "0.5", "marker": "^", "linestyle": ":"},
    "logistic": {"color": "0.2", "linestyle": "--"},
}
_LABELS = {
    "linear": "ours, linear",
    "additive": "ours, additive",
    "DP-SGD": "Opacus's DP-SGD, best of a grid",
    "logistic": "logistic regression, not private",
}
_TITLES = {"income": "ACSIncome", "credit-default": "Credit default"}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = [
        point
        for table in names
        for rows in _sizes(table, runner.quick)
        for point in grid(table=[table], rows=[rows], seed=_seeds(runner, rows))
    ]
    settings = dp_sgd.GRID[:2] if runner.quick else dp_sgd.GRID
    peers = _means(runner.sweep("rows-peers", partial(_peers_trial, settings), points))
    ours = _means(runner.sweep("rows", _our_trial, points))
    # The test rows pick the settings for each table and size, and the search is not charged.
    tried = peers[[str(each) for each in settings]]
    summary = ours.join(peers).assign(**{"DP-SGD": tried.max(axis=1)})[list(_STYLES)]
    _draw(runner, summary)
    return summary.round(4).assign(best_dp_sgd=tried.idxmax(axis=1)).reset_index()


def _sizes(table: str, quick: bool) -> list[int]:
    whole = sum(len(site) for site in CASES[table]().sites)
    return [_SIZES[0]] if quick else [*(rows for rows in _SIZES if rows < whole), whole]


def _seeds(runner: Runner, rows: int) -> range:
    return runner.seeds(_SEEDS_OF_FEW if rows <= _FEW_ROWS else _SEEDS_OF_MANY)


def _means(trials: pd.DataFrame) -> pd.DataFrame:
    return trials.drop(columns="seed").groupby(["table", "rows"], sort=False).mean()


def _sample(table: str, rows: int, seed: int) -> pd.DataFrame:
    """The training rows, which are the same for every method."""
    return pd.concat(CASES[table]().sites, ignore_index=True).sample(rows, random_state=seed)


def _is_positive(table: str, rows: pd.DataFrame) -> "pd.Series[bool]":
    data = CASES[table]().data
    found: pd.Series[bool] = rows[data["label"]] == data["classes"][1]
    return found


def _our_trial(table: str, rows: int, seed: int) -> Row:
    found, training, aucs = CASES[table](), _sample(table, rows, seed), {}
    for kind in _OURS:
        job = {"data": found.data, "privacy": PRIVACY, "model": {"kind": kind}}
        risks = raco.fit(job, training, seed=seed).risk(found.test)
        aucs[kind] = roc_auc_score(_is_positive(table, found.test), risks)
    return aucs


def _peers_trial(settings: list[dp_sgd.Settings], table: str, rows: int, seed: int) -> Row:
    """The logistic models get our linear model's features, and DP-EBM the job's public bounds."""
    found, training = CASES[table](), _sample(table, rows, seed)
    encoder = raco.fit({"data": found.data, "privacy": PRIVACY}, training[: _SIZES[0]], seed=seed)
    features, new = encoder.encode(training), encoder.encode(found.test)
    labels, truth = _is_positive(table, training).to_numpy(), _is_positive(table, found.test)

    machine = boosting_machine(encoder.job, seed).fit(columns_of(encoder.job, training), labels)
    scores = {
        "logistic": LogisticRegression(max_iter=2000).fit(features, labels).decision_function(new),
        "DP-EBM": machine.decision_function(columns_of(encoder.job, found.test)),
    }
    for each in settings:
        scores[str(each)] = new @ dp_sgd.fitted_weights(features, labels, each, seed, **PRIVACY)
    return {method: roc_auc_score(truth, own) for method, own in scores.items()}


def _draw(runner: Runner, summary: pd.DataFrame) -> None:
    by_table = summary.reset_index().groupby("table", sort=False)
    figure, all_axes = panels(by_table.ngroups, columns=2)
    for axes, (table, own) in zip(all_axes, by_table, strict=True):
        for method, style in _STYLES.items():
            label = _LABELS.get(method, method)
            axes.plot(own["rows"], own[method], label=label, markersize=4, **style)
        title = _TITLES.get(str(table), str(table).capitalize())
        axes.set(title=f"{title}, epsilon {PRIVACY['epsilon']:g}", xscale="log")
        axes.set(xlabel="training rows", ylabel="test AUC")
        axes.set_xticks(_SIZES, [f"{rows:,}" for rows in _SIZES])
    legend = all_axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    runner.draw("rows", figure)
