"""Computes the official exact match and F1 over words, each as the best over a task's answers."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_CLOSED_ANSWERS = (["yes"], ["no"], ["noanswer"])


def normalize(text: str) -> str:
    """Returns SQuAD's normal form: lower case, with no ASCII punctuation and no articles."""
    text = unicodedata.normalize("NFC", text)  # An accent may be stored apart from its letter.
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _best(
    compare: Callable[[list[str], list[str]], float],
    prediction: str,
    answers: Sequence[str],
    *,
    wordless_score: float = 1.0,
) -> float:
    """Returns the best result of `compare` on the words of the prediction and of an answer.

    An answer with no words must be written out, which earns `wordless_score`.
    """
    answers = [answers] if isinstance(answers, str) else answers
    predicted = normalize(prediction).split()
    best = 0.0
    for answer in answers:
        if gold := normalize(answer).split():
            best = max(best, compare(predicted, gold))
        # Nothing is left of "A" or "---". Were that compared, an empty reply would be right.
        elif prediction.lower().split() == answer.lower().split():
            best = max(best, wordless_score if answer else 1.0)
    return best


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    """Returns 1 if the prediction equals an answer, in normal form."""
    return _best(lambda predicted, gold: float(predicted == gold), prediction, answers)


def contains(prediction: str, answers: Sequence[str]) -> float:
    """Returns 1 if an answer occurs in the prediction as whole words.

    A list of guesses wins it, so it is a poor reward.
    """

    def compare(predicted: list[str], gold: list[str]) -> float:
        return float(f" {' '.join(gold)} " in f" {' '.join(predicted)} ")

    return _best(compare, prediction, answers)


def _f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold))


def squad_f1(prediction: str, answers: Sequence[str]) -> float:
    """Returns the harmonic mean of word precision and recall. The answer "A" has no words."""
    return _best(_f1, prediction, answers, wordless_score=0.0)


def hotpotqa_f1(prediction: str, answers: Sequence[str]) -> float:
    """Returns SQuAD's F1, but with no partial credit when either side is yes, no or noanswer."""

    def compare(predicted: list[str], gold: list[str]) -> float:
        if predicted in _CLOSED_ANSWERS or gold in _CLOSED_ANSWERS:
            return float(predicted == gold)
        return _f1(predicted, gold)

    return _best(compare, prediction, answers, wordless_score=0.0)
