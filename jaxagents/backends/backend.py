"""The accelerator's path: fused kernels, and sizes that fill the device's memory."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxagents.learning.streams import Stream
from jaxagents.models.architecture import Architecture
from jaxagents.models.buckets import round_up
from jaxagents.models.kernels import GroupedProduct, Kernels
from jaxagents.models.kernels.plain import PLAIN, grouped
from jaxagents.models.kernels.trial import Heads, grouped_fault, sampler_fault, update_fault
from jaxagents.models.sharding import heads_axis, replica_shape
from jaxagents.models.tree_attention import BlockwiseAttention
from jaxagents.models.windowed_attention import WindowedAttention
from jaxagents.sampling.paged_attention import TOGETHER, PagedAttention

_USABLE = 0.88
"""Of the memory. The rest is for fragmentation, and for what the arithmetic misses."""
_PACK_TOKENS = (32_768, 24_576, 16_384, 12_288, 8192, 6144, 4096, 2048, 1024)
_DECODE_ROWS = (512, 256, 128, 64, 32)
_PREFILL_TOKENS = (1024, 8192)


class Workload(NamedTuple):
    arch: Architecture
    dtype: Any
    mesh: Mesh
    max_length: int
    """The longest prompt plus reply."""
    fused_attention: bool = True

    @property
    def heads(self) -> Heads:
        arch = self.arch
        split = self.mesh.shape["tensor"] if heads_axis(arch, self.mesh) else 1
        return Heads(arch.heads // split, arch.kv_heads // split, arch.head_size)


class Sizes(NamedTuple):
    pool_tokens: int
    decode_rows: tuple[int, ...]
    prefill_tokens: tuple[int, ...]


class Choice(NamedTuple):
    attention: Any
    fused: bool


@dataclass(frozen=True)
class Backend:
    platform: str
    memory: int
    """The bytes that JAX may use on one device. 0 if there is no such limit."""
    has_bfloat16: bool = True
    present: bool = True
    """False for a device that is only planned for, where no trial can run."""
    is_hopper: bool = False
    logit_rows: int = 1024
    runs_ahead: bool = True
    """Whether the sampler decodes on while the host runs the teams."""
    frees_early: bool = True
    """Whether the sampler's memory is freed before the scoring passes, or only for the gradient."""

    def pack_tokens(self, work: Workload, needs: Callable[[int], float]) -> tuple[int, ...]:
        """The largest pack whose update `needs` no more than there is, and one for the last few."""
        least = round_up(work.max_length, min(_PACK_TOKENS))
        fitting = (n for n in _PACK_TOKENS if n > least and needs(n) <= _USABLE * self.memory)
        most = next(fitting, least)
        return tuple(sorted({max(round_up(most // 4, min(_PACK_TOKENS)), least), most}))

    def sampler_sizes(
        self, work: Workload, needs: Callable[[Sizes], float], pool: int | None
    ) -> Sizes:
        """Unless `pool` is given, it takes the memory that a rollout leaves, if rows can use it."""
        if pool is None:
            most = Sizes(0, _DECODE_ROWS, _PREFILL_TOKENS)
            others = needs(most)
            per_token = needs(most._replace(pool_tokens=1)) - others
            room = int((_USABLE * self.memory - others) / per_token) // 1024 * 1024
            indexed = (2**31 - 1) // (work.heads.keys * work.heads.size) // 2  # In 32 bits.
            pool = max(min(room, indexed, _DECODE_ROWS[0] * work.max_length), work.max_length)
        # Calls share prefixes and fall short of their limits, so a row takes a fraction of one.
        rows = next((n for n in _DECODE_ROWS if n * work.max_length <= 8 * pool), _DECODE_ROWS[-1])
        return Sizes(pool, tuple(sorted({max(rows // 16, 8), rows // 4, rows})), _PREFILL_TOKENS)

    def tree_attention(self, work: Workload) -> Choice:
        kernels = self._kernels(work, update_fault)
        if kernels is PLAIN:  # Its scores would take gigabytes for a turn of windows.
            return Choice(BlockwiseAttention(512), fused=False)
        return Choice(self._windowed(kernels, work), fused=True)

    def pool_attention(self, work: Workload) -> Choice:
        kernels = self._kernels(work, sampler_fault, (1, TOGETHER, PagedAttention.tile))
        return Choice(self._paged(kernels, work), fused=kernels is not PLAIN)

    def grouped_product(self, work: Workload) -> GroupedProduct:
        """The experts' kernel. The plain one pads each expert's rows, and copies its weights."""
        if not (experts := work.arch.experts) or work.dtype != jnp.bfloat16:
            return grouped
        tensor = work.mesh.shape["tensor"]
        shape = experts.width // (1 if experts.width % tensor else tensor), work.arch.width
        if self.platform == "tpu":
            from jaxagents.models.kernels.pallas import grouped as fused
        elif self.is_hopper and not any(size % 64 for size in shape):
            from jaxagents.models.kernels.hopper import grouped as fused  # type: ignore[assignment]
        else:
            return grouped
        passes = not self.present or _passes(
            "The experts", self.platform, grouped_fault, fused, *shape
        )
        return fused if passes else grouped

    def stream(self, mesh: Mesh, beside_sampler: bool = False) -> Stream:
        return Stream(paced=beside_sampler)

    def after_freeing(self) -> None:
        """Called once the sampler has given up its memory."""

    def _windowed(self, kernels: Kernels, work: Workload) -> WindowedAttention:
        axis = heads_axis(work.arch, work.mesh)
        return WindowedAttention(kernels, work.mesh, axis, work.max_length)

    def _paged(self, kernels: Kernels, work: Workload) -> PagedAttention:
        axis = heads_axis(work.arch, work.mesh)
        return PagedAttention(kernels, replica_shape(work.mesh), axis, work.max_length)

    def _kernels(self, work: Workload, trial: Callable[..., str], *options: Any) -> Kernels:
        if not work.fused_attention or work.dtype != jnp.bfloat16:
            return PLAIN
        kernels = _fused_kernels(self.platform)
        passes = not self.present or _passes(
            "Attention", kernels.name, trial, kernels, work.heads, *options
        )
        return kernels if passes else PLAIN


def _fused_kernels(platform: str) -> Kernels:
    if platform == "tpu":
        from jaxagents.models.kernels.pallas import PALLAS

        return PALLAS
    from jaxagents.models.kernels.cudnn import CUDNN

    return CUDNN


@cache
def _passes(what: str, name: str, trial: Callable[..., str], *arguments: Any) -> bool:
    if fault := trial(*arguments):
        warnings.warn(f"{what} will be slower, as the {name} kernel {fault}", stacklevel=2)
    return not fault
