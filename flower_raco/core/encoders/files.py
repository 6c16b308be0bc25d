"""Where an encoder's files are, and their digest. None of them is code."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flower_raco.core.base.errors import UserError

CONFIG, SENTENCES, POOLING = "config.json", "sentence_bert_config.json", "1_Pooling/config.json"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors", "model-*.safetensors", _INDEX
_OF_TOKENS = "tokenizer*", "*vocab.*", "merges.txt", "*.codes", "*.model", "*tokens*.json"
_FILES = CONFIG, SENTENCES, POOLING, "*processor_config.json", *_WEIGHTS, *_OF_TOKENS
"""The patterns of the files that decide an embedding. No others are downloaded."""
_REDIRECTS = {
    "transformers_weights",
    "configuration_files",
    "fast_tokenizer_files",
    "vocab",
    "merges",
    "init_inputs",
}
"""The keys by which a configuration has other files loaded."""


def folder_of(name: str, may_download: bool) -> Path:
    """The folder of this name, or else that of the Hugging Face hub's model `NAME[@REVISION]`.

    The hub is asked only for a model that this machine does not have yet.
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
        raise UserError(f"the encoder {name!r} is not on this machine; `site check` downloads it")
    try:
        return Path(snapshot_download(model, **wanted))
    except Exception as error:  # The hub's client has errors of many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"the encoder {name!r} is not a folder, and cannot be had from the Hugging Face hub: "
            f"{cause}"
        ) from None


def require_inert(folder: Path) -> None:
    """Refuse an encoder whose loading could run code, or read files that no digest covers."""
    if not (_has_weights(folder) and (folder / CONFIG).is_file()):
        raise UserError(f"it needs {CONFIG} and model.safetensors; other weights can run code")
    shards = settings_in(folder, _INDEX).get("weight_map", {}).values()
    are_covered = all(re.fullmatch(r"model-[\w-]+\.safetensors", str(name)) for name in shards)
    settings = settings_in(folder), settings_in(folder, "tokenizer_config.json")
    keys = {key for each in settings for key, value in each.items() if value != []}
    # A tokenizer takes every key of this file as an argument, a path included.
    special = settings_in(folder, "special_tokens_map.json")
    if not are_covered or _REDIRECTS & keys or not all(re.search("_tokens?$", k) for k in special):
        raise UserError("it names other files for its parts; save it anew with `save_pretrained`")
    if (folder / "adapter_config.json").exists() or "quantization_config" in settings_in(folder):
        raise UserError("it is an adapter or is quantized; save it whole, with `save_pretrained`")


def require_covered(folder: Path, names: Iterable[str]) -> None:
    """Refuse an encoder that has one of these files, if no digest covers it."""
    if others := {name for name in names if (folder / name).exists()} - set(_covered(folder)):
        raise UserError(f"its tokenizer reads {min(others)}; save it as a tokenizer.json")


def digest_of(folder: Path) -> str:
    """The SHA-256 of a list of the files' own SHA-256s and names, as `sha256sum` prints it."""
    lines = []
    for name in _covered(folder):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _covered(folder: Path) -> list[str]:
    found = {file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder).as_posix() for file in found)


def settings_in(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    """One of an encoder's JSON files, or nothing if it lacks that."""
    return dict(json.loads(file.read_bytes())) if (file := folder / name).is_file() else {}


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
