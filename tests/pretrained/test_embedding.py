"""Columns of text and images, from a data owner's file to a prediction."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

from flower_raco import DataWarning, Job, Recall, Run, UserError, export_onnx, fit
from flower_raco.audit.audit import audit
from flower_raco.core.encoders.encoders import Encoder
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.inspection.embedding import OwnerEmbedder

from encoders import notes, png, scan, tokenizer, write_text_encoder
from networks import failing_on


def job_for(*constraints, **columns):
    data = {"label": "y", "classes": ["no", "yes"], "columns": columns}
    return Job(data=data, privacy={"epsilon": 3.0, "delta": 1e-5}, constraints=constraints)


def embedded(entry, cells, **where):
    table = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    return ParsedTable(table, job_for(x=entry).data, OwnerEmbedder(**where)).column("x")


def test_text_trains_beside_other_columns_and_predicts_from_the_saved_run(text_encoder, tmp_path):
    notes(3000).to_csv(tmp_path / "a.csv", index=False)
    asked = job_for(Recall(bound=0.9), note={"text": text_encoder}, sex={"categories": ["F", "M"]})
    run = fit(asked, tmp_path / "a.csv", split=3, out=tmp_path / "run", seed=0)
    assert (run.report["exchanges"], run.report["constraints"][0]["verdict"]) == (20, "met")
    test, opened = notes(200, seed=1), Run.load(tmp_path / "run")
    assert (opened.predict(test)["prediction"] == test["y"]).mean() > 0.95
    assert opened.risk(test).mean() == pytest.approx(test["y"].eq("yes").mean(), abs=0.05)
    assert asked.data.columns["note"].digest in (tmp_path / "run" / "job.toml").read_text()
    assert set(opened.effects()["column"]) == {"sex"}
    with pytest.raises(UserError, match="cannot export the column 'note'"):
        export_onnx(opened, tmp_path / "model.onnx")


def test_an_embedding_is_the_mean_of_its_tokens_and_its_own_to_the_last_bit(text_encoder):
    texts = [
        "pain",
        "calm well fine " * 50,
        "fever cough",
        "pain",
        "",
        None,
        " N/A ",
        "\ud800 rest",
    ]
    together = embedded({"text": text_encoder}, texts)
    for threads, text, found in zip([1, 2] * 4, texts, together, strict=True):
        with patch("torch.get_num_threads", return_value=threads):
            np.testing.assert_array_equal(embedded({"text": text_encoder}, [text])[0], found)
        torch.set_num_threads(1)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), [1, 1, 1, 1, 0, 0, 0, 1], 1e-6)
    model = transformers.BertModel.from_pretrained(text_encoder)
    mean = model(**tokenizer()("fever cough", return_tensors="pt")).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(together[2], (mean / mean.norm()).detach(), atol=1e-6)


def test_an_image_is_the_same_as_a_path_as_bytes_or_as_pixels(image_encoder, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "a.png").write_bytes(content := scan("yes", 0))
    picture = Image.open(tmp_path / "sub" / "a.png")
    cells = ["sub/a.png", " sub\\a.png", tmp_path / "sub" / "a.png", content, picture]
    cells += [np.asarray(picture), {"bytes": content, "path": None}, {"path": "sub/a.png"}]
    first, *others = embedded({"image": image_encoder}, cells, images=tmp_path)
    assert first.any()
    np.testing.assert_array_equal(others, [first] * len(others))


def test_a_scan_of_16_bits_keeps_its_shades(image_encoder):
    shades = np.arange(256, dtype=np.uint8).reshape(16, 16)
    plain, deep = embedded({"image": image_encoder}, [png(shades), png(shades * np.uint16(16))])
    np.testing.assert_array_equal(deep, plain)


def test_a_drawing_on_nothing_is_seen_on_white(image_encoder):
    ink = np.eye(16, dtype=np.uint8) * 255
    cells = [png(np.dstack([0 * ink] * 3 + [ink])), png(255 - ink)]
    np.testing.assert_array_equal(*embedded({"image": image_encoder}, cells))


def test_an_image_that_is_damaged_or_outside_the_folder_is_an_empty_cell(image_encoder, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    (outside := tmp_path / "outside.png").write_bytes(content := scan("no", 0))
    (folder / "link.png").symlink_to(outside)
    os.mkfifo(folder / "pipe.png")
    cells = ["../outside.png", str(outside), "link.png", "pipe.png", "gone.png", "a\0b", ".", ""]
    cells += [content[:60], b"%!PS-Adobe-3.0", png(np.zeros((1, 500), np.uint8)), None, 3.5, {}]
    Image.new("RGBA", (4, 1)).save(bitmap := BytesIO(), "BMP")
    too_wide = bitmap.getvalue()[:18] + (2**26).to_bytes(4, "little") + bitmap.getvalue()[22:]
    cells += [too_wide, "CPUAllocator " + "x" * 300]  # Their errors tell of memory.
    found = embedded({"image": image_encoder}, [*cells, content], images=folder)
    assert found.any(axis=1).tolist() == [False] * len(cells) + [True]


def test_images_train_from_the_command_line_and_the_owner_is_told_of_lost_ones(cli, image_encoder):
    rows = notes(1500)[["y"]]
    rows["scan"] = [f"{label}-{at % 20}.png" for at, label in enumerate(rows["y"])]
    Path("scans").mkdir()
    for name in set(rows["scan"]):
        Path("scans", name).write_bytes(scan(name.split("-")[0], len(name) + ord(name[-5])))
    rows.loc[0, "scan"] = "lost.png"
    rows.to_csv("a.csv", index=False)
    Path("job.toml").write_text(job_for(scan={"image": image_encoder}).to_toml())
    refused = cli("train", "job.toml", "a.csv", "--out", "run")
    assert (refused.status, "name the right one as `images`" in refused.err) == (2, True)
    trained = cli("train", "job.toml", "a.csv", "--out", "run", "--images", "scans", "--seed", 0)
    assert "in 1 of 1,500 rows, 'scan' is not a readable image" in trained.err
    found = json.loads(cli("evaluate", "run", "a.csv", "--images", "scans", "--json").out)
    assert found["accuracy"]["estimate"] > 0.95

    rows.assign(scan=[scan(label, 0) for label in rows["y"]])[:30].to_parquet("a.parquet")
    predicted = cli("predict", "run", "a.parquet").out.splitlines()[1:]
    assert [line.split(",")[0] for line in predicted] == rows["y"][:30].tolist()
    with pytest.warns(DataWarning):
        beside = Run.load("run").predict(shutil.copy("a.csv", "scans"))
    assert (beside["prediction"] == rows["y"]).mean() > 0.95


def test_each_cell_is_embedded_once_and_the_cache_is_its_owners_alone(text_encoder, tmp_path):
    entry, cache = {"text": text_encoder}, tmp_path / "cache"
    first = embedded(entry, ["pain", "calm", "pain"], cache=cache)
    with patch.object(Encoder, "embeddings", autospec=True, side_effect=Encoder.embeddings) as run:
        again = embedded(entry, ["weak", "calm", "weak", "pain"], cache=cache)
    assert [cell for call in run.call_args_list for cell in call.args[1]] == [b"weak"]
    np.testing.assert_array_equal(again[[3, 1]], first[:2])
    (file,) = cache.iterdir()
    assert (file.stat().st_mode & 0o77, b"pain" in file.read_bytes()) == (0, False)
    file.write_text("damaged" * 100)
    with pytest.raises(UserError, match=r"cannot use the cache .* delete it"):
        embedded(entry, ["pain"], cache=cache)


@pytest.fixture(params=["text", "image"])
def column(request):
    """A column's entry, and three cells for it. Its encoder is loaded."""
    entry = {request.param: request.getfixturevalue(f"{request.param}_encoder")}
    texts, scans = ["pain", "calm", "weak"], [scan("no", at) for at in range(3)]
    cells = texts if request.param == "text" else scans
    embedded(entry, cells)
    return entry, cells


