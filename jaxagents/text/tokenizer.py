"""Loads a model's tokenizer as transformers defines it, and keeps the result for the next launch.

`AutoTokenizer` imports torch wherever that is installed, which takes seconds and a quarter of a
gigabyte. The plain class that is built from its result does not.
"""

import hashlib
import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from jaxagents.support.caches import cache_folder
from jaxagents.support.files import building

DESCRIPTION_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
)
"""All of a model but its weights."""


def load_tokenizer(folder: Path) -> Any:
    # Or it would warn that torch is missing, which its tokenizers do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import PreTrainedTokenizerFast

    kept = cache_folder("tokenizers") / _fingerprint(folder)
    try:
        backend, options = _read(kept)
    except Exception:  # It is missing or damaged. The tokenizers package raises nothing narrower.
        shutil.rmtree(kept, ignore_errors=True)
        backend, options = _resolve(folder)
        _keep(kept, backend, options)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _read(kept: Path) -> tuple[Tokenizer, dict[str, Any]]:
    options = json.loads((kept / "options.json").read_bytes())
    return Tokenizer.from_file(str(kept / "tokenizer.json")), options


def _resolve(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    options = {**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
    return tokenizer.backend_tokenizer, options


def _keep(kept: Path, backend: Tokenizer, options: dict[str, Any]) -> None:
    with building(kept) as draft:
        (draft / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        (draft / "options.json").write_text(json.dumps(options))


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256(f"1 {version('transformers')} {version('tokenizers')}".encode())
    others = [*folder.glob("*.model"), *folder.glob("additional_chat_templates/*")]
    for file in (*(folder / name for name in DESCRIPTION_FILES), *sorted(others)):
        if file.is_file():
            digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:32]
