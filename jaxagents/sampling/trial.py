"""Tries the sampler's attention on one device before a run relies on it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.kernels.trial import Heads, by_definition, fault_of, normal, row_error
from jaxagents.models.sharding import one_device_mesh, replicated
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, PoolInPages, Span, Tokens, in_sight, slots_in
from jaxagents.sampling.prefix_cache import SCRATCH, PrefixCache, pages_needed
from jaxagents.types.engine import Request

_DECODE_ROWS = 16


def sampler_fault(
    attention: PoolInPages, heads: Heads, windows: Sequence[int] = (0,), dtype: Any = jnp.bfloat16
) -> str:
    """Compares a prefill and a step of decoding with attention by definition.

    Calls go through the real prefix cache and the attention's own plans, on a pool of random keys
    and values. They have shared prefixes, lengths from one token to the longest, and padding
    beside them. Each of the sliding `windows` is tried, where 0 stands for none.

    Returns:
        What went wrong, or an empty string.
    """
    page, tile = attention.page, attention.tile
    pages = 1 + 3 * pages_needed(attention.max_length, page) + _DECODE_ROWS
    calls = _forked_calls(PrefixCache(pages, page), attention.max_length)
    deep, shallow = calls[0], calls[-2]
    tiles = [
        *attention.cut([Span(deep, deep.position // 2 // page * page, deep.position)])[-2:],
        *attention.cut([Span(shallow, 0, shallow.position)])[:1],
    ]
    prefill = [(call.held.prefix, start, stop) for ((call, start, stop),) in tiles]
    decoding = [(call.held.pages, call.position, call.position + 1) for call in calls]
    plans = [
        (prefill, tile, len(tiles) + 1, attention.plan_prefill(tiles, len(tiles) + 1)),
        (decoding, 1, _DECODE_ROWS, attention.plan_decoding(calls, _DECODE_ROWS, 1)),
    ]

    def error(tokens: Tokens, paths: jax.Array, is_real: jax.Array, window: int) -> jax.Array:
        """Returns the worst error. `paths` [reads, max_length] has each read's slots."""
        pool_shape = (pages, heads.keys, page, heads.size)
        q, k, v, *before = normal(dtype, *heads.qkv_shapes(len(is_real)), pool_shape, pool_shape)
        (out, _), _ = attention.attend(q, k, v, LayerPool(*before), tokens, window)
        keys, values = (
            jax.lax.collapse(pool.swapaxes(1, 2), 0, 2).at[tokens.slots].set(written)
            for pool, written in zip(before, (k, v), strict=True)
        )

        def one_read(read: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
            queries, positions, slots = read
            behind = positions[:, None] - jnp.arange(len(slots))
            return by_definition(queries, keys[slots], values[slots], in_sight(behind, window))

        by_read = (x.reshape(len(paths), -1, *x.shape[1:]) for x in (q, tokens.positions))
        exact = jax.lax.map(one_read, (*by_read, paths)).reshape(q.shape)
        # Padding may be anything finite: it is written to the pool, where a zero weight meets it.
        return row_error(jnp.where(is_real[:, None, None], out, exact), exact, finite=out)

    program = jax.jit(error, static_argnums=3)
    device = replicated(one_device_mesh())
    cases = [jax.device_put(_laid_out(attention, *plan), device) for plan in plans]
    return fault_of(lambda: [program(*case, window) for case in cases for window in windows])


def _forked_calls(cache: PrefixCache, max_length: int) -> list[LiveCall]:
    """Returns ten equal calls, too many for one group, two branches of them and two short ones."""
    stem = tuple(range(max_length - 1))
    prompts = [stem] * 10
    prompts += [(*stem[: len(stem) * eighths // 8], -1) for eighths in (5, 1)]
    prompts += [(-2, *stem[: min(len(stem) - 1, 70)]), (-3,)]
    held = [cache.acquire("", prompt[:-1], 1) for prompt in prompts]
    return [LiveCall(Request(p, 1), pages) for p, pages in zip(prompts, held, strict=True) if pages]


def _laid_out(
    attention: PoolInPages,
    spans: Sequence[tuple[np.ndarray, int, int]],
    rows: int,
    count: int,
    reads: Any,
) -> tuple[Tokens, np.ndarray, np.ndarray]:
    """Pads spans, each some pages and positions in them, to `count` reads of `rows` tokens."""
    positions = np.zeros((count, rows), np.int32)
    slots = np.full((count, rows), SCRATCH, np.int32)
    paths = np.full((count, attention.max_length), SCRATCH, np.int32)
    for index, (pages, start, stop) in enumerate(spans):
        paths[index, :stop] = slots_in(pages, 0, stop, attention.page)
        positions[index, : stop - start] = np.arange(start, stop)
        slots[index, : stop - start] = paths[index, start:stop]
    return Tokens(positions.ravel(), slots.ravel(), reads), paths, slots.ravel() != SCRATCH
