"""A deployed site against a careless or dishonest coordinator."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict

from flower_raco.core.base.arrays import pack
from flower_raco.core.privacy import masks
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.site import protocol
from flower_raco.core.site.protocol import ENROL, RELEASE, Envelope
from flower_raco.core.site.summation import Summation
from flower_raco.job.planning import make_plan
from flower_raco.transport.in_process import message_to

from by_hand import Coordinator
from helpers import edit, job, make_sites, quick_job, statement, table


def test_the_whole_plan_is_charged_at_the_first_release_and_not_before(server, paths):
    assert statement(paths["a"]).charges == []
    server.ask()
    account = statement(paths["a"])
    assert (account.epsilon, account.delta) == (pytest.approx(1.0), 1e-5)
    assert account.weakest_trust == "secure"


def test_a_repeated_request_gets_the_same_bytes(server, paths):
    first = server.ask()
    assert server.invite().header == server.roster[0].to_bytes()
    assert server.ask() == first
    assert len(statement(paths["a"]).charges) == 1


def test_a_spent_or_unplanned_round_is_refused(server):
    server.ask()
    assert server.ask(clip=2.0) == "SPENT"
    assert server.ask(number=3) == "UNPLANNED"
    for number in range(2, server.plan.rounds + 1):
        last = server.ask(number=number)
    assert server.ask(number=server.plan.rounds) == last
    assert server.ask(number=1) == "SPENT"
    assert server.ask(number=server.plan.rounds + 1) == "UNPLANNED"


def test_overlapping_handlers_send_one_reply(server, monkeypatch):
    barrier, sums = threading.Barrier(2, timeout=30), Summation.sums
    monkeypatch.setattr(Summation, "sums", lambda *given: (barrier.wait(), sums(*given))[1])
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: server.ask(), range(2))
    assert isinstance(first, Envelope)
    assert first == second


def test_two_runs_racing_for_one_budget_cannot_both_have_it(paths, monkeypatch):
    servers = [Coordinator(paths, training=digit * 32).enrol() for digit in "12"]
    barrier, begin = threading.Barrier(2, timeout=30), Ledger.begin
    monkeypatch.setattr(Ledger, "begin", lambda *given: (barrier.wait(), begin(*given))[1])
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(Coordinator.ask, servers))
    assert answers.count("BUDGET") == 1
    assert len(statement(paths["a"]).charges) == 1


def test_a_crash_between_charging_and_replying_releases_nothing_new(server, paths, monkeypatch):
    record, recorded = Ledger.record, []

    def crash(*given):
        recorded.append(record(*given))
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", crash)
        with pytest.raises(SystemExit):
            server.ask()
    assert len(statement(paths["a"]).charges) == 1
    assert server.ask(clip=2.0) == "SPENT"
    assert server.ask().body == recorded[0]


def test_a_plan_swapped_before_a_round_begins_releases_nothing(server, paths, monkeypatch):
    cheap, begin = quick_job(epsilon=0.1), Ledger.begin

    def swap(*given):
        for number in range(1, 9):
            Coordinator(paths, cheap, training=f"{number:032x}").invite()
        assert isinstance(Coordinator(paths, cheap).invite(), Envelope)
        return begin(*given)

    monkeypatch.setattr(Ledger, "begin", swap)
    assert server.ask() == "NOT_ENROLLED"
    assert statement(paths["a"]).charges == []


def weakened(plan, factor, **changes):
    table = plan.model_dump() | changes
    for stage in table["stages"]:
        for release in stage["releases"]:
            release["noise_multiplier"] *= factor
    return type(plan).model_validate(table)


def test_a_site_works_out_a_plans_cost_itself(paths):
    server = Coordinator(paths)
    assert server.invite(plan=weakened(server.plan, 0.9)) == "NOISE"
    assert server.invite(plan=weakened(server.plan, 0.0)) == "NOISE"
    assert server.invite(plan=weakened(server.plan, 0.0, epsilon=None)) == "BUDGET"
    assert server.invite(plan=weakened(server.plan, 0.5, epsilon=None)) == "BUDGET"


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"epsilon": 2.0}, "BUDGET"),
        ({"delta": 1e-3}, "BUDGET"),
        ({"trust": "trusted"}, "TRUST"),
        ({"colluders": 0}, "COLLUDERS"),
        ({"data": {"person": "id"}}, "PERSON"),
        ({"data": {"label": "outcome"}}, "DATA"),
        ({"federation": {"sites": ["x", "b", "c"]}}, "NOT_INVITED"),
        ({"federation": {"sites": ["a", "b", "stranger"]}}, "ROSTER"),
    ],
)
def test_a_plan_against_the_sites_rules_is_refused_and_costs_nothing(paths, settings, code):
    assert Coordinator(paths, quick_job(**settings)).invite() == code
    assert statement(paths["a"]).charges == []


def test_a_site_with_people_refuses_a_job_that_protects_only_rows(tmp_path):
    paths = make_sites(tmp_path, {"a": table(10).assign(id=1)}, person="id")
    assert Coordinator(paths).invite() == "PERSON"


def test_a_plan_cannot_be_changed_after_enrolment(server):
    assert server.invite(plan=make_plan(quick_job(epsilon=1.2), 3)) == "CHANGED"


def test_a_site_without_a_site_file_refuses(paths):
    assert Coordinator({"a": None}).invite() == "NO_SITE_FILE"
    edit(paths["a"], "min_colluders", "min_coluders")
    assert Coordinator(paths).invite() == "NO_SITE_FILE"


def test_a_release_needs_an_enrolment(server, paths):
    stranger = Coordinator(paths, training="f" * 32)
    assert stranger.ask(roster=server.roster) == "NOT_ENROLLED"


def test_the_gaussian_rule_adds_exactly_and_takes_only_full_batches(tmp_path):
    paths = make_sites(tmp_path, {"a": table(10)}, epsilon=1.5, rule="gaussian")
    for digit in "12":
        assert isinstance(Coordinator(paths, training=digit * 32).enrol().ask(), Envelope)
    # Two runs have mu = sqrt(2) / 3.7306316, which is this epsilon at the ledger's delta of 1e-4.
    assert statement(paths["a"]).epsilon == pytest.approx(1.23, abs=0.01)
    assert Coordinator(paths, quick_job(epsilon=1.2)).invite() == "BUDGET"
    assert Coordinator(paths, job(epsilon=0.1, strategy={"sample_rate": 0.5})).invite() == "BUDGET"


@pytest.mark.parametrize("damage", [b"", b"no database" * 200, "truncated", "missing"])
def test_a_damaged_ledger_is_refused_and_never_reset(server, paths, damage):
    server.ask()
    ledger = paths["a"].with_name("ledger.sqlite")
    if damage == "missing":
        ledger.unlink()
    else:
        ledger.write_bytes(ledger.read_bytes()[:5000] if damage == "truncated" else damage)
    before = ledger.exists() and ledger.read_bytes()
    assert server.ask(number=2) == "LEDGER"
    assert Coordinator(paths, training="1" * 32).invite() == "LEDGER"
    assert (ledger.exists() and ledger.read_bytes()) == before


def test_nothing_leaves_a_site_whose_ledger_is_full(paths, monkeypatch):
    wide = {"columns": {"sex": {"categories": ["F", "M"]}, "age": {"categories": list(range(80))}}}
    server, connect = Coordinator(paths, quick_job(data=wide)).enrol(), sqlite3.connect

    def full(*given, **options):
        database = connect(*given, **options)
        database.execute("PRAGMA max_page_count = 1")  # It cannot go below the present size.
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", full)
        assert server.ask() == "LEDGER"
    assert [charge.rounds for charge in statement(paths["a"]).charges] == [0]
    assert isinstance(server.ask(), Envelope)


def test_masks_cancel_when_every_site_hears_the_same(server):
    assert server.adds_up([server.ask(site) for site in range(3)])


def test_masks_do_not_cancel_for_different_requests(server):
    assert not server.adds_up([server.ask(0), server.ask(1), server.ask(2, clip=2.0)])


def test_masks_do_not_cancel_for_a_laxer_plan_at_the_peers(paths):
    lax = make_plan(quick_job(epsilon=1.4), 3)
    server = Coordinator(paths).enrol({1: lax, 2: lax})
    assert not server.adds_up([server.ask(site) for site in range(3)])


def test_a_forged_roster_is_refused_and_costs_nothing(server, paths):
    own, peer, other = server.roster
    forged = masks.MaskKey(os.urandom(32)).public
    for roster in [
        (own, peer, other.model_copy(update={"key": forged})),
        (own, peer, other.model_copy(update={"site": "invented", "key": forged})),
        (own, peer, other.model_copy(update={"key": peer.key})),
        (own.model_copy(update={"nonce": "0" * 32}), peer, other),
        (own, peer, peer),
        (own, peer),
    ]:
        assert server.ask(roster=roster) == "ROSTER"
    assert statement(paths["a"]).charges == []


def test_invented_sites_cannot_thin_the_noise(paths):
    crowd = make_plan(quick_job(), 100)
    assert Coordinator(paths).invite(plan=crowd) == "ROSTER"
    edit(paths["a"], "min_colluders", "trust_roster = true\nmin_colluders")
    assert isinstance(Coordinator(paths).invite(plan=crowd), Envelope)


def test_a_key_that_hides_nothing_is_refused(paths):
    edit(paths["a"], "min_colluders", "trust_roster = true\nmin_colluders")
    server = Coordinator(paths).enrol()
    weak = server.roster[2].model_copy(update={"site": "d", "key": "0" * 64})
    assert server.ask(roster=(*server.roster[:2], weak)) == "ROSTER"


def test_the_roster_is_fixed_by_the_first_round(server):
    server.ask()
    own, peer, other = server.roster
    changed = (own, peer, other.model_copy(update={"nonce": "0" * 32}))
    assert server.ask(number=2, roster=changed) == "ROSTER"


def test_a_malformed_or_oversized_message_is_refused_and_costs_nothing(server, paths, monkeypatch):
    good, scalars = server.request(), dict.fromkeys(["clip", "temperature", "sharpness"], 1.0)
    zeros = np.zeros(server.plan.shape("gradient"))
    for bad in [
        replace(good, header=b"{"),
        replace(good, header=good.header.replace(b'"number":1', b'"number":0')),
        replace(good, header=good.header.replace(b'"number":1', b'"number":1,"seed":3')),
        replace(good, body=b"\xff" * 40),
        replace(good, body=pack({"parameters": zeros})),
        replace(good, body=pack({"parameters": zeros[:, 1:], **scalars})),
        replace(good, body=pack({"parameters": zeros, "sigma": 0.0, **scalars})),
        server.request(clip=0.0),
        server.request(basis=np.full(server.plan.shape("moments"), np.nan)),
        server.request(prices=np.full(server.plan.shape("histogram"), 1e200)),
    ]:
        assert server.send(0, RELEASE, bad) == "MALFORMED"
    assert server.send(0, ENROL, good) == "MALFORMED"
    monkeypatch.setattr(protocol, "MAX_BODY_BYTES", 10)
    assert server.ask() == "MALFORMED"
    assert statement(paths["a"]).charges == []


def test_another_strategys_message_is_refused(server):
    metadata = message_to(2, RELEASE, Envelope(), server.grid).metadata
    message = Message(content=RecordDict({"arrays": ArrayRecord()}), metadata=metadata)
    (reply,) = server.grid.send_and_receive([message])
    assert "MALFORMED" in reply.error.reason
