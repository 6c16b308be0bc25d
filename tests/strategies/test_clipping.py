"""The clipping rules and the server's optimizer."""

import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from flower_raco import AdaptiveClipping, UserError, fit
from flower_raco.core.base import exact
from flower_raco.core.gradients import clipping
from flower_raco.core.gradients.linear import Basis, LinearInputs
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.training import ClipCount
from flower_raco.job.planning import make_plan
from flower_raco.strategies.adaptive_clipping import AdaptiveSettings
from flower_raco.strategies.descent.clipping import Clipper
from flower_raco.strategies.descent.optimizer import Optimizer

from helpers import PARITY, dense_rows, job, table

ADAPTIVE = {"name": "adaptive-clipping"}


def clip_count(gradients, threshold):
    broadcast, weights = Broadcast(None, threshold=threshold), np.ones(len(gradients.norms))
    return exact.UNIT * ClipCount().sum(
        Mock(gradients=gradients, broadcast=broadcast, weights=weights)
    )


@pytest.mark.parametrize("floor", [0, 0.03, 0.15, 0.45, 0.6, 2.0])
@pytest.mark.integration
def test_the_mean_of_zeros_and_ones_converges_to_the_exact_result(floor):
    points, ones = np.array([0.0] * 6 + [1.0] * 4), LinearInputs(dense_rows(np.ones((10, 1))))[:]
    basis = Basis()
    rule = {"clip_floor": floor} if floor else {"clipping": "unbounded"}
    settings = AdaptiveSettings(steps=3000, learning_rate=0.02, schedule="cosine", **rule)
    clipper, optimizer = Clipper(settings, 1.0), Optimizer(settings, np.array([[0.5]]))
    for _ in range(settings.steps):
        estimates, backward = ones.forward(optimizer.parameters, basis)
        gradients, terms = backward(estimates - points), clipper.terms()
        total = exact.UNIT * clipping.clipped_sum(gradients, np.ones(10), terms["clip"])
        count = clip_count(gradients, terms["threshold"])
        optimizer.move(optimizer.direction(total[:, 0] / 10))
        clipper.adapt({"clip_count": count}, 10)
    assert optimizer.parameters.item() == pytest.approx(min(0.4, 2 * floor / 3), abs=1e-4)


def test_each_rule_worked_by_hand():
    gradients = (
        LinearInputs(dense_rows(np.array([[0.0], [0.5], [4.0]])))[:]
        .forward(np.ones((1, 1)), Basis())
        .backward(np.ones((1, 3)))
    )
    for rule, expected in (("constant", 0.25 + 1), ("automatic", 0.5 / 0.51 + 4 / 4.01)):
        terms = Clipper(AdaptiveSettings(clipping=rule), 2.0).terms()
        total = exact.UNIT * clipping.clipped_sum(gradients, np.ones(3), **terms).item()
        assert total == pytest.approx(expected, rel=2**-13)
    clipper = Clipper(AdaptiveSettings(clip_floor=0.1), 1.0)
    clipper.adapt({"clip_count": clip_count(gradients, 2.5)}, 3)
    assert clipper.norm == pytest.approx(math.exp(0.2 * (1 / 3 - 0.5)))


@pytest.mark.parametrize(
    ("strategy", "floor"),
    [
        (ADAPTIVE, 2.0),
        (ADAPTIVE | {"clip_floor_share": 0.25}, 0.5),
        (ADAPTIVE | {"clip_floor_share": 0.25, "clip_floor": 0.3}, 0.3),
        ({"clipping": "bounded"}, 0.2),
    ],
)
def test_the_floor_follows_the_first_norm_unless_it_is_given(strategy, floor):
    assert Clipper(job(strategy=strategy).strategy, 2.0).floor == floor


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
@pytest.mark.parametrize("kind", ["sgd", "nesterov", "adam"])
def test_the_optimizer_matches_torch(kind, schedule):
    theirs = torch.ones(4, dtype=torch.float64, requires_grad=True)
    settings, optimizer = {
        "sgd": ({"weight_decay": 0.1}, torch.optim.SGD([theirs], 0.3, weight_decay=0.1)),
        "nesterov": ({"momentum": 0.8}, torch.optim.SGD([theirs], 0.3, 0.8, nesterov=True)),
        "adam": (
            {"optimizer": "adam", "weight_decay": 0.1},
            torch.optim.AdamW([theirs], 0.3, (0.9, 0.99), weight_decay=0.1),
        ),
    }[kind]
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    ours = Optimizer(
        AdaptiveSettings(steps=9, learning_rate=0.3, schedule=schedule, **settings), np.ones(4)
    )
    for gradient in np.random.default_rng(0).normal(size=(9, 4)):
        ours.move(ours.direction(gradient))
        theirs.grad = torch.tensor(gradient)
        optimizer.step()
        if schedule == "cosine":
            rates.step()
    np.testing.assert_allclose(ours.average, theirs.detach(), atol=1e-9)


@pytest.mark.parametrize("strategy", [ADAPTIVE, {}, {"variant": "published"}])
@pytest.mark.integration
def test_the_count_is_a_part_of_the_gradients_release(strategy):
    plan = make_plan(job(strategy={**strategy, "clipping": "bounded", "steps": 5}), 1)
    parts = [{part.statistic for part in release.parts} for release, _ in plan.releases]
    assert [names >= {"gradient", "clip_count"} for names in parts if "clip_count" in names] == [
        True
    ]


@pytest.mark.parametrize("rule", ["bounded", "unbounded", "automatic"])
def test_raco_meets_a_bound_under_any_rule(rule):
    rows = table(20_000)
    asked = job(PARITY | {"on": "records"}, strategy={"clipping": rule})
    found = fit(asked, rows, seed=0).evaluate(rows)
    assert found["constraints"][0]["estimate"] <= 0.05
    assert found["accuracy"]["estimate"] > (0.795 if rule == "automatic" else 0.8)


@pytest.mark.integration
def test_the_history_follows_the_norm_and_each_class():
    rows, strategy = table(20_000, classes=3), ADAPTIVE | {"steps": 120, "clip_floor": 0.6}
    with pytest.warns(UserWarning, match="only measures constraints"):
        run = fit(job(PARITY, classes=3, strategy=strategy, epsilon=5.0), rows, seed=0)
    assert (run.history["clip"].iloc[0], run.history["clip"].min()) == (1, 0.6)
    exact = [entry["recall"]["estimate"] for entry in run.evaluate(rows)["classes"]]
    np.testing.assert_allclose(run.history.filter(like="class_accuracy").iloc[-1], exact, atol=0.08)
    assert "only measures" in run.report["constraints"][0]["advice"]
    titles = [axes.get_title("left") for axes in run.plot().axes]
    assert {"clipping norm", "accuracy of each class"} <= set(titles)


def test_batches_and_epochs_come_from_declared_rows_alone():
    strategy = ADAPTIVE | {"batch_size": 6000, "epochs": 50}
    settings = job(data={"rows": 60_000}, strategy=strategy).strategy
    assert (settings.sample_rate, settings.steps) == (0.1, 500)
    with pytest.raises(UserError, match=r"data\.rows"):
        job(strategy=strategy)
    with pytest.raises(UserError, match="not 'adaptive-clipping'"):
        AdaptiveClipping.from_job(job())
