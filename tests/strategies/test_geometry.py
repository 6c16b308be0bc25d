"""The clipping norm, the steps' lengths and the curves' bends, on numbers worked by hand."""

import math

import numpy as np
import pytest

from flower_raco.strategies.raco.geometry import (
    Geometry,
    ShapeShrinkage,
    Whitening,
    Wide,
    curvatures_of,
)
from flower_raco.strategies.raco.whitening import WhiteningEstimate

from helpers import job


def space_with(floor=1.0, outputs=1, reach=(1, 1, 1, 1)):
    """Whitened rows with a norm of 2."""
    space, found = Whitening(outputs, 4), (np.eye(4), np.diag([1.0, 1, 1, 0]), np.array(reach))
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
    wide = Wide(math.sqrt(240))
    assert (wide.clip(0), wide.pace) == pytest.approx((0.4 * math.sqrt(240), 16**-0.75))


def test_the_curvature_follows_each_class_and_its_prices_up_to_that_of_even_classes():
    two, three = np.array([0.99, 0.01]), np.array([0.7, 0.29, 0.01])
    assert curvatures_of(two, np.zeros(2)) == pytest.approx(4 * 0.99 * 0.01)
    assert curvatures_of(two, np.ones(2)) == pytest.approx(1)
    assert curvatures_of(three, np.array([1, 1, 0.04])) == pytest.approx([2.8, 2, 0.2])


def test_a_rare_class_steps_further_until_the_noise_in_a_logit_reaches_its_limit():
    space = space_with(outputs=2)
    space.set_pace(np.array([1, 0.01]), noise=0.0, rate=5.0)
    assert space.pace.ravel() == pytest.approx([1, 100])
    space.set_pace(np.array([1, 0.0]), noise=0.022, rate=5.0)
    assert (5.0 * space.pace.ravel() * 0.022 * space.row_norm) == pytest.approx([0.11, 0.22])


def test_a_gradient_that_turns_back_halves_the_step_until_it_goes_on_again():
    def at(agreement):
        return np.array([agreement, math.sqrt(1 - agreement**2), 0, 0])

    space, ahead = space_with(outputs=2), np.array([at(1), at(1)])
    space.watch(ahead, 0.0)
    space.watch(np.array([at(-0.31), at(-0.29)]), 0.0)
    space.set_pace(np.ones(2), noise=0.0, rate=1.0)
    assert space.pace.ravel() == pytest.approx([0.5, 1])
    space.previous, space.stiffness = ahead, np.array([2.0, 2.0])
    space.watch(np.array([at(0.71), at(0.69)]), 0.0)
    assert space.stiffness == pytest.approx([1.4, 2])
    space.previous = ahead
    space.watch(-ahead, 0.5)  # Four entries of such noise explain all of this turn.
    assert space.stiffness == pytest.approx([1.4, 2])
    for turn in range(9):
        space.watch((-1) ** turn * ahead, 0.0)
    assert space.stiffness == pytest.approx([100, 100])


def test_a_step_moves_no_class_and_no_feature_too_far():
    space = space_with(outputs=3, reach=(30, 1, 1, 1))
    space.set_pace(np.full(3, 2.0), noise=0.0, rate=2.0)
    gradient = np.array([[0.05, 1, 0, 0], [-1, 0, 0, 0], [0, 1.8, 2.4, 0]])
    expected = [[0.05, 1, 0, 0], [-3 / 30, 0, 0, 0], [0, 0.9, 1.2, 0]]
    np.testing.assert_allclose(space.limited(gradient, 2.0), expected)


def test_a_curve_bends_by_what_the_sum_of_its_moves_has_above_the_noise():
    columns = {"x": {"min": 0, "max": 1}}
    curves = ShapeShrinkage(job(data={"columns": columns}).replace(model={"kind": "additive"}).data)
    move, spread, none = np.zeros((1, 12)), np.full(12, 2.0), np.zeros((1, 1))
    move[0, [0, 3]] = 0.7, 0.2
    # Nine hats have noise of 0.1 each, which gives a length of 0.3. Only the line moves.
    first = curves.admitted(move, none + 0.1, none, spread)
    np.testing.assert_allclose(first[0, [0, 3]], [0.7, 0])
    # Sampling adds as much variance again: half of 0.1 squared, times the spread of 2.
    second = curves.admitted(move, none, none + 0.1, spread)
    np.testing.assert_allclose(second[0, [0, 3]], [0.7, 0.4 - 0.75 * 0.3 * math.sqrt(2)])
