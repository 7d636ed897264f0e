"""One device's memory, by arithmetic on shapes. Nothing is compiled or loaded."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxagents.backends.backend import Backend, Sizes, Workload
from jaxagents.config.roles import CRITIC, START, samples_from_start, trained_weights
from jaxagents.learning.passes import PassSettings, trained_shapes
from jaxagents.models.decoder import Params, param_shapes
from jaxagents.models.lora import Lora
from jaxagents.models.sharding import data_devices, param_shardings
from jaxagents.models.windowed_attention import window_shape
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
    "sampling": "lower sampler.prefill_tokens and sampler.decode_rows",
    "activations": "set model.remat=full, or lower learner.pack_tokens and the roles' token limits",
    "attention": "lower learner.pack_tokens",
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


class Footprint:
    """A run's bytes as functions of its sizes. A teacher is taken to have the student's shape."""

    def __init__(
        self, config: ConfigDict, work: Workload, lora: Lora | None, backend: Backend
    ) -> None:
        self._config, self._work, self._lora = config, work, lora
        self._logit_rows = backend.logit_rows
        arch, heads, tensor = work.arch, work.heads, work.mesh.shape["tensor"]
        self._size = np.dtype(work.dtype).itemsize
        self._whole = param_shapes(arch)
        self._trained = trained_shapes(PassSettings(arch, arch.vocab, lora=lora))
        self._policies = len(trained_weights(config))
        self._q_width, self._kv_width = heads.queries * heads.size, heads.keys * heads.size
        self._head_rows = arch.vocab // tensor
        own = self._q_width + self._kv_width + arch.mlp_width // tensor
        self._products = 3 * arch.width + 2 * own
        """The results of a layer's products, for one token."""

    def _count(self, shapes: Params, fsdp: bool = True) -> int:
        layout = param_shardings(shapes, self._work.arch, self._work.mesh, fsdp)
        pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(layout), strict=True)
        return sum(math.prod(sharding.shard_shape(leaf.shape)) for leaf, sharding in pairs)

    def training(self, needs: Collection) -> dict[str, int]:
        fixed = (bool(self._lora) or START in needs) + ("teacher" in needs)
        older = self._policies * self._config.rollout.lag
        states = self._policies + (CRITIC in needs)
        return {
            "trained_state": 12 * self._count(self._trained) * states,
            "fixed_models": self._size * self._count(self._whole) * fixed,
        } | ({"older_weights": self._size * self._count(self._trained) * older} if older else {})

    def frozen_sampler(self) -> int:
        return self._size * self._count(self._whole, fsdp=False) * samples_from_start(self._config)

    def rollout(self, sizes: Sizes) -> dict[str, int]:
        prefill = 2 * self._size * self._products * max(sizes.prefill_tokens)
        logits = 3 * 4 * self._head_rows * max(sizes.decode_rows)
        return {
            "sampler": self._size * self._count(self._trained, fsdp=False) * self._policies,
            "kv_pool": self._size * 2 * self._work.arch.layers * self._kv_width * sizes.pool_tokens,
            "sampling": max(prefill, logits),
        }

    def update(self, tokens: int) -> dict[str, int]:
        arch, size, products = self._work.arch, self._size, self._products
        remat = self._config.model.remat
        kept = {"full": arch.width, "light": products, "none": 2 * products}[remat]
        one_layer = self._count({"layers": self._whole["layers"]}, fsdp=False) // arch.layers
        # The head is gathered, and has a gradient for a chunk and one for the device.
        copies = size if self._lora else 2 * size + 4 * (data_devices(self._work.mesh) > 1)
        blocks, block, window = window_shape(tokens, self._work.max_length)
        return {
            "gradient": 4 * self._count(self._trained),
            "activations": size * (tokens * (arch.layers * kept + 2 * products) + 2 * one_layer),
            "attention": size * blocks * window * (block + 4 * self._kv_width)
            + self.kernel_workspace(tokens),
            "logits": self._head_rows
            * (3 * 4 * min(tokens, self._logit_rows) + arch.width * copies),
        }

    def kernel_workspace(self, tokens: int) -> int:
        """cuDNN keeps the queries' gradient in float32, and the keys' for each query head."""
        blocks, block, window = window_shape(tokens, self._work.max_length)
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
