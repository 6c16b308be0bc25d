"""`fit`: the strategy and the ClientApp of any other run, joined in one process."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack, cast

from flwr.app import Context

from flower_raco.analyses.strategy import strategy_for
from flower_raco.api.published_qop import fit_conditional
from flower_raco.coordinator.coordinator import Coordinator, Found
from flower_raco.coordinator.waiting import SiteError, Waiting
from flower_raco.core.base.errors import UserError
from flower_raco.core.records.reading import Source
from flower_raco.core.site.client_app import site_app
from flower_raco.core.site.site import Site
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.reading import sources_in
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.options import KEYWORDS, Options, spelt_out, with_defaults
from flower_raco.run.folder import RunFolder
from flower_raco.run.run import Run
from flower_raco.shortage import advising
from flower_raco.simulation.sites import SharedLedger, Simulator
from flower_raco.simulation.tables import OwnerTables
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.transport.in_process import InProcessGrid


@spelt_out(KEYWORDS)
def fit(job: JobSource, data: Source | Sequence[Source], **options: Unpack[Options]) -> Run:
    """Train a job on data frames, files or data sets, each of which is one site.

    Args:
        job: A `Job`, the path of a job file, or a dict of its tables.
        data: One table for centralized training, or a list with one for each site.
        model: A torch module, or a function that makes one. It is copied, and never changed.
        out: A folder for the checkpoint and the finished run.
        split: Deal one table out to this many simulated sites.
        held_out: Tables, one for each of `data`, on which the model gets a private check too.
        images: The folder from which images' paths lead. By default it is each file's own.
        start: An earlier run, or its folder, whose weights and prices the training starts from.
        ledger: The ledger to charge, which refuses a plan beyond its lifetime budget.
        resume: Go on with the stopped run in `out`, at no new privacy cost.
        seed: Makes the run repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: Called with the number of finished rounds and of all rounds.
    """
    return in_process(strategy_for, job, data, options)


@advising()
def in_process(
    coordinator_of: Callable[[Job], Coordinator[Found]],
    source: JobSource,
    data: Source | Sequence[Source],
    given: Options,
) -> Found:
    """Run the plan of the coordinator that is made for the job, on sites in this process.

    The sites charge the plan to the `ledger` option's file, if there is one. A run with a seed or
    without noise is refused a ledger, since it is not private.
    """
    options = with_defaults(given)
    out, resume = options["out"], options["resume"]
    ledger, seed = options["ledger"], options["seed"]
    tables = sources_in(data), sources_in(options["held_out"])
    embedder = OwnerEmbedder(options["images"], options["device"])
    owner_tables = OwnerTables(
        as_job(source, options["model"]), *tables, options["split"], embedder
    )
    coordinator = coordinator_of(owner_tables.complete_job)
    job, names = coordinator.job, owner_tables.names
    start = None if options["start"] is None else coordinator.start_from(options["start"])
    if ledger and (seed is not None or math.isinf(job.privacy.epsilon)):
        raise UserError("a run with a seed or without noise is not private, so no ledger takes it")
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder.claimed(out, resume)) if out or resume else None
        if folder:  # A stopped run's records are encoded as its stored job says.
            coordinator.continue_run(folder)
            job = coordinator.job
        owner_tables, built = (
            replace(owner_tables, job=job),
            job.model.build(job.data, options["device"]),
        )
        if start and job.needs_start:
            owner_tables = replace(
                owner_tables, earlier=partial(built.predictions, start.parameters(built, job.data))
            )
        simulator = Simulator(job.data, folder.scratch if folder else None, seed, built)
        if not resume:  # A resumed run keeps the masks that its stored replies bear.
            simulator = simulator.masking_in_a_ring()
        if isinstance(job.strategy, ConditionalSettings) and owner_tables.count == 1 and not ledger:
            run = fit_conditional(job, owner_tables.stores(simulator)[0].training, names[0], seed)
            if folder:
                run.save(folder)
            return cast(Found, run)
        account = SharedLedger(Path(ledger)) if ledger else simulator.ledger()
        stack.enter_context(closing(account))
        stores = enumerate(owner_tables.stores(simulator))
        sites = [simulator.site(at, names[at], store, account) for at, store in stores]
        faults: list[Exception] = []

        def open_site(context: Context) -> nullcontext[Site]:
            return nullcontext(sites[int(context.node_config["partition-id"])])

        grid = InProcessGrid(site_app(open_site, lambda _, e: faults.append(e)), len(sites))
        try:  # No site is given up: one that fails here has a fault that its holder should see.
            return coordinator.run(grid, Waiting(), folder, names, seed, options["progress"])
        except SiteError:
            if not faults:
                raise
        raise faults[0]  # The holder of the data may see the details that a site keeps to itself.
