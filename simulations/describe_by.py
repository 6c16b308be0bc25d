"""How well `describe --by` estimates each group's figures, from bounds that are far too wide."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels


class Case(NamedTuple):
    table: Callable[[], tables.Table]
    by: str
    rows: int | None = None
    """How many of the first site's rows to keep. By default, all rows of all sites."""


CASES = {
    "adult-sex": Case(tables.adult, "sex"),
    "adult-race": Case(tables.adult, "race"),
    "adult-2000": Case(tables.adult, "income", 2_000),
    "adult-500": Case(tables.adult, "income", 500),
    "income-sites": Case(tables.acs_income, "@site"),
}
_PRIVACY = {"epsilon": 1.0, "delta": 1e-5}
_WIDE = {"min": -1e6, "max": 1e6}
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
_FIGURES = "share", "mean", "sd", "quartile", "distance"
_UNRELATED, _CATEGORIES = "unrelated", 100
"""A column of random categories that is added to each table, and should never be a proxy."""
_ROUNDING = 1e-5


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """For each figure: the share that is not unknown, and how often its 95% interval covers."""
    trials = runner.sweep("describe_by", _trial, grid(case=names, seed=runner.seeds(20)))
    sums = trials.drop(columns="seed").groupby("case", sort=False).sum(numeric_only=True)
    by_case = trials.groupby("case", sort=False)
    summary = by_case.agg(rows=("rows", "max"), false_proxies=("false_proxy", "sum"))
    summary["strongest"] = by_case["strongest"].agg(lambda names: names.mode()[0])
    figure, (axes,) = panels(1)
    for name in _FIGURES:
        summary[f"{name}_known"] = sums[f"{name}_known"] / sums[f"{name}_all"]
        summary[f"{name}_covered"] = sums[f"{name}_covered"] / sums[f"{name}_known"]
        axes.plot(summary.index, summary[f"{name}_covered"], "o", markersize=4, label=name)
    axes.axhline(0.95, color="0.3", lw=1)
    axes.set(ylabel="share of the intervals that cover")
    axes.legend()
    runner.draw("describe_by", figure)
    return summary.round(3).reset_index()


def _trial(case: str, seed: int) -> Row:
    make, by, most = CASES[case]
    table, random = make(), np.random.default_rng(seed)
    sites = [table.sites[0].sample(most, random_state=seed)] if most else table.sites
    sites = [s.assign(**{_UNRELATED: random.integers(_CATEGORIES, size=len(s))}) for s in sites]
    columns = {name: _WIDE if "min" in own else own for name, own in table.data["columns"].items()}
    columns[_UNRELATED] = {"categories": list(range(_CATEGORIES))}
    job = {"data": table.data | {"columns": columns}, "privacy": _PRIVACY}
    found = raco.describe(job, sites, by=by, seed=seed)
    exact = raco.describe(job | {"privacy": _PRIVACY | {"epsilon": np.inf}}, sites, by=by)
    assert found.by_group is not None
    assert found.distances is not None
    assert exact.by_group is not None
    rows = pd.concat(sites)
    if by == "@site":
        groups = dict(zip(found.report["site_names"], sites, strict=True))
    else:
        groups = {str(name): own for name, own in rows.groupby(by)}
    shares = found.by_group.merge(exact.by_group, on=["column", "figure", "of", "group"])
    shares = shares[(shares["figure"] == "share") & shares["group"].isin(groups)]
    checks = [("share", *row) for row in shares[["low_x", "high_x", "estimate_y"]].to_numpy()]
    checks += _of_numbers(found.by_group, groups)
    for row in found.distances.to_dict("records"):
        if "categories" in columns.get(row["column"], ()):
            checks.append(("distance", row["low"], row["high"], _distance(row["column"], groups)))
    proxies = found.proxies or ["none"]
    result: Row = {"rows": len(rows), "strongest": proxies[0], "false_proxy": _UNRELATED in proxies}
    for name in _FIGURES:
        low, high, value = np.array([each[1:] for each in checks if each[0] == name]).T
        is_covered = (low - _ROUNDING <= value) & (value <= high + _ROUNDING)
        counts = {"all": len(low), "known": np.isfinite(low).sum(), "covered": is_covered.sum()}
        result |= {f"{name}_{key}": int(count) for key, count in counts.items()}
    return result


def _of_numbers(
    found: pd.DataFrame, groups: dict[str, pd.DataFrame]
) -> Iterator[tuple[str, float, float, float]]:
    """Yield the kind, the interval and the exact value of each mean, deviation and quartile."""
    for group, rows in groups.items():
        own = found[found["group"] == group]
        for column in own.loc[own["figure"] == "mean", "column"]:
            figures = own[own["column"] == column].set_index("figure")
            clamped = rows[column].clip(*figures["estimate"][["lower_limit", "upper_limit"]])
            exact = {"mean": clamped.mean(), "sd": clamped.std()}
            exact |= {name: rows[column].quantile(q, "nearest") for name, q in _QUARTILES.items()}
            for name, value in exact.items():
                kind = "quartile" if name in _QUARTILES else name
                yield kind, figures["low"][name], figures["high"][name], value


def _distance(column: str, groups: dict[str, pd.DataFrame]) -> float:
    """Return a column's largest total variation distance between any two groups."""
    shares = [rows[column].value_counts(normalize=True, dropna=False) for rows in groups.values()]
    return max(float(a.sub(b, fill_value=0).abs().sum()) / 2 for a, b in combinations(shares, 2))
