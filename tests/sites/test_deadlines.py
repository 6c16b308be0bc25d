"""A serving site's replies leave at set times. The clock here is simulated, so nothing is timed."""

import math

import numpy as np
import pytest

from flower_raco.core.gradients.linear import MatrixBasis
from flower_raco.core.privacy.refusal import Code
from flower_raco.core.records.encoding import encode
from flower_raco.core.records.records import Records
from flower_raco.core.site import deadlines
from flower_raco.core.site.approvals import Approval, Approvals
from flower_raco.core.site.protocol import Terms
from flower_raco.core.site.summation import Summation
from flower_raco.core.site.worker import Worker
from flower_raco.job.planning import make_plan

from by_hand import Coordinator
from helpers import Serving, approve, job, make_sites, quick_job, statement, table


class Clock:
    """Time passes only while the site works on its records, sleeps or reads the clock."""

    READING = 1e-5
    TICK = 1 / 64
    """That of Windows, whose `monotonic` is so coarse before Python 3.13."""

    def __init__(self, monkeypatch):
        self.now, self.work, self.fault = 0.0, 0.0, None
        self.slept = lambda seconds: seconds
        monkeypatch.setattr(deadlines, "time", self)
        for owner, name in ((Summation, "sums"), (Records, "load"), (Approval, "finish")):
            monkeypatch.setattr(owner, name, self._slowed(getattr(owner, name)))

    def monotonic(self):
        return self.now // self.TICK * self.TICK

    def perf_counter(self):
        self.now += self.READING
        return self.now

    def sleep(self, seconds):
        self.now += self.slept(seconds)

    def time_of(self, act, work):
        start, self.work = self.now, work
        self.last = act()
        return round(self.now - start, 3)

    def _slowed(self, function):
        def slowed(*given):
            self.now += self.work
            if self.fault:
                raise self.fault
            return function(*given)

        return slowed


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def server(tmp_path):
    paths = make_sites(tmp_path, {"a": table(50)})
    approve(paths, quick_job(), seconds=10.0)
    return Coordinator(paths, app=Serving()).enrol()


@pytest.mark.parametrize("work", [0.0, 3.0, 9.75])
def test_every_round_takes_its_deadline_whatever_the_work(server, clock, work):
    times = [clock.time_of(lambda n=n: server.ask(number=n), work) for n in range(1, 7)]
    assert times == [20, 10, 10, 10, 10, 20]  # With the snapshot's loading, and its deletion.
    assert clock.time_of(lambda: server.ask(number=6), work) == 0


@pytest.mark.parametrize(
    "slept",
    [
        lambda seconds: seconds,
        lambda seconds: math.ceil(seconds / Clock.TICK) * Clock.TICK,
        lambda seconds: 1.1 * seconds,
    ],
    ids=["exact sleep", "sleep in whole ticks", "sleep that is late by a share"],
)
def test_neither_a_coarse_clock_nor_a_coarse_sleep_shows_the_work(clock, slept):
    def work():
        with deadlines.fixed_duration(0.5, on_overrun=pytest.fail):
            clock.now += clock.work

    clock.slept = slept
    assert {clock.time_of(work, seconds) for seconds in (0, 0.003, 0.005, 0.3, 0.499)} == {0.5}


def test_a_timing_run_sees_work_that_is_shorter_than_a_clock_step(server, clock, monkeypatch):
    monkeypatch.setattr(Summation, "noisy_sums", lambda *_: clock.sleep(0.002))
    found = deadlines.deadlines_for(server.plan, quick_job().model.build(server.plan.data), 1)
    assert list(found.rounds.values()) == pytest.approx([0.208] * len(found.rounds), abs=1e-3)


def test_a_snapshot_that_a_kill_left_goes_within_a_deadline(server, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Approval, "tidy", lambda _: None)
        approve(server.paths, quick_job(), seconds=10.0)
    old, new = Approvals(server.paths["a"].with_name("approvals")).all()
    clock, service = Clock(monkeypatch), server.grid.app.services[server.paths["a"]]
    assert [clock.time_of(service.delete_needless_snapshots, 0) for _ in range(2)] == [10, 0]
    assert (old.folder.exists(), new.snapshot("training").exists()) == (False, True)


def test_an_overrun_is_logged_and_doubles_the_deadline_also_after_a_restart(server, clock, caplog):
    server.ask()
    assert clock.time_of(lambda: server.ask(number=2), 10.25) == 20
    assert clock.time_of(lambda: server.ask(number=3), 0) == 20
    assert caplog.text.count("overran a deadline") == 1
    server.grid.app.services.clear()
    assert clock.time_of(lambda: server.ask(number=4), 0) == 40
    assert Terms.from_bytes(server.invite().body).deadline == 60


def test_a_round_that_fails_takes_as_long_and_is_spent(server, clock):
    clock.fault = MemoryError()
    assert clock.time_of(server.ask, 1.0) == 20
    assert clock.last == Code.FAULT.name
    assert len(statement(server.paths["a"]).charges) == 1
    clock.fault = None
    assert server.ask(clip=2.0) == Code.SPENT.name
    assert server.ask().body


