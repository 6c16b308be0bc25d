"""Decimal and thousands separators: parsing them, proposing them, and spotting ambiguous ones."""

import math
import tomllib

import numpy as np
import pandas as pd
import pytest

from flower_raco import DataWarning, UserError, fit
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import NumberFormat
from flower_raco.export.texts import spellings
from flower_raco.inspection.checks import read_checked

from helpers import COLUMNS, edit, job, make_sites, table

pytestmark = pytest.mark.filterwarnings("error::flower_raco.DataWarning")

INCOME = np.random.default_rng(0).integers(500, 90_000, 300)
ROWS = table(300).assign(income=INCOME)
DATA = {"columns": COLUMNS | {"income": {"min": 0, "max": 90_000}}}


def written(path, decimal, thousands, rows=ROWS, only=("score", "income")):
    number_format = str.maketrans({".": decimal, ",": thousands})
    cells = {name: [f"{value:,}".translate(number_format) for value in rows[name]] for name in only}
    rows.assign(**cells).to_csv(path, index=False, sep=";")
    return path


@pytest.mark.parametrize(
    ("text", "number_format", "expected"),
    [
        ("1,201.99", (".", ","), 1201.99),
        ("-33.489", (",", "."), -33489),
        ("1.234.567,5", (",", "."), 1234567.5),
        ("12,34,567", (".", ","), 1234567),
        ("(1,200.50)", (".", ","), -1200.5),
        ("1 234,5", (",", " "), 1234.5),
        ("1\N{NARROW NO-BREAK SPACE}234\N{NO-BREAK SPACE}567", (".", " "), 1234567),
        ("1'234.5", (".", "'"), 1234.5),
        ("1\N{RIGHT SINGLE QUOTATION MARK}234", (".", "'"), 1234),
        ("1234.5", (".", ","), 1234.5),
        *((odd, (".", ","), math.nan) for odd in ("1,5", "0,123", "1,2345", "1234,567", "1,234,")),
        ("604.81", (",", "."), math.nan),
        ("1,234", (".", ""), math.nan),
    ],
)
def test_a_separator_counts_only_in_its_place(text, number_format, expected):
    np.testing.assert_equal(parsing.number(text, NumberFormat(*number_format)), expected)


def test_categories_and_people_may_have_separators_and_stored_numbers_have_none():
    columns = {"c": {"categories": [1000, "2.000"]}, "x": {"min": 0, "max": 5000}}
    schema = job(data={"columns": columns, "person": "p", "decimal": ",", "thousands": "."}).data
    cells = pd.Series(["1.000", "2.000", 1000, 1.125], dtype=object)
    parsed = ParsedTable(pd.DataFrame({"c": cells, "x": cells, "p": cells, "y": "no"}), schema)
    assert parsed.column("c").tolist() == [0, 1, 0, 2]
    assert parsed.column("x").tolist() == [1000, 2000, 1000, 1.125]
    assert parsed.records().people.tolist() == [0, 1, 0, 2]
    assert spellings([5, 1000], schema.number_format)[0]["1.000,00"] == 1


@pytest.mark.parametrize(
    ("decimal", "thousands"), [(".", ","), (",", "."), (",", " "), (".", " "), (".", "'")]
)
def test_the_proposed_separators_read_the_right_numbers(cli, tmp_path, decimal, thousands):
    path = written(tmp_path / "a.csv", decimal, thousands)
    drafted = tomllib.loads(cli("init", path, "--label", "y").out)["data"]
    assert (drafted.get("decimal", "."), drafted["thousands"]) == (decimal, thousands)
    assert drafted["columns"]["income"] == {"min": 0, "max": 90_000}
    settings = f'decimal = "," and thousands = "{thousands}"' if decimal == "," else ""
    with pytest.raises(UserError) as error:
        read_checked(path, job(data=DATA).data)
    assert "set " + (settings or f'thousands = "{thousands}"') in str(error.value)
    parsed = read_checked(path, job(data=DATA | {"decimal": decimal, "thousands": thousands}).data)
    np.testing.assert_array_equal(parsed.column("income"), INCOME)
    np.testing.assert_array_equal(parsed.column("score"), ROWS["score"])


