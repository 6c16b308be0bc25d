"""The apps for Flower's simulation runtime, where one data owner runs every site.

The ClientApp reads whatever paths and seed the run config gives, so it is not safe at real sites.
"""

import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from flower_raco.apps.server_app import coordinator_for, log, out_path, run_coordinator, run_folder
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
from flower_raco.inspection.sources import is_site_file
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.run.folder import RunFolder
from flower_raco.simulation.sites import Simulator
from flower_raco.simulation.tables import OwnerTables

LoadPartition = Callable[[int, int], Source]
"""A function from a node's partition id and the number of partitions to that node's table."""

# One Ray worker serves several sites, and loads the app again for each message. These caches
# outlive the app. Their keys are (run id, node id) and (run id, device).
_sites: dict[tuple[int, int], Site] = {}
_models: dict[tuple[int, str], Model] = {}


def simulation_apps(
    job: JobSource,
    load_table: LoadTable | None = None,
    *,
    load_partition: LoadPartition | None = None,
) -> tuple[ServerApp, ClientApp]:
    """Make the ServerApp and ClientApp that run a job in Flower's simulation runtime.

    The apps read these keys of Flower's run config: `job`, `data`, `held-out`, `images`, `demo`,
    `device` and `seed`, and those that `server_app` reads. The ClientApp reads any path that the
    run config names, so never use it at a real site.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        load_table: Reads each path in the run config, in place of the built-in reader. It returns
            a data frame or a data set. For a site file, it reads the tables that the file names,
            unless the file has its own `loader`.
        load_partition: Gives each node its data, in place of `data` in the run config. It is called
            as `load_partition(partition_id, num_partitions)`, and returns a data frame or a data
            set.

    Returns:
        The ServerApp and the ClientApp.

    Raises:
        UserError: When the apps run, if the job, the data or the run config is invalid.

    Examples:
        In the module that pyproject.toml names:

        >>> from flower_raco import load_adult, simulation_apps
        >>> def load_partition(partition_id, num_partitions):
        ...     return load_adult()[0].iloc[partition_id::num_partitions]
        >>> apps = simulation_apps("/path/to/job.toml", load_partition=load_partition)
        >>> server = apps[0]  # Flower needs each name in an assignment of its own.
        >>> client = apps[1]
    """
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        with run_folder(context) as folder:
            nodes = count_nodes(grid, Waiting(60))
            tables, simulator = set_up_simulation(
                job, load_table, context, nodes, "cpu", load_partition
            )
            with warnings.catch_warnings(record=True) as caught:
                tables.stores(simulator)  # Here, an error in the files is shown in full.
            for warning in caught:
                log.warning("%s", warning.message)
            simulator.ledger().close()  # Create the ledger before the sites share it.
            is_query = context.run_config.get("query")
            loaded = _load_job(job, context) if is_query else tables.complete_job
            coordinator = coordinator_for(loaded, context)
            run_coordinator(coordinator, grid, context, folder, tables.names, simulator.seed)

    def open_site(context: Context) -> nullcontext[Site]:
        if "site" in context.node_config or "partition-id" not in context.node_config:
            raise Refusal(Code.SIMULATION)
        key = context.run_id, context.node_id
        if key not in _sites:
            index = int(context.node_config["partition-id"])
            nodes = int(context.node_config["num-partitions"])
            device = str(context.run_config.get("device", "auto"))
            tables, simulator = set_up_simulation(
                job, load_table, context, nodes, device, load_partition
            )
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                store = tables.store(index, simulator)
            _sites[key] = simulator.site(index, tables.names[index], store, simulator.ledger())
        return nullcontext(_sites[key])

    return server, site_app(open_site, lambda _, error: traceback.print_exception(error))


def _load_job(job: JobSource, context: Context) -> Job:
    """Load the job file that `job` in the run config names, or else the `job` argument."""
    return as_job(str(context.run_config.get("job", "")) or job)


def _job_to_resume(job: Job, folder: RunFolder, has_held_out: bool) -> Job:
    """Return the job stored in a stopped run's checkpoint, after checking that `job` matches."""
    federation = job.federation.model_copy(update={"held_out": has_held_out})
    manifest, _ = read_checkpoint(folder.checkpoint)
    return manifest.job_to_resume(folder.path, job.replace(federation=federation))


def set_up_simulation(
    job: JobSource,
    load_table: LoadTable | None,
    context: Context,
    nodes: int,
    device: str,
    load_partition: LoadPartition | None = None,
) -> tuple[OwnerTables, Simulator]:
    """Return the data tables, and the `Simulator` that makes sites, from Flower's run config.

    Args:
        job: The job that the app was built with. `job` in the run config overrides it.
        load_table: A function that reads each path in the run config, or None for the built-in
            reader.
        context: The Flower context that holds the run config.
        nodes: The number of simulated nodes.
        device: Where to build the model.
        load_partition: Gives each node's table, in place of `data` in the run config.

    Raises:
        UserError: If the run config is invalid, or the numbers of sites and nodes differ.
    """
    config = context.run_config

    def tables_in(key: str) -> list[Source]:
        """Return the tables whose paths the run config lists under `key`.

        A repeated path gives the same object, so that the duplicate is detected later.
        """
        given = [Path(p.strip()).expanduser() for p in str(config.get(key, "")).split(",") if p]
        tables = {
            path.resolve(): load_table(path) if load_table and not is_site_file(path) else path
            for path in given
        }
        return [tables[path.resolve()] for path in given]

    loaded = _load_job(job, context)
    if config.get("query"):
        if config.get("held-out"):
            raise UserError("only training uses test tables; remove `held-out` from the run config")
        loaded = coordinator_for(loaded, context).job
    folder = RunFolder(out_path(context))
    if config.get("resume"):  # A stopped run must encode its records as its stored job says.
        has_held_out = bool(config.get("held-out")) or loaded.federation.held_out
        loaded = _job_to_resume(loaded, folder, has_held_out)
    if load_partition:
        training = [load_partition(index, nodes) for index in range(nodes)]
    elif not (training := tables_in("data")):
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
        raise UserError("the run config's seed must be an integer")
    split = nodes if len(training) == 1 and nodes > 1 else None
    key = context.run_id, device
    if key not in _models:
        _models[key] = loaded.model.build(loaded.data, device)
    images = Path(str(config["images"])).expanduser() if config.get("images") else None
    # The sites' records must match the ServerApp's fingerprints, so all embed on the same device.
    embedding_device = str(config.get("device", "auto")).replace("auto", "cpu")
    embedder = OwnerEmbedder(images, embedding_device, for_stored_run=bool(config.get("resume")))
    fixed_seed = None if seed == "" else int(seed)
    simulator = Simulator(loaded.data, folder.scratch, fixed_seed, _models[key])
    held_out = tables_in("held-out")
    return OwnerTables.of(loaded, training, held_out, split, embedder, load_table), simulator