def test_records_leave_memory_within_a_deadline_after_a_withdrawal(server, clock):
    server.ask()
    kept = Approvals(server.paths["a"].with_name("approvals"))
    kept.withdraw(kept.all()[0].name)
    assert [clock.time_of(server.invite, 0) for _ in range(2)] == [10, 0]


def test_a_withdrawal_keeps_the_doubled_deadline_and_fails_no_message(server, clock, monkeypatch):
    assert clock.time_of(server.ask, 15) == 40
    kept = Approvals(server.paths["a"].with_name("approvals"))
    kept.withdraw(kept.all()[0].name)
    monkeypatch.setattr(Worker, "stop", lambda _: clock.sleep(25))
    service = server.grid.app.services[server.paths["a"]]
    service.before_silence = (announced := []).append
    assert (clock.time_of(server.invite, 0), announced) == (40, [20])
    assert clock.last == Code.NOT_APPROVED.name


def test_an_overrun_that_cannot_be_recorded_still_waits(server, clock, monkeypatch):
    server.ask()
    monkeypatch.setattr(Approval, "count_overrun", lambda _: 1 / 0)
    assert clock.time_of(lambda: server.ask(number=2), 13.25) == 20


@pytest.mark.integration
def test_the_process_that_reads_messages_never_holds_a_record(tmp_path, monkeypatch):
    paths = make_sites(tmp_path, {"a": table(5000)})
    approve(paths, quick_job(), seconds=0.05)
    monkeypatch.setattr(Records, "load", None)
    server = Coordinator(paths, app=Serving(Worker)).enrol()
    service = server.grid.app.services[paths["a"]]
    assert server.values(server.ask())[2:5].sum() == pytest.approx(5000, abs=300)

    (snapshot,) = paths["a"].parent.glob("approvals/*/training")
    whole = snapshot.read_bytes()
    snapshot.write_bytes(b"damaged")
    service.worker.stop()
    assert server.ask(number=2) == Code.FAULT.name
    assert "round 2" in paths["a"].with_name("site.log").read_text()
    snapshot.write_bytes(whole)
    assert all(server.ask(number=number).body for number in range(2, 7))
    assert not service.worker.process.is_alive()


@pytest.mark.integration
def test_a_whitening_matrix_is_refused_where_no_deadline_allows_for_one(tmp_path):
    published = quick_job().replace(strategy={"variant": "published", "steps": 2})
    paths = make_sites(tmp_path, {"a": table(50)})
    approve(paths, published)
    server = Coordinator(paths, published, app=Serving()).enrol()
    assert server.ask(basis=np.eye(server.plan.data.width)) == Code.MALFORMED.name
    assert not statement(paths["a"]).charges


def test_a_timing_run_has_rows_like_real_ones_and_nothing_cached(monkeypatch):
    asked = quick_job().replace(model={"kind": "additive"})
    model, seen, whitened = asked.model.build(asked.data), [], MatrixBasis.whitened
    monkeypatch.setattr(
        MatrixBasis, "whitened", lambda *given: seen.append(given[:2]) or whitened(*given)
    )
    deadlines.deadlines_for(make_plan(asked, 1), model, 16, min_seconds=math.inf)
    assert len({id(basis) for basis, _ in seen}) == len(seen)
    real, full = encode(table(16), asked.data).inputs, [r for _, r in seen if len(r) == 16]
    for rows in full:
        assert (rows.places.shape, rows.values.shape) == (real.places.shape, real.values.shape)
    assert {len(np.unique(rows.dense(), axis=0)) for rows in full} == {1, 16}


def test_deadlines_grow_with_max_rows_and_leave_room(server, monkeypatch):
    clock, model = Clock(monkeypatch), quick_job().model.build(server.plan.data)
    monkeypatch.setattr(
        Summation, "noisy_sums", lambda b, *_: clock.sleep(1e-4 * len(b.held.labels))
    )
    for max_rows in (1_000, 10**7):
        found = deadlines.deadlines_for(server.plan, model, max_rows)
        assert found.rounds["step"] == pytest.approx(0.2 + 4 * 1e-4 * max_rows, rel=1e-3)


@pytest.mark.parametrize(("person", "rate", "least"), [(None, 1e-6, 1), ("id", 0.01, 256)])
@pytest.mark.integration
def test_a_timing_run_picks_as_many_rows_as_a_real_sample_may(monkeypatch, person, rate, least):
    asked = job(data={"person": person}, strategy={"steps": 2, "sample_rate": rate})
    plan, picked, sample = make_plan(asked, 1), [], Summation.sample

    def watched(summation, release, randomness):
        batches = list(sample(summation, release, randomness))
        if release.name == "step":
            picked.append(sum(map(len, batches)))
        return batches

    monkeypatch.setattr(Summation, "sample", watched)
    deadlines.deadlines_for(plan, asked.model.build(asked.data), 256, min_seconds=math.inf)
    assert min(picked) >= 1
    assert picked[-1] >= least
