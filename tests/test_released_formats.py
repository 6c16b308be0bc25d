"""Files that releases wrote, from made-up records. Never write them anew."""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from flower_raco import DataWarning, Job, RaCO, Run, UserError, describe, fit, frontier, synthesize
from flower_raco.client.site import Site
from flower_raco.pretrained import cache
from flower_raco.report.model import QueryReport
from flower_raco.server.checkpoint import read_checkpoint
from flower_raco.server.migration import with_earlier_defaults

from helpers import DeployedGrid, Serving, edit, quick_job, statement, stop_after, table

FIXTURES = Path(__file__).parent / "fixtures"
SITES = "east", "north", "south"

pytestmark = pytest.mark.filterwarnings("ignore:this run kept no fingerprint")


def assert_same_cost(run, before):
    def terms(report):
        keys = "name", "count", "sample_rate", "noise_multiplier", "scale"
        return report["epsilon"], [[each.get(key) for key in keys] for each in report["releases"]]

    assert terms(run.report) == terms(before.report)


def assert_as_sound(run, before, data, within):
    """The rounds that were left get other noise, and a later algorithm may use them otherwise."""
    found, expected = (each.evaluate(data) for each in (run, before))
    if run.job.data.classes:
        assert found["accuracy"]["estimate"] > expected["accuracy"]["estimate"] - within
    else:
        assert found["rmse"]["estimate"] < expected["rmse"]["estimate"] * (1 + within)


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
    assert_same_cost(run, before)
    np.testing.assert_allclose(run.history[before.history.columns][:1], before.history[:1], 1e-6)
    assert_as_sound(run, before, files, within=0.03)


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
    assert_same_cost(run, before)
    assert_as_sound(run, before, data, within=0.05)


def stopped_between_sites(tmp_path, name):
    """Of three sites, only the first has answered the pending request."""
    folder = Path(shutil.copytree(FIXTURES / "replies-1", tmp_path / "old"))
    for index, site in enumerate(SITES):
        (folder / "deployed" / site / "site.key").write_bytes(site.encode().ljust(32))
        if name != "deployed":
            key = f"site-{index}"
            (folder / name / ".sites" / f"{key}.key").write_bytes(key.encode().ljust(32))
    return folder, [folder / f"{site}.csv" for site in SITES]


@pytest.mark.parametrize("name", ["local", "secure", "trusted", "noise-off", "qop"])
def test_a_reply_of_format_1_adds_up_with_the_other_sites_new_ones(tmp_path, name):
    folder, files = stopped_between_sites(tmp_path, name)
    with pytest.warns(DataWarning, match="kept no fingerprint"):
        run = fit(folder / f"{name}.toml", files, out=folder / name, resume=True)
    fresh = fit(folder / f"{name}.toml", files, seed=0)
    assert run.report["epsilon"] == fresh.report["epsilon"]
    found, expected = (each.evaluate(files)["accuracy"]["estimate"] for each in (run, fresh))
    assert found == pytest.approx(expected, abs=0.005 if name == "noise-off" else 0.05)


def test_a_run_without_fingerprints_is_refused_if_its_survey_shows_other_records(tmp_path):
    folder, files = stopped_between_sites(tmp_path, "secure")
    pd.concat([pd.read_csv(files[0]), table(240)]).to_csv(files[0])
    with pytest.raises(UserError, match="changed since the run began"):
        fit(folder / "secure.toml", files, out=folder / "secure", resume=True)


def test_it_is_warned_of_again_if_it_stops_once_more(tmp_path):
    folder, files = stopped_between_sites(tmp_path, "secure")
    options = {"out": folder / "secure", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit(folder / "secure.toml", files, progress=stop_after(7), **options)
    with pytest.warns(DataWarning, match="kept no fingerprint"):
        fit(folder / "secure.toml", files, **options)


def test_a_stored_reply_is_sent_again_without_its_low_bits(tmp_path):
    folder, files = stopped_between_sites(tmp_path, "local")
    sent, release = [], Site.release
    with patch.object(Site, "release", lambda *given: sent.append(release(*given)) or sent[-1]):
        fit(folder / "local.toml", files, out=folder / "local", resume=True)
    assert not (np.frombuffer(sent[0].body) * 2**10 % 1).any()


def test_real_sites_finish_a_stopped_run_on_their_old_snapshots_at_no_new_cost(tmp_path):
    folder = stopped_between_sites(tmp_path, "deployed")[0] / "deployed"
    paths = {site: folder / site / "site.toml" for site in SITES}
    for path in paths.values():
        path.with_name("data.csv").unlink()
        edit(path, "[peers]", "[limits]\nrow_bytes = 1\n[peers]")
    spent = statement(paths["north"]).epsilon
    strategy = RaCO.from_job(folder / "job.toml")
    run = strategy.start(DeployedGrid(paths), out=folder / "run", resume=True)
    assert (run.report["epsilon"], run.report["accuracy"]["estimate"] > 0.7) == (20, True)
    assert [statement(path).epsilon for path in paths.values()] == [spent] * 3
    assert not list(folder.glob("*/snapshots/*"))


def test_a_folder_that_version_0_1_has_locked_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / ".lock", isolation_level=None)) as older:
        older.execute("PRAGMA journal_mode = OFF")
        older.execute("BEGIN EXCLUSIVE")
        with pytest.raises(UserError, match="another training"):
            fit(quick_job(), table(50), out=tmp_path)


