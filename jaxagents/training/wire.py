"""Trees as JSON that loses nothing a credit rule or an update needs, to pass between hosts."""

import json
from dataclasses import dataclass
from typing import Any

from jaxagents.rollout.tools import describe
from jaxagents.support.prefixes import shared_prefixes
from jaxagents.types.tree import Annotations, Call, Episode, Reply, Reward, Task, ToolUse, Tree


@dataclass(frozen=True)
class Shown:
    """Stands for a team's result that is not text, of which only its text was sent."""

    text: str

    def __str__(self) -> str:
        return self.text


def to_wire(tree: Tree) -> dict[str, Any]:
    index_of = {call: index for index, call in enumerate(tree.calls)}

    def call(one: Call) -> dict[str, Any]:
        links = {"reply": vars(one.reply), "parents": [index_of[p] for p in one.parents]}
        return vars(one) | links | {"inputs": (), "prompt": ()}

    def episode(one: Episode) -> dict[str, Any]:
        local = [{k: float(v) for k, v in one.reward.local_to(c).items()} for c in one.calls]
        return {
            "result": None if one.result is None else str(one.result),
            "is_text": isinstance(one.result, str | Reply | None),
            "calls": [index_of[c] for c in one.calls],
            "tools": [
                vars(use) | {"result": json.loads(describe(use.result))} for use in one.tools
            ],
            "reward": vars(one.reward) | {"local": local},
            "status": one.status,
            "error": one.error,
            "grades": [(index_of[c], grade) for c, grade in one.grades.items()],
            "counterfactuals": [(index_of[c], value) for c, value in one.counterfactuals.items()],
        }

    prompts = [one.prompt for one in index_of]
    return {
        "prompts": [(i, base, n, prompts[i][n:]) for i, base, n in shared_prefixes(prompts)],
        "calls": list(map(call, index_of)),
        "episodes": list(map(episode, tree.episodes)),
    }


def from_wire(sent: dict[str, Any], task: Task) -> Tree:
    prompts: dict[int | None, tuple[int, ...]] = {None: ()}
    for index, base, shared, rest in sent["prompts"]:
        prompts[index] = prompts[base][:shared] + tuple(rest)
    calls: list[Call] = []
    for index, one in enumerate(sent["calls"]):
        parents = tuple(calls[parent] for parent in one["parents"])
        links = {"reply": Reply(**_tuples(one["reply"])), "parents": parents}
        calls.append(Call(**_tuples(one) | links | {"prompt": prompts[index]}))

    def episode(one: dict[str, Any]) -> Episode:
        own = [calls[index] for index in one["calls"]]
        local = dict(zip(own, one["reward"]["local"], strict=True))
        return Episode(
            one["result"] if one["is_text"] else Shown(one["result"]),
            own,
            [ToolUse(**use | {"place": tuple(use["place"])}) for use in one["tools"]],
            Reward(**one["reward"] | {"local": local}),
            one["status"],
            one["error"],
            Annotations("judge", ((calls[index], grade) for index, grade in one["grades"])),
            Annotations(
                "counterfactual", ((calls[i], value) for i, value in one["counterfactuals"])
            ),
        )

    return Tree(task, list(map(episode, sent["episodes"])))


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_tuples, value) if value and isinstance(value[0], list) else value)
    return value
