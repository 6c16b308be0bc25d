"""A deployed site's records: how they are kept, and that nothing about them shows outside."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from flower_raco import client_app
from flower_raco.core.records.records import Records
from flower_raco.core.site.protocol import Envelope

from by_hand import NAMES, Coordinator
from helpers import PARITY, edit, job, make_sites, quick_job, statement, table


def test_only_a_fixed_code_leaves_when_an_exception_holds_a_private_value(paths, capfd):
    def load(path):
        raise RuntimeError("patient 4711 is HIV positive")

    server = Coordinator(paths, app=client_app(load))
    server.invite()
    assert (
        server.grid.traffic[-1][2].error.reason == '{"format_version":1,"site":"a","code":"FAULT"}'
    )
    assert "4711" not in "".join(capfd.readouterr())
    assert "patient 4711" in paths["a"].with_name("site.log").read_text()


def test_odd_rows_do_not_show_outside_the_site(paths):
    with paths["a"].with_name("data.csv").open("ab") as file:
        file.write(b'nan,inf,"\0\n1,2",F,yes\n,,,,\nx,y,z",w,maybe\n')
    server = Coordinator(paths).enrol()
    assert server.adds_up([server.ask(site) for site in range(3)])


def test_a_coordinator_cannot_probe_for_a_record_with_column_names(paths):
    paths["a"].with_name("data.csv").write_text("name,illness\nBob,flu\n")
    for name in ("Bob", "Zed"):
        guess = job(data={"label": name, "columns": {"flu": {"min": 0, "max": 1}}})
        assert Coordinator(paths, guess, training=name.encode().hex() + "0" * 26).invite() == "DATA"


def test_the_job_cannot_change_how_a_site_reads_its_file(tmp_path):
    ids = ["\u674e\u660e", "\u738b\u82b3", "17", "17.0"]
    paths = make_sites(tmp_path, {"a": table(4).assign(id=ids)}, person="id")
    reading = {"person": "id", "encoding": "ascii", "decimal": ","}
    Coordinator(paths, quick_job(data=reading)).enrol()
    (snapshot,) = paths["a"].with_name("snapshots").iterdir()
    assert list(Records.load(snapshot).people) == [0, 1, 2, 2]


def test_free_enrolments_neither_pile_up_nor_displace_a_paid_training(server, paths):
    server.ask()
    for number in range(1, 13):
        Coordinator(paths, quick_job(epsilon=0.1), training=f"{number:032x}").invite()
    assert len(list(paths["a"].with_name("snapshots").iterdir())) == 1 + 8
    assert isinstance(server.ask(number=2), Envelope)


def test_a_site_trains_on_a_snapshot_that_only_its_owner_can_read(server, paths):
    folder = paths["a"].parent
    (snapshot,) = (folder / "snapshots").iterdir()
    for secret in (snapshot, snapshot.parent, folder / "site.key", folder / "ledger.sqlite"):
        assert secret.stat().st_mode & 0o077 == 0
    (folder / "data.csv").unlink()
    assert all(isinstance(server.ask(number=n + 1), Envelope) for n in range(server.plan.rounds))
    assert not snapshot.exists()


ROUNDS_IN_A_NEW_PROCESS = """
import pathlib, sys
from flwr.app import Context, Message, Metadata, RecordDict
from flower_raco.core.site.protocol import RELEASE, Envelope
import app
for number in (1, 2):
    parts = (pathlib.Path(f"{number}.{part}").read_bytes() for part in ("header", "body"))
    content = Envelope(*parts).to_content()
    metadata = Metadata(1, "1", 1, 2, "", "", 4e9, 60, RELEASE)
    context = Context(1, 2, {"site": sys.argv[1]}, RecordDict(), {})
    assert app.client(Message(content=content, metadata=metadata), context).has_content()
print(*sys.modules)
"""


@pytest.mark.parametrize("kind", ["linear", "additive"])
@pytest.mark.integration
def test_a_training_round_imports_nothing_heavy(tmp_path, cli, kind):
    paths = make_sites(tmp_path, {name: table(50) for name in NAMES}, rule="gaussian")
    trained = quick_job(PARITY, federation={"sites": NAMES}).replace(model={"kind": kind})
    (tmp_path / "job.toml").write_text(trained.to_toml())
    assert cli("app", "job.toml", "--out", "app").status == 0
    server = Coordinator(paths, trained).enrol()
    for number in (1, 2):
        for part in ("header", "body"):
            (tmp_path / "app" / f"{number}.{part}").write_bytes(
                getattr(server.request(number), part)
            )
    command = [sys.executable, "-c", ROUNDS_IN_A_NEW_PROCESS, paths["a"]]
    loaded = set(subprocess.check_output(command, cwd=tmp_path / "app", text=True).split())
    assert statement(paths["a"]).charges[0].rounds == 2
    assert not loaded & {
        "torch",
        "opacus",
        "sklearn",
        "dp_accounting",
        "pandas",
        "scipy",
        "matplotlib",
    }


@pytest.mark.parametrize("odd_one", ["alice", "bob"])
@pytest.mark.parametrize("kind", ["parquet", "npz"])
def test_a_cell_that_python_cannot_hold_does_not_fail_an_enrolment(tmp_path, kind, odd_one):
    path, names = make_sites(tmp_path, {"a": table(0)})["a"], ["alice", "bob", "carol"]
    days = np.array([-900_000 if name == "bob" else 18_000 for name in names])
    file = path.with_name(f"data.{kind}")
    if kind == "npz":
        texts = np.array(["x", "\ud800", "x"])
        np.savez(file, name=names, day=(days * 10**9).astype("M8[D]"), note=texts, id=texts)
    else:
        dates, texts = (
            pa.array(days.astype("i4")).cast(pa.date32()),
            pa.array([b"x", b"\xff", b"x"]).view(pa.string()),
        )
        parquet.write_table(
            pa.table({"name": names, "day": dates, "note": texts, "id": texts}), file
        )
    edit(path, "data.csv", file.name)
    edit(path, '# person = "patient_id"', 'person = "id"')
    columns = {"day": {"min": "2000-01-01", "max": "2030-01-01"}, "note": {"categories": ["x"]}}
    asked = job(
        data={"label": "name", "classes": [odd_one, "nobody"], "columns": columns, "person": "id"}
    )
    assert not isinstance(Coordinator({"a": path}, asked).invite(), str)


def test_whether_a_site_takes_its_arrays_does_not_depend_on_which_the_job_names(tmp_path):
    path = make_sites(tmp_path, {"a": table(0)})["a"]
    np.savez(path.with_name("data.npz"), y=["no"] * 3, score=np.zeros(3), legend=np.zeros(2))
    edit(path, "data.csv", "data.npz")
    jobs = [job(data={"columns": {name: {"min": 0, "max": 1}}}) for name in ("score", "legend")]
    answers = [
        Coordinator({"a": path}, each, str(at) * 32).invite() for at, each in enumerate(jobs)
    ]
    assert answers == ["DATA", "DATA"]
