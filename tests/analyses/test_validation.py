"""`validate` on external models and on runs, against scikit-learn and Fairlearn."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from flower_raco import DataWarning, PrivacyWarning, Run, UserError, fit, validate

from helpers import CLASSES, COLUMNS, PARITY, edit, job, quick_job, stop_after, table

pytestmark = pytest.mark.filterwarnings("ignore::flower_raco.PrivacyWarning")

ODDS = {"kind": "equalized_odds", "by": "sex", "bound": 0.5}
RECALL = {"kind": "recall", "bound": 0.5}
FEATURES = list(COLUMNS)


def with_vendor(rows):
    """The vendor's probabilities are too high for men, so its calibration differs by group."""
    logits = 2 * rows["score"] + (rows["age"] - 49) / 20 - 1.6 + 0.8 * (rows["sex"] == "M")
    return rows.assign(vendor=1 / (1 + np.exp(-logits)))


SITES = [with_vendor(table(rows, seed)) for seed, rows in enumerate([1500, 2500, 4000])]
POOLED = pd.concat(SITES, ignore_index=True)


def exact_job(*constraints, **settings):
    return job(*constraints, epsilon=math.inf, **settings)


def estimates(found):
    return [each["estimate"] for each in (found["accuracy"], *found["constraints"])]


def by_libraries(rows, predicted):
    labels, groups = rows["y"] == "yes", {"sensitive_features": rows["sex"]}
    return [
        accuracy_score(labels, predicted),
        demographic_parity_difference(labels, predicted, **groups),
        equalized_odds_difference(labels, predicted, **groups),
        recall_score(labels, predicted),
    ]


def assert_scores_match(found, rows, stated):
    labels = rows["y"] == "yes"
    assert found["auc"]["estimate"] == pytest.approx(roc_auc_score(labels, stated), abs=0.004)
    assert found["calibration_gap"]["estimate"] == pytest.approx(
        (stated - labels).mean(), abs=0.003
    )


def test_without_noise_scores_give_the_libraries_figures_overall_by_group_and_by_site():
    asked = exact_job(PARITY, ODDS, RECALL)
    report = validate(asked, SITES, scores="vendor", threshold=0.3, by_site=True).report
    for found, rows in [(report, POOLED), *zip(report["by_site"].values(), SITES, strict=True)]:
        assert estimates(found) == pytest.approx(by_libraries(rows, rows["vendor"] >= 0.3))
        assert found["records"] == len(rows)
        assert_scores_match(found, rows, rows["vendor"])
    women, men, undeclared = report["groups"]
    for found, (sex, rows) in zip((women, men), POOLED.groupby("sex"), strict=True):
        assert (found["group"], found["records"]) == (sex, len(rows))
        assert found["accuracy"]["estimate"] == pytest.approx(
            accuracy_score(rows["y"] == "yes", rows["vendor"] >= 0.3)
        )
        assert_scores_match(found, rows, rows["vendor"])
    assert men["calibration_error"]["interval"][0] > 0.05 > women["calibration_error"]["estimate"]
    assert (undeclared["records"], undeclared["auc"]["estimate"]) == (0, None)


def test_a_score_at_the_threshold_is_positive_and_a_prediction_overrides_the_scores():
    rows = POOLED.assign(vendor=POOLED["vendor"].round(1), decision=POOLED["y"])
    report = validate(exact_job(RECALL), rows, scores="vendor", threshold=0.3).report
    assert estimates(report)[1] == pytest.approx(
        recall_score(rows["y"] == "yes", rows["vendor"] >= 0.3)
    )
    both = validate(exact_job(RECALL), rows, scores="vendor", predictions="decision").report
    assert estimates(both) == [1, 1]
    low, high = both["auc"]["interval"]
    assert low < roc_auc_score(rows["y"], rows["vendor"]) < high < 0.95
    alone = validate(exact_job(RECALL), rows, predictions="decision").report
    assert ("auc" in alone, alone["exchanges"]) == (False, 2)


def test_with_noise_the_intervals_cover_new_records_and_the_epsilon_is_conditional():
    found = validate(job(PARITY, ODDS, RECALL), SITES, scores="vendor", seed=0)
    new, report = with_vendor(table(20_000, 7)), found.report
    truths = [*by_libraries(new, new["vendor"] >= 0.5), roc_auc_score(new["y"], new["vendor"])]
    for each, truth in zip(
        [report["accuracy"], *report["constraints"], report["auc"]], truths, strict=True
    ):
        assert each["interval"][0] < truth < each["interval"][1] < each["interval"][0] + 0.15
    assert [each["verdict"] for each in report["constraints"]] == ["missed", "met", "met"]
    assert (report["exchanges"], report["epsilon"], report["conditional"]) == (3, 1, True)
    assert found.typed_report.mu_squared == pytest.approx(1 / 3.7306**2, rel=0.01)
    assert "'vendor' was not fitted on any of these records" in report["conditions"][0]


