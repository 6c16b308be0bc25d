"""An encoder that could tie one cell's embedding to another's is refused on every way in."""

import json
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers

from flower_raco import Job, RaCO, Run, UserError, fit
from flower_raco.core.base.device import Device
from flower_raco.core.encoders.encoders import load_encoder
from flower_raco.core.encoders.files import folder_digest
from flower_raco.core.encoders.validation import validate_encoder
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.site.site_file import SiteFile
from flower_raco.inspection.embedding import PredictionEmbedder

from encoders import SIZES, WORDS, bert_config, notes, scan, write_masking_encoder
from helpers import DeployedGrid, Serving, approve, edit, make_sites, statement
from networks import failing_on

DRAWS = "cannot train with the encoder '.*masking.*': it draws random numbers in eval mode"


def job_for(entry):
    data = {"label": "y", "classes": ["no", "yes"], "columns": {"x": entry}}
    return Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}, federation={"sites": 1})


def scans(count=20):
    labels = notes(count)["y"]
    return pd.DataFrame({"x": [scan(label, at) for at, label in enumerate(labels)], "y": labels})


@pytest.fixture(scope="module")
def masking(tmp_path_factory):
    """A job with ViT-MAE. It holds the size and the digest, so reading it loads no encoder."""
    folder = Path(write_masking_encoder(tmp_path_factory.mktemp("masking")))
    return job_for(
        {"image": str(folder), "size": SIZES["hidden_size"], "digest": folder_digest(folder)}
    )


def test_reading_a_job_that_only_names_it_refuses_it(masking):
    with pytest.raises(ValueError, match=DRAWS):
        job_for({"image": masking.data.columns["x"].encoder})


def test_it_may_predict_but_the_cache_that_this_fills_lets_it_train_nothing(
    masking, tmp_path, monkeypatch
):
    monkeypatch.setenv("FLOWER_RACO_CACHE", str(tmp_path / "cache"))
    found = ParsedTable(scans(), masking.data, PredictionEmbedder()).column("x")
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-5)
    assert list((tmp_path / "cache" / "embeddings").iterdir())
    with pytest.raises(UserError, match=DRAWS):
        fit(masking, scans())


def test_every_way_in_refuses_it_before_anything_is_spent(masking, cli, tmp_path):
    paths = make_sites(tmp_path, {"a": notes(5)})
    site, folder = paths["a"], masking.data.columns["x"].encoder
    scans().to_parquet(site.with_name("data.parquet"))
    edit(site, "data.csv", "data.parquet")
    edit(site, "\nledger =", f'\nencoders = ["{folder}"]\nledger =')
    Path("job.toml").write_text(masking.to_toml())
    for command in (
        ("train", "job.toml", site.with_name("data.parquet"), "--out", "run"),
        ("site", "check", "job.toml", "--site", site),
        ("site", "approve", "job.toml", "--site", site),
    ):
        refused = cli(*command)
        assert refused.status == 2
        assert "draws random numbers" in " ".join((refused.out + refused.err).split())
    with pytest.raises(UserError, match="the job's encoder"):
        RaCO.from_job(masking).start(DeployedGrid(paths))
    assert not statement(site).charges
    assert not [*tmp_path.glob("run"), *site.parent.glob("*/*")]


def test_a_stored_run_with_it_still_predicts(masking, tmp_path):
    rows = scans()
    with patch("flower_raco.api.fit.OwnerEmbedder", return_value=PredictionEmbedder()):
        fit(masking, rows, out=tmp_path)
    run = Run.load(tmp_path)
    assert len(run.predict(rows)) == len(rows)
    assert run.encode(rows).any(axis=1).all()
    assert "accuracy" in run.evaluate(rows)


def own(model, make):
    if "own" not in vars(model):
        model.own = make()
    return model.own


def seeding(model, hidden):
    np.random.seed(0)
    return np.random.random()


def in_a_buffer(model, hidden):
    if not hasattr(model, "total"):
        model.register_buffer("total", torch.zeros(()), persistent=False)
    model.total += hidden.abs().sum()


def in_an_attribute(model, hidden):
    model.last = float(hidden.abs().max())


def only_when_long(model, hidden):
    if hidden.shape[1] > 20:
        torch.rand(())


def outside_the_model(model, hidden, earlier=[]):  # noqa: B006
    earlier.append(hidden.abs().max())
    return earlier[-2:][0]


FAULTS = {
    "torch": (lambda *_: torch.rand(()) * 0, "from torch's generator"),
    "NumPy": (lambda *_: np.random.random() * 0, "from NumPy's generator"),
    "Python": (lambda *_: random.random() * 0, "from Python's generator"),
    "seeding": (seeding, "from NumPy's generator"),
    "own torch": (
        lambda m, _: torch.rand((), generator=own(m, torch.Generator)) * 0,
        "'model.own' changes",
    ),
    "own NumPy": (lambda m, _: own(m, np.random.default_rng).random() * 0, "'model.own' changes"),
    "own legacy": (lambda m, _: own(m, np.random.RandomState).rand() * 0, "'model.own' changes"),
    "own Python": (lambda m, _: own(m, random.Random).random() * 0, "'model.own' changes"),
    "fresh generator": (lambda *_: np.random.default_rng().random(), "one input gave two results"),
    "buffer": (in_a_buffer, "'model.total' changes"),
    "attribute": (in_an_attribute, "'model.last' changes"),
    "list": (lambda m, hidden: own(m, list).append(hidden), "'model.own.1' changes"),
    "elsewhere": (outside_the_model, "one input gave two results"),
}
"""For each: what an encoder adds to its output, and the words of its refusal.

Most add nothing, as a fault may that only a rare cell brings out.
"""


