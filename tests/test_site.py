"""A deployed site against a careless or dishonest coordinator."""

import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict

from flower_raco import client_app, protocol
from flower_raco.arrays import pack
from flower_raco.client.statistics import Batch
from flower_raco.data.records import Records
from flower_raco.job.planning import make_plan
from flower_raco.privacy import masks
from flower_raco.privacy.ledger import Ledger
from flower_raco.protocol import (
    ENROL,
    RELEASE,
    Declined,
    Enrolment,
    Envelope,
    Invitation,
    Query,
    Round,
)
from flower_raco.server.sites import message_to

from helpers import PARITY, DeployedGrid, edit, job, make_sites, quick_job, statement, table

NAMES = ("a", "b", "c")


class Coordinator:
    """Speaks the protocol by hand. An answer is an `Envelope`, or the code of a refusal."""

    def __init__(self, paths, trained=None, training="0" * 32, app=None):
        self.paths, self.training, self.grid = paths, training, DeployedGrid(paths, app=app)
        self.plan = make_plan(trained or quick_job(), len(paths))

    def send(self, site, kind, envelope):
        message = message_to(self.grid.get_node_ids()[site], kind, envelope, self.grid)
        reply = self.grid._deliver(message, self.grid._contexts[message.metadata.dst_node_id])
        if reply.has_error():
            return Declined.from_bytes(reply.error.reason.encode()).code
        return Envelope.from_content(reply.content)

    def invite(self, site=0, plan=None):
        invitation = Invitation(training=self.training, plan=plan or self.plan)
        return self.send(site, ENROL, Envelope(invitation.to_bytes()))

    def enrol(self, plans=None):
        replies = [self.invite(at, (plans or {}).get(at)) for at in range(len(self.paths))]
        self.roster = tuple(Enrolment.from_bytes(reply.header) for reply in replies)
        return self

    def request(self, number=1, roster=None, **query):
        header = Round(training=self.training, number=number, roster=roster or self.roster)
        body = Query(np.zeros(self.plan.shape("gradient")), **query).to_bytes()
        return Envelope(header.to_bytes(), body)

    def ask(self, site=0, number=1, **how):
        return self.send(site, RELEASE, self.request(number, **how))

    def adds_up(self, replies):
        words, release = [np.frombuffer(r.body, "<u8") for r in replies], self.plan.release_in(1)
        total = masks.from_fixed_point(np.sum(words, axis=0), self.plan, release)
        return np.abs(total).max() < 1e4


@pytest.fixture
def paths(tmp_path):
    return make_sites(
        tmp_path, {name: table(200, at) for at, name in enumerate(NAMES)}, epsilon=1.5
    )


@pytest.fixture
def server(paths):
    return Coordinator(paths).enrol()


def test_the_whole_plan_is_charged_at_the_first_release_and_not_before(server, paths):
    assert statement(paths["a"]).charges == []
    server.ask()
    account = statement(paths["a"])
    assert (account.epsilon, account.delta) == (pytest.approx(1.0), 1e-5)
    assert account.weakest_trust == "secure"


def test_a_repeated_request_gets_the_same_bytes(server, paths):
    first = server.ask()
    assert server.invite() == Envelope(server.roster[0].to_bytes())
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
    barrier, sums = threading.Barrier(2, timeout=30), Batch.sums
    monkeypatch.setattr(Batch, "sums", lambda *given: (barrier.wait(), sums(*given))[1])
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: server.ask(), range(2))
    assert isinstance(first, Envelope)
    assert first == second


def test_two_runs_racing_for_one_budget_cannot_both_have_it(paths, monkeypatch):
    servers = [Coordinator(paths, training=digit * 32).enrol() for digit in "12"]
    barrier, sums = threading.Barrier(2, timeout=30), Batch.sums
    monkeypatch.setattr(Batch, "sums", lambda *given: (barrier.wait(), sums(*given))[1])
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
    assert statement(paths["a"]).charges == []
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


def test_only_a_fixed_code_leaves_when_an_exception_holds_a_private_value(paths, capfd):
    def load(path):
        raise RuntimeError("patient 4711 is HIV positive")

    server = Coordinator(paths, app=client_app(load))
    server.invite()
    assert (
        server.grid.traffic[-1][2].error.reason == '{"format_version":1,"site":"a","code":"FAULT"}'
    )
    assert "4711" not in "".join(capfd.readouterr())
    assert "patient 4711" in paths["a"].with_name("site.log").read_text()


