"""What the report tells whoever signs it, and the columns' effects."""

import hashlib
import html
import re
from datetime import date

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.metrics import confusion_matrix

from flower_raco import Run, UserError, fit
from flower_raco.constraints.registry import CONSTRAINTS
from flower_raco.report.brief import Brief

from helpers import COLUMNS, PARITY, job, quick_job, table

ABOUT = {"title": "Loans <b>", "purpose": "To rank {applications}", "owner": "Risk & Co"}


def test_the_page_names_the_job_the_model_and_the_meaning_of_epsilon(tmp_path):
    asked = quick_job(PARITY, {"kind": "false_negative_rate", "bound": 0.1}).replace(**ABOUT)
    run = fit(asked, [table(), table(seed=1)], out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    first = html.unescape(page[: page.index('id="verdicts"')])
    assert "<b>" not in page
    assert all(words in first for words in ABOUT.values())
    assert "At most 10% of the true “yes” cases may be missed." in first
    assert "at most 5 percentage points between groups by sex" in first
    assert "right at most 73.2 times in 100" in first  # e / (1 + e) is 0.7311, rounded up.
    for name, file in (("job", "job.toml"), ("model", "model.safetensors")):
        digest = hashlib.sha256((tmp_path / file).read_bytes()).hexdigest()
        assert run.report["digests"][name] == digest
        assert digest in page
    assert run.report["training"] in page
    assert Run.load(tmp_path).job.owner == ABOUT["owner"]


def test_every_kind_has_a_sentence_and_a_seeded_run_promises_nothing():
    kinds = [kind for kind in CONSTRAINTS if kind not in ("custom", "churn")]
    constraints = [{"kind": kind, "by": "sex", "bound": 0.5} for kind in kinds]
    run = fit(job(*constraints, classes=3, strategy={"steps": 1}), table(classes=3), seed=0)
    brief = Brief(run.job, run.typed_report)
    for _, said in brief.requirements:
        assert re.search(r"50(%| percentage points).* by sex|by sex.*50%", said)
    assert brief.privacy.startswith("Nothing limits")


def test_the_confusion_table_without_noise_is_scikit_learns():
    rows = table()
    run = fit(quick_job(epsilon=float("inf")), rows)
    expected = confusion_matrix(rows["y"], run.predict(rows)["prediction"])
    assert run.report["confusion"] == run.evaluate(rows)["confusion"] == expected.tolist()


@pytest.mark.parametrize("kind", ["linear", "additive"])
@pytest.mark.parametrize("classes", [2, 3])
def test_effects_are_what_a_value_does_to_the_score(kind, classes):
    rows = table(500, classes=classes)
    rows = rows.assign(pay=10 ** rows["score"], day=pd.to_datetime(rows["age"], unit="D"))
    more = {
        "pay": {"min": -10, "max": 1000, "scale": "log"},
        "day": {"min": date(1970, 1, 1), "max": date(1970, 4, 7)},
    }
    asked = job(classes=classes, data={"columns": COLUMNS | more}, strategy={"steps": 2})
    run = fit(asked.replace(model={"kind": kind}), rows, seed=0)
    effects = run.effects()
    assert list(effects["column"].unique()) == [*COLUMNS, *more]
    for column, own in effects.groupby("column"):
        own = own[own["class"] == "high"] if classes == 3 else own
        varied = pd.concat([rows[:1]] * len(own)).assign(**{column: own["value"].tolist()})
        logs = np.log(run.predict(varied, scores=True).filter(like="score_").to_numpy())
        scores = logs[:, 2] - logs.mean(axis=1) if classes == 3 else logit(np.exp(logs[:, 1]))
        assert np.ptp(scores - own["effect"].to_numpy()) < 1e-6 < np.ptp(scores)
    ends = effects.groupby("column")["value"].agg(["first", "last"])
    assert ends.loc["pay"].tolist() == pytest.approx([-10, 1000])
    assert ends.loc["day"].tolist() == [more["day"]["min"], more["day"]["max"]]


def test_a_network_has_no_effects():
    run = fit(job(strategy={"steps": 1}).replace(model={"kind": "mlp"}), table(100))
    with pytest.raises(UserError, match="act together"):
        run.effects()
    assert 'id="effects"' not in run.files()["report.html"]


def test_a_gap_to_the_rest_is_not_told_as_one_between_groups():
    run = fit(quick_job(PARITY | {"by": "region", "compare": "rest"}), table(100))
    ((_, said),) = Brief(run.job, run.typed_report).requirements
    assert "between each group by region and everyone else" in said