@pytest.fixture
def entry_of_a_copy(request, tmp_path):
    def entry(takes):
        folder = shutil.copytree(request.getfixturevalue(f"{takes}_encoder"), tmp_path / "copy")
        return {takes: str(folder)}

    return entry


def adding(fault, takes):
    kind = transformers.BertModel if takes == "text" else transformers.ViTModel
    forward = kind.forward

    def faulty(model, **given):
        output = forward(model, **given)
        output.last_hidden_state += fault(model, output.last_hidden_state) or 0
        return output

    return patch.object(kind, "forward", faulty)


@pytest.mark.parametrize("takes", ["text", "image"])
@pytest.mark.parametrize("name", FAULTS)
def test_any_draw_and_any_memory_is_refused_by_name(entry_of_a_copy, takes, name):
    entry, (fault, words) = entry_of_a_copy(takes), FAULTS[name]
    with adding(fault, takes), pytest.raises(ValueError, match=f"encoder '.*copy': .*{words}"):
        job_for(entry)


def test_a_draw_that_only_a_long_text_causes_is_refused(entry_of_a_copy):
    entry = entry_of_a_copy("text")
    with adding(only_when_long, "text"), pytest.raises(ValueError, match="torch's generator"):
        job_for(entry)


def test_a_tokenizer_that_splits_words_at_random_is_refused(tmp_path):
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    splitter.train_from_iterator(WORDS["no"], trainer)
    config = bert_config(vocab_size=splitter.get_vocab_size(), max_position_embeddings=256)
    transformers.BertModel(config).save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(tmp_path)
    job_for({"text": str(tmp_path)})
    settings = json.loads((tmp_path / "tokenizer.json").read_text())
    settings["model"]["dropout"] = 0.3
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="one input gave two results"):
        job_for({"text": str(tmp_path)})


def test_a_sound_encoder_passes_despite_a_hiccup_and_moves_no_generator(entry_of_a_copy):
    def draws():
        return float(torch.rand(())), np.random.random(), random.random()

    def seed():
        for seeder in (torch.manual_seed, np.random.seed, random.seed):
            seeder(0)

    def made_on_first_use(model, hidden):
        return own(model, lambda: torch.rand(()))

    entry = entry_of_a_copy("text")
    seed()
    expected = draws()
    seed()
    with adding(failing_on(made_on_first_use, [2]), "text"):
        job_for(entry)
    assert draws() == expected


def test_a_snapshot_made_without_validation_is_not_served(masking, tmp_path):
    paths = make_sites(tmp_path, {"a": notes(1)})
    scans().to_parquet(paths["a"].with_name("data.parquet"))
    edit(paths["a"], '"data.csv"', '"data.parquet"')
    edit(
        paths["a"], "\nledger =", f'\nencoders = ["{masking.data.columns["x"].encoder}"]\nledger ='
    )
    with patch.object(SiteFile, "embedder", lambda *_, **__: PredictionEmbedder()):
        approve(paths, masking)
    (grant,) = tmp_path.glob("a/approvals/*/approval.json")
    edit(grant, ',"encoders_vetted":true', "")
    grant.parent.rename(grant.parent.with_name("stored"))  # A grant is read once from each path.
    with pytest.raises(UserError, match="finds it unsafe"):
        RaCO.from_job(masking).start(DeployedGrid(paths, app=Serving()))
    assert not statement(paths["a"]).charges


def write_swin(folder, kind, **settings):
    config = transformers.SwinConfig(embed_dim=8, depths=[2] * 4, num_heads=[1] * 4)
    transformers.SwinModel(config).save_pretrained(folder)
    processor = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "size"),
    [("ViT", {"shortest_edge": 256, "longest_edge": 1333}), ("Vilt", {"shortest_edge": 512})],
)
def test_swin_is_refused_where_a_narrow_image_would_shrink_its_windows(tmp_path, kind, size):
    with pytest.raises(ValueError, match="remembers earlier inputs"):
        job_for({"image": write_swin(tmp_path, kind, size=size)})
    encoder = load_encoder(tmp_path, "image", Device("cpu"))  # Validation has left no trace in it.
    assert encoder.embeddings([encoder.example])[0].tobytes() == encoder._example.tobytes()


def test_swin_passes_on_square_images(tmp_path):
    assert job_for({"image": write_swin(tmp_path, "ViT", size=224)}).data.columns["x"].size == 64


def test_a_narrow_pass_on_which_the_machine_fails_once_is_not_taken_as_passed():
    model, failures = torch.nn.Identity(), [MemoryError()]

    def narrow_pass():
        if failures:
            raise failures.pop()
        model.window_size = 1
        return model

    fault, _ = validate_encoder(
        {"model": model}, lambda _: np.ones(2), [b"cell"], [narrow_pass], Device("cpu")
    )
    assert "window_size" in fault