def test_three_classes_take_a_column_of_scores_for_each():
    rows, fitted = table(3000, 1, classes=3), table(1000, 2, classes=3)
    model = LogisticRegression().fit(fitted[["score", "age"]], fitted["y"])
    rows[list(model.classes_)] = stated = model.predict_proba(rows[["score", "age"]])
    report = validate(exact_job(classes=3), rows, scores=CLASSES[3]).report
    accuracy = accuracy_score(rows["y"], model.predict(rows[["score", "age"]]))
    assert report["accuracy"]["estimate"] == pytest.approx(accuracy)
    auc = roc_auc_score(rows["y"], stated, multi_class="ovr")
    assert report["auc"]["estimate"] == pytest.approx(auc, abs=0.005)


class Watched:
    """A model that notes the size of every batch, and fails on the very old."""

    def __init__(self, model):
        self.model, self.sizes = model, set()
        self.classes_, self.feature_names_in_ = model.classes_, model.feature_names_in_

    def predict_proba(self, rows):
        self.sizes.add(len(rows))
        if (rows["age"] > 78).any():
            raise ValueError("too old")
        return self.model.predict_proba(rows)


@pytest.fixture(scope="module")
def trees():
    encoder = make_column_transformer((OneHotEncoder(), ["sex", "region"]), remainder="passthrough")
    rows = table(1000, 9)
    model = make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=5, learning_rate=0.5))
    return model.fit(rows[FEATURES], rows["y"])


def test_a_fitted_model_predicts_each_record_alone_from_a_frame_or_a_file(trees, tmp_path):
    rows, watched = table(120, 3), Watched(trees)
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    asked = exact_job(PARITY, ODDS, RECALL)
    expected = by_libraries(rows, trees.predict(rows[FEATURES]) == "yes")
    assert estimates(validate(asked, path, model=trees).report) == pytest.approx(expected)
    young = rows[rows["age"] <= 78]
    with pytest.warns(DataWarning) as warned:
        report = validate(asked, rows, model=watched, threshold=0.2).report
    assert f"failed on {len(rows) - len(young)} of 120 rows" in str(warned[0].message)
    flagged = trees.predict_proba(young[FEATURES])[:, 1] >= 0.2
    assert (estimates(report), watched.sizes) == (pytest.approx(by_libraries(young, flagged)), {1})


def test_one_odd_cell_in_a_file_changes_no_other_rows_types(tmp_path):
    class Typed:
        def predict(self, row):
            return ["yes" if row["age"].dtype == float else "no"]

    rows = table(50).astype({"age": object})
    rows.loc[0, "age"] = "unknown age"
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    report = validate(exact_job(), path, model=Typed()).report
    assert report["classes"][1]["predicted"]["estimate"] == pytest.approx(49 / 50)


@pytest.mark.parametrize("coded", ["category", pd.ArrowDtype(pa.dictionary("int8", "string"))])
def test_a_model_sees_neither_a_frames_index_nor_its_list_of_categories(coded):
    class Prying:
        def predict(self, row):
            return ["yes" if row.index[0] or row["sex"].dtype != object else "no"]

    report = validate(exact_job(), table(50).astype({"sex": coded}), model=Prying()).report
    assert report["classes"][1]["predicted"]["estimate"] == pytest.approx(0)


def test_an_error_after_the_first_round_does_not_start_again_without_labels():
    rounds = []

    def failing(done, total):
        rounds.append(done)
        if done == total:
            raise UserError("too late")

    with pytest.raises(UserError, match="too late"):
        validate(job(PARITY), SITES[0].assign(Y=0.5), scores="Y", progress=failing)
    assert rounds.count(1) == 1


@pytest.mark.parametrize("undeclared", ["group", "exclude"])
@pytest.mark.parametrize("size", [500, 60])
def test_rows_left_out_within_each_site_are_given_as_a_share_of_their_site(undeclared, size):
    small = SITES[0][:size].assign(sex=SITES[0]["sex"].mask(SITES[0].index < 50))
    asked = job(PARITY | {"within": "@site", "undeclared": undeclared}, epsilon=0.5)
    (found,) = validate(asked, [*SITES[1:], small], scores="vendor", seed=0).report["constraints"]
    most = re.search(r"up to (\d+)% within site 3", found["scope"])
    assert int(most[1]) >= 100 * 50 / size


