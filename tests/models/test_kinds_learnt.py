"""Training on special values, ranges of codes, lists and units, against the known true risks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from flower_raco import Job, Run, UserError, adapt, fit
from flower_raco.analyses.strategy import strategy_for
from flower_raco.core.records.encoding import ParsedTable, encode
from flower_raco.core.records.records import Records
from flower_raco.core.site import deadlines
from flower_raco.core.site.approvals import Approvals
from flower_raco.core.site.site_file import SiteFile
from flower_raco.job.planning import make_plan
from flower_raco.queries.asking import QueryCoordinator
from flower_raco.run.anchor import anchor_of
from flower_raco.run.warm_start import WarmStart
from flower_raco.strategies.qop.published import ConditionalPlan

from helpers import DeployedGrid, Serving, edit, job, make_sites, stop_after
from kinds import CHAPTERS, CODES, COLUMNS, DRUGS, SPECIAL, kinds_job, kinds_table

pytestmark = pytest.mark.filterwarnings("error::flower_raco.DataWarning")

ROWS, NEW = kinds_table(5000), kinds_table(300, seed=1)
COST = {"label": "cost", "classes": (), "range": [30, 170], "unit": "$"}
QOP = {"name": "qop"}
PARITY = {"kind": "demographic_parity", "by": "code", "bound": 0.15}


def logit(run, **cells):
    """Return the model's output for a fixed row with some cells changed."""
    return run._logits(ParsedTable(NEW[:1].assign(**cells), run.job.data).inputs())[0, 0]


def assert_unseen_values_are_neutral(run, within):
    """An unseen special value counts as the mean amount, and an unseen listed value as nothing."""
    mean = ROWS["visits"][ROWS["visits"] >= 0].mean()
    assert logit(run, visits=-7) == pytest.approx(logit(run, visits=mean), abs=within)
    assert logit(run, drugs="statin;unused") == pytest.approx(logit(run, drugs="statin"), abs=1e-6)


@pytest.fixture(scope="module")
def trained():
    return fit(kinds_job(epsilon=8.0), ROWS, seed=0)


def test_the_effects_and_risks_are_the_true_ones(trained):
    effects = trained.effects().set_index(["column", "value"])["effect"].to_dict()
    truth = {("visits", code): effect - 1.25 for code, effect in SPECIAL.items()}  # 10 adds 1.25.
    truth |= {("drugs", name): effect for name, effect in DRUGS.items()}
    truth |= {("code", name): effect for name, effect in CHAPTERS.items()}
    truth |= {("left", COLUMNS["left"]["special"][0]): -1, ("usage", 100): 1}
    assert {key: effects[key] for key in truth} == pytest.approx(truth, abs=0.3)
    assert np.abs(trained.risk(NEW) - expit(NEW["logit"])).mean() < 0.03
    assert_unseen_values_are_neutral(trained, 0.05)
    assert "visits: special values" in trained.files()["report.html"]


@pytest.mark.parametrize("kind", ["linear", "additive"])
@pytest.mark.parametrize("indicators", [True, False])
def test_an_effect_is_what_its_value_adds_to_the_logit(trained, kind, indicators):
    asked = kinds_job().replace(model={"kind": kind, "indicators": indicators})
    weights = np.random.default_rng(0).normal(size=(1, asked.data.width))
    run = Run(asked, weights, trained.report, trained.history)
    effects = run.effects().set_index(["column", "value"])["effect"].to_dict()
    for code in (-9, -8, -7, 20):
        added = logit(run, visits=code) - logit(run, visits=10)
        assert effects["visits", code] == pytest.approx(added, abs=1e-5)
    added = logit(run, drugs="statin;insulin") - logit(run, drugs="statin")
    assert effects["drugs", "insulin"] == pytest.approx(added, abs=1e-5)


