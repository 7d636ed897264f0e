"""Published benchmark files, read with no options."""

import functools
import json

import pytest

from jaxagents.data.corpus import pool_passages, read_corpus
from jaxagents.data.reading import read_tasks
from jaxagents.scorers import words
from jaxagents.scorers.table import SCORERS, scorer_for


@pytest.fixture(scope="module")
def tasks(real_data):
    return functools.cache(lambda name: read_tasks(str(real_data / name)))


@pytest.mark.parametrize(
    ("name", "count", "scorer", "has_evidence"),
    [
        ("hotpotqa/train.json.gz", 928, None, True),
        ("hotpotqa/dev.json.gz", 300, None, True),
        ("2wiki/test.json.gz", 300, None, True),
        ("musique/test.jsonl.gz", 200, None, True),
        ("nq/test.jsonl", 500, None, False),
        ("triviaqa/test.jsonl", 512, None, False),
        ("popqa/test.json.gz", 300, None, True),
        ("bamboogle/test.json", 125, None, False),
        ("gameof24/test.json", 300, "game24", False),
        ("medqa/test.json.gz", 300, "choice", False),
        ("gsm8k/train.jsonl.gz", 7473, "math", False),
        ("gsm8k/test.jsonl.gz", 1319, "math", False),
        ("layouts/flashrag_questions.jsonl", 17, None, False),
        ("layouts/hotpotqa_hub.jsonl", 10, None, True),
        ("layouts/ircot.jsonl", 10, None, True),
        ("layouts/lines_named_json.json", 3, None, True),
        ("layouts/triviaqa_official.json", 1, None, False),
        ("layouts/verl.parquet", 20, None, False),
    ],
)
def test_every_task_is_read_and_its_gold_is_right(tasks, name, count, scorer, has_evidence):
    assert len({task.id for task in tasks(name)}) == len(tasks(name)) == count
    score = SCORERS[scorer or "em"]
    for task in tasks(name):
        assert scorer_for(task) == scorer
        assert bool(task.evidence) == has_evidence
        assert set(task.evidence) <= set(task.passages)
        assert {score(answer, task) for answer in task.answers[:3]} == {1}, task
        assert score("", task) == 0


def test_the_official_hotpotqa_scores_are_matched(real_data):
    lines = (real_data / "hotpotqa/official_scores.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(lines) == 409
    for row in map(json.loads, lines):
        pair = row["prediction"], [row["gold"]]
        assert words.exact_match(*pair) == row["em"], row
        assert words.hotpotqa_f1(*pair) == pytest.approx(row["f1"], abs=1e-6), row


def test_hotpotqa_pools_to_its_distinct_paragraphs(tasks):
    both = tasks("hotpotqa/train.json.gz") + tasks("hotpotqa/dev.json.gz")
    assert len(pool_passages(both)) == 11_986


def test_the_dpr_table_holds_the_first_flashrag_passages(real_data):
    flashrag = list(read_corpus(str(real_data / "layouts/flashrag_corpus.jsonl.gz")))
    dpr = list(read_corpus(str(real_data / "layouts/dpr_corpus.tsv")))
    assert (len(flashrag), len(dpr)) == (1000, 50)
    assert dpr == flashrag[:50]


def test_traps_in_single_sets(tasks):
    assert tasks("bamboogle/test.json")[0].question.endswith("was founded?")
    assert len(tasks("popqa/test.json.gz")[0].answers) == 5
    assert any(len(task.answers) > 1 for task in tasks("musique/test.jsonl.gz"))
    assert all(task.answers[0].lstrip("-").isdigit() for task in tasks("gsm8k/train.jsonl.gz"))
    for task in tasks("medqa/test.json.gz"):
        assert sum(SCORERS["choice"](letter, task) for letter in "ABCD") == 1
        assert task.question.endswith("Choose the correct option.")


def test_code_tasks_hide_tests_that_tell_right_from_wrong(tasks):
    humaneval, mbpp = tasks("humaneval/HumanEval.jsonl.gz"), tasks("mbpp/mbpp.jsonl.gz")
    assert (len(humaneval), len(mbpp)) == (164, 974)
    for task in humaneval + mbpp:
        assert task.gold["tests"]
        assert task.gold["solution"] not in task.question
        assert set(task.info) <= {"entry_point", "tests", "setup"}
    first = humaneval[0]
    exec(first.gold["solution"] + first.gold["tests"][0], {})
    with pytest.raises(AssertionError):
        exec(first.question + first.gold["tests"][0], {})
    assert (mbpp[10].id, len(mbpp[10].info["tests"]), len(mbpp[10].gold["tests"])) == ("11", 1, 2)


def test_abstracts_are_sources_to_write_from(tasks):
    abstracts = tasks("arxiv/abstracts.jsonl")
    assert len(abstracts) == 249
    assert all("\n" not in task.question and task.info["source"] for task in abstracts)
