"""The options of `frontier` and `tune`, for every command that makes or approves their plans."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flower_raco.errors import UserError

if TYPE_CHECKING:
    from flower_raco.job.job import Job
    from flower_raco.job.series import Series


class Command(StrEnum):
    train = "train"
    frontier = "frontier"
    tune = "tune"


Which = Annotated[Command, typer.Argument(help="What is done with the job.")]
Bounds = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="A frontier's; by default, four about the job's own."),
]
Moved = Annotated[int, typer.Option(metavar="N", help="Which one a frontier moves, from 1.")]
TRY = typer.Option(
    "--try", metavar="KEY=A,B,...", help="What tune tries, as in strategy.learning_rate=1,3,10."
)
Tries = Annotated[list[str] | None, TRY]
Score = Annotated[str, typer.Option(help="For tune: accuracy, mean-class or worst-class.")]


def bounds_in(text: str | None) -> list[float]:
    try:
        return [float(bound) for bound in text.split(",")] if text else []
    except ValueError:
        raise UserError(f"--bounds {text}: write numbers, as in 0.02,0.05,0.1") from None


def choices_in(tries: list[str]) -> dict[str, list[Any]]:
    from flower_raco.job.job import value_of

    choices: dict[str, list[Any]] = {}
    for key, equals, values in (each.partition("=") for each in tries):
        if not equals:
            raise UserError(f"--try {key}: write KEY=A,B, as in strategy.learning_rate=1,3,10")
        choices.setdefault(key.strip(), []).extend(map(value_of, values.split(",")))
    return choices


def series_of(
    job: "Job",
    command: Command,
    bounds: str | None,
    constraint: int,
    tries: list[str] | None,
    score: str,
) -> "Series | None":
    """The trials that a command makes of a job, or None for a single training."""
    from flower_raco.job import series

    if command != Command.frontier and (bounds or constraint != 1):
        raise UserError("--bounds and --constraint need the word frontier after the job")
    if command != Command.tune and (tries or score != "accuracy"):
        raise UserError("--try and --score need the word tune after the job")
    if command == Command.frontier:
        return series.frontier(job, bounds_in(bounds), constraint)
    if command == Command.tune and not tries:
        raise UserError("tune needs --try, as in --try strategy.learning_rate=1,3,10")
    return series.search(job, choices_in(tries), score) if tries else None


def as_typed(
    command: Command,
    bounds: str | None,
    constraint: int,
    tries: list[str] | None,
    score: str,
    changes: list[str] | None,
) -> list[str]:
    """The words after the job's file that decide which plan is made."""
    words = [] if command == Command.train else [command.value]
    words += ["--bounds", bounds] if bounds else []
    words += ["--constraint", str(constraint)] if constraint != 1 else []
    words += [word for each in tries or () for word in ("--try", each)]
    words += ["--score", score] if score != "accuracy" else []
    return words + [word for each in changes or () for word in ("--set", each)]
