"""The `pairs` model finds planted interactions, and every use of a run allows for them."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit
from sklearn.ensemble import HistGradientBoostingClassifier

import flower_raco as raco
from flower_raco.core.base import exact
from flower_raco.core.base.device import Device
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.models.pairs import Pairs, joined_parameters, split_parameters
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import (
    COLUMNS,
    PARITY,
    DeployedGrid,
    Serving,
    approve,
    exact_sums,
    job,
    make_sites,
    stop_after,
    summation_of,
    table,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAIRS = {"kind": "pairs", "interactions": 12}
BEYOND_ADDITIVE = 0.77
"""An accuracy that only a model with the planted interaction reaches."""


def planted(rows, seed=0, classes=2):
    """Being over 49 raises the risk in the west, and lowers it elsewhere."""
    found, rng = table(rows, seed, classes), np.random.default_rng(seed + 1)
    together = np.where((found["age"] > 49) == (found["region"] == "west"), 1.5, -1.5)
    merit = found["score"] + together + rng.logistic(size=rows)
    if classes == 3:
        return found.assign(y=np.array(["low", "mid", "high"])[np.digitize(merit, [-1, 1.5])])
    return found.assign(y=np.where(merit > 0, "yes", "no"))


ROWS, NEW = planted(6000), planted(6000, 5)


def pairs_job(*constraints, model=PAIRS, **settings):
    return job(*constraints, **settings).replace(model=model)


@cache
def trained():
    return raco.fit(pairs_job(), ROWS, seed=0)


def accuracy(run, rows=NEW):
    return (run.predict(rows)["prediction"] == rows["y"]).mean()


def logits(run, rows):
    return logit(run.predict(rows, scores=True)["score_yes"].to_numpy())


def interactions_of(run):
    return split_parameters(run.job.data, run.parameters)[1]


def test_it_matches_boosted_trees_where_the_additive_model_cannot():
    features = [pd.get_dummies(rows.drop(columns="y")) for rows in (ROWS, NEW)]
    trees = HistGradientBoostingClassifier(max_iter=30).fit(features[0], ROWS["y"])
    additive = raco.fit(pairs_job(model={"kind": "additive"}), ROWS, seed=0)
    assert accuracy(trained()) > trees.score(features[1], NEW["y"]) - 0.015
    assert accuracy(additive) < BEYOND_ADDITIVE - 0.03
    assert trained().report["exchanges"] == additive.report["exchanges"] == 20
    low, high = trained().report["accuracy"]["interval"]
    assert low < accuracy(trained(), ROWS) < high


def test_three_classes_gain_too():
    rows, new = planted(6000, classes=3), planted(3000, 5, classes=3)
    kinds = PAIRS, {"kind": "additive"}
    pairs, additive = (raco.fit(pairs_job(classes=3, model=m), rows, seed=0) for m in kinds)
    assert accuracy(pairs, new) > accuracy(additive, new) + 0.04
    assert set(pairs.effects().dropna(subset="with_column")["class"]) == {"low", "mid", "high"}


def test_the_new_sums_agree_with_pandas_on_both_array_libraries():
    plan, rows = make_plan(pairs_job(), 1), ROWS[:300]
    schema, shapes = plan.data, Interactions.shapes(plan.data)
    groups, factors = np.zeros(shapes["groups"]), np.zeros(shapes["factors"])
    groups[0, 64:128], groups[1, :4] = 1, [0, 0, 1, 0]
    factors[0, 0, :2], factors[0, 1, :2] = [-0.5, 0.5], [-0.25, 1]
    pairs = np.resize([0, 1], shapes["pairs"])
    chosen = Interactions(np.array([1, 2, 0, 3]), groups, pairs, factors)
    parameters = joined_parameters(np.zeros((1, schema.width)), chosen)
    names = "picked_sizes", "pair_residuals", "interaction_moments"
    parts = [Part(statistic=name, share=0.3) for name in names]
    release = Release(name="both", parts=parts, noise_multiplier=1.0)
    sums, with_torch = (
        exact_sums(
            summation_of(encode(rows, schema), plan, Pairs(schema, device)),
            release,
            Broadcast(parameters, residual_norm=0.5, interaction_norm=0.5),
        )
        for device in (None, Device("cpu"))
    )
    is_old, is_west = rows["age"] >= 49, rows["region"] == "west"
    residuals = pd.Series(np.where(rows["y"] == "yes", -1, 1)).groupby([is_old, is_west]).sum()
    assert sums["pair_residuals"][0, 0, :2, :2] == pytest.approx(residuals.unstack(), abs=1e-5)
    assert sums["picked_sizes"][:2, 1].tolist() == [is_old.sum(), is_west.sum()]
    feature = np.where(is_old, 0.5, -0.5) * np.where(is_west, 1, -0.25) / 0.5
    moments = sums["interaction_moments"]
    assert moments[0, 0] == pytest.approx(0.9 * (feature**2).sum(), rel=1e-3)
    assert moments[0, -1] == pytest.approx(0.3 * feature.sum(), abs=300 * 2**16 * exact.UNIT)
    for name, values in sums.items():
        np.testing.assert_array_equal(with_torch[name], values)


def test_the_effects_add_up_to_the_logit_and_the_planted_pair_is_the_largest():
    effects, rows = trained().effects(), NEW[:40]
    own, pairs = effects[effects["with_column"].isna()], effects.dropna(subset="with_column")

    def holds(label, cell):
        if isinstance(cell, str):
            return cell in label.split(", ")
        low, high = label.replace("below", "-inf to").replace("from", "inf to").split(" to ")
        return float(high) <= cell if low == "inf" else float(low) <= cell < float(high)

    def total(row):
        found = 0.0
        for name, effect in own.dropna(subset="value").groupby("column"):
            if isinstance(row[name], str):
                found += effect.set_index("value")["effect"][row[name]]
            else:
                found += np.interp(row[name], effect["value"].astype(float), effect["effect"])
        for cell in pairs.itertuples():
            if holds(cell.value, row[cell.column]) and holds(
                cell.with_value, row[cell.with_column]
            ):
                found += cell.effect
        return found

    assert np.ptp(logits(trained(), rows) - rows.apply(total, axis=1)) < 1e-6
    largest = pairs.loc[pairs["effect"].abs().idxmax()]
    assert (largest["column"], largest["with_column"]) == ("age", "region")
    assert largest["low"] * largest["high"] > 0
    assert "region by age" in trained().files()["report.html"].replace(
        "age by region", "region by age"
    )


def test_an_interaction_is_a_reason_for_both_of_its_columns():
    cells = {"score": 0.3, "sex": "F", "age": [70, 25, 25], "region": ["west", "north", "west"]}
    reasons = trained().predict(pd.DataFrame(cells), reasons=2)[["reason_1", "reason_2"]]
    assert set(reasons.loc[0]) == {"age", "region"}
    assert "region" in set(reasons.loc[1])
    assert "region" not in set(reasons.loc[2])


@pytest.mark.parametrize("kind", ["additive", "pairs"])
@pytest.mark.parametrize("epsilon", [1.0, np.inf])
def test_a_constant_column_is_no_reason_and_is_in_no_pair(kind, epsilon):
    data = {"columns": COLUMNS | {"same": {"min": 0, "max": 10}}}
    asked = pairs_job(model={"kind": kind}, data=data, epsilon=epsilon)
    for seed in range(3 if epsilon == 1 else 1):
        run = raco.fit(asked, ROWS.assign(same=1), seed=seed)
        reasons = run.predict(NEW.assign(same=1), reasons=5).filter(like="reason")
        assert "same" not in set(reasons.to_numpy().flat) | set(
            run.effects().get("with_column", ())
        )
        assert reasons["reason_1"][logits(run, NEW.assign(same=1)) > 1].notna().all()


def test_a_saved_run_and_its_torch_module_predict_alike(tmp_path):
    trained().save(tmp_path)
    loaded = raco.Run.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.predict(NEW), trained().predict(NEW))
    outputs = loaded.module()(torch.from_numpy(loaded.encode(NEW))).detach().numpy()[:, 0]
    np.testing.assert_allclose(expit(outputs), expit(logits(loaded, NEW)), atol=1e-5)
    assert loaded.predict(NEW[:0]).empty


def test_a_monotone_column_stays_monotone():
    columns = COLUMNS | {"age": COLUMNS["age"] | {"monotone": "increasing"}}
    run = raco.fit(pairs_job(data={"columns": columns}), ROWS, seed=0)
    for _, row in NEW[:20].iterrows():
        ages = pd.DataFrame([row] * 63).assign(age=range(18, 81))
        assert np.diff(logits(run, ages)).min() > -1e-9


def test_a_constraint_holds():
    run = raco.fit(pairs_job(PARITY | {"on": "records"}), ROWS, seed=0)
    rates = (run.predict(ROWS)["prediction"] == "yes").groupby(ROWS["sex"]).mean()
    assert np.ptp(rates) <= 0.05
    assert accuracy(run) > BEYOND_ADDITIVE


def test_a_warm_start_keeps_the_interactions_and_a_validation_measures_them():
    updated = raco.fit(pairs_job(), planted(1000, 9), start=trained(), seed=0)
    was, now = interactions_of(trained()), interactions_of(updated)
    np.testing.assert_array_equal(now.factors[was.is_used], was.factors[was.is_used])
    np.testing.assert_array_equal(now.groups, was.groups)
    assert accuracy(updated) > accuracy(trained()) - 0.01
    low, high = raco.validate(job(), NEW, run=updated, seed=0).report["accuracy"]["interval"]
    assert low < accuracy(updated) < high < low + 0.05
    with pytest.raises(raco.UserError, match=r"model\.interactions was 12 and is 100"):
        raco.fit(pairs_job(model={"kind": "pairs"}), ROWS, start=trained())


def test_adapting_keeps_the_interactions():
    adapted = raco.adapt(trained(), planted(1000, 9))
    np.testing.assert_array_equal(interactions_of(adapted).flat, interactions_of(trained()).flat)
    assert accuracy(adapted) > accuracy(trained()) - 0.01


@pytest.mark.parametrize("rounds", [7, 9])
def test_a_run_that_stops_during_the_search_resumes_to_the_same_model(tmp_path, rounds):
    with pytest.raises(KeyboardInterrupt):
        raco.fit(pairs_job(), ROWS, seed=0, out=tmp_path, progress=stop_after(rounds))
    resumed = raco.fit(pairs_job(), ROWS, seed=0, out=tmp_path, resume=True)
    np.testing.assert_array_equal(resumed.parameters, trained().parameters)


@pytest.mark.integration
def test_serving_sites_find_the_interaction_though_one_drops_out(tmp_path):
    tables = {name: planted(3000, seed) for seed, name in enumerate("abc")}
    paths = make_sites(tmp_path, tables, epsilon=5.0)
    asked = pairs_job(federation={"sites": list(tables), "min_sites": 2}, epsilon=3.0)
    approve(paths, asked)
    grid = DeployedGrid(paths, app=Serving())
    grid.meddle = lambda at, sent, deliver: (
        None if at == 2 and len(grid.traffic) > 23 else deliver(sent)
    )
    run = raco.RaCO.from_job(asked).start(grid, timeout=1)
    assert [(each["site"], each["release"]) for each in run.report["left"]] == [
        ("c", "search_step")
    ]
    assert accuracy(run) > BEYOND_ADDITIVE


@pytest.mark.integration
def test_a_frontier_and_a_search_train_pairs_models():
    swept = raco.frontier(pairs_job(PARITY, epsilon=3.0), ROWS, [0.1], seed=0)
    searched = raco.tune(pairs_job(epsilon=3.0), ROWS, {"strategy.steps": [8, 17]}, seed=0)
    assert min(map(accuracy, [*swept.points.values(), searched])) > BEYOND_ADDITIVE


def test_a_tiny_table_with_blanks_gives_a_finite_model():
    rows = planted(60).assign(age=lambda found: found["age"].mask(found.index % 2 == 0), sex="F")
    assert np.isfinite(logits(raco.fit(pairs_job(), rows, seed=0), NEW)).all()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"strategy": {"name": "qop"}}, "only the default variant of raco"),
        ({"strategy": {"name": "adaptive-clipping"}}, "only the default variant of raco"),
        ({"strategy": {"steps": 4}}, "steps"),
        ({"data": {"columns": {"age": COLUMNS["age"]}}}, "needs two features"),
        ({"model": {"kind": "pairs", "interactions": 201}}, "interactions"),
        ({"model": {"kind": "additive", "interactions": 5}}, 'only kind = "pairs"'),
    ],
)
def test_a_job_that_cannot_have_pairs_is_refused(tables, message):
    with pytest.raises(raco.UserError, match=message):
        pairs_job(**tables)
