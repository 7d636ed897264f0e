"""Estimates one device's memory by arithmetic on shapes. Nothing is compiled or loaded."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxagents.backends.backend import Backend, Sizes, Workload
from jaxagents.config import roles
from jaxagents.learning.passes import PassSettings, trained_shapes
from jaxagents.models.architecture import Architecture, LayerKind
from jaxagents.models.decoder import Params, param_shapes, stacks
from jaxagents.models.kernels.plain import grouped
from jaxagents.models.lora import Lora
from jaxagents.models.sharding import delta_axis, experts_axis, param_shardings, token_devices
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
    "activations": "set model.remat=full, raise mesh.context, or lower learner.pack_tokens",
    "attention": "lower learner.pack_tokens",
    "logits": "raise mesh.tensor",
}


@dataclass(frozen=True)
class Memory:
    """Holds one device's bytes of each thing, by when the thing is held."""

    always: dict[str, float]
    rollout: dict[str, float]
    update: dict[str, float]

    @property
    def at_peak(self) -> dict[str, float]:
        """Returns what is held in the larger of the two phases, a rollout or an update."""
        return self.always | max(self.rollout, self.update, key=lambda phase: sum(phase.values()))

    @property
    def peak(self) -> float:
        """Returns the most bytes that are held at once."""
        return sum(self.at_peak.values())

    def advice(self) -> str:
        """Names the three largest things at the peak, and how to make each smaller."""
        largest = sorted(self.at_peak.items(), key=lambda item: -item[1])[:3]
        return "; ".join(
            f"{name} takes {size / GB:.1f} GB: {_ADVICE[name]}" for name, size in largest if size
        )


