"""Brings what earlier releases stored up to date. No other code knows of an earlier format.

Each function leaves what is up to date as it is. So a folder reads the same before, during and
after its rewriting, and one that cannot be written to is read without it.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxagents.config.overrides import flatten, holds_function, with_defaults
from jaxagents.config.roles import own_models
from jaxagents.config.schema import defaults
from jaxagents.config.source import misspelt
from jaxagents.config.unused import refusals, unused_credit_rule
from jaxagents.credit.assignment import RULES
from jaxagents.credit.rules import declaration_of
from jaxagents.support.files import read_lines, write_lines, write_text
from jaxagents.support.hub import read_json
from jaxagents.support.prefixes import shared_prefixes
from jaxagents.support.secrets import distinctive, masked, secrets_in, without_secrets
from jaxagents.types.errors import UserError

FORMAT = 3

MOVED = {
    "jaxagents.tasks.worlds.errands": "jaxagents.demo.worlds.errands",
    "jaxagents.teams.collab.warm_start": "jaxagents.demo.warm_starts.collab",
    "jaxagents.teams.flow_warm_start": "jaxagents.demo.warm_starts.flow",
    "jaxagents.teams.loop_warm_start": "jaxagents.demo.warm_starts.loop",
    "jaxagents.teams.reader_warm_start": "jaxagents.demo.warm_starts.reader",
    "jaxagents.teams.search_warm_start": "jaxagents.demo.warm_starts.search",
}
"""Says where a `module` or a `module:name` that a stored config may name is today."""

_STARS = re.compile(r"\*{6}|://\S*[:=/]\*")


def updated_stored(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a `config.json` in today's format. A key that the run lacks gets its default.

    Format 1 recorded neither the recipe nor an id, and of its inputs only the tasks as they were
    read. `superseded` has the values that it ignored or that are now written otherwise, as its
    first command may still give them.

    Format 2 knew the run's code by a digest that cannot be compared with one of its source.
    Neither format says which retention the recipe asked for.
    """
    config = _filled(defaults(), _with_moves(stored["config"]))
    if stored["format"] == 2:
        inputs = stored["inputs"] | {"code": []}
        stored = stored | {"format": FORMAT, "inputs": inputs, "recipe_retention": None}
    if stored["format"] > 1:
        return stored | {"config": config}
    flat = dict(flatten(config))
    superseded = {key: flat.pop(key) for key in dict.fromkeys(_ignored(config, folder))}
    if flat["loss.importance_cap"] == 0:  # That was the default, and it is wrong in bfloat16.
        superseded["loss.importance_cap"] = flat.pop("loss.importance_cap")
    if (encoder := _with_kind(flat["data.encoder"])) != flat["data.encoder"]:
        superseded["data.encoder"], flat["data.encoder"] = flat["data.encoder"], encoder
    return {
        "format": FORMAT,
        "id": None,
        "recipe": None,
        "recipe_retention": None,
        "config": with_defaults(flat),
        "superseded": superseded,
        "inputs": {"tasks": stored.get("data_digest", "")},
    }


def _ignored(config: Mapping[str, Any], folder: Path) -> list[str]:
    """Returns the keys that a run of format 1 set to no effect, and that are refused today."""
    names: set[str] = set()
    with suppress(UserError):
        names = {name for line in read_lines(folder / "metrics.jsonl") for name in line}

    def roles_with(metric: str) -> set[str]:
        return {match[1] for name in names if (match := re.fullmatch(f"roles/(.+)/{metric}", name))}

    called, roles, loss = roles_with("reply_tokens"), config["roles"], config["loss"]
    typos = {name: roles[name] for name in roles.keys() - called if misspelt(name, called)}
    # The folder may be another's, so only shipped rules are looked up. Format 1 had PPO and AdamW.
    rules = {config["credit"]["rule"], *filter(None, (r.get("credit") for r in roles.values()))}
    declared = [declaration_of(RULES.get(rule)) for rule in rules]
    reads = {name for rule in declared for name in (*rule.needs, *rule.reads)}
    reads |= {"dual_clip", "beta1", "beta2", "eps", "weight_decay"}
    if loss["kl"] or any(role.get("kl") for role in roles.values()):
        reads.add(loss["anchor"])
    ignored = [f"roles.{name}.model" for name in own_models(config)]
    ignored += [*refusals(config, reads), *dict(flatten(typos, "roles."))]
    if unused_credit_rule(config, roles_with("trained_tokens")):
        ignored.append("credit.rule")
    return ignored


