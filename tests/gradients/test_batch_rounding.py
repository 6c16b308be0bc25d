"""One more record never changes how the other records' numbers round."""

from itertools import pairwise
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch import nn

from flower_raco.core.gradients import alignment, per_parameter
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.general import OneByOne
from flower_raco.core.gradients.padded import PaddedBackend
from flower_raco.core.gradients.probe import largest_even_size
from flower_raco.core.gradients.tracing import aten
from flower_raco.core.models.backend_choice import Backends, rounding_probes
from flower_raco.core.records.records import Records
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import dense_rows, exact_sums, job, summation_of
from networks import (
    DEVICES,
    FLAT,
    NETWORKS,
    ONLY_COUNTS,
    STEP,
    Made,
    adapted,
    assert_first_record_adds_only_its_own_gradient,
    built,
    inputs_for,
    network_sums,
    partly_without_gradient,
    two,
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
    assert largest_even_size(backend, inputs_for(FLAT, 2), 30) == 4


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
        assert largest_even_size(backend, probes, 32) == 4


def test_a_backend_whose_rounding_depends_on_the_neighbours_gets_smaller_batches():
    """Copies of one record cannot show this. A convolution by Fourier transform could do it."""

    def forward(x, seed):
        return Forward((x + 1e-6 * x.abs().max() * (len(x) > 2)).T, None)

    with torch.no_grad():
        assert largest_even_size(Mock(forward=forward), inputs_for(FLAT, 9), 32) == 2


def tilted(rows):
    return rows * (1 + 1e-6 * (torch.arange(len(rows)) >= 2).view(-1, *[1] * (rows.ndim - 1)))


def tilted_backward(x, weight, bias):
    if x.requires_grad and len(weight) == 5:
        x = x.clone()
        x.register_hook(tilted)
    return alignment.dense(x, weight, bias)


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        (
            patch.dict(
                alignment.REPLACEMENTS,
                {
                    aten.linear: lambda x, w, b: (tilted if len(w) == 5 else torch.clone)(
                        alignment.dense(x, w, b)
                    )
                },
            ),
            "linear in the layer '1'",
        ),
        (
            patch.dict(alignment.REPLACEMENTS, {aten.linear: tilted_backward}),
            "the backward pass of linear in the layer '1'",
        ),
        (
            patch.object(
                per_parameter,
                "_norms",
                lambda rows: (tilted if rows.shape[1] == 6 else abs)(rows.double().norm(dim=1)),
            ),
            "the gradient of '0.weight'",
        ),
    ],
)
def test_the_owner_is_told_which_layer_shrinks_the_batch_and_at_what_cost(fault, culprit):
    model = built(
        lambda: nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 5), nn.Linear(5, 3)),
        FLAT,
        micro_batch=64,
    )
    expected = rf"batches of 2 and not 64, which takes about [\d.]+ times .* machine, {culprit} "
    with fault, pytest.warns(UserWarning, match=expected):
        model.prepare()


def test_the_owner_is_told_of_a_network_that_cannot_be_batched():
    spec, _, make = NETWORKS["own backward"]
    with pytest.warns(UserWarning, match=r"one record at a time, which takes [\d.]+ ms"):
        built(make, spec).prepare()


def dense(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))


ODD_SHAPES = {
    "50 units": ([130], 3, lambda: dense(130, 50, 3)),
    "one logit": ([201], 2, lambda: dense(201, 4, 1)),
    "11 classes": ([1025], 11, lambda: dense(1025, 250, 11)),
    "convolution": (
        [1, 15, 15],
        3,
        lambda: nn.Sequential(nn.Conv2d(1, 5, 3), nn.Flatten(), nn.Linear(845, 3)),
    ),
    "attention": (
        [13, 10],
        3,
        lambda: nn.Sequential(
            nn.TransformerEncoderLayer(10, 2, 50, batch_first=True), nn.Flatten(), nn.Linear(130, 3)
        ),
    ),
    "attention by hand": (
        [7, 10],
        3,
        lambda: Made(
            lambda m, x: m.last(((m.first(x) @ x.mT).softmax(-1) @ x)[:, 0]),
            **two((10, 10), (10, 3)),
        ),
    ),
    "no trace, dropout": (
        [7],
        3,
        lambda: nn.Sequential(
            nn.Dropout(0.2), Made(partly_without_gradient, **two((7, 50), (50, 3)))
        ),
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ODD_SHAPES)
def test_odd_widths_keep_the_whole_batch(name, device):
    shape, classes, make = ODD_SHAPES[name]
    assert built(make, {"shape": shape}, device, classes, micro_batch=32).micro_batch == 32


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
