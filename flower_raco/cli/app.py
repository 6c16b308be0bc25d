"""`flower-raco app`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from flower_raco.cli.console import Changes, JobFile, option, tell


def app(
    job_file: JobFile,
    out: Annotated[Path, option("DIR", "A new folder for the app.")],
    simulation: Annotated[
        bool, option(None, "For Flower's simulation, not for real sites.", "--simulation")
    ] = False,
    changes: Changes = None,
) -> None:
    """Write a Flower app for the job, ready for `flwr run`. It holds no data."""
    from flower_raco.apps.template import app_files, factory_source, write_app
    from flower_raco.job.job import Job
    from flower_raco.job.planning import make_plan

    job = Job.load(job_file, changes or ())
    if not simulation:
        job.federation.require_sites(job_file)
    make_plan(job, job.federation.count or 1)
    name, network = out.resolve().name, job.model.family.uses_torch
    files = app_files(name, job.to_toml(), simulation=simulation, network=network)
    write_app(out, files | (source := factory_source(job.model.factory)))
    if job.model.factory:
        how = f"The app holds {min(source)}; what that imports" if source else job.model.factory
        tell(f"{how} must be installed at the coordinator and at every site.")
    if simulation and not find_spec("ray"):
        tell('A simulation needs Ray first: pip install "flower-raco[simulation]"')
    tell(f"Wrote the app. Start it with: flwr run {out}")
