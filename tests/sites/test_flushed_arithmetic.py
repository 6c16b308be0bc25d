"""Neither the noise nor a sensitivity relies on subnormal numbers, which a worker flushes."""

import itertools

import numpy as np
import pytest
import torch

from flower_raco.core.gradients import per_parameter
from flower_raco.core.privacy import mechanisms, noise
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.subnormals import flushing_thread
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.job.planning import make_plan

from helpers import PARITY, exact_sums, job, quick_job, summation_of, table

LAPLACE = Release(
    name="soft", parts=[Part(statistic="soft_histogram")], noise_multiplier=1.0, mechanism="laplace"
)


@pytest.fixture
def run():
    with flushing_thread() as run:
        yield run


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace", "wishart"])
def test_flushing_changes_no_draw_of_noise(run, mechanism):
    plan = make_plan(job(strategy={"name": "qop"}) if mechanism == "wishart" else quick_job(), 3)
    release = LAPLACE if mechanism == "laplace" else plan.release_in(1)
    assert release.mechanism == mechanism

    def draws():
        mechanisms._widening.cache_clear()
        sums, randomness = np.arange(plan.length(release)), Randomness.for_use(0)
        return [noise.add_noise(sums, plan, release, 0.5, randomness) for _ in range(20)]

    np.testing.assert_array_equal(run(draws), draws())


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_record_stays_within_each_sensitivity_at_subnormal_weights(run, kind):
    asked = job(PARITY).replace(model={"kind": kind})
    model = asked.model.build(asked.data)
    plan, record = make_plan(asked, 1, model), encode(table(1), asked.data)
    names = ["gradient", "clip_count", "soft_histogram", "near_count"]
    release = Release(
        name="all", parts=[Part(statistic=name, share=0.1) for name in names], noise_multiplier=1.0
    )
    summation, signs = (
        summation_of(record, plan, model),
        np.random.default_rng(0).uniform(-1, 1, 10_000),
    )
    weights = signs[: model.initial().size].reshape(model.initial().shape)
    sizes = [1e-310, 1e-160, 1e-40, 1e-20, 1.0, 30.0, LARGEST]
    for size, clip in itertools.product(sizes, [1 / LARGEST, 1.0]):
        broadcast = Broadcast(size * weights).replace(clip=clip)
        sums = run(lambda broadcast=broadcast: exact_sums(summation, release, broadcast))
        for name in names:
            assert np.linalg.norm(sums[name]) <= plan.sensitivity(release, name) + 1e-15


@pytest.mark.parametrize("small", [1e-39, 1e-30, 1e-22, 1e-19, 3e-19])
def test_a_networks_norms_are_upper_bounds_although_their_squares_are_flushed(run, small):
    random = torch.Generator().manual_seed(0)
    outputs = small * (torch.rand(8, 3, 300, generator=random) - 0.5)
    inputs = 1e15 * (torch.rand(8, 3, 2, generator=random) - 0.5)
    gradients = outputs.double().mT @ inputs.double()
    rows = outputs.flatten(0, 1)
    assert (run(lambda: per_parameter._norms(rows)) >= rows.double().norm(dim=1)).all()
    by_products = run(lambda: per_parameter._norms_by_products(outputs, inputs))
    assert (by_products >= gradients.norm(dim=(1, 2))).all()
