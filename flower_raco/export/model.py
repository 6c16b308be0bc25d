"""From logits to the outputs, as `Run.predict` finds them."""

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import singledispatch
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from flower_raco.assessment.calibration import LEAD
from flower_raco.assessment.results import Calibration
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.families import LinearFamily, ModelFamily, NetworkFamily
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Value
from flower_raco.export.columns import weighted_sums
from flower_raco.export.graph import Graph, Name
from flower_raco.report.report import Report
from flower_raco.run.run import Run

PREDICTION, PROBABILITIES, RISK, SCORES = "prediction", "probabilities", "risk", "scores"


def output_names(schema: Schema, calibration: Calibration | None) -> list[str]:
    if schema.range:
        return [PREDICTION]
    return [PREDICTION, PROBABILITIES, *([RISK] if calibration else []), SCORES]


def add_outputs(
    graph: Graph, logits: Name, schema: Schema, calibration: Calibration | None
) -> None:
    """Declare the outputs, from logits that are doubles of shape [n, outputs]."""
    if schema.range:
        clipped = graph.node("Clip", logits, *np.array(schema.range, np.float64))
        graph.output(PREDICTION, graph.reshaped(clipped), np.float64)
        return
    if schema.outputs == 1:  # The one logit is the second class's, and the first class has 0.
        logits = graph.node("Mul", logits, [0.0, 1.0])
    classes = _as_array(schema.classes)
    winners = graph.node("ArgMax", logits, axis=1)
    graph.output(PREDICTION, graph.node("Gather", classes, graph.reshaped(winners)), classes.dtype)
    chances = scores = graph.node("Softmax", logits, axis=1)
    if calibration:
        is_winner = graph.node("Equal", winners, np.arange(len(classes), dtype=np.int64))
        chances = _chances(graph, _log_odds(graph, logits, is_winner), is_winner, calibration)
    graph.output(PROBABILITIES, chances, np.float64, classes.shape)
    if calibration and schema.outputs > 1:
        graph.output(RISK, chances, np.float64, classes.shape)
    elif calibration:
        graph.output(RISK, graph.reshaped(_column(graph, chances, 1)), np.float64)
    graph.output(SCORES, scores, np.float64, classes.shape)


def _as_array(classes: Sequence[Value]) -> NDArray[Any]:
    """The classes as integers or as doubles if all of them are, and otherwise as strings."""
    numbers = np.array(classes)
    return numbers if numbers.dtype.kind in "if" else np.array([*map(str, classes)], object)


def _log_odds(graph: Graph, logits: Name, is_winner: Name) -> Name:
    """`scores_of` for every class. It stays exact where the winner's softmax rounds to 1."""
    logs = graph.node("LogSoftmax", logits, axis=1)
    losers = graph.node("Where", is_winner, -np.inf, logs)
    highest = graph.node("ReduceMax", losers, axes=[1])
    summed = _sum(graph, graph.node("Exp", graph.node("Sub", losers, highest)))
    against_winner = graph.node("Add", highest, graph.node("Log", summed))
    against_losers = graph.node("Log", graph.node("Sub", 1.0, graph.node("Exp", losers)))
    return graph.node("Sub", logs, graph.node("Where", is_winner, against_winner, against_losers))


def _chances(graph: Graph, scores: Name, is_winner: Name, calibration: Calibration) -> Name:
    """`calibrated_probabilities`, from the log-odds of every class's score."""
    knots, curves = calibration.scores, []
    for at, own in enumerate(calibration.classes, -len(calibration.classes)):
        score = _column(graph, scores, at)
        beyond = graph.node("Sub", score, graph.node("Clip", score, knots[0], knots[-1]))
        rise = graph.node("Mul", beyond, calibration.slope_beyond)
        curves.append(graph.node("Add", _interpolated(graph, score, knots, own.log_odds), rise))
    log_odds = graph.node("Concat", *curves, axis=1)
    if len(curves) == 1:
        log_odds = graph.node("Mul", log_odds, [-1.0, 1.0])
    logs = _log_sigmoid(graph, log_odds)
    if calibration.prediction_leads:
        behind = graph.node("Sub", graph.node("ReduceMax", scores, axes=[1]), scores)
        raised = graph.node("Add", logs, graph.node("Mul", behind, LEAD))
        logs = graph.node("Where", is_winner, graph.node("ReduceMax", raised, axes=[1]), logs)
    return graph.node("Softmax", logs, axis=1)


