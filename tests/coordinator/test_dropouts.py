"""Continuing without a site: what the sites allow, and what the coordinator then reports."""

import html
from functools import partial

import numpy as np
import pandas as pd
import pytest

from flower_raco import RaCO, Run, UserError, fit, frontier
from flower_raco.analyses.strategy import strategy_for
from flower_raco.analysis import split_parts
from flower_raco.coordinator import sites
from flower_raco.coordinator.rounds import real_values
from flower_raco.core.privacy.refusal import Code
from flower_raco.core.site.protocol import RELEASE, Envelope, Round
from flower_raco.job.planning import make_plan
from simulations import dropouts

from by_hand import Coordinator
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
)

NAMES = ["a", "b", "c", "d"]
FLEXIBLE = {"sites": NAMES, "min_sites": 2}
TABLES = {name: table(1000 * at, at) for at, name in enumerate(NAMES, 1)}


@pytest.fixture
def paths(tmp_path):
    return make_sites(tmp_path, TABLES, held_out=TABLES)


def silent_from(**rounds):
    def meddle(index, message, deliver):
        if message.metadata.message_type == RELEASE:
            number = Round.from_bytes(Envelope.from_content(message.content).header).number
            if number >= rounds.get(NAMES[index], np.inf):
                return None
        return deliver(message)

    return meddle


def start(paths, meddle=None, trained=None, **options):
    strategy = strategy_for(trained or job(PARITY, strategy={"steps": 8}, federation=FLEXIBLE))
    return strategy.start(DeployedGrid(paths, meddle), **{"patience": 0, "timeout": 0.2} | options)


@pytest.mark.integration
def test_ten_of_thirty_sites_leave_and_the_model_is_that_of_the_twenty():
    found = dropouts._trial(quick=False, case="even", seed=0)
    assert (found["within"], found["charged_once"], found["exchanges"] <= 32) == (True, True, True)
    assert found["accuracy"] > found["alone"] - 0.005


def test_only_a_plan_that_may_lose_sites_has_more_rounds():
    usual = make_plan(job(PARITY), 30)
    assert make_plan(job(PARITY, federation={"min_sites": 30}), 30) == usual
    assert (usual.rounds, usual.min_sites) == (19, None)
    assert make_plan(job(PARITY, federation={"min_sites": 20}), 30).rounds == 2 + 17 + 10 + 2


def test_with_no_loss_the_spare_rounds_are_not_made(paths):
    run = start(paths)
    assert (run.report["exchanges"], run.report["left"], len(run.history)) == (13, [], 8)
    assert "Sites that left" not in str(run)


@pytest.mark.parametrize(
    ("number", "release", "checked"),
    [(1, "survey", "abc"), (2, "survey", "abc"), (6, "step", "abc"), (13, "check", "abc"),
     (14, "check", "abcd")],
)  # fmt: skip
@pytest.mark.integration
def test_a_loss_in_any_round_costs_no_step_and_the_verdicts_say_whom_they_are_about(
    paths, tmp_path, number, release, checked
):
    run = start(paths, silent_from(d=number), out=tmp_path / "run")
    assert run.report["left"] == [{"site": "d", "round": number, "release": release}]
    assert (run.report["checked_sites"], len(run.history)) == (list(checked), 8)
    rows = pd.concat([TABLES[name] for name in checked])
    assert run.report["records"] == pytest.approx(len(rows), abs=500)
    for said, exact in zip(
        *(_metrics(each) for each in (run.report, run.evaluate(rows))), strict=True
    ):
        assert said["interval"][0] - 0.01 <= exact["estimate"] <= said["interval"][1] + 0.01
    for text in (str(Run.load(tmp_path / "run")), html.unescape(run.files()["report.html"])):
        assert f"d in round {number} ({release})" in text
        assert ", ".join(checked) + "." in text
    charges = [len(statement(path).charges) for path in paths.values()]
    assert charges == [1, 1, 1, int(number > 1)]


def _metrics(found):
    return [found["accuracy"], *found["constraints"]]


@pytest.mark.parametrize(
    "strategy", [{"variant": "published"}, {"name": "adaptive-clipping"}], ids=str
)
@pytest.mark.integration
def test_the_other_strategies_go_on_too(paths, strategy):
    trained = job(strategy={"steps": 8, **strategy}, federation=FLEXIBLE | {"held_out": True})
    run = start(paths, silent_from(c=4, d=7), trained)
    assert (len(run.history), run.report["held_out"]["checked_sites"]) == (8, ["a", "b"])


def test_a_site_that_has_left_is_no_group(paths):
    by_site = {"kind": "accuracy_parity", "by": "@site", "bound": 0.5}
    trained = job(by_site, strategy={"steps": 8}, federation=FLEXIBLE, epsilon=3.0)
    (entry,) = start(paths, silent_from(a=4), trained).report["constraints"]
    assert [rate["group"] for rate in entry["rates"]] == ["site b", "site c", "site d"]
    assert entry["verdict"] == "met"


