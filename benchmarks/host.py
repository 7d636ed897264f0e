"""Measures what the host spends on a step, with a scripted sampler and no model.

    python benchmarks/host.py

`step` is one step of the `mhgpo` recipe. `chat` is one conversation, at 5 turns and at 50. Both
count rollout, credit, the loss table, packing, metrics and the episode log, in CPU-seconds of all
threads. Each prints JSON lines.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

from jaxagents import Passage, Task, Team, trimmable
from jaxagents.assembly.method import Method
from jaxagents.assembly.team import TeamSpec
from jaxagents.config.recipes import build_config
from jaxagents.learning.packing import build_tries, to_pack
from jaxagents.retrieval.batching import BatchedSearch
from jaxagents.rollout.runner import roll_out
from jaxagents.runs.logs.records import tree_record
from jaxagents.support.files import write_lines
from jaxagents.support.garbage import rare_collections
from jaxagents.support.hub import model_folder
from jaxagents.text.chat import Chat
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.training.metrics import rollout_metrics
from jaxagents.types.engine import Completion, Request

PACK_TOKENS = 32_768
PASSAGE_WORDS = 100


class Writer:
    """Writes text whose words follow Zipf's law, with a share of names that occur only once."""

    def __init__(self, vocabulary: Vocabulary, new_words: float) -> None:
        tokens = (vocabulary.decode([token]) for token in range(vocabulary.size))
        self._words = [text[1:] for text in tokens if text[:1] == " " and text[1:].isalpha()]
        self._odds = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))
        self._rng = random.Random(0)
        self._new_words = new_words

    def words(self, count: int) -> str:
        """Returns `count` words, with some punctuation."""
        rng = self._rng
        return " ".join(
            (self._name() if rng.random() < self._new_words else word)
            + (rng.choice(",.") if rng.random() < 0.12 else "")
            for word in rng.choices(self._words, cum_weights=self._odds, k=count)
        )

    def _name(self) -> str:
        return "".join(word[:4] for word in self._rng.sample(self._words, 2)).title()

    def passages(self, count: int) -> list[Passage]:
        """Returns `count` passages of the usual Wikipedia corpus's length."""
        return [Passage(self.words(2), self.words(PASSAGE_WORDS)) for _ in range(count)]


