"""A gradient's computed norm is an upper bound, so no record exceeds the sensitivity."""

from itertools import product

import numpy as np
import pytest
import torch

from flower_raco.core.base import exact
from flower_raco.core.gradients.per_parameter import Full, NetworkGradients, OuterProductSum
from flower_raco.core.statistics.broadcast import Broadcast

from networks import NETWORKS, built, inputs_for, network_sums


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
            alone = network_sums(model, spec, added, labels[:1], broadcast)
            assert np.linalg.norm(alone["gradient"]) <= 1
            assert abs(alone["clip_count"]) <= 0.5
        broadcast = Broadcast(model.initial())
        before = network_sums(model, spec, others, labels[1:], broadcast)["gradient"]
        after = network_sums(model, spec, torch.cat([added, others]), labels, broadcast)["gradient"]
        alone = network_sums(model, spec, added, labels[:1], broadcast)["gradient"]
        np.testing.assert_array_equal(after - before, alone)


def true_norms(part):
    left, right = part.tensors
    return (left.double().mT @ right.double()).flatten(1).norm(dim=1)


def test_a_norm_is_an_upper_bound_where_terms_cancel_or_squares_underflow():
    big = 1e7 * torch.rand(20, 1, 30, generator=torch.Generator().manual_seed(0))
    cancelling = OuterProductSum([torch.cat([big] * 3, 1), torch.cat([big, 2 * big, -3 * big], 1)])
    vanishing = OuterProductSum([torch.full((20, 1, 3), 1e18), torch.full((20, 1, 3), 1e-24)])
    for part in (cancelling, vanishing):
        for record in torch.eye(20, dtype=torch.float64):
            gradients = NetworkGradients([part])
            total = gradients.sum(record / gradients.norms.clip(min=1e-12))
            assert total.double().norm() * exact.UNIT <= 1
        assert (gradients.norms >= true_norms(part)).all()


def test_a_norm_is_an_upper_bound_where_large_entries_would_swallow_small_ones():
    values = torch.cat([torch.ones(1, 64), torch.full((1, 2**21), 2.0**-12.1)], dim=1)
    assert NetworkGradients([Full([values])]).norms >= values.double().norm()


@pytest.mark.parametrize("positions", [2, 64, 600])
def test_a_norm_from_the_factors_is_an_upper_bound_and_a_close_one(positions):
    generator = torch.Generator().manual_seed(positions)
    part = OuterProductSum(torch.randn(2, 8, positions, 256, generator=generator).unbind())
    ratios = part.norms / true_norms(part)
    assert ratios.min() >= 1
    assert ratios.max() < 1.004


@pytest.mark.parametrize("positions", [2, 300])
def test_no_factor_overflows_as_it_is_scaled(positions):
    generator = torch.Generator().manual_seed(0)
    for sizes in product([0, 1e-44, 1e-25, 1, 1e19, 1e31], repeat=2):
        factors = (size * torch.randn(1, positions, 256, generator=generator) for size in sizes)
        gradients = NetworkGradients([OuterProductSum(list(factors))])
        assert gradients.sum(1 / gradients.norms).double().norm() * exact.UNIT <= 1, sizes
