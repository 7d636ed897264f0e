import json
import random
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from jaxagents.text import encoding
from jaxagents.text.encoding import Encoder
from jaxagents.text.vocabulary import Vocabulary

PIECES = [
    *(
        "the",
        "The",
        "cat",
        "it",
        " cat,",
        " The.",
        "'s",
        "'LL",
        "'",
        "1",
        "2024",
        "3.5",
        ",",
        ".",
        "?!",
        "(",
        "_",
    ),
    *("é", "e\u0301", "\u0301", "東京", "🙂", "▁", "²", "\x00", "<tag>", "\u200b", "\u180e"),
    *("\n", "\n\n", "\r\n", "\t", "\xa0", "\u2003", "\x1f", "\x85", "  ", *" " * 14),
]


def some_text(rng, most=40):
    return "".join(rng.choices(PIECES, k=rng.randrange(most)))


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False, "use_regex": False} | options)


def llama3():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    split = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    return {"pre_tokenizer": pre_tokenizers.Sequence([split, byte_level()])}


def qwen():
    from transformers import Qwen2Tokenizer

    theirs = Qwen2Tokenizer().backend_tokenizer
    return {"pre_tokenizer": theirs.pre_tokenizer, "normalizer": theirs.normalizer}


BY_WORD = {
    "llama3": llama3,
    "qwen": qwen,
    "smollm": lambda: {
        "pre_tokenizer": pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), byte_level(use_regex=True)]
        ),
        "added": AddedToken("<tag>", lstrip=True),
    },
    "lettered_token": lambda: llama3() | {"added": "he"},
    "prefix_space": lambda: {
        "pre_tokenizer": byte_level(use_regex=True, add_prefix_space=True),
        "post_processor": processors.ByteLevel(trim_offsets=True),
    },
    "metaspace": lambda: {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always")},
    "metaspace_first": lambda: {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
    "words": lambda: {"pre_tokenizer": pre_tokenizers.Whitespace(), "words": True},
    "tiny": lambda: {
        "pre_tokenizer": pre_tokenizers.Split(Regex(r"\w+|\n|\S"), "removed", invert=True),
        "words": True,
    },
}
# In each of these, a word's ids depend on its neighbours.
WHOLE = {
    "no_regex": lambda: {"pre_tokenizer": byte_level()},
    "unsplit": lambda: {"pre_tokenizer": pre_tokenizers.Metaspace(split=False)},
    "prepend": lambda: llama3() | {"normalizer": normalizers.Prepend("▁")},
    "spaced_token": lambda: llama3() | {"added": "the cat"},
    "stripping_token": lambda: llama3() | {"added": AddedToken("<tag>", rstrip=True)},
    "other_pattern": lambda: {"pre_tokenizer": pre_tokenizers.Split(Regex(r"\S+ ?"), "isolated")},
    "marked_first": lambda: {
        "pre_tokenizer": pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
        )
    },
}


def trained(name):
    parts, rng = (BY_WORD | WHOLE)[name](), random.Random(0)
    words, added = parts.pop("words", False), parts.pop("added", None)
    tokenizer = Tokenizer((models.WordLevel if words else models.BPE)(unk_token="[?]"))
    for part, value in parts.items():
        setattr(tokenizer, part, value)
    trainer = trainers.WordLevelTrainer if words else trainers.BpeTrainer
    tokenizer.train_from_iterator(
        [some_text(rng) for _ in range(500)],
        trainer(vocab_size=600, special_tokens=["[?]"], show_progress=False),
    )
    tokenizer.add_tokens([added] if added else [])
    return tokenizer, Encoder(tokenizer, json.loads(tokenizer.to_str()))


@pytest.mark.parametrize("name", BY_WORD | WHOLE)
def test_ids_and_cuts_are_those_of_the_whole_text(name):
    (tokenizer, encoder), rng = trained(name), random.Random(1)
    for text in (some_text(rng) for _ in range(500)):
        whole = tokenizer.encode(text, add_special_tokens=False)
        assert encoder.encode(text) == whole.ids, text
        starts = [*(start for start, _ in whole.offsets), len(text)]
        keep = rng.randrange(len(starts))
        assert encoder.shortened(text, keep) == text[: starts[keep]], (text, keep)


def test_smollm2s_ids_are_those_of_the_whole_text(smollm):
    vocabulary, rng = Vocabulary(smollm), random.Random(2)
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    for text in (readme, *(some_text(rng) for _ in range(500))):
        assert vocabulary.encode(text) == vocabulary.tokenizer.encode(text), text


@pytest.mark.parametrize("name", BY_WORD)
def test_a_word_is_tokenised_once(name, tokenised):
    _, encoder = trained(name)
    encoder.encode("it the cat the cat")
    encoder.encode("it cat the 2024 cat")
    assert tokenised == ["it", " the", " cat", " 2024"]


def test_few_words_are_remembered_and_half_a_surrogate_pair_is_text(monkeypatch, tokenised):
    monkeypatch.setattr(encoding, "_REMEMBERED_CHARACTERS", 8)
    tokenizer, encoder = trained("llama3")
    assert encoder.encode(" the cat \ud83d. the") == tokenizer.encode(" the cat \ufffd. the").ids
    assert tokenised.count(" the") == 2
