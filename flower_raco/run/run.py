"""`Run`, a trained model with its report: predict with it, evaluate it, save it and load it."""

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
from flower_raco.core.gradients import decisions, loss
from flower_raco.core.models.choice import MakeModel
from flower_raco.core.models.families import linear_model
from flower_raco.core.models.model import Model
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.spec.strata import START
from flower_raco.inspection.embedding import PredictionEmbedder
from flower_raco.inspection.reading import sources_in
from flower_raco.inspection.sources import read_source
from flower_raco.job.job import Job, as_job, require_pinned_encoders
from flower_raco.report import html, text
from flower_raco.report.blanks import excess_blanks
from flower_raco.report.build import model_file
from flower_raco.report.effects import effects_table
from flower_raco.report.pair_effects import pair_effects, with_pair_rows
from flower_raco.report.plots import FrontierPlot, TrainingCurves
from flower_raco.report.report import Report
from flower_raco.run.folder import JOB, PURE, REPORT, START_MODEL, RunFolder
from flower_raco.run.reasons import reasons_for, require_reasons
from flower_raco.run.scoring import measure, read_labelled
from flower_raco.run.stored import is_abandoned, read_abandoned, read_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn


_CHUNK_ROWS = 100_000
"""The number of rows that `predict` encodes at a time, which limits its memory."""


