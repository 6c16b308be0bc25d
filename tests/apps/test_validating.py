"""Validations on serving sites, as real processes too, and under Flower's apps."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict

from flower_raco import UserError, fit, simulation_apps, validate
from flower_raco.analyses.validated_model import ValidatedModel
from flower_raco.analyses.validation import Validator
from flower_raco.audit.audit import audit
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.job.planning import make_plan
from flower_raco.transport.in_process import InProcessGrid
from simulations.flower_processes import Flower

from helpers import (
    PARITY,
    DeployedGrid,
    Serving,
    edit,
    job,
    make_sites,
    quick_job,
    statement,
    table,
)

NAMES = ["north", "south"]


def scored(rows, seed):
    rows = table(rows, seed)
    return rows.assign(vendor=1 / (1 + np.exp(1.6 - 2 * rows["score"])))


def small_sites(folder):
    paths = make_sites(folder, {"north": scored(2000, 0), "south": scored(4000, 1)})
    for path in paths.values():
        edit(path, "max_rows = 100000", "max_rows = 4000")
    return paths


@pytest.mark.integration
def test_serving_sites_validate_a_vendors_scores_and_then_a_run(cli, tmp_path):
    (tmp_path / "job.toml").write_text(job(PARITY, federation={"sites": NAMES}).to_toml())
    fit(quick_job(), table(4000, 5), out=tmp_path / "run")
    tasks = {
        "scores": ("--scores", "vendor", "--by-site"),
        "of_run": ("--run", "run", "--no-labels"),
    }
    with Flower(tmp_path, runs_apps=False) as flower:
        sites = small_sites(flower.folder)
        for name, path in sites.items():
            link = f'superlink = "{flower.address}"\ncertificate = "../ca.crt"\nmax_rows'
            edit(path, "max_rows", link)
            flower.register(path)
            flower.serve(name, path)
        for out, flags in tasks.items():
            task = "job.toml", "validate", *flags
            for path in sites.values():
                assert cli("site", "approve", *task, "--site", path).status == 0
            flower.call("flower-raco", "coordinate", *task, "--out", out, *flower.link_options)
    vendor, of_run = (json.loads((tmp_path / out / "report.json").read_text()) for out in tasks)
    # The noise is not seeded, so the tolerances are wide.
    assert vendor["auc"]["estimate"] == pytest.approx(0.865, abs=0.06)
    assert vendor["by_site"]["south"]["records"] == pytest.approx(4000, abs=300)
    assert (vendor["exchanges"], vendor["constraints"][0]["verdict"]) == (3, "missed")
    assert (of_run["exchanges"], len(of_run["drift"]["shares"]) > 3) == (2, True)
    for path in sites.values():
        charged = [charge.training for charge in statement(path).charges]
        assert sorted(charged) == sorted([vendor["training"], of_run["training"]])


def test_an_approval_shows_and_binds_the_columns_the_threshold_and_the_figures_by_site(
    cli, tmp_path
):
    paths, asked = small_sites(tmp_path), job(PARITY, federation={"sites": NAMES})
    Path("job.toml").write_text(asked.to_toml())
    for path in paths.values():
        flags = "--scores", "vendor", "--threshold", 0.3, "--by-site", "--site", path
        shown = " ".join(cli("site", "approve", "job.toml", "validate", *flags).out.split())
    for part in ("a model's scores", "threshold of 0.3", "SHOWN TO THE OTHERS", "is conditional"):
        assert part in shown
    assert "region" not in shown
    grid = DeployedGrid(paths, app=Serving())
    for other, threshold in ((asked, 0.3), (asked.with_figures_by_site(), 0.4)):
        model = ValidatedModel.of(scores="vendor", threshold=threshold)
        with pytest.raises(UserError, match="not approved"):
            Validator(other, model).run(grid, Waiting(0), None)
    assert "needs the word validate" in cli("site", "approve", "job.toml", *flags).err


def test_a_plan_cannot_ask_for_the_features_or_gradients_of_an_external_model():
    validator = Validator(job(), ValidatedModel.of(scores="vendor"))
    plan = make_plan(validator.job, 1, None, validator.stages)
    for statistic in ("gradient", "means", "soft_histogram"):
        with pytest.raises(ValueError, match="a validation cannot release"):
            Plan.from_text(plan.text.replace('"histogram"', f'"{statistic}"'))


def test_a_simulation_validates_as_one_process_does(tmp_path):
    asked, rows = job(PARITY, federation={"by_site": True}), scored(3000, 0)
    server, client = simulation_apps(asked, lambda _: rows)
    config = {"query": "validate", "scores": "vendor", "threshold": 0.3, "run": ""}
    config |= {"data": "rows", "seed": 3, "out": str(tmp_path / "out")}
    grid = InProcessGrid(
        lambda sent, own: client(sent, replace(own, run_config=config, run_id=23)), 2
    )
    server(grid, Context(23, 0, {}, RecordDict(), config))
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    expected = validate(asked, rows, scores="vendor", threshold=0.3, split=2, seed=3).report
    assert all(report[key] == expected[key] for key in ("constraints", "auc", "by_site"))


def audited(person=None, sites=2, **options):
    asked = job(PARITY, data={"person": person}, federation={"by_site": True})
    validator = Validator(asked, ValidatedModel.of(**options or {"scores": "vendor"}))
    return audit(validator.job, sites, rounds=80, stages=validator.stages, crowd=200)


@pytest.mark.integration
@pytest.mark.parametrize("options", [{}, {"person": "id"}, {"predictions": "flag", "sites": 3}])
def test_an_honest_validation_passes_the_audit_and_most_of_its_epsilon_is_found(options):
    assert 0.7 <= audited(**options).audited_epsilon <= 1


@pytest.mark.integration
@pytest.mark.parametrize(
    "statistic",
    ["group_scores", "score_positions", "sizes_by_site", "histogram_by_site", "scores_by_site"],
)
def test_the_audit_catches_a_new_sum_with_too_small_a_sensitivity(monkeypatch, statistic):
    own = STATISTICS[statistic].sensitivity
    monkeypatch.setattr(STATISTICS[statistic], "sensitivity", lambda *given: own(*given) / 6)
    assert audited().is_exceeded
