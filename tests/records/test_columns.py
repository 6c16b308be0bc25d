"""What the guarantee asks of every kind of column, whatever its cells hold."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, UserError
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec.columns import COLUMNS
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.embedding import OwnerEmbedder

ENTRIES = {
    "number": {"min": -5, "max": 1e6, "scale": "log"},
    "category": {"categories": ["a", 1, 2.5]},
    "list": {"any_of": ["a", 1, 2.5], "separator": ";", "at_most": 2},
    "date": {"min": date(2000, 1, 1), "max": date(2030, 1, 1)},
}
CELLS = [
    None,
    "",
    "a",
    "1",
    1,
    2.5,
    True,
    -1e308,
    "inf",
    "nan",
    "1e999",
    "2020-02-30",
    "2020-02-03",
]


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_cell_is_encoded_alone_and_within_the_radius(kind, request):
    entry = ENTRIES.get(kind) or {kind: request.getfixturevalue(f"{kind}_encoder")}
    data = {"label": "y", "classes": [0, 1], "columns": {"x": entry}}
    schema = Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}).data
    column = schema.columns["x"]
    assert type(column) is COLUMNS[kind]

    def encoded(cells):
        rows = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
        return ParsedTable(rows, schema, OwnerEmbedder()).inputs().dense()[:, :-1]

    cells = [*CELLS, b"\xff", [1], column.extreme]
    together = encoded(cells)
    np.testing.assert_array_equal(together, np.vstack([encoded([cell]) for cell in cells]))
    lengths = np.linalg.norm(together, axis=1)
    assert np.abs(together).max() <= 1
    assert lengths.max() <= column.radius * (1 + 1e-6)
    is_clamped = kind not in ENTRIES  # So few numbers make some of an embedding's large.
    assert lengths[-1] == pytest.approx(column.radius, rel=0.1 if is_clamped else 1e-6)
    assert Schema.model_validate_json(schema.model_dump_json()) == schema


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"max": 5}, "give both min and max"),
        (ENTRIES["category"], "only a number has a scale"),
        (ENTRIES["date"], "only a number has a scale"),
    ],
)
def test_a_faulty_entry_with_a_scale_is_told_its_own_fault(entry, message):
    with pytest.raises(ValueError, match=message):
        Schema(label="y", classes=[0, 1], columns={"x": entry | {"scale": "log"}})


@pytest.mark.parametrize("label", [{"classes": [0, 1]}, {"range": [0, 1]}])
def test_changing_a_parsed_table_changes_no_record(label):
    """An operator's tools inspect the parsed table after a site has encoded it."""
    schema = Schema(label="y", columns={"x": ENTRIES["category"]}, **label)
    parsed = ParsedTable(pd.DataFrame({"x": ["a", "1"], "y": [0.0, 1.0]}), schema)
    records = parsed.records()
    outcomes = records.targets if schema.range else records.labels
    assert not np.shares_memory(outcomes, parsed.targets if schema.range else parsed.labels)
    assert not np.shares_memory(records.codes["x"], parsed.column("x"))


def test_no_list_takes_unbounded_work_or_memory():
    schema = Schema(label="y", classes=[0, 1], columns={"x": ENTRIES["list"]})
    cells = [";".join(["a", *(f"w{n}" for n in range(count))]) for count in (1, 499, 500)]
    first, second, too_long = ParsedTable(pd.DataFrame({"x": cells}), schema).column("x")
    assert (first, second is first, too_long) == ({0}, True, set())
    assert not ParsedTable(pd.DataFrame({"x": ["a;" * 10_001]}), schema).column("x")[0]
    for cell in (cells[-1], "a;" * 10_001):
        with pytest.raises(UserError, match="lists over 500 values or 20,000 characters"):
            read_checked(pd.DataFrame({"x": [cell]}), schema, ["x"])

    codes = {"from": "x", "categories": {"a": [{"min": n, "max": n} for n in range(2501)]}}
    with pytest.raises(ValueError, match="at most 5,000 prefixes and ranges"):
        Schema(label="y", classes=[0, 1], columns={"one": codes, "two": codes})
