"""The terminal: results on standard output, and progress and warnings on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder.")]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in privacy.epsilon=3."),
]
Device = Annotated[str, typer.Option(metavar="D", help="Where to compute: auto, cpu or cuda[:N].")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def show(*renderables: RenderableType) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 100
    for renderable in renderables:
        console.print(renderable)


def tell(message: object) -> None:
    typer.echo(message, err=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """The bar appears with the first round, so a mistake found before that stands alone."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task(title)

    def advance(done: int, rounds: int) -> None:
        bar.update(task, completed=done, total=rounds)
        bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
