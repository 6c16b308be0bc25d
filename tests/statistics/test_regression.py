"""The sums that prepare and evaluate a regression: what they add up to, and their sensitivity."""

import numpy as np
import pytest
import torch

from flower_raco.core.base import exact
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.protocol import read_broadcast
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.regression import FineResiduals, Gains, Residuals, SquaredErrors
from flower_raco.job.planning import make_plan

from helpers import exact_sums, job, summation_of, table

ENDS = "largest_error", "largest_gain", "largest_loss"


def plan_for(**data):
    return make_plan(job(data={"classes": [], "range": [-10, 30], **data}), 1)


def sums(plan, rows, broadcast):
    summation = summation_of(encode(rows, plan.data), plan)
    survey, _, check = (release for release, _ in plan.releases)
    broadcast = read_broadcast(broadcast.to_bytes(), plan)
    return {**exact_sums(summation, survey, broadcast), **exact_sums(summation, check, broadcast)}


def test_the_knots_times_the_counts_are_the_sums_of_the_values():
    plan, rng = plan_for(), np.random.default_rng(0)
    rows = table(300).assign(y=rng.normal(8, 9, 300))
    parameters, inputs = rng.normal(0, 9, (1, plan.data.width)), encode(rows, plan.data).inputs
    labels, scores = rows["y"].to_numpy().clip(-10, 30), inputs.dense() @ parameters[0]
    errors = (labels - scores.clip(-10, 30)) ** 2
    ends = dict(zip(ENDS, (40.0, 30.0, 45.0), strict=True))
    found = sums(plan, rows, Broadcast(parameters, clip=12.0, centre=7.0, **ends))

    residuals = (labels - scores).clip(-40, 40).sum()
    assert 40 * found["residuals"] @ Residuals.grid.knots == pytest.approx(residuals)
    assert 40 * found["fine_residuals"] @ FineResiduals.grid.knots == pytest.approx(residuals)
    assert 40**2 * found["squared_errors"] @ SquaredErrors.grid.knots == pytest.approx(errors.sum())
    knots = Gains.grid.knots * np.where(Gains.grid.knots > 0, 30**2, 45**2)
    assert found["gains"] @ knots == pytest.approx(np.sum((labels - 7) ** 2 - errors))
    is_near = np.abs(labels - 7) <= 12
    expected = [(labels - 7)[is_near].sum() / 12, (~is_near).sum()]
    np.testing.assert_allclose(found["deviations"], expected, atol=1e-6)
    filled = np.sum(inputs.dense() ** 2) / plan.data.radius**2
    np.testing.assert_allclose(found["row_lengths"], [filled, 300 - filled], atol=1e-4)


@pytest.mark.parametrize("person", [None, "id"])
def test_no_person_and_no_broadcast_moves_a_sum_by_more_than_one(person):
    plan, rng = plan_for(person=person), np.random.default_rng(1)
    sizes, largest = [1 / LARGEST, 1e-3, 1.0, 40.0, LARGEST], 0.0
    for seed in range(60):
        rows = table(7 if person else 1, seed).assign(id=1)
        rows["y"] = rng.choice([-1e300, -10, 0, 1e-300, 3.3, 30, 1e300], len(rows))
        parameters = rng.choice(sizes) * rng.uniform(-1, 1, (1, plan.data.width))
        scales = {name: rng.choice(sizes) for name in ("clip", *ENDS)}
        centre = rng.choice([-1, 0, 1]) * rng.choice(sizes)
        for own in sums(plan, rows, Broadcast(parameters, centre=centre, **scales)).values():
            assert np.abs(own).sum() <= 1
            largest = max(largest, np.linalg.norm(own))
    assert largest == pytest.approx(1)


@pytest.mark.parametrize("name", [*ENDS, "radius", "feature_share", "centre"])
@pytest.mark.parametrize("value", [0.0, -1.0, np.nan, np.inf])
def test_a_site_refuses_a_scale_that_is_not_a_positive_number(name, value):
    body = Broadcast().replace(**{name: value}).to_bytes()
    if name == "centre" and np.isfinite(value):
        assert read_broadcast(body, plan_for()).arguments["centre"] == value
    else:
        with pytest.raises(Refusal, match="out of range"):
            read_broadcast(body, plan_for())


@pytest.mark.parametrize("grid", [Residuals.grid, SquaredErrors.grid])
def test_a_device_counts_as_numpy_does(grid):
    values = np.append(np.random.default_rng(0).normal(size=99) ** 9, [0, -1, 1, np.nan, np.inf])
    weights = np.full(len(values), 1 / 3)
    counts = grid.counts(values, weights)
    np.testing.assert_array_equal(counts, grid.counts(*map(torch.tensor, (values, weights))))
    assert counts.min() >= 0
    assert counts.sum() == exact.weights_in_units(weights).sum()
