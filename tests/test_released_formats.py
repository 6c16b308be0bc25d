"""Files that releases wrote, from made-up records. Never write them anew."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, RaCO, Run, fit

from helpers import DeployedGrid, quick_job, statement

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FIXTURES / "format-1", tmp_path / "old"))


def test_a_finished_run_predicts_as_it_did_and_can_be_saved_again(stored):
    run = Run.load(stored / "finished")
    expected = pd.read_csv(stored / "predictions.csv")
    pd.testing.assert_frame_equal(run.predict(stored / "north.csv"), expected, atol=1e-7)
    run.save(stored / "again")
    assert Run.load(stored / "again").report == run.report
    run.parameters = 2 * run.parameters
    run.save(stored / "doubled")
    np.testing.assert_array_equal(Run.load(stored / "doubled").parameters, run.parameters)


@pytest.mark.parametrize("variant", ["", "-published"])
def test_a_run_that_stopped_between_two_sites_replies_resumes(stored, variant):
    stopped, finished = stored / f"stopped{variant}", stored / f"finished{variant}"
    for name in ("site-0", "site-1"):
        (stopped / ".sites" / f"{name}.key").write_bytes(name.encode().ljust(32))
    files = [stored / "north.csv", stored / "south.csv"]
    run = fit(Job.load(finished / "job.toml"), files, out=stopped, resume=True, seed=1)
    before = Run.load(finished)
    np.testing.assert_allclose(run.parameters, before.parameters, atol=1e-6)
    np.testing.assert_allclose(run.history[before.history.columns], before.history, atol=1e-6)


def test_a_site_keeps_its_account(stored):
    site = stored / "site" / "site.toml"
    site.with_name("site.key").write_bytes(bytes(range(32)))
    assert statement(site).epsilon == pytest.approx(1)
    RaCO.from_job(quick_job(federation={"sites": 1})).start(DeployedGrid({"site": site}))
    assert statement(site).epsilon == pytest.approx(2)


@pytest.mark.parametrize("name", ["network", "qop"])
def test_runs_of_the_other_strategies_open_and_resume(stored, name):
    later = Path(shutil.copytree(FIXTURES / "checkpoint-2" / name, stored / name))
    (later / "stopped" / ".sites" / "site-0.key").write_bytes(b"site-0".ljust(32))
    before, data = Run.load(later / "finished"), stored / "north.csv"
    expected = pd.read_csv(later / "predictions.csv")
    pd.testing.assert_frame_equal(before.predict(data), expected, atol=1e-5)
    run = fit(before.job, data, out=later / "stopped", resume=True, seed=1)
    np.testing.assert_allclose(run.parameters, before.parameters, atol=1e-4)
