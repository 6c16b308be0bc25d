"""One total covers a run, its descriptions and its earlier runs, and every output states it."""

import html
import json
import re
import shutil
from pathlib import Path

import onnx
import pytest

from flower_raco import PrivacyWarning, Run, adapt, describe, export_onnx, fit, frontier

from helpers import job, quick_job, stop_after, table

ROWS = table(500).assign(id=range(500))


def description(digit, epsilon=1.0, **more):
    return {"id": digit * 32, "epsilon": epsilon, "delta": 1e-5, **more}


def described(*descriptions, **settings):
    return quick_job(**settings).replace(descriptions=descriptions)


def page_of(result):
    return " ".join(html.unescape(result.files()["report.html"]).split())


def spent(text):
    """Each epsilon that the text gives as the privacy spent."""
    return set(re.findall(r"Privacy spent: (?:CONDITIONAL )?epsilon ([\d.]+),", text))


def without_lists(folder):
    """Take out the keys that a stored report may lack."""
    report = json.loads((folder / "report.json").read_text())
    for key in ("total", "anchor_run"):
        report.pop(key, None)
    if "start" in report:
        report["start"].pop("expenses", None)
        report["start"]["total"] |= {key: report["start"][key] for key in ("epsilon", "delta")}
    (folder / "report.json").write_text(json.dumps(report))
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run at epsilon 1, on a job from a description at epsilon 1."""
    folder = tmp_path_factory.mktemp("runs") / "first"
    fit(described(description("a")), ROWS, out=folder)
    return folder


def test_every_view_of_a_run_counts_its_description(first, cli):
    run = Run.load(first)
    page = page_of(run)
    assert "at most 88.1 times in 100" in page  # e^2 / (1 + e^2) is 0.8808.
    assert "gives this run's own epsilon 1, delta 1e-05" in page
    export_onnx(run, "model.onnx")
    metadata = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    for view in (page, repr(run), run._repr_html_(), metadata["privacy"]):
        assert spent(view) == {"2"}
    assert cli("plan", first / "job.toml").out.startswith("Epsilon 2, delta 2e-05")
    assert re.search(r"privacy +epsilon 2, delta 2e-05", cli("compare", first).out)
    assert (run.report["epsilon"], run.report["total"]["epsilon"]) == (1, 2)
    assert "with everything that it builds on epsilon 2, delta 2e-05" in page_of(adapt(run, ROWS))


def test_a_query_and_a_frontiers_points_count_the_description():
    asked = described(description("a", 0.5))
    found = describe(asked, ROWS)
    points = frontier(asked, ROWS, [0.1]).points.values()
    for result in (found, *points):
        assert spent(repr(result)) == spent(page_of(result)) == {"1.5"}
    assert spent(repr(fit(found.job, ROWS))) == {"2.5"}


@pytest.mark.parametrize(
    ("descriptions", "total"),
    [
        ([], 3),
        ([description("a")], 3),
        ([description("a"), description("a")], 3),
        ([description("b")], 4),
        ([description("a", 0.5)], 3.5),
    ],
)
@pytest.mark.integration
def test_a_warm_starts_description_counts_and_only_once(first, descriptions, total):
    run = fit(described(*descriptions), ROWS, start=first)
    assert spent(page_of(run)) == {f"{total:g}"}
    assert (run.report["total"]["epsilon"], run.report["start"]["total"]["epsilon"]) == (total, 2)


def test_a_description_counts_once_along_a_chain_and_through_a_checkpoint(first, tmp_path):
    second = fit(described(description("b", 0.25), epsilon=0.5), ROWS, start=first)
    asked, options = described(description("a")), {"start": second, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fit(asked, ROWS, progress=stop_after(2), **options)
    fit(asked, ROWS, resume=True, **options)
    third = Run.load(tmp_path)
    assert spent(page_of(third)) == {"3.75"}
    assert third.report["total"]["delta"] == pytest.approx(5e-5)


@pytest.mark.integration
def test_stored_reports_without_lists_are_added_up_too(first, tmp_path):
    stored = without_lists(shutil.copytree(first, tmp_path / "first"))
    assert spent(repr(fit(quick_job(), ROWS, start=stored))) == {"3"}
    fit(described(description("a")), ROWS, start=stored, out=tmp_path / "second")
    second = Run.load(without_lists(tmp_path / "second"))
    page = page_of(fit(quick_job(), ROWS, start=second))
    assert (spent(repr(second)), spent(page)) == ({"3"}, {"4"})
    assert "a description or an anchor that is not named here, that cost must be added" in page
    assert "plus any description or anchor that the earlier reports do not list" in page


def test_an_anchor_counts_with_what_it_builds_on(first, tmp_path):
    anchored = fit(job(strategy={"name": "qop", "anchor": str(first)}), ROWS, out=tmp_path)
    assert spent(page_of(anchored)) == {"3"}
    assert spent(repr(fit(quick_job(), ROWS, start=anchored))) == {"4"}
    unrecorded = Run.load(without_lists(Path(tmp_path)))
    assert "not counting 1 earlier run" in page_of(unrecorded)


def test_a_warm_start_that_was_not_private_is_left_out_but_its_earlier_runs_count(first):
    for start in (fit(quick_job(), ROWS, start=first, seed=0), adapt(first, ROWS)):
        with pytest.warns(PrivacyWarning):
            run = fit(quick_job(), ROWS, start=start)
        page = page_of(run)
        assert (spent(page), run.report["total"]) == ({"3"}, None)
        assert f"No epsilon holds for anyone in the run {start.report['training'][:12]}" in page
        assert "there is no limit" in page


@pytest.mark.parametrize(
    ("other", "limit"),
    [
        (description("b", person="id"), "the limit is not known"),
        (description("b", None), "there is no limit"),
    ],
)
def test_a_description_that_does_not_add_up_is_named_on_the_first_screen(other, limit):
    earlier = fit(described(description("a"), other), ROWS)
    for run, total in ((earlier, "2"), (fit(quick_job(), ROWS, start=earlier), "3")):
        first_screen = page_of(run).partition('id="verdicts"')[0]
        assert (spent(first_screen), run.report["total"]) == ({total}, None)
        assert "not counting 1 description" in first_screen
        assert limit in first_screen


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_resumed_run_counts_only_the_anchor_that_it_began_with(tmp_path, is_replaced):
    fit(quick_job(epsilon=8.0), ROWS, out=tmp_path / "anchor")
    anchored = job(strategy={"name": "qop", "anchor": str(tmp_path / "anchor")})
    with pytest.raises(KeyboardInterrupt):
        fit(anchored, ROWS, out=tmp_path / "run", progress=stop_after(1))
    if is_replaced:
        shutil.rmtree(tmp_path / "anchor")
        fit(quick_job(epsilon=0.1), ROWS, out=tmp_path / "anchor")
    run = fit(anchored, ROWS, out=tmp_path / "run", resume=True)
    assert run.report["total"] is None if is_replaced else spent(repr(run)) == {"9"}
