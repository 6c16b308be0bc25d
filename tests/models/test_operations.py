"""Which networks a record's values could make fail, against what really happens to them."""

import runpy
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.operations import value_dependent_operations
from flower_raco.core.spec.inputs import Input, Inputs

from helpers import job
from networks import FLAT, Made, built, schema_for

EXTREMES = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 0.0, -1.0, 7.0])


def fails_on_some_values(model):
    """Whether the plain module raises on records of `FLAT`, at any of some extreme weights."""
    module = model.module(model.initial()).train()
    records = [*EXTREMES[:, None].expand(-1, 6), *EXTREMES.unfold(0, 6, 1)]
    for weight in (None, 3e38, -3e38, 0):
        for parameter in module.parameters() if weight is not None else ():
            nn.init.constant_(parameter, weight)
        for record in records:
            try:
                module(record[None].clone()).sum().backward()
            except (RuntimeError, IndexError, ValueError, AssertionError):
                return True
    return False


def with_a_term(term):
    """A dense layer plus a term of its output `h` and the record `x`, which may use a table."""

    def step(m, x):
        hidden = m.dense(x)
        return hidden + term(m.table, hidden, x).reshape(len(x), -1).sum(1, keepdim=True)

    return built(
        lambda: Made(step, dense=nn.Linear(6, 3), table=nn.Embedding(3, 2)), FLAT, micro_batch=1
    )


def matrix(h):
    return torch.diag_embed(h + 500)


def test_linear_and_additive_models_have_none():
    for kind in ("linear", "additive"):
        asked = job().replace(model={"kind": kind})
        assert asked.model.build(asked.data).value_dependent_operations() == []


def test_the_image_sites_model_has_none():
    make = runpy.run_path(Path(__file__).parents[2] / "clients/images/scan_model.py")["make"]
    schema = schema_for({"shape": [1, 32, 32], "pixels": True}, classes=2)
    model = ModelChoice(module=make, micro_batch=1).build(schema)
    assert model.value_dependent_operations() == []


TRACED = {
    "embedding in the layer 'table'": lambda t, h, x: t(x[:, 0].clamp(0, 2).long()),
    "gather": lambda t, h, x: h.gather(1, x[:, :1].long()),
    "index,": lambda t, h, x: t.weight[x[:, 0].long()],
    "index_select": lambda t, h, x: t.weight.index_select(0, x[:, 0].long()),
    "one_hot": lambda t, h, x: functional.one_hot(x[:, 0].long(), 3),
    "scatter": lambda t, h, x: h.scatter(1, x[:, :1].long(), 1.0),
    "linalg_cholesky": lambda t, h, x: torch.linalg.cholesky(matrix(h)),
    "linalg_inv": lambda t, h, x: torch.linalg.inv(torch.diag_embed(h)),
    "linalg_solve": lambda t, h, x: torch.linalg.solve(torch.diag_embed(h), h[..., None]),
    "floor_divide": lambda t, h, x: torch.full_like(x, 5).long() // (x + 1).long(),
    "remainder": lambda t, h, x: torch.full_like(x, 5).long() % (x + 1).long(),
    "binary_cross_entropy": lambda t, h, x: functional.binary_cross_entropy(x, x, reduction="none"),
    "bernoulli": lambda t, h, x: torch.bernoulli(x) * 0,
}
"""Terms that can fail, by the words that name their operation."""


@pytest.mark.parametrize("words", TRACED)
@pytest.mark.integration
def test_an_operation_that_can_fail_is_named(words):
    model = with_a_term(TRACED[words])
    assert fails_on_some_values(model)
    assert any(text.startswith(words) for text in model.value_dependent_operations())


def asserting(t, h, x):
    assert h.isfinite().all()
    return h


UNTRACED = {
    "assert": asserting,
    "torch's assert": lambda t, h, x: torch._assert_async((x > -1).all(), "negative") or h,
    "item": lambda t, h, x: h * (h.max().item() > 1e9),
    "nonzero": lambda t, h, x: h * (h > 1e9).nonzero().sum(),
    "unique": lambda t, h, x: h + 0 * h.detach().unique().sum(),
    "masked_select": lambda t, h, x: h + h.masked_select(h > 1e9).sum(),
    "mask": lambda t, h, x: h + h[h > 1e9].sum(),
}


