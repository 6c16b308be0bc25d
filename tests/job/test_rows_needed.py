"""The number of rows that `plan` says a job needs in order to learn anything."""

import json
import math

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from flower_raco import Job, UserError, fit
from flower_raco.job.capacity import AMPLE
from flower_raco.tools.forecast import forecast

from helpers import PARITY, ROOT, job, table

ADULT = ROOT / "flower_raco" / "data" / "adult" / "job.toml"


def needed(asked, sites=1, positives=None):
    return forecast(asked, sites, None, positives).rows_needed


def test_the_rows_needed_by_hand():
    """Four columns and the constant, with 1% positives."""
    found = forecast(job(), 1, None, 0.01)
    step = next(release for release in found.releases if release.name == "step")
    noise = next(part.total_noise for part in step.parts if part.statistic == "gradient")
    by_hand = 0.5 * noise / math.sqrt(step.count) * 5 / (0.01 * 0.99)
    assert found.rows_needed == pytest.approx(by_hand, rel=0.05)
    assert needed(job(), positives=0.99) == found.rows_needed


def test_the_rows_needed_follow_the_noise_and_not_the_way_of_stepping():
    usual = needed(job(), positives=0.05)

    def times(asked, sites=1):
        return needed(asked, sites, 0.05) / usual

    assert times(job(trust="local"), sites=9) == pytest.approx(3, rel=0.1)
    assert times(job(trust="trusted"), sites=9) == 1
    assert times(job(epsilon=0.1)) > 7
    assert times(job(PARITY)) > 1.1
    assert times(job().replace(model={"kind": "additive"})) == pytest.approx(1, rel=0.1)
    assert times(job(strategy={"name": "adaptive-clipping"})) == pytest.approx(1, rel=0.25)
    assert times(job(strategy={"name": "qop"})) > 2


@pytest.mark.integration
def test_far_fewer_rows_teach_little_and_ample_ones_nearly_all():
    asked, new = job(epsilon=0.1), table(4000, seed=99)
    truth = new["y"] == "yes"

    def kept(rows):
        ours, peers = [], []
        for seed in range(6):
            some = table(rows, seed)
            run = fit(asked, some, seed=seed)
            peer = LogisticRegression().fit(run.encode(some), some["y"])
            ours.append(roc_auc_score(truth, run.risk(new)))
            peers.append(roc_auc_score(truth, peer.decision_function(run.encode(new))))
        return (np.mean(ours) - 0.5) / (np.mean(peers) - 0.5)

    rows = needed(asked, positives=truth.mean())
    assert kept(rows // 8) < 0.5 < kept(AMPLE * rows)


def test_plan_warns_of_too_few_rows_or_positives(cli):
    def plan(*options):
        found = cli("plan", ADULT, "--set", "privacy.epsilon=1", "--json", *options)
        return json.loads(found.out)

    assert plan("--rows", 1000, "--positives", 0.24)["warnings"] == []
    assert "50 rows are too few" in plan("--rows", 50)["warnings"][0]
    rare = plan("--rows", 1000, "--positives", 0.01)
    assert rare["positives"] == 0.01
    assert f"roughly {rare['rows_needed']:,} rows" in rare["warnings"][0]
    assert plan("--rows", rare["rows_needed"], "--positives", 0.01)["warnings"] == []
    assert "too few to learn from" in cli("plan", ADULT, "--rows", 20).out


def test_the_advice_suits_the_job():
    assert forecast(job(epsilon=math.inf), 1, 10, 0.01).warnings == []
    assert forecast(job(epsilon=1000), 1, 10).learning is None
    assert "people" in forecast(job(data={"person": "id"}), 1, 10**6).learning
    assert "network" in forecast(job().replace(model={"kind": "mlp"}), 1, None).learning
    (warning,) = forecast(job(classes=3, trust="local"), 5, 100, 0.02).warnings
    assert "merging rare classes" in warning
    assert '"secure"' in warning


@pytest.mark.parametrize(
    ("kind", "classes", "expected"),
    [
        ({"kind": "recall"}, 3, 200),
        ({"kind": "false_negative_rate"}, 2, 200),
        ({"kind": "false_positive_rate"}, 2, 9800),
        ({"kind": "equalized_odds", "by": "sex"}, 2, 200),
        ({"kind": "demographic_parity", "by": "sex"}, 2, None),
    ],
)
def test_a_bound_is_set_against_the_records_with_its_label(kind, classes, expected):
    asked = job(kind | {"bound": 0.2}, classes=classes)
    assert forecast(asked, 1, 10_000, 0.02).constraints[0].expected == expected


@pytest.mark.parametrize("positives", [0, 1, 5, -0.1, math.nan, 1e-320])
def test_positives_are_a_share(positives):
    with pytest.raises(UserError, match="between 0 and 1"):
        needed(job(), positives=positives)


def test_positives_must_suit_the_label():
    with pytest.raises(UserError, match="at most 1/3"):
        needed(job(classes=3), positives=0.4)
    data = {"label": "y", "range": [0, 9], "columns": {"x": {"min": 0, "max": 1}}}
    tables = {"data": data, "privacy": {"epsilon": 1, "delta": 1e-5}}
    regression = Job.checked(tables, "the job")
    assert "--positives" not in forecast(regression, 1, None).learning
    with pytest.raises(UserError, match="a regression has no positives"):
        needed(regression, positives=0.1)
