"""A coordinator who sends only well-formed messages tries to learn whether one record is there."""

import io
import sqlite3
import tracemalloc
import zipfile
from contextlib import closing
from pathlib import Path
from runpy import run_path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from scipy.stats import binomtest

from flower_raco import client_app
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.site.protocol import Envelope
from flower_raco.core.spec.schema import Schema
from flower_raco.job.planning import make_plan

from by_hand import Coordinator
from helpers import COLUMNS, PARITY, edit, job, make_sites, statement, table

MLP = {"kind": "mlp"}
UNIT_RANGE = {"min": 0, "max": 1}


def plan_of(statistic, crossings=((),), model=None, rounds=1, **data):
    """Under `trusted`, where a reply shows the exact sums that other modes would add noise to."""
    schema = Schema(**{"label": "y", "classes": [0, 1], **data})
    release = {"name": "r", "parts": [{"statistic": statistic}], "noise_multiplier": 100.0}
    return Plan(
        data=schema,
        crossings=crossings,
        stages=[{"releases": [release], "count": rounds}],
        epsilon=None,
        delta=1e-9,
        trust="trusted",
        colluders=1,
        sites=1,
        network=ModelChoice.checked(model or {}, "the model").build(schema).signature,
    )


@pytest.fixture
def site(tmp_path_factory):
    """Makes a coordinator of a new site, whose data file `write` makes."""

    def make(plan, file="data.csv", write=None, load=None, model=None):
        path = make_sites(tmp_path_factory.mktemp("site"), {"a": table(0)}, epsilon=999.0)["a"]
        edit(path, '"secure"]', '"secure", "trusted"]')
        edit(path, "data.csv", file)
        if write:
            write(path.with_name(file))
        server = Coordinator({"a": path}, app=client_app(load, model))
        server.plan = plan
        return server

    return make


def text(content):
    return lambda path: path.write_text(content)


def workbook(rows):
    def write(path):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)

    return write


def moved(servers, **broadcast):
    one, other = (server.values(server.enrol().ask(**broadcast)) for server in servers)
    return np.linalg.norm(one - other)


def test_a_guess_from_the_low_bits_is_at_chance(site):
    """Take a guessed sum off, undo Box and Muller's method, and look for the uniforms' grid."""
    columns = COLUMNS | {"code": {"categories": list(range(12))}}
    default = make_plan(job(PARITY, data={"columns": columns}, trust="local"), 1)
    survey, tries = default.release_in(1), 400 // 2
    stages = (default.stages[0].model_copy(update={"count": tries}),)
    repeated = default.model_copy(update={"stages": stages, "epsilon": None})
    rows = table(501).assign(code=np.arange(501) % 12)
    files = [text(rows.iloc[:count].to_csv(index=False)) for count in (500, 501)]
    exact = [site(repeated.model_copy(update={"trust": "trusted"}), write=file) for file in files]
    sums = [server.values(server.enrol().ask()) for server in exact]
    scales = np.concatenate(
        [
            np.full(np.prod(default.shape(part.statistic)), exact[0].deviation(default, part))
            for part in survey.parts
        ]
    )

    def distance(drawn):
        normal, half = (drawn / scales).astype(np.longdouble), (len(drawn) + 1) // 2
        uniforms = np.exp(-(normal[: len(drawn) - half] ** 2 + normal[half:] ** 2) / 2)
        places = uniforms[(uniforms > 2**-8) & (uniforms < 0.1)] * 2**52 - 0.5
        return np.abs(places - np.rint(places)).mean()

    right = 0
    for truth, file in enumerate(files):
        server = site(repeated, write=file).enrol()
        for number in range(1, tries + 1):
            reply = server.values(server.ask(number=number))
            right += np.argmin([distance(reply - each) for each in sums]) == truth
    print(f"right in {right} of 400")
    assert binomtest(int(right), 400).pvalue > 1e-6


@pytest.mark.parametrize(("features", "classes", "rows"), [(19, 2, 2500), (99, 2, 100), (9, 10, 1)])
@pytest.mark.integration
def test_one_record_moves_the_clip_count_by_a_half_at_any_threshold(site, features, classes, rows):
    """A matrix product changes its kernel at these sizes, and a single row is summed otherwise."""
    rng, names = np.random.default_rng(0), [f"x{at}" for at in range(features)]
    columns = dict.fromkeys(names, UNIT_RANGE)
    plan = plan_of("clip_count", rounds=999, classes=list(range(classes)), columns=columns)
    for _ in range(3):
        line = ",".join(map(str, rng.random(features).round(3))) + ",1\n"
        files = [text(",".join([*names, "y\n"]) + line * count) for count in (rows, rows + 1)]
        fewer, more = (site(plan, write=file).enrol() for file in files)
        basis = rng.normal(size=(features + 1,) * 2) if classes == 2 else None
        broadcast = {"parameters": rng.normal(size=plan.shape("gradient")), "basis": basis}
        low, high, number = 1e-9, 1e3, 0
        while low < (middle := (low + high) / 2) < high:
            number += 1
            counts = [
                each.values(each.ask(number=number, threshold=middle, **broadcast)).item()
                for each in (fewer, more)
            ]
            assert abs(counts[1] - counts[0]) == 0.5
            low, high = (middle, high) if counts[0] > 0 else (low, middle)