def test_odd_rows_do_not_show_outside_the_site(paths):
    with paths["a"].with_name("data.csv").open("ab") as file:
        file.write(
            b'"open\n' + b"nan,inf,\xff\xfe,F,yes\n1,2\n1,2,3,4,5,6,7\n,,,,\nx,y,z,w,maybe\n"
        )
    server = Coordinator(paths).enrol()
    assert server.adds_up([server.ask(site) for site in range(3)])


def test_a_coordinator_cannot_probe_for_a_record_with_column_names(paths):
    paths["a"].with_name("data.csv").write_text("name,illness\nBob,flu\n")
    for name in ("Bob", "Zed"):
        guess = job(data={"label": name, "columns": {"flu": {"min": 0, "max": 1}}})
        assert Coordinator(paths, guess, training=name.encode().hex() + "0" * 26).invite() == "DATA"


def test_the_job_cannot_change_how_a_site_reads_its_file(tmp_path):
    ids = ["\u674e\u660e", "\u738b\u82b3", "17", "17.0"]
    paths = make_sites(tmp_path, {"a": table(4).assign(id=ids)}, person="id")
    reading = {"person": "id", "encoding": "ascii", "decimal": ","}
    Coordinator(paths, quick_job(data=reading)).enrol()
    (snapshot,) = paths["a"].with_name("snapshots").iterdir()
    assert list(Records.load(snapshot).people) == [0, 1, 2, 2]


def test_free_enrolments_neither_pile_up_nor_displace_a_paid_training(server, paths):
    server.ask()
    for number in range(1, 13):
        Coordinator(paths, quick_job(epsilon=0.1), training=f"{number:032x}").invite()
    assert len(list(paths["a"].with_name("snapshots").iterdir())) == 1 + 8
    assert isinstance(server.ask(number=2), Envelope)


def test_a_site_trains_on_a_snapshot_that_only_its_owner_can_read(server, paths):
    folder = paths["a"].parent
    (snapshot,) = (folder / "snapshots").iterdir()
    for secret in (snapshot, snapshot.parent, folder / "site.key", folder / "ledger.sqlite"):
        assert secret.stat().st_mode & 0o077 == 0
    (folder / "data.csv").unlink()
    assert all(isinstance(server.ask(number=n + 1), Envelope) for n in range(server.plan.rounds))
    assert not snapshot.exists()


ROUNDS_IN_A_NEW_PROCESS = """
import pathlib, sys
from flwr.app import Context, Message, Metadata, RecordDict
from flower_raco.protocol import Envelope
import app
for number in (1, 2):
    parts = (pathlib.Path(f"{number}.{part}").read_bytes() for part in ("header", "body"))
    content = Envelope(*parts).to_content()
    metadata = Metadata(1, "1", 1, 2, "", "", 4e9, 60, "train")
    context = Context(1, 2, {"site": sys.argv[1]}, RecordDict(), {})
    assert app.client(Message(content=content, metadata=metadata), context).has_content()
print(*sys.modules)
"""


def test_a_training_round_imports_nothing_heavy(tmp_path, cli):
    paths = make_sites(tmp_path, {name: table(50) for name in NAMES}, rule="gaussian")
    trained = quick_job(PARITY, federation={"sites": NAMES})
    (tmp_path / "job.toml").write_text(trained.to_toml())
    assert cli("app", "job.toml", "--out", "app").status == 0
    server = Coordinator(paths, trained).enrol()
    for number in (1, 2):
        for part in ("header", "body"):
            (tmp_path / "app" / f"{number}.{part}").write_bytes(
                getattr(server.request(number), part)
            )
    command = [sys.executable, "-c", ROUNDS_IN_A_NEW_PROCESS, paths["a"]]
    loaded = set(subprocess.check_output(command, cwd=tmp_path / "app", text=True).split())
    assert statement(paths["a"]).charges[0].rounds == 2
    assert not loaded & {
        "torch",
        "opacus",
        "sklearn",
        "dp_accounting",
        "pandas",
        "scipy",
        "matplotlib",
    }
