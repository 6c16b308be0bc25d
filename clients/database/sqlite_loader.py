"""The loader of a site that keeps its records in a SQLite table named `records`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd


def load_table(path: Path) -> pd.DataFrame:
    """Each row must depend on one record alone: no joins to averages."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        # One cell that is not UTF-8 would otherwise fail the whole table, and so show.
        database.text_factory = lambda text: text.decode(errors="backslashreplace")
        rows = database.execute("SELECT * FROM records")
        # As objects, so that pandas infers no column's type from the records in it.
        return pd.DataFrame(list(rows), columns=[c[0] for c in rows.description], dtype=object)