class Footprint:
    """Estimates one device's bytes for one of a run's models, as functions of its sizes.

    A bare 4 in the formulas is the bytes of a float32, and `_size` those of the compute type.
    """

    def __init__(self, work: Workload, backend: Backend, lora: Lora | None) -> None:
        self._work = work
        self._backend = backend
        self._lora = lora
        self._arch = arch = work.arch
        self._tensor = work.mesh.shape["tensor"]
        self._size = np.dtype(work.dtype).itemsize
        self._whole = param_shapes(arch)
        self._trained = trained_shapes(PassSettings(arch, arch.vocab, lora=lora))
        self._context = work.mesh.shape["context"]
        self._q_width = max(heads.queries * heads.size for heads in work.all_heads)
        self._kv_width = work.heads.keys * work.heads.size
        self._delta_heads = arch.delta.key_heads if arch.delta else 0
        if arch.delta and delta_axis(arch.delta, work.mesh):
            self._delta_heads //= self._tensor
        period = stacks(self._whole["layers"])
        self._products = sum(map(self._layer_products, arch.kinds, period)) // arch.period
        """How many numbers the products of an average layer give for one token."""

    def _layer_products(self, kind: LayerKind, stack: Params) -> int:
        mlp = 2 * self._arch.mlp_width // self._tensor if "gate" in stack else 0
        heads = self._work.heads_of(kind)
        mixer = (
            (3 if self._arch.gated_attention else 2) * heads.queries + 2 * heads.keys
        ) * heads.size
        if kind.recurrent and (delta := self._arch.delta):
            mixer = self._delta_heads * (delta.channels + delta.sharing * delta.value_size)
        return 3 * self._arch.width + mixer + mlp

    def _count(self, shapes: Params, arch: Architecture | None = None, **options: bool) -> int:
        """Returns how many of these weights one device holds, with `param_shardings`' options."""
        layout = param_shardings(shapes, arch or self._arch, self._work.mesh, **options)
        pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(layout), strict=True)
        return sum(math.prod(sharding.shard_shape(leaf.shape)) for leaf, sharding in pairs)

    def training(
        self, config: ConfigDict, key: str, needs: Collection | None, teacher: Architecture | None
    ) -> dict[str, int]:
        """Returns what the learner always holds of the model `key`, for a method's `needs`.

        Trained weights take 12 bytes each, with the optimizer's two moments. The fixed models are
        the starting weights, as a reference, a teacher or an adapter's base, and another `teacher`.
        """
        if needs is None:  # The model only samples.
            return {}
        policies = len(roles.trained_weights(config, key))
        states = policies + (1 if roles.CRITIC in needs and not key else 0)
        teaches_itself = roles.TEACHER in needs and config.teacher.source == roles.START
        keeps_start = states and (self._lora or roles.START in needs or teaches_itself)
        fixed = self._count(self._whole) if keeps_start else 0
        fixed += self._count(param_shapes(teacher), arch=teacher) if teacher else 0
        trained = self._count(self._trained)
        held = {"trained_state": 12 * trained * states, "fixed_models": self._size * fixed}
        published = policies + len(roles.snapshot_sources(config, key))
        if older := published * (config.rollout.lag + 1) - policies:
            held["older_weights"] = self._size * trained * older
        return held

    def frozen_sampler(self, config: ConfigDict, key: str) -> dict[str, int]:
        """Returns what the sampler always holds: the starting weights, if it samples from them."""
        copies = 1 if roles.samples_from_start(config, key) else 0
        return {"frozen_sampler": self._size * self._count(self._whole, fsdp=False) * copies}

    def rollout(self, sizes: Sizes, published: int) -> dict[str, float]:
        """Returns what one rollout holds, which has so many `published` sets of weights."""
        tokens, rows = max(sizes.prefill_tokens), max(sizes.decode_rows)
        prefill = 2 * self._size * self._products * tokens + self._blocks(tokens) // 2
        decoding = 3 * 4 * (self._arch.vocab // self._tensor) * rows
        if self._backend.samples_portably(self._work):
            prefill += self._portable_prefill(tokens)
            decoding += self._portable_decoding(rows)
        recurrent = sum(kind.recurrent for kind in self._arch.kinds)
        attending = (self._work.heads_of(kind) for kind in self._arch.kinds if not kind.recurrent)
        kv_per_token = 2 * sum(heads.keys * heads.size for heads in attending)
        held: dict[str, float] = {
            "sampler": self._size * self._count(self._trained, fsdp=False) * published,
            "kv_pool": self._size * kv_per_token * sizes.pool_tokens,
            "sampling": max(prefill, decoding),
        }
        if delta := self._arch.delta:
            state = 4 * delta.sharing * delta.key_size * delta.value_size
            state += self._size * (delta.taps - 1) * delta.channels
            slots = state_slots(sizes.pool_tokens, self._work.max_length, rows)
            held["state_pool"] = slots * recurrent * self._delta_heads * state
        return held

    def _portable_prefill(self, tokens: int) -> int:
        """Returns the bytes of one layer's scores, weights and copied pages."""
        scores = (4 + self._size) * tokens * self._work.heads.queries
        copies = 2 * self._size * self._kv_width * tokens // PortableAttention.tile
        return (scores + copies) * self._work.max_length

    def _portable_decoding(self, rows: int) -> int:
        """Returns the bytes of one layer's scores and pages.

        Only a GPU is known to copy no page, and only with heads of the usual sizes.
        """
        is_usual = max(heads.size for heads in self._work.all_heads) <= 256
        copies = 0 if self._backend.platform == "gpu" and is_usual else self._size * self._kv_width
        of_pages = 4 * self._q_width // PortableAttention.page
        return rows * self._work.max_length * (8 * self._work.heads.queries + of_pages + copies)

    def update(self, tokens: int, remat: str) -> dict[str, float]:
        """Returns what the update of a pack of so many `tokens` holds."""
        arch = self._arch
        kept = {"full": arch.width, "light": self._products, "none": 2 * self._products}[remat]
        layers = self._count({"layers": self._whole["layers"]}, fsdp=False, spread=True)
        own = tokens // self._context
        activations = own * (arch.layers * kept + 2 * self._products) + 2 * (layers // arch.layers)
        if self._context > 1:  # The head's rows come from the whole pack's last hidden states.
            activations += 2 * tokens * arch.width
        spread = arch.experts and experts_axis(arch.experts.total, self._work.mesh)
        blocks = self._blocks(own, self._work.mesh.shape["expert"] if spread else 1)
        blocks *= arch.layers if remat == "none" else 1
        head = self._size  # The bytes for each weight of the head, which is gathered.
        if not self._lora:  # It has a gradient for a chunk, and one for the device.
            head += self._size + (4 if token_devices(self._work.mesh) > 1 else 0)
        if self._backend.is_before_ampere:
            head += 4  # The backward product widens it first, which newer GPUs fuse.
        logits = 3 * 4 * min(own, self._backend.logit_rows)
        return {
            "gradient": 4 * self._count(self._trained),
            "activations": self._size * activations + blocks,
            "attention": self._attention(tokens),
            "logits": (arch.vocab // self._tensor) * (logits + arch.width * head),
        }

    def _blocks(self, tokens: int, spread: int = 1) -> int:
        """Returns the bytes that one layer's experts or Gated DeltaNet take in a backward pass.

        The experts are `spread` over so many devices.
        """
        total = 0
        if experts := self._arch.experts:
            width = experts.width // self._tensor
            total += self._size * tokens * experts.chosen * (4 * self._arch.width + 4 * width)
            # The plain product pads rows and copies weights, and the weights' gradient uses it.
            if self._backend.grouped_product(self._work) is grouped or not self._lora:
                total = (
                    2 * total + self._size * 6 * experts.total // spread * width * self._arch.width
                )
            if spread > 1:  # A round has half the rows, and the tokens of all the devices are here.
                total = total // 2 + spread * tokens * self._arch.width * (4 + 3 * self._size)
        if delta := self._arch.delta:
            state = delta.key_size * delta.value_size // CHUNK
            of_values = delta.sharing * (5 * delta.value_size + 4 * CHUNK + 3 * state)
            total += 6 * tokens * self._delta_heads * (of_values + 2 * delta.channels)
        return total

    def _attention(self, tokens: int) -> int:
        """Returns the bytes of one group of windows, with a kernel's workspace or plain scores."""
        attention = self._backend.tree_attention(self._work)
        if not isinstance(attention, WindowedAttention):
            return 0
        heads = self._work.in_update(self._work.heads)

        def of_group(attention: WindowedAttention) -> int:
            blocks, block, window = attention.shape(tokens)
            windows = self._size * blocks * window * (block + 4 * heads.keys * heads.size)
            if attention.is_portable:
                return windows + 12 * blocks * block * window * heads.queries
            return windows + self.kernel_workspace(tokens)

        return max(map(of_group, filter(None, (attention, attention.for_large_heads))))

    def kernel_workspace(self, tokens: int) -> int:
        """Returns the bytes that the fused kernel's backward pass asks for.

        cuDNN keeps the queries' gradient in float32, and the keys' for each query head.
        """
        attention = self._backend.tree_attention(self._work)
        if not isinstance(attention, WindowedAttention) or attention.is_portable:
            return 0
        blocks, block, window = attention.shape(tokens)
        return blocks * self._q_width // self._context * (4 * block + 2 * self._size * window)


def refuse_above(memory: Memory, limit: int) -> None:
    """Warns of a run that needs over `limit` bytes, and refuses one that is far over it."""
    if memory.peak > limit:
        message = (
            f"The run needs about {memory.peak / GB:.1f} GB on each device, and JAX may use "
            f"{limit / GB:.1f} (on a GPU, see XLA_PYTHON_CLIENT_MEM_FRACTION). {memory.advice()}."
        )
        if memory.peak > limit * _MARGIN:
            raise UserError(message)
        say(f"Warning: {message}")
