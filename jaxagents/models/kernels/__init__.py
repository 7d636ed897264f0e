"""Declares the kernels that an accelerator runs, each on one device's shard of its arrays.

`cudnn`, `pallas` and `plain` implement the attention kernels, and `hopper`, `pallas` and `plain`
the experts' grouped product. `trial` tests a kernel before a run relies on it.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax

Partial = tuple[jax.Array, jax.Array]
"""Attention over some of the keys: its output, and its scores' log-sum-exp as [..., 1]."""

GroupedProduct = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Multiplies each group of rows by its own matrix.

It takes rows [rows, in] sorted by group, weights [groups, out, in] and the groups' sizes [groups],
and returns [rows, out]. Rows past the last group are undefined.
"""


class Kernels(NamedTuple):
    """Holds the three attention kernels of one kind of device.

    Layouts call them through the `attend_` methods, which state each contract and check the shapes.
    The checks run while JAX traces, and add nothing to a compiled program.
    """

    name: str
    masked: Callable[..., jax.Array]
    causal: Callable[..., Partial]
    paged: Callable[..., Partial]
    page: int = 64
    """The page size, in tokens, that suits `paged`."""
    largest_head: int = 2**31
    """The largest head size that they take. Layers with larger heads take the portable path."""

    def attend_masked(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, lengths: jax.Array
    ) -> jax.Array:
        """Attends under any mask, and returns the shape of `q`. The update differentiates it.

        A row that sees no key, or one past the length, is undefined. So is the gradient of the
        keys and values past the length.

        Args:
            q: [batch, rows, heads, size].
            k: [batch, keys, kv_heads, size].
            v: The same shape as `k`.
            mask: [batch, rows, keys], true where a row sees a key.
            lengths: [batch], the number of keys past which the mask is empty.
        """
        batch, rows, heads, size = q.shape
        chex.assert_shape([k, v], (batch, mask.shape[-1], k.shape[2], size))
        chex.assert_is_divisible(heads, k.shape[2])
        chex.assert_shape([mask, lengths], [(batch, rows, None), (batch,)])
        return self.masked(q, k, v, mask, lengths)

    def attend_causal(self, q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
        """Attends from each row to itself and the rows before it, as in a tile of a prefill.

        `q` and the output are [batch, rows, heads, size]. `k` and `v` have `kv_heads` for `heads`.
        """
        batch, rows, heads, size = q.shape
        chex.assert_shape([k, v], (batch, rows, k.shape[2], size))
        chex.assert_is_divisible(heads, k.shape[2])
        return self.causal(q, k, v)

    def attend_paged(
        self, q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, lengths: jax.Array
    ) -> Partial:
        """Attends to pages of the KV pool, which it reads in place. The output is shaped as `q`.

        Args:
            q: [batch, kv_heads, rows, size], as `fold_heads` gives it.
            keys: [pages, kv_heads, page, size], the whole pool.
            values: The same shape as `keys`.
            table: [batch, width], the pages that each of the batch reads.
            lengths: [batch], how many tokens of those pages all its rows see. The result is
                undefined for a length of 0, or of more than the table holds.
        """
        batch, kv_heads, _, size = q.shape
        chex.assert_shape([keys, values], (len(keys), kv_heads, keys.shape[2], size))
        chex.assert_shape([table, lengths], [(batch, None), (batch,)])
        return self.paged(q, keys, values, table, lengths)
