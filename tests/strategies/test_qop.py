"""Lifted QOP: its noise, its accounting, and its fit."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.linear_model import Lasso
from sklearn.metrics import r2_score, root_mean_squared_error

from flower_raco import QOP, Job, Run, UserError, fit
from flower_raco.coordinator.rounds import real_values
from flower_raco.core.privacy import accounting, noise, wishart_accounting
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.summation import split_of
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.data.adult import JOB
from flower_raco.job.planning import make_plan

from by_hand import Coordinator
from helpers import (
    COLUMNS,
    PARITY,
    DeployedGrid,
    Serving,
    approve,
    edit,
    exact_sums,
    job,
    make_sites,
    statement,
    summation_of,
    table,
)

NAMED = {"name": "qop"}


def hours(rows=4000, seed=0):
    frame = table(rows, seed)
    jitter = np.random.default_rng(seed + 99).normal(0, 3, rows)
    return frame.assign(
        y=(35 + 4 * frame["score"] - 5 * (frame["region"] == "west") + jitter).round(2)
    )


def regression(strategy=None, data=None, **privacy):
    schema = {"label": "y", "range": [0, 80], "columns": COLUMNS, **(data or {})}
    privacy = {"epsilon": 1.0, "delta": 1e-5, **privacy}
    return Job.checked({"data": schema, "privacy": privacy, "strategy": strategy or {}}, "the job")


@pytest.mark.parametrize(
    ("freedom", "epsilon", "delta", "shift"),
    [(100, 1, 1e-5, 2.52448554), (50, 0.5, 0.01, 2.48732048), (1000, 1, 1e-6, 9.27630565)],
)
def test_the_golden_shifts(freedom, epsilon, delta, shift):
    assert wishart_accounting.largest_shift(epsilon, freedom, delta) == pytest.approx(
        shift, rel=1e-6
    )
    assert wishart_accounting.wishart_epsilon(shift, freedom, delta) == pytest.approx(
        epsilon, rel=1e-6
    )


@pytest.mark.parametrize(
    ("freedom", "epsilon", "shift"), [(10, 0.3, 1.5), (40, 1, 6), (300, 2, 30)]
)
def test_delta_is_the_integral_of_the_densities_excess(freedom, epsilon, shift):
    without, within = stats.chi2(freedom).pdf, stats.chi2(freedom, loc=shift).pdf
    x = np.linspace(0, 8 * freedom + 100, 400_001)
    pairs = (without, within), (within, without)
    excesses = [integrate.trapezoid((p(x) - math.exp(epsilon) * q(x)).clip(0), x) for p, q in pairs]
    assert wishart_accounting.wishart_delta(epsilon, shift, freedom) == pytest.approx(
        max(excesses), rel=1e-4
    )


@pytest.mark.parametrize("epsilon", [0.001, 1.0, 1000.0])
def test_the_plan_costs_what_was_asked(epsilon):
    plan = make_plan(regression(epsilon=epsilon), 1)
    rest, aside = accounting.releases_by_split(tuple(plan.releases))
    assert [[each.name for each, _ in side] for side in (rest, aside)] == [
        ["moments"],
        ["survey", "check"],
    ]
    for side in (rest, aside):
        assert 0.998 * epsilon <= accounting.epsilon_of(side, 1e-5) <= epsilon


@pytest.mark.parametrize(("trust", "honest"), [("secure", 4), ("local", 1), ("trusted", 0)])
def test_the_shares_of_honest_sites_add_up_to_the_planned_wishart(trust, honest):
    asked = regression(data={"columns": {"age": COLUMNS["age"]}}, trust=trust)
    plan = make_plan(asked.replace(model={"indicators": False}), 5)
    release = plan.release("step")
    (rows, columns), variance = release.wishart, plan.scale(release, "lifted_moments") ** 2
    shares = [plan.site_share] * honest + [plan.server_share]
    drawn = sum(plan.noise(release).wishart_columns(share) for share in shares)
    assert columns <= drawn < columns + max(honest, 1)
    matrices = np.zeros((1500, rows, rows))
    for at, matrix in enumerate(matrices):
        randomness, zeros = Randomness.for_use(at), np.zeros(6, np.int64)
        total = sum(
            real_values(noise.add_noise(zeros, plan, release, s, randomness), plan, release, s)
            for s in shares
        )
        matrix[np.triu_indices(rows)] = matrix.T[np.triu_indices(rows)] = total / variance
    # The guarantee rests on this statistic, which has all of a Wishart's entries in it.
    z = np.array([0.6, -0.48, 0.64])
    statistic = 1 / (z @ np.linalg.inv(matrices) @ z)
    assert stats.kstest(statistic, stats.chi2(drawn - rows + 1).cdf).pvalue > 0.01
    assert stats.kstest(matrices[:, 0, 0], stats.chi2(drawn).cdf).pvalue > 0.01


@pytest.mark.parametrize("person", [None, "id"])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize(("radius", "share"), [(None, None), (1e-12, 0.75), (1.5, 1e12), (2, 1e-9)])
def test_a_person_adds_one_vector_within_the_sensitivity(person, size, radius, share):
    plan = make_plan(regression(data={"person": person}), 1)
    rows = hours(5 if person else 1).assign(id=7, y=1e300)
    records, release = encode(rows, plan.data), plan.release("step")
    records.inputs.numbers[:] = 50
    records.inputs.numbers[:, [1, 3]] = 0  # The indicators, which would make the row too long.
    parameters = np.full((1, plan.data.width), size)
    broadcast = Broadcast(parameters, clip=size, radius=radius, feature_share=share)
    matrix = np.zeros((plan.data.width + 1,) * 2)
    matrix[np.triu_indices(len(matrix))] = exact_sums(
        summation_of(records, plan), release, broadcast
    )["lifted_moments"]
    *others, largest = np.linalg.eigvalsh(matrix, "U")
    least = 0.5 if radius else 1 - 1e-4  # A row that is clipped takes its residual down with it.
    assert least < largest / plan.sensitivity(release, "lifted_moments") ** 2 <= 1
    assert np.abs(matrix).max() <= 1
    np.testing.assert_allclose(others, 0, atol=1e-12)


def test_a_site_refuses_a_wishart_that_it_has_not_analysed(paths):
    server = Coordinator(paths, job(strategy=NAMED))
    stage, check = server.plan.stages
    rows, columns = stage.releases[0].wishart

    def changed(stage, **changes):
        return stage.model_copy(
            update={"releases": (stage.releases[0].model_copy(update=changes),)}
        )

    changes = [{"wishart": (1, columns)}, {"sample_rate": 0.5}, {"mechanism": "gaussian"}]
    changes += [{"set_aside": True}, {"records": "held_out"}]
    refused = [(changed(stage, **each), check) for each in changes]
    refused += [(stage.model_copy(update={"count": 2}), check)]
    refused += [(stage, changed(stage, name="again", set_aside=True), check)]
    for records in ("training", "held_out"):
        refused += [(stage, check, changed(check, name="more", set_aside=False, records=records))]
    for stages in refused:
        with pytest.raises(UserError):
            Plan.checked(server.plan.model_copy(update={"stages": stages}).model_dump(), "it")
    thinner = changed(stage, wishart=(rows, columns // 2)), check
    barer = stage, changed(check, noise_multiplier=check.releases[0].noise_multiplier / 2)
    for stages in (thinner, barer):
        assert server.invite(plan=server.plan.model_copy(update={"stages": stages})) == "NOISE"


def test_a_label_takes_only_the_sums_of_its_own_kind():
    of_range, of_classes = make_plan(regression(), 1), make_plan(job(strategy=NAMED), 1)
    for plan, other in ((of_range, of_classes), (of_classes, of_range)):
        with pytest.raises(UserError, match="a label of this kind has no"):
            Plan.checked(plan.model_copy(update={"stages": other.stages}).model_dump(), "it")


@pytest.fixture
def fitted_rows(monkeypatch):
    """The features and labels of the people who were not set aside, in the latest run."""
    found = {}

    def watched(records, plan, release, training):
        side = split_of(records, plan, release, training)
        if not release.set_aside:
            found.update(inputs=side.inputs.dense(), labels=side.targets)
        return side

    monkeypatch.setattr("flower_raco.core.site.summation.split_of", watched)
    return found


def test_as_epsilon_grows_the_fit_approaches_least_squares(fitted_rows):
    rows, distances = hours(), []
    for epsilon in (0.3, 3.0, 1000.0, math.inf):
        run = fit(regression(epsilon=epsilon), rows, seed=0)
        inputs = fitted_rows["inputs"]
        best = inputs @ np.linalg.lstsq(inputs, fitted_rows["labels"])[0]
        distances.append(root_mean_squared_error(inputs @ run.parameters[0], best))
    assert distances == sorted(distances, reverse=True)
    assert distances[2] < 0.06
    assert distances[3] < 0.01  # What is left is the ridge against sampling error.


def test_the_penalty_matches_the_lasso_and_the_box_holds(fitted_rows):
    rows = hours(2000)
    run = fit(regression({"l1": 800.0}, epsilon=math.inf), rows, seed=0)
    inputs, labels = fitted_rows["inputs"], fitted_rows["labels"]
    lasso = Lasso(0.7 * 800 / len(labels), tol=1e-10).fit(inputs[:, :-1], labels)
    np.testing.assert_allclose(inputs @ run.parameters[0], lasso.predict(inputs[:, :-1]), atol=0.05)
    assert (run.state["weight"] == 0).sum() >= 5
    assert np.abs(fit(regression({"box": 0.5}), rows, seed=0).state["weight"]).max() == 0.5
    of_classes = fit(job(strategy=NAMED | {"box": 0.5}), table(2000), seed=0)
    assert np.abs(of_classes.state["weight"]).max() == pytest.approx(0.5)


def test_an_earlier_run_as_anchor_helps_a_small_table(tmp_path):
    fit(regression(epsilon=math.inf), hours(seed=1), out=tmp_path / "public")
    anchored = {"anchor": str(tmp_path / "public"), "residual_bound": 8.0}
    runs = [fit(regression(each), hours(300), seed=0) for each in ({}, anchored)]
    plain, helped = (run.evaluate(hours(seed=2))["rmse"]["estimate"] for run in runs)
    assert helped < 3.3 < 4 < plain
    with pytest.raises(UserError, match="this job's features and classes"):
        fit(job(strategy=NAMED | anchored), table(50))


@pytest.mark.parametrize("sites", [None, 5])
def test_adult_reaches_its_accuracy(adult, sites):
    run = fit(Job.load(JOB).replace(constraints=(), strategy=NAMED), adult[0], split=sites, seed=0)
    assert run.evaluate(adult[1])["accuracy"]["estimate"] >= 0.843


def test_a_serving_site_answers_the_preliminary_statistics_and_the_evaluation(tmp_path):
    paths, asked = make_sites(tmp_path, {"a": hours(6000)}), regression()
    asked = asked.replace(federation={"sites": 1})
    approve(paths, asked)
    run = QOP.from_job(asked).start(DeployedGrid(paths, app=Serving()))
    assert run.report["rmse"]["estimate"] == pytest.approx(3, rel=0.25)
    assert statement(paths["a"]).epsilon == pytest.approx(1, rel=1e-3)


def rare(rows, seed):
    """Two in a hundred are of the second class."""
    frame = table(rows, seed)
    is_rare = np.random.default_rng(seed + 9).logistic(size=rows) + 1.3 * frame["score"] > 5.1
    return frame.assign(y=np.where(is_rare, "yes", "no"))


def test_two_classes_get_probabilities_also_for_a_rare_outcome_and_from_an_anchor(tmp_path):
    new = rare(20_000, 1)
    is_yes = (new["y"] == "yes").to_numpy()
    run = fit(job(strategy=NAMED), rare(20_000, 0), out=tmp_path / "run", seed=0)
    anchored = fit(job(strategy=NAMED | {"anchor": str(tmp_path / "run")}), rare(8000, 2), seed=0)
    for each in (run, anchored):
        risks = each.risk(new).to_numpy()
        top = np.argsort(risks)[-2000:]
        assert risks.mean() == pytest.approx(is_yes.mean(), rel=0.3)
        assert risks[top].mean() == pytest.approx(is_yes[top].mean(), rel=0.4)
    assert run.risk(new.assign(sex=None, region=None)).mean() < 2 * is_yes.mean()
    low, high = run.report["accuracy"]["interval"]
    assert low <= run.evaluate(new)["accuracy"]["estimate"] <= high
    assert (run.report["exchanges"], run.report["records"]) == (3, pytest.approx(20_000, rel=0.05))


@pytest.mark.parametrize("trust", ["local", "secure", "trusted"])
def test_real_sites_train_in_four_exchanges_and_are_charged_once(tmp_path, trust):
    paths = make_sites(tmp_path, {name: hours(6000, at) for at, name in enumerate("abc")})
    for path in paths.values():
        edit(path, '"local", "secure"', '"local", "secure", "trusted"')
    run = QOP.from_job(regression(trust=trust).replace(federation={"sites": 3})).start(
        DeployedGrid(paths)
    )
    assert (run.report["exchanges"], run.report["private"]) == (4, True)
    assert run.evaluate(hours(seed=9))["rmse"]["estimate"] < 3.5
    assert statement(paths["a"]).epsilon == pytest.approx(1, rel=1e-6)


def test_regression_from_the_command_line(cli):
    Path("job.toml").write_text(regression(epsilon=20.0).to_toml())
    (rows := hours(20_000)).to_csv("a.csv", index=False)
    assert "wishart" in cli("plan", "job.toml").out
    trained = cli("train", "job.toml", "a.csv", "--out", "run", "--test", "a.csv", "--seed", 0)
    assert "R squared" in trained.out
    predicted = [float(line) for line in cli("predict", "run", "a.csv").out.splitlines()[1:]]
    found, report = (
        json.loads(cli("evaluate", "run", "a.csv", "--json").out),
        Run.load("run").report,
    )
    assert found["rmse"]["estimate"] == pytest.approx(root_mean_squared_error(rows["y"], predicted))
    assert found["r_squared"]["estimate"] == pytest.approx(r2_score(rows["y"], predicted))
    assert report["rmse"]["estimate"] == pytest.approx(found["rmse"]["estimate"], rel=0.1)
    _, release, _ = report["releases"]
    freedom = release["degrees_of_freedom"] - release["dimension"] + 1
    assert wishart_accounting.wishart_epsilon(2 / release["scale"], freedom, 1e-5) == pytest.approx(
        20
    )
    page = Path("run/report.html").read_text()
    assert all(words in page for words in ("RMSE", "On new cases", "set aside from training"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: job(PARITY, strategy=NAMED), "qop takes no rate constraints"),
        (lambda: regression().replace(constraints=[PARITY]), "qop takes no rate constraints"),
        (lambda: job(classes=3, strategy=NAMED), "a range or two classes"),
        (lambda: regression({"name": "raco"}), 'for a range, use name = "qop"'),
        (lambda: regression().replace(model={"kind": "mlp"}), "only the linear model"),
        (lambda: regression(data={"classes": [0, 1]}), "either classes, or a range"),
        (lambda: fit(regression(), pd.DataFrame(table(9))), "'y' is not a number"),
    ],
)
def test_a_job_that_qop_cannot_do_is_told_so(make, words):
    with pytest.raises(UserError, match=words):
        make()
