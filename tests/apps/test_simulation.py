"""The simulation's ClientApp, with the ready ServerApp and with a user's own."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod

from flower_raco import DataWarning, RaCO, Run, UserError, client_app, fit, simulation_apps
from flower_raco.apps import simulated_node
from flower_raco.core.site.protocol import ENROL, RELEASE, Envelope
from flower_raco.transport.in_process import message_to

from helpers import COLUMNS, DeployedGrid, quick_job, stop_after, table
from simulated import context_with, simulated_grid, simulated_tables

ROWS = table(900)
TIMEOUT = 5
"""A test that waits for so long gets another message than the one that it expects."""


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr("flower_raco.coordinator.sites.SETTLE_SECONDS", 0)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def thirds(index, count):
    return ROWS[index::count]


def grid_of(load_partition=thirds, job=None, add_to=None, **config):
    """Each message finds an empty cache, as if another of Ray's workers had got it."""
    client = simulation_apps(job or quick_job(), load_partition=load_partition, add_to=add_to)[1]
    return simulated_grid(client, 3, config, simulated_node._latest.clear)


def start(grid, job=None, sites=3, **options):
    return RaCO.from_job(job or quick_job()).start(grid, sites=sites, timeout=TIMEOUT, **options)


def in_one_process(job=None):
    return fit(job or quick_job(), [thirds(index, 3) for index in range(3)], seed=4)


