"""`validate`, which measures a fixed model privately on simulated sites in the calling process."""

from collections.abc import Sequence
from difflib import get_close_matches
from os import PathLike
from typing import Any

from flower_raco.analyses.validated_model import ValidatedModel
from flower_raco.analyses.validation import Validator
from flower_raco.api.fit import in_process
from flower_raco.api.fitted_model import FittedModel
from flower_raco.core.base.errors import UserError, warn_of_data
from flower_raco.core.records.cells import is_dataset
from flower_raco.core.records.reading import Source
from flower_raco.core.spec.parsing import title_key
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.reading import sources_in
from flower_raco.inspection.sources import read_whole_source
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.options import Options, Progress
from flower_raco.run.run import Run
from flower_raco.run.validation import Validation
from flower_raco.run.warm_start import RunSource
from flower_raco.simulation.site_tables import SiteTable, as_training_table
from flower_raco.simulation.tables import Reader, read_job_columns

_MISSPELT = 0.8
"""How similar a column's title must be to the label's name to be taken for a misspelling of it."""


def validate(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    run: RunSource | None = None,
    predictions: str | None = None,
    scores: str | Sequence[str] | None = None,
    threshold: float | None = None,
    model: Any = None,
    labels: bool | None = None,
    by_site: bool = False,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    images: str | PathLike[str] | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Validation:
    """Measure a fixed model against the job's constraints, at the cost of the job's epsilon.

    The model must not have been fitted on these records. Name it by `run`, by `predictions` or
    `scores` or both, or by `model`.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections. Its label,
            constraints, group columns and privacy settings are used.
        data: One table or site file, or a list with one for each site.
        run: A finished run of this package, or its folder. The report then also shows drift.
        predictions: The column that holds another model's predicted classes.
        scores: The column that holds that model's probability of the second of two classes. With
            more classes, a list with one column for each, in the job's order.
        threshold: The least score at which the second class is predicted. The default is 0.5.
        model: A fitted object with `predict` or `predict_proba`, such as a scikit-learn pipeline.
            It is called on each record alone. With `run`, it is instead the torch module that the
            run was given, as for `Run.load`.
        labels: Whether to read the label. By default it is read unless no table has that column.
            Without labels, only the constraints that need none are checked.
        by_site: Also report each site's own figures, which every party then sees.
        out: A folder for the checkpoint and the report.
        split: Split a single table over simulated sites, in one of the ways that `fit` takes.
        images: The folder that image paths are relative to. By default, each file's own folder.
        ledger: A file that tracks a lifetime privacy budget. The validation is charged to it, and
            is refused if it would exceed that budget.
        resume: Continue the stopped validation in `out`, at no extra privacy cost.
        seed: Makes the result repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The validation, whose `report` has the metrics, the verdicts and the guarantee.

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the run.

    Examples:
        >>> from flower_raco import load_adult, validate
        >>> rows = load_adult()[1]
        >>> rows["score"] = rows["education_num"] / 25  # A stand-in for a vendor's model.
        >>> columns = {"sex": {"categories": ["Female", "Male"]}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ...     "constraints": [{"kind": "demographic_parity", "by": "sex", "bound": 0.1}],
        ... }
        >>> report = validate(job, rows, scores="score", split=3, seed=0).report
        >>> report["constraints"][0]["verdict"], round(report["auc"]["estimate"], 1)
        ('met', 0.7)
    """
    loaded = as_job(job).with_figures_by_site(by_site)
    read: Reader = read_job_columns
    if run is None and isinstance(model, Run):
        run, model = model, None
    if model is None or run is not None:
        if model is not None:
            if isinstance(run, Run) or not callable(model):
                raise UserError(
                    "give either run or model; only a run's folder takes a torch module"
                )
            run = Run.load(run or "", model)
        validated = ValidatedModel.of(run, predictions, scores, threshold)
    elif predictions is not None or scores is not None:
        raise UserError("give either model, or the columns of its scores or predictions")
    else:
        fitted = FittedModel(model, loaded.data, threshold)
        validated, read = fitted.validated, fitted.read
    options = Options(split, images, ledger, resume, seed, device, out, progress)
    return validate_in_process(loaded, validated, data, options, labels, read)


def validate_in_process(
    job: Job,
    model: ValidatedModel,
    data: Source | Sequence[Source],
    options: Options,
    labels: bool | None = None,
    read: Reader = read_job_columns,
) -> Validation:
    """Carry out a validation on simulated sites in this process.

    Args:
        job: The job as the user wrote it.
        model: The model to measure.
        data: One table or site file, or a list with one for each site.
        options: How to run the job.
        labels: Whether to read the label, or None to read it unless no table has that column.
        read: Reads and checks one table.

    Returns:
        The finished validation.

    Raises:
        UserError: If the data or an option is invalid, or the ledger refuses the run.
    """
    first = Validator(job, model, labelled=labels is not False)
    try:
        return in_process(lambda _: first, first.job, data, options, read)
    except UserError as error:
        # A table without the label fails as it is read, before any budget is spent. Looking for
        # the column only now saves reading every other table twice.
        may_retry = labels is None and not first.has_begun
        if not (may_retry and _all_lack_label(data, model.asked(job, False).data)):
            raise
        try:
            unlabelled = Validator(job, model, labelled=False)
        except UserError as reason:
            raise UserError(f"{error}; {reason}") from None
    warn_of_data(f"there is no column {job.data.label!r}, so only what needs no labels is measured")
    return in_process(lambda _: unlabelled, unlabelled.job, data, options, read)


def _all_lack_label(data: Source | Sequence[Source], unlabelled: Schema) -> bool:
    """Return whether no table has the label's column, or one that may be a misspelling of it."""
    tables = [as_training_table(source) for source in sources_in(data)]
    used = set(map(title_key, unlabelled.names))
    for table in tables:
        loaded, label = table, unlabelled.label
        if isinstance(table, SiteTable):
            loaded, label = table.loaded, table.site.own_name(label)
        if is_dataset(loaded):  # Its items have no titles to look at.
            return False
        titles = {title_key(str(title)) for title in read_whole_source(table, unlabelled)[0]} - used
        if get_close_matches(title_key(label), titles, 1, _MISSPELT):
            return False
    return bool(tables)
