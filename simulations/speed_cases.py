"""The models and batches on which `speed` times a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from flower_raco.core.models.builtin import resnet16

Batch = dict[str, Tensor]

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_VOCABULARY, _TOKENS = 30_522, 64
_BERT_MINI = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024}
_BERT_TOY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 32}


@dataclass(frozen=True)
class Case:
    make: Callable[[bool], nn.Module]
    """Makes the model. Given True it may make a toy, which needs no download."""
    inputs: Callable[[int], Batch]
    classes: int
    batch: int
    turn: int
    """How many steps a rival takes before it is the next one's turn."""
    turns: int = 12
    gpu_batch: int | None = None


def _numbers(*shape: int) -> Callable[[int], Batch]:
    return lambda count: {"input": torch.randint(-100, 101, (count, *shape)) / 100}


def _texts(count: int) -> Batch:
    """Tokens, of which up to three quarters are padding."""
    mask = (torch.arange(_TOKENS) < torch.randint(_TOKENS // 4, _TOKENS + 1, (count, 1))).long()
    return {"input_ids": mask * torch.randint(1, _VOCABULARY, mask.shape), "attention_mask": mask}


def _mlp(_: bool) -> nn.Module:
    dense = [nn.Linear(108, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)]
    return nn.Sequential(*dense)


def _small_cnn(_: bool) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def _transformer(toy: bool) -> nn.Module:
    """BERT-mini (Turc, Chang, Lee and Toutanova, 2019), with its dropout, and all of it trained."""
    import transformers

    sizes: dict[str, Any] = _BERT_TOY if toy else _BERT_MINI
    config = transformers.BertConfig(vocab_size=_VOCABULARY, num_attention_heads=4, **sizes)
    return cast(nn.Module, transformers.BertForSequenceClassification(config).train())


def _lora(toy: bool) -> nn.Module:
    """A pretrained encoder with its dropout, a new head, and LoRA on queries and values."""
    import peft
    import transformers

    load = transformers.AutoModelForSequenceClassification.from_pretrained
    encoder: Any = _transformer(toy) if toy else load(ENCODER)
    model = peft.get_peft_model(encoder, peft.LoraConfig(task_type="SEQ_CLS", r=8))
    return cast(nn.Module, model.train())


CASES = {
    "linear": Case(lambda _: nn.Linear(108, 2), _numbers(108), 2, 4096, turn=40, turns=25),
    "mlp": Case(_mlp, _numbers(108), 2, 1024, turn=12, turns=25),
    "cnn": Case(_small_cnn, _numbers(1, 28, 28), 10, 256, turn=4),
    "resnet": Case(
        lambda _: resnet16((3, 64, 64), 10), _numbers(3, 64, 64), 10, 64, 1, 5, gpu_batch=512
    ),
    "lora": Case(_lora, _texts, 2, 64, turn=1, turns=5, gpu_batch=512),
    "transformer": Case(_transformer, _texts, 2, 64, turn=1, turns=5, gpu_batch=512),
}
