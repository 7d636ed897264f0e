"""The kernels that the accelerator's path calls, each on one device's share."""

from collections.abc import Callable
from typing import NamedTuple

import jax

Partial = tuple[jax.Array, jax.Array]
"""Attention over some of the keys, and the log of their total weight, whose last dimension is 1."""

GroupedProduct = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Rows [rows, in] sorted by group, weights [groups, out, in] and group sizes, to [rows, out].

Rows past the last group are undefined.
"""


class Kernels(NamedTuple):
    """The three attention kernels of one kind of device."""

    name: str

    masked: Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
    """For the update, and so differentiable.

    It takes queries [batch, rows, heads, size], keys and values [batch, keys, kv_heads, size], a
    mask [batch, rows, keys], and for each of the batch a length past which the mask is empty.
    A row that sees no key, or one past the length, is undefined. So is the gradient of the keys and
    values past the length.
    """

    causal: Callable[[jax.Array, jax.Array, jax.Array], Partial]
    """It takes queries [batch, rows, heads, size], and the same rows' keys and values."""

    paged: Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], Partial]
    """Reads the pool in place.

    It takes queries [batch, kv_heads, rows, size], keys and values [pages, kv_heads, page, size], a
    table of pages [batch, width], and lengths [batch]. Every row sees that many of the tokens in
    its table's pages. It is undefined for a length of 0, or of more than the table holds.
    """

    page: int = 64
    """The tokens of a page that suit `paged`."""
