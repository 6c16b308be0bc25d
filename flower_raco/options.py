"""The one list of options for a run in this process. Functions and commands both take it."""

from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter, signature
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, TypeVar, cast

from flower_raco.core.base.errors import suggestion

if TYPE_CHECKING:
    from flower_raco.core.models.choice import MakeModel
    from flower_raco.core.records.reading import Source
    from flower_raco.run.run import Run


Progress = Callable[[int, int], None]
"""A callback that is given the number of finished rounds, and the number of all rounds."""
Function = TypeVar("Function", bound=Callable[..., Any])


class Option(NamedTuple):
    """An option's default and, if the commands share a flag for it, that flag's type and help."""

    default: Any = None
    flag: Any = None
    metavar: str | None = None
    help: str = ""
    spelt: str | None = None
    """The flag, if it is not the option's own name."""


_SPLIT = Option(None, int, "N", "Deal one file out to N simulated sites.")
_HELD_OUT = Option((), list[Path], "FILE", "Check privately on this file too; one for each DATA.")
_START = Option(None, Path, "RUN", "Start from this run's weights and prices.", "--from")
_LEDGER = Option(None, Path, "FILE", "Charge the run to this ledger.")
_IMAGES = Option(None, Path, "DIR", "Where images' paths lead from; by default, DATA's folder.")
_SEED = Option(None, int, "N", "Make the run repeatable, and so not private.")


class Options(TypedDict, total=False):
    """The keyword options of a run in this process. The docstring of `fit` explains each."""

    model: Annotated["MakeModel | None", Option()]
    out: Annotated[str | PathLike[str] | None, Option()]
    split: Annotated[int | None, _SPLIT]
    held_out: Annotated["Source | Sequence[Source]", _HELD_OUT]
    images: Annotated[str | PathLike[str] | None, _IMAGES]
    start: Annotated["Run | str | PathLike[str] | None", _START]
    ledger: Annotated[str | PathLike[str] | None, _LEDGER]
    resume: Annotated[bool, Option(False, bool, None, "Go on with a stopped run.")]
    seed: Annotated[int | None, _SEED]
    device: Annotated[str, Option("auto", str, "D", "Where to compute: auto, cpu or cuda[:N].")]
    progress: Annotated[Progress | None, Option()]


OPTIONS: dict[str, Option] = {k: v.__metadata__[0] for k, v in Options.__annotations__.items()}
KEYWORDS = [Parameter(k, Parameter.KEYWORD_ONLY, default=v.default) for k, v in OPTIONS.items()]


def with_defaults(given: Options) -> Options:
    """Fill in the defaults. A misspelt option is refused: a lost `ledger` would go uncharged."""
    if unknown := sorted(set(given) - set(OPTIONS)):
        raise TypeError(f"there is no option {unknown[0]!r}; {suggestion(unknown[0], OPTIONS)}")
    return cast(Options, {name: given.get(name, each.default) for name, each in OPTIONS.items()})


def spelt_out(keywords: Iterable[Parameter]) -> Callable[[Function], Function]:
    """Show these keywords in place of a function's `**options`, to `help` and the commands."""

    def decorate(function: Function) -> Function:
        *own, _ = (written := signature(function)).parameters.values()
        function.__dict__["__signature__"] = written.replace(parameters=[*own, *keywords])
        return function

    return decorate


MAX_ROWS = 2_000_000
"""The most rows of a synthetic table. So many of 50 columns take about 4 GB as they are drawn."""
