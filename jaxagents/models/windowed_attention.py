"""Computes tree attention around a kernel, which is a fused one or plain JAX.

In a trie laid out depth first, a block of tokens sees only itself and the ancestors of its first
token. So each block gets a window of keys: its own, then those ancestors', nearest first. The
windows are one batch for the kernel, which takes them a group at a time to bound its memory. Their
masks grow with the pack times the longest call, and all shapes and trip counts are static.

Such a window is not a layer's sliding window, which is called `sliding` here.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from jaxagents.models.buckets import ceil_div, fitting, length_buckets, round_up
from jaxagents.models.decoder import REMAT_POLICIES
from jaxagents.models.kernels import Kernels, plain
from jaxagents.models.layer import KEPT, Attend
from jaxagents.models.sharding import ROWS, per_device, with_context
from jaxagents.models.softmax import with_sinks

_LANES = 128
BLOCK = 1024
"""A smaller block wastes fewer products on hidden pairs, and copies its ancestors more often."""
_MASK_SIZE = 2**28
"""The most elements in the mask of one group of blocks."""
_PORTABLE_BLOCK = 256
_PORTABLE_SCORES = 2**26
"""Plain JAX holds every head's scores for a group, in float32 and several times over."""

# The backward pass gathers the windows again, as they are several times the pack.
_keeping_only_results = partial(jax.checkpoint, policy=REMAT_POLICIES["light"], prevent_cse=False)


class _Windows(NamedTuple):
    """Lists the keys that each block of tokens may see."""

    keys: jax.Array  # [blocks, window]: indices of tokens; padding is past the last token
    ends: jax.Array  # [blocks, window]: the end of each key's subtree
    depths: jax.Array  # [blocks, window]: each key's depth in the trie
    lengths: jax.Array  # [blocks]: how many keys are not padding


