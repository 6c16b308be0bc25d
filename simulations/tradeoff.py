"""Test error against the parity gap, beside other methods and the papers' own points."""

import math
from functools import partial
from typing import Any

import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

CASES = {"adult": (0.01, 0.03, 0.05, 0.1, 0.15), "parkinsons": (0.01, 0.02, 0.04, 0.08)}
EPSILONS = (0.3, 1.0, 3.0)
PAPERS = {
    ("adult", "DP-FERMI"): [(0.166, 0.098), (0.176, 0.046), (0.187, 0.010)],
    ("parkinsons", "RaCO-DP"): [(0.0431, 0.034), (0.0467, 0.027), (0.0521, 0.011)],
    ("parkinsons", "DP-FERMI"): [(0.0473, 0.073), (0.0588, 0.047), (0.0865, 0.018)],
}
"""As (error, gap) at epsilon 1, on the papers' own splits and scaling."""
_STYLES: dict[str, dict[str, Any]] = {
    "default": {"color": "#1f5fa8", "marker": "o"},
    "published variant": {"color": "#e07b00", "marker": "s"},
    "DP-SGD": {"color": "#1f5fa8", "marker": "*", "markersize": 11, "linestyle": ""},
    "SGDA, not private": {"color": "0.35", "linestyle": "--"},
    "Fairlearn, not private": {"color": "0.6", "linestyle": ":"},
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points, seeds = [], runner.seeds(3)
    for data in names:
        bounds, epsilons = (CASES[data][2:3], [1.0]) if runner.quick else (CASES[data], EPSILONS)
        methods = list(_STYLES)
        points += grid(data=[data], method=methods[:2], epsilon=epsilons, bound=bounds, seed=seeds)
        points += grid(data=[data], method=methods[2:3], epsilon=epsilons, bound=[1.0], seed=seeds)
        points += grid(data=[data], method=methods[3:], epsilon=[math.inf], bound=bounds, seed=[0])
    trials = runner.sweep("tradeoff", partial(_trial, runner.quick), points)
    means = (
        trials.groupby(["data", "method", "epsilon", "bound"], sort=False)
        .mean()
        .drop(columns="seed")
    )
    means = means.reset_index()
    for data in names:
        _draw(runner, data, means[means["data"] == data])
    return means.round(4)


def _trial(quick: bool, data: str, method: str, epsilon: float, bound: float, seed: int) -> Row:
    table = tables.BY_NAME[data]()
    training, test = table.sites[0][: 500 if quick else None], table.test
    strategy: dict[str, Any] = {"steps": 4, "sample_rate": 1.0} if quick else {}
    job = {
        "data": table.data,
        "privacy": {"epsilon": epsilon, "delta": 1e-5},
        "constraints": [raco.DemographicParity(by=("sex",), bound=bound, on="records")]
        if bound < 1
        else [],
        "strategy": strategy
        | ({"variant": "published"} if method.startswith(("published", "SGDA")) else {}),
    }
    label, positive = table.data["label"], table.data["classes"][1]
    if method.startswith("Fairlearn"):
        encoder = raco.fit(job | {"strategy": {"steps": 1}}, training)
        chances = _reductions(encoder, training, training[label] == positive, bound, test)
    else:
        predicted = raco.fit(job, training, seed=seed).predict(test)["prediction"]
        chances = (predicted.astype(str) == str(positive)).to_numpy()
    rates = pd.Series(chances).groupby(test["sex"].to_numpy()).mean()
    wrong = abs(1.0 * chances - (test[label] == positive).to_numpy())
    return {"error": float(wrong.mean()), "gap": float(rates.max() - rates.min())}


def _reductions(
    encoder: raco.Run, rows: pd.DataFrame, labels: Any, bound: float, test: pd.DataFrame
) -> Any:
    """Each test row's chance of a positive prediction, from Fairlearn's randomised classifier."""
    from fairlearn.reductions import DemographicParity, ExponentiatedGradient
    from sklearn.linear_model import LogisticRegression

    # Its bound is on a group's gap to everyone, which for the smaller group is the larger's share.
    parity = DemographicParity(
        difference_bound=bound * rows["sex"].value_counts(normalize=True).max()
    )
    model = ExponentiatedGradient(LogisticRegression(C=10, solver="newton-cholesky"), parity)
    model.fit(
        encoder.encode(rows).astype(float), labels.astype(int), sensitive_features=rows["sex"]
    )
    return model._pmf_predict(encoder.encode(test))[:, 1]


def _draw(runner: Runner, data: str, means: pd.DataFrame) -> None:
    epsilons = [each for each in means["epsilon"].unique() if math.isfinite(each)]
    figure, all_axes = panels(len(epsilons))
    for axes, epsilon in zip(all_axes, epsilons, strict=True):
        for method, own in means[means["epsilon"].isin([epsilon, math.inf])].groupby(
            "method", sort=False
        ):
            axes.plot(
                own["gap"],
                1 - own["error"],
                label=method,
                **{"markersize": 4} | _STYLES[str(method)],
            )
        for (paper_data, name), points in PAPERS.items() if epsilon == 1 else ():
            if paper_data == data:
                gaps, accuracies = [gap for _, gap in points], [1 - error for error, _ in points]
                marker = "x" if name == "DP-FERMI" else "+"
                axes.plot(gaps, accuracies, marker, color="#b3261e", label=f"{name}, as published")
        axes.set(
            title=f"{data.capitalize()}, epsilon {epsilon:g}",
            xlabel="parity gap by sex, on the test rows",
        )
        axes.sharey(all_axes[0]) if axes is not all_axes[0] else axes.set_ylabel("test accuracy")
    legend = all_axes[epsilons.index(1.0)].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2 + len(epsilons), frameon=False)
    runner.draw(f"tradeoff-{data}", figure)
