"""The clipping norm, the step sizes and the shape functions' bends, on numbers worked by hand."""

import math

import numpy as np
import pytest

from flower_raco.strategies.raco.geometry import (
    Geometry,
    ShapeShrinkage,
    WhitenedGeometry,
    WideGeometry,
    logit_curvatures,
)
from flower_raco.strategies.raco.whitening import WhiteningEstimate

from helpers import job


def space_with(floor=1.0, outputs=1, rare_values=(1, 1, 1, 1)):
    """Whitened rows with a norm of 2."""
    space, found = (
        WhitenedGeometry(outputs, 4),
        (np.eye(4), np.diag([1.0, 1, 1, 0]), np.array(rare_values)),
    )
    space.adopt(WhiteningEstimate(*found, floor, 4.0), np.eye(4)[-1])
    return space


@pytest.mark.parametrize(
    ("floor", "outputs", "widening"), [(1e9, 1, 1), (0.18 / 7, 1, 2), (0.18 / 63 / 3, 9, 4)]
)
def test_the_clipping_norm_doubles_for_each_eightfold_fall_in_noise(floor, outputs, widening):
    assert space_with(floor, outputs).clip(0.0) == pytest.approx(0.35 * widening * 2)


def test_without_whitening_the_norm_narrows_with_the_noise():
    clips = [Geometry().clip(noise) for noise in (0, 7 * 5e-4, 1)]
    assert clips == pytest.approx([4, 2, 1.75])
    wide = WideGeometry(math.sqrt(240))
    assert (wide.clip(0), wide.step_scale) == pytest.approx((0.4 * math.sqrt(240), 16**-0.75))


def test_the_curvature_follows_each_class_and_its_penalties_up_to_that_of_even_classes():
    two, three = np.array([0.99, 0.01]), np.array([0.7, 0.29, 0.01])
    assert logit_curvatures(two, np.zeros(2)) == pytest.approx(4 * 0.99 * 0.01)
    assert logit_curvatures(two, np.ones(2)) == pytest.approx(1)
    assert logit_curvatures(three, np.array([1, 1, 0.04])) == pytest.approx([2.8, 2, 0.2])


def test_a_rare_class_steps_further_until_the_noise_in_a_logit_reaches_its_limit():
    space = space_with(outputs=2)
    space.set_step_scale(np.array([1, 0.01]), noise=0.0, learning_rate=5.0)
    assert space.step_scale.ravel() == pytest.approx([1, 100])
    space.set_step_scale(np.array([1, 0.0]), noise=0.022, learning_rate=5.0)
    assert (5.0 * space.step_scale.ravel() * 0.022 * space.row_norm) == pytest.approx([0.11, 0.22])


def test_a_gradient_that_turns_back_halves_the_step_until_it_goes_on_again():
    def at(agreement):
        return np.array([agreement, math.sqrt(1 - agreement**2), 0, 0])

    space, ahead = space_with(outputs=2), np.array([at(1), at(1)])
    space.detect_overshoot(ahead, 0.0)
    space.detect_overshoot(np.array([at(-0.31), at(-0.29)]), 0.0)
    space.set_step_scale(np.ones(2), noise=0.0, learning_rate=1.0)
    assert space.step_scale.ravel() == pytest.approx([0.5, 1])
    space.last_gradient, space.curvature_factors = ahead, np.array([2.0, 2.0])
    space.detect_overshoot(np.array([at(0.71), at(0.69)]), 0.0)
    assert space.curvature_factors == pytest.approx([1.4, 2])
    space.last_gradient = ahead
    space.detect_overshoot(-ahead, 0.5)  # Four entries of such noise explain all of this turn.
    assert space.curvature_factors == pytest.approx([1.4, 2])
    for turn in range(9):
        space.detect_overshoot((-1) ** turn * ahead, 0.0)
    assert space.curvature_factors == pytest.approx([100, 100])


def test_a_step_moves_no_class_and_no_feature_too_far():
    space = space_with(outputs=3, rare_values=(30, 1, 1, 1))
    space.set_step_scale(np.full(3, 2.0), noise=0.0, learning_rate=2.0)
    gradient = np.array([[0.05, 1, 0, 0], [-1, 0, 0, 0], [0, 1.8, 2.4, 0]])
    expected = [[0.05, 1, 0, 0], [-3 / 30, 0, 0, 0], [0, 0.9, 1.2, 0]]
    np.testing.assert_allclose(space.limited(gradient, 2.0), expected)


def test_a_shape_function_bends_by_what_the_sum_of_its_moves_has_above_the_noise():
    columns = {"x": {"min": 0, "max": 1}}
    shrinkage = ShapeShrinkage(
        job(data={"columns": columns}).replace(model={"kind": "additive"}).data
    )
    move, variances, none = np.zeros((1, 12)), np.full(12, 2.0), np.zeros((1, 1))
    move[0, [0, 3]] = 0.7, 0.2
    # Nine hats have noise of 0.1 each, which gives a length of 0.3. Only the line moves.
    first = shrinkage.shrink(move, none + 0.1, none, variances)
    np.testing.assert_allclose(first[0, [0, 3]], [0.7, 0])
    # Sampling adds as much variance again: half of 0.1 squared, times the variance of 2.
    second = shrinkage.shrink(move, none, none + 0.1, variances)
    np.testing.assert_allclose(second[0, [0, 3]], [0.7, 0.4 - 0.75 * 0.3 * math.sqrt(2)])
