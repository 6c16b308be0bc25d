"""Each constraint's metric against Fairlearn and scikit-learn, on arbitrary predictions."""

from functools import partial

import numpy as np
import pytest
from fairlearn import metrics as fair
from sklearn import metrics

from flower_raco import Job, UserError, rate
from flower_raco.constraints.histogram import SampledHistogram
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.records.encoding import encode
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.micro_batch import count_predictions

from helpers import CLASSES, COLUMNS, job, table


def sample(classes=2):
    rows, rng = table(3000, classes=classes), np.random.default_rng(1)
    rows["truth"] = rows["y"].map(CLASSES[classes].index)
    wrong = rng.random(len(rows)) < np.where(rows["region"] == "west", 0.5, 0.2)
    rows["guess"] = np.where(wrong, rng.integers(classes, size=len(rows)), rows["truth"])
    rows["old"] = rng.choice([*CLASSES[classes], None], len(rows))
    return rows


def estimates(rows, *constraints, classes=2):
    old = {"old": {"categories": CLASSES[classes][::-1], "feature": False}}
    asked = job(*constraints, classes=classes, data={"columns": COLUMNS | old})
    records, strata = encode(rows, asked.data), Strata(asked.data, asked.crossings)
    located = strata.locate(records.labels, records.codes, None)
    mass = count_predictions(located, rows["guess"].to_numpy(), records.weights, strata.shape)
    return estimate_all(asked.inequalities([]), SampledHistogram(mass))


def metric_of(rows, count=2, **constraint):
    return estimates(rows, {"bound": 0.5, **constraint}, classes=count)[0].value


def by_group(metric, rows, by):
    return fair.MetricFrame(
        metrics=metric, y_true=rows["truth"], y_pred=rows["guess"], sensitive_features=rows[by]
    )


@pytest.mark.parametrize("by", ["sex", "region", ["sex", "region"]])
@pytest.mark.parametrize(
    ("kind", "oracle"),
    [
        ("demographic_parity", fair.demographic_parity_difference),
        ("equalized_odds", fair.equalized_odds_difference),
        ("equal_opportunity", fair.equal_opportunity_difference),
        ("accuracy_parity", fair.accuracy_score_difference),
        ("parity_ratio", fair.demographic_parity_ratio),
    ],
)
def test_gaps_agree_with_fairlearn(kind, oracle, by):
    rows = sample()
    expected = oracle(rows["truth"], rows["guess"], sensitive_features=rows[by])
    assert metric_of(rows, kind=kind, by=by) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "metric", "worst"),
    [
        ("false_negative_rate", fair.false_negative_rate, "group_max"),
        ("false_positive_rate", fair.false_positive_rate, "group_max"),
        ("positive_rate", fair.selection_rate, "group_max"),
        ("coverage", fair.selection_rate, "group_min"),
        ("recall", metrics.recall_score, "group_min"),
        ("precision", metrics.precision_score, "group_min"),
    ],
)
def test_levels_agree_with_fairlearn(kind, metric, worst):
    rows = sample()
    frame = by_group(metric, rows, "region")
    assert metric_of(rows, kind=kind) == pytest.approx(frame.overall)
    assert metric_of(rows, kind=kind, by="region") == pytest.approx(getattr(frame, worst)())


def test_with_more_classes_each_class_counts_unless_one_is_named():
    rows = sample(3)
    precision, recall, *_ = metrics.precision_recall_fscore_support(rows["truth"], rows["guess"])
    assert metric_of(rows, 3, kind="recall") == pytest.approx(recall.min())
    assert metric_of(rows, 3, kind="precision", classes="high") == pytest.approx(precision[2])

    def parity(part):
        rates = [partial(fair.selection_rate, pos_label=k) for k in range(3)]
        return max(by_group(metric, part, "region").difference() for metric in rates)

    assert metric_of(rows, 3, kind="demographic_parity", by="region") == pytest.approx(parity(rows))
    odds = max(parity(part) for _, part in rows.groupby("truth"))
    assert metric_of(rows, 3, kind="equalized_odds", by="region") == pytest.approx(odds)


