"""A text encoder's own pooling, prompt and layers, and runs that were trained without them."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from flower_raco import Job, RaCO, Run, UserError, fit
from flower_raco.core.records.embedding import Embedder
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.inspection.embedding import OwnerEmbedder, PredictionEmbedder
from flower_raco.job.planning import make_plan

from encoders import VOCABULARY, notes, tokenizer
from helpers import DeployedGrid, edit, make_sites, statement, stop_after

TEXT = "fever cough weak"
POOLING, PROMPTS = "1_Pooling/config.json", "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
WITH_PROMPT = {"prompts": {"query": "calm rest ", "document": ""}, "default_prompt_name": "query"}
WEIGHT, BIAS = np.split(np.random.default_rng(0).normal(0, 0.2, (5, 33)).astype("f"), [32], 1)


@pytest.fixture
def folder(text_encoder, tmp_path):
    return Path(shutil.copytree(text_encoder, tmp_path / "encoder"))


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def list_modules(folder, *kinds):
    paths = [f"{at}_{kind}" if at else "" for at, kind in enumerate(kinds)]
    types = [f"sentence_transformers.models.{kind}" for kind in kinds]
    write(
        folder, "modules.json", [{"path": p, "type": t} for p, t in zip(paths, types, strict=True)]
    )


def write_layer(folder, path, settings, weights):
    write(folder, f"{path}/config.json", settings)
    arrays = {name: np.ascontiguousarray(array, "f") for name, array in weights.items()}
    save_file(arrays, folder / path / "model.safetensors")


def add_dense(folder, *then, **settings):
    list_modules(folder, "Transformer", "Pooling", "Dense", *then)
    write(folder, POOLING, {"pooling_mode": "mean"})
    weights = {"linear.weight": WEIGHT, "linear.bias": BIAS[:, 0]}
    write_layer(folder, "2_Dense", {"in_features": 32, "out_features": 5} | settings, weights)


def job_for(folder, **keys):
    columns = {"note": {"text": str(folder), **keys}}
    data = {"label": "y", "classes": ["no", "yes"], "columns": columns}
    return Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}, federation={"sites": 1})


def embedded(folder, cells=(TEXT,), embedder=None, **keys):
    table = pd.DataFrame({"note": pd.Series(cells, dtype=object)})
    schema = job_for(folder, **keys).data
    return ParsedTable(table, schema, embedder or OwnerEmbedder(cache=None)).column("note")


def states_of(folder, text=TEXT):
    model = transformers.BertModel.from_pretrained(folder)
    return model(**tokenizer()(text, return_tensors="pt")).last_hidden_state[0].detach().numpy()


def assert_is_unit(found, *parts):
    expected = np.concatenate(parts)
    np.testing.assert_allclose(found[0], expected / np.linalg.norm(expected), atol=1e-6)


def sha256sum(folder):
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    lines = [f"{hashlib.sha256((folder / n).read_bytes()).hexdigest()}  {n}\n" for n in names]
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def test_each_mode_is_pooled_as_defined_under_its_name_and_its_flag(folder):
    states = states_of(folder)
    by_mode = {
        "cls": states[0],
        "max": states.max(0),
        "mean": states.sum(0) / 5,
        "mean_sqrt_len_tokens": states.sum(0) / 5**0.5,
        "weightedmean": np.average(states, 0, [1, 2, 3, 4, 5]),
        "lasttoken": states[4],
    }
    flags = "lasttoken weightedmean_tokens mean_sqrt_len_tokens mean_tokens max_tokens cls_token"
    for settings, modes in [
        ({"pooling_mode": "cls"}, ["cls"]),
        ({"pooling_mode": list(by_mode)[::-1]}, list(by_mode)[::-1]),
        ({f"pooling_mode_{flag}": True for flag in flags.split()}, list(by_mode)),
        ({"pooling_mode_cls_token": False, "pooling_mode_max_tokens": True}, ["max"]),
        ({"pooling_mode": "lasttoken", "pooling_mode_cls_token": True}, ["lasttoken"]),
    ]:
        write(folder, POOLING, settings)
        assert_is_unit(embedded(folder), *(by_mode[mode] for mode in modes))


def test_the_layers_after_the_pooling_are_applied_in_order(folder):
    add_dense(folder, "Normalize", "Dropout", "Dense", "LayerNorm")
    second = {"in_features": 5, "out_features": 5, "bias": False, "use_residual": True}
    second["activation_function"] = "torch.nn.modules.activation.ReLU"
    write_layer(folder, "5_Dense", second, {"linear.weight": WEIGHT[:, :5]})
    scales = {"norm.weight": np.arange(1, 6), "norm.bias": BIAS[:, 0]}
    write_layer(folder, "6_LayerNorm", {"dimension": 5}, scales)
    write(folder, PROMPTS, {"truncate_dim": 4})
    vector = np.tanh(WEIGHT @ states_of(folder).mean(0) + BIAS[:, 0])
    vector /= np.linalg.norm(vector)
    vector += np.maximum(WEIGHT[:, :5] @ vector, 0)
    vector = (vector - vector.mean()) / np.sqrt(vector.var() + 1e-5) * np.arange(1, 6) + BIAS[:, 0]
    assert_is_unit(embedded(folder), vector[:4])


def test_a_job_is_tied_to_the_weights_of_those_layers(folder):
    add_dense(folder)
    job = job_for(folder)
    weights = {"linear.weight": -WEIGHT, "linear.bias": BIAS[:, 0]}
    write_layer(folder, "2_Dense", {"in_features": 32, "out_features": 5}, weights)
    with pytest.raises(UserError, match="use the same encoder files"):
        fit(job, notes(20))


def test_a_prefix_replaces_the_default_prompt_and_each_has_its_own_cache(folder, tmp_path):
    write(folder, PROMPTS, WITH_PROMPT)
    caching = OwnerEmbedder(cache=tmp_path / "cache")
    for prefix, read in [(None, "calm rest "), ("pain ", "pain "), ("", ""), ("fine ", "fine ")]:
        found = embedded(folder, [TEXT, "", None, " "], caching, prefix=prefix)
        assert_is_unit(found, states_of(folder, read + TEXT).mean(0))
        assert not found[1:].any()


def test_a_prompt_can_be_left_out_of_the_pooling(folder):
    write(folder, POOLING, {"pooling_mode": ["cls", "weightedmean"], "include_prompt": False})
    states = states_of(folder, "calm rest " + TEXT)  # [CLS] counts as a part of the prompt.
    expected = states[3], np.average(states[3:], 0, [4, 5, 6, 7])
    assert_is_unit(embedded(folder, prefix="calm rest "), *expected)


def test_the_operator_approves_the_prefix_and_a_plan_without_one_has_no_such_key(text_encoder):
    job = job_for(text_encoder, prefix="query: ")
    assert job.data.columns["note"].summary.endswith(", with the prefix 'query: '")
    assert '"prefix":"query: "' in make_plan(job, 1).model_dump_json()
    assert "prefix" not in make_plan(job_for(text_encoder), 1).model_dump_json()
    assert job.with_changes([]) == job


def test_a_prefix_that_leaves_no_room_is_refused_whatever_the_cells(text_encoder):
    with pytest.raises(UserError, match="the prefix leaves no room in the 24 tokens"):
        embedded(text_encoder, [""], prefix="calm " * 22)


def test_left_padding_and_other_cells_change_no_bit_of_an_embedding(folder):
    words = {word: at for at, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(words, padding_side="left").save_pretrained(folder)
    write(folder, POOLING, {"pooling_mode": ["cls", "lasttoken"], "include_prompt": False})
    cells = [TEXT, "calm " * 99, "\u200b", "[PAD]"]
    together = embedded(folder, cells, prefix="rest ")
    assert_is_unit(together, *states_of(folder, "rest " + TEXT)[[2, -1]])
    for cell, found in zip(cells, together, strict=True):
        np.testing.assert_array_equal(embedded(folder, [cell], prefix="rest ")[0], found)


def test_a_text_is_put_in_lower_case_and_cut_if_the_encoder_says_so(folder):
    words = {word: at for at, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(words, do_lower_case=False).save_pretrained(folder)
    write(folder, "sentence_roberta_config.json", {"do_lower_case": True, "max_seq_length": 4})
    assert_is_unit(embedded(folder, [TEXT.upper()]), states_of(folder, "fever cough").mean(0))


def test_t5_embeds_with_its_encoder_and_another_model_with_a_decoder_is_refused(folder):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 13}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    model.save_pretrained(folder)
    with torch.no_grad():
        states = model.encoder(torch.tensor([tokenizer()(TEXT)["input_ids"]])).last_hidden_state
    assert_is_unit(embedded(folder), states[0].mean(0).numpy())
    transformers.LongT5Model(transformers.LongT5Config(**sizes)).save_pretrained(folder)
    with pytest.raises(ValueError, match="it has a decoder; of such models, only T5"):
        job_for(folder)


CHAT = {"modality_config": {"text": {}, "message": {}}}
FOREIGN = [{"path": "", "type": "custom.Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda f: write(f, POOLING, {"pooling_mode": "median"}), "mode 'median' is not one of"),
        (lambda f: write(f, POOLING, {"pooling_mode_new": True}), "sets pooling_mode_new"),
        (lambda f: list_modules(f, "Transformer", "CNN", "Pooling"), "are Transformer, CNN"),
        (lambda f: list_modules(f, "Transformer", "Pooling", "Router"), "Pooling, Router; only"),
        (lambda f: list_modules(f, "Transformer", "Pooling"), "lacks 1_Pooling/config.json"),
        (lambda f: write(f, "modules.json", FOREIGN), "modules are custom.Transformer"),
        (lambda f: write(f, TRANSFORMER, CHAT), "a chat template"),
        (lambda f: write(f, TRANSFORMER, {"transformer_task": "fill-mask"}), "transformer_task"),
        (lambda f: write(f, PROMPTS, {"default_prompt_name": "gone"}), "default prompt 'gone'"),
        (lambda f: add_dense(f, activation_function="own.Tanh"), "activation 'own.Tanh'"),
        (lambda f: add_dense(f, module_input_name="token_embeddings"), "sets module_input_name"),
        (lambda f: (add_dense(f), (f / "2_Dense/model.safetensors").unlink()), "can run code"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(folder, tmp_path, spoil, words):
    spoil(folder)
    with pytest.raises(UserError, match=words):
        fit(job_for(folder), notes(20), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_modules_that_amount_to_the_mean_leave_the_digest_as_it_was(folder):
    write(folder, POOLING, {"pooling_mode": "mean", "embedding_dimension": 32})
    digest = sha256sum(folder)
    list_modules(folder, "Transformer", "Pooling", "Normalize")
    write(folder, PROMPTS, WITH_PROMPT | {"default_prompt_name": None})
    assert job_for(folder).data.columns["note"].digest == digest


def test_a_stored_digest_keeps_the_mean_for_its_run_and_is_refused_for_a_new_one(folder, tmp_path):
    digests, states, cache = [sha256sum(folder)], states_of(folder), tmp_path / "cache"
    write(folder, POOLING, {"pooling_mode": "cls"})
    for digest in [*digests, sha256sum(folder)]:
        pins = {"size": 32, "digest": digest}
        found = embedded(folder, embedder=PredictionEmbedder(cache=cache), **pins)
        assert_is_unit(found, states.mean(0))
        with pytest.raises(UserError, match="remove `size` and `digest` from the column"):
            fit(job_for(folder, **pins), notes(20))
    for embedder in (OwnerEmbedder(cache=cache), PredictionEmbedder(cache=cache)):
        assert_is_unit(embedded(folder, embedder=embedder), states[0])


def test_a_run_that_was_trained_without_the_layers_predicts_as_it_did(folder, tmp_path):
    write(folder, POOLING, {"pooling_mode": "mean"})
    expected = fit(job_for(folder), notes(300), out=tmp_path / "run", seed=0).risk(notes(20))
    add_dense(folder)
    np.testing.assert_array_equal(Run.load(tmp_path / "run").risk(notes(20)), expected)


def test_such_a_run_resumes_from_a_job_with_or_without_its_digest(folder, tmp_path):
    write(folder, POOLING, {"pooling_mode": "mean"})
    earlier = job_for(folder)
    expected = fit(earlier, notes(300), seed=0).risk(notes(20))
    with pytest.raises(KeyboardInterrupt):
        fit(earlier, notes(300), out=tmp_path / "run", seed=0, progress=stop_after(3))
    add_dense(folder)
    pinned = job_for(folder, size=32, digest=earlier.data.columns["note"].digest)
    for job, name in ((pinned, "pinned"), (job_for(folder), "unpinned")):
        out = shutil.copytree(tmp_path / "run", tmp_path / name)
        run = fit(job, notes(300), out=out, resume=True, seed=0)
        np.testing.assert_array_equal(run.risk(notes(20)), expected)


def test_a_site_resumes_such_a_run_and_declines_a_new_one(folder, tmp_path):
    write(folder, POOLING, {"pooling_mode": "mean"})
    paths, earlier = make_sites(tmp_path, {"a": notes(300)}), job_for(folder)
    edit(paths["a"], "\nledger =", f'\nencoders = ["{folder}"]\nledger =')
    with pytest.raises(KeyboardInterrupt):
        RaCO.from_job(earlier).start(
            DeployedGrid(paths), out=tmp_path / "run", progress=stop_after(3)
        )
    add_dense(folder)
    with pytest.raises(UserError, match="has not approved the job's encoder"):
        RaCO.from_job(earlier).start(DeployedGrid(paths))
    strategy = RaCO.from_job(job_for(folder))
    run = strategy.start(DeployedGrid(paths), out=tmp_path / "run", resume=True)
    assert (run.job.data.columns["note"].size, len(statement(paths["a"]).charges)) == (32, 1)


def test_a_copy_from_the_hub_is_completed_before_it_is_trusted(folder):
    def download(model, local_files_only=False, revision=None, allow_patterns=()):
        if not local_files_only:
            assert (revision, "modules.json" in allow_patterns) == (folder.name, True)
            add_dense(folder)
            tree.side_effect = None
        return folder

    approved = {"a/b": "a/b"}
    with (
        patch("huggingface_hub.snapshot_download", download),
        patch("huggingface_hub.get_cached_repo_tree", side_effect=OSError) as tree,
    ):
        stored = embedded("a/b", [TEXT], PredictionEmbedder(), size=32, digest=sha256sum(folder))
        assert_is_unit(stored, states_of(folder).mean(0))
        with pytest.raises(UserError, match="may lack the files that give its pooling"):
            Embedder(approved=approved).load("a/b", "text")
        assert Embedder(approved=approved, may_download=True).load("a/b", "text").size == 5
        assert Embedder(approved=approved).load("a/b", "text").size == 5
