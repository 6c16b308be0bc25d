"""`fit`: the strategy and the ClientApp of any other run, joined in one process."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from os import PathLike
from pathlib import Path

from flwr.app import Context

from flower_raco.client.app import site_app
from flower_raco.client.simulated import Simulator
from flower_raco.client.site import Site
from flower_raco.data.reading import Source, sources_in
from flower_raco.errors import UserError
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.job.qop import ConditionalSettings
from flower_raco.local.conditional import fit_conditional
from flower_raco.local.grid import InProcessGrid
from flower_raco.local.holdings import Holdings
from flower_raco.models.choice import MakeModel
from flower_raco.privacy.ledger import Ledger
from flower_raco.report.folder import RunFolder
from flower_raco.report.run import Run
from flower_raco.server.strategies import strategy_for
from flower_raco.server.strategy import PrivateStrategy, Progress
from flower_raco.server.waiting import SiteError


def fit(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    model: MakeModel | None = None,
    out: str | PathLike[str] | None = None,
    split: int | None = None,
    held_out: Source | Sequence[Source] = (),
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Run:
    """Train a job on data frames, files or data sets, each of which is one site.

    Args:
        job: A `Job`, the path of a job file, or a dict of its tables.
        data: One table for centralized training, or a list with one for each site.
        model: A torch module, or a function that makes one. It is copied, and never changed.
        out: A folder for the checkpoint and the finished run.
        split: Deal one table out to this many simulated sites.
        held_out: Tables, one for each of `data`, on which the model gets a private check too.
        ledger: The ledger to charge, which refuses a plan beyond its lifetime budget.
        resume: Go on with the stopped run in `out`, at no new privacy cost.
        seed: Makes the run repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: Called with the number of finished rounds and of all rounds.
    """
    return in_process(
        strategy_for,
        job,
        data,
        model=model,
        out=out,
        split=split,
        held_out=held_out,
        ledger=ledger,
        resume=resume,
        seed=seed,
        device=device,
        progress=progress,
    )


def in_process(
    strategy_of: Callable[[Job], PrivateStrategy],
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    model: MakeModel | None = None,
    out: str | PathLike[str] | None = None,
    split: int | None = None,
    held_out: Source | Sequence[Source] = (),
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Run:
    """`fit`, with the strategy that `strategy_of` makes for the job."""
    holdings = Holdings(as_job(job, model), sources_in(data), sources_in(held_out), split)
    job = holdings.complete_job
    strategy = strategy_of(job)
    if ledger and (seed is not None or math.isinf(job.privacy.epsilon)):
        raise UserError("a run with a seed or without noise is not private, so no ledger takes it")

    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder.claimed(out, resume)) if out or resume else None
        built = job.model.build(job.data, device)
        simulator = Simulator(job.data, folder.scratch if folder else None, seed, built)
        if isinstance(job.strategy, ConditionalSettings) and holdings.count == 1 and not ledger:
            run = fit_conditional(
                job, holdings.stores(simulator)[0].training, holdings.names[0], seed
            )
            if folder:
                run.save(folder)
            return run
        account = Ledger(Path(ledger)) if ledger else simulator.ledger()
        stack.enter_context(closing(account))
        stores = zip(holdings.names, holdings.stores(simulator), strict=True)
        sites = [
            simulator.site(at, name, store, account) for at, (name, store) in enumerate(stores)
        ]
        faults: list[Exception] = []

        def open_site(context: Context) -> nullcontext[Site]:
            return nullcontext(sites[int(context.node_config["partition-id"])])

        grid = InProcessGrid(site_app(open_site, lambda _, e: faults.append(e)), len(sites))
        try:
            return strategy.start(
                grid,
                out=folder,
                resume=resume,
                sites=holdings.names,
                seed=seed,
                progress=progress,
                patience=None,  # A site that fails here has a fault that its holder should see.
            )
        except SiteError:
            if faults:  # The holder of the data may see the details that a site keeps to itself.
                raise faults[0] from None
            raise
