"""The manual's own examples, run as they are written."""

import gzip
import html
import os
import re
import runpy
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tomllib
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from scipy.special import expit

from flower_raco import Job, Privacy, RaCO, Run, fit
from flower_raco.constraints.registry import CONSTRAINTS
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.spec.schema import Schema

from helpers import ROOT, DeployedGrid, blocks, edit, make_sites, quick_job, table, write_loans

SHELL_PAGES = "drafting", "usage", "predicting", "updating", "queries"
PYTHON_PAGES = "privacy", "constraints", "models", "pairs", "scikit-learn", "queries"


@pytest.mark.integration
def test_the_readme_and_the_manuals_examples_run(cli, monkeypatch):
    monkeypatch.setattr("flower_raco.queries.synthesize.mixture.FIT_STEPS", 20)
    Path("job.toml").write_text(blocks("README.md", "toml")[0])
    for seed, name in enumerate(["north", "south", "new", "test"]):
        write_loans(f"{name}.csv", seed)
    pages = "README.md", *(f"docs/{name}.md" for name in SHELL_PAGES)
    lines = "".join(block for page in pages for block in blocks(page, "sh")).splitlines()
    commands = [line.split(">")[0] for line in lines if line.startswith("flower-raco")]
    assert [cli(*shlex.split(line, comments=True)[1:]).status for line in commands] == [0] * 22
    for page in ("README.md", *(f"docs/{name}.md" for name in PYTHON_PAGES)):
        for code in blocks(page, "python"):
            exec(code, {})


@pytest.mark.integration
def test_the_guides_to_validating_and_to_figures_by_site_run(cli):
    Path("job.toml").write_text(blocks("README.md", "toml")[0])
    Path("repair.toml").write_text(blocks("docs/validating.md", "toml")[0])
    for seed, name in enumerate(["north", "south", "new", "test"]):
        write_loans(f"{name}.csv", seed)
        rows = pd.read_csv(f"{name}.csv")[: 2500 if name == "north" else 800]
        rows.assign(vendor=expit(2 * rows["score"] - 1.6)).to_csv(f"{name}.csv")
    fit("job.toml", "north.csv", out="run")
    pages = "docs/validating.md", "docs/by-site.md"
    lines = "".join(block for page in pages for block in blocks(page, "sh")).splitlines()
    assert [cli(*shlex.split(line.split(">")[0])[1:]).status for line in lines] == [0] * 13
    exec(blocks("docs/validating.md", "python")[0], {})
    assert Run.load("repaired").report["conditional"]


@pytest.mark.integration
def test_the_guides_to_clusters_to_a_delta_of_zero_and_to_the_site_as_the_unit_run(cli):
    Path("job.toml").write_text(blocks("README.md", "toml")[0])
    Path("floor.toml").write_text(blocks("docs/clusters.md", "toml")[0])
    for seed, name in enumerate(["north", "south", "new", "test"]):
        write_loans(f"{name}.csv", seed)
    fit("job.toml", "north.csv", out="run")
    pages = "docs/clusters.md", "docs/pure.md", "docs/site-unit.md"
    lines = "".join(block for page in pages for block in blocks(page, "sh")).splitlines()
    commands = [shlex.split(line.split(">")[0], comments=True)[1:] for line in lines]
    assert [cli(*command).status for command in commands] == [0] * 10
    for code in (block for page in pages for block in blocks(page, "python")):
        exec(code, {})
    assert Run.load("fairer").report["total"]["epsilon"] == 2
    assert Run.load("strict/pure").report["delta"] == 0
    assert Run.load("shared").report["person"] == "@site"


