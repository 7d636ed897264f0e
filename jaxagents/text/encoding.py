"""Turns plain text into ids a word at a time, so that a word that recurs is tokenised only once.

Most tokenizers never join a space to the character before it. Their ids for a text are then
exactly those of its words, end to end. For any other tokenizer, a whole text is one word.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, chain
from typing import Any

from tokenizers import Encoding, Tokenizer

_REMEMBERED_CHARACTERS = 4 << 20
_MOST_TOKENS_FOR_A_BYTE = 4  # Normalising can triple a text, and a space may be put before it.
_SURROGATE = re.compile("[\ud800-\udfff]")
# Regex engines disagree on what white space is, so a word ends only in what none takes for it.
_WORD = re.compile(r".[^ ]*(?:(?<![\w!-~]) [^ ]*)*", re.S)
_WHOLE = re.compile(".+", re.S)
_PLAIN_WORD = re.compile(" ([A-Za-z]+)([,.]?)")

# These pre-tokenizer patterns are known to start a new piece at the space before a word.
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_TINY = r"\w+|\n|\S"
_BYTE_LEVEL = (["ByteLevel"], ["Digits", "ByteLevel"], ["Split", "ByteLevel"])


class _Lexicon(dict[str, tuple[int, ...]]):
    """Maps each word to its ids, and tokenises a word when it is first looked up.

    Unlike `lru_cache`, it is bounded in characters. When it is full, it forgets every word.
    """

    def __init__(self, tokenizer: Tokenizer, spec: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._characters = 0
        self._merge = tokenizer.model.tokenize if _only_merges_plain_words(spec) else None
        # One object for each id, so that prompts are compact, and quick to copy and compare.
        self._ids: dict[int, int] = {}

    def __missing__(self, word: str) -> tuple[int, ...]:
        self._characters += len(word)
        if self._characters > _REMEMBERED_CHARACTERS:
            self.clear()
            self._characters = len(word)
        if self._merge and (plain := _PLAIN_WORD.fullmatch(word)):
            # The model's merges alone are twice as quick as the tokenizer's whole pipeline.
            ids = [token.id for token in self._merge(f"Ġ{plain[1]}")]
            if punctuation := plain[2]:
                ids += self[punctuation]
        else:
            ids = _tokenise(self._tokenizer, word).ids
        self[word] = shared_ids = tuple(map(self._ids.setdefault, ids, ids))
        return shared_ids


class Encoder:
    """Encodes text exactly as `tokenizer` does. `spec` is the tokenizer's `tokenizer.json`."""

    def __init__(self, tokenizer: Tokenizer, spec: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._ids_of = _Lexicon(tokenizer, spec).__getitem__
        self._words = (_WORD if _keeps_words_apart(spec) else _WHOLE).findall

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, with no start or end token added."""
        return list(chain.from_iterable(map(self._ids_of, self._words(text))))

    def shortened(self, text: str, tokens: int) -> str:
        """Returns as much of `text` as its first `tokens` tokens cover."""
        if _MOST_TOKENS_FOR_A_BYTE * len(text.encode(errors="surrogatepass")) <= tokens:
            return text
        words = self._words(text)
        counts = [0, *accumulate(map(len, map(self._ids_of, words)))]
        if counts[-1] <= tokens:
            return text
        last = bisect_right(counts, tokens) - 1  # The cut falls in this word.
        # The word before it comes along, as a tokenizer may place a text's first token differently.
        first = max(last - 1, 0)
        offsets = _tokenise(self._tokenizer, "".join(words[first : last + 1])).offsets
        return text[: sum(map(len, words[:first])) + offsets[tokens - counts[first]][0]]


def _tokenise(tokenizer: Tokenizer, text: str) -> Encoding:
    # JSON can hold half a surrogate pair, which the tokenizer rejects.
    valid = text if text.isascii() else _SURROGATE.sub("\ufffd", text)
    return tokenizer.encode(valid, add_special_tokens=False)


def _keeps_words_apart(spec: Mapping[str, Any]) -> bool:
    """Says whether a `tokenizer.json` has only parts that are known never to join two words."""
    steps = [s for s in _steps(spec["pre_tokenizer"], "pretokenizers") if s["type"] != "Digits"]
    return (
        all(step["type"] == "NFC" for step in _steps(spec["normalizer"], "normalizers"))
        and not any(" " in token["content"] or token["rstrip"] for token in spec["added_tokens"])
        and bool(steps)
        and _splits_at_spaces(steps[0])
        and all(step["type"] == "ByteLevel" for step in steps[1:])
    )


def _only_merges_plain_words(spec: Mapping[str, Any]) -> bool:
    """Says whether letters after a space reach the model as one piece, with the space as `Ġ`."""
    steps = _steps(spec["pre_tokenizer"], "pretokenizers")
    return (
        _keeps_words_apart(spec)
        and [step["type"] for step in steps] in _BYTE_LEVEL
        and not steps[-1]["add_prefix_space"]
        and steps[0].get("behavior") != "Removed"
        and not any(re.fullmatch("[A-Za-z,.]+", token["content"]) for token in spec["added_tokens"])
    )


def _splits_at_spaces(step: Mapping[str, Any]) -> bool:
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return pattern in (_LLAMA_3, _QWEN_2)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed"}:
            return pattern == _TINY
        case {"type": "ByteLevel", "use_regex": True} | {"type": "Metaspace", "split": True}:
            return True
    return step["type"] in ("Whitespace", "WhitespaceSplit")


def _steps(part: Mapping[str, Any] | None, members: str) -> list[Mapping[str, Any]]:
    """Returns the steps of a normalizer or a pre-tokenizer. A sequence has them in `members`."""
    return [] if part is None else part.get(members, [part])