@pytest.mark.parametrize(
    ("rounds", "federation"),
    [
        ({"d": 3}, {"sites": NAMES}),
        ({"b": 3, "c": 4, "d": 5}, FLEXIBLE),
        ({"c": 13, "d": 14}, FLEXIBLE),
    ],
    ids=["without the key", "below min_sites", "with no round to fall back on"],
)
@pytest.mark.integration
def test_otherwise_it_waits_and_can_be_resumed(paths, tmp_path, rounds, federation):
    trained = job(PARITY, strategy={"steps": 8}, federation=federation)
    with pytest.raises(UserError, match="no answer from site 'd'"):
        start(paths, silent_from(**rounds), trained, out=tmp_path / "run")
    run = start(paths, None, trained, out=tmp_path / "run", resume=True)
    assert [each["site"] for each in run.report.get("left", [])] == list(rounds)[:-1]
    assert [len(statement(path).charges) for path in paths.values()] == [1] * 4


@pytest.mark.parametrize("stop", [1, 5, 13])
def test_resuming_does_not_wait_for_a_site_that_is_gone(paths, tmp_path, stop):
    with pytest.raises(KeyboardInterrupt):
        start(paths, out=tmp_path / "run", progress=stop_after(stop))
    run = start({name: paths[name] for name in "abc"}, out=tmp_path / "run", resume=True)
    assert [(each["site"], each["round"]) for each in run.report["left"]] == [("d", stop + 1)]


def test_a_lost_request_is_sent_again_before_its_site_is_given_up(paths, monkeypatch):
    monkeypatch.setattr(sites, "OVERDUE_SECONDS", 0)
    dropped = []

    def meddle(index, message, deliver):
        if index == 3 and message.metadata.message_type == RELEASE and not dropped:
            return dropped.append(message)
        return deliver(message)

    assert start(paths, meddle, patience=4, timeout=60).report["left"] == []


def test_a_site_that_declines_has_left_with_no_wait(paths):
    def withdraw(done, _):
        if done == 4:
            edit(paths["b"], 'trust = ["local", "secure"]', 'trust = ["local"]')

    run = start(paths, progress=withdraw, patience=3600, timeout=3600)
    assert run.report["checked_sites"] == ["a", "c", "d"]


def test_plans_with_no_round_to_spare_say_that_they_wait():
    flexible = {"min_sites": 2}
    with pytest.warns(UserWarning, match="qop waits for every site"):
        assert (
            "left"
            not in fit(job(strategy={"name": "qop"}, federation=flexible), table(), split=3).report
        )
    with pytest.warns(UserWarning, match="a search, a validation or a query waits"):
        frontier(quick_job(federation=flexible), table(), [0.1], split=3)
    with pytest.raises(UserError, match="only 2"):
        RaCO(data=job().data, privacy=job().privacy, sites=2, min_sites=3)


class Liar(Coordinator):
    def tell(self, site, *left, number=1):
        asked = self.request(number)
        header = Round.from_bytes(asked.header).model_copy(update={"left": left})
        return self.send(site, RELEASE, Envelope(header.to_bytes(), asked.body))


@pytest.fixture
def liar(paths):
    return Liar(paths, quick_job(federation=FLEXIBLE)).enrol()


@pytest.mark.parametrize("left", [("b", "c", "d"), ("a",), ("e",), ("d", "d")], ids=str)
def test_a_site_refuses_an_impossible_roster_at_no_charge(liar, left):
    assert liar.tell(0, *left) == Code.ROSTER.name
    assert not statement(liar.paths["a"]).charges


def test_nobody_leaves_a_plan_without_min_sites(paths):
    liar = Liar(paths).enrol()
    assert (liar.tell(0, "d"), liar.tell(0, number=2)) == (Code.ROSTER.name, Code.UNPLANNED.name)


def test_a_round_that_was_given_up_is_never_answered_again(liar):
    first = liar.tell(0, number=2)
    assert liar.tell(0, "d", number=2) == liar.tell(0, "d", number=1) == Code.SPENT.name
    assert liar.tell(0, number=2) == first


def test_masks_cancel_only_among_sites_that_were_told_the_same(liar):
    assert not liar.adds_up([liar.tell(0), *(liar.tell(at, "d") for at in (1, 2)), liar.tell(3)])
    assert not liar.adds_up([liar.tell(at, number=2) for at in range(3)])
    assert liar.adds_up([liar.tell(at, "d", number=3) for at in range(3)])


def test_the_honest_site_of_the_fewest_adds_all_of_the_noise(tmp_path):
    paths = make_sites(tmp_path, dict.fromkeys(NAMES, table(0)))
    liar = Liar(paths, job(PARITY, strategy={"steps": 40}, federation=FLEXIBLE)).enrol()
    plan, step = liar.plan, liar.plan.release("step")
    tell = partial(liar.tell, 0, "c", "d"), partial(liar.tell, 1, "c", "d")
    totals = [sum(np.frombuffer(t(number=n).body, "<i8") for t in tell) for n in range(3, 43)]
    gradients = [
        split_parts(real_values(t, plan, step, 1.0), plan, step)["gradient"] for t in totals
    ]
    assert np.std(gradients) == pytest.approx(2**0.5 * plan.scale(step, "gradient"), rel=0.2)
