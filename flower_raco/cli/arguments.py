"""The arguments and flags that several commands share, as types to annotate parameters with."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flower_raco.options import MAX_ROWS


def option(metavar: str | None, text: str, *flags: str, **limits: Any) -> Any:
    """Return the typer declaration of a flag.

    Args:
        metavar: The placeholder for the flag's value in `--help`, such as FILE, or None for a flag
            without a value.
        text: The help text.
        *flags: The flag as it is typed, such as `--set`. By default, the parameter's name.
        **limits: `min` and `max`, the lowest and highest value that a numeric flag accepts.
    """
    return typer.Option(*flags, metavar=metavar, help=text, **limits)


def argument(metavar: str, text: str) -> Any:
    """Return the typer declaration of a positional argument.

    Args:
        metavar: The argument's placeholder in the usage line, such as JOB.
        text: The help text.
    """
    return typer.Argument(metavar=metavar, help=text)


JobFile = Annotated[Path, argument("JOB", "The job file.")]
Changes = Annotated[
    list[str] | None, option("KEY=VALUE", "Override a job key, as in privacy.epsilon=3.", "--set")
]
AsJson = Annotated[bool, option(None, "Print JSON instead of a table.", "--json")]
Out = Annotated[Path, option("DIR", "The folder to write the result to.")]
Sites = Annotated[int | None, option("N", "The number of sites, if the job does not say.", min=1)]
Certificate = Annotated[Path | None, option("FILE", "The SuperLink's TLS certificate, or its CA.")]

# How a job is run.
Data = Annotated[list[Path], argument("DATA...", "A table or site file for each simulated site.")]
Test = Annotated[Path | None, option("FILE", "Print exact, non-private metrics on this file.")]
_SPLIT = "Split one file over simulated sites: N, COLUMN or N,skew=COLUMN[,alpha=A]."
Split = Annotated[str | None, option("HOW", _SPLIT)]
Images = Annotated[Path | None, option("DIR", "Root of the image paths. Default: DATA's folder.")]
Start = Annotated[Path | None, option("RUN", "Warm-start from this earlier run.", "--from")]
Ledger = Annotated[Path | None, option("FILE", "Charge the privacy cost to this ledger.")]
Resume = Annotated[bool, option(None, "Continue the stopped run in --out.", "--resume")]
Seed = Annotated[int | None, option("N", "Make the run repeatable, and so not private.")]
Device = Annotated[str, option("D", "Where to compute: auto, cpu or cuda[:N].")]

# What is done with a job. These are the fields of `Task`.
Command = Annotated[str, argument("[TASK]", "train, frontier, tune, validate or a query.")]
Bounds = Annotated[
    str | None, option("A,B,...", "For frontier: bounds to try. Default: four near the job's.")
]
Constraint = Annotated[int, option("N", "For frontier: the constraint to vary, counting from 1.")]
_TRY = "For tune: the values to try, as in strategy.learning_rate=1,3,10."
Tries = Annotated[list[str] | None, option("KEY=A,B,...", _TRY, "--try")]
Score = Annotated[
    str | None,
    option("NAME", "For tune: accuracy, mean-class, worst-class or cost (default with costs)."),
]
_ROWS = "For synthesize: the rows to write. Default: the private estimate of the row count."
Rows = Annotated[int | None, option("N", _ROWS, min=1, max=MAX_ROWS)]
By = Annotated[str | None, option("COL", "For describe: compare the groups of a column, or @site.")]
K = Annotated[int | None, option("N", "Required for cluster: how many to find, 2 to 100.", "--k")]
Rank = Annotated[int | None, option("R", "For cluster: find subspaces of this rank, not centres.")]
Run = Annotated[Path | None, option("RUN", "For validate: the folder of a finished run.", "--run")]
Predictions = Annotated[str | None, option("COL", "For validate: a model's predicted classes.")]
_SCORES = "For validate: a model's probability of the second class. Repeat it for more classes."
Scores = Annotated[list[str] | None, option("COL", _SCORES)]
_THRESHOLD = "For validate: predict the second class from this score on. Default: 0.5."
Threshold = Annotated[float | None, option("P", _THRESHOLD)]
_NO_LABELS = "For validate: read no labels, and check only what needs none."
NoLabels = Annotated[bool, option(None, _NO_LABELS, "--no-labels")]
BySite = Annotated[bool, option(None, "Also report each site's own figures, to all.", "--by-site")]
