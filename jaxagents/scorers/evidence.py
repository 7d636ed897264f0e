"""Measures how well the passages that a team found match a task's evidence."""

import html
import re
from collections.abc import Iterable, Sequence

from jaxagents.types.tree import Passage

# Two cuts of one article overlap if they share this much of the shorter one's word triples.
_MIN_SHARE = 0.4
_MIN_TRIPLES = 10


def evidence_recall(hits: Iterable[Passage], evidence: Sequence[Passage]) -> float:
    """Returns the share of the evidence that is among the hits.

    It is 0 for a task with no evidence, so leave such tasks out of a mean.
    """
    distinct = set(hits)
    return _mean([any(_supports(hit, gold) for hit in distinct) for gold in set(evidence)])


def evidence_precision(hits: Iterable[Passage], evidence: Sequence[Passage]) -> float:
    """Returns the share of the distinct hits that are evidence, or 0 if there are no hits."""
    return _mean([any(_supports(hit, gold) for gold in evidence) for hit in set(hits)])


def _mean(matches: list[bool]) -> float:
    return sum(matches) / len(matches) if matches else 0.0


def _words(text: str) -> list[str]:
    # HotpotQA leaves entities such as &amp; in its titles, and other corpora do not.
    return re.findall(r"\w+", html.unescape(text).replace("_", " ").casefold())


def _supports(hit: Passage, gold: Passage) -> bool:
    """Returns whether a hit contains a passage of the evidence, or overlaps it enough."""
    if hit == gold:
        return True
    titled = bool(hit.title and gold.title)
    if titled and _words(hit.title) != _words(gold.title):
        return False
    if not gold.text:
        return titled
    # The title is not enough: an article has many paragraphs, and few of them are evidence.
    hit_words, gold_words = map(_words, (hit.text, gold.text))
    if gold_words and f" {' '.join(gold_words)} " in f" {' '.join(hit_words)} ":
        return True
    triples = [set(zip(w, w[1:], w[2:], strict=False)) for w in (hit_words, gold_words)]
    return len(triples[0] & triples[1]) >= max(_MIN_TRIPLES, _MIN_SHARE * min(map(len, triples)))
