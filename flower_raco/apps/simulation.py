"""The apps for Flower's simulation runtime, where one data owner runs every site.

The ClientApp reads whatever paths and seed the run config gives, so it is not safe at real sites.
"""

from functools import partial

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from flower_raco.apps.run_config import LoadPartition, SimulationInputs, seed_in
from flower_raco.apps.server_app import coordinator_for, run_coordinator, run_folder
from flower_raco.apps.simulated_node import answer_as_simulated_site
from flower_raco.coordinator.sites import count_nodes
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.site.client_app import with_handler
from flower_raco.core.site.snapshots import LoadTable
from flower_raco.job.job import JobSource

_NODES_SECONDS = 60.0
"""The longest wait for the simulation's nodes to appear."""


def simulation_apps(
    job: JobSource,
    load_table: LoadTable | None = None,
    *,
    load_partition: LoadPartition | None = None,
    add_to: ClientApp | None = None,
) -> tuple[ServerApp, ClientApp]:
    """Make the ServerApp and ClientApp that run a job in Flower's simulation runtime.

    The apps read these keys of Flower's run config: `job`, `data`, `split`, `held-out`, `images`,
    `demo`, `device` and `seed`, and those that `server_app` reads. The ClientApp reads any path
    that the run config names, so never use it at a real site.

    The ClientApp also works with a ServerApp of your own that calls a strategy's `start`. It then
    takes only the network and the sites' names from `job`, and follows the strategy in the rest.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        load_table: Reads each path in the run config, in place of the built-in reader. It returns
            a data frame or a data set. For a site file, it reads the tables that the file names,
            unless the file has its own `loader`.
        load_partition: Gives each node its data, in place of `data` in the run config. It is called
            as `load_partition(partition_id, num_partitions)`, and returns a data frame or a data
            set. It runs in several processes, and must give the same rows in each.
        add_to: A ClientApp of your own, which then gets the sites' handlers and is returned. It
            keeps its mods and its other handlers. What those send is outside the privacy guarantee.

    Returns:
        The ServerApp and the ClientApp.

    Raises:
        UserError: If `add_to` was made from a `client_fn` or already has these handlers. When the
            apps run, if the job, the data or the run config is invalid.

    Examples:
        In the module that pyproject.toml names:

        >>> from flower_raco import load_adult, simulation_apps
        >>> def load_partition(partition_id, num_partitions):
        ...     return load_adult()[0].iloc[partition_id::num_partitions]
        >>> apps = simulation_apps("/path/to/job.toml", load_partition=load_partition)
        >>> server = apps[0]  # Flower needs each name in an assignment of its own.
        >>> client = apps[1]
    """
    server, inputs = ServerApp(), SimulationInputs(job, load_table, load_partition)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        with run_folder(context) as folder:
            seed, nodes = seed_in(context), count_nodes(grid, Waiting(_NODES_SECONDS))
            tables = inputs.tables(inputs.job_for_sites(context), context, nodes)
            is_query = context.run_config.get("query")
            loaded = inputs.given_job(context) if is_query else tables.complete_job
            coordinator = coordinator_for(loaded, context)
            run_coordinator(coordinator, grid, context, folder, tables.names, seed)

    return server, with_handler(partial(answer_as_simulated_site, inputs), add_to)
