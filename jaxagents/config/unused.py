"""Settings that a run would ignore. None is passed over in silence."""

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.defaults import ROLE_ONLY, defaults
from jaxagents.config.overrides import flatten
from jaxagents.config.recipes import Recipe, build_config, shipped_name
from jaxagents.config.roles import EARLIER, ENDPOINT, FROZEN
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

Config = Mapping[str, Any]
_SERVER = ("url", "model", "key_variable")
_READ_NO_LOCAL_REWARDS = {"joint", "counterfactual", "central", "factorised", "teacher", "none"}


def check_unused(config: ConfigDict, recipe: Recipe, has_teacher: bool) -> None:
    """Refuses an ignored setting that would change what is trained, and names a harmless one.

    What a recipe holds for a feature that an override turned off is no mistake.
    """
    now = before = config.to_dict()
    with suppress(UserError):  # A user's recipe may rely on overrides to make it whole.
        before = build_config(recipe).to_dict()
    values, usual = dict(flatten(now)), dict(flatten(before))
    taught = has_teacher or names_teacher(before)
    always = {} if shipped_name(recipe) else unused(before, taught) | harmless(before)
    # A shipped recipe's config may be given as a dict, with its warm start turned off.
    if str(before["warm_start"]["source"]).startswith("jaxagents."):
        always.pop("warm_start.source", None)

    def chosen(found: Mapping[str, str]) -> list[str]:
        return [why for key, why in found.items() if values[key] != usual.get(key) or key in always]

    for why in chosen(unused(now, has_teacher)):
        raise UserError(why)
    for why in chosen(harmless(now)):
        say(why)


def names_teacher(config: Config) -> bool:
    """Whether a shipped rule or the KL term uses a teacher."""
    has_kl = config["loss"]["kl"] or any(role.get("kl") for role in config["roles"].values())
    return "teacher" in _rules(config) or bool(config["loss"]["anchor"] == "teacher" and has_kl)


def unused(config: Config, has_teacher: bool) -> dict[str, str]:
    """By key, why each setting that should change what is trained does not."""
    found = _unused_servers(config)
    if config["warm_start"]["source"] and not config["warm_start"]["steps"]:
        found["warm_start.source"] = "warm_start.source is set, but warm_start.steps is 0."
    if config["eval"]["patience"] and not (config["eval"]["every"] and config["data"]["eval"]):
        found["eval.patience"] = "eval.patience is set, so eval.every and data.eval must be too."
    if config["rollout"]["overlong_buffer"] and _rules(config) <= _READ_NO_LOCAL_REWARDS:
        found["rollout.overlong_buffer"] = (
            "rollout.overlong_buffer gives a local reward, and this credit rule reads none."
        )
    if config["loss"]["dual_clip"] and config["loss"]["rule"] in ("gspo", "cispo"):
        found["loss.dual_clip"] = "loss.dual_clip is set, but only loss.rule=ppo has a dual clip."
    for key in ("source", "recipe"):
        if config["teacher"][key] and not has_teacher:
            found[f"teacher.{key}"] = (
                f"teacher.{key} is set, but nothing uses it. Set credit.rule=teacher, or "
                "loss.anchor=teacher with a loss.kl above zero."
            )
    if config["loss"]["anchor"] == "teacher" and not has_teacher:
        found["loss.anchor"] = "loss.anchor is teacher, but loss.kl is 0, so nothing is anchored."
    if not config["lora"]["rank"]:
        for key in _changed(config, "lora"):
            found[key] = f"{key} is set, but lora.rank is 0, so every weight would train."
    if config["credit"]["advantage"] == "leave_one_out" and _rules(config) <= {
        "joint",
        "counterfactual",
    }:
        found["credit.advantage"] = "credit.advantage is set, but this rule always takes the mean."
    return found


def refuse_unused_servers(config: ConfigDict, given: Collection[str]) -> None:
    """Of the ignored settings, these change what an evaluation scores."""
    for key, why in _unused_servers(config.to_dict()).items():
        if key in given:
            raise UserError(why)


