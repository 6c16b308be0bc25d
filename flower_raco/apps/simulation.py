"""The apps for Flower's simulation runtime, where one data holder runs every site.

Their ClientApp reads the paths and the seed that the run config gives, so it is not for real sites.
"""

import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from flower_raco.apps.server_app import carry_out, coordinator_for, log, out_path, run_folder
from flower_raco.coordinator.checkpoint import read_checkpoint
from flower_raco.coordinator.sites import count_nodes
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.base.errors import DataWarning, UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.reading import Source
from flower_raco.core.site.client_app import site_app
from flower_raco.core.site.site import Site
from flower_raco.core.site.snapshots import LoadTable
from flower_raco.data.adult import load_adult
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.run.folder import RunFolder
from flower_raco.simulation.sites import Simulator
from flower_raco.simulation.tables import OwnerTables

LoadPartition = Callable[[int, int], Source]

# One Ray worker serves several sites, and loads the app anew for each message.
_sites: dict[tuple[int, int], Site] = {}
_models: dict[tuple[int, str], Model] = {}


def simulation_apps(
    job: JobSource,
    load_table: LoadTable | None = None,
    *,
    load_partition: LoadPartition | None = None,
) -> tuple[ServerApp, ClientApp]:
    """The ServerApp and ClientApp for a job. docs/flower.md lists their run config.

    `load_table(path)` may replace the built-in reader for the paths in the run config.
    `load_partition(partition_id, num_partitions)` instead gives each node's data frame or data set.
    """
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        with run_folder(context) as folder:
            nodes = count_nodes(grid, Waiting(60))
            owner_tables, simulator = _arrange(
                job, load_table, context, nodes, "cpu", load_partition
            )
            with warnings.catch_warnings(record=True) as caught:
                owner_tables.stores(simulator)  # A mistake in the files shows here, in full.
            for warning in caught:
                log.warning("%s", warning.message)
            simulator.ledger().close()
            own = (
                _job(job, context) if context.run_config.get("query") else owner_tables.complete_job
            )
            coordinator = coordinator_for(own, context)
            carry_out(coordinator, grid, context, folder, owner_tables.names, simulator.seed)

    def open_site(context: Context) -> nullcontext[Site]:
        if "site" in context.node_config or "partition-id" not in context.node_config:
            raise Refusal(Code.SIMULATION)
        if (key := (context.run_id, context.node_id)) not in _sites:
            index = int(context.node_config["partition-id"])
            nodes = int(context.node_config["num-partitions"])
            device = str(context.run_config.get("device", "auto"))
            owner_tables, simulator = _arrange(
                job, load_table, context, nodes, device, load_partition
            )
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                store = owner_tables.store(index, simulator)
            _sites[key] = simulator.site(
                index, owner_tables.names[index], store, simulator.ledger()
            )
        return nullcontext(_sites[key])

    return server, site_app(open_site, lambda _, error: traceback.print_exception(error))


def _job(job: JobSource, context: Context) -> Job:
    return as_job(str(context.run_config.get("job", "")) or job)


def _resumed(job: Job, folder: RunFolder, has_held_out: bool) -> Job:
    """The job as the stopped run in the folder began it."""
    federation = job.federation.model_copy(update={"held_out": has_held_out})
    manifest, _ = read_checkpoint(folder.checkpoint)
    return manifest.job_to_resume(folder.path, job.replace(federation=federation))


def _arrange(
    job: JobSource,
    load_table: LoadTable | None,
    context: Context,
    nodes: int,
    device: str,
    load_partition: LoadPartition | None = None,
) -> tuple[OwnerTables, Simulator]:
    config = context.run_config

    def paths(key: str) -> list[Source]:
        """A file that is named twice gives one table twice, so that `OwnerTables` sees the repeat."""
        given = [Path(p.strip()).expanduser() for p in str(config.get(key, "")).split(",") if p]
        tables = {path.resolve(): load_table(path) if load_table else path for path in given}
        return [tables[path.resolve()] for path in given]

    loaded = _job(job, context)
    if config.get("query"):
        if config.get("held-out"):
            raise UserError("a query holds out no records; take `held-out` out of the run config")
        loaded = coordinator_for(loaded, context).job
    folder = RunFolder(out_path(context))
    if config.get("resume"):  # A stopped run's records are encoded as its stored job says.
        loaded = _resumed(loaded, folder, has_held_out=bool(config.get("held-out")))
    if load_partition:
        training = [load_partition(at, nodes) for at in range(nodes)]
    elif not (training := paths("data")):
        if config.get("demo") is not True:
            raise UserError("give the tables in the run config, as data='/path/a.csv,/path/b.csv'")
        training = [load_adult()[0]]
    wanted = loaded.federation.count or (len(training) if len(training) > 1 else nodes)
    if wanted != nodes:
        raise UserError(
            f"the run has {wanted} sites and the simulation has {nodes} nodes; "
            f'add --federation-config "num-supernodes={wanted}"'
        )
    seed = config.get("seed", "")
    if seed != "" and type(seed) is not int:
        raise UserError("the run config's seed must be a whole number")
    split = nodes if len(training) == 1 and nodes > 1 else None
    if (key := (context.run_id, device)) not in _models:
        _models[key] = loaded.model.build(loaded.data, device)
    model, scratch = _models[key], folder.scratch
    images = Path(str(config["images"])).expanduser() if config.get("images") else None
    # The ServerApp notes the digests of the sites' records, so all embed on one kind of device.
    embedder = OwnerEmbedder(images, str(config.get("device", "auto")).replace("auto", "cpu"))
    return (
        OwnerTables(loaded, training, paths("held-out"), split, embedder),
        Simulator(loaded.data, scratch, None if seed == "" else int(seed), model),
    )
