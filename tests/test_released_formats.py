"""Files that earlier versions wrote, from synthetic records. Never regenerate them."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from io import StringIO
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from flower_raco import (
    Job,
    RaCO,
    Run,
    UserError,
    cluster,
    describe,
    fit,
    frontier,
    synthesize,
    tune,
)
from flower_raco.coordinator.checkpoint import read_checkpoint, write_checkpoint
from flower_raco.core.base.arrays import pack, unpack
from flower_raco.core.encoders import cache
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.records import Records
from flower_raco.core.statistics.counts import STANDARD_EDGES
from flower_raco.inspection.checks import read_checked
from flower_raco.report.report import QueryReport
from flower_raco.strategies.raco.few_rounds import FewRoundRaCO
from flower_raco.strategies.raco.settings import FewRoundSettings

from helpers import DeployedGrid, Serving, job, quick_job, statement, stop_after, table

FIXTURES = Path(__file__).parent / "fixtures"
SITES = "east", "north", "south"


def copied(tmp_path, name):
    """A folder of fixtures, with the keys that its sites had."""
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / "old"))
    for scratch in folder.glob("*/.sites"):
        for key in ("training", *(f"site-{at}" for at in range(5))):
            (scratch / f"{key}.key").write_bytes(key.encode().ljust(32))
    for site in folder.rglob("site.toml"):
        site.with_name("site.key").write_bytes(site.parent.name.encode().ljust(32))
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stored(tmp_path):
    return copied(tmp_path, "format-1")


def test_a_finished_run_predicts_as_it_did_and_can_be_saved_again(stored):
    run = Run.load(stored / "finished")
    expected = pd.read_csv(stored / "predictions.csv")
    pd.testing.assert_frame_equal(run.predict(stored / "north.csv"), expected, atol=1e-7)
    run.save(stored / "again")
    assert Run.load(stored / "again").report == run.report
    run.parameters = 2 * run.parameters
    run.save(stored / "doubled")
    np.testing.assert_array_equal(Run.load(stored / "doubled").parameters, run.parameters)


def meanings(job):
    return {(each.on, each.undeclared) for each in job.constraints}


def test_a_stored_run_keeps_its_meaning_and_a_job_file_gets_the_new_defaults(tmp_path):
    finished = FIXTURES / "checkpoint-5" / "finished"
    assert meanings(Job.load(finished / "job.toml")) == {("population", "group")}
    Run.load(finished).save(tmp_path)
    again = Run.load(tmp_path)
    assert meanings(again.job) == {("records", "exclude")}
    digest = hashlib.sha256((tmp_path / "job.toml").read_bytes()).hexdigest()
    assert digest == again.report["digests"]["job"]
    abandoned = Run.load(FIXTURES / "checkpoint-4" / "stopped")
    assert meanings(abandoned.job) == {("records", "exclude")}


def test_a_stored_run_keeps_the_clipping_floor_that_it_had(tmp_path):
    folder = FIXTURES / "checkpoint-2" / "network"
    assert Job.load(folder / "finished" / "job.toml").strategy.clip_floor_share == 1
    assert Run.load(folder / "stopped").job.strategy.clip_floor_share == 0.1
    Run.load(folder / "finished").save(tmp_path)
    assert Run.load(tmp_path).job.strategy.clip_floor_share == 0.1


@pytest.mark.integration
def test_a_search_that_was_stopped_under_the_old_floor_keeps_it_in_its_later_trials(tmp_path):
    """The checkpoint is one of today's, without the key that earlier versions did not write."""
    strategy = {"name": "adaptive-clipping", "steps": 3, "sample_rate": 1.0}
    old = job(strategy=strategy | {"clip_floor_share": 0.1})
    search = partial(tune, data=table(500), choices={"strategy.clip": [20.0, 40.0]}, seed=0)
    with pytest.raises(KeyboardInterrupt):
        search(old, out=tmp_path, progress=stop_after(2))
    manifest, state = read_checkpoint(path := tmp_path / "checkpoint.safetensors")
    text = manifest.model_dump_json(exclude={"job": {"strategy": {"clip_floor_share"}}})
    assert "clip_floor_share" not in text
    state = {name: array for name, array in state.items() if name != "digest"}
    write_checkpoint(path, Mock(model_dump_json=lambda: text), state)
    resumed = search(job(strategy=strategy), out=tmp_path, resume=True)
    assert resumed.history["clip"].iloc[-1] < resumed.job.strategy.clip
    np.testing.assert_array_equal(resumed.parameters, search(old).parameters)