@pytest.mark.parametrize(
    ("name", "train", "steps"),
    [("train", fit, 56), ("frontier", partial(frontier, bounds=[0.05]), 42)],
)
def test_a_job_that_left_its_steps_to_earlier_defaults_finishes_on_them(
    tmp_path, name, train, steps
):
    """The run stops once more on the way, and so is also resumed from today's checkpoint."""
    folder = Path(shutil.copytree(FIXTURES / "checkpoint-3", tmp_path / "old"))
    (folder / name / ".sites" / "site-0.key").write_bytes(b"site-0".ljust(32))
    charter, state = read_checkpoint(folder / name / "checkpoint.safetensors")
    given = folder / "job.toml", folder / "rows.csv"
    options = {"out": folder / name, "resume": True, "seed": 1}
    with pytest.raises(UserError, match="began with another job"):
        train(Job.load(given[0], ["strategy.steps=17"]), given[1], **options)
    with pytest.raises(KeyboardInterrupt):
        train(*given, progress=stop_after(state["rota.passed"] + 9), **options)
    run = train(*given, **options)
    assert (run.report["training"], len(run.history)) == (charter.training, steps)
    assert Run.load(folder / name).job.strategy.learning_rate == 2.75
    found = run.evaluate(given[1])
    assert found["constraints"][0]["estimate"] <= 0.05
    assert found["accuracy"]["estimate"] > 0.77


@pytest.mark.parametrize(
    ("model", "strategy", "earlier"),
    [
        ("linear", {"optimizer": "adam"}, (56, 1, 0.02, 0.9)),
        ("mlp", {"epochs": 5}, (20, 0.25, 0.02, 0.9)),
        ("mlp", {"optimizer": "sgd", "momentum": 0.1}, (224, 0.25, 2, 0.1)),
    ],
)
def test_settings_that_follow_from_others_are_read_as_earlier_versions_did(
    model, strategy, earlier
):
    asked = quick_job().replace(model={"kind": model}, strategy=strategy)
    read = with_earlier_defaults(asked).strategy
    assert (read.steps, read.sample_rate, read.learning_rate, read.momentum) == earlier


def test_a_network_given_later_does_not_inherit_the_linear_models_rate_for_adam():
    linear = quick_job().replace(strategy={"optimizer": "adam"})
    network = linear.replace(model={"factory": "networks:stack"})
    assert (linear.strategy.learning_rate, network.strategy.learning_rate) == (0.3, 0.02)


def copied(tmp_path, version):
    """The fixtures of a checkpoint's format, with the keys that their sites had."""
    folder = Path(shutil.copytree(FIXTURES / f"checkpoint-{version}", tmp_path / "old"))
    for scratch in folder.glob("*/.sites"):
        for name in ("training", *(f"site-{at}" for at in range(5))):
            (scratch / f"{name}.key").write_bytes(name.encode().ljust(32))
    return folder


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.filterwarnings("error:this run kept no fingerprint")
def test_five_sites_of_which_two_had_replied_finish_with_the_masks_they_began_with(
    tmp_path, version
):
    folder = copied(tmp_path, version)
    charter, _ = read_checkpoint(folder / "stopped" / "checkpoint.safetensors")
    rows = folder / "rows.csv"
    run = fit(folder / "job.toml", rows, split=5, out=folder / "stopped", resume=True)
    assert (run.report["training"], run.report["epsilon"]) == (charter.training, 20)
    assert run.evaluate(rows)["accuracy"]["estimate"] > 0.7


@pytest.mark.parametrize(("query", "column"), [(describe, "column"), (synthesize, "region")])
def test_a_stopped_query_finishes(tmp_path, query, column):
    folder = copied(tmp_path, 5)
    out = folder / f"stopped-{query.__name__}"
    charter, _ = read_checkpoint(out / "checkpoint.safetensors")
    answer = query(folder / "job.toml", folder / "rows.csv", out=out, resume=True)
    assert answer.report["training"] == charter.training
    assert answer.table[column].nunique() > 1


def test_a_run_with_curves_risks_a_start_and_a_description_opens_whole(tmp_path):
    folder = copied(tmp_path, 5)
    run, rows = Run.load(folder / "finished"), pd.read_csv(folder / "rows.csv")
    expected = pd.read_csv(folder / "predictions.csv")
    pd.testing.assert_frame_equal(run.predict(rows.head(20), risk=True), expected, atol=1e-6)
    assert run.evaluate(rows)["constraints"][0]["estimate"] <= 0.1
    assert run.job.descriptions == Job.load(folder / "described" / "job.toml").descriptions != ()
    run.save(folder / "again")
    assert Run.load(folder / "again").report == run.report


@pytest.mark.parametrize("name", ["described", "synthesized"])
def test_a_querys_report_is_read_whole(name):
    stored = json.loads((FIXTURES / "checkpoint-5" / name / "report.json").read_bytes())
    assert QueryReport.model_validate(stored).as_json() == stored


def test_a_serving_site_finishes_on_its_approval_and_snapshot(tmp_path):
    folder = copied(tmp_path, 5)
    (site := folder / "serving" / "a" / "site.toml").with_name("site.key").write_bytes(
        b"a".ljust(32)
    )
    spent, grid = statement(site).epsilon, DeployedGrid({"a": site}, app=Serving())
    job = Job.load(folder / "job.toml", ['federation.sites=["a"]'])
    run = RaCO.from_job(job).start(grid, out=folder / "serving" / "run", resume=True)
    assert run.evaluate(folder / "rows.csv")["accuracy"]["estimate"] > 0.7
    assert statement(site).epsilon == spent


def test_a_cache_keeps_its_embeddings(tmp_path):
    with cache.opened(copied(tmp_path, 5) / "embeddings", "made-up") as known:
        assert known.get(b"cell").tolist() == [0.5, -0.25]
