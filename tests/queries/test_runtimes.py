"""The queries on serving sites and under Flower's apps."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from flwr.app import Context, RecordDict

from flower_raco import Job, UserError, describe, simulation_apps
from flower_raco.coordinator.waiting import Waiting
from flower_raco.queries.asking import QueryCoordinator
from flower_raco.queries.synthesize import mixture
from flower_raco.transport.in_process import InProcessGrid
from simulations.flower_processes import Flower

from helpers import (
    COLUMNS,
    PARITY,
    ROOT,
    DeployedGrid,
    Serving,
    approve,
    edit,
    job,
    make_sites,
    statement,
    table,
)

WIDE = COLUMNS | {"age": {"min": -1e6, "max": 1e6}}


@pytest.mark.integration
def test_serving_sites_approve_answer_and_charge_each_query(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(mixture, "FIT_STEPS", 40)
    paths = make_sites(tmp_path, {"a": table(4000), "b": table(4000, 1)})
    for path in paths.values():
        edit(path, "max_rows = 100000", "max_rows = 4000")
    grid = DeployedGrid(paths, app=Serving())

    def answer(query, asked):
        Path("job.toml").write_text(asked.to_toml())
        with pytest.raises(UserError, match="not approved"):
            QueryCoordinator(query, asked).run(grid, Waiting(0), None)
        for path in paths.values():
            assert cli("site", "approve", "job.toml", query, "--site", path).status == 0
        return QueryCoordinator(query, asked).run(grid, Waiting(), None)

    found = answer(
        "describe", job(PARITY, data={"columns": WIDE}, federation={"sites": ["a", "b"]})
    )
    assert found.job.data.columns["age"].ends == pytest.approx((18, 80), abs=4)
    assert answer("synthesize", found.job).table["age"].mean() == pytest.approx(49, abs=2)
    assert [statement(path).epsilon for path in paths.values()] == [pytest.approx(2, abs=0.01)] * 2


@pytest.mark.integration
def test_serving_sites_are_each_described_inside_the_masked_sum(tmp_path):
    tables = {"a": table(4000), "b": table(4000, 1).assign(age=lambda rows: rows["age"] + 20)}
    paths = make_sites(tmp_path, tables)
    asked = job(data={"columns": WIDE}, federation={"sites": ["a", "b"]})
    asking = QueryCoordinator("describe", asked, by="@site")
    for path in paths.values():
        edit(path, "max_rows = 100000", "max_rows = 4000")
    approve(paths, asking.job, series=asking)
    found = asking.run(DeployedGrid(paths, app=Serving()), Waiting(), None)
    means = found.by_group.query("column == 'age' and figure == 'mean'").set_index("group")
    assert means["estimate"][["a", "b"]].tolist() == pytest.approx([49, 69], abs=3)
    assert found.proxies == ["age"]


def test_a_simulation_answers_as_one_process_does(tmp_path):
    asked, rows = job(PARITY, data={"columns": WIDE}), table(4000)
    server, client = simulation_apps(asked, lambda _: rows)
    config = {"query": "describe", "data": "rows", "seed": 3, "out": str(tmp_path / "out")}
    grid = InProcessGrid(
        lambda sent, own: client(sent, replace(own, run_config=config, run_id=19)), 2
    )
    server(grid, Context(19, 0, {}, RecordDict(), config))
    expected = describe(asked, rows, split=2, seed=3).job.data
    assert Job.load(tmp_path / "out" / "job.toml").data == expected


@pytest.mark.slow
@pytest.mark.parametrize(("query", "file"), [("describe", "answer"), ("synthesize", "synthetic")])
def test_each_query_runs_on_ray(tmp_path, query, file):
    config = f"query='{query}' out='{tmp_path / 'out'}'"
    with Flower(tmp_path, simulation=True) as flower:
        log = flower.flwr(
            *("run", ROOT / "strategies" / "raco", "--stream", "--run-config", config),
            *("--federation-config", "num-supernodes=2 client-resources-num-cpus=1"),
        )
    assert "Privacy spent: epsilon 1," in log, log
    assert len(pd.read_csv(tmp_path / "out" / f"{file}.csv")) > 100
