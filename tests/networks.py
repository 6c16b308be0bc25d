"""Small networks with the features that make per-record gradients hard, and test helpers."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from flower_raco import Job
from flower_raco.core.gradients.backend import NetworkAdapter
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import exact_sums, summation_of

FLAT, IMAGE, SEQUENCE = {"shape": [6]}, {"shape": [2, 9, 9]}, {"shape": [5, 6]}
TOKENS = {"shape": [5], "vocabulary": 7}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STATISTICS = ["gradient", "clip_count", "histogram", "soft_histogram", "sizes"]
STEP = Release(
    name="s", parts=[Part(statistic=s, share=0.2) for s in STATISTICS], noise_multiplier=1.0
)
ONLY_COUNTS = Release(name="s", parts=[Part(statistic="histogram")], noise_multiplier=1.0)
SEED = int(Randomness.for_use(0).words(1)[0])
"""The dropout seed that a site draws in `exact_sums`."""


class Made(nn.Module):
    """A module from its forward function and its layers."""

    def __init__(self, step, **layers):
        super().__init__()
        self.step = step
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.step(self, x)


def stack(*layers):
    return nn.Sequential(*layers)


def tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return stack(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(6, 3))


def reused():
    layer = nn.Linear(6, 6)
    return stack(layer, nn.Tanh(), layer, nn.Linear(6, 3))


def partly_frozen():
    module = stack(nn.Linear(6, 5), nn.BatchNorm1d(5).eval(), nn.Tanh(), nn.Linear(5, 3))
    module[:2].requires_grad_(False)
    module[3].bias.requires_grad_(False)
    return module


def hooked():
    module = stack(nn.Linear(6, 5), nn.Linear(5, 3))
    module[0].register_forward_hook(lambda layer, _, output: output * layer.bias)
    return module


def by_hand(m, x):
    x = functional.max_pool2d(functional.relu(m.convolution(x), inplace=True), 2)
    x = functional.dropout(x.view(x.size(0), -1), 0.3, training=m.training)
    return functional.log_softmax(m.dense(x), dim=1)


def overwriting(m, x):
    hidden = m.first(x)
    hidden.mul_(2).relu_()
    return m.last(hidden)


def reading_what_was_overwritten(m, x):
    hidden = m.first(x)
    return m.last(m.relu(hidden) + hidden)


def branching(m, x):
    return m.first(x) if x.flatten()[0] > 0.5 else m.last(x)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x @ self.weight.T


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, back):
        return 0.99 * back


def partly_without_gradient(m, x):
    with torch.no_grad():
        hidden = m.first(x)
    return m.last(hidden * m.first.bias)


def first_token(m, x):
    """Its last layers work on one position, as a transformer's do."""
    positions = torch.arange(x.shape[1], device=x.device)
    hidden = m.tokens(x) + m.positions(positions)
    hidden = functional.scaled_dot_product_attention(
        *(hidden[:, None],) * 3, attn_mask=(x > 0)[:, None, None] | (positions == 0)
    )[:, 0]
    return m.last(m.norm(hidden + m.dropout(m.first(hidden).tanh()) * m.scale.weight)[:, -2])


def two(first, last, **more):
    return {"first": nn.Linear(*first), "last": nn.Linear(*last), **more}


