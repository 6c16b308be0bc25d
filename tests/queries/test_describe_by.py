"""`describe --by`, beside pandas's own statistics of each group."""

from datetime import date
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import UserError, describe, load_adult
from flower_raco.job.planning import make_plan
from flower_raco.queries.asking import QueryCoordinator

from helpers import COLUMNS, PARITY, job, stop_after, table

WIDE = {"min": -1e6, "max": 1e6}
QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
KINDS = COLUMNS | {
    "age": WIDE | {"special": [-9]},
    "amount": {"min": 0, "max": 1e9, "scale": "log"},
    "capped": {"from": "score", "min": -1, "max": 1},
    "day": {"min": date(1, 1, 1), "max": date(9999, 1, 1)},
    "drugs": {"any_of": ["a", "b", "c"], "separator": ";", "at_most": 3},
    "band": {"from": "score", "bands": [0], "feature": False},
}
EXACT = {"epsilon": float("inf")}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")


def mixed(count=1500):
    rows, rng = table(count), np.random.default_rng(1)
    is_male = rows["sex"].eq("M")
    return rows.assign(
        age=rows["age"].mask(rng.random(count) < 0.1, -9).mask(rng.random(count) < 0.1 * is_male),
        amount=rng.lognormal(7 + is_male, 1) * (rng.random(count) < 0.6),
        day=pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(2000, size=count), "D"),
        drugs=np.where(
            rng.random(count) < 0.2 + 0.5 * is_male, "a;b", rng.choice(["b", ""], count)
        ),
        sex=rows["sex"].mask(rng.random(count) < 0.05, rng.choice(["", "X"], count)),
    )


def figures(found, field="estimate"):
    return found.by_group.set_index(["group", "column", "figure", "of"])[field].to_dict()


def distance(first, second):
    shares = (each.value_counts(normalize=True, dropna=False) for each in (first, second))
    return pd.Series.sub(*shares, fill_value=0).abs().sum() / 2


@pytest.mark.parametrize("by", ["y", "sex", "@site"])
def test_without_noise_every_figure_is_that_of_pandas(by):
    rows = mixed()
    sites = [rows[rows["score"] < 0], rows[rows["score"].between(0, 1)], rows[rows["score"] > 1]]
    found = describe(job(PARITY, data={"columns": KINDS}, **EXACT), sites, by=by)
    groups = {
        "y": {name: rows[rows["y"] == name] for name in ("no", "yes")},
        "sex": {name: rows[rows["sex"] == name] for name in "FM"},
        "@site": dict(zip(found.report["site_names"], sites, strict=True)),
    }[by]
    others = {"(empty or other)": rows[rows["sex"].isin(["", "X"])]} if by == "sex" else {}
    got, everyone = figures(found), {"(all)": rows, **groups, **others}
    assert list(found.by_group["group"].unique()) == list(everyone)
    for group, own in everyone.items():
        assert got[group, "", "size", ""] == len(own)
        assert got[group, "region", "count", "west"] == own["region"].eq("west").sum()
        shares = {
            ("region", "share", "west"): own["region"].eq("west"),
            ("drugs", "share", "b"): own["drugs"].str.contains("b"),
            ("drugs", "empty", ""): own["drugs"].eq(""),
            ("age", "share", "-9"): own["age"].eq(-9),
            ("age", "empty", ""): own["age"].isna(),
            ("capped", "at_bounds", ""): own["score"].abs().ge(1),
        } | ({} if by == "y" else {("y", "share", "yes"): own["y"].eq("yes")})
        for key, cells in shares.items():
            assert got[group, *key] == pytest.approx(cells.mean(), abs=1e-5)
        numbers = {
            "age": own["age"][own["age"] > 0],
            "amount": own["amount"],
            "capped": own["score"].clip(-1, 1),
            "day": (own["day"] - pd.Timestamp("1970-01-01")).dt.days,
        }
        for name, cells in numbers.items():
            near = {"rel": 1e-4, "abs": 0.1 if name == "day" else 1e-3}
            assert got[group, name, "filled", ""] == len(cells)
            assert got[group, name, "mean", ""] == pytest.approx(cells.mean(), **near)
            assert got[group, name, "sd", ""] == pytest.approx(cells.std(), **near)
            for figure, level in QUARTILES.items():
                low, high = cells.quantile([level - 0.03, level + 0.03])
                assert low - 0.02 <= got[group, name, figure, ""] <= high + 0.02
        assert got[group, "amount", "q1", ""] == 0
    assert figures(found, "date")["(all)", "day", "mean", ""] == str(
        rows["day"].mean().round("D").date()
    )
    distances, pairs = (
        found.distances.set_index("column")["distance"],
        [*combinations(groups.values(), 2)],
    )
    by_region = max(distance(a["region"], b["region"]) for a, b in pairs)
    by_drug = max(
        distance(a["drugs"].str.contains(drug), b["drugs"].str.contains(drug))
        for a, b in pairs
        for drug in ("a", "b", "^$")
    )
    assert distances[["region", "drugs"]].tolist() == pytest.approx([by_region, by_drug], abs=1e-4)
    assert set(found.proxies) >= {"y": {"score"}, "sex": {"drugs"}, "@site": {"score", "band"}}[by]
    assert not {"y", "region", "day", by} & set(found.proxies)


