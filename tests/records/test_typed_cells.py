"""Cells that are stored as bytes, durations or periods."""

import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_raco.core.records.cells import MAX_CELL, as_frame, parse_cells, stored_values
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import read_columns
from flower_raco.core.spec.parsing import PLAIN
from flower_raco.core.spec.schema import FileLayout, Schema
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.findings import is_filled, longest_text
from flower_raco.tools.draft import draft

from helpers import table

CELLS = {
    "y": [b"no ", b"yes", b"yes"],
    "town": ["Z\u00fcrich".encode(), "Z\u00fcrich".encode("cp1252"), b"Bern"],
    "price": [b"1,5", b"2", b""],
    "day": [b"2020-01-02", b"NA", b"2020-01-03"],
    "id": [b"7", b"7,0", b"8"],
}
SCHEMA = Schema(
    label="y",
    classes=["no", "yes"],
    person="id",
    decimal=",",
    columns={
        "town": {"categories": ["Bern", "Z\u00fcrich"]},
        "price": {"min": 0, "max": 2},
        "day": {"min": date(2020, 1, 1), "max": date(2020, 1, 5)},
    },
)


def texts(cells):
    return parse_cells(cells, lambda text, _: text, PLAIN).tolist()


def objects(*cells):
    return pd.Series(cells, dtype=object)


@pytest.mark.parametrize("form", ["objects", "categories", "polars", "a.parquet", "a.npz"])
def test_bytes_are_read_as_text(tmp_path, form):
    frame = pd.DataFrame(CELLS)
    frame.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", **CELLS)
    frames = {
        "objects": frame,
        "categories": frame.astype("category"),
        "polars": as_frame(polars.DataFrame(CELLS)),
    }
    source = frames.get(form, tmp_path / form)
    at_a_site = ParsedTable(read_columns(source, SCHEMA.names, FileLayout()), SCHEMA)
    for parsed in (at_a_site, read_checked(source, SCHEMA)):
        assert parsed.labels.tolist() == [0, 1, 1]
        assert parsed.people.tolist() == ["7", "7", "8"]
        assert parsed.column("town").tolist() == [1, 1, 0]
        np.testing.assert_array_equal(parsed.column("price"), [1.5, 2, np.nan])
        np.testing.assert_array_equal(parsed.column("day"), [737426, np.nan, 737427])


def test_init_drafts_the_same_job_from_bytes(tmp_path):
    rows = table(200).astype(str)
    rows["score"] = rows["score"].str[:-1].str.replace(".", ",") + "00"
    rows.to_parquet(tmp_path / "text.parquet")
    rows.map(str.encode).to_parquet(tmp_path / "bytes.parquet")
    job = draft(tmp_path / "bytes.parquet", "y").job()
    assert job == draft(tmp_path / "text.parquet", "y").job()
    assert (job.data.decimal, job.data.columns["sex"].categories) == (",", ("F", "M"))


def test_binary_ids_stay_distinct():
    ids = [b"\xff" + bytes([code]) for code in range(256)]
    assert len(set(texts(objects(*ids)))) == 256
    assert texts(objects(b"Don\x92t", bytearray(b"a"))) == ["Don\u2019t", "a"]


def test_a_large_image_is_neither_empty_nor_a_text_past_the_limit():
    image = b"\x89PNG" + bytes(MAX_CELL)
    cells = objects(image, b"a" * (MAX_CELL + 1))
    assert is_filled(cells).tolist() == [True, False]
    assert longest_text(cells) <= MAX_CELL
    assert next(stored_values(cells)) is image


@pytest.mark.parametrize(
    ("duration", "expected"),
    [
        (timedelta(hours=49, minutes=5), "49:05:00"),
        (timedelta(0), "0:00:00"),
        (timedelta(seconds=-90), "-0:01:30"),
        (timedelta(days=-2, milliseconds=-500), "-48:00:00.500000"),
    ],
)
def test_every_kind_of_duration_has_one_text(tmp_path, duration, expected):
    book = openpyxl.Workbook()
    book.active.append(["x"])
    book.active.append([duration])
    book.save(tmp_path / "a.xlsx")
    assert texts(read_columns(tmp_path / "a.xlsx", ["x"], FileLayout())["x"]) == [expected]
    columns = [
        objects(duration, None),
        objects(pd.Timedelta(duration), pd.NaT),
        objects(np.timedelta64(duration), np.timedelta64("NaT")),
        pd.Series([duration, None], dtype="timedelta64[ns]"),
        pd.Series([duration, None], dtype="timedelta64[ms]").astype("category"),
        *(pd.Series([duration, None], dtype=pd.ArrowDtype(pa.duration(u))) for u in ("ms", "ns")),
        as_frame(polars.DataFrame({"x": [duration, None]}))["x"],
    ]
    for cells in columns:
        assert texts(cells) == [expected, ""]


def test_a_duration_without_a_fixed_or_possible_length_is_empty():
    cells = [np.timedelta64(*each) for each in [(1, "M"), (2**62, "D"), (-1, "ns"), (2, "D")]]
    assert texts(objects(*cells)) == ["", "", "0:00:00", "48:00:00"]


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4))
def test_no_duration_or_period_changes_another(counts):
    period = pa.array(pd.array([], dtype="period[M]")).type
    stored = pa.array(counts, pa.int64())
    for array in (stored.cast(pa.duration("s")), pa.ExtensionArray.from_storage(period, stored)):
        cells = as_frame(pa.table({"x": array}))["x"]
        assert texts(cells) == [texts(cells.iloc[[row]])[0] for row in range(len(cells))]


def test_a_month_is_written_as_such_also_by_a_new_process(tmp_path):
    months = pd.Series(["2018-01", None], dtype="period[M]")
    assert texts(months) == texts(months.astype(object)) == ["2018-01", ""]
    months.to_frame("x").to_parquet(tmp_path / "a.parquet")
    program = (
        "import sys; from flower_raco.core.records import cells, reading; "
        "table = reading.read_columns(sys.argv[1], ['x'], reading.FileLayout()); "
        "print(*cells.parse_cells(table['x'], lambda text, _: repr(text), cells.PLAIN))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.parquet"])
    assert output.split() == [b"'2018-01'", b"''"]
