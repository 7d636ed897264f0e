"""Runs a fused kernel beside the plain one, on one device, before a run relies on it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.kernels import GroupedProduct, Kernels, plain
from jaxagents.models.kernels.plain import PLAIN

_TOLERANCE = 0.02  # A few times bfloat16's grain.


class Heads(NamedTuple):
    """What one device holds of a layer's attention."""

    queries: int
    keys: int
    size: int


def update_fault(kernels: Kernels, heads: Heads) -> str:
    """Compares outputs and gradients. Empty if they agree."""
    rng, lengths = np.random.default_rng(0), np.array([256, 300], np.int32)
    mask = (rng.random((2, 256, 512)) < 0.5) & (np.arange(512) < lengths[:, None, None])
    d_out, q = _normal(rng, (2, 2, 256, heads.queries, heads.size))
    k, v = _normal(rng, (2, 2, 512, heads.keys, heads.size))

    def both_ways(kernels: Kernels, mask: Any, lengths: Any, d_out: Any, *inputs: Any) -> Any:
        out, pull_back = jax.vjp(lambda q, k, v: kernels.masked(q, k, v, mask, lengths), *inputs)
        d_q, *d_kv = pull_back(d_out)
        # A kernel need not write past the lengths, as the caller drops those gradients.
        used = (jnp.arange(512) < lengths[:, None])[..., None, None]
        return out, d_q, [jnp.where(used, x, 0) for x in d_kv]

    return _fault(both_ways, kernels, PLAIN, mask, lengths, d_out, q, k, v)


def sampler_fault(kernels: Kernels, heads: Heads, rows: tuple[int, ...]) -> str:
    """A kernel may have code of its own for each count of `rows` that read a table together."""
    rng, page = np.random.default_rng(0), kernels.page
    table = np.array([[5, 2, 6, 0], [5, 2, 1, 3], [4, 0, 0, 0]], np.int32)
    lengths = np.array([2 * page + 3, 4 * page, 1], np.int32)
    pool = list(_normal(rng, (2, 7, heads.keys, page, heads.size)))
    sharing = heads.queries // heads.keys
    folded = [_normal(rng, (3, heads.keys, count * sharing, heads.size)) for count in rows]
    tile = [_normal(rng, (2, max(rows), n, heads.size)) for n in (*heads[:2], heads.keys)]

    def forward(kernels: Kernels, folded: Any, tile: Any, *reads: Any) -> Any:
        parts = [kernels.causal(*tile), *(kernels.paged(q, *reads) for q in folded)]
        return [(out, jnp.exp(log_total)) for out, log_total in parts]

    return _fault(forward, kernels, PLAIN, folded, tile, *pool, table, lengths)


def grouped_fault(product: GroupedProduct, outputs: int, inputs: int) -> str:
    """With few rows and with many, in groups that are uneven, and one empty."""
    rng = np.random.default_rng(0)
    sizes = [np.array(some, np.int32) for some in ([5, 0, 1, 58], [700, 0, 3, 321])]
    cases = [
        (*(_normal(rng, shape) for shape in ((n.sum(), i), (4, o, i), (n.sum(), o))), n)
        for n in sizes
        for o, i in ((outputs, inputs), (inputs, outputs))
    ]

    def both_ways(product: GroupedProduct, x: Any, weights: Any, d_out: Any, sizes: Any) -> Any:
        out, pull_back = jax.vjp(lambda x, weights: product(x, weights, sizes), x, weights)
        return out, pull_back(d_out)

    return _fault(lambda f, cases: [both_ways(f, *c) for c in cases], product, plain.grouped, cases)


def _normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(size=shape).astype(jnp.bfloat16)


def _fault(function: Callable[..., Any], fused: Any, plain: Any, *inputs: Any) -> str:
    try:
        worst = float(jax.jit(partial(_worst_error, function, fused, plain))(*inputs))
    except Exception as error:  # Each driver and compiler has errors of its own.
        return f"failed: {error}"
    return "" if worst < _TOLERANCE else f"is off by {worst:.1%}."


def _worst_error(function: Callable[..., Any], fused: Any, plain: Any, *inputs: Any) -> jax.Array:
    def error(fused: jax.Array, plain: jax.Array) -> jax.Array:
        fused, plain = fused.astype(jnp.float32), plain.astype(jnp.float32)
        return jnp.linalg.norm(fused - plain) / jnp.linalg.norm(plain)

    errors = jax.tree.map(error, function(fused, *inputs), function(plain, *inputs))
    return jnp.stack(jax.tree.leaves(errors)).max()
