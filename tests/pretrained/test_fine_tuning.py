"""Models of transformers, peft and timm, as they come."""

import copy
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from flower_raco import DataWarning, Job, Run, UserError, fit
from flower_raco.audit.audit import audit
from flower_raco.core.privacy.plan import Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.inspection.checks import read_checked
from flower_raco.job.planning import make_plan

from encoders import SIZES, VOCABULARY, bert_config, notes, tokenizer
from helpers import blocks, exact_sums, summation_of
from networks import SEED

pytestmark = pytest.mark.integration

TOKENS = [
    {"column": "input_ids", "shape": [8], "vocabulary": len(VOCABULARY), "pad": 0},
    {"column": "attention_mask", "shape": [8], "vocabulary": 2, "pad": 0},
]
PIXELS = {"column": "pixel_values", "shape": [3, 16, 16]}
TIMM_FOLDER = Path(sys.prefix, "timm")
"""Where `make install-dev` puts timm and torchvision, so that only `import_timm` finds them."""


def bert(**more):
    return transformers.BertForSequenceClassification(bert_config(initializer_range=0.2, **more))


def lora():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(bert().to(torch.bfloat16), config)


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8, "pad_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=len(VOCABULARY), bos_token_id=2, eos_token_id=3, **sizes
    )
    return transformers.GPT2ForSequenceClassification(config)


def roberta():
    """It works out its positions from the tokens."""
    sizes = {"vocab_size": len(VOCABULARY), "intermediate_size": 48, "max_position_embeddings": 9}
    config = transformers.RobertaConfig(**SIZES, **sizes, pad_token_id=0, initializer_range=0.2)
    return transformers.RobertaForSequenceClassification(config).eval()


def frozen_vit():
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, intermediate_size=48)
    model = transformers.ViTForImageClassification(config)
    model.vit.requires_grad_(False).layernorm.requires_grad_()
    return model


@cache
def import_timm():
    """Import the real timm, even beside a CPU-only torch.

    timm imports torchvision, whose wheel on PyPI is built for CUDA. With a CPU-only torch, its
    compiled detection operators do not load, and the module that registers their shapes raises an
    error. timm uses none of them, so that one module is replaced by an empty one.

    Both packages are hidden again afterwards, because transformers imports them if it finds them.
    """
    before = set(sys.modules)
    sys.modules.setdefault("torchvision._meta_registrations", ModuleType("empty"))
    try:
        with patch.object(sys, "path", [str(TIMM_FOLDER), *sys.path]):
            import timm
    finally:
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in ("timm", "torchvision"):
                del sys.modules[name]
    return timm


def timm_resnet():
    model = import_timm().create_model("test_resnet", num_classes=2)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):  # As if they were pretrained.
            layer.running_var.uniform_(0.5, 2)
            nn.init.ones_(layer.weight)
    return model


def job_for(spec, model, **strategy):
    data = {"label": "y", "classes": [0, 1], "input": spec}
    privacy, model = {"epsilon": 8.0, "delta": 1e-5}, {"module": model, "micro_batch": 16}
    return Job(data=data, privacy=privacy, model=model, strategy={"sample_rate": 1.0} | strategy)


def items_for(spec, count, seed=0):
    rows, generator = notes(count, seed), torch.Generator().manual_seed(seed)
    if spec is PIXELS:
        images = torch.randn(count, *spec["shape"], generator=generator).bfloat16()
        return [{"pixel_values": image, "y": at % 2} for at, image in enumerate(images)]
    split = tokenizer()
    return [{**split(note), "y": int(y == "yes")} for note, y in rows[["note", "y"]].to_numpy()]


def logits_of(module, item, spec):
    if spec is PIXELS:
        output = module(item["pixel_values"][None].float())
    else:
        given = {n: torch.tensor([item[n]]) for n in ("input_ids", "attention_mask")}
        output = module(**{n: functional.pad(v, (0, 8 - v.shape[1])) for n, v in given.items()})
    return getattr(output, "logits", output)


@pytest.mark.parametrize(
    ("make", "spec"),
    [
        (bert, TOKENS),
        (lora, TOKENS),
        (gpt2, TOKENS),
        (roberta, TOKENS),
        (frozen_vit, PIXELS),
        (timm_resnet, PIXELS),
    ],
)
def test_each_uses_the_layered_backend_and_adds_just_what_its_records_do_alone(make, spec):
    torch.manual_seed(0)
    asked, items = job_for(spec, make()), items_for(spec, 19)
    model = asked.model.build(asked.data)
    assert type(model.backends.training.backend).__name__ == "Layered"
    assert model.value_dependent_operations() == []
    plan, records = make_plan(asked, 1, model), read_checked(items, asked.data).records()

    def total(chosen):
        summation = summation_of(records.of_people(chosen), plan, model)
        broadcast = Broadcast(model.initial(), clip=1e-4)
        return exact_sums(summation, plan.release(Role.STEP), broadcast)["gradient"]

    indices = np.arange(len(items))
    found, module = total(indices >= 0), copy.deepcopy(model.adapter.module)
    np.testing.assert_array_equal(found - total(indices != 3), total(indices == 3))
    expected, trained = 0, [p for p in module.parameters() if p.requires_grad]
    for item in items:
        torch.manual_seed(SEED)
        loss = functional.cross_entropy(logits_of(module, item, spec), torch.tensor([item["y"]]))
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        expected += functional.normalize(torch.cat([each.flatten() for each in gradients]), dim=0)
    assert np.linalg.norm(found - expected.numpy()) < 0.01 * expected.norm()


