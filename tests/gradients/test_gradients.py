"""Every gradient path equals one record at a time, and bounds what a record adds."""

import copy
from contextlib import suppress
from dataclasses import replace
from itertools import product
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from flower_raco import Job
from flower_raco.core.base import exact
from flower_raco.core.base.device import Device
from flower_raco.core.gradients.backend import Called
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.general import OneByOne, Vectorised
from flower_raco.core.gradients.padded import Padded
from flower_raco.core.gradients.per_parameter import Factored, ParameterGradients, Whole
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.encoding import encode
from flower_raco.core.records.records import Records
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import PARITY, dense_rows, exact_sums, job, summation_of, table
from networks import (
    FLAT,
    NETWORKS,
    Made,
    Reversed,
    built,
    failing_on,
    gradients_alone,
    inputs_for,
    schema_for,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NAMES = ["gradient", "clip_count", "histogram", "soft_histogram", "sizes"]
STEP = Release(name="s", parts=[Part(statistic=s, share=0.2) for s in NAMES], noise_multiplier=1.0)
ONLY_COUNTS = {"parts": [Part(statistic="histogram")]}
NO_VMAP = "attention", "recurrent", "branching", "own backward"
SEED = int(Randomness.for_use(0).words(1)[0])


def sums(model, spec, inputs, labels, broadcast, release=STEP):
    asked = Job(
        data=schema_for(spec), privacy={"epsilon": 1.0, "delta": 1e-5}, model={"kind": "mlp"}
    )
    plan = make_plan(asked.replace(strategy={"sample_rate": 1.0}), 1, model)
    records = Records(np.asarray(inputs), np.asarray(labels), {}, np.arange(len(labels)))
    return exact_sums(summation_of(records, plan, model), release, broadcast)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_path_and_micro_batch_equals_one_record_at_a_time(name, device):
    spec, path, make = NETWORKS[name]
    inputs, labels = inputs_for(spec, 11), torch.arange(11) % 3
    model = built(make, spec, device, micro_batch=8)
    module, fastest = model._module, model.paths
    assert path in (None, type(fastest[0].path).__name__)
    assert (model.value_dependent_operations() == []) == (path == "Layered")
    each = gradients_alone(module, inputs.to(device), labels.to(device), SEED)
    norms = np.linalg.norm(each, axis=1)
    clip = float(np.sort(norms)[4:6].mean())
    expected = (each / np.maximum(norms, clip)[:, None]).sum(axis=0)
    predicted = copy.deepcopy(module).eval()(inputs.to(device)).argmax(1).cpu()
    counts = np.bincount(3 * labels + predicted, minlength=9).reshape(3, 3)

    slower = [OneByOne] + ([] if name in NO_VMAP else [Vectorised])
    for training in [fastest[0].path, *(kind(model._called, 3) for kind in slower)]:
        for size in (1, 4, 16):
            padded = replace(fastest[0], path=training, size=size)
            model.paths = (
                padded,
                padded if fastest[0] is fastest[1] else replace(fastest[1], size=size),
            )
            broadcast = Broadcast(model.initial(), prices=np.zeros((3, 3)), clip=clip)
            found = sums(model, spec, inputs, labels, broadcast)
            np.testing.assert_allclose(
                found["gradient"], expected, atol=11 * 2**-15 if device == "cpu" else 5e-3
            )
            assert found["clip_count"] == 0.5
            np.testing.assert_allclose(
                found["histogram"], counts - counts.mean(1, keepdims=True), atol=1e-9
            )


@pytest.mark.parametrize("kind", ["mlp", "cnn", "resnet16"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_built_in_models_take_the_fast_path_and_match_opacus(kind):
    spec = {"shape": [3, 32, 32]}
    model = ModelChoice(kind=kind).build(schema_for(spec))
    inputs, labels = inputs_for(spec, 3), torch.arange(3)
    found = sums(model, spec, inputs, labels, Broadcast(model.initial(), clip=1e-3))["gradient"]
    assert type(model.paths[0].path).__name__ == "Layered"
    assert model.value_dependent_operations() == []
    theirs = GradSampleModule(model.module(model.initial()).train(), loss_reduction="sum")
    nn.functional.cross_entropy(theirs(inputs), labels, reduction="sum").backward()
    each = torch.cat([p.grad_sample.flatten(1) for p in theirs.parameters()], dim=1).double()
    assert np.linalg.norm(found - nn.functional.normalize(each).sum(0).numpy()) < 5e-3


@pytest.mark.parametrize(
    "name", ["dense", "dropout", "convolutions", "sequence", "tied", "branching"]
)
def test_no_record_and_no_parameters_exceed_the_sensitivity(name):
    spec, _, make = NETWORKS[name]
    model, rng = built(make, spec, micro_batch=8), np.random.default_rng(0)
    others, labels = inputs_for(spec, 5), torch.arange(6) % 3
    for value in (1.0, 1e-24, 1e18, 3e38, np.nan, np.inf):
        for size in (1, 1e-12, 1e12):
            added = value * inputs_for(spec, 1, seed=1)
            parameters = model.initial() * np.where(rng.random(len(model.initial())) < 0.5, size, 1)
            broadcast = Broadcast(parameters, rng.normal(size=(3, 3)) * size, clip=1e-12)
            alone = sums(model, spec, added, labels[:1], broadcast)
            assert np.linalg.norm(alone["gradient"]) <= 1
            assert abs(alone["clip_count"]) <= 0.5
        broadcast = Broadcast(model.initial())
        before = sums(model, spec, others, labels[1:], broadcast)["gradient"]
        after = sums(model, spec, torch.cat([added, others]), labels, broadcast)["gradient"]
        alone = sums(model, spec, added, labels[:1], broadcast)["gradient"]
        np.testing.assert_array_equal(after - before, alone)


def true_norms(piece):
    return (piece.outputs.double().mT @ piece.inputs.double()).flatten(1).norm(dim=1)


def test_a_norm_is_an_upper_bound_where_terms_cancel_or_squares_underflow():
    big = 1e7 * torch.rand(20, 1, 30, generator=torch.Generator().manual_seed(0))
    cancelling = Factored(torch.cat([big, big, big], 1), torch.cat([big, 2 * big, -3 * big], 1))
    vanishing = Factored(torch.full((20, 1, 3), 1e18), torch.full((20, 1, 3), 1e-24))
    for piece in (cancelling, vanishing):
        for record in torch.eye(20, dtype=torch.float64):
            gradients = ParameterGradients([piece])
            total = gradients.sum(record / gradients.norms.clip(min=1e-12))
            assert total.double().norm() * exact.UNIT <= 1
        assert (gradients.norms >= true_norms(piece)).all()


@pytest.mark.parametrize("positions", [2, 64, 600])
def test_a_norm_from_the_factors_is_an_upper_bound_and_a_close_one(positions):
    generator = torch.Generator().manual_seed(positions)
    piece = Factored(*torch.randn(2, 8, positions, 256, generator=generator))
    ratios = piece.norms / true_norms(piece)
    assert ratios.min() >= 1
    assert ratios.max() < 1.004


@pytest.mark.parametrize("positions", [2, 300])
def test_no_factor_overflows_as_it_is_scaled(positions):
    generator = torch.Generator().manual_seed(0)
    for sizes in product([0, 1e-44, 1e-25, 1, 1e19, 1e31], repeat=2):
        factors = (size * torch.randn(1, positions, 256, generator=generator) for size in sizes)
        gradients = ParameterGradients([Factored(*factors)])
        assert gradients.sum(1 / gradients.norms).double().norm() * exact.UNIT <= 1, sizes


def assert_adds_just_its_own(model, spec, inputs):
    labels, broadcast = torch.arange(len(inputs)) % 3, Broadcast(model.initial())
    both, others, own = (
        sums(model, spec, inputs[some], labels[some], broadcast)["gradient"]
        for some in (slice(None), slice(1, None), slice(1))
    )
    np.testing.assert_array_equal(both - others, own)
    assert others.any()


def test_no_index_reaches_another_records_copy_of_a_table():
    def step(m, x):
        return m.last(m.table(x[:, 0].long()) * m.table(x[:, 1].long()))

    model = built(
        lambda: Made(step, table=nn.Embedding(10, 16), last=nn.Linear(16, 3)), FLAT, micro_batch=8
    )
    inputs = inputs_for(FLAT, 9).abs()
    inputs[0] = 13
    assert_adds_just_its_own(model, FLAT, inputs)


def filling(m, x):
    return m.last(m.first(x).index_fill(1, x[0, :1].long(), 0.0))


def in_its_own_table(m, x):
    with torch.no_grad():  # So that it has no trace.
        hidden = m.first(x)
    tables = (hidden * m.first.bias).view(-1, 4, 4)
    rows = [nn.functional.embedding(r[0].long(), t) for r, t in zip(x, tables, strict=True)]
    return m.last(torch.stack(rows).repeat(1, 4))


@pytest.mark.parametrize(("step", "index"), [(filling, -1), (in_its_own_table, 5)])
def test_nor_any_other_tensor_of_another_record(step, index):
    def by_rows(m, x):
        return torch.cat([step(m, row[None]) for row in x])

    model = built(
        lambda: Made(by_rows, first=nn.Linear(6, 16), last=nn.Linear(16, 3)), FLAT, micro_batch=8
    )
    inputs = inputs_for(FLAT, 9).abs()
    inputs[0] = index
    assert_adds_just_its_own(model, FLAT, inputs)


def test_vmap_is_not_trusted_with_a_way_that_one_pass_does_not_show():
    def plain(m, x):
        return m.dense(x)

    def by_a_weight(m, x):
        return m.dense(x) if m.dense.bias[0] < 9 else -m.dense(x)

    def with_its_own_backward(m, x):
        return Reversed.apply(m.dense(x))

    def by_a_list(m, x):
        return m.dense(x) * (m.dense.bias.tolist()[0] < 9)

    def by_a_shape(m, x):
        return m.dense(x) + len((m.dense.bias > 9).nonzero())

    def by_the_mode(m, x):
        filled = m.dense(x).index_fill
        return m.dense(x) if torch.is_grad_enabled() else filled(1, x[0, :1].long() * 0, 0.0)

    def hooked(m, x):
        if (logits := m.dense(x)).requires_grad:
            logits.register_hook(torch.neg)
        return logits

    unsure = by_a_weight, with_its_own_backward, by_a_list, by_a_shape, by_the_mode, hooked
    for step in (plain, *unsure):
        path = Vectorised(Called(Made(step, dense=nn.Linear(6, 3))), 3)
        assert path.keeps_apart(inputs_for(FLAT, 1)) == (step is plain)


def test_leaving_a_record_out_rounds_no_other_anew():
    def step(m, x):
        return m.last(m.first(x).relu()[:, :, -1])

    spec = {"shape": [5, 6]}
    model = built(lambda: Made(step, first=nn.Conv1d(5, 64, 3), last=nn.Linear(64, 3)), spec)
    inputs = inputs_for(spec, 64)
    inputs[0] = 3e38
    assert_adds_just_its_own(model, spec, inputs)


def test_no_layer_below_the_first_trained_one_has_a_backward_pass():
    def make():
        module = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 16), nn.Linear(16, 3))
        module[0].requires_grad_(False)
        return module

    path = built(make, FLAT).paths[0].path
    forward = path.forward(inputs_for(FLAT, 8), seed=0)
    with FlopCounterMode(display=False) as counter:
        forward.backward(forward.logits)
    assert counter.get_total_flops() == 2 * 8 * 16 * 3  # From the logits to the layer before them.


def test_a_step_without_prices_counts_the_predictions_of_its_training_pass():
    spec, _, make = NETWORKS["dropout"]
    model, inputs, labels = built(make, spec), inputs_for(spec, 40), torch.zeros(40, dtype=int)
    found = sums(model, spec, inputs, labels, Broadcast(model.initial()))["histogram"][0]
    predicted = []
    for one in inputs:
        torch.manual_seed(SEED)
        predicted.append(int(model._module(one[None]).argmax()))
    np.testing.assert_allclose(found, np.bincount(predicted, minlength=3) - 40 / 3, atol=1e-6)


def test_a_record_that_fails_only_on_the_way_back_adds_no_gradient():
    class Failing(OneByOne):
        def _gradients(self, inputs, backs):
            assert inputs.max() < 50
            return super()._gradients(inputs, backs)

    model, inputs = built(lambda: nn.Linear(6, 3), FLAT), inputs_for(FLAT, 7)
    model.paths = (replace(model.paths[0], path=Failing(model._called, 3), size=4),) * 2
    inputs[0, 0], labels, broadcast = 99, torch.arange(7) % 3, Broadcast(model.initial())
    found, expected, alone = (
        sums(model, FLAT, inputs[some], labels[some], broadcast)["gradient"]
        for some in (slice(7), slice(1, 7), slice(1))
    )
    np.testing.assert_array_equal(found, expected)
    assert expected.any()
    assert not alone.any()


def test_a_norm_is_an_upper_bound_where_large_entries_would_swallow_small_ones():
    values = torch.cat([torch.ones(1, 64), torch.full((1, 2**21), 2.0**-12.1)], dim=1)
    assert ParameterGradients([Whole(values)]).norms >= values.double().norm()


def test_a_record_on_which_the_model_fails_adds_nothing_and_stops_nothing():
    def step(m, x):
        return m.dense(x) + m.table(x[:, 0].long())

    model = built(lambda: Made(step, dense=nn.Linear(6, 3), table=nn.Embedding(2, 3)), FLAT)
    inputs, labels = inputs_for(FLAT, 4).abs().clip(max=1), torch.arange(4) % 3
    broadcast = Broadcast(model.initial())
    expected = sums(model, FLAT, inputs[1:], labels[1:], broadcast)
    inputs[0, 0] = 99
    found = sums(model, FLAT, inputs, labels, broadcast)
    for name in NAMES[:-1]:
        np.testing.assert_array_equal(found[name], expected[name])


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [37, 64, 203])
def test_rounding_lets_no_record_move_the_others(count, device):
    model = built(lambda: cancelling(False), FLAT, device, micro_batch=64)
    assert_others_are_unmoved(model, inputs_for(FLAT, count + 1))


