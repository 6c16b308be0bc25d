"""A record on which a network fails adds zero. A failing machine stops the round."""

from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch import nn

from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.general import OneByOne
from flower_raco.core.models.backend_choice import Backends
from flower_raco.core.statistics.broadcast import Broadcast

from networks import (
    FLAT,
    NETWORKS,
    ONLY_COUNTS,
    STATISTICS,
    STEP,
    Made,
    assert_first_record_adds_only_its_own_gradient,
    built,
    failing_on,
    inputs_for,
    network_sums,
)


def test_a_record_on_which_the_model_fails_adds_nothing_and_stops_nothing():
    def step(m, x):
        return m.dense(x) + m.table(x[:, 0].long())

    model = built(lambda: Made(step, dense=nn.Linear(6, 3), table=nn.Embedding(2, 3)), FLAT)
    inputs, labels = inputs_for(FLAT, 4).abs().clip(max=1), torch.arange(4) % 3
    broadcast = Broadcast(model.initial())
    expected = network_sums(model, FLAT, inputs[1:], labels[1:], broadcast)
    inputs[0, 0] = 99
    found = network_sums(model, FLAT, inputs, labels, broadcast)
    for name in STATISTICS[:-1]:
        np.testing.assert_array_equal(found[name], expected[name])


def test_a_record_that_fails_only_in_the_backward_pass_adds_no_gradient():
    class Failing(OneByOne):
        def forward(self, inputs, seed):
            logits, backward = super().forward(inputs, seed)

            def failing_backward(logit_gradients):
                assert inputs.max() < 50
                return backward(logit_gradients)

            return Forward(logits, failing_backward)

    model, inputs = built(lambda: nn.Linear(6, 3), FLAT), inputs_for(FLAT, 7)
    padded = replace(model.backends.training, backend=Failing(model.adapter, 3), size=4)
    model.backends = Backends(padded, padded)
    inputs[0, 0], labels, broadcast = 99, torch.arange(7) % 3, Broadcast(model.initial())
    found, expected, alone = (
        network_sums(model, FLAT, inputs[some], labels[some], broadcast)["gradient"]
        for some in (slice(7), slice(1, 7), slice(1))
    )
    np.testing.assert_array_equal(found, expected)
    assert expected.any()
    assert not alone.any()


def test_a_record_that_asks_for_too_much_memory_stops_nothing():
    def step(m, x):
        return m.dense(x) + 0 * len(torch.empty(int(x[0, 0].abs())))

    model, inputs = built(lambda: Made(step, dense=nn.Linear(6, 3)), FLAT), inputs_for(FLAT, 4)
    inputs[0, 0] = 2.0**58
    assert_first_record_adds_only_its_own_gradient(model, FLAT, inputs)


def test_no_weights_let_a_bad_record_pass_for_a_broken_machine():
    def step(m, x):
        return m.dense(x) + m.table((x[:, 0] * m.dense.bias[0]).abs().long())

    model = built(
        lambda: Made(step, dense=nn.Linear(6, 3), table=nn.Embedding(2, 3)), FLAT, micro_batch=4
    )
    inputs, labels, parameters = inputs_for(FLAT, 4), torch.arange(4) % 3, model.initial().copy()
    inputs[1:, 0], parameters[18] = 0, 1e9  # Only a record that starts with 0 now works.
    found, expected = (
        network_sums(model, FLAT, inputs[at:], labels[at:], Broadcast(parameters))["gradient"]
        for at in (0, 1)
    )
    np.testing.assert_array_equal(found, expected)
    assert expected.any()


@pytest.mark.parametrize(
    "run_out", [Mock(side_effect=torch.OutOfMemoryError), lambda _: torch.empty(2**58)]
)
def test_running_out_of_memory_stops_the_round(run_out):
    spec, _, make = NETWORKS["tied"]
    model = built(make, spec, micro_batch=4)
    model.prepare()
    backend = model.backends.training.backend
    backend.operations[backend.trace.operations[1]] = run_out
    with pytest.raises(RuntimeError):
        network_sums(model, spec, inputs_for(spec, 3), [0, 1, 2], Broadcast(model.initial()))


@pytest.mark.parametrize("name", ["dense", "branching"])
@pytest.mark.parametrize("stage", ["forward", "backward", "prediction"])
def test_a_failing_machine_stops_the_round_or_changes_nothing(name, stage):
    spec, _, make = NETWORKS[name]
    model, inputs = built(make, spec, micro_batch=4), inputs_for(spec, 4)
    release = ONLY_COUNTS if stage == "prediction" else STEP
    owner, method = (
        (torch.autograd, "grad")
        if stage == "backward"
        else (model.backends.training.backend, "forward")
    )

    def outcome(failing_calls):
        with patch.object(owner, method, failing_on(getattr(owner, method), failing_calls)):
            found = network_sums(
                model, spec, inputs, [0, 1, 2, 0], Broadcast(model.initial()), release
            )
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
