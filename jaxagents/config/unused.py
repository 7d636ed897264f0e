"""Finds the settings that a run would ignore, so that none is passed over in silence.

A setting that should have changed what is trained is refused. Any other gets a line on stderr.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.overrides import flatten
from jaxagents.config.recipes import Recipe, build_config, shipped_name
from jaxagents.config.roles import EARLIER, ENDPOINT, FROZEN, TEACHER
from jaxagents.config.schema import KEYS
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

Config = Mapping[str, Any]
Reads = Collection[str]
"""This is what a run's rules declare that they read, such as `teacher` or `local_rewards`."""


def check_unused(
    config: ConfigDict,
    recipe: Recipe,
    reads_of: Callable[[ConfigDict], Reads],
    is_run: bool = False,
) -> None:
    """Refuses an ignored setting that would change what is trained, and names a harmless one.

    What a recipe holds for a feature that an override has turned off is no mistake. With
    `is_run`, the recipe is a run's stored config, which was checked when that run began.
    """
    now, reads = config.to_dict(), reads_of(config)
    alone, reads_alone = now, reads
    with suppress(UserError):  # A user's recipe may rely on overrides to make it whole.
        recipe_config = build_config(recipe)
        alone, reads_alone = recipe_config.to_dict(), reads_of(recipe_config)
    values, recipe_values = dict(flatten(now)), dict(flatten(alone))
    mistaken = {name for name in values if values[name] != recipe_values.get(name)}
    if not (is_run or shipped_name(recipe)):
        ignored_alone = refusals(alone, reads_alone) | _notices(alone, reads_alone)
        # A shipped recipe's config may be given as a dict, with its warm start turned off.
        if str(alone["warm_start"]["source"]).startswith("jaxagents."):
            ignored_alone.pop("warm_start.source", None)
        mistaken |= ignored_alone.keys()
    for name, reason in refusals(now, reads).items():
        if name in mistaken:
            raise UserError(reason)
    for name, notice in _notices(now, reads).items():
        if name in mistaken:
            say(notice)


def refusals(config: Config, reads: Reads) -> dict[str, str]:
    """Returns each key that should change what is trained and does not, with the reason."""
    reasons, changed = _unused_servers(config), _changed_keys(config)
    if config["warm_start"]["source"] and not config["warm_start"]["steps"]:
        reasons["warm_start.source"] = "but warm_start.steps is 0."
    if config["eval"]["patience"] and not (config["eval"]["every"] and config["data"]["eval"]):
        reasons["eval.patience"] = "so eval.every and data.eval must be too."
    if "local_rewards" not in reads:
        reasons["rollout.overlong_buffer"] = "but this credit rule reads no local reward."
    if "dual_clip" not in reads:
        reasons["loss.dual_clip"] = "but this loss.rule has no dual clip. Only ppo has one."
    if TEACHER not in reads:
        reasons["teacher.source"] = reasons["teacher.recipe"] = (
            "but nothing uses it. Set credit.rule=teacher, or loss.anchor=teacher with a loss.kl "
            "above zero."
        )
        reasons["loss.anchor"] = "but loss.kl is 0, so nothing is anchored."
    if not config["lora"]["rank"]:
        reason = "but lora.rank is 0, so every weight would train."
        reasons["lora.alpha"] = reasons["lora.targets"] = reason
    compares_its_own_way = "outcomes" in reads and not {"estimator", "critic"} & set(reads)
    if compares_its_own_way and config["credit"]["advantage"] == "leave_one_out":
        reasons["credit.advantage"] = "but this credit rule does not read it."
    for name in ("beta1", "beta2", "eps", "weight_decay"):
        if name not in reads:
            reasons[f"optimizer.{name}"] = "but this optimizer.rule does not take it."
    is_set = changed | _unused_servers(config).keys()
    return {name: f"{name} is set, {reason}" for name, reason in reasons.items() if name in is_set}


def refuse_unused_servers(config: ConfigDict, given: Collection[str]) -> None:
    """Refuses those of the `given` keys that name a server which no role would use."""
    for name, reason in _unused_servers(config.to_dict()).items():
        if name in given:
            raise UserError(f"{name} is set, {reason}")


def _unused_servers(config: Config) -> dict[str, str]:
    common = config["role"]
    named = {f"roles.{name}": role for name, role in config["roles"].items()}
    local = {name: role for name, role in named.items() if (common | role)["weights"] != ENDPOINT}
    if common["weights"] != ENDPOINT and len(local) == len(named):
        local["role"] = common
    return {
        f"{section}.{key}": f"and names a server's model. Set {section}.weights=endpoint."
        for section, role in local.items()
        for key in ("url", "model", "key_variable")
        if role.get(key) and (key != "model" or section == "role")
    }


def unused_credit_rule(config: Config, trained: Collection[str]) -> str:
    """Returns why `credit.rule` is ignored by the `trained` roles that were called, or nothing."""
    rule = config["credit"]["rule"]
    of_roles = {
        name: role["credit"] for name, role in config["roles"].items() if role.get("credit")
    }
    is_harmless = rule in (KEYS["credit.rule"].default, "none", *of_roles.values())
    if is_harmless or not trained or set(trained) - of_roles.keys():
        return ""
    return f"credit.rule is set, but {[*of_roles]} have rules of their own. Set roles.NAME.credit."


def _notices(config: Config, reads: Reads) -> dict[str, str]:
    """Returns a line for each key that has no effect, and so does no harm."""
    values = dict(flatten(config))
    present = {*reads, *(name for name, value in values.items() if value)}
    if any(role.get("weights") == EARLIER for role in (config["role"], *config["roles"].values())):
        present.add(EARLIER)
    idle = [
        name for name in sorted(_changed_keys(config)) if KEYS[name].needs not in ("", *present)
    ]
    for name, role in config["roles"].items():
        if (config["role"] | role)["weights"] in (FROZEN, EARLIER, ENDPOINT):
            training_keys = ("kl", "credit", "learning_rate")
            idle += [f"roles.{name}.{key}" for key in training_keys if role.get(key)]
    offered = {getattr(tool, "__name__", str(tool).rpartition(":")[2]) for tool in config["tools"]}
    for tool in config["tool_options"].keys() - offered:
        idle += [f"tool_options.{tool}.{option}" for option in config["tool_options"][tool]]
    return {name: f"{name} has no effect in this run." for name in idle}


def _changed_keys(config: Config) -> set[str]:
    return {name for name, value in flatten(config) if name in KEYS and value != KEYS[name].default}