def _with_kind(encoder: str) -> str:
    """Returns a local encoder with its kind, which format 1 took from the name of its folder."""
    if not (encoder and (folder := Path(encoder).expanduser()).is_dir()):
        return encoder
    repository = folder.parent.parent.name if folder.parent.name == "snapshots" else ""
    words = re.split("[^a-z0-9]+", f"{folder.absolute().name} {repository}".lower())
    return f"{'e5' if 'e5' in words else 'plain'}:{encoder}"


def _filled(usual: Mapping[str, Any], section: Mapping[str, Any]) -> dict[str, Any]:
    both = {**usual, **section}
    return {
        name: _filled(usual[name], value) if isinstance(usual.get(name), dict) else value
        for name, value in both.items()
    }


def _with_moves(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {n: _with_moves(item, f"{key}.{n}" if key else n) for n, item in value.items()}
    if key == "tools":
        return list(map(_moved, value))
    return _moved(value) if holds_function(key, value) else value


def _moved(reference: str) -> str:
    module, _, name = reference.partition(":")
    return MOVED.get(reference, f"{MOVED[module]}:{name}" if module in MOVED else reference)


def began_with(stored: Mapping[str, Any], recipe: str, config: Mapping[str, Any]) -> bool:
    """Returns whether a run is of the shipped `recipe`, which gives `config` today."""
    if stored["recipe"] is not None:
        return stored["recipe"] == recipe
    return _marks(stored["config"]) == _marks(config)


def _marks(config: Mapping[str, Any]) -> tuple:
    """Returns what told apart the recipes of format 1, and their sizes."""
    rules = {name: role["credit"] for name, role in config["roles"].items() if role.get("credit")}
    options = config["team_options"]
    method = (config["team"], config["reward"], config["credit"]["rule"], rules)
    model = config["model"]["name"].replace("tiny-matching", "tiny")  # Format 1 had only the one.
    return method, model, options.get("hits") == 0, options.get("condense", False)


def stored_secrets(folder: Path) -> set[str]:
    """Returns the secrets that an earlier format wrote in its config, and perhaps in its logs."""
    return distinctive(secrets_in(read_json(folder / "config.json").get("config")))


def updated_tree(tree: dict[str, Any], secrets: Collection[str] = ()) -> dict[str, Any]:
    """Returns a line of an earlier format's episode log as it would be written today."""
    return _with_masked_calls_marked(tree if "tools" in tree else _from_format_1(tree, secrets))


def _with_masked_calls_marked(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the tree with `masked` set on each call whose text was masked.

    Format 2 did not say which calls had lost text to masking, so their stars must tell.
    """

    def prompt_of(call: Mapping[str, Any]) -> str:
        pieces, length = [], None
        while True:
            base, keep, add = (call["prompt"][key] for key in ("base", "keep", "add"))
            pieces.append(add if length is None else add[: max(length - keep, 0)])
            if base is None:
                return "".join(reversed(pieces))
            call, length = tree["calls"][base], keep if length is None else min(length, keep)

    for call in tree["calls"]:
        lost_its_ids = set(call["tokens"]) == {"*"} and not any(call["ids"])
        if lost_its_ids or _STARS.search(f"{prompt_of(call)} {call['reply']}"):
            call["masked"] = True
    return tree


def _from_format_1(tree: dict[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    """Converts a tree of format 1.

    It held every prompt whole, tool uses in each episode, and the keys that tools were given.
    """
    arguments = [use["arguments"] for episode in tree["episodes"] for use in episode["tools"]]
    tree = masked(tree, {*secrets, *distinctive(secrets_in(arguments))})
    calls = tree["calls"]
    prompts = [call["prompt"] for call in calls]
    for index, base, length in shared_prefixes(prompts):
        calls[index]["prompt"] = {"base": base, "keep": length, "add": prompts[index][length:]}
    uses: dict[str, int] = {}
    for episode in tree["episodes"]:
        episode["tools"] = [uses.setdefault(json.dumps(use), len(uses)) for use in episode["tools"]]
    return tree | {"tools": list(map(json.loads, uses))}


def updated_items(items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns an evaluation's items as they are written today.

    Format 1 put them in no series, and format 2 kept them in order with no `index`.
    """
    counts = Counter[str]()
    updated = []
    for item in items:
        item = {"way": "", "failure_reward": 0, "failed_share": 0, "excluded": 0, **item}
        updated.append({"index": counts[item["way"]], **item})
        counts[item["way"]] += 1
    return updated


def updated_questions(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a `questions.json`. Format 2 listed only the run's own questions."""
    return {"sentences": [], "complete": False, **stored}


def updated_evaluation(line: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a line of `evals.jsonl` as it is written today.

    Up to format 2, only the config said if it had sampled. Format 1 had no fingerprint, so its
    lines form a series for each set's name, size and metric.
    """
    parts = (line["dataset"], (line["tasks"], line["samples"], line["metric"]))
    way = "-".join(hashlib.sha256(ascii(part).encode()).hexdigest()[:12] for part in parts)
    sampled = line["samples"] > 1 or config["eval"]["sample"]
    unknown = {"failure_reward": 0, "failed_share": 0, "lowest_reward": None, "excluded": 0}
    unknown |= {"left_out": 0, "seen": False, "picks_best": False}
    return {"way": way, "sampled": sampled, **unknown, **line}


def may_go_on(fingerprint: str, evals: Path) -> bool:
    """Returns whether today's scores may join a series. Format 2's left lost episodes out."""
    series = (line for line in read_lines(evals) if line.get("way") == fingerprint)
    return all("sampled" in line or not line["excluded"] for line in series)


def has_same_data(before: Any, now: Any, are_same_files: Callable[[], bool]) -> bool:
    """Compares digests of data. Format 1 had none, and its files are known by their paths."""
    return are_same_files() if before is None else before == now


def recipe_retention(stored: Mapping[str, Any], today: Mapping[str, int]) -> Mapping[str, int]:
    """Returns the retention that a run's recipe last asked for. Up to format 2, it is `today`'s."""
    return today if stored["recipe_retention"] is None else stored["recipe_retention"]


def is_due(folder: Path) -> bool:
    """Returns whether a run folder is still in an earlier format."""
    return read_json(folder / "config.json")["format"] < FORMAT


def rewrite(folder: Path, publish: Callable[[], None]) -> None:
    """Rewrites a run whose lock the caller holds. Until the last write, a kill leaves it to do."""
    secrets = stored_secrets(folder)
    updates: dict[str, Callable] = {"*episodes/[0-9]*.jsonl": updated_tree}
    if secrets:
        updates |= dict.fromkeys(("evals.jsonl", "evals/[0-9]*.jsonl"), masked)
    for pattern, update in updates.items():
        for log in folder.glob(pattern):
            with suppress(UserError):  # A damaged log stays as it is, and stops no training.
                write_lines(log, [update(line, secrets) for line in read_lines(log)])
    if secrets:  # It shows them too, and is written anew when training ends.
        (folder / "report.html").unlink(missing_ok=True)
    publish()
    stored = updated_stored(read_json(folder / "config.json"), folder)
    stored |= {key: without_secrets(stored[key]) for key in ("config", "superseded")}
    write_text(folder / "config.json", json.dumps(stored, indent=2) + "\n")
    publish()
