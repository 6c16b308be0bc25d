"""The typical row and the whitening matrix, on numbers worked by hand."""

import math

import numpy as np
import pytest

from flower_raco.core.privacy.plan import Role
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan
from flower_raco.strategies.descent.typical_row import (
    assumed_typical_row,
    released_typical_row,
    typical_row,
)
from flower_raco.strategies.raco.geometry import WhitenedGeometry
from flower_raco.strategies.raco.whitening import prior_covariance, whiten

from helpers import PARITY, exact_sums, job, summation_of, table

NUMBER = {"min": -1, "max": 1}


def schema_of(kind="linear", indicators=True, **columns):
    asked = job(data={"columns": columns})
    return asked.replace(model={"kind": kind, "indicators": indicators}).data


def test_shares_of_categories_add_up_to_one_and_a_count_within_the_noise_is_unused():
    """A probability of 1 in 5,000 is 3.54 standard deviations."""
    schema = schema_of(c={"categories": ["a", "b", "c"]})
    row = typical_row(schema, np.array([0.7, 0.4, 0.0353, 0.0355, 1]), 0.01)
    assert row.is_unused.tolist() == [False, False, True, False, False]
    np.testing.assert_allclose(row.filled, [0.65, 0.35, 0, 0, 1])


def test_a_declared_category_is_used_where_the_noise_would_hide_an_equal_share():
    schema = schema_of(c={"categories": ["a", "b", "c"]})
    row = typical_row(schema, np.array([0.7, 0.3, 0, 0, 1]), 0.1)
    assert row.is_unused.tolist() == [False, False, False, True, False]


def test_a_numbers_mean_is_of_its_filled_cells_and_a_noisy_one_is_drawn_to_the_middle():
    schema = schema_of(x=NUMBER)
    row = typical_row(schema, np.array([-0.4, 0.5, 1]), 0.125)
    # The filled half has a mean of -0.8, with noise of 0.25 against an expected spread of 0.5.
    np.testing.assert_allclose(row.filled, [-0.8 * 0.8, 0, 1])
    np.testing.assert_allclose(row.mean(schema), [-0.32, 0.5, 1])


def test_without_means_a_blank_is_the_middle_or_the_plain_mean_of_the_categories():
    row = assumed_typical_row(schema_of(x=NUMBER, c={"categories": ["a", "b"]}))
    np.testing.assert_allclose(row.filled, [0, 0, 0.5, 0.5, 0, 1])
    assert np.flatnonzero(row.is_unused).tolist() == [1, 4]


def test_the_sizes_show_a_small_group_that_the_means_would_hide():
    rows, used = table(4000).assign(sex=["F"] * 70 + ["M"] * 3930), []
    for asked in (job(), job(PARITY)):
        plan = make_plan(asked, 1)
        release, summation = (
            plan.release(Role.PRELIMINARY),
            summation_of(encode(rows, asked.data), plan),
        )
        sums = exact_sums(summation, release, Broadcast(summation.model.initial()))
        row = released_typical_row(plan, release, sums, 4000)
        used.append(not row.is_unused[asked.data.feature_slices["sex"].start])
    assert used == [False, True]


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_without_noise_the_rows_are_centred_and_white(kind):
    schema, rows = job().replace(model={"kind": kind}).data, table(3000)
    rows["score"] = np.linspace(-4, 4, len(rows))
    rows.loc[::5, "age"] = None
    features = np.asarray(encode(rows, schema).inputs)
    row = typical_row(schema, features.mean(axis=0), 1e-9)
    found = whiten(schema, row, features.T @ features / len(rows), 0.0, 1.0)
    whitened = features @ found.matrix
    np.testing.assert_allclose(whitened.mean(axis=0)[:-1], 0, atol=1e-5)
    np.testing.assert_allclose(np.cov(whitened.T, bias=True), found.covariance, atol=1e-5)
    # Two numbers, an indicator, two regions and a sex vary freely. Hats are shortened by 1.5.
    variances = np.linalg.eigvalsh(found.covariance)
    assert np.isclose(variances, 1, atol=1e-3).sum() == 6
    assert np.isclose(variances, 1 / 1.5, atol=1e-2).sum() == 14 * (kind == "additive")
    assert found.floor == 1e-7