class Unrepeating:
    """Stands in for a retriever, and never gives a passage twice."""

    def __init__(self, passages: list[Passage]) -> None:
        self._passages = passages

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Returns `k` new passages for each query."""
        return [[self._passages.pop() for _ in range(k)] for _ in queries]


class Scripted:
    """Stands in for the sampler, and answers each request with the ids that `reply_to` gives."""

    def __init__(self, reply_to: Callable[[Request], list[int]]) -> None:
        self._reply_to = reply_to
        self._waiting: list[Request] = []

    def reset(self) -> None:
        """Does nothing, as no request outlasts a rollout."""

    def submit(self, request: Request) -> None:
        """Queues a request."""
        self._waiting.append(request)

    def advance(self) -> list[tuple[Request, Completion]]:
        """Answers all that are queued."""
        batch, self._waiting = self._waiting, []
        replies = map(self._reply_to, batch)
        done = [Completion(ids, [-1.0] * len(ids), [1.0] * len(ids)) for ids in replies]
        return list(zip(batch, done, strict=True))


def take_step(
    overrides: dict[str, Any], chat: Chat, sampler: Scripted, tasks: list[Task], hits: list[Passage]
) -> dict[str, Any]:
    """Does the host's part of one step, and returns each phase's CPU-seconds and some sizes."""
    config = build_config("mhgpo", overrides)
    method = Method(config)
    search = BatchedSearch(Unrepeating(hits))
    rollout_config = TeamSpec(config).rollout_config({"": chat}, training=True)
    rollout_config = replace(rollout_config, open_search=lambda: search)
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[f"{phase}_s"] = time.process_time() - start

    with rare_collections(), tempfile.TemporaryDirectory() as folder:
        with timed("rollout"):
            trees = roll_out(rollout_config, sampler, method.rollouts(1, tasks))
        # A thread that has run a tool stays for the next one, so this is the peak.
        threads = len(os.listdir("/proc/self/task"))
        with timed("credit"):
            credits = method.credit(batch := method.batch(1, trees))
            targets = method.loss_table(batch, credits)
        with timed("packing"):
            tries = build_tries(targets, [PACK_TOKENS])
            for trie in tries:
                to_pack([trie], 1, [len(trie.tokens)])
        with timed("metrics"):
            metrics = rollout_metrics(trees, credits)
        with timed("log"):
            log = Path(folder, "episodes.jsonl")
            logged = trees[: config.log.trees]
            write_lines(log, (tree_record(t, credits, rollout_config.vocabulary) for t in logged))
        log_bytes = log.stat().st_size
    assert not metrics["failed"] + metrics["excluded"], trees[0].episodes[0].error
    lengths = [len(call.prompt) for tree in trees for call in tree.calls]
    return {
        "cpu_s": sum(seconds.values()),
        **seconds,
        "threads": threads,
        "log_bytes": log_bytes,
        "calls": metrics["calls"],
        "trimmed": metrics["trimmed"],
        "longest_prompt": max(lengths),
        "trained_tokens": sum(len(trie.tokens) for trie in tries),
    }


def search_step(model: Path, writer: Writer, count: int) -> dict[str, Any]:
    """Measures one step of the search team on `count` tasks."""
    chat = Chat(Vocabulary(model))
    vocabulary = Vocabulary(model)  # The script's own, so that it fills none of the chat's caches.
    rng = random.Random(0)
    episodes = 4 * count

    def script(write: Callable[[], str]) -> list[list[int]]:
        return [[*vocabulary.encode(write()), vocabulary.stop_ids[0]] for _ in range(episodes)]

    replies = {
        "rewriter": script(lambda: "\n".join(writer.words(8) for _ in range(4))),
        "reranker": script(lambda: ", ".join(map(str, rng.sample(range(1, 21), 5)))),
        "answerer": script(lambda: writer.words(4)),
    }
    sampler = Scripted(lambda request: replies[request.role].pop())
    tasks = [
        Task(writer.words(18), (writer.words(2),), evidence=tuple(writer.passages(2)))
        for _ in range(count)
    ]
    return take_step({}, chat, sampler, tasks, writer.passages(20 * episodes))


async def chat_team(team: Team, task: Task, *, turns: int) -> Any:
    """Holds one conversation, in which every turn has the same size: three passages and a reply."""
    messages: list[dict] = []
    reply: Any = task.question
    for _ in range(turns):
        messages += [{"role": "user", "content": trimmable(await team.search(reply, 3))}]
        reply = await team.ask("searcher", messages)
        messages += [{"role": "assistant", "content": reply}]
    return reply


def long_chat(model: Path, writer: Writer, turns: int) -> dict[str, Any]:
    """Measures one step of a task whose conversations have this many turns."""
    chat = Chat(Vocabulary(model))
    vocabulary = Vocabulary(model)  # The script's own, so that it fills none of the chat's caches.
    replies = [
        [*vocabulary.encode(writer.words(90)), vocabulary.stop_ids[0]] for _ in range(4 * turns)
    ]
    overrides = {
        "team": chat_team,
        "team_options.turns": turns,
        "reward": "jaxagents.teams.answers:answer_reward",
        "branching": {"rule": "fof", "roles": []},
        "role.max_prompt_tokens": PACK_TOKENS - 256,
    }
    sampler = Scripted(lambda request: replies.pop())
    task = Task(writer.words(18), ("gold",))
    return take_step(overrides, chat, sampler, [task], writer.passages(12 * turns))


def show(**record: Any) -> None:
    """Prints a JSON line, with its numbers rounded."""
    print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in record.items()}))


def main() -> None:
    """Runs the parts that the command names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "chat"], metavar="step|chat")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", type=int, default=512)
    parser.add_argument("--new-words", type=float, default=0.1, help="the share that occur once")
    parser.add_argument("--repeats", type=int, default=5, help="of each chat")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"step", "chat"}:
        parser.error(f"there is no part {min(unknown)!r}")
    model = model_folder(args.model)
    writer = Writer(Vocabulary(model), args.new_words)
    if "step" in args.parts:
        show(part="step", tasks=args.tasks, **search_step(model, writer, args.tasks))
    if "chat" in args.parts:
        long_chat(model, writer, 1)  # Compiles the template.
        runs = [[long_chat(model, writer, n) for n in (5, 50)] for _ in range(args.repeats)]
        short, long = (
            {name: median(run[name] for run in same) for name in same[0]}
            for same in zip(*runs, strict=True)
        )
        show(part="chat", turns=5, **short)
        show(part="chat", turns=50, **long)
        show(part="growth", **{name: long[name] / short[name] for name in ("cpu_s", "log_bytes")})


if __name__ == "__main__":
    main()
