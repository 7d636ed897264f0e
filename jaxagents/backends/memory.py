"""One device's memory, by arithmetic on shapes. Nothing is compiled or loaded."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxagents.backends.backend import Backend, Sizes, Workload
from jaxagents.config.roles import (
    CRITIC,
    START,
    TEACHER,
    earlier_weights,
    samples_from_start,
    trained_weights,
)
from jaxagents.learning.passes import PassSettings, trained_shapes
from jaxagents.models.architecture import Architecture, LayerKind
from jaxagents.models.decoder import Params, param_shapes
from jaxagents.models.kernels.plain import grouped
from jaxagents.models.lora import Lora
from jaxagents.models.sharding import data_devices, delta_axis, param_shardings
from jaxagents.models.tree_delta import CHUNK
from jaxagents.models.windowed_attention import WindowedAttention
from jaxagents.sampling.portable_attention import PortableAttention
from jaxagents.sampling.state_cache import state_slots
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

GB = 2**30
_MARGIN = 1.25  # How far off the arithmetic may be.
_ADVICE = {
    "trained_state": "use more devices, or set lora.rank",
    "gradient": "use more devices, or set lora.rank",
    "fixed_models": "use more devices, or set loss.kl=0",
    "older_weights": "lower rollout.lag",
    "frozen_sampler": "raise mesh.tensor",
    "index": "serve it from another machine with `jaxagents serve-index`",
    "sampler": "raise mesh.tensor, or set mesh.sampler_devices",
    "kv_pool": "lower sampler.pool_tokens",
    "state_pool": "lower sampler.pool_tokens or sampler.decode_rows",
    "sampling": "lower sampler.prefill_tokens and sampler.decode_rows",
    "activations": "set model.remat=full, or lower learner.pack_tokens and the roles' token limits",
    "attention": "lower learner.pack_tokens",
    "logits": "raise mesh.tensor",
}


@dataclass(frozen=True)
class Memory:
    """Bytes of each thing, by when it is held."""

    always: dict[str, float]
    rollout: dict[str, float]
    update: dict[str, float]

    @property
    def at_peak(self) -> dict[str, float]:
        return self.always | max(self.rollout, self.update, key=lambda phase: sum(phase.values()))

    @property
    def peak(self) -> float:
        return sum(self.at_peak.values())

    def advice(self) -> str:
        largest = sorted(self.at_peak.items(), key=lambda item: -item[1])[:3]
        return "; ".join(
            f"{name} takes {size / GB:.1f} GB: {_ADVICE[name]}" for name, size in largest if size
        )


class Footprint:
    """The bytes of one of a run's models, as functions of its sizes."""

    def __init__(
        self, config: ConfigDict, key: str, work: Workload, lora: Lora | None, backend: Backend
    ) -> None:
        self._config, self._key, self._work, self._lora = config, key, work, lora
        self._backend = backend
        self._plain_experts = backend.grouped_product(work) is grouped
        arch, heads, tensor = work.arch, work.heads, work.mesh.shape["tensor"]
        self._size = np.dtype(work.dtype).itemsize
        self._whole = param_shapes(arch)
        self._trained = trained_shapes(PassSettings(arch, arch.vocab, lora=lora))
        self._policies = len(trained_weights(config, key))
        self._published = self._policies + len(earlier_weights(config, key))
        self._q_width, self._kv_width = heads.queries * heads.size, heads.keys * heads.size
        self._head_rows = arch.vocab // tensor
        self._delta_heads = 0
        if delta := arch.delta:
            self._delta_heads = delta.key_heads // (tensor if delta_axis(delta, work.mesh) else 1)
        self._recurrent = sum(kind.recurrent for kind in arch.kinds)
        self._products = sum(map(self._layer_products, arch.kinds)) // arch.layers
        """The results of a layer's products, for one token."""

    def _layer_products(self, kind: LayerKind) -> int:
        arch = self._work.arch
        mlp = 0 if kind.sparse else 2 * arch.mlp_width // self._work.mesh.shape["tensor"]
        mixer = (2 + arch.gated_attention) * self._q_width + 2 * self._kv_width
        if kind.recurrent and (delta := arch.delta):
            mixer = self._delta_heads * (delta.channels + delta.sharing * delta.value_size)
        return 3 * arch.width + mixer + mlp

    def _count(self, shapes: Params, fsdp: bool = True, arch: Architecture | None = None) -> int:
        layout = param_shardings(shapes, arch or self._work.arch, self._work.mesh, fsdp)
        pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(layout), strict=True)
        return sum(math.prod(sharding.shard_shape(leaf.shape)) for leaf, sharding in pairs)

    def training(self, needs: Collection, teacher: Architecture | None) -> dict[str, float]:
        states = self._policies + (CRITIC in needs and not self._key)
        own_teacher = TEACHER in needs and self._config.teacher.source == START
        fixed = self._count(self._whole) * bool(
            states and (self._lora or START in needs or own_teacher)
        )
        fixed += self._count(param_shapes(teacher), arch=teacher) if teacher else 0
        older = self._published * (self._config.rollout.lag + 1) - self._policies
        return {
            "trained_state": 12 * self._count(self._trained) * states,
            "fixed_models": self._size * fixed,
        } | ({"older_weights": self._size * self._count(self._trained) * older} if older else {})

    def frozen_sampler(self) -> int:
        needed = samples_from_start(self._config, self._key)
        return self._size * self._count(self._whole, fsdp=False) * needed

    def rollout(self, sizes: Sizes) -> dict[str, float]:
        arch, tokens = self._work.arch, max(sizes.prefill_tokens)
        prefill = 2 * self._size * self._products * tokens + self._blocks(tokens) // 2
        logits = 3 * 4 * self._head_rows * max(sizes.decode_rows)
        if isinstance(self._backend.pool_attention(self._work), PortableAttention):
            prefill += self._portable_prefill(tokens)
            logits += self._portable_decoding(max(sizes.decode_rows))
        keys = 2 * (arch.layers - self._recurrent) * self._kv_width
        held: dict[str, float] = {
            "sampler": self._size * self._count(self._trained, fsdp=False) * self._published,
            "kv_pool": self._size * keys * sizes.pool_tokens,
            "sampling": max(prefill, logits),
        }
        if delta := arch.delta:
            state = 4 * delta.sharing * delta.key_size * delta.value_size
            state += self._size * (delta.taps - 1) * delta.channels
            slots = state_slots(sizes.pool_tokens, self._work.max_length, max(sizes.decode_rows))
            held["state_pool"] = slots * self._recurrent * self._delta_heads * state
        return held

    def _portable_prefill(self, tokens: int) -> int:
        """Returns the bytes of one layer's scores, weights and copied pages."""
        scores = (4 + self._size) * tokens * self._work.heads.queries
        copies = 2 * self._size * self._kv_width * tokens // PortableAttention.tile
        return (scores + copies) * self._work.max_length

    def _portable_decoding(self, rows: int) -> int:
        """Returns the bytes of one layer's scores and pages. Only a GPU is known to copy none."""
        copies = 0 if self._backend.platform == "gpu" else self._size * self._kv_width
        of_pages = 4 * self._q_width // PortableAttention.page
        return rows * self._work.max_length * (8 * self._work.heads.queries + of_pages + copies)

    def update(self, tokens: int, remat: str) -> dict[str, float]:
        arch, size, products = self._work.arch, self._size, self._products
        kept = {"full": arch.width, "light": products, "none": 2 * products}[remat]
        one_layer = self._count({"layers": self._whole["layers"]}, fsdp=False) // arch.layers
        # The head is gathered, and has a gradient for a chunk and one for the device.
        copies = size if self._lora else 2 * size + 4 * (data_devices(self._work.mesh) > 1)
        if self._backend.is_before_ampere:
            copies += 4  # The backward product widens it first, which newer GPUs fuse.
        return {
            "gradient": 4 * self._count(self._trained),
            "activations": size * (tokens * (arch.layers * kept + 2 * products) + 2 * one_layer)
            + self._blocks(tokens) * (arch.layers if remat == "none" else 1),
            "attention": self._attention(tokens),
            "logits": self._head_rows
            * (3 * 4 * min(tokens, self._backend.logit_rows) + arch.width * copies),
        }

    def _blocks(self, tokens: int) -> int:
        """What one layer's experts or Gated DeltaNet take in a backward pass."""
        arch, total = self._work.arch, 0
        if experts := arch.experts:
            width = experts.width // self._work.mesh.shape["tensor"]
            total += self._size * tokens * experts.chosen * (4 * arch.width + 4 * width)
            if self._plain_experts or not self._lora:
                total = 2 * total + self._size * 6 * experts.total * width * arch.width
        if delta := arch.delta:
            state = delta.key_size * delta.value_size // CHUNK
            own = (
                delta.sharing * (5 * delta.value_size + 4 * CHUNK + 3 * state) + 2 * delta.channels
            )
            total += 6 * tokens * self._delta_heads * own
        return total

    def _attention(self, tokens: int) -> int:
        """Returns the bytes of one turn of windows, with a kernel's workspace or plain scores."""
        attention = self._backend.tree_attention(self._work)
        if not isinstance(attention, WindowedAttention):
            return 0
        blocks, block, window = attention.shape(tokens)
        windows = self._size * blocks * window * (block + 4 * self._kv_width)
        if attention.is_portable:
            return windows + 12 * blocks * block * window * self._work.heads.queries
        return windows + self.kernel_workspace(tokens)

    def kernel_workspace(self, tokens: int) -> int:
        """cuDNN keeps the queries' gradient in float32, and the keys' for each query head."""
        attention = self._backend.tree_attention(self._work)
        if not isinstance(attention, WindowedAttention) or attention.is_portable:
            return 0
        blocks, block, window = attention.shape(tokens)
        return blocks * self._q_width * (4 * block + 2 * self._size * window)


def refuse_above(memory: Memory, limit: int) -> None:
    if memory.peak > limit:
        message = (
            f"The run needs about {memory.peak / GB:.1f} GB on each device, and JAX may use "
            f"{limit / GB:.1f} (on a GPU, see XLA_PYTHON_CLIENT_MEM_FRACTION). {memory.advice()}."
        )
        if memory.peak > limit * _MARGIN:
            raise UserError(message)
        say(f"Warning: {message}")
