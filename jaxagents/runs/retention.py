"""Says which checkpoints a run keeps.

orbax's `CheckpointManager` decides what to delete when it saves. Whether a step is the best is
known only after the evaluation that follows its save, so a run prunes by itself.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any


def is_due(step: int, every: int) -> bool:
    """Returns whether something that happens `every` so many steps happens now. Zero is never."""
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
