"""`synthesize`, beside NumPy's moments and scikit-learn's components and models."""

import tracemalloc
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial.chebyshev import chebvander
from sklearn.decomposition import PCA

from flower_raco import Job, UserError, describe, fit, synthesize
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.columns import Pairs, Singles
from flower_raco.data.adult import JOB
from flower_raco.job.planning import make_plan
from flower_raco.queries.asking import QueryCoordinator
from flower_raco.queries.synthesize import mixture

from helpers import COLUMNS, PARITY, exact_sums, job, summation_of, table


@pytest.fixture
def short_fit(monkeypatch):
    monkeypatch.setattr(mixture, "FIT_STEPS", 80)


def test_the_released_sums_are_the_chebyshev_moments_by_label():
    rows = table(200)
    rows.loc[:19, "age"] = np.nan
    asking = QueryCoordinator(
        "synthesize", job(data={"columns": {n: COLUMNS[n] for n in ("age", "sex")}})
    )
    plan = make_plan(asking.job, 1, stages_with=asking.stages)
    summation = summation_of(encode(rows, plan.data), plan)
    sums = exact_sums(summation, plan.release_in(1), Broadcast(summation.model.initial()))

    def blocks(own, weights):
        polynomials = chebvander((own["age"] - 49) / 31, len(weights))[:, 1:] * weights
        sexes = pd.get_dummies(own["sex"]).assign(empty=0).to_numpy(float)
        return np.column_stack([np.nan_to_num(polynomials), own["age"].isna()]), sexes

    for at, (_, own) in enumerate(rows.groupby("y")):
        singles, (age, sex) = np.hstack(blocks(own, Singles.weights)), blocks(own, Pairs.weights)
        np.testing.assert_allclose(sums["singles"][at], singles.sum(0), atol=1e-3)
        np.testing.assert_allclose(sums["pairs"][at], (age.T @ sex).ravel(), atol=3e-3)


@pytest.mark.integration
def test_synthetic_adult_trains_a_similar_model_and_has_its_components(adult):
    (rows, test), asked = adult, Job.load(JOB).replace(constraints=[])
    found = synthesize(asked, rows, split=3, seed=0)
    assert (len(found.table), found.warnings) == (pytest.approx(len(rows), abs=300), [])
    synthetic, real = fit(asked, found.table, seed=0), fit(asked, rows, seed=0)
    copied, exact = (run.evaluate(test)["accuracy"]["estimate"] for run in (synthetic, real))
    assert copied > exact - 0.012
    assert synthetic.report["accuracy"]["estimate"] == pytest.approx(exact, abs=0.02)

    features, loadings = real.encode(rows), found.components.query("component <= 5")
    truth = PCA(10).fit(features.astype(float))
    captured = (features @ loadings["loading"].to_numpy().reshape(5, -1).T).var(0).sum()
    assert captured > 0.95 * truth.explained_variance_[:5].sum()
    each = found.components.drop_duplicates("component")
    errors = (each["variance"] - truth.explained_variance_) / each["variance_noise"]
    assert 0.2 < errors[:5].abs().max() < 4
    low_rank = truth.components_.T * truth.explained_variance_ @ truth.components_
    ratio = np.linalg.norm(found.covariance - low_rank) / np.linalg.norm(found.covariance_noise)
    assert 0.5 < ratio < 2


@pytest.mark.usefixtures("short_fit")
def test_the_covariance_is_that_of_the_encoded_features_with_their_indicators():
    rows, asked = table(300), job(epsilon=np.inf)
    rows["age"] = rows["age"].mask(rows["score"] > 0.5)
    features = encode(rows, asked.data).inputs.dense()[:, :-1]
    found = synthesize(asked, rows).covariance
    assert list(found)[:4] == ["score", "score is empty", "age", "age is empty"]
    np.testing.assert_allclose(found, np.cov(features.T, bias=True), atol=1e-3)


@pytest.mark.usefixtures("short_fit")
def test_the_file_has_the_jobs_raw_columns_and_values(cli):
    rows = table(12_000, classes=3).assign(id=np.arange(12_000), day="2020-03-01")
    rows["region"] = rows["region"].replace("west", "=1+1")
    rows.loc[rows.index % 5 == 0, "score"] = np.nan
    rows.to_csv("a.csv", index=False, sep=";", decimal=",")
    columns = COLUMNS | {
        "region": {"categories": {"odd": ["=1+1"], "usual": "*"}},
        "band": {"from": "age", "bands": [40], "feature": False},
        "day": {"min": date(2020, 1, 1), "max": date(2020, 3, 31)},
    }
    data = {"classes": {"no": ["low", "mid"], "yes": ["high"]}, "person": "id", "decimal": ","}
    asked = job(PARITY | {"by": "band"}, data=data | {"columns": columns}, strategy={"steps": 2})
    Path("job.toml").write_text(asked.to_toml())
    shown = cli("synthesize", "job.toml", "a.csv", "--out", "made", "--rows", 5000, "--seed", 0)
    assert "SYNTHETIC" in shown.out
    assert "SYNTHETIC" in Path("made/report.html").read_text()
    made = pd.read_csv("made/synthetic.csv", sep=";", decimal=",")
    assert list(made) == ["score", "age", "region", "sex", "day", "id", "y"]
    assert (set(made["y"]), set(made["region"])) == ({"low", "high"}, {"'=1+1", "usual"})
    assert (made["age"].dtype, made["id"].nunique()) == (np.int64, 5000)
    assert made["score"].isna().mean() == pytest.approx(0.2, abs=0.03)
    assert made["score"].std() == pytest.approx(rows["score"].std(), abs=0.1)
    assert made["day"].mode()[0] == "2020-03-01"
    trained = cli("train", "job.toml", "made/synthetic.csv", "--out", "run")
    assert (trained.status, "warning" in trained.err) == (0, False)


