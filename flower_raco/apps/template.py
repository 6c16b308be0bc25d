"""Writes the files of a Flower app for a job. The files contain no training data."""

import re
import secrets
from pathlib import Path

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import write_atomically

_DEPLOYED = '''\
"""A Flower app for real sites. Each site's own site.toml says what it reads and allows."""

from pathlib import Path

import flower_raco

server = flower_raco.server_app(Path(__file__).with_name("job.toml"))
client = flower_raco.client_app()
'''

_DEPLOYED_NETWORK = '''\
"""A Flower app for real sites. It names the model, and each site.toml says the rest."""

from pathlib import Path

import flower_raco

job = flower_raco.Job.load(Path(__file__).with_name("job.toml"))
server = flower_raco.server_app(job)
client = flower_raco.client_app(make_model=job.model)
'''

_SIMULATED = '''\
"""A Flower app for simulations. Its sites read what the run config names, so never deploy it."""

from pathlib import Path

import flower_raco

apps = flower_raco.simulation_apps(Path(__file__).with_name("job.toml"))
server = apps[0]  # Flower looks for each name in an assignment of its own.
client = apps[1]
'''

_PROJECT = """\
[project]
name = "{name}"
version = "1.0.0"
description = "{description}"
requires-python = ">=3.11"
dependencies = ["flower-raco{extra}>=0.6,<0.7", "flwr{extra}>=1.42,<1.43"]

# Flower installs an app's dependencies with uv. This has it use the packages that are installed
# where Flower runs, so that it never fetches another project's package named flower-raco.
[tool.uv]
exclude-dependencies = ["flower-raco", "flwr"]

[tool.flwr.app]
publisher = "flower-raco"
flwr-version-target = "1.42.0"

[tool.flwr.app.components]
serverapp = "{server}"
clientapp = "app:client"

[tool.flwr.app.config]
out = "~/flower-raco-runs/{{run}}"  # on the SuperLink's host; {{run}} is the Flower run's id
query = ""  # "validate", "describe", "synthesize" or "cluster", in place of training
by = ""  # for describe: a column whose groups to compare
k = ""  # for cluster: the number of clusters
rank = ""  # for cluster: find subspaces of this rank, and not centres
run = ""  # for validate: the absolute path of a finished run, or else the next three keys
predictions = ""  # the column of a model's predicted classes
scores = ""  # the column of its probabilities, or one for each class, separated by commas
threshold = ""  # the score from which the second class is predicted
no-labels = false  # for validate: read no labels
resume = false  # continue the stopped run in `out`
timeout = 3600  # the longest wait for a site, in seconds
patience = 300  # if federation.min_sites is set, drop a site that is this many seconds late
"""

_IDLE = '''\
"""This does nothing: the coordinator of run {token} is on its own machine."""

from flwr.serverapp import ServerApp

server = ServerApp()
server.main()(lambda grid, context: None)
'''

_SIMULATION_CONFIG = """\
job = ""  # the absolute path of a job file to use instead of job.toml
data = ""  # absolute paths, separated by commas: one for each site, or one to split over the sites
split = ""  # for one file: a column, or N,skew=COLUMN[,alpha=A]; by default, it is split at random
held-out = ""  # test files for a private evaluation, given in the same way
images = ""  # the folder that image paths are relative to; by default, each file's own
demo = {demo}  # train on UCI Adult if no data is given
device = "auto"  # or "cpu"; a GPU needs client-resources-num-gpus in --federation-config
seed = ""  # an integer makes the run repeatable, and so not private
"""

_DESCRIPTION = "Private training with flower-raco"


def app_files(
    name: str,
    job: str,
    *,
    simulation: bool,
    demo: bool = False,
    network: bool = False,
    description: str = _DESCRIPTION,
) -> dict[str, str]:
    """Return the text of each file of a Flower app, by file name.

    Args:
        name: The app's name. It is shortened and stripped to the characters that Flower allows.
        job: The text of the job file.
        simulation: Whether the app is for Flower's simulation runtime, and not for real sites.
        demo: Whether a simulation trains on UCI Adult if it is given no data.
        network: Whether the job's model is a torch network. An app for real sites then passes the
            model to its ClientApp.
        description: One line about the app, without double quotes or backslashes.
    """
    name = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:32].strip("-") or "app"
    config = _SIMULATION_CONFIG.format(demo=str(demo).lower()) if simulation else ""
    extra = "[simulation]" if simulation else ""
    project = _PROJECT.format(name=name, description=description, extra=extra, server="app:server")
    return {
        "pyproject.toml": project + config,
        "app.py": _SIMULATED if simulation else _DEPLOYED_NETWORK if network else _DEPLOYED,
        "job.toml": job,
    }


def with_idle_server(files: dict[str, str]) -> dict[str, str]:
    """Return an app's files with a ServerApp that does nothing, for `flower-raco coordinate`.

    That command runs the coordinator on the user's own machine, so the ServerApp has no work. A
    random token makes the app's content differ from that of every other app.

    Args:
        files: The result of `app_files`.
    """
    fields = {"name": "flower-raco-sites", "description": _DESCRIPTION, "extra": ""}
    return files | {
        "pyproject.toml": _PROJECT.format(**fields, server="idle:server"),
        "idle.py": _IDLE.format(token=secrets.token_hex(16)),
    }


def write_app(folder: Path, files: dict[str, str]) -> None:
    """Write an app's files into a new or empty folder.

    Args:
        folder: Where to write the app.
        files: The text of each file, by file name.

    Raises:
        UserError: If the folder is not empty, since Flower sends all of it to every site.
    """
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty, and every site would get its files; use a new one")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)


def factory_source(factory: str | None) -> dict[str, str]:
    """Read the module that defines a job's model factory, so that the app can include it.

    Args:
        factory: The job's `model.factory`, as MODULE:FUNCTION, or None.

    Returns:
        The module's source by its file name, if the file is in the current folder. Otherwise an
        empty dict, and the module must be installed at the sites.

    Raises:
        UserError: If the module is called `app`, like the Flower app's own module.
    """
    file = Path(f"{(factory or '').partition(':')[0]}.py")
    if file.name == "app.py":
        raise UserError("rename the model's module: the Flower app has an app.py of its own")
    return {file.name: file.read_text(encoding="utf-8")} if factory and file.is_file() else {}
