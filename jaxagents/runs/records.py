"""Trees as the JSON that `episodes/` holds."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxagents.credit.rules import Credit
from jaxagents.rollout.tools import describe
from jaxagents.support.prefixes import shared_length, shared_prefixes
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.tree import Call, Episode, ToolUse, Tree

_CONTEXT_TOKENS = 8


def tree_record(tree: Tree, credits: Mapping[Call, Credit], vocabulary: Vocabulary) -> dict:
    """Each call and tool use stands once, and is referred to by its index."""
    index_of = {call: index for index, call in enumerate(tree.calls)}
    prompts = _prompt_records([call.prompt for call in index_of], vocabulary)
    uses: dict[str, int] = {}

    def call_record(call: Call) -> dict[str, Any]:
        credit = credits.get(call)
        return {
            "role": call.role,
            "weights": call.weights,
            "place": call.place,
            "branch": call.branch,
            "parents": [index_of[parent] for parent in call.parents],
            "prompt": prompts[index_of[call]],
            "reply": call.reply.text,
            "thinking": call.reply.thinking,
            "cut": call.reply.cut,
            "ids": call.reply.ids,
            "tokens": [vocabulary.decode([token]) for token in call.reply.ids],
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
            "parts": dict(episode.reward.parts),
            "local": [
                {name: float(value) for name, value in episode.reward.local_to(call).items()}
                for call in episode.calls
            ],
        }

    return {
        "task": {"id": tree.task.id, "question": tree.task.question, "answers": tree.task.answers},
        "calls": [call_record(call) for call in index_of],
        "episodes": [episode_record(episode) for episode in tree.episodes],
        "tools": list(map(json.loads, uses)),
    }


def _use_json(use: ToolUse) -> str:
    return describe(
        {
            "name": use.name,
            "place": use.place,
            "arguments": json.loads(use.arguments),
            "result": use.result,
            "error": use.error,
        }
    )


def _prompt_records(prompts: Sequence[tuple[int, ...]], vocabulary: Vocabulary) -> dict[int, dict]:
    """A prompt's text is the first `keep` characters of its `base` call's, and then `add`."""
    records: dict[int, dict] = {}
    for index, base, shared in shared_prefixes(prompts):
        if base is None:
            records[index] = {"base": None, "keep": 0, "add": vocabulary.decode(prompts[index])}
            continue
        # A token's text can depend on those before it, so decoding starts a little early, and
        # never inside a character.
        ids, start = prompts[index], max(shared - _CONTEXT_TOKENS, 0)
        while start and vocabulary.decode(ids[start:shared]).startswith("\ufffd"):
            start -= 1
        theirs, own = vocabulary.decode(prompts[base][start:]), vocabulary.decode(ids[start:])
        same = shared_length(theirs, own)
        before = records[base]["keep"] + len(records[base]["add"]) - len(theirs)
        records[index] = {"base": base, "keep": before + same, "add": own[same:]}
    return records


def result_text(episode: Episode) -> str:
    return "" if episode.result is None else str(episode.result)
