"""Faults that users of similar tools have reported, where no other test looks for them."""

import math
import tracemalloc
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import selection_rate
from torch import nn
from torch.utils.data import TensorDataset

from flower_raco import UserError, fit
from flower_raco.budget import calibrate
from flower_raco.core.models.network import Network
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.job.planning import make_plan
from flower_raco.strategies.adaptive_clipping import AdaptiveDescent

from by_hand import Coordinator
from helpers import PARITY, job, make_sites, quick_job, statement, table
from networks import FLAT, stack

ROWS = table(2000)
POINTS = {
    "data": {"label": "y", "classes": [0, 1], "input": FLAT},
    "privacy": {"epsilon": 5.0, "delta": 1e-5},
    "strategy": {"steps": 2, "sample_rate": 1.0},
}
INPUTS = torch.randn(60, 6, generator=torch.Generator().manual_seed(0)).bfloat16()
LABELS = (INPUTS[:, 0] > 0).long()


def test_a_sample_that_comes_out_empty_is_noised_and_charged(tmp_path):
    paths = make_sites(tmp_path, {"a": table(1)})
    server = Coordinator(paths, job(strategy={"steps": 2, "sample_rate": 1e-6})).enrol()
    _, step = server.ask(number=1), server.ask(number=2)
    assert server.plan.release_in(2).sample_rate == 1e-6
    assert np.frombuffer(step.body, "<i8").std() > 1
    (charge,) = statement(paths["a"]).charges
    assert (charge.rounds, charge.epsilon > 0.9) == (2, True)


def test_a_step_is_divided_by_the_released_size():
    asked = job(strategy={"name": "adaptive-clipping", "clipping": "constant"})
    plan = make_plan(asked, 1)

    def step_after(released):
        algorithm = AdaptiveDescent(asked.strategy, plan, [], np.zeros(plan.shape("gradient")))
        algorithm.update(plan.release_in(1), {"sizes": np.full(plan.strata.count, released)}, 1)
        sums = {name: np.ones(plan.shape(name)) for name in ("gradient", "histogram")}
        algorithm.update(plan.release_in(2), sums, 2)
        return algorithm.optimizer.parameters

    assert step_after(1000.0).all()
    np.testing.assert_allclose(step_after(1000.0), 2 * step_after(2000.0))


def test_the_clip_counts_small_share_still_gives_the_jobs_epsilon():
    plan = make_plan(job(strategy={"name": "adaptive-clipping"}), 1)
    assert "clip_count" in plan.spans(plan.release_in(2))
    assert 0.99 <= accounting.epsilon_of(tuple(plan.releases), 1e-5) <= 1


@pytest.mark.integration
def test_accounting_takes_bounded_memory_and_calibration_says_why_it_fails():
    parts = [Part(statistic="gradient")]
    rare = Release(name="step", parts=parts, noise_multiplier=0.61, sample_rate=1e-4)
    tracemalloc.start()
    epsilon = accounting.epsilon_of(((rare, 100_000),), 1e-5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (0 < epsilon < 5, peak < 500e6) == (True, True)
    stages = make_plan(job(), 1).stages
    with pytest.raises(UserError, match=r"no noise was found .* fewer steps"):
        calibrate(lambda _: stages, 0.5, 1e-5)


def test_a_module_trains_again_as_it_is_and_keeps_its_integer_buffer():
    module = stack(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    module.register_buffer("count", torch.tensor(7))
    halves, widened = (TensorDataset(each, LABELS) for each in (INPUTS, INPUTS.float()))
    first, again = (fit(POINTS, items, model=module, seed=0) for items in (halves, widened))
    np.testing.assert_array_equal(first.parameters, again.parameters)
    assert first.predict(INPUTS).equals(first.predict(widened))
    assert first.report["releases"][1]["parts"][0]["shape"] == [6 * 16 + 16 + 16 * 2 + 2]
    trained = fit(POINTS, widened, model=first.module()).module()
    assert (trained.count.item(), trained.count.dtype) == (7, torch.int64)
    assert list(trained.state_dict()) == list(module.state_dict())
    for layer in (*module.modules(), *trained.modules()):
        assert not any([layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks])


def test_simulated_sites_share_one_model_however_many_they_are():
    def models_built(sites, steps):
        asked = POINTS | {"model": {"kind": "mlp"}, "strategy": {"steps": steps}}
        with patch.object(Network, "__init__", autospec=True, side_effect=Network.__init__) as made:
            fit(asked, TensorDataset(INPUTS, LABELS), split=sites)
        return made.call_count

    assert models_built(2, steps=2) == models_built(12, steps=4) > 0


@pytest.mark.gpu
def test_on_a_gpu_memory_does_not_grow_with_sites_or_rounds():
    def peak(sites, steps):
        model = {"kind": "mlp", "hidden": [1024, 1024]}
        asked = POINTS | {"model": model, "strategy": {"steps": steps}}
        torch.cuda.reset_peak_memory_stats()
        fit(asked, TensorDataset(INPUTS, LABELS), split=sites, device="cuda")
        return torch.cuda.max_memory_allocated()

    assert peak(30, steps=6) < 1.5 * peak(2, steps=2)


def test_a_model_no_better_than_the_majority_class_is_flagged():
    run = fit(job({"kind": "recall", "bound": 0.995}, epsilon=50.0), ROWS.assign(score=0), seed=0)
    assert any("majority class" in warning for warning in run.report["warnings"])


def test_a_missing_group_counts_alike_in_training_and_in_evaluation():
    rows = ROWS.assign(sex=ROWS["sex"].mask(ROWS.index % 7 == 0))
    run = fit(quick_job(PARITY | {"compare": "rest"}, epsilon=math.inf), rows)
    is_yes = run.predict(rows)["prediction"] == "yes"
    rates = [
        [selection_rate(is_yes[some], is_yes[some]) for some in (own, ~own)]
        for own in (rows["sex"] == "F", rows["sex"] == "M")
    ]
    expected = max(abs(own - rest) for own, rest in rates)
    for found in (run.report, run.evaluate(rows)):
        assert found["constraints"][0]["estimate"] == pytest.approx(expected, abs=1e-4)


def test_a_class_that_one_record_has_changes_no_shape():
    rows = table(300, classes=3).query("y != 'high'")
    one = pd.concat([rows, rows.head(1).assign(y="high")])
    first, second = (fit(quick_job(classes=3), each, seed=0) for each in (rows, one))
    assert first.report["releases"] == second.report["releases"]
    assert list(first.predict(rows)) == list(second.predict(rows))
    assert "probability_high" in first.predict(rows)


def test_cells_that_are_not_finite_leave_a_finite_model():
    rows = ROWS.assign(score=[np.nan, np.inf, -np.inf, *ROWS["score"][3:]])
    run = fit(quick_job(), rows, seed=0)
    assert np.isfinite(run.parameters).all()
    assert np.isfinite(run.predict(rows)["probability_yes"]).all()
