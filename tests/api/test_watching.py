"""A run's metrics and cost in Flower's types, and its releases in dp-accounting's."""

import math

import pytest
from dp_accounting import NonPrivateDpEvent
from dp_accounting.pld import PLDAccountant
from flwr.app import MetricRecord
from flwr.serverapp import PrivacySpent
from flwr.serverapp.strategy import Result

from flower_raco import RaCO, UserError, describe, dp_events, fit, validate

from helpers import PARITY, DeployedGrid, job, quick_job, stop_after, table

ROWS = table(3000)
QOP = {"name": "qop"}


def watched(train):
    calls = []
    return train(on_round=lambda *call: calls.append(call)), calls


def kept(result):
    return [*result.train_metrics_clientapp.items(), *result.evaluate_metrics_clientapp.items()]


@pytest.mark.parametrize(
    "strategy", [{}, {"variant": "published"}, {"name": "adaptive-clipping"}], ids=str
)
def test_the_callback_and_the_result_have_the_history_and_then_the_evaluation(strategy):
    trained = job(PARITY, strategy={"steps": 4, **strategy})
    result, calls = watched(lambda **watch: fit(trained, ROWS, held_out=table(900, 1), **watch))
    assert isinstance(result, Result)
    assert calls == kept(result)
    assert all(type(metrics) is MetricRecord for _, metrics in calls)
    *steps, (last, final) = calls
    history = result.history.set_index("round")
    assert [(n, dict(metrics)) for n, metrics in steps] == [
        (n, row.dropna().to_dict()) for n, row in history.iterrows()
    ]
    report = result.report
    assert last == report["exchanges"] - 1
    assert final["accuracy"] == report["accuracy"]["estimate"]
    assert [final["constraint_1_low"], final["constraint_1_high"]] == report["constraints"][0][
        "interval"
    ]
    assert final["held_out_accuracy"] == report["held_out"]["accuracy"]["estimate"]


def test_start_calls_back_while_it_trains(paths):
    grid, sent = DeployedGrid(paths), {}
    result = RaCO.from_job(quick_job()).start(
        grid, sites=3, on_round=lambda number, _: sent.update({number: len(grid.traffic)})
    )
    assert sent == {number: 3 * (number + 1) for number, _ in kept(result)}


def test_an_estimate_that_noise_hides_is_left_out():
    result = fit(quick_job(), table(20), seed=0)
    assert result.history["constraint_1"].isna().all()
    assert all(math.isfinite(each) for _, record in kept(result) for each in record.values())


def test_a_regression_has_only_its_evaluation():
    data = {"label": "age", "range": [18, 80], "columns": {"score": {"min": -4, "max": 4}}}
    trained = {"data": data, "privacy": {"epsilon": 1.0, "delta": 1e-5}, "strategy": QOP}
    result, ((_, metrics),) = watched(lambda **watch: fit(trained, ROWS, **watch))
    assert metrics["rmse"] == result.report["rmse"]["estimate"]
    assert "accuracy" not in metrics


def test_a_resumed_run_calls_back_for_the_remaining_rounds_and_keeps_them_all(tmp_path):
    options, first = {"seed": 1, "out": tmp_path}, []
    with pytest.raises(KeyboardInterrupt):
        fit(
            quick_job(),
            ROWS,
            on_round=lambda *call: first.append(call),
            progress=stop_after(3),
            **options,
        )
    result, rest = watched(lambda **watch: fit(quick_job(), ROWS, resume=True, **watch, **options))
    assert first + rest == kept(result) == kept(fit(quick_job(), ROWS, seed=1))


@pytest.mark.parametrize("failing_round", [3, 6])
def test_a_failing_callback_loses_no_round(tmp_path, failing_round):
    with pytest.raises(ZeroDivisionError):
        fit(quick_job(), ROWS, out=tmp_path, on_round=lambda n, _: 1 / (n - failing_round))
    assert len(fit(quick_job(), ROWS, out=tmp_path, resume=True).history) == 4


