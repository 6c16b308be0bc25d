"""A stopped run finishes on the records with which it began, or says why it cannot."""

import shutil
from unittest.mock import patch

import pandas as pd
import pytest

from flower_raco import RaCO, UserError, describe, fit
from flower_raco.core.base.files import write_atomically
from flower_raco.run.folder import FILES

from helpers import DeployedGrid, job, make_sites, statement, stop_after, table

JOB = job({"kind": "false_negative_rate", "bound": 0.1}, strategy={"steps": 4})
ROWS = table(600)


def stopped(folder, data=ROWS, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(JOB, data, out=folder, progress=stop_after(3), **options)


@pytest.mark.parametrize("split", [None, 3])
@pytest.mark.parametrize(
    "changed",
    [pd.concat([ROWS, table(120, 1)]), ROWS[:-1], ROWS.assign(age=[19, *ROWS["age"][1:]])],
    ids=["grown", "one row less", "one cell"],
)
@pytest.mark.integration
def test_changed_records_are_refused_and_the_run_is_not_lost(tmp_path, changed, split):
    stopped(tmp_path, split=split)
    with pytest.raises(UserError, match="changed since the run began"):
        fit(JOB, changed, out=tmp_path, resume=True, split=split)
    assert fit(JOB, ROWS, out=tmp_path, resume=True, split=split).report["epsilon"] == 1


def test_changed_held_out_records_are_refused(tmp_path):
    stopped(tmp_path, held_out=table(50, 1))
    with pytest.raises(UserError, match="changed since the run began"):
        fit(JOB, ROWS, out=tmp_path, resume=True, held_out=table(50, 2))


def test_the_same_records_saved_again_resume_and_no_digest_of_them_stays(tmp_path):
    stopped(tmp_path / "run")
    (fingerprint,) = (tmp_path / "run").rglob("*.fingerprint")
    digest = fingerprint.read_text().split('"')[-2].encode()
    assert fingerprint.stat().st_mode & 0o077 == 0
    assert digest not in (tmp_path / "run" / "checkpoint.safetensors").read_bytes()
    ROWS.assign(note="new").iloc[:, ::-1].to_csv(tmp_path / "1.csv", sep=";")
    fit(JOB, tmp_path / "1.csv", out=tmp_path / "run", resume=True)
    assert all(f.is_file() and digest not in f.read_bytes() for f in (tmp_path / "run").rglob("*"))


def test_a_run_killed_before_its_first_checkpoint_does_not_bind_the_next(tmp_path):
    stopped(tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    assert fit(JOB, table(100, 5), out=tmp_path).report["epsilon"] == 1


def test_a_real_site_finishes_on_its_snapshot_and_never_takes_another(tmp_path):
    (path,) = (paths := make_sites(tmp_path, {"a": ROWS})).values()
    strategy = RaCO.from_job(JOB.replace(federation={"sites": 1}))
    with pytest.raises(KeyboardInterrupt):
        strategy.start(DeployedGrid(paths), out=tmp_path / "run", progress=stop_after(3))
    table(6000).to_csv(path.with_name("data.csv"))
    path.with_name("snapshots").rename(tmp_path / "backup")
    with pytest.raises(UserError, match="no longer has the records"):
        strategy.start(DeployedGrid(paths), out=tmp_path / "run", resume=True)
    (tmp_path / "backup").rename(path.with_name("snapshots"))
    run = strategy.start(DeployedGrid(paths), out=tmp_path / "run", resume=True)
    assert run.report["records"] == pytest.approx(600, abs=400)
    assert len(statement(path).charges) == 1


def test_a_run_whose_fingerprints_are_gone_is_not_resumed_on_trust(tmp_path):
    stopped(tmp_path)
    (tmp_path / ".sites" / "site-0.fingerprint").unlink()
    with pytest.raises(UserError, match="lacks the fingerprints"):
        fit(JOB, ROWS, out=tmp_path, resume=True)


def killed_after_writing(name, folder, copy):
    """Train, and copy the folder as a kill would leave it just after this file is written."""

    def write(path, content):
        write_atomically(path, content)
        if path.name == name:
            shutil.copytree(folder, copy)

    with patch("flower_raco.run.folder.write_atomically", write):
        return fit(JOB, ROWS, out=folder, split=2)


def test_a_kill_just_after_the_report_leaves_no_key_and_resuming_clears_the_rest(tmp_path):
    killed_after_writing("report.json", tmp_path / "run", killed := tmp_path / "killed")
    assert not (killed / ".sites").exists()
    with pytest.raises(UserError, match="holds a finished run"):
        fit(JOB, ROWS, out=killed, resume=True, split=2)
    assert sorted(file.name for file in killed.iterdir()) == sorted(FILES)


def test_a_kill_before_the_report_is_resumed_to_the_same_model(tmp_path):
    run = killed_after_writing("job.toml", tmp_path / "run", killed := tmp_path / "killed")
    again = fit(JOB, ROWS, out=killed, resume=True, split=2)
    assert again.report["digests"] == run.report["digests"]
    assert sorted(file.name for file in killed.iterdir()) == sorted(FILES)


@pytest.mark.parametrize("is_the_same_run", [True, False])
def test_only_a_finished_runs_own_keys_and_checkpoint_are_cleared(tmp_path, is_the_same_run):
    stopped(tmp_path / "left")
    shutil.copytree(tmp_path / "left", tmp_path / "run")
    out = tmp_path / ("run" if is_the_same_run else "other")
    fit(JOB, ROWS, out=out, resume=is_the_same_run)
    shutil.copytree(out, tmp_path / "left", dirs_exist_ok=True)
    with pytest.raises(UserError, match="holds a finished run"):
        fit(JOB, ROWS, out=tmp_path / "left", resume=True)
    left = {file.name for file in (tmp_path / "left").iterdir()} - set(FILES)
    assert left == (set() if is_the_same_run else {".sites", "checkpoint.safetensors"})


def test_a_query_is_not_resumed_with_a_job_that_leaves_out_its_person(tmp_path):
    rows = ROWS.assign(id=ROWS.index // 2)
    with pytest.raises(KeyboardInterrupt):
        describe(job(data={"person": "id"}), rows, out=tmp_path, progress=stop_after(1))
    with pytest.raises(UserError, match="began with another job"):
        describe(job(), rows, out=tmp_path, resume=True)
