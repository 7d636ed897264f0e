"""Tree attention through an accelerator's fused kernel: cuDNN on a GPU, Pallas splash on a TPU.

Both take the mask as a dense array, so they serve only packs in which that is small.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import KEPT, Attend
from jaxagents.model.sharding import splits_heads
from jaxagents.model.tree_attention import tree_attention

Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
"""One trie's queries, keys and values as [tokens, heads, size], and its [tokens, tokens] mask."""

MAX_TOKENS = 4096
_LANES = 128


def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    batch = (q[None], k[None], v[None])
    return jax.nn.dot_product_attention(*batch, mask=mask[None, None], implementation="cudnn")[0]


def splash(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, interpret: bool = False
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    block = math.gcd(len(mask), 512)
    sizes = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": block for name in sizes}
    kernel = pallas.make_splash_mha_single_device(
        mask[None],
        block_sizes=pallas.BlockSizes(**blocks),
        residual_checkpoint_name=KEPT,
        interpret=interpret,
    )
    # JAX 0.10 turns this flag into an array, and then cannot branch on it under jit.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
    out: Any = kernel(*(jnp.swapaxes(x, 0, 1) for x in (q * q.shape[-1] ** -0.5, k, v)))
    return jnp.swapaxes(out, 0, 1)


def serves(tokens: int) -> bool:
    return tokens <= MAX_TOKENS and tokens % _LANES == 0


def fused_attention(kernel: Kernel, ends: jax.Array, arch: Architecture, mesh: Mesh) -> Attend:
    """Like `tree_attention`, for one trie on each device that holds different data."""
    tries = ("data", "fsdp")
    heads = PartitionSpec(tries, "tensor" if splits_heads(arch, mesh) else None)

    def on_device(ends: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        index = jnp.arange(len(q))
        return kernel(q, k, v, (index <= index[:, None]) & (index[:, None] < ends))

    specs = (PartitionSpec(tries), heads, heads, heads)
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return partial(sharded, ends)


@cache
def choose_kernel(arch: Architecture, dtype: Any, mesh: Mesh) -> Kernel | None:
    """This hardware's kernel, if it runs and agrees with the blockwise path. None otherwise."""
    kernel = {"gpu": cudnn, "tpu": splash}.get(jax.default_backend())
    if kernel is None or dtype != jnp.bfloat16:
        return None
    if problem := disagreement(kernel, arch, mesh):
        warnings.warn(f"Using blockwise attention, as the fused kernel {problem}", stacklevel=2)
        return None
    return kernel


def disagreement(kernel: Kernel, arch: Architecture, mesh: Mesh) -> str:
    """Compares outputs and gradients on a small trie. Empty if they agree to bfloat16's grain."""
    tries = mesh.shape["data"] * mesh.shape["fsdp"]
    ends = np.tile(np.repeat([256, 170, 256], [70, 100, 86]).astype(np.int32), (tries, 1))
    rng = np.random.default_rng(0)
    d_out, *inputs = (
        jnp.asarray(rng.normal(size=(ends.size, heads, arch.head_size)), jnp.bfloat16)
        for heads in (arch.heads, arch.heads, arch.kv_heads, arch.kv_heads)
    )

    def results(attention: Callable[[jax.Array], Attend]) -> list[np.ndarray]:
        def both_ways(ends: jax.Array, d_out: jax.Array, *inputs: jax.Array) -> tuple:
            out, pull_back = jax.vjp(attention(ends), *inputs)
            return (out, *pull_back(d_out))

        return [np.asarray(x, np.float32) for x in jax.jit(both_ways)(ends, d_out, *inputs)]

    try:
        fused = results(partial(fused_attention, kernel, arch=arch, mesh=mesh))
    except Exception as error:  # Each driver and compiler has errors of its own.
        return f"failed: {error}"
    pairs = zip(fused, results(partial(tree_attention, block=_LANES)), strict=True)
    worst = np.max([np.linalg.norm(ours - true) / np.linalg.norm(true) for ours, true in pairs])
    return "" if worst < 0.02 else f"is off by {worst:.1%}."
