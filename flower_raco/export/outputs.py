"""From logits to the outputs, as `Run.predict` finds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.assessment.model import Calibration
from flower_raco.data.schema import Schema
from flower_raco.data.values import Value
from flower_raco.export.graph import Graph, Name

PREDICTION, PROBABILITIES, RISK = "prediction", "probabilities", "risk"


def output_names(schema: Schema, calibration: Calibration | None) -> list[str]:
    if schema.range:
        return [PREDICTION]
    return [PREDICTION, PROBABILITIES, RISK] if calibration else [PREDICTION, PROBABILITIES]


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
    winners = graph.reshaped(graph.node("ArgMax", logits, axis=1))
    graph.output(PREDICTION, graph.node("Gather", classes, winners), classes.dtype)
    probabilities = graph.node("Softmax", logits, axis=1)
    graph.output(PROBABILITIES, probabilities, np.float64, classes.shape)
    if calibration:
        shape = classes.shape if schema.outputs > 1 else ()
        risks = graph.reshaped(_risks(graph, probabilities, calibration), *shape)
        graph.output(RISK, risks, np.float64, shape)


def _as_array(classes: Sequence[Value]) -> NDArray[Any]:
    """The classes as integers or as doubles if all of them are, and otherwise as strings."""
    numbers = np.array(classes)
    return numbers if numbers.dtype.kind in "if" else np.array([*map(str, classes)], object)


def _risks(graph: Graph, probabilities: Name, calibration: Calibration) -> Name:
    """The risk of each class that has a curve. Of two classes, only the second has one."""
    # An infinite score, where a probability rounds to 0 or 1, lies where the curves are flat.
    odds = graph.node("Div", probabilities, graph.node("Sub", 1.0, probabilities))
    scores, curves = graph.node("Log", odds), []
    for at, own in enumerate(calibration.classes, -len(calibration.classes)):
        score = graph.node("Gather", scores, np.array([at], np.int64), axis=1)
        curves.append(_interpolated(graph, score, calibration.scores, own.log_odds))
    risks = graph.node("Sigmoid", graph.node("Concat", *curves, axis=1))
    if len(curves) == 1:
        return risks
    return graph.node("Div", risks, graph.node("MatMul", risks, np.ones((len(curves), 1))))


def _interpolated(graph: Graph, x: Name, knots: list[float], heights: list[float]) -> Name:
    """`np.interp` on [n, 1]: the first height, plus as much of each piece's rise as x passes."""
    along = graph.node("Div", graph.node("Sub", x, knots[:-1]), np.diff(knots))
    rise = graph.node("MatMul", graph.node("Clip", along, 0.0, 1.0), np.diff(heights)[:, None])
    return graph.node("Add", rise, heights[0])