@pytest.mark.usefixtures("short_fit")
def test_a_regressions_label_goes_with_its_features():
    data = {"label": "score", "range": [-4, 4], "columns": {"sex": COLUMNS["sex"]}}
    made = synthesize({"data": data, "privacy": job().privacy}, table(8000), seed=0).table
    assert made.groupby("sex")["score"].mean().tolist() == pytest.approx([0, 0.6], abs=0.15)


@pytest.mark.usefixtures("short_fit")
def test_wide_bounds_and_few_rows_give_warnings():
    wide = job(data={"columns": COLUMNS | {"age": {"min": -1e6, "max": 1e6}}})
    (warning,) = synthesize(wide, table(20_000), seed=0).warnings
    assert "'age' fill only a small part" in warning
    assert "score better" in synthesize(job(), table(300), seed=0).warnings[0]


@pytest.mark.parametrize("query", [describe, synthesize])
@pytest.mark.parametrize(
    ("names", "rows", "epsilon"),
    [
        (COLUMNS, 2, 0.001),
        (["sex"], 40, 1.0),
        (["sex", "region"], 40, 1.0),
        (["score"], 3, np.inf),
        (COLUMNS, 500, 1000.0),
    ],
)
def test_any_size_and_budget_gives_whole_files(monkeypatch, tmp_path, query, names, rows, epsilon):
    monkeypatch.setattr(mixture, "FIT_STEPS", 5)
    asked = job(data={"columns": {name: COLUMNS[name] for name in names}}, epsilon=epsilon)
    found = query(asked, table(rows), out=tmp_path / "out", seed=1)
    assert ("NOT PRIVATE" in repr(found), len(found.table) > 0) == (True, True)
    assert "nan" not in (tmp_path / "out" / "report.html").read_text()


def test_a_wide_tables_terms_are_formed_a_few_rows_at_a_time():
    columns = {f"x{at}": {"from": "age", "min": 0, "max": 100} for at in range(200)}
    asking = QueryCoordinator("synthesize", job(data={"columns": columns}))
    plan = make_plan(asking.job, 1, stages_with=asking.stages)
    summation = summation_of(encode(table(3000), plan.data), plan)
    tracemalloc.start()
    exact_sums(summation, plan.release_in(1), Broadcast(summation.model.initial()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3000 * 200 * 25 * 8  # What one copy of all the rows' terms would take.


@pytest.mark.usefixtures("short_fit")
def test_odd_names_are_read_back_and_a_band_out_of_reach_gives_a_warning(tmp_path):
    names = {"age": "+/- d", "score": "Blood\npressure"}
    columns = {new: COLUMNS[old] for old, new in names.items()}
    columns["old"] = {"from": "+/- d", "bands": [85], "feature": False}
    asked = job(data={"columns": columns}, strategy={"steps": 2})
    made = synthesize(asked, table(8000).rename(columns=names), out=tmp_path / "made", seed=0)
    assert made.warnings == ["A band of 'old' lies beyond the bounds of '+/- d', and has no rows."]
    assert fit(asked, tmp_path / "made" / "synthetic.csv").report["records"] > 7000


def test_too_much_is_refused_before_anything_is_spent():
    with pytest.raises(UserError, match="rows must be"):
        synthesize(job(), table(), rows=10**9)
    polish = {"encoding": "cp1252", "columns": {"region": {"categories": ["north", "Łódź"]}}}
    with pytest.raises(UserError, match="cannot hold 'Łódź'"):
        synthesize(job(data=polish), table())
    alike = dict.fromkeys(["a b", "a  b"], COLUMNS["age"])
    with pytest.raises(UserError, match="apart from spacing"):
        synthesize(job(data={"columns": alike}), table())
    many = {name: {"categories": list(range(1500))} for name in ("score", "age")}
    with pytest.raises(UserError, match="merge categories"):
        synthesize(job(data={"columns": many}), table(50).assign(score=1))
