import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxagents.scorers import maths
from jaxagents.scorers.evidence import evidence_precision, evidence_recall
from jaxagents.scorers.table import SCORERS
from jaxagents.scorers.words import contains, exact_match, hotpotqa_f1, squad_f1
from jaxagents.types.tree import Passage, Task


@pytest.mark.parametrize(
    ("prediction", "answers", "wanted"),
    [
        ("", ["Paris"], (0, 0, 0, 0)),
        ("P", ["Paris"], (0, 0, 0, 0)),
        ("London Paris Rome", ["Paris"], (0, 1, 0.5, 0.5)),
        ("Parisian", ["Paris"], (0, 0, 0, 0)),
        (" the PARIS.", ["Rome", "Paris"], (1, 1, 1, 1)),
        ("yes it is", ["yes"], (0, 1, 0.5, 0)),
        ("no", ["No Doubt"], (0, 0, 2 / 3, 0)),
        ("new new york", ["New York"], (0, 1, 0.8, 0.8)),
        ("Zu\u0308rich", ["Zürich"], (1, 1, 1, 1)),
        ("", ["---", "A"], (0, 0, 0, 0)),
        ("a", ["A"], (1, 1, 0, 0)),
        ("", [""], (1, 1, 1, 1)),
        ("Paris", [""], (0, 0, 0, 0)),
        ("", [], (0, 0, 0, 0)),
        ("P", "Paris", (0, 0, 0, 0)),
    ],
)
def test_the_four_text_scores_are_different_things(prediction, answers, wanted):
    scores = [f(prediction, answers) for f in (exact_match, contains, squad_f1, hotpotqa_f1)]
    assert scores == pytest.approx(wanted)
    task = Task("q", answers)
    names = ("em", "contains", "squad_f1", "hotpotqa_f1")
    assert [SCORERS[name](prediction, task) for name in names] == scores


def words(start, stop):
    return " ".join(f"w{index}" for index in range(start, stop))


def test_evidence_is_a_paragraph_and_not_just_its_title():
    born, died = Passage("Ada", "Ada was born in Rome."), Passage("Ada", "Ada was buried in Rome.")
    other = Passage("Bo", "Bo sings.")
    assert evidence_recall([died, other], [born, other]) == 0.5
    assert evidence_precision([died, other, other], [born, other]) == 0.5
    assert evidence_recall([Passage("Eve", born.text)], [born]) == 0
    assert evidence_recall([died], [Passage("Ada", "")]) == 1
    assert evidence_recall([], [born]) == evidence_precision([], [born]) == 0


def test_untitled_passages_match_on_text_only():
    assert evidence_recall([Passage("", "Bo sings.")], [Passage("Bo", "Bo sings.")]) == 1
    assert evidence_recall([Passage("", "Al sings.")], [Passage("", "Bo sings.")]) == 0
    assert evidence_recall([Passage("", "Bo sings.")], [Passage("Bo", "")]) == 0


def test_another_cut_of_the_article_counts_where_it_overlaps():
    evidence = [Passage("Q &amp; A", words(60, 130))]
    cuts = [Passage("Q & A", words(start, start + 100)) for start in (0, 125, 200)]
    assert [evidence_recall([cut], evidence) for cut in cuts] == [1, 0, 0]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("B", 1),
        ("(b)", 1),
        ("**B.** Type 2 diabetes", 1),
        ("type 2 diabetes.", 1),
        ("A patient like this has type 2 diabetes", 1),
        ("A. is unlikely, so the answer is B.", 1),
        (r"So \boxed{B}", 1),
        ("Option B", 1),
        ("A", 0),
        ("E", 0),
        ("", 0),
        ("Diabetes", 0),
        ("B or C", 0),
        ("B, C", 0),
        ("B. Type 2 diabetes\nC. Gout", 0),
        ("Gout or type 2 diabetes", 0),
        ("B. cereus", 0),
    ],
)
def test_multiple_choice(reply, right):
    choices = ("Diabetes", "Type 2 diabetes", "Gout", "B. cereus")
    assert SCORERS["choice"](reply, Task("q", choices[1:2], info={"choices": choices})) == right


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("8/(3-8/3)", 1),  # In floats this is 23.99999999999999.
        ("Try 8+8+3+3 = 22. No: **8 ÷ (3 - 8 ÷ 3)** = 24.", 1),
        (r"$\boxed{8 \div \left(3 - \frac{8}{3}\right)}$", 1),
        ("24", 0),
        ("8*3", 0),
        ("8*3*8/8", 0),
        ("8*3+8-8+3-3", 0),
        ("8+8+3+3 = 24", 0),
        ("8*8/(3-3)", 0),
        ("8**8**8**33", 0),
        ("8/(3-8//3)", 0),
        ("__import__('os').getpid()", 0),
        ("(" * 5000 + "8*3" + ")" * 5000, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_game_of_24(reply, right):
    assert SCORERS["game24"](reply, Task("q", info={"numbers": (3, 3, 8, 8)})) == right


def test_maths_equivalence_from_many_threads():
    cases = [
        ("1,200", "1200.0", 1),
        ("1201", "1200", 0),
        ("0.5", r"\frac{1}{2}", 1),
        (r"2\sqrt{3}", r"\sqrt{12}", 1),
        (r"2\sqrt{3}", "2", 0),
        ("(x+1)^2", "x^2+2x+1", 1),
        ("She sells 9 eggs, so the answer is $18.", "18", 1),
        ("$18", "18", 1),
        (r"First 3, then \boxed{4}", "3", 0),
        ("[0, 1)", "[0, 1]", 0),
        ("no idea", "18", 0),
    ]
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda case: SCORERS["math"](case[0], Task("q", case[1])), cases))
    assert scores == [wanted for _, _, wanted in cases]


def test_maths_that_never_ends_is_wrong_and_the_next_answer_is_scored(monkeypatch):
    assert maths.math_equal("1/2", ["0.5"]) == 1
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(maths, "DEADLINE_S", 0.3)
        began = time.monotonic()
        assert pool.submit(maths.math_equal, "9^{9^{9^{9}}}", ["1"]).result() == 0
        assert 0.3 <= time.monotonic() - began < 3
    assert maths.math_equal("1/2", ["0.5"]) == 1
