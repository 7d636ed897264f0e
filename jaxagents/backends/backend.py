"""Chooses the kernels that an accelerator runs, and sizes that fill its memory."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxagents.learning.streams import Stream
from jaxagents.models.architecture import Architecture, LayerKind
from jaxagents.models.buckets import round_up
from jaxagents.models.kernels import GroupedProduct, Kernels
from jaxagents.models.kernels.plain import grouped
from jaxagents.models.kernels.trial import Heads, grouped_fault, update_fault
from jaxagents.models.kernels.undefined import marking_undefined
from jaxagents.models.sharding import heads_axis, one_device_mesh, replica_shape
from jaxagents.models.tree_attention import TreeAttention
from jaxagents.models.windowed_attention import WindowedAttention
from jaxagents.sampling.mixed_attention import MixedAttention
from jaxagents.sampling.paged_attention import PagedAttention
from jaxagents.sampling.pool import PoolAttention
from jaxagents.sampling.portable_attention import PortableAttention
from jaxagents.sampling.trial import sampler_fault

USABLE = 0.88
"""The share of the memory that is planned for. The rest covers fragmentation and our errors."""
_PACK_TOKENS = (32_768, 24_576, 16_384, 12_288, 8192, 6144, 4096, 2048, 1024)
_DECODE_ROWS = (512, 256, 128, 64, 32)
_PREFILL_TOKENS = (1024, 8192)
_PORTABLE_PREFILL_SCORES = 2**27
"""With no fused kernel, all the scores of a prefill exist at once."""


class Workload(NamedTuple):
    """Holds what a backend needs to know of a model and its calls."""

    arch: Architecture
    dtype: Any
    mesh: Mesh
    max_length: int
    """The longest prompt plus reply."""
    fused_attention: bool = True

    @property
    def heads_axis(self) -> str | None:
        """Returns the mesh axis that splits the attention heads, if any does."""
        return heads_axis(self.arch, self.mesh)

    def heads_of(self, kind: LayerKind) -> Heads:
        """Returns the attention heads that one device holds of a layer."""
        split = self.mesh.shape["tensor"] if self.heads_axis else 1
        return Heads(self.arch.heads // split, kind.kv_heads // split, kind.head_size)

    @property
    def all_heads(self) -> list[Heads]:
        """Returns one device's heads for each shape of layer."""
        return list(dict.fromkeys(map(self.heads_of, dict.fromkeys(self.arch.kinds))))

    @property
    def heads(self) -> Heads:
        """Returns one device's heads in the layers whose keys take the most room."""
        return max(self.all_heads, key=lambda heads: heads.keys * heads.size)

    def in_update(self, heads: Heads) -> Heads:
        """Returns what is left to a device of its `heads`, once `context` has split them."""
        devices = self.mesh.shape["context"]
        keys = math.lcm(heads.keys, devices) // devices
        return Heads(heads.queries // devices, keys, heads.size)

    @property
    def windows(self) -> tuple[int, ...]:
        """Returns each sliding window of the attention layers once, with 0 for none."""
        return tuple(sorted({kind.window for kind in self.arch.kinds if not kind.recurrent}))


class Sizes(NamedTuple):
    """Holds the sampler's sizes, as the config's `sampler` section names them."""

    pool_tokens: int
    decode_rows: tuple[int, ...]
    prefill_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Backend:
    """Describes a kind of GPU or TPU, and chooses a workload's kernels and sizes for it."""

    platform: str
    memory: int
    """The bytes that JAX may use on one device. 0 if there is no such limit."""
    has_bfloat16: bool = True
    """False on a GPU from before Ampere, which also lacks cuDNN's fused attention."""
    present: bool = True
    """False for a device that is only planned for, where no trial can run."""
    is_hopper: bool = False
    """Whether it is an H100 or H200, which has a fused kernel for experts."""
    runs_ahead: bool = True
    """Whether the sampler decodes on while the host runs the teams."""
    frees_early: bool = True
    """Whether the sampler's memory is freed before the scoring passes, or only for the gradient."""

    @property
    def is_before_ampere(self) -> bool:
        """Says whether it is a GPU such as the T4 or the V100."""
        return self.platform == "gpu" and not self.has_bfloat16

    @property
    def logit_rows(self) -> int:
        """Returns how many rows' logits exist at once. 1,024 take 2 GB, which a small one lacks."""
        return 1024 if self.memory > 16 * 2**30 else 256

    def usual_dtype(self, arch: Architecture) -> str:
        """Returns the compute type that `model.dtype=auto` stands for."""
        if self.has_bfloat16:
            return "bfloat16"
        return "float16" if self.is_before_ampere and arch.fits_float16 else "float32"

    def pack_tokens(self, work: Workload, needs: Callable[[int], float]) -> tuple[int, ...]:
        """Returns the largest pack size that fits, and a smaller one for a batch's last few calls.

        `needs` gives one device's bytes during the update of a pack of so many tokens.
        """
        sizes = [tokens * work.mesh.shape["context"] for tokens in _PACK_TOKENS]
        least = round_up(work.max_length, min(sizes))
        most = next((n for n in sizes if n > least and needs(n) <= USABLE * self.memory), least)
        return tuple(sorted({max(round_up(most // 4, min(sizes)), least), most}))

    def sampler_sizes(
        self, work: Workload, needs: Callable[[Sizes], float], pool: int | None
    ) -> Sizes:
        """Returns the sampler's sizes. `needs` gives one device's bytes in a rollout with some.

        Unless its tokens are given as `pool`, the pool takes all the free memory that rows can use.
        """
        prefill = self._prefill_tokens(work)
        if pool is None:
            without_pool = needs(Sizes(0, _DECODE_ROWS, prefill))
            per_token = needs(Sizes(1, _DECODE_ROWS, prefill)) - without_pool
            room = int((USABLE * self.memory - without_pool) / per_token) // 1024 * 1024
            indexable = (2**31 - 1) // (work.heads.keys * work.heads.size) // 2  # In 32 bits.
            pool = max(min(room, indexable, _DECODE_ROWS[0] * work.max_length), work.max_length)
        # Calls share prefixes and fall short of their limits, so a row takes a fraction of one.
        rows = next((n for n in _DECODE_ROWS if n * work.max_length <= 8 * pool), _DECODE_ROWS[-1])
        return Sizes(pool, tuple(sorted({max(rows // 16, 8), rows // 4, rows})), prefill)

    def _prefill_tokens(self, work: Workload) -> tuple[int, ...]:
        if not self.samples_portably(work):
            return _PREFILL_TOKENS
        fit = _PORTABLE_PREFILL_SCORES // (work.heads.queries * work.max_length)
        most = min(max(fit // 256, 1) * 256, max(_PREFILL_TOKENS))
        return min(most // 2, min(_PREFILL_TOKENS)), most

    def attention_kernels(self, work: Workload) -> Kernels | None:
        """Returns the fused kernels that this device should run for `work`, before any trial."""
        if not work.fused_attention or self.is_before_ampere:
            return None
        if self.platform == "tpu":
            from jaxagents.models.kernels.pallas import PALLAS

            return PALLAS if work.dtype == jnp.bfloat16 else None
        from jaxagents.models.kernels.cudnn import CUDNN

        return None if work.dtype == jnp.float32 else CUDNN

    def _kernels_and_heads(self, work: Workload) -> tuple[Any, list[Heads]]:
        """Returns the fused kernels, and those of `work.all_heads` that they take."""
        kernels = self.attention_kernels(work)
        largest = kernels.largest_head if kernels else 0
        return kernels, [heads for heads in work.all_heads if heads.size <= largest]

    def tree_attention(self, work: Workload) -> TreeAttention:
        """Returns the update's attention: the fused one if it passes its trial, else portable.

        No fused kernel takes sinks.
        """
        layout = (work.mesh, work.heads_axis, work.max_length)
        portable = WindowedAttention.portable(*layout, work.in_update(work.heads).queries)
        kernels, taken = self._kernels_and_heads(work)
        if work.arch.sinks or not taken:
            return portable
        for heads in taken:
            case = (work.in_update(heads), work.max_length, work.windows, work.dtype)
            if not self._passes("The update", kernels.name, update_fault, kernels, *case):
                return portable
        for_others = None if taken == work.all_heads else portable
        return WindowedAttention(kernels, *layout, for_large_heads=for_others)

    def pool_attention(self, work: Workload) -> PoolAttention:
        """Returns the sampler's attention: the fused one if it passes its trial, else portable."""
        layout = (replica_shape(work.mesh), work.heads_axis, work.max_length)
        kernels, taken = self._kernels_and_heads(work)
        if not taken:
            return PortableAttention(*layout)
        fused = PagedAttention(*layout, kernels.page, kernels=kernels)
        for heads in taken:
            case = (heads, work.windows, work.dtype)
            if not self._passes("Sampling", kernels.name, paged_fault, fused, *case):
                return PortableAttention(*layout)
        return fused if taken == work.all_heads else MixedAttention.beside(fused)

    def samples_portably(self, work: Workload) -> bool:
        """Says whether any layer samples on the portable path, which takes more memory."""
        return isinstance(self.pool_attention(work), PortableAttention | MixedAttention)

    def fused_attention(self, work: Workload) -> dict[str, bool]:
        """Says whether the `sampler` and the `update` call a fused kernel in any layer."""
        update = self.tree_attention(work)
        return {
            "sampler": isinstance(self.pool_attention(work), PagedAttention | MixedAttention),
            "update": isinstance(update, WindowedAttention) and not update.is_portable,
        }

    def experts_kernel(self) -> GroupedProduct | None:
        """Returns this device's fused grouped product for bfloat16, before any trial."""
        if self.platform == "tpu":
            from jaxagents.models.kernels import pallas

            return pallas.grouped
        if self.is_hopper:
            from jaxagents.models.kernels import hopper

            return hopper.grouped
        return None

    def grouped_product(self, work: Workload) -> GroupedProduct:
        """Returns the experts' product: the fused one if it passes its trial, or else plain."""
        if not (experts := work.arch.experts) or work.dtype != jnp.bfloat16:
            return grouped
        tensor = work.mesh.shape["tensor"]
        shape = (experts.width // (1 if experts.width % tensor else tensor), work.arch.width)
        fused = self.experts_kernel()
        if not fused or (self.is_hopper and any(size % 64 for size in shape)):
            return grouped
        passes = self._passes("The experts", self.platform, grouped_fault, fused, *shape)
        return fused if passes else grouped

    def stream(self, mesh: Mesh, beside_sampler: bool = False) -> Stream:
        """Returns what runs the learner's packs. With `beside_sampler`, decoding goes on too."""
        return Stream(paced=beside_sampler)

    def after_freeing(self) -> None:
        """Does any tidying that the device needs once the sampler has given up its memory."""

    def _passes(self, what: str, name: str, trial: Callable[..., str], *arguments: Any) -> bool:
        return not self.present or _passes_once(what, name, trial, *arguments)


def paged_fault(attention: PagedAttention, *case: Any) -> str:
    """Runs `sampler_fault` on one device's share, with undefined results marked."""
    on_one_device = replace(
        attention,
        mesh=replica_shape(one_device_mesh()),
        heads_axis=None,
        kernels=marking_undefined(attention.kernels),
    )
    return sampler_fault(on_one_device, *case)


@cache
def _passes_once(what: str, name: str, trial: Callable[..., str], *arguments: Any) -> bool:
    """Runs a trial once in a process, and warns if it fails."""
    if fault := trial(*arguments):
        warnings.warn(f"{what} will be slower, as the {name} kernel {fault}", stacklevel=2)
    return not fault
