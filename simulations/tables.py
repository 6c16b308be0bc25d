"""Public tables. docs/simulations.md credits them."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import flower_raco
from simulations import census
from simulations.sources import at_hand, fetch

JOBS = Path(__file__).parent / "jobs"
ADULT_JOB = Path(__file__).parent.parent / "strategies" / "raco" / "job.toml"

_HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
_HOSPITAL_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"),
    *("thalach", "exang", "oldpeak", "slope", "ca", "thal", "num"),
)
_CREDIT_COLUMNS = (
    *("ID", "LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE"),
    *(f"PAY_{month}" for month in (0, 2, 3, 4, 5, 6)),
    *(f"{kind}_AMT{month}" for kind in ("BILL", "PAY") for month in range(1, 7)),
    "default payment next month",
)
_DIABETES_NUMBERS = (
    *("time_in_hospital", "num_lab_procedures", "num_procedures", "num_medications"),
    *("number_outpatient", "number_emergency", "number_inpatient", "number_diagnoses"),
)
_DIABETES_CODES = (
    *("race", "gender", "age", "admission_type_id", "discharge_disposition_id"),
    *("admission_source_id", "A1Cresult", "insulin", "metformin", "change", "diabetesMed"),
)
_CENSUS_NUMBERS = ("AGEP", "SCHL", "WKHP", "PINCP", "JWMNP", "POVPIP")


@dataclass(frozen=True)
class Table:
    data: dict[str, Any]
    """The `[data]` table of a job."""
    sites: list[pd.DataFrame]
    test: pd.DataFrame


@cache
def adult() -> Table:
    training, test = flower_raco.load_adult()
    return Table(_data_of(ADULT_JOB), [training], test)


def acs(task: str, states: Iterable[str], year: int = 2018) -> Table:
    """Any of folktables' tasks, with one site for each state."""
    frames = [census.state_table(task, year, state) for state in states]
    return _table(frames, census.label_of(task), _CENSUS_NUMBERS)


@cache
def acs_income(states: str = "KS NE IA") -> Table:
    return _table(_incomes(states), "PINCP", numbers=["AGEP", "SCHL", "WKHP"])


@cache
def acs_income_in_full(states: str = "PA VA") -> Table:
    """With every occupation and place of birth, which makes about 800 features."""
    frames = [census.state_table("ACSIncome", 2018, state) for state in states.split()]
    return _table(frames, "PINCP", numbers=["AGEP", "SCHL", "WKHP"])


@cache
def acs_marriage(states: str = "MN WI") -> Table:
    """Three classes: married, never married, and the rest. The household's ties are left out."""
    frames = [
        frame.drop(columns="RELP").assign(MAR=frame["MAR"].map({1: 0, 5: 1}).fillna(2).astype(int))
        for frame in _incomes(states)
    ]
    return _table(frames, "MAR", numbers=["AGEP", "SCHL", "WKHP"])


@cache
def heart_diabetes() -> Table:
    """The heart survey's first 60,000 rows, with diabetes of any stage as the label."""
    rows = pd.concat([*heart().sites, heart().test]).sort_index().head(60_000)
    numbers = ["BMI", "GenHlth", "MentHlth", "PhysHlth", "Age", "Education", "Income"]
    return _table([rows.assign(Diabetes=rows["Diabetes"] > 0)], "Diabetes", numbers)


@cache
def acs_schooling(states: str = "CT NH ME") -> Table:
    """Three classes: no college, some college, and a bachelor's degree or more."""
    frames = [frame.assign(SCHL=np.digitize(frame["SCHL"], [18, 21])) for frame in _incomes(states)]
    return _table(frames, "SCHL", numbers=["AGEP", "WKHP"])


@cache
def acs_hours(states: str = "AL AZ NM OK WA") -> Table:
    """A regression, on the hours worked in a week."""
    table = _table(_incomes(states), "WKHP", numbers=["AGEP", "SCHL"])
    return replace(
        table, data={"label": "WKHP", "range": [1, 99], "columns": table.data["columns"]}
    )


@cache
def acs_employment() -> Table:
    return acs("ACSEmployment", ["NY"])


@cache
def raw_heart() -> pd.DataFrame:
    name = "heart_brfss2015/heart_disease_health_indicators_BRFSS2015"
    address = "alexteboul/heart-disease-health-indicators-dataset"
    return pd.read_csv(at_hand(f"{name}.csv.gz") or fetch(f"{name}.zip", "kaggle", address))


@cache
def heart() -> Table:
    return Table(_data_of(JOBS / "heart-false-negatives.toml"), *_split([raw_heart()]))