def files_under(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("out", [None, "run"])
def test_an_own_server_gets_the_model_of_fit_and_leaves_no_secret_behind(tmp_path, out):
    result = start(grid_of(seed=4), out=out)
    np.testing.assert_array_equal(result.parameters, in_one_process().parameters)
    assert result.report["private"] is False  # The sites say that they have a seed.
    assert files_under(tmp_path) == {f"run/{name}" for name in result.files() if out}
    assert not list(Path("temporary").iterdir())


def test_one_flower_run_can_hold_several_trainings():
    client = simulation_apps(quick_job(), load_partition=thirds)[1]
    grid = simulated_grid(client, 3)
    results = [start(grid, out=out) for out in (None, "run", None)]
    assert len({result.report["training"] for result in results}) == 3
    assert all(result.report["private"] for result in results)


def test_an_own_server_resumes_from_its_own_folder():
    with pytest.raises(KeyboardInterrupt):
        start(grid_of(seed=4), out="run", progress=stop_after(3))
    with pytest.raises(UserError, match=r"records of site '.' have changed"):
        start(grid_of(lambda at, count: thirds(at, count)[1:], seed=4), out="run", resume=True)
    with pytest.raises(UserError, match="has the sites 1, 2, 3"):
        start(grid_of(seed=4), sites=2, out="run", resume=True)
    resumed = start(grid_of(seed=4), out="run", resume=True)
    np.testing.assert_array_equal(resumed.parameters, in_one_process().parameters)


def test_a_changed_table_stops_a_resumed_run_that_could_go_on_without_sites():
    flexible = quick_job(federation={"min_sites": 1})
    with pytest.raises(KeyboardInterrupt):
        start(grid_of(), flexible, out="run", progress=stop_after(4))
    changed = grid_of(lambda at, count: thirds(at, count)[int(at == 2) :])
    with pytest.raises(UserError, match="records of site '3' have changed"):
        start(changed, flexible, out="run", resume=True, patience=0)
    assert start(grid_of(), flexible, out="run", resume=True).report["left"] == []


def test_a_site_that_answers_after_another_has_failed_leaves_nothing_behind(tmp_path):
    grid = grid_of(lambda *_: ROWS.copy())
    push, pull, waiting = grid.push_messages, grid.pull_messages, []

    def one_at_each_pull(_):
        return pull(push([waiting.pop(0)])) if waiting else []

    grid.push_messages = lambda messages: waiting.extend(messages) or ["1", "2", "3"]
    grid.pull_messages = one_at_each_pull
    with pytest.raises(UserError, match="the same training records"):
        start(grid)
    push(waiting)
    assert not files_under(tmp_path)


def test_held_out_tables_that_the_strategy_does_not_use_get_a_warning(caplog):
    client = simulation_apps(quick_job(), lambda path: table(300, len(path.name)))[1]
    start(simulated_grid(client, 3, {"data": "rows", "held-out": "tests"}))
    assert "the held-out tables are not used" in caplog.text


@pytest.mark.parametrize("kind", [ENROL, RELEASE])
def test_a_real_site_is_asked_again_after_an_exception(paths, monkeypatch, caplog, kind):
    monkeypatch.setattr("flower_raco.coordinator.sites.REINVITE_SECONDS", 0)
    errors = [Error(2, "OSError: Cannot allocate memory")]

    def failing_once(index, message, deliver):
        fails = errors and message.metadata.message_type == kind
        return Message(errors.pop(), reply_to=message) if fails else deliver(message)

    grid = DeployedGrid(paths, failing_once)
    grid.run.fab_hash = "0" * 64
    assert start(grid, quick_job(federation={"min_sites": 2})).report["left"] == []
    assert "Cannot allocate memory" in caplog.text


def test_a_real_site_that_keeps_failing_is_logged_once_and_its_cause_is_named(
    paths, monkeypatch, caplog
):
    monkeypatch.setattr("flower_raco.coordinator.sites.REINVITE_SECONDS", 0)
    grid = DeployedGrid(paths, lambda _, message, __: Message(Error(1, "no app"), reply_to=message))
    grid.run.fab_hash = "0" * 64
    with pytest.raises(UserError, match=r"no answer from .*cannot be loaded: no app"):
        RaCO.from_job(quick_job()).start(grid, sites=3, timeout=0.2)
    assert caplog.text.count("cannot reach node 2") == 1


def test_the_sites_encode_their_rows_as_the_strategy_says_and_not_as_their_own_job_does():
    other = quick_job(data={"columns": COLUMNS | {"age": {"min": 0, "max": 200}}})
    result = start(grid_of(job=quick_job().replace(model={"kind": "mlp"}), seed=4), other)
    np.testing.assert_array_equal(result.parameters, in_one_process(other).parameters)


def test_the_strategy_can_name_the_sites():
    names = ["north", "south", "west"]
    assert start(grid_of(), sites=names).report["site_names"] == names


def changing():
    seeds = iter(range(1000))
    return lambda index, count: table(300, next(seeds))


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"load_partition": lambda *_: ROWS.copy()}, {}, "the same training records"),
        ({"load_partition": lambda *_: ROWS.drop(columns="age")}, {}, "'age'"),
        ({"load_partition": lambda *_: 1 / 0}, {}, "(?s)Traceback.*ZeroDivisionError"),
        ({"load_partition": changing()}, {}, "must give the same rows every time"),
        ({"load_partition": None}, {}, "give the tables in the run config"),
        ({"split": "region"}, {}, "needs a single table"),
        ({}, {"sites": 4}, "num-supernodes=4"),
        ({}, {"sites": 2}, "num-supernodes=2"),
        ({}, {"job": quick_job().replace(model={"kind": "mlp"})}, "a job with that model"),
        ({}, {"job": quick_job(federation={"held_out": True})}, "has federation.held_out"),
        (
            {"job": quick_job(federation={"sites": ["a", "b", "c"]})},
            {"sites": ["a", "b", "d"]},
            "waits for a site 'd'",
        ),
    ],
)
def test_a_simulated_sites_problem_is_told_in_full_before_any_round(grid, options, message):
    rounds = []
    with pytest.raises(UserError, match=message):
        start(grid_of(**grid), out="run", progress=lambda *done: rounds.append(done), **options)
    assert not rounds
    assert not Path("run").exists()


def test_a_warning_about_a_table_is_logged_once(caplog):
    start(grid_of(lambda index, count: thirds(index, count)[: 300 * index]))
    assert caplog.text.count("has no rows, so the site '1' adds only noise") == 1


@pytest.mark.parametrize("sites", [0, True, 2.5, "north", ["a", "a", "b"], [1, 2, 3]])
def test_invalid_sites_are_refused(sites):
    with pytest.raises(UserError, match="the strategy: sites"):
        start(grid_of(), sites=sites)


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("split", ["region", "3,skew=y"])
def test_the_run_config_splits_a_table_and_the_report_says_so(is_own, split):
    config = {"data": "rows", "split": split, "seed": 4, "out": "run"}
    server, client = simulation_apps(quick_job(), lambda _: ROWS)
    grid = simulated_grid(client, 3, config, simulated_node._latest.clear)
    start(grid, out="run") if is_own else server(grid, context_with(config))
    found, expected = Run.load("run"), fit(quick_job(), ROWS, split=split, seed=4)
    np.testing.assert_allclose(found.parameters, expected.parameters, atol=1e-12)
    keys = "simulated_split", "site_names", "conditions"
    assert [*map(found.report.get, keys)] == [*map(expected.report.get, keys)]


