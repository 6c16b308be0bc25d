import json
import os
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from simulations import (
    baselines,
    clipping,
    end_to_end,
    end_to_end_programs,
    satisfaction,
    speed,
    widths,
)
from simulations.__main__ import app
from simulations.runner import Runner, grid

pytestmark = pytest.mark.integration

needs_data = pytest.mark.skipif(
    "FLOWER_RACO_DATA" not in os.environ, reason="needs FLOWER_RACO_DATA"
)


def quick(*arguments):
    result = CliRunner().invoke(
        app, [*map(str, arguments), "--quick", "--json"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("task", "accuracy"),
    [
        ("adult-precision", 0.825),
        pytest.param("income-odds-and-misses-0.3", 0.685, marks=needs_data),
        pytest.param("schooling-recall", 0.53, marks=needs_data),
        pytest.param("employment-parity-3", 0.69, marks=needs_data),
        pytest.param("parkinsons-parity-1", 0.92, marks=needs_data),
    ],
)
def test_the_defaults_hold_on_real_tables(tmp_path, task, accuracy):
    (summary,) = satisfaction.run(Runner(tmp_path, quick=True), [task]).to_dict("records")
    assert summary["within"] == 1
    assert summary["accuracy"] > accuracy


def test_the_baselines_run_at_the_same_sites_and_only_ours_keeps_the_bound(tmp_path):
    rows = {row["method"]: row for row in quick("baselines", "adult-skewed", "--out", tmp_path)}
    ours, plain = rows["ours"], rows["FedAvg"]
    assert ours["figure"] < 0.05 < plain["figure"]
    assert min(ours["auc"], plain["auc"], rows["Opacus and FedAvg"]["auc"]) > 0.85
    assert (ours["exchanges"], rows["Flower's DP wrapper"]["exchanges"]) == (20, 1)
    width = baselines.Case("adult", True).job().data.width
    assert plain["kilobytes"] > 20 * 2 * 4 * width / 1000  # Weights go both ways, in four bytes.


def test_made_up_subspaces_and_a_planted_segment_are_found(tmp_path):
    subspaces, planted = quick("clusters", "subspaces", "planted", "--out", tmp_path)
    assert subspaces["right"] > 0.9 > subspaces["right_k_means"]
    assert planted["overlap"] > 0.9
    assert planted["recall_without"] < 0.6 <= planted["recall"]
    assert planted["met"] == 1


def test_adult_keeps_its_accuracy_with_a_delta_of_zero(tmp_path):
    pure, usual = quick("pure", "adult", "--out", tmp_path)
    assert (pure["accuracy"] > 0.84, pure["noise_factor"] > 5, usual["noise_factor"]) == (1, 1, 1)


@needs_data
def test_a_hundred_sites_are_too_few_to_be_the_unit(tmp_path):
    (found,) = quick("site_unit", "100", "--out", tmp_path)
    assert found["accuracy"] < found["accuracy_of_records"]


def test_an_unedited_draft_of_a_thousand_raw_rows_learns(tmp_path):
    (summary,) = quick("drafts", "adult", "--out", tmp_path)
    assert summary["auc"] > 0.85


@pytest.mark.parametrize(
    ("name", "cases", "plot"),
    [
        ("satisfaction", [], "satisfaction"),
        ("tradeoff", ["adult"], "tradeoff-adult"),
        ("qop", [], "qop"),
        ("population", ["adult-additive-misses"], "population"),
        ("models", ["adult"], "models"),
        ("pairs", ["adult-parity"], "pairs"),
        ("bands", ["adult-500"], "bands"),
        pytest.param("reasons", ["categories"], "reasons", marks=needs_data),
        ("rows", ["adult"], "rows"),
        ("risks", ["adult"], "risks"),
        ("calibration", ["adult"], "calibration"),
        ("queries", ["adult"], "queries"),
        ("describe_by", ["adult-500"], "describe_by"),
        ("updating", ["adult"], "updating"),
        pytest.param("adapting", ["recall"], "adapting", marks=needs_data),
        ("clipping", ["adult"], "clipping"),
        pytest.param("clipping", ["skewed-mnist"], "clipping", marks=needs_data),
        pytest.param("clipping_cnn", [], "clipping_cnn", marks=[needs_data, pytest.mark.slow]),
        pytest.param("tuning", [], "tuning", marks=needs_data),
        pytest.param("tradeoff", ["parkinsons"], "tradeoff-parkinsons", marks=needs_data),
        pytest.param("federation", [], "federation", marks=needs_data),
        pytest.param("scale", ["5"], "scale", marks=needs_data),
    ],
)
def test_an_experiment_runs_in_its_tiny_form(tmp_path, name, cases, plot):
    assert quick(name, *cases, "--out", tmp_path)
    assert (tmp_path / f"{plot}-quick.png").exists()
    assert all(len(pd.read_csv(file)) for file in tmp_path.glob("*.csv"))


@pytest.mark.parametrize(
    ("device", "cases"),
    [
        ("cpu", ["linear", "mlp"]),
        pytest.param("cpu", ["lora"], marks=pytest.mark.slow),
        pytest.param("cuda", ["linear", "mlp", "lora"], marks=pytest.mark.gpu),
    ],
)
def test_the_benchmark_prints_its_figures(tmp_path, device, cases):
    rows = quick("speed", *cases, "--device", device, "--out", tmp_path)
    assert [row["case"] for row in rows] == cases
    assert all(
        row["peer"].startswith("opacus") and {"ours_ms", "peer_ms", "plain_ms"} < set(row)
        for row in rows
    )
    for row in rows:
        assert row["round_over_step"] == pytest.approx(row["round_ms"] / row["ours_ms"], rel=0.02)
        assert row["micro_batch"] == 8


def test_a_failing_case_of_the_benchmark_loses_no_other(tmp_path, monkeypatch):
    def broken(_):
        raise OSError(f"after {len(pd.read_csv(tmp_path / 'speed-quick.csv'))} case on disk")

    monkeypatch.setitem(speed.CASES, "mlp", replace(speed.CASES["mlp"], make=broken))
    arguments = ["speed", "linear", "mlp", "linear", "--quick", "--json", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, arguments)
    rows = json.loads(result.stdout)
    assert result.exit_code == 1
    assert [row["failure"] for row in rows] == [None, "OSError: after 1 case on disk", None]
    assert rows[2]["ours_ms"] > 0


def test_measuring_goes_on_after_a_trial_ends_its_process(tmp_path):
    points = [{"status": 9}, {"status": "no number"}]
    failures = Runner(tmp_path).measure("exits", os._exit, points)["failure"]
    assert [each.split(":")[0] for each in failures] == ["BrokenProcessPool", "TypeError"]


def test_the_sweep_over_widths_covers_what_the_docs_say(tmp_path):
    table = pd.DataFrame(widths.networks(widths.WIDTHS, full=False))
    assert sorted(table["width"]) == list(range(4, 261))
    assert len(table.groupby(["classes", table["width"] % 16])) == 11 * 16
    assert len(table.groupby(["classes", "features"])) == 11 * 5
    assert len(widths.networks(widths.WIDTHS, full=True)) == 2827
    (found,) = quick("widths", 48, "--out", tmp_path)
    assert (found["classes"], found["worst_width"], found["networks"]) == (6, 48, 1)


def test_both_programs_of_the_whole_timing_learn_from_the_same_files():
    with end_to_end.written(["adult"], quick=True) as folder:
        files = end_to_end.files_of(folder, "adult")
        for program, settings in end_to_end.CASES["adult"].settings.items():
            assert end_to_end_programs.train(program, *files, settings)["accuracy"] > 0.83


@needs_data
@pytest.mark.slow
def test_the_whole_timing_and_its_search_run_in_their_tiny_forms(tmp_path):
    timed = quick("end_to_end", "--out", tmp_path)
    assert [row["program"] for row in timed if row["seconds"] > 0] == ["ours", "opacus"] * 2
    searched = quick("end_to_end_search", "--out", tmp_path)
    assert [row["program"] for row in searched] == ["opacus", "ours", "opacus"]


def test_clipping_rules_are_tuned_alike_and_reported_on_fresh_seeds(tmp_path, monkeypatch):
    def trial(runner, data, model, rule, norm, rate, seed):
        recall = (norm + rate) / 100 if seed == 0 else 0.5
        return {"mean_class": recall, "worst_class": recall}

    monkeypatch.setattr(clipping, "_trial", trial)
    search = clipping.Search("linear", norms=(1.0, 3.0, 2.0), rates=(5.0, 4.0))
    found = clipping.compare(Runner(tmp_path), "rules", {"adult": search}, range(2), [])
    assert found[["rule", "norm", "rate", "mean_class"]].to_numpy().tolist() == [
        ["bounded", 3, 5, 0.5],
        ["unbounded", 0, 5, 0.5],
        ["constant", 3, 5, 0.5],
        ["automatic", 0, 5, 0.5],
    ]


def test_celeba_trains_on_a_folder_laid_out_as_the_publishers(tmp_path, monkeypatch):
    (folder := tmp_path / "celeba" / "img_align_celeba").mkdir(parents=True)
    names = [f"{number:06}.jpg" for number in range(1, 9)]
    for at, name in enumerate(names):
        Image.new("RGB", (178, 218), (30 * at, 0, 0)).save(folder / name)
    attributes = "".join(
        f"{name} {(-1) ** at:2} {(-1) ** (at // 2):2}\n" for at, name in enumerate(names)
    )
    folder.with_name("list_attr_celeba.txt").write_text(f"8\nMale Smiling \n{attributes}")
    folder.with_name("list_eval_partition.txt").write_text(
        "".join(f"{n} {at // 4 * 2}\n" for at, n in enumerate(names))
    )
    monkeypatch.setenv("FLOWER_RACO_DATA", str(tmp_path))
    assert [row["bound"] for row in quick("celeba", "0.1", "--out", tmp_path)] == ["0.1"]


def test_the_uneven_cases_run_in_their_tiny_forms(tmp_path):
    cases = ["rare-recall", "adult-parity", "classes-inf", "blank"]
    found = quick("uneven", *cases, "--out", tmp_path)
    assert [row["case"] for row in found] == cases
    assert [row["within"] is not None for row in found] == [True, True, False, False]
    assert all(0 < row["ours"] < 1 and row["not_private"] > 0.6 for row in found)


def test_validations_and_drift_run_in_their_tiny_forms(tmp_path):
    (found,) = quick("validation", "adult", "--out", tmp_path)
    assert max(found["width accuracy"], found["width auc"]) < 0.05
    (found,) = quick("drift", "500-rows", "--out", tmp_path)
    assert (found["runs"], found["none"]) == (1, 0)


def test_weighted_intervals_cover_fairlearns_figures(tmp_path):
    (summary,) = quick("weights", "adult", "--out", tmp_path)
    assert (summary["covered"], summary["false_verdict"]) == (1, 0)


@needs_data
def test_a_bound_within_each_lender_holds_on_its_own_rows(tmp_path):
    within, _ = quick("within", "limit", "--out", tmp_path)
    assert (within["within"], within["holds"], within["auc"] > 0.74) == (True, 1, True)


def test_an_interrupted_sweep_goes_on_where_it_stopped(tmp_path):
    tried = []

    def trial(x):
        tried.append(x)
        if tried == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"y": 2 * x}

    with pytest.raises(KeyboardInterrupt):
        Runner(tmp_path).sweep("doubling", trial, grid(x=range(4)))
    assert list(Runner(tmp_path).sweep("doubling", trial, grid(x=range(4)))["y"]) == [0, 2, 4, 6]
    assert tried == [0, 1, 2, 2, 3]


def test_the_dropouts_and_the_timings_run_in_their_tiny_forms(tmp_path):
    from simulations import timing  # It loads Flower's web stack, which the GPU tests do without.

    (found,) = quick("dropouts", "skewed", "--out", tmp_path)
    assert found["charged_once"] == 1
    assert quick("many_sites", "100", "--out", tmp_path)[0]["ratio"] > 0
    rows = timing.run(tries=2, rows=5, cases=[("linear", 3, False)])
    assert rows["deadlines"].tolist() == [True, False]


def test_the_costs_experiment_runs_in_its_tiny_form(tmp_path):
    (found,) = quick("costs", "adult", "--out", tmp_path)
    assert (found["costs"], found["covered"]) == ("5:1", 1)
    assert 0.98 < found["ratio"] < 1.04
