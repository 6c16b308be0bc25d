"""A Flower app for simulations. Its sites read what the run config names, so never deploy it."""

from pathlib import Path

import flower_raco

server, client = flower_raco.simulation_apps(Path(__file__).with_name("job.toml"))
