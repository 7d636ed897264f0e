"""Plain text to ids, a word at a time, so that a word is tokenised once however often it recurs.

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
_PLAIN = re.compile(" ([A-Za-z]+)([,.]?)")

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_TINY = r"\w+|\n|\S"
_BYTE_LEVEL = (["ByteLevel"], ["Digits", "ByteLevel"], ["Split", "ByteLevel"])


class _Lexicon(dict[str, tuple[int, ...]]):
    """The ids of each word so far. Unlike `lru_cache`, it is bounded in characters."""

    def __init__(self, tokenizer: Tokenizer, spec: Mapping[str, Any]) -> None:
        self._tokenizer, self._characters = tokenizer, 0
        self._merge = tokenizer.model.tokenize if _only_merges_plain_words(spec) else None
        # One object for each id, so that prompts are compact, and quick to copy and compare.
        self._ids: dict[int, int] = {}

    def __missing__(self, word: str) -> tuple[int, ...]:
        self._characters += len(word)
        if self._characters > _REMEMBERED_CHARACTERS:
            self.clear()
            self._characters = len(word)
        if self._merge and (plain := _PLAIN.fullmatch(word)):  # Twice as quick as all the steps.
            ids = [token.id for token in self._merge(f"Ġ{plain[1]}")]
            ids += self[plain[2]] if plain[2] else ()
        else:
            ids = _tokenise(self._tokenizer, word).ids
        self[word] = found = tuple(map(self._ids.setdefault, ids, ids))
        return found


class Encoder:
    def __init__(self, tokenizer: Tokenizer, spec: Mapping[str, Any]) -> None:
        self._tokenizer, self._ids_of = tokenizer, _Lexicon(tokenizer, spec).__getitem__
        self._words = (_WORD if _keeps_words_apart(spec) else _WHOLE).findall

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._ids_of, self._words(text))))

    def shortened(self, text: str, tokens: int) -> str:
        """`text` up to where the token after its first `tokens` starts."""
        if _MOST_TOKENS_FOR_A_BYTE * len(text.encode(errors="surrogatepass")) <= tokens:
            return text
        words = self._words(text)
        counts = [0, *accumulate(map(len, map(self._ids_of, words)))]
        if counts[-1] <= tokens:
            return text
        # With the word before it, as a tokenizer may place a text's first token differently.
        last = bisect_right(counts, tokens) - 1
        first = max(last - 1, 0)
        offsets = _tokenise(self._tokenizer, "".join(words[first : last + 1])).offsets
        return text[: sum(map(len, words[:first])) + offsets[tokens - counts[first]][0]]


def _tokenise(tokenizer: Tokenizer, text: str) -> Encoding:
    # JSON can hold half a surrogate pair, which the tokenizer rejects.
    whole = text if text.isascii() else _SURROGATE.sub("\ufffd", text)
    return tokenizer.encode(whole, add_special_tokens=False)


def _keeps_words_apart(spec: Mapping[str, Any]) -> bool:
    """True only of the parts of a `tokenizer.json` for which that is known."""
    steps = [s for s in _steps(spec["pre_tokenizer"], "pretokenizers") if s["type"] != "Digits"]
    return (
        all(step["type"] == "NFC" for step in _steps(spec["normalizer"], "normalizers"))
        and not any(" " in token["content"] or token["rstrip"] for token in spec["added_tokens"])
        and bool(steps)
        and _splits_at_spaces(steps[0])
        and all(step["type"] == "ByteLevel" for step in steps[1:])
    )


def _only_merges_plain_words(spec: Mapping[str, Any]) -> bool:
    """Whether letters after a space reach the model as one piece, with the space as `Ġ`."""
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
    return [] if part is None else part.get(members, [part])
