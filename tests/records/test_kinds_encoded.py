"""Special values, ranges of codes, lists, units and dates: their features, worked by hand."""

import json
import tomllib
from datetime import date, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from flower_raco import Job, UserError
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.site.policy import row_bytes
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.spec.parsing import example_cells
from flower_raco.core.spec.schema import Schema

from helpers import job

NAN = np.nan
SPECIAL = {"min": 0, "max": 16, "special": [-9, 8]}
DATES = {"min": date(1990, 1, 1), "max": date(2030, 1, 1)}
LIST = {"any_of": ["a", "b c", 1, 2.5, "Zürich", "it's"], "separator": ";", "at_most": 2}


def schema_of(entry, model=None, **data):
    return job(data={"columns": {"x": entry}, **data}).replace(model=model or {}).data


def parsed(entry, cells, **data):
    cells = cells if isinstance(cells, pd.Series) else pd.Series(cells, dtype=object)
    return ParsedTable(pd.DataFrame({"x": cells}), schema_of(entry, **data)).column("x")


def features(entry, cells, model=None):
    rows = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    return ParsedTable(rows, schema_of(entry, model)).inputs().dense()[:, :-1]


def read_at_a_site(source, schema, **settings):
    site = SiteFile(name="a", data="a.csv", budget={"epsilon": 1.0, "delta": 1e-5}, **settings)
    return ParsedTable(site.read(source, ["x"]), site.reading(schema))


@pytest.mark.parametrize("kind", ["linear", "additive", "mlp"])
@pytest.mark.parametrize("indicators", [True, False])
def test_a_special_value_has_an_indicator_and_no_amount(kind, indicators):
    cells = [2.5, -9, "-9.0", 8, -8, None]
    own = [[-0.6875], [0], [0], [0], [-1], [0]]
    hats = np.zeros((6, 9))
    hats[0, 1:3], hats[4, 0], hats[5, 4] = (0.75, 0.25), 1, not indicators
    marks = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1]])
    expected = np.hstack([own, hats[:, : 9 * (kind == "additive")], marks[:, : 2 + indicators]])
    model = {"kind": kind, "indicators": indicators}
    np.testing.assert_array_equal(features(SPECIAL, cells, model), expected)
    assert schema_of(SPECIAL, model).radius == schema_of({"min": 0, "max": 16}, model).radius