def machine_failing_on(calls, owner=torch.nn.functional, name="layer_norm"):
    return patch.object(owner, name, failing_on(getattr(owner, name), calls))


def cached(folder):
    (file,) = folder.iterdir()
    with closing(sqlite3.connect(file)) as connection:
        rows = connection.execute("SELECT embedding FROM known").fetchall()
    return [np.frombuffer(row, np.float32) for (row,) in rows]


@pytest.mark.parametrize("failures", [1, 4])
def test_a_passing_failure_leaves_no_zeros(column, failures):
    expected = embedded(*column)
    with machine_failing_on(range(failures)):
        np.testing.assert_array_equal(embedded(*column), expected)


def test_a_passing_failure_while_an_image_is_read_leaves_no_zeros(image_encoder, tmp_path):
    (tmp_path / "a.png").write_bytes(scan("no", 0))
    expected = embedded({"image": image_encoder}, ["a.png"], images=tmp_path)
    for owner, name in ((Image, "open"), (Path, "read_bytes")):
        with machine_failing_on([0], owner, name):
            found = embedded({"image": image_encoder}, ["a.png"], images=tmp_path)
        np.testing.assert_array_equal(found, expected)


def test_a_broken_machine_stops_the_embedding_and_leaves_nothing_in_the_cache(column, tmp_path):
    with machine_failing_on(range(1000)), pytest.raises(RuntimeError, match="CUBLAS"):
        embedded(*column, cache=tmp_path)
    assert not cached(tmp_path)
    assert embedded(*column, cache=tmp_path).any(axis=1).all()


