"""The scikit-learn classifier."""

import warnings

import numpy as np
import pandas as pd
import polars
import pytest
import sklearn
import torch
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from flower_raco import (
    DemographicParity,
    FalseNegativeRate,
    PrivacyWarning,
    RaCOClassifier,
    UserError,
)

from helpers import table

ROWS = table(20_000)
X, Y = ROWS[["score", "age"]].assign(male=1.0 * (ROWS["sex"] == "M")), ROWS["y"]
PUBLIC = {"bounds": ([-4, 18, 0], [4, 80, 1]), "classes": ["no", "yes"], "groups": ["F", "M"]}
NOISE_DIFFERS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "repeated rows get less noise than weights"
    for kind in ("dense", "sparse")
}
"""test_weights.py checks the same without noise."""


# The checks ask for an accuracy that their few rows allow only at a large epsilon.
@parametrize_with_checks(
    [RaCOClassifier(epsilon=100.0, max_weight=10, strategy={"steps": 8}, random_state=0)],
    expected_failed_checks=lambda _: NOISE_DIFFERS,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.integration
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("constraints", "metric"),
    [
        ("equalized_odds", equalized_odds_difference),
        ([DemographicParity(by="sex", bound=0.05)], demographic_parity_difference),
    ],
)
def test_it_meets_a_bound_by_fairlearns_measure_without_a_warning(constraints, metric):
    model = clone(RaCOClassifier(constraints=constraints, random_state=0, **PUBLIC))
    with warnings.catch_warnings(action="error"):
        model.fit(X, Y, sensitive_features=ROWS["sex"].to_numpy())
    assert metric(Y == "yes", model.predict(X) == "yes", sensitive_features=ROWS["sex"]) <= 0.05
    assert model.score(X, Y) > 0.78


def test_what_is_read_from_the_data_is_warned_of_and_reported():
    with pytest.warns(PrivacyWarning) as caught:
        model = RaCOClassifier(constraints="demographic_parity").fit(X, Y, ROWS[["sex", "region"]])
    said = [str(warning.message) for warning in caught]
    assert [text.split("`")[1] for text in said] == ["bounds", "classes", "groups"]
    assert set(said) <= set(model.run_.report["warnings"])
    assert model.run_.report["private"]
    with pytest.raises(UserError, match="pass sensitive_features"):
        RaCOClassifier(constraints=[DemographicParity(by="sex", bound=0.1)], **PUBLIC).fit(X, Y)


@pytest.mark.parametrize("routed", [False, True])
def test_it_works_in_a_pipeline(routed):
    model = RaCOClassifier(constraints="demographic_parity", strategy={"steps": 4}, **PUBLIC)
    with sklearn.config_context(enable_metadata_routing=routed):
        model = model.set_fit_request(sensitive_features=True) if routed else model
        key = "sensitive_features" if routed else "racoclassifier__sensitive_features"
        pipeline = make_pipeline(FunctionTransformer(np.asarray), model).fit(
            X, Y, **{key: ROWS["sex"]}
        )
    assert pipeline.predict_proba(X).shape == (len(X), 2)
    assert model.run_.report["constraints"][0]["name"] == "demographic parity by sex"


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_the_model_can_be_had_as_a_plain_module(kind):
    model = RaCOClassifier(
        model={"kind": kind}, strategy={"steps": 3, "sample_rate": 1.0}, **PUBLIC
    ).fit(X, Y)
    scaled = torch.tensor(
        ((X - [0, 49, 0.5]) / [4, 31, 0.5]).clip(-1, 1).to_numpy(), dtype=torch.float32
    )
    with_indicators = torch.stack([scaled, 0 * scaled], dim=2).flatten(1)
    chances = model.run_.module()(with_indicators).sigmoid().detach()[:, 0]
    features = X.set_axis(model.run_.job.data.read_by_model, axis=1)
    raw = model.run_.predict(features, scores=True)["score_yes"]
    np.testing.assert_allclose(chances, raw, atol=1e-5)


