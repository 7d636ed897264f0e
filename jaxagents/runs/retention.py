"""Which checkpoints a run keeps, and why a resume never keeps fewer by accident."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxagents.config.defaults import defaults
from jaxagents.config.overrides import flatten
from jaxagents.support.progress import say

_KEYS = ("checkpoint.every", "checkpoint.keep")


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def is_regular(step: int, config: Mapping[str, Any]) -> bool:
    """Returns whether this config saves a step for its own sake, and not only to evaluate it."""
    return is_due(step, config["checkpoint"]["every"]) or not is_due(step, config["eval"]["every"])


def latest_to_keep(
    steps: Sequence[int], config: Mapping[str, Any], once_regular: Collection[int]
) -> list[int]:
    """Returns the last `checkpoint.keep` of the regular steps, with the very last step among them.

    `once_regular` are steps that were saved under an earlier `checkpoint.every` or `eval.every`.
    """
    regular = [step for step in steps[:-1] if step in once_regular or is_regular(step, config)]
    return [*regular, *steps[-1:]][-config["checkpoint"]["keep"] :]


def set_by_recipe(written: Mapping[str, Any]) -> dict[str, int]:
    """Returns the retention that a recipe asks for. `written` has its values by dotted key."""
    usual = dict(flatten(defaults()))
    # A recipe that builds on a whole config has every key, whether its author set it or not.
    has_every_key = written.keys() >= usual.keys()
    asked = (key for key in _KEYS if key in written)
    return {
        key: int(written[key]) for key in asked if not has_every_key or written[key] != usual[key]
    }


def kept_on_resume(
    stored: Mapping[str, Any], recipe: Mapping[str, int], overrides: Collection[str]
) -> dict[str, int]:
    """Returns the stored retention, less what this command sets anew.

    A command sets a key by an override, or by a recipe whose value has been edited since the run
    last started.

    Args:
        stored: The content of the run's `config.json`.
        recipe: What `set_by_recipe` gives today.
        overrides: The keys that the command overrides.
    """
    values, kept = dict(flatten(stored["config"])), {}
    before = recipe if stored["recipe_retention"] is None else stored["recipe_retention"]
    for key in _KEYS:
        was_edited = key in recipe and recipe[key] != before.get(key)
        if key in overrides or was_edited:
            continue
        kept[key] = values[key]
        if values[key] != recipe.get(key, dict(flatten(defaults()))[key]):
            say(f"The run keeps {key}={values[key]}. To change it, pass --config.{key}.")
    return kept
