"""How well the passages that were found match a task's evidence."""

import html
import re
from collections.abc import Iterable, Sequence

from jaxagents.types.tree import Passage

# Two cuts of one article overlap if they share this much of the shorter one's word triples.
_MIN_SHARE = 0.4
_MIN_TRIPLES = 10


def evidence_recall(found: Iterable[Passage], evidence: Sequence[Passage]) -> float:
    """The share of the evidence that was found; 0 for a task with none, so leave those out."""
    distinct = set(found)
    return _mean([any(_supports(hit, wanted) for hit in distinct) for wanted in set(evidence)])


def evidence_precision(found: Iterable[Passage], evidence: Sequence[Passage]) -> float:
    """The share of the distinct passages found that are evidence; 0 if none were found."""
    return _mean([any(_supports(hit, wanted) for wanted in evidence) for hit in set(found)])


def _mean(hits: list[bool]) -> float:
    return sum(hits) / len(hits) if hits else 0.0


def _words(text: str) -> list[str]:
    # HotpotQA leaves entities such as &amp; in its titles, and other corpora do not.
    return re.findall(r"\w+", html.unescape(text).replace("_", " ").casefold())


def _supports(hit: Passage, wanted: Passage) -> bool:
    if hit == wanted:
        return True
    titled = bool(hit.title and wanted.title)
    if titled and _words(hit.title) != _words(wanted.title):
        return False
    if not wanted.text:
        return titled
    # The title is not enough: an article has many paragraphs, and few of them are evidence.
    have, want = _words(hit.text), _words(wanted.text)
    if want and f" {' '.join(want)} " in f" {' '.join(have)} ":
        return True
    ours, theirs = (set(zip(w, w[1:], w[2:], strict=False)) for w in (have, want))
    return len(ours & theirs) >= max(_MIN_TRIPLES, _MIN_SHARE * min(len(ours), len(theirs)))
