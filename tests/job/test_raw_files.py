"""What `init` drafts from raw tables: counts, codes, lists, units, placeholders and totals."""

import re
import tomllib
import warnings
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import recall_score, roc_auc_score

from flower_raco import Job, UserError, fit
from flower_raco.core.base.errors import DataWarning
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.inspection.checks import read_checked
from flower_raco.tools.draft import draft

from helpers import job

ROWS = 600
DRUGS = ["aspirin", "insulin", "metformin", "statin", "warfarin"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def drafted(tmp_path):
    """Drafts a job from some columns, saved as CSV with a label. Gives the draft and the file."""

    def make(columns, *options, **keywords):
        rows = pd.DataFrame(columns)
        rows = rows if "y" in rows else rows.assign(y=np.resize(["no", "yes"], len(rows)))
        rows.to_csv(file := tmp_path / "rows.csv", index=False)
        return draft(file, "y", *options, **keywords), file

    return make


def parsed(result, file, name="x"):
    cells = pd.read_csv(file, dtype=str, keep_default_na=False)
    return ParsedTable(cells, Job(**tomllib.loads(result.to_toml())).data).column(name)


def labels(rng, risks):
    return np.where(rng.random(len(risks)) < risks, "yes", "no")


def days(rng, rows=ROWS):
    return pd.Series(
        pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.integers(1826, size=rows), "D")
    )


def with_blanks(cells):
    return pd.Series(cells).mask(np.arange(len(cells)) % 10 == 0)


def test_a_count_is_a_number_whose_rare_high_values_keep_their_risk(drafted, rng):
    stays = rng.geometric(0.55, 20_000) - 1
    result, file = drafted({"x": stays, "y": labels(rng, expit(0.3 * stays - 1.6))})
    assert (result.columns["x"]["min"], result.columns["x"]["max"]) == (0, 6)
    risks = fit(result.job(), file, seed=0).predict(
        pd.DataFrame({"x": [0, 1, 3, 6, 9]}), scores=True
    )
    np.testing.assert_allclose(risks["score_yes"], expit([-1.6, -1.3, -0.7, 0.2, 0.2]), atol=0.1)


@pytest.mark.parametrize(
    ("name", "shares", "is_number"),
    [
        ("x", [0.1, 0.35, 0.3, 0.2, 0.05], True),
        ("grade", [0.2] * 5, True),
        ("x", [0.2] * 5, False),
        ("x", [0.45, 0.05, 0.1, 0.05, 0.35], False),
        ("marital_status", [0.5, 0.3, 0.1, 0.06, 0.04], False),
        ("discharge_code", [0.5, 0.3, 0.1, 0.06, 0.04], False),
    ],
)
def test_a_grade_is_a_number_and_a_label_without_an_order_is_not(
    drafted, rng, name, shares, is_number
):
    result, _ = drafted({name: rng.choice(range(1, 6), ROWS, p=shares)})
    expected = {"min": 1, "max": 5} if is_number else {"categories": [1, 2, 3, 4, 5]}
    assert result.columns[name] == expected


@pytest.mark.parametrize(
    ("amounts", "codes", "special"),
    [
        (range(81), [-9, -8, -7], [-9, -8, -7]),
        (range(81), [-1], [-1]),
        (range(1, 6), [-9], [-9]),
        (range(31), [77, 88, 99], [77, 88, 99]),
        (range(-500, 1), [365243], [365243]),
        (range(20, 91), [-999, 999.9], [-999, 999.9]),
        (range(-20, 41), [-9999, -999], [-9999, -999]),
        (range(-20, 41), [-99], [-99]),
        ([4.99, 6.99, 7.99, 9.99], [], None),
        (range(-3, 4), [], None),
        (range(-20, 41), [], None),
        (range(1, 100), [], None),
        ([1, 10, 20, 100, 500, 1000, 5000, 10000], [], None),
    ],
)
def test_codes_among_amounts_are_special_and_stay_out_of_the_bounds(
    drafted, rng, amounts, codes, special
):
    cells = np.append(np.resize(list(amounts), ROWS), np.repeat(codes, 30))
    entry = drafted({"score": with_blanks(rng.permutation(cells))})[0].columns["score"]
    assert entry.get("special") == special
    assert (entry["min"], entry["max"]) == pytest.approx((min(amounts), max(amounts)), abs=1)


