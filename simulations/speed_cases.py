"""The models and batches on which `speed` times a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from flower_raco.core.models.builtin import resnet16
from simulations.end_to_end_programs import small_cnn

Batch = dict[str, Tensor]

_VOCABULARY, _TOKENS = 30_522, 64


class _BertShape(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int


_BERT_MINI = _BertShape(4, 256, 1024, 4)
"""The shape of BERT-mini (Turc, Chang, Lee and Toutanova, 2019)."""
_MINI_LM = _BertShape(6, 384, 1536, 12)
"""The shape of sentence-transformers/all-MiniLM-L6-v2."""
_BERT_TOY = _BertShape(1, 16, 32, 4)


@dataclass(frozen=True)
class Case:
    make: Callable[[bool], nn.Module]
    """Makes the model. Given True it may make a toy."""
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


def _bert(shape: _BertShape) -> nn.Module:
    """A classifier with dropout and random weights, so that nothing is downloaded."""
    import transformers

    config = transformers.BertConfig(vocab_size=_VOCABULARY, **shape._asdict())
    return cast(nn.Module, transformers.BertForSequenceClassification(config).train())


def _transformer(toy: bool) -> nn.Module:
    """BERT-mini, all of it trained."""
    return _bert(_BERT_TOY if toy else _BERT_MINI)


def _lora(toy: bool) -> nn.Module:
    """A frozen encoder of MiniLM's shape, with a trained head and LoRA on queries and values."""
    import peft

    encoder = _bert(_BERT_TOY if toy else _MINI_LM)
    model = peft.get_peft_model(encoder, peft.LoraConfig(task_type="SEQ_CLS", r=8))
    return cast(nn.Module, model.train())


CASES = {
    "linear": Case(lambda _: nn.Linear(108, 2), _numbers(108), 2, 4096, turn=40, turns=25),
    "mlp": Case(_mlp, _numbers(108), 2, 1024, turn=12, turns=25),
    "cnn": Case(lambda _: small_cnn(), _numbers(1, 28, 28), 10, 256, turn=4),
    "resnet": Case(
        lambda _: resnet16((3, 64, 64), 10), _numbers(3, 64, 64), 10, 64, 1, 5, gpu_batch=512
    ),
    "lora": Case(_lora, _texts, 2, 64, turn=1, turns=5, gpu_batch=512),
    "transformer": Case(_transformer, _texts, 2, 64, turn=1, turns=5, gpu_batch=512),
}
