"""Episodes that stand alone: as rows for a table, and as text to read."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxagents.rollout.tools import describe
from jaxagents.runs.records import secrets_of_tools, tree_record
from jaxagents.support.secrets import masked
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.tree import Tree


def episode_rows(
    tree: Tree, vocabulary_of: Callable[[str], Vocabulary]
) -> Iterator[dict[str, Any]]:
    record = tree_record(tree, {}, vocabulary_of)
    hidden = secrets_of_tools([tree])
    info = masked(json.loads(describe(tree.task.info)), hidden)
    for episode, logged in zip(tree.episodes, record["episodes"], strict=True):
        calls = [
            {
                "role": call.role,
                "prompt": masked(vocabulary_of(call.role).decode(call.prompt), hidden),
                **{key: record["calls"][index][key] for key in ("thinking", "reply", "cut")},
                "tool_calls": record["calls"][index].get("tool_calls", []),
                "local": local,
            }
            for call, index, local in zip(
                episode.calls, logged["calls"], logged["local"], strict=True
            )
        ]
        yield {
            **record["task"],
            "info": info,
            **{key: logged[key] for key in ("status", "error", "result", "outcome", "parts")},
            "outcomes": logged.get("outcomes", {}),
            "calls": calls,
            "tools": [record["tools"][index] for index in logged["tools"]],
        }


def as_text(row: Mapping[str, Any], scored: bool = True) -> str:
    lines = [f"=== {row['question']}"]
    for call in row["calls"]:
        asked = (
            f"{one['function']['name']}({one['function']['arguments']})"
            for one in call["tool_calls"]
        )
        lines += [
            f"--- Prompt of {call['role']}",
            call["prompt"],
            f"--- Reply{', cut' * call['cut']}",
        ]
        lines += filter(None, [call["thinking"], call["reply"], *asked])
        lines += [f"Local rewards: {call['local']}"] * bool(call["local"])
    lines += [
        f"--- Result: {row['result']}"
        if row["status"] == "done"
        else f"--- {row['status'].capitalize()}: {row['error']}"
    ]
    if scored and row["status"] != "excluded":
        lines.append(f"Reward: {row['outcome']:g} {row['parts'] | row['outcomes'] or ''}".strip())
    return "\n".join(lines)
