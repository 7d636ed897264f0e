"""Turns text into a model's ids and back. No text can become a control token here."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from jaxagents.support.hub import read_json
from jaxagents.text.encoding import Encoder
from jaxagents.text.forms import FORMS
from jaxagents.text.tokenizer import load_tokenizer
from jaxagents.types.engine import Choices
from jaxagents.types.errors import ActionError, UserError


class Vocabulary:
    """Holds the tokenizer in a model's folder, with its control tokens and its stop ids.

    A control token is one that steers the model, such as `<|im_end|>` or `<think>`.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = load_tokenizer(folder)
            spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
        # Qwen does not mark `<think>` or `<tool_response>` as special, yet they steer the model.
        for token in spec["added_tokens"]:
            token["special"] |= bool(re.fullmatch("<.+>", token["content"]))
        self.controls = {t["content"]: t["id"] for t in spec["added_tokens"] if t["special"]}
        self.control_ids = frozenset(self.controls.values())
        self.control_pattern = _pattern_of(self.controls)
        if merges := spec["model"].get("merges"):
            # A control token such as `<|"|>` can be one word to a tokenizer, and so be merged.
            spec["model"]["merges"] = [m for m in merges if "".join(m) not in self.controls]
        self._plain = Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
        self._plain.encode_special_tokens = True
        encoder = Encoder(self._plain, spec)
        self.encode, self.shortened = encoder.encode, encoder.shortened
        self.special_tokens = self.tokenizer.special_tokens_map
        self.size: int = len(self.tokenizer)
        self.stop_ids = self._read_stop_ids(folder)
        self.stop_pattern = _pattern_of(t for t, n in self.controls.items() if n in self.stop_ids)
        self.name = ""
        """Among a run's models, those whose ids mean the same have the same name."""

    def as_json(self) -> str:
        """Returns the tokenizer in the format of `tokenizer.json`."""
        return self._plain.to_str()

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Says whether each id means the same token in both vocabularies."""
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def begins_with_control(self, text: str) -> bool:
        """Says whether a template's text begins with a control token."""
        return bool(re.match(self.control_pattern, text))

    def _read_stop_ids(self, folder: Path) -> tuple[int, ...]:
        """Returns the tokenizer's end id, then every other that a config file or a form names."""
        found = [self.tokenizer.eos_token_id]
        for name in ("generation_config.json", "config.json"):
            ids = read_json(folder / name).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        if all(stop is None for stop in found):
            raise UserError(f"The model in {folder} names no end-of-sequence token.")
        found += [self.controls.get(form.stop) for form in FORMS]
        return tuple(dict.fromkeys(stop for stop in found if stop is not None))

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, with their control tokens spelt out."""
        return self._plain.decode(list(ids), skip_special_tokens=False)

    def choices(self, options: Sequence[str], count: int) -> Choices:
        """Returns the constraint for a reply that is `count` different ones of `options`."""
        if not 1 <= count <= len(options):
            raise ActionError(f"Cannot pick {count} of {len(options)} choices.")
        encoded = tuple(tuple(self.encode(option)) for option in options)
        used = {token for option in encoded for token in option} if count > 1 else set()
        free = [ids for ids in map(self.encode, ",;\n|") if len(ids) == 1 and ids[0] not in used]
        if count > 1 and not free:
            raise ActionError("To pick several choices, one of , ; | or a newline must be in none.")
        return Choices(encoded, count, free[0][0] if free else -1, self.stop_ids[0], tuple(options))


def _pattern_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
