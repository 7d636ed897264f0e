"""A CPU's departures from the accelerator's path."""

from dataclasses import dataclass

from jax.sharding import Mesh

from jaxagents.backends.backend import Backend, Choice, Sizes, Workload
from jaxagents.backends.cpu.allocator import return_freed_memory
from jaxagents.backends.cpu.attention import TiledAttention
from jaxagents.backends.cpu.streams import TwoStreams
from jaxagents.learning.streams import Stream
from jaxagents.models.kernels.plain import PLAIN
from jaxagents.models.tree_attention import BlockwiseAttention


@dataclass(frozen=True)
class Rehearsal(Backend):
    """The accelerator's path at a CPU's sizes. Plain kernels stand in for the fused ones."""

    platform: str = "cpu"
    memory: int = 0
    has_bfloat16: bool = False
    logit_rows: int = 256

    def pack_tokens(self, work: Workload, *_: object) -> tuple[int, ...]:
        return (256, 384, 512, 576, 640)

    def sampler_sizes(self, work: Workload, *_: object) -> Sizes:
        return Sizes(max(16_384, work.max_length), (8, 16, 32, 64), (32, 128, 512))

    def tree_attention(self, work: Workload) -> Choice:
        return Choice(self._windowed(PLAIN, work), fused=False)

    def pool_attention(self, work: Workload) -> Choice:
        return Choice(self._paged(PLAIN, work), fused=False)


@dataclass(frozen=True)
class Cpu(Rehearsal):
    runs_ahead: bool = False
    """The host and the device are the same cores."""
    frees_early: bool = False
    """Pages that were freed a moment ago are the cheapest: a hypervisor takes back the others."""

    def tree_attention(self, work: Workload) -> Choice:
        return Choice(BlockwiseAttention(64), fused=False)

    def pool_attention(self, work: Workload) -> Choice:
        return Choice(TiledAttention(work.max_length), fused=False)

    def stream(self, mesh: Mesh, beside_sampler: bool = False) -> Stream:
        """Collectives must start in one order on every device."""
        return TwoStreams() if mesh.size == 1 else Stream()

    def after_freeing(self) -> None:
        return_freed_memory()
