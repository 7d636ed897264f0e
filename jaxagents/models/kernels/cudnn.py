"""Calls cuDNN's attention kernels, which a GPU has from Ampere on."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

# JAX's public function has no pages, and rounds the log-sum-exp to the queries' type. Before
# JAX 0.11.1 it also computes a gradient for the mask, in gigabytes of workspace.
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxagents.models.kernels import Kernels, Partial

# JAX 0.12 added two required arguments, for a function of the scores.
_NO_SCORE_MOD: dict[str, Any] = {}
if "score_mod" in inspect.signature(cudnn._dot_product_attention).parameters:
    _NO_SCORE_MOD = {"score_mod": None, "score_mod_args": ()}


def masked(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Computes `Kernels.attend_masked`, with the mask as a bias that gets no gradient."""
    bias = cudnn.combine_bias_and_mask(None, mask[:, None], q.dtype)
    return _attend(q, k, v, lengths, cudnn.AttentionLayout.BTNH, bias=bias)


def causal(q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
    """Computes `Kernels.attend_causal`."""
    out, log_total = cudnn.dot_product_attention(
        q, k, v, scale=q.shape[-1] ** -0.5, mask_type=cudnn.MaskType.CAUSAL, return_residual=True
    )
    return out, log_total.mT[..., None]


def paged(
    q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, lengths: jax.Array
) -> Partial:
    """Computes `Kernels.attend_paged`.

    `cudnn.paged_attention` checks that the pool has exactly as many pages as the table has
    entries. cuDNN asks for no such thing, and shared pages cannot meet it.
    """
    layout = cudnn.AttentionLayout.BNTH
    out, log_total = _attend(q, keys, values, lengths, layout, table=table[:, None, :, None])
    return out, log_total[..., None]


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    layout: cudnn.AttentionLayout,
    bias: jax.Array | None = None,
    table: jax.Array | None = None,
) -> Any:
    """Calls cuDNN on the first `lengths` keys. With a `table`, it also returns the log-sum-exp."""
    unused = jnp.zeros(0, q.dtype)
    rows = q.shape[layout.name.index("T")]
    return cudnn._dot_product_attention(
        q,
        k,
        v,
        bias=unused if bias is None else bias,
        q_seqlen=jnp.full_like(lengths, rows),
        kv_seqlen=lengths,
        q_offsets=unused,
        kv_offsets=unused,
        page_table_k=unused if table is None else table,
        page_table_v=unused if table is None else table,
        scale=q.shape[-1] ** -0.5,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(bias is not None, False),  # Whether there is a bias, and a gradient of it.
        mask_type=cudnn.MaskType.PADDING,
        layout=layout.value,
        sliding_window_length=None,
        cudnn_version=cudnn.check_cudnn_version(),
        return_residual=table is not None,
        **_NO_SCORE_MOD,
    )


CUDNN = Kernels("cudnn", masked, causal, paged, largest_head=256)
