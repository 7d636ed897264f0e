"""Scores from 0 to 1. Each takes the best over a task's answers."""

import html
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from jaxagents.tasks.choices import picked_option
from jaxagents.tasks.game24 import makes_24
from jaxagents.tasks.maths import math_equal
from jaxagents.tree import Passage, Task

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_CLOSED_ANSWERS = (["yes"], ["no"], ["noanswer"])
# Two cuts of one article overlap if they share this much of the shorter one's word triples.
_MIN_SHARE = 0.4
_MIN_TRIPLES = 10


def normalize(text: str) -> str:
    """SQuAD's normal form: lower case, without ASCII punctuation, articles or extra space."""
    text = unicodedata.normalize("NFC", text)  # An accent may be stored apart from its letter.
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _best(
    compare: Callable[[list[str], list[str]], float],
    prediction: str,
    answers: Sequence[str],
    *,
    wordless_score: float = 1.0,
) -> float:
    predicted = normalize(prediction).split()
    best = 0.0
    for answer in [answers] if isinstance(answers, str) else answers:
        if gold := normalize(answer).split():
            best = max(best, compare(predicted, gold))
        # Nothing is left of "A" or "---". Were that compared, an empty reply would be right.
        elif prediction.lower().split() == answer.lower().split():
            best = max(best, wordless_score if answer else 1.0)
    return best


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return _best(lambda predicted, gold: float(predicted == gold), prediction, answers)


def contains(prediction: str, answers: Sequence[str]) -> float:
    """Whether an answer occurs as whole words. Listing guesses wins it, so it is a poor reward."""

    def compare(predicted: list[str], gold: list[str]) -> float:
        return float(f" {' '.join(gold)} " in f" {' '.join(predicted)} ")

    return _best(compare, prediction, answers)


def _f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold))


def squad_f1(prediction: str, answers: Sequence[str]) -> float:
    """The harmonic mean of word precision and recall. An answer such as "A" has no words."""
    return _best(_f1, prediction, answers, wordless_score=0.0)


def hotpotqa_f1(prediction: str, answers: Sequence[str]) -> float:
    """SQuAD's F1, but with no partial credit when either side is yes, no or noanswer."""

    def compare(predicted: list[str], gold: list[str]) -> float:
        if predicted in _CLOSED_ANSWERS or gold in _CLOSED_ANSWERS:
            return float(predicted == gold)
        return _f1(predicted, gold)

    return _best(compare, prediction, answers, wordless_score=0.0)


def multiple_choice(prediction: str, task: Task) -> float:
    """Whether the reply picks the right one of `task.info["choices"]`, by letter or by text."""
    options = task.info["choices"]
    picked = picked_option(prediction, options)
    return float(picked is not None and options[picked] in task.answers)


def game_of_24(prediction: str, task: Task) -> float:
    """Whether the reply makes 24 of `task.info["numbers"]`, in any valid way."""
    return float(makes_24(prediction, task.info["numbers"]))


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


def _on_answers(scorer: Callable[[str, Sequence[str]], float]) -> Callable[[str, Task], float]:
    return lambda prediction, task: scorer(prediction, task.answers)


SCORERS: dict[str, Callable[[str, Task], float]] = {
    "em": _on_answers(exact_match),
    "contains": _on_answers(contains),
    "squad_f1": _on_answers(squad_f1),
    "hotpotqa_f1": _on_answers(hotpotqa_f1),
    "math": _on_answers(math_equal),
    "choice": multiple_choice,
    "game24": game_of_24,
}


def scorer_for(task: Task) -> str | None:
    """The name in `SCORERS` that the task's layout calls for; None for ordinary questions."""
    return task.gold.get("scorer") or None
