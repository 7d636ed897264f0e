"""Defines a TPU's kernels: splash attention, a Pallas kernel for pages, and a ragged product."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxagents.models.kernels import Kernels, Partial, plain
from jaxagents.models.layer import KEPT
from jaxagents.models.softmax import Softmax

_SUBLANES = 8


def masked(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    lengths: jax.Array,
    interpret: bool = False,
) -> jax.Array:
    """Computes `Kernels.attend_masked`. Splash skips empty blocks, so it needs no `lengths`."""
    block = math.gcd(*mask.shape[1:], 512)
    sizes = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": block for name in sizes}

    def attend_window(arrays: tuple[jax.Array, ...]) -> jax.Array:
        mask, *heads_last = arrays
        kernel = splash.make_splash_mha_single_device(
            mask[None],
            block_sizes=splash.BlockSizes(**blocks),
            residual_checkpoint_name=KEPT,
            interpret=interpret,
        )
        # JAX 0.10 turns this flag into an array, and then cannot branch on it under jit.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        out: Any = kernel(*(jnp.swapaxes(x, 0, 1) for x in heads_last))
        return jnp.swapaxes(out, 0, 1)

    return jax.lax.map(attend_window, (mask, q * q.shape[-1] ** -0.5, k, v))


def paged(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    interpret: bool = False,
) -> Partial:
    """Computes `Kernels.attend_paged`, with one step of the grid for each of the batch."""
    rows = q.shape[2]
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -rows % _SUBLANES), (0, 0)))
    results = [
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct((*q.shape[:-1], 1), jnp.float32),
    ]

    def batch_item(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda index, *_: (index, 0, 0, 0))

    in_place = pl.BlockSpec(memory_space=pl.ANY)
    two_pages = pltpu.VMEM((2, *keys.shape[1:]), keys.dtype)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(len(q),),
        in_specs=[batch_item(q), in_place, in_place],
        out_specs=[batch_item(result) for result in results],
        scratch_shapes=[two_pages, two_pages, pltpu.SemaphoreType.DMA((2, 2))],
    )
    kernel = partial(_read_pages, table.shape[1])
    call = pl.pallas_call(kernel, out_shape=results, grid_spec=grid, interpret=interpret)
    out, log_total = call(table.ravel(), lengths, q, keys, values)
    return out[:, :, :rows], log_total[:, :, :rows]


def _read_pages(width: int, table: Any, lengths: Any, q: Any, *refs: Any) -> None:
    """Attends for one of the batch. Each page is fetched while the one before it is scored."""
    keys, values, out, log_total, key_buffer, value_buffer, semaphores = refs
    index = pl.program_id(0)
    queries = q[...]
    page = keys.shape[2]
    length = lengths[index]
    pages = pl.cdiv(length, page)

    def copies(n: Any) -> list[Any]:
        source = table[index * width + n]
        slot = jax.lax.rem(n, 2)
        return [
            pltpu.make_async_copy(pool.at[source], buffer.at[slot], semaphores.at[which, slot])
            for which, (pool, buffer) in enumerate([(keys, key_buffer), (values, value_buffer)])
        ]

    def fetch(n: Any) -> None:
        for copy in copies(n):
            copy.start()

    def read_page(n: jax.Array, softmax: Softmax) -> Softmax:
        pl.when(n + 1 < pages)(partial(fetch, n + 1))
        for copy in copies(n):
            copy.wait()
        places = n * page + jax.lax.broadcasted_iota(jnp.int32, (*queries.shape[:2], page), 2)
        slot = jax.lax.rem(n, 2)
        return softmax.add(queries, key_buffer[slot], value_buffer[slot], places < length)

    fetch(0)
    softmax = jax.lax.fori_loop(0, pages, read_page, Softmax.empty(queries))
    out[...], log_total[...] = softmax.result(out.dtype)


def grouped(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Computes a `GroupedProduct` with XLA's ragged product."""
    return jax.lax.ragged_dot(x, weights.mT, sizes)


# A prefill tile's scores against itself are no larger than its queries, so XLA's own code will do.
PALLAS = Kernels("pallas", masked, plain.causal, paged, page=128)
