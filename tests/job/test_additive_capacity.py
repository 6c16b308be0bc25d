"""How many rows the additive model needs, and the warnings and drafts that follow from that."""

import math
import tomllib

import pytest
from dp_accounting import get_sigma_gaussian

from flower_raco.job.capacity import rows_for_additive_model
from flower_raco.tools.forecast import forecast

from helpers import PARITY, job, table


def additive(*constraints, **settings):
    return job(*constraints, **settings).replace(model={"kind": "additive"})


def test_the_rows_that_the_additive_model_needs_by_hand():
    """A row has 30 features and a squared norm of up to 7. The moments get 6 parts of 102.4."""
    sigma = get_sigma_gaussian(1, 1e-5) / math.sqrt(0.06 / 1.024)
    assert rows_for_additive_model(job(PARITY), 1) == pytest.approx(
        7 * sigma * math.sqrt(2 * 30), 1e-3
    )


def test_the_default_strategy_needs_no_warning_about_the_additive_model():
    assert "additive" not in str(forecast(additive(), 1, rows=100).warnings)
    assert "additive" in str(forecast(additive(strategy={"optimizer": "adam"}), 1, 100).warnings)


@pytest.mark.parametrize("name", ["adaptive-clipping", "qop"])
def test_the_plan_warns_of_shape_functions_that_would_be_noise(name):
    asked = additive(strategy={"name": name})
    assert forecast(asked, 1, rows=100_000).warnings == []
    assert "With 100, model.kind" in forecast(asked, 1, rows=100).warnings[0]
    assert "With fewer" in forecast(asked, 1, rows=None).warnings[0]
    assert "additive" not in str(forecast(job(strategy={"name": name}), 1, rows=100).warnings)


def test_the_plan_warns_of_features_too_many_to_whiten(cli, tmp_path):
    columns = {f"x{number}": {"min": 0, "max": 1} for number in range(201)}
    (tmp_path / "wide.toml").write_text(additive(data={"columns": columns}).to_toml())
    assert "too many features" in cli("plan", tmp_path / "wide.toml", "--rows", 10**8).out


@pytest.mark.parametrize(
    ("rows", "dropped", "kind"),
    [
        (10_000, [], "pairs"),
        (5000, [], "additive"),
        (300, [], None),
        (5000, ["score", "age"], None),
    ],
)
def test_init_drafts_the_additive_model_if_there_are_enough_rows(cli, rows, dropped, kind):
    table(rows).drop(columns=dropped).to_csv("a.csv", index=False)
    draft = tomllib.loads(cli("init", "a.csv", "--label", "y", "--group", "sex").out)
    assert draft.get("model", {}).get("kind") == kind


def test_init_drafts_no_pairs_for_a_rare_outcome(cli):
    rows = table(10_000)
    rows.assign(y=rows["y"].where(rows.index % 4 == 0, "no")).to_csv("a.csv", index=False)
    assert tomllib.loads(cli("init", "a.csv", "--label", "y").out)["model"]["kind"] == "additive"
