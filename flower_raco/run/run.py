"""A finished training: use its model, read its report, save it and open it again."""

import json
from collections.abc import Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from rich.console import Group
from safetensors import SafetensorError

from flower_raco import upgrade
from flower_raco.assessment.calibration import calibrated_probabilities, scores_of
from flower_raco.assessment.results import Assessment, Json
from flower_raco.core.base.arrays import Arrays, Floats, unpack
from flower_raco.core.base.errors import UserError, warn_of_data
from flower_raco.core.base.settings import FORMAT_VERSION, read_toml
from flower_raco.core.gradients import loss
from flower_raco.core.models.choice import MakeModel
from flower_raco.core.models.linear import Linear
from flower_raco.core.models.model import Model
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.spec.strata import START
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.embedding import PredictionEmbedder
from flower_raco.inspection.reading import sources_in
from flower_raco.job.job import Job, as_job
from flower_raco.report import html, text
from flower_raco.report.blanks import excess_blanks
from flower_raco.report.build import model_file
from flower_raco.report.effects import effects_table
from flower_raco.report.plots import FrontierPlot, TrainingCurves
from flower_raco.report.report import Report
from flower_raco.run.folder import JOB, REPORT, START_MODEL, RunFolder
from flower_raco.run.scoring import labelled, measure
from flower_raco.run.stored import is_abandoned, read_abandoned, report_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn


_CHUNK_ROWS = 100_000


