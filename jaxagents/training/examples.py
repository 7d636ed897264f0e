"""Reads what a warm start learns from: a function's demonstrations, chats, or a run's episodes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxagents.assembly.demonstrator import Demonstrator
from jaxagents.config.functions import resolve
from jaxagents.config.overrides import holds_function
from jaxagents.config.source import function_digest
from jaxagents.data.conversations import Conversation, read_conversations
from jaxagents.data.mixing import TaskStream
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.demonstrations import Demonstration, as_call
from jaxagents.runs.formats import read_trees
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.runs.references import Reference
from jaxagents.support.progress import say
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Call, Reply

_BEST_SHARE = 0.25
_Row = Callable[[], list[Call]]


class Examples(NamedTuple):
    """Holds a function that gives each step's calls, and a digest of their source."""

    of_step: Callable[[int], list[Call]]
    digest: str


def training_examples(run_config: ConfigDict, config: RolloutConfig) -> Examples:
    """Returns the examples of a run's `warm_start.source`."""
    section = run_config.warm_start
    if holds_function("warm_start.source", section.source):
        return _from_function(run_config, config)
    if section.tasks:
        raise UserError("warm_start.tasks is set, but warm_start.source is not a function.")
    rows, digest = checked_rows(section.source, config)
    order: Any = TaskStream([rows], None, section.seed)  # type: ignore[list-item]
    return Examples(
        lambda step: [c for row in order.batch(step - 1, section.batch) for c in row()], digest
    )


def _from_function(run_config: ConfigDict, config: RolloutConfig) -> Examples:
    demonstrator = Demonstrator(run_config)

    def of_step(step: int) -> list[Call]:
        try:
            return [as_call(shown, config) for shown in demonstrator.of_step(step)]
        except ActionError as error:
            raise UserError(f"A demonstration does not fit: {error}") from error

    function = resolve("warm_start.source", run_config.warm_start.source)
    return Examples(of_step, function_digest(function))


def checked_rows(source: str, config: RolloutConfig) -> tuple[list[_Row], str]:
    """Returns the rows of a chat file or of a run, and their digest.

    A row is a function that gives its calls. Each is tried once, so that none stops training later.
    """
    rows, digest, tokens = [], hashlib.sha256(), 0
    read = _episodes if Reference(source, None, "").is_run() else _chats
    for where, row in read(source, config):
        try:
            calls = row()
        except (ActionError, UserError) as error:
            raise UserError(f"{where}: {error}") from error
        digest.update(repr([(call.prompt, call.reply.ids) for call in calls]).encode())
        rows.append(row)
        tokens += sum(len(call.reply.ids) for call in calls)
    if not rows:
        raise UserError(f"{source} holds nothing for a warm start to learn from.")
    say(f"{source}: {len(rows):,} examples, with {tokens:,} tokens of replies.")
    return rows, digest.hexdigest()


def _chats(source: str, config: RolloutConfig) -> Iterator[tuple[str, _Row]]:
    left_out = 0
    for conversation in read_conversations(source):
        if conversation.taught:
            yield conversation.where, partial(_taught_calls, conversation, config)
        else:
            left_out += 1
    if left_out:
        say(f"{source}: {left_out:,} chats are left out, as their `label` or `weight` says.")


def _taught_calls(conversation: Conversation, config: RolloutConfig) -> list[Call]:
    """Returns a call for each turn of a chat that carries loss."""
    calls = []
    for index in conversation.taught:
        turn = conversation.messages[index]
        demonstration = Demonstration(
            conversation.role,
            conversation.messages[:index],
            turn["content"],
            tools=conversation.tools,
            tool_calls=turn.get("tool_calls", ()),
            thinking=turn.get("reasoning_content", ""),
        )
        calls.append(as_call(demonstration, config))
    return calls


def _episodes(source: str, config: RolloutConfig) -> Iterator[tuple[str, _Row]]:
    """Yields the best quarter of a run's saved episodes, with ties, and never its worst."""
    run = LoggedRun(Path(source).expanduser())
    vocabulary = Vocabulary(run.path / "model")
    finished = [
        (file, tree, episode)
        for file in run.files("episodes").values()
        for tree in read_trees(file)
        if not _has_lookalikes(tree, vocabulary)
        for episode in tree["episodes"]
        if episode["status"] == "done"
    ]
    outcomes = [episode["outcome"] for *_, episode in finished] or [0]
    least = np.quantile(outcomes, 1 - _BEST_SHARE, method="higher")
    for role in {call["role"] for _, tree, _ in finished for call in tree["calls"]}:
        if not config.vocabulary(role).agrees_with(vocabulary):
            raise UserError(
                f"{source} has another tokenizer than {role!r}, so its episodes cannot teach it."
            )
    if skipped := sum(_was_masked(tree, episode) for _, tree, episode in finished):
        say(f"{source}: {skipped:,} episodes are skipped, as a secret was masked in their text.")
    for file, tree, episode in finished:
        if _was_masked(tree, episode):
            continue
        calls = [tree["calls"][n] for n in episode["calls"]]
        calls = [c for c in calls if c["ids"] and not c["cut"] and "@" not in c["weights"]]
        if calls and episode["outcome"] >= least and episode["outcome"] > min(outcomes):
            yield str(file), partial(_logged_calls, tree, calls, config)


def _logged_calls(tree: dict[str, Any], calls: list[dict], config: RolloutConfig) -> list[Call]:
    return [_logged(tree, call, config) for call in calls]


def _was_masked(tree: dict[str, Any], episode: dict[str, Any]) -> bool:
    return any(tree["calls"][index].get("masked") for index in episode["calls"])


def _has_lookalikes(tree: dict[str, Any], vocabulary: Vocabulary) -> bool:
    """Returns whether text spells a control token, which a logged prompt cannot tell from one."""
    texts = [tree["task"], tree["tools"], [call["reply"] for call in tree["calls"]]]
    return bool(re.search(vocabulary.control_pattern, json.dumps(texts, ensure_ascii=False)))


def _logged(tree: dict[str, Any], call: dict[str, Any], config: RolloutConfig) -> Call:
    def text_of(call: dict[str, Any]) -> str:
        base, keep, add = (call["prompt"][key] for key in ("base", "keep", "add"))
        return add if base is None else text_of(tree["calls"][base])[:keep] + add

    role, vocabulary = config.role(call["role"]), config.vocabulary(call["role"])
    pieces: Sequence[str] = re.split(f"({vocabulary.control_pattern})", text_of(call))
    prompt = [
        token
        for n, piece in enumerate(pieces)
        for token in ([vocabulary.controls[piece]] if n % 2 else vocabulary.encode(piece))
    ]
    if len(prompt) + len(call["ids"]) > role.max_prompt_tokens + role.max_tokens:
        raise UserError(f"A call of {call['role']!r} is longer than that role's token limits.")
    return Call(
        call["role"], Reply("", ids=tuple(call["ids"])), prompt=tuple(prompt), weights=role.weights
    )
