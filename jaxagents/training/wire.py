"""Trees as JSON, to pass between hosts: whole, or in outline."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from jaxagents.credit.rules import decided
from jaxagents.rollout.tools import describe
from jaxagents.support.prefixes import shared_prefixes
from jaxagents.types.tree import (
    Annotations,
    Call,
    Episode,
    Reply,
    Reward,
    Task,
    ToolCall,
    ToolUse,
    Tree,
)

_UNSEEN = "(on another host)"
_WITH_BYTES = ("routes", "allowed")


@dataclass(frozen=True)
class Shown:
    """Stands for a team's result that is not text, of which only its text was sent."""

    text: str

    def __str__(self) -> str:
        return self.text


def to_wire(tree: Tree) -> dict[str, Any]:
    index_of = {call: index for index, call in enumerate(tree.calls)}
    blobs: dict[bytes, int] = {}

    def once(value: Any) -> Any:
        """Routes and masks recur, so each is sent once and then named by its number."""
        return blobs.setdefault(value, len(blobs)) if isinstance(value, bytes) else value

    def call(one: Call) -> dict[str, Any]:
        links = {"reply": vars(one.reply), "parents": [index_of[p] for p in one.parents]}
        tokens = {name: list(map(once, getattr(one, name))) for name in _WITH_BYTES}
        return vars(one) | links | tokens | {"inputs": (), "prompt": ()}

    prompts = [one.prompt for one in index_of]
    return {
        "prompts": [(i, base, n, prompts[i][n:]) for i, base, n in shared_prefixes(prompts)],
        "calls": list(map(call, index_of)),
        "blobs": [b64encode(blob).decode() for blob in blobs],
        "episodes": [_episode(one, index_of) for one in tree.episodes],
    }


def from_wire(sent: dict[str, Any], task: Task) -> Tree:
    prompts: dict[int | None, tuple[int, ...]] = {None: ()}
    for index, base, shared, rest in sent["prompts"]:
        prompts[index] = prompts[base][:shared] + tuple(rest)
    calls: list[Call] = []
    blobs = list(map(b64decode, sent["blobs"]))
    for index, one in enumerate(sent["calls"]):
        parents = tuple(calls[parent] for parent in one["parents"])
        reply = _tuples(one["reply"]) | {"calls": tuple(map(ToolCall, one["reply"]["calls"]))}
        links = {"reply": Reply(**reply), "parents": parents}
        tokens = {
            name: tuple(blobs[n] if isinstance(n, int) else tuple(n) for n in one[name])
            for name in _WITH_BYTES
        }
        calls.append(
            Call(
                **_tuples(one | dict.fromkeys(tokens)) | links | tokens | {"prompt": prompts[index]}
            )
        )

    return Tree(task, [_from_episode(one, calls) for one in sent["episodes"]])


def to_outline(tree: Tree) -> dict[str, Any]:
    """A few numbers for each call and episode, with no token ids and no text."""
    index_of = {call: index for index, call in enumerate(tree.calls)}

    def call(one: Call) -> list:
        steps, links = decided(one), [index_of[parent] for parent in one.parents]
        entropy = fmean([one.entropies[step] for step in steps] or [0])
        reply = [
            len(one.reply.ids),
            len(steps),
            entropy,
            bool(one.reply.text or one.reply.calls),
            one.reply.cut,
        ]
        return [
            one.role,
            reply,
            links,
            one.place,
            one.branch,
            one.trained,
            one.weights,
            one.version,
            one.trimmed,
        ]

    def episode(one: Episode) -> dict[str, Any]:
        result = None if one.result is None else _UNSEEN * bool(str(one.result).strip())
        return _episode(replace(one, result=result, tools=[]), index_of)

    return {"calls": list(map(call, index_of)), "episodes": list(map(episode, tree.episodes))}


def from_outline(sent: dict[str, Any], task: Task) -> Tree:
    """Its replies have their lengths, and as many tokens that were not forced."""
    calls: list[Call] = []
    for role, (length, free, entropy, spoke, cut), links, *rest in sent["calls"]:
        place, branch, trained, weights, version, trimmed = map(_tuples, rest)
        reply = Reply(_UNSEEN * spoke, cut=cut, ids=(0,) * length)
        allowed = ((0, 0),) * free + ((0,),) * (length - free) if free < length else ()
        parents = tuple(calls[parent] for parent in links)
        calls.append(
            Call(
                role,
                reply,
                place,
                parents,
                branch,
                trained,
                weights,
                version,
                entropies=(entropy,) * length,
                allowed=allowed,
                trimmed=trimmed,
            )
        )
    return Tree(task, [_from_episode(one, calls) for one in sent["episodes"]])


def _episode(one: Episode, index_of: dict[Call, int]) -> dict[str, Any]:
    local = [{k: float(v) for k, v in one.reward.local_to(c).items()} for c in one.calls]
    return {
        "result": None if one.result is None else str(one.result),
        "is_text": isinstance(one.result, str | Reply | None),
        "calls": [index_of[c] for c in one.calls],
        "tools": [vars(use) | {"result": json.loads(describe(use.result))} for use in one.tools],
        "reward": vars(one.reward) | {"local": local},
        "status": one.status,
        "error": one.error,
        "grades": [(index_of[c], grade) for c, grade in one.grades.items()],
        "counterfactuals": [(index_of[c], value) for c, value in one.counterfactuals.items()],
    }


def _from_episode(one: dict[str, Any], calls: list[Call]) -> Episode:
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
        Annotations("counterfactual", ((calls[i], value) for i, value in one["counterfactuals"])),
    )


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_tuples, value) if value and isinstance(value[0], list) else value)
    return value
