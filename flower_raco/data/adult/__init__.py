"""UCI Adult, the public table of the demo. CREDIT.md, beside this file, names its makers."""

from pathlib import Path

import pandas as pd

JOB = Path(__file__).with_name("job.toml")
"""The path of the demo's job file."""

_COLUMNS = [
    "age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation",
    "relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week",
    "native_country", "income",
]  # fmt: skip


def load_adult() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load UCI Adult, a public census table for predicting whether income exceeds 50K a year.

    The data are by Becker and Kohavi (1996), under CC BY 4.0. They ship with this package, so
    nothing is downloaded.

    Returns:
        The training table and the test table. The label is the column `income`.

    Examples:
        >>> from flower_raco import load_adult
        >>> training, test = load_adult()
        >>> training.shape, test.shape
        ((32561, 15), (16281, 15))
    """
    return _read("adult.data.gz"), _read("adult.test.gz")


def _read(name: str) -> pd.DataFrame:
    """Read one of UCI's files, and remove the full stop that ends the test file's labels."""
    path = Path(__file__).with_name(name)
    table = pd.read_csv(path, names=_COLUMNS, skipinitialspace=True, na_values="?", comment="|")
    return table.assign(income=table["income"].str.rstrip("."))
