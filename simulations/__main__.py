"""`python -m simulations NAME`."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco import UserError
from simulations.flower_processes import OFFLINE
from simulations.runner import FAILURE, Runner
from simulations.sources import Unavailable

if TYPE_CHECKING:
    import pandas as pd

EXPERIMENTS = {
    "satisfaction": "How often the default settings meet a bound, and at what accuracy.",
    "population": "Whether bounds and intervals hold on new records, with few rows to train on.",
    "set_aside": "An MLP's verdicts on new records, with people set aside and without.",
    "models": "The linear and additive models, beside DP-EBM and models that are not private.",
    "pairs": "The pairs model beside the additive one, with no constraint and with some.",
    "reasons": "How often retraining keeps the top reason, and what monotone columns cost.",
    "bands": "How often an effect's band covers the mean of 50 retrainings.",
    "rows": "The AUC against the number of rows, beside DP-SGD, DP-EBM and no privacy.",
    "drafts": "The AUC of the job that `init` drafts from a raw table, with no editing.",
    "uneven": "Rare outcomes, uneven classes, a bound on few rows, and a telling blank.",
    "risks": "The risks, the AUC and the export, set against the test rows.",
    "calibration": "Probabilities, the AUC's interval and warnings, on small and rare tables.",
    "validation": "The intervals of validated boosted trees, set against other rows.",
    "drift": "How often a validation reports a shift, with one planted and with none.",
    "within": "Four fifths by age at each of several lenders, with `within` and without it.",
    "weights": "Whole weights beside repeated rows, intervals under skewed weights, a loose max.",
    "costs": "The test cost under `[costs]`, beside logistic regression without privacy.",
    "updating": "A start from an earlier run on a few new rows, beside a start from nothing.",
    "adapting": "A shared model that is adapted to small sites, beside each site alone.",
    "pretrained": "Text and images through a frozen encoder, beside the same without privacy.",
    "queries": "A described job and a synthetic table, beside a well-written job on real rows.",
    "describe_by": "How often a table by group knows its figures, and its intervals cover.",
    "clusters": "How well known clusters are found, and a floor on a planted segment.",
    "pure": "The accuracy and a recall floor with a delta of zero, beside the usual delta.",
    "site_unit": "Accuracy with each of up to 1,000 sites as the unit of privacy.",
    "clipping": "The four clipping rules, with the floor and the constant tuned alike.",
    "clipping_cnn": "The same with the clipping paper's CNN on Skewed MNIST. It needs a GPU.",
    "tuning": "The four clipping rules, with the search for a learning rate charged too.",
    "tradeoff": "Accuracy against the parity gap, beside other methods and the papers.",
    "federation": "Accuracy against the number of sites and of rounds, in each trust mode.",
    "baselines": "Flower's FedAvg, its DP wrapper and Opacus at each site, beside this package.",
    "dropouts": "A training that ten of thirty sites leave, beside one on the twenty alone.",
    "qop": "QOP on real tables, the paper's comparison, and its solvers.",
    "celeba": "The ResNet-16 under a parity bound. It needs a GPU and your copy of the data.",
    "many_sites": "A step's time in one process, beside that with a mask for every pair of sites.",
    "speed": "A private step beside Opacus's and a plain one.",
    "end_to_end": "The time from a file to a model of a given accuracy, beside Opacus's.",
    "end_to_end_search": "The search for the settings that `end_to_end` times.",
}

Cases = Annotated[list[str] | None, typer.Argument(help="Cases; by default, all.")]
Quick = Annotated[bool, typer.Option("--quick", help="A tiny form, to see it run.")]
DeviceName = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Out = Annotated[Path, typer.Option(help="Where to write the CSV and plot.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (UserError, Unavailable) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _print(summary: "pd.DataFrame", as_json: bool) -> None:
    typer.echo(summary.to_json(orient="records") if as_json else summary.to_string(index=False))
    if FAILURE in summary:
        raise typer.Exit(1)


def _require_known(names: list[str], known: Collection[str]) -> None:
    if unknown := set(names) - set(known):
        raise UserError(f"there is no {min(unknown)!r}; choose from {', '.join(known)}")


def _command(name: str) -> Callable[..., None]:
    def command(
        only: Cases = None,
        quick: Quick = False,
        device: DeviceName = "auto",
        out: Out = Path("runs"),
        workers: Annotated[int, typer.Option(min=1, help="Trials to run at once.")] = 1,
        seeds: Annotated[int | None, typer.Option(min=1, help="Seeds for each point.")] = None,
        as_json: AsJson = False,
    ) -> None:
        experiment = import_module(f"simulations.{name}")
        with _refusing():
            _require_known(only or [], experiment.CASES)
            runner = Runner(out, quick, device, workers, seeds)
            summary = experiment.run(runner, only or list(experiment.CASES))
        _print(summary, as_json)

    return command


for _name, _help in EXPERIMENTS.items():
    app.command(_name, help=_help)(_command(_name))


@app.command()
def scale(
    only: Cases = None,
    quick: Quick = False,
    out: Out = Path("runs"),
    peer: Annotated[Path | None, typer.Option(help="Another checkout to measure too.")] = None,
    as_json: AsJson = False,
) -> None:
    """CPU time and peak memory of whole trainings, as the rows, sites and categories grow."""
    experiment = import_module("simulations.scale")
    with _refusing():
        _require_known(only or [], experiment.CASES)
        summary = experiment.run(Runner(out, quick), only or list(experiment.CASES), peer)
    _print(summary, as_json)


@app.command()
def widths(
    only: Annotated[
        list[int] | None, typer.Argument(min=1, help="Hidden widths; by default, 4 to 260.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Every number of classes for each.")] = False,
    quick: Quick = False,
    device: DeviceName = "auto",
    out: Out = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """An MLP's step beside that of one whose width is the next multiple of 16."""
    experiment = import_module("simulations.widths")
    with _refusing():
        summary = experiment.run(Runner(out, quick, device), only or [], full)
    _print(summary, as_json)


@app.command()
def export(name: str, out: Path = Path("runs")) -> None:
    """Write a public table as CSV files, one for each site and one to test on."""
    loaders = import_module("simulations.tables").BY_NAME
    with _refusing():
        _require_known([name], loaders)
        table = loaders[name]()
    out.mkdir(parents=True, exist_ok=True)
    for part, frame in [*enumerate(table.sites, 1), ("test", table.test)]:
        frame.to_csv(out / f"{name}-{part}.csv", index=False)
        typer.echo(out / f"{name}-{part}.csv")


@app.command()
def deployment(steps: int | None = None, sites: int = 3, as_json: AsJson = False) -> None:
    """Time the demo's job on serving sites and on SuperNodes, beside an app that does nothing."""
    _print(import_module("simulations.deployment").run(steps, sites), as_json)


@app.command()
def timing(tries: int = 200, as_json: AsJson = False) -> None:
    """Guess from the time of a site's replies whether it holds one record."""
    _print(import_module("simulations.timing").run(tries), as_json)


if __name__ == "__main__":
    os.environ.update(OFFLINE)
    app()
