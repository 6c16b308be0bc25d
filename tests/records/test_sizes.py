"""Inputs past a limit, and what happens when memory or disk runs out."""

import errno
import gzip
import sqlite3
import tracemalloc
import zipfile
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from flower_raco import Job, Run, UserError, fit
from flower_raco.coordinator import checkpoint
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.records import workbooks
from flower_raco.core.records.cells import MAX_CELL
from flower_raco.core.records.encoding import encode
from flower_raco.core.records.reading import read_columns
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import Summation
from flower_raco.core.spec.schema import FileLayout
from flower_raco.inspection import size_limits
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.reading import read_table
from flower_raco.tools.site_review import Review

from helpers import job, make_sites, quick_job, table

ROWS = table(40)
CLEAN = ROWS.to_csv(index=False)
JOB = quick_job().to_toml()


def test_a_note_in_a_sheets_last_cell_takes_no_room(tmp_path):
    ROWS.to_excel(path := tmp_path / "a.xlsx", index=False)
    (book := openpyxl.load_workbook(path)).active["XFD1048576"] = "a note"
    book.save(path)
    tracemalloc.start()
    found = read_table(path, ["age"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (list(found["age"][:40]), peak < 10e6) == (list(ROWS["age"]), True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a = " + "[" * 2000 + "]" * 2000, "nested past the limit of 32"),
        ("a = " + "{a = " * 40 + "1" + "}" * 40, "nested past the limit of 32"),
        ("a." * 100_000 + "b = 1", "nested past the limit of 32"),
        ("#" * 2**23 + "\n" + JOB, "past the limit of 8 MiB"),
        ("a = " + "9" * 5000, "digits"),
        (
            JOB + '[[constraints]]\nkind = "custom"\nbound = 0\nterms = [' + "{}," * 5001 + "]",
            "terms",
        ),
    ],
    ids=range(6),
)
def test_a_job_past_a_limit_gets_one_message(cli, tmp_path, text, words):
    (tmp_path / "job.toml").write_text(text)
    result = cli("plan", "job.toml")
    assert (result.status, words in result.err, result.err.count("\n")) == (2, True, 1)


def test_deep_nesting_is_refused_in_a_setting_a_dict_and_a_report(cli, tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    assert cli("plan", "job.toml", "--set", "privacy.epsilon=" + "[" * 2000).status == 2
    endless = {}
    endless["data"] = endless
    with pytest.raises(UserError, match="nested past"):
        Job.checked(endless, "the job")
    (tmp_path / "report.json").write_text("[" * 100_000)
    with pytest.raises(UserError, match="cannot read"):
        Run.load(tmp_path)


@pytest.mark.parametrize("kind", ["csv.gz", "zip", "xlsx", "parquet", "npz"])
def test_a_file_that_unpacks_too_far_is_refused_to_its_owner_alone(tmp_path, monkeypatch, kind):
    rows, path = pd.DataFrame({"x": np.zeros(2000), "y": 1}), tmp_path / f"a.{kind}"
    if kind == "npz":
        np.savez_compressed(path, **rows)
    else:
        {"xlsx": rows.to_excel, "parquet": rows.to_parquet}.get(kind, rows.to_csv)(
            path, index=False
        )
    assert len(read_table(path, ["x", "y"])) == 2000
    monkeypatch.setattr(size_limits, "MAX_UNPACKED", 1000)
    monkeypatch.setattr(size_limits, "MAX_RATIO", 1)
    with pytest.raises(UserError, match="times its size, which is the limit"):
        read_table(path, ["x", "y"])
    assert len(read_columns(path, ["x", "y"], FileLayout())) == 2000


def test_an_operator_is_told_of_an_oversized_file_and_it_decides_no_approval(
    cli, tmp_path, monkeypatch
):
    (site,) = make_sites(tmp_path, {"a": ROWS}).values()
    site.write_text(site.read_text().replace("data.csv", "data.csv.gz"))
    site.with_name("data.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "job.toml").write_text(JOB)
    monkeypatch.setattr(size_limits, "MAX_UNPACKED", 100)
    monkeypatch.setattr(size_limits, "MAX_RATIO", 1)
    result = cli("site", "check", "job.toml", "--site", site)
    assert (result.status, "unpacks" in result.out, "usable" in result.out) == (2, True, False)
    review = Review(SiteFile.load(site), quick_job(), 1)
    with patch("flower_raco.tools.site_review.inspect", side_effect=NotImplementedError):
        remarks = list(review.check_data(to_serve=True))
    assert [(r.level, r.depends_on_rows) for r in remarks] == [("problem", True)] * 2 + [
        ("ok", False)
    ]


def test_too_many_columns_or_sheets_and_rows_of_nothing_are_refused(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("x,y" + ",a" * 100_000)
    np.savez(tmp_path / "a.npz", x=np.zeros((10**12, 0)), y=np.zeros((10**12, 0)))
    ROWS.to_excel(tmp_path / "a.xlsx")
    monkeypatch.setattr(workbooks, "MAX_SHEETS", 0)
    for kind, words in {"csv": "100,000 columns", "npz": "hold nothing", "xlsx": "sheets"}.items():
        with pytest.raises(UserError, match=words):
            read_table(tmp_path / f"a.{kind}", ["x", "y"])


def test_a_zip_with_a_password_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
        archive.infolist()[0].flag_bits |= 1
    with pytest.raises(UserError, match="password"):
        read_table(path, ["y"])


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_an_oversized_cell_is_refused_to_its_owner_and_empty_at_a_site(tmp_path, kind):
    ages, schema, path = list(map(str, ROWS["age"][1:])), job().data, tmp_path / f"a.{kind}"
    getattr(ROWS.assign(age=["0" * MAX_CELL + "20", *ages]), f"to_{kind}")(path)
    with pytest.raises(UserError, match="'age' is past the limit of 1,048,576 characters"):
        read_checked(path, schema)
    found = encode(read_columns(path, schema.names, FileLayout()), schema)
    np.testing.assert_array_equal(found.inputs, encode(ROWS.assign(age=["", *ages]), schema).inputs)


@pytest.mark.parametrize("cell", ["a" * 150, '"' + "a,b\n" * 50 + '"'], ids=["a line", "lines"])
def test_an_oversized_record_is_refused_to_its_owner_and_read_at_a_site(
    tmp_path, monkeypatch, cell
):
    monkeypatch.setattr(size_limits, "MAX_LINE", 100)
    (path := tmp_path / "a.csv").write_text(f"x,y\n1,2\n2,{cell}\n3,4")
    with pytest.raises(UserError, match=r"line 3.* 100 characters"):
        read_table(path, ["x"])
    assert read_columns(path, ["x"], FileLayout())["x"].tolist() == ["1", "2", "3"]


def failing(owner, name, error, after=3):
    """Have a function raise the error that `error()` does, once it has been called so often."""
    real, calls = getattr(owner, name), iter(range(after))

    def function(*given):
        return error() if next(calls, None) is None else real(*given)

    return patch.object(owner, name, function)


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


def full_database():
    (database := sqlite3.connect(":memory:")).execute("PRAGMA max_page_count = 1")
    database.execute("CREATE TABLE more (a)")


@pytest.mark.parametrize(
    ("owner", "name", "error", "words"),
    [
        (Summation, "sums", lambda: np.empty(2**60, np.uint8), "memory ran out"),
        (Summation, "sums", lambda: torch.empty(2**58), "memory ran out"),
        (checkpoint, "write_atomically", no_space, "the disk is full"),
        (Ledger, "record", full_database, "the disk is full"),
    ],
    ids=["numpy", "torch", "checkpoint", "ledger"],
)
@pytest.mark.integration
def test_running_out_gives_one_message_and_a_run_that_resumes(
    cli, tmp_path, owner, name, error, words
):
    (tmp_path / "job.toml").write_text(JOB)
    ROWS.to_csv("a.csv")
    command = "train", "job.toml", "a.csv", "--seed", "0", "--out"
    with failing(owner, name, error):
        result = cli(*command, "run")
    (message,) = (line for line in result.err.splitlines() if not line.startswith("Training"))
    assert (result.status, words in message, "--resume" in message) == (2, True, True)
    assert cli(*command, "run", "--resume").status == cli(*command, "whole").status == 0
    np.testing.assert_array_equal(Run.load("run").parameters, Run.load("whole").parameters)


def test_a_network_resumes_with_a_lower_micro_batch(tmp_path):
    def network(size):
        model = {"kind": "mlp", "hidden": [4], "micro_batch": size}
        return quick_job().replace(model=model, strategy={"steps": 4})

    out_of_memory = failing(Summation, "sums", lambda: np.empty(2**60, np.uint8))
    with out_of_memory, pytest.raises(MemoryError, match=r"lower model\.micro_batch"):
        fit(network(64), ROWS, out=tmp_path)
    assert fit(network(8), ROWS, out=tmp_path, resume=True).job.model.micro_batch == 8