def test_a_callback_that_is_no_function_is_refused():
    with pytest.raises(UserError, match="on_round must be a function"):
        fit(quick_job(), ROWS, on_round=[])


def test_the_cost_is_the_total_that_the_report_states():
    first = fit(quick_job(), ROWS)
    spent = fit(quick_job(epsilon=2.0), ROWS, start=first).privacy_spent()
    assert isinstance(spent, PrivacySpent)
    assert (spent.epsilon, spent.delta) == pytest.approx((3, 2e-5))
    assert spent.num_releases == 6
    assert "for each record" in spent.accounting_method


@pytest.mark.filterwarnings("ignore::flower_raco.PrivacyWarning")
def test_a_run_that_is_not_private_has_no_finite_epsilon():
    seeded, exact = fit(quick_job(), ROWS, seed=1), fit(quick_job(epsilon=math.inf), ROWS)
    for result in (seeded, exact, fit(quick_job(), ROWS, start=seeded)):
        assert result.privacy_spent().epsilon == math.inf
    for source in (seeded, exact, exact.job):
        assert dp_events(source) == {"training": NonPrivateDpEvent()}


def test_a_cost_that_cannot_be_added_up_is_not_understated():
    of_people = fit(quick_job(epsilon=8.0, data={"person": "id"}), ROWS.assign(id=ROWS.index))
    assert fit(quick_job(), ROWS, start=of_people).privacy_spent().epsilon == math.inf


def epsilons(events):
    def epsilon(event):
        return PLDAccountant(value_discretization_interval=1e-3).compose(event).get_epsilon(1e-5)

    return {split: epsilon(event) for split, event in events.items()}


@pytest.mark.parametrize(
    "trained",
    [
        job(PARITY, epsilon=0.5),
        job(PARITY, strategy={"variant": "published", "steps": 30}),
        job(strategy={"name": "adaptive-clipping", "steps": 30, "sample_rate": 0.1}),
        job(PARITY, federation={"sites": 5, "min_sites": 3, "held_out": True}),
    ],
    ids=["default", "laplace", "sampled", "spare rounds"],
)
def test_a_stock_accountant_finds_the_jobs_epsilon(trained):
    expected = {"training": pytest.approx(trained.privacy.epsilon, rel=0.01)}
    assert epsilons(dp_events(trained)) == expected


def test_each_side_of_a_hold_out_has_an_event_and_both_have_the_held_out_table():
    trained = quick_job(federation={"held_out": True}).replace(model={"kind": "mlp"})
    events = dp_events(trained)
    assert epsilons(events) == pytest.approx({"training": 1, "evaluation": 1}, rel=0.01)
    training, evaluation = (each.events for each in events.values())
    assert [event for event in training if event in evaluation] == [training[-1]]


def test_a_result_and_its_folder_give_the_events_of_its_plan(tmp_path):
    results = {
        "run": fit(quick_job(), ROWS),
        "query": describe(quick_job(), ROWS),
        "validation": validate(quick_job(), ROWS.assign(score=0.5), scores="score"),
    }
    for name, result in results.items():
        result.save(tmp_path / name)
        assert dp_events(result) == dp_events(tmp_path / name)
        assert epsilons(dp_events(result)) == {"training": pytest.approx(1, rel=0.01)}
    assert dp_events(results["run"]) == dp_events(quick_job())


def test_what_has_no_events_is_refused(tmp_path):
    for source in (job(strategy=QOP), fit(job(strategy=QOP), ROWS)):
        with pytest.raises(UserError, match="qop has no DpEvent"):
            dp_events(source)
    with pytest.raises(UserError, match="holds no finished run"):
        dp_events(tmp_path)
    with pytest.raises(UserError, match="give their number"):
        dp_events(job(federation={"min_sites": 2}))
