"""Each part of the default variant's step, on numbers that can be worked by hand."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from flower_raco import fit
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.privacy.plan import Role
from flower_raco.core.records.encoding import encode
from flower_raco.job.planning import make_plan
from flower_raco.strategies.base import WarmStartState
from flower_raco.strategies.descent.optimizer import Optimizer
from flower_raco.strategies.raco.adjustments import InequalityInfo, MultiplierEffects
from flower_raco.strategies.raco.controllers import (
    BiasController,
    SlopeController,
    StepEstimates,
    above_noise,
    label_association,
    without_scaling,
)
from flower_raco.strategies.raco.dual import Dual, DualStepSettings, inequality_info, solve_in_box
from flower_raco.strategies.raco.estimates import DensityEstimate, RateFilter, RunningMean
from flower_raco.strategies.raco.geometry import WhitenedGeometry

from helpers import CLASSES, PARITY, exact_sums, job, summation_of, table

ONE_NUMBER = {"columns": {"score": {"min": -1, "max": 1}}}
AT_MOST_A_FIFTH = {"kind": "positive_rate", "bound": 0.2}
EVEN = np.array([[300.0, 200.0], [300.0, 200.0]])
"""A thousand records by label and prediction. Two fifths of each label are predicted `yes`."""


def parts_for(constraint, data=ONE_NUMBER, **settings):
    asked = job(constraint | {"on": "records"}, data=data, **settings)
    plan = make_plan(asked, 1)
    return asked, plan.strata, asked.inequalities(["1"], label_apart=plan.label_apart)


def estimates_for(mass, density=0.25):
    sizes = mass.sum(axis=1)
    densities = np.broadcast_to(density, (len(mass), 1))
    return StepEstimates(NoisyHistogram(mass, 0, 0), sizes, sizes.sum(), densities, 0.25, 1.0)


def test_the_filter_weighs_a_histogram_against_its_own_variance():
    rate_filter = RateFilter((1, 2))
    rate_filter.observe(np.array([[0.6, 0.4]]), np.array([0.0011]))
    rate_filter.predict(np.array([[-0.08, 0.08]]), step_size=1.0)
    # The histogram's 0.0011, half of the change of 0.08 squared, and a drift of 0.03 squared.
    assert rate_filter.variance == pytest.approx(0.0011 + 0.0016 + 0.0009)
    rate_filter.observe(np.array([[0.4, 0.6]]), np.array([0.0072]))
    assert rate_filter.rates[0, 1] == pytest.approx(0.48 + (0.6 - 0.48) / 3)


def test_a_running_mean_is_plain_at_first_and_then_favours_the_latest():
    running = RunningMean((1,))
    for value in (2.0, 4.0, 13.0):
        running.add(np.array([value]), np.ones(1))
    assert running.mean == pytest.approx(0.65 * 3 + 0.35 * 13)
    assert running.variance == pytest.approx(0.65**2 / 2 + 0.35**2)


@pytest.mark.parametrize(
    ("start", "softmax_slope", "expected"),
    [(2, 0.35, 2), (2, 0.42, 2 * 1.2**0.7), (2, 1, 2.8), (2, 0, 2 / 1.4), (1, 0, 1), (19, 1, 20)],
)
def test_the_temperature_goes_towards_the_target_slope(start, softmax_slope, expected):
    density = DensityEstimate(parts_for(AT_MOST_A_FIFTH)[1], start)
    density.observe(np.full((2, 1), 100 * (softmax_slope - 0.5)), 0.0, np.full(2, 100.0))
    assert density.temperature == pytest.approx(expected)


def test_a_noisy_density_is_drawn_towards_its_labels_and_none_is_zero():
    strata = parts_for({**PARITY, "kind": "equalized_odds"}, data=None)[1]
    density, sizes = DensityEstimate(strata, 4.0), np.full(6, 100.0)
    softmax_slope = np.array([0.3, 0.0, 0.7, 0.0, 0.5, 0.0])[:, None]
    density.observe(100 * (softmax_slope - 0.5), 20.0, sizes)
    # The first label's density is 0.5. Its groups may differ by 0.4 of that, as much as the noise.
    np.testing.assert_allclose(density.densities(sizes)[:, 0], [0.4, 0.01, 0.6, 0.01, 0.5, 0.01])


def test_a_class_wins_its_records_from_the_others_by_their_densities():
    now = StepEstimates(None, np.array([100.0]), 100.0, np.array([[0.1, 0.3, 0.1]]), 0.25, 1.0)
    np.testing.assert_allclose(now.change_from_wins(np.array([[0.08, 0, 0]])), [[8, -6, -2]])
    assert now.cost_of_wins(np.array([[1.0, 0.0, 2.0]]))[0, 0] == pytest.approx(1 - 2 / 4)


def test_an_offset_wins_no_more_of_a_tail_than_its_rate_leaves_room_for():
    now = estimates_for(np.array([[500.0, 500], [990, 10]]))
    won = now.change_from_offsets(np.array([0.0, 1.0]))[:, 1]
    assert won == pytest.approx([250, 1000 * 1.5 * 0.01 * 0.99], 1e-6)


def test_slopes_keep_what_stands_above_the_noise():
    matrix = np.zeros((2, 8))
    matrix[0, 0], matrix[1, 1] = 10, 3
    # Noise adds 2 + 8 to a squared singular value, and a signal of root 16 is assumed.
    kept = np.abs(above_noise(matrix))
    np.testing.assert_allclose(kept.diagonal(), [10 * 90 / 100, 3 * 4 / 9])


def test_unmeasured_slopes_are_the_density_times_the_mean_row_in_the_stratums_own_group():
    data = {"columns": {"score": {"min": -1, "max": 1}, "sex": {"categories": ["F", "M"]}}}
    strata, geometry = parts_for(PARITY, data)[1], WhitenedGeometry(1, 6)
    geometry.mean = np.array([0.2, 0, 0.4, 0.6, 0, 1])
    found = SlopeController(strata, geometry, False).estimate(np.full((5, 1), 0.5))[:, 0]
    expected = [[0.2, 0, 0.4, 0.6, 0, 1], [0.2, 0, 1, 0, 0, 1], [0.2, 0, 0, 1, 0, 1]]
    np.testing.assert_allclose(found[1:4], 0.5 * np.array(expected))


def test_a_move_along_the_parameters_flips_nothing():
    remainder = without_scaling(np.array([[3.0 + 4, 4.0 - 3]]), np.array([[3.0, 4.0]]))
    np.testing.assert_allclose(remainder, [[4, -3]])


def test_the_box_holds_one_move_and_the_other_makes_up_for_it():
    effects, wanted = np.array([[2.0, 1.0], [1.0, 2.0]]), np.array([9.0, 5.0])
    moves = solve_in_box(effects, wanted, np.zeros(2), np.array([1.0, 9.0]))
    np.testing.assert_allclose(moves, [1, (5 - 1) / (2 * 1.02)])


def test_a_label_has_its_rarity_unless_it_may_have_no_records():
    _, _, (rows,) = parts_for({"kind": "recall", "bound": 0.5})
    mass = np.array([[950.0, 0], [50, 0]])
    assert inequality_info(rows, NoisyHistogram(mass, 0, 24)).rarity == pytest.approx(20)
    assert inequality_info(rows, NoisyHistogram(mass, 0, 25)).rarity == 0


def test_a_warm_starts_inequality_keeps_its_rarity_while_its_group_has_records():
    _, _, (rows,) = parts_for({"kind": "recall", "bound": 0.5})
    many, few = (NoisyHistogram(np.array([[others, 0], [50, 0]]), 0, 25) for others in (950, 10))
    assert inequality_info(rows, many, is_warm=True).rarity == pytest.approx(20)
    assert inequality_info(rows, few, is_warm=True).rarity == 0


def ascend_in_vain(dual):
    def response(adjustment):
        return np.zeros_like(adjustment.penalties)

    return dual.ascend(
        NoisyHistogram(EVEN, 0, 0), 0 * EVEN, response, DualStepSettings(0.7, 1, 0, 0)
    )


def test_an_offset_is_the_log_of_one_plus_its_multiplier_and_comes_with_a_small_penalty():
    _, strata, rows = parts_for({"kind": "recall", "bound": 0.9})
    dual = Dual(rows, strata.shape, has_biases=True)
    moves = [np.diff(ascend_in_vain(dual).offsets).item() for _ in range(4)]
    # Half of the records bear the penalty, so its cap is 60.
    assert moves == pytest.approx([1.5, 1.5, np.log(61) - 3, 0])
    assert dual.multipliers == pytest.approx(60)
    np.testing.assert_allclose(np.diff(dual.penalties).ravel(), [0, -0.3 * np.log(61)])


def test_a_rate_over_all_labels_gets_a_larger_offset_and_no_penalty():
    _, strata, rows = parts_for(AT_MOST_A_FIFTH)
    dual = Dual(rows, strata.shape, has_biases=True)
    for _ in range(12):
        ascend_in_vain(dual)
    assert np.diff(dual.offsets) == pytest.approx(-12)
    np.testing.assert_allclose(dual.penalties, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("recall", "sigma", "closed"),
    [(0.69, 10, 0.0), (0.6, 10, 0.0875), (0.9, 10, 0.0), (1.0, 10, -0.0875), (0.6, 4, 0.15)],
)
def test_a_warm_starts_multiplier_moves_only_for_a_clear_excess(recall, sigma, closed):
    """A sigma of 10 is 0.1 in the recall of 100 positives, so the tightened bound is capped at 0.8.

    That is 0.15 short of a full margin, so a warm weight of 0.75 tolerates 0.1125. With a sigma of
    4 nothing is tolerated, and the tightened bound is 0.6 + 3.5 * 0.04 + 0.01.
    """
    _, strata, rows = parts_for({"kind": "recall", "bound": 0.6, "on": "records"})
    mass = np.array([[900.0, 0], [100 - 100 * recall, 100 * recall]])
    histogram = NoisyHistogram(mass, 2**0.5 * sigma, 0)
    dual = Dual(rows, strata.shape, has_biases=True)
    dual.start_from(np.array([math.e**2 - 1]), 0.75, histogram)

    def response(adjustment):  # Each unit of an offset wins all of the positives.
        return np.diff(adjustment.offsets)[:, None] * [[0, 0], [-100, 100]]

    dual.ascend(histogram, 0 * mass, response, DualStepSettings(0.7, 1, 0, 0))
    assert np.diff(dual.offsets) - 2 == pytest.approx(0.7 * closed / 1.02, abs=1e-9)


def test_a_multiplier_moves_the_right_way_whatever_its_noisy_slopes_say():
    moves = solve_in_box(np.array([[-1.0]]), np.ones(1), -np.ones(1), np.ones(1))
    assert moves == pytest.approx(1 / 1.02)


def effects_for(slopes, groups, rarity, has_biases=True, counts_predictions=False):
    count = len(slopes)
    flags = np.ones(count, bool), np.full(count, counts_predictions)
    info = InequalityInfo(np.zeros(count), np.array(groups), np.full(count, rarity), *flags)
    return MultiplierEffects(np.array(slopes, float), info, has_biases)


def test_only_an_inequality_that_favours_one_class_for_nearly_everyone_uses_an_offset():
    recall, parity = [[[0, 0], [1, -1]]], [[[-1, 1], [2, -2]]]
    np.testing.assert_allclose(effects_for(recall, [0.91], 5).per_unit.offsets, [[-0.5, 0.5]])
    assert not effects_for(parity, [1.0], 5).uses_offset
    assert not effects_for(recall, [0.89], 5).uses_offset
    assert not effects_for(recall, [1.0], 5, has_biases=False).uses_offset
    assert not effects_for(recall, [1.0], 5, counts_predictions=True).uses_offset


def test_floors_on_a_rare_label_in_each_group_share_an_offset_and_penalise_the_rest():
    floors = [[[1, -1], [0, 0]], [[0, 0], [1, -1]]]
    assert not effects_for(floors, [0.25, 0.75], 9.5).uses_offset.any()
    effects = effects_for(floors, [0.25, 0.75], 10.5)
    penalties, offsets = effects.adjustment(np.array([4.0, 0.0]))
    assert np.diff(offsets) == pytest.approx(1)
    np.testing.assert_allclose(-np.diff(penalties).ravel(), [0.3 * 4 + 5 * 3, 5 * -1])


def test_a_multiplier_that_has_no_effect_doubles_until_the_cap():
    _, strata, rows = parts_for(AT_MOST_A_FIFTH)
    dual, reached = Dual(rows, strata.shape), []
    for _ in range(6):
        ascend_in_vain(dual)
        reached += list(dual.multipliers)
    assert reached == pytest.approx([1, 3, 7, 15, 30, 30])
    np.testing.assert_allclose(dual.penalties, [[-15, 15], [-15, 15]])


def test_one_step_by_slopes_closes_seven_tenths_of_the_excess():
    """Two fifths are predicted `yes`, and the tightened bound is 0.198: an excess of 0.202.

    A unit of the bias wins a quarter of the records. The step would raise the bias by 0.04 and so
    the rate by 0.01. A penalty of 1 has the gradient 1 there, and so takes a quarter off the rate.
    """
    settings = {"learning_rate": 1.0, "momentum": 0.0, "schedule": "constant"}
    asked, strata, rows = parts_for(AT_MOST_A_FIFTH, strategy=settings)
    controller, dual = (
        SlopeController(strata, WhitenedGeometry(1, 2), False),
        Dual(rows, strata.shape),
    )
    optimizer = Optimizer(asked.strategy, np.array([[5.0, 0.0]]))
    gradient, change, _ = controller.step(
        estimates_for(EVEN), dual, optimizer, np.array([[0.3, -0.04]])
    )
    multiplier = (0.7 * 0.202 + 0.01) / (0.25 * 1.02)
    assert dual.multipliers == pytest.approx(multiplier)
    np.testing.assert_allclose(gradient, [[0.3, multiplier - 0.04]])
    assert change[:, 1].sum() == pytest.approx(1000 * (0.01 - multiplier / 4))


@pytest.mark.parametrize(
    ("indices", "steps", "multiplier"),
    [([1], 77, 0.7 * 0.207), ([1], 154, 0.35 * 0.207), ([], 77, 0.7 * 0.207 / 3.5)],
)
def test_one_step_by_biases_changes_them_at_once(indices, steps, multiplier):
    """A penalty of 1 moves logits by 4, and so moves a rate by 1 where the density is a quarter.

    A model with no bias has to learn the change, so its multiplier moves more slowly.
    """
    asked, strata, rows = parts_for(AT_MOST_A_FIFTH)
    controller, dual = (
        BiasController(strata, np.array(indices, int), steps),
        Dual(rows, strata.shape),
    )
    optimizer = Optimizer(asked.strategy, np.zeros(2))
    offsets = controller.step(estimates_for(EVEN), dual, optimizer, np.zeros(2)).offsets
    assert dual.multipliers == pytest.approx(multiplier / 1.02)
    np.testing.assert_allclose(offsets, [-4 * multiplier / 1.02 * len(indices)])


def test_a_gap_that_is_growing_is_expected_to_go_on():
    """The gap is 0.1 and should be 0.039. It has just grown by 0.02, and no bias can close it."""
    asked = job(PARITY | {"on": "records"})
    strata = make_plan(asked.replace(strategy={"variant": "published"}), 1).strata
    dual = Dual(asked.inequalities(["1"]), strata.shape)
    controller = BiasController(strata, np.array([0]), 77)

    def with_gap(gap):
        rates = np.repeat([0.4 - gap / 2, 0.4 + gap / 2, 0.4], 2)
        return np.repeat([500, 500, 1e-9], 2)[:, None] * np.column_stack([1 - rates, rates])

    controller.expected = with_gap(0.08)
    controller.step(
        estimates_for(with_gap(0.1)), dual, Optimizer(asked.strategy, np.zeros(1)), None
    )
    # A penalty of 1 moves each group's rate by 1, and the lag makes that count 3.5 times.
    assert dual.multipliers.sum() == pytest.approx((0.7 * 0.061 + 2 * 0.02) / (2 * 3.5 * 1.02))


def test_the_association_of_predictions_and_labels_runs_from_zero_to_one():
    confusions = [[5, 0], [0, 9]], [[6, 3], [2, 1]], [[4, 1], [1, 4]]
    found = [label_association(np.array(each)) for each in confusions]
    assert found == pytest.approx([1, 0, 0.6**2], abs=1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_preview_is_the_step_that_follows_it(optimizer):
    moving = Optimizer(job(strategy={"optimizer": optimizer}).strategy, np.zeros(2))
    moving.move(moving.direction(np.array([1.0, -2.0])))
    before, gradient = moving.parameters, np.array([0.0, 3.0])
    (move, gain), nudged = moving.preview(gradient), moving.preview(gradient + 1e-6)[0]
    moving.move(moving.direction(gradient))
    np.testing.assert_allclose(moving.parameters, before + move)
    assert (move[0] - nudged[0]) / 1e-6 == pytest.approx(gain[0], rel=1e-4)


def initialised(asked, rows):
    plan = make_plan(asked, 1)
    summation = summation_of(encode(rows, asked.data), plan)
    constraints, initial = (
        asked.inequalities(["1"], label_apart=plan.label_apart),
        summation.model.initial(),
    )
    algorithm = asked.strategy.algorithm(
        asked.strategy, plan, constraints, initial, summation.model.layout(initial)
    )
    preliminary = plan.release(Role.PRELIMINARY)
    algorithm.update(
        preliminary, exact_sums(summation, preliminary, algorithm.broadcast(preliminary)), 1
    )
    return algorithm, summation, plan.release(Role.STEP)


def test_the_clipping_norm_grows_with_the_penalties():
    rows = table(1000).assign(y=["yes"] * 100 + ["no"] * 900)
    algorithm, _, step = initialised(job({"kind": "recall", "bound": 0.9}), rows)
    plain = algorithm.broadcast(step).clip
    algorithm.dual.penalties = np.array([[0, 0], [4.5, -4.5]])
    # A tenth of the records have gradients ten times as long.
    assert algorithm.broadcast(step).clip / plain == pytest.approx((0.9 + 10) / (0.9 + 1))


@pytest.mark.parametrize("classes", [2, 3])
def test_the_first_step_is_taken_at_the_classes_shares(classes):
    rows = table(1000, classes=classes)
    algorithm, _, step = initialised(job(classes=classes), rows)
    parameters = algorithm.broadcast(step).parameters
    assert not parameters[:, :-1].any()
    shares = rows["y"].value_counts(normalize=True)[CLASSES[classes]]
    logits = np.append(np.zeros(classes - len(parameters)), parameters[:, -1])
    np.testing.assert_allclose(softmax(logits), shares)


def test_a_constrained_step_allows_for_the_noise_of_the_rates_too():
    rows = table(1000).assign(y=["yes"] * 100 + ["no"] * 900)
    algorithm, summation, step = initialised(job(PARITY), rows)
    algorithm.update(step, exact_sums(summation, step, algorithm.broadcast(step)), 2)
    of_gradient = algorithm.clipper.norm * algorithm.plan.sigma(step, "gradient")
    noise = np.hypot(of_gradient, 1.7 * algorithm.plan.sigma(step, "histogram")) / 1000
    damping = 5.5 * noise * algorithm.geometry.row_norm / 0.22
    assert algorithm.geometry.step_scale.item() == pytest.approx(1 / (4 * 0.1 * 0.9 + damping))


def test_a_warm_start_adds_a_quadratic_with_the_curvature_of_its_classes():
    rows = table(1000).assign(y=["yes"] * 100 + ["no"] * 900)
    algorithm, _, _ = initialised(job(), rows)
    algorithm.warm_start = WarmStartState({}, worth=3000.0)
    away = algorithm.geometry.whitened(algorithm.optimizer.parameters)
    gradient = algorithm.pooled_gradient(np.zeros_like(away))
    np.testing.assert_allclose(gradient, 0.75 * 0.13 * (4 * 0.1 * 0.9) * away)


def test_the_first_two_of_seventeen_steps_set_no_penalty():
    algorithm, summation, step = initialised(job({"kind": "recall", "bound": 0.99}), table(2000))
    for number in (2, 3, 4):
        assert not algorithm.dual.penalties.any()
        algorithm.update(step, exact_sums(summation, step, algorithm.broadcast(step)), number)
    assert algorithm.dual.penalties.any()


@pytest.mark.integration
def test_a_floor_on_two_of_forty_classes_is_met_without_undoing_the_model():
    rng = np.random.default_rng(0)
    labels = rng.integers(40, size=12_000)
    rows = pd.DataFrame(0.9 * rng.normal(size=(40, 20))[labels] + rng.normal(size=(12_000, 20)))
    rows = rows.add_prefix("x").assign(y=labels)
    columns = {name: {"min": -4, "max": 4} for name in rows.columns[:-1]}
    data = {"label": "y", "classes": list(range(40)), "columns": columns}
    floor = {"kind": "recall", "bound": 0.9, "classes": [3, 7]}
    found = fit(job(floor, data=data, epsilon=3.0), rows, seed=0).evaluate(rows)
    assert found["constraints"][0]["estimate"] >= 0.9
    assert found["accuracy"]["estimate"] > 0.75
