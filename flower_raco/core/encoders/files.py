"""Finds an encoder's files, checks that loading them runs no code, and computes their digest."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from flower_raco.core.base.errors import UserError

SENTENCES, POOLING = "sentence_bert_config.json", "1_Pooling/config.json"
"""The files in which a sentence-transformers model gives its length limit and its pooling."""
ANY_SENTENCES, PROMPTS = "sentence_*_config.json", "config_sentence_transformers.json"
"""The pattern for other names of `SENTENCES`, and the file that gives a model's default prompt."""
_MODULES = "modules.json"
_MODULE_FILES = _MODULES, ANY_SENTENCES, PROMPTS, "[0-9]*/config.json", "[0-9]*/model.safetensors"
"""Patterns for the files that describe the modules of a sentence-transformers model."""
_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_WEIGHTS = "model.safetensors", "model-*.safetensors", _INDEX
_TOKENIZER = "tokenizer*", "*vocab.*", "merges.txt", "*.codes", "*.model", "*tokens*.json"
_FILES = _CONFIG, SENTENCES, POOLING, "*processor_config.json", *_WEIGHTS, *_TOKENIZER
"""Patterns for the files that `folder_digest` hashes. Stored jobs depend on this very list."""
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


def fetch_modules(name: str, folder: Path, may_download: bool) -> None:
    """Make sure that a text encoder from the hub has the files that describe its modules.

    A copy in the hub's cache may hold only what transformers needs, and would then pass for a bare
    transformer. The missing files come from the same commit.

    Args:
        name: The name that `find_encoder` was given.
        folder: The folder that `find_encoder` returned.
        may_download: Whether the hub may be contacted.

    Raises:
        UserError: If files may be missing, and may not or cannot be downloaded.
    """
    if Path(name).expanduser().is_dir():
        return
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    model = name.partition("@")[0]
    wanted: dict[str, Any] = {"revision": folder.name, "allow_patterns": [*_FILES, *_MODULE_FILES]}

    def require_complete(local_files_only: bool) -> None:
        snapshot_download(model, local_files_only=local_files_only, **wanted)
        # Without the list of the commit's files, the hub's client takes any copy for complete.
        get_cached_repo_tree(model, revision=folder.name)

    with suppress(Exception):  # The hub's client raises errors of many kinds.
        require_complete(local_files_only=True)
        return
    problem = (
        f"this machine's copy of the encoder {name!r} may lack the files that give its pooling"
    )
    if not may_download:
        raise UserError(f"{problem}; run `site check` to get them")
    try:
        require_complete(local_files_only=False)
    except Exception:
        advice = "connect to the Hugging Face hub once, or name a folder with all of its files"
        raise UserError(f"{problem}; {advice}") from None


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


def folder_digest(folder: Path, without: Collection[str] = ()) -> str:
    """Return the SHA-256 of what `sha256sum` prints for an encoder's files, sorted by name.

    Args:
        folder: The encoder's folder. Only the files that determine an embedding count.
        without: The names of files to leave out.
    """
    lines = _checksum_lines(folder, [name for name in _covered(folder) if name not in without])
    return hashlib.sha256(lines.encode()).hexdigest()


def digest_with_modules(folder: Path) -> str:
    """Return a digest of a text encoder's files and of its sentence-transformers modules.

    It always differs from `folder_digest`, even if there are no further files.

    Args:
        folder: The encoder's folder.
    """
    lines = _checksum_lines(folder, _covered(folder, _MODULE_FILES))
    return hashlib.sha256(f"{folder_digest(folder)}\n{lines}".encode()).hexdigest()


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """Return the entries of an encoder's modules.json, or an empty list if it is missing.

    Args:
        folder: The encoder's folder.
    """
    return list(json.loads(file.read_bytes())) if (file := folder / _MODULES).is_file() else []


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Return the contents of one of an encoder's JSON files, or an empty dict if it is missing.

    Args:
        folder: The encoder's folder.
        name: The file's path within the folder.
    """
    return dict(json.loads(file.read_bytes())) if (file := folder / name).is_file() else {}


def _checksum_lines(folder: Path, names: Iterable[str]) -> str:
    """Return what `sha256sum` prints for some of a folder's files."""
    stats = {name: (folder / name).stat() for name in names}
    return "".join(
        f"{_file_digest(folder / name, (stat.st_mtime_ns, stat.st_ctime_ns))}  {name}\n"
        for name, stat in stats.items()
    )


@lru_cache(maxsize=1024)
def _file_digest(path: Path, changed_at: object) -> str:
    """Return a file's SHA-256. `changed_at` is only part of the key, so a changed file is read."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _covered(folder: Path, patterns: Iterable[str] = _FILES) -> list[str]:
    """List the files that match the patterns, relative to the folder and in sorted order."""
    found = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder).as_posix() for file in found)


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
