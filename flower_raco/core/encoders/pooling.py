"""How a text encoder makes one embedding from its tokens' states, as sentence-transformers does.

A sentence-transformers model lists its modules in `modules.json`: the transformer, its pooling, and
any layers after the pooling. Whatever cannot be reproduced exactly here is refused.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.encoders import files

_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": lambda states, positions: positions @ states / positions.sum(),
    "lasttoken": lambda states, _: states[-1],
}
"""For each `pooling_mode`, a function of the tokens' states and their positions, counted from 1."""
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The flags that older models have in place of `pooling_mode`, in the order of concatenation."""
_ACTIVATIONS = "Identity", "Tanh", "Sigmoid", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Mish"
"""The classes of `torch.nn` that a Dense module may name."""
_ON_THE_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
"""The settings with which a layer reads and replaces the pooled embedding."""
_FOR_PLAIN_TEXT = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
"""The settings with which the transformer reads plain text and returns its tokens' final states."""


@dataclass(frozen=True)
class Pipeline:
    """The steps around a text encoder's transformer, as the encoder's files describe them."""

    modes: tuple[str, ...] = ("mean",)
    """The pooling modes, whose results are concatenated."""
    include_prompt: bool = True
    """Whether the prompt's tokens are pooled. The transformer reads them in any case."""
    prompt: str = ""
    """The text that precedes each cell, unless the column gives a prefix."""
    max_tokens: int | None = None
    """The most tokens that are read, if the files set a limit besides the tokenizer's."""
    lower_case: bool = False
    """Whether the text is put in lower case before it is tokenized."""
    layers: tuple[tuple[str, str], ...] = ()
    """The type and the subfolder of each layer after the pooling."""
    truncate_dim: int | None = None
    """How many of the embedding's first entries are kept, or None for all."""
    digest: str = field(default="", compare=False)
    """Identifies the encoder's files together with these steps."""

    def pool(self, states: Tensor, prompt_tokens: int) -> Tensor:
        """Pool the final states of one text's tokens.

        Args:
            states: An array of shape (tokens, hidden size), with no padding on either side.
            prompt_tokens: How many of the first tokens belong to the prompt.

        Returns:
            The results of all the modes, as one vector.
        """
        start = 0 if self.include_prompt else prompt_tokens
        positions = torch.arange(1, len(states) + 1).to(states)
        return torch.cat([_POOLS[mode](states[start:], positions[start:]) for mode in self.modes])


def own_pipeline(folder: Path) -> Pipeline:
    """Return the steps that give a text encoder's own embedding. A bare transformer gets the mean.

    The digest is the same as that of `basic_pipelines` if and only if the steps are the same. So a
    job's digest says which embedding the job means.

    Args:
        folder: The encoder's folder.

    Raises:
        UserError: If the encoder has a module or a setting that is not supported.
    """
    pooling_file, layers = _modules(folder)
    pooling = files.read_settings(folder, pooling_file)
    _require_supported(
        pooling,
        pooling_file,
        free={"pooling_mode", "include_prompt", *_MODE_OF_FLAG}
        | {"embedding_dimension", "word_embedding_dimension"},
    )
    # Early models name this file after their architecture, as in sentence_roberta_config.json.
    others = sorted(file.name for file in folder.glob(files.ANY_SENTENCES))
    name = files.SENTENCES if files.SENTENCES in others or not others else others[0]
    transformer = files.read_settings(folder, name)
    free = {"max_seq_length", "do_lower_case", "unpad_inputs"}
    _require_supported(transformer, name, free=free, fixed=_FOR_PLAIN_TEXT)
    model = files.read_settings(folder, files.PROMPTS)
    own = Pipeline(
        modes=_modes(pooling),
        include_prompt=bool(pooling.get("include_prompt", True)),
        prompt=_default_prompt(model),
        max_tokens=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        layers=layers,
        truncate_dim=model.get("truncate_dim"),
    )
    basic = basic_pipelines(folder)[0]
    return basic if own == basic else replace(own, digest=files.digest_with_modules(folder))


def basic_pipelines(folder: Path) -> tuple[Pipeline, Pipeline]:
    """Return the pipelines that a stored run's digest may stand for, besides the encoder's own.

    They pool by the mean, or by the first token if `pooling_mode_cls_token` is set, and apply
    nothing else. A run that was trained on such embeddings needs them to predict and to resume.

    Args:
        folder: The encoder's folder.

    Returns:
        The pipeline for the folder's files, and the one for only those files that transformers
        downloads. The run's copy of the encoder may have had no others.
    """
    uses_cls = files.read_settings(folder, files.POOLING).get("pooling_mode_cls_token")
    basic = Pipeline(
        modes=("cls" if uses_cls else "mean",),
        max_tokens=files.read_settings(folder, files.SENTENCES).get("max_seq_length"),
        digest=files.folder_digest(folder),
    )
    return basic, Pipeline(digest=files.folder_digest(folder, (files.SENTENCES, files.POOLING)))