@pytest.mark.parametrize("placeholder", [date(9999, 12, 31), date(1900, 1, 1), date(1970, 1, 1)])
def test_a_placeholder_date_is_special_and_does_not_hide_the_others(drafted, rng, placeholder):
    dates = days(rng, 1500)
    outcomes = labels(rng, expit((dates - dates.mean()).dt.days / 100))
    cells = dates.dt.strftime("%Y-%m-%d").mask(np.arange(1500) % 30 == 0, str(placeholder))
    result, file = drafted({"x": cells, "y": outcomes})
    ends = {"min": date(2018, 1, 1), "max": date(2022, 12, 31)}
    assert result.columns["x"] == ends | {"special": [placeholder]}
    assert "placeholders" in " ".join(result.notes)
    risks = fit(result.job(), file, seed=0).predict(file)["probability_yes"]
    assert roc_auc_score(outcomes == "yes", risks) > 0.95


@pytest.mark.parametrize(
    ("written", "given"),
    [
        *((each, ()) for each in ["%Y%m%d", "%d%b%Y", "%Y-%m", "%Y%m", "%b-%y", "%B %Y"]),
        *((each, (each,)) for each in ["%Y%m%d", "%d%b%Y", "%d%m%Y", "%Y|%j"]),
        ("%d%b%Y:%H:%M:%S", ()),
    ],
)
def test_dates_are_read_in_their_format_with_blanks_among_them(drafted, rng, written, given):
    dates = (
        days(rng)
        if "%d" in written or "%j" in written
        else days(rng).dt.to_period("M").dt.start_time
    )
    cells = with_blanks(dates.dt.strftime(written).str.upper())
    if cells.dropna().str.isdigit().all():  # As a column with blanks is saved: 20220521.0.
        cells = cells.astype(float)
    result, file = drafted({"x": cells}, date_formats=given)
    assert result.columns["x"] == {"min": date(2018, 1, 1), "max": date(2022, 12, 31)}
    np.testing.assert_array_equal(parsed(result, file), with_blanks(dates.map(date.toordinal)))


def test_each_column_may_have_its_own_date_format_unless_two_disagree(drafted, rng):
    dates = days(rng)
    formats = {"a": "%d/%m/%Y", "b": "%Y%m%d", "c": "%m/%d/%Y"}
    columns = {name: dates.dt.strftime(each) for name, each in formats.items()}
    result, file = drafted(columns | {"amount": rng.integers(180_000, 210_000, ROWS)})
    for name in "ab":
        np.testing.assert_array_equal(parsed(result, file, name), dates.map(date.toordinal))
    assert result.left_out == {"c": "dates; give --date-format %m/%d/%Y"}
    assert result.columns["amount"] == {"min": 180_000, "max": 210_000}


def test_two_digit_years_that_wrap_around_are_not_guessed(drafted, rng):
    born = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.integers(22_000, size=ROWS), "D")
    result, _ = drafted({"born": born.strftime("%d%b%y"), "x": rng.normal(size=ROWS)})
    assert "century is unclear" in result.left_out["born"]


@pytest.mark.parametrize(
    ("write", "unit", "scale"),
    [
        (lambda v: f"{v / 50:.2f}%", "%", 1 / 50),
        (lambda v: f"{v / 50:.2f} %".replace(".", ","), "%", 1 / 50),
        (lambda v: f"${v:,.2f}", "$", 1),
        (lambda v: f"{v} kg", "kg", 1),
        (lambda v: f"{v} months", "months", 1),
        (lambda v: f"{v // 60}h {v % 60}m", "hours", 1 / 60),
        (lambda v: f"{v // 60}:{v % 60:02}:00", "hours", 1 / 60),
        (lambda v: pd.Timedelta(hours=v), "days", 1 / 24),
        (lambda v: pd.Timedelta(hours=v).isoformat(), "days", 1 / 24),
    ],
)
def test_numbers_with_a_unit_are_numbers(drafted, rng, write, unit, scale):
    values = rng.integers(5000, size=ROWS)
    result, file = drafted({"x": with_blanks([write(v) for v in values.tolist()])})
    assert result.columns["x"]["unit"] == unit
    np.testing.assert_allclose(parsed(result, file), with_blanks(values * scale))


