"""Loads a model's tokenizer as transformers defines it, and caches it for the next launch.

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
"""These are the files of a model's folder, apart from its weights."""


def load_tokenizer(folder: Path) -> Any:
    """Returns the tokenizer in a model's folder, as a `PreTrainedTokenizerFast`."""
    # Otherwise transformers warns that torch is missing, though its tokenizers do not need it.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import PreTrainedTokenizerFast

    cached = cache_folder("tokenizers") / _fingerprint(folder)
    try:
        options = json.loads((cached / "options.json").read_bytes())
        backend = Tokenizer.from_file(str(cached / "tokenizer.json"))
    except Exception:  # It is missing or damaged. The tokenizers package raises nothing narrower.
        shutil.rmtree(cached, ignore_errors=True)
        backend, options = _load_with_transformers(folder)
        with building(cached) as draft:
            (draft / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
            (draft / "options.json").write_text(json.dumps(options))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _load_with_transformers(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns what `AutoTokenizer` builds, and its special tokens and chat template."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    options = {**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
    return tokenizer.backend_tokenizer, options


def _fingerprint(folder: Path) -> str:
    """Returns a hash of the files and the library versions that decide a folder's tokenizer."""
    digest = hashlib.sha256(f"1 {version('transformers')} {version('tokenizers')}".encode())
    others = [*folder.glob("*.model"), *folder.glob("additional_chat_templates/*")]
    for file in (*(folder / name for name in DESCRIPTION_FILES), *sorted(others)):
        if file.is_file():
            digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:32]
