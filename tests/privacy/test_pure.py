"""A delta of zero: the argument, the noise, and what the folder pure/ may hold."""

import json
import math
from collections import Counter
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from scipy.special import log_ndtr
from scipy.stats import chisquare, norm

from flower_raco import RaCO, Run, UserError, describe, fit, frontier, validate
from flower_raco.analyses import purification
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.randomness import TAIL, Randomness
from flower_raco.job import purity
from flower_raco.job.planning import make_plan
from flower_raco.job.purity import BIAS_GRID, WEIGHT_GRID, Purity

from helpers import COLUMNS, PARITY, DeployedGrid, job, make_sites, statement, stop_after, table

ROWS = table(20_000)
FLOOR = {"kind": "recall", "bound": 0.8}


def pure_job(*constraints, **settings):
    return job(*constraints or [FLOOR], delta=0, **settings)


@pytest.fixture(scope="module")
def run():
    return fit(pure_job(), ROWS)


def chances_of_mixed(counts, bits):
    """For each output, the chance that `mixed` gives each, over every coin and accepted draw."""
    outputs = list(product(*map(range, counts)))
    found = np.zeros((len(outputs), len(outputs)))
    for output, coin, drawn in product(outputs, range(2**bits), outputs):
        randomness = Mock(bits=Mock(side_effect=[np.array([coin]), np.array(drawn)]))
        mixed = purification.mixed(np.array(output), np.array(counts), bits, randomness)
        found[outputs.index(output), outputs.index(tuple(mixed))] += 1 / 2**bits / len(outputs)
    return found


@pytest.mark.parametrize("epsilon", [0.3, 1.0, 4.0])
def test_every_output_of_a_tiny_case_has_chances_within_the_ratio(monkeypatch, epsilon):
    """One weight on five values and one verdict, both read off a noisy count of 0 or of 1."""
    bits = 3
    monkeypatch.setattr(purity, "WEIGHT_GRID", np.arange(5))
    monkeypatch.setattr(purity, "MIXING_BITS", bits)
    monkeypatch.setattr(purity, "MIN_DELTA", 1.0)  # Or it would hide how tight the bound is.
    sigma = Purity(epsilon, weights=1, biases=0, verdicts=1).mu_squared ** -0.5
    mixing = chances_of_mixed([5, 3], bits)

    def worst_loss(sigma, is_mixed=True):
        worst = 0.0
        for first in np.arange(-9, 9) / 2:  # Where the fifteen outputs' cells begin.
            edges = np.r_[-np.inf, sigma * (first + np.arange(14) / 2), np.inf]
            sides = np.array([-np.diff(norm.sf(edges, count, sigma)) for count in (0, 1)])
            sides = sides @ mixing if is_mixed else sides
            assert sides.sum(axis=1) == pytest.approx([1, 1])
            worst = max(worst, np.abs(np.log(sides[0] / sides[1])).max())
        return worst

    assert worst_loss(sigma) <= epsilon < worst_loss(sigma, is_mixed=False)
    assert worst_loss(sigma / 2.5) > epsilon


def test_a_replaced_output_is_uniform_and_a_kept_one_is_unchanged():
    randomness, kept, counts = Randomness.for_use(0), np.array([2, 0]), np.array([5, 3])
    outputs = Counter(tuple(purification.mixed(kept, counts, 1, randomness)) for _ in range(6000))
    expected = [200 + 3000 * (each == (2, 0)) for each in product(range(5), range(3))]
    assert (
        chisquare([outputs[each] for each in product(range(5), range(3))], expected).pvalue > 0.01
    )


@pytest.mark.parametrize("epsilon", [0.01, 1.0, 50.0])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_plan_has_the_delta_that_the_number_of_outputs_needs(epsilon, classes):
    asked = pure_job(PARITY, epsilon=epsilon, classes=classes, federation={"held_out": True})
    mu = accounting.mu_squared(tuple(make_plan(asked, 3).releases)) ** 0.5
    first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    log_delta = first + math.log(-math.expm1(second - first))
    logits, weights = asked.data.outputs, asked.data.outputs * (asked.data.width - 1)
    outputs = len(WEIGHT_GRID) ** weights * len(BIAS_GRID) ** logits * 3
    allowed = math.log(math.expm1(epsilon)) - 30 * math.log(2) - math.log(outputs)
    assert allowed - 15 < log_delta < allowed or log_delta < math.log(1e-14) < allowed


def with_categories(count):
    return pure_job(data={"columns": {"code": {"categories": list(range(count))}}})