def test_durations_with_and_without_seconds_are_not_guessed(drafted, rng):
    times = [
        f"{v // 60}:{v % 60:02}:10" if v >= 60 else f"{v}:10" for v in rng.integers(30, 120, ROWS)
    ]
    result, _ = drafted({"time": times, "x": rng.normal(size=ROWS)})
    assert "H:MM:SS" in result.left_out["time"]


@pytest.mark.parametrize(
    ("name", "diabetes", "others"),
    [
        ("discharge_diagnosis", ["250", "250.01", "250.83"], ["38", "381", "428"]),
        ("reason", ["250", "250.4"], ["V57", "V45", "E888", "38"]),
        ("icd10", ["E11.9", "E119", "e11.65"], ["E10.9", "I10"]),
    ],
)
def test_diagnoses_are_categories_gathered_by_their_first_characters(
    drafted, rng, name, diabetes, others
):
    rare = [f"{'C' if name == 'icd10' else 7}{number:02}" for number in range(40)]
    cells = np.append(rng.choice(diabetes + others, ROWS), rare)
    result, file = drafted({name: cells})
    codes = pd.Series(parsed(result, file, name)).groupby(cells).first()
    assert codes[diabetes].nunique() == codes[rare].nunique() == 1
    assert codes[[diabetes[0], rare[0], *others]].is_unique
    assert codes.max() < len(result.columns[name]["categories"])


@pytest.mark.parametrize("write", [";".join, ", ".join, "|".join, str])
def test_a_list_is_its_values_in_any_order(drafted, rng, write):
    lists = [rng.permutation(DRUGS)[: rng.integers(4)].tolist() for _ in range(ROWS)]
    result, file = drafted({"x": list(map(write, lists)), "z": rng.normal(size=ROWS)})
    assert (result.columns["x"]["any_of"], result.columns["x"]["at_most"]) == (DRUGS, 3)
    assert list(parsed(result, file)) == [set(map(DRUGS.index, each)) for each in lists]


