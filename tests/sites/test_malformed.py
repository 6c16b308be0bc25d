"""Damaged job files, site files, messages and run folders are refused clearly, and cost nothing."""

import copy
import json
import random
import shutil
import tomllib
from contextlib import suppress
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from flower_raco import Job, Run, UserError, fit
from flower_raco.core.base.arrays import pack, unpack
from flower_raco.core.site.protocol import ENROL, RELEASE, Envelope, Invitation
from flower_raco.core.site.site_file import SiteFile
from flower_raco.job.planning import make_plan

from helpers import COLUMNS, PARITY, job, quick_job, statement

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
ODD = [
    *(0, -1, 1.5, 2**62, 1e308, 1e-320, float("inf"), float("nan"), True, date(2020, 1, 1)),
    *("", "x", "\x00", "@site", "%", "2020-13-45", [], [[]], [1, 1], ["a", 2], {}, {"kind": 1}),
]


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutants(tree, count, odd=ODD):
    """Copies with one key removed, or one value replaced."""
    rng = random.Random(0)
    for _ in range(count):
        changed = copy.deepcopy(tree)
        owner, key = rng.choice(list(places(changed)))
        if rng.random() < 0.15:
            del owner[key]
        else:
            owner[key] = rng.choice(odd)
        yield changed


def damaged(content, count):
    """Copies that are cut short, or have a few bytes changed."""
    rng = random.Random(0)
    for _ in range(count):
        at = rng.randrange(len(content))
        yield content[:at] + rng.choice([b"", rng.randbytes(3) + content[at + 3 :]])


def refusals(cases, attempt):
    """How many were refused. Any error but a `UserError` with a message fails the test."""
    messages = []
    for case in cases:
        try:
            attempt(case)
        except UserError as error:
            messages.append(str(error))
    assert all(len(message) > 15 and "Traceback" not in message for message in messages)
    return len(messages)


DATED = {
    "columns": COLUMNS | {"day": {"min": date(2020, 1, 1), "max": date(2021, 1, 1)}},
    "date_format": "%d.%m.%Y",
}
JOBS = [
    job(PARITY, data=DATED | {"rows": 9}, federation={"sites": ["a", "b"]}),
    job(strategy={"name": "qop", "box": 2.0, "l1": 1.0}),
    job(strategy={"name": "adaptive-clipping", "sample_rate": 1.0}).replace(model={"kind": "mlp"}),
]


@pytest.mark.parametrize("asked", JOBS)
@pytest.mark.integration
def test_job_files(tmp_path, asked):
    def attempt(content):
        (tmp_path / "job.toml").write_bytes(content)
        make_plan(Job.load(tmp_path / "job.toml"), 2)

    changed = (
        tomli_w.dumps(each).encode() for each in mutants(tomllib.loads(asked.to_toml()), 250)
    )
    assert refusals([*changed, *damaged(asked.to_toml().encode(), 40)], attempt) > 150


def test_site_files(server):
    path = server.paths["a"]
    original, ledger = path.read_bytes(), path.with_name("ledger.sqlite")
    whole = tomllib.loads(original.decode()) | {"model": {"kind": "mlp"}, "device": "cpu"}
    changed = (tomli_w.dumps(each).encode() for each in mutants(whole, 200))

    def attempt(content):
        path.write_bytes(content)
        assert server.invite() != "FAULT", content[:400]
        SiteFile.load(path)

    assert refusals([*changed, *damaged(original, 30)], attempt) > 100
    path.write_bytes(original)
    assert ledger.exists()
    assert not statement(path).charges


def test_invitations(server):
    whole = json.loads(Invitation(training="1" * 32, plan=server.plan).to_bytes())
    changed = [json.dumps(each, default=str).encode() for each in mutants(whole, 250)]
    answers = [
        server.send(0, ENROL, Envelope(each)) for each in [*changed, *damaged(changed[0], 30)]
    ]
    assert "FAULT" not in answers
    assert sum(isinstance(answer, str) for answer in answers) > 220
    assert not statement(server.paths["a"]).charges


def test_requests(server):
    request = server.request()
    header, body = json.loads(request.header), unpack(request.body)
    odd = [np.array(value) for value in (np.nan, -np.inf, 1e13, [1.0, 2.0], [], 1, True)]
    # Whether a peer is seeded is its own to say, and the format's version has a default.
    wrong = mutants(header, 120, [each for each in ODD if each not in (0, 1)])
    headers = [each for each in wrong if "format_version" in each]
    cases = [
        *(Envelope(json.dumps(each, default=str).encode(), request.body) for each in headers),
        *(
            Envelope(request.header, pack(body | {key: value}))
            for key in [*body, "basis", "other"]
            for value in odd
        ),
        *(
            Envelope(request.header, request.body[:length])
            for length in range(0, len(request.body), 17)
        ),
    ]
    answers = [server.send(0, RELEASE, case) for case in cases]
    assert set(answers) <= {"MALFORMED", "ROSTER", "NOT_ENROLLED", "UNPLANNED"}
    assert not statement(server.paths["a"]).charges


@pytest.mark.parametrize("name", ["report.json", "job.toml", "history.csv", "model.safetensors"])
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_run_folders(tmp_path, name):
    folder = Path(shutil.copytree(FIXTURES / "finished", tmp_path / "run"))
    cases = list(damaged((folder / name).read_bytes(), 25))
    if name == "report.json":
        report = json.loads((folder / name).read_text())
        cases += [json.dumps(each, default=str).encode() for each in mutants(report, 60)]
        cases += [
            json.dumps(report | {key: odd}, default=str).encode()
            for key in report
            for odd in (None, [3])
        ]

    def attempt(content):
        (folder / name).write_bytes(content)
        run = Run.load(folder)
        run.evaluate(FIXTURES / "north.csv")
        repr(run)

    assert refusals(cases, attempt) > 0


def test_checkpoints(tmp_path):
    def stop(done, rounds):
        if done == 2:
            raise KeyboardInterrupt

    given = quick_job(), FIXTURES / "north.csv"
    with suppress(KeyboardInterrupt):
        fit(*given, out=tmp_path, progress=stop)
    whole = (checkpoint := tmp_path / "checkpoint.safetensors").read_bytes()
    arrays = unpack(whole)
    cases = [pack({k: v for k, v in arrays.items() if k != key}) for key in arrays]
    cases += [pack(arrays | {key: np.zeros((2, 3, 4))}) for key in arrays]
    cases += damaged(whole, 30)

    def attempt(content):
        checkpoint.write_bytes(content)
        fit(*given, out=tmp_path, resume=True)

    assert refusals(cases, attempt) == len(cases)
    attempt(whole)
