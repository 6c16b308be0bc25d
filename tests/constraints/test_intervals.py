"""Simulated private evaluations: intervals cover, and large enough groups get a verdict."""

import numpy as np
import pytest
from scipy.stats import binomtest

from flower_raco import rate
from flower_raco.budget import evaluation_noise
from flower_raco.constraints import resolution
from flower_raco.constraints.estimate import MISS_PROBABILITY, estimate
from flower_raco.constraints.histogram import NoisyHistogram, SampledHistogram
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.spec.strata import Strata
from flower_raco.job.planning import make_plan

from helpers import CLASSES, COLUMNS, job

GAPS = [
    "demographic_parity",
    "equalized_odds",
    "equal_opportunity",
    "accuracy_parity",
    "parity_ratio",
]
LEVELS = [
    "false_negative_rate",
    "false_positive_rate",
    "positive_rate",
    "precision",
    "recall",
    "coverage",
]
EVERY_KIND = [
    *({"kind": kind, "by": "region", "bound": 0.5} for kind in GAPS + LEVELS),
    *({"kind": kind, "bound": 0.5} for kind in ("false_negative_rate", "precision")),
    {"kind": "demographic_parity", "by": "region", "compare": "rest", "bound": 0.5},
    {"kind": "churn", "column": "old", "bound": 0.5},
    rate({"@prediction": "yes"}, among={"region": "west"}) >= 0.8 * rate("yes"),
]
TRIALS = 200


def setting(constraints, records, classes=2, alike=False):
    """Return constraints, their true histogram and its noise. Regions hold 70, 25 and 5%."""
    old = {"old": {"categories": CLASSES[classes], "feature": False}}
    constraints = [dict(each) | {"on": "records"} for each in constraints]
    asked = job(*constraints, classes=classes, data={"columns": COLUMNS | old})
    plan, rng = make_plan(asked, 1), np.random.default_rng(0)
    tables = []
    for partition in Strata(asked.data, asked.crossings).partitions:
        shares = {(): [1], ("region",): [0.7, 0.25, 0.05, 0]}.get(partition.columns)
        shares = np.array(shares or [1 / (classes + 1)] * (classes + 1))
        confusion = 2 * np.eye(classes) + rng.random(
            (1 if alike else len(shares), classes, classes)
        )
        joint = shares[:, None, None] * confusion / confusion.sum(axis=(1, 2), keepdims=True)
        tables.append(records * joint.reshape(-1, classes))
    return asked.inequalities([]), np.concatenate(tables), evaluation_noise(plan)


def noised(mass, noise, rng):
    centred = mass - mass.mean(axis=1, keepdims=True) + rng.normal(0, noise[0], mass.shape)
    return NoisyHistogram.released(centred, rng.normal(mass.sum(axis=1), noise[1]), *noise)


def coverage(compiled, mass, draw):
    truth = [each.value for each in estimate_all(compiled, SampledHistogram(mass))]
    trials = (zip(estimate_all(compiled, draw()), truth, strict=True) for _ in range(TRIALS))
    return np.mean([all(e.low - 1e-9 <= t <= e.high + 1e-9 for e, t in trial) for trial in trials])


@pytest.mark.parametrize("records", [2_000, 50_000])
@pytest.mark.parametrize("constraint", EVERY_KIND, ids=lambda c: dict(c)["kind"])
@pytest.mark.integration
def test_each_kinds_interval_covers(constraint, records):
    (compiled, mass, noise), rng = setting([constraint], records), np.random.default_rng(1)
    assert coverage(compiled, mass, lambda: noised(mass, noise, rng)) >= 0.95


@pytest.mark.parametrize(("classes", "alike"), [(2, False), (2, True), (3, False)])
@pytest.mark.integration
def test_the_intervals_cover_together(classes, alike):
    compiled, mass, noise = setting(EVERY_KIND[:-1:2], 20_000, classes, alike)
    rng = np.random.default_rng(2)
    assert coverage(compiled, mass, lambda: noised(mass, noise, rng)) >= 0.95


def test_leaving_out_the_noise_in_the_sizes_would_not_cover():
    compiled, mass, noise = setting([{"kind": "recall", "bound": 0.5}], 5000)
    rng = np.random.default_rng(3)
    noise = noise[0], 3 * noise[1]
    assert (
        coverage(compiled, mass, lambda: NoisyHistogram(noised(mass, noise, rng).mass, noise[0], 0))
        < 0.9
    )


def test_sampling_intervals_cover_the_population():
    (compiled, mass, _), rng = setting(EVERY_KIND[::4], 1500), np.random.default_rng(4)
    assert (
        coverage(compiled, mass, lambda: SampledHistogram(rng.poisson(mass).astype(float))) >= 0.95
    )


def test_a_single_rates_sampling_interval_is_wilsons():
    (compiled,) = job({"kind": "recall", "bound": 0.5}).inequalities([])
    found = estimate(compiled, SampledHistogram(np.array([[50.0, 9.0], [3.0, 37.0]])))
    expected = binomtest(37, 40).proportion_ci(1 - MISS_PROBABILITY, method="wilson")
    assert (found.low, found.high) == pytest.approx(expected)


@pytest.mark.parametrize(("size", "least", "most"), [(1, 0.7, 1), (0.4, 0, 0.4)])
def test_a_group_of_the_planned_size_is_resolved_and_a_much_smaller_one_is_not(size, least, most):
    asked = job({"kind": "false_negative_rate", "bound": 0.1, "on": "records"})
    rng = np.random.default_rng(5)
    (compiled,), noise = asked.inequalities([]), evaluation_noise(make_plan(asked, 1))
    positives = size * resolution.smallest_group(compiled, *noise).size

    def with_rate(missed):
        return np.array([[9000, 1000], [positives * missed, positives * (1 - missed)]])

    (tightened,) = resolution.tightened_bounds(
        compiled, NoisyHistogram(with_rate(0.1), *noise), extra=0.002
    )
    verdicts = [
        estimate(compiled, noised(with_rate(tightened), noise, rng)).verdict for _ in range(TRIALS)
    ]
    assert least <= verdicts.count("met") / TRIALS <= most