def test_nor_does_a_record_on_which_the_model_fails():
    inputs = inputs_for(FLAT, 100).abs().clip(max=1)
    inputs[0, 0] = 99
    assert_others_are_unmoved(built(lambda: cancelling(True), FLAT, micro_batch=64), inputs)


def assert_others_are_unmoved(model, inputs):
    parameters, labels = model.initial().copy(), torch.arange(len(inputs)) % 3
    parameters[1750:2500] *= 1e9
    broadcast = Broadcast(parameters, sharpness=1e3)
    before, after = (sums(model, FLAT, inputs[at:], labels[at:], broadcast) for at in (1, 0))
    assert np.abs(before["histogram"]).sum() > 0
    for name in ("gradient", "histogram"):
        assert np.linalg.norm(after[name] - before[name]) <= 1


def test_a_path_that_rounds_by_place_gets_smaller_batches():
    class Uneven(OneByOne):
        def forward(self, inputs, seed):
            logits, backward = super().forward(inputs, seed)
            return logits * (1 + 1e-7 * (torch.arange(len(inputs)) >= 4)), backward

    path = Uneven(Called(nn.Linear(6, 3)), 3)
    assert Padded.evenly(path, 30, inputs_for(FLAT, 2), known_good=None).size == 4


def test_so_does_one_that_does_it_only_to_some_records():
    def step(m, x):
        logits, places = m.dense(x), torch.arange(len(x))[:, None]
        return logits + 1e-6 * (places >= 4) * (x[:, :1] < -3)

    model = built(lambda: nn.Linear(6, 3), FLAT)
    path = Mock(forward=lambda x, seed: Forward(step(Mock(dense=model._module), x).T, None))
    known_good = model.paths[0].known_good
    with torch.no_grad():
        probes = model._chooser.probes(model._called, known_good)
        assert Padded.evenly(path, 32, probes, known_good).size == 4


