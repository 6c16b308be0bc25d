"""`within`: a bound that must hold inside each site, or inside each category of a column."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics
from sklearn.metrics import precision_score

from flower_raco import Job, UserError, fit, rate
from flower_raco.core.spec.strata import Strata

from helpers import PARITY, job, quick_job, table

pytestmark = pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
SITES = [table(rows, seed) for seed, rows in enumerate((1500, 900, 600))]
AT_EACH_SITE = PARITY | {"within": "@site"}
WOMEN, MEN = (rate("yes", among={"sex": sex}) for sex in "FM")


def by_sex(metric):
    return lambda rows: metric(rows["y"], rows["flagged"], sensitive_features=rows["sex"])


def scored(run, rows):
    return rows.assign(y=rows["y"] == "yes", flagged=run.predict(rows)["prediction"] == "yes")


GAP = by_sex(metrics.demographic_parity_difference)
CASES = [
    (PARITY, GAP, max),
    (PARITY | {"compare": "rest"}, GAP, max),
    (PARITY | {"kind": "equalized_odds"}, by_sex(metrics.equalized_odds_difference), max),
    (PARITY | {"kind": "parity_ratio"}, by_sex(metrics.demographic_parity_ratio), min),
    ({"kind": "precision", "bound": 0.5}, lambda r: precision_score(r["y"], r["flagged"]), min),
    ((abs(WOMEN - MEN) <= 0.05).model_dump(), GAP, max),
]


@pytest.mark.parametrize("within", [["@site"], ["region"], ["@site", "region"]])
def test_the_metric_is_the_worst_of_fairlearns_in_any_segment(within):
    constraints = [keys | {"within": within} for keys, _, _ in CASES]
    run = fit(quick_job(*constraints, epsilon=np.inf), SITES, seed=0)
    rows = pd.concat(scored(run, own).assign(**{"@site": n}) for n, own in enumerate(SITES))
    for found, (_, metric, worst) in zip(run.evaluate(SITES)["constraints"], CASES, strict=True):
        expected = worst(metric(segment) for _, segment in rows.groupby(within))
        assert found["estimate"] == pytest.approx(expected)
        assert expected != pytest.approx(metric(rows))


@pytest.mark.parametrize(
    ("sites", "absent", "left"), [("a", "", "a"), ("abc", "b", "ac"), ("ab", "a", "b")]
)
def test_only_the_sites_that_take_part_are_bounded(sites, absent, left):
    asked = job(AT_EACH_SITE | {"undeclared": "exclude"})
    strata = Strata(asked.data, asked.crossings, tuple(sites), frozenset(absent))
    assert [each.about for each in asked.constraints[0].inequalities(strata).inequalities] == [
        f"gap in the rate of predicting yes, sex {high} above sex {low} within site {site}"
        for site in left
        for high, low in ("FM", "MF")
    ]


@pytest.mark.parametrize(
    ("within", "message"),
    [
        ("y", "`within` cannot be the label"),
        (["region", "sex"], "'sex' is in `within`, so it cannot also be in `by`"),
        ("age", "groups need a column with categories"),
        ("site", "'site' is not in .*@site"),
    ],
)
def test_a_column_that_cannot_define_segments_is_refused(within, message):
    with pytest.raises(UserError, match=message):
        job(PARITY | {"within": within})


def test_a_rate_cannot_name_the_column_that_it_is_within():
    with pytest.raises(UserError, match="'sex' is in `within`"):
        (WOMEN >= 0.8 * MEN).for_each("sex")


def test_a_job_file_keeps_the_key_and_has_it_only_if_it_is_set(tmp_path):
    asked = job(AT_EACH_SITE, (WOMEN >= 0.8 * MEN).for_each("@site", "region"))
    (tmp_path / "job.toml").write_text(asked.to_toml())
    assert [each.title for each in Job.load(tmp_path / "job.toml").constraints] == [
        "demographic parity by sex within each site",
        "P(prediction yes | sex F) -0.8 P(prediction yes | sex M) within each site and region",
    ]
    plain = job(PARITY, WOMEN >= 0.8 * MEN)
    assert "within" not in plain.to_toml() + plain.model_dump_json()
