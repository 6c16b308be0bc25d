"""Public tables, from the folder that `FLOWER_RACO_DATA` names. docs/results.md credits them."""

import os
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import flower_raco

ADULT_JOB = Path(__file__).parent.parent / "strategies" / "raco" / "job.toml"


@dataclass(frozen=True)
class Table:
    data: dict[str, Any]
    """The `[data]` table of a job."""
    sites: list[pd.DataFrame]
    test: pd.DataFrame


def adult() -> Table:
    training, test = flower_raco.load_adult()
    return Table(tomllib.loads(ADULT_JOB.read_text())["data"], [training], test)


def acs_income(states: str = "KS NE IA") -> Table:
    frames = [_census(state) for state in states.split()]
    return _table(frames, "PINCP", numbers=["AGEP", "SCHL", "WKHP"])


def acs_schooling(states: str = "CT NH ME") -> Table:
    """Three classes: no college, some college, and a bachelor's degree or more."""
    frames = [_census(state) for state in states.split()]
    frames = [frame.assign(SCHL=np.digitize(frame["SCHL"], [18, 21])) for frame in frames]
    return _table(frames, "SCHL", numbers=["AGEP", "WKHP"])


def acs_employment() -> Table:
    frame = _read("acs_employment_2018/folk_employment_NY_2018.csv.gz")
    return _table([frame], "ESR", numbers=["AGEP", "SCHL"])


def parkinsons() -> Table:
    """It has only 42 people, so its epsilon is per row."""
    frame = _read("parkinsons/parkinsons_updrs.data.gz").drop(columns="subject#")
    frame["total_UPDRS"] = frame["total_UPDRS"] > 27.576
    return _table([frame], "total_UPDRS", numbers=set(frame.columns) - {"sex"})


def _census(state: str) -> pd.DataFrame:
    frame = _read(f"acs_income_2018/{state}.csv.gz").drop(columns="POBP")
    return frame.assign(OCCP=frame["OCCP"] // 500)


def _read(name: str) -> pd.DataFrame:
    if "FLOWER_RACO_DATA" not in os.environ:
        raise SystemExit(f"set FLOWER_RACO_DATA to the folder that holds {name}")
    return pd.read_csv(Path(os.environ["FLOWER_RACO_DATA"], name))


def _table(frames: list[pd.DataFrame], label: str, numbers: Iterable[str]) -> Table:
    """Every fourth row is held out. The data is public, so the schema may be read off it."""
    rows, numbers = pd.concat(frames), set(numbers)
    columns = {
        str(name): {"min": float(cells.min()), "max": float(cells.quantile(0.995))}
        if name in numbers
        else {"categories": sorted(cells.unique().tolist())}
        for name, cells in rows.drop(columns=label).items()
    }
    data = {"label": label, "classes": sorted(rows[label].unique().tolist()), "columns": columns}
    sites = [frame[frame.index % 4 != 3] for frame in frames]
    return Table(data, sites, rows[rows.index % 4 == 3])