def with_a_fault_on(text_encoder, is_failing):
    embedded({"text": text_encoder}, [])
    forward = transformers.BertModel.forward

    def failing(model, input_ids, **more):
        torch.empty(2**58 if is_failing(input_ids[0].tolist()) else 0)
        return forward(model, input_ids, **more)

    return patch.object(transformers.BertModel, "forward", failing)


def test_memory_that_suffices_only_for_short_texts_is_the_machines_fault(text_encoder):
    with with_a_fault_on(text_encoder, lambda ids: len(ids) > 20), pytest.raises(RuntimeError):
        embedded({"text": text_encoder}, ["pain", "calm " * 50])


def test_a_bad_cell_stops_nothing_whatever_its_error_and_is_not_cached(text_encoder, tmp_path):
    bad = tokenizer()("pain pain")["input_ids"]
    with with_a_fault_on(text_encoder, lambda ids: ids == bad):
        found = embedded({"text": text_encoder}, ["calm", "pain pain", "weak"], cache=tmp_path)
    assert found.any(axis=1).tolist() == [True, False, True]
    assert len(cached(tmp_path)) == 2


def test_zeros_in_a_cache_are_worked_out_again(column, tmp_path):
    expected = embedded(*column, cache=tmp_path)
    with closing(sqlite3.connect(next(tmp_path.iterdir()))) as connection, connection:
        connection.execute("UPDATE known SET embedding = zeroblob(length(embedding))")
    np.testing.assert_array_equal(embedded(*column, cache=tmp_path), expected)
    assert [embedding.any() for embedding in cached(tmp_path)] == [True] * 3


def test_a_job_is_tied_to_the_encoders_very_files(tmp_path):
    asked = job_for(note={"text": write_text_encoder(tmp_path / "encoder")})
    write_text_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(UserError, match="use the same encoder files that the job was made with"):
        fit(asked, notes(20), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def pickled(folder):
    torch.save({}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    named = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": named}))


def weights_by_another_name(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "w.bin"}}')


def with_another_configuration(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"configuration_files": ["a.json"]}))


def with_another_tokenizer(folder):
    (folder / "tokenizer_config.json").write_text('{"fast_tokenizer_files": ["a.json"]}')


def with_another_vocabulary(folder):
    (folder / "tokenizer_config.json").write_text('{"vocab": "a.txt"}')


def with_a_path_among_its_tokens(folder):
    (folder / "special_tokens_map.json").write_text('{"vocab_file": "a.txt"}')


def with_a_path_as_an_argument(folder):
    (folder / "tokenizer_config.json").write_text('{"init_inputs": ["a.txt"]}')


def without_a_tokenizer(folder):
    for file in [*folder.glob("tokenizer*"), *folder.glob("vocab*")]:
        file.unlink()


def deeper_than_its_weights(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (pickled, "other weights can run code"),
        (with_own_code, "custom code"),
        (deeper_than_its_weights, "would be random"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "is an adapter"),
        (weights_by_another_name, "names other files"),
        (with_another_configuration, "names other files"),
        (with_another_tokenizer, "names other files"),
        (with_another_vocabulary, "names other files"),
        (with_a_path_among_its_tokens, "names other files"),
        (with_a_path_as_an_argument, "names other files"),
        (without_a_tokenizer, "has no tokenizer"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_an_unfit_encoder_is_refused_and_none_of_its_code_runs(
    text_encoder, tmp_path, spoil, words
):
    spoil(folder := Path(shutil.copytree(text_encoder, tmp_path / "copy")))
    with pytest.raises(ValueError, match=words):
        job_for(note={"text": str(folder)})
    assert not (folder / "ran").exists()


@pytest.mark.integration
def test_the_audit_passes_a_job_of_text_and_images(text_encoder, image_encoder):
    asked = job_for(note={"text": text_encoder}, scan={"image": image_encoder})
    found = audit(asked.replace(strategy={"steps": 3}), 1, rounds=200, crowd=20)
    assert 1.8 < found.audited_epsilon <= 3


@pytest.mark.skipif("FLOWER_RACO_DATA" not in os.environ, reason="needs FLOWER_RACO_DATA")
@pytest.mark.integration
def test_a_real_encoder_tells_real_questions_apart():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        OwnerEmbedder().load(name, "text")
    except UserError as error:
        pytest.skip(str(error))
    folder, classes = (
        Path(os.environ["FLOWER_RACO_DATA"], "banking77"),
        ["age_limit", "top_up_failed"],
    )
    training, test = (
        pd.read_csv(folder / f"{part}.csv.gz").loc[lambda rows: rows["category"].isin(classes)]
        for part in ("train", "test")
    )
    data = {"label": "category", "classes": classes, "columns": {"text": {"text": name}}}
    run = fit({"data": data, "privacy": {"epsilon": 20.0, "delta": 1e-5}}, training, seed=0)
    assert run.evaluate(test)["accuracy"]["estimate"] > 0.9
