"""What really leaves the sites. With no records, a reply is its noise and its masks alone."""

import json

import numpy as np
import pytest
from scipy import stats

from flower_raco import RaCO, fit
from flower_raco.analysis import split_parts
from flower_raco.coordinator.rounds import Rounds, real_values
from flower_raco.core.base import exact
from flower_raco.core.privacy import masks
from flower_raco.core.site.protocol import Enrolment, Envelope
from flower_raco.job.planning import make_plan

from helpers import PARITY, DeployedGrid, edit, job, make_sites, quick_job, table

WIDE = {"columns": {"sex": {"categories": ["F", "M"]}, "region": {"categories": list(range(60))}}}
BY_REGION = {"kind": "positive_rate", "by": "region", "bound": 0.5}
UNLIKELY = 1e-6  # These tests use the operating system's randomness, as real sites do.


def train_on_nothing(folder, monkeypatch, sites, **privacy):
    """The plan, each site's replies by round, and the totals that the algorithm was given."""
    paths = make_sites(folder, {f"s{at}": table(0) for at in range(sites)})
    for path in paths.values():
        edit(path, '"secure"]', '"secure", "trusted"]')
    trained = job(
        BY_REGION, data=WIDE, strategy={"steps": 25}, federation={"sites": sites}, **privacy
    )
    grid, totals, advance = DeployedGrid(paths), [], Rounds.advance

    def spy(training, sums):
        totals.append(sums)
        advance(training, sums)

    monkeypatch.setattr(Rounds, "advance", spy)
    RaCO.from_job(trained).start(grid)
    replies = [
        [Envelope.from_content(reply.content).body for at, _, reply in grid.traffic if at == site][
            1:
        ]
        for site in range(sites)
    ]
    return make_plan(trained, sites), replies, totals


def by_part(plan, rounds):
    """Each statistic's coordinates over all rounds, in units of the noise that it needs."""
    found = {}
    for number, sums in enumerate(rounds, 1):
        for name, values in sums.items():
            found.setdefault(name, []).extend(
                values.ravel() / plan.scale(plan.release_in(number), name)
            )
    return {name: np.array(values) for name, values in found.items()}


def assert_normal(values, variance):
    edges = stats.norm.ppf(np.linspace(0, 1, 9)[1:-1])
    found = np.bincount(np.digitize(values / np.sqrt(variance), edges), minlength=8) / len(values)
    # Each edge may stand a thirty-second of a deviation from where the grid puts it.
    assert np.abs(found - 1 / 8).max() < 0.025 + 5.5 * np.sqrt(7 / 64 / len(values))
    tail = stats.chi2.cdf((values**2).sum() / variance, len(values))
    assert UNLIKELY < tail < 1 - UNLIKELY


def assert_uncorrelated(first, second):
    assert stats.pearsonr(first, second).pvalue > UNLIKELY


def test_local_noise_is_whole_and_independent_across_coordinates_rounds_and_sites(
    tmp_path, monkeypatch
):
    plan, replies, _ = train_on_nothing(tmp_path, monkeypatch, 2, trust="local")
    vectors = [
        [
            real_values(np.frombuffer(body, "<i8"), plan, plan.release_in(number), 1.0)
            for number, body in enumerate(site, 1)
        ]
        for site in replies
    ]
    parts = [
        by_part(plan, [split_parts(v, plan, plan.release_in(n)) for n, v in enumerate(site, 1)])
        for site in vectors
    ]
    assert " ".join(parts[0]) == "sizes means moments gradient histogram near_count slopes scores"
    for name, values in parts[0].items():
        assert_normal(values, 1)
        assert_uncorrelated(values, parts[1][name])
        assert_uncorrelated(values[:-1], values[1:])
    steps = np.array(vectors[0][1:-1])
    assert_uncorrelated(steps[:-1].ravel(), steps[1:].ravel())


