"""One device's memory, by arithmetic on shapes. Nothing is compiled or loaded."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from ml_collections import ConfigDict

from jaxagents.errors import UserError
from jaxagents.learning.passes import PassSettings, trained_shapes
from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import Params, param_shapes
from jaxagents.model.sharding import param_shardings, splits_heads
from jaxagents.progress import say
from jaxagents.run.backend import ACCELERATOR_LOGIT_ROWS
from jaxagents.run.checkpoints import CRITIC, START
from jaxagents.run.models import lora_of, pack_sizes
from jaxagents.run.roles import samples_from_start, trained_weights

GB = 2**30
_MARGIN = 1.25  # How far off the arithmetic may be.
_ADVICE = {
    "trained_state": "use more devices, or set lora.rank",
    "gradient": "use more devices, or set lora.rank",
    "fixed_models": "use more devices, or set loss.kl=0",
    "frozen_sampler": "raise mesh.tensor",
    "sampler": "raise mesh.tensor",
    "kv_pool": "lower sampler.pool_tokens",
    "activations": "set model.remat=full, or lower learner.pack_tokens and the roles' token limits",
    "logits": "raise mesh.tensor",
}


@dataclass(frozen=True)
class Memory:
    """Bytes of each thing, by when it is held."""

    always: dict[str, int]
    rollout: dict[str, int]
    update: dict[str, int]

    @property
    def at_peak(self) -> dict[str, int]:
        return self.always | max(self.rollout, self.update, key=lambda phase: sum(phase.values()))

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    def advice(self) -> str:
        largest = sorted(self.at_peak.items(), key=lambda item: -item[1])[:3]
        return "; ".join(
            f"{name} takes {size / GB:.1f} GB: {_ADVICE[name]}" for name, size in largest if size
        )


def estimate(
    config: ConfigDict, arch: Architecture, mesh: Mesh | AbstractMesh, dtype: Any, needs: Collection
) -> Memory:
    """A teacher is taken to have the student's shape."""
    size, tensor, lora = np.dtype(dtype).itemsize, mesh.shape["tensor"], lora_of(config)

    def count(shapes: Params, fsdp: bool = True) -> int:
        layout = param_shardings(shapes, arch, mesh, fsdp)  # type: ignore[arg-type]
        pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(layout), strict=True)
        return sum(math.prod(sharding.shard_shape(leaf.shape)) for leaf, sharding in pairs)

    whole, trained = param_shapes(arch), trained_shapes(PassSettings(arch, arch.vocab, lora=lora))
    policies = len(trained_weights(config))
    fixed = (bool(lora) or START in needs) + ("teacher" in needs)
    kv_width = arch.kv_heads * arch.head_size // (tensor if splits_heads(arch, mesh) else 1)  # type: ignore[arg-type]

    tokens = max(pack_sizes(config))
    q_width, mlp_width = arch.heads * arch.head_size // tensor, arch.mlp_width // tensor
    products = 3 * arch.width + 2 * (q_width + kv_width + mlp_width)
    kept = {"full": arch.width, "light": products, "none": 2 * products}[config.model.remat]
    one_layer = count({"layers": whole["layers"]}, fsdp=False) // arch.layers
    rows, head = min(tokens, ACCELERATOR_LOGIT_ROWS), arch.vocab // tensor
    return Memory(
        always={
            "trained_state": 12 * count(trained) * (policies + (CRITIC in needs)),
            "fixed_models": size * count(whole) * fixed,
            "frozen_sampler": size * count(whole, fsdp=False) * samples_from_start(config),
        },
        rollout={
            "sampler": size * count(trained, fsdp=False) * policies,
            "kv_pool": size * 2 * arch.layers * kv_width * config.sampler.pool_tokens,
        },
        update={
            "gradient": 4 * count(trained),
            "activations": size * (tokens * (arch.layers * kept + 2 * products) + 2 * one_layer),
            "logits": head * (3 * 4 * rows + size * arch.width * (1 if lora else 2)),
        },
    )


def refuse_what_cannot_fit(memory: Memory) -> None:
    """It has nothing to go by on a CPU."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit and memory.peak > limit:
        message = (
            f"The run needs about {memory.peak / GB:.1f} GB on each device, and JAX may use "
            f"{limit / GB:.1f} (on a GPU, see XLA_PYTHON_CLIENT_MEM_FRACTION). {memory.advice()}."
        )
        if memory.peak > limit * _MARGIN:
            raise UserError(message)
        say(f"Warning: {message}")
