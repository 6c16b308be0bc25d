"""A linear model's shortcuts, such as skipping features that no record has, change no number."""

import numpy as np
import pytest

from flower_raco.core.base import exact
from flower_raco.core.gradients.linear import Basis, LinearInputs, MatrixBasis
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.site.deadlines import _slowest_tables
from flower_raco.job.planning import make_plan

from helpers import dense_rows, job

COUNT, WIDTH = 300, 41


def results(matrix, picked, basis):
    """The picked rows' logits and norms, their sums by stratum, and the features that were read."""
    inputs, rng = LinearInputs(dense_rows(matrix)), np.random.default_rng(1)
    batch, weights = inputs[picked], exact.coefficients(rng.normal(size=(2, WIDTH)))
    logits, rows = batch.forward(weights, basis).logits, batch.whitened(basis)
    np.testing.assert_array_equal(logits, weights @ matrix[picked].T)
    scales = rng.uniform(-1, 1, logits.shape) / rows.norms
    sums = rows.sum(scales), rows.sum(scales, rng.integers(3, size=len(rows.norms)), 4)
    return (logits, rows.norms, *sums), len(rows.rows.numbers_at)


@pytest.mark.parametrize("picked", [slice(5, COUNT - 1), np.arange(0, COUNT - 1, 2)])
@pytest.mark.parametrize("whitens", [False, True])
def test_one_record_with_the_skipped_features_changes_no_bit_of_the_others(picked, whitens):
    rng = np.random.default_rng(0)
    full = exact.rounded(rng.uniform(-1, 1, (COUNT, WIDTH)), exact.FEATURE_BITS)
    full[:-1, 1::2] = 0
    basis = MatrixBasis(rng.normal(size=(WIDTH, WIDTH)), np.asarray) if whitens else Basis()
    without, few = results(full[:-1], picked, basis)
    with_her, many = results(full, picked, basis)
    assert (few, many) == (21, WIDTH)
    np.testing.assert_equal(without, with_her)


@pytest.mark.parametrize("one_hot", [2, 5])
def test_one_hot_features_that_are_added_in_pairs_give_the_dense_sums(one_hot):
    rng, count = np.random.default_rng(0), 3_000
    places = 1 + 3 * np.arange(one_hot + 1)[:, None] + rng.integers(3, size=(one_hot + 1, count))
    values = rng.integers(9, size=(1, count)) * 1.0
    rows = CompactRows(20, np.ones((count, 1)), np.array([0]), places.astype(np.int32), values)
    factors, strata = rng.integers(-(2**28), 2**28, (2, count)) * 1.0, rng.integers(3, size=count)
    expected = np.stack([(factors * (strata == each)) @ rows.dense() for each in range(3)], 1)
    np.testing.assert_array_equal(rows.sum(factors, strata, 3), expected)
    np.testing.assert_array_equal(rows.sum(factors)[:, 0], expected.sum(axis=1))


@pytest.mark.parametrize("rows", [1, 50])
def test_a_timing_run_covers_skipping_no_feature_and_the_largest_copy(rows):
    columns = {f"x{at}": {"min": 0, "max": 1} for at in range(40)}
    tables = _slowest_tables(make_plan(job(data={"columns": columns}), 1), rows)
    read = [len(LinearInputs(each.inputs)._lean_rows(slice(None)).numbers_at) for each in tables]
    assert read == [81, 81, 48]  # Forty numbers, their indicators and the constant; 60% of those.
