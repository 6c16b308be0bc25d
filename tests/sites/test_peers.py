"""A serving site keeps its epsilon beside stock SuperNodes, whose keys a coordinator can read."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from flower_raco import RaCO, UserError, client_app, describe
from flower_raco.coordinator.rounds import real_values
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.site.site_file import SiteFile
from flower_raco.queries.asking import QueryCoordinator

from by_hand import Coordinator
from helpers import (
    COLUMNS,
    DeployedGrid,
    Serving,
    approve,
    edit,
    make_sites,
    quick_job,
    statement,
    stop_after,
    table,
)


def federation(tmp_path, serving, stock, trained, rows=100):
    """Site files that pin each other's lines, and an app that runs each site in its own way."""
    names = sorted(serving + stock)
    paths = make_sites(
        tmp_path, {name: table(rows, at).assign(code=0) for at, name in enumerate(names)}
    )
    approve({name: paths[name] for name in serving}, trained.replace(federation={"sites": names}))
    serve, supernode = Serving(), client_app()

    def app(message, context):
        name = Path(context.node_config["site"]).parent.name
        return (supernode if name in stock else serve)(message, context)

    return paths, app


def job_of(names, **settings):
    return quick_job(federation={"sites": list(names)}, **settings)


def is_charged(paths):
    return any(statement(path).charges for path in paths.values())


@pytest.mark.parametrize(("serving", "stock"), [("a", "bc"), ("ab", "c"), ("abc", "d")])
def test_it_declines_before_its_charge_whatever_the_coordinator_checks(tmp_path, serving, stock):
    trained = job_of(serving + stock)
    paths, app = federation(tmp_path, serving, stock, trained)
    assert Coordinator(paths, trained, app=app).enrol().ask(0) == "ROSTER"
    with pytest.raises(UserError, match=f"counts {', '.join(stock)} among the colluders"):
        RaCO.from_job(trained).start(DeployedGrid(paths, app=app))
    assert not is_charged(paths)


def test_with_room_for_them_the_noise_that_their_keys_leave_is_all_that_the_plan_needs(tmp_path):
    """Of four sites, one is a SuperNode and one colludes, so two must bear all of the noise."""
    columns = COLUMNS | {"code": {"categories": list(range(40))}}
    trained = job_of("abcd", colluders=2, data={"columns": columns})
    paths, app = federation(tmp_path, "abc", "d", trained, rows=1)
    server = Coordinator(paths, trained, app=app).enrol()
    plan, release = server.plan, server.plan.release_in(1)
    total = sum(np.frombuffer(server.ask(site).body, "<i8") for site in (0, 1))
    known = SiteFile.load(paths["c"]).open_serving_key(), SiteFile.load(paths["d"]).open_key()
    for key in known:  # A pair's masks cancel, so adding a peer's own takes the other's off.
        honest = [entry.key for entry in server.roster[:2]]
        total = key.mask(total, honest, plan.digest + server.request().digest)
    left = real_values(total, plan, release, plan.site_share)[plan.spans(release)["moments"]]
    assert left.std() == pytest.approx(plan.scale(release, "moments"), rel=0.08)


def test_the_report_names_them_also_after_resuming(tmp_path):
    trained = job_of("abcd", colluders=2)
    paths, app = federation(tmp_path, "abc", "d", trained)
    strategy, out = RaCO.from_job(trained), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        strategy.start(DeployedGrid(paths, app=app), out=out, progress=stop_after(6))
    run = strategy.start(DeployedGrid(paths, app=app), out=out, resume=True)
    assert run.report["supernodes"] == ["d"]
    for text in (" ".join(repr(run).split()), (out / "report.html").read_text()):
        assert re.search("On a stock SuperNode[^.]*: d.*among the 2 sites that may collude", text)


def test_a_querys_report_names_them_too(tmp_path):
    paths = make_sites(tmp_path, {"a": table(100)})
    answer = QueryCoordinator("describe", job_of("a")).run(DeployedGrid(paths), Waiting(), None)
    assert answer.report["supernodes"] == ["a"]
    assert "supernodes" not in describe(job_of("a"), table(100)).report


def test_sites_that_all_serve_share_the_noise(tmp_path):
    paths, app = federation(tmp_path, "abc", "", job_of("abc"))
    run = RaCO.from_job(job_of("abc")).start(DeployedGrid(paths, app=app))
    part = run.report["releases"][0]["parts"][0]
    assert part["total_noise"] == pytest.approx(part["noise_scale"] * 1.5**0.5, rel=0.01)
    assert "supernodes" not in run.report


def test_a_site_that_trusts_the_roster_is_told_of_them_by_the_coordinator(tmp_path):
    paths, app = federation(tmp_path, "a", "bc", job_of("abc"))
    own, _ = paths["a"].read_text().split("[peers]")
    paths["a"].write_text(f"trust_roster = true\n{own}")
    with pytest.raises(UserError, match="counts b, c among the colluders"):
        RaCO.from_job(job_of("abc")).start(DeployedGrid(paths, app=app))
    assert not is_charged(paths)


def test_a_training_that_began_without_a_serving_key_keeps_the_other(tmp_path):
    paths, app = federation(tmp_path, "a", "", job_of("a"))
    key, strategy = paths["a"].with_name("serving.key"), RaCO.from_job(job_of("a"))
    aside = key.rename(tmp_path / "aside")
    with pytest.raises(KeyboardInterrupt):
        strategy.start(DeployedGrid(paths, app=app), out=tmp_path / "run", progress=stop_after(2))
    aside.rename(key)
    strategy.start(DeployedGrid(paths, app=app), out=tmp_path / "run", resume=True)
    assert len(statement(paths["a"]).charges) == 1


@pytest.mark.parametrize("sites", [["a", "b", "c"], 3])
def test_only_a_site_that_names_a_superlink_has_a_serving_key_and_approving_asks_for_them(
    cli, sites
):
    table(50).to_csv("data.csv", index=False)
    Path("job.toml").write_text(quick_job(federation={"sites": sites}).to_toml())
    lines = {}
    for name in "abc":
        link = [] if name == "c" else ["--superlink", "127.0.0.1:1"]
        own = "--name", name, "--data", "data.csv", "--site", f"{name}/site.toml"
        lines[name] = cli("site", "init", *own, "--epsilon", 3, "--max-rows", 100, *link).out
    assert ["serving" in line for line in lines.values()] == [True, True, False]
    assert not Path("c/serving.key").exists()
    site = Path("a/site.toml")
    site.write_text(site.read_text() + lines["b"] + lines["c"])
    refused = cli("site", "approve", "job.toml", "--site", site)
    assert refused.status == 2
    assert "raise privacy.colluders by 1" in " ".join(refused.out.split())
    edit(Path("c/site.toml"), "# superlink", "superlink")
    edit(site, lines["c"], cli("site", "key", "--site", "c/site.toml").out)
    assert cli("site", "approve", "job.toml", "--site", site).status == 0


def test_a_paid_training_with_too_many_of_them_finishes_with_a_conditional_epsilon(tmp_path):
    paths, app = federation(tmp_path, "a", "bc", job_of("abc"))
    strategy, out = RaCO.from_job(job_of("abc")), tmp_path / "run"
    with (
        patch.object(SiteFile, "serving_terms", SiteFile.terms),
        pytest.raises(KeyboardInterrupt),
    ):
        strategy.start(DeployedGrid(paths, app=app), out=out, progress=stop_after(1))
    run = strategy.start(DeployedGrid(paths, app=app), out=out, resume=True)
    assert "did not read the SuperNodes' keys" in run.report["conditions"][0]
    assert "CONDITIONAL" in repr(run)
