"""Assemble a run's ONNX model: its inputs, its logits, its calibrated outputs and its metadata."""

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import singledispatch
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from flower_raco.assessment.calibration import PREDICTION_LEAD
from flower_raco.assessment.results import Calibration
from flower_raco.core.base.errors import UserError
from flower_raco.core.gradients.decisions import decides_by_costs, regrets_of
from flower_raco.core.models.families import LinearFamily, ModelFamily, NetworkFamily, linear_model
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Value
from flower_raco.export.columns import weighted_sums
from flower_raco.export.graph import Graph, Name
from flower_raco.report.report import Report
from flower_raco.run.run import Run

PREDICTION, PROBABILITIES, RISK, SCORES = "prediction", "probabilities", "risk", "scores"
"""The names of the model's outputs."""
_VERDICTS = "Results on constraints hold for `prediction`, and not for another threshold on `risk`."
"""The caution in an exported classifier's metadata, about thresholding its output `risk`."""
_PREFIX = "input_"
"""The prefix for the input of a column whose own name ONNX would not accept."""


def model_of(run: Run) -> onnx.ModelProto:
    """Return an ONNX model that computes the same outputs as `Run.predict`, from raw columns.

    Args:
        run: The finished run.

    Raises:
        UserError: If the model or one of its columns cannot be exported.
    """
    schema, report, graph = run.job.data, Report.model_validate(run.report), Graph()
    inputs = _input_names(schema.read_by_model, _output_names(schema, report.calibration))
    logits = exported_logits(run.job.model.family, graph, run, inputs)
    _add_outputs(graph, logits, schema, report.calibration)
    if schema.classes and not report.calibration:
        why = "a folder pure/ holds none" if report.is_pure else "it was saved without one"
        if run.job.strategy.name == "qop":
            why = "QOP did not evaluate its model"
        what = "the ONNX file has no `risk` output, and its `probabilities` are the raw `scores`"
        warnings.warn(f"{what}: this run has no calibrated probabilities, as {why}", stacklevel=2)
    model = graph.model(producer_name="flower-raco", producer_version=version("flower-raco"))
    onnx.helper.set_model_props(model, _metadata(schema, report, inputs))
    return model


