"""No record's index can reach into another record's tensors."""

import pytest
import torch
from torch import nn

from flower_raco.core.gradients.general import Vectorised

from networks import (
    FLAT,
    Made,
    Reversed,
    adapted,
    assert_first_record_adds_only_its_own_gradient,
    built,
    inputs_for,
)


def test_no_index_reaches_another_records_copy_of_a_table():
    def step(m, x):
        return m.last(m.table(x[:, 0].long()) * m.table(x[:, 1].long()))

    model = built(
        lambda: Made(step, table=nn.Embedding(10, 16), last=nn.Linear(16, 3)), FLAT, micro_batch=8
    )
    inputs = inputs_for(FLAT, 9).abs()
    inputs[0] = 13
    assert_first_record_adds_only_its_own_gradient(model, FLAT, inputs)


def filling(m, x):
    return m.last(m.first(x).index_fill(1, x[0, :1].long(), 0.0))


def in_its_own_table(m, x):
    with torch.no_grad():  # So that it has no trace.
        hidden = m.first(x)
    tables = (hidden * m.first.bias).view(-1, 4, 4)
    rows = [nn.functional.embedding(r[0].long(), t) for r, t in zip(x, tables, strict=True)]
    return m.last(torch.stack(rows).repeat(1, 4))


@pytest.mark.parametrize(("step", "index"), [(filling, -1), (in_its_own_table, 5)])
def test_no_index_reaches_any_other_tensor_of_another_record(step, index):
    def by_rows(m, x):
        return torch.cat([step(m, row[None]) for row in x])

    model = built(
        lambda: Made(by_rows, first=nn.Linear(6, 16), last=nn.Linear(16, 3)), FLAT, micro_batch=8
    )
    inputs = inputs_for(FLAT, 9).abs()
    inputs[0] = index
    assert_first_record_adds_only_its_own_gradient(model, FLAT, inputs)


def test_vmap_is_not_used_if_one_pass_cannot_show_all_that_the_network_does():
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
        backend = Vectorised(adapted(Made(step, dense=nn.Linear(6, 3))), 3)
        assert backend.keeps_records_apart(inputs_for(FLAT, 1)) == (step is plain)
