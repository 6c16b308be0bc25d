"""Runs another library's fitted model on a data owner's records, one record at a time.

In a batch, one record could change another's output, through anything from the model's own
preprocessing to the rounding of a matrix product. The privacy guarantee allows none of that.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.analyses.validated_model import ValidatedModel
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, listing, warn_of_data
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.spec import parsing
from flower_raco.core.spec.external import ExternalOutputs
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands
from flower_raco.inspection.checks import report_findings
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.findings import MANY
from flower_raco.inspection.outputs import check_outputs, spelling_advice
from flower_raco.inspection.sources import read_source

_ROWS_BEFORE_GIVING_UP = 50
"""A model that has failed on this many rows, and on every row so far, is not tried on the rest."""
_ROUNDING = 1e-6
"""How far above 1 rounding may leave a sum of probabilities."""


class FittedModel:
    """An object with `predict` or `predict_proba`, whose outputs are added to each table.

    `predict` gives the predictions, unless it is missing or there is a threshold. `predict_proba`
    gives the scores.

    Args:
        model: The fitted object. It is given the columns in its `feature_names_in_`, or else the
            job's features in their order.
        schema: The job's description of the data.
        threshold: The least probability at which the second of two classes is predicted.

    Attributes:
        validated: The model as a validation sees it: the columns that `read` adds.

    Raises:
        UserError: If the object cannot predict, or its classes are not the job's.
    """

    def __init__(self, model: Any, schema: Schema, threshold: float | None) -> None:
        self._model, self._schema, kind = model, schema, type(model).__name__
        has_scores = hasattr(model, "predict_proba")
        if not (has_scores or hasattr(model, "predict")):
            raise UserError(f"model must have predict or predict_proba, which a {kind} lacks")
        if threshold is not None and not has_scores:
            raise UserError(f"a threshold needs predict_proba, which this {kind} lacks")
        self._features = [str(name) for name in getattr(model, "feature_names_in_", ())]
        self._takes_arrays = hasattr(model, "n_features_in_") and not self._features
        self._features = self._features or schema.read_by_model
        if not self._features:
            raise UserError(
                "the model does not name its columns; declare them in the job, in order"
            )
        if schema.label in self._features:
            raise UserError(f"the model reads {schema.label!r}, which is the label")
        self._to_classes = self._class_matrix()
        scored = schema.classes[-schema.outputs :] if has_scores else ()
        predicts = hasattr(model, "predict") and threshold is None
        outputs = {
            "predictions": f"{kind}.predict" if predicts else None,
            "scores": [f"{kind}.predict_proba: {value}" for value in scored],
            "threshold": threshold,
        }
        self._outputs = ExternalOutputs.checked(outputs, "the options")
        self.validated = ValidatedModel(external=self._outputs, kind=kind)

    def read(self, source: Source, schema: Schema, embedder: OwnerEmbedder) -> ParsedTable:
        """Read and check a table, and add the model's outputs to it.

        A row on which the model fails gets no outputs, and so is left out.

        Args:
            source: A path, a table or a site's table.
            schema: The schema that the sites use, whose `external` names the added columns.
            embedder: What embeds text and images.

        Returns:
            The parsed table.

        Raises:
            UserError: If the table cannot be read, or the model fails on many of its rows.
        """
        own = [name for name in schema.names if name not in self._outputs.columns]
        parsed = read_source(source, schema, list(dict.fromkeys(own + self._features)), embedder)
        outputs, failures, count = [], list[Exception](), len(parsed.table)
        for row in self._rows(parsed, is_typed=isinstance(source, pd.DataFrame)):
            try:
                outputs.append(self._outputs_for(row.to_numpy() if self._takes_arrays else row))
            except Exception as error:
                outputs.append([None] * len(self._outputs.columns))
                failures.append(error)
                if len(failures) == len(outputs) >= _ROWS_BEFORE_GIVING_UP:
                    count = len(outputs)
                    break
        if failures:
            text = f"{source_name(source)}: the model failed on {len(failures):,} of {count:,} rows"
            if len(failures) > MANY * count:
                raise UserError(f"{text}, first with {failures[0]!r}") from failures[0]
            warn_of_data(f"{text}, first with {failures[0]!r}")
        added = pd.DataFrame(outputs, parsed.table.index, self._outputs.columns, object)
        table = parsed.table[own].assign(
            **{name: added[name].array for name in self._outputs.columns}
        )
        parsed = replace(parsed, table=table)
        report_findings(check_outputs(parsed), source_name(source), "in the job")
        return parsed

    def _outputs_for(self, row: Any) -> list[object]:
        """Return one record's scores and prediction, in the order of the added columns."""
        outputs: list[object] = []
        if self._outputs.scores:
            scores = np.asarray(self._model.predict_proba(row), np.float64)[0] @ self._to_classes
            scores[(scores > 1) & (scores < 1 + _ROUNDING)] = 1.0
            outputs += scores[-self._schema.outputs :].tolist()
        if self._outputs.predictions:
            outputs.append(np.asarray(self._model.predict(row), object).item())
        return outputs

    def _class_matrix(self) -> Floats:
        """Return the matrix that turns the model's probabilities into the job's classes'."""
        classes = self._schema.classes
        own = pd.Series(list(getattr(self._model, "classes_", classes)), dtype=object)
        indices = encoding.predicted_classes(own, self._schema.model_copy(update={"decimal": "."}))
        if (indices == len(classes)).any():
            raise UserError(
                f"the model's classes are {listing(map(str, own))}, but the job's are "
                f"{listing(map(str, classes))}; {spelling_advice(self._schema)}"
            )
        matrix: Floats = np.eye(len(classes))[indices]
        return matrix

    def _rows(self, parsed: ParsedTable, is_typed: bool) -> Iterator[pd.DataFrame]:
        """Yield a data frame of each row's features.

        A file's cells are converted one by one, since a type that was inferred from a whole column
        would let one odd cell change all the others. A data frame's cells keep their types. But a
        row's index and a `Categorical`'s list of categories depend on other rows, and are dropped.
        """
        table = parsed.table[self._features]
        if is_typed:
            # An Arrow dictionary's cells have that type too.
            coded = [name for name in table if table[name].dtype.type is pd.CategoricalDtype.type]
            table = table.astype(dict.fromkeys(coded, object))
            yield from (table.iloc[[index]].reset_index(drop=True) for index in range(len(table)))
            return
        is_text = {name: self._is_text(name) for name in self._features}
        columns = {
            name: parse_cells(
                table[name],
                _text if is_text[name] else _number_or_text,
                parsed.schema.number_format,
            )
            for name in self._features
        }
        for index in range(len(table)):
            yield pd.DataFrame(
                {
                    name: pd.Series([cells[index]], dtype=object if is_text[name] else None)
                    for name, cells in columns.items()
                }
            )

    def _is_text(self, name: str) -> bool:
        """Return whether the job declares a column with categories that are texts."""
        categories = self._schema.columns[name].categories if name in self._schema.columns else ()
        is_listed = bool(categories) and not isinstance(categories, Bands)
        return is_listed and all(isinstance(value, str) for value in categories)


def _text(text: str, number_format: NumberFormat = PLAIN) -> object:
    """Return a cell's text, or NaN if it is missing."""
    return math.nan if parsing.is_missing(text) else text.strip()


def _number_or_text(text: str, number_format: NumberFormat) -> object:
    """Return a cell's number if it holds one, and otherwise its text or NaN."""
    number = parsing.number(text, number_format)
    return _text(text) if math.isnan(number) else number
