"""What a release wrote while it kept every feature of a row. Never write these files anew."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, RaCO, UserError, fit
from flower_raco.arrays import pack
from flower_raco.data.inspection import read_checked
from flower_raco.data.records import Records

from helpers import DeployedGrid, Serving, statement


@pytest.fixture
def stored(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    folder = Path(shutil.copytree(fixtures / "snapshot-1", tmp_path / "old"))
    (folder / "stopped" / ".sites" / "site-0.key").write_bytes(b"site-0".ljust(32))
    (folder / "serving" / "a" / "site.key").write_bytes(b"a".ljust(32))
    return folder


@pytest.mark.filterwarnings("ignore:.*none of the classes", "error:.*kept no fingerprint")
def test_a_fingerprint_knows_its_records_and_no_others(stored):
    rows, job = pd.read_csv(stored / "rows.csv"), stored / "job.toml"
    options = {"held_out": stored / "held-out.csv", "out": stored / "stopped", "resume": True}
    (changed := stored.parent / "rows.csv").write_text(
        rows.assign(age=[*rows["age"][:-1], 18.5]).to_csv()
    )
    with pytest.raises(UserError, match="changed since the run began"):
        fit(job, changed, **options)
    assert fit(job, stored / "rows.csv", **options).report["epsilon"] == 20


@pytest.mark.filterwarnings("ignore:.*none of the classes")
def test_a_serving_site_finishes_on_its_approval_at_no_new_cost(stored):
    site, job = stored / "serving" / "a" / "site.toml", Job.load(stored / "serving" / "job.toml")
    (snapshot,) = site.parent.glob("approvals/*/training")
    fresh = read_checked(stored / "rows.csv", job.data).records()
    np.testing.assert_array_equal(Records.load(snapshot).inputs, fresh.inputs)
    spent, grid = statement(site).epsilon, DeployedGrid({"a": site}, app=Serving())
    run = RaCO.from_job(job).start(grid, out=stored / "serving" / "run", resume=True)
    assert run.report["accuracy"]["estimate"] > 0.7
    assert statement(site).epsilon == spent


def test_a_later_snapshot_is_not_misread(tmp_path):
    (path := tmp_path / "training").write_bytes(pack({"a": np.zeros(1)}, {"format_version": "3"}))
    with pytest.raises(UserError, match="format version 3"):
        Records.load(path)
