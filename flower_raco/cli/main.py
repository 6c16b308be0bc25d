"""The command's entry point, where a user's mistake becomes one message and exit status 2."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from flower_raco.cli import deploy, prepare, site, train, use
from flower_raco.cli.console import tell
from flower_raco.core.base.errors import UserError
from flower_raco.shortage import shortage

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""The garbage collector's threshold. Python's default of 700 adds half a second to the imports."""
_BLAS_SPIN_BITS = "20"
"""OpenBLAS's idle threads spin for 2 to this power of cycles, and then sleep.

With its default they spin through the work between matrix products, which adds up to a third to a
training's CPU time.
"""


class _Group(TyperGroup):
    """A command group that restores the help text of its commands' positional arguments.

    Click 8.5 erases the help that typer 0.20 gives an argument, and Flower allows no newer typer.
    """

    def __init__(self, *, commands: dict[str, Any], **settings: Any) -> None:
        super().__init__(commands=commands, **settings)
        for command in commands.values():
            for each in command.params:
                each.help = command.callback.__annotations__[each.name].__metadata__[0].help


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",  # Rich's own markup would swallow text such as [peers].
)
for commands in (prepare.app, train.app, use.app, deploy.app):
    app.add_typer(commands)
app.add_typer(site.app, name="site", cls=_Group, rich_help_panel=deploy.PANEL)


def _print_version(requested: bool) -> None:
    """Print the package's version and exit, if `--version` was given."""
    if requested:
        from importlib.metadata import version

        typer.echo(version("flower-raco"))
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Train one model across sites with differential privacy, under rate constraints.

    A rate constraint bounds a rate of the model's predictions, such as a fairness gap.
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit. Only a bug in this package gives a traceback."""
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BLAS_SPIN_BITS)  # Read as NumPy loads.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Skips a slow garbage collection of the libraries at exit.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            app(prog_name="flower-raco")
        except Exception as error:
            message = _message_for(error)
            if message is None:
                raise
            tell(f"error: {message}")
            sys.exit(2)


def _message_for(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None if the error is a bug."""
    if advice := shortage(error):
        return " ".join(dict.fromkeys([advice, *getattr(error, "__notes__", ())]))
    if isinstance(error, OSError):
        return f"{error.filename or 'a file'}: {error.strerror or error}"
    return str(error) if isinstance(error, UserError) else None
