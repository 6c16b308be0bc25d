"""`init`, and the kinds of column that it proposes."""

import json
import re
import tomllib
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, UserError, fit
from flower_raco.core.records.encoding import ParsedTable

from helpers import edit, job, make_sites, table

ROWS = 1500


def loans():
    rng = np.random.default_rng(1)
    return table(ROWS).assign(
        customerId=np.arange(ROWS) // 2,
        serial=np.arange(ROWS) + 700,
        token=[f"x{value:x}" for value in rng.integers(2**40, size=ROWS)],
        remark=[f"called about loan {value}" for value in range(ROWS)],
        country="DE",
        income=rng.lognormal(10, 1.3, ROWS).round(2),
        opened=pd.Timestamp("2011-03-04") + pd.to_timedelta(rng.integers(3000, size=ROWS), "D"),
        cover=rng.choice(["None", "Full", "Diamond"], ROWS, p=[0.5, 0.498, 0.002]),
        children=rng.choice(["0", "1", "2", "?"], ROWS),
    )


def drafted(cli, name, *options):
    result = cli("init", name, "--label", "y", "--group", "sex", *options)
    assert result.status == 0, result.err
    return result


def test_a_draft_has_each_kind_of_column_and_trains_as_it_is(cli):
    loans().to_csv("a.csv", index=False)
    result = drafted(cli, "a.csv", "--drop", "Region")
    draft = tomllib.loads(result.out)
    columns = draft["data"]["columns"]
    assert list(columns) == ["score", "age", "sex", "income", "opened", "cover", "children"]
    assert (columns["age"], columns["income"]["scale"]) == ({"min": 10, "max": 80}, "log")
    assert columns["opened"] == {"min": date(2011, 1, 1), "max": date(2019, 12, 31)}
    assert columns["cover"]["categories"] == ["Full", "None"]
    assert columns["children"]["categories"] == [0, 1, 2]
    assert (draft["data"]["classes"], draft["constraints"][0]["by"]) == (["no", "yes"], "sex")
    for text in (result.out, result.err):
        assert "outside the privacy" in text
        assert "'remark': free text" in text
        assert "'country': constant" in text
        assert "data.person" in text
        assert all(f"'{name}': an identifier" in text for name in ("customerId", "serial", "token"))
    Path("job.toml").write_text(result.out)
    trained = cli("train", "job.toml", "a.csv", "--out", "run", "--set", "strategy.steps=3")
    assert (trained.status, "warning" in trained.err) == (0, False)

    loans().to_csv("b.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    assert 'set decimal = ","' in cli("predict", "run", "b.csv").err
    formats = "--set", "data.decimal=,", "--set", "data.date_format=%d.%m.%Y"
    assert cli("predict", "run", "b.csv", *formats).out == cli("predict", "run", "a.csv").out
    assert "takes only" in cli("evaluate", "run", "a.csv", "--set", "data.label=sex").err


@pytest.mark.integration
def test_files_as_people_save_them_give_the_same_draft_and_model(cli):
    rows = loans()
    rows.to_csv("clean.csv", index=False)
    rows.to_parquet("a.parquet")
    rows.to_excel("a.xlsx", index=False, startrow=2)
    german = rows.assign(cover=" " + rows["cover"]).to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    )
    Path("german.csv").write_text("Loans, 2019\n\n" + german, encoding="utf-8-sig")
    jobs = {
        name: Job(**tomllib.loads(drafted(cli, name).out))
        for name in ("clean.csv", "a.parquet", "a.xlsx", "german.csv")
    }
    assert (jobs["german.csv"].data.decimal, jobs["german.csv"].data.date_format) == (
        ",",
        "%d.%m.%Y",
    )
    first, *others = (
        fit(
            each.replace(strategy={"steps": 2}, federation={"sites": ["a"]}), name, seed=0
        ).parameters
        for name, each in jobs.items()
    )
    for parameters in others:
        np.testing.assert_allclose(parameters, first, atol=1e-9)


def test_the_user_says_what_a_file_cannot(cli):
    days = [f"{day:02}/{month:02}/2020" for day in range(1, 13) for month in range(1, 11)]
    table(120).assign(day=days).to_csv("a.csv", index=False)
    assert "give --date-format %d/%m/%Y or %m/%d/%Y" in drafted(cli, "a.csv").err
    chosen = tomllib.loads(
        drafted(cli, "a.csv", "--date-format", "%d/%m/%Y", "--positive", "NO").out
    )
    assert (chosen["data"]["classes"], "day" in chosen["data"]["columns"]) == (["yes", "no"], True)
    assert "range" in tomllib.loads(cli("init", "a.csv", "--label", "score").out)["data"]
    for options, words in [
        (("--label", "scor"), "did you mean 'score'"),
        (("--label", "y", "--positive", "maybe"), "no value 'maybe'"),
        (("--label", "y", "--group", "day"), "from 2 to 50 categories"),
        (("--label", "y", "--encoding", "klingon"), "klingon"),
    ]:
        result = cli("init", "a.csv", *options)
        assert (result.status, result.out, words in result.err) == (2, "", True), result.err


def test_a_draft_merges_classes_and_cuts_a_numeric_group_into_bands(cli):
    table(3000).to_csv("a.csv", index=False)
    text = cli("init", "a.csv", "--label", "region", "--positive", "West", "--group", "age").out
    draft = tomllib.loads(text)
    assert draft["data"]["classes"] == {"no": ["north", "south"], "yes": ["west"]}
    columns = draft["data"]["columns"]
    assert columns["age_band"] == {"from": "age", "bands": [40, 60], "feature": False}
    assert "age" not in Job(**draft).data.read_by_model
    assert draft["constraints"][0]["by"] == "age_band"
    Path("job.toml").write_text(text)
    assert (
        cli("train", "job.toml", "a.csv", "--out", "run", "--set", "strategy.steps=2").status == 0
    )


