"""A new approval of a plan replaces the earlier ones, whenever it comes and however it ends."""

import itertools
import os
import shutil
from datetime import timedelta

import pytest

from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.encoding import encode
from flower_raco.core.site import approvals as approvals_module
from flower_raco.core.site.approvals import Approvals
from flower_raco.tools.site_approvals import replaced_by

from by_hand import Coordinator
from helpers import InProcessWorker, Serving, approve, make_sites, quick_job, statement, table

OLD_ROWS, NEW_ROWS = 1000, 200
USED_UP = Code.NOT_APPROVED.name


class Site:
    """One serving site, whose operator removes most rows before approving again."""

    def __init__(self, folder):
        self.paths = make_sites(folder, {"a": table(OLD_ROWS)}, epsilon=9)
        self.approvals = Approvals(self.paths["a"].with_name("approvals"))
        self.app, self._numbers = Serving(), itertools.count()

    def approve(self, rows, runs=1):
        table(rows).to_csv(self.paths["a"].with_name("data.csv"), index=False)
        approve(self.paths, quick_job(), runs)
        return self.approvals.all()[-1]

    def add_duplicate(self, approval, rows):
        """Store a later approval of the same plan by hand, and leave the earlier one as it is."""
        folder = shutil.copytree(approval.folder, approval.folder.with_name("00000000"))
        later = approval.grant.approved_at + timedelta(seconds=1)
        grant = approval.grant.model_copy(update={"approved_at": later})
        (folder / "approval.json").write_text(grant.model_dump_json())
        (folder / "training").unlink()
        encode(table(rows), grant.plan.data).save(folder / "training")
        return folder.name

    def coordinator(self):
        return Coordinator(self.paths, training=f"{next(self._numbers):032}", app=self.app)

    def rows_of_runs(self):
        """Begin trainings until the site declines, and give the rows that each one counted."""
        found, server = [], self.coordinator()
        while server.invite() != USED_UP:
            found.append(rows_counted_by(server.enrol()))
            server = self.coordinator()
        return found

    @property
    def snapshots(self):
        """The folders that hold records, also half-written ones."""
        return {file.parent.name for file in self.approvals.folder.glob("*/*training*")}


def rows_counted_by(server):
    count = server.values(server.ask())[2:5].sum()
    return min((OLD_ROWS, NEW_ROWS), key=lambda rows: abs(rows - count))


def finish(server):
    assert all(server.ask(number=number).body for number in range(2, server.plan.rounds + 1))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_an_unused_approval_goes_with_its_snapshot(site):
    site.approve(OLD_ROWS)
    new = site.approve(NEW_ROWS)
    assert list(site.approvals.folder.iterdir()) == [new.folder]
    assert site.rows_of_runs() == [NEW_ROWS]


def test_a_partly_used_approval_loses_its_other_runs_and_still_repeats_its_last_reply(site):
    site.approve(OLD_ROWS, runs=3)
    server = site.coordinator().enrol()
    server.ask()
    finish(server)
    last = server.ask(number=server.plan.rounds)
    new = site.approve(NEW_ROWS)
    assert [each.runs_left for each in site.approvals.all()] == [0, 1]
    assert site.snapshots == {new.name}
    assert server.enrol().ask(number=server.plan.rounds) == last
    assert site.rows_of_runs() == [NEW_ROWS]


def test_trainings_that_have_begun_keep_the_snapshot_until_the_last_finishes(site):
    old = site.approve(OLD_ROWS, runs=3)
    first, second = site.coordinator().enrol(), site.coordinator().enrol()
    assert [rows_counted_by(first), rows_counted_by(second)] == [OLD_ROWS, OLD_ROWS]
    new = site.approve(NEW_ROWS, runs=2)
    assert rows_counted_by(site.coordinator().enrol()) == NEW_ROWS
    finish(first)
    assert site.snapshots == {old.name, new.name}
    finish(second)
    assert site.snapshots == {new.name}
    assert not site.app.services[site.paths["a"]].worker.loaded
    assert site.rows_of_runs() == [NEW_ROWS]


def test_a_training_that_has_only_enrolled_gets_the_new_rows_and_the_only_run(site):
    site.approve(OLD_ROWS)
    first, second = site.coordinator().enrol(), site.coordinator().enrol()
    site.approve(NEW_ROWS)
    assert (rows_counted_by(first), second.ask()) == (NEW_ROWS, USED_UP)


def test_withdrawing_the_new_approval_does_not_bring_the_old_one_back(site):
    site.approve(OLD_ROWS, runs=2)
    begun = site.coordinator().enrol()
    begun.ask()
    site.approvals.withdraw(site.approve(NEW_ROWS).name)
    assert site.rows_of_runs() == []
    finish(begun)
    assert not site.snapshots


def test_of_stored_duplicates_only_the_newest_begins_a_run(site):
    site.add_duplicate(site.approve(OLD_ROWS), NEW_ROWS)
    assert site.rows_of_runs() == [NEW_ROWS]


def test_withdrawing_the_newest_of_stored_duplicates_leaves_none(site):
    site.approvals.withdraw(site.add_duplicate(site.approve(OLD_ROWS), NEW_ROWS))
    assert (site.rows_of_runs(), site.snapshots) == ([], set())


