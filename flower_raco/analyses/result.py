"""A finished training run in Flower's own types: its weights, its metrics and its privacy cost."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.serverapp import PrivacySpent
from flwr.serverapp.strategy import Result

from flower_raco.assessment.results import Assessment, Estimated, Json
from flower_raco.core.base.arrays import Arrays
from flower_raco.job.job import Job
from flower_raco.report.report import Report
from flower_raco.run.run import Run

_MEASURES = "accuracy", "auc", "mean_cost", "rmse", "r_squared"
"""The keys of a report that become metrics, beside the constraints."""


class RunResult(Run, Result):
    """A `Run` that is also the `Result` that Flower's strategies return.

    Its metrics hold only what the sites released with noise, so logging them costs no privacy.

    Args:
        job: The job that was trained.
        state: The model's state dict.
        report: The content of report.json.
        history: The content of history.csv.

    Attributes:
        arrays: The model's state dict.
        train_metrics_clientapp: Each training step's estimates, by the number of its round. Their
            names are those of the columns of `history`.
        evaluate_metrics_clientapp: The estimates of the private evaluation, under the number of the
            last round. Each has the ends of its interval, as `NAME_low` and `NAME_high`.
        evaluate_metrics_serverapp: What the `evaluate_fn` of `start` returned, by round.

    Examples:
        >>> from flower_raco import fit, load_adult
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> result = fit(job, load_adult()[0])
        >>> (evaluation,) = result.evaluate_metrics_clientapp.values()
        >>> round(evaluation["accuracy"], 1), result.privacy_spent().epsilon
        (0.8, 1.0)
    """

    def __init__(self, job: Job, state: Arrays, report: Json, history: pd.DataFrame) -> None:
        Run.__init__(self, job, state, report, history)
        typed = self.typed_report
        steps = {int(row["round"]): step_metrics(row) for row in history.to_dict("records")}
        evaluations = {_rounds_of(typed): _evaluation_metrics(typed)}
        Result.__init__(self, array_record(state), _filled(steps), _filled(evaluations))

    def privacy_spent(self) -> PrivacySpent:
        """Return the privacy cost that the report states, as Flower's `PrivacySpent`.

        Flower's own wrappers protect each site as a whole. This cost is for each record or person.

        Returns:
            The total epsilon and delta, with any descriptions and earlier runs that this run builds
            on. Epsilon is infinite if the report has no total: if this run is not private, or
            builds on an unknown cost. `num_releases` is the number of rounds in this run's
            plan. `accounting_method` ends with the report's sentence on the cost, which names the
            unit, and is the only sign of a conditional epsilon.
        """
        report = self.typed_report
        total = report.total
        epsilon, delta = (total.epsilon, total.delta) if total else (math.inf, report.delta)
        return PrivacySpent(epsilon, delta, _rounds_of(report), f"flower-raco. {report.spent}")


def array_record(state: Arrays) -> ArrayRecord:
    """Return a model's weights as a Flower record.

    Args:
        state: The model's state dict.
    """
    return ArrayRecord({name: Array(array) for name, array in state.items()})


def step_metrics(row: Mapping[Any, float]) -> MetricRecord:
    """Return a training step's estimates, without those that noise hides.

    Args:
        row: The step's row of the history, by column.
    """
    known = (name for name, value in row.items() if name != "round" and not math.isnan(value))
    return MetricRecord({name: float(row[name]) for name in known})


def _evaluation_metrics(report: Report) -> MetricRecord:
    """Return the estimates of the private evaluation, and of any on the held-out tables."""
    estimates = _estimates(report)
    if report.held_out:
        estimates |= {f"held_out_{key}": each for key, each in _estimates(report.held_out).items()}
    metrics = MetricRecord()
    for name, each in estimates.items():
        if each.estimate is not None:
            metrics[name] = each.estimate
        if each.interval:
            metrics[f"{name}_low"], metrics[f"{name}_high"] = each.interval
    return metrics


def _estimates(assessment: Assessment) -> dict[str, Estimated]:
    """Return an assessment's measures, and its constraints under their names in the history."""
    measures = {name: getattr(assessment, name) for name in _MEASURES}
    constraints = {f"constraint_{n}": each for n, each in enumerate(assessment.constraints, 1)}
    return {name: each for name, each in (measures | constraints).items() if each}


def _rounds_of(report: Report) -> int:
    """Return the number of rounds in a run's plan, which is also the number of the last one."""
    return sum(release.count for release in report.releases)


def _filled(records: Mapping[int, MetricRecord]) -> dict[int, MetricRecord]:
    """Return the rounds' records, without the empty ones."""
    return {number: record for number, record in records.items() if record}