@cache
def heart_hospitals() -> Table:
    """Four real sites, with 920 patients in all."""

    def hospital(name: str) -> pd.DataFrame:
        file = f"processed.{name}.data"
        path = fetch(
            f"heart_uci/{file}", "uci", f"ml/machine-learning-databases/heart-disease/{file}"
        )
        frame = pd.read_csv(path, names=_HOSPITAL_COLUMNS, na_values="?")
        return frame.assign(num=frame["num"] > 0)

    numbers = ["age", "trestbps", "chol", "thalach", "oldpeak", "ca"]
    return _table([hospital(name) for name in _HOSPITALS], "num", numbers)


@cache
def raw_credit_default() -> pd.DataFrame:
    name = "credit_default/default_of_credit_card_clients.csv"
    path = at_hand(f"{name}.gz") or fetch(name, "uci", "static/public/350/data.csv")
    return pd.read_csv(path, header=0, names=_CREDIT_COLUMNS)


@cache
def credit_default() -> Table:
    frame = raw_credit_default().drop(columns="ID")
    numbers = set(_CREDIT_COLUMNS) - {"SEX", "EDUCATION", "MARRIAGE", "PAY_0", "PAY_2"}
    return _table([frame], _CREDIT_COLUMNS[-1], numbers)


@cache
def parkinsons() -> Table:
    """It has only 42 people, so its epsilon is per row."""
    name = "parkinsons/parkinsons_updrs.data"
    address = "ml/machine-learning-databases/parkinsons/telemonitoring/parkinsons_updrs.data"
    frame = pd.read_csv(at_hand(f"{name}.gz") or fetch(name, "uci", address)).drop(
        columns="subject#"
    )
    frame["total_UPDRS"] = frame["total_UPDRS"] > 27.576
    return _table([frame], "total_UPDRS", numbers=set(frame.columns) - {"sex"})


def _diabetes_file() -> Path:
    name = "diabetes_130/diabetic_data.csv"
    return at_hand(f"{name}.gz") or fetch(name, "uci", "static/public/296/data.csv")


@cache
def raw_diabetes() -> pd.DataFrame:
    return pd.read_csv(_diabetes_file(), dtype=str, keep_default_na=False)


@cache
def diabetes() -> Table:
    """Readmission within 30 days. Every fourth patient is held out, with all of their visits."""
    columns = [*_DIABETES_NUMBERS, *_DIABETES_CODES, "readmitted", "patient_nbr"]
    frame = pd.read_csv(_diabetes_file(), usecols=columns, na_values="?")
    frame["readmitted"] = frame["readmitted"] == "<30"
    frame["gender"] = frame["gender"].where(frame["gender"].isin(["Female", "Male"]))
    data = _table([frame.drop(columns="patient_nbr")], "readmitted", _DIABETES_NUMBERS).data
    is_held_out = frame["patient_nbr"].rank(method="dense") % 4 == 3
    return Table(data | {"person": "patient_nbr"}, [frame[~is_held_out]], frame[is_held_out])


BY_NAME = {
    "adult": adult,
    "income": acs_income,
    "hours": acs_hours,
    "employment": acs_employment,
    "heart": heart,
    "heart-hospitals": heart_hospitals,
    "credit-default": credit_default,
    "parkinsons": parkinsons,
    "diabetes": diabetes,
}


def _incomes(states: str) -> list[pd.DataFrame]:
    """Without the place of birth, and with occupations in twenty bands."""
    frames = (census.state_table("ACSIncome", 2018, state) for state in states.split())
    return [frame.drop(columns="POBP").assign(OCCP=frame["OCCP"] // 500) for frame in frames]


def _data_of(job: Path) -> dict[str, Any]:
    data: dict[str, Any] = tomllib.loads(job.read_text())["data"]
    return data


def _table(frames: list[pd.DataFrame], label: str, numbers: Iterable[str]) -> Table:
    """The data is public, so the schema may be read off it."""
    rows, numbers = pd.concat(frames), set(numbers)
    columns = {
        str(name): {"min": float(cells.min()), "max": float(cells.quantile(0.995))}
        if name in numbers
        else {"categories": sorted(cells.dropna().unique().tolist())}
        for name, cells in rows.drop(columns=label).items()
        if cells.nunique() > 1
    }
    data = {"label": label, "classes": sorted(rows[label].unique().tolist()), "columns": columns}
    return Table(data, *_split(frames))


def _split(frames: list[pd.DataFrame]) -> tuple[list[pd.DataFrame], pd.DataFrame]:
    """Every fourth row is held out."""
    rows = pd.concat(frames)
    return [frame[frame.index % 4 != 3] for frame in frames], rows[rows.index % 4 == 3]
