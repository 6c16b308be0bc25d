"""One more record never changes how the other records' numbers round."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.general import OneByOne
from flower_raco.core.gradients.padded import PaddedBackend
from flower_raco.core.models.backend_choice import Backends, rounding_probes
from flower_raco.core.records.records import Records
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import dense_rows, exact_sums, job, summation_of
from networks import (
    DEVICES,
    FLAT,
    ONLY_COUNTS,
    STEP,
    Made,
    adapted,
    assert_first_record_adds_only_its_own_gradient,
    built,
    inputs_for,
    network_sums,
)


def cancelling(failing):
    """Twin units with opposite, huge weights: rounding alone decides each prediction."""
    first, last = nn.Linear(6, 250), nn.Linear(250, 3)
    with torch.no_grad():
        for parameter in first.parameters():
            parameter[125:] = parameter[:125]
        last.weight[:, 125:] = -last.weight[:, :125]
    if not failing:
        return nn.Sequential(first, nn.Tanh(), last)
    return Made(
        lambda m, x: m.last(m.first(x).tanh()) + 0 * m.table(x[:, 0].long()),
        first=first,
        last=last,
        table=nn.Embedding(2, 3),
    )


def assert_others_are_unmoved(model, inputs):
    parameters, labels = model.initial().copy(), torch.arange(len(inputs)) % 3
    parameters[1750:2500] *= 1e9
    broadcast = Broadcast(parameters, sharpness=1e3)
    before, after = (
        network_sums(model, FLAT, inputs[at:], labels[at:], broadcast) for at in (1, 0)
    )
    assert np.abs(before["histogram"]).sum() > 0
    for name in ("gradient", "histogram"):
        assert np.linalg.norm(after[name] - before[name]) <= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [37, 64, 203])
def test_rounding_lets_no_record_move_the_others(count, device):
    model = built(lambda: cancelling(False), FLAT, device, micro_batch=64)
    assert_others_are_unmoved(model, inputs_for(FLAT, count + 1))


def test_a_record_on_which_the_model_fails_does_not_move_the_others():
    inputs = inputs_for(FLAT, 100).abs().clip(max=1)
    inputs[0, 0] = 99
    assert_others_are_unmoved(built(lambda: cancelling(True), FLAT, micro_batch=64), inputs)


def test_leaving_a_record_out_does_not_change_how_the_others_round():
    def step(m, x):
        return m.last(m.first(x).relu()[:, :, -1])

    spec = {"shape": [5, 6]}
    model = built(lambda: Made(step, first=nn.Conv1d(5, 64, 3), last=nn.Linear(64, 3)), spec)
    inputs = inputs_for(spec, 64)
    inputs[0] = 3e38
    assert_first_record_adds_only_its_own_gradient(model, spec, inputs)


def test_a_backend_that_rounds_by_position_gets_smaller_batches():
    class Uneven(OneByOne):
        def forward(self, inputs, seed):
            logits, backward = super().forward(inputs, seed)
            return logits * (1 + 1e-7 * (torch.arange(len(inputs)) >= 4)), backward

    backend = Uneven(adapted(nn.Linear(6, 3)), 3)
    assert (
        PaddedBackend(backend, 30, known_good=None).rounding_evenly(inputs_for(FLAT, 2)).size == 4
    )


def test_a_backend_that_rounds_only_some_records_by_position_gets_smaller_batches():
    def step(m, x):
        logits, positions = m.dense(x), torch.arange(len(x))[:, None]
        return logits + 1e-6 * (positions >= 4) * (x[:, :1] < -3)

    model = built(lambda: nn.Linear(6, 3), FLAT)
    backend = Mock(
        forward=lambda x, seed: Forward(step(Mock(dense=model.adapter.module), x).T, None)
    )
    probes = rounding_probes(model.backends.training)
    with torch.no_grad():
        assert PaddedBackend(backend, 32, known_good=None).rounding_evenly(probes).size == 4


def test_one_row_would_displace_few_others_even_if_a_kernel_were_uneven():
    """This kernel predicts by position. Unshuffled, one more row would change all the others."""

    def by_position(inputs, seed):
        return Forward(torch.eye(3).double()[:, torch.arange(len(inputs)) % 2], None)

    model = built(lambda: nn.Linear(6, 3), FLAT)
    padded = PaddedBackend(Mock(forward=by_position), 2, known_good=Mock())
    model.backends, broadcast = Backends(padded, padded), Broadcast(model.initial())
    before, after = (
        network_sums(
            model, FLAT, inputs_for(FLAT, n), torch.arange(n).flip(0) % 2, broadcast, ONLY_COUNTS
        )
        for n in (400, 401)
    )
    assert np.linalg.norm(after["histogram"] - before["histogram"]) < 40  # Only sampling noise.


@pytest.mark.parametrize("classes", [2, 3])
def test_rounding_in_a_linear_model_lets_no_record_move_the_others(classes):
    columns = {f"x{n}": {"min": 0, "max": 1} for n in range(36)}
    asked = job(classes=classes, data={"columns": columns}).replace(model={"indicators": False})
    plan, rng = make_plan(asked, 1), np.random.default_rng(0)
    half, weights = rng.uniform(-1, 1, (300, 18)), rng.normal(size=(plan.data.outputs, 18))
    twins = rng.normal(size=(18, 37))
    broadcast = Broadcast(
        1e11 * np.c_[weights, -weights, np.zeros(len(weights))],
        basis=np.r_[twins, -twins, np.zeros((1, 37))],
        clip=1e-12,
        sharpness=1e9,
    )
    rows = dense_rows(np.c_[half, half, np.ones(300)])
    records = Records(rows, np.arange(300) % classes, {}, np.arange(300))
    totals = [
        exact_sums(summation_of(records.of_people(np.arange(300) >= n), plan), STEP, broadcast)
        for n in range(20)
    ]
    for name in ("gradient", "histogram"):
        assert np.linalg.norm(np.diff([t[name].ravel() for t in totals], axis=0), axis=1).max() <= 1
