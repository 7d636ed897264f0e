"""Rule-based measures of an English text written from a source. docs/methods.md defines them."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean

_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a about after all also an and any are as at be been between both but by can could do does "
        "each for from had has have he her his how i if in into is it its may more most my no not "
        "of on one only or other our over she so some such than that the their them then there "
        "these they this those through to under was we were what when where which while who will "
        "with without would you",
    )
)
_ENOUGH_COVERAGE = 0.5
_WINDOW = 20


def writing_quality(
    sections: Mapping[str, str],
    required: Sequence[str],
    source: str,
    min_words: int,
    max_words: int,
) -> dict[str, float]:
    """`quality` is the mean of structure, style and coverage, times `honesty`."""
    texts = list(sections.values())
    measures = {
        "structure": structure(sections, required, min_words, max_words),
        "style": style_consistency(texts) if len(required) > 1 else 1.0,
        "coverage": coverage(" ".join(texts), source),
    }
    guard = honesty(texts, source)
    return {"quality": guard * fmean(measures.values()), **measures, "honesty": guard}


def structure(
    sections: Mapping[str, str], required: Sequence[str], min_words: int, max_words: int
) -> float:
    """The mean over required sections of how well each one's length fits."""
    lengths = [len(_words(sections.get(name, ""))) for name in required]
    return fmean(min(n / min_words, max_words / n, 1) if n else 0 for n in lengths)


def style_consistency(texts: Sequence[str]) -> float:
    """How alike each pair of sections is in sentence length, word length, person and layout."""

    def features(text: str) -> list[float]:
        words = _words(text)
        sentences = [s for s in re.split(r"[.!?]\s", text) if _words(s)]
        first_person = bool({"i", "we", "our", "my"} & set(words))
        listed = bool(re.search(r"^\s*([-*#]|\d+\.)", text, re.M))
        return [len(words) / len(sentences), fmean(map(len, words)), first_person, listed]

    pairs = combinations([features(text) for text in texts if _words(text)], 2)
    alike = [
        min(a, b) / max(a, b) if a != b else 1 for x, y in pairs for a, b in zip(x, y, strict=True)
    ]
    return fmean(alike) if alike else 0.0


def coverage(text: str, source: str) -> float:
    """1 for half of the source's content words. More would favour a list over a paraphrase."""
    return _ramp(_share(_content(source), _content(text)), 0, _ENOUGH_COVERAGE)


def honesty(texts: Sequence[str], source: str) -> float:
    """1 for ordinary prose on the source's topic. It falls for the plain ways to game the rest."""
    words = [word for text in texts for word in _words(text)]
    if not words:
        return 0.0
    triples, of_source = _triples(words), set(_triples(_words(source)))
    original = fmean(triple not in of_source for triple in triples) if triples else 1.0
    varied = len(set(triples)) / len(triples) if triples else 1.0
    on_topic = _share(_content(" ".join(texts)), _content(source))
    # Prose has function words, and more than one or two different ones.
    grammar = fmean(len(_FUNCTION_WORDS.intersection(some)) / len(some) for some in _windows(words))
    return (
        _ramp(original, 0.3, 0.7)
        * _ramp(varied, 0.5, 0.9)
        * _ramp(on_topic, 0.1, 0.4)
        * _ramp(grammar, 0.1, 0.25)
    )


def _windows(words: Sequence[str]) -> list[Sequence[str]]:
    count = max(len(words) // _WINDOW, 1)
    return [words[len(words) * n // count : len(words) * (n + 1) // count] for n in range(count)]


def _ramp(value: float, zero: float, one: float) -> float:
    return min(max((value - zero) / (one - zero), 0), 1)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _content(text: str) -> set[str]:
    """A word's first six letters stand for its stem."""
    return {word[:6] for word in _words(text) if word not in _FUNCTION_WORDS}


def _triples(words: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(words, words[1:], words[2:], strict=False))


def _share(wanted: set[str], found: set[str]) -> float:
    return len(wanted & found) / len(wanted) if wanted else 0.0
