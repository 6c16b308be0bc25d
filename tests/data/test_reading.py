"""Files as people save them, and the rule that no record changes how another is read."""

import csv
import gzip
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from flower_raco import DataWarning, UserError
from flower_raco.data import delimited
from flower_raco.data.encoding import encode
from flower_raco.data.inspection import read_checked
from flower_raco.data.layout import Layout
from flower_raco.data.reading import read_laid_out, read_table

from helpers import job, table

ROWS = table(40)
CLEAN = ROWS.to_csv(index=False)


def encoded(source, **data):
    schema = job(data=data).data
    records = read_checked(source, schema).records()
    return np.column_stack([records.inputs, records.labels])


def test_encoding_follows_the_schema_alone():
    rows = pd.DataFrame(
        {"score": [2, 99, None], "age": 18, "region": ["west", "?", None], "sex": "M", "y": "yes"}
    )
    expected = [
        [0.5, -1, 0, 0, 1, 0, 0, 1, 0, 1],
        [1.0, -1, 0, 0, 0, 1, 0, 1, 0, 1],
        [0.0, -1, 0, 0, 0, 1, 0, 1, 0, 1],
    ]
    np.testing.assert_array_equal(encode(rows, job().data).inputs, expected)


@pytest.mark.parametrize(
    ("categories", "cells", "expected"),
    [
        ([1, 2], ["1.0", " 2", "2e0", "1.5"], [0, 1, 1, 2]),
        (["False", "True"], [True, "TRUE", False, None], [1, 1, 0, 2]),
        (["None", "NA"], ["None", "NA", "", None, np.nan], [0, 1, 2, 2, 2]),
        ([">50K", "a b"], [">50K.", "A_b"], [0, 1]),
        (["a", "A"], ["A", "a", " a "], [1, 0, 0]),
        (["01", "1"], ["1", "01", "001"], [1, 0, 2]),
        (["caf\u00e9", "=x"], ["CAFE\u0301", "'=x"], [0, 1]),
    ],
)
def test_cells_match_their_categories(categories, cells, expected):
    schema = job(data={"columns": {"c": {"categories": categories}}}).data
    rows = pd.DataFrame({"c": pd.Series(cells, dtype=object), "y": "no"})
    assert list(encode(rows, schema).codes["c"]) == expected


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , ").upper(), {}),
        ("Export of 3 May; by age\n\n" + CLEAN.replace("\n", "\n\n", 3) + ",,,,\n", {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (ROWS.iloc[:, ::-1].assign(note='a "b",\nc').to_csv(), {}),
        (ROWS.to_csv(index=False, sep=";", decimal=","), {"decimal": ","}),
        (ROWS.assign(name="Zo\u00eb").to_csv(index=False), {"encoding": "cp1252"}),
        (CLEAN, {"encoding": "utf-16"}),
    ],
    ids=range(11),
)
def test_a_csv_however_saved_reads_as_the_clean_one(tmp_path, text, data):
    (path := tmp_path / "rows.csv").write_bytes(text.encode(data.get("encoding", "utf-8")))
    np.testing.assert_array_equal(encoded(path, **data), encoded(ROWS))


def test_skipping_a_row_of_empty_cells_is_not_silent(tmp_path):
    (path := tmp_path / "rows.csv").write_text(CLEAN.replace("\n", "\n,,,,\n", 2))
    with pytest.warns(DataWarning, match="first at line 2"):
        np.testing.assert_array_equal(encoded(path), encoded(ROWS))


def test_other_formats_read_as_the_clean_one(tmp_path):
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    ROWS.to_parquet(tmp_path / "rows.parquet")
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as book:
        pd.DataFrame({"About": ["notes"]}).to_excel(book, sheet_name="Notes")
        ROWS.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(encoded(path), encoded(ROWS))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", ROWS.to_csv(index=False, header=False).encode(), "no header"),
        (
            "a.csv",
            CLEAN.replace("region", "regoin").encode(),
            "no column 'region'; did you mean 'regoin'",
        ),
        (
            "a.csv",
            ROWS.assign(z=1).to_csv().replace(",z", ",age").encode(),
            "2 columns are named 'age'",
        ),
        ("a.csv", (CLEAN + "1,2\n").encode(), "line 42 has 2 cells"),
        ("a.csv", (CLEAN + "1,5,20,west,F,no\n").encode(), "line 42 has 6 cells"),
        ("a.csv", CLEAN.replace("\n", '\n"', 1).encode(), "quote in the row at line 2"),
        ("a.csv", (CLEAN + '1,20,"a,F,no\n1,20,b,F,no\n1,20,c",F,no\n').encode(), "line 42"),
        ("a.csv", CLEAN.encode() + b"1,20,\xe9,F,no\n", "`encoding`"),
        ("a.csv", CLEAN.encode("utf-16"), "`encoding`"),
        ("a.csv", ROWS.to_csv(sep=";", decimal=",").encode(), 'set decimal = ","'),
        ("a.csv", ROWS.assign(age="old").to_csv().encode(), "'age' is not a number but 'old'"),
        ("a.csv", CLEAN.replace("yes", "oui").encode(), "none of the classes .* but 'oui'"),
        ("a.csv.gz", b"plain", "cannot read"),
        ("a.parquet", b"plain", "cannot read"),
        ("a.xlsx", b"plain", "cannot read"),
    ],
    ids=range(16),
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=words) as error:
        encoded(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"region": "Nord"}, "not a declared category but 'Nord'"),
        ({"age": ROWS["age"] * 12}, "outside its bounds"),
        ({"age": None}, "'age' is empty in every row"),
        ({"y": ["maybe", *ROWS["y"][1:]]}, "1 of 40 rows"),
    ],
)
def test_the_holder_is_warned_of_what_does_not_fit(change, words):
    with pytest.warns(DataWarning, match=words):
        encoded(ROWS.assign(**change))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=8), min_size=5, max_size=5))
