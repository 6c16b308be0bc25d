"""The coordinator, with sites that are late, lost or wrong, and with being stopped itself."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Error, Message, MetricRecord
from flwr.serverapp.strategy import Result, Strategy

from flower_raco import DemographicParity, Privacy, RaCO, UserError, fit
from flower_raco.coordinator import sites, waiting
from flower_raco.coordinator.rounds import Rounds
from flower_raco.core.site.protocol import RELEASE, Envelope

from helpers import (
    PARITY,
    DeployedGrid,
    edit,
    job,
    make_sites,
    quick_job,
    statement,
    stop_after,
    table,
    with_envelope,
)

NAMES = ["a", "b", "c"]


@pytest.fixture
def paths(tmp_path):
    return make_sites(tmp_path, {name: table(1500, at) for at, name in enumerate(NAMES)})


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sites, "REINVITE_SECONDS", 0.02)
    monkeypatch.setattr(waiting, "LATE_SECONDS", 0.1)
    monkeypatch.setattr(sites, "SLOW_BYTES_PER_SECOND", 1e9)
    monkeypatch.setattr(sites, "RESEND_SECONDS", 0.3)


def start(grid, sites=NAMES, **options):
    return RaCO.from_job(quick_job(federation={"sites": sites})).start(grid, **options)


def on_requests_to_b(fault, times):
    """Return a `meddle` that applies `fault` to `times` of site b's requests, after its first."""
    seen = []

    def meddle(index, message, deliver):
        if index == 1 and message.metadata.message_type == RELEASE:
            seen.append(message)
            if 1 < len(seen) <= 1 + times:
                return fault(message, deliver)
        return deliver(message)

    return meddle


def test_flower_users_keep_their_habits(paths):
    strategy = RaCO(
        data=quick_job().data,
        constraints=[DemographicParity(by="sex", bound=0.05)],
        privacy=Privacy(1.0, 1e-5),
        sites=3,
        steps=5,
    )
    model, seen = torch.nn.Linear(11, 1), []

    def evaluate(number, arrays):
        seen.append(arrays["weight"].numpy())
        return MetricRecord({"round": number})

    result = strategy.start(
        grid=DeployedGrid(paths),
        initial_arrays=ArrayRecord(model.state_dict()),
        evaluate_fn=evaluate,
    )
    assert isinstance(strategy, Strategy)
    assert isinstance(result, Result)
    np.testing.assert_array_equal(seen[0], model.weight.detach())
    model.load_state_dict(result.arrays.to_torch_state_dict())
    assert list(result.evaluate_metrics_serverapp) == list(range(8))
    assert result.report["accuracy"]["estimate"] > 0.7


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"initial_arrays": ArrayRecord(torch.nn.Linear(4, 1).state_dict())}, r"Linear\(11, 1\)"),
        ({"num_rounds": 3}, "steps"),
        ({"resume": True}, "folder"),
        ({"sites": 2}, "by name"),
    ],
)
def test_invalid_arguments_to_start_spend_nothing(paths, options, words):
    for path in paths.values():
        edit(path, "min_colluders", "trust_roster = true\nmin_colluders")
    with pytest.raises(UserError, match=words):
        start(DeployedGrid(paths), **options)
    assert statement(paths["a"]).charges == []


def test_one_sites_refusal_is_named_and_nobody_pays(paths):
    edit(paths["c"], "epsilon = 3.0", "epsilon = 0.5")
    with pytest.raises(UserError, match=r"site 'c' declined: .* budget"):
        start(DeployedGrid(paths))
    assert all(statement(path).charges == [] for path in paths.values())


def test_nodes_that_the_job_does_not_name_are_left_alone(paths):
    run = start(DeployedGrid({**paths, "no site file": None}), sites=["c", "a"])
    assert run.report["site_names"] == ["c", "a"]
    assert statement(paths["b"]).charges == []


def test_a_site_that_never_comes_is_named(paths):
    with pytest.raises(UserError, match="no answer from site 'c'"):
        start(DeployedGrid({name: paths[name] for name in "ab"}), timeout=0.2)


def lose_the_reply(message, deliver):
    deliver(message)


def lose_the_node(message, deliver):
    return Message(Error(5, "node unavailable"), reply_to=message)


@pytest.mark.parametrize("fault", [lose_the_reply, lose_the_node])
def test_a_dropped_site_is_named_and_asked_again(paths, impatient, caplog, fault):
    start(DeployedGrid(paths, on_requests_to_b(fault, times=2)))
    assert "site 'b'" in caplog.text
    assert "site 'a'" not in caplog.text
    assert [charge.rounds for charge in statement(paths["b"]).charges] == [6]


def test_a_request_that_is_sent_again_gets_time_of_its_own_to_travel(paths, impatient, monkeypatch):
    extensions = []
    monkeypatch.setattr(sites, "transit_seconds", lambda request: 0.01)
    monkeypatch.setattr(waiting.Wait, "extend", lambda _, seconds: extensions.append(seconds))
    start(DeployedGrid(paths, on_requests_to_b(lose_the_node, times=3)))
    assert extensions == [0.01, 0, 0]  # Or a site that keeps failing would never be given up.


