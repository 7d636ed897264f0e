"""Measures by rules how well an English text retells its source. Each measure is from 0 to 1."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean

_FUNCTION_WORDS = frozenset(
    """a about after all also an and any are as at be been between both but by can could do does
    each for from had has have he her his how i if in into is it its may more most my no not of on
    one only or other our over she so some such than that the their them then there these they this
    those through to under was we were what when where which while who will with without would you
    """.split()  # noqa: SIM905
)
_ENOUGH_COVERAGE = 0.5
_WINDOW_WORDS = 20


def writing_quality(
    sections: Mapping[str, str], required: Sequence[str], source: str, length: tuple[int, int]
) -> dict[str, float]:
    """Returns `quality`, which is `honesty * mean(structure, style, coverage)`, and those four.

    `sections` has the text of each one that was written, `required` names all that should be, and
    `length` is the range of words that each should have.
    """
    texts = list(sections.values())
    measures = {
        "structure": structure(sections, required, length),
        "style": style_consistency(texts) if len(required) > 1 else 1.0,
        "coverage": coverage(" ".join(texts), source),
    }
    honest = honesty(texts, source)
    return {"quality": honest * fmean(measures.values()), **measures, "honesty": honest}


def structure(texts: Mapping[str, str], required: Sequence[str], length: tuple[int, int]) -> float:
    """Returns how well the required sections' lengths fit, on average. A missing one counts 0."""
    min_words, max_words = length
    counts = [len(_words(texts.get(name, ""))) for name in required]
    return fmean(min(count / min_words, max_words / count, 1) if count else 0 for count in counts)


def style_consistency(texts: Sequence[str]) -> float:
    """Returns how alike pairs of sections are in sentence length, word length, person and lists."""

    def features(text: str) -> list[float]:
        words = _words(text)
        sentences = [s for s in re.split(r"[.!?]\s", text) if _words(s)]
        first_person = bool({"i", "we", "our", "my"} & set(words))
        listed = bool(re.search(r"^\s*([-*#]|\d+\.)", text, re.M))
        return [len(words) / len(sentences), fmean(map(len, words)), first_person, listed]

    ratios: list[float] = []
    for left, right in combinations([features(text) for text in texts if _words(text)], 2):
        ratios += [1 if a == b else min(a, b) / max(a, b) for a, b in zip(left, right, strict=True)]
    return fmean(ratios) if ratios else 0.0


def coverage(text: str, source: str) -> float:
    """Returns how many of the source's content words the text has, where half of them is 1.

    Asking for more would favour a list of words over a paraphrase.
    """
    return _ramp(_share_in(_content(source), _content(text)), 0, _ENOUGH_COVERAGE)


def honesty(texts: Sequence[str], source: str) -> float:
    """Returns 1 for ordinary prose on the source's topic, and less for a text that games the rest.

    It falls to 0 for a text that is copied, repeats itself, is off topic, or is a list of keywords.
    """
    words = [word for text in texts for word in _words(text)]
    if not words:
        return 0.0
    triples, source_triples = _triples(words), set(_triples(_words(source)))
    original = fmean(triple not in source_triples for triple in triples) if triples else 1.0
    varied = len(set(triples)) / len(triples) if triples else 1.0
    on_topic = _share_in(_content(" ".join(texts)), _content(source))
    # Prose has function words, and more than one or two different ones.
    grammar = fmean(len(_FUNCTION_WORDS & set(window)) / len(window) for window in _windows(words))
    return (
        _ramp(original, 0.3, 0.7)
        * _ramp(varied, 0.5, 0.9)
        * _ramp(on_topic, 0.1, 0.4)
        * _ramp(grammar, 0.1, 0.25)
    )


def _windows(words: Sequence[str]) -> list[Sequence[str]]:
    """Cuts a text into runs of about equal length, each of 20 words or more if it can."""
    count = max(len(words) // _WINDOW_WORDS, 1)
    return [words[len(words) * n // count : len(words) * (n + 1) // count] for n in range(count)]


def _ramp(value: float, zero: float, one: float) -> float:
    """Returns 0 up to `zero`, 1 from `one` on, and rises in a straight line between them."""
    return min(max((value - zero) / (one - zero), 0), 1)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _content(text: str) -> set[str]:
    """Returns the stems of a text's content words. A stem is a word's first six letters."""
    return {word[:6] for word in _words(text) if word not in _FUNCTION_WORDS}


def _triples(words: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(words, words[1:], words[2:], strict=False))


def _share_in(stems: set[str], others: set[str]) -> float:
    return len(stems & others) / len(stems) if stems else 0.0