def test_a_null_in_one_parquet_list_changes_no_other_row(site):
    def lists(cells, kind):
        columns = {"x": pa.array(cells, pa.list_(kind)), "y": [1] * len(cells)}
        return lambda path: parquet.write_table(pa.table(columns), path)

    plan = plan_of("sizes", [["x"]], columns={"x": {"categories": ["[1 2]"]}})
    files = [lists([[1, 2]] * 50 + more, pa.int64()) for more in ([], [[1, None]])]
    assert moved(site(plan, "data.parquet", file) for file in files) == 1

    plan = plan_of("sizes", model=MLP, input={"column": "x", "shape": [2]})
    files = [lists([[True, False]] * 50 + more, pa.bool_()) for more in ([], [[True, None]])]
    assert moved(site(plan, "data.parquet", file, model=MLP) for file in files) == 0


def test_a_true_in_a_workbook_changes_no_other_row(site):
    plan = plan_of("sizes", [["x"]], columns={"x": {"categories": ["1", "True"]}})
    files = [workbook([["x", "y"], *more, *[[1, 0]] * 50]) for more in ([], [[True, 0]])]
    assert moved(site(plan, "data.xlsx", file) for file in files) == 1


def rewritten(rows, old, new):
    """A workbook as another program might write it."""

    def write(path):
        workbook(rows)(whole := io.BytesIO())
        with zipfile.ZipFile(whole) as given, zipfile.ZipFile(path, "w") as changed:
            parts = {name: given.read(name) for name in given.namelist()}
            assert any(old in part for part in parts.values())
            for name, part in parts.items():
                changed.writestr(name, part.replace(old, new))

    return write


def arrays(*texts):
    return lambda path: np.savez(path, x=np.array(texts, "<u4").view("<U1"), y=[0] * len(texts))


ROWS = [["x", "y"], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("column", "file", "without", "with_one"),
    [
        ("", "data.xlsx", workbook(ROWS), workbook([*ROWS, [1, 0, "call back"]])),
        (
            "x",
            "data.xlsx",
            workbook(ROWS),
            rewritten([*ROWS, [777, 0], [1, 1]], b">777<", b">NaN<"),
        ),
        ("x", "data.xlsx", workbook(ROWS), rewritten(ROWS, b'family val="2"', b'family val="34"')),
        ("x", "data.npz", arrays(49), arrays(49, 0x110000)),
        ("", "data.csv", text("x,y,\n1,0,\n"), text("x,y,\n1,0,\n1,0\n")),
    ],
    ids=[
        "a note beyond the header",
        "a number that is none",
        "a font",
        "a letter that is none",
        "a row without the last comma",
    ],
)
def test_no_row_decides_whether_a_site_enrols(site, column, file, without, with_one):
    plan = plan_of("sizes", columns={column: UNIT_RANGE})
    answers = [site(plan, file, write).invite() for write in (without, with_one)]
    assert len({answer if isinstance(answer, str) else "enrols" for answer in answers}) == 1


