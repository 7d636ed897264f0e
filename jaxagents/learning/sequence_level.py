"""Takes a sequence-level loss, in which a token's loss depends on others of its call or episode.

The gradient is summed a chunk of rows at a time, which such a loss does not allow. So the loss is
first taken over all of a host's rows at once, and its derivative by each row's log-prob then
becomes that row's weight. No tree spans two hosts.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents.learning.losses import LossSettings, StopGradient, rule_losses
from jaxagents.learning.packing import Rows
from jaxagents.learning.prepared import PreparedPack


def loss_and_derivatives(
    settings: LossSettings, packs: Sequence[PreparedPack], log_probs: Sequence[jax.Array]
) -> tuple[float, list[np.ndarray], list[np.ndarray]]:
    """Returns the loss, and for each pack its dL/dlogp and clipped rows, each [tries, rows]."""
    targets = [row.target for pack in packs for trie in pack.tries for row in trie.rows]
    # Few sizes mean few compilations. There is always some padding.
    size = 4 ** max(5, (len(targets).bit_length() + 1) // 2)

    def joined(*arrays: Any) -> np.ndarray:
        real = [pack.real_rows(array) for pack, array in zip(packs, arrays, strict=True)]
        return np.pad(np.concatenate(real), (0, size - len(targets)))

    def numbered(keys: Sequence[Hashable]) -> np.ndarray:
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.array([*map(numbers.get, keys), *[size - 1] * (size - len(keys))], np.int32)

    def by_pack(flat: np.ndarray) -> list[np.ndarray]:
        arrays = []
        for is_real in (pack.is_real for pack in packs):
            arrays.append(np.zeros(is_real.shape, flat.dtype))
            arrays[-1][is_real], flat = np.split(flat, [is_real.sum()])
        return arrays

    of_packs = [
        (log_prob, pack.inputs._replace(d_log_prob=None), pack.rows)
        for log_prob, pack in zip(log_probs, packs, strict=True)
    ]
    calls = numbered(targets)
    episodes = numbered([(target.tree_index, target.episode) for target in targets])
    result = _differentiated(settings, *jax.tree.map(joined, *of_packs), calls, episodes)
    (loss, clipped), derivatives = jax.device_get(result)
    return float(loss), by_pack(derivatives), by_pack(clipped)


@partial(jax.jit, static_argnums=0)
def _differentiated(
    settings: LossSettings, log_prob: Any, inputs: StopGradient, rows: Rows, *sequences: Any
) -> Any:
    def total(log_prob: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses, clipped = rule_losses(log_prob, inputs, rows, settings, *sequences)
        return losses.sum(), clipped

    return jax.value_and_grad(total, has_aux=True)(log_prob)
