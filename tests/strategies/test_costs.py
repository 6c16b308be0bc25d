"""`[costs]`: the job's keys, training, the decisions in every runtime, and the cost's interval."""

import json
import shlex
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import flower_raco as raco
from flower_raco.assessment.costs import mean_cost
from flower_raco.constraints.histogram import NoisyHistogram, SampledHistogram
from flower_raco.core.base import exact
from flower_raco.core.gradients import decisions
from flower_raco.core.spec.strata import Strata
from flower_raco.job.planning import make_plan
from flower_raco.tools.comparison import side_by_side

from helpers import CLASSES, PARITY, blocks, job, stop_after, table, write_loans

pytestmark = pytest.mark.filterwarnings("ignore::flower_raco.PrivacyWarning")

MISSES = {"false_negative": 5, "false_positive": 1}
MATRICES = {2: np.array([[0, 1], [5, 0]]), 3: np.array([[0, 1, 9], [3, 0, 3], [9, 1, 0]])}
NO_NOISE = raco.Privacy(np.inf, 1e-5)


def costed(*constraints, classes=2, **settings):
    return job(*constraints, classes=classes, **settings).replace(
        costs={"matrix": MATRICES[classes]}
    )


@cache
def rows(classes, seed=0):
    return table(6000, seed, classes)


@cache
def trained(classes):
    return raco.fit(costed(classes=classes), rows(classes), seed=0)


def indices(cells, classes):
    return pd.Index(CLASSES[classes]).get_indexer(cells)


def cost_of(predicted, data, classes):
    return MATRICES[classes][indices(data["y"], classes), indices(predicted, classes)].mean()


def bayes_cost(classes):
    """The test cost of the cheapest class by scikit-learn's probabilities."""
    training, test, encode = rows(classes), rows(classes, 1), trained(classes).encode
    model = LogisticRegression(C=100).fit(encode(training), indices(training["y"], classes))
    chosen = (model.predict_proba(encode(test)) @ MATRICES[classes]).argmin(axis=1)
    return cost_of(np.array(CLASSES[classes])[chosen], test, classes)


def cost_on_test(run, classes=2):
    return cost_of(run.predict(rows(classes, 1))["prediction"], rows(classes, 1), classes)


@pytest.mark.parametrize(
    ("costs", "classes", "message"),
    [
        ({}, 2, "give either false_negative"),
        (MISSES | {"matrix": [[0, 1], [1, 0]]}, 2, "give either false_negative"),
        ({"false_negative": 0}, 2, "costs.false_negative: must be greater than 0"),
        ({"false_negative": 1e7}, 2, "at most 1,000,000 times"),
        ({"false_negativ": 5}, 2, "false_negative"),
        (MISSES, 3, "need a matrix of 3 rows"),
        ({"matrix": [[0, 1], [1]]}, 2, "a cost for each prediction"),
        ({"matrix": [[2, 1], [1, 0]]}, 2, "in row 1, a mistake costs less"),
        ({"matrix": [[0, 1], [0, 0]]}, 2, "in row 2, no mistake costs more"),
        ({"matrix": [[0, np.nan], [1, 0]]}, 2, "finite"),
    ],
)
def test_bad_costs_are_refused_by_name(costs, classes, message):
    with pytest.raises(raco.UserError, match=message):
        job(classes=classes).replace(costs=costs)


@pytest.mark.parametrize(
    ("classes", "strategy", "message"),
    [
        (2, {"name": "qop"}, "qop takes no costs"),
        (2, {"variant": "published"}, "only the default variant"),
        (3, {"name": "adaptive-clipping"}, "undistorted"),
        (3, {"clipping": "automatic"}, "undistorted"),
    ],
)
def test_a_strategy_that_cannot_honour_costs_gets_no_plan(classes, strategy, message):
    with pytest.raises(raco.UserError, match=message):
        make_plan(costed(classes=classes, strategy=strategy), 1)


def test_costs_survive_the_job_file_and_add_no_release(tmp_path):
    given = job(PARITY).replace(costs=MISSES)
    (path := tmp_path / "job.toml").write_text(given.to_toml())
    assert raco.Job.load(path).data.costs == ((0, 1), (5, 0))
    assert raco.Job.load(path, ["costs.false_positive=2"]).data.costs == ((0, 2), (5, 0))
    plain = make_plan(given.replace(costs=None), 1)
    assert "costs" not in plain.model_dump_json()
    assert make_plan(given, 1).stages == plain.stages


