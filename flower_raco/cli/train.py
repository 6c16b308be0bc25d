"""The commands that spend a budget in this process: `train`, `frontier`, `tune` and the queries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer

from flower_raco.cli.console import flag, option, progress_bar, show, tell
from flower_raco.cli.task import WORDS, Task
from flower_raco.core.base.errors import UserError
from flower_raco.options import OPTIONS, spelt_out
from flower_raco.queries.registry import QUERIES
from flower_raco.shortage import shortage

Out = Annotated[Path, option("DIR", "Where to write the run.")]
Data = Annotated[list[Path], typer.Argument(help="One file for each site.")]
_TEST = option("FILE", "Print exact figures on this file; they are not private.")
Test = Annotated[Path | None, _TEST]

SPENDING = {
    "train": "Train in this process. One file is centralized training; "
    "each further file is a site.",
    "frontier": "Draw the accuracy that each bound costs. "
    "All the points share the job's one epsilon.",
    "tune": "Pick among settings by private scores. The whole search shares the job's one epsilon.",
    **dict.fromkeys(QUERIES, "Answer this private query, at the cost of the job's epsilon."),
    "describe": "Find quantiles, shares and groups' sizes privately, and write the job with tight "
    "bounds. It costs the job's epsilon.",
    "synthesize": "Write a private synthetic table to rehearse on. It costs the job's epsilon.",
}
"""Each command's help."""
_ONLY_FOR = {
    **dict.fromkeys(["bounds", "constraint"], ("frontier",)),
    **dict.fromkeys(["tries", "score"], ("tune",)),
    **dict.fromkeys(["held_out", "start"], ("train",)),
    "test": ("train", "frontier", "tune"),
    "rows": ("synthesize",),
    "command": (),
}
"""The parameters that not every one of these commands has."""


def spending(command: str) -> Callable[..., None]:
    """The function behind one of the commands, with the parameters that suit it."""
    _, *own, _ = signature(_spend).parameters.values()
    every = [*WORDS.values(), *own, *(flag(name) for name in OPTIONS if OPTIONS[name].flag)]
    suited = [each for each in every if command in _ONLY_FOR.get(each.name, SPENDING)]
    return spelt_out(suited)(lambda **given: _spend(command, **given))


def _spend(command: str, /, *, data: Data, out: Out, test: Test = None, **given: Any) -> None:
    from flower_raco.api.fit import in_process
    from flower_raco.api.queries import ask
    from flower_raco.report import text
    from flower_raco.run.scoring import labelled

    task = Task(command=command, **{name: given.pop(name) for name in WORDS if name in given})
    job = task.job()
    options: Any = {name: value for name, value in given.items() if value is not None}
    if (ledger := options.get("ledger")) and not ledger.exists():
        advice = "make one with `flower-raco site ledger --new`"
        raise UserError(f"there is no ledger {ledger}; {advice}")
    tested = [labelled(test, job, options.get("images"), options["device"])] if test else []
    with resumable(out, KeyboardInterrupt), progress_bar(task.doing) as bar:
        options |= {"out": out, "progress": bar}
        if command in QUERIES:
            outcome: Any = ask(command, job, data, options, **task.settings)
        else:
            outcome = in_process(task.coordinator, job, data, options)
    show(outcome)
    if tested:
        show("", text.evaluation(outcome._measure(tested), str(test)))
    tell_where(task, out)


@contextmanager
def resumable(out: Path, stop: type[BaseException]) -> Iterator[None]:
    """If the block stops in this way, or for lack of memory or disk, say how to go on."""
    from flower_raco.run.folder import RunFolder

    try:
        yield
    except BaseException as error:
        advice = "The same command with --resume goes on at no new privacy cost."
        if RunFolder(out).checkpoint.exists():
            if shortage(error):
                error.add_note(advice)
            elif isinstance(error, stop):
                tell(f"Stopped. {advice}")
        raise


def tell_where(task: Task, out: Path) -> None:
    if task.command in QUERIES:
        page = out / "report.html"
        tell(f"The answer is in {out}" + f"; open {page}" * page.exists())
    else:
        tell(f"The run is in {out}; open {out / 'report.html'}")
    if task.command == "frontier":
        tell(f"The plot is {out / 'frontier.png'}, and each bound's model is in {out / 'points'}")