def two_numbers(covariance, sigma):
    schema = schema_of(indicators=False, x=NUMBER, z=NUMBER)
    moments = np.array([[0.31, covariance, 0], [covariance, 0.31, 0], [0, 0, 1]])
    return whiten(schema, typical_row(schema, moments[-1], 1e-9), moments, sigma, 1.0)


def test_a_correlation_within_the_noise_is_dropped_and_the_floor_limits_the_stretch():
    """The noise's largest eigenvalue is 0.1 times the root of 4, and the floor is 0.22 of it."""
    found = two_numbers(0.19, sigma=0.1)
    np.testing.assert_allclose(
        found.matrix, np.diag([0.354, 0.354, 1.044]) ** 0.5 / [0.354, 0.354, 1.044]
    )
    space = WhitenedGeometry(1, 3)
    space.adopt(found, np.eye(3)[-1])
    assert space.row_norm**2 == pytest.approx(2 * 0.31 / 0.354 + 1 / 1.044)
    assert space.directions == pytest.approx(space.row_norm**2)


def test_a_correlation_above_the_noise_is_kept_in_part():
    inverse = np.linalg.inv(two_numbers(0.25, sigma=0.1).matrix)
    assert (inverse @ inverse)[0, 1] == pytest.approx(math.sqrt(0.25**2 - 0.2**2))


def test_the_prior_covariance_follows_from_the_means():
    schema = schema_of("additive", indicators=False, x=NUMBER)
    row = typical_row(schema, np.array([0.5, 0, 0, 0, 0, 0.5, 0, 0, 0, 0.5, 1]), 1e-9)
    usual = 0.3 * (1 - 0.5**2) + 0.01
    expected = prior_covariance(schema, row, np.eye(11), sigma=usual)
    assert expected[0, 0] == pytest.approx((usual + 1) / 2)
    np.testing.assert_allclose(expected[9, [0, 5, 9]], 0.7 * 0.25 * np.array([1, -1, 1]))


def test_hats_are_shorter_under_more_noise_and_for_uneven_classes():
    schema = schema_of("additive", indicators=False, x=NUMBER)
    features = np.asarray(encode(table(500).assign(x=np.linspace(-1, 1, 500)), schema).inputs)
    row, moments = typical_row(schema, features.mean(axis=0), 1e-9), features.T @ features / 500
    even, uneven = (whiten(schema, row, moments, 0.1, balance) for balance in (1.0, 0.1))
    ratio = (1.5 + 4 * even.floor) / (1.5 + 40 * even.floor)
    np.testing.assert_allclose(uneven.matrix[1:-1, 1:-1], ratio**0.5 * even.matrix[1:-1, 1:-1])
    assert not even.matrix[1:-1, 0].any()  # The straight line's weight moves no hat.


@pytest.mark.parametrize(
    ("sigma", "rise"), [(0.0, 0.5), (0.2, 0.5 - 3 * 0.22 * 0.2 * 6**0.5), (1, 0)]
)
def test_a_one_hot_feature_is_damped_as_if_150_more_rows_had_it_unless_noise_does_that(sigma, rise):
    schema = schema_of(indicators=False, x=NUMBER, c={"categories": ["a", "b"]})
    rows = table(300).assign(x=np.resize([-0.5, 0.5], 300), c=np.repeat(["a", "b"], 150))
    features = np.asarray(encode(rows, schema).inputs)
    row, moments = typical_row(schema, features.mean(axis=0), 1e-9), features.T @ features / 300
    few, many = (whiten(schema, row, moments, sigma, 1.0, total) for total in (300, math.inf))
    assert few.matrix[0, 0] == pytest.approx(many.matrix[0, 0])
    assert few.directions == pytest.approx(many.directions)
    stretch = few.matrix[1, 1] - few.matrix[1, 2]  # Along a less b, whose variance is a half.
    assert stretch**-2 == pytest.approx(0.5 + few.floor + rise)
