"""People who are held out by a secret random draw: who is in which split, and what it costs."""

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian

from flower_raco import QOP, UserError, client_app
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.ledger import Budget, Ledger
from flower_raco.core.privacy.plan import Part, Plan, Release, Stage
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.encoding import encode
from flower_raco.core.records.records import Records
from flower_raco.core.site.summation import split_of
from flower_raco.job.planning import make_plan
from flower_raco.report.guarantee import guarantee_of

from helpers import DeployedGrid, Serving, approve, job, make_sites, statement, table

JOB = job(data={"person": "id"})


def sizes(name, multiplier, **more):
    return Release(name=name, parts=(Part(statistic="sizes"),), noise_multiplier=multiplier, **more)


def plan_of(*releases, **more):
    stages = [Stage(releases=(each,)) for each in releases]
    given = make_plan(JOB, 1).model_dump() | {"stages": stages, "set_aside": 0.25, "epsilon": 5.0}
    return Plan.checked(given | more, "the plan")


REST, ASIDE = sizes("rest", 4.0), sizes("aside", 5.0, set_aside=True)


@pytest.mark.parametrize(
    ("more", "mu_squared"),
    [
        ([], 1 / 16),
        ([sizes("again", 5.0, set_aside=True)], 2 / 25),
        ([sizes("other", 5.0)], 1 / 16 + 1 / 25),
        (
            [sizes("again", 5.0, set_aside=True), sizes("held", 2.0, records="held_out")],
            2 / 25 + 1 / 4,
        ),
    ],
)
def test_a_plan_costs_what_its_costlier_split_does_with_any_held_out_table(more, mu_squared):
    plan = plan_of(REST, ASIDE, *more)
    assert accounting.mu_squared(tuple(plan.releases)) == pytest.approx(mu_squared)
    assert guarantee_of(plan).mu_squared == pytest.approx(mu_squared)
    expected = get_epsilon_gaussian(mu_squared**-0.5, 1e-5)
    assert Ledger(None).quote(plan) == pytest.approx(expected)


def test_a_ledger_works_that_out_itself_and_adds_up_runs_whole(tmp_path):
    with pytest.raises(Refusal, match="claims epsilon 1, but its noise gives"):
        Ledger(None).quote(plan_of(REST, sizes("aside", 1.0, set_aside=True), epsilon=1.0))
    ledger = Ledger.create(tmp_path / "ledger", Budget(epsilon=1.0, delta=1e-5), "gaussian")
    assert ledger.quote(plan_of(REST, ASIDE)) < 1
    with pytest.raises(Refusal, match="costs epsilon"):
        ledger.quote(plan_of(REST, sizes("both", 5.0), ASIDE))


def test_a_plan_must_say_what_it_sets_aside():
    with pytest.raises(UserError, match="give set_aside if any release"):
        plan_of(REST, ASIDE, set_aside=None)
    with pytest.raises(UserError, match="give set_aside if any release"):
        plan_of(REST)
    with pytest.raises(ValueError, match="only from the training table"):
        sizes("held", 1.0, records="held_out", set_aside=True)


@pytest.fixture
def snapshot(tmp_path):
    """A snapshot of 2,000 people with three rows each. A row's target says whose it is."""
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(2000), 3))
    records = encode(table(6000).assign(id=ids), JOB.data)
    marked = Records(records.inputs, records.labels, records.codes, records.people, 1.0 * ids)
    marked.save(tmp_path / "training")
    return tmp_path / "training"


def people(path, release, training="a"):
    side = split_of(Records.load(path), plan_of(REST, ASIDE), release, training)
    assert (np.bincount(side.people) == 3).all()
    return set(side.targets)


def test_each_person_is_wholly_in_one_split_however_often_the_snapshot_is_loaded(snapshot):
    aside, rest = people(snapshot, ASIDE), people(snapshot, REST)
    assert (aside & rest, len(aside | rest)) == (set(), 2000)
    assert people(snapshot, ASIDE) == aside
    assert 380 < len(aside) < 620


def test_the_split_follows_from_no_public_value_and_is_new_in_each_run(snapshot):
    aside = people(snapshot, ASIDE)
    assert len(aside & people(snapshot, ASIDE, training="b")) < 0.4 * len(aside)
    Records.load(snapshot).save(snapshot.with_name("again"))
    assert len(aside & people(snapshot.with_name("again"), ASIDE)) < 0.4 * len(aside)
    assert len({len(people(snapshot, ASIDE, training=str(run))) for run in range(12)}) > 3


def test_records_without_a_secret_are_not_split():
    records = encode(table(10).assign(id=range(10)), JOB.data)
    with pytest.raises(ValueError, match="no secret"):
        split_of(records, plan_of(REST, ASIDE), ASIDE, "a")


def test_a_slow_enrolment_does_not_replace_the_split_of_its_retry(snapshot):
    aside = people(snapshot, ASIDE)
    Records.load(snapshot).save(snapshot)
    assert people(snapshot, ASIDE) == aside


def test_a_run_that_began_serving_does_not_go_on_with_a_supernodes_split(tmp_path):
    asked = job(data={"classes": [], "range": [0, 100]}, federation={"sites": ["a"]})
    paths = make_sites(tmp_path, {"a": table(200).assign(y=5.0)})
    paths["a"].with_name("serving.key").unlink()
    approve(paths, asked)
    serving, supernode = Serving(), client_app()

    def serves_only_the_first_round(message, context):
        if message.metadata.message_type.startswith("query"):
            supernode(message, context)
        elif statement(paths["a"]).charges:
            return supernode(message, context)
        return serving(message, context)

    with pytest.raises(UserError, match="roster"):
        QOP.from_job(asked).start(DeployedGrid(paths, app=serves_only_the_first_round))
    assert [charge.rounds for charge in statement(paths["a"]).charges] == [1]


def test_a_snapshot_that_changes_during_a_round_gives_no_reply(tmp_path, monkeypatch):
    asked = job(data={"classes": [], "range": [0, 100]}, federation={"sites": ["a"]})
    paths, load = make_sites(tmp_path, {"a": table(200).assign(y=5.0)}), Records.load

    def load_another(path):
        load(path).save(path, replaces=True)
        return load(path)

    monkeypatch.setattr(Records, "load", load_another)
    with pytest.raises(UserError, match="no longer has the records"):
        QOP.from_job(asked).start(DeployedGrid(paths))
    assert [charge.rounds for charge in statement(paths["a"]).charges] == [0]
