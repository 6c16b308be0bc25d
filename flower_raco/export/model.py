"""A run as a whole ONNX model: its inputs' names, its graph and its metadata."""

import json
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import onnx

from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.export.columns import weighted_sums
from flower_raco.export.graph import Graph, Name
from flower_raco.export.outputs import add_outputs, output_names
from flower_raco.report.model import Report
from flower_raco.report.run import Run

_VERDICTS = "The report's verdicts hold for `prediction`, and not for another threshold on `risk`."
_PREFIX = "input_"
"""What is put before a column's name where ONNX cannot take that for an input."""


def model_of(run: Run) -> onnx.ModelProto:
    """The model that gives what `Run.predict` does, from the columns that it reads."""
    if run.job.model.kind == "custom":
        raise UserError(
            "cannot export a model from your own factory or module, but only a built-in kind; "
            "give `Run.module()` to torch.onnx.export instead"
        )
    schema, report, graph = run.job.data, Report.model_validate(run.report), Graph()
    inputs = _input_names(schema.read_by_model, output_names(schema, report.calibration))
    add_outputs(graph, _logits(graph, run, inputs), schema, report.calibration)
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


def _logits(graph: Graph, run: Run, inputs: Mapping[str, str]) -> Name:
    if run.job.model.is_linear:
        parameters = run.parameters
        return weighted_sums(graph, run.job.data, inputs, parameters[:, :-1], parameters[:, -1])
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
