"""The kernels on a GPU: cuDNN's fused attention."""

import jax
import jax.numpy as jnp

# JAX's public function has no pages, and rounds the log-sum-exp to the queries' type.
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxagents.models.kernels import Kernels, Partial


def masked(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, lengths: jax.Array
) -> jax.Array:
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask[:, None], key_value_seq_lengths=lengths, implementation="cudnn"
    )


def causal(q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
    out, log_total = cudnn.dot_product_attention(
        q, k, v, scale=q.shape[-1] ** -0.5, mask_type=cudnn.MaskType.CAUSAL, return_residual=True
    )
    return out, log_total.mT[..., None]


def paged(
    q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, lengths: jax.Array
) -> Partial:
    # This is `cudnn.paged_attention` without its check that the pool has exactly as many pages as
    # the table has entries. cuDNN asks for no such thing, and shared pages cannot meet it.
    unused, table = jnp.zeros(0, q.dtype), table[:, None, :, None]
    out, log_total = cudnn._dot_product_attention(
        q,
        keys,
        values,
        bias=unused,
        q_seqlen=jnp.full_like(lengths, q.shape[2]),
        kv_seqlen=lengths,
        q_offsets=unused,
        kv_offsets=unused,
        page_table_k=table,
        page_table_v=table,
        scale=q.shape[-1] ** -0.5,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(False, False),
        mask_type=cudnn.MaskType.PADDING,
        layout=cudnn.AttentionLayout.BNTH.value,
        sliding_window_length=None,
        cudnn_version=cudnn.check_cudnn_version(),
        return_residual=True,
    )
    return out, log_total[..., None]


CUDNN = Kernels("cudnn", masked, causal, paged)
