"""The loader of a site that keeps its records in a SQLite table named `records`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd


def load_table(path: Path) -> pd.DataFrame:
    """Return the table `records` as a data frame.

    If you change the query, each row must still depend on one record alone. For example, do not
    join the rows to an average over the table.

    Args:
        path: The database file, which the site file gives as `data` or `held_out`.
    """
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        # Otherwise one cell that is not UTF-8 would fail the query, which would reveal that cell.
        database.text_factory = lambda text: text.decode(errors="backslashreplace")
        rows = database.execute("SELECT * FROM records")
        # Keep the cells as objects, so that no record affects the type of another record's cell.
        return pd.DataFrame(list(rows), columns=[c[0] for c in rows.description], dtype=object)