def test_one_row_would_displace_few_others_even_if_a_kernel_were_uneven():
    """The kernel predicts by the place, and the labels alternate. In order, all would be tipped."""

    def by_place(inputs, seed):
        return Forward(torch.eye(3).double()[:, torch.arange(len(inputs)) % 2], None)

    model, release = (
        built(lambda: nn.Linear(6, 3), FLAT),
        Release(**STEP.model_dump() | ONLY_COUNTS),
    )
    model.paths = (Padded(Mock(forward=by_place), 2, known_good=Mock()),) * 2
    before, after = (
        sums(
            model,
            FLAT,
            inputs_for(FLAT, n),
            torch.arange(n).flip(0) % 2,
            Broadcast(model.initial()),
            release,
        )
        for n in (400, 401)
    )
    assert np.linalg.norm(after["histogram"] - before["histogram"]) < 40  # Of 400, and all chance.


@pytest.mark.parametrize("classes", [2, 3])
def test_nor_does_rounding_in_a_linear_model(classes):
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


@pytest.mark.parametrize(
    "run_out", [Mock(side_effect=torch.OutOfMemoryError), lambda _: torch.empty(2**58)]
)
def test_running_out_of_memory_stops_the_round(run_out):
    spec, _, make = NETWORKS["tied"]
    model = built(make, spec, micro_batch=4)
    model.prepare()
    model.paths[0].path._steps[1].operation = run_out
    with pytest.raises(RuntimeError):
        sums(model, spec, inputs_for(spec, 3), [0, 1, 2], Broadcast(model.initial()))