def test_a_site_keeps_its_account(stored):
    site = stored / "site" / "site.toml"
    assert statement(site).epsilon == pytest.approx(1)
    RaCO.from_job(quick_job(federation={"sites": 1})).start(DeployedGrid({"site": site}))
    assert statement(site).epsilon == pytest.approx(2)


@pytest.mark.parametrize(("name", "within"), [("network", 1e-5), ("qop", 1e-7)])
def test_runs_of_the_other_strategies_predict_as_they_did(name, within):
    folder = FIXTURES / "checkpoint-2" / name
    found = Run.load(folder / "finished").predict(FIXTURES / "format-1" / "north.csv")
    pd.testing.assert_frame_equal(found, pd.read_csv(folder / "predictions.csv"), atol=within)


@pytest.mark.parametrize("ledger", sorted(FIXTURES.rglob("ledger.sqlite")), ids=lambda _: "")
def test_a_ledgers_plans_open_and_have_the_digests_of_their_bytes(ledger):
    with closing(sqlite3.connect(f"{ledger.as_uri()}?immutable=1", uri=True)) as database:
        texts = [text for (text,) in database.execute("SELECT plan FROM plans")]
    assert texts
    for text in texts:
        assert Plan.from_text(text).digest == hashlib.sha256(text.encode()).digest()


ABANDONED = {
    "format-1/stopped": ("algorithm.average", 1, 4),
    "format-1/stopped-published": ("algorithm.parameters", 2, 2),
    "checkpoint-2/network/stopped": ("algorithm.optimizer.average", 1, 2),
    "checkpoint-2/qop/stopped": ("algorithm.parameters", 1, 0),
    "replies-1/noise-off": ("algorithm.optimizer.average", 1, 1),
    "replies-1/deployed/run": ("algorithm.optimizer.average", 1, 3),
    "checkpoint-3/train": ("analysis.algorithm.optimizer.average", 1, 11),
    "checkpoint-3/frontier": ("analysis.algorithm.current.optimizer.average", 1, 8),
    "checkpoint-4/stopped": ("analysis.algorithm.optimizer.average", 1, 5),
}
"""For each stopped run that cannot be resumed: its weights' key, their factor, and its steps."""


@pytest.mark.parametrize("name", ABANDONED)
def test_a_run_that_is_too_old_to_resume_opens_with_its_model_and_cost(tmp_path, name):
    key, factor, steps = ABANDONED[name]
    arrays = unpack((FIXTURES / name / "checkpoint.safetensors").read_bytes())
    manifest = json.loads(arrays["charter"].tobytes())
    run = Run.load(FIXTURES / name)
    np.testing.assert_array_equal(run.parameters, factor * arrays[key])
    assert (len(run.history), run.report["constraints"]) == (steps, [])
    assert run.report["training"] == manifest["training"]
    assert (run.report["epsilon"] or 0) == pytest.approx(manifest["plan"]["epsilon"] or 0, 1e-3)
    assert run.report["private"] == (bool(run.report["epsilon"]) and not arrays["seeded"])
    assert "no verdicts" in " ".join(repr(run).split())
    run.save(tmp_path / "kept")
    rows = table(50)
    pd.testing.assert_frame_equal(Run.load(tmp_path / "kept").predict(rows), run.predict(rows))


@pytest.mark.parametrize("variant", ["", "-published"])
def test_its_history_is_the_start_of_the_finished_runs(variant):
    stopped, finished = (
        Run.load(FIXTURES / "format-1" / f"{name}{variant}") for name in ("stopped", "finished")
    )
    pd.testing.assert_frame_equal(stopped.history, finished.history[: len(stopped.history)])


def test_it_is_not_resumed_or_changed_but_predicts_and_is_a_start(cli, tmp_path):
    folder = copied(tmp_path, "checkpoint-4")
    job, rows, stopped = folder / "job.toml", folder / "rows.csv", folder / "stopped"
    before = contents(stopped)
    refused = cli("train", job, rows, "--split", 5, "--out", stopped, "--resume")
    assert (refused.status, "flower-raco 0.5" in refused.err) == (2, True)
    predicted = pd.read_csv(StringIO(cli("predict", stopped, rows).out))
    assert (predicted["prediction"] == pd.read_csv(rows)["y"]).mean() > 0.7
    assert cli("train", job, rows, "--from", stopped, "--out", "next").status == 0
    assert Run.load("next").report["start"]["total"]["epsilon"] == pytest.approx(20)
    assert contents(stopped) == before