def test_the_last_approval_wins_although_the_clock_was_set_back(site):
    old = site.approve(OLD_ROWS).grant
    earlier = old.model_copy(update={"approved_at": old.approved_at - timedelta(days=1)})
    site.approvals.add(earlier, {"training": encode(table(NEW_ROWS), old.plan.data)})
    assert site.rows_of_runs() == [NEW_ROWS]


def test_the_operator_can_be_told_what_is_replaced_and_other_plans_stay(site):
    approve(site.paths, quick_job(epsilon=1.2))
    (other,) = site.approvals.all()
    old = site.approve(OLD_ROWS, runs=2)
    assert replaced_by(site.approvals, old.grant.plan) == [old]
    new = site.approve(NEW_ROWS)
    assert [(each, each.runs_left) for each in site.approvals.all()] == [(other, 1), (new, 1)]
    site.rows_of_runs()
    assert replaced_by(site.approvals, old.grant.plan) == []


def test_a_damaged_approval_blocks_neither_a_replacement_nor_its_own_withdrawal(site):
    old = site.approve(OLD_ROWS)
    (damaged := site.approvals.folder / "damaged").mkdir()
    (damaged / "approval.json").write_text("{")
    approve(site.paths, quick_job())
    assert not old.folder.exists()
    site.approvals.withdraw("damaged")
    assert len(site.approvals.all()) == 1


def test_an_approval_that_comes_while_a_worker_starts_is_the_one_used(site, monkeypatch):
    site.approve(OLD_ROWS)
    server, start = site.coordinator().enrol(), InProcessWorker.start
    site.app.services.clear()

    def start_and_approve(*given):
        monkeypatch.undo()
        start(*given)
        site.approve(NEW_ROWS)

    monkeypatch.setattr(InProcessWorker, "start", start_and_approve)
    assert (rows_counted_by(server), site.rows_of_runs()) == (NEW_ROWS, [])


@pytest.mark.parametrize("is_noted_first", [False, True])
def test_an_approval_that_comes_while_a_run_is_counted_is_the_one_used(
    site, monkeypatch, is_noted_first
):
    site.approve(OLD_ROWS)
    server, write, added = site.coordinator().enrol(), approvals_module.write_atomically, []

    def write_and_approve(*given, **options):
        monkeypatch.undo()
        if is_noted_first:
            write(*given, **options)
        added.append(site.approve(NEW_ROWS))
        if not is_noted_first:
            write(*given, **options)

    monkeypatch.setattr(approvals_module, "write_atomically", write_and_approve)
    assert (rows_counted_by(server), site.rows_of_runs()) == (NEW_ROWS, [])
    assert site.snapshots == {added[0].name}
    assert len(statement(site.paths["a"]).charges) == 1


@pytest.mark.parametrize("step", ["all", "for_training"])
def test_an_approval_that_comes_during_a_search_causes_no_refusal(site, monkeypatch, step):
    plan, search = site.approve(OLD_ROWS).grant.plan, getattr(Approvals, step)

    def search_and_approve(*given):
        monkeypatch.undo()
        found = search(*given)
        site.approve(NEW_ROWS)
        return found

    monkeypatch.setattr(Approvals, step, search_and_approve)
    assert site.approvals.holds("0" * 32, plan)


def test_approving_again_leaves_the_use_file_to_the_serving_process(site):
    old = site.approve(OLD_ROWS, runs=2)
    site.coordinator().enrol().ask()
    before = (old.folder / "use.json").stat()
    site.approve(NEW_ROWS)
    after = (old.folder / "use.json").stat()
    assert old.runs_left == 0
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_kill_at_any_point_leaves_the_old_runs_or_the_new(site, tmp_path, monkeypatch):
    old = site.approve(OLD_ROWS, runs=2)
    grant = old.grant.model_copy(update={"runs": 1})
    snapshots, states = {"training": encode(table(NEW_ROWS), grant.plan.data)}, []

    def copying_first(change):
        def changed(*given, **options):
            states.append(tmp_path / f"killed {len(states)}")
            shutil.copytree(site.approvals.folder, states[-1])
            return change(*given, **options)

        return changed

    with monkeypatch.context() as watched:  # A copy is what a kill just then would leave.
        for name in ("replace", "unlink", "rmdir"):
            watched.setattr(os, name, copying_first(getattr(os, name)))
        new = site.approvals.add(grant, snapshots)

    def runs_in(approvals):
        names = []
        for training in "012":
            try:
                approval = approvals.for_training(training, grant.plan)
            except Refusal:
                break
            assert approvals.holds(training, grant.plan)
            approval.begin(training)
            names.append(approval.name)
        return tuple(names)

    outcomes = set()
    for state in states:
        again = Approvals(shutil.copytree(state, state.with_suffix(".again")))
        outcomes.add(runs_in(Approvals(state)))
        last = again.add(grant, snapshots)
        assert {file.parent for file in again.folder.glob("*/*training*")} == {last.folder}
    assert outcomes == {(old.name, old.name), (new.name,)}