def test_timms_batch_norms_keep_pretrained_statistics_and_are_refused_without_any():
    def modes(module):
        return {layer.training for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)}

    def build(module):
        asked = job_for(PIXELS, module)
        return asked.model.build(asked.data)

    pretrained = timm_resnet()
    assert modes(build(pretrained).adapter.module) == {False}
    assert modes(pretrained) == {True}
    with pytest.raises(UserError, match=r"\(BatchNorm2d\) takes statistics over records"):
        build(import_timm().create_model("test_resnet", num_classes=2))


def test_lora_learns_from_unpadded_items_and_leaves_the_encoder_as_it_was(tmp_path):
    torch.manual_seed(0)
    model, test = lora().eval(), items_for(TOKENS, 50, seed=1)
    asked = job_for(TOKENS, model, steps=20, learning_rate=0.05, clip=4.0)
    run = fit(asked, items_for(TOKENS, 300), out=tmp_path, seed=0)
    predicted = Run.load(tmp_path, model=model).predict(test)["prediction"]
    assert (predicted == [item["y"] for item in test]).mean() > 0.9
    trained = run.module()
    assert [int(logits_of(trained, item, TOKENS).argmax()) for item in test] == predicted.tolist()
    for (name, before), after in zip(model.named_parameters(), trained.parameters(), strict=True):
        assert torch.equal(before.float(), after) != before.requires_grad, name


def test_the_manuals_example_runs(text_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes(20).to_csv("notes.csv")
    (code,) = blocks("docs/pretrained.md", "python")
    exec(code.replace("sentence-transformers/all-MiniLM-L6-v2", text_encoder), {})
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_the_default_steps_suit_how_much_of_a_pretrained_model_is_trained():
    models = bert(), frozen_vit(), nn.Linear(8, 2)
    found = [job_for(TOKENS, model).strategy for model in models]
    assert [(s.steps, s.learning_rate) for s in found] == [(77, 0.002), (77, 0.02), (224, 0.02)]


def test_the_audit_passes_lora():
    found = audit(job_for(TOKENS, lora().eval(), steps=3), 1, rounds=100, crowd=20)
    assert 5 < found.audited_epsilon <= 8


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(5, 2), nn.Linear(7, 2)

    def forward(self, photo, words, amounts):
        joined = torch.cat([photo.flatten(1), self.table(words).mean(1), amounts], 1)
        return {"logits": self.dense(joined)}


MIXED = [
    {"column": "photo", "shape": [2, 2], "pixels": True},
    {"column": "words", "shape": [3], "vocabulary": 5, "pad": 4},
    {"column": "amounts", "shape": [1]},
]


def test_inputs_of_several_kinds_reach_the_model_as_declared_from_any_form_of_item():
    given = {"photo": [[0, 51], [102, 255]], "words": [1, 2], "amounts": [-0.5]}
    run = fit(job_for(MIXED, Both(), steps=1), [given | {"y": 1}], seed=0)
    arguments = torch.tensor([[0, 0.2, 0.4, 1]]), torch.tensor([[1, 2, 4]]), torch.tensor([[-0.5]])
    expected = run.module()(*arguments)["logits"].softmax(1)[0, 1].item()
    for item in (given, (given, 1), (tuple(given.values()), 1)):
        found = run.predict([item], scores=True)["score_1"].item()
        assert found == pytest.approx(expected, abs=1e-6)


def test_the_data_owner_is_told_of_missing_and_unused_keys_in_an_item():
    asked, items = job_for(TOKENS, bert(), steps=1), items_for(TOKENS, 5)
    with pytest.raises(UserError, match=r"item 0 .* no 'y'"):
        read_checked([{"labels": 0, **tokenizer()("pain")}], asked.data)
    with pytest.raises(UserError, match=r"'input_ids' has the shape \[11\], not \[8\]"):
        read_checked([{"y": 0, **tokenizer()("pain " * 9)}], asked.data)
    with pytest.warns(DataWarning, match="'attention_mask' that the model never gets"):
        read_checked(items, job_for(TOKENS[:1], bert()).data)
    with pytest.raises(UserError, match=r"'words' of shape .* unexpected keyword"):
        fit(job_for(MIXED[1:2], nn.Embedding(5, 2)), [{"words": [1], "y": 0}])
    with pytest.raises(ValueError, match="lists the column 'input_ids' twice"):
        job_for(TOKENS[:1] * 2, bert())


def test_a_padding_mask_adds_no_arithmetic_and_keeps_the_layered_backend():
    def cost(spec):
        asked = job_for(spec, bert())
        model = asked.model.build(asked.data)
        records = read_checked(items_for(TOKENS, 16), asked.data).records()
        plan = make_plan(asked, 1, model)
        with FlopCounterMode(display=False) as counter:
            exact_sums(
                summation_of(records, plan, model),
                plan.release(Role.STEP),
                Broadcast(model.initial()),
            )
        return type(model.backends.training.backend), model.micro_batch, counter.get_total_flops()

    with pytest.warns(DataWarning, match="attention_mask"):
        assert cost(TOKENS) == cost(TOKENS[:1])
