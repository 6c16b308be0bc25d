"""Each row's reasons, and the bands of the effects."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from flower_raco import RaCOClassifier, Run, UserError, fit
from flower_raco.report.effect_plots import effects_plot
from flower_raco.report.effects import column_effects, with_noise
from flower_raco.report.explanation import consistent_means
from flower_raco.report.panels import FAINT
from flower_raco.report.plots import BLUE

from helpers import COLUMNS, ROOT, job, table

NO_NOISE = float("inf")
HIDDEN = COLUMNS | {"sex": COLUMNS["sex"] | {"feature": False}}


def by_substitution(run, training, rows, output):
    """Return each column's contribution: the output, less its mean over others' values there."""
    found = {}
    for name in run.job.data.features:
        swapped = [training.assign(**row.drop(name)) for _, row in rows.iterrows()]
        found[name] = [output(rows[at : at + 1]) - output(each) for at, each in enumerate(swapped)]
    return pd.DataFrame(found, index=rows.index)


@pytest.mark.parametrize(("kind", "classes"), [("linear", 2), ("additive", 2), ("additive", 3)])
def test_reasons_are_the_columns_that_raise_the_score_most_above_the_average(kind, classes):
    training = table(400, classes=classes)
    training.loc[::7, "age"] = np.nan
    asked = job(classes=classes, data={"columns": HIDDEN}, strategy={"steps": 4}, epsilon=NO_NOISE)
    run, rows = fit(asked.replace(model={"kind": kind}), training), training[:4]
    weights = run.parameters - (run.parameters.mean(axis=0) if classes > 2 else 0)
    for index, found in run.predict(rows, reasons=4).iterrows():
        own = weights[run.job.data.classes.index(found["prediction"]) if classes > 2 else 0, :-1]
        amounts = by_substitution(
            run, training, rows.loc[[index]], lambda t, own=own: (run.encode(t) @ own).mean()
        ).iloc[0]
        expected = amounts[amounts > 0].sort_values(ascending=False).index.tolist()
        assert found.filter(like="reason_").dropna().tolist() == expected
        assert pd.isna(found["reason_4"])


def test_a_regression_has_reasons():
    rows = table(3000).assign(y=lambda t: 2 * t["score"] - t["age"] / 20)
    run = fit(job(data={"classes": [], "range": [-12, 8]}, epsilon=8.0), rows, seed=0)
    new = rows[:2].assign(score=[3, -1], age=[70, 20])
    assert run.predict(new, reasons=1)["reason_1"].tolist() == ["score", "age"]


def test_the_bands_of_a_regression_are_about_as_wide_as_its_retrainings_vary():
    rows = table().assign(y=lambda t: 2 * t["score"] - t["age"] / 20)
    asked = job(data={"classes": [], "range": [-12, 8]})
    runs = [fit(asked, rows, seed=seed).effects().iloc[0] for seed in range(8)]
    effects, low, high = pd.DataFrame(runs)[["effect", "low", "high"]].to_numpy().T
    assert 0.5 < (high - low).mean() / (2 * 1.96 * effects.std(ddof=1)) < 2.5


def test_the_mean_row_gives_a_flat_shape_function_no_contribution():
    schema = job(data={"columns": {"age": COLUMNS["age"]}}).replace(model={"kind": "additive"}).data
    noisy = np.array([0.3, *np.full(9, 0.1), 0.1, 1])
    means = consistent_means(schema, noisy)
    flat = np.array([1, *-np.linspace(-1, 1, 9), 0, 0])
    assert flat @ means == pytest.approx(0, abs=1e-12)
    assert [means[0], means[1:10].sum()] == pytest.approx([0.3, 0.9], abs=1e-4)


def test_the_command_keeps_a_columns_name_as_text(cli, tmp_path):
    rows = table(500).rename(columns={"score": "=SUM(A1)"})
    fit(job(data={"columns": {"=SUM(A1)": COLUMNS["score"]}}), rows, seed=0, out=tmp_path / "run")
    rows[:2].assign(**{"=SUM(A1)": [3, -3]}).to_csv(tmp_path / "new.csv", index=False)
    printed = cli("predict", tmp_path / "run", tmp_path / "new.csv", "--reasons", 2).out
    reasons = pd.read_csv(io.StringIO(printed), keep_default_na=False).filter(like="reason")
    assert reasons.to_numpy().tolist() == [["'=SUM(A1)", ""], ["", ""]]


@pytest.fixture(scope="module")
def run():
    return fit(job(), table(), seed=0)


@pytest.mark.parametrize("count", [-1, 101, 1.5, True, "2"])
def test_a_bad_number_of_reasons_is_refused(run, count):
    with pytest.raises(UserError, match="reasons must be an integer from 0 to 100"):
        run.predict(table(5), reasons=count)


def test_a_run_of_an_earlier_release_has_no_bands_and_says_why_it_has_no_reasons():
    folder = ROOT / "tests" / "fixtures" / "format-1"
    stored = Run.load(folder / "finished")
    assert stored.effects()[["low", "high"]].isna().all(axis=None)
    with pytest.raises(UserError, match="from an earlier version"):
        stored.predict(folder / "north.csv", reasons=1)


def test_a_report_about_other_columns_gives_no_reasons_and_no_bands(run, tmp_path):
    run.save(tmp_path)
    (tmp_path / "report.json").write_text(json.dumps(run.report | {"feature_means": [1.0]}))
    with pytest.raises(UserError, match="match the job's columns"):
        Run.load(tmp_path)
    other = Run(run.job, run.state, run.report | {"effect_noise": {"age": [[0.1]]}}, run.history)
    assert other.effects()["low"].isna().all()


@pytest.mark.integration
def test_bands_cover_the_mean_of_retrainings_and_are_not_much_wider():
    rows, asked = table(), job().replace(model={"kind": "additive"})
    runs = [fit(asked, rows, seed=seed).effects()[["effect", "low", "high"]] for seed in range(20)]
    effects, low, high = np.transpose(runs, (2, 0, 1))
    mean, spread = effects.mean(axis=0), effects.std(axis=0, ddof=1)
    varies = spread > 1e-6
    assert ((low <= mean) & (mean <= high))[:, varies].mean() > 0.9
    assert np.median((high - low).mean(axis=0)[varies] / (2 * 1.96 * spread[varies])) < 1.8


def test_without_noise_a_band_has_no_width():
    effects = fit(job(strategy={"steps": 2}, epsilon=NO_NOISE), table(300)).effects()
    assert effects["low"].equals(effects["effect"])
    assert effects["high"].equals(effects["effect"])


def test_a_warm_starts_noise_stays_in_the_band(run):
    def width(each):
        return (each.effects()["high"] - each.effects()["low"]).mean()

    assert width(fit(job(), table(200, seed=1), start=run, seed=0)) > 0.9 * width(run)
    unknown = Run(run.job, run.state, run.report | {"effect_noise": {}}, run.history)
    assert np.isnan(width(fit(job(), table(200, seed=1), start=unknown, seed=0)))


def test_the_plot_keeps_bands_of_age_in_order_and_greys_what_may_be_zero():
    schema = job(data={"columns": {"age": {"bands": list(range(20, 70, 2))}}}).data
    weights = np.zeros((1, schema.width))
    weights[0, 25] = 2.6  # Each other band is then 0.1 below the mean, and this one 2.5 above it.
    plot = effects_plot(with_noise(column_effects(schema, weights), {"age": [[0.5] * 27]}), 0)
    labels = [*schema.columns["age"].categories, "(blank or other)"]
    figure = Figure()
    plot.draw(figure)
    assert [text.get_text() for text in figure.texts if text.get_text() in labels] == labels
    bars = {line.get_color(): len(line.get_xdata()) // 3 for line in figure.artists}
    assert (bars[BLUE], bars[FAINT]) == (1, 26)


def test_the_report_names_the_monotone_columns_and_warns_of_one_that_is_flat():
    ways = {"score": "decreasing", "age": "increasing"}
    columns = COLUMNS | {name: COLUMNS[name] | {"monotone": way} for name, way in ways.items()}
    found = fit(job(data={"columns": columns}), table(4000), seed=0)
    (warning,) = (each for each in found.report["warnings"] if "is flat" in each)
    assert warning.startswith("The effect of 'score' is flat")
    assert "never falls with any of: age." in found.files()["report.html"]


def test_the_classifier_gives_reasons_under_the_features_own_names():
    rows, bounds = table(4000), {"score": (-4, 4), "age": (18, 80)}
    model = RaCOClassifier(bounds=bounds, classes=["no", "yes"], random_state=0)
    model.fit(rows[["score", "age"]], rows["y"])
    reasons = model.reasons(pd.DataFrame({"score": [3, -3, -3], "age": [70, 70, 20]}, [9, 5, 7]), 2)
    assert reasons.index.tolist() == [9, 5, 7]
    assert reasons.to_numpy().tolist() == [["score", "age"], ["age", None], [None, None]]


def test_a_row_that_costs_decline_keeps_its_largest_reason_under_much_noise():
    asked, rows = job().replace(costs={"false_negative": 10}), table(3000, 1)
    found = fit(asked, table(400), seed=0)
    declined = found.predict(rows, reasons=1).query("prediction == 'yes'")
    found.report["feature_means_noise"] = 0.0
    largest = found.predict(rows, reasons=1)["reason_1"][declined.index]
    assert declined["reason_1"].tolist() == largest.tolist()


def test_a_constant_column_is_no_reason_in_a_regression_of_positive_amounts():
    rows = table(4000).assign(same=1, y=lambda found: 50 + 5 * found["score"])
    columns = {"score": COLUMNS["score"], "same": {"min": 0, "max": 10}}
    asked = job(data={"classes": [], "range": [20, 80], "columns": columns})
    for seed in range(4):
        reasons = fit(asked, rows, seed=seed).predict(rows.query("score < 0"), reasons=1)
        assert reasons["reason_1"].isna().all()
