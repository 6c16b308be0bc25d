"""The files of SAS, Stata and SPSS: value labels, missing values, dates, encodings and damage."""

import gzip
from datetime import date, datetime
from functools import partial

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from flower_raco import DataWarning, UserError, fit
from flower_raco.core.records.cells import parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import read_columns
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.core.spec.schema import FileLayout, Schema
from flower_raco.inspection import size_limits
from flower_raco.inspection.reading import as_owners_table, read_table
from flower_raco.tools.draft import draft

from helpers import quick_job, table

pytestmark = pytest.mark.filterwarnings("error::flower_raco.DataWarning")

ROWS = table(200)
WRITERS = {
    "a.dta": pyreadstat.write_dta,
    "a.sav": pyreadstat.write_sav,
    "a.zsav": partial(pyreadstat.write_sav, compress=True),
    "a.XPT": partial(pyreadstat.write_xport, file_format_version=5),
}
SEXES = {1: "Male", 2: "Female"}


@pytest.fixture
def saved(tmp_path):
    def save(name, columns, **options):
        WRITERS[name](pd.DataFrame(columns), tmp_path / name, **options)
        return tmp_path / name

    return save


def texts(path, name="x", encoding="utf-8"):
    cells = read_table(path, [name], encoding)[name]
    return parse_cells(cells, lambda text, _: text, PLAIN).tolist()


def parsed(path, entry, **others):
    """Return the column `x` as a job with this entry parses it."""
    schema = Schema(label="y", classes=[0, 1], columns={"x": entry, **others})
    return ParsedTable(as_owners_table(path, schema, ["x"]), schema).column("x").tolist()


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_drafts_trains_and_predicts_as_the_plain_table_does(saved, tmp_path, name):
    if name == "a.XPT":
        path = saved(name, ROWS)
    else:
        coded = ROWS.assign(sex=1 + (ROWS["sex"] == "M"), y=1 * (ROWS["y"] == "yes"))
        labels = {"sex": {1: "F", 2: "M"}, "y": {0: "no", 1: "yes"}}
        path = saved(name, coded, variable_value_labels=labels)
    ROWS.to_csv(tmp_path / "a.csv", index=False)
    assert draft(path, "y").job() == draft(tmp_path / "a.csv", "y").job()
    run, plain = (fit(quick_job(), each, seed=0) for each in (path, tmp_path / "a.csv"))
    pd.testing.assert_frame_equal(run.predict(path), plain.predict(ROWS))
    assert run.evaluate(path) == plain.evaluate(ROWS)


def test_a_copy_in_another_format_is_refused_as_a_second_site(saved):
    coded = ROWS.assign(sex=1 + (ROWS["sex"] == "M"))
    path = saved("a.sav", coded, variable_value_labels={"sex": {1: "F", 2: "M"}})
    with pytest.raises(UserError, match="same"):
        fit(quick_job(), [path, ROWS], seed=0)


@pytest.mark.parametrize("name", ["a.dta", "a.sav"])
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"categories": ["female", "male"]}, [1, 0, 2]),
        ({"categories": [2, 1]}, [1, 0, 2]),
        ({"categories": {"rest": ["*"], "men": [1]}}, [1, 0, 2]),
        ({"categories": {"rest": ["*"], "men": ["Male"]}}, [1, 0, 2]),
        ({"bands": [2]}, [0, 1, 2]),
        ({"min": 0, "max": 5}, [1, 2, np.nan]),
    ],
)
def test_a_job_may_give_codes_or_labels(saved, name, entry, expected):
    path = saved(name, {"x": [1, 2, np.nan]}, variable_value_labels={"x": SEXES})
    np.testing.assert_array_equal(parsed(path, entry), expected)


def test_a_job_may_not_give_both_for_one_column(saved):
    path = saved("a.sav", {"x": [1, 2]}, variable_value_labels={"x": SEXES})
    with pytest.raises(UserError, match=r"a\.sav: .*'x' both by .*: 1 = 'Male', 2 = 'Female'"):
        parsed(path, {"min": 1, "max": 2}, sex={"from": "x", "categories": ["Male", "Female"]})


def test_labels_that_are_numbers_win_unless_the_codes_fit_better(saved):
    labels = {1: "0", 2: "1", 3: "2", 4: "3 or more"}
    path = saved("a.dta", {"x": [1, 2, 3]}, variable_value_labels={"x": labels})
    assert parsed(path, {"min": 0, "max": 5}) == [0, 1, 2]
    assert parsed(path, {"categories": [1, 2]}) == [2, 0, 1]
    assert parsed(path, {"categories": [1, 2, 3, 4]}) == [0, 1, 2]


