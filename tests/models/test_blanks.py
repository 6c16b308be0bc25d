"""Blanks: their indicators, the effect of those that training never saw, and the warning."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Array, ArrayRecord
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from flower_raco import Job, RaCO, Run, UserError, adapt, fit
from flower_raco.core.base.errors import DataWarning
from flower_raco.core.records.encoding import encode
from flower_raco.job.job import as_job
from flower_raco.job.planning import make_plan
from flower_raco.run.anchor import anchor_of
from flower_raco.run.warm_start import WarmStart

from helpers import COLUMNS, DeployedGrid, job, make_sites, quick_job, stop_after, table

FIXTURES = Path(__file__).parent.parent / "fixtures"
PUBLISHED_QOP = {"name": "qop", "variant": "published", "assume_interpolation": True}
MODELS = {"linear": {}, "additive": {"kind": "additive"}, "mlp": {"kind": "mlp", "hidden": [4]}}


def blanked(rows, column, probability, seed=0):
    is_blank = np.random.default_rng(seed).random(len(rows)) < probability
    return rows.assign(**{column: rows[column].mask(is_blank)})


def with_informative_blanks(count, seed=0):
    """Rows whose age is blank far more often for positives."""
    rows = table(count, seed)
    return blanked(rows, "age", np.where(rows["y"] == "yes", 0.6, 0.1), seed + 1)


def numbers(count):
    return {"columns": {f"x{at}": {"min": 0, "max": 1} for at in range(count)}}


def warnings_of(run, rows):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.predict(rows)
    return [str(each.message) for each in caught if "in training" in str(each.message)]


@pytest.fixture(scope="module")
def trained():
    return fit(job(epsilon=3.0), with_informative_blanks(6000), seed=0)


def test_the_features_by_hand():
    schema = job().data
    rows = table(3).astype(object).assign(score=[2, None, "?"], age=[18, 80, ""])
    found = encode(rows.assign(region="west", sex="F"), schema).inputs.dense()
    np.testing.assert_array_equal(found[:, :4], [[0.5, 0, -1, 0], [0, 1, 1, 0], [0, 1, 0, 1]])
    assert schema.indicators == {"score": 1, "age": 3}


def test_which_jobs_have_indicators():
    own = torch.nn.LazyLinear(2)
    assert all(job().replace(model=model).data.indicators for model in MODELS.values())
    assert not job().replace(model={"indicators": False}).data.indicators
    assert not job(strategy=PUBLISHED_QOP, data={"rows": 9}).data.indicators
    assert not as_job(job().with_changes([]), own).data.indicators
    assert as_job(job().with_changes(["model.indicators=true"]), own).data.indicators
    with pytest.raises(UserError, match=r"model\.indicators: must be true, false"):
        job().with_changes(["model.indicators=1"])


def test_by_default_they_take_no_table_past_the_width_that_can_be_whitened():
    widths = [job(data=numbers(count)).data.width for count in (999, 1500, 2500)]
    assert widths == [1999, 1501, 5001]
    plan = make_plan(job(data=numbers(1500)), 1)
    assert "moments" in plan.spans(plan.release_in(1))


def test_an_informative_blank_is_learnt_as_by_scikit_learn(trained):
    def plain(rows):
        filled = rows[["score"]].assign(age=rows["age"].fillna(49) / 31, blank=rows["age"].isna())
        return filled.join(pd.get_dummies(rows[["region", "sex"]]))

    rows, new = with_informative_blanks(6000), with_informative_blanks(4000, seed=5)
    peer = LogisticRegression().fit(plain(rows), rows["y"]).decision_function(plain(new))
    assert roc_auc_score(new["y"], trained.risk(new)) > roc_auc_score(new["y"], peer) - 0.005


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_a_blanks_effect_is_what_it_adds_to_the_logit(kind, trained):
    asked = job().replace(model={"kind": kind})
    weights = np.random.default_rng(0).normal(size=(1, asked.data.width))
    run = Run(asked, weights, trained.report, trained.history)
    rows = pd.concat([table(1)] * 2, ignore_index=True).assign(age=[49, None])
    middle, blank = run.module()(torch.from_numpy(run.encode(rows))).detach()[:, 0]
    effects = run.effects().query("column == 'age'")
    assert effects["value"].iloc[-1] is None
    assert effects["effect"].iloc[-1] == pytest.approx(float(blank - middle), abs=1e-5)
    assert f"if blank: {blank - middle:+.2f}" in run.files()["report.html"]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.integration
def test_a_warm_start_without_indicators_begins_by_predicting_as_it_did(kind):
    rows, asked = with_informative_blanks(300), quick_job(epsilon=20.0).replace(model=MODELS[kind])
    without = asked.with_changes(["model.indicators=false"])
    earlier = fit(without, rows, seed=0)
    model = asked.model.build(asked.data)
    parameters = WarmStart.of(earlier).parameters(model, asked.data)
    logits = model.logits(parameters, encode(rows, asked.data).inputs)
    np.testing.assert_allclose(logits, earlier._logits(encode(rows, without.data).inputs), 0, 1e-6)


def test_a_stored_run_is_a_warm_start_and_the_reference_of_churn(tmp_path):
    folder = FIXTURES / "checkpoint-5"
    earlier, rows = Run.load(folder / "finished"), pd.read_csv(folder / "rows.csv")
    rows, churn = blanked(rows, "score", 0.3), {"kind": "churn", "bound": 0.3}
    asked = Job.load(folder / "finished" / "job.toml").replace(constraints=[churn])
    fit(asked, rows, start=earlier, out=tmp_path, seed=0)
    run = Run.load(tmp_path)
    assert run.job.data.indicators
    assert not earlier.job.data.indicators
    changed = run.predict(rows)["prediction"] != earlier.predict(rows)["prediction"]
    assert run.evaluate(rows)["constraints"][0]["estimate"] == pytest.approx(changed.mean())
    assert adapt(earlier, rows).parameters.shape == earlier.parameters.shape


def test_a_warm_start_that_cannot_be_carried_over_is_refused(trained):
    with pytest.raises(UserError, match=r"model\.indicators was true and is false"):
        fit(job().replace(model={"indicators": False}), table(50), start=trained)


def test_initial_arrays_may_lack_the_indicators(tmp_path):
    grid = DeployedGrid(make_sites(tmp_path, {"a": table(50)}))
    state = {"weight": np.arange(9.0)[None] / 10, "bias": np.zeros(1)}
    seen = []

    def look(_, arrays):
        seen.append(arrays["weight"].numpy())
        raise KeyboardInterrupt

    arrays = ArrayRecord({name: Array(array) for name, array in state.items()})
    with pytest.raises(KeyboardInterrupt):
        RaCO.from_job(job(federation={"sites": 1})).start(grid, arrays, evaluate_fn=look)
    np.testing.assert_allclose(seen[0][0], np.insert(state["weight"][0], [1, 2], 0), atol=1e-9)


def test_a_run_that_was_stopped_without_indicators_resumes_without(tmp_path):
    rows, options = table(200), {"out": tmp_path, "seed": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(
            quick_job().replace(model={"indicators": False}),
            rows,
            progress=stop_after(2),
            **options,
        )
    with pytest.raises(UserError, match="another job"):
        fit(quick_job().replace(model={"indicators": True}), rows, resume=True, **options)
    assert not fit(quick_job().with_changes([]), rows, resume=True, **options).job.data.indicators


@pytest.mark.parametrize("had", [False, True])
def test_an_anchor_may_differ_in_its_indicators(tmp_path, had):
    regression = {"label": "age", "classes": (), "range": [18, 80]}
    columns = {name: entry for name, entry in COLUMNS.items() if name != "age"}
    asked = job(data=regression | {"columns": columns}, strategy={"name": "qop"}, epsilon=np.inf)
    earlier = fit(asked.replace(model={"indicators": had}), table(200), out=tmp_path)
    anchored = {"name": "qop", "anchor": str(tmp_path)}
    later = asked.replace(model={"indicators": not had}, strategy=anchored)
    predicted = encode(table(20), later.data).inputs.dense() @ anchor_of(later)[0]
    np.testing.assert_allclose(predicted, earlier.predict(table(20))["prediction"])


def assert_unseen_cells_get_the_average(run, rows, within):
    def mean_logit(given):
        return run._logits(encode(given, run.job.data).inputs).mean()

    for column, cell in [("age", None), ("score", None), ("region", None), ("region", "east")]:
        found = mean_logit(rows.assign(**{column: cell}))
        assert found == pytest.approx(mean_logit(rows), abs=within), (column, cell)


WIDER = COLUMNS | {
    "score": {"min": -4, "max": 8},
    "region": {"categories": ["north", "south", "west", "east"]},
}
"""Columns with a category that no row has, and a number whose mean is far from its middle."""


@pytest.mark.parametrize("kind", ["linear", "additive"])
@pytest.mark.parametrize(("epsilon", "within"), [(np.inf, 0.05), (3.0, 0.15)])
def test_qop_gives_unseen_cells_the_average_and_learns_an_informative_blank(kind, epsilon, within):
    asked = job(data={"columns": WIDER}, strategy={"name": "qop"}, epsilon=epsilon)
    asked, rows = asked.replace(model={"kind": kind}), table(10_000)
    assert_unseen_cells_get_the_average(fit(asked, rows, seed=0), rows, within)
    run = fit(asked, with_informative_blanks(10_000), seed=0)
    assert run.effects().query("column == 'age'")["effect"].iloc[-1] > 1
    assert len(warnings_of(run, blanked(with_informative_blanks(500), "score", 0.3))) == 1


def test_adapting_moves_unseen_cells_by_the_average_change():
    asked, rows = job(data={"columns": WIDER}, epsilon=3.0), table(1500)
    run = fit(asked, rows, seed=0)
    run.parameters = 0 * run.parameters
    adapted = adapt(run, rows)
    assert adapted.evaluate(rows)["accuracy"]["estimate"] > 0.8
    assert_unseen_cells_get_the_average(adapted, rows, 1e-9)
    assert len(warnings_of(adapted, blanked(rows, "age", 0.2))) == 1


def test_the_report_has_the_shares_of_blanks_within_their_noise(trained):
    truth, found = with_informative_blanks(6000).isna().mean(), trained.report["blanks"]
    assert list(found) == list(COLUMNS)
    for name, each in found.items():
        assert abs(each["share"] - truth[name]) < 4 * each["noise"] < 0.1


def test_predict_names_the_columns_that_are_blank_far_more_often(trained, cli):
    new = with_informative_blanks(2000, seed=3)
    assert not warnings_of(trained, new)
    assert not warnings_of(trained, new[:2].assign(age=None))
    assert not warnings_of(trained, new[:0])
    odd = blanked(new, "score", 0.2).assign(region=new["region"].replace("west", "W"))
    assert [each.split("'")[1] for each in warnings_of(trained, odd)] == ["score", "region"]
    with pytest.warns(DataWarning, match=r"'age' is empty or unreadable in 8\d% of the rows"):
        trained.risk(blanked(new, "age", 0.8, seed=9))
    trained.save("run")
    blanked(new, "score", 0.2).to_csv("new.csv")
    assert "'score' is empty" in cli("predict", "run", "new.csv").err


def test_a_run_that_released_no_shares_gives_no_warning():
    folder = FIXTURES / "checkpoint-5"
    rows = blanked(pd.read_csv(folder / "rows.csv"), "score", 0.9)
    assert not warnings_of(Run.load(folder / "finished"), rows)
