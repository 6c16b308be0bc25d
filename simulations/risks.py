"""Sets a run's risks, its AUC and its exported file against the test rows, under a recall floor."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

CASES = {"adult": 0.8, "heart": 0.8, "diabetes": 0.6}
"""Each table's recall floor."""
_NEAR = 0.02


def job_for(case: str) -> dict[str, Any]:
    return {
        "data": tables.BY_NAME[case]().data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": [raco.Recall(bound=CASES[case], on="records")],
    }


def tested(trained: raco.Run, test: pd.DataFrame) -> Row:
    """The exact AUC of the risks, and their mean gap to the outcomes over tenths of the rows."""
    schema = trained.job.data
    labels, positive = test[schema.label], schema.classes[1]
    is_positive = labels.isin([positive]) | (labels.astype(str) == positive)
    rows = pd.DataFrame({"risk": trained.risk(test), "is": is_positive})
    tenths = rows.groupby(pd.qcut(rows["risk"].rank(method="first"), 10).to_numpy()).mean()
    gap = (tenths["risk"] - tenths["is"]).abs().mean()
    return {"auc": roc_auc_score(rows["is"], rows["risk"]), "gap": gap}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    trials = runner.sweep("risks", _trial, grid(case=names, seed=runner.seeds(20)))
    figure, (axes,) = panels(1)
    for case, own in trials.groupby("case"):
        axes.scatter(own["auc_error"], own["gap"], s=12, label=case)
    axes.set(xlabel="reported AUC less that of the test rows", ylabel="gap of risk to outcome")
    axes.legend()
    runner.draw("risks", figure)
    trials = trials.assign(off=trials["auc_error"].abs(), near=trials["auc_error"].abs() <= _NEAR)
    summary = trials.groupby("case", sort=False).agg(
        runs=("seed", "size"),
        gap=("gap", "mean"),
        worst_gap=("gap", "max"),
        auc=("auc", "mean"),
        auc_error=("auc_error", "mean"),
        worst_auc_error=("off", "max"),
        near=("near", "sum"),
        covered=("covered", "sum"),
        widest=("width", "max"),
    )
    exported = trials.groupby("case", sort=False)["export_error"].max().map("{:.1e}".format)
    return summary.round(4).assign(export_error=exported).reset_index()


def _trial(case: str, seed: int) -> Row:
    table = tables.BY_NAME[case]()
    trained = raco.fit(job_for(case), table.sites, seed=seed)
    found, said = tested(trained, table.test), trained.report["auc"]
    return {
        **found,
        "auc_error": said["estimate"] - found["auc"],
        "covered": bool(said["interval"][0] <= found["auc"] <= said["interval"][1]),
        "width": said["interval"][1] - said["interval"][0],
        "export_error": np.abs(
            _exported_risks(trained, table.test) - trained.risk(table.test)
        ).max(),
    }


def _exported_risks(trained: raco.Run, test: pd.DataFrame) -> Any:
    with TemporaryDirectory() as folder:
        raco.export_onnx(trained, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path)
    inputs = {
        name: test[name].astype("string").fillna("").to_numpy(object)
        if column.categories
        else test[name].to_numpy("float64")
        for name, column in trained.job.data.features.items()
    }
    return session.run(["risk"], inputs)[0]
