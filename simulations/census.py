"""The US Census Bureau's American Community Survey, in the tasks that folktables defines."""

import zipfile
from pathlib import Path

import folktables
import pandas as pd
from folktables.load_acs import _STATE_CODES

from simulations.sources import Unavailable, at_hand, cache, fetch

INCOME_STATES = sorted(set(_STATE_CODES) - {"CA", "FL", "NY", "TX", "PR"})
"""The 46 on which the results were measured."""

# Tables that folktables has already made from the survey, for 2018.
_PREPARED = {
    "ACSIncome": "acs_income_2018/{state}.csv.gz",
    "ACSEmployment": "acs_employment_2018/folk_employment_{state}_2018.csv.gz",
}


def state_table(task: str, year: int, state: str) -> pd.DataFrame:
    """The task's features and label. Blank cells stay blank, and so get a category of their own."""
    problem = getattr(folktables, task, None)
    if not isinstance(problem, folktables.BasicProblem) or state not in _STATE_CODES or year < 2014:
        raise Unavailable(f"folktables has no task {task!r} for {state!r} in {year}")
    if (
        year == 2018
        and task in _PREPARED
        and (file := at_hand(_PREPARED[task].format(state=state)))
    ):
        return pd.read_csv(file)
    source = folktables.ACSDataSource(str(year), "1-Year", "person", _root(year, state))
    people = source.get_data([state], download=False)
    if absent := [name for name in (*problem.features, problem.target) if name not in people]:
        raise Unavailable(f"the survey of {year} has no column {absent[0]}, which {task} needs")
    people = problem._preprocess(people).reset_index(drop=True)
    label = problem.target_transform(people[problem.target])
    table: pd.DataFrame = people[problem.features].assign(**{problem.target: label})
    return table


def label_of(task: str) -> str:
    return str(getattr(folktables, task).target)


def _root(year: int, state: str) -> Path:
    """A folder laid out as folktables wants it. Its own download would hide a failure."""
    code, lower = _STATE_CODES[state], state.lower()
    name = f"psam_p{code}.csv" if year >= 2017 else f"ss{year % 100}p{lower}.csv"
    if local := at_hand(f"acs/{year}/1-Year/{name}"):
        return local.parents[2]
    address = f"{year}/1-Year/csv_p{lower}.zip"
    with zipfile.ZipFile(fetch(f"acs/{address}", "census", address)) as archive:
        archive.extract(name, cache() / "acs" / str(year) / "1-Year")
    return cache() / "acs"
