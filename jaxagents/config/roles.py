"""A config's roles, and the names of the models and weights that they run on.

`model.name` has the empty key. Each other model has the key of the first role that names it, which
ends the names of its weights, as in `policy@planner`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import quote

from ml_collections import ConfigDict

from jaxagents.config.defaults import REQUEST_FIELDS
from jaxagents.types.errors import UserError

POLICY, FROZEN, EARLIER, ENDPOINT = "policy", "frozen", "earlier", "endpoint"
START, CRITIC, TEACHER = "start", "critic", "teacher"
"""Weights that score, and never sample."""


@dataclass(frozen=True)
class Role:
    system: str = ""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_tokens: int = 64
    max_prompt_tokens: int = 448
    weights: str = POLICY
    """The name of its weights in the sampler, or `ENDPOINT`."""
    chat: bool = True
    template_args: Mapping[str, Any] = field(default_factory=dict)
    ignore_eos: bool = False
    url: str = ""
    model: str = ""
    key_variable: str = ""
    request_fields: Sequence[str] = REQUEST_FIELDS

    @property
    def trained(self) -> bool:
        return kind_of(self.weights) not in (FROZEN, EARLIER, ENDPOINT)


def model_of(weights: str) -> str:
    return weights.partition("@")[2]


def kind_of(weights: str) -> str:
    return weights.partition("@")[0]


def on_model(kind: str, key: str) -> str:
    return f"{kind}@{key}" if key else kind


def own_models(config: Mapping[str, Any]) -> dict[str, str]:
    """By role, the model that it names. An endpoint's `model` is the server's business."""
    return {
        name: own["model"]
        for name, own in sorted(config["roles"].items())
        if own.get("model") and own.get("weights", config["role"]["weights"]) != ENDPOINT
    }


def _model_keys(config: ConfigDict) -> dict[str, str]:
    """By role."""
    keys = {os.path.abspath(config.model.name): ""}
    return {
        role: keys.setdefault(os.path.abspath(name), quote(role, safe=""))
        for role, name in own_models(config).items()
    }


def model_names(config: ConfigDict) -> dict[str, str]:
    """By key."""
    others = {key: config.roles[role].model for role, key in _model_keys(config).items() if key}
    return {"": config.model.name} | others


def from_section(kind: Any, section: ConfigDict | dict) -> Any:
    """A dataclass filled from the keys of the same names."""
    return kind(**{field.name: section[field.name] for field in fields(kind)})


def roles_of(config: ConfigDict) -> tuple[Role, dict[str, Role]]:
    """The default role, and those with settings of their own."""
    common, keys = config.role.to_dict(), _model_keys(config)

    def role(name: str, own: dict) -> Role:
        values = {**common, **own}
        values["template_args"] = {**common["template_args"], **own.get("template_args", {})}
        if values["weights"] == "adapter":  # The name is also that of a checkpoint's folder.
            values["weights"] = f"adapter-{quote(name, safe='')}"
        values["weights"] = on_model(values["weights"], keys.get(name, ""))
        return from_section(Role, values)

    return role("", {}), {name: role(name, own) for name, own in config.roles.to_dict().items()}


def all_roles(config: ConfigDict) -> list[Role]:
    default, named = roles_of(config)
    return [default, *named.values()]


def roles_on(config: ConfigDict, key: str) -> list[Role]:
    return [r for r in all_roles(config) if r.weights != ENDPOINT and model_of(r.weights) == key]


def trained_weights(config: ConfigDict, key: str | None = None) -> list[str]:
    """Of one model, or of all."""
    roles = all_roles(config) if key is None else roles_on(config, key)
    return sorted({role.weights for role in roles if role.trained})


def earlier_weights(config: ConfigDict, key: str | None = None) -> dict[str, str]:
    """By the name of each snapshot that a role runs on, that of the policy which it is taken of."""
    roles = all_roles(config) if key is None else roles_on(config, key)
    names = {role.weights for role in roles if kind_of(role.weights) == EARLIER}
    snapshots = {name: on_model(POLICY, model_of(name)) for name in sorted(names)}
    if set(snapshots.values()) - set(trained_weights(config)):
        raise UserError(
            "A role runs on `earlier` weights, but no role trains its model's `policy`."
        )
    return snapshots


def samples_from_start(config: ConfigDict, key: str) -> bool:
    """Whether the sampler needs the starting weights: for a frozen role, or under adapters."""
    return bool(config.lora.rank) or any(
        kind_of(r.weights) == FROZEN for r in roles_on(config, key)
    )


def learning_rates(config: ConfigDict) -> dict[str, float]:
    """The peak rate of each of the trained weights."""
    default, named = roles_of(config)
    rates = dict.fromkeys(trained_weights(config), config.optimizer.learning_rate)
    for name, role in named.items():
        if not (role.trained and (rate := config.roles[name].get("learning_rate"))):
            continue
        others = [repr(n) for n, one in named.items() if one.weights == role.weights and n != name]
        if others := others + ["every role that names no others"] * (
            default.weights == role.weights
        ):
            raise UserError(
                f"roles.{name}.learning_rate is set, but that role shares its weights with "
                f"{' and '.join(others)}. Give it an adapter or a model of its own, or set "
                "optimizer.learning_rate."
            )
        rates[role.weights] = rate
    return rates