@pytest.mark.parametrize("name", ["dense", "branching"])
@pytest.mark.parametrize("stage", ["forward", "backward", "prediction"])
def test_a_failing_machine_stops_the_round_or_changes_nothing(name, stage):
    spec, _, make = NETWORKS[name]
    model, inputs = built(make, spec, micro_batch=4), inputs_for(spec, 4)
    release = Release(**STEP.model_dump() | ONLY_COUNTS) if stage == "prediction" else STEP
    owner, method = (
        (torch.autograd, "grad") if stage == "backward" else (model.paths[0].path, "forward")
    )

    def outcome(failing_calls):
        with patch.object(owner, method, failing_on(getattr(owner, method), failing_calls)):
            found = sums(model, spec, inputs, [0, 1, 2, 0], Broadcast(model.initial()), release)
        return [part.tolist() for part in found.values()]

    model.prepare()
    expected = outcome(())
    assert outcome(range(1)) == outcome(range(2)) == expected
    for length in range(3, 8):
        with suppress(RuntimeError):
            assert outcome(range(length)) == expected
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        outcome(range(1000))
    assert outcome(()) == expected


def test_a_record_that_asks_for_too_much_memory_stops_nothing():
    def step(m, x):
        return m.dense(x) + 0 * len(torch.empty(int(x[0, 0].abs())))

    model, inputs = built(lambda: Made(step, dense=nn.Linear(6, 3)), FLAT), inputs_for(FLAT, 4)
    inputs[0, 0] = 2.0**58
    assert_adds_just_its_own(model, FLAT, inputs)


