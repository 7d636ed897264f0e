"""Writes trees as the JSON that `episodes/` holds."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxagents.credit.rules import Credit
from jaxagents.support.describe import describe
from jaxagents.support.prefixes import shared_length, shared_prefixes
from jaxagents.support.secrets import distinctive, masked
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.tree import Call, Episode, ToolUse, Tree

_CONTEXT_TOKENS = 8


def tree_record(
    tree: Tree, credits: Mapping[Call, Credit], vocabulary_of: Callable[[str], Vocabulary]
) -> dict:
    """Returns a tree as it is logged, with its secrets masked.

    Each call and tool use stands once, and is referred to by its index. A call whose prompt or
    reply lost text to masking is marked `masked`. `vocabulary_of` takes a role.
    """
    index_of = {call: index for index, call in enumerate(tree.calls)}
    secrets = secrets_of_tools([tree])
    prompts: dict[int, dict] = {}
    for vocabulary in dict.fromkeys(vocabulary_of(call.role) for call in index_of):
        ids = {n: c.prompt for c, n in index_of.items() if vocabulary_of(c.role) is vocabulary}
        prompts |= _prompt_records(ids, vocabulary)
    masked_prompts = _mask_prompts(prompts, secrets)
    uses: dict[str, int] = {}

    def call_record(call: Call) -> dict[str, Any]:
        credit, ids = credits.get(call), call.reply.ids
        tokens = [vocabulary_of(call.role).decode([token]) for token in ids]
        spoken = ["".join(tokens), vocabulary_of(call.role).decode(ids)]
        if reply_is_masked := masked(spoken, secrets) != spoken:
            ids, tokens = (0,) * len(ids), ["*"] * len(ids)
        return {
            "role": call.role,
            "weights": call.weights,
            "version": call.version,
            "place": call.place,
            "branch": call.branch,
            "parents": [index_of[parent] for parent in call.parents],
            "prompt": prompts[index_of[call]],
            "reply": call.reply.text,
            **({"tool_calls": call.reply.calls} if call.reply.calls else {}),
            "thinking": call.reply.thinking,
            "cut": call.reply.cut,
            **({"masked": True} if reply_is_masked or index_of[call] in masked_prompts else {}),
            "ids": ids,
            "tokens": tokens,
            "log_probs": [round(value, 4) for value in call.log_probs],
            "reward": None if credit is None or credit.reward is None else float(credit.reward),
            "group": None if credit is None or credit.group is None else describe(credit.group),
            "advantage": credit and np.asarray(credit.advantage, float).tolist(),
        }

    def episode_record(episode: Episode) -> dict[str, Any]:
        return {
            "calls": [index_of[call] for call in episode.calls],
            "tools": [uses.setdefault(_use_json(use), len(uses)) for use in episode.tools],
            "result": result_text(episode),
            "status": episode.status,
            "error": episode.error,
            "outcome": episode.reward.outcome,
            **({"outcomes": dict(episode.reward.outcomes)} if episode.reward.outcomes else {}),
            "parts": dict(episode.reward.parts),
            "local": [
                {name: float(value) for name, value in episode.reward.local_to(call).items()}
                for call in episode.calls
            ],
        }

    record = {
        "task": {"id": tree.task.id, "question": tree.task.question, "answers": tree.task.answers},
        "calls": [call_record(call) for call in index_of],
        "episodes": [episode_record(episode) for episode in tree.episodes],
        "tools": list(map(json.loads, uses)),
    }
    return masked(record, secrets)


def secrets_of_tools(trees: Iterable[Tree]) -> set[str]:
    """Returns the secrets that the trees' tools were given, on this host or on another."""
    uses = (use for tree in trees for episode in tree.episodes for use in episode.tools)
    return distinctive(secret for use in uses for secret in use.secrets)


def _mask_prompts(records: dict[int, dict], secrets: set[str]) -> set[int]:
    """Masks prompt records in place, and returns the indices of those that lost text.

    Each prompt is masked whole, as a secret may lie across the end of the start that it shares.
    A record must come after that of its base.
    """
    texts: dict[int | None, str] = {None: ""}
    shown: dict[int | None, str] = {None: ""}
    for index, record in records.items():
        base, keep = record["base"], record["keep"]
        texts[index] = texts[base][:keep] + record["add"]
        shown[index] = masked(texts[index], secrets)
        if shown[index][:keep] != shown[base][:keep]:
            base, keep = None, 0
        record.update(base=base, keep=keep, add=shown[index][keep:])
    return {index for index in records if shown[index] != texts[index]}


def _use_json(use: ToolUse) -> str:
    return describe(
        {
            "name": use.name,
            "place": use.place,
            "arguments": masked(json.loads(use.arguments), use.secrets),
            "result": use.result,
            "error": use.error,
        }
    )


def _prompt_records(
    prompts: Mapping[int, tuple[int, ...]], vocabulary: Vocabulary
) -> dict[int, dict]:
    """Returns each prompt as the first `keep` characters of its `base` call's, and then `add`."""
    records: dict[int, dict] = {}
    indices = list(prompts)
    for number, other, shared in shared_prefixes(list(prompts.values())):
        index = indices[number]
        if other is None:
            records[index] = {"base": None, "keep": 0, "add": vocabulary.decode(prompts[index])}
            continue
        # A token's text can depend on those before it, so decoding starts a little early, and
        # never inside a character.
        base, ids, start = indices[other], prompts[index], max(shared - _CONTEXT_TOKENS, 0)
        while start and vocabulary.decode(ids[start:shared]).startswith("\ufffd"):
            start -= 1
        theirs, ours = vocabulary.decode(prompts[base][start:]), vocabulary.decode(ids[start:])
        same = shared_length(theirs, ours)
        before = records[base]["keep"] + len(records[base]["add"]) - len(theirs)
        records[index] = {"base": base, "keep": before + same, "add": ours[same:]}
    return records


def result_text(episode: Episode) -> str:
    """Returns what the team returned, as text."""
    return "" if episode.result is None else str(episode.result)