class Run:
    """A finished training: its model, report and history.

    `report` is report.json and `history` is history.csv. Both hold only released values.
    """

    def __init__(
        self, job: Job, parameters: Floats | Arrays, report: Json, history: pd.DataFrame
    ) -> None:
        self.job, self.report, self.history = job, report, history
        self.points: dict[str, Run] = {}
        """A frontier's runs, by their bound."""
        self._name: str | None = None
        """The name of the folder that the run was read from."""
        self._earlier: Arrays | None = None
        """The state of the model that the training started from, if a constraint needs that."""
        self._job_file: tuple[Job, bytes] | None = None
        """The job that was read from a folder, with the bytes that the report's digest is of."""
        self._state = (
            parameters if isinstance(parameters, dict) else Linear(job.data).state(parameters)
        )

    @cached_property
    def parameters(self) -> Floats:
        """A linear model's weights and then its bias, or all that a network trained, in a row."""
        return self._model.adopt(self._state, "model.safetensors")

    @property
    def state(self) -> Arrays:
        """The state dict that model.safetensors holds."""
        return self._model.state(self.parameters) if "parameters" in vars(self) else self._state

    @property
    def _typed(self) -> Report:
        """`report` as a typed `Report`, with any change that a user has made to it."""
        return Report.model_validate(self.report)

    @cached_property
    def _model(self) -> Model:
        """The job's model. It is built on first use, so that reading a report runs no factory."""
        return self.job.model.build(self.job.data, "auto")

    def module(self) -> "nn.Module":
        """The model as a plain torch module. A table's rows reach it through `encode`."""
        return self._model.module(self.parameters)

    def encode(self, data: Source, *, images: Folder = None) -> NDArray[np.float32]:
        """A table's features, as `module()` takes them."""
        schema = self.job.data
        if schema.input:
            raise UserError("the model takes data.input as it is, with pixels divided by 255")
        rows = read_checked(data, schema, schema.read_by_model, PredictionEmbedder(images)).inputs()
        return np.ascontiguousarray(np.asarray(rows, np.float32)[:, :-1])

    def _logits(self, inputs: Encoded) -> Floats:
        return self._model.logits(self.parameters, inputs)

    def risk(self, data: Source, *, images: Folder = None) -> "pd.Series[float] | pd.DataFrame":
        """Each row's probability of the second class, as a series named `risk`.

        With more classes it is a table, with a column `risk_CLASS` for each. Unlike `predict`, it
        refuses a run that has no calibration.

        Args:
            data: Rows with the model's features.
            images: The folder that a column of images' paths starts from.
        """
        table = self.predict(data, risk=True, images=images).filter(regex="^risk")
        return table.get("risk", table)

    def predict(
        self, data: Source, *, risk: bool = False, scores: bool = False, images: Folder = None
    ) -> pd.DataFrame:
        """Each row's `prediction`, and each class's calibrated chance as `probability_CLASS`.

        The verdicts are about `prediction`, which under constraints need not be the likeliest
        class. A run without a calibration gives its scores as the probabilities. A `DataWarning`
        names each column that is blank far more often than it was in training.

        Args:
            data: Rows with the model's features.
            risk: Add the columns of `Run.risk`.
            scores: Add `score_CLASS`, the model's raw softmax or sigmoid, which constraints shift.
                The prediction is the class with the highest score.
            images: The folder that a column of images' paths starts from.
        """
        schema, calibration = self.job.data, self._typed.calibration
        if schema.range and (risk or scores):
            raise UserError("a regression has no classes, and so no risks or scores")
        if risk and not calibration:
            if self.job.strategy.name == "qop":
                raise UserError("this run has no calibration, since qop made no check of its model")
            raise UserError("this run has no calibration; train it again to get calibrated risks")
        parsed = read_checked(data, schema, schema.read_by_model, PredictionEmbedder(images))
        for excess in dict.fromkeys(excess_blanks(parsed, self._typed.blanks)):
            warn_of_data(f"{source_name(data)}: {excess}")
        table = parsed.table
        chunks = (slice(at, at + _CHUNK_ROWS) for at in range(0, len(table) or 1, _CHUNK_ROWS))
        logits = np.hstack([self._logits(parsed.inputs(chunk)) for chunk in chunks])
        if schema.range:
            return pd.DataFrame({"prediction": logits[0].clip(*schema.range)}, index=table.index)

        def by_class(prefix: str, values: Floats) -> dict[str, Floats]:
            return {f"{prefix}_{c}": each for c, each in zip(schema.classes, values, strict=True)}

        raw = loss.probabilities(logits)
        chances = calibrated_probabilities(calibration, scores_of(logits)) if calibration else raw
        columns = by_class("probability", chances)
        if risk:
            columns |= by_class("risk", chances) if schema.outputs > 1 else {"risk": chances[1]}
        if scores:
            columns |= by_class("score", raw)
        classes = pd.Series(schema.classes, dtype=object)
        classes = classes.infer_objects() if classes.map(type).nunique() == 1 else classes
        predictions = classes.array.take(loss.predictions(logits))
        return pd.DataFrame({"prediction": predictions, **columns}, index=table.index)

    def evaluate(self, data: Source | Sequence[Source], *, images: Folder = None) -> Json:
        """Exact figures on labelled data, with sampling intervals. They are not private.

        For constraints by site, give one table for each site, in the report's order.
        """
        tables = [labelled(source, self.job, images) for source in sources_in(data)]
        found = self._measure(tables).as_json()
        return {"format_version": FORMAT_VERSION, "private": False, "note": text.OUTSIDE, **found}

    def _measure(self, tables: Sequence[Records]) -> Assessment:
        if self._earlier:
            earlier = partial(
                self._model.predictions, self._model.adopt(self._earlier, START_MODEL)
            )
            tables = [each.with_codes(START, earlier(each.inputs)) for each in tables]
        job, report = self.job, self._typed
        if job.needs_start and not self._earlier:  # A checkpoint does not hold the start's model.
            job = job.replace(constraints=[c for c in job.constraints if START not in c.columns])
        return measure(job, tuple(report.site_names), report.calibration, self._logits, tables)

    def effects(self) -> pd.DataFrame:
        """What each column adds to the model's logit, in rows of `column`, `value` and `effect`.

        A number has rows across its range, with no effect at the middle. Categories have a mean
        effect of 0. The value None stands for empty, unreadable and undeclared cells; a number
        without an indicator has no such row. With more than two classes, `class` says whose logit
        it is. For a regression, the effects add to the prediction.
        """
        return effects_table(self.job.model.family, self.job.data, lambda: self.parameters)

    def plot(self) -> "Figure":
        """Draw accuracy, and each constraint's figure and multiplier, by round; or a frontier."""
        from matplotlib import pyplot

        if "accuracy" not in self.history:
            raise UserError(
                "this run was made without steps, as qop is, so it has no curves to draw"
            )
        kind = FrontierPlot if self.points else TrainingCurves
        kind(self._typed, self.history).draw(figure := pyplot.figure())
        if "inline" in pyplot.get_backend():
            pyplot.close(figure)  # A notebook would show it twice: once drawn and once returned.
        return figure

    def files(self) -> dict[str, bytes | str]:
        loaded_job, job_file = self._job_file or (None, b"")
        return {
            **({START_MODEL: model_file(self._earlier)} if self._earlier else {}),
            "model.safetensors": model_file(self.state),
            JOB: job_file if self.job is loaded_job else self.job.to_toml(),
            "history.csv": self.history.to_csv(index=False, lineterminator="\n"),
            "report.html": html.page(self.job, self._typed, self.history, lambda: self.parameters),
            REPORT: json.dumps(self.report, indent=2, allow_nan=False) + "\n",
        }

    def save(self, out: str | PathLike[str] | RunFolder) -> None:
        """Write the run's folder. One that holds a run already is refused."""
        with RunFolder.claimed(out) as folder:
            for label, point in self.points.items():
                RunFolder(folder.path / "points" / label).finish(point.files())
            folder.finish(self.files() | (html.frontier_files(self._typed) if self.points else {}))

    @staticmethod
    def load(path: str | PathLike[str], model: MakeModel | None = None) -> "Run":
        """Open the folder of a finished run, or of a stopped one that is too old to resume.

        Args:
            path: The run's folder.
            model: A model that came from Python, which the run needs again before it can predict.
        """
        folder = Path(path)
        if is_abandoned(folder):
            return _AbandonedRun(folder, model)
        report = report_in(folder)
        try:
            file = folder / REPORT
            text.trials(typed := Report.model_validate(report))
            job_file = (file := folder / JOB).read_bytes()
            job = as_job(Job.checked(upgrade.job(read_toml(file)), file), model)
            if typed.calibration and len(typed.calibration.classes) != job.data.outputs:
                raise ValueError("its calibration is not of the job's classes")
            history = pd.read_csv(file := folder / "history.csv")
            state = unpack((file := folder / "model.safetensors").read_bytes())
            file = folder / START_MODEL
            earlier = unpack(file.read_bytes()) if job.needs_start and not typed.stopped else None
        except UserError:
            raise
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {error!r}") from None
        if job.model.family.has_coefficients:
            Linear(job.data).adopt(state, folder / "model.safetensors")
        run = Run(job, state, report, history)
        run._name, run._earlier, run._job_file = folder.resolve().name, earlier, (job, job_file)
        if "frontier" in report:
            points = (file.parent for file in sorted(folder.glob(f"points/*/{REPORT}")))
            run.points = {point.name: Run.load(point, model) for point in points}
        return run

    def __repr__(self) -> str:
        return text.as_string(self)

    def __rich__(self) -> Group:
        return Group(*text.summary(self._typed))

    def _repr_html_(self) -> str:
        return html.notebook_summary(self._typed)


class _AbandonedRun(Run):
    """A stopped training that cannot be resumed: its model so far and its cost, and no verdicts."""

    def __init__(self, folder: Path, model: MakeModel | None) -> None:
        found = read_abandoned(folder)
        super().__init__(as_job(found.job, model), {}, found.report.as_json(), found.history)
        self._name, self._signature = folder.resolve().name, found.signature
        self.parameters = found.parameters

    @cached_property
    def _model(self) -> Model:
        """The job's model. A checkpoint lacks frozen weights, so they must be the model's own."""
        model = self.job.model.build(self.job.data, "auto")
        if model.signature != self._signature:
            raise UserError("the model's layers or frozen weights are not those that were trained")
        return model