def _input_names(columns: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Name each column's input. ONNX allows no empty name, nor one that an output also has."""
    names = {column: column for column in columns}
    for column in (each for each in ("", *outputs) if each in names):
        while names[column] in columns:
            names[column] = _PREFIX + names[column]
        message = f"no input can be named {column!r} in ONNX; pass that column as {names[column]!r}"
        warnings.warn(message, stacklevel=2)
    return names


@singledispatch
def exported_logits(family: ModelFamily, graph: Graph, run: Run, inputs: Mapping[str, str]) -> Name:
    """Add the nodes that compute a run's logits.

    Each family of models that can be exported registers its own version of this function.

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
        "cannot export a model from your own factory or module; only built-in kinds export. "
        "Pass `Run.module()` to torch.onnx.export instead"
    )


@exported_logits.register
def _linear_logits(_: LinearFamily, graph: Graph, run: Run, inputs: Mapping[str, str]) -> Name:
    model = linear_model(run.job.data)
    weights, interactions = (
        model.coefficients(run.parameters),
        model.interactions_in(run.parameters),
    )
    return weighted_sums(graph, run.job.data, inputs, weights[:, :-1], weights[:, -1], interactions)


@exported_logits.register
def _network_logits(_: NetworkFamily, graph: Graph, run: Run, inputs: Mapping[str, str]) -> Name:
    from flower_raco.export.networks import network_logits  # It imports torch.

    return network_logits(graph, run.job.data, inputs, run.module())


def _metadata(schema: Schema, report: Report, inputs: Mapping[str, str]) -> dict[str, str]:
    """Return the ONNX metadata: the run, its guarantee, inputs, and classes or label range."""
    privacy = " ".join([report.spent, *report.assumptions])
    about = {"training": report.training, "privacy": privacy, "inputs": json.dumps(inputs)}
    if schema.range:
        return about | {"range": json.dumps(schema.range)}
    about |= {"costs": json.dumps(schema.costs)} if schema.costs else {}
    return about | {"classes": json.dumps(schema.classes), "verdicts": _VERDICTS}


def _output_names(schema: Schema, calibration: Calibration | None) -> list[str]:
    """List the outputs that `_add_outputs` declares."""
    if schema.range:
        return [PREDICTION]
    return [PREDICTION, PROBABILITIES, *([RISK] if calibration else []), SCORES]


def _add_outputs(
    graph: Graph, logits: Name, schema: Schema, calibration: Calibration | None
) -> None:
    """Compute and declare the outputs, from logits that are doubles of shape [n, outputs]."""
    if schema.range:
        clipped = graph.node("Clip", logits, *np.array(schema.range, np.float64))
        graph.output(PREDICTION, graph.reshaped(clipped), np.float64)
        return
    if schema.outputs == 1:  # The single logit is the second class's. The first class gets 0.
        logits = graph.node("Mul", logits, [0.0, 1.0])
    classes = _as_array(schema.classes)
    winners = graph.node("ArgMax", logits, axis=1)
    probabilities = scores = graph.node("Softmax", logits, axis=1)
    chosen = winners
    if decides_by_costs(schema.costs):
        chosen = graph.node(
            "ArgMin", graph.node("MatMul", scores, regrets_of(schema.costs)), axis=1
        )
    graph.output(PREDICTION, graph.node("Gather", classes, graph.reshaped(chosen)), classes.dtype)
    if calibration:
        is_winner = graph.node("Equal", winners, np.arange(len(classes), dtype=np.int64))
        log_odds = _log_odds(graph, logits, is_winner)
        probabilities = _calibrated(graph, log_odds, is_winner, calibration)
    graph.output(PROBABILITIES, probabilities, np.float64, classes.shape)
    if calibration and schema.outputs > 1:
        graph.output(RISK, probabilities, np.float64, classes.shape)
    elif calibration:
        graph.output(RISK, graph.reshaped(_column(graph, probabilities, 1)), np.float64)
    graph.output(SCORES, scores, np.float64, classes.shape)


def _as_array(classes: Sequence[Value]) -> NDArray[Any]:
    """Convert the classes to integers or doubles if all are numbers, and otherwise to strings."""
    numbers = np.array(classes)
    return numbers if numbers.dtype.kind in "if" else np.array([*map(str, classes)], object)


def _log_odds(graph: Graph, logits: Name, is_winner: Name) -> Name:
    """Add nodes for each class's log-odds, as `scores_of` does, even if the softmax rounds to 1."""
    logs = graph.node("LogSoftmax", logits, axis=1)
    losers = graph.node("Where", is_winner, -np.inf, logs)
    highest = graph.node("ReduceMax", losers, axes=[1])
    scaled = graph.node("Exp", graph.node("Sub", losers, highest))
    summed = graph.node("ReduceSum", scaled, np.array([1], np.int64))
    against_winner = graph.node("Add", highest, graph.node("Log", summed))
    against_losers = graph.node("Log", graph.node("Sub", 1.0, graph.node("Exp", losers)))
    return graph.node("Sub", logs, graph.node("Where", is_winner, against_winner, against_losers))


def _calibrated(graph: Graph, scores: Name, is_winner: Name, calibration: Calibration) -> Name:
    """Add nodes that turn each class's log-odds into a calibrated probability.

    They compute the same as `calibrated_probabilities`.
    """
    knots, curves = calibration.scores, []
    for index, curve in enumerate(calibration.classes, -len(calibration.classes)):
        score = _column(graph, scores, index)
        beyond = graph.node("Sub", score, graph.node("Clip", score, knots[0], knots[-1]))
        rise = graph.node("Mul", beyond, calibration.slope_beyond)
        curves.append(graph.node("Add", _interpolated(graph, score, knots, curve.log_odds), rise))
    log_odds = graph.node("Concat", *curves, axis=1)
    if len(curves) == 1:
        log_odds = graph.node("Mul", log_odds, [-1.0, 1.0])
    logs = _log_sigmoid(graph, log_odds)
    if calibration.prediction_leads:
        behind = graph.node("Sub", graph.node("ReduceMax", scores, axes=[1]), scores)
        raised = graph.node("Add", logs, graph.node("Mul", behind, PREDICTION_LEAD))
        logs = graph.node("Where", is_winner, graph.node("ReduceMax", raised, axes=[1]), logs)
    return graph.node("Softmax", logs, axis=1)


def _log_sigmoid(graph: Graph, x: Name) -> Name:
    """Compute log(sigmoid(x)) without overflow."""
    smaller = graph.node("Exp", graph.node("Neg", graph.node("Abs", x)))
    log_total = graph.node("Log", graph.node("Add", smaller, 1.0))
    return graph.node("Sub", graph.node("Min", x, 0.0), log_total)


def _column(graph: Graph, table: Name, index: int) -> Name:
    """Select one column of a matrix, with shape [n, 1]."""
    return graph.node("Gather", table, np.array([index], np.int64), axis=1)


def _interpolated(graph: Graph, x: Name, knots: list[float], heights: list[float]) -> Name:
    """Add nodes for `np.interp(x, knots, heights)`, where `x` has shape [n, 1].

    Each segment between two knots adds its rise, times the fraction of the segment below `x`.
    """
    along = graph.node("Div", graph.node("Sub", x, knots[:-1]), np.diff(knots))
    rise = graph.node("MatMul", graph.node("Clip", along, 0.0, 1.0), np.diff(heights)[:, None])
    return graph.node("Add", rise, heights[0])