def load_layers(folder: Path, pipeline: Pipeline) -> nn.Sequential:
    """Load the layers that follow a text encoder's pooling.

    Args:
        folder: The encoder's folder.
        pipeline: The encoder's steps.

    Returns:
        The layers, in eval mode. Without any, the result returns its input.

    Raises:
        UserError: If a layer has a setting that is not supported, or has no safetensors weights.
    """
    layers = nn.Sequential()
    for kind, path in pipeline.layers:
        layer = _LAYERS[kind](files.read_settings(folder, f"{path}/config.json"))
        if layer.state_dict():
            if not (weights := folder / path / "model.safetensors").is_file():
                raise UserError(f"it needs {path}/model.safetensors, as other weights can run code")
            layer.load_state_dict(load_file(weights))
        layers.append(layer)
    return layers.eval()


class _Dense(nn.Module):
    """A linear layer and an activation, with an optional residual connection."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        name = settings.get("activation_function", "torch.nn.Tanh")
        activation = name.rpartition(".")[2]
        if not name.startswith("torch.nn.") or activation not in _ACTIVATIONS:
            raise UserError(f"its Dense module's activation {name!r} is not supported")
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        self.activation = getattr(nn, activation)()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vector: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(vector))
        return output if self.residual is None else output + self.residual(vector)


class _LayerNorm(nn.Module):
    """Layer normalisation, with its weights named as sentence-transformers saves them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, vector: Tensor) -> Tensor:
        output: Tensor = self.norm(vector)
        return output


class _Normalize(nn.Module):
    """Scaling to norm 1."""

    def forward(self, vector: Tensor) -> Tensor:
        return nn.functional.normalize(vector, dim=-1)


_LAYERS: dict[str, Callable[[Mapping[str, Any]], nn.Module]] = {
    "Dense": _Dense,
    "LayerNorm": _LayerNorm,
    "Normalize": lambda _: _Normalize(),
    "Dropout": lambda _: nn.Identity(),
}
"""For each type of module that may follow the pooling, a function from its settings to a layer."""
_LAYER_KEYS = {"in_features", "out_features", "bias", "activation_function", "use_residual"}
_LAYER_KEYS |= {"dimension", "dropout"}
"""The settings of those modules that may have any value."""


def _modules(folder: Path) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Return the pooling's file, and the type and subfolder of each layer after the pooling."""
    listed = files.read_modules(folder)
    if not listed:
        return files.POOLING, ()
    # A class from any other package keeps its full name, and so is refused.
    kinds = [re.sub(r"^sentence_transformers\.(\w+\.)*", "", each["type"]) for each in listed]
    paths = [each["path"] for each in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_LAYERS):
        raise UserError(
            f"its modules are {', '.join(kinds)}; only a Transformer, then a Pooling, and then any "
            f"of {', '.join(_LAYERS)} are supported"
        )
    if paths[0] or not all(re.fullmatch(r"\d+_\w+", path) for path in paths[1:]):
        raise UserError("its modules are in unusual folders; save it with sentence-transformers")
    if not (folder / (pooling_file := f"{paths[1]}/config.json")).is_file():
        raise UserError(f"it lacks {pooling_file}, which gives its pooling")
    layers = list(zip(kinds[2:], paths[2:], strict=True))
    for name in (f"{path}/config.json" for _, path in layers):
        settings = files.read_settings(folder, name)
        _require_supported(settings, name, free=_LAYER_KEYS, fixed=_ON_THE_EMBEDDING)
    # These change nothing at the end, since every embedding is scaled to norm 1 anyway.
    while layers and layers[-1][0] in ("Normalize", "Dropout"):
        layers.pop()
    return pooling_file, tuple(layers)


def _modes(pooling: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the modes that a pooling's settings name. `pooling_mode` overrides the older flags."""
    flagged = [mode for flag, mode in _MODE_OF_FLAG.items() if pooling.get(flag)]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in _POOLS]:
        raise UserError(f"its pooling mode {unknown[0]!r} is not one of {listing(_POOLS, 6)}")
    return modes


def _default_prompt(model: Mapping[str, Any]) -> str:
    """Return the prompt that a model's settings name as the default, or "" if they name none."""
    name, prompts = model.get("default_prompt_name"), model.get("prompts") or {}
    if name is not None and name not in prompts:
        raise UserError(f"its default prompt {name!r} is not among its prompts in {files.PROMPTS}")
    return prompts.get(name) or ""


def _require_supported(
    settings: Mapping[str, Any], file: str, free: set[str], fixed: Mapping[str, Any] | None = None
) -> None:
    """Refuse a module's settings unless each is empty, is `free`, or has its value in `fixed`."""
    for key, value in settings.items():
        if value and key not in free and value != (fixed or {}).get(key):
            hint = " (a chat template)" if key == "modality_config" and "message" in value else ""
            raise UserError(f"its {file} sets {key} to a value that is not supported{hint}")
