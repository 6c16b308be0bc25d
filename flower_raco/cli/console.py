"""Terminal output: results go to standard output, and progress and warnings to standard error."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from flower_raco.shortage import shortage


def show(*renderables: RenderableType) -> None:
    """Print results to standard output.

    Args:
        *renderables: Strings or rich objects. Strings are printed literally, without markup.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding may lack a user's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 100
    for renderable in renderables:
        console.print(renderable)


def show_json(result: object) -> None:
    """Print a result to standard output as indented JSON.

    Args:
        result: Anything that `json.dumps` accepts.
    """
    typer.echo(json.dumps(result, indent=2))


def tell(message: object) -> None:
    """Print a message to standard error, where it cannot end up in a redirected result.

    Args:
        message: A status line, a warning or an error.
    """
    typer.echo(message, err=True)


class Bar:
    """A progress bar. Update it by calling `bar(finished_rounds, total_rounds)`.

    The bar appears only at its first update, so an earlier error is printed without a bar.

    Args:
        title: The text to the left of the bar.
    """

    def __init__(self, title: str) -> None:
        awaited = TextColumn("{task.fields[awaited]}", markup=False)
        columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), awaited
        self.progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self.progress.add_task(title, total=None, awaited="")

    def __call__(self, done: int, rounds: int) -> None:
        self.progress.update(self._task, completed=done, total=rounds, awaited="")
        self.progress.start()

    def show_waiting(self, awaited: str) -> None:
        """Show beside the bar what the run is waiting for, until the next round finishes.

        Args:
            awaited: The text that follows "waiting for", such as "site 'north'" or "the SuperLink".
        """
        self.progress.update(self._task, awaited=f"waiting for {awaited}")
        self.progress.start()


@contextmanager
def progress_bar(title: str) -> Iterator[Bar]:
    """Yield a progress bar, and stop it when the block ends.

    Args:
        title: The text to the left of the bar.
    """
    bar = Bar(title)
    try:
        yield bar
    finally:
        if bar.progress.live.is_started:
            with suppress(IndexError):  # Ctrl-C came while the bar was starting.
                bar.progress.stop()


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Undo pydantic's wrapping of a Ctrl-C that comes while it writes JSON."""
    from pydantic_core import PydanticSerializationError

    try:
        yield
    except PydanticSerializationError as error:
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


@contextmanager
def advising_to_resume(out: Path, stop: type[BaseException]) -> Iterator[None]:
    """Tell the user about `--resume` if the `with` block fails and leaves a checkpoint.

    Args:
        out: The run's folder.
        stop: The type of exception after which to give the advice. It is also given if memory or
            disk runs out.
    """
    from flower_raco.run.folder import RunFolder

    try:
        with _keeping_interrupts():
            yield
    except BaseException as error:
        advice = "Repeat the command with --resume to continue at no extra privacy cost."
        if RunFolder(out).checkpoint.exists():
            if shortage(error):
                error.add_note(advice)
            elif isinstance(error, stop):
                tell(f"Stopped. {advice}")
        raise
