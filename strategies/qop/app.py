"""A Flower app for simulations. Its sites read what the run config names, so never deploy it."""

from pathlib import Path

import flower_raco

apps = flower_raco.simulation_apps(Path(__file__).with_name("job.toml"))
server = apps[0]  # Flower looks for each name in an assignment of its own.
client = apps[1]
