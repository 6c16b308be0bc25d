"""`adapt` keeps the job's constraints on a site's own records, by Fairlearn's and pandas' count."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fair
from sklearn.metrics import precision_score, recall_score

from flower_raco import Run, adapt, fit, rate
from flower_raco.core.base.errors import DataWarning

from helpers import job, table

RECALL = {"kind": "recall", "bound": 0.8}
PARITY = {"kind": "demographic_parity", "by": "sex", "bound": 0.05}
PRECISION = {"kind": "precision", "bound": 0.95}


@cache
def trained(classes=2, kind="linear"):
    floor = RECALL | {"on": "records"}
    asked = job(floor, classes=classes).replace(model={"kind": kind})
    return fit(asked, table(8000, classes=classes), seed=0)


def shared(*constraints, on="records", data=None, **model):
    """One trained model, passed off as that of a job with other constraints."""
    run = trained(**model)
    constraints = [each | {"on": on} if isinstance(each, dict) else each for each in constraints]
    asked = run.job.replace(constraints=constraints, data=run.job.data.as_table() | (data or {}))
    return Run(asked, run.parameters, run.report | {"constraints": []}, run.history)


def site(rows, seed, kept=0.25):
    """A site that has lost most of its positives, and whose scores are lower."""
    own = table(rows, seed)
    own = own[(own["y"] == "no") | (np.random.default_rng([seed, 1]).random(rows) < kept)]
    return own.assign(score=own["score"] - 0.4)


def outcomes(run, rows):
    return rows["y"] == "yes", run.predict(rows)["prediction"] == "yes"


def by_sex(metric):
    return lambda truth, said, rows: metric(truth, said, sensitive_features=rows["sex"])


def recall(truth, said, rows):
    return recall_score(truth, said)


def precision(truth, said, rows):
    return precision_score(truth, said)


def women_less_men(truth, said, rows):
    return said[rows["sex"] == "F"].mean() - said[rows["sex"] == "M"].mean()


WOMEN_FIRST = (rate("yes", {"sex": "F"}) - rate("yes", {"sex": "M"}) >= 0.0).for_records()
GAP = PARITY, by_sex(fair.demographic_parity_difference)
CASES = {
    "floor": [(RECALL, recall)],
    "ceiling": [({"kind": "positive_rate", "bound": 0.03}, lambda _, said, rows: said.mean())],
    "precision": [(PRECISION, precision)],
    "ratio": [
        (PARITY | {"kind": "parity_ratio", "bound": 0.8}, by_sex(fair.demographic_parity_ratio))
    ],
    "odds": [(PARITY | {"kind": "equalized_odds"}, by_sex(fair.equalized_odds_difference))],
    "custom": [(WOMEN_FIRST, women_less_men)],
    "several": [(RECALL, recall), GAP],
}


@pytest.mark.parametrize(
    ("case", "kind"), [*((case, "linear") for case in CASES), ("several", "additive")]
)
@pytest.mark.integration
def test_every_kind_is_within_its_bound_and_reported_exactly(case, kind):
    rows, (constraints, metrics) = site(1200, 1), zip(*CASES[case], strict=True)
    own = adapt(shared(*constraints, kind=kind), rows)
    for result, metric in zip(own.report["constraints"], metrics, strict=True):
        value, bound = metric(*outcomes(own, rows), rows), result["bound"]
        assert value <= bound if result["limit"] == "at most" else value >= bound
        assert (result["verdict"], result["on"]) == ("met", "records")
        assert [result["estimate"], *result["interval"]] == pytest.approx([value] * 3)


def test_a_floor_costs_no_more_than_the_best_threshold_and_the_risks_stay_true():
    rows, new = site(3000, 2), site(20_000, 3)
    own = adapt(shared(RECALL), rows)
    (truth, said), before = outcomes(own, rows), trained().risk(rows)
    thresholded = before >= np.quantile(before[truth], 0.2, method="lower")
    assert (said == truth).mean() >= (thresholded == truth).mean() - 0.005
    assert own.report["priced"]
    assert own.risk(new).mean() == pytest.approx((new["y"] == "yes").mean(), rel=0.1)
    assert own.evaluate(new)["calibration_error"]["estimate"] < 0.015


def test_only_a_bound_that_moves_the_model_marks_it_as_penalised():
    free, rows = fit(job(), table(4000), seed=0), site(1000, 4)
    for bound, is_penalised in ((0.01, False), (0.9, True)):
        asked = job(RECALL | {"bound": bound, "on": "records"})
        run = Run(asked, free.parameters, free.report, free.history)
        assert adapt(run, rows).report["priced"] == is_penalised


def test_a_floor_on_new_records_mostly_holds_on_them():
    new, run = site(10_000, 0), shared(RECALL, on="population")
    found = [recall_score(*outcomes(adapt(run, site(800, seed)), new)) for seed in range(1, 7)]
    assert sum(each >= 0.8 for each in found) >= 5
    assert np.mean(found) < 0.92


def test_each_of_three_classes_keeps_its_floor():
    rows = table(1500, 5, classes=3)
    own = adapt(shared(RECALL | {"bound": 0.62}, classes=3), rows)
    assert recall_score(rows["y"], own.predict(rows)["prediction"], average=None).min() >= 0.62


def test_people_count_once_each():
    rows = site(1000, 6).assign(id=lambda rows: rows.index)
    rows = pd.concat([rows, *[rows[rows["score"] > 1]] * 5], ignore_index=True)
    own = adapt(shared(RECALL, data={"person": "id"}), rows)
    once = rows.drop_duplicates("id")
    assert recall_score(*outcomes(own, once)) >= 0.8
    assert own.report["constraints"][0]["estimate"] == pytest.approx(
        recall_score(*outcomes(own, once))
    )


@pytest.mark.integration
def test_of_bounds_in_conflict_none_is_worse_than_it_was():
    rows, run = site(500, 7), shared(RECALL | {"bound": 0.99}, PRECISION)
    before, own = run.evaluate(rows)["constraints"], adapt(run, rows)
    assert "missed" in [each["verdict"] for each in own.report["constraints"]]
    for was, now in zip(before, own.report["constraints"], strict=True):
        sign = 1 if now["limit"] == "at most" else -1
        assert sign * now["estimate"] <= max(sign * was["estimate"], sign * now["bound"]) + 1e-9
        assert now["verdict"] == "met" or "No model was found" in now["advice"]


@pytest.mark.integration
def test_rates_without_records_are_named_and_a_floor_survives_having_no_positives():
    rows = table(600, 8).query("y == 'no' and region != 'west'")
    run = shared(RECALL, PARITY | {"by": "region"}, on="population")
    own = adapt(run, rows)
    floor, gap = own.report["constraints"]
    assert (floor["verdict"], floor["estimate"]) == ("undecided", None)
    assert "No record here counts towards the recall of yes" in floor["advice"]
    assert gap["verdict"] == "met"
    assert "region west" in gap["advice"]
    assert recall_score(*outcomes(own, table(3000, 9))) > 0.5
    assert "not measured" in own.files()["report.html"]
    assert adapt(run, rows[:1]).report["records"] == 1


def test_undeclared_rows_are_a_group_but_one_alone_does_not_make_the_model_constant():
    rows, run = table(1500, 10), shared(PARITY, on="population")
    many = rows.assign(sex=rows["sex"].mask(rows["age"] > 72))
    said = outcomes(adapt(run, many), many)[1]
    assert np.ptp(said.groupby(many["sex"].fillna("")).mean()) <= 0.05
    one = rows.assign(sex=rows["sex"].mask(rows.index == 0))
    own = adapt(run, one)
    said = outcomes(own, one)[1]
    assert 0.1 < said.mean() < 0.9
    assert np.ptp(said.groupby(one["sex"]).mean()) <= 0.05
    assert "fewer than 10 records" in own.report["constraints"][0]["advice"]


def test_a_floor_by_site_is_kept_and_a_gap_between_sites_holds_the_sites_rate():
    rows = site(1500, 11)
    own = adapt(shared(RECALL | {"by": "@site"}), rows)
    assert recall_score(*outcomes(own, rows)) >= 0.8
    assert own.evaluate(rows)["constraints"][0]["estimate"] >= 0.8

    run = shared(PARITY | {"by": "@site"})
    with pytest.warns(DataWarning, match="cannot be measured at one site"):
        own = adapt(run, rows)
    assert abs(outcomes(own, rows)[1].mean() - outcomes(run, rows)[1].mean()) <= 0.005
    assert "has no verdict" in own.report["warnings"][-1]


def test_a_custom_bound_is_kept_by_the_site_that_it_names(tmp_path):
    run = shared((rate("yes", {"@site": "north"}) >= 0.5).for_records())
    for name in ("north", "south"):
        site(500, 12).to_csv(tmp_path / f"{name}.csv", index=False)
    assert adapt(run, tmp_path / "north.csv").report["constraints"][0]["estimate"] >= 0.5
    with pytest.warns(DataWarning, match="has no verdict"):
        assert not adapt(run, tmp_path / "south.csv").report["constraints"]


@pytest.mark.filterwarnings("ignore:an earlier run")
def test_churn_against_the_start_is_kept_and_can_be_evaluated_later(tmp_path):
    churn, rows = {"kind": "churn", "bound": 0.03, "on": "records"}, site(1000, 13, kept=0.1)
    adapt(fit(job(churn), table(3000, 14), start=trained(), seed=0), rows, tmp_path)
    own = Run.load(tmp_path)
    changed = (outcomes(own, rows)[1] != outcomes(trained(), rows)[1]).mean()
    assert changed <= 0.03
    assert own.evaluate(rows)["constraints"][0]["estimate"] == pytest.approx(changed)
