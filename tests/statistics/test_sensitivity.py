"""One person moves each sum by no more than the sensitivity that the plan charges for."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule

from flower_raco.core.gradients import decisions
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.protocol import read_broadcast
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.job.planning import make_plan

from helpers import CLASSES, PARITY, exact_sums, job, summation_of, table

STATISTICS = ["sizes", "means", "moments", "gradient", "clip_count", "histogram", "soft_histogram"]
STATISTICS += ["near_count", "slopes", "hits"]
EVERYTHING = Release(
    name="all", parts=[Part(statistic=s, share=0.1) for s in STATISTICS], noise_multiplier=1.0
)
LAPLACE = Release(
    name="soft", parts=[Part(statistic="soft_histogram")], noise_multiplier=1.0, mechanism="laplace"
)
BY_REGION = {"kind": "accuracy_parity", "by": "region", "bound": 0.1}


def plan_for(classes, **data):
    return make_plan(job(PARITY, BY_REGION, classes=classes, data=data), 1)


def sums(plan, records, broadcast, release=EVERYTHING, seed=0):
    return exact_sums(summation_of(records, plan), release, broadcast, seed)


def random_broadcast(plan, seed, magnitudes=(1, 1, 1, 1, 1)):
    rng = np.random.default_rng(seed)
    shapes = [plan.shape(name) for name in ("gradient", "histogram", "moments")]
    arrays = [m * rng.uniform(-1, 1, shape) for m, shape in zip(magnitudes, shapes, strict=False)]
    broadcast = Broadcast(*arrays, *(max(m, 1 / LARGEST) for m in magnitudes[3:]))
    return read_broadcast(broadcast.replace(row_norm=broadcast.clip).to_bytes(), plan)


def assert_within_sensitivity(plan, smaller, larger, broadcast):
    before, after = sums(plan, smaller, broadcast), sums(plan, larger, broadcast)
    for name in STATISTICS:
        assert (
            np.linalg.norm(after[name] - before[name]) <= plan.sensitivity(EVERYTHING, name) + 1e-15
        )
    moved = np.abs(after["soft_histogram"] - before["soft_histogram"]).sum()
    assert moved <= plan.sensitivity(LAPLACE, "soft_histogram")


cells = st.one_of(
    st.floats(),
    st.text(max_size=4),
    st.sampled_from([None, True, 1, "F", "west", "1e999", "-inf", "1,5", 10**400, "\x00"]),
)
magnitudes = st.tuples(*[st.sampled_from([1e-300, 1e-12, 1e-3, 1.0, 50.0, LARGEST])] * 5)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.sampled_from([2, 3]), st.lists(cells, min_size=4, max_size=4), magnitudes, st.integers(0, 99)
)
def test_no_row_and_no_broadcast_exceeds_a_sensitivity(classes, row, sizes, seed):
    plan, rows = plan_for(classes), table(30, seed, classes).astype(object)
    hostile = pd.DataFrame(
        [[*row, CLASSES[classes][seed % classes]]], columns=rows.columns, dtype=object
    )
    larger = encode(pd.concat([hostile, rows]), plan.data)
    assert len(larger) == 31
    assert_within_sensitivity(
        plan, encode(rows, plan.data), larger, random_broadcast(plan, seed, sizes)
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200, 1e6])
@pytest.mark.parametrize("classes", [2, 3])
def test_clipping_does_not_rely_on_the_encoding(value, classes):
    plan = plan_for(classes)
    larger = encode(table(20, classes=classes), plan.data)
    larger.inputs.numbers[0, :2] = value
    smaller = larger.of_people(np.arange(20) > 0)
    assert_within_sensitivity(plan, smaller, larger, random_broadcast(plan, 0))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "name", ["sizes", "means", "moments", "gradient", "clip_count", "histogram", "hits"]
)
def test_a_worst_case_record_reaches_the_sensitivity(classes, name):
    plan = plan_for(classes)
    record = encode(table(1, classes=classes).assign(score=4, age=80), plan.data)
    sensitivity = plan.sensitivity(EVERYTHING, name)
    alone = sums(plan, record, random_broadcast(plan, 0).replace(clip=1e-9))[name]
    # Terms are cut towards zero, and a direction's entries to 14 bits.
    assert 1 - 2**-14 * plan.data.width**0.5 < np.linalg.norm(alone) / sensitivity <= 1 + 1e-15


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_an_indicator_makes_no_row_longer_and_no_sum_more_sensitive(kind):
    plan = make_plan(job(PARITY, BY_REGION).replace(model={"kind": kind}), 1)
    without = job().replace(model={"kind": kind, "indicators": False}).data
    cells = [(score, age) for score in (None, "?", -4, 0.3, 9) for age in (None, 18, 49, 80)]
    rows = table(len(cells)).astype(object)
    rows[["score", "age"]] = pd.DataFrame(cells, dtype=object)
    records = encode(rows, plan.data)
    lengths = np.linalg.norm(records.inputs.dense(), axis=1)
    np.testing.assert_allclose(records.inputs.lengths(), lengths)
    assert lengths.max() == plan.data.radius == without.radius
    for person in range(0, len(rows), 3):
        others = records.of_people(np.arange(len(rows)) != person)
        assert_within_sensitivity(plan, others, records, random_broadcast(plan, person))


def test_a_person_with_many_rows_weighs_as_one():
    plan = plan_for(2, person="id")
    others = table(40).assign(id=np.arange(40) // 3)
    frequent = pd.concat([table(1, 5)] * 25).assign(id=["99", " 99", "99.0", "99", "99"] * 5)
    smaller, larger = encode(others, plan.data), encode(pd.concat([others, frequent]), plan.data)
    broadcast = random_broadcast(plan, 0).replace(clip=1e-6)
    assert_within_sensitivity(plan, smaller, larger, broadcast)
    assert sums(plan, larger, broadcast)["sizes"].sum() == pytest.approx(15 * len(plan.crossings))


def test_a_sample_takes_whole_people_independently_at_the_planned_rate():
    plan = plan_for(2, person="id")
    records = encode(table(800).assign(id=np.arange(800) // 4), plan.data)
    release = Release(
        name="s", parts=[Part(statistic="sizes")], noise_multiplier=1.0, sample_rate=0.3
    )
    broadcast = random_broadcast(plan, 0)
    drawn = np.array(
        [sums(plan, records, broadcast, release, s)["sizes"].sum() / 2 for s in range(400)]
    )
    np.testing.assert_allclose(drawn, drawn.round())
    assert drawn.mean() == pytest.approx(200 * 0.3, rel=0.02)
    assert drawn.var() == pytest.approx(200 * 0.3 * 0.7, rel=0.2)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_clipped_sum_matches_opacus(classes):
    plan = plan_for(classes)
    records = encode(table(50, classes=classes), plan.data)
    broadcast = random_broadcast(plan, 1).replace(clip=2.0, temperature=2.0, sharpness=1.5)
    layer = torch.nn.Linear(plan.data.width, plan.data.outputs, bias=False).double()
    layer.weight.data = torch.tensor(broadcast.parameters)
    logits = GradSampleModule(layer, loss_reduction="sum")(torch.tensor(records.inputs.dense()))
    if classes == 2:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    prices = torch.tensor(broadcast.prices[summation_of(records, plan).held.located].sum(axis=0))
    fit = torch.nn.functional.cross_entropy(
        1.5 * logits, torch.tensor(records.labels), reduction="sum"
    )
    (fit + (prices * torch.softmax(2 * logits, dim=1)).sum()).backward()
    each = layer.weight.grad_sample.numpy() @ broadcast.basis
    norms = np.linalg.norm(each, axis=(1, 2))
    assert norms.min() < 2 < norms.max()
    expected = (each / np.maximum(norms, 2)[:, None, None]).sum(axis=0)
    np.testing.assert_allclose(
        sums(plan, records, broadcast)["gradient"], expected, atol=50 * 2**-14
    )


@pytest.mark.parametrize("floor", [decisions._MIN_EXPECTED, 1e-300])
@pytest.mark.parametrize("is_whitened", [False, True])
def test_a_certain_record_under_huge_penalties_and_costs_stays_within_the_bound(
    monkeypatch, floor, is_whitened
):
    # With the lower floor the record's gradient overflows, and the sum must leave it out.
    monkeypatch.setattr(decisions, "_MIN_EXPECTED", floor)
    costs = {"matrix": [[0, 1, 1], [1, 0, 1], [5, 1, 0]]}
    plan, rows = make_plan(job(PARITY, classes=3).replace(costs=costs), 1), table(30, classes=3)
    parameters, prices = np.zeros(plan.shape("gradient")), np.zeros(plan.strata.shape)
    parameters[0, plan.data.feature_slices["region"].stop - 1], prices[:, 0] = 1000, LARGEST
    basis = np.eye(plan.data.width) if is_whitened else None
    larger = encode(pd.concat([rows, rows[:1].assign(region="east")]), plan.data)
    broadcast = Broadcast(parameters, prices, basis, temperature=2e-3)
    assert_within_sensitivity(plan, encode(rows, plan.data), larger, broadcast)


def test_costs_so_small_that_a_site_would_flush_them_to_zero_are_refused():
    with pytest.raises(ValueError, match="at least 1e-12"):
        job(classes=3).replace(costs={"matrix": (1e-320 * (1 - np.eye(3))).tolist()})