def test_identifiers_and_names_are_dropped_and_codes_are_not(cli):
    rng = np.random.default_rng(0)
    table(3000).assign(
        patient_nbr=rng.integers(10**8, size=2000)[rng.integers(2000, size=3000)],
        order_no=rng.integers(10**5, size=3000),
        FirstName=rng.choice(["Ana", "Bo", "Cy"], 3000),
        product_name=rng.choice(["Tea", "Rice"], 3000),
        ward_id=rng.integers(30, size=3000),
        number_of_visits=rng.integers(900, size=3000),
        cohort=rng.choice(["18_24", "25_34", "65_99"], 3000),
    ).to_csv("a.csv", index=False)
    data = tomllib.loads(cli("init", "a.csv", "--label", "y").out)["data"]
    columns = data["columns"]
    assert list(columns)[4:] == ["product_name", "ward_id", "number_of_visits", "cohort"]
    assert columns["cohort"]["categories"] == ["18_24", "25_34", "65_99"]
    assert (data["person"], columns["ward_id"]["categories"]) == ("patient_nbr", list(range(30)))


def test_users_text_stays_text_in_a_draft(cli):
    nasty = 'a"b\n[privacy]\x7f # \\'
    rows = table(300).assign(**{nasty: ["x", nasty] * 150, nasty + "!": 1})
    rows.to_parquet("a.parquet")
    assert tomllib.loads(drafted(cli, "a.parquet").out)["data"]["columns"][nasty] == {
        "categories": [nasty, "x"]
    }


def test_logs_and_dates_are_scaled_by_their_bounds():
    columns = {
        "amount": {"min": 0, "max": 9999, "scale": "log"},
        "day": {"min": date(2020, 1, 1), "max": "2020-01-21"},
    }
    schema = job(data={"columns": columns, "date_format": "%m/%d/%Y"}).data
    rows = {
        "amount": ["(5.5)", "99", "1e9", "?"],
        "day": ["1/6/2020", "2020-01-16T09:30:00", "2/1/2020 8:00", "x"],
    }
    expected = [[-1, 0, -0.5, 0], [0, 0, 0.5, 0], [1, 0, 1, 0], [0, 1, 0, 1]]
    np.testing.assert_allclose(
        ParsedTable(pd.DataFrame(rows), schema).inputs().dense()[:, :4], expected, atol=1e-12
    )


def test_a_wrong_date_format_is_named_before_anything_is_spent(cli, tmp_path):
    rows = table(200).assign(day=pd.date_range("2020-01-01", periods=200).strftime("%d/%m/%Y"))
    columns = {"day": {"min": date(2020, 1, 1), "max": date(2021, 1, 1)}}
    asked = job(data={"columns": columns, "date_format": "%m/%d/%Y"})
    with pytest.raises(UserError, match='set date_format = "%d/%m/%Y"'):
        fit(asked, rows)
    Path("job.toml").write_text(asked.to_toml())
    site = make_sites(tmp_path, {"a": rows})["a"]
    assert 'date_format = "%d/%m/%Y"' in " ".join(
        cli("site", "check", "job.toml", "--site", site).out.split()
    )
    edit(site, "# date_format", "date_format")
    assert cli("site", "check", "job.toml", "--site", site).status == 0


def test_a_drafted_jobs_epsilon_is_conditional_until_drafted_is_removed(cli):
    table(500).to_csv("rows.csv", index=False)
    Path("job.toml").write_text(drafted := cli("init", "rows.csv", "--label", "y").out)
    train = "train", "job.toml", "rows.csv", "--set", "strategy.steps=2", "--out"
    assert "CONDITIONAL epsilon" in cli(*train, "first").out
    assert "CONDITIONAL epsilon" in cli("plan", "job.toml").out
    assert "drafted from private data" in Path("first/report.html").read_text()
    assert json.loads(Path("first/report.json").read_text())["conditional"] is True
    assert Job.load("first/job.toml").data.drafted

    Path("job.toml").write_text(re.sub(r"\ndrafted = true.*", "", drafted))
    assert "Privacy spent: epsilon 1," in cli(*train, "second").out
    assert "conditional" not in json.loads(Path("second/report.json").read_text())


@pytest.mark.parametrize(
    ("title", "shape", "proposed"),
    [
        ("note", "The patient felt {} after the {}.", "text"),
        ("note", "PATIENT FELT {} AFTER THE {} AND WAS SENT HOME", "text"),
        ("scan", "scans/{}-{}.PNG", "image"),
        ("scan", "https://example.org/{}/{}.jpg", None),
        ("who", "Ana do A{} e B{}", None),
        ("who", "Baker, Mrs. John A{} (Mary B{})", None),
        ("who", "maria jose {} {}", None),
        ("name_of_patient", "The patient felt {} after the {}.", None),
        ("where", "12 North A{} Street B{}", None),
    ],
)
def test_text_and_images_are_proposed_in_a_comment_and_names_are_not(cli, title, shape, proposed):
    words = np.random.default_rng(0).choice(list("abcdefghij"), (200, 2, 6))
    cells = [shape.format(*map("".join, pair)) for pair in words]
    pd.DataFrame({title: cells, "x": range(0, 2000, 10), "y": [0, 1] * 100}).to_csv("a.csv")
    text = cli("init", "a.csv", "--label", "y").out
    found = tomllib.loads(text.replace(f"# {title} =", f"{title} ="))["data"]["columns"]
    assert title not in tomllib.loads(text)["data"]["columns"]
    assert list(found.get(title, [None])) == [proposed]