def test_the_largest_model_that_is_named_would_do_and_still_covers_the_samplers_tails():
    with pytest.raises(UserError, match=r"has 1,001 weights, and at most (\d+) would do") as error:
        make_plan(with_categories(1000), 1)
    most = int(error.value.args[0].split("at most ")[1].split()[0])
    assert make_plan(with_categories(most - 1), 1)
    assert -TAIL + 70 < Purity.of(with_categories(most - 1)).log_delta < -TAIL + 80
    with pytest.raises(UserError, match="would do"):
        make_plan(with_categories(most), 1)


def test_the_pure_model_is_on_the_grids_and_is_the_one_that_was_evaluated(tmp_path):
    paths = make_sites(tmp_path, {"a": ROWS[:9000], "b": ROWS[9000:]})
    grid = DeployedGrid(paths)
    run = RaCO.from_job(pure_job()).start(grid, sites=2)
    assert np.isin(run.pure.parameters[:, :-1], WEIGHT_GRID).all()
    assert np.isin(run.pure.parameters[:, -1], BIAS_GRID).all()
    assert run.pure.parameters.tobytes() in grid.traffic[-1][1].content["flower-raco"]["body"]
    verdicts = [[c["verdict"] for c in each.report["constraints"]] for each in (run, run.pure)]
    assert verdicts[0] == verdicts[1]
    assert run.pure.evaluate(table(9000, 1))["constraints"][0]["estimate"] > 0.78