def test_no_record_changes_how_another_is_read(tmp_path_factory, cells):
    path, schema = tmp_path_factory.mktemp("rows") / "rows.csv", job().data
    pd.concat([pd.DataFrame([cells], columns=ROWS.columns), ROWS]).to_csv(
        path, index=False, quoting=1
    )
    records = encode(read_table(path, schema.names), schema)
    assert len(records) in (40, 41)
    np.testing.assert_array_equal(records.inputs[-40:], encode(ROWS, schema).inputs)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([b'"', b",", b"1", b"yes", b"\xff", b"\xc3", b"\0", b" "])))
def test_at_a_site_no_line_changes_how_another_is_read(tmp_path_factory, pieces):
    path, schema = tmp_path_factory.mktemp("rows") / "rows.csv", job().data
    header, body = CLEAN.encode().split(b"\n", 1)
    path.write_bytes(b"\n".join([header, b"".join(pieces), body + b'1,20,12",F,no']))
    records = encode(read_laid_out(path, schema.names, Layout(), "site"), schema)
    assert len(records) in (41, 42)
    np.testing.assert_array_equal(records.inputs[-41:-1], encode(ROWS, schema).inputs)


CELLS = [
    "a",
    " b",
    "",
    " ",
    '"q"',
    '"x,y"',
    '" s"',
    '"a""b"',
    "\ufeffz",
    "long\0" * 9,
    "\u2003",
    "NA",
]


@pytest.mark.parametrize("block", [40, 2**20])
@pytest.mark.parametrize("reader", ["holder", "site"])
@pytest.mark.filterwarnings("ignore:rows whose cells are all empty")
def test_rows_are_those_of_pythons_reader_in_any_block(tmp_path, monkeypatch, reader, block):
    monkeypatch.setattr(delimited, "_BLOCK", block)
    monkeypatch.setattr(delimited, "_BLOCK_PER_COLUMN", 1)
    odd = ['"1\n2\n3"'] if reader == "holder" else ['"open', "1,2"]
    rng = np.random.default_rng(0)
    lines = [
        ",".join(rng.choice(np.array(CELLS + odd, object), 3)) + rng.choice(["\n", "\r\n", "\r"])
        for _ in range(400)
    ]
    (path := tmp_path / "rows.csv").write_bytes(("a,b,c\n" + "".join(lines)).encode())
    expected = []
    for line in lines:
        with suppress(csv.Error):
            cells = next(csv.reader([line], skipinitialspace=True, strict=True))
            if len(cells) >= 3 and "".join(cells).strip() and not "".join(cells[3:]).strip():
                expected.append([cells[2], cells[0]])
    assert read_laid_out(path, ["c", "a"], Layout(), reader).to_numpy().tolist() == expected


def test_a_flaw_is_found_at_its_line_after_cells_that_span_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 8)
    monkeypatch.setattr(delimited, "_BLOCK_PER_COLUMN", 1)
    (path := tmp_path / "rows.csv").write_text("a,b,c\n" + '1,2,"x\ny\nz\nw"\n1,2,3\n' * 4 + "1\n")
    with pytest.raises(UserError, match="line 22 has 1 cells"):
        read_table(path, ["a"])


def test_a_missing_cell_does_not_round_other_peoples_ids(tmp_path):
    ids = pd.array([2**60, 2**60 + 1, None], dtype="int64[pyarrow]")
    ROWS.head(3).assign(id=ids).to_parquet(tmp_path / "rows.parquet")
    schema = job(data={"person": "id"}).data
    assert encode(read_table(tmp_path / "rows.parquet", schema.names), schema).headcount == 2


def test_a_workbooks_cells_read_as_pandas_reads_them(tmp_path):
    book, rich = openpyxl.Workbook(), CellRichText("par", TextBlock(InlineFont(b=True), "tly bold"))
    cells = [datetime(2020, 2, 3), timedelta(hours=30), 2.5, 3.0, True, " a_x0041_ ", rich, "=1+1"]
    for row in [["c", "y"], *([cell, "no"] for cell in cells)]:
        book.active.append(row)
    book.active["A4"].number_format = "dd/mm/yy"
    book.save(path := tmp_path / "rows.xlsx")
    expected = pd.read_excel(path, dtype=object, na_filter=False)
    assert list(read_table(path, ["c", "y"])["c"]) == list(expected["c"])


def test_a_letter_may_span_lines_and_hold_commas(tmp_path):
    letter = "Dear all,\nthanks, and, well, goodbye,\nA, B"
    (path := tmp_path / "a.csv").write_text(f'note,y\n"{letter}",no\nplain,yes\n')
    assert read_table(path, ["note", "y"])["note"].tolist() == [letter, "plain"]
    path.write_text('note,y\n"Hello, you\n",no\n')
    with pytest.warns(DataWarning, match="line 2 is read as text, though it looks like rows"):
        assert len(read_table(path, ["note", "y"])) == 1
    for rows in ('1,"x,no\n2, z,yes\n3,w",no', '1,"x,no\n2,z,yes,\n3,w",no'):
        path.write_text(f"a,b,y\n{rows}\n4,q,no\n")
        with pytest.raises(UserError, match="stray or unclosed quote"):
            read_table(path, ["a", "y"])
