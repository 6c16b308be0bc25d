"""The audit of a plan that holds people out measures each split, and tests how it is drawn."""

import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from flower_raco.audit import audit as auditing
from flower_raco.audit.split import SplitAudit
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.site import summation
from flower_raco.core.site.summation import Summation, split_of
from flower_raco.job import planning
from flower_raco.job.planning import make_plan

from helpers import PARITY, job

audit = partial(auditing.audit, rounds=40, crowd=60)


@pytest.fixture
def linear_with_split(monkeypatch):
    """A linear model's plan gets the split of a network's, since it is quicker to audit."""
    monkeypatch.setattr(planning, "needs_evaluation_split", lambda *_: True)


@pytest.fixture
def no_split_audit(monkeypatch):
    monkeypatch.setattr(SplitAudit, "fault", lambda _: None)


def network_job():
    return job(PARITY).replace(model={"kind": "mlp", "hidden": [2]}, strategy={"steps": 9})


def split_by(patch, choose):
    patch.setattr(summation, "split_of", choose)


def draws_by(patch, toss):
    """Sites set aside the people for whom `toss(generator, people, share)` is true."""

    def choose(records, plan, release, training):
        generator = np.random.default_rng(list(records.secret + training.encode()))
        return records.of_people(
            toss(generator, records.headcount, plan.set_aside) == release.set_aside
        )

    split_by(patch, choose)


def an_ignored_flag(patch):
    def choose(records, plan, release, training):
        return split_of(records, plan, release.model_copy(update={"set_aside": False}), training)

    split_by(patch, choose)


def steps_on_everyone(patch):
    split_by(
        patch, lambda all_, plan, r, id_: split_of(all_, plan, r, id_) if r.set_aside else all_
    )


def draws_for_each_round(patch):
    original = summation.Calculator.noisy_sums

    def noisy_sums(own, *given):
        own.forget()
        return original(own, *given)

    patch.setattr(summation.Calculator, "noisy_sums", noisy_sums)
    split_by(patch, lambda *given: split_of(*given[:3], secrets.token_hex(16)))


def a_secret_that_is_not_stored(patch):
    load = Records.load
    patch.setattr(Records, "load", lambda path: replace(load(path), secret=secrets.token_bytes(32)))


def one_secret_for_all_snapshots(patch):
    load = Records.load
    patch.setattr(Records, "load", lambda path: replace(load(path), secret=bytes(32)))


def the_same_split_in_every_run(patch):
    split_by(patch, lambda *given: split_of(*given[:3], ""))


def draws_for_each_row(patch):
    split_by(patch, lambda all_, *rest: split_of(replace(all_, people=np.arange(len(all_))), *rest))


def a_split_of_fixed_size(patch):
    draws_by(patch, lambda draw, people, share: draw.permutation(people) < share * people)


def a_draw_for_each_pair(patch):
    draws_by(patch, lambda draw, people, share: (draw.random(people) < share).repeat(2)[:people])


def another_share(patch):
    draws_by(patch, lambda draw, people, _: draw.random(people) < 0.5)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (an_ignored_flag, "in both splits"),
        (steps_on_everyone, "in both splits"),
        (draws_for_each_round, "between rounds"),
        (a_secret_that_is_not_stored, "restarted"),
        (one_secret_for_all_snapshots, "two runs"),
        (the_same_split_in_every_run, "two runs"),
        (draws_for_each_row, "one person's rows"),
        (a_split_of_fixed_size, "hardly varied"),
        (a_draw_for_each_pair, "not held out independently"),
        (another_share, "and not 30%"),
    ],
)
def test_the_split_audit_names_a_planted_fault(monkeypatch, fault, found):
    fault(monkeypatch)
    assert found in SplitAudit(0.3).fault()


@pytest.mark.usefixtures("linear_with_split")
def test_each_split_of_an_honest_job_shows_most_of_the_epsilon():
    found = audit(job(PARITY, data={"person": "id"}, federation={"held_out": True}), 2)
    assert not found.is_exceeded
    assert all(each.sample_rate == 1 for each in found.releases)
    for is_aside in (False, True):
        side = [each for each in found.releases if each.planned.set_aside == is_aside]
        assert 0.6 < auditing.measured_epsilon(side, 1e-5) <= found.audited_epsilon


@pytest.mark.usefixtures("linear_with_split", "no_split_audit")
def test_too_little_noise_on_those_set_aside_is_caught(monkeypatch):
    original = Summation.noisy_sums

    def noisy_sums(summation, release, broadcast, share, randomness):
        if release.set_aside:
            randomness.normal = lambda *given: Randomness.normal(randomness, *given) / 2
        return original(summation, release, broadcast, share, randomness)

    monkeypatch.setattr(Summation, "noisy_sums", noisy_sums)
    found = audit(job(PARITY), 1)
    assert found.fault_of_sides is None
    assert found.audited_epsilon > 1.3


@pytest.mark.usefixtures("no_split_audit")
@pytest.mark.integration
def test_a_person_who_changes_both_splits_pays_for_both(cli, monkeypatch):
    """The fault is in a network's plan alone, so `SplitAudit` cannot see it."""

    def choose(records, plan, release, training):
        is_faulty = plan.network and release.set_aside
        return records if is_faulty else split_of(records, plan, release, training)

    split_by(monkeypatch, choose)
    found = audit(network_job(), 1)
    assert "changed the sums 'set_aside'" in found.fault_of_sides
    assert found.audited_epsilon > 1.1
    Path("job.toml").write_text(network_job().to_toml())
    monkeypatch.setattr(auditing, "audit", lambda *_, **__: found)
    shown = cli("audit", "job.toml")
    assert (shown.status, "FAILED to set people aside" in shown.out) == (1, True)


@pytest.mark.usefixtures("linear_with_split", "no_split_audit")
def test_a_leak_in_only_the_sampled_releases_is_found(monkeypatch):
    def choose(records, plan, release, training):
        return records if release.sample_rate < 1 else split_of(records, plan, release, training)

    draws_for_each_round(monkeypatch)  # So that each release picks its people anew.
    split_by(monkeypatch, choose)
    asked = job(PARITY, strategy={"sample_rate": 0.5})
    fault, _ = auditing.split_fault(make_plan(asked, 1), asked.model.build(asked.data), 0.25)
    assert "the other split changed" in fault


def test_lifted_moments_that_clip_no_row_are_found(monkeypatch):
    monkeypatch.setattr(CompactRows, "lengths", lambda rows: 0 * rows.numbers[:, 0])
    assert audit(job(data={"classes": [], "range": [0, 9]}), 1).is_exceeded