def test_the_second_declared_class_is_the_positive_one_and_the_columns_stay_sorted():
    labels = np.where(Y == "yes", "admit", "send home")
    model = RaCOClassifier(
        constraints=[FalseNegativeRate(bound=0.05)],
        **PUBLIC | {"classes": ["send home", "admit"]},
        random_state=0,
    ).fit(X, labels)
    predicted, (entry,) = model.predict(X), model.run_.report["constraints"]
    missed = 1 - recall_score(labels, predicted, pos_label="admit")
    assert entry["interval"][0] <= missed <= min(entry["interval"][1], 0.05)
    assert list(model.classes_) == ["admit", "send home"]
    share = np.mean(labels == "admit")
    assert model.predict_proba(X).mean(axis=0) == pytest.approx([share, 1 - share], abs=0.01)


def test_three_declared_classes_keep_their_own_columns():
    rows, declared = table(6000, classes=3), ["mid", "high", "low"]
    model = RaCOClassifier(bounds=(-4, 4), classes=declared, strategy={"steps": 8}, random_state=0)
    model.fit(rows[["score"]], rows["y"])
    ends = pd.DataFrame({"score": [4.0, -4.0]})
    assert list(model.predict(ends)) == ["high", "low"]
    assert list(model.classes_[model.predict_proba(ends).argmax(1)]) == ["high", "low"]


FEW = ROWS.head(600).assign(years=lambda rows: pd.cut(rows["age"], [20, 40, 80]))
BANDS = list(FEW["years"].cat.categories)
AS_TEXT = FEW[["sex", "years"]].astype({"years": object}).map(str, na_action="ignore")
BY_NAME = {"sex": ["F", "M"], "years": ["(20, 40]", "(40, 80]"]}


def fitted(sensitive, groups):
    settings = PUBLIC | {"groups": groups, "strategy": {"steps": 3}, "random_state": 0}
    model = RaCOClassifier(constraints="demographic_parity", **settings)
    return model.fit(X.head(600), FEW["y"], sensitive_features=sensitive).run_.parameters