def test_a_few_cells_with_a_separator_are_an_error_that_a_setting_mends(cli, tmp_path):
    rows = ROWS.assign(income=np.where(np.arange(300) < 20, INCOME + 0.25, INCOME % 1000))
    fit(job(data=DATA), rows, seed=0, out="run")
    rows.to_csv("plain.csv", index=False)
    refused = cli("predict", "run", path := written(tmp_path / "a.csv", ".", ",", rows))
    assert (refused.status, 'set thousands = ","' in refused.err) == (2, True)
    expected = cli("predict", "run", "plain.csv").out
    assert cli("predict", "run", path, "--set", "data.thousands=,").out == expected
    spaced = written(tmp_path / "b.csv", ".", " ", rows)
    assert cli("predict", "run", spaced, "--set", "data.thousands= ").out == expected


def test_points_that_could_separate_thousands_are_not_guessed_at(cli, tmp_path):
    path = written(tmp_path / "a.csv", ".", ".", only=["income"])
    with pytest.raises(UserError, match=r"'income' .* thousands separator; if it is, save the col"):
        read_checked(path, job(data=DATA).data)
    alone = {"columns": {"income": DATA["columns"]["income"]}}
    with pytest.raises(UserError, match=r'set decimal = "," and thousands = "\."; if not'):
        read_checked(path, job(data=alone).data)
    with pytest.warns(DataWarning, match="sliver"):
        read_checked(path, job(data=alone | {"thousands": ""}).data)
    with pytest.raises(UserError, match="thousands separator"):
        read_checked(path, job(data={"columns": {"income": {"bands": [20_000]}}}).data)
    assert "In 'income', the \".\" of" in cli("init", path, "--label", "y").err
    assert "max = 90000" in cli("init", path, "--label", "y", "--thousands", ".").out


def test_three_decimals_that_suit_their_bounds_give_no_warning():
    rows = pd.DataFrame({"ph": [f"{value:.3f}" for value in np.linspace(6.5, 7.9, 50)], "y": "no"})
    parsed = read_checked(rows, job(data={"columns": {"ph": {"min": 6, "max": 8}}}).data, ["ph"])
    assert parsed.column("ph")[0] == 6.5


def test_commas_that_could_be_either_are_not_guessed_at(cli, tmp_path):
    path = written(tmp_path / "a.csv", ".", ",", ROWS.assign(score=ROWS["age"] % 9 - 4))
    with pytest.raises(UserError, match='set thousands = ","; if not, set decimal = ","'):
        read_checked(path, job(data=DATA).data)
    assert "give --thousands , or --decimal ," in cli("init", path, "--label", "y").err
    assert "max = 90000" in cli("init", path, "--label", "y", "--thousands", ",").out


def test_an_identifiers_points_do_not_choose_the_separators(cli):
    rng = np.random.default_rng(0)
    table(1200).assign(
        address=[".".join(map(str, parts)) for parts in rng.integers(1, 255, (1200, 4))],
        card=[f"{n:,}".replace(",", ".") for n in rng.permutation(1200) * 7919 + 10**7],
        score=[f"{value:.3f}" for value in rng.uniform(2, 5, 1200)],
    ).to_csv("a.csv", index=False)
    drafted = tomllib.loads(cli("init", "a.csv", "--label", "y").out)["data"]
    assert (drafted["columns"]["score"], "thousands" in drafted) == ({"min": 2, "max": 5}, False)


def test_one_typing_slip_beside_a_word_is_only_a_warning():
    rows = ROWS.assign(income=["72,5", "refused", *INCOME[2:]])
    with pytest.warns(DataWarning, match="such cells count as empty"):
        read_checked(rows, job(data=DATA).data)


def test_the_two_separators_must_differ():
    with pytest.raises(UserError, match='set decimal = "," too'):
        job(data={"thousands": "."})


def test_a_site_is_told_its_separator_and_ignores_the_jobs(cli, tmp_path):
    (site,) = make_sites(tmp_path, {"a": ROWS}).values()
    written(site.with_name("data.csv"), ".", "'")
    edit(site, 'separator = ","', 'separator = ";"')
    (tmp_path / "job.toml").write_text(job(data=DATA | {"thousands": "'"}).to_toml())
    told = " ".join(cli("site", "check", "job.toml", "--site", site).out.split())
    assert """set thousands = "'" (in the site file)""" in told
    edit(site, '# thousands = ","', 'thousands = "\'"')
    checked = cli("site", "check", "job.toml", "--site", site)
    assert (checked.status, "income" in checked.out) == (0, False)