def _unused_servers(config: Config) -> dict[str, str]:
    common = config["role"]
    roles = {f"roles.{name}": own for name, own in config["roles"].items()}
    remote = {name for name, own in roles.items() if (common | own)["weights"] == ENDPOINT}
    local = {name: own for name, own in roles.items() if name not in remote}
    if common["weights"] != ENDPOINT and not remote:
        local["role"] = common
    return {
        f"{name}.{key}": f"{name}.{key} names a server's model, so set {name}.weights=endpoint."
        for name, own in local.items()
        for key in _SERVER
        if own.get(key) and (key != "model" or name == "role")
    }


def unused_by_roles(config: Config, trained: Collection[str]) -> dict[str, str]:
    """What shows only once it is known which roles the team calls."""
    roles, rule = config["roles"], config["credit"]["rule"]
    own = [name for name, role in roles.items() if role.get("credit")]
    if trained and set(trained) <= set(own) and rule != defaults()["credit"]["rule"]:
        why = f"credit.rule is set, but {own} have rules of their own. Set roles.NAME.credit."
        return (
            {}
            if rule == "none" or rule in (roles[name]["credit"] for name in own)
            else {"credit.rule": why}
        )
    return {}


def misspelt(role: str, called: Collection[str], strings: Collection[str] = ()) -> str | None:
    """The role that was probably meant.

    One that differs only in a number is another role. So is one that differs after a start such
    as `solver_`, if that is among the `strings` from which the team builds names.
    """
    starts = tuple(s for s in strings if s.endswith(("_", "-", " ")) and role.startswith(s))
    stem = re.sub(r"\d", "", role)
    others = {
        name.casefold(): name
        for name in called
        if re.sub(r"\d", "", name) != stem and not name.startswith(starts)
    }
    near = difflib.get_close_matches(role.casefold(), others, n=1, cutoff=0.8)
    return others[near[0]] if near else None


def harmless(config: Config) -> dict[str, str]:
    rules, branching = _rules(config), config["branching"]["rule"]
    idle: list[str] = []
    for key, reader in (("probabilities", "rr"), ("factors", "fof_os")):
        if config["branching"][key] and _is_shipped(branching) and branching != reader:
            idle.append(f"branching.{key}")
    if all(map(_is_shipped, rules)):
        if not rules & {"critic", "central", "factorised"}:
            idle += _changed(config, "critic")
        if rules <= {"critic", "central", "factorised", "teacher", "none"}:
            idle += [key for key in _changed(config, "credit") if key == "credit.advantage"]
        if "teacher" not in rules and config["loss"]["anchor"] != "teacher":
            idle += [key for key in _changed(config, "teacher") if key == "teacher.steps"]
    if not config["warm_start"]["steps"]:
        idle += [key for key in _changed(config, "warm_start") if key != "warm_start.source"]
    weights = {role.get("weights") for role in (config["role"], *config["roles"].values())}
    needed = {
        "rollout.refill_rounds": config["rollout"]["refill"],
        "rollout.overlong_penalty": config["rollout"]["overlong_buffer"],
        "rollout.earlier_every": EARLIER in weights,
    }
    idle += [key for key in _changed(config, "rollout") if not needed.get(key, True)]
    if not config["data"]["eval"]:
        idle += [key for key in _changed(config, "eval") if key == "eval.every"]
    for name, own in config["roles"].items():
        if (config["role"] | own)["weights"] in (FROZEN, EARLIER, ENDPOINT):
            idle += [f"roles.{name}.{key}" for key in ROLE_ONLY if own.get(key)]
    listed = {getattr(tool, "__name__", str(tool).rpartition(":")[2]) for tool in config["tools"]}
    options = {name: own for name, own in config["tool_options"].items() if name not in listed}
    idle += [key for key, _ in flatten(options, "tool_options.")]
    return {key: f"{key} has no effect in this run." for key in idle}


def _rules(config: Config) -> set[Any]:
    own = (role["credit"] for role in config["roles"].values() if role.get("credit"))
    return {config["credit"]["rule"], *own}


def _is_shipped(rule: Any) -> bool:
    return isinstance(rule, str) and ":" not in rule


def _changed(config: Config, section: str) -> list[str]:
    usual = defaults()[section]
    return [f"{section}.{key}" for key, value in config[section].items() if value != usual[key]]
