"""The terminal: results on standard output, and progress and warnings on standard error."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from flower_raco.options import OPTIONS


def option(metavar: str | None, text: str, *spelt: str, **more: Any) -> Any:
    """A flag whose value the help calls `metavar`. By default it is spelt as its parameter is."""
    return typer.Option(*spelt, metavar=metavar, help=text, **more)


JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder.")]
Changes = Annotated[
    list[str] | None, option("KEY=VALUE", "Change a key, as in privacy.epsilon=3.", "--set")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def flag(name: str) -> Parameter:
    """One of the shared options as a command's parameter."""
    default, kind, metavar, text, spelt = OPTIONS[name]
    spelt = spelt or "--" + name.replace("_", "-")
    annotation = Annotated[kind, option(metavar, text, spelt)]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default or None, annotation=annotation)


def show(*renderables: RenderableType) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack a user's words.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 100
    for renderable in renderables:
        console.print(renderable)


def show_json(found: object) -> None:
    typer.echo(json.dumps(found, indent=2))


def tell(message: object) -> None:
    typer.echo(message, err=True)


class Bar:
    """It appears with the first round or wait, so a mistake found before that stands alone."""

    def __init__(self, title: str) -> None:
        awaited = TextColumn("{task.fields[awaited]}", markup=False)
        columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), awaited
        self.progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self.progress.add_task(title, total=None, awaited="")

    def __call__(self, done: int, rounds: int) -> None:
        self.progress.update(self._task, completed=done, total=rounds, awaited="")
        self.progress.start()

    def awaiting(self, whom: str) -> None:
        self.progress.update(self._task, awaited=f"waiting for {whom}")
        self.progress.start()


@contextmanager
def progress_bar(title: str) -> Iterator[Bar]:
    bar = Bar(title)
    try:
        yield bar
    finally:
        if bar.progress.live.is_started:
            with suppress(IndexError):  # Ctrl-C came while the bar was starting.
                bar.progress.stop()
