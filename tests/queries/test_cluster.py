"""The query `cluster`, and its clusters as a job's group column."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score, recall_score

from flower_raco import (
    DataWarning,
    Job,
    RaCO,
    RaCOClassifier,
    Recall,
    Run,
    UserError,
    cluster,
    describe,
    fit,
    simulation_apps,
    synthesize,
    validate,
)
from flower_raco.audit.audit import audit
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.queries.asking import QueryCoordinator
from simulations.clusters import planted

from helpers import (
    DeployedGrid,
    Serving,
    approve,
    edit,
    job,
    make_sites,
    statement,
    stop_after,
)
from simulated import context_with, simulated_grid

SECTIONS, ROWS = planted(6000, 0)
JOB = Job(**SECTIONS)
FLOOR = Recall(by=("cluster",), bound=0.6)
EXACT = {"epsilon": math.inf, "delta": 1e-5}


@pytest.fixture(scope="module")
def found():
    return cluster(JOB, ROWS, k=3)


def test_without_noise_the_table_is_pandas_summary_of_the_assigned_rows():
    exact = cluster(JOB.replace(privacy=EXACT), ROWS, k=3, split=2)
    by_cluster = ROWS.groupby(exact.assign(ROWS))
    assert exact.table["size"].tolist() == by_cluster.size().tolist()
    assert exact.table["size"].is_monotonic_decreasing
    np.testing.assert_allclose(exact.table["share_1"], by_cluster["ill"].mean(), atol=1e-4)
    age = re.search(r"age is about (\S+)", exact.table["sets_it_apart"][2])[1]
    assert float(age) == pytest.approx(by_cluster["age"].mean()[3], abs=0.05)
    assert adjusted_rand_score(exact.assign(ROWS) == 3, ROWS["planted"]) > 0.95


def test_the_query_takes_twenty_exchanges_and_its_epsilon(found):
    assert (found.report["exchanges"], found.report["epsilon"]) == (20, 1)
    assert found.table["size"].sum() == pytest.approx(6000, abs=200)


def test_categories_blanks_and_dates_are_named_in_their_own_terms():
    random, rows = np.random.default_rng(0), 4000
    kind = random.integers(2, size=rows)
    cells = pd.DataFrame(
        {
            "plan": np.where(kind, "=gold", "<b>free"),
            "joined": np.where(kind, "2021-03-01", "2011-03-01"),
            "income": np.where(kind, np.nan, 30_000.0),
            "y": kind,
        }
    )
    columns = {
        "plan": {"categories": ["=gold", "<b>free"]},
        "joined": {"min": "2010-01-01", "max": "2022-01-01"},
        "income": {"min": 0, "max": 100_000},
    }
    sections = {"data": {"label": "y", "classes": [0, 1], "columns": columns}, "privacy": EXACT}
    exact = cluster(sections, cells, k=2)
    texts = " ".join(exact.table["sets_it_apart"])
    for words in ("plan is =gold in 100%", "joined is about 2021-03", "income is empty in 100%"):
        assert words in texts
    assert "<b>free" not in exact.files()["report.html"]


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("rows", [0, 3, 500])
@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_a_small_table_with_blanks_and_a_rare_outcome_gives_an_honest_page(rows, rank):
    small = ROWS[: max(rows, 1)].assign(ill=lambda each: (each.index % 50 == 0).astype(int))
    small = small.assign(age=small["age"].mask(small.index % 5 == 1))
    answer = cluster(JOB, small if rows else [small, small[:0]], k=12, rank=rank, seed=0)
    assert "may be empty" in answer.warnings[0]
    assert "no column differs clearly" in answer.files()["report.html"]
    assert answer.assign(ROWS).between(1, 12).all()


def numbers_job(names, **privacy):
    columns = {name: {"min": 0, "max": 100} for name in names}
    return {"data": {"label": "y", "classes": [0, 1], "columns": columns}} | {
        "privacy": {"epsilon": 1.0, "delta": 1e-5} | privacy
    }


def test_rows_with_blanks_are_not_clipped_out_of_a_profile():
    random = np.random.default_rng(0)
    is_old, b = random.random(6000) < 0.5, random.normal(50, 3, 6000)
    rows = pd.DataFrame({"a": random.normal(10 + 80 * is_old, 3), "b": b, "y": 0})
    rows = rows.assign(b=rows["b"].mask(is_old & (random.random(6000) < 0.3)))
    texts = " ".join(cluster(numbers_job("ab"), rows, k=2, seed=0).table["sets_it_apart"])
    shares = [int(each) for each in re.findall(r"b is empty in (\d+)%", texts)]
    assert max(shares) == pytest.approx(30, abs=3)


def test_a_rare_outcomes_share_comes_with_an_interval_that_covers_it():
    rows, covered = ROWS[:400].assign(ill=(np.arange(400) % 30 == 0).astype(int)), []
    for seed in range(10):
        answer = cluster(JOB, rows, k=3, seed=seed)
        true = rows.groupby(answer.assign(rows))["ill"].mean()
        known = answer.table.set_index("cluster").assign(true=true).dropna()
        covered += list((known["share_1"] - known["true"]).abs() <= 2 * known["class_noise"])
    assert len(covered) > 15
    assert np.mean(covered) >= 0.9
    assert re.search(r"1: \d+% to \d+%", answer.files()["report.html"])


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_absent_classes_take_no_share_from_the_one_that_a_cluster_has():
    asked, covered = numbers_job("a"), []
    asked["data"]["classes"] = [*range(77)]
    rows = pd.DataFrame({"a": np.resize([10, 90], 5000), "y": np.resize([0, 0, 0, 1], 5000)})
    for seed in range(10):
        found = cluster(asked, rows, k=2, seed=seed).table
        errors = np.abs(np.sort(found["share_0"]) - [0.5, 1])
        covered += list(errors <= 2 * found["class_noise"])
    assert np.mean(covered) >= 0.9


def test_a_cluster_of_part_of_one_person_has_its_own_shares():
    rows = pd.DataFrame({"a": [10, 90], "y": [0, 1]})
    asked = numbers_job("a", **EXACT)
    asked["data"]["person"] = "@site"
    assert sorted(cluster(asked, rows, k=2).table["share_1"]) == [0, 1]


def test_columns_of_noise_and_constant_columns_are_not_named():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.integers(200, size=(3000, 3)), columns=[*"uvw"])
    rows = rows.assign(b=random.uniform(0, 100, 3000), c=50, d=50, y=0)
    asked = numbers_job("bcd")
    lines = cluster(asked, rows, k=2, rank=1, seed=0).table["sets_it_apart"]
    assert set(re.findall("varies most in (.*)", "\n".join(lines))) == {"b"}
    asked["data"]["columns"] |= {name: {"categories": [*range(200)]} for name in "uvw"}
    for seed in range(3):
        texts = " ".join(cluster(asked, rows, k=6, seed=seed).table["sets_it_apart"])
        assert not re.search(r"\b[uvw] is", texts)


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_a_small_but_clear_difference_is_named():
    rows = pd.DataFrame({"a": np.resize([2, 8], 200), "y": 0})
    texts = cluster(numbers_job("a", **EXACT), rows, k=2).table["sets_it_apart"]
    assert sorted(texts) == ["a is about 2 (all: 5)", "a is about 8 (all: 5)"]


def test_a_job_with_no_room_for_more_clusters_is_refused_before_any_round(found):
    column = found.job.data.columns["cluster"]
    columns = JOB.data.columns | dict.fromkeys("wxyz", column)
    full = JOB.replace(data=JOB.data.as_table() | {"columns": columns})
    with pytest.raises(UserError, match=r"could not be added to this job.*at most 4"):
        cluster(full, ROWS, k=2, progress=stop_after(1))


def test_the_classifier_refuses_clusters_whose_cost_it_would_lose(found):
    classifier = RaCOClassifier(constraints=[FLOOR], groups={"cluster": {"clusters": "segments"}})
    with pytest.raises(UserError, match="cannot take clusters"):
        classifier.fit(ROWS[["age"]], ROWS["ill"], sensitive_features=found.assign(ROWS))


def test_a_regression_has_clusters_without_classes():
    data = SECTIONS["data"] | {"classes": (), "range": [0, 1]}
    answer = cluster(SECTIONS | {"data": data}, ROWS, k=2)
    assert not answer.table.filter(like="share_").size
    assert "What sets it apart" in repr(answer)


def test_embedded_text_is_clustered_and_makes_a_group(text_encoder):
    texts = np.resize(["the card was lost", "pay my bill"], 600)
    rows = pd.DataFrame({"note": texts, "y": np.arange(600) % 3 == 0})
    data = {
        "label": "y",
        "classes": [False, True],
        "columns": {"note": {"text": str(text_encoder)}},
    }
    answer = cluster({"data": data, "privacy": EXACT}, rows, k=2)
    assert adjusted_rand_score(answer.assign(rows), texts) == 1
    scored = rows.assign(score=0.9)
    report = validate(answer.job.replace(constraints=[FLOOR]), scored, scores="score").report
    assert [each["records"] for each in report["groups"]][:2] == [300, 300]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"k": k}, "k, the number of clusters, must be") for k in (1, 101, 2.0, True, None)),
        ({"k": 2, "rank": 0}, "rank must be an integer"),
        ({"k": 2, "rank": 4}, "rank must be below the number of features, which is 4"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        cluster(JOB, ROWS, **options)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("stop", [2, 10, 19])
def test_a_resumed_query_is_the_one_that_was_never_stopped(tmp_path, rank, stop):
    options = {"k": 3, "rank": rank, "seed": 1, "split": 2}
    with pytest.raises(KeyboardInterrupt):
        cluster(JOB, ROWS, out=tmp_path, progress=stop_after(stop), **options)
    with pytest.raises(UserError, match="another job"):
        cluster(JOB, ROWS, out=tmp_path, resume=True, **options | {"k": 4})
    resumed = cluster(JOB, ROWS, out=tmp_path, resume=True, **options)
    whole = cluster(JOB, ROWS, **options)
    assert resumed.table.equals(whole.table)
    assert resumed.assign(ROWS).equals(whole.assign(ROWS))


def test_a_job_names_the_folder_and_then_needs_it_no_more(found, tmp_path):
    found.save(tmp_path / "segments")
    declared = JOB.to_toml() + '[data.columns.segment]\nclusters = "segments"\n'
    (tmp_path / "job.toml").write_text(declared)
    loaded = Job.load(tmp_path / "job.toml").replace(
        constraints=[Recall(by=("segment",), bound=0.6)]
    )
    run = fit(loaded, ROWS, out=tmp_path / "run")
    assert Job.load(tmp_path / "segments" / "job.toml") == found.job
    shutil.rmtree(tmp_path / "segments")
    assert (run.report["total"]["epsilon"], run.report["epsilon"]) == (2, 1)
    assert "in total with 1 clustering" in repr(run).replace("\n", " ")
    stored = Run.load(tmp_path / "run")
    assert stored.job == run.job
    predicted = stored.predict(ROWS.drop(columns="ill"))["prediction"]
    recalls = [
        recall_score(own["ill"], predicted[own.index])
        for _, own in ROWS.groupby(found.assign(ROWS))
    ]
    assert stored.evaluate(ROWS)["constraints"][0]["estimate"] == pytest.approx(min(recalls))
    with pytest.raises(UserError, match="holds no clusters"):
        Job.load(tmp_path / "job.toml")


def test_the_cost_cannot_be_left_behind_by_copying_only_the_column(found):
    strategy = RaCO(data=found.job.data, privacy=JOB.privacy)
    assert [each.kind for each in strategy.job.descriptions] == ["clustering"]
    twice = fit(found.job, ROWS, start=fit(found.job, ROWS))
    assert twice.report["total"]["epsilon"] == 3
    drafted = cluster(JOB.with_changes(["data.drafted=true"]), ROWS, k=2).job
    assert fit(drafted.with_changes(["data.drafted=false"]), ROWS).report["conditional"]
    assert fit(cluster(JOB, ROWS, k=2, seed=0).job, ROWS).report["total"] is None


def test_a_validation_shows_the_cluster_in_which_a_model_fails(found):
    scored = ROWS.assign(score=np.where(ROWS["planted"], 0.1, 0.1 + 0.8 * ROWS["ill"]))
    report = validate(found.job.replace(constraints=[FLOOR]), scored, scores="score").report
    (result,) = report["constraints"]
    assert result["verdict"] == "missed"
    assert str(found.assign(ROWS[ROWS["planted"]]).mode()[0]) in result["worst"]
    assert report["total"]["epsilon"] == 2


def test_the_other_queries_and_splits_take_a_job_with_clusters(found, monkeypatch):
    monkeypatch.setattr("flower_raco.queries.synthesize.mixture.FIT_STEPS", 5)
    with_floor = found.job.replace(constraints=[FLOOR])
    assert (
        describe(with_floor, ROWS).job.data.columns["cluster"] == found.job.data.columns["cluster"]
    )
    assert describe(found.job, ROWS, by="cluster").report["total"]["epsilon"] == 2
    assert list(synthesize(with_floor, ROWS, rows=9).table) == [*JOB.data.columns, "ill"]
    assert cluster(found.job, ROWS, k=2).column == "cluster'"
    assert fit(found.job, ROWS, split="cluster").report["site_names"] == ["1", "2", "3"]


def test_a_clustered_column_is_read_and_checked_even_if_the_model_ignores_it(found):
    columns = {name: found.job.data.columns[name] for name in ("marker", "cluster")}
    narrow = found.job.replace(data=found.job.data.as_table() | {"columns": columns})
    with pytest.raises(UserError, match="no column 'age'"):
        fit(narrow, ROWS.drop(columns="age"))
    with pytest.warns(DataWarning, match="'age' is empty in every row"):
        run = fit(narrow, ROWS.assign(age=None))
    assert len(run.predict(ROWS[["marker"]])) == len(ROWS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feature": True}, "are no feature"),
        ({"clusters": 4}, "do not fit their columns"),
        ({"forms": "not base64"}, "do not fit their columns"),
        ({"queries": []}, "queries"),
        ({"queries": [{"id": "x"}]}, "id"),
        ({"from": "age"}, "no categories, bounds or `from`"),
        ({"columns": {"ill": {"min": 0, "max": 1}}}, "which is the label"),
    ],
)
def test_a_damaged_column_is_refused(found, change, message):
    column = json.loads(found.files()["clusters.json"])["column"] | change
    data = SECTIONS["data"] | {"columns": SECTIONS["data"]["columns"] | {"cluster": column}}
    with pytest.raises(UserError, match=message):
        fit(SECTIONS | {"data": data}, ROWS)


def test_flowers_simulation_gives_the_clusters_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("flower_raco.coordinator.sites.SETTLE_SECONDS", 0)
    config = {
        "query": "cluster",
        "k": 3,
        "rank": "",
        "data": "rows",
        "seed": 2,
        "out": str(tmp_path),
    }
    server, client = simulation_apps(JOB, lambda _: ROWS)
    server(simulated_grid(client, 2, config), context_with(config))
    expected = cluster(JOB, ROWS, k=3, split=2, seed=2)
    assert pd.read_csv(tmp_path / "answer.csv")["size"].equals(expected.table["size"])


@pytest.mark.integration
def test_serving_sites_approve_the_query_and_then_a_floor_in_each_cluster(cli, tmp_path):
    paths = make_sites(tmp_path, {"a": ROWS[:3000], "b": ROWS[3000:]})
    asked = JOB.replace(federation={"sites": ["a", "b"]})
    Path("job.toml").write_text(asked.to_toml())
    for path in paths.values():
        edit(path, "max_rows = 100000", "max_rows = 3000")
        assert cli("site", "approve", "job.toml", "cluster", "--k", 3, "--site", path).status == 0
    grid = DeployedGrid(paths, app=Serving())
    with pytest.raises(UserError, match="not approved"):
        QueryCoordinator("cluster", asked, k=4).run(grid, Waiting(0), None)
    answer = QueryCoordinator("cluster", asked, k=3).run(grid, Waiting(), None)
    trained = answer.job.replace(constraints=[FLOOR])
    Path("job.toml").write_text(trained.to_toml())
    shown = cli("site", "approve", "job.toml", "--site", paths["a"]).out
    assert "3 clusters, computed at the site from" in " ".join(shown.split())
    approve(paths, trained)
    assert RaCO.from_job(trained).start(grid).report["total"]["epsilon"] == 2
    assert statement(paths["a"]).epsilon == pytest.approx(2, abs=0.01)


def audited(rank, **data):
    query = QueryCoordinator("cluster", job(data=data), k=2, rank=rank)
    return audit(query.job, 2, rounds=80, stages=query.stages, crowd=200)


@pytest.mark.integration
@pytest.mark.parametrize("options", [{"rank": None}, {"rank": 2, "person": "id"}])
def test_the_query_passes_the_audit_and_most_of_its_epsilon_is_found(options):
    assert 0.7 <= audited(**options).audited_epsilon <= 1


@pytest.mark.integration
@pytest.mark.parametrize("statistic", [name for name in STATISTICS if name.startswith("cluster_")])
def test_the_audit_catches_a_sum_with_too_small_a_sensitivity(monkeypatch, statistic):
    monkeypatch.setattr(STATISTICS[statistic], "sensitivity", lambda *_: 1 / 6)
    assert audited(2).is_exceeded
