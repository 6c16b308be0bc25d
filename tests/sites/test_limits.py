"""Wide tables, the stated limits, a quick help, and Ctrl-C."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from flower_raco import Run, UserError, fit
from flower_raco.core.site.policy import row_bytes
from flower_raco.inspection.checks import read_checked
from flower_raco.job.planning import make_plan
from simulations.flower_processes import wait_until

from helpers import COLUMNS, PARITY, job, table

MAIN = "from flower_raco.cli.main import main; main()"
PUBLISHED_QOP = {"name": "qop", "variant": "published", "assume_interpolation": True}


def test_a_very_wide_table_trains_without_its_moments():
    rows = table(5000).assign(code=np.arange(5000) % 2100)
    columns = COLUMNS | {"code": {"categories": list(range(2100))}}
    parity = PARITY | {"bound": 0.1, "on": "records"}
    run = fit(job(parity, data={"columns": columns}, epsilon=3.0), rows, seed=0)
    assert "moments" not in {
        p["statistic"] for each in run.report["releases"] for p in each["parts"]
    }
    found = run.evaluate(rows)
    assert found["accuracy"]["estimate"] > 0.78
    assert found["constraints"][0]["estimate"] <= 0.1


def wide(features):
    return {"columns": COLUMNS | {"code": {"categories": list(range(features))}}}


def many(rows):
    return table(1).assign(code=1).iloc[np.zeros(rows, int)]


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: job(data=wide(50_000)), "the limit is 50,000"),
        (lambda: job(PARITY | {"by": "code"}, data=wide(3000)), "the limit is 5,000"),
        (lambda: job(data=wide(3000), strategy={"name": "qop"}), "at most 2,000 encoded"),
        (lambda: job(strategy={"steps": 100_001}), "100000"),
        (lambda: make_plan(job(), 1001), "the limit is 1,000"),
        (
            lambda: make_plan(job().replace(model={"kind": "mlp", "hidden": [4096] * 3}), 1),
            "30,000,000",
        ),
        (
            lambda: fit(
                job(data=wide(1_900) | {"rows": 2_000_000}, strategy=PUBLISHED_QOP), many(1_100_000)
            ),
            "2,000,000,000",
        ),
    ],
)
def test_what_is_past_a_limit_is_refused(attempt, words):
    with pytest.raises(UserError, match=words):
        attempt()


def test_the_limit_on_a_table_counts_its_columns_and_not_their_categories(monkeypatch):
    monkeypatch.setattr("flower_raco.inspection.checks.MAX_KEPT", 800)
    schema = job(data=wide(49_000)).data
    stored = read_checked(many(100), schema).records().arrays.values()
    assert sum(array.nbytes for array in stored) <= 100 * row_bytes(schema) == 100 * 100
    with pytest.raises(UserError, match="101 rows of 8 numbers are past the limit of 800"):
        read_checked(many(101), schema)


def test_help_imports_neither_torch_nor_flower():
    command = [sys.executable, "-X", "importtime", "-c", MAIN, "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}
    assert "frontier" in shown.stdout
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "pandas", "sklearn"}


@pytest.mark.integration
def test_ctrl_c_leaves_a_run_that_resumes(cli, tmp_path):
    (tmp_path / "job.toml").write_text(job(PARITY, strategy={"steps": 60}).to_toml())
    table().to_csv(tmp_path / "a.csv", index=False)
    train = ["train", "job.toml", "a.csv", "--split", "2", "--seed", "1", "--out"]
    handled = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {MAIN}"
    with subprocess.Popen(
        [sys.executable, "-c", handled, *train, "run"], stderr=subprocess.PIPE, text=True
    ) as child:
        wait_until((tmp_path / "run" / "checkpoint.safetensors").exists, 120, "a checkpoint")
        child.send_signal(signal.SIGINT)
        said = child.stderr.read()
    assert (child.returncode, "--resume" in said, "Traceback" in said) == (130, True, False), said
    assert cli(*train, "run", "--resume").status == cli(*train, "whole").status == 0
    np.testing.assert_array_equal(Run.load("run").parameters, Run.load("whole").parameters)
