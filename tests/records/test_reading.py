"""Files as people save them, and the rule that no record changes how another is read."""

import csv
import gzip
import io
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
from flower_raco.core.records import archives
from flower_raco.core.records.delimited import unlimited_lines
from flower_raco.core.records.encoding import encode
from flower_raco.core.records.reading import read_columns, read_csv
from flower_raco.core.spec.schema import FileLayout
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.reading import read_owners_columns, read_table
from flower_raco.inspection.size_limits import limited_lines

from helpers import job, table

ROWS = table(40)
CLEAN = ROWS.to_csv(index=False)


def encoded(source, **data):
    schema = job(data=data).data
    records = read_checked(source, schema).records()
    return np.column_stack([records.inputs, records.labels])


def read_in_blocks(path, names, block_size, lines_of=unlimited_lines):
    with archives.opened(path, "utf-8") as file:
        return read_csv(lines_of(file), names, FileLayout(), block_size).to_numpy().tolist()


def test_encoding_follows_the_schema_alone():
    rows = pd.DataFrame(
        {"score": [2, 99, None], "age": 18, "region": ["west", "?", None], "sex": "M", "y": "yes"}
    )
    expected = [
        [0.5, 0, -1, 0, 0, 0, 1, 0, 0, 1, 0, 1],
        [1.0, 0, -1, 0, 0, 0, 0, 1, 0, 1, 0, 1],
        [0.0, 1, -1, 0, 0, 0, 0, 1, 0, 1, 0, 1],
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
        ('"Export\n' + ROWS.assign(note="").to_csv(quoting=1), {}),
        (ROWS.assign(**{"a wrapped\ntitle": 1}).iloc[:, ::-1].to_csv(), {}),
        (ROWS.iloc[:, ::-1].assign(note='a "b",\nc').to_csv(), {}),
        (ROWS.to_csv(index=False, sep=";", decimal=","), {"decimal": ","}),
        (ROWS.assign(name="Zo\u00eb").to_csv(index=False), {"encoding": "cp1252"}),
        (CLEAN, {"encoding": "utf-16"}),
    ],
    ids=range(13),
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
        ("a.csv", (CLEAN + '1,20,"a,F,no\n1,20,"b",F,no\n').encode(), "row at line 42"),
        ("a.csv", CLEAN.encode() + b"1,20,\xe9,F,no\n", "at line 42.*`encoding`"),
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
def test_the_owner_is_warned_of_what_does_not_fit(change, words):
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


PIECES = st.sampled_from([*'",\n\r\0 \\#\ufeff\u2028\x85\x1a', "\r\n", "a,b,c", "Total", "x" * 40])
RECORDS = st.lists(st.tuples(*[st.lists(PIECES, max_size=5).map("".join)] * 2), max_size=8)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(RECORDS, st.sampled_from([1, 30, 2**20]))
def test_a_site_reads_back_whatever_records_were_written(tmp_path_factory, records, block):
    def written(cell):
        needs_quotes = cell.startswith(" ") or set(cell) & set('",\r\n')
        return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell

    rows = [[first, str(at), last] for at, (first, last) in enumerate(records)]
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_bytes("\n".join(["a,b,c", *(",".join(map(written, row)) for row in rows)]).encode())
    assert read_in_blocks(path, ["a", "b", "c"], block) == rows
    assert read_columns(path, ["a", "b", "c"], FileLayout()).to_numpy().tolist() == rows


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([b'"', b",", b",", b"1", b"\n", b"\xff", b"\0", b" "]), max_size=7))
def test_whether_a_site_refuses_a_file_does_not_depend_on_the_columns(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_bytes(b"a,b,c\n1,2," + b"".join(pieces) + b'\n3,4,12"\n')

    def outcome(names):
        try:
            return len(read_columns(path, names, FileLayout()))
        except UserError as error:
            return str(error)

    assert outcome(["a"]) == outcome(["c"]) == outcome(["c", "b", "a"])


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


@pytest.mark.parametrize(
    ("read", "lines_of"), [(read_owners_columns, limited_lines), (read_columns, unlimited_lines)]
)
def test_rows_are_those_of_pythons_reader_in_any_block(tmp_path, read, lines_of):
    rng, cells = np.random.default_rng(0), np.array([*CELLS, '"1\n2,2,2\n3"', '5"'], object)
    text = "".join(
        ",".join(rng.choice(cells, 3)) + rng.choice(["\n", "\r\n", "\r"]) for _ in range(400)
    )
    (path := tmp_path / "rows.csv").write_bytes(f"a,b,c\n{text}".encode())
    rows = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True)
    expected = [[row[2], row[0]] for row in rows if "".join(row).strip()]
    assert read(path, ["c", "a"], FileLayout()).to_numpy().tolist() == expected
    assert read_in_blocks(path, ["c", "a"], 40, lines_of) == expected


def test_a_flaw_is_found_at_its_line_after_cells_that_span_blocks(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b,c\n" + '1,2,"x\ny\nz\nw"\n1,2,3\n' * 4 + "1\n")
    with pytest.raises(UserError, match="line 22 has 1 cells"):
        read_in_blocks(path, ["a"], 8, limited_lines)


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


def test_rows_between_two_stray_quotes_are_one_record_and_their_owner_is_told(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text(CLEAN + '1,20,"a,F,no\n1,20,b,F,no\n1,20,c",F,no\n')
    words = "line 42 is read as text, though it looks like rows"
    with pytest.warns(DataWarning, match=words):
        assert len(encoded(path)) == 41
    assert words in cli("init", path, "--label", "y").err
