"""Writes trees as JSON to pass between hosts, whole or in outline, and reads them back."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from jaxagents.credit.rules import loss_positions
from jaxagents.support.describe import describe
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
_IN_AN_OUTLINE = ("role", "place", "branch", "trained", "weights", "version", "trimmed")


@dataclass(frozen=True)
class ResultText:
    """Stands for a team's result that is not text, of which only its text was sent."""

    text: str

    def __str__(self) -> str:
        return self.text


def to_wire(tree: Tree) -> dict[str, Any]:
    """Returns a whole tree as JSON, with each shared prefix of its prompts once."""
    index_of = {call: index for index, call in enumerate(tree.calls)}
    blobs: dict[bytes, int] = {}

    def once(value: Any) -> Any:
        # Routes and masks recur, so each is sent once and then named by its number.
        return blobs.setdefault(value, len(blobs)) if isinstance(value, bytes) else value

    def wired(call: Call) -> dict[str, Any]:
        links = {"reply": vars(call.reply), "parents": [index_of[p] for p in call.parents]}
        tokens = {name: list(map(once, getattr(call, name))) for name in _WITH_BYTES}
        return vars(call) | links | tokens | {"inputs": (), "prompt": ()}

    prompts = [call.prompt for call in index_of]
    return {
        "prompts": [(i, base, n, prompts[i][n:]) for i, base, n in shared_prefixes(prompts)],
        "calls": list(map(wired, index_of)),
        "blobs": [b64encode(blob).decode() for blob in blobs],
        "episodes": [_wired_episode(episode, index_of) for episode in tree.episodes],
    }


def from_wire(sent: dict[str, Any], task: Task) -> Tree:
    """Returns the tree that `to_wire` wrote."""
    prompts: dict[int | None, tuple[int, ...]] = {None: ()}
    for index, base, shared, rest in sent["prompts"]:
        prompts[index] = prompts[base][:shared] + tuple(rest)
    calls: list[Call] = []
    blobs = list(map(b64decode, sent["blobs"]))
    for index, wired in enumerate(sent["calls"]):
        fields = _tuples({name: wired[name] for name in wired if name not in _WITH_BYTES})
        for name in _WITH_BYTES:
            fields[name] = tuple(blobs[n] if isinstance(n, int) else tuple(n) for n in wired[name])
        tool_calls = tuple(map(ToolCall, wired["reply"]["calls"]))
        fields["reply"] = Reply(**fields["reply"] | {"calls": tool_calls})
        fields["parents"] = tuple(calls[parent] for parent in wired["parents"])
        calls.append(Call(**fields | {"prompt": prompts[index]}))
    return Tree(task, [_read_episode(episode, calls) for episode in sent["episodes"]])


def to_outline(tree: Tree) -> dict[str, Any]:
    """Returns a few numbers for each call and episode, with no token ids and no text."""
    index_of = {call: index for index, call in enumerate(tree.calls)}

    def call_outline(call: Call) -> list:
        positions, reply = loss_positions(call), call.reply
        entropy = fmean([call.entropies[position] for position in positions] or [0])
        sizes = [
            len(reply.ids),
            len(positions),
            entropy,
            bool(reply.text or reply.calls),
            reply.cut,
        ]
        parents = [index_of[parent] for parent in call.parents]
        return [sizes, parents, *(getattr(call, name) for name in _IN_AN_OUTLINE)]

    def episode_outline(episode: Episode) -> dict[str, Any]:
        result = None
        if episode.result is not None:
            result = _UNSEEN if str(episode.result).strip() else ""
        return _wired_episode(replace(episode, result=result, tools=[]), index_of)

    episodes = list(map(episode_outline, tree.episodes))
    return {"calls": list(map(call_outline, index_of)), "episodes": episodes}


def from_outline(sent: dict[str, Any], task: Task) -> Tree:
    """Returns a tree whose replies have their true lengths, and as many tokens that carry loss."""
    calls: list[Call] = []
    for (length, free, entropy, spoke, cut), parents, *values in sent["calls"]:
        fields = dict(zip(_IN_AN_OUTLINE, map(_tuples, values), strict=True))
        fields["reply"] = Reply(_UNSEEN if spoke else "", cut=cut, ids=(0,) * length)
        fields["parents"] = tuple(calls[parent] for parent in parents)
        if free < length:
            fields["allowed"] = ((0, 0),) * free + ((0,),) * (length - free)
        calls.append(Call(**fields, entropies=(entropy,) * length))
    return Tree(task, [_read_episode(episode, calls) for episode in sent["episodes"]])


def _wired_episode(episode: Episode, index_of: dict[Call, int]) -> dict[str, Any]:
    reward = episode.reward
    local = [{k: float(v) for k, v in reward.local_to(call).items()} for call in episode.calls]
    return {
        "result": None if episode.result is None else str(episode.result),
        "is_text": isinstance(episode.result, str | Reply | None),
        "calls": [index_of[call] for call in episode.calls],
        "tools": [
            vars(use) | {"result": json.loads(describe(use.result))} for use in episode.tools
        ],
        "reward": vars(reward) | {"local": local},
        "status": episode.status,
        "error": episode.error,
        "grades": [(index_of[call], grade) for call, grade in episode.grades.items()],
        "counterfactuals": [(index_of[c], value) for c, value in episode.counterfactuals.items()],
    }


def _read_episode(sent: dict[str, Any], calls: list[Call]) -> Episode:
    its_calls = [calls[index] for index in sent["calls"]]
    local = dict(zip(its_calls, sent["reward"]["local"], strict=True))
    return Episode(
        sent["result"] if sent["is_text"] else ResultText(sent["result"]),
        its_calls,
        [ToolUse(**use | {"place": tuple(use["place"])}) for use in sent["tools"]],
        Reward(**sent["reward"] | {"local": local}),
        sent["status"],
        sent["error"],
        Annotations("judge", ((calls[index], grade) for index, grade in sent["grades"])),
        Annotations("counterfactual", ((calls[i], value) for i, value in sent["counterfactuals"])),
    )


def _tuples(value: Any) -> Any:
    """Returns JSON with its lists as the tuples that they were."""
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_tuples, value) if value and isinstance(value[0], list) else value)
    return value
