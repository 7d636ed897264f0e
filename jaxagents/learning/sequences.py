"""A sequence-level rule, taken over all of a host's rows at once. No tree spans two hosts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents.learning.losses import Fixed, LossSettings, rule_losses
from jaxagents.learning.prepared import Prepared


def slopes(
    settings: LossSettings, batch: Sequence[Prepared], scores: Sequence[jax.Array]
) -> tuple[float, list[np.ndarray], list[np.ndarray]]:
    """The rule's loss at these scores, and for each pack its derivatives and its clipped rows."""
    targets = [row[0] for one in batch for trie in one.tries for row in trie.rows]
    size = 4 ** max(5, (len(targets).bit_length() + 1) // 2)  # There is always some padding.

    def joined(*of_packs: Any) -> np.ndarray:
        flat = np.concatenate(
            [one.flat(values) for one, values in zip(batch, of_packs, strict=True)]
        )
        return np.pad(flat, (0, size - len(flat)))

    def numbered(keys: list[Any]) -> np.ndarray:
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.array([*map(numbers.get, keys), *[size - 1] * (size - len(keys))], np.int32)

    def spread(flat: np.ndarray) -> list[np.ndarray]:
        start, packs = 0, []
        for one in batch:
            packs.append(own := np.zeros((real := one.is_real).shape, flat.dtype))
            own[real], start = flat[start : start + real.sum()], start + real.sum()
        return packs

    given = [
        (score, one.fixed._replace(slope=None), one.rows)
        for score, one in zip(scores, batch, strict=True)
    ]
    calls, episodes = numbered(targets), numbered([(t.tree_index, t.episode) for t in targets])
    (loss, clipped), slope = jax.device_get(
        _loss_and_slopes(settings, *jax.tree.map(joined, *given), calls, episodes)
    )
    return float(loss), spread(slope), spread(clipped)


@partial(jax.jit, static_argnums=0)
def _loss_and_slopes(
    settings: LossSettings, log_prob: Any, fixed: Fixed, rows: Any, *sequences: Any
) -> Any:
    def total(log_prob: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses, clipped = rule_losses(log_prob, fixed, rows, settings, *sequences)
        return losses.sum(), clipped

    return jax.value_and_grad(total, has_aux=True)(log_prob)
