"""Each site's own figures, from a training run, and what leaves a site for them."""

import math

import numpy as np
import pytest
from fairlearn.metrics import demographic_parity_difference
from sklearn.metrics import accuracy_score, roc_auc_score

from flower_raco import RaCO, UserError, fit, frontier, validate
from flower_raco.core.base import exact
from flower_raco.core.privacy.plan import Role
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.summation import Summation
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import PARITY, DeployedGrid, job, make_sites, quick_job, stop_after, table

SITES = [table(rows, seed) for seed, rows in enumerate([600, 1500, 3000])]
SITES[0] = SITES[0].assign(score=SITES[0]["score"] - 2 * (SITES[0]["sex"] == "F"))
ACROSS = {"kind": "accuracy_parity", "by": "@site", "bound": 0.5}


@pytest.mark.parametrize(
    "constraints", [[PARITY], [PARITY | {"within": "@site"}], [ACROSS, PARITY]], ids=str
)
def test_without_noise_each_sites_figures_are_those_of_its_rows(constraints):
    run = fit(quick_job(*constraints, epsilon=math.inf), SITES, by_site=True)
    for own, rows in zip(run.report["by_site"].values(), SITES, strict=True):
        predicted = run.predict(rows)
        labels, flagged = rows["y"] == "yes", predicted["prediction"] == "yes"
        (parity,) = own["constraints"]  # A constraint that compares sites has no figure at one.
        gap = demographic_parity_difference(labels, flagged, sensitive_features=rows["sex"])
        assert parity["estimate"] == pytest.approx(gap)
        assert own["accuracy"]["estimate"] == pytest.approx(accuracy_score(labels, flagged))
        auc = roc_auc_score(labels, predicted["probability_yes"])
        assert own["auc"]["estimate"] == pytest.approx(auc, abs=0.01)


def test_a_bound_that_is_met_overall_but_missed_at_a_site_is_warned_of():
    sites = [rows.assign(flag=np.where(rows["sex"] == "M", "yes", "no")) for rows in SITES]
    sites[1:] = [rows.assign(flag="no") for rows in sites[1:]]
    found = validate(job(PARITY | {"bound": 0.3}), sites, predictions="flag", by_site=True, seed=0)
    assert "is met over all sites together, but missed at 1." in found.report["warnings"][-1]


def test_every_site_noises_every_sites_coordinates_in_full():
    plan = make_plan(quick_job(federation={"by_site": True}), 4)
    release, model = plan.release(Role.EVALUATION), quick_job().model.build(plan.data)
    summation = Summation(encode(table(50), plan.data), model, plan, plan.strata, "2")
    broadcast = Broadcast(model.initial())
    own = summation.sums(release, broadcast, Randomness.for_use(0)) * exact.UNIT
    replies = [
        summation.noisy_sums(release, broadcast, plan.site_share, Randomness.for_use(seed))
        for seed in range(200)
    ]
    for name in ("sizes_by_site", "histogram_by_site", "scores_by_site"):
        span = plan.spans(release)[name]
        assert own[span].reshape(4, -1).any(axis=1).tolist() == [False, True, False, False]
        spreads = np.std(replies, axis=0)[span].reshape(4, -1).mean(axis=1)
        assert spreads == pytest.approx([spreads[1]] * 4, rel=0.15)
    assert (plan.is_masked, plan.shows_sites, plan.epsilon) == (True, True, 1)


def test_it_is_part_of_the_plan_and_is_off_by_default():
    assert not make_plan(quick_job(), 3).shows_sites
    assert make_plan(quick_job(PARITY | {"within": "@site"}), 3).shows_sites
    assert "by_site" not in fit(quick_job(), SITES[0], split=2).report


def test_a_stopped_run_resumes_with_its_figures_by_site(tmp_path):
    def run(**options):
        return fit(quick_job(), SITES, by_site=True, seed=0, **options).report["by_site"]

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=stop_after(6))
    assert run(out=tmp_path, resume=True) == run()


def test_a_site_that_drops_out_has_no_figures(tmp_path):
    paths = make_sites(tmp_path, dict(zip("abc", SITES, strict=True)))
    seen = []

    def meddle(index, message, deliver):
        seen.append(index)
        return None if index == 1 and seen.count(1) > 3 else deliver(message)

    asked = quick_job(federation={"sites": list("abc"), "min_sites": 2, "by_site": True})
    by_site = RaCO.from_job(asked).start(DeployedGrid(paths, meddle), patience=0).report["by_site"]
    records = {site: own["records"] for site, own in by_site.items()}
    assert records == pytest.approx({"a": 600, "c": 3000}, abs=590)  # The noise is not seeded.


@pytest.mark.integration
def test_a_networks_sites_are_measured_on_the_evaluation_split():
    asked = quick_job(epsilon=math.inf).replace(model={"kind": "mlp"})
    report = fit(asked, SITES, by_site=True, seed=0).report
    assert sum(own["records"] for own in report["by_site"].values()) == report["records_set_aside"]


def test_a_run_without_a_final_evaluation_by_strata_is_refused():
    with pytest.raises(UserError, match="qop gives no figures by site"):
        fit(job(strategy={"name": "qop"}), SITES, by_site=True)
    with pytest.raises(UserError, match="a frontier gives no figures by site"):
        frontier(quick_job(federation={"by_site": True}), SITES)