def test_a_special_date_matches_in_any_form():
    cells = ["9999-12-31", date(9999, 12, 31), "9999-12-31 23:59:59", "9999-12-30", None]
    found = features(DATES | {"special": ["9999-12-31"]}, cells)
    np.testing.assert_array_equal(found, [[0, 1, 0]] * 3 + [[1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_a_list_counts_its_first_values_in_the_jobs_order(kind):
    entry = {"any_of": ["a", "b", "c"], "separator": "|", "at_most": 2}
    cells = ["b", "c|a", " A | a ", "c|b|a", "z|c", "z", "", None]
    expected = [[0, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0]]
    found = features(entry, cells, {"kind": kind})
    np.testing.assert_array_equal(found, expected + [[0, 0, 0, 1]] * 3)
    assert schema_of(entry).radius == pytest.approx(3**0.5)


@pytest.mark.parametrize("values", [["a", "b c"], [1, 2.5], [1], ["Zürich", "it's"], []])
@pytest.mark.parametrize("decimal", [".", ","])
def test_a_list_is_read_as_programs_store_and_write_it(values, decimal):
    expected = set(map(LIST["any_of"].index, values))
    stored = [values, tuple(values), set(values), np.array(values), list(np.array(values))]
    written = [str(values), json.dumps(values), ";".join(map(str, values))]
    written += [str(np.array(values)), str(tuple(map(str, values)))] * (decimal == ".")
    cells = [*stored, *written, np.array(["z"] * 900 + values + ["z"] * 900)]
    assert list(parsed(LIST, cells, decimal=decimal)) == [expected] * len(cells)
    arrow = pd.Series(pd.arrays.ArrowExtensionArray(pa.array([values, None])))
    assert list(parsed(LIST, arrow, decimal=decimal)) == [expected, set()]


def test_brackets_within_a_lists_values_are_kept():
    entry = {"any_of": ["(none)", "tea (green)", "[70-80)"], "separator": ",", "at_most": 3}
    cells = ["(none), tea (green)", '{"tea (green)",(none)}', "[70-80),(none)"]
    assert list(parsed(entry, cells)) == [{0, 1}, {0, 1}, {0, 2}]


def test_a_site_respells_each_value_of_its_own_lists():
    schema = schema_of({"any_of": ["a", "b", 2, 2.5, 5, "it's"], "separator": ",", "at_most": 3})
    own = {"separator": "|", "spellings": {"a": ["Alpha", 7], "NA": ["b"]}}
    cells = ["alpha|2,5", "b| it's", "", None, np.array([7, 5])]
    rows = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    found = read_at_a_site(rows, schema, columns={"x": own}, decimal=",").column("x")
    assert list(found) == [{0, 3}, {5}, set(), set(), {0, 4}]


def test_codes_are_gathered_by_value_then_prefix_then_range():
    categories = {
        "diabetes": ["250*"],
        "type 1": ["250.01", "250.1*"],
        "glands": [{"min": 240, "max": 279}, {"min": 1, "max": 9}],
        "cancer": [{"min": "C00", "max": "D49"}],
        "star": [{"exactly": "A*"}],
        "other": "*",
    }
    cells = {
        "diabetes": ["250", 250.0, "250.02", "25002"],
        "type 1": ["250.01", 250.13],
        "glands": ["240", 279.9, "008", " 251 "],
        "cancer": ["C00", "c50.1", "D499"],
        "star": ["A*"],
        "other": ["280", "239.9", "D50", "C", "A1", "V250", "-250", "2.4e2"],
    }
    for index, own in enumerate([*cells.values(), ["", "?", None]]):
        assert list(parsed({"categories": categories}, own)) == [index] * len(own)
    cells = ["250,01", "250,13", "279,9"]
    assert list(parsed({"categories": categories}, cells, decimal=",")) == [1, 1, 2]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("letters", [[""], "ABC"])
def test_a_code_goes_to_the_innermost_range_as_by_enumeration(seed, letters):
    rng = np.random.default_rng(seed)
    codes = [f"{letter}{n:02}" if letter else n for letter in letters for n in range(100)]
    ends = np.sort(rng.choice(len(codes), 12, replace=False))
    spans = rng.permutation(ends[[[0, 7], [1, 4], [2, 3], [5, 6], [8, 11], [8, 9]]])
    entry = {"categories": {f"{a}-{b}": {"min": codes[a], "max": codes[b]} for a, b in spans}}
    expected = np.full(len(codes), len(spans))
    for index in np.argsort(spans[:, 0] - spans[:, 1]):
        expected[spans[index, 0] : spans[index, 1] + 1] = index
    for ending in ("", ".0", ".99"):
        np.testing.assert_array_equal(parsed(entry, [f"{c}{ending}" for c in codes]), expected)


def test_an_example_of_each_range_is_in_it():
    entry = {"categories": {"all": {"min": 1, "max": 9}, "low": {"min": 1, "max": 5}, "c": "C*"}}
    assert list(parsed(entry, example_cells(schema_of(entry).columns["x"].categories))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("unit", "data", "cells"),
    [
        ("%", {}, {"63.7%": 63.7, "63.7 %": 63.7, "-5%": -5, "(5%)": -5, "%5": 5, "5\uff05": 5}),
        ("%", {}, {"63.7": 63.7, 0.5: 0.5, "<1%": NAN, "%": NAN, "5% 3": NAN, "-%": NAN}),
        ("%", {"decimal": ",", "thousands": "."}, {"63,7\xa0%": 63.7, "1.063,7 %": 1063.7}),
        ("$", {"thousands": ","}, {"$1,200": 1200, "-$5": -5, "$-5": -5, "$(1,200.50)": -1200.5}),
        ("$", {}, {" $ -   ": 0, "-": NAN, "€5": NAN, "$1.2M": NAN, "5$3": NAN}),
        ("1", {}, {"15": 15}),
        ("g", {}, {"5 g": 5, "5g": 5, "5 kg": NAN, "5 mg": NAN}),
        ("m", {}, {"1.8 m": 1.8, "0.7m": 0.7, "180 cm": NAN}),
        ("hours", {}, {"1:30": 1.5, "-1:30": -1.5, time(1, 30): 1.5, "90 mins.": 1.5, ".5h": 0.5}),
        ("hours", {}, {"1 hour and 30 minutes": 1.5, "-1h 30m": -1.5, "2w 3d": 408, "3": 3}),
        ("hours", {}, {"1:30 PM": NAN, "1-2 days": NAN, "<1h": NAN, "1:75": NAN, "": NAN}),
        ("hours", {"decimal": ","}, {"1,5 h": 1.5, "0:00:01,8": 0.0005}),
        ("minutes", {}, {"1:30": 90, "1:30:00": 90}),
        ("seconds", {}, {"3:45": 225, "0:03:45": 225}),
        ("days", {}, {"0.7 days": 0.7, "1 year 2 mons 3 days": 429.125, "1y 2m": 426.125}),
        ("months", {}, {"18m": 18, "1y 6m": 18, " 36 months": 36, "P1Y2M": 14, "PT43830M": 1}),
    ],
)
def test_numbers_with_units(unit, data, cells):
    found = parsed({"min": 0, "max": 1, "unit": unit}, list(cells), **data)
    np.testing.assert_array_equal(found, list(cells.values()))


def test_durations_as_pandas_and_python_write_them():
    seconds = np.random.default_rng(0).integers(-(10**9), 10**9, 100) / 10 ** (np.arange(100) % 4)
    spans = pd.Series([timedelta(seconds=each) for each in seconds])
    python = [each.to_pytimedelta() for each in spans]
    arrow = spans.astype(pd.ArrowDtype(pa.duration("us")))
    texts = spans.map(str), spans.map(pd.Timedelta.isoformat), list(map(str, python))
    for cells in (spans, python, arrow, *texts):
        found = parsed({"min": 0, "max": 1, "unit": "minutes"}, cells)
        np.testing.assert_allclose(found, seconds / 60, rtol=1e-12)


def test_bands_and_a_numeric_label_have_units():
    cells = ["36h", "2 days", "1 week", "soon"]
    assert list(parsed({"bands": [2, 7], "unit": "days"}, cells)) == [0, 1, 2, 3]
    rows = pd.DataFrame({"y": cells})
    banded = schema_of(SPECIAL, classes=(), bands=[2, 7], unit="days")
    assert list(ParsedTable(rows, banded).labels) == [0, 1, 2, 3]
    numeric = schema_of(SPECIAL, classes=(), range=[0, 9], unit="days")
    np.testing.assert_array_equal(ParsedTable(rows, numeric).targets, [1.5, 2, 7, NAN])


def test_excels_percent_cells_are_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["x"])
    for row, (cell, shown) in enumerate([(0.637, "0.0%"), (1, "0%"), (5, '0"%"'), (0.07, "0%")], 2):
        book.active.cell(row, 1, cell).number_format = shown
    book.save(path := tmp_path / "a.xlsx")

    def read(entry):
        return list(read_at_a_site(path, schema_of(entry)).column("x"))

    assert read({"min": 0, "max": 100, "unit": "%"}) == [63.7, 100, 5, 7]
    assert read({"bands": [7, 100], "unit": "%"}) == [1, 2, 0, 1]
    assert read({"min": 0, "max": 100}) == [0.637, 1, 5, 0.07]


@pytest.mark.parametrize(
    ("formats", "day", "cells", "unreadable"),
    [
        ("%Y%m%d", 21, [20220521, 20220521.0, "20220521.0", "2022-05-21"], [202211, 2022052, 0]),
        ("%d%m%Y", 1, [1052022, "01052022"], [152022]),
        ("%d%b%Y", 21, ["21MAY2022", "21may2022", "21MAY2022:10:30:00"], ["21MAY22", "."]),
        (["%Y%m", "%b %Y", "%Y-%m"], 1, [202205, "May 2022", pd.Period("2022-05")], ["20225"]),
        (["%d/%m/%Y", "%m/%d/%Y"], 13, ["13/05/2022", "05/13/2022"], ["13/13/2022"]),
        (["%d/%m/%Y", "%m/%d/%Y"], 6, ["06/05/2022"], [None]),
    ],
)
def test_dates(formats, day, cells, unreadable):
    expected = [date(2022, 5, day).toordinal()] * len(cells) + [NAN] * len(unreadable)
    np.testing.assert_array_equal(parsed(DATES, cells + unreadable, date_format=formats), expected)


def test_a_job_keeps_its_prefixes_and_literal_stars_through_every_copy(tmp_path):
    gathered = {"prefix": ["A*"], "literal": [{"exactly": "B*"}], "range": [{"min": 1, "max": 2}]}
    columns = {"x": {"categories": gathered}, "many": LIST | {"any_of": gathered}, "n": SPECIAL}
    asked = job(data={"columns": columns, "date_format": ["%Y%m", "%Y"]})
    (path := tmp_path / "job.toml").write_text(asked.to_toml())
    copies = [Job.load(path), Job(**tomllib.loads(asked.to_toml())), asked.with_changes([])]
    copies += [asked.replace(data=asked.data), asked.replace(data=asked.data.as_table())]
    copies += [asked.replace(model={"kind": "additive"}).replace(model={})]
    rows = pd.DataFrame({"x": ["A1", "B*", "B1", "2.5"]})
    for schema in (
        Schema.model_validate_json(asked.data.model_dump_json()),
        *(c.data for c in copies),
    ):
        assert schema == asked.data
        assert list(ParsedTable(rows, schema).column("x")) == [0, 1, 3, 2]


@pytest.mark.parametrize("model", [{}, {"kind": "additive"}, {"indicators": False}])
def test_the_limit_on_a_rows_size_counts_every_stored_feature(model):
    def sizes(entry):
        schema = schema_of(entry, model)
        rows = ParsedTable(pd.DataFrame({"x": ["1"]}), schema).inputs()
        assert schema.kept == rows.numbers.size + rows.places.size
        return row_bytes(schema) - rows.numbers.nbytes - rows.places.nbytes - rows.values.nbytes

    assert sizes(SPECIAL) == sizes(LIST) == sizes({"min": 0, "max": 1}) > 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (SPECIAL | {"special": [1, 1.0]}, "a special value is listed twice"),
        (SPECIAL | {"special": ["2020-01-01"]}, "each special value must be a number"),
        (SPECIAL | {"special": ["refused"]}, "must be a finite number"),
        (SPECIAL | {"special": list(range(21))}, "20"),
        (DATES | {"special": [99991231]}, "each special value must be a date"),
        (DATES | {"unit": "days"}, "only a number, or its bands, has a unit"),
        ({"categories": ["a"], "unit": "%"}, "only a number, or its bands, has a unit"),
        ({"bands": [1], "special": [-9]}, "give the code a category or a band"),
        ({"categories": ["a"], "separator": ";"}, "has `any_of` in place of `categories`"),
        ({"categories": [{"min": 1, "max": 2}]}, "a range needs a name"),
        ({"categories": {"a": {"exactly": "*"}}}, "always means the rest"),
        ({"any_of": ["a"], "at_most": 1}, "separator"),
        ({"any_of": ["a"], "separator": ";"}, "at_most"),
        (LIST | {"at_most": 0}, "at_most"),
        (LIST | {"at_most": 7}, "more than the 6 values"),
        (LIST | {"separator": " "}, "'b c' has the separator in it"),
        (LIST | {"any_of": ["a", "[none]"]}, "is itself a list"),
        (LIST | {"min": 0}, "no bounds"),
        ({"categories": {"a": {"min": 9, "max": 1}}}, "rising order"),
        ({"categories": {"a": {"min": "C0", "max": "D49"}}}, "two codes of one length"),
        ({"categories": {"a": {"min": 1.5, "max": 2}}}, "two integers"),
        ({"categories": {"a": "25*", "b": "25*"}}, "'25' is listed twice"),
    ],
)
def test_a_bad_setting_is_named(entry, message):
    with pytest.raises(UserError, match=message):
        schema_of(entry)
