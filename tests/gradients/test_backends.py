"""Every gradient backend, batch size and device gives the sums of one record at a time."""

import copy
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from flower_raco.core.base import exact
from flower_raco.core.base.device import Device
from flower_raco.core.gradients.general import OneByOne, UnfusedDropout, Vectorised
from flower_raco.core.models.backend_choice import Backends
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.plan import Part
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import PARITY, job, summation_of, table
from networks import (
    DEVICES,
    FLAT,
    NETWORKS,
    SEED,
    STEP,
    built,
    gradients_alone,
    inputs_for,
    network_sums,
    schema_for,
)

NO_VMAP = "attention", "recurrent", "branching", "own backward"


@pytest.fixture
def comparable_arithmetic(device):
    """On a GPU, give plain torch our precision, and give every backend the same dropout masks."""
    with ExitStack() as stack:
        if device != "cpu":
            stack.enter_context(Device(device).settings())
            stack.enter_context(UnfusedDropout())
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.integration
@pytest.mark.usefixtures("comparable_arithmetic")
def test_every_backend_and_batch_size_equals_one_record_at_a_time(name, device):
    spec, expected_backend, make = NETWORKS[name]
    inputs, labels = inputs_for(spec, 11), torch.arange(11) % 3
    model = built(make, spec, device, micro_batch=8)
    module, fastest = model.adapter.module, model.backends
    assert expected_backend in (None, type(fastest.training.backend).__name__)
    assert (model.value_dependent_operations() == []) == (expected_backend == "Layered")
    each = gradients_alone(module, inputs.to(device), labels.to(device), SEED)
    norms = np.linalg.norm(each, axis=1)
    clip = float(np.sort(norms)[4:6].mean())
    expected = (each / np.maximum(norms, clip)[:, None]).sum(axis=0)
    predicted = copy.deepcopy(module).eval()(inputs.to(device)).argmax(1).cpu()
    counts = np.bincount(3 * labels + predicted, minlength=9).reshape(3, 3)

    slower = [OneByOne] + ([] if name in NO_VMAP else [Vectorised])
    for candidate in [fastest.training.backend, *(kind(model.adapter, 3) for kind in slower)]:
        for size in (1, 4, 16):
            training = prediction = replace(fastest.training, backend=candidate, size=size)
            if fastest.prediction is not fastest.training:
                prediction = replace(fastest.prediction, size=size)
            model.backends = Backends(training, prediction)
            broadcast = Broadcast(model.initial(), prices=np.zeros((3, 3)), clip=clip)
            found = network_sums(model, spec, inputs, labels, broadcast)
            np.testing.assert_allclose(found["gradient"], expected, atol=11 * 2**-15)
            assert found["clip_count"] == 0.5
            np.testing.assert_allclose(
                found["histogram"], counts - counts.mean(1, keepdims=True), atol=1e-9
            )


@pytest.mark.parametrize("kind", ["mlp", "cnn", "resnet16"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.integration
def test_the_built_in_models_use_the_layered_backend_and_match_opacus(kind):
    spec = {"shape": [3, 32, 32]}
    model = ModelChoice(kind=kind, micro_batch=4 if kind == "resnet16" else None).build(
        schema_for(spec)
    )
    inputs, labels = inputs_for(spec, 3), torch.arange(3)
    found = network_sums(model, spec, inputs, labels, Broadcast(model.initial(), clip=1e-3))[
        "gradient"
    ]
    assert type(model.backends.training.backend).__name__ == "Layered"
    assert model.value_dependent_operations() == []
    theirs = GradSampleModule(model.module(model.initial()).train(), loss_reduction="sum")
    nn.functional.cross_entropy(theirs(inputs), labels, reduction="sum").backward()
    each = torch.cat([p.grad_sample.flatten(1) for p in theirs.parameters()], dim=1).double()
    assert np.linalg.norm(found - nn.functional.normalize(each).sum(0).numpy()) < 5e-3


def test_no_layer_below_the_first_trained_one_has_a_backward_pass():
    def make():
        module = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 16), nn.Linear(16, 3))
        module[0].requires_grad_(False)
        return module

    backend = built(make, FLAT).backends.training.backend
    forward = backend.forward(inputs_for(FLAT, 8), seed=0)
    with FlopCounterMode(display=False) as counter:
        forward.backward(forward.logits)
    # Only from the logits, which are padded to 16, to the layer before them.
    assert counter.get_total_flops() == 2 * 8 * 16 * 16


def test_a_step_without_penalties_counts_the_predictions_of_its_training_pass():
    spec, _, make = NETWORKS["dropout"]
    model, inputs, labels = built(make, spec), inputs_for(spec, 40), torch.zeros(40, dtype=int)
    found = network_sums(model, spec, inputs, labels, Broadcast(model.initial()))["histogram"][0]
    predicted = []
    for one in inputs:
        torch.manual_seed(SEED)
        predicted.append(int(model.adapter.module(one[None]).argmax()))
    np.testing.assert_allclose(found, np.bincount(predicted, minlength=3) - 40 / 3, atol=1e-6)


def test_an_empty_sample_gives_zeros():
    spec, _, make = NETWORKS["convolutions"]
    model, rare = built(make, spec), STEP.model_copy(update={"sample_rate": 1e-6})
    found = network_sums(
        model, spec, inputs_for(spec, 3), [0, 1, 2], Broadcast(model.initial()), rare
    )
    assert len(found["gradient"]) == len(model.initial())
    assert not any(part.any() for part in found.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["linear", "additive", "mlp"])
def test_sums_on_a_device_equal_those_on_the_host(kind, classes, device):
    """On a CPU this runs the GPU's code. A tensor made without a device is `meta`, and fails."""
    asked = job(PARITY, classes=classes).replace(model={"kind": kind})
    host, moved = asked.model.build(asked.data), asked.model.build(asked.data, device)
    moved = Linear(asked.data, Device(device)) if kind != "mlp" else moved
    moved.prepare()
    moved.device.is_host = False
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