def test_a_page_without_noise_claims_no_guarantee_and_the_terminal_has_plain_lines(tmp_path):
    found = validate(exact_job(PARITY), SITES, scores="vendor", by_site=True, out=tmp_path)
    text = (tmp_path / "report.html").read_text() + str(found)
    assert "shown to the others" in text
    assert not re.search("keeps the guarantee|differential privacy only|epsilon assumes", text)
    assert "\\n" not in str(found)


def test_a_runs_calibration_of_three_classes_is_measured_from_its_stored_predictions(tmp_path):
    rows = table(1500).assign(y=lambda t: np.digitize(t["score"], [-0.3, 0.3]))
    asked = quick_job(epsilon=math.inf, data={"classes": [0, 1, 2]})
    run, names = fit(asked, rows), [f"probability_{each}" for each in range(3)]
    assert "calibration_error" not in validate(asked, rows, run=run, out=tmp_path).report
    rows = rows.join(run.predict(rows))
    assert validate(asked, rows, scores=names).report["calibration_error"]["estimate"] < 0.1
    with pytest.raises(UserError, match="in the order of the classes"):
        validate(asked, rows, scores=names[::-1])


def test_a_models_classes_are_matched_by_name_and_never_by_position():
    rows = table(60)
    model = LogisticRegression().fit(rows[["score"]], (rows["y"] == "no").astype(int))
    with pytest.raises(UserError, match="the model's classes are 0, 1, but the job's are no, yes"):
        validate(exact_job(), rows, model=model)
    asked = exact_job(data={"classes": {"no": ["no", 1], "yes": ["yes", 0]}})
    report = validate(asked, rows, model=model, threshold=0.5).report
    assert estimates(report) == [pytest.approx(model.score(rows[["score"]], rows["y"] == "no"))]


def test_without_labels_only_the_constraints_that_need_none_are_checked():
    unlabelled = [rows.drop(columns="y") for rows in SITES]
    with pytest.warns(DataWarning, match="there is no column 'y'"):
        found = validate(exact_job(RECALL, PARITY), unlabelled, scores="vendor", by_site=True)
    recall, parity = found.report["constraints"]
    assert (recall["estimate"], recall["verdict"], recall["bound"]) == (None, "undecided", 0.5)
    assert parity["estimate"] == pytest.approx(by_libraries(POOLED, POOLED["vendor"] >= 0.5)[1])
    assert (found.report["accuracy"]["estimate"], "auc" in found.report) == (None, False)
    assert [len(own["constraints"]) for own in found.report["by_site"].values()] == [1] * 3
    assert "needs the labels" in str(found)
    ignoring = validate(exact_job(RECALL, PARITY), SITES, scores="vendor", labels=False)
    assert ignoring.report["constraints"] == found.report["constraints"]


def test_a_job_needs_no_feature_and_rows_without_a_score_are_left_out():
    rows = POOLED[["y", "vendor"]].assign(vendor=POOLED["vendor"].mask(POOLED.index < 800))
    asked = exact_job(RECALL, data={"columns": {}})
    with pytest.warns(DataWarning, match="in 800 of 8,000 rows, 'vendor' is empty"):
        assert validate(asked, rows, scores="vendor").report["records"] == 7200
    with pytest.raises(UserError, match="at least one feature"):
        fit(asked, rows)


ROWS = SITES[0]
MISTAKES = [
    (ROWS, {}, "name one model"),
    (ROWS, {"scores": "vendr"}, "no column 'vendr'; did you mean 'vendor'"),
    (ROWS, {"scores": "y"}, "'y' is the label"),
    (ROWS, {"scores": "age"}, "'age' is not a probability"),
    (ROWS, {"scores": ["vendor", "score"]}, "one column of scores"),
    (ROWS, {"scores": "vendor", "threshold": 30}, "threshold: must be less than or equal to 1"),
    (ROWS, {"predictions": "sex", "threshold": 0.3}, "a threshold needs one column of scores"),
    (ROWS, {"predictions": "vendor"}, "none of the classes.*give probabilities as --scores"),
    (ROWS, {"model": object()}, "predict or predict_proba"),
    (ROWS, {"model": LogisticRegression()}, "failed on 50 of 50 rows.*not fitted"),
    (ROWS.assign(vendor=1 - ROWS["vendor"]), {"scores": "vendor"}, "the probability of 'no'"),
    (ROWS.assign(vendor=1.1 * ROWS["vendor"]), {"scores": "vendor"}, "from 0 to 1"),
    (ROWS, {"scores": "vendor", "labels": False}, "no constraint of the job can be checked"),
    (ROWS.assign(y=None), {"scores": "vendor"}, "--no-labels"),
    (ROWS.drop(columns="y"), {"scores": "vendor"}, "no constraint of the job can be checked"),
]


