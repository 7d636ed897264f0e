"""A CPU's departures from the accelerator's path."""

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
    """The accelerator's path at a CPU's sizes, with stand-ins for the fused kernels.

    The stand-ins serve every compute type. They are plain JAX, and so need no trial.
    """

    platform: str = "cpu"
    memory: int = 0
    has_bfloat16: bool = False
    present: bool = False

    def pack_tokens(self, work: Workload, *_: object) -> tuple[int, ...]:
        return (256, 384, 512, 576, 640)

    def sampler_sizes(self, work: Workload, *_: object) -> Sizes:
        return Sizes(max(16_384, work.max_length), (8, 16, 32, 64), (32, 128, 512))

    def attention_kernels(self, work: Workload) -> Kernels | None:
        return STAND_INS if work.fused_attention else None

    def fused_attention(self, work: Workload) -> dict[str, bool]:
        return {"sampler": False, "update": False}

    def experts_kernel(self) -> GroupedProduct | None:
        return marking_ungrouped(plain.grouped)


@dataclass(frozen=True)
class Cpu(Rehearsal):
    """The path that is fastest on a CPU."""

    runs_ahead: bool = False
    """The host and the device are the same cores."""
    frees_early: bool = False
    """Pages that were freed a moment ago are the cheapest: a hypervisor takes back the others."""

    def tree_attention(self, work: Workload) -> TreeAttention:
        return BlockwiseAttention(64)

    def pool_attention(self, work: Workload) -> PoolAttention:
        return TiledAttention(work.max_length)

    def experts_kernel(self) -> GroupedProduct | None:
        return None

    def stream(self, mesh: Mesh, beside_sampler: bool = False) -> Stream:
        """Collectives must start in one order on every device."""
        return TwoStreams() if mesh.size == 1 else Stream()

    def after_freeing(self) -> None:
        return_freed_memory()