def test_its_churn_is_left_out_of_an_evaluation_and_it_can_be_saved_and_compared(cli):
    stopped = FIXTURES / "checkpoint-4" / "stopped-churn"
    Run.load(stopped).save("kept")
    assert Run.load("kept").job.needs_start
    found = Run.load("kept").evaluate(FIXTURES / "checkpoint-4" / "rows.csv")
    assert [each["name"] for each in found["constraints"]] == ["demographic parity by sex"]
    assert cli("compare", stopped, FIXTURES / "checkpoint-5" / "finished").status == 0


def test_its_network_must_be_the_one_that_was_trained():
    import torch

    run = Run.load(FIXTURES / "checkpoint-2/network/stopped", lambda: torch.nn.Linear(9, 2))
    with pytest.raises(UserError, match="not those that were trained"):
        run.predict(table(5))


STOPPED = {
    "train": (partial(fit, split=3), []),
    "frontier": (partial(frontier, bounds=[0.1]), []),
    "tune": (partial(tune, choices={"strategy.optimizer": ["sgd", "adam"]}), []),
    "network": (fit, ['model.kind="mlp"', "model.hidden=[4]"]),
    "large-delta": (fit, ["privacy.delta=0.01"]),
}


@pytest.mark.parametrize("name", STOPPED)
@pytest.mark.integration
def test_a_stopped_run_finishes_its_plan_also_if_it_stops_again(tmp_path, name):
    folder, (train, changes) = copied(tmp_path, "release-0.5"), STOPPED[name]
    manifest, state = read_checkpoint(folder / name / "checkpoint.safetensors")
    given = Job.load(folder / "job.toml", changes), folder / "rows.csv"
    options = {"out": folder / name, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train(*given, progress=stop_after(state["rota.passed"] + 2), **options)
    run = train(*given, **options)
    assert (run.report["training"], run.report["epsilon"]) == (manifest.training, 20)
    assert meanings(run.job) == {("records", "exclude")}
    assert run.evaluate(given[1])["accuracy"]["estimate"] > 0.7


def test_a_stopped_qop_finishes_its_one_release_and_claims_no_metrics(tmp_path):
    folder = copied(tmp_path, "release-0.5")
    manifest, _ = read_checkpoint(folder / "qop" / "checkpoint.safetensors")
    run = fit(folder / "qop.toml", folder / "rows.csv", out=folder / "qop", resume=True, seed=1)
    assert (run.report["training"], run.report["epsilon"]) == (manifest.training, 20)
    assert [release["name"] for release in run.report["releases"]] == ["moments"]
    as_released = [0.1148445, -0.7705464, -0.0407074, 0.6397233, 0.7149492]
    np.testing.assert_allclose(run.parameters[0], as_released, atol=1e-4)
    assert run.report["r_squared"] == run.report["rmse"] == {"estimate": None, "interval": None}


@pytest.mark.parametrize("name", ["train", "frontier"])
@pytest.mark.integration
def test_it_keeps_its_stored_settings_when_the_defaults_change(tmp_path, monkeypatch, name):
    class Changed(FewRoundSettings):
        steps: int = 5
        learning_rate: float = 1.0

    monkeypatch.setattr(FewRoundSettings, "read", lambda given, *_: Changed.model_validate(given))
    folder, (train, _) = copied(tmp_path, "release-0.5"), STOPPED[name]
    rows, options = folder / "rows.csv", {"out": folder / name, "resume": True}
    assert Job.load(folder / "job.toml").strategy.steps == 5
    with pytest.raises(UserError, match="began with another job"):
        train(Job.load(folder / "job.toml", ["strategy.steps=5"]), rows, **options)
    run = train(folder / "job.toml", rows, **options)
    assert run.job.strategy.learning_rate == 4.5
    assert len(run.history) == run.job.strategy.steps == (17 if name == "train" else 13)


@pytest.mark.parametrize("kind", ["serving", "supernodes"])
def test_three_real_sites_of_which_one_had_replied_finish_at_no_new_cost(tmp_path, kind):
    folder = copied(tmp_path, "release-0.5")
    paths = {site: folder / kind / site / "site.toml" for site in SITES}
    job = Job.load(folder / "job.toml").replace(federation={"sites": SITES})
    grid = DeployedGrid(paths, app=Serving() if kind == "serving" else None)
    run = RaCO.from_job(job).start(grid, out=folder / kind / "run", resume=True)
    assert run.evaluate(folder / "rows.csv")["accuracy"]["estimate"] > 0.7
    assert [statement(path).epsilon for path in paths.values()] == pytest.approx([20] * 3, 1e-3)


@pytest.mark.filterwarnings("ignore:.*none of the classes")
def test_a_fingerprint_of_dense_rows_knows_its_records_and_no_others(tmp_path):
    folder, began = copied(tmp_path, "release-0.5"), FIXTURES / "snapshot-1"
    rows, job = pd.read_csv(began / "rows.csv"), began / "job.toml"
    options = {"held_out": began / "held-out.csv", "out": folder / "continued", "resume": True}
    rows.assign(age=[*rows["age"][:-1], 18.5]).to_csv(tmp_path / "rows.csv")
    with pytest.raises(UserError, match="changed since the run began"):
        fit(job, tmp_path / "rows.csv", **options)
    assert fit(job, began / "rows.csv", **options).report["epsilon"] == 20


@pytest.mark.filterwarnings("ignore:.*none of the classes")
def test_a_serving_site_finishes_on_a_snapshot_of_dense_rows(tmp_path):
    folder, began = copied(tmp_path, "release-0.5") / "continued-serving", FIXTURES / "snapshot-1"
    site, job = folder / "a" / "site.toml", Job.load(began / "serving" / "job.toml")
    (snapshot,) = folder.glob("a/approvals/*/training")
    as_it_was = job.replace(model={"indicators": False}).data
    fresh = read_checked(began / "rows.csv", as_it_was).records()
    np.testing.assert_array_equal(Records.load(snapshot).inputs, fresh.inputs)
    spent, grid = statement(site).epsilon, DeployedGrid({"a": site}, app=Serving())
    run = RaCO.from_job(job).start(grid, out=folder / "run", resume=True)
    assert run.report["accuracy"]["estimate"] > 0.7
    assert statement(site).epsilon == spent


def test_a_stored_plan_without_boundary_counts_is_finished_by_the_current_algorithm(tmp_path):
    folder, began = copied(tmp_path, "release-0.5"), FIXTURES / "checkpoint-3"
    options = {"out": folder / "continued-long", "resume": True, "seed": 1}
    run = fit(began / "job.toml", began / "rows.csv", **options)
    found = run.evaluate(began / "rows.csv")
    assert (len(run.history), run.job.strategy.learning_rate) == (56, 2.75)
    assert found["constraints"][0]["estimate"] <= 0.05
    assert found["accuracy"]["estimate"] > 0.77


def test_a_later_snapshot_is_not_misread(tmp_path):
    path = tmp_path / "training"
    path.write_bytes(pack({"a": np.zeros(1)}, {"format_version": "3"}))
    with pytest.raises(UserError, match="format version 3"):
        Records.load(path)


def test_a_network_given_later_does_not_inherit_the_linear_models_rate_for_adam():
    linear = quick_job().replace(strategy={"optimizer": "adam"})
    network = linear.replace(model={"factory": "networks:stack"})
    assert (linear.strategy.learning_rate, network.strategy.learning_rate) == (0.3, 0.02)


def test_five_sites_of_which_two_had_replied_finish_with_the_masks_they_began_with(tmp_path):
    folder = copied(tmp_path, "checkpoint-5")
    manifest, _ = read_checkpoint(folder / "stopped" / "checkpoint.safetensors")
    rows = folder / "rows.csv"
    run = fit(folder / "job.toml", rows, split=5, out=folder / "stopped", resume=True)
    assert (run.report["training"], run.report["epsilon"]) == (manifest.training, 20)
    assert run.evaluate(rows)["accuracy"]["estimate"] > 0.7


def test_an_evaluation_that_was_requested_without_edges_finishes_in_the_standard_bins(
    tmp_path, monkeypatch
):
    """The run stopped before the first of the evaluation's two halves."""
    monkeypatch.setattr(FewRoundRaCO, "score_moments", lambda _: (np.full(1, -5.0), np.ones(1)))
    folder = copied(tmp_path, "checkpoint-5")
    rows, out = folder / "rows.csv", folder / "stopped-at-check"
    asked = Job.load(folder / "job.toml", ["federation.min_sites=2"])
    manifest, _ = read_checkpoint(out / "checkpoint.safetensors")
    run = fit(asked, rows, split=3, out=out, resume=True)
    assert (run.report["training"], run.report["epsilon"]) == (manifest.training, 20)
    calibration = run.report["calibration"]
    assert calibration["edges"] == STANDARD_EDGES.tolist()
    scores = logit(run.predict(rows, scores=True)["score_yes"])
    counted = np.histogram(scores, [-np.inf, *STANDARD_EDGES, np.inf])[0]
    released = np.sum(calibration["classes"][0]["released"], axis=0)
    np.testing.assert_allclose(released, counted, atol=8 * calibration["noise"])


@pytest.mark.parametrize(("query", "column"), [(describe, "column"), (synthesize, "region")])
def test_a_stopped_query_finishes(tmp_path, query, column):
    folder = copied(tmp_path, "checkpoint-5")
    out = folder / f"stopped-{query.__name__}"
    manifest, _ = read_checkpoint(out / "checkpoint.safetensors")
    answer = query(folder / "job.toml", folder / "rows.csv", out=out, resume=True)
    assert answer.report["training"] == manifest.training
    assert answer.table[column].nunique() > 1


def test_an_additive_run_with_a_calibration_a_warm_start_and_a_description_opens_whole(tmp_path):
    folder = copied(tmp_path, "checkpoint-5")
    run, rows = Run.load(folder / "finished"), pd.read_csv(folder / "rows.csv")
    expected = pd.read_csv(folder / "predictions.csv")
    expected.columns = expected.columns.str.replace("probability", "score")
    found = run.predict(rows.head(20), risk=True, scores=True)
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(found["probability_yes"], found["risk"])
    assert run.evaluate(rows)["constraints"][0]["estimate"] <= 0.1
    assert run.job.descriptions == Job.load(folder / "described" / "job.toml").descriptions != ()
    run.save(folder / "again")
    assert Run.load(folder / "again").report == run.report


@pytest.mark.parametrize("name", ["described", "synthesized"])
def test_a_querys_report_is_read_whole(name):
    stored = json.loads((FIXTURES / "checkpoint-5" / name / "report.json").read_bytes())
    assert QueryReport.model_validate(stored).as_json() == stored


def test_a_serving_site_finishes_on_its_approval_and_snapshot(tmp_path):
    folder = copied(tmp_path, "checkpoint-5")
    site = folder / "serving" / "a" / "site.toml"
    spent, grid = statement(site).epsilon, DeployedGrid({"a": site}, app=Serving())
    job = Job.load(folder / "job.toml", ['federation.sites=["a"]'])
    run = RaCO.from_job(job).start(grid, out=folder / "serving" / "run", resume=True)
    assert run.evaluate(folder / "rows.csv")["accuracy"]["estimate"] > 0.7
    assert statement(site).epsilon == spent


def test_a_cache_keeps_its_embeddings(tmp_path):
    with cache.open_cache(copied(tmp_path, "checkpoint-5") / "embeddings", "made-up") as known:
        assert known.get(b"cell").tolist() == [0.5, -0.25]


@pytest.mark.parametrize("name", ["segmented", "strict/pure", "sites"])
def test_runs_with_clusters_a_delta_of_zero_or_sites_as_units_predict_as_they_did(name):
    folder = FIXTURES / "release-0.6"
    run, expected = Run.load(folder / name), pd.read_csv(folder / "expected.csv")[name]
    np.testing.assert_allclose(run.predict(folder / "rows.csv")["probability_yes"], expected)
    assert run.typed_report.total.model_dump() == run.report["total"]
    assert Run.load(folder / "strict").pure.report["delta"] == 0


@pytest.mark.parametrize("name", ["centres", "subspaces"])
def test_stored_clusters_hold_the_rows_that_they_did(name):
    folder = FIXTURES / "release-0.6"
    named = job(data={"columns": {"cluster": {"clusters": str(folder / name)}}})
    expected = pd.read_csv(folder / "expected.csv")[name]
    for each in (named, Job.load(folder / name / "job.toml")):
        parsed = ParsedTable(pd.read_csv(folder / "rows.csv"), each.data)
        assert (parsed.column("cluster") + 1).tolist() == expected.tolist()
        assert [(cost.kind, cost.epsilon) for cost in each.descriptions] == [("clustering", 1)]


@pytest.mark.parametrize(
    ("name", "ask", "changes"),
    [
        ("stopped", fit, []),
        ("stopped-pure", fit, ["privacy.delta=0"]),
        ("stopped-cluster", partial(cluster, k=2), []),
    ],
)
def test_a_checkpoint_of_version_7_finishes_its_own_plan(tmp_path, name, ask, changes):
    folder = copied(tmp_path, "release-0.6")
    manifest, _ = read_checkpoint(folder / name / "checkpoint.safetensors")
    asked = Job.load(folder / "job.toml", changes)
    report = ask(asked, folder / "rows.csv", split=2, out=folder / name, resume=True).report
    assert (report["training"], report["epsilon"]) == (manifest.training, 20)
    assert (folder / name / "pure").exists() == bool(changes)
