"""A table with special values, gathered codes, a list, units and dates, whose risks are known."""

from datetime import date

import numpy as np
import pandas as pd
from scipy.special import expit

from helpers import job

DRUGS = {"aspirin": -1.0, "insulin": 1.5, "statin": 0.5}
"""What each listed value adds to the true logit."""
SPECIAL = {-9: 2.0, -8: -1.5}
CHAPTERS = {"diabetes": 1.0, "heart": 0.0, "cancer": -1.0, "other": 0.0}
CODES = {"250.01": "diabetes", "250": "diabetes", "401.9": "heart", "459.9": "heart"}
CODES |= {"C50.1": "cancer", "D49": "cancer", "V45": "other", "460": "other"}
COLUMNS = {
    "visits": {"min": 0, "max": 20, "special": [-9, -8, -7]},
    "drugs": {"any_of": [*DRUGS, "unused"], "separator": ";", "at_most": 3},
    "code": {
        "categories": {
            "diabetes": ["250*"],
            "heart": [{"min": 390, "max": 459}],
            "cancer": [{"min": "C00", "max": "D49"}],
            "other": "*",
        }
    },
    "usage": {"min": 0, "max": 100, "unit": "%"},
    "stay": {"min": 0, "max": 48, "unit": "hours"},
    "left": {"min": date(2020, 1, 1), "max": date(2023, 1, 1), "special": [date(9999, 12, 31)]},
}
"""No row has the special value -7, or lists "unused"."""


def kinds_job(*constraints, data=None, **settings):
    data = {"columns": COLUMNS, "date_format": ["%Y%m%d", "%d%b%Y"], **(data or {})}
    return job(*constraints, data=data, **settings)


def kinds_table(rows, seed=0):
    """Return the rows, with the true `logit` beside the label `y` and a numeric label `cost`."""
    rng = np.random.default_rng(seed)
    visits = rng.binomial(20, 0.25, rows).astype(float)
    logit = (visits - 5) / 4
    kind = rng.choice([0, -9, -8, 1], rows, p=[0.7, 0.15, 0.1, 0.05])
    for value, effect in SPECIAL.items():
        visits[kind == value], logit[kind == value] = value, effect
    visits[kind == 1], logit[kind == 1] = np.nan, 0
    takes = rng.random((rows, len(DRUGS))) < [0.5, 0.3, 0.2]
    code = pd.Series(rng.choice(list(CODES), rows))
    usage, minutes = rng.uniform(0, 100, rows).round(1), rng.integers(0, 48 * 60, rows)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1096, rows), "D")
    is_open = rng.random(rows) < 0.2
    left = np.where(rng.random(rows) < 0.5, days.strftime("%Y%m%d"), days.strftime("%d%b%Y"))
    logit += takes @ list(DRUGS.values()) + code.map(CODES).map(CHAPTERS).to_numpy()
    logit += (usage - 50) / 50 - is_open - 0.3
    cells = {
        "visits": visits,
        "drugs": [";".join(rng.permutation(np.array(list(DRUGS))[row])) for row in takes],
        "code": code,
        "usage": [f"{each}%" for each in usage],
        "stay": [f"{each // 60}h {each % 60}m" for each in minutes],
        "left": np.where(is_open, "99991231", left),
        "logit": logit,
        "cost": [f"${each:.2f}" for each in 100 + 10 * logit + rng.normal(0, 5, rows)],
        "y": np.where(rng.random(rows) < expit(logit), "yes", "no"),
    }
    return pd.DataFrame(cells)