@pytest.mark.parametrize("undeclared", ["group", "exclude"])
def test_rows_without_a_group_are_one_of_their_own_unless_excluded(undeclared):
    rows = sample()
    rows.loc[:300, ["region", "guess"]] = [None, 1]
    rows.loc[301:600, ["region", "guess"]] = ["east", 1]
    named = rows.assign(region=rows["region"].replace("east", None).fillna("none"))
    counted = named if undeclared == "group" else named[named["region"] != "none"]
    pairs = by_group(fair.selection_rate, counted, "region")
    asked = {"kind": "demographic_parity", "by": "region", "undeclared": undeclared}
    assert metric_of(rows, **asked) == pytest.approx(pairs.difference())
    rest = max(
        abs(r - rows["guess"][named["region"] != g].mean()) for g, r in pairs.by_group.items()
    )
    assert metric_of(rows, **asked, compare="rest") == pytest.approx(rest)


@pytest.mark.parametrize("classes", [2, 3])
def test_churn_is_disagreement_where_there_is_an_earlier_prediction(classes):
    rows = sample(classes)
    known = rows.dropna(subset="old")
    expected = (known["old"].map(CLASSES[classes].index) != known["guess"]).mean()
    assert metric_of(rows, classes, kind="churn", column="old") == pytest.approx(expected)


def test_constraints_on_separate_columns_are_not_crossed():
    rows = sample()
    asked = [{"kind": "demographic_parity", "by": by, "bound": 0.1} for by in ("sex", "region")]
    assert job(*asked).crossings == (("region",), ("sex",))
    together = [estimate.value for estimate in estimates(rows, *asked)]
    assert together == pytest.approx([metric_of(rows, **constraint) for constraint in asked])


def test_a_group_with_no_positives_is_undecided_and_not_a_rate_of_zero():
    rows = sample().query("not (region == 'west' and y == 'yes')")
    (estimate,) = estimates(rows, {"kind": "equal_opportunity", "by": "region", "bound": 0.5})
    assert (estimate.verdict, estimate.high) == ("undecided", 1)
    assert estimate.value < 0.1


def test_rates_combine_as_arithmetic():
    rows = sample()
    women, men = (rate("yes", among={"sex": sex}) for sex in "FM")
    f, m = rows.groupby("sex")["guess"].mean()
    outer = rows[rows["region"].isin(["north", "west"]) & (rows["guess"] == 1)]
    precision = rate({"y": "yes"}, among={"@prediction": "yes", "region": ["north", "west"]})
    cases = [
        (women >= 0.8 * men, f - 0.8 * m, -1),
        (abs(women - men) <= 0.05, abs(f - m), 1),
        (1 - (women + men) / 2 <= 0.9, 1 - (f + m) / 2, 1),
        (0.5 <= precision, outer["truth"].mean(), -1),  # noqa: SIM300
    ]
    for constraint, expected, sign in cases:
        (estimate,) = estimates(rows, constraint)
        assert (estimate.value, estimate.constraint.sign) == (pytest.approx(expected), sign)


def test_a_job_with_a_custom_constraint_survives_its_file(tmp_path):
    written = job((rate("yes", among={"sex": "F"}) >= 0.8 * rate("yes")).named("four fifths"))
    (tmp_path / "job.toml").write_text(written.to_toml())
    assert Job.load(tmp_path / "job.toml") == written


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rate("yes") / rate("no"), r"a >= 0.8 \* b"),
        (lambda: abs(rate("yes")) + 1, "stand alone"),
        (lambda: abs(rate("yes") - rate("no")) >= 0.1, "not a minimum"),
        (lambda: rate({"sex": "F"}) <= 0.5, "no model can change"),
        (lambda: rate("yes") <= 5, "between 0 and 1"),
        (lambda: job(rate("yess") <= 0.5), "did you mean 'yes'"),
        (lambda: job(rate("yes", among={"age": 30}) <= 0.5), "'age' is a number"),
    ],
)
def test_mistaken_arithmetic_is_explained(make, words):
    with pytest.raises(UserError, match=words):
        make()


def test_a_chained_comparison_does_not_silently_lose_a_bound():
    with pytest.raises(TypeError, match="two constraints"):
        _ = 0.1 <= rate("yes") <= 0.3
