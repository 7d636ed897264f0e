"""The warm start, in the generated world, of every team that searches in a loop.

It shows formats and copying on freshly drawn facts. Whether to search on, which topic to search
for, and which question a Leader passes down are all decided at random.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxagents.demo.worlds import houses
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.rollout.judging import GRADES, JUDGE, judge_prompt
from jaxagents.teams.hierarchy import leader_prompts, loop_prompts
from jaxagents.teams.hierarchy.loop_prompts import SEARCH
from jaxagents.types.tree import Passage, Task

RUBRIC = "{given} : {reply} check"
_STYLE = loop_prompts.Terse()


def demonstrations(rng: np.random.Generator) -> list[Demonstration]:
    """One searcher's whole conversation, and one call of each other kind."""
    house = one_of(houses.HOUSES, rng)
    task = one_of(houses.draw_house(house, rng), rng)
    other = one_of([_answerer, _leader, _leader], rng)
    return [*_searcher(task, house, rng), *other(task, rng)]


def _top_hits(task: Task, query: str) -> list[Passage]:
    """As the search ranks them: by words in common."""
    words = set(query.split())
    return sorted(task.passages, key=lambda p: -len(words & set(p.text.split())))[:3]


def _confirmed(hits: Sequence[Passage]) -> Passage:
    return next(hit for hit in hits if hit.text.endswith(houses.CONFIRMED))


def _searcher(task: Task, house: str, rng: np.random.Generator) -> list[Demonstration]:
    pupil, topic = task.question.split()[-3], one_of(list(houses.VALUES), rng)
    asked, ending = task.question, one_of(["report", "answer"], rng)
    if rng.random() < 0.5:
        # A drill in copying: the topic is given outright, where a question would hint at it.
        asked = " ".join([topic, topic, *asked.split()[2:]])
    messages: list[dict[str, Any]] = [{"role": "user", "content": asked}]
    shown, transcripts, latest = [], [asked], one_of(houses.FACTS, rng)
    for query in (f"{pupil} {house}", f"{house} {topic} {{}}"):
        query = query.format(latest)
        shown += [
            Demonstration("searcher", messages, [rng.random() < 0.25], [SEARCH, ending]),
            Demonstration("searcher", messages, query, prefix=_STYLE.opening(SEARCH)),
            Demonstration("searcher", messages, latest, prefix=_STYLE.opening(ending)),
        ]
        hits = _top_hits(task, query)
        found, latest = _STYLE.results(hits), _confirmed(hits).text.split()[3]
        if rng.random() < 0.1:
            shown.append(
                Demonstration("condenser", _STYLE.condenser(query, hits), _confirmed(hits).text)
            )
            found = [_confirmed(hits).text]
        said = {"role": "assistant", "content": f"{_STYLE.opening(SEARCH)} {query}"}
        messages = [*messages, said, {"role": "user", "content": found}]
        lines = "\n".join(hit.text for hit in reversed(hits))
        transcripts.append(f"{transcripts[-1]} {said['content']} {lines}")
    shown.append(Demonstration("searcher", messages, latest, prefix=_STYLE.opening(ending)))
    if rng.random() < 0.25:
        shown.append(_judge(transcripts, latest, rng))
    return shown


def _judge(transcripts: Sequence[str], fact: str, rng: np.random.Generator) -> Demonstration:
    """It tells a fact that was looked up from a name or a guess. It cannot tell the right topic."""
    searches = one_of([0, 1, 2, 2], rng)
    report = one_of([fact, fact, one_of(houses.MASTERS, rng)], rng)
    grade = (len(GRADES) - 1) * (searches == 2 and report == fact)
    given = f"{transcripts[searches]} {_STYLE.opening('report')}"
    return Demonstration(JUDGE, judge_prompt(RUBRIC, given, report), [grade], GRADES)


def _answerer(task: Task, rng: np.random.Generator) -> list[Demonstration]:
    """It repeats a report."""
    report = one_of([*houses.FACTS, *houses.MASTERS], rng)
    return [Demonstration("answerer", _STYLE.answerer(task.question, [report]), report)]


def _leader(task: Task, rng: np.random.Generator) -> list[Demonstration]:
    leader = leader_prompts.Terse(task.question, width=2)
    pupil, house = task.question.split()[-3:-1]
    questions = [question.format(pupil, house) for question in houses.QUESTIONS.values()]
    subtasks = [one_of([task.question, *questions], rng) for _ in range(2)]
    shown = [
        Demonstration("leader", list(leader.messages), [int(rng.integers(2))], leader.counts()),
        Demonstration("leader", list(leader.messages), subtasks[0], prefix=leader.opening),
    ]
    reports = [one_of([*houses.FACTS, *houses.MASTERS], rng) for _ in subtasks]
    leader.hear(leader_prompts.Order(["\n".join(subtasks)]), reports)
    return [
        *shown,
        Demonstration(
            "leader", leader.messages, [rng.choice(3, p=[0.8, 0.1, 0.1])], leader.counts()
        ),
        Demonstration("leader", leader.messages, subtasks[1], prefix=leader.opening),
        Demonstration(
            "leader", leader.messages, [int(rng.integers(2))], leader.labels(), leader.pick_opening
        ),
    ]