@pytest.mark.parametrize("values", [DRUGS, [11, 12, 13, 14, 15]])
def test_a_parquet_column_of_lists_is_a_list(tmp_path, rng, values):
    lists = [rng.permutation(values)[: rng.integers(4)].tolist() for _ in range(ROWS)]
    pd.DataFrame({"x": lists, "y": [0, 1] * (ROWS // 2)}).to_parquet(tmp_path / "rows.parquet")
    assert draft(tmp_path / "rows.parquet", "y").columns["x"]["any_of"] == values


@pytest.mark.parametrize("declared", [["F", "M"], ["b'F'", "b'M'"]])
def test_bytes_match_a_category_whether_they_are_stored_or_printed(declared):
    schema = job(data={"columns": {"x": {"categories": declared}}}).data
    rows = pd.DataFrame({"x": [b"M", "b'M'", "M", b"F", "b'F '", "b'X'"]})
    assert ParsedTable(rows, schema).column("x").tolist() == [1, 1, 1, 0, 0, 2]


@pytest.mark.parametrize(
    "declared",
    [
        ["1:30:00", "49:05:00"],
        ["0 days 01:30:00", "2 days 01:05:00"],
        ["1:30:00", "2 days, 1:05:00"],
    ],
)
def test_a_duration_matches_a_category_whether_it_is_stored_or_printed(declared):
    schema = job(data={"columns": {"x": {"categories": declared}}}).data
    stored = [pd.Timedelta(minutes=minutes) for minutes in (90, 2945, 60)]
    rows = pd.DataFrame({"x": [*stored, *map(str, stored)]})
    assert ParsedTable(rows, schema).column("x").tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    "values",
    [
        ["Emergency/Trauma", "Family/General", "Surgery", "Paris, TX"],
        ["A+", "A", "B+", "B", "C"],
        ["True", "False"],
        ["3M", "6M", "1Y"],
    ],
)
def test_categories_that_resemble_lists_or_units_stay_categories(drafted, rng, values):
    categories = drafted({"x": rng.choice(values, ROWS)})[0].columns["x"]["categories"]
    assert categories == sorted(values)


def test_names_and_ids_that_repeat_stay_out_of_the_draft(drafted, rng):
    first, last = (
        rng.choice([f"{kind}{n}" for n in "abcdefghijklmnop"], ROWS) for kind in ("Zy", "Zu")
    )
    full = pd.Series(last + ", " + first).mask(rng.random(ROWS) < 0.02, "Unknown")
    columns = {"attending": full, "Vorname": first, "doctor": last, "patient_id": last + "1"}
    result, _ = drafted(columns | {"x": rng.normal(size=ROWS)})
    assert not re.search("Zy|Zu", result.to_toml())
    assert result.data["person"] == "patient_id"


def test_money_whose_point_could_separate_thousands_gets_a_remark(drafted, rng):
    cells = [f"{value:,} €".replace(",", ".") for value in rng.integers(100, 5000, ROWS)]
    assert "give --thousands ." in " ".join(drafted({"x": cells})[0].notes)


@pytest.mark.parametrize(
    ("entry", "cells", "words"),
    [
        ({"min": 0, "max": 80, "special": [-9]}, [*range(60), -9, -8, -8, -8], "codes.*: -8;"),
        (
            {"min": date(2018, 1, 1), "max": date(2019, 1, 1)},
            ["2018-05-01"] * 30 + ["9999-12-31"],
            "codes.*9999-12-31",
        ),
        ({"min": 0, "max": 100, "unit": "%"}, [0.637, 0.2], "look like fractions"),
    ],
)
def test_cells_that_the_job_would_misread_get_a_warning(entry, cells, words):
    schema = job(data={"columns": {"x": entry}}).data
    with pytest.warns(DataWarning, match=words):
        read_checked(pd.DataFrame({"x": cells}), schema, ["x"])


@pytest.mark.parametrize(
    ("unit", "cells", "words"),
    [
        (None, ["63.7%", "20%"], 'unit = "%"'),
        (None, pd.to_timedelta([3, 9], "D"), 'unit = "days"'),
        ("%", ["63.7%", "0.2"], "look like fractions"),
        ("hours", ["1:02:03", "45:10"], "H:MM:SS"),
    ],
)
def test_a_missing_or_unclear_unit_is_an_error_that_names_it(unit, cells, words):
    schema = job(data={"columns": {"x": {"min": 0, "max": 100, "unit": unit}}}).data
    with pytest.raises(UserError, match=words):
        read_checked(pd.DataFrame({"x": list(cells) * 5}), schema, ["x"])


def test_codes_past_the_jobs_limit_on_ranges_are_left_out(drafted, rng, monkeypatch):
    monkeypatch.setattr("flower_raco.tools.draft.MAX_RANGES", 70)
    codes = np.resize([f"I{number}" for number in range(10, 40)], ROWS)
    result, _ = drafted({f"dx{number}": rng.permutation(codes) for number in (1, 2, 3)})
    assert (list(result.columns), list(result.left_out)) == (["dx1", "dx2"], ["dx3"])


def test_a_list_does_not_hide_a_row_without_a_usable_feature():
    drugs = {"any_of": DRUGS, "separator": ";", "at_most": 2}
    schema = job(data={"columns": {"drugs": drugs, "x": {"min": 0, "max": 9}}}).data
    rows = pd.DataFrame({"drugs": ["", "", "statin"], "x": ["", "4", ""]})
    with pytest.warns(DataWarning, match="1 of 3 rows have no usable feature, such as row 1"):
        read_checked(rows, schema, list(rows))


def test_rows_of_totals_and_means_stay_out_of_the_bounds(drafted, rng):
    ages, costs = rng.integers(20, 90, 40), rng.integers(1000, 5000, 40)
    columns = {"town": [*np.resize(["North", "South"], 40), "Total", "Average"]}
    columns |= {"age": [*ages, ages.sum(), ages.mean()], "y": [*costs, costs.sum(), costs.mean()]}
    result, _ = drafted(columns)
    assert (result.columns["age"]["max"], result.data["range"]) == (90, [1000, 5000])
    assert "totals" in " ".join(result.notes)


def test_a_numeric_group_is_hidden_from_the_model(drafted, rng):
    result, file = drafted(
        {"AGE": rng.integers(18, 90, ROWS), "x": rng.normal(size=ROWS)}, None, ["age"]
    )
    run = fit(result.job(), file, seed=0)
    assert len(run.predict(pd.DataFrame({"x": [0.5]}))) == 1
    assert set(run.effects()["column"]) == {"x"}


def test_a_column_that_gives_the_label_away_is_named_and_a_good_one_is_not(drafted, rng):
    risk = rng.normal(size=3000)
    is_positive = rng.random(3000) < expit(2 * risk - 5)
    columns = {"risk": risk, "y": np.where(is_positive, "yes", "no")}
    columns["paid"] = np.where(is_positive, 101 + rng.random(3000), 100 * rng.random(3000))
    columns["closed"] = days(rng, 3000).where(is_positive)
    columns["outcome"] = np.where(is_positive, "died", rng.choice(["home", "care"], 3000))
    notes = "\n".join(drafted(columns)[0].notes)
    assert set(re.findall(r"'(\w+)' predicts the label", notes)) == {"paid", "closed", "outcome"}


def test_a_rare_label_gets_a_recall_floor_that_the_model_keeps(drafted, rng):
    risk = rng.normal(size=6000)
    outcomes = labels(rng, expit(risk - 3.5))
    result, file = drafted({"x": risk, "y": outcomes})
    assert result.constraints == [{"kind": "recall", "classes": ["yes"], "bound": 0.5}]
    predictions = fit(result.job(), file, seed=0).predict(file)["prediction"]
    assert recall_score(outcomes, predictions, pos_label="yes") >= 0.5
    assert drafted({"x": risk})[0].constraints == []


def test_a_suggested_parity_names_the_class_that_a_ratio_would_count(drafted, rng):
    result, _ = drafted(
        {"sex": rng.choice(["F", "M"], ROWS), "x": rng.normal(size=ROWS)}, "no", ["sex"]
    )
    text = result.to_toml()
    assert re.search(r'classes = \["no"\] +# .*counted.*parity_ratio', text)
    as_ratio = Job(**tomllib.loads(text.replace('"demographic_parity"', '"parity_ratio"')))
    assert as_ratio.constraints[0].classes == ("no",)


@pytest.mark.parametrize(
    ("rows", "noise", "is_cut"), [(1000, 60, True), (1000, 4, False), (9000, 7, False)]
)
def test_weak_columns_are_left_out_only_if_the_budget_cannot_carry_them(
    drafted, rng, rows, noise, is_cut
):
    features = pd.DataFrame(rng.normal(size=(rows, noise + 3)).round(1)).add_prefix("x")
    telling = list(features)[-3:]
    result, _ = drafted(features.assign(y=labels(rng, expit(features[telling].sum(axis=1)))))
    assert set(telling) <= set(result.columns)
    assert len(result.columns) == (8 if is_cut else noise + 3)
    assert ("the budget cannot carry" in " ".join(result.notes)) == is_cut
    restored = tomllib.loads(re.sub(r"# (x\d+ = )", r"\1", result.to_toml()))
    assert set(restored["data"]["columns"]) == set(features)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_draft_of_500_rows_with_every_kind_trains_without_a_warning(cli, rng, suffix):
    rows = pd.DataFrame(
        {
            "used": [f"{each:.1%}" for each in rng.random(500)],
            "stay": pd.to_timedelta(rng.integers(9000, size=500), "min"),
            "late": rng.choice([-9, -9, -9, -7, -7, *range(40)], 500),
            "opened": days(rng, 500).dt.strftime("%Y-%m"),
            "drugs": [";".join(rng.permutation(DRUGS)[: rng.integers(4)]) for _ in range(500)],
            "diagnosis": rng.choice([f"{n}.{d}" for n in (250, 401, 428) for d in range(9)], 500),
        }
    )
    rows = rows.mask(rng.random(rows.shape) < 0.1).assign(y=labels(rng, np.full(500, 0.06)))
    name = f"rows{suffix}"
    {".csv": rows.to_csv, ".xlsx": rows.to_excel, ".parquet": rows.to_parquet}[suffix](
        name, index=False
    )
    Path("job.toml").write_text(cli("init", name, "--label", "y").out)
    assert list(Job.load("job.toml").data.columns) == list(rows)[:-1]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(fit("job.toml", name).predict(name)) == 500