def test_people_count_once_and_a_regressions_label_is_described():
    rows = table(600).assign(id=np.arange(600) ** 2 // 3000)
    data = {
        "label": "age",
        "range": [-1e6, 1e6],
        "person": "id",
        "columns": {"sex": COLUMNS["sex"]},
    }
    found = describe({"data": data, "privacy": job(**EXACT).privacy}, rows, by="sex")
    women = rows.assign(weight=1 / rows.groupby("id")["id"].transform("size")).query("sex == 'F'")
    got = figures(found)
    assert got["F", "", "size", ""] == pytest.approx(women["weight"].sum(), abs=0.05)
    mean = np.average(women["age"], weights=women["weight"])
    assert got["F", "age (label)", "mean", ""] == pytest.approx(mean, abs=1e-3)
    assert list(found.distances["column"]) == ["age (label)"]


@pytest.mark.integration
def test_the_stated_noise_is_the_real_error_and_an_unrelated_column_is_no_proxy():
    rows = mixed(5000).assign(code=np.random.default_rng(2).integers(100, size=5000))
    columns = {"score": WIDE, "region": COLUMNS["region"], "code": {"categories": [*range(100)]}}
    groups = {"(all)": rows, **dict(list(rows.groupby("y")))}
    errors, distances = {name: [] for name in ("size", "share", "mean", "sd", "median")}, []
    for seed in range(20):
        found = describe(job(data={"columns": columns}), rows, by="y", seed=seed)
        got, noise = figures(found), figures(found, "noise")
        for group, own in groups.items():
            limits = (got[group, "score", f"{end}_limit", ""] for end in ("lower", "upper"))
            score = own["score"].clip(*limits)
            exact = {
                ("", "size", ""): len(own),
                ("region", "share", "west"): own["region"].eq("west").mean(),
            }
            exact |= {("score", "mean", ""): score.mean(), ("score", "sd", ""): score.std()}
            exact |= {("score", "median", ""): score.median()}
            for key, value in exact.items():
                errors[key[1]].append((got[group, *key] - value) / noise[group, *key])
            assert score.mean() == pytest.approx(own["score"].mean(), abs=0.02)
        assert found.proxies == ["score"]
        distances.append(found.distances.set_index("column").loc["code"])
    for name, each in errors.items():
        assert 0.65 < np.sqrt(np.mean(np.square(each))) < 1.3, name
    code, exact = pd.DataFrame(distances), distance(groups["no"]["code"], groups["yes"]["code"])
    assert code["distance"].mean() < exact < 0.15  # Uncorrected, the noise makes it about 0.45.
    assert (code["low"].le(exact) & code["high"].ge(exact)).all()


def test_relationship_is_the_strongest_proxy_of_sex_in_adult():
    rows = load_adult()[0]
    names = "sex", "relationship", "race", "workclass"
    columns = {name: {"categories": sorted(rows[name].dropna().unique())} for name in names}
    data = {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns | {"age": WIDE}}
    found = describe({"data": data, "privacy": job().privacy}, rows, by="sex", seed=0)
    exact = distance(*(own["relationship"] for _, own in rows.groupby("sex")))
    assert found.proxies == ["relationship"]
    assert found.distances["distance"][0] == pytest.approx(exact, abs=0.01)


def test_a_group_too_small_to_measure_is_unknown():
    rows = table(500).assign(y=["yes"] * 10 + ["no"] * 490, none=None)
    columns = {"age": WIDE, "sex": COLUMNS["sex"], "none": WIDE}
    found = describe(job(data={"columns": columns}), rows, by="y", seed=0)
    got = figures(found)
    assert got["no", "age", "mean", ""] == pytest.approx(rows["age"].mean(), abs=5)
    unknown = [("yes", "age", each, "") for each in ("mean", "sd", "median", "empty")]
    unknown += [("yes", "sex", "share", "F"), ("no", "none", "mean", ""), ("no", "none", "q1", "")]
    assert np.isnan([got[key] for key in unknown]).all()
    assert found.distances["distance"].isna().all()
    assert "left out of the distances: 'yes'." in " ".join(repr(found).split())


def test_a_mean_is_right_or_unknown_if_only_the_zeros_stand_out_from_the_noise():
    rng = np.random.default_rng(0)
    rows = table(500).assign(cost=rng.exponential(5, 500) * (rng.random(500) < 0.4))
    asked = job(data={"columns": COLUMNS | {"cost": {"min": 0, "max": 30}}})
    runs = (describe(asked, rows, by="sex", seed=seed).by_group for seed in range(5))
    means = pd.concat(runs).query("column == 'cost' and figure == 'mean' and group == '(all)'")
    known = means.dropna()
    assert len(known) >= 3
    assert (abs(known["estimate"] - rows["cost"].mean()) < 3 * known["noise"]).all()


def test_the_files_hold_the_tables_and_users_text_stays_text(tmp_path):
    names = {"F": "=1+1", "M": "(all)", "north": "<b>[red]"}
    columns = {"<i>": {"from": "sex", "categories": ["=1+1", "(all)"]}}
    columns["+region"] = {"from": "region", "categories": ["<b>[red]", "south"]}
    rows = table().replace(names)
    found = describe(job(data={"columns": columns}), rows, by="<i>", seed=0, out=tmp_path / "out")
    stored = pd.read_csv(tmp_path / "out" / "by_group.csv")
    assert list(stored["group"].unique()) == ["(all)'", "'=1+1", "(all)", "(empty or other)"]
    np.testing.assert_array_equal(stored["estimate"], found.by_group["estimate"])
    assert set(pd.read_csv(tmp_path / "out" / "distances.csv")["column"]) == {"y", "'+region"}
    page = (tmp_path / "out" / "report.html").read_text()
    assert ("<b>" in page, "<i>" in page, "&lt;b&gt;[red]" in page) == (False, False, True)
    assert "<b>[red]" in repr(found)


def test_the_command_writes_the_table_by_group(cli):
    Path("job.toml").write_text(job().to_toml())
    rows = table()
    rows.to_csv("a.csv", index=False)
    exact = "--set", "privacy.epsilon=inf"
    assert cli("describe", "job.toml", "a.csv", "--by", "sex", *exact, "--out", "out").status == 0
    written = pd.read_csv("out/by_group.csv").query("figure == 'size' and group == 'F'")
    assert written["estimate"].item() == pytest.approx((rows["sex"] == "F").sum())


@pytest.mark.parametrize("rounds", [1, 4])
def test_a_stopped_query_goes_on_only_with_its_own_groups(tmp_path, rounds):
    columns = {"age": WIDE, "sex": COLUMNS["sex"]}
    asked, rows, options = job(data={"columns": columns}), table(), {"split": 2, "seed": 0}
    stored = options | {"out": tmp_path / "out"}
    with pytest.raises(KeyboardInterrupt):
        describe(asked, rows, by="y", progress=stop_after(rounds), **stored)
    for other in (None, "sex", "@site"):
        with pytest.raises(UserError, match="began by 'y'"):
            describe(asked, rows, by=other, resume=True, **stored)
    resumed = describe(asked, rows, by="y", resume=True, **stored)
    pd.testing.assert_frame_equal(
        resumed.by_group, describe(asked, rows, by="y", **options).by_group
    )


MANY = {"categories": list(range(100))}


@pytest.mark.parametrize(
    ("by", "data", "message"),
    [
        ("sexx", {}, "did you mean 'sex'"),
        ("site", {}, "did you mean '@site'"),
        ("", {}, "not the label or in"),
        (["sex", "y"], {}, "one column's name"),
        ("age", {}, 'from = "age", bands'),
        ("day", {"columns": KINDS}, "it is a date"),
        ("drugs", {"columns": KINDS}, "it is a list"),
        ("y", {"classes": [], "range": [0, 9]}, "`bands` in place of `range`"),
        ("c", {"columns": {"c": {"categories": list(range(9000))}}}, "9,000 groups"),
        ("c", {"columns": {"c": MANY} | {f"x{n}": WIDE for n in range(40)}}, "limit is 250,000"),
        ("c", {"columns": {"c": MANY} | {f"x{n}": MANY for n in range(40)}}, "limit is 250,000"),
    ],
)
def test_bad_groups_are_refused_before_any_file_is_read(by, data, message):
    with pytest.raises(UserError, match=message):
        describe(job(data=data), "absent.csv", by=by)


def test_only_describe_has_groups_and_only_sites_as_groups_show_the_sites():
    with pytest.raises(UserError, match="only describe"):
        QueryCoordinator("synthesize", job(), by="sex")
    for by in ("y", "sex", "@site"):
        asking = QueryCoordinator("describe", job(PARITY | {"by": "@site"}), by=by)
        plan = make_plan(asking.job, 3, None, asking.stages)
        assert (plan.shows_sites, plan.is_masked) == (by == "@site", True)
    with pytest.raises(UserError, match="101 groups"):
        make_plan(asking.job, 101, None, asking.stages)