def test_the_folder_follows_from_the_rounded_model_and_the_verdicts_alone(tmp_path, monkeypatch):
    """Two different tables whose outputs are made the same give the same bytes."""
    monkeypatch.setattr(purification, "mixed", lambda _, counts, *__: counts // 2)
    monkeypatch.setattr("secrets.token_hex", lambda size: "00" * size)
    earlier = fit(pure_job(), table(50)).pure
    asked = pure_job(FLOOR, PARITY | {"undeclared": "exclude"}, federation={"by_site": True})
    odd = table(300, 1).assign(age=None, sex=np.resize(["F", None], 300))
    with pytest.warns(UserWarning, match="empty"):
        runs = [
            fit(asked, rows, held_out=table(99, 2), split=2, start=earlier) for rows in (ROWS, odd)
        ]
    assert runs[0].report != runs[1].report
    assert runs[0].pure.files() == runs[1].pure.files()


def test_the_reports_say_what_is_pure_and_what_the_coordinator_saw(run):
    assert (run.report["delta"], run.pure.report["delta"]) == (1e-14, 0)
    assert run.pure.report["total"]["delta"] == 0
    exponent = math.ceil(Purity.of(run.job).log_delta / math.log(10))
    for each, subject in ((run, "Only the folder pure/"), (run.pure, "This folder")):
        for text in (" ".join(repr(each).split()), each.files()["report.html"]):
            assert f"{subject} has epsilon 1 with a delta of 0" in text
            assert f"at delta 1e{exponent}," in text
    assert "every bit that left a site" not in run.pure.files()["report.html"]


def test_the_commands_take_the_folder(run, cli):
    run.save("run")
    table(50).to_csv("new.csv")
    assert Run.load("run").pure.report == run.pure.report
    predicted = cli("predict", "run/pure", "new.csv")
    assert [line.split(",")[0] for line in predicted.out.split()[1:]] == [
        *run.predict("new.csv")["prediction"]
    ]
    assert cli("export", "run/pure", "--onnx", "model.onnx").status == 0
    assert (
        cli("evaluate", "run/pure", "new.csv").status
        == cli("compare", "run", "run/pure").status
        == 0
    )
    assert "no calibration or mean row" in cli("predict", "run/pure", "new.csv", "--risk").err
    shown = " ".join(cli("plan", "run/job.toml").out.split())
    assert f"{run.report['pure']['noise_factor']:.1f} times as much noise" in shown
    checked = validate(job(FLOOR), table(3000, 5), run="run/pure").report
    assert (checked["total"]["epsilon"], checked["total"]["delta"]) == (2, 1e-5)


@pytest.mark.parametrize("rule", ["sum", "gaussian"])
def test_a_ledger_charges_what_the_coordinator_saw_and_never_a_delta_of_zero(tmp_path, rule):
    paths = make_sites(tmp_path, {"a": table(300)}, rule=rule)
    RaCO.from_job(pure_job()).start(DeployedGrid(paths), sites=1)
    spent, plan = statement(paths["a"]), statement(paths["a"]).charges[0].plan
    assert spent.delta >= plan.delta == 1e-14
    assert accounting.epsilon_of(tuple(plan.releases), spent.delta) <= spent.epsilon * (1 + 1e-9)
    assert spent.epsilon < 1


@pytest.mark.filterwarnings("ignore::flower_raco.PrivacyWarning")
def test_a_pure_start_adds_its_epsilon_and_any_other_start_is_refused(run):
    later = fit(pure_job(), table(3000, 1), start=run.pure).pure
    assert (later.report["total"]["epsilon"], later.report["total"]["delta"]) == (2, 0)
    page = later.files()["report.html"]
    assert "This folder has epsilon 2 with a delta of 0" in page
    assert "had to trust" not in page
    assert "not for the coordinator or the sites" in page
    seeded = fit(pure_job(), table(300), start=fit(pure_job(), table(300), seed=0).pure).pure
    assert (
        "has a conditional epsilon 1, not counting 1 earlier run" in seeded.files()["report.html"]
    )
    arrays = ArrayRecord({name: Array(each) for name, each in run.state.items()})
    with pytest.raises(UserError, match="or from nothing"):
        RaCO.from_job(pure_job()).start(DeployedGrid({}), arrays, sites=1)
    with pytest.raises(UserError, match="start from an earlier run's folder pure/"):
        fit(pure_job(), ROWS, start=run)


def test_a_resumed_run_has_the_same_pure_model(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(pure_job(), ROWS, seed=1, out=tmp_path, progress=stop_after(19))
    fit(pure_job(), ROWS, seed=1, out=tmp_path, resume=True)
    whole = fit(pure_job(), ROWS, seed=1).pure
    np.testing.assert_array_equal(Run.load(tmp_path / "pure").parameters, whole.parameters)
    assert json.loads(Path(tmp_path, "pure", "report.json").read_text())["private"] is False


def test_a_weight_beyond_the_grid_shrinks_the_others_with_it():
    schema = pure_job().data
    model = np.zeros((1, schema.width))
    model[0, [0, 2, -1]] = 1024, -8, 4
    assert purification.rounded(schema, model, None) == pytest.approx(model / 4, rel=0.06)


def test_rounding_keeps_a_monotone_curve_in_order_and_the_mean_rows_logit():
    columns = COLUMNS | {"age": COLUMNS["age"] | {"monotone": "increasing"}}
    schema = pure_job(data={"columns": columns}).replace(model={"kind": "additive"}).data
    age, random = schema.feature_slices["age"], np.random.default_rng(0)
    model, means = random.normal(size=(1, schema.width)), np.r_[random.random(schema.width - 1), 1]
    means[age] = 0
    model[0, age.start], knots = 1.03, np.linspace(-1, 1, 9)
    model[0, schema.hats_in(age)] = 0.4 - 1.03 * knots + 1e-3 * np.arange(9)
    rounded = purification.rounded(schema, model, means)
    assert (np.diff(rounded[0, age.start] * knots + rounded[0, schema.hats_in(age)]) >= 0).all()
    assert rounded @ means == pytest.approx(model @ means, abs=1 / 128)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(pure_job().replace(model={"kind": "mlp"}), ROWS), "linear or additive"),
        (lambda: fit(pure_job().replace(model={"kind": "pairs"}), ROWS), "linear or additive"),
        (lambda: fit(pure_job(epsilon=math.inf), ROWS), "epsilon must be finite"),
        (lambda: fit(pure_job(data={"drafted": True}), ROWS), "not drafted"),
        (
            lambda: fit(pure_job(strategy={"variant": "published"}), ROWS),
            "Gaussian noise and read all",
        ),
        (lambda: fit(pure_job(federation={"min_sites": 2}), ROWS, split=3), "min_sites"),
        (lambda: fit(pure_job(), ROWS, split="region"), "the sites must be public"),
        (lambda: job(delta=0, strategy={"name": "qop"}), "needs a privacy.delta above 0"),
        (lambda: job(delta=1e-20), "or 0 for a pure guarantee"),
        (lambda: frontier(pure_job(), ROWS), "only the training of one model"),
        (lambda: describe(pure_job(), ROWS), "only the training of one model"),
        (
            lambda: fit(describe(job(), ROWS).job.with_changes(["privacy.delta=0"]), ROWS),
            "cannot come from a query",
        ),
    ],
)
def test_what_cannot_be_pure_is_refused(call, message):
    with pytest.raises(UserError, match=message):
        call()
