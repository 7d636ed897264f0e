"""Trees as the JSON that `episodes/` holds."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxagents.credit.rules import Credit
from jaxagents.rollout.tools import describe
from jaxagents.rollout.vocabulary import Vocabulary
from jaxagents.tree import Call, Episode, Tree


def tree_record(tree: Tree, credits: Mapping[Call, Credit], vocabulary: Vocabulary) -> dict:
    """Each call stands once. Episodes and parents refer to calls by their index."""
    index_of = {call: index for index, call in enumerate(tree.calls)}

    def call_record(call: Call) -> dict[str, Any]:
        credit = credits.get(call)
        return {
            "role": call.role,
            "weights": call.weights,
            "place": call.place,
            "branch": call.branch,
            "parents": [index_of[parent] for parent in call.parents],
            "prompt": vocabulary.decode(call.prompt),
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
            "tools": [
                {
                    "name": use.name,
                    "place": use.place,
                    "arguments": json.loads(use.arguments),
                    "result": json.loads(describe(use.result)),
                    "error": use.error,
                }
                for use in episode.tools
            ],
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
    }


def result_text(episode: Episode) -> str:
    return "" if episode.result is None else str(episode.result)