class Run:
    """A trained model, with its report and its training history.

    `fit` and the Flower strategies return a run, and `Run.load` opens a saved one, so you rarely
    need the constructor. Printing a run shows a summary of its report. The report and the history
    hold only the noisy values that the sites released, and what was computed from them.

    Args:
        job: The job that was trained.
        parameters: The model's state dict, or a linear model's weights and bias as one array.
        report: The content of report.json.
        history: The content of history.csv.

    Attributes:
        job: The job that was trained.
        report: A dict with the privacy guarantee, the privately measured metrics, and each
            constraint's verdict (met, missed or undecided).
        history: A data frame with one row for each training step.
        points: After a sweep of a constraint's bound (`frontier`), the run for each bound, by the
            bound's label. Otherwise it is empty.
        pure: If the job has `delta = 0`, the run that may be published with that guarantee: the
            same model and verdicts, without any figures. Otherwise it is None.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from flower_raco import Run, fit, load_adult
        >>> training, test = load_adult()
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> run = fit(job, training, seed=0)  # Leave out the seed for a private run.
        >>> list(run.predict(test).columns)
        ['prediction', 'probability_<=50K', 'probability_>50K']
        >>> round(run.evaluate(test)["accuracy"]["estimate"], 1)
        0.8
        >>> with TemporaryDirectory() as folder:
        ...     run.save(folder)
        ...     Run.load(folder).report["epsilon"]
        1.0
    """

    def __init__(
        self, job: Job, parameters: Floats | Arrays, report: Json, history: pd.DataFrame
    ) -> None:
        self.job, self.report, self.history = job, report, history
        self.points: dict[str, Run] = {}
        self.pure: Run | None = None
        self._name: str | None = None
        """The name of the folder that the run was read from."""
        self._earlier: Arrays | None = None
        """The state dict of the warm start's model, if a churn constraint needs it."""
        self._job_file: tuple[Job, bytes] | None = None
        """The job as loaded from a folder, and its file's bytes, whose hash is in the report."""
        self._state = (
            parameters if isinstance(parameters, dict) else linear_model(job.data).state(parameters)
        )

    @cached_property
    def parameters(self) -> Floats:
        """The trained parameters, as one array.

        A linear model has a row for each logit, with the weights and then the bias. A network has
        all its trained parameters, flattened. A `pairs` model has its flattened weights, and then
        the numbers that define its interactions.
        """
        return self._model.adopt(self._state, "model.safetensors")

    @property
    def state(self) -> Arrays:
        """The model's state dict, as model.safetensors holds it."""
        return self._model.state(self.parameters) if "parameters" in vars(self) else self._state

    @property
    def typed_report(self) -> Report:
        """`report` as a typed `Report`, with any change that a user has made to it."""
        return Report.model_validate(self.report)

    @cached_property
    def _model(self) -> Model:
        """The job's model, built on first use so that reading a report calls no `model.factory`."""
        return self.job.model.build(self.job.data, "auto")

    def module(self) -> "nn.Module":
        """Return the model as a plain torch module. Use `encode` to make its input from a table."""
        return self._model.module(self.parameters)

    def encode(self, data: Source, *, images: Folder = None) -> NDArray[np.float32]:
        """Encode a table as the input of `module()`.

        Args:
            data: A data frame or a file with the model's feature columns.
            images: The folder that image paths are relative to.

        Returns:
            An array of shape (rows, features).

        Raises:
            UserError: If the table lacks a column, or the job has `data.input` in place of columns.
        """
        schema = self.job.data
        if schema.input:
            raise UserError(
                "a model with data.input needs no encoding; pass the arrays to module() as they "
                "are, with pixels divided by 255"
            )
        rows = read_source(data, schema, schema.read_by_model, PredictionEmbedder(images)).inputs()
        if schema.interactions:
            rows = linear_model(schema).features(self.parameters, rows)
        return np.ascontiguousarray(np.asarray(rows, np.float32)[:, :-1])

    def _logits(self, inputs: Encoded) -> Floats:
        """Return the model's logits, with a column for each record."""
        return self._model.logits(self.parameters, inputs)

    def risk(self, data: Source, *, images: Folder = None) -> "pd.Series[float] | pd.DataFrame":
        """Predict calibrated probabilities. Unlike `predict`, this never falls back on raw scores.

        Args:
            data: A data frame or a file with the model's feature columns.
            images: The folder that image paths are relative to.

        Returns:
            With two classes, the probability of the second, as a series named `risk`. With more,
            a data frame with a column `risk_CLASS` for each class.

        Raises:
            UserError: If the run is a regression, or its report has no calibration (the map from
                scores to probabilities).
        """
        table = self.predict(data, risk=True, images=images).filter(regex="^risk")
        return table.get("risk", table)

    def predict(
        self,
        data: Source,
        *,
        risk: bool = False,
        scores: bool = False,
        reasons: int = 0,
        images: Folder = None,
    ) -> pd.DataFrame:
        """Predict each row's class and the classes' probabilities, or a regression's value.

        The constraints apply to the column `prediction`, which under constraints or costs need not
        be the most probable class. A run without a calibration gives its raw scores in their place.
        A `DataWarning` names each column that is blank far more often than it was in training.

        Args:
            data: A data frame or a file with the model's feature columns.
            risk: Also return the columns of `Run.risk`.
            scores: Also return `score_CLASS`, the model's raw softmax or sigmoid, which constraints
                shift. The prediction is the class with the highest score, or under costs for more
                than two classes, the class whose cost is least by these scores.
            reasons: Also return `reason_1` to `reason_N`: the columns that raise the row's score
                most above that of the mean training row, or None once no other column raises it.
                The score is the second class's, or with more classes the predicted class's.
            images: The folder that image paths are relative to.

        Returns:
            A data frame with the column `prediction` and, for a classifier, each class's calibrated
            probability as `probability_CLASS`.

        Raises:
            UserError: If the table lacks a column, if `risk` or `scores` is asked of a regression,
                if `risk` is asked of a run without a calibration, or if `reasons` are asked of a
                network or of a run that does not hold its mean row.
        """
        schema, calibration = self.job.data, self.typed_report.calibration
        if schema.range and (risk or scores):
            raise UserError("a regression has no classes, and so no risks or scores")
        if (risk or reasons) and self.typed_report.is_pure:
            raise UserError("a pure folder has no calibration or mean row, so no risks or reasons")
        if risk and not calibration:
            if self.job.strategy.name == "qop":
                raise UserError("this run has no calibration, since qop did not evaluate it")
            raise UserError("this run has no calibration; train it again to get calibrated risks")
        require_reasons(reasons, self.job, self.typed_report)
        parsed = read_source(data, schema, schema.read_by_model, PredictionEmbedder(images))
        for excess in dict.fromkeys(excess_blanks(parsed, self.typed_report.blanks)):
            warn_of_data(f"{source_name(data)}: {excess}")
        table = parsed.table
        chunks = [slice(at, at + _CHUNK_ROWS) for at in range(0, len(table) or 1, _CHUNK_ROWS)]
        logits = np.hstack([self._logits(parsed.inputs(chunk)) for chunk in chunks])
        explained = {}
        if reasons:
            found = [self._reasons(parsed.inputs(at), logits[:, at], reasons) for at in chunks]
            explained = {f"reason_{n}": each for n, each in enumerate(np.vstack(found).T, 1)}
        if schema.range:
            values = logits[0].clip(*schema.range)
            return pd.DataFrame({"prediction": values, **explained}, index=table.index)

        def by_class(prefix: str, values: Floats) -> dict[str, Floats]:
            return {f"{prefix}_{c}": each for c, each in zip(schema.classes, values, strict=True)}

        raw = loss.probabilities(logits)
        probabilities = (
            calibrated_probabilities(calibration, scores_of(logits)) if calibration else raw
        )
        columns = by_class("probability", probabilities)
        if risk:
            columns |= (
                by_class("risk", probabilities)
                if schema.outputs > 1
                else {"risk": probabilities[1]}
            )
        if scores:
            columns |= by_class("score", raw)
        classes = pd.Series(schema.classes, dtype=object)
        classes = classes.infer_objects() if classes.map(type).nunique() == 1 else classes
        predictions = classes.array.take(decisions.predictions(logits, schema.costs))
        return pd.DataFrame({"prediction": predictions, **columns, **explained}, index=table.index)

    def _reasons(self, inputs: Encoded, logits: Floats, count: int) -> NDArray[np.object_]:
        """Return `count` reasons for each of some encoded rows, whose logits are given."""
        schema = self.job.data
        predicted = decisions.predictions(logits, schema.costs)
        return reasons_for(schema, inputs, self.parameters, self.typed_report, predicted, count)

    def evaluate(self, data: Source | Sequence[Source], *, images: Folder = None) -> Json:
        """Measure the model exactly on labelled data. No noise is added, so this is not private.

        Args:
            data: A table with the features, the label and the constraints' group columns. For a
                constraint by site, give one table for each site, in the report's order.
            images: The folder that image paths are relative to.

        Returns:
            A dict of metrics with their sampling intervals, under the same keys as in `report`,
            such as "accuracy" and "constraints".

        Raises:
            UserError: If a table lacks a column, or has no rows.
        """
        tables = [read_labelled(source, self.job, images) for source in sources_in(data)]
        metrics = self.measure_records(tables).as_json()
        return {"format_version": FORMAT_VERSION, "private": False, "note": text.OUTSIDE, **metrics}

    def measure_records(self, tables: Sequence[Records]) -> Assessment:
        """Return the model's exact metrics on records that are already encoded.

        Args:
            tables: The labelled records, as one table or as one for each site.
        """
        if self._earlier:
            earlier = self._model.adopt(self._earlier, START_MODEL)
            predict = partial(self._model.predictions, earlier, costs=self.job.data.costs)
            tables = [each.with_codes(START, predict(each.inputs)) for each in tables]
        job, report = self.job, self.typed_report
        if job.needs_start and not self._earlier:  # An abandoned run lacks the warm start's model.
            job = job.replace(constraints=[c for c in job.constraints if START not in c.columns])
        return measure(job, tuple(report.site_names), report.calibration, self._logits, tables)

    def effects(self) -> pd.DataFrame:
        """Tabulate what each column adds to the logit of a linear or an additive model.

        A numeric column has rows across its range, with an effect of 0 at the middle. A column's
        categories have a mean effect of 0. The value None stands for empty, unreadable and
        undeclared cells; a numeric column without an indicator has no such row. For a regression,
        the effects add to the prediction.

        Returns:
            A data frame of `column`, `value`, `effect`, `low` and `high`. The last two bound the
            range in which the privacy noise leaves the effect, and are NaN if the run has no
            estimate of it. With more than two classes, `class` says whose logit the effect is on.
            A `pairs` model has further rows for what two columns add together. They name the
            second column and its values in `with_column` and `with_value`.

        Raises:
            UserError: If the model is a network.
        """
        schema, noise = self.job.data, self.typed_report.effect_noise
        table = effects_table(self.job.model.family, schema, lambda: self.parameters, noise)
        return with_pair_rows(table, schema, pair_effects(schema, lambda: self.parameters, noise))

    def plot(self) -> "Figure":
        """Plot the accuracy, and each constraint's estimate and Lagrange multiplier, by round.

        After a sweep of a constraint's bound (`frontier`), plot the accuracy at each bound instead.

        Returns:
            A new matplotlib figure.

        Raises:
            UserError: If the run took no training steps, as with QOP.
        """
        from matplotlib import pyplot

        if "accuracy" not in self.history:
            raise UserError("this run took no training steps, as with qop, so it has no curves")
        kind = FrontierPlot if self.points else TrainingCurves
        figure = pyplot.figure()
        kind(self.typed_report, self.history).draw(figure)
        if "inline" in pyplot.get_backend():
            pyplot.close(figure)  # A notebook would show it twice: once drawn and once returned.
        return figure

    def files(self) -> dict[str, bytes | str]:
        """Return the content of the files that `save` writes for this model, by file name."""
        loaded_job, job_file = self._job_file or (None, b"")
        return {
            **({START_MODEL: model_file(self._earlier)} if self._earlier else {}),
            "model.safetensors": model_file(self.state),
            JOB: job_file if self.job is loaded_job else self.job.to_toml(),
            "history.csv": self.history.to_csv(index=False, lineterminator="\n"),
            "report.html": html.page(
                self.job, self.typed_report, self.history, lambda: self.parameters
            ),
            REPORT: json.dumps(self.report, indent=2, allow_nan=False) + "\n",
        }

    def save(self, out: str | PathLike[str] | RunFolder) -> None:
        """Write the run to a folder, which `Run.load` can open.

        Args:
            out: The folder, which is created if needed.

        Raises:
            UserError: If the folder is not writable, or already holds a run or any of its files.
        """
        with RunFolder.claimed(out) as folder:
            for label, point in self.points.items():
                RunFolder(folder.path / "points" / label).finish(point.files())
            if self.pure:
                RunFolder(folder.path / PURE).finish(self.pure.files())
            folder.finish(
                self.files() | (html.frontier_files(self.typed_report) if self.points else {})
            )

    @staticmethod
    def load(path: str | PathLike[str], model: MakeModel | None = None) -> "Run":
        """Open a finished run, or a stopped one whose checkpoint is too old to resume.

        Args:
            path: The run's folder.
            model: If the run was given a torch module from Python, that module or a function that
                returns it. The run needs it again before it can predict.

        Returns:
            The run. A stopped one has its model so far and its privacy cost, but no evaluation of
            its constraints.

        Raises:
            UserError: If the folder holds no such run, or a file is damaged.
        """
        folder = Path(path)
        if is_abandoned(folder):
            return _AbandonedRun(folder, model)
        report = read_report(folder)
        if "validated" in report:
            raise UserError(
                f"{folder} holds a validation, not a trained model; give the model's run"
            )
        try:  # `file` names the file that is being read, for the error message.
            file = folder / REPORT
            typed = Report.model_validate(report)
            text.trials(typed)  # This raises if a frontier's or a search's entries are damaged.
            file = folder / JOB
            job_file = file.read_bytes()
            tables = upgrade.job(read_toml(file))
            require_pinned_encoders(tables)
            job = as_job(Job.checked(tables, file), model)
            if typed.calibration and len(typed.calibration.classes) != job.data.outputs:
                raise ValueError("the report's calibration does not match the job's classes")
            if len(typed.feature_means) not in (0, job.data.width):
                raise ValueError("the report's feature_means do not match the job's columns")
            file = folder / "history.csv"
            history = pd.read_csv(file)
            file = folder / "model.safetensors"
            state = unpack(file.read_bytes())
            file = folder / START_MODEL
            earlier = unpack(file.read_bytes()) if job.needs_start and not typed.stopped else None
        except UserError:
            raise
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {error!r}") from None
        if job.model.family.has_coefficients:
            linear_model(job.data).adopt(state, folder / "model.safetensors")
        run = Run(job, state, report, history)
        run._name, run._earlier, run._job_file = folder.resolve().name, earlier, (job, job_file)
        if typed.pure and not typed.is_pure and (folder / PURE / REPORT).exists():
            run.pure = Run.load(folder / PURE)
        if "frontier" in report:
            points = (file.parent for file in sorted(folder.glob(f"points/*/{REPORT}")))
            run.points = {point.name: Run.load(point, model) for point in points}
        return run

    def __repr__(self) -> str:
        return text.as_string(self)

    def __rich__(self) -> Group:
        return Group(*text.summary(self.typed_report))

    def _repr_html_(self) -> str:
        return html.notebook_summary(self.typed_report)


class _AbandonedRun(Run):
    """A stopped run whose checkpoint is too old to resume.

    It has its model so far and its privacy cost, but was never evaluated.
    """

    def __init__(self, folder: Path, model: MakeModel | None) -> None:
        stored = read_abandoned(folder)
        super().__init__(as_job(stored.job, model), {}, stored.report.as_json(), stored.history)
        self._name, self._signature = folder.resolve().name, stored.signature
        self.parameters = stored.parameters

    @cached_property
    def _model(self) -> Model:
        """The job's model, checked to have the layers and frozen weights that the run trained with.

        A checkpoint does not store frozen weights, so they must be unchanged.
        """
        model = self.job.model.build(self.job.data, "auto")
        if model.signature != self._signature:
            raise UserError("the model's layers or frozen weights are not those that were trained")
        return model
