"""UCI Adult, the public table of the demo. CREDIT.md, beside this file, names its makers."""

from pathlib import Path

import pandas as pd

JOB = Path(__file__).with_name("job.toml")

_COLUMNS = [
    "age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation",
    "relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week",
    "native_country", "income",
]  # fmt: skip


def load_adult() -> tuple[pd.DataFrame, pd.DataFrame]:
    """UCI Adult's training and test tables (Becker and Kohavi, 1996; CC BY 4.0)."""
    return _read("adult.data.gz"), _read("adult.test.gz")


def _read(name: str) -> pd.DataFrame:
    path = Path(__file__).with_name(name)
    table = pd.read_csv(path, names=_COLUMNS, skipinitialspace=True, na_values="?", comment="|")
    return table.assign(income=table["income"].str.rstrip("."))
