"""What the report says of a model whose prediction may be of little use."""

import pytest

from flower_raco import fit
from flower_raco.assessment.remarks import warnings_about
from flower_raco.assessment.results import ClassRates, Estimated

from helpers import job, table


def around(estimate, reach):
    return Estimated(
        estimate=estimate, interval=[max(estimate - reach, 0), min(estimate + reach, 1)]
    )


def said(share, flagged, reach, accuracy, auc):
    """Return the warnings if `share` of the rows are `yes`, and `flagged` are predicted so."""
    classes = [
        ClassRates(
            value=value,
            share=around(own, reach),
            predicted=around(rate, reach),
            recall=around(0, 1),
        )
        for value, own, rate in (("no", 1 - share, 1 - flagged), ("yes", share, flagged))
    ]
    return " ".join(warnings_about(around(accuracy, reach), classes, auc and around(*auc)))


@pytest.mark.parametrize(
    ("share", "flagged", "reach", "is_shown"),
    [
        (0.3, 0.0, 0.005, True),
        (0.3, 1.0, 0.005, True),
        (0.3, 0.0, 0.1, False),
        (0.3, 0.2, 0.3, False),
        (0.002, 0.0015, 0.0005, False),
    ],
)
def test_a_model_is_called_constant_only_where_that_is_shown(share, flagged, reach, is_shown):
    assert ("The model is constant" in said(share, flagged, reach, 0.5, None)) == is_shown


@pytest.mark.parametrize("flagged", [0.0, 0.25])
@pytest.mark.parametrize(
    ("auc", "words"), [((0.87, 0.03), "do rank"), ((0.7, 0.3), "is uncertain")]
)
def test_a_ranking_that_may_be_useful_is_not_dismissed(flagged, auc, words):
    text = said(0.02, flagged, 0.001, 0.98 - flagged, auc)
    assert words in text
    assert not any(each in text for each in ("no better", "no use", "constant"))


def test_a_ranking_that_is_shown_to_be_weak_excuses_nothing():
    assert "no better than" in said(0.02, 0.25, 0.001, 0.73, (0.52, 0.03))
    assert "The model is constant" in said(0.02, 0.0, 0.001, 0.98, (0.52, 0.03))


def test_the_report_and_an_evaluation_both_consult_the_auc():
    rows = table(20_000)
    rows = rows[(rows["y"] == "no") | (rows.index % 10 == 0)]
    run = fit(job({"kind": "recall", "bound": 0.8}), rows, seed=0)
    for (warning,) in (run.report["warnings"], run.evaluate(rows)["warnings"]):
        assert "The probabilities do rank the records" in warning