@pytest.mark.parametrize(
    ("privacy", "variance"),
    [
        ({"trust": "local"}, 4),
        ({"trust": "secure"}, 4 / 3),
        ({"trust": "secure", "colluders": 2}, 2),
        ({"trust": "secure", "colluders": 9}, 4),
        ({"trust": "trusted"}, 1),
    ],
)
@pytest.mark.integration
def test_the_total_has_the_planned_variance(tmp_path, monkeypatch, privacy, variance):
    plan, _, totals = train_on_nothing(tmp_path, monkeypatch, 4, **privacy)
    parts = by_part(plan, totals)
    for values in [*parts.values(), np.concatenate(list(parts.values()))]:
        assert_normal(values, variance)
    step = plan.release("step")
    assert plan.sigma(step, "gradient") ** 2 == pytest.approx(
        variance * plan.scale(step, "gradient") ** 2
    )


def test_a_masked_reply_is_uniform_and_so_is_any_sum_short_of_the_total(tmp_path, monkeypatch):
    _, replies, _ = train_on_nothing(tmp_path, monkeypatch, 3)
    first, second = (np.frombuffer(b"".join(site), "<u8") for site in replies[:2])
    between_rounds = np.diff([np.frombuffer(body, "<u8") for body in replies[0][1:-1]], axis=0)
    for words in (first, first + second, between_rounds.ravel()):
        assert stats.kstest(words / 2.0**64, "uniform").pvalue > UNLIKELY
        assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > UNLIKELY


def test_large_values_pass_through_the_masks_exactly():
    keys = [masks.MaskKey(bytes([n]) * 32) for n in (1, 2, 3)]
    vectors = np.array([[3e8, -3e8, 0.25], [3e8, -3e8, -5.0], [4e8, -4e8, 1e-6]]) / exact.UNIT
    replies = [
        key.mask(words, [k.public for k in keys if k is not key], b"")
        for key, words in zip(keys, vectors.astype(np.int64), strict=True)
    ]
    np.testing.assert_array_equal(np.sum(replies, axis=0), vectors.astype(np.int64).sum(axis=0))


def test_replies_carry_nothing_but_the_planned_parts(tmp_path):
    grid = DeployedGrid(make_sites(tmp_path, {"small": table(3), "large": table(900)}))
    trained = quick_job(trust="local", federation={"sites": 2})
    RaCO.from_job(trained).start(grid)
    plan = make_plan(trained, 2)
    for site in (0, 1):
        contents = [reply.content for at, _, reply in grid.traffic if at == site]
        assert all(list(each) == ["flower-raco"] for each in contents)
        keys = [set(each["flower-raco"]) for each in contents]
        assert keys == [{"header", "body"}, *[{"body"}] * plan.rounds]
        enrolment, *rounds = map(Envelope.from_content, contents)
        terms = json.loads(enrolment.body)
        of_peers = {"pins", "needs_pins", "most_exposed"}
        assert set(terms) == {"format_version", "on_supernode", "deadline", *of_peers}
        fields = Enrolment.from_bytes(enrolment.header).model_dump()
        assert set(fields) == {"format_version", "site", "key", "nonce", "seeded"}
        planned = [8 * plan.length(plan.release_in(n + 1)) for n in range(plan.rounds)]
        assert [(reply.header, len(reply.body)) for reply in rounds] == [(b"", n) for n in planned]


@pytest.mark.parametrize("trust", ["local", "secure", "trusted"])
def test_only_a_seed_repeats_a_run_and_the_report_says_so(trust):
    np.random.seed(0)
    runs = [
        fit(quick_job(PARITY, trust=trust), table(), split=3, seed=s) for s in (1, 1, 2, None, None)
    ]
    assert [run.report["private"] for run in runs] == [False, False, False, True, True]
    assert len({run.parameters.tobytes() for run in runs}) == 4
    np.testing.assert_array_equal(runs[0].parameters, runs[1].parameters)
