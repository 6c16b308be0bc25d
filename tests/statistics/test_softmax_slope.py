"""The boundary count and the slopes: worked by hand, and as far as the audit can push them."""

import math

import numpy as np
import pandas as pd
import pytest

from flower_raco import UserError
from flower_raco.audit.threshold import largest_shifts
from flower_raco.core.base.arrays import unpack
from flower_raco.core.gradients import loss
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.plan import Part, Plan, Release, Stage
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import PARITY, exact_sums, job, summation_of, table

BY_REGION = {"kind": "accuracy_parity", "by": "region", "bound": 0.1}
COLUMNS = {"x": {"min": -1, "max": 1}, "sex": {"categories": ["F", "M"], "feature": False}}


def release_of(*names):
    parts = [Part(statistic=name, share=0.5) for name in names]
    return Release(name="s", parts=parts, noise_multiplier=1.0)


BOTH = release_of("near_count", "slopes")


def test_two_classes_by_hand():
    """The logits are 0 and log 3 at this temperature, so the softmax slopes are 1 and 3/4."""
    plan = make_plan(job(PARITY, data={"columns": COLUMNS}).replace(model={"indicators": False}), 1)
    rows = pd.DataFrame({"x": [0, 1], "sex": ["F", "M"], "y": ["yes", "no"]})
    parameters = np.array([[math.log(3) / 2, 0]])
    basis = np.array([[3.0, 3.0], [0.0, 1.0]])  # It takes (0, 1) to itself, and (1, 1) to (3, 4).
    broadcast = Broadcast(parameters, basis=basis, temperature=2.0, row_norm=2.0)
    found = exact_sums(summation_of(encode(rows, plan.data), plan), BOTH, broadcast)
    # The strata are no and yes, in which a record counts for a third, and then F, M and neither.
    near = [0.25 / 3, 0.5 / 3, 0.5, 0.25, 0]
    np.testing.assert_allclose(found["near_count"][:, 0], near, atol=1e-8)
    first, second = np.array([0, 1 / 2]), 0.75 * np.array([3 / 5, 4 / 5])
    slopes = np.array([first, second, [0, 0]])[:, None]
    np.testing.assert_allclose(found["slopes"], slopes, atol=2e-5)


def test_more_classes_match_the_formula_in_every_partition():
    plan, rng = make_plan(job(PARITY, BY_REGION, classes=3), 1), np.random.default_rng(0)
    records = encode(table(40, classes=3), plan.data)
    summation, rows = summation_of(records, plan), records.inputs.dense()
    parameters = rng.normal(0, 0.4, plan.shape("gradient"))
    powers = np.exp(rows @ parameters.T)
    shares = powers / powers.sum(axis=1, keepdims=True)
    near = 4 * shares * (1 - shares)
    excess = np.linalg.norm(near, axis=1, keepdims=True) / 2**0.5
    assert excess.min() < 1 < excess.max()
    near /= np.maximum(excess, 1)
    members = np.eye(plan.strata.count)[summation.held.located].sum(axis=0)
    directions = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    found = exact_sums(summation, BOTH, Broadcast(parameters))
    np.testing.assert_allclose(found["near_count"], members.T @ near, atol=1e-5)
    slopes = np.einsum("rs,rc,rf->scf", members, near, directions)
    np.testing.assert_allclose(found["slopes"], slopes, atol=40 * 2**-14)


@pytest.mark.parametrize("classes", [2, 3])
def test_logits_that_are_not_finite_add_nothing(classes, monkeypatch):
    plan = make_plan(job(PARITY, classes=classes), 1)
    logits = np.zeros((plan.data.outputs, 3))
    logits[0] = np.nan, np.inf, -np.inf
    monkeypatch.setattr(Linear, "predict", lambda *_: logits)
    summation = summation_of(encode(table(3, classes=classes), plan.data), plan)
    found = exact_sums(summation, BOTH, Broadcast(summation.model.initial()))
    assert not any(each.any() for each in found.values())


def test_a_networks_two_logits_have_one_softmax_slope():
    soft = loss.tempered_softmax(np.array([[1.0], [1 + math.log(3)]]))
    assert loss.softmax_slope(soft).tolist() == [[pytest.approx(0.75)]]


@pytest.mark.parametrize(
    ("kind", "classes"), [("linear", 2), ("linear", 3), ("linear", 9), ("mlp", 9)]
)
def test_the_audit_reaches_the_sensitivities(kind, classes):
    asked = job(PARITY, BY_REGION, data={"classes": list(range(classes))})
    asked = asked.replace(model={"kind": kind})
    model = asked.model.build(asked.data)
    plan, release = (
        make_plan(asked, 1, model),
        BOTH if kind == "linear" else release_of("near_count"),
    )
    shifts = largest_shifts(plan, model, release, 9)
    for part in release.parts:
        reached = np.linalg.norm(shifts[part.statistic]) / plan.sensitivity(release, part.statistic)
        assert 0.999 < reached <= 1


def test_slopes_are_for_a_linear_model_and_not_too_many():
    def planned(asked):
        return make_plan(asked, 1, stages_with=lambda budget: [stage(budget)])

    def stage(budget):
        return Stage(releases=(BOTH.model_copy(update={"noise_multiplier": budget**-0.5}),))

    with pytest.raises(UserError, match="only a linear model has slopes"):
        planned(job().replace(model={"kind": "mlp"}))
    columns = {"sex": {"categories": list(range(15))}, "code": {"categories": list(range(32_751))}}
    wide = planned(job(PARITY, data={"columns": columns}))
    assert list(wide.spans(wide.release_in(1))) == ["near_count"]
    with pytest.raises(UserError, match="1,048,608 numbers; the limit is 1,048,576"):
        Plan.checked(wide.model_dump() | {"stages": [stage(1.0)]}, "a peer's plan")


def test_a_broadcast_sends_only_what_is_set():
    assert set(unpack(Broadcast().to_bytes())) == {"clip", "temperature", "sharpness"}