@pytest.mark.skipif("FLOWER_RACO_DATA" not in os.environ, reason="needs FLOWER_RACO_DATA")
@pytest.mark.integration
def test_the_tutorial_leads_from_the_raw_file_to_the_export(tmp_path):
    packed = Path(os.environ["FLOWER_RACO_DATA"], "diabetes_130/diabetic_data.csv.gz").read_bytes()
    (tmp_path / "diabetic_data.csv").write_bytes(gzip.decompress(packed))
    script = f'PATH="{Path(sys.executable).parent}:$PATH"\n' + "".join(
        blocks("docs/tutorial.md", "sh")
    )
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    run = Run.load(tmp_path / "run")
    recall, gap = (
        each["estimate"] for each in run.evaluate(tmp_path / "visits.csv")["constraints"]
    )
    assert (recall > 0.6, gap < 0.1, run.report["private"]) == (True, True, True)
    later, predicted = (pd.read_csv(tmp_path / name) for name in ("next.csv", "predictions.csv"))
    share = later["readmitted"].eq("<30").mean()
    assert predicted["probability_yes"].mean() == pytest.approx(share, abs=0.03)
    assert (tmp_path / "readmission.onnx").exists()
    assert Run.load(tmp_path / "run-2").report["start"]["run"] == "run"


def test_the_examples_of_recoding_are_read():
    job = tomllib.loads(blocks("docs/jobs.md", "toml")[1])
    site = tomllib.loads(blocks("docs/site-file.md", "toml")[0])
    assert Schema(**job["data"]).names == ["readmitted", "payer", "age"]
    file = SiteFile(name="a", data="a.csv", budget={"epsilon": 1.0, "delta": 1e-5}, **site)
    own = pd.DataFrame({"Geschlecht": ["W", "x"], "income": [5, -999]})
    assert file.read(own, ["sex", "income"]).to_numpy().tolist() == [
        ["Female", 5],
        ["x", "NA"],
    ]


def test_the_examples_of_codes_special_values_and_units_are_read():
    codes, *others = map(tomllib.loads, blocks("docs/jobs.md", "toml")[2:])
    columns = codes["data"]["columns"] | others[0] | others[1]
    data = Job(
        data={"label": "y", "classes": [0, 1], "columns": columns}, privacy=Privacy(1.0, 1e-5)
    ).data
    cells = {
        "diagnosis": ["250.01", "272", "459.9", "785", "V57"],
        "stay": ["1:30", "2 days 12:00:00", "PT6H", "1w", "3"],
    }
    parsed = ParsedTable(pd.DataFrame(cells), data)
    assert parsed.column("diagnosis").tolist() == [0, 1, 2, 2, 3]
    assert parsed.column("stay").tolist() == [0.0625, 2.5, 0.25, 7, 3]


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[cs]*/**/README.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_manual_and_the_report_list_the_same_exclusions():
    writer = runpy.run_path(str(ROOT / "docs" / "write_not_covered.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run `make docs`"
    page = html.unescape(fit(quick_job(), table(50)).files()["report.html"])
    assert all(what in page and why in page for what, why in writer["NOT_COVERED"].items())


def test_every_kind_of_constraint_is_in_the_manual():
    page = (ROOT / "docs" / "constraints.md").read_text()
    assert all(
        f"`{kind}` | `{cls.__name__}`" in page
        for kind, cls in CONSTRAINTS.items()
        if kind != "custom"
    )


def test_the_reference_has_every_public_name_and_no_other():
    listed = re.findall(r"\.\. auto\w+:: (\w+)", (ROOT / "docs" / "api.md").read_text())
    assert sorted(listed) == sorted(sys.modules["flower_raco"].__all__)


def test_the_database_site_trains(tmp_path):
    paths = make_sites(tmp_path, {"a": table(0)})
    with closing(sqlite3.connect(paths["a"].with_name("records.db"))) as database:
        table(4000).to_sql("records", database)
    shutil.copy(ROOT / "clients" / "database" / "sqlite_loader.py", paths["a"].parent)
    edit(paths["a"], '"data.csv"', '"records.db"\nloader = "sqlite_loader:load_table"')
    run = RaCO.from_job(quick_job(federation={"sites": 1})).start(DeployedGrid(paths))
    assert run.report["records"] == pytest.approx(4000, abs=400)  # The noise is not seeded.


@pytest.mark.integration
def test_a_wheel_runs_the_demo_from_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    code = "from flower_raco.cli import main; print(main.__file__); main.main()"
    shown = subprocess.check_output(
        [sys.executable, "-c", code, "demo", "--out", "run"], cwd=tmp_path, text=True
    )
    assert shown.startswith(str(tmp_path))
    assert (tmp_path / "run" / "report.html").exists()
    assert (tmp_path / "flower_raco" / "data" / "adult" / "CREDIT.md").exists()
