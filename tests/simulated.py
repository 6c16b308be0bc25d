"""The apps for Flower's simulation, run on a grid in this process."""

from dataclasses import replace

from flwr.app import Context, Error, Message, RecordDict

from flower_raco.apps.run_config import SimulationInputs
from flower_raco.simulation.sites import Simulator
from flower_raco.transport.in_process import InProcessGrid


def context_with(config):
    return Context(1, 0, {}, RecordDict(), config)


def simulated_grid(client, nodes, config=None, before=lambda: None):
    """As in Flower's runtimes, each node gets the run config, and an exception becomes an error."""

    def deliver(message, context):
        before()
        try:
            return client(message, replace(context, run_config=config or {}))
        except Exception as error:
            return Message(Error(2, f"{type(error)}:<'{error}'>"), reply_to=message)

    return InProcessGrid(deliver, nodes)


def simulated_tables(job, config, load_table=None, load_partition=None):
    """Return the tables of two nodes, and a simulator with which to read them."""
    inputs, context = SimulationInputs(job, load_table, load_partition), context_with(config)
    loaded = inputs.given_job(context)
    simulator = Simulator(loaded.data, None, None, loaded.model.build(loaded.data))
    return inputs.tables(loaded, context, 2), simulator
