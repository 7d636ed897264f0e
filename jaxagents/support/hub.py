"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from jaxagents.types.errors import UserError

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt"]
_WEIGHT_FILES = ["model*.safetensors"]


def model_folder(name: str) -> Path:
    """Returns a model's local folder, after any download. It never fetches a pickle or code."""
    folder = _folder(name, _TEXT_FILES + _WEIGHT_FILES)
    if not any(folder.glob("*.safetensors")):
        raise UserError(
            f"Model {name!r} has no safetensors weights. Pickled weights are never loaded; "
            "convert them with transformers' save_pretrained."
        )
    return folder


def model_config(name: str) -> dict[str, Any]:
    """Returns the content of a model's `config.json`, and downloads no weights."""
    return read_json(_folder(name, ["config.json"]) / "config.json")


def _folder(name: str, files: list[str]) -> Path:
    """Returns the folder `name`, or else downloads the hub repository's matching `files`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, files)
    if not (folder / "config.json").is_file():
        raise UserError(f"Model {name!r} has no config.json.")
    return folder


def _download(name: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if name.startswith((".", "/", "~")):
        raise UserError(f"Model folder {name!r} does not exist.")
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Model {name!r} is no folder, and its download failed: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Returns the content of a JSON file, or an empty dict if there is no such file."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
