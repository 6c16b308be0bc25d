"""Reads a simulation's job, tables and seed from Flower's run config."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context

from flower_raco.apps.server_app import coordinator_for
from flower_raco.core.base.errors import UserError
from flower_raco.core.records.reading import Source
from flower_raco.core.site.snapshots import LoadTable
from flower_raco.data.adult import load_adult
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.sources import is_site_file
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.simulation.tables import OwnerTables

LoadPartition = Callable[[int, int], Source]
"""A function from a node's partition id and the number of partitions to that node's table."""


@dataclass(frozen=True)
class SimulationInputs:
    """The arguments of `simulation_apps`, which a run config completes or overrides."""

    job: JobSource
    """The job that the apps were made with."""
    load_table: LoadTable | None = None
    """Reads each path in the run config, in place of the built-in reader."""
    load_partition: LoadPartition | None = None
    """Gives each node's table, in place of `data` in the run config."""

    def given_job(self, context: Context) -> Job:
        """Return the job in the file that the run config names, or else the apps' own.

        Args:
            context: The Flower context that holds the run config.
        """
        return as_job(str(context.run_config.get("job", "")) or self.job)

    def job_for_sites(self, context: Context) -> Job:
        """Return the job that the sites are sent, which a query or a validation changes.

        Args:
            context: The Flower context that holds the run config.

        Raises:
            UserError: If the job or the run config is invalid.
        """
        job = self.given_job(context)
        if not context.run_config.get("query"):
            return job
        if context.run_config.get("held-out"):
            raise UserError("only training uses test tables; remove `held-out` from the run config")
        return coordinator_for(job, context).job

    def tables(self, job: Job, context: Context, nodes: int) -> OwnerTables:
        """Return the sites' tables, which are not checked or encoded yet.

        Args:
            job: The job that says how the tables are encoded.
            context: The Flower context that holds the run config.
            nodes: The number of simulated nodes.

        Raises:
            UserError: If the run config is invalid, or the numbers of sites and nodes differ.
        """
        config = context.run_config
        if self.load_partition:
            training = [self.load_partition(index, nodes) for index in range(nodes)]
        elif not (training := self._listed(context, "data")):
            if config.get("demo") is not True:
                example = "data='/path/a.csv,/path/b.csv'"
                raise UserError(f"give the tables in the run config, as {example}")
            training = [load_adult()[0]]
        split = str(config.get("split", "")) or (nodes if len(training) == 1 < nodes else None)
        images = Path(str(config["images"])).expanduser() if config.get("images") else None
        # Several processes fingerprint the same records, so all must embed on the same device.
        device = str(config.get("device", "auto")).replace("auto", "cpu")
        embedder = OwnerEmbedder(images, device, for_stored_run=bool(config.get("resume")))
        held_out = self._listed(context, "held-out")
        tables = OwnerTables.of(job, training, held_out, split, embedder, self.load_table)
        for wanted in (tables.count, job.federation.count or nodes):
            require_nodes(wanted, nodes)
        return tables

    def _listed(self, context: Context, key: str) -> list[Source]:
        """Return the tables whose paths the run config lists under `key`.

        A repeated path gives the same object, so that the duplicate is detected later.
        """
        texts, load = str(context.run_config.get(key, "")).split(","), self.load_table
        given = [Path(text.strip()).expanduser() for text in texts if text]
        tables = {
            path.resolve(): load(path) if load and not is_site_file(path) else path
            for path in given
        }
        return [tables[path.resolve()] for path in given]


def require_nodes(sites: int, nodes: int) -> None:
    """Check that a simulation has one node for each site.

    Args:
        sites: The number of sites that the run has.
        nodes: The number of simulated nodes.

    Raises:
        UserError: If the two numbers differ.
    """
    if sites != nodes:
        raise UserError(
            f"the run has {sites} sites and the simulation has {nodes} nodes; "
            f'add --federation-config "num-supernodes={sites}"'
        )


def seed_in(context: Context) -> int | None:
    """Return the run config's seed, or None if it has none.

    Args:
        context: The Flower context that holds the run config.

    Raises:
        UserError: If the seed is not an integer.
    """
    seed = context.run_config.get("seed", "")
    if seed == "":
        return None
    if type(seed) is not int:
        raise UserError("the run config's seed must be an integer")
    return seed
