"""report.html in a real browser, and users' text in every output."""

import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from flower_raco import Run, UserError, describe, fit

from helpers import COLUMNS, PARITY, job, quick_job, table

SCRIPT = "</td><script>document.title='run'</script>"
GROUPS = ["[/red]$\\frac$", SCRIPT]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = table(8000).replace({"no": "<b>", "yes": "=1+1", "F": GROUPS[0], "M": GROUPS[1]})
    rows.to_csv(folder / "rows.csv", index=False)
    data = {"classes": ["<b>", "=1+1"], "columns": COLUMNS | {"sex": {"categories": GROUPS}}}
    named = {"kind": "recall", "by": "sex", "bound": 0.8, "name": "[bold]$\\x$ <i>\x1b[2J \u75c5"}
    fit(job(PARITY, named, data=data), rows, held_out=rows.head(3000), out=folder / "run")
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def images(self):
        """Each image's alternative text, and the labels that its SVG draws."""
        images = [attributes for _, attributes in self.tags if "src" in attributes]
        files = [unquote(each["src"].removeprefix("data:image/svg+xml,")) for each in images]
        labels = [ElementTree.fromstring(file).iterfind(".//{*}text") for file in files]
        return [(i["alt"], [t.text for t in ts]) for i, ts in zip(images, labels, strict=True)]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
@pytest.mark.integration
def test_the_page_in_chromium(folder, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    address = (folder / "run" / "report.html").as_uri()
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", address]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page, report = Page(dom), Run.load(folder / "run").report
    sections = [attributes["id"] for tag, attributes in page.tags if tag == "section"]
    expected = "brief verdicts scores confusion rates effects curves privacy signing"
    assert sections == expected.split()
    assert "<title>Training report</title>" in dom
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(
        words in page.text for words in (SCRIPT, "<b>", "=1+1", "What is not covered", "held-out")
    )
    for entry in report["constraints"]:
        assert re.search(
            rf"{entry['estimate']:.3f}\s+[\d.]+ to [\d.]+\s+{entry['verdict']}", page.text
        )
    (_, scores), (alt, effects), (_, curves) = page.images
    assert {"ROC curve", "Precision against recall", "Calibration"} <= set(scores)
    assert {*COLUMNS, GROUPS[0]} <= set(effects)
    assert all(group in alt for group in GROUPS)
    assert any("[bold]$\\x$ <i>" in label for label in curves)


def test_the_page_can_be_made_again_from_the_released_files_alone(folder):
    again = Run.load(folder / "run").files()["report.html"]
    assert again == (folder / "run" / "report.html").read_text(encoding="utf-8")


def test_a_page_limits_its_bars_and_gives_long_labels_in_full_as_alternative_text():
    values = [f"a category with a very long name, number {number}" for number in range(30)]
    rows = table(300).assign(kind=np.resize(values[:12], 300))
    asked = job(data={"columns": {"kind": {"categories": values}}}, epsilon=float("inf"))
    ((alt, labels),) = Page(describe(asked, rows).files()["report.html"]).images
    assert [value for value in values if f"{value} 8.3%" in alt] == values[:12]
    assert {"a category w…, number 11", "8.3%", "and 18 rarer"} <= set(labels)


def test_labels_stay_text_in_the_terminal_and_in_a_spreadsheet(cli, folder):
    shown = cli("evaluate", folder / "run", folder / "rows.csv").out
    assert "[bold]$\\x$ <i>\\x1b[2J" in shown
    predicted = pd.read_csv(io.StringIO(cli("predict", folder / "run", folder / "rows.csv").out))
    assert set(predicted["prediction"]) == {"<b>", "'=1+1"}
    assert set(Run.load(folder / "run").predict(folder / "rows.csv")["prediction"]) == {
        "<b>",
        "=1+1",
    }


def test_a_notebook_shows_the_summary_and_the_curves(folder):
    run = Run.load(folder / "run")
    summary = Page(run._repr_html_())
    assert "Privacy spent: epsilon 1" in summary.text
    assert "i" not in {tag for tag, _ in summary.tags}
    assert "demographic parity by sex" in repr(run)
    accuracy, gap, *others = run.plot().axes
    assert list(accuracy.lines[0].get_ydata()) == list(run.history["accuracy"])
    assert list(gap.lines[1].get_ydata()) == [0.05, 0.05]
    assert len(others) == 5


def test_the_page_flags_a_constant_model_and_a_seed():
    run = fit(job({"kind": "coverage", "bound": 1.0}), table(8000), seed=0)
    text = Page(run.files()["report.html"]).text
    assert "The model is constant" in text
    assert "NOT PRIVATE" in text
    assert "This is differential privacy" not in text


def test_a_report_with_half_an_interval_is_refused(tmp_path):
    report = fit(quick_job(), table(200), out=tmp_path).report
    report["accuracy"]["interval"].pop()
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(UserError, match="interval"):
        Run.load(tmp_path)


def test_hundreds_of_classes_are_assessed_as_by_hand():
    labels = np.arange(600) % 200
    rows = pd.DataFrame({"x": labels // 50, "y": labels})
    data = {"classes": list(range(200)), "columns": {"x": {"categories": [0, 1, 2, 3]}}}
    run = fit(job(data=data, strategy={"steps": 2}), rows, seed=0)
    predicted, found = run.predict(rows)["prediction"], run.evaluate(rows)["classes"]
    for value in {*predicted, 199}:
        is_predicted, entry = predicted == value, found[value]
        assert entry["predicted"]["estimate"] == pytest.approx(is_predicted.mean())
        assert entry["recall"]["estimate"] == pytest.approx(is_predicted[labels == value].mean())
    with pytest.raises(UserError, match="between 2 and 1,000"):
        job(data=data | {"classes": list(range(1001))})
