"""Refuses config values that are out of range, before anything slow has started."""

import math
from collections.abc import Mapping
from typing import Any

from jaxagents.config.defaults import AUTO, REQUEST_FIELDS, defaults
from jaxagents.config.overrides import flatten, holds_function, is_open
from jaxagents.types.errors import UserError, unknown

_CHOICES = {
    "backend": (AUTO, "accelerator"),
    "model.dtype": (AUTO, "float32", "bfloat16", "float16"),
    "model.remat": (AUTO, "none", "light", "full"),
    "role.weights": ("policy", "adapter", "frozen", "earlier", "endpoint"),
    "loss.anchor": ("start", "teacher"),
    "credit.advantage": ("zscore", "mean", "leave_one_out"),
    "loss.average": ("token", "call", "episode", "role"),
    "loss.kl_estimator": ("k1", "k2", "k3"),
}
_ENTRIES = {
    "role.request_fields": (*REQUEST_FIELDS, "max_completion_tokens"),
    "log.trackers": ("tensorboard", "wandb"),
}
_POSITIVE = (
    *("role.max_tokens", "role.max_prompt_tokens", "branching.group", "warm_start.batch"),
    *("rollout.tasks", "rollout.tool_timeout", "rollout.max_calls", "optimizer.eps"),
    *("learner.minibatches", "learner.epochs", "sampler.pool_tokens", "sampler.steps_per_dispatch"),
    *("eval.samples", "checkpoint.keep", "lora.alpha", "critic.clip"),
    *("role.top_p", "role.learning_rate", "rollout.refill_rounds", "rollout.earlier_every"),
)
_BELOW_ONE = ("optimizer.beta1", "optimizer.beta2", "loss.clip_low")
_SIGNED = ("rollout.failure_reward", "mesh.data", "mesh.fsdp", "mesh.tensor")
_SIZE_LISTS = ("learner.pack_tokens", "sampler.decode_rows", "sampler.prefill_tokens")
_NUMBER_LISTS = {
    "data.weights": int | float,
    "branching.probabilities": int | float,
    "branching.factors": int,
    "log.profile_steps": int,
}


def check_values(config: Mapping[str, Any]) -> None:
    for key, value in flatten(config):
        rule = f"role.{key.split('.', 2)[2]}" if key.startswith("roles.") else key
        if rule in _CHOICES and value not in _CHOICES[rule]:
            raise unknown(key, value, _CHOICES[rule])
        for name in value if rule in _ENTRIES else ():
            if name not in _ENTRIES[rule]:
                raise unknown(f"{key} entry", str(name), _ENTRIES[rule])
        if not (is_open(key) or holds_function(key, value)) and (need := _unmet_need(rule, value)):
            raise UserError(f"{key} must be {need}, not {value!r}.")
    _check_lora(config)


def _check_lora(config: Mapping[str, Any]) -> None:
    lora, known = config["lora"], defaults()["lora"]["targets"]
    for name in lora["targets"] or [""]:
        if name not in known:
            raise unknown("lora.targets entry", str(name), known)
    if config["role"]["weights"] == "adapter":
        raise UserError("Give roles their own adapters by name, with roles.NAME.weights=adapter.")
    for name, role in config["roles"].items():
        if role.get("weights") == "adapter" and not lora["rank"]:
            raise UserError(f"roles.{name}.weights is adapter, so lora.rank must be above zero.")


def _unmet_need(key: str, value: Any) -> str:
    if value == AUTO:
        return ""
    if key in _SIZE_LISTS and not (value and all(isinstance(n, int) and n > 0 for n in value)):
        return "a list of positive whole numbers"
    if key in _NUMBER_LISTS and not all(isinstance(n, _NUMBER_LISTS[key]) for n in value):
        return "a list of whole numbers" if _NUMBER_LISTS[key] is int else "a list of numbers"
    if not isinstance(value, int | float):
        return ""
    needs = {
        "finite": math.isfinite(value),
        "above zero": value > 0 or key not in _POSITIVE,
        "zero or more": value >= 0 or key in _SIGNED,
        "below 1": value < 1 or key not in _BELOW_ONE,
        "at most 1": value <= 1 or key != "role.top_p",
        "above 1, or 0 for off": value > 1 or value == 0 or key != "loss.dual_clip",
    }
    return next((need for need, holds in needs.items() if not holds), "")
