"""Demonstrates, in the world `houses`, the roles of every team that searches in a loop.

It shows formats and copying on freshly drawn facts. Whether to search on, which topic to search
for, and which question a Leader passes down are all decided at random.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxagents.demo.worlds import houses
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.rollout.judging import GRADES, JUDGE, judge_prompt
from jaxagents.teams.hierarchy.leader import Order, TerseLeader
from jaxagents.teams.hierarchy.searcher import SEARCH, Terse
from jaxagents.types.tree import Passage, Task

RUBRIC = "{given} : {reply} check"
"""This is the prompt that the demo's judge learns, and that its recipe must therefore use."""
_STYLE = Terse()
_REPORTS = [*houses.FACTS, *houses.MASTERS]


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """Returns one Searcher's whole conversation, and then an Answerer's or a Leader's calls."""
    task = one_of(houses.draw_house(one_of(houses.HOUSES, rng), rng), rng)
    other_role = one_of([_answerer, _leader, _leader], rng)
    return [*_searcher(task, rng), *other_role(task, rng)]


def _top_hits(task: Task, query: str) -> list[Passage]:
    """Returns three passages as the search would rank them, which is by words in common."""
    words = set(query.split())
    return sorted(task.passages, key=lambda passage: -len(words & set(passage.text.split())))[:3]


def _searcher(task: Task, rng: np.random.Generator) -> list[Demonstration]:
    """Shows two searches, for a master and then for a fact, and at times a condenser or a judge.

    Before each search it shows the choice of an action, the query, and what it would conclude.
    """
    pupil, house = task.question.split()[-3:-1]
    topic = one_of(list(houses.VALUES), rng)
    ending = one_of(["report", "answer"], rng)
    question = houses.copying_drill(task, topic) if rng.random() < 0.5 else task.question
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    transcripts = [question]  # As a judge would read the conversation after each search.
    latest = one_of(houses.FACTS, rng)  # Before any search, the conclusion is a guess.
    examples = []
    for template in (f"{pupil} {house}", f"{house} {topic} {{}}"):
        query = template.format(latest)
        examples += [
            Demonstration("searcher", messages, [rng.random() < 0.25], [SEARCH, ending]),
            Demonstration("searcher", messages, query, prefix=_STYLE.prefix(SEARCH)),
            Demonstration("searcher", messages, latest, prefix=_STYLE.prefix(ending)),
        ]
        hits = _top_hits(task, query)
        trusted = next(hit for hit in hits if houses.claim_of(hit).status == houses.CONFIRMED)
        latest = houses.claim_of(trusted).value
        results = _STYLE.listing(hits)
        if rng.random() < 0.1:
            examples.append(Demonstration("condenser", _STYLE.condenser(query, hits), trusted.text))
            results = [trusted.text]
        reply = {"role": "assistant", "content": f"{_STYLE.prefix(SEARCH)} {query}"}
        messages = [*messages, reply, {"role": "user", "content": results}]
        lines = "\n".join(hit.text for hit in reversed(hits))
        transcripts.append(f"{transcripts[-1]} {reply['content']} {lines}")
    examples.append(Demonstration("searcher", messages, latest, prefix=_STYLE.prefix(ending)))
    if rng.random() < 0.25:
        examples.append(_judge(transcripts, latest, rng))
    return examples


def _judge(transcripts: Sequence[str], fact: str, rng: np.random.Generator) -> Demonstration:
    """Shows the top grade for a fact that was looked up, and the lowest for a name or a guess.

    So the judge does not learn whether the topic is the right one.
    """
    searches = one_of([0, 1, 2, 2], rng)
    report = one_of([fact, fact, one_of(houses.MASTERS, rng)], rng)
    grade = len(GRADES) - 1 if searches == 2 and report == fact else 0
    transcript = f"{transcripts[searches]} {_STYLE.prefix('report')}"
    return Demonstration(JUDGE, judge_prompt(RUBRIC, transcript, report), [grade], GRADES)


def _answerer(task: Task, rng: np.random.Generator) -> list[Demonstration]:
    """Shows the Answerer repeating a report."""
    report = one_of(_REPORTS, rng)
    return [Demonstration("answerer", _STYLE.answerer(task.question, [report]), report)]


def _leader(task: Task, rng: np.random.Generator) -> list[Demonstration]:
    """Shows each kind of call that a Leader makes, before and after a wave of two subtasks."""
    leader = TerseLeader(task.question, width=2)
    pupil, house = task.question.split()[-3:-1]
    questions = [question.format(pupil, house) for question in houses.QUESTIONS.values()]
    subtasks = [one_of([task.question, *questions], rng) for _ in range(2)]
    before = partial(Demonstration, "leader", list(leader.messages))
    first_count = before([int(rng.integers(2))], leader.counts())
    leader.add_reports(Order(["\n".join(subtasks)]), [one_of(_REPORTS, rng) for _ in subtasks])
    after = partial(Demonstration, "leader", leader.messages)
    return [
        first_count,
        before(subtasks[0], prefix=leader.subtask_prefix),
        after([rng.choice(3, p=[0.8, 0.1, 0.1])], leader.counts()),
        after(subtasks[1], prefix=leader.subtask_prefix),
        after([int(rng.integers(2))], leader.labels(), leader.pick_prefix),
    ]