def test_a_site_that_returns_as_another_node_is_found(paths, impatient):
    grid = DeployedGrid({**paths, "b again": paths["b"]})
    first, b, third, b_again = grid.get_node_ids()
    grid.get_node_ids = lambda: [first, b, third]

    def restart(message, deliver):
        grid.get_node_ids = lambda: [first, b_again, third]

    grid.meddle = on_requests_to_b(restart, times=1)
    assert start(grid).report["sites"] == 3
    assert grid.traffic[-2][0] == 3


@pytest.mark.parametrize("body", [b"short", None, b"\0" * 10**6])
def test_a_bad_reply_stops_the_run_and_it_can_be_resumed(paths, tmp_path, body):
    def corrupt(message, deliver):
        reply = deliver(message)
        zeros = bytes(len(Envelope.from_content(reply.content).body))
        return with_envelope(reply, Envelope(body=body or zeros))

    with pytest.raises(UserError, match="site 'b' sent" if body else "do not add up"):
        start(DeployedGrid(paths, on_requests_to_b(corrupt, times=1)), out=tmp_path / "run")
    run = start(DeployedGrid(paths), out=tmp_path / "run", resume=True)
    assert run.report["exchanges"] == 8
    assert all(len(statement(path).charges) == 1 for path in paths.values())


def test_a_fully_released_training_finishes_without_its_sites(paths, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        start(DeployedGrid(paths), out=tmp_path / "run", seed=1, progress=stop_after(6))
    run = start(DeployedGrid({}), out=tmp_path / "run", resume=True, timeout=0)
    assert (run.report["exchanges"], run.report["private"]) == (7, False)


def test_a_site_that_lost_its_ledger_cannot_rejoin(paths, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        start(DeployedGrid(paths), out=tmp_path / "run", progress=stop_after(2))
    other = make_sites(tmp_path / "anew", {name: table(5) for name in NAMES})
    other["b"].with_name("ledger.sqlite").replace(paths["b"].with_name("ledger.sqlite"))
    with pytest.raises(UserError, match="site 'b' has another key or ledger"):
        start(DeployedGrid(paths), out=tmp_path / "run", resume=True)


@pytest.mark.parametrize("variant", ["default", "published"])
@pytest.mark.parametrize("stop", [0, 1, 9, 14])
@pytest.mark.integration
def test_a_resumed_run_is_the_run_that_was_never_stopped(tmp_path, variant, stop):
    trained = job(PARITY, strategy={"variant": variant, "steps": 12})
    options = {"split": 3, "seed": 3, "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        fit(trained, table(), progress=stop_after(stop), **options)
    resumed, whole = (
        fit(trained, table(), resume=True, **options),
        fit(trained, table(), split=3, seed=3),
    )
    np.testing.assert_array_equal(resumed.parameters, whole.parameters)
    assert resumed.history.equals(whole.history)
    assert resumed.report["constraints"] == whole.report["constraints"]


def test_a_round_that_was_answered_but_not_checkpointed_is_not_drawn_again(tmp_path, monkeypatch):
    advance, seen = Rounds.advance, []

    def crash_once(training, sums):
        if training.schedule.passed == 2:
            seen.append(sums["gradient"])
            if len(seen) == 1:
                raise KeyboardInterrupt
        advance(training, sums)

    monkeypatch.setattr(Rounds, "advance", crash_once)
    with pytest.raises(KeyboardInterrupt):
        fit(quick_job(), table(), split=3, out=tmp_path)
    with pytest.raises(UserError, match="another job"):
        fit(quick_job(epsilon=2.0), table(), split=3, out=tmp_path, resume=True)
    fit(quick_job(), table(), split=3, out=tmp_path, resume=True)
    np.testing.assert_array_equal(*seen)


def test_held_out_files_get_a_private_evaluation_across_sites(tmp_path):
    held_out = {"a": table(9000, 7), "c": table(6000, 8)}
    paths = make_sites(
        tmp_path, {n: table(2000, at) for at, n in enumerate(NAMES)}, held_out=held_out
    )
    trained = job(PARITY, strategy={"steps": 8}, federation={"sites": NAMES, "held_out": True})
    run = RaCO.from_job(trained).start(DeployedGrid(paths))
    checked, exact = run.report["held_out"], run.evaluate(list(held_out.values()))
    assert run.report["releases"][-1]["records"] == "held_out"
    assert checked["records"] == pytest.approx(15000, abs=400)
    assert checked["accuracy"]["estimate"] == pytest.approx(
        exact["accuracy"]["estimate"], abs=0.015
    )
    assert checked["accuracy"]["estimate"] != exact["accuracy"]["estimate"]
    gaps = [found["constraints"][0]["estimate"] for found in (checked, exact)]
    assert gaps[0] == pytest.approx(gaps[1], abs=0.03)
