"""Finds an encoder's files, checks that loading them runs no code, and computes their digest."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flower_raco.core.base.errors import UserError

SENTENCES, POOLING = "sentence_bert_config.json", "1_Pooling/config.json"
"""The files in which a sentence-transformers model gives its length limit and its pooling."""
_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_WEIGHTS = "model.safetensors", "model-*.safetensors", _INDEX
_TOKENIZER = "tokenizer*", "*vocab.*", "merges.txt", "*.codes", "*.model", "*tokens*.json"
_FILES = _CONFIG, SENTENCES, POOLING, "*processor_config.json", *_WEIGHTS, *_TOKENIZER
"""Patterns for the files that determine an embedding. No others are downloaded or hashed."""
_REDIRECTS = {"transformers_weights", "configuration_files", "fast_tokenizer_files", "init_inputs"}
_REDIRECTS |= {"vocab", "merges"}
"""The keys with which a configuration can make transformers load other files."""


def find_encoder(name: str, may_download: bool) -> Path:
    """Find the folder that holds an encoder, and download the encoder if necessary.

    The Hugging Face hub is contacted only for a model that this machine does not have yet.

    Args:
        name: A local folder, or a model on the hub as `NAME` or `NAME@REVISION`.
        may_download: Whether the hub may be contacted.

    Returns:
        The folder's absolute path.

    Raises:
        UserError: If the encoder is not on this machine, and may not or cannot be downloaded.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    if name.startswith((".", "~")) or folder.is_absolute():
        raise UserError(f"there is no folder {folder.absolute()} with the encoder {name!r}")
    from huggingface_hub import snapshot_download

    model, _, revision = name.partition("@")
    wanted: dict[str, Any] = {"revision": revision or None, "allow_patterns": list(_FILES)}
    with suppress(OSError, ValueError):
        if _has_weights(folder := Path(snapshot_download(model, local_files_only=True, **wanted))):
            return folder
    if not may_download:
        raise UserError(f"the encoder {name!r} is not on this machine; run `site check` to get it")
    try:
        return Path(snapshot_download(model, **wanted))
    except Exception as error:  # The hub's client raises errors of many kinds.
        cause = str(error).strip().partition("\n")[0]
        problem = "is not a folder, and cannot be downloaded from the Hugging Face hub"
        raise UserError(f"the encoder {name!r} {problem}: {cause}") from None


def require_safe_to_load(folder: Path) -> None:
    """Check that loading an encoder runs no code, and reads only files that `folder_digest` hashes.

    Args:
        folder: The encoder's folder.

    Raises:
        UserError: If the weights are not safetensors, a configuration points to other files, or the
            model is an adapter (such as LoRA) or is quantized. The caller adds the encoder's name.
    """
    if not (_has_weights(folder) and (folder / _CONFIG).is_file()):
        raise UserError(f"it needs {_CONFIG} and model.safetensors, as other weights can run code")
    shards = read_settings(folder, _INDEX).get("weight_map", {}).values()
    are_covered = all(re.fullmatch(r"model-[\w-]+\.safetensors", str(name)) for name in shards)
    config, tokenizer = (read_settings(folder, name) for name in (_CONFIG, "tokenizer_config.json"))
    keys = {key for key, value in (*config.items(), *tokenizer.items()) if value != []}
    # A tokenizer takes every key of this file as an argument, even one that holds a path.
    special = read_settings(folder, "special_tokens_map.json")
    if not are_covered or _REDIRECTS & keys or not all(re.search("_tokens?$", k) for k in special):
        raise UserError("its configuration names other files; save it again with `save_pretrained`")
    if (folder / "adapter_config.json").exists() or "quantization_config" in config:
        raise UserError("it is an adapter or is quantized; save a full model by `save_pretrained`")


def require_covered(folder: Path, names: Iterable[str]) -> None:
    """Check that `folder_digest` hashes every file that an encoder's tokenizer reads.

    Otherwise two encoders with the same digest could give different embeddings.

    Args:
        folder: The encoder's folder.
        names: The files that the tokenizer reads if they exist.

    Raises:
        UserError: If one of the files exists and the digest does not cover it.
    """
    if others := {name for name in names if (folder / name).exists()} - set(_covered(folder)):
        raise UserError(f"its tokenizer reads the unsupported {min(others)}; use a tokenizer.json")


def folder_digest(folder: Path) -> str:
    """Return the SHA-256 of what `sha256sum` prints for an encoder's files, sorted by name.

    Args:
        folder: The encoder's folder. Only the files that determine an embedding count.
    """
    lines = []
    for name in _covered(folder):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Return the contents of one of an encoder's JSON files, or an empty dict if it is missing.

    Args:
        folder: The encoder's folder.
        name: The file's path within the folder.
    """
    return dict(json.loads(file.read_bytes())) if (file := folder / name).is_file() else {}


def _covered(folder: Path) -> list[str]:
    """List the files that `folder_digest` hashes, relative to the folder and in sorted order."""
    found = {file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder).as_posix() for file in found)


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
