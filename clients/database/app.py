"""A Flower app whose sites keep their records in a SQLite table named `records`."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import flower_raco

if TYPE_CHECKING:
    import pandas as pd


def load_table(path: Path) -> "pd.DataFrame":
    """Runs once, at enrolment. Each row must depend on one record alone: no joins to averages."""
    import pandas as pd  # Imported here, so that the training rounds do not pay for it.

    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        # One cell that is not UTF-8 would otherwise fail the enrolment, and so show.
        database.text_factory = lambda text: text.decode(errors="backslashreplace")
        rows = database.execute("SELECT * FROM records")
        # As objects, so that pandas infers no column's type from the records in it.
        return pd.DataFrame(list(rows), columns=[c[0] for c in rows.description], dtype=object)


server = flower_raco.server_app(Path(__file__).with_name("job.toml"))
client = flower_raco.client_app(load_table)
