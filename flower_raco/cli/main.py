"""The command's entry point, where a user's mistake becomes one message and exit status 2."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from flower_raco.cli import app as app_command
from flower_raco.cli import (
    audit,
    compare,
    coordinate,
    demo,
    export,
    init,
    plan,
    serve,
    site,
    train,
    use,
)
from flower_raco.cli.console import tell
from flower_raco.core.base.errors import UserError
from flower_raco.shortage import shortage

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""At Python's own 700, searching the libraries for cycles as they load takes half a second."""

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, init.init, plan.plan):
    app.command()(command)
for name, text in train.SPENDING.items():
    app.command(name, help=text)(train.spending(name))
for using in (use.predict, use.evaluate, compare.compare, use.adapt, export.export):
    app.command()(using)
for other in (audit.audit, coordinate.coordinate, app_command.app):
    app.command()(other)
for site_command in (serve.approve, serve.approvals, serve.serve):
    site.app.command()(site_command)
app.add_typer(site.app, name="site")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(version("flower-raco"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train one model across sites with differential privacy, under rate constraints."""


def main() -> None:
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or Python would search all the libraries for cycles as it exits.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            app(prog_name="flower-raco")
        except Exception as error:
            if (text := _in_words(error)) is None:
                raise
            tell(f"error: {text}")
            sys.exit(2)


def _in_words(error: Exception) -> str | None:
    """What a user can do something about, or None for a fault of this program."""
    if lack := shortage(error):
        return " ".join(dict.fromkeys([lack, *getattr(error, "__notes__", ())]))
    if isinstance(error, OSError):
        return f"{error.filename or 'a file'}: {error.strerror or error}"
    return str(error) if isinstance(error, UserError) else None
