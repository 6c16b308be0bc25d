"""Rows whose group is empty or undeclared, and the words of a verdict."""

import numpy as np
import pytest

from flower_raco import Run, adapt, fit
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.constraints.undeclared import estimate_all

from helpers import COLUMNS, PARITY, job, quick_job, table

pytestmark = pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
ROWS = table(20_000)


def gap(run, rows):
    flagged = run.predict(rows)["prediction"] == "yes"
    return np.ptp(flagged.groupby(rows["sex"].fillna("none")).mean())


def without_sex(chosen, value=None):
    return ROWS.assign(sex=ROWS["sex"].mask(chosen, value))


@pytest.mark.parametrize("value", [None, "X"])
def test_a_large_share_of_them_is_bounded_unless_the_job_excludes_it(value):
    rows = without_sex(ROWS["age"] > 70, value)
    bounded, excluded = (
        fit(job(PARITY | keys), rows, seed=0) for keys in ({}, {"undeclared": "exclude"})
    )
    assert gap(bounded, rows) <= 0.05 < 0.1 < gap(excluded, rows)
    (entry,) = bounded.report["constraints"]
    assert (entry["verdict"], "left_out" in entry) == ("met", False)
    assert "an empty or undeclared sex" in [rate["group"] for rate in entry["rates"]]
    (entry,) = excluded.report["constraints"]
    assert "about 16% of all, are left out, as the job asks" in entry["scope"]


def test_a_few_of_them_cost_nothing_and_the_verdict_gives_their_share(tmp_path):
    rows = without_sex(ROWS.index % 100 == 0)
    run = fit(job(PARITY), rows, out=tmp_path, seed=0)
    (entry,) = run.report["constraints"]
    low, high = entry["left_out"]["interval"]
    assert (entry["verdict"], low <= 0.01 <= high < 0.02) == ("met", True)
    words = "% of all, are too few to judge and are left out"
    assert words in " ".join(str(Run.load(tmp_path)).split())
    assert words in (tmp_path / "report.html").read_text().split('id="verdicts"')[0]
    whole = fit(job(PARITY), ROWS, seed=0)
    accuracies = [each.evaluate(ROWS)["accuracy"]["estimate"] for each in (run, whole)]
    assert accuracies[0] > accuracies[1] - 0.005


def test_an_exact_count_of_none_says_nothing_of_them():
    (entry,) = fit(quick_job(), table(500), seed=0).evaluate(table(500))["constraints"]
    assert entry["scope"] == "counting rows for the class “yes”, in all the given tables together"


def evaluations(undeclared, count):
    """Noisy evaluations of two like groups, and of so many undeclared rows that are all flagged."""
    mass = np.array([[7000, 3000], [0, 0], [7000, 3000], [0, 0], [0, undeclared], [0, 0]])
    rng = np.random.default_rng(0)
    for _ in range(count):
        centred, sizes = mass + rng.normal(0, 10, (6, 2)), mass.sum(1) + rng.normal(0, 15, 6)
        yield NoisyHistogram.released(centred, sizes, 10, 15)


@pytest.mark.parametrize(("undeclared", "verdict"), [(0, "met"), (1000, "missed")])
def test_noise_is_not_taken_for_such_rows_and_a_plain_gap_is_not_left_out(undeclared, verdict):
    constraints = job(PARITY).inequalities([])
    assert {
        estimate_all(constraints, each)[0].verdict for each in evaluations(undeclared, 200)
    } == {verdict}


def test_the_published_variant_does_not_chase_rows_that_are_not_there():
    strategy = {"variant": "published", "steps": 100}
    plain, excluded = (
        fit(job(PARITY | keys, strategy=strategy), table(4000), seed=0)
        for keys in ({}, {"undeclared": "exclude"})
    )
    np.testing.assert_allclose(plain.parameters, excluded.parameters)


