"""Writes episodes so that each stands alone: as a row for a table, and as text to read."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxagents.runs.logs.records import secrets_of_tools, tree_record
from jaxagents.support.describe import describe
from jaxagents.support.secrets import masked
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.tree import Tree


def episode_rows(
    tree: Tree, vocabulary_of: Callable[[str], Vocabulary]
) -> Iterator[dict[str, Any]]:
    """Yields a row for each episode of a tree, with its whole prompts and no secret."""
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
    """Returns one of those rows as a transcript."""
    lines = [f"=== {row['question']}"]
    for call in row["calls"]:
        lines += [f"--- Prompt of {call['role']}", call["prompt"]]
        lines.append("--- Reply, cut" if call["cut"] else "--- Reply")
        lines += filter(None, [call["thinking"], call["reply"]])
        for function in (tool_call["function"] for tool_call in call["tool_calls"]):
            lines.append(f"{function['name']}({function['arguments']})")
        if call["local"]:
            lines.append(f"Local rewards: {call['local']}")
    if row["status"] == "done":
        lines.append(f"--- Result: {row['result']}")
    else:
        lines.append(f"--- {row['status'].capitalize()}: {row['error']}")
    if scored and row["status"] != "excluded":
        lines.append(f"Reward: {row['outcome']:g} {row['parts'] | row['outcomes'] or ''}".strip())
    return "\n".join(lines)