@pytest.mark.parametrize("model", [{}, {"kind": "additive"}, {"indicators": False}])
def test_a_regression_learns_them_from_a_label_with_a_unit(model):
    rows = ROWS if model.get("indicators", True) else ROWS.dropna()
    run = fit(kinds_job(data=COST, epsilon=30.0).replace(model=model), rows, seed=0)
    new = NEW.dropna()
    assert np.abs(run.predict(new)["prediction"] - (100 + 10 * new["logit"])).mean() < 1
    assert_unseen_values_are_neutral(run, 0.5)


@pytest.mark.parametrize(
    "strategy",
    [
        QOP,
        {"name": "adaptive-clipping", "steps": 40, "sample_rate": 0.2},
        {"variant": "published", "steps": 40, "sample_rate": 0.2},
    ],
)
@pytest.mark.integration
def test_every_other_strategy_learns_them(strategy):
    run = fit(kinds_job(strategy=strategy, data={"rows": 5000}, epsilon=30.0), ROWS, seed=0)
    found = run._logits(encode(NEW, run.job.data).inputs)[0]
    assert np.corrcoef(found, NEW["logit"])[0, 1] > 0.95
    assert logit(run, visits=-8) < logit(run, visits=5) < logit(run, visits=-9)


def test_the_published_qop_calibrates_its_noise_for_a_full_list():
    strategy = QOP | {"variant": "published", "assume_interpolation": True}
    asked = kinds_job(strategy=strategy, data=COST | {"rows": 500})
    plan = ConditionalPlan(asked.data, 1.0, 1e-5, asked.strategy, anchor_of(asked)[0])
    assert plan.assumed.smoothness == pytest.approx(5 + 3 + 1)  # Columns, the list, the constant.
    assert fit(asked, ROWS[:500], seed=0).predict(NEW)["prediction"].between(30, 170).all()


def test_adapting_learns_them_and_leaves_unseen_values_neutral(trained):
    run = Run(trained.job, 0 * trained.parameters, trained.report, trained.history)
    adapted = adapt(run, ROWS)
    assert np.abs(adapted.risk(NEW) - expit(NEW["logit"])).mean() < 0.04
    assert_unseen_values_are_neutral(adapted, 1e-4)


def test_gathered_codes_are_the_groups_of_a_constraint():
    run = fit(kinds_job(PARITY, epsilon=8.0), ROWS, split=2, seed=0)
    positive, groups = run.predict(ROWS)["prediction"] == "yes", ROWS["code"].map(CODES)
    gap = np.ptp(positive.groupby(groups).mean())
    assert gap < 0.17
    assert run.evaluate(ROWS)["constraints"][0]["estimate"] == pytest.approx(gap)
    with pytest.raises(UserError, match="'drugs' is a list"):
        kinds_job(PARITY | {"by": "drugs"})


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_a_warm_start_or_an_anchor_may_differ_in_its_indicators_of_blanks(tmp_path, kind):
    asked = kinds_job(data=COST, strategy=QOP, epsilon=np.inf).replace(model={"kind": kind})
    without = asked.with_changes(["model.indicators=false"])
    for name, (was, now) in {"added": (without, asked), "removed": (asked, without)}.items():
        earlier = fit(was, ROWS[:500], out=tmp_path / name)
        rows = NEW if now is asked else NEW.dropna()
        starts = [anchor_of(now.replace(strategy=QOP | {"anchor": str(tmp_path / name)}))]
        if now is asked:
            starts.append(WarmStart.of(earlier).parameters(now.model.build(now.data), now.data))
        expected = earlier._logits(encode(rows, was.data).inputs)[0]
        for start in starts:
            np.testing.assert_allclose(
                encode(rows, now.data).inputs.dense() @ start[0], expected, 1e-5
            )


def test_a_warm_start_names_a_changed_special_value(trained):
    columns = COLUMNS | {"visits": COLUMNS["visits"] | {"special": [-8, -9, -7]}}
    with pytest.raises(UserError, match=r"special: -9, -8, -7\] and is .*special: -8, -9, -7"):
        fit(kinds_job(data={"columns": columns}), ROWS[:50], start=trained)