@pytest.mark.parametrize(("rows", "options", "cause"), MISTAKES)
def test_a_mistake_is_named_before_any_budget_is_spent(rows, options, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        validate(job(RECALL), rows, out=tmp_path / "out", progress=stop_after(0), **options)
    assert not (tmp_path / "out").exists()


def test_a_misspelt_label_is_not_taken_for_a_missing_one():
    asked = job(PARITY, data={"label": "defaulted"})
    with pytest.raises(UserError, match="did you mean 'default'"):
        validate(asked, ROWS.rename(columns={"y": "default"}), scores="vendor")


def test_it_resumes_only_with_the_same_model(tmp_path):
    def run(**options):
        return validate(job(PARITY), SITES, **{"scores": "vendor", "seed": 0} | options).report

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, threshold=0.3, progress=stop_after(1))
    for other in ({}, {"threshold": 0.4}, {"threshold": 0.3, "by_site": True}):
        with pytest.raises(UserError, match="began with"):
            run(out=tmp_path, resume=True, **other)
    resumed, whole = run(out=tmp_path, resume=True, threshold=0.3), run(threshold=0.3)
    assert (resumed["constraints"], resumed["auc"]) == (whole["constraints"], whole["auc"])


@pytest.fixture(scope="module")
def trained():
    return fit(job(PARITY), table(8000, 20), split=3, seed=0)


def test_a_run_keeps_its_own_features_whatever_the_job_declares(trained):
    columns = {"sex": COLUMNS["sex"], "age": {"bands": [40]}}
    by_age = {"kind": "recall", "by": "age", "bound": 0.1}
    asked = exact_job(PARITY, ODDS, RECALL, by_age, data={"columns": columns})
    report, predicted = validate(asked, SITES, run=trained).report, trained.predict(POOLED)
    expected = by_libraries(POOLED, predicted["prediction"] == "yes")
    assert estimates(report)[:-1] == pytest.approx(expected)
    assert_scores_match(report, POOLED, predicted["probability_yes"])


def test_a_run_must_have_the_jobs_classes_and_one_that_is_not_private_is_a_condition(trained):
    with pytest.raises(UserError, match="the run predicts the classes no, yes"):
        validate(job(data={"classes": ["yes", "no"]}), ROWS, run=trained)
    with pytest.warns(PrivacyWarning, match="every site is sent its weights"):
        assert validate(job(), ROWS, run=trained).report["conditional"]


def shifted(report):
    return {each["of"] for each in report["drift"]["shares"] if each["shifted"]}


def test_drift_names_what_has_moved(trained):
    later = table(16_000, 21)
    same = validate(job(PARITY), later[:8000], run=trained, seed=1).report
    assert not same["drift"]["shifted"]
    assert {each["of"] for each in same["drift"]["shares"]} == {
        "label",
        "prediction",
        "group",
        "score",
    }
    flipped = later[:8000].assign(y=later["y"].mask(later.index % 8 == 0, "yes"))
    assert shifted(validate(job(PARITY), flipped, run=trained, seed=1).report) == {"label"}
    richer = later[:8000].assign(score=later["score"] + 0.3)
    unlabelled = validate(job(ODDS), richer, run=trained, labels=False, seed=1).report
    assert shifted(unlabelled) == {"prediction", "score"}
    fewer_men = later[(later["sex"] == "F") | (later.index % 3 > 0)]
    shares = validate(job(PARITY), fewer_men, run=trained, seed=1).report["drift"]["shares"]
    (women,) = [each for each in shares if each["name"] == "sex F"]
    assert 0 < women["interval"][0] < 0.5 - 0.4 < women["interval"][1]


