"""Attends with fused kernels in the layers that they can take, and portably in the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxagents.models.kernels import Partial
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.paged_attention import PagedAttention
from jaxagents.sampling.pool import LayerPool, PoolInPages, Span, Tokens
from jaxagents.sampling.portable_attention import PortableAttention


@dataclass(frozen=True, kw_only=True)
class MixedAttention(PoolInPages):
    """Plans each dispatch for two attentions with the same pages. A layer's heads pick one."""

    fused: PagedAttention
    portable: PortableAttention

    @classmethod
    def beside(cls, fused: PagedAttention) -> "MixedAttention":
        """Returns `fused`, with a portable attention for the heads that are too large for it."""
        layout = (fused.mesh, fused.heads_axis, fused.max_length, fused.page, fused.tile)
        return cls(*layout, fused=fused, portable=PortableAttention(*layout))

    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> tuple:
        """Returns the fused attention's reads, and the portable one's."""
        return self.fused.plan_prefill(tiles, count), self.portable.plan_prefill(tiles, count)

    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> tuple:
        """Returns the fused attention's reads, and the portable one's."""
        return tuple(x.plan_decoding(calls, rows, steps) for x in (self.fused, self.portable))

    def attend_on_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> Partial:
        """Attends with whichever of the two takes heads of this size."""
        which = int(q.shape[-1] > self.fused.kernels.largest_head)
        tokens = tokens._replace(reads=tokens.reads[which])
        return (self.fused, self.portable)[which].attend_on_device(q, k, v, pool, tokens, window)