NETWORKS = {
    "dense": (
        FLAT,
        "Layered",
        lambda: stack(nn.Linear(6, 9), nn.ReLU(True), nn.Linear(9, 3, False)),
    ),
    "dropout": (FLAT, "Layered", lambda: stack(nn.Linear(6, 9), nn.Dropout(0.5), nn.Linear(9, 3))),
    "frozen": (FLAT, "Layered", partly_frozen),
    "convolutions": (
        IMAGE,
        "Layered",
        lambda: stack(
            *(nn.Conv2d(2, 24, (3, 2), padding="same"), nn.GroupNorm(2, 24), nn.ReLU(True)),
            *(nn.Conv2d(24, 32, 3, stride=(4, 5), padding=(1, 0), dilation=(2, 1)), nn.Dropout2d()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)),
        ),
    ),
    "by hand": (
        IMAGE,
        "Layered",
        lambda: Made(by_hand, convolution=nn.Conv2d(2, 3, 2), dense=nn.Linear(48, 3)),
    ),
    "sequence": (
        SEQUENCE,
        "Layered",
        lambda: stack(
            *(nn.Linear(6, 48), nn.ReLU(True), nn.Linear(48, 48), nn.LayerNorm(48)),
            *(nn.Conv1d(5, 2, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3)),
        ),
    ),
    "tied": (FLAT, "Layered", tied),
    "reused": (FLAT, "Layered", reused),
    "hooked": (FLAT, "Layered", hooked),
    "subclass": (FLAT, "Layered", lambda: Doubled(6, 3)),
    "outside its layer": (
        FLAT,
        "Layered",
        lambda: Made(lambda m, x: m.last(m.first(x) @ m.first.weight), **two((6, 4), (6, 3))),
    ),
    "in place": (FLAT, "Layered", lambda: Made(overwriting, **two((6, 4), (4, 3)))),
    "aliased": (
        FLAT,
        "Layered",
        lambda: Made(reading_what_was_overwritten, **two((6, 9), (9, 3), relu=nn.ReLU(True))),
    ),
    "grouped": (
        IMAGE,
        "Layered",
        lambda: stack(nn.Conv2d(2, 4, 8, groups=2), nn.Flatten(), nn.Linear(16, 3)),
    ),
    "embedding": (
        TOKENS,
        "Layered",
        lambda: stack(nn.Embedding(7, 4), nn.Dropout(0.3), nn.Flatten(), nn.Linear(20, 3)),
    ),
    "first token": (
        TOKENS,
        "Layered",
        lambda: Made(
            first_token,
            **two((24, 24), (24, 3), norm=nn.LayerNorm(24), dropout=nn.Dropout(0.3)),
            tokens=nn.Embedding(7, 24, padding_idx=0),
            positions=nn.Embedding(5, 24),
            scale=nn.Linear(24, 1),
        ),
    ),
    "two texts": (
        TOKENS,
        "Layered",
        lambda: Made(
            lambda m, x: m.last(m.table(x[:, :2]).sum(1) * m.table(x[:, 2:]).sum(1)),
            table=nn.Embedding(7, 4, padding_idx=0),
            last=nn.Linear(4, 3),
        ),
    ),
    "batch norm in eval mode": (
        IMAGE,
        "Layered",
        lambda: stack(nn.Conv2d(2, 4, 8), nn.BatchNorm2d(4).eval(), nn.Flatten(), nn.Linear(16, 3)),
    ),
    "one position": (
        SEQUENCE,
        "Layered",
        lambda: Made(lambda m, x: m.last(m.first(x).relu()[:, 0]), **two((6, 16), (16, 3))),
    ),
    "no gradient": (
        FLAT,
        "Vectorised",
        lambda: Made(partly_without_gradient, **two((6, 4), (4, 3))),
    ),
    "own backward": (
        FLAT,
        "OneByOne",
        lambda: Made(lambda m, x: m.last(Reversed.apply(m.first(x))), **two((6, 4), (4, 3))),
    ),
    "attention": (
        SEQUENCE,
        "Layered",
        lambda: stack(
            nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), nn.Flatten(), nn.Linear(30, 3)
        ),
    ),
    "recurrent": (
        SEQUENCE,
        "Layered",
        lambda: Made(
            lambda m, x: m.last(m.lstm(x)[0][:, -1]),
            lstm=nn.LSTM(6, 4, 2, batch_first=True, dropout=0.3),
            last=nn.Linear(4, 3),
        ),
    ),
    "branching": (
        FLAT,
        None,
        lambda: Made(
            lambda m, x: torch.cat([branching(m, row[None]) for row in x]), **two((6, 3), (6, 3))
        ),
    ),
}
"""For each network: its input, the backend that it must get (None for any), and its factory."""


def schema_for(spec, classes=3):
    return Schema(label="y", classes=list(range(classes)), input=spec)


def built(make, spec, device="cpu", classes=3, **settings):
    return ModelChoice(module=make, **settings).build(schema_for(spec, classes), device)


def adapted(module):
    return NetworkAdapter(module, schema_for(FLAT).inputs)


def inputs_for(spec, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if "vocabulary" in spec:
        return torch.randint(spec["vocabulary"], (count, *spec["shape"]), generator=generator)
    return torch.randn(count, *spec["shape"], generator=generator)


def gradients_alone(module, inputs, labels, seed):
    """Each record's gradient of the cross-entropy, by plain autograd, as rows."""
    trained, rows = [p for p in module.parameters() if p.requires_grad], []
    for one, label in zip(inputs, labels, strict=True):
        torch.manual_seed(seed)
        loss = functional.cross_entropy(module(one[None].clone()), label[None])
        each = torch.autograd.grad(loss, trained, materialize_grads=True)
        rows.append(torch.cat([gradient.flatten() for gradient in each]))
    return torch.stack(rows).double().cpu().numpy()


def network_sums(model, spec, inputs, labels, broadcast, release=STEP):
    """A site's exact sums over these records, before any noise."""
    asked = Job(
        data=schema_for(spec), privacy={"epsilon": 1.0, "delta": 1e-5}, model={"kind": "mlp"}
    )
    plan = make_plan(asked.replace(strategy={"sample_rate": 1.0}), 1, model)
    records = Records(np.asarray(inputs), np.asarray(labels), {}, np.arange(len(labels)))
    return exact_sums(summation_of(records, plan, model), release, broadcast)


def assert_first_record_adds_only_its_own_gradient(model, spec, inputs):
    labels, broadcast = torch.arange(len(inputs)) % 3, Broadcast(model.initial())
    both, others, own = (
        network_sums(model, spec, inputs[some], labels[some], broadcast)["gradient"]
        for some in (slice(None), slice(1, None), slice(1))
    )
    np.testing.assert_array_equal(both - others, own)
    assert others.any()


def failing_on(work, calls):
    """Wrap a function so that these calls of it, counted from 0, fail as a broken GPU would."""
    numbers = itertools.count()

    def flaky(*arguments, **keywords):
        if next(numbers) in calls:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        return work(*arguments, **keywords)

    return flaky