def test_a_persons_rows_are_not_taken_for_independent_evidence_of_drift(tmp_path):
    def visits(seed):
        people = table(600, seed).assign(id=range(600))
        return people.loc[people.index.repeat(np.where(people.index % 5, 1, 20))]

    asked = quick_job(epsilon=math.inf, data={"person": "id"})
    run = fit(asked, visits(0))
    drift = validate(asked, visits(1), run=run).report["drift"]
    # Of the 1,080 rows that count, 120 people hold over half. That is worth 335 independent rows.
    band = next(each for each in drift["shares"] if each["of"] == "score")
    assert np.ptp(band["interval"]) / 2 > 2.5 * math.sqrt(2 * 0.25 * 0.75 / 335)
    assert not drift["shifted"]
    # An earlier version weighted a person's rows otherwise, so its bands mean something else.
    run.save(tmp_path)
    version = run.report["versions"]["flower-raco"]
    edit(tmp_path / "report.json", f'"flower-raco": "{version}"', '"flower-raco": "0.4.0"')
    shares = validate(asked, visits(1), run=tmp_path).report["drift"]["shares"]
    assert {each["of"] for each in shares} == {"label", "prediction", "group"}


def test_people_with_many_rows_leave_the_calibration_and_the_auc_unbiased():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.arange(30_000) // 10, "vendor": rng.beta(1, 3, 3000).repeat(10)})
    rows["y"] = np.where(rng.random(30_000) < rows["vendor"], "yes", "no")
    asked = exact_job(RECALL, data={"person": "id"})
    assert_scores_match(validate(asked, rows, scores="vendor").report, rows, rows["vendor"])


def test_a_runs_folder_cannot_make_its_reader_fetch_an_encoder(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("flower_raco.core.records.embedding.Embedder.pins", pytest.fail)
    trained.save(folder := tmp_path / "run")
    edit(folder / "job.toml", "[privacy]", '[data.columns.note]\ntext = "any/encoder"\n[privacy]')
    with pytest.raises(UserError, match="'note' lacks its size or its digest"):
        validate(job(PARITY), SITES[0], run=folder)


def test_a_run_that_an_earlier_release_stored_has_drift_in_its_labels():
    folder = Path(__file__).parents[1] / "fixtures" / "checkpoint-5" / "finished"
    run, rows = Run.load(folder), table(4000).assign(y="yes")
    assert "groups" not in run.report
    assert "label" in shifted(validate(run.job, rows, run=run, seed=0).report)


def test_training_on_a_marked_score_is_conditional_and_so_is_its_validation():
    columns = {"vendor": {"min": 0, "max": 1, "model_output": True}, "sex": COLUMNS["sex"]}
    repaired = fit(quick_job(data={"columns": columns}), ROWS)
    assert "'vendor' was not fitted" in repaired.report["conditions"][0]
    assert (
        "'vendor' was not fitted" in validate(job(), SITES[1], run=repaired).report["conditions"][0]
    )


@pytest.mark.integration
def test_a_network_is_validated_on_every_record():
    trained = fit(quick_job().replace(model={"kind": "mlp"}), table(2000, 20), seed=0)
    report = validate(exact_job(PARITY), ROWS, run=trained).report
    assert (report["records"], "set_aside" in report) == (1500, False)
    accuracy = accuracy_score(ROWS["y"], trained.predict(ROWS)["prediction"])
    assert report["accuracy"]["estimate"] == pytest.approx(accuracy, abs=1e-3)


def test_the_commands_validate_charge_and_compare_quarters(cli):
    Path("job.toml").write_text(quick_job().replace(title="<b>Q</b>").to_toml())
    for name, rows in zip(["old", "q1", "q2"], SITES, strict=True):
        rows.to_csv(f"{name}.csv", index=False)
    cli("site", "ledger", "ledger.sqlite", "--new", "--epsilon", 2.5)
    assert cli("train", "job.toml", "old.csv", "--out", "run").status == 0

    def validated(name, out):
        options = "--run", "run", "--out", out, "--ledger", "ledger.sqlite"
        return cli("validate", "job.toml", f"{name}.csv", *options)

    assert "Drift since the training" in validated("q1", "first").out
    assert "epsilon 2, delta 2e-05 for each record, in total" in validated("q2", "second").out
    assert validated("q2", "third").status == 2
    page = Path("first/report.html").read_text()
    assert all(part in page for part in ("&lt;b&gt;Q", "Sign-off", "By group", "Drift"))
    assert "training records" not in page
    compared = cli("compare", "first", "second")
    assert "share: label yes" in compared.out
    assert "these runs are about different records" in compared.err
    assert "different records" not in cli("compare", "run", "run").err
    assert "holds a validation" in cli("predict", "first", "q1.csv").err