def test_labels_may_be_dates(saved):
    labels = {"x": {1: "2020-01-02", 2: "2020-01-01"}}
    path = saved("a.dta", {"x": [1, 2]}, variable_value_labels=labels)
    assert parsed(path, {"min": date(2020, 1, 1), "max": date(2021, 1, 1)}) == [737426, 737425]


def test_the_label_may_be_merged_by_its_codes(saved):
    path = saved("a.sav", {"y": [1, 2], "x": [0, 0]}, variable_value_labels={"y": SEXES})
    schema = Schema(label="y", classes={"no": ["*"], "yes": [1]}, columns={"x": {"bands": [1]}})
    assert ParsedTable(as_owners_table(path, schema), schema).labels.tolist() == [1, 0]


def test_codes_may_be_text(saved):
    labels, missing = {"x": {"m": "Male", "f": "Female", "u": "Unknown"}}, {"x": ["u"]}
    cells = {"x": ["m", "f", "u", ""]}
    path = saved("a.sav", cells, variable_value_labels=labels, missing_ranges=missing)
    assert texts(path) == ["Male", "Female", "", ""]
    assert parsed(path, {"categories": ["f", "m"]}) == [1, 0, 2, 2]


def test_a_partly_labelled_column_stays_numeric_and_init_says_so(saved):
    rows = ROWS.assign(age=ROWS["age"].mask(ROWS.index == 0, 99))
    path = saved("a.dta", rows, variable_value_labels={"age": {98: "unsure", 99: "refused"}})
    assert read_table(path, ["age"])["age"].tolist() == rows["age"].tolist()
    with pytest.warns(DataWarning, match=r"labels in 'age' \(99 = 'refused'\), so all are read as"):
        assert "max" in draft(path, "y").columns["age"]


@pytest.mark.parametrize(
    ("name", "code", "option"),
    [
        ("a.sav", 9, {"missing_ranges": {"x": [9]}}),
        ("a.sav", -8, {"missing_ranges": {"x": [{"lo": -9, "hi": -7}]}}),
        ("a.dta", "a", {"missing_user_values": {"x": ["a"]}}),
    ],
)
def test_a_declared_missing_value_is_empty_unless_the_job_lists_it(saved, name, code, option):
    labels = {"x": {1: "A", 2: "B", code: "Refused"}}
    path = saved(name, {"x": [1, 2, code]}, variable_value_labels=labels, **option)
    assert texts(path) == ["A", "B", ""]
    np.testing.assert_array_equal(parsed(path, {"min": -9, "max": 9}), [1, 2, np.nan])
    assert parsed(path, {"categories": ["A", "B"]}) == [0, 1, 2]
    assert parsed(path, {"categories": {"one": [1], "rest": ["*"]}}) == [0, 1, 2]
    assert parsed(path, {"categories": ["Refused", "A", "B"]}) == [1, 2, 0]
    assert parsed(path, {"categories": [".a" if code == "a" else code, 1, 2]}) == [1, 2, 0]


def test_a_column_of_only_missing_values_is_empty(saved):
    path = saved("a.dta", {"x": [1.5, "a", "z"]}, missing_user_values={"x": ["a", "z"]})
    assert texts(path) == ["1.5", "", ""]
    path.write_bytes(path.read_bytes().replace(np.float64(1.5).tobytes(), b"\0\0\0\0\0\1\xe0\x7f"))
    assert texts(path) == ["", "", ""]


DAY = date(2022, 5, 21)
SINCE_1960, SINCE_1582 = (DAY - date(1960, 1, 1)).days, (DAY - date(1582, 10, 14)).days


@pytest.mark.parametrize(
    ("name", "display", "stored", "expected"),
    [
        ("a.dta", "%td", SINCE_1960, "2022-05-21T00:00"),
        ("a.dta", "%-tdnn/dd/CCYY", -1, "1959-12-31T00:00"),
        ("a.dta", "%tc", SINCE_1960 * 86_400_000 + 60_000, "2022-05-21T00:01"),
        ("a.dta", "%tcHH:MM", 5_400_000, "1:30:00"),
        ("a.dta", "%tw", 53, "1961-01-08T00:00"),
        ("a.dta", "%tm", 696, "2018-01-01T00:00"),
        ("a.dta", "%tq", -1, "1959-10-01T00:00"),
        ("a.dta", "%th", 3, "1961-07-01T00:00"),
        ("a.dta", "%ty", 2018, "2018.0"),
        ("a.dta", "%9.0g", 2018, "2018.0"),
        ("a.sav", "ADATE10", SINCE_1582 * 86_400, "2022-05-21T00:00"),
        ("a.sav", "MOYR8", (SINCE_1582 - 20) * 86_400, "2022-05-01T00:00"),
        ("a.sav", "DATETIME23.2", SINCE_1582 * 86_400 + 60, "2022-05-21T00:01"),
        ("a.sav", "TIME8", 176_700, "49:05:00"),
        ("a.sav", "MONTH3", 5, "5.0"),
        ("a.XPT", "DATE9.", SINCE_1960, "2022-05-21T00:00"),
        ("a.XPT", "MONYY7.", SINCE_1960, "2022-05-21T00:00"),
        ("a.XPT", "DATETIME20.", SINCE_1960 * 86_400 + 60, "2022-05-21T00:01"),
        ("a.XPT", "TIME8.", 176_700, "49:05:00"),
        ("a.XPT", "DOLLAR8.2", 5, "5.0"),
    ],
)
def test_a_display_format_makes_a_number_a_date_or_duration(saved, name, display, stored, expected):
    path = saved(name, {"x": [np.nan, stored, 1e30]}, variable_format={"x": display})
    empty, found, _ = texts(path)
    assert (empty, found.removesuffix(":00.000000")) == ("", expected)