def test_a_verdict_says_whether_it_counts_people_which_classes_and_which_sites():
    by_site = {"kind": "accuracy_parity", "by": "@site", "bound": 0.2}
    constraints = [{"kind": "recall", "bound": 0.3}, by_site]
    rows = table(900, classes=3).assign(id=np.arange(900) // 2)
    asked = quick_job(*constraints, classes=3, data={"person": "id"})
    recall, parity = fit(asked, rows, split=3, seed=0).report["constraints"]
    assert recall["scope"].startswith("counting people")
    assert "each of the classes “low”, “mid”, “high”, at all 3 sites together" in recall["scope"]
    assert parity["scope"].endswith("over all classes, site by site")


def test_by_site_they_are_a_group_at_each_site():
    (constraint,) = job({"kind": "recall", "by": ["@site", "sex"], "bound": 0.7}).inequalities(
        ["a", "b"]
    )
    mass = np.zeros((3, 3, 2, 2))
    mass[:2, :, 1] = 200, 1800
    mass[0, 2, 1] = 300, 200
    (found,) = estimate_all([constraint], NoisyHistogram(mass.reshape(-1, 2), 1, 1))
    assert (found.verdict, found.value) == ("missed", pytest.approx(0.4))


def test_many_rows_with_few_positives_are_left_out_of_the_named_rate_and_tables_say_so(cli):
    is_blank = (ROWS.index % 3 == 0) & ((ROWS["y"] == "no") | (ROWS.index % 300 == 0))
    odds = {"kind": "equalized_odds", "by": "sex", "bound": 0.1}
    (entry,) = fit(job(odds), without_sex(is_blank), out="run", seed=0).report["constraints"]
    assert entry["scope"].endswith("judge: in the rate of predicting yes when the label is yes")
    assert "leaving out 2" in " ".join(cli("compare", "run").out.split())


HIDDEN = {"columns": COLUMNS | {"sex": COLUMNS["sex"] | {"feature": False}}}


def test_a_handful_of_odd_ones_do_not_move_the_model_and_the_verdict_tells_of_their_gap():
    rows = without_sex(ROWS["score"].rank(method="first") > 19_850)
    run, excluded = (
        fit(job(PARITY | keys, data=HIDDEN), rows, seed=0)
        for keys in ({}, {"undeclared": "exclude"})
    )
    np.testing.assert_allclose(run.parameters, excluded.parameters, atol=1e-6)
    (entry,) = run.report["constraints"]
    assert "left out, although with them the estimate is past" in entry["scope"]
    assert run.typed_report.constraints[0].qualified.endswith("% that are past the bound")


def test_the_report_says_if_rows_that_it_leaves_out_steered_the_training():
    rows = without_sex(ROWS["age"].rank(method="first") > 19_300)
    asked = job(PARITY | {"bound": 0.06}, data=HIDDEN, strategy={"steps": 30})
    entries = [fit(asked, rows, seed=seed).report["constraints"][0] for seed in range(4)]
    advice = [entry["advice"] or "" for entry in entries if "left_out" in entry]
    assert any("steered the model" in each for each in advice)


def test_a_ratio_is_adapted_where_they_are_the_largest_group():
    run = fit(quick_job({"kind": "parity_ratio", "by": "sex", "bound": 0.8}), table(), seed=0)
    own = table(600, 1)
    adapted = adapt(run, own.assign(sex=own["sex"].mask(own.index % 2 == 0)))
    assert adapted.report["constraints"][0]["verdict"] == "met"


def test_a_warm_start_that_meant_other_records_or_groups_is_free_to_move():
    earlier = fit(quick_job(PARITY | {"on": "records"}), ROWS, seed=0)
    later = fit(quick_job(PARITY), table(1000, 1), start=earlier, seed=0)
    assert later.report["start"]["share"] == 0.5


@pytest.mark.parametrize("rate", [0.25, 0.1, 0.02])
def test_worse_treatment_does_not_make_them_too_few_for_a_ratio(rate):
    constraints = job({"kind": "parity_ratio", "by": "sex", "bound": 0.8}).inequalities([])
    mass = np.zeros((6, 2))
    mass[[0, 2]], mass[4] = (3000, 2000), (1000 * (1 - rate), 1000 * rate)
    assert estimate_all(constraints, NoisyHistogram(mass, 10, 15))[0].verdict == "missed"
