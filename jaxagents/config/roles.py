"""A config's roles, and the models and weights that they run on.

A run's models are told apart by a key. `model.name` has the key `MAIN_MODEL`, and each other model
has the name of the first role that runs on it.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any
from urllib.parse import quote

from ml_collections import ConfigDict

from jaxagents.config.schema import default_of
from jaxagents.types.errors import UserError

MAIN_MODEL = ""


class WeightsName(str):
    """Names one set of weights: its kind, and after an `@` the key of its model.

    `policy` is the main model's trained weights, and `frozen@planner` is step 0 of the planner's
    own model. It is a string, because engines, checkpoints and the command line spell it so.
    """

    @classmethod
    def of(cls, kind: str, model: str = MAIN_MODEL) -> "WeightsName":
        """Returns the name of one kind of weights of one model."""
        return cls(kind if model == MAIN_MODEL else f"{kind}@{model}")

    @property
    def kind(self) -> str:
        """Returns `policy`, `frozen` or the like, or `adapter-ROLE` for a role's own adapter."""
        return self.partition("@")[0]

    @property
    def model(self) -> str:
        """Returns the key of the model that these weights belong to."""
        return self.partition("@")[2]


POLICY, FROZEN, EARLIER, ENDPOINT = map(WeightsName, ("policy", "frozen", "earlier", "endpoint"))
START, CRITIC, TEACHER = map(WeightsName, ("start", "critic", "teacher"))
"""These weights score tokens, and never sample."""


def _default(name: str) -> Any:
    return field(default_factory=partial(default_of, f"role.{name}"))


@dataclass(frozen=True)
class Role:
    """Holds one role's settings. Each field is the config key `role.FIELD`."""

    system: str = _default("system")
    temperature: float = _default("temperature")
    top_p: float = _default("top_p")
    top_k: int = _default("top_k")
    max_tokens: int = _default("max_tokens")
    max_prompt_tokens: int = _default("max_prompt_tokens")
    weights: WeightsName = POLICY
    chat: bool = _default("chat")
    template_args: Mapping[str, Any] = _default("template_args")
    ignore_eos: bool = _default("ignore_eos")
    url: str = _default("url")
    model: str = _default("model")
    key_variable: str = _default("key_variable")
    request_fields: Sequence[str] = _default("request_fields")

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", WeightsName(self.weights))

    @property
    def trained(self) -> bool:
        """Says whether training changes the weights that the role runs on."""
        return self.weights.kind not in (FROZEN, EARLIER, ENDPOINT)


def own_models(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the model of each role that names one. An endpoint's is the server's business."""
    return {
        name: role["model"]
        for name, role in sorted(config["roles"].items())
        if role.get("model") and role.get("weights", config["role"]["weights"]) != ENDPOINT
    }


def _model_keys(config: ConfigDict) -> dict[str, str]:
    """Returns the key of the model that each role names."""
    keys = {os.path.abspath(config.model.name): MAIN_MODEL}
    return {
        role: keys.setdefault(os.path.abspath(name), quote(role, safe=""))
        for role, name in own_models(config).items()
    }


def model_names(config: ConfigDict) -> dict[str, str]:
    """Returns the hub name or folder of each model that the run loads, by the model's key."""
    others = {key: config.roles[role].model for role, key in _model_keys(config).items() if key}
    return {MAIN_MODEL: config.model.name} | others


def from_section(kind: Any, section: ConfigDict | dict) -> Any:
    """Returns a dataclass of this `kind`, filled from the section's keys of the same names."""
    return kind(**{field.name: section[field.name] for field in fields(kind)})


def roles_of(config: ConfigDict) -> tuple[Role, dict[str, Role]]:
    """Returns the default role, and by name those that have settings of their own."""
    common, keys = config.role.to_dict(), _model_keys(config)

    def role(name: str, settings: dict) -> Role:
        values = common | settings
        values["template_args"] = common["template_args"] | settings.get("template_args", {})
        kind = values["weights"]
        if kind == "adapter":  # The name is also that of a checkpoint's folder.
            kind = f"adapter-{quote(name, safe='')}"
        values["weights"] = WeightsName.of(kind, keys.get(name, MAIN_MODEL))
        return from_section(Role, values)

    named = config.roles.to_dict().items()
    return role("", {}), {name: role(name, settings) for name, settings in named}


def all_roles(config: ConfigDict) -> list[Role]:
    """Returns the default role, and then the named ones."""
    default, named = roles_of(config)
    return [default, *named.values()]


def roles_on(config: ConfigDict, key: str) -> list[Role]:
    """Returns the roles that run on the model with this key."""
    local = (role for role in all_roles(config) if role.weights != ENDPOINT)
    return [role for role in local if role.weights.model == key]


def trained_weights(config: ConfigDict, key: str | None = None) -> list[WeightsName]:
    """Returns the names of the weights that are trained, of one model or of all."""
    roles = all_roles(config) if key is None else roles_on(config, key)
    return sorted({role.weights for role in roles if role.trained})


def snapshot_sources(config: ConfigDict, key: str | None = None) -> dict[WeightsName, WeightsName]:
    """Returns, for each opponent snapshot that a role runs on, the policy that it is taken of."""
    roles = all_roles(config) if key is None else roles_on(config, key)
    names = {role.weights for role in roles if role.weights.kind == EARLIER}
    sources = {name: WeightsName.of(POLICY, name.model) for name in sorted(names)}
    if set(sources.values()) - set(trained_weights(config)):
        raise UserError(
            "A role runs on `earlier` weights, but no role trains its model's `policy`."
        )
    return sources


def samples_from_start(config: ConfigDict, key: str) -> bool:
    """Returns whether the sampler needs a model's step 0: for a frozen role, or under adapters."""
    has_frozen_role = any(role.weights.kind == FROZEN for role in roles_on(config, key))
    return bool(config.lora.rank) or has_frozen_role


def learning_rates(config: ConfigDict) -> dict[WeightsName, float]:
    """Returns the peak rate of each set of weights that is trained."""
    default, named = roles_of(config)
    rates = dict.fromkeys(trained_weights(config), config.optimizer.learning_rate)
    for name, role in named.items():
        if not (role.trained and (rate := config.roles[name].get("learning_rate"))):
            continue
        sharing = [repr(other) for other in named if named[other].weights == role.weights]
        sharing.remove(repr(name))
        if default.weights == role.weights:
            sharing.append("every role that names no others")
        if sharing:
            raise UserError(
                f"roles.{name}.learning_rate is set, but that role shares its weights with "
                f"{' and '.join(sharing)}. Give it an adapter or a model of its own, or set "
                "optimizer.learning_rate."
            )
        rates[role.weights] = rate
    return rates
