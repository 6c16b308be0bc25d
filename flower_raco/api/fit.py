"""`fit`, `frontier` and `tune`, which train on simulated sites in the calling process.

They use the same strategy and the same ClientApp as a run on real sites.

The one exception is the published variant of QOP (quadratic objective perturbation). Its solver
reads the records directly, so `fit` runs it on a single table, without sites.
"""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import pandas as pd
from flwr.app import Context

from flower_raco.analyses.result import RunResult
from flower_raco.analyses.series import SeriesStrategy
from flower_raco.analyses.strategy import strategy_for
from flower_raco.analyses.trials import frontier_trials, search_trials
from flower_raco.assessment.rates import without_rates
from flower_raco.coordinator.coordinator import Coordinator, Found
from flower_raco.coordinator.waiting import SiteError, Waiting
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.choice import MakeModel
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.reading import Source
from flower_raco.core.records.records import Records
from flower_raco.core.site.client_app import site_app
from flower_raco.core.site.site import Site
from flower_raco.inspection.checks import MAX_KEPT
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.reading import sources_in
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.options import OnRound, Options, Progress
from flower_raco.report.build import provenance
from flower_raco.report.guarantee import conditional_guarantee
from flower_raco.report.report import Report
from flower_raco.run.anchor import anchor_fields, anchor_of
from flower_raco.run.folder import RunFolder
from flower_raco.run.run import Run
from flower_raco.run.warm_start import RunSource
from flower_raco.shortage import advising_on_shortage
from flower_raco.simulation.sites import SharedLedger, Simulator
from flower_raco.simulation.tables import OwnerTables, Reader, read_job_columns
from flower_raco.strategies.qop.published import ConditionalPlan, released_parameters
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.transport.in_process import InProcessGrid


def fit(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    model: MakeModel | None = None,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    held_out: Source | Sequence[Source] = (),
    by_site: bool = False,
    images: str | PathLike[str] | None = None,
    start: RunSource | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
    on_round: OnRound | None = None,
) -> RunResult:
    """Train a private model, at the cost of the job's epsilon. Each table is one simulated site.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        data: One table for centralised training, or a list with one table for each site. A table
            is a data frame, the path of a file or a PyTorch data set. The path of a site file
            (site.toml) stands for that site's table, under its own column names and spellings. The
            site's ledger, keys and approvals are not used.
        model: A torch module, or a function that returns one, in place of the job's `[model]`.
            The module is copied, and never changed.
        out: A folder for the checkpoint and the finished run.
        split: Split a single table over simulated sites. A number splits it at random. A column's
            name makes a site of each of its values. "5,skew=COLUMN,alpha=0.5" makes five sites with
            a Dirichlet skew on the label or on a column with categories.
        held_out: Test tables on which the model is also evaluated privately, one for each table
            of `data`. A site file stands for its `held_out` table.
        by_site: Also report each site's own accuracy, AUC and constraint figures, which every party
            then sees. That takes a part of the budget.
        images: The folder that image paths are relative to. By default, each file's own folder.
        start: An earlier run, or its folder. Training starts from that run's weights and the
            Lagrange multipliers of its constraints.
        ledger: A file that tracks a lifetime privacy budget. The run is charged to it, and is
            refused if it would exceed that budget.
        resume: Continue the stopped run in `out`, at no extra privacy cost.
        seed: Makes the run repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.
        on_round: A function that is called as `on_round(round_number, metrics)`, with the released
            estimates of each training step, and then with those of the private evaluation.

    Returns:
        The trained model, with its report and history. It is a `Run`, and also Flower's `Result`.

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the run.

    Examples:
        >>> from flower_raco import fit, load_adult
        >>> training, test = load_adult()
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> run = fit(job, training, split=3, seed=0)  # Leave out the seed for a private run.
        >>> run.report["epsilon"], run.report["sites"]
        (1.0, 3)
        >>> round(run.evaluate(test)["accuracy"]["estimate"], 2)
        0.79
    """
    options = Options(split, images, ledger, resume, seed, device, out, progress, held_out, start)
    loaded = as_job(job, model).with_figures_by_site(by_site)
    return in_process(strategy_for, loaded, data, replace(options, on_round=on_round))


