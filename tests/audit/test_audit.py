"""The audit finds most of an honest job's epsilon, and more than all of a faulty one's."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from flower_raco.analysis import split_parts
from flower_raco.audit import audit as auditing
from flower_raco.audit import bounds, observer
from flower_raco.coordinator import rounds
from flower_raco.core.base import exact
from flower_raco.core.gradients import clipping
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.gradients.linear import LinearBatch
from flower_raco.core.privacy import mechanisms, noise
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.mechanisms import Gaussian
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.site.summation import Summation
from flower_raco.core.spec.columns import ListColumn
from flower_raco.core.spec.weight import Weight
from flower_raco.core.statistics.counts import Scores
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.queries.asking import QueryCoordinator

from helpers import COLUMNS, PARITY, job
from networks import NETWORKS, schema_for

pytestmark = pytest.mark.integration

audit = partial(auditing.audit, rounds=80, crowd=200)
SAMPLED = {"sample_rate": 0.2, "steps": 20}
QOP = {"name": "qop"}
WEIGHTED = {"weight": {"column": "w", "max": 10}}


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """Each use of the operating system's randomness gets the next of a fixed series of keys."""
    keys, seeded = iter(range(10**9)), Randomness.for_use

    def for_use(seed, *use):
        return seeded(next(keys), "unseeded") if seed is None else seeded(seed, *use)

    monkeypatch.setattr(Randomness, "for_use", for_use)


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
        (job(strategy=QOP, data={"classes": [], "range": [0, 9]}), 1),
        (job(PARITY, data=WEIGHTED | {"person": "id"}, federation={"by_site": True}), 2),
        (job(strategy=QOP, data=WEIGHTED | {"classes": [], "range": [0, 9]}), 1),
        (network("dropout"), 1),
        (network("tied"), 1),
        (network("first token"), 1),
        (network("no gradient"), 1),
        (network("branching"), 1),
    ],
)
def test_an_honest_job_passes_and_most_of_its_epsilon_is_found(asked, sites):
    assert 0.7 <= audit(asked, sites).audited_epsilon <= 1


@pytest.mark.parametrize(("query", "person"), [("describe", None), ("synthesize", "id")])
def test_an_honest_query_passes_and_most_of_its_epsilon_is_found(query, person):
    gathered = {"from": "region", "categories": {"north": ["north"], "elsewhere": "*"}}
    columns = COLUMNS | {"area": gathered, "band": {"from": "age", "bands": [40]}}
    asking = QueryCoordinator(query, job(PARITY, data={"columns": columns, "person": person}))
    assert 0.7 <= audit(asking.job, 3, stages=asking.stages).audited_epsilon <= 1


@pytest.mark.parametrize(("by", "person"), [("@site", None), ("sex", "id")])
def test_an_honest_description_by_group_passes_and_most_of_its_epsilon_is_found(by, person):
    asking = QueryCoordinator("describe", job(data={"person": person}), by=by)
    assert 0.7 <= audit(asking.job, 2, stages=asking.stages, rounds=30).audited_epsilon <= 1


@pytest.mark.parametrize("statistic", ["group_counts", "group_bins", "group_moments"])
def test_a_sum_by_group_with_a_third_of_its_sensitivity_is_caught(monkeypatch, statistic):
    wrap(monkeypatch, STATISTICS[statistic], "sensitivity", lambda own, *given: own(*given) / 3)
    asking = QueryCoordinator("describe", job(), by="y")
    assert audit(asking.job, 1, stages=asking.stages, rounds=30).is_exceeded


def test_a_weight_that_is_not_clamped_is_caught(monkeypatch):
    monkeypatch.setattr(Weight, "scaled", lambda weight, given: given / weight.max / 500)
    assert audit(job(data=WEIGHTED), 1, rounds=30).is_exceeded


@pytest.mark.parametrize(
    "understated", [None, "picked_sizes", "pair_residuals", "interaction_moments"]
)
def test_a_pairs_model_passes_unless_a_sensitivity_is_understated(monkeypatch, understated):
    if understated:
        wrap(monkeypatch, STATISTICS[understated], "sensitivity", lambda own, *on: own(*on) / 5)
    found = audit(job().replace(model={"kind": "pairs", "interactions": 8}), 1, rounds=30)
    assert found.is_exceeded if understated else 0.7 <= found.audited_epsilon <= 1