def _log_sigmoid(graph: Graph, x: Name) -> Name:
    smaller = graph.node("Exp", graph.node("Neg", graph.node("Abs", x)))
    log_total = graph.node("Log", graph.node("Add", smaller, 1.0))
    return graph.node("Sub", graph.node("Min", x, 0.0), log_total)


def _sum(graph: Graph, table: Name) -> Name:
    return graph.node("ReduceSum", table, np.array([1], np.int64))


def _column(graph: Graph, table: Name, at: int) -> Name:
    return graph.node("Gather", table, np.array([at], np.int64), axis=1)


def _interpolated(graph: Graph, x: Name, knots: list[float], heights: list[float]) -> Name:
    """`np.interp` on [n, 1]: the first height, plus as much of each piece's rise as x passes."""
    along = graph.node("Div", graph.node("Sub", x, knots[:-1]), np.diff(knots))
    rise = graph.node("MatMul", graph.node("Clip", along, 0.0, 1.0), np.diff(heights)[:, None])
    return graph.node("Add", rise, heights[0])


_VERDICTS = "The report's verdicts hold for `prediction`, and not for another threshold on `risk`."
_PREFIX = "input_"
"""What is put before a column's name where ONNX cannot take that for an input."""


def model_of(run: Run) -> onnx.ModelProto:
    """The model that gives what `Run.predict` does, from the columns that it reads."""
    schema, report, graph = run.job.data, Report.model_validate(run.report), Graph()
    inputs = _input_names(schema.read_by_model, output_names(schema, report.calibration))
    add_outputs(
        graph, exported_logits(run.job.model.family, graph, run, inputs), schema, report.calibration
    )
    if schema.classes and not report.calibration:
        why = "qop made no check" if run.job.strategy.name == "qop" else "it was saved without one"
        _warn(
            "the file has no `risk` output, and its `probabilities` are the raw `scores`: "
            f"this run has no calibration, since {why}"
        )
    model = graph.model(producer_name="flower-raco", producer_version=version("flower-raco"))
    onnx.helper.set_model_props(model, _metadata(schema, report, inputs))
    return model


def _input_names(columns: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Each column's name in the graph, where no name is empty or both an input and an output."""
    names = {column: column for column in columns}
    for column in (each for each in ("", *outputs) if each in names):
        while names[column] in columns:
            names[column] = _PREFIX + names[column]
        _warn(f"no input can be named {column!r}, so that column goes in as {names[column]!r}")
    return names


@singledispatch
def exported_logits(family: ModelFamily, graph: Graph, run: Run, inputs: Mapping[str, str]) -> Name:
    """Add the nodes that compute a run's logits. Each family that can be exported registers a way.

    Args:
        family: The family of the run's model.
        graph: The graph to add to.
        run: The finished run.
        inputs: The name of the graph's input for each column.

    Returns:
        The name of the logits in the graph.

    Raises:
        UserError: If the family cannot be exported.
    """
    raise UserError(
        "cannot export a model from your own factory or module, but only a built-in kind; "
        "give `Run.module()` to torch.onnx.export instead"
    )


@exported_logits.register
def _linear_logits(family: LinearFamily, graph: Graph, run: Run, inputs: Mapping[str, str]) -> Name:
    parameters = run.parameters
    return weighted_sums(graph, run.job.data, inputs, parameters[:, :-1], parameters[:, -1])


@exported_logits.register
def _network_logits(
    family: NetworkFamily, graph: Graph, run: Run, inputs: Mapping[str, str]
) -> Name:
    from flower_raco.export.networks import network_logits  # It imports torch.

    return network_logits(graph, run.job.data, inputs, run.module())


def _metadata(schema: Schema, report: Report, inputs: Mapping[str, str]) -> dict[str, str]:
    privacy = " ".join([report.spent, *report.assumptions])
    about = {"training": report.training, "privacy": privacy, "inputs": json.dumps(inputs)}
    if schema.range:
        return about | {"range": json.dumps(schema.range)}
    return about | {"classes": json.dumps(schema.classes), "verdicts": _VERDICTS}


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)