def test_the_decision_logits_and_their_gradient_match_torch():
    rng, matrix = np.random.default_rng(0), MATRICES[3].tolist()
    logits, penalties = rng.normal(0, 3, (2, 3, 200))
    own = torch.tensor(logits, requires_grad=True)
    decided = -(torch.tensor(matrix).double().T @ own.softmax(0) / 9).log()
    decided.retain_grad()
    (decided.softmax(0) * torch.tensor(penalties)).sum().backward()
    for convert in (np.asarray, torch.tensor):
        found = decisions.decision_logits(convert(logits), matrix)
        np.testing.assert_allclose(found, decided.detach(), atol=1e-8)
        found = decisions.gradients_at_logits(
            convert(decided.grad.numpy()), convert(logits), matrix
        )
        np.testing.assert_allclose(found, own.grad, atol=1e-8)
    values = np.geomspace(1e-300, 10, 999)
    np.testing.assert_allclose(exact.log(values), np.log(values), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_cost_is_near_the_bayes_rules_and_the_probabilities_are_calibrated(classes):
    run, test = trained(classes), rows(classes, 1)
    assert cost_on_test(run, classes) < 1.05 * bayes_cost(classes)
    likeliest = run.predict(test).filter(like="probability").to_numpy().argmax(axis=1)
    assert cost_of(np.array(CLASSES[classes])[likeliest], test, classes) > 1.1 * bayes_cost(classes)
    assert run.evaluate(test)["calibration_error"]["estimate"] < 0.03


@pytest.mark.parametrize("classes", [2, 3])
def test_the_report_the_export_and_evaluate_are_about_the_same_predictions(classes, tmp_path):
    data, settings = rows(classes), {"classes": classes, "strategy": {"steps": 5}}
    raco.fit(costed(PARITY, **settings).replace(privacy=NO_NOISE), data, out=tmp_path / "run")
    run = raco.Run.load(tmp_path / "run")
    predicted = run.predict(data)["prediction"]
    cost = cost_of(predicted, data, classes)
    assert run.report["mean_cost"]["estimate"] == pytest.approx(cost, abs=1e-6)
    assert run.evaluate(data)["mean_cost"]["estimate"] == pytest.approx(cost)
    gaps = pd.crosstab(data["sex"], predicted, normalize="index").diff().iloc[1].abs()
    assert run.report["constraints"][0]["estimate"] == pytest.approx(gaps.max(), abs=1e-6)
    constants = MATRICES[classes][indices(data["y"], classes)].mean(axis=0)
    assert run.report["mean_cost"]["constant_cost"] == pytest.approx(constants.min(), abs=1e-6)
    page = (tmp_path / "run" / "report.html").read_text()
    assert all("cost per record" in each and f"{cost:.3f}" in each for each in (page, repr(run)))
    assert "cost per record" in side_by_side(["run"], [run.typed_report]).index

    raco.export_onnx(run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {
        name: data[name].to_numpy(object if column.categories else float)
        for name, column in run.job.data.features.items()
    }
    assert session.run(["prediction"], feed)[0].tolist() == predicted.tolist()
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["costs"]) == MATRICES[classes].tolist()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_bound_is_met_under_costs(classes):
    def gap(run):
        predicted = run.predict(rows(classes))["prediction"]
        rates = pd.crosstab(rows(classes)["sex"], predicted, normalize="index")
        return rates.diff().iloc[1].abs().max()

    bounded = raco.fit(costed(PARITY | {"on": "records"}, classes=classes), rows(classes), seed=0)
    assert gap(bounded) <= 0.05 < 0.1 < gap(trained(classes))
    assert cost_on_test(bounded, classes) < 1.3 * bayes_cost(classes)


@pytest.mark.parametrize(
    "strategy",
    [
        {"clipping": "automatic"},
        pytest.param({"name": "adaptive-clipping"}, marks=pytest.mark.integration),
    ],
)
def test_heavy_clipping_does_not_move_the_threshold(strategy):
    run = raco.fit(costed(strategy=strategy), rows(2), seed=0)
    assert cost_on_test(run) < 1.1 * bayes_cost(2)


def test_a_warm_start_moves_its_threshold_to_the_new_costs():
    few, plain = table(300, 2), raco.fit(job(), rows(2), seed=0)
    assert cost_on_test(plain) > 1.3 * bayes_cost(2)
    assert cost_on_test(raco.fit(costed(), few, start=plain, seed=0)) < 1.08 * bayes_cost(2)
    back = raco.fit(job(), few, start=trained(2), seed=0)
    assert cost_on_test(back) == pytest.approx(cost_on_test(plain), rel=0.15)
    with pytest.raises(raco.UserError, match="needs that run's costs"):
        raco.fit(job({"kind": "churn", "bound": 0.1}, classes=3), rows(3), start=trained(3))


def test_a_stopped_run_resumes_only_with_its_own_costs(tmp_path):
    quick = costed(strategy={"steps": 4})
    with pytest.raises(KeyboardInterrupt):
        raco.fit(quick, rows(2), out=tmp_path, seed=0, progress=stop_after(3))
    with pytest.raises(raco.UserError, match="another job"):
        raco.fit(quick.replace(costs={"false_negative": 2}), rows(2), out=tmp_path, resume=True)
    resumed = raco.fit(quick, rows(2), out=tmp_path, seed=0, resume=True)
    np.testing.assert_allclose(resumed.parameters, raco.fit(quick, rows(2), seed=0).parameters)


@pytest.mark.integration
def test_a_search_ranks_by_cost_and_a_frontier_shows_it(tmp_path):
    quick, choices = costed(PARITY, strategy={"steps": 4}), {"strategy.learning_rate": [1e-3, 5]}
    search = raco.tune(quick.replace(constraints=[]), rows(2), choices, seed=0).report["search"]
    untrained, fitted = search["trials"]
    assert (search["score"], fitted["chosen"]) == ("cost", True)
    assert fitted["score"] == fitted["mean_cost"]["estimate"] < untrained["score"]
    with pytest.raises(raco.UserError, match=r"needs a \[costs\]"):
        raco.tune(job(), rows(2), choices, score="cost")
    points = raco.frontier(quick, rows(2), [0.05], out=tmp_path, seed=0).points.values()
    listed = pd.read_csv(tmp_path / "frontier.csv")["cost"]
    assert listed.tolist() == pytest.approx([p.report["mean_cost"]["estimate"] for p in points])


@pytest.mark.parametrize("classes", [2, 3])
def test_a_validation_keeps_the_runs_decisions_and_measures_by_the_jobs_costs(classes):
    run, test, plain = trained(classes), rows(classes, 1), job(classes=classes, epsilon=np.inf)
    found = raco.validate(plain, test, run=run).report
    assert found["mean_cost"]["estimate"] == pytest.approx(cost_on_test(run, classes), abs=1e-6)
    found = raco.validate(plain.replace(costs={"matrix": 1 - np.eye(classes)}), test, run=run)
    errors = (run.predict(test)["prediction"] != test["y"]).mean()
    assert found.report["mean_cost"]["estimate"] == pytest.approx(errors, abs=1e-6)


@pytest.mark.parametrize("constraints", [[], [PARITY | {"bound": 0.5}]])
def test_adapting_keeps_the_threshold_of_the_costs(constraints):
    shared = raco.fit(costed(*constraints), rows(2), seed=0)
    adapted = raco.adapt(shared, table(1500, 3))
    assert cost_on_test(adapted) < 1.06 * bayes_cost(2)
    assert adapted.evaluate(rows(2, 1))["calibration_error"]["estimate"] < 0.03


def test_the_classifier_takes_a_matrix_in_the_order_of_its_classes():
    features, settings = ["score", "age"], {"bounds": ([-4, 18], [4, 80]), "random_state": 0}
    model = raco.RaCOClassifier(costs=MATRICES[3], classes=CLASSES[3], **settings)
    predicted = model.fit(rows(3)[features], rows(3)["y"]).predict(rows(3, 1)[features])
    assert cost_of(predicted, rows(3, 1), 3) < 1.1 * bayes_cost(3)


def test_warnings_compare_costs_and_not_accuracy():
    data = table(4000).assign(y=lambda t: t["y"].where(t.index % 3 == 0, "no"))
    run = raco.fit(job().replace(costs={"false_negative": 10}), data, seed=0)
    assert run.report["accuracy"]["estimate"] < (data["y"] == "no").mean()
    assert run.report["warnings"] == []
    mirrored = data.assign(score=-data["score"])
    assert "no lower than that of always predicting yes" in run.evaluate(mirrored)["warnings"][0]


@pytest.mark.parametrize(("records", "sigma"), [(150, 0), (3000, 0), (500, 20)])
def test_the_interval_covers_even_if_the_costliest_mistake_is_rare(records, sigma):
    rng, matrix = np.random.default_rng(0), np.array([[0, 1], [50, 0]])
    shares = np.array([[0.6, 0.3], [0.005, 0.095]])
    partition, covered = Strata(job().data, ((),)).partitions[0], []
    for _ in range(400):
        counts = SampledHistogram(1.0 * rng.multinomial(records, shares.ravel()).reshape(2, 2))
        if sigma:
            centred = records * shares + rng.normal(0, sigma, (2, 2))
            sizes = rng.normal(records * shares.sum(axis=1), sigma)
            counts = NoisyHistogram.released(centred, sizes, sigma, sigma)
        low, high = mean_cost(matrix.tolist(), counts, partition, partition.everyone).interval
        covered.append((low <= 0.55 <= high, high - low))
    coverage, width = np.mean(covered, axis=0)
    assert coverage >= 0.95
    assert records < 3000 or width < 0.4  # A normal interval is 0.29 wide.


@pytest.mark.integration
def test_a_network_trains_for_costs():
    quick = costed(strategy={"steps": 60, "learning_rate": 0.3, "sample_rate": 1.0})
    run = raco.fit(quick, rows(2), model=lambda: torch.nn.LazyLinear(1), seed=0)
    assert cost_on_test(run) < 1.1 * bayes_cost(2)
    with pytest.raises(raco.UserError, match="your own network"):
        raco.fit(costed(classes=3), rows(3), model=lambda: torch.nn.LazyLinear(3))


@pytest.mark.integration
def test_the_guide_runs(cli):
    readme, (costs, matrix) = blocks("README.md", "toml")[0], blocks("docs/costs.md", "toml")
    Path("job.toml").write_text(f"{readme}\n{costs}")
    for seed, name in enumerate(["north", "south", "test"]):
        write_loans(f"{name}.csv", seed)
    lines = "".join(blocks("docs/costs.md", "sh")).splitlines()
    assert [cli(*shlex.split(line)[1:]).status for line in lines] == [0, 0]
    assert job(classes=3).replace(**tomllib.loads(matrix)).data.costs[2] == (20, 4, 0)