@pytest.mark.parametrize("name", UNTRACED)
def test_reading_a_value_or_sizing_an_array_by_one_is_reported(name):
    (found,) = with_a_term(UNTRACED[name]).value_dependent_operations()
    assert "no usable trace" in found


def test_a_distribution_is_reported_if_it_validates_its_arguments_as_it_runs():
    model = with_a_term(lambda t, h, x: torch.distributions.Normal(h, 1.0).log_prob(h * 0))
    assert fails_on_some_values(model)
    assert model.value_dependent_operations()


def test_an_operation_that_only_predicting_has_is_reported():
    def step(m, x):
        return m.dense(x) if m.training else m.table(x[:, 0].long())

    module = Made(step, dense=nn.Linear(6, 3), table=nn.Embedding(2, 3))
    assert built(module, FLAT, micro_batch=1).value_dependent_operations() == [
        "embedding in the layer 'table', whose index may be out of range"
    ]


def test_indices_and_divisors_that_no_value_can_spoil_are_not_reported():
    def term(t, h, x):
        whole = x.long()
        terms = (
            t(whole.clamp(0, 2)),
            t(h.argmax(1)),
            t((x > 0).long() * 2),
            t.weight[whole % 3 - 3],
            h.gather(1, h.topk(2).indices),
            h.scatter(1, h.max(1, keepdim=True).indices, 1.0),
            functional.one_hot(h.argmin(1), 3),
            whole // whole.clamp(min=1),
            h / x[:, :3].exp(),
            h @ torch.linalg.cholesky(torch.eye(3)),
        )
        return torch.cat([each.flatten(1).float() for each in terms], 1)

    model = with_a_term(term)
    assert not fails_on_some_values(model)
    assert model.value_dependent_operations() == []


INDICES = {
    "plain": lambda t: t,
    "shifted": lambda t: t + 5,
    "mirrored": lambda t: 3 - t,
    "difference": lambda t: t[:, :1] - t[:, 1:] + 2,
    "product": lambda t: t[:, :1] * t[:, 1:],
    "negative": lambda t: t * -2 + 6,
    "scaled": lambda t: torch.add(t, t, alpha=3),
    "summed": lambda t: t.sum(1),
    "running": lambda t: t.cumsum(1),
    "positions": lambda t: (t != 0).int().cumsum(1).type_as(t) * (t != 0) + 5,
    "halved": lambda t: (t + 12) // 2,
    "modulo": lambda t: (t + 7) % 8,
    "wrapped": lambda t: (t * 50).to(torch.int8).clamp(max=7).long(),
    "chosen": lambda t: torch.where(t > 3, t + 4, 0),
    "filled": lambda t: t.masked_fill(t > 4, 7),
    "joined": lambda t: torch.cat([t, t + 4], 1),
    "least": lambda t: torch.minimum(t * 3, t + 3),
    "sorted": lambda t: (2 * t).sort(1).values,
}
"""Ways to work out rows of a table of 8 from two tokens. Each fits a vocabulary of 2."""
UNSURE = {"scaled", "chosen", "filled"}
"""Those whose bounds are wider than their true range, so that they are reported too soon."""


def test_an_index_from_tokens_is_reported_if_the_vocabulary_lets_it_leave_its_table():
    def step(m, t):
        rows = (m.get_submodule(name)(index(t)) for name, index in INDICES.items())
        return sum(each.reshape(len(t), -1, 3).sum(1) for each in rows)

    tables = {name: nn.Embedding(8, 3) for name in INDICES}
    model = built(lambda: Made(step, **tables), {"shape": [2], "vocabulary": 2}, micro_batch=1)
    for vocabulary in range(2, 11):
        records = torch.tensor(list(product(range(vocabulary), repeat=2)))
        failing = {
            name
            for name, index in INDICES.items()
            if index(records).min() < 0 or index(records).max() >= 8
        }
        inputs = Inputs.of(Input(shape=(2,), vocabulary=vocabulary))
        found = value_dependent_operations(model.backends.training.backend, inputs, records[:1])
        reported = {text.split("'")[1] for text in found}
        assert failing <= reported <= failing | UNSURE, vocabulary
