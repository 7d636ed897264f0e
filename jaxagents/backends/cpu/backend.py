"""Defines the two backends of a CPU, by how they depart from the accelerator's."""

from dataclasses import dataclass

from jax.sharding import Mesh

from jaxagents.backends.backend import Backend, Sizes, Workload
from jaxagents.backends.cpu.allocator import return_freed_memory
from jaxagents.backends.cpu.attention import TiledAttention
from jaxagents.backends.cpu.streams import TwoStreams
from jaxagents.learning.streams import Stream
from jaxagents.models.kernels import GroupedProduct, Kernels, plain
from jaxagents.models.kernels.undefined import STAND_INS, marking_ungrouped
from jaxagents.models.tree_attention import BlockwiseAttention, TreeAttention
from jaxagents.sampling.pool import PoolAttention


@dataclass(frozen=True)
class Rehearsal(Backend):
    """Runs the accelerator's path at a CPU's sizes, with stand-ins for the fused kernels.

    The stand-ins serve every compute type. They are plain JAX, and so need no trial.
    """

    platform: str = "cpu"
    memory: int = 0
    has_bfloat16: bool = False
    present: bool = False

    def pack_tokens(self, work: Workload, *_: object) -> tuple[int, ...]:
        """Returns small, close sizes, as a CPU pays for every token of padding."""
        return (256, 384, 512, 576, 640)

    def sampler_sizes(self, work: Workload, *_: object) -> Sizes:
        """Returns small fixed sizes, as a CPU has no memory limit to fill."""
        return Sizes(max(16_384, work.max_length), (8, 16, 32, 64), (32, 128, 512))

    def attention_kernels(self, work: Workload) -> Kernels | None:
        """Returns the stand-ins, unless the config turns fused attention off."""
        return STAND_INS if work.fused_attention else None

    def fused_attention(self, work: Workload) -> dict[str, bool]:
        """Says that nothing is fused, as a stand-in is no fused kernel."""
        return {"sampler": False, "update": False}

    def experts_kernel(self) -> GroupedProduct | None:
        """Returns the plain product, with NaN where a fused one is undefined."""
        return marking_ungrouped(plain.grouped)


@dataclass(frozen=True)
class Cpu(Rehearsal):
    """Runs the path that is fastest on a CPU."""

    runs_ahead: bool = False
    """Decoding ahead gains nothing, as the host and the device are the same cores."""
    frees_early: bool = False
    """Memory is freed just before its next use, as a hypervisor takes back pages that lie idle."""

    def tree_attention(self, work: Workload) -> TreeAttention:
        """Returns attention in blocks of 64 tokens, which skips those that hold no ancestor."""
        return BlockwiseAttention(64)

    def pool_attention(self, work: Workload) -> PoolAttention:
        """Returns attention in small chunks, with a page for each token."""
        return TiledAttention(work.max_length)

    def experts_kernel(self) -> GroupedProduct | None:
        """Returns None, so that the plain product serves."""
        return None

    def stream(self, mesh: Mesh, beside_sampler: bool = False) -> Stream:
        """Returns two streams on one device, and else one, so that collectives keep their order."""
        return TwoStreams() if mesh.size == 1 else Stream()

    def after_freeing(self) -> None:
        """Has the allocator give the freed memory back to the system."""
        return_freed_memory()