def test_a_damaged_image_does_not_stop_an_enrolment(site):
    pixels = np.random.default_rng(0).integers(0, 255, (32, 32), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    files = [file.getvalue()] * 5 + [file.getvalue()[:300]]
    plan = plan_of("sizes", model=MLP, input={"shape": [32, 32], "pixels": True})

    def load(_):
        return [(Image.open(io.BytesIO(each)), 1) for each in files]

    server = site(plan, load=load, model=MLP)
    assert isinstance(server.invite(), Envelope)
    assert list(server.values(server.enrol().ask())) == [0, 5]


def test_a_date_that_overflows_in_its_time_zone_does_not_stop_an_enrolment(site):
    ends = pd.Series(np.array(["2020-01-01", "9999-12-31T23:59:59"], "M8[s]")).dt.tz_localize("UTC")
    rows = pd.DataFrame({"x": ends.dt.tz_convert("Europe/Paris"), "y": 1})
    plan = plan_of("sizes", columns={"x": {"min": "2000-01-01", "max": "2030-01-01"}})
    server = site(plan, load=lambda _: rows).enrol()
    assert list(server.values(server.ask())) == [0, 2]


def test_an_encoding_in_which_one_line_can_garble_the_next_is_refused(site):
    server = site(plan_of("sizes", columns={"x": UNIT_RANGE}), write=text("x,y\n1,0\n"))
    edit(server.paths["a"], '"utf-8"', '"ISO-2022-JP"')
    assert server.invite() == "DATA"


def test_invalid_unicode_in_a_database_does_not_stop_an_enrolment(site):
    def write(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(
                "CREATE TABLE records (x, y); INSERT INTO records VALUES (CAST(x'ff' AS TEXT), 1)"
            )

    example = Path(__file__).parents[2] / "clients/database/sqlite_loader.py"
    load = run_path(str(example))["load_table"]
    server = site(plan_of("sizes", columns={"x": UNIT_RANGE}), "records.db", write, load)
    assert isinstance(server.invite(), Envelope)


def test_a_round_that_fails_does_so_with_no_records_too(site, monkeypatch):
    monkeypatch.setattr("flower_raco.core.gradients.loss.predictions", None)
    plan = plan_of("histogram", classes=["Alice", "none"], columns={"x": UNIT_RANGE})
    files = [text(f"x,y\n1,{name}\n") for name in ("Alice", "Bob")]
    assert [site(plan, write=file).enrol().ask() for file in files] == ["FAULT", "FAULT"]


@pytest.mark.parametrize("rows", [0, 1, 200])
@pytest.mark.integration
def test_an_unpaid_enrolment_cannot_fill_the_disk_and_its_refusal_tells_no_count(site, rows):
    plan = plan_of("sizes", columns={f"x{at}": UNIT_RANGE for at in range(8_200)})
    lines = [plan.data.names, *["0" * 8_201] * rows]
    server = site(plan, write=text("\n".join(map(",".join, lines))))
    assert server.invite() == "TOO_LARGE"
    path = server.paths["a"]
    assert not path.with_name("snapshots").exists()
    assert "row_bytes = 65632" in path.with_name("site.log").read_text()
    edit(path, "# row_bytes = 65536", "row_bytes = 65632")
    assert isinstance(server.invite(), Envelope)
    assert statement(path).charges == []


def test_an_equal_plan_spelt_otherwise_takes_no_second_snapshot(site):
    plans = [plan_of("sizes", columns={"x": {"categories": [one, 2]}}) for one in (1, 1.0)]
    server = site(plans[0], write=text("x,y\n1,0\n")).enrol()
    assert server.invite(plan=plans[1]) == "CHANGED"


def test_runs_with_a_tiny_epsilon_keep_no_more_snapshots_than_the_limit(site):
    server = site(plan_of("sizes", rounds=2, columns={"x": UNIT_RANGE}), write=text("x,y\n1,0\n"))
    edit(server.paths["a"], "# snapshots = 24", "snapshots = 2")
    for digit in "12":
        server.training = digit * 32
        server.enrol().ask()
    server.training = "3" * 32
    assert server.invite() == "FULL"
    server.training = "2" * 32
    server.enrol().ask(number=2)
    server.training = "3" * 32
    assert isinstance(server.invite(), Envelope)


def test_runs_with_a_tiny_epsilon_cannot_grow_the_ledger_without_limit(site):
    server = site(plan_of("sizes", columns={"x": UNIT_RANGE}), write=text("x,y\n1,0\n"))
    assert (
        server.invite(plan=plan_of("sizes", columns={"x" + " " * 2**20: UNIT_RANGE})) == "TOO_LARGE"
    )
    edit(server.paths["a"], "# trainings = 250", "trainings = 1")
    reply = server.enrol().ask()
    assert server.enrol().ask() == reply
    server.training = "1" * 32
    assert server.invite() == "FULL"


@pytest.mark.parametrize(("shape", "code"), [([2**22], "TOO_LARGE"), ([2**16], "MODEL")])
def test_an_invitation_cannot_make_a_site_build_a_huge_network(site, monkeypatch, shape, code):
    import torch

    wide, built = {"kind": "mlp", "hidden": [512]}, []
    plan = plan_of("sizes", model=wide, input={"shape": [4]})
    huge = Schema(label="y", classes=[0, 1], input={"shape": shape})
    monkeypatch.setattr(
        torch.nn.Linear, "reset_parameters", lambda layer: built.append(layer.weight.is_meta)
    )
    assert site(plan.model_copy(update={"data": huge}), model=wide).invite() == code
    assert all(built)


def test_a_site_allocates_no_arrays_of_a_shape_that_no_row_has(site):
    small = {"kind": "mlp", "hidden": [1]}
    plan = plan_of("sizes", model=small, input={"column": "x", "shape": [2**16]})
    server = site(plan, write=text("x,y\n" + "1,0\n" * 2000), model=small)
    tracemalloc.start()
    answer, peak = server.invite(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(answer, Envelope)
    assert peak < 2000 * 2**16