@pytest.mark.parametrize(
    ("sensitive", "groups"),
    [
        ({"sex": FEW["sex"].set_axis(FEW.index[::-1]), "years": FEW["years"].array}, BY_NAME),
        (AS_TEXT.to_numpy(), BY_NAME),
        (AS_TEXT.to_numpy(), list(BY_NAME.values())),
        (AS_TEXT.to_numpy(), {1: BY_NAME["years"], 0: np.array(["F", "M"])}),
        (FEW[["sex", "years"]], {"sex": ["F", "M"], "years": FEW["years"].cat.categories}),
        (FEW[["sex", "years"]], {"sex": ["F", "M"], "years": BANDS}),
        (FEW[["sex", "years"]], None),
        (polars.from_pandas(AS_TEXT), BY_NAME),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("ignore::flower_raco.PrivacyWarning", "error::flower_raco.DataWarning")
@pytest.mark.integration
def test_groups_in_any_form_are_those_of_a_pandas_frame(sensitive, groups):
    np.testing.assert_array_equal(fitted(sensitive, groups), fitted(AS_TEXT, BY_NAME))


def test_the_groups_of_one_column_may_be_any_iterable():
    codes = FEW["age"] % 2
    for groups in (torch.arange(2), range(2), iter([0, 1])):
        np.testing.assert_array_equal(fitted(codes, groups), fitted(codes, [0, 1]))


def mixed(count, seed):
    """Rows whose label depends on a number, a boolean, and a category with telling blanks."""
    rng = np.random.default_rng(seed)
    job, age = rng.integers(4, size=count), rng.integers(18, 81, count)
    smokes = rng.random(count) < 0.3
    logits = np.array([1.5, -1.5, 0, 2.5])[job] + smokes + (age - 60) / 20
    jobs = np.array(["cook", "nurse", "pilot", None])[job]
    features = pd.DataFrame({"job": jobs, "age": age, "smokes": smokes})
    return features, 1 * (logits + rng.logistic(size=count) > 0)


MIXED, OUTCOMES = mixed(400, 0)
JOBS = ["cook", "nurse", "pilot"]
DECLARED = {"bounds": {"age": (18, 80)}, "categories": {"job": JOBS}}


def on_mixed(features=MIXED, **settings):
    model = RaCOClassifier(classes=[0, 1], strategy={"steps": 3}, random_state=0, **settings)
    return clone(model).fit(features, OUTCOMES)


@pytest.fixture(scope="module")
def expected():
    return on_mixed(**DECLARED).predict_proba(MIXED)


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_categories_are_learnt_as_by_a_one_hot_logistic_regression():
    (rows, labels), (new, new_labels) = mixed(8000, 1), mixed(4000, 2)
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    peer = make_pipeline(encoder, LogisticRegression(max_iter=500)).fit(rows, labels)
    model = RaCOClassifier(classes=[0, 1], random_state=0, **DECLARED).fit(rows, labels)
    own, theirs = (each.predict_proba(new)[:, 1] for each in (model, peer))
    assert roc_auc_score(new_labels, own) > roc_auc_score(new_labels, theirs) - 0.005
    assert np.abs(own - theirs).mean() < 0.03
    assert not model.run_.report.get("conditional")
    unseen, blank = (model.predict_proba(new.assign(job=job)) for job in ("vet", None))
    np.testing.assert_array_equal(unseen, blank)


KINDS = {
    "category": lambda: MIXED.astype({"job": "category"}),
    "string": lambda: MIXED.convert_dtypes(),
    "object": lambda: MIXED.astype(object).set_axis(MIXED.index[::-1]),
    "polars": lambda: polars.from_pandas(MIXED),
    "polars enum": lambda: polars.from_pandas(MIXED).cast({"job": polars.Enum(JOBS[::-1])}),
    "object array": lambda: MIXED.to_numpy(),
    "lists": lambda: MIXED.to_numpy().tolist(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_categories_that_are_read_from_any_table_are_warned_of(kind, expected):
    with pytest.warns(PrivacyWarning) as caught:
        model = on_mixed(KINDS[kind](), bounds=(18, 80))
    assert [str(each.message).split("`")[1] for each in caught] == ["categories"]
    assert model.run_.report["conditional"]
    np.testing.assert_array_equal(model.predict_proba(KINDS[kind]()), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"bounds": ([18], [80]), "categories": [JOBS]},
        {"bounds": ([None, 18, 0], [None, 80, 1]), "categories": {0: np.array(JOBS)}},
        {"bounds": {1: [18, 80]}, "categories": {"job": pd.Index(JOBS)}},
    ],
    ids=range(3),
)
@pytest.mark.filterwarnings("error::flower_raco.PrivacyWarning")
def test_bounds_and_categories_may_be_given_in_order_or_by_key(settings, expected):
    np.testing.assert_array_equal(on_mixed(**settings).predict_proba(MIXED), expected)


def test_numeric_codes_are_categories_if_they_are_declared(expected):
    coded = MIXED.assign(job=MIXED["job"].map({"cook": 7, "nurse": 3, "pilot": 5})).to_numpy(float)
    model = on_mixed(coded, bounds={1: (18, 80), 2: (0, 1)}, categories={0: [7, 3, 5]})
    np.testing.assert_array_equal(model.predict_proba(coded), expected)


STRAY = MIXED.assign(age=["unknown", *MIXED["age"][1:]])


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        (MIXED, {"categories": {"jbo": JOBS}}, "did you mean 'job'"),
        (MIXED, {"categories": JOBS}, "one list for each of the 1 features"),
        (MIXED, {"bounds": ([0, 0], [1, 1])}, "or for each numeric feature"),
        (MIXED, {"bounds": {"age": 80}}, "a dict from features to"),
        (MIXED, {"bounds": {"job": (0, 1)}, "categories": {"job": JOBS}}, "in both"),
        (STRAY, {}, "'age' holds numbers, and also 'unknown'"),
        (MIXED.assign(age=pd.Timestamp("2020-01-01")), {}, "'age' holds datetime64 values"),
    ],
    ids=range(7),
)
def test_features_that_do_not_fit_their_settings_are_refused(features, settings, message):
    with pytest.raises(UserError, match=message):
        on_mixed(features, **settings)
