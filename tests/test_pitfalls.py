"""Faults that users of similar tools have reported, where no other test looks for them."""

import math
import tracemalloc
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import selection_rate
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from flower_raco import DataWarning, Job, RaCO, UserError, client_app, fit
from flower_raco.budget import calibrate
from flower_raco.core.models.network import Network
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.site.protocol import Envelope
from flower_raco.job.planning import make_plan
from flower_raco.strategies.adaptive_clipping import AdaptiveDescent

from by_hand import Coordinator
from helpers import PARITY, DeployedGrid, job, make_sites, quick_job, statement, table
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


RARE = pd.concat([ROWS.query("y == 'no'"), ROWS.query("y == 'yes'").head(100)])
POSITIVES = RARE.query("y == 'yes'")
FLOOR = "add a recall floor"


@pytest.mark.parametrize(
    "extra", [[POSITIVES] * 5, [POSITIVES.sample(60, replace=True, random_state=0)]], ids=len
)
def test_oversampled_rows_are_refused_and_pointed_to_a_recall_floor(tmp_path, extra):
    rows = pd.concat([RARE, *extra]).sample(frac=1, random_state=0).reset_index(drop=True)
    rows.to_csv(tmp_path / "rows.csv")
    copies = len(rows) - len(RARE)
    message = f"{copies} of the {copies + 100} rows of class 'yes' are exact copies.*{FLOOR}"
    for data, split in ((rows, None), (tmp_path / "rows.csv", 3)):
        with pytest.raises(UserError, match=message):
            fit(quick_job(), data, split=split)
    with_ids = rows.assign(id=range(len(rows)))
    assert fit(quick_job(epsilon=math.inf), with_ids).report["records"] == pytest.approx(len(rows))


def test_oversampled_items_are_refused_and_pointed_to_a_recall_floor():
    labels, indices = (torch.arange(60) < 20).long(), [*range(60), *range(20)]
    copied = TensorDataset(INPUTS[indices], labels[indices])
    for items in (Subset(TensorDataset(INPUTS, labels), indices), copied):
        with pytest.raises(UserError, match=FLOOR):
            fit(POINTS, items, model=nn.Linear(6, 2))


@pytest.mark.parametrize("coarse", [["yes"], ["no", "yes"]], ids=len)
def test_rows_that_recur_by_chance_are_not_taken_for_oversampling(coarse):
    rows = ROWS.copy()
    rows.loc[rows["y"].isin(coarse), "score"] = 0
    assert rows.query("y == 'yes'").duplicated().mean() > 0.3
    assert fit(quick_job(epsilon=math.inf), rows).report["records"] == pytest.approx(2000)


def test_a_data_loader_gets_a_message_to_pass_its_data_set(tmp_path):
    batches = DataLoader(TensorDataset(INPUTS, LABELS), 8)
    asked = POINTS | {"model": {"kind": "mlp", "hidden": [2]}}
    run = fit(asked, batches.dataset)
    for use in (
        lambda: fit(asked, batches),
        lambda: fit(asked, [batches.dataset, batches]),
        lambda: fit(asked, batches.dataset, held_out=batches),
        lambda: run.predict(batches),
        lambda: run.evaluate(batches),
    ):
        with pytest.raises(UserError, match=r"is a DataLoader; pass its \.dataset"):
            use()
    paths = make_sites(tmp_path, {"a": table(0)}, epsilon=9.0)
    app = client_app(lambda _: batches, asked["model"])
    assert Coordinator(paths, Job.checked(asked, "the job"), app=app).invite() == "DATA"
    assert "pass its .dataset" in paths["a"].with_name("site.log").read_text()


@pytest.mark.integration
def test_the_owner_of_a_site_with_no_rows_is_warned(cli):
    paths, asked = make_sites(Path(), {"a": ROWS, "b": table(0)}), quick_job()
    Path("job.toml").write_text(asked.to_toml())
    with pytest.warns(DataWarning, match="has no rows, so the site '2' adds only noise"):
        assert "no rows" not in str(fit(asked, [ROWS, table(0)]).report)
    trained = cli("train", "job.toml", *paths.values(), "--out", "run")
    assert trained.status == 0
    assert "data.csv has no rows, so the site 'b' adds only noise" in " ".join(trained.err.split())
    paths["b"].write_text(paths["b"].read_text().replace("100000", "100"))
    for command in ("check", "approve"):
        shown = cli("site", command, "job.toml", "--site", paths["b"])
        assert shown.status == 0
        assert "warning: data.csv: 0 usable rows, so this site" in " ".join(shown.out.split())


def test_a_site_with_no_rows_gives_the_coordinator_no_sign_of_it(tmp_path):
    def seen_by_coordinator(rows):
        grid = DeployedGrid(make_sites(tmp_path / str(rows), {"a": ROWS, "b": table(rows, 1)}))
        with warnings.catch_warnings(action="error", category=DataWarning):
            RaCO.from_job(job(strategy={"steps": 1}, federation={"sites": 2})).start(grid)
        replies = [Envelope.from_content(reply.content) for *_, reply in grid.traffic]
        return [(len(reply.header), len(reply.body)) for reply in replies]

    assert seen_by_coordinator(0) == seen_by_coordinator(50)


def test_a_blank_number_that_tells_of_the_label_is_learnt():
    # The blanks are the only signal, and the middle of the range is a common age.
    rng = np.random.default_rng(7)
    is_yes = rng.random(4000) < 0.5
    is_blank = rng.random(4000) < np.where(is_yes, 0.8, 0.2)
    rows = table(4000).assign(y=np.where(is_yes, "yes", "no"))
    rows["age"] = rows["age"].mask(is_blank)
    found = fit(job(), rows, seed=0).predict(rows, scores=True)
    for column in (found["score_yes"], found["probability_yes"]):
        assert column.groupby(is_blank).mean().tolist() == pytest.approx([0.2, 0.8], abs=0.04)
        assert roc_auc_score(is_yes, column) == pytest.approx(0.8, abs=0.02)
