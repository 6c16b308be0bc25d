"""`flower-raco init`."""

from pathlib import Path
from typing import Annotated

import typer

from flower_raco.cli.console import option, tell


def init(
    data: Annotated[Path, typer.Argument(help="A table like the one to train on.")],
    label: Annotated[str, option("COL", "The column to predict.")],
    positive: Annotated[
        str | None, option("VALUE", "The positive class. All others become the negative one.")
    ] = None,
    group: Annotated[
        list[str] | None, option("COL", "Suggest a constraint by this column, or its bands.")
    ] = None,
    drop: Annotated[list[str] | None, option("COL", "Leave this out.")] = None,
    encoding: Annotated[str, typer.Option(help="Of a CSV file, such as cp1252.")] = "utf-8",
    date_format: Annotated[str | None, option("FORMAT", "Of dates, such as %d/%m/%Y.")] = None,
    decimal: Annotated[str | None, option("MARK", "The decimal mark, if in doubt.")] = None,
    thousands: Annotated[
        str | None, option("MARK", "What separates thousands, if in doubt.")
    ] = None,
    header: Annotated[
        str | None, option("A,B,...", "The columns of a file with no header.")
    ] = None,
) -> None:
    """Print a first job file for a table. Check it: it is read from private data."""
    from flower_raco.tools.draft import WARNING, draft

    names = [name.strip() for name in header.split(",")] if header else []
    given = data, label, positive, group or (), drop or (), encoding, date_format
    found = draft(*given, decimal=decimal, thousands=thousands, header=names)
    typer.echo(found.to_toml().encode(), nl=False)
    for note in found.notes:
        tell(note)
    tell(f"warning: {WARNING}")