def test_a_list_that_ignores_its_cap_is_caught(monkeypatch):
    columns = {"x": {"any_of": list("abcdefghijklmnop"), "separator": ";", "at_most": 3}}
    asking = QueryCoordinator("describe", job(data={"columns": columns}))
    assert 0.7 <= audit(asking.job, 1, stages=asking.stages).audited_epsilon <= 1

    def uncapped(encode, column, *given):
        encode(column.model_copy(update={"at_most": 16}), *given)

    wrap(monkeypatch, ListColumn, "encode", uncapped)
    assert audit(asking.job, 1, stages=asking.stages).is_exceeded


@pytest.mark.parametrize("statistic", ["counts", "bins", "singles", "pairs"])
def test_a_querys_sum_with_half_its_sensitivity_is_caught(monkeypatch, statistic):
    wrap(monkeypatch, STATISTICS[statistic], "sensitivity", lambda own, *given: own(*given) / 2)
    asking = QueryCoordinator(
        "describe" if statistic in ("counts", "bins") else "synthesize", job()
    )
    assert audit(asking.job, 1, stages=asking.stages).is_exceeded


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given: change(original, *given))


def half_the_noise(patch):
    wrap(patch, Randomness, "normal", lambda normal, *given: normal(*given) / 2)


def one_draw_for_all_cells(patch):
    def add_noise(original, sums, plan, release, *rest):
        noised = original(sums, plan, release, *rest)
        cells = split_parts(noised, plan, release).get("histogram")
        if cells is not None and release.noise_multiplier:
            cells[:] = cells[0]
        return noised

    wrap(patch, noise, "add_noise", add_noise)


def no_clipping(patch):
    patch.setattr(
        clipping, "clipped_sum", lambda each, weights, clip, _, onto: each.sum(weights / clip, onto)
    )


def an_exact_count(patch):
    def noisy_sums(original, batch, *given):
        return np.append(original(batch, *given)[:-1], len(batch.held.labels))

    wrap(patch, Summation, "noisy_sums", noisy_sums)


def a_higher_sample_rate(patch):
    def sums(original, batch, release, *rest):
        return original(
            batch,
            release.model_copy(update={"sample_rate": min(1.5 * release.sample_rate, 1)}),
            *rest,
        )

    wrap(patch, Summation, "sums", sums)


def shares_for_more_sites(patch):
    patch.setattr(Plan, "share_among", lambda plan, sites: 1 / (sites + 1))