def test_a_stopped_run_resumes_and_a_saved_one_predicts_the_same(tmp_path):
    star = {"from": "code", "categories": {"a": [{"exactly": "V*"}, 460], "b": "*"}}
    asked = kinds_job(data={"columns": COLUMNS | {"star": star}}, strategy={"steps": 4})
    rows, options = ROWS[:500], {"out": tmp_path, "seed": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(asked, rows, progress=stop_after(2), **options)
    fit(asked, rows, resume=True, **options)
    pd.testing.assert_frame_equal(
        Run.load(tmp_path).predict(NEW), fit(asked, rows, seed=0).predict(NEW)
    )
    assert Job.load(tmp_path / "job.toml").data == asked.data


def test_a_run_stored_with_a_plain_star_keeps_it_literal(tmp_path):
    grades = {"top": [{"exactly": "A*"}], "rest": "*"}
    rows = pd.DataFrame({"grade": ["A*", "A", "B"] * 100, "y": ["yes", "no", "no"] * 100})
    fit(
        job(data={"columns": {"grade": {"categories": grades}}}, epsilon=np.inf), rows, out=tmp_path
    )
    edit(tmp_path / "job.toml", '{ exactly = "A*" }', '"A*"')  # As before there were prefixes.
    assert list(Run.load(tmp_path).predict(rows)["prediction"]) == list(rows["y"])


@pytest.mark.integration
def test_a_real_site_checks_approves_and_serves_them_in_its_own_words(cli, tmp_path):
    rows = ROWS[:1000]
    own = rows.assign(drugs=rows["drugs"].str.replace(";", "|").str.replace("aspirin", "ASS"))
    (path,) = make_sites(tmp_path, {"a": own}, epsilon=60.0).values()
    entry = 'drugs = { separator = "|", spellings = { aspirin = ["ASS"] } }'
    formats = 'date_format = ["%Y%m%d", "%d%b%Y"]'
    edit(path, "# sex = ", f"{entry}\n# sex = ")
    edit(path, "max_rows = 100000", "max_rows = 1000")
    path.write_text(f"{formats}\n{path.read_text()}")
    asked = kinds_job(data=COST, federation={"sites": 1}, epsilon=50.0)
    Path("job.toml").write_text(asked.to_toml())
    checked = cli("site", "check", "job.toml", "--site", path)
    assert checked.status == 0, checked
    assert "drugs" not in checked.err
    approved = cli("site", "approve", "job.toml", "--site", path, "--yes")
    assert approved.status == 0, approved
    for phrase in ("special: -9, -8, -7", "up to 3 of", "codes that start with '250'"):
        assert phrase in " ".join(approved.out.split())
    (approval,) = Approvals(SiteFile.load(path).serve.approvals).all()
    stored, clean = Records.load(approval.snapshot("training")), encode(rows, asked.data)
    np.testing.assert_array_equal(stored.inputs, clean.inputs)
    run = strategy_for(asked).start(DeployedGrid({"a": path}, app=Serving()))
    added = logit(run, drugs="aspirin;statin") - logit(run, drugs="statin")
    # A real site's noise is not seeded, and gives this effect a standard deviation of 1.5.
    assert added == pytest.approx(10 * DRUGS["aspirin"], abs=7.5)
    seeded = fit(asked, path, seed=0)
    added = logit(seeded, drugs="aspirin;statin") - logit(seeded, drugs="statin")
    assert added == pytest.approx(10 * DRUGS["aspirin"], abs=3)


@pytest.mark.parametrize("query", [None, "describe", "synthesize"])
def test_a_sites_timing_run_has_rows_as_large_as_real_ones(query):
    asking = query and QueryCoordinator(query, kinds_job())
    asked = asking.job if asking else kinds_job().replace(model={"kind": "additive"})
    plan = make_plan(asked, 1, **({"stages_with": asking.stages} if asking else {}))
    real, timed = encode(NEW, plan.data), deadlines._synthetic(plan.data, len(NEW), False)
    assert timed.inputs.numbers.shape == real.inputs.numbers.shape
    assert timed.inputs.places.shape == real.inputs.places.shape
    assert list(timed.codes) == list(real.codes)
    deadlines.warm_up(plan, asked.model.build(plan.data))
