"""Bounds on new records from the same source as the training records."""

import re

import numpy as np
import pytest
from scipy.stats import binomtest

from flower_raco import FalseNegativeRate, Run, UserError, fit, rate
from flower_raco.constraints import resolution
from flower_raco.constraints.estimate import MISS_PROBABILITY, estimate
from flower_raco.constraints.histogram import NoisyHistogram, fit_of
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.tools.forecast import forecast

from helpers import PARITY, job, table

MISSES = {"kind": "false_negative_rate", "bound": 0.2}
OWN = {"on": "records"}


def test_without_noise_or_fitting_the_interval_is_wilsons():
    (constraint,) = job(MISSES).inequalities([])
    found = estimate(constraint, NoisyHistogram(np.array([[50.0, 9.0], [3.0, 37.0]]), 0, 0))
    expected = binomtest(3, 40).proportion_ci(1 - MISS_PROBABILITY, method="wilson")
    assert (found.low, found.high) == pytest.approx(expected)


def test_noise_sampling_and_fitting_add_up_by_hand():
    """Of 400 with the label, half are missed. Twenty numbers were fitted to 900 records.

    The count of misses has noise of 30, and sampling error of 10, which the fitting doubles.
    """
    histogram = NoisyHistogram(np.full((2, 2), 200.0), 30 * 2**0.5, 0, fit_of(20, 900))
    plain, new = job(MISSES | OWN, MISSES).inequalities([])
    assert resolution.standard_errors(plain, histogram) == pytest.approx(30 / 400)
    assert resolution.standard_errors(new, histogram) == pytest.approx((30**2 + 20**2) ** 0.5 / 400)


def test_a_rate_that_reads_no_label_is_widened_less():
    (constraint,) = job({"kind": "positive_rate", "bound": 0.5}).inequalities([])
    histogram = NoisyHistogram(np.full((2, 2), 100.0), 0, 0, fit=2.0)
    assert resolution.standard_errors(constraint, histogram) == pytest.approx(2 * 0.5 / 400**0.5)


def test_noisy_samples_intervals_cover_the_population():
    (constraint,), rng = job(PARITY).inequalities([]), np.random.default_rng(0)
    shares = np.array([[0.25, 0.03], [0.05, 0.07], [0.25, 0.1], [0.05, 0.2], [0, 0], [0, 0]])
    gap, covered = 0.3 / 0.6 - 0.1 / 0.4, 0
    for _ in range(300):
        mass = rng.multinomial(1500, shares.ravel()).reshape(6, 2)
        centred, sizes = mass + rng.normal(0, 5, (6, 2)), mass.sum(1) + rng.normal(0, 8, 6)
        (found,) = estimate_all([constraint], NoisyHistogram.released(centred, sizes, 5, 8))
        covered += found.low <= gap <= found.high
    assert 285 <= covered < 300


def test_a_model_that_could_overfit_keeps_its_bound_on_new_records():
    """A hundred codes that mean nothing give the model much to fit to 1,500 rows."""

    def rows(count, seed):
        return table(count, seed).assign(code=np.random.default_rng(seed).integers(100, size=count))

    columns = {"score": {"min": -4, "max": 4}, "code": {"categories": list(range(100))}}
    others, misses = rows(20_000, 99), {}
    for on in ("records", "population"):
        asked = job(MISSES | {"on": on}, data={"columns": columns}, epsilon=100.0)
        runs = [fit(asked, rows(1500, seed), seed=seed) for seed in range(3)]
        misses[on] = [run.evaluate(others)["constraints"][0]["estimate"] for run in runs]
    assert max(misses["population"]) <= 0.2 < min(misses["records"])
    for run, missed in zip(runs, misses["population"], strict=True):
        low, high = run.report["constraints"][0]["interval"]
        assert low <= missed <= high


def test_the_report_says_whom_each_verdict_is_about(tmp_path):
    own = rate("yes") <= 0.9
    constraints = own.for_records(), FalseNegativeRate(bound=0.5), own.for_population()
    asked = job(*constraints, strategy={"steps": 4})
    fit(asked, table(), out=tmp_path, seed=0)
    run = Run.load(tmp_path)
    assert [each["on"] for each in run.report["constraints"]] == ["records", *["population"] * 2]
    assert run.job.constraints == asked.constraints
    assert (str(run).count("  these records"), str(run).count("  new records")) == (1, 2)
    assert (tmp_path / "report.html").read_text().count("<td>new records</td>") == 2
    with pytest.raises(UserError, match="must be 'records' or 'population'"):
        job(MISSES | {"on": "everyone"})


def test_an_undecided_verdict_has_the_training_metric_and_what_would_decide_it():
    asked, rows = job(PARITY | {"bound": 0.03}, epsilon=100.0), table()
    run = fit(asked, rows, seed=0)
    (entry,) = run.report["constraints"]
    assert (entry["verdict"], entry["on_records"]["verdict"]) == ("undecided", "met")
    low, high = entry["on_records"]["interval"]
    assert low <= run.evaluate(rows)["constraints"][0]["estimate"] <= high < entry["interval"][1]
    assert "On the training records the estimate is" in " ".join(str(run).split())
    assert "epsilon" not in entry["advice"]  # Less noise would not help.
    times = float(re.search(r"about (\S+) times as many records", entry["advice"])[1])
    (larger,) = fit(asked, table(round(times * len(rows))), seed=0).report["constraints"]
    assert (larger["verdict"], "on_records" in larger) == ("met", False)


def test_the_plan_gives_the_group_size_by_hand():
    """Without noise, 3.5 deviations of a rate of 0.2 must fit into half of that bound."""
    asked = job(MISSES, epsilon=float("inf"))
    found = forecast(asked, sites=1, rows=None)
    assert found.constraints[0].smallest_group == pytest.approx(0.2 * 0.8 * (3.5 / 0.1) ** 2, abs=1)
    assert "give --rows" in found.warnings[0]
    # All twelve features may be free, which with a hundred rows widens the error 2.8 times.
    few = forecast(asked, sites=1, rows=100).as_json()
    assert few["constraints"][0]["smallest_group"] == pytest.approx(2.8**2 * 196, abs=5)
    assert (few["constraints"][0]["on"], few["warnings"]) == ("population", [])