def test_a_stata_file_from_pandas_keeps_its_dates_floats_and_long_texts(tmp_path):
    columns = {
        "day": [datetime(2022, 5, 21), None],
        "x": np.array([0.1, np.nan], np.float32),
        "note": ["Zo\u00eb " * 1000, ""],
    }
    for version in (117, 118):
        path = tmp_path / f"{version}.dta"
        pd.DataFrame(columns).to_stata(path, convert_dates={"day": "td"}, version=version)
        assert texts(path, "day") == ["2022-05-21T00:00:00.000000", ""]
        assert parsed(path, {"categories": [0.1, 0.2]}) == [0, 2]
        assert texts(path, "note") == columns["note"]


def test_a_file_that_states_no_encoding_takes_the_jobs(saved, tmp_path):
    words = ["caf\u00e9", "Z\u00fcrich"]
    old = tmp_path / "old.dta"
    pd.DataFrame({"x": words, "c": pd.Categorical(words)}).to_stata(old, version=114)
    assert texts(old) == texts(old, "c") == texts(saved("a.XPT", {"x": words})) == words
    assert texts(old, encoding="cp1251") == ["caf\u0439", "Z\u044crich"]
    with pytest.raises(UserError, match="its text is not ascii"):
        texts(old, encoding="ascii")
    for name in ("a.dta", "a.sav"):
        assert texts(saved(name, {"x": words}), encoding="cp1251") == words


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_refused(saved, name):
    labels = {} if name == "a.XPT" else {"variable_value_labels": {"age": SEXES}}
    path = saved(name, ROWS, **labels)
    whole = path.read_bytes()
    for content in (whole[:-41], whole[:1001], b"age\n" * 100):
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"cannot read .*{name}: .*check that it is complete"):
            read_table(path, ["age"])
    path.write_bytes(b"")
    with pytest.raises(UserError, match="the file is empty"):
        read_table(path, ["age"])


def test_other_mistakes_are_named(saved, tmp_path):
    path = saved("a.XPT", ROWS)
    with pytest.raises(UserError, match=r"no column 'agee'.*'age'"):
        read_table(path, ["agee"])
    with pytest.raises(UserError, match="No such file"):
        read_table(tmp_path / "b.sas7bdat", ["age"])
    (tmp_path / "a.xpt.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match=r"unpack 'a\.xpt'"):
        read_table(tmp_path / "a.xpt.gz", ["age"])
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])  # All but the library's header.
    with pytest.raises(UserError, match="several tables"):
        read_table(path, ["age"])


@pytest.mark.parametrize("counts_its_rows", [True, False])
def test_a_file_that_unpacks_past_the_limit_is_refused(saved, monkeypatch, counts_its_rows):
    path = saved("a.zsav", {"x": ["x" * 250] * 20_000})
    if not counts_its_rows:
        for size in (8, 4):  # SPSS gives the count twice, and -1 for an unknown one.
            count = (20_000).to_bytes(size, "little")
            path.write_bytes(path.read_bytes().replace(count, b"\xff" * size, 1))
        assert pyreadstat.read_sav(path, metadataonly=True)[1].number_rows is None
    assert len(read_table(path, ["x"])) == 20_000
    monkeypatch.setattr(size_limits, "MAX_UNPACKED", 0)
    monkeypatch.setattr(size_limits, "MAX_RATIO", 50)
    with pytest.raises(UserError, match="over 50 times its size"):
        read_table(path, ["x"])


@pytest.mark.parametrize("name", WRITERS)
def test_a_real_site_refuses_these_formats(saved, name):
    with pytest.raises(UserError, match=r"a real site reads no SAS, .* save it as CSV or Parquet"):
        read_columns(saved(name, ROWS), ["age"], FileLayout())
