"""The audit finds most of an honest job's epsilon, and more than all of a faulty one's."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from flower_raco.audit import audit as auditing
from flower_raco.client import statistics
from flower_raco.client.statistics import Batch
from flower_raco.gradients import clipping
from flower_raco.privacy import noise
from flower_raco.privacy.masks import MaskKey
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.randomness import Randomness

from helpers import PARITY, job
from networks import NETWORKS, schema_for

audit = partial(auditing.audit, rounds=80)
SAMPLED = {"sample_rate": 0.2, "steps": 20}
QOP = {"name": "qop"}


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """Each use of the operating system's randomness gets the next of a fixed series of keys."""
    keys, seeded = iter(range(10**9)), Randomness.for_use

    def for_use(seed, *use):
        return seeded(next(keys), "unseeded") if seed is None else seeded(seed, *use)

    monkeypatch.setattr(Randomness, "for_use", for_use)
    monkeypatch.setattr(auditing, "_CROWD", 200)


def network(name):
    spec, _, make = NETWORKS[name]
    return job().replace(
        data=schema_for(spec), model=make, strategy={"steps": 9, "sample_rate": 1.0}
    )


@pytest.mark.parametrize(
    ("asked", "sites"),
    [
        (job(PARITY), 3),
        (job(PARITY, trust="local", federation={"held_out": True}), 2),
        (job(PARITY, trust="trusted", data={"person": "id"}), 2),
        (job(strategy=SAMPLED | {"name": "adaptive-clipping"}, data={"person": "id"}), 1),
        (job(PARITY, strategy=SAMPLED | {"variant": "published"}, colluders=0), 2),
        (job(strategy=QOP, data={"person": "id"}), 4),
        (job(strategy=QOP, trust="trusted"), 2),
        (network("dropout"), 1),
        (network("tied"), 1),
        (network("branching"), 1),
    ],
)
def test_an_honest_job_passes_and_the_audit_has_teeth(asked, sites):
    assert 0.7 <= audit(asked, sites).audited_epsilon <= 1


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given: change(original, *given))


def half_the_noise(patch):
    wrap(patch, Randomness, "normal", lambda normal, *given: normal(*given) / 2)


def one_draw_for_all_cells(patch):
    def add_noise(original, vector, plan, release, *rest):
        drawn = original(np.zeros_like(vector), plan, release, *rest)
        if (cells := noise.split(drawn, plan, release).get("histogram")) is not None:
            cells[:] = cells[0]
        return vector + drawn

    wrap(patch, noise, "add_noise", add_noise)


def no_clipping(patch):
    patch.setattr(
        clipping, "clipped_sum", lambda gradients, weights, clip, _: gradients.sum(weights / clip)
    )


def an_exact_count(patch):
    def noisy_sums(original, batch, *given):
        return np.append(original(batch, *given)[:-1], len(batch.labels))

    wrap(patch, Batch, "noisy_sums", noisy_sums)


def a_higher_sample_rate(patch):
    def sums(original, batch, release, *rest):
        return original(
            batch,
            release.model_copy(update={"sample_rate": min(1.5 * release.sample_rate, 1)}),
            *rest,
        )

    wrap(patch, Batch, "sums", sums)


def shares_for_more_sites(patch):
    patch.setattr(Plan, "site_share", property(lambda plan: 1 / (plan.sites + 1)))


def the_same_noise_in_two_rounds(patch):
    keyed = Randomness.for_use
    patch.setattr(
        Randomness, "for_use", lambda seed, *use: keyed(seed or 0, *use[:-1], use[-1] // 2)
    )


def the_same_noise_at_two_sites(patch):
    keyed = Randomness.for_use
    patch.setattr(Randomness, "for_use", lambda seed, *use: keyed(seed or 0, use[-1]))


def noise_only_without_records(patch):
    wrap(
        patch,
        Batch,
        "noisy_sums",
        lambda original, batch, *given: (
            batch.sums(*given) if len(batch.labels) else original(batch, *given)
        ),
    )


def the_same_sample_in_every_round(patch):
    wrap(
        patch,
        Batch,
        "_sample",
        lambda original, batch, release, _: original(batch, release, Randomness(bytes(32))),
    )


def no_masks(patch):
    patch.setattr(MaskKey, "mask", lambda key, words, *_: words)


def rows_weigh_as_people(patch):
    patch.setattr(statistics.Records, "weights", property(lambda records: np.ones(len(records))))


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        (half_the_noise, {}),
        (half_the_noise, {"trust": "trusted", "strategy": QOP}),
        (one_draw_for_all_cells, {}),
        (no_clipping, {}),
        (an_exact_count, {}),
        (an_exact_count, {"strategy": QOP}),
        (a_higher_sample_rate, {"strategy": SAMPLED}),
        (shares_for_more_sites, {}),
        (shares_for_more_sites, {"strategy": QOP}),
        (the_same_noise_in_two_rounds, {}),
        (the_same_noise_at_two_sites, {}),
        (the_same_noise_at_two_sites, {"trust": "local"}),
        (noise_only_without_records, {}),
        (noise_only_without_records, {"strategy": QOP, "trust": "local"}),
        (the_same_sample_in_every_round, {"strategy": SAMPLED}),
        (no_masks, {}),
        (rows_weigh_as_people, {"data": {"person": "id"}}),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, fault, settings):
    fault(monkeypatch)
    constraints = [] if settings.get("strategy") == QOP else [PARITY]
    assert audit(job(*constraints, **settings), 3, rounds=40).is_exceeded


def test_the_command_exits_with_1_where_the_claim_is_exceeded(cli, monkeypatch):
    Path("job.toml").write_text(job(PARITY).to_toml())
    monkeypatch.setattr(auditing, "audit", audit)
    honest = cli("audit", "job.toml", "--json", "--sites", 1)
    assert (honest.status, list(json.loads(honest.out))) == (
        0,
        ["claimed_epsilon", "audited_epsilon", "runs"],
    )
    assert cli("audit", "job.toml", "--set", "privacy.epsilon=inf").status == 2
    half_the_noise(monkeypatch)
    faulty = cli("audit", "job.toml", "--sites", 1)
    assert (faulty.status, "EXCEEDS" in faulty.out, "Gaussian trade-off" in faulty.out) == (
        1,
        True,
        True,
    )
