"""`Evaluation` by itself: a fixed model is measured over several sites, and nothing is trained."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score

from flower_raco.analyses.evaluation import Evaluation
from flower_raco.analysis import EvaluatedModel
from flower_raco.api.fit import in_process
from flower_raco.budget import release
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.core.privacy.plan import Role, Stage
from flower_raco.core.records.encoding import encode
from flower_raco.options import Options

from helpers import PARITY, job, stop_after, table

RECALL = {"kind": "recall", "bound": 0.5}
SITES = [table(rows, seed) for seed, rows in enumerate([2000, 3000, 5000])]
POOLED = pd.concat(SITES, ignore_index=True)


@dataclass
class FixedModel(EvaluatedModel):
    parameters: np.ndarray

    @property
    def model(self):
        return self.parameters


class Findings(dict):
    def save(self, out):
        out.finish({})


class Evaluator(Coordinator):
    """Spends a job's whole budget on evaluating one linear model, in a single round."""

    def __init__(self, job, parameters):
        self.job, self.parameters = job, parameters

    def stages(self, budget):
        shares = {"sizes": 0.4, "histogram": 0.6}
        return [Stage(releases=(release(Role.EVALUATION, shares, budget),))]

    def _analysis(self, schedule):
        self.evaluation = Evaluation(schedule, FixedModel(self.parameters))
        return self.evaluation

    def _outcome(self):
        return Findings(self.evaluation.assessment(self.job))


def features(rows):
    """The encoded rows, whose last feature is the 1 that the bias multiplies."""
    return encode(rows, job().data).inputs.dense()


@pytest.fixture(scope="module")
def classifier():
    """A model that scikit-learn has fitted to other records than the sites'."""
    rows = table(2000, seed=9)
    return LogisticRegression(fit_intercept=False).fit(features(rows), rows["y"] == "yes")


@pytest.fixture(scope="module")
def exact(classifier):
    labels, predicted = POOLED["y"] == "yes", classifier.predict(features(POOLED))
    gap = demographic_parity_difference(labels, predicted, sensitive_features=POOLED["sex"])
    return [accuracy_score(labels, predicted), gap, recall_score(labels, predicted)]


def evaluate(classifier, epsilon, **options):
    asked = job(PARITY, RECALL, epsilon=epsilon)
    return in_process(
        lambda job: Evaluator(job, classifier.coef_), asked, SITES, Options(seed=0, **options)
    )


def test_without_noise_it_agrees_with_scikit_learn_and_fairlearn(classifier, exact):
    found = evaluate(classifier, math.inf)
    estimates = [each.estimate for each in (found["accuracy"], *found["constraints"])]
    assert estimates == pytest.approx(exact, abs=1e-6)
    assert found["records"] == len(POOLED)
    auc = roc_auc_score(POOLED["y"] == "yes", classifier.decision_function(features(POOLED)))
    assert found["auc"].estimate == pytest.approx(auc, abs=0.01)  # The scores are binned.


def test_with_noise_its_intervals_cover_the_exact_metrics(classifier, exact):
    found = evaluate(classifier, 1.0)
    for metric, value in zip((found["accuracy"], *found["constraints"]), exact, strict=True):
        assert 1e-6 < abs(metric.estimate - value) < 0.02
        assert metric.interval[0] <= value <= metric.interval[1]
    assert [each.verdict for each in found["constraints"]] == ["missed", "met"]
    assert not found["priced"]


def test_it_resumes_from_its_own_checkpoint(classifier, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate(classifier, 1.0, out=tmp_path, progress=stop_after(1))
    assert evaluate(classifier, 1.0, out=tmp_path, resume=True) == evaluate(classifier, 1.0)
