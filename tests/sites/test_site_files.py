"""One record of a site's CSV file is one record, and a malformed file stops every job alike."""

import gzip

import numpy as np
import pytest

from flower_raco.core.records.records import Records
from flower_raco.core.site.approvals import Approvals
from flower_raco.core.site.site_file import SiteFile

from by_hand import Coordinator
from helpers import COLUMNS, edit, job, make_sites, statement, table

HEAD = table(30).assign(note="fine").to_csv(index=False).encode()
TAIL = table(20, 1).assign(note="fine").to_csv(index=False, header=False).encode()
START = b"1,20,west,F,no,"
"""A record up to its note, which starts on line 32 and which no job here reads."""


def reading(*names):
    return job(data={"columns": {name: COLUMNS[name] for name in names}}, strategy={"steps": 2})


@pytest.fixture
def site(tmp_path):
    (tmp_path / "job.toml").write_text(reading("age").to_toml())
    path = make_sites(tmp_path, {"a": table(0)})["a"]
    edit(path, "max_rows = 100000", "max_rows = 1000")
    return path


def enrolled(site):
    """The records that a stock SuperNode keeps when it enrols."""
    Coordinator({"a": site}, reading("age")).enrol()
    (snapshot,) = site.with_name("snapshots").iterdir()
    return Records.load(snapshot)


def test_an_approval_stores_a_record_of_many_lines_once(cli, site):
    note = b'"seen\n' + b"1,20,west,F,yes,again\n" * 200 + b'end"\n'
    site.with_name("data.csv").write_bytes(HEAD + START + note + TAIL)
    assert cli("site", "check", "job.toml", "--site", site).status == 0
    assert cli("site", "approve", "job.toml", "--site", site).status == 0
    (approval,) = Approvals(SiteFile.load(site).serve.approvals).all()
    assert len(Records.load(approval.snapshot("training"))) == 51


NOTES = {
    "lines just like rows": b'"a\n1,20,west,F,yes,b\n1,20,west,F,yes,c"',
    "lone CRs": b'"a\r1,77,west,F,yes,b\rc"',
    "a header, a comment and a total": b'"\nscore,age,region,sex,y,note\n# a\nTotal,9,,,,\n"',
    "control characters": "a\0\x0b\x0c\x1a\x1e\x85\u2028\ufeff\\".encode(),
    "a quote within an unquoted cell": b"5'11\" tall",
    "longer than a block": b'"' + (b"1,20,west,F,yes," + b"x" * 1000 + b"\n") * 2500 + b'"',
}


@pytest.mark.parametrize("note", NOTES)
def test_no_well_formed_cell_changes_what_a_supernode_keeps(site, note):
    site.with_name("data.csv.gz").write_bytes(
        gzip.compress(HEAD + START + NOTES[note] + b"\n" + TAIL)
    )
    edit(site, "data.csv", "data.csv.gz")
    ages = np.r_[table(30)["age"], 20, table(20, 1)["age"]]
    found = np.asarray(enrolled(site).inputs)[:, 0]
    np.testing.assert_allclose(49 + 31 * found, ages, atol=1e-4)


FLAWS = {
    "an unclosed quote": (b'"open', "row at line 32; close each quoted cell"),
    "text after a quote": (b'"a" b', "row at line 32; close each quoted cell"),
    "a cell too many": (b"a,b", "line 32 has 7 cells where the header has 6; fix"),
    "an unquoted line break": (b"a\nb", "line 33 has 1 cells where the header has 6; fix"),
    "bytes that are no text": (b"caf\xe9", "not utf-8 text at line 32; save it as UTF-8"),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_malformed_file_stops_every_job_and_the_operator_is_told_where(cli, site, flaw):
    note, words = FLAWS[flaw]
    site.with_name("data.csv").write_bytes(HEAD + START + note + b"\n" + TAIL)
    for at, each in enumerate([reading("age"), reading(*COLUMNS)]):
        assert Coordinator({"a": site}, each, str(at) * 32).invite() == "DATA"
    for command in ("check", "approve"):
        shown = cli("site", command, "job.toml", "--site", site)
        assert (shown.status, words in " ".join(shown.out.split())) == (2, True)
    assert not Approvals(SiteFile.load(site).serve.approvals).all()
    assert not statement(site).charges


def test_header_row_counts_lines_and_those_above_it_are_not_parsed(site):
    site.with_name("data.csv").write_bytes(b'"Export\r\n\r\n"of\nMay"\n' + HEAD + TAIL)
    edit(site, "header_row = 1", "header_row = 5")
    assert len(enrolled(site)) == 50


def test_an_array_of_empty_rows_stops_a_job_that_ignores_it_too(site):
    np.savez(site.with_name("data.npz"), y=["no"] * 3, age=[20] * 3, score=np.zeros((3, 0)))
    edit(site, "data.csv", "data.npz")
    for at, name in enumerate(["score", "age"]):
        assert Coordinator({"a": site}, reading(name), str(at) * 32).invite() == "DATA"
