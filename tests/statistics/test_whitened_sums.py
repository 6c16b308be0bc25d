"""The whitening matrix is applied to the sum, and no matrix makes it exceed the sensitivity."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

from flower_raco.core.base import exact
from flower_raco.core.gradients.linear import DIGIT_BITS, MatrixBasis
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.protocol import read_broadcast
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.job.planning import make_plan

from helpers import PARITY, dense_rows, exact_sums, job, summation_of, table

NAMES = ["gradient", "slopes"]
STEP = Release(name="s", parts=[Part(statistic=s, share=0.5) for s in NAMES], noise_multiplier=1.0)
CROWD = 2**30 - 2


def hostile_bases(row):
    """Bases of every size, and ones that all but annihilate the row while they stretch others."""
    rng, width = np.random.default_rng(0), len(row)
    plain = rng.uniform(-1, 1, (width, width))
    blind = plain - np.outer(row, row @ plain) / (row @ row)
    blind /= 2 * np.abs(blind).max()
    yield from (size * plain for size in (0, 1e-300, 1e-60, 1e-12, 1, LARGEST))
    yield plain * np.logspace(-40, 12, width)
    yield plain * np.logspace(-40, 12, width)[:, None]
    yield np.outer(plain[0], plain[1])
    for leak in (0, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3):
        yield from (size * (blind + leak * plain) for size in (1, LARGEST))


def coarse(rows):
    return rows.mapped(lambda kept: exact.rounded(kept, DIGIT_BITS))


@pytest.mark.parametrize("form", ["compact", "dense", "additive"])
@pytest.mark.parametrize("classes", [2, 3])
def test_one_record_moves_the_finished_sums_within_the_sensitivity(classes, form, monkeypatch):
    """Also among a billion like records, whose exact sum is a multiple of the one's."""
    monkeypatch.setattr(Linear, "micro_batch", 16)
    asked = job(PARITY, classes=classes)
    plan = make_plan(asked.replace(model={"kind": form}) if form == "additive" else asked, 1)
    rng = np.random.default_rng(1)
    rows = pd.concat([table(1, 5, classes)] * 20 + [table(20, 0, classes)])
    records, model = encode(rows, plan.data), Linear(plan.data)
    if form == "dense":
        records = replace(records, inputs=dense_rows(records.inputs.dense()))
    groups = np.arange(40) >= 0, np.arange(40) > 0, np.arange(40) == 0
    larger, smaller, alone = (summation_of(records.of_people(g), plan, model) for g in groups)
    reached = dict.fromkeys(NAMES, 0.0)
    for basis in hostile_bases(coarse(records.inputs).dense()[0]):
        parameters = 1e-3 * rng.normal(size=plan.shape("gradient"))
        sent = Broadcast(parameters, basis=basis, clip=1 / LARGEST, row_norm=1 / LARGEST)
        broadcast = read_broadcast(sent.to_bytes(), plan)
        before, after = (exact_sums(each, STEP, broadcast) for each in (smaller, larger))
        own = alone.exact_sums(STEP, broadcast, Randomness.for_use(0))
        for name, statistic, terms in zip(NAMES, STEP.statistics, own, strict=True):
            crowds = [statistic.finished(count * terms, model) for count in (CROWD, CROWD + 1)]
            for shift in (after[name] - before[name], (crowds[1] - crowds[0]) * exact.UNIT):
                reached[name] = max(reached[name], np.linalg.norm(shift))
    for name, length in reached.items():
        assert 0.999 < length / plan.sensitivity(STEP, name) <= 1


def test_no_norm_is_too_low_and_no_total_is_rounded_early():
    rows = coarse(encode(table(2), job().replace(model={"kind": "additive"}).data).inputs)
    as_fractions = np.vectorize(Fraction, [object])
    total = np.random.default_rng(0).integers(-(2**44), 2**44, (2, 1, rows.width))
    # The high digit is huge along the first row, which some of the bases annihilate.
    total[0] = (2.0**44 * rows.dense()[0]).astype(np.int64)
    for matrix in hostile_bases(rows.dense()[0]):
        basis, rounded = MatrixBasis(matrix, np.asarray), exact.coefficients(matrix.T).T
        true = ((as_fractions(rows.dense()) @ as_fractions(rounded)) ** 2).sum(axis=1)
        assert (as_fractions(basis.whitened(rows).norms) ** 2 >= true * Fraction(1 - 2**-50)).all()
        high, low = total.astype(object)
        whole = (high + low * Fraction(1, 2**DIGIT_BITS)) @ as_fractions(rounded / basis.floor)
        assert (abs(basis.apply_matrix(total) - whole) <= 1.01 + abs(whole) / 2**51).all()


def test_an_honest_basis_of_the_greatest_width_loses_nothing_to_the_floor():
    """The row lies along the least eigenvalue, and all the others are the greatest."""
    columns = {"x": {"min": -1, "max": 1}, "c": {"categories": list(range(1997))}}
    schema = Schema(label="y", classes=[0, 1], columns=columns)
    rows = encode(pd.DataFrame({"x": [0], "c": [3], "y": [0]}), schema).inputs
    row, rng = rows.dense()[0], np.random.default_rng(0)
    spread = rng.choice([-1, 1], (2000, 2000)) / 2000**0.5  # Its columns' L1 norms are the largest.
    matrix = 32 * (spread - np.outer(row, row @ spread) / 2) + 0.1 * np.outer(row, row) / 2
    basis = MatrixBasis(matrix, np.asarray)
    assert basis.floor < 0.1
    whitened = basis.whitened(rows)
    term = basis.apply_matrix(whitened.sum(1 / whitened.norms[None]).astype(np.int64)) * exact.UNIT
    assert whitened.norms == pytest.approx(0.1 * 2**0.5, rel=1e-3)
    assert np.linalg.norm(term) == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(term.ravel(), row / 2**0.5, atol=1e-4)