def frontier(
    job: JobSource,
    data: Source | Sequence[Source],
    bounds: Sequence[float] = (),
    *,
    constraint: int = 1,
    model: MakeModel | None = None,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    held_out: Source | Sequence[Source] = (),
    images: str | PathLike[str] | None = None,
    start: RunSource | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Run:
    """Train a model for each of several values of a constraint's bound, to see the accuracy cost.

    The first model is trained without the constraint, and the others from the loosest bound to
    the tightest. All the models together cost the job's epsilon.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        data: One table or site file, or a list with one for each site.
        bounds: The bounds to train at. By default, up to four around the job's own bound.
        constraint: Which of the job's constraints to vary, counting from 1.
        model: A torch module, or a function that returns one, in place of the job's `[model]`.
        out: A folder for the checkpoint, the finished runs and their plot.
        split: Split a single table over simulated sites, in one of the ways that `fit` takes.
        held_out: Must be empty. Only `fit` can evaluate on separate test tables.
        images: The folder that image paths are relative to. By default, each file's own folder.
        start: Must be None. Only `fit` can start from an earlier run.
        ledger: A file that tracks a lifetime privacy budget. The run is charged to it, and is
            refused if it would exceed that budget.
        resume: Continue the stopped run in `out`, at no extra privacy cost.
        seed: Makes the run repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The run whose bound is nearest to the bound in the job. Its `points` maps each bound to that
        bound's run, and its report has all the runs' metrics under "frontier".

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the run.

    Examples:
        >>> from flower_raco import frontier, load_adult
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ...     "constraints": [{"kind": "false_negative_rate", "bound": 0.2}],
        ... }
        >>> run = frontier(job, load_adult()[0], [0.4, 0.2], seed=0)
        >>> list(run.points)
        ['none', '0.4', '0.2']
    """

    def strategy_of(job: Job) -> SeriesStrategy:
        return SeriesStrategy(frontier_trials(job, bounds, constraint))

    options = Options(split, images, ledger, resume, seed, device, out, progress, held_out, start)
    return in_process(strategy_of, as_job(job, model), data, options)


def tune(
    job: JobSource,
    data: Source | Sequence[Source],
    choices: Mapping[str, Sequence[Any]],
    *,
    score: str | None = None,
    model: MakeModel | None = None,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    held_out: Source | Sequence[Source] = (),
    images: str | PathLike[str] | None = None,
    start: RunSource | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Run:
    """Train with every combination of `choices`, and keep the best model by a noisy score.

    All the trials together cost the job's epsilon.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        data: One table or site file, or a list with one for each site.
        choices: The values to try for keys of `[strategy]`, such as
            `{"strategy.learning_rate": [1, 3, 10]}`.
        score: The metric that picks the best of the trials that miss the fewest constraints:
            "accuracy", "mean-class" (the classes' mean recall) or "worst-class" (the lowest recall
            of any class), or the lowest "cost". The default is "cost" if the job has costs, and
            otherwise "accuracy".
        model: A torch module, or a function that returns one, in place of the job's `[model]`.
        out: A folder for the checkpoint and the best run.
        split: Split a single table over simulated sites, in one of the ways that `fit` takes.
        held_out: Must be empty. Only `fit` can evaluate on separate test tables.
        images: The folder that image paths are relative to. By default, each file's own folder.
        start: Must be None. Only `fit` can start from an earlier run.
        ledger: A file that tracks a lifetime privacy budget. The run is charged to it, and is
            refused if it would exceed that budget.
        resume: Continue the stopped run in `out`, at no extra privacy cost.
        seed: Makes the run repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The best run. Its report lists all the trials under "search".

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the run.

    Examples:
        >>> from flower_raco import load_adult, tune
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> run = tune(job, load_adult()[0], {"strategy.learning_rate": [1, 3]}, seed=0)
        >>> [trial["label"] for trial in run.report["search"]["trials"]]
        ['learning_rate=1', 'learning_rate=3']
    """

    def strategy_of(job: Job) -> SeriesStrategy:
        return SeriesStrategy(search_trials(job, choices, score))

    options = Options(split, images, ledger, resume, seed, device, out, progress, held_out, start)
    return in_process(strategy_of, as_job(job, model), data, options)


@advising_on_shortage()
def in_process(
    coordinator_of: Callable[[Job], Coordinator[Found]],
    job: Job,
    data: Source | Sequence[Source],
    options: Options,
    read: Reader = read_job_columns,
) -> Found:
    """Carry out a training run, a validation or a query on simulated sites in this process.

    Args:
        coordinator_of: Makes the coordinator, the object that drives the rounds. It is given the
            job, with `federation.held_out` set if there are held-out tables.
        job: The job to run.
        data: One table or site file, or a list with one for each site.
        options: How to run the job.
        read: Reads and checks one table.

    Returns:
        The coordinator's result: a trained run, a validation, or the answer to a query.

    Raises:
        UserError: If the data or an option is invalid. A run with a seed or without noise is not
            private, so it cannot be charged to a ledger.
    """
    out, resume, ledger, seed = options.out, options.resume, options.ledger, options.seed
    embedder = OwnerEmbedder(options.images, options.device, for_stored_run=resume)
    held_out = sources_in(options.held_out)
    tables = OwnerTables.of(job, sources_in(data), held_out, options.split, embedder)
    coordinator, names = coordinator_of(tables.complete_job), tables.names
    coordinator.split = tables.reported_split
    start = None if options.start is None else coordinator.start_from(options.start)
    if ledger and (seed is not None or math.isinf(job.privacy.epsilon)):
        raise UserError("a run with a seed or without noise is not private; leave out the ledger")
    if ledger and coordinator.split and coordinator.split.conditions:
        raise UserError(
            "a split by a column reads its values without noise, which a ledger cannot charge; "
            "give each site a table of its own, or leave out the ledger"
        )
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder.claimed(out, resume)) if out or resume else None
        if folder:  # A stopped run must encode its records as its stored job says.
            coordinator.continue_run(folder)
        job = coordinator.job
        model = job.model.build(job.data, options.device)
        tables = replace(tables, job=job, read=read)
        if start and job.needs_start:
            predict = partial(
                model.predictions, start.parameters(model, job.data), costs=job.data.costs
            )
            tables = replace(tables, predict_with_start=predict)
        simulator = Simulator(job.data, folder.scratch if folder else None, seed, model)
        if not resume:  # A resumed run must keep the masks that are on its stored replies.
            simulator = simulator.masking_in_a_ring()
        if isinstance(job.strategy, ConditionalSettings) and tables.count == 1 and not ledger:
            if tables.reported_split:
                raise UserError("the published qop has no sites to split a table over")
            run = fit_conditional(job, tables.stores(simulator)[0].training, names[0], seed)
            if folder:
                run.save(folder)
            return cast(Found, run)
        account = SharedLedger(Path(ledger)) if ledger else simulator.ledger()
        stack.enter_context(closing(account))
        stores = enumerate(tables.stores(simulator))
        sites = [simulator.site(index, names[index], store, account) for index, store in stores]
        site_errors: list[Exception] = []

        def open_site(context: Context) -> nullcontext[Site]:
            return nullcontext(sites[int(context.node_config["partition-id"])])

        grid = InProcessGrid(site_app(open_site, lambda _, e: site_errors.append(e)), len(sites))
        try:  # No site is ever dropped here: if one fails, the data owner should see why.
            callbacks = options.progress, options.on_round
            return coordinator.run(grid, Waiting(), folder, names, seed, *callbacks)
        except SiteError:
            if not site_errors:
                raise
        # A site hides its errors from the coordinator, but here the caller owns the data.
        raise site_errors[0]


def fit_conditional(job: Job, records: Records, site: str, seed: int | None) -> RunResult:
    """Train with the published variant of QOP (quadratic objective perturbation) on one table.

    Its epsilon is conditional: it holds only if one model minimises every record's loss at once.
    The run is not charged to a privacy ledger.

    Args:
        job: A job whose strategy is the published variant of QOP.
        records: All the training records.
        site: The name that the report gives to the one site.
        seed: Makes the run repeatable, and so not private.

    Returns:
        The finished run, which has no private evaluation.

    Raises:
        UserError: If there are more rows than `data.rows`, to which the noise is calibrated, or
            the records would take too much memory.
    """
    assert isinstance(job.strategy, ConditionalSettings)
    if len(records) > (job.data.rows or 0):
        raise UserError(f"the table has {len(records):,} usable rows, more than data.rows declares")
    if len(records) * job.data.width > MAX_KEPT:  # The solvers need dense rows.
        size = f"{len(records):,} rows of {job.data.width:,} encoded features"
        raise UserError(f"{size} exceed the published qop's limit of {MAX_KEPT:,} values in memory")
    plan = ConditionalPlan(
        job.data, job.privacy.epsilon, job.privacy.delta, job.strategy, anchor_of(job)[0]
    )
    parameters = released_parameters(plan, records, Randomness.for_use(seed, "qop"))
    state = Linear(job.data).state(parameters[None])
    fields = provenance(job, state, secrets.token_hex(16))
    fields |= {"private": seed is None, "site_names": [site]} | anchor_fields(job)
    report = Report(**conditional_guarantee(plan).given, **without_rates(None).given, **fields)
    return RunResult(job, state, report.completed().as_json(), pd.DataFrame({"round": [1]}))
