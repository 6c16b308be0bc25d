"""`python -m simulations NAME`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from simulations.flower_processes import OFFLINE

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Out = Annotated[Path, typer.Option(help="Where to write the results.")]


@app.command()
def satisfaction(
    tasks: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    seeds: int = 20,
    out: Out = Path("runs"),
) -> None:
    """How often the default settings meet a bound, and at what accuracy."""
    from simulations.satisfaction import run

    typer.echo(run(tasks or [], seeds, out).to_string())


@app.command()
def deployment(steps: int = 56, sites: int = 3) -> None:
    """Time the Adult job on real SuperNodes, beside a Flower app that does nothing."""
    from simulations.deployment import run

    typer.echo(run(steps, sites))


os.environ.update(OFFLINE)
app()
