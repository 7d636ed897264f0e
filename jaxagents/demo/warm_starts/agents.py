"""Demonstrates the tool loops of the worlds `diary` and `survey`.

Each role learns to call tools and to copy. What to keep in a summary, and which tool a cue needs,
are shown at random, so only a reward can teach them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxagents.demo.worlds import diary, survey
from jaxagents.demo.worlds.houses import FACTS
from jaxagents.rollout.agent.history import History, Turn
from jaxagents.rollout.demonstrations import Demonstration, one_of
from jaxagents.types.tree import ToolCall


def _tools(*names: str) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": name}} for name in names]


def _call(name: str, **arguments: str) -> ToolCall:
    return ToolCall.of("call", name, arguments)


def _turn(calls: Sequence[Mapping[str, Any]], results: Sequence[str]) -> Turn:
    said = {"role": "assistant", "content": "", "tool_calls": calls}
    return said, *({"role": "tool", "content": result} for result in results)


def reading(rng: np.random.Generator) -> list[Demonstration]:
    """Returns both summaries of a random episode, its answer, and some turns of a page.

    A summary repeats the question's verb, and then one page that it picks at random.
    """
    task, tools, read = diary.draw_task(rng), _tools("read"), [_call("read")]
    pages = [*task.info["pages"], diary.END]
    history, verb = History.of([task.question]), task.question.split()[-2]
    known: list[str] = []
    examples, readings = [], []
    for number, page in enumerate(pages):
        readings.append(
            Demonstration("reader", history.messages(), "", tools=tools, tool_calls=read)
        )
        if number in (3, 5):  # With this page, the recipe's context is full.
            kept = one_of(known, rng)
            summary = f"{verb} {kept}"
            prompt = history.summary_prompt(diary.SUMMARY_REQUEST)
            examples.append(Demonstration("summariser", prompt, summary, tools=tools))
            history, known = replace(history, turns=(), summary=summary), [kept]
        history = history.then(_turn(read, [page]))
        known.append(page)
    examples.append(Demonstration("reader", history.messages(), kept.split()[-1], tools=tools))

    # With `drop` there is no summary, and the reader can only guess.
    last = rng.integers(3, len(pages) + 1)
    seen = tuple(_turn(read, [page]) for page in pages[last - rng.integers(2, 4) : last])
    reply, calls = (one_of(FACTS, rng), []) if last == len(pages) else ("", read)
    prompt = History(history.opening, seen).messages()
    examples.append(Demonstration("reader", prompt, reply, tools=tools, tool_calls=calls))
    return [*examples, one_of(readings, rng), one_of(readings, rng)]


def surveying(rng: np.random.Generator) -> list[Demonstration]:
    """Returns both turns of an orchestrator and of one worker, whose tool is picked at random."""
    task = survey.draw_task(rng)
    cues = task.question.split()[2:-1]
    topics = [one_of(survey.TOPICS, rng) for _ in cues]
    reports = [task.info["facts"][topic] for topic in topics]
    spawns = [_call("worker", task=cue) for cue in cues]
    examples = []
    for role, prompt, tools, calls, results in (
        ("orchestrator", task.question, _tools("worker"), spawns, reports),
        ("worker", cues[0], _tools(*survey.TOPICS), [_call(topics[0])], reports[:1]),
    ):
        first = History.of([prompt])
        second = first.then(_turn(calls, results))
        examples += [
            Demonstration(role, first.messages(), "", tools=tools, tool_calls=calls),
            Demonstration(role, second.messages(), " ".join(results), tools=tools),
        ]
    return examples
