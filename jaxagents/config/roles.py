"""A config's roles, and the names of the weights that they run on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import quote

from ml_collections import ConfigDict

from jaxagents.config.defaults import REQUEST_FIELDS

POLICY, FROZEN, ENDPOINT = "policy", "frozen", "endpoint"
START, CRITIC, TEACHER = "start", "critic", "teacher"
"""Weights that score, and never sample."""


@dataclass(frozen=True)
class Role:
    system: str = ""
    temperature: float = 1.0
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
        return self.weights not in (FROZEN, ENDPOINT)


def from_section(kind: Any, section: ConfigDict | dict) -> Any:
    """A dataclass filled from the keys of the same names."""
    return kind(**{field.name: section[field.name] for field in fields(kind)})


def roles_of(config: ConfigDict) -> tuple[Role, dict[str, Role]]:
    """The default role, and those with settings of their own."""
    common = config.role.to_dict()

    def role(name: str, own: dict) -> Role:
        values = {**common, **own}
        values["template_args"] = {**common["template_args"], **own.get("template_args", {})}
        if values["weights"] == "adapter":  # The name is also that of a checkpoint's folder.
            values["weights"] = f"adapter-{quote(name, safe='')}"
        return from_section(Role, values)

    return role("", {}), {name: role(name, own) for name, own in config.roles.to_dict().items()}


def all_roles(config: ConfigDict) -> list[Role]:
    default, named = roles_of(config)
    return [default, *named.values()]


def trained_weights(config: ConfigDict) -> list[str]:
    return sorted({role.weights for role in all_roles(config) if role.trained})


def samples_from_start(config: ConfigDict) -> bool:
    """Whether the sampler needs the starting weights: for a frozen role, or under adapters."""
    return bool(config.lora.rank) or any(role.weights == FROZEN for role in all_roles(config))