def test_no_weights_let_a_bad_record_pass_for_a_broken_machine():
    def step(m, x):
        return m.dense(x) + m.table((x[:, 0] * m.dense.bias[0]).abs().long())

    model = built(
        lambda: Made(step, dense=nn.Linear(6, 3), table=nn.Embedding(2, 3)), FLAT, micro_batch=4
    )
    inputs, labels, parameters = inputs_for(FLAT, 4), torch.arange(4) % 3, model.initial().copy()
    inputs[1:, 0], parameters[18] = 0, 1e9  # Only a record that starts with 0 now works.
    found, expected = (
        sums(model, FLAT, inputs[at:], labels[at:], Broadcast(parameters))["gradient"]
        for at in (0, 1)
    )
    np.testing.assert_array_equal(found, expected)
    assert expected.any()


def test_an_empty_sample_gives_zeros():
    spec, _, make = NETWORKS["convolutions"]
    model, rare = built(make, spec), STEP.model_copy(update={"sample_rate": 1e-6})
    found = sums(model, spec, inputs_for(spec, 3), [0, 1, 2], Broadcast(model.initial()), rare)
    assert len(found["gradient"]) == len(model.initial())
    assert not any(part.any() for part in found.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["linear", "additive", "mlp"])
def test_sums_on_a_device_equal_those_on_the_host(kind, classes, device):
    """On a CPU this takes the GPU's code, where a tensor that names no device would be `meta`."""
    asked = job(PARITY, classes=classes).replace(model={"kind": kind})
    host, moved = asked.model.build(asked.data), asked.model.build(asked.data, device)
    moved = Linear(asked.data, Device(device)) if kind != "mlp" else moved
    moved.prepare()
    moved._device.is_host = False
    plan, rng = make_plan(asked, 1), np.random.default_rng(0)
    broadcast = Broadcast(
        rng.normal(size=plan.shape("gradient")), rng.normal(size=plan.shape("histogram"))
    )
    release = STEP.model_copy(update={"sample_rate": 0.5})
    if kind != "mlp":
        broadcast = broadcast.replace(basis=rng.normal(size=plan.shape("moments")))
        more = (Part(statistic=name) for name in ("moments", "near_count", "slopes"))
        release = release.model_copy(update={"parts": (*STEP.parts, *more)})
    records = encode(table(60, classes=classes), asked.data)
    expected = summation_of(records, plan, host).sums(release, broadcast, Randomness.for_use(0))
    with torch.device("meta"):
        batch = summation_of(records, plan, moved)
        found = batch.sums(release, broadcast, Randomness.for_use(0))
    assert batch.held.weights.device.type == device
    np.testing.assert_allclose(
        found, expected, atol=0 if kind != "mlp" else 1e-4 / exact.UNIT, rtol=0
    )
