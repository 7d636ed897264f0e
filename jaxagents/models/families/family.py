"""Defines what a family declares, and the means by which it changes some of its layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxagents.models.architecture import Architecture
from jaxagents.types.errors import UserError

Config = Mapping[str, Any]
SLIDING, FULL = "sliding_attention", "full_attention"


class Family(NamedTuple):
    """Says how to read the `config.json` of one `model_type`."""

    model_type: str
    model_class: str
    """Its class in transformers, without `ForCausalLM`."""
    read: Callable[[Config], Architecture]
    defaults: Config
    """What transformers takes where a config is silent. Gemma's leave out most keys."""
    with_vision: str = ""
    """The `model_type` of a checkpoint that holds this text model beside a vision tower."""
    reads: tuple[str, ...] = ()
    """The keys that it understands, of those that other families refuse."""


def changed(arch: Architecture, where: Callable[[int], bool], **changes: Any) -> Architecture:
    """Changes fields of `LayerKind` in the layers whose index passes `where`."""
    kinds = (kind._replace(**changes) if where(n) else kind for n, kind in enumerate(arch.kinds))
    return replace(arch, kinds=tuple(kinds))


def of_type(config: Config, name: str, default: Callable[[int], bool]) -> Callable[[int], bool]:
    """Returns a test of whether a layer has the type `name`, by `layer_types` or else `default`."""
    if not (types := config.get("layer_types")):
        return default
    if others := set(types) - {name, FULL}:
        raise UserError(f"The layer type {min(others)!r} is not supported in this family.")
    return lambda layer: types[layer] == name


def sliding(arch: Architecture, config: Config, default: Callable[[int], bool]) -> Architecture:
    """Gives the window to the sliding layers, which `layer_types` names, or else `default`."""
    window = config.get("use_sliding_window") and config.get("sliding_window")
    return changed(arch, of_type(config, SLIDING, default), window=window or 0)