def the_same_noise_in_two_rounds(patch):
    keyed = Randomness.for_use

    def for_use(seed, *use):
        return keyed(seed or 0, *(each // 2 if type(each) is int else each for each in use))

    patch.setattr(Randomness, "for_use", for_use)


def the_same_noise_at_two_sites(patch):
    keyed = Randomness.for_use
    patch.setattr(Randomness, "for_use", lambda seed, *use: keyed(seed or 0, use[-1]))


def noise_only_without_records(patch):
    def noisy_sums(original, batch, release, broadcast, share, randomness):
        if len(batch.held.labels):
            randomness.normal = lambda count, *_: np.zeros(count)
        return original(batch, release, broadcast, share, randomness)

    wrap(patch, Summation, "noisy_sums", noisy_sums)


def the_same_sample_in_every_round(patch):
    def sums(original, batch, release, broadcast, _):
        return original(batch, release, broadcast, Randomness(bytes(32)))

    wrap(patch, Summation, "sums", sums)


def no_masks(patch):
    patch.setattr(MaskKey, "mask", lambda key, words, *_: words)


def sums_doubled_while_they_are_rounded(patch):
    wrap(patch, mechanisms, "divided", lambda divided, sums, step: divided(2 * sums, step))


def replies_in_doubles(patch):
    """The sum plus the noise, with all of its bits."""

    def add_noise(sums, plan, release, share, randomness):
        drawn, mechanism = randomness.normal(len(sums)), plan.noise(release)
        for span, scale in mechanism.scales:
            drawn[span] *= mechanism.widening_factor() * scale
        return (sums * exact.UNIT + drawn).view(np.int64)

    patch.setattr(noise, "add_noise", add_noise)
    for module in (rounds, observer, auditing):
        patch.setattr(module, "real_values", lambda words, *_: words.view(np.float64))


def noise_rounded_before_it_is_added(patch):
    patch.setattr(Gaussian, "granularity", lambda *_: exact.UNIT)
    patch.setattr(
        mechanisms, "add_and_round", lambda sums, drawn, _: sums + (drawn.astype(int) >> 26 << 26)
    )


def logits_that_round_by_the_number_of_rows(patch):
    def forward(original, inputs, parameters, basis):
        logits, backward = original(inputs, parameters, basis)
        return Forward(logits + 2e-15 * (logits.shape[1] > 100), backward)

    patch.setattr(exact, "coefficients", lambda rows, *_: rows)
    wrap(patch, LinearBatch, "forward", forward)


def norms_that_round_by_the_number_of_rows(patch):
    def lengths(original, columns):
        return original(columns) * (1 + 2.0**-52 * (columns.shape[1] > 100))

    wrap(patch, exact, "lengths", lengths)


def edges_that_round_by_the_number_of_rows(patch):
    def counts(original, statistic, rows):
        edges = rows.broadcast.arguments.get("score_edges")
        if edges is not None and len(rows.labels) > 100:
            rows.broadcast = rows.broadcast.replace(score_edges=edges - 1e-14)
        return original(statistic, rows)

    wrap(patch, Scores, "sum", counts)


def rows_weigh_as_people(patch):
    patch.setattr(Records, "weights", property(lambda records: np.ones(len(records))))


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
        (sums_doubled_while_they_are_rounded, {}),
        (logits_that_round_by_the_number_of_rows, {}),
        (norms_that_round_by_the_number_of_rows, {"strategy": {"clipping": "bounded"}}),
        (edges_that_round_by_the_number_of_rows, {}),
        (rows_weigh_as_people, {"data": {"person": "id"}}),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, fault, settings):
    fault(monkeypatch)
    constraints = [] if settings.get("strategy") == QOP else [PARITY]
    found = audit(job(*constraints, **settings), 3, rounds=40)
    assert found.is_exceeded
    if not constraints:  # The Wishart release must show it, and not just the evaluation.
        assert auditing.measured_epsilon(found.releases[:1], 1e-5) > found.claimed_epsilon


def shares_for_all_who_enrolled(patch):
    patch.setattr(Plan, "share_among", lambda plan, _: 1 / (plan.sites - plan.colluders))


def a_stalled_round_answered_again(patch):
    patch.setattr(Ledger, "repeat", lambda *_: None)


@pytest.mark.parametrize(
    "fault", [None, shares_for_all_who_enrolled, a_stalled_round_answered_again]
)
def test_every_total_has_its_noise_whoever_is_said_to_have_left(monkeypatch, fault):
    if fault:
        fault(monkeypatch)
    found = audit(job(PARITY, federation={"min_sites": 3}), 5, rounds=60)
    assert found.is_exceeded == bool(fault)
    assert found.audited_epsilon > 0.7


@pytest.mark.parametrize("fault", [replies_in_doubles, noise_rounded_before_it_is_added])
def test_low_bits_are_caught_though_the_noise_is_as_large_as_planned(monkeypatch, fault):
    fault(monkeypatch)
    # Only the coordinates that a record moves can give it away, so it needs many.
    codes = {f"code{number}": {"categories": list(range(5))} for number in range(6)}
    asked = job(PARITY, data={"columns": COLUMNS | codes})
    found = audit(asked, 1, rounds=60)
    assert found.is_exceeded
    assert found.releases[0].low_bits > 1
    monkeypatch.setattr(bounds, "revealed_mu", lambda *_: 0.0)
    assert not audit(asked, 1, rounds=60).is_exceeded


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