def plain_app():
    app = ClientApp()
    app.train()(lambda message, context: Message(RecordDict(), reply_to=message))
    return app


def legacy_app():
    return ClientApp(lambda context: NumPyClient().to_client())


@pytest.mark.parametrize("make_app", [plain_app, legacy_app])
@pytest.mark.parametrize("sites", [2, 3, ["a", "b", "c"]])
def test_a_client_without_the_handlers_stops_the_run_at_once(make_app, sites):
    with pytest.raises(UserError, match=r"lacks the handlers.*add_to=app"):
        start(simulated_grid(make_app(), 3), sites=sites)


def failing_in_rounds(message, context, call_next):
    if message.metadata.message_type == RELEASE:
        raise KeyError("lr")
    return call_next(message, context)


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (fixedclipping_mod, "mods rejected the message: .*fixedclipping_mod"),
        (failing_in_rounds, "declined: .*outside flower-raco's handlers.*'lr'"),
    ],
)
def test_a_mod_that_cannot_handle_the_messages_stops_the_run_at_once(mod, message):
    with pytest.raises(UserError, match=message):
        start(grid_of(add_to=ClientApp(mods=[mod])), quick_job(federation={"min_sites": 2}))


def test_a_node_without_the_handlers_is_passed_over_if_the_named_sites_are_there(paths):
    def stranger_at_3(index, message, deliver):
        missing = Error(2, "No query function registered with name 'enrol'")
        return Message(missing, reply_to=message) if index == 3 else deliver(message)

    grid = DeployedGrid({**paths, "stranger": None}, stranger_at_3)
    grid.run.fab_hash = "0" * 64
    assert start(grid, sites=list(paths)).report["site_names"] == list(paths)


@pytest.mark.parametrize("is_real", [False, True])
def test_an_own_client_keeps_its_mods_and_its_handlers(paths, is_real):
    seen = []

    def watching(message, context, call_next):
        seen.append(message.metadata.message_type)
        return call_next(message, context)

    app = ClientApp(mods=[watching])
    own = RecordDict({"own": ConfigRecord()})
    for register in (app.train, app.query, app.evaluate):
        register()(lambda message, context: Message(own, reply_to=message))
    grid = DeployedGrid(paths, app=client_app(add_to=app)) if is_real else grid_of(add_to=app)
    exchanges = start(grid).report["exchanges"]
    assert len(seen) == 3 * exchanges
    for kind in ("train", "query", "evaluate"):
        (reply,) = grid.send_and_receive([message_to(2, kind, Envelope(), grid)])
        assert "own" in reply.content


@pytest.mark.parametrize("make_app", [legacy_app, client_app, dict])
def test_an_app_that_cannot_take_the_handlers_is_refused(make_app):
    with pytest.raises(UserError, match="add_to"):
        client_app(add_to=make_app())


def test_real_sites_are_not_told_the_coordinators_folder(paths):
    grid = DeployedGrid(paths)
    grid.run.fab_hash = "0" * 64
    start(grid, out="run")
    assert {message.metadata.group_id for _, message, _ in grid.traffic} == {""}


def test_a_real_node_refuses_the_simulations_app(paths):
    grid = DeployedGrid(paths, app=simulation_apps(quick_job(), load_partition=thirds)[1])
    with pytest.raises(UserError, match="it is a real site"):
        start(grid)


@pytest.mark.parametrize("loader", [None, pd.read_csv])
def test_no_record_counts_twice_whoever_loads_the_files(tmp_path, loader):
    for seed, name in enumerate("abh"):
        table(40, seed).to_csv(name, index=False)

    def arranged(data):
        config = {"data": data, "held-out": f"h,{tmp_path / 'h'}"}
        return simulated_tables(quick_job(), config, loader)

    with pytest.raises(UserError, match="given twice"):
        arranged("a,a")
    owner_tables, simulator = arranged("a,b")
    with pytest.warns(DataWarning, match="held out twice"):
        first, second = (owner_tables.store(at, simulator) for at in range(2))
    assert (len(first.held_out), second.held_out) == (40, None)
