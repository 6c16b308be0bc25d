"""The text of job files: the layout for editing, and the layout that a run stores."""

import tomllib
from datetime import date

import pytest

from flower_raco.job.writing import COLUMNS, Comments, assignment, job_toml

TABLES = {
    "title": "Loans",
    "data": {"label": "y", "columns": {"age": {"min": 17.0, "max": 90.5}}},
    "model": {},
    "constraints": [{"kind": "recall", "bound": 0.8}],
}


def test_a_file_for_editing_has_a_line_for_each_column_and_its_comments():
    beside = {COLUMNS: "a header", ("constraints", 0, "bound"): "two\nlines"}
    assert job_toml(TABLES, Comments(["first"], beside, ["a note"])).splitlines() == [
        "# first",
        "format_version = 1",
        'title = "Loans"',
        "",
        "[data]",
        'label = "y"',
        "",
        "[data.columns]  # a header",
        "age = { min = 17, max = 90.5 }",
        "# a note",
        "",
        "[[constraints]]",
        'kind = "recall"',
        r"bound = 0.8  # two\nlines",
    ]


def test_a_stored_file_keeps_every_table_and_every_float():
    assert repr(tomllib.loads(job_toml(TABLES))["data"]) == repr(TABLES["data"])
    assert tomllib.loads(job_toml(TABLES)) == {"format_version": 1, **TABLES}


@pytest.mark.parametrize(
    "value",
    [
        *(1e-5, 1e300, float("-inf"), True, date(2020, 1, 31), [], {}),
        "".join(map(chr, range(256))),
        [{"a.b": ["0\n", 0]}, {"": {"value = ": "value = "}}],
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_key_and_value_fit_on_one_line_and_read_back(value):
    key = 'a "key"\n\x1b = 0'
    line = assignment(key, value)
    assert "\n" not in line
    assert tomllib.loads(line) == {key: value}
