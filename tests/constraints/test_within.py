"""`within`: a bound that must hold inside each site, or inside each category of a column."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics
from sklearn.metrics import precision_score

from flower_raco import Job, RaCOClassifier, Run, UserError, adapt, fit, rate
from flower_raco.assessment.advice import advise
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.spec.strata import Strata
from flower_raco.run.warm_start import WarmStart
from flower_raco.tools.forecast import forecast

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


@pytest.fixture(scope="module")
def free():
    return fit(job(strategy={"steps": 4}), SITES, seed=0)


def under(run, *constraints):
    """The same model, to be judged on other constraints."""
    return Run(job(*constraints), run.parameters, run.report, run.history)


@pytest.mark.parametrize("within", [["@site"], ["@site", "region"]])
def test_the_metric_is_the_worst_of_fairlearns_in_any_segment(free, within):
    run = under(free, *(keys | {"within": within} for keys, _, _ in CASES))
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


def lender(rows, seed, gap):
    """A site at which men's scores exceed women's by `gap`."""
    rng, own = np.random.default_rng(seed), table(rows, seed)
    score = rng.normal(size=rows) + gap * np.where(own["sex"] == "M", 0.5, -0.5)
    return own.assign(score=score, y=np.where(2 * score + rng.logistic(size=rows) > 0, "yes", "no"))


@pytest.fixture(scope="module")
def lenders():
    return [lender(12_000, 0, gap=0.0), lender(4_000, 1, gap=0.6)]


@pytest.fixture(scope="module")
def bounded(lenders):
    return fit(job(AT_EACH_SITE | {"bound": 0.15}), lenders, seed=0)


def test_training_closes_a_gap_at_a_small_site_that_the_pooled_bound_misses(lenders, bounded):
    pooled = fit(job(PARITY | {"bound": 0.15}), lenders, seed=0)
    assert pooled.report["constraints"][0]["verdict"] == "met"
    assert GAP(scored(pooled, lenders[1])) > 0.18
    assert max(GAP(scored(bounded, own)) for own in lenders) <= 0.15
    assert bounded.report["accuracy"]["estimate"] > pooled.report["accuracy"]["estimate"] - 0.02
    page = bounded.files()["report.html"]
    assert "between groups by sex. This must hold separately within each site." in page


@pytest.mark.parametrize("count", [1, 3])
def test_tables_that_are_not_one_for_each_site_are_judged_each_alone(bounded, count):
    (found,) = bounded.evaluate(SITES[:count])["constraints"]
    gaps = [GAP(scored(bounded, own)) for own in SITES[:count]]
    assert found["estimate"] == pytest.approx(max(gaps))
    assert found["worst"].endswith(f"within site of table {np.argmax(gaps) + 1}")
    assert found["scope"].endswith("each table given is taken to hold the rows of a single site")


def test_one_table_cannot_decide_a_bound_between_sites(free):
    between = {"kind": "accuracy_parity", "by": "@site", "bound": 0.5}
    run = under(free, between, AT_EACH_SITE, PARITY)
    between, inside, pooled = run.evaluate(SITES[0])["constraints"]
    assert (between["verdict"], between["estimate"]) == ("undecided", None)
    assert between["advice"].endswith("one table for each site, in the order 1, 2, 3.")
    assert inside["estimate"] == pooled["estimate"] == pytest.approx(GAP(scored(run, SITES[0])))


@pytest.mark.parametrize("undeclared", ["group", "exclude"])
def test_rows_with_a_blank_segment_are_one_more_segment_unless_excluded(free, undeclared):
    rows = table(6000)
    is_blank = (rows["sex"] == "M") == (rows["score"] > 0.3)  # The men there are high scorers.
    rows = rows.assign(region=rows["region"].mask(is_blank & (rows.index % 2 == 0)))
    rows.loc[:1, "sex"] = None
    run = under(free, PARITY | {"within": "region", "undeclared": undeclared})
    (found,) = run.evaluate(rows)["constraints"]
    segments = scored(run, rows[2:]).groupby("region", dropna=undeclared == "exclude")
    assert found["estimate"] == pytest.approx(max(GAP(own) for _, own in segments))
    assert ("an empty or undeclared region" in found["worst"]) == (undeclared == "group")
    left_out = rows["sex"].isna() | (rows["region"].isna() & (undeclared == "exclude"))
    assert found["left_out"]["estimate"] == pytest.approx(left_out.mean())
    assert "within each region" in found["scope"]


@pytest.mark.integration
def test_a_site_adapts_under_its_own_bound_and_keeps_its_rates_in_each_segment():
    custom = (abs(WOMEN - MEN) <= 0.04).for_each("@site")
    between = {"kind": "demographic_parity", "by": "@site", "within": "region", "bound": 0.01}
    shared = fit(quick_job(AT_EACH_SITE, custom, between, epsilon=np.inf), SITES, seed=0)
    own = adapt(shared, SITES[2])
    gap = GAP(scored(own, SITES[2]))
    assert [each["estimate"] for each in own.report["constraints"]] == pytest.approx([gap, gap])
    before, after = (
        scored(run, SITES[2]).groupby("region")["flagged"].mean() for run in (shared, own)
    )
    assert (after - before).abs().max() <= 0.005 + 1e-9


def test_a_warm_start_notices_that_a_named_bound_is_now_within_the_site(bounded):
    named = PARITY | {"name": "parity"}
    earlier = WarmStart.of(under(bounded, named))
    assert not earlier.warm_start(job(named)).has_other_bounds
    assert earlier.warm_start(job(named | {"within": "@site"})).has_other_bounds


def test_a_miss_is_put_down_to_sites_that_need_opposite_corrections():
    (constraint,) = job(AT_EACH_SITE).inequalities(["a", "b"])
    mass = np.zeros((*constraint.partition.shape, 2))
    mass[0, :2], mass[1, :2] = [[[9e3, 1e3]], [[7e3, 3e3]]], [[[7e3, 3e3]], [[9e3, 1e3]]]
    counts = NoisyHistogram(mass.reshape(-1, 2), 1.0, 1.0)
    advice = advise(estimate_all([constraint], counts)[0], counts, 1.0, [])
    assert "is 0.200" in advice
    assert "within each site, and what helps in one may harm in another" in advice


def test_the_plan_warns_if_the_rows_cannot_fill_every_sites_groups():
    loose = {"bound": 0.1}
    assert not forecast(job(PARITY | loose), 20, rows=20_000).warnings
    (warning,) = forecast(job(AT_EACH_SITE | loose), 20, rows=20_000).warnings
    assert "likely to be undecided. Its 40 groups need" in warning


@pytest.mark.parametrize("within", ["@site", "region"])
def test_the_classifier_takes_a_segment_among_its_sensitive_features(within):
    rows = SITES[0]
    groups = {"sex": ["F", "M"], "region": ["north", "south", "west"]}
    model = RaCOClassifier(
        constraints=PARITY | {"within": within},
        bounds=(-4, 4),
        classes=["no", "yes"],
        groups=groups,
        strategy={"steps": 2},
    )
    sensitive = rows["sex"].to_numpy() if within == "@site" else rows[[*groups]]
    (found,) = model.fit(rows[["score"]], rows["y"], sensitive).run_.report["constraints"]
    segment = "site 1" if within == "@site" else "region west"
    assert f"sex F within {segment}" in [each["group"] for each in found["rates"]]