@dataclass(frozen=True)
class WindowedAttention:
    """Computes the update's attention on an accelerator. It is a `TreeAttention`."""

    kernels: Kernels
    mesh: Mesh
    heads_axis: str | None
    """The mesh axis that splits the heads."""
    depth: int
    """The tokens of the longest call."""
    block: int = BLOCK
    mask_size: int = _MASK_SIZE
    is_portable: bool = False
    """Whether the kernel is plain JAX, which scores a whole window whatever its length."""
    for_large_heads: "WindowedAttention | None" = None
    """The portable attention of the layers whose heads are too large for the kernel."""

    @classmethod
    def portable(
        cls, mesh: Mesh, heads_axis: str | None, depth: int, heads: int
    ) -> "WindowedAttention":
        """Returns one that needs no fused kernel, for a device that holds so many query `heads`."""
        mask_size = _PORTABLE_SCORES // heads
        return cls(
            plain.PLAIN, mesh, heads_axis, depth, _PORTABLE_BLOCK, mask_size, is_portable=True
        )

    def depth_bucket(self, depth: int) -> int | None:
        """Returns the bucket that holds `depth`, or None with a fused kernel.

        A fused kernel stops at each window's length, so only plain JAX gains from buckets.
        """
        has_plain = self.is_portable or self.for_large_heads
        return fitting(depth, length_buckets(self.depth)) if has_plain else None

    def shape(self, tokens: int) -> tuple[int, int, int]:
        """Returns, for a pack of `tokens`, the blocks in a group and the block and window sizes."""
        block = min(self.block, round_up(tokens, _LANES))
        blocks = ceil_div(tokens, block)
        window = block + round_up(min(self.depth, (blocks - 1) * block), min(block, 512))
        fit = max(self.mask_size // (block * window), 1)
        return max(n for n in range(1, min(fit, blocks) + 1) if blocks % n == 0), block, window

    def __call__(self, ends: jax.Array, positions: jax.Array, depth: int | None = None) -> Attend:
        """Returns the layers' attention for `ends` and `positions`, each [tries, tokens]."""
        attend = replace(self, depth=depth or self.depth)._for_pack(ends, positions)
        if not self.for_large_heads:
            return attend
        portable = self.for_large_heads(ends, positions, depth)

        def by_size(
            q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None, sinks: Any = None
        ) -> jax.Array:
            fits = q.shape[-1] <= self.kernels.largest_head
            return (attend if fits else portable)(q, k, v, window, sinks)

        return by_size

    def _for_pack(self, ends: jax.Array, positions: jax.Array) -> Attend:
        axes = with_context(self.heads_axis)
        rows, heads = PartitionSpec(ROWS), PartitionSpec(ROWS, axes)
        windows = per_device(self._windows, self.mesh, rows, rows)(ends, positions)
        specs = (rows, heads, heads, heads, PartitionSpec(), PartitionSpec(axes))
        # Outside a checkpoint, JAX would lift every group's mask out of the loop over layers.
        attend = _keeping_only_results(per_device(self._attend, self.mesh, specs, heads))
        return lambda q, k, v, window=None, sinks=None: attend(windows, q, k, v, window, sinks)

    def _windows(self, ends: jax.Array, positions: jax.Array) -> _Windows:
        """Returns the windows of one device's tries, which it treats as one row of tokens."""
        tries, length = ends.shape
        _, block, window = self.shape(ends.size)
        tokens = round_up(ends.size, block)
        index = jnp.arange(tokens)
        ends = ends + length * jnp.arange(tries)[:, None]
        ends, positions = (jnp.pad(x.ravel(), (0, tokens - x.size)) for x in (ends, positions))
        ends = jnp.maximum(ends, index + 1)  # Padding sees itself.
        blocks = index.reshape(-1, block)
        firsts = blocks[:, :1]
        lengths = block + positions[firsts]
        places = jnp.where((index < firsts) & (firsts < ends), lengths - 1 - positions, window)
        keys = jnp.pad(blocks, ((0, 0), (0, window - block)), constant_values=tokens)
        keys = jax.vmap(lambda row, to: row.at[to].set(index, mode="drop"))(keys, places)
        ends, depths = (x.at[keys].get(mode="clip") for x in (ends, positions))
        return _Windows(keys, ends, depths, lengths[:, 0])

    def _attend(
        self, windows: _Windows, q: jax.Array, k: jax.Array, v: jax.Array, sliding: Any, sinks: Any
    ) -> jax.Array:
        tokens = len(q)
        group_size, block, _ = self.shape(tokens)

        @_keeping_only_results
        def attend_group(kv: list[jax.Array], blocks: tuple[jax.Array, _Windows]) -> jax.Array:
            queries, (keys, ends, depths, lengths) = blocks
            rows = keys[:, :block, None]
            mask = (keys[:, None] <= rows) & (rows < ends[:, None])
            if sliding is not None:
                mask &= depths[:, :block, None] - depths[:, None] < sliding
                shallowest = depths[:, :block].min(1) - sliding + 1
                lengths -= jnp.clip(shallowest, 0, lengths - block)
                # The gradient of keys past a length is undefined, and must reach no token.
                keys = jnp.where(jnp.arange(keys.shape[1]) < lengths[:, None], keys, tokens)
            k, v = (x.at[keys].get(mode="fill", fill_value=0).astype(queries.dtype) for x in kv)
            if sinks is not None:  # They need the log-sum-exp's gradient, which no kernel has.
                return with_sinks(*plain.attend(queries, k, v, mask), sinks)
            return self.kernels.attend_masked(queries, k, v, mask, lengths)

        # A shared key's gradient is a sum over many windows, which bfloat16 would round.
        wide = [k.astype(jnp.float32), v.astype(jnp.float32)]
        q = jnp.pad(q, ((0, -tokens % block), (0, 0), (0, 0)))
        blocks = (q.reshape(-1, block, *q.shape[1:]), windows)
        groups = jax.tree.map(lambda x: x.reshape(-1, group_size, *x.shape[1:]), blocks)
        out = jax.lax.map(partial(attend_group, wide), groups).reshape(q.shape)[:tokens]
        # A fused kernel marks its own results to be kept.
        return checkpoint_name(out, KEPT) if self.is_portable else out
