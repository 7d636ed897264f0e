"""Works out a model's sizes, its memory and the settings of its programs, on some devices."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxagents.backends.backend import USABLE, Backend, Sizes, Workload
from jaxagents.backends.memory import Footprint, Memory
from jaxagents.config.keys import AUTO
from jaxagents.config.roles import (
    CRITIC,
    MAIN_MODEL,
    all_roles,
    roles_on,
    snapshot_sources,
    trained_weights,
)
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.objectives import Objective
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.passes import PassSettings
from jaxagents.models.architecture import Architecture
from jaxagents.models.buckets import round_up
from jaxagents.models.decoder import Params, param_shapes
from jaxagents.models.lora import Lora
from jaxagents.models.sharding import delta_axis, param_shardings, replica_shape
from jaxagents.retrieval.exact_search import SHARE_OF_MEMORY
from jaxagents.sampling.programs import SamplerSettings
from jaxagents.types.errors import UserError

_IMPORTANCE_CAP = 2.0
_AMPLE_PACK = 8192
"""The tokens past which a larger pack gains less than it does to keep the activations."""


class Placement:
    """Fits one of a config's models to a mesh, and resolves the config's `auto` values for it.

    It needs no weights, tokenizer or real device, so that a run can be planned anywhere.

    Args:
        config: The run's config.
        arch: The model's architecture.
        mesh: The devices that learn.
        backend: The kind of those devices.
        needs: `Method.needs`, or None if the model only samples.
        index: Gives the bytes of a dense index on one device, or None if they are unknown. It is
            called only once a size is needed, by when the corpus may have been counted.
        sampler_mesh: The devices that sample, if those are others.
        key: Which of the config's models it is: "" for `model.name`, and None for a teacher.
        teacher: The architecture of a teacher that is held beside it.
        peers: A list that all the models on these devices are given. Each adds itself to it.
    """

    def __init__(
        self,
        config: ConfigDict,
        arch: Architecture,
        mesh: Mesh,
        backend: Backend,
        needs: Collection | None = None,
        index: Callable[[], int | None] = lambda: 0,
        sampler_mesh: Mesh | None = None,
        key: str | None = MAIN_MODEL,
        teacher: Architecture | None = None,
        peers: list["Placement"] | None = None,
    ) -> None:
        self.sampler_mesh = sampler_mesh or mesh
        self.lag = 0 if needs is None else config.rollout.lag
        if self.lag and mesh.shape["tensor"] > 1 and not config.mesh.sampler_devices:
            raise UserError(
                "With rollout.lag and a mesh.tensor above 1, set mesh.sampler_devices. On shared "
                "devices, the sampler's collectives and the learner's could wait for each other."
            )
        self.config = config
        self.mesh = mesh
        self.backend = backend
        self.key = key or ""
        self._needs = needs
        self._index = cache(index)
        self.teacher = teacher
        self.peers = [] if peers is None else peers
        self.peers.append(self)
        self.trained = trained_weights(config, self.key)
        """The names of this model's weights that the run trains."""
        self.published = [*self.trained, *snapshot_sources(config, self.key)]
        """The weights that the sampler gets anew at each step."""
        rank = config.lora.rank
        self.lora = Lora(rank, tuple(dict.fromkeys(config.lora.targets))) if rank else None
        self.arch = replace(arch, adapter_scale=config.lora.alpha / rank) if rank else arch
        self.dtype = _compute_type(config.model.dtype, arch, backend)
        is_frozen = self.lora or (key and not self.trained)
        self.start_dtype = self.dtype if is_frozen else jnp.dtype("float32")
        """The type that the whole model's weights are loaded in."""
        roles = [] if key is None else roles_on(config, key)
        # A teacher and the critic read the calls of every model.
        reads_all = key is None or (not key and CRITIC in (needs or ()))
        read = roles + [role for role in all_roles(config) if reads_all and role.trained]
        self.max_length = max((r.max_prompt_tokens + r.max_tokens for r in read), default=2)
        """The longest prompt plus reply that it must read."""
        self.demand = sum(r.max_prompt_tokens + r.max_tokens for r in roles) or self.max_length
        """The tokens of one longest call of each of its roles."""
        if self.max_length > arch.max_positions:
            raise UserError(
                f"A role's max_prompt_tokens and max_tokens come to {self.max_length}, "
                f"and the model has {arch.max_positions} positions."
            )
        fused = config.model.fused_attention
        self._work = Workload(self.arch, self.dtype, mesh, self.max_length, fused)
        _check_mesh(self._work)

    @cached_property
    def footprint(self) -> Footprint:
        """Returns the formulas for this model's memory."""
        return Footprint(self._work, self.backend, self.lora)

    def _memory(self, sizes: Sequence[Sizes], update: dict[str, float]) -> Memory:
        """Returns the memory of all the models, from each one's sampler sizes and one `update`.

        Each rollout in flight has its own weights and pool. All but one outlast an update.
        """
        peers = self.peers
        learner = _sum(p.footprint.training(p.config, p.key, self._needs, p.teacher) for p in peers)
        sampler = _sum(peer.footprint.frozen_sampler(peer.config, peer.key) for peer in peers)
        index: dict[str, float] = {"index": self._index() or 0}
        pairs = zip(peers, sizes, strict=True)
        by_model = [peer.footprint.rollout(size, len(peer.published)) for peer, size in pairs]
        # The models' programs run one at a time, so only the largest temporaries count.
        one_rollout = _sum(by_model) | {"sampling": max(held["sampling"] for held in by_model)}
        rollout = {name: (self.lag + 1) * size for name, size in one_rollout.items()}
        if self.config.mesh.sampler_devices:
            return Memory(index, sampler | rollout, learner | update)
        in_flight = {name: self.lag * size for name, size in one_rollout.items()}
        return Memory(learner | sampler | index, rollout, update | (in_flight if self.lag else {}))

    def _needed(self, memory: Memory, phase: dict[str, float]) -> float:
        """Returns the bytes in a phase. An index of unknown size is left all that it may take."""
        unknown = int(SHARE_OF_MEMORY * self.backend.memory) if self._index() is None else 0
        return sum(memory.always.values()) + unknown + sum(phase.values())

    def memory(self) -> Memory:
        """Returns one device's memory with all the models, which update one at a time."""
        updates = [p.footprint.update(max(p.pack_tokens), p.remat) for p in self.peers if p.trained]
        largest = max(updates, key=lambda update: sum(update.values()), default={})
        return self._memory([peer.sampler_sizes for peer in self.peers], largest)

    def _update_needs(self, remat: str, tokens: int) -> float:
        """Returns one device's bytes during the update of a pack of so many `tokens`."""
        sizes = [peer.sampler_sizes for peer in self.peers]
        memory = self._memory(sizes, self.footprint.update(tokens, remat))
        return self._needed(memory, memory.update)

    @cached_property
    def remat(self) -> str:
        """Returns the config's remat. For `auto` it is `light` if an ample pack fits, or `full`."""
        if self.config.model.remat != AUTO:
            return self.config.model.remat
        if not self.backend.memory:
            return "light"
        tokens = max(self._packs_with("full"))
        if self.config.learner.pack_tokens == AUTO:
            tokens = min(tokens, max(_AMPLE_PACK * self.mesh.shape["context"], self.max_length))
        fits = self._update_needs("light", tokens) <= USABLE * self.backend.memory
        return "light" if fits else "full"

    @cached_property
    def pack_tokens(self) -> tuple[int, ...]:
        """Returns the config's or the device's pack sizes, with more if a call is longer."""
        return self._packs_with(self.remat)

    def _packs_with(self, remat: str) -> tuple[int, ...]:
        sizes = self.config.learner.pack_tokens
        if sizes == AUTO:
            sizes = self.backend.pack_tokens(self._work, partial(self._update_needs, remat))
        if any(size % self.mesh.shape["context"] for size in sizes):
            raise UserError("mesh.context must divide each of learner.pack_tokens.")
        while max(sizes) < self.max_length:
            sizes = (*sizes, round_up(min(max(sizes) * 3 // 2, self.max_length), 256))
        return tuple(sizes)

    @cached_property
    def sampler_sizes(self) -> Sizes:
        """Returns the sizes that the config sets, and the backend's choice for the others."""
        configured: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key in Sizes._fields
            if (value := self.config.sampler[key]) != AUTO
        }

        def needs(sizes: Sizes) -> float:
            """Returns a rollout's bytes. Each model's pool is in proportion to its demand."""
            pools: Any = (sizes.pool_tokens * peer.demand / self.demand for peer in self.peers)
            by_model = [sizes._replace(pool_tokens=pool)._replace(**configured) for pool in pools]
            memory = self._memory(by_model, update={})
            return self._needed(memory, memory.rollout)

        pool = configured.get("pool_tokens")
        return self.backend.sampler_sizes(self._work, needs, pool)._replace(**configured)

    def sizes(self) -> dict[str, Any]:
        """Returns the sampler's sizes and, for a model that is trained, the update's."""
        update = {"pack_tokens": self.pack_tokens, "remat": self.remat} if self.trained else {}
        return self.sampler_sizes._asdict() | update

    def cramped(self) -> str:
        """Returns advice if the memory leaves a pool too small for many calls, and else ""."""
        chosen = self.config.sampler.pool_tokens != AUTO or not self.backend.memory
        if chosen or all(p.sampler_sizes.pool_tokens >= 4 * p.max_length for p in self.peers):
            return ""
        return (
            "The KV pool has room for only a few calls, so decoding will be slow. On a GPU, set "
            "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95. Or raise mesh.tensor, or set mesh.sampler_devices"
        )

    def fused_attention(self) -> dict[str, bool]:
        """Says whether the `sampler` and the `update` call a fused kernel, after its trial."""
        return self.backend.fused_attention(self._work)

    def sampler_settings(self, vocab: int, stop_ids: tuple[int, ...]) -> SamplerSettings:
        """Returns the sampler's settings, for a tokenizer of `vocab` tokens."""
        return SamplerSettings(
            self.arch,
            vocab,
            stop_ids,
            self.max_length,
            self.dtype,
            replica_shape(self.mesh),
            self.backend.pool_attention(self._work),
            *self.sampler_sizes,
            self.config.sampler.steps_per_dispatch,
            self.backend.runs_ahead,
            self.backend.grouped_product(self._work),
            joins_weights=not self.backend.is_before_ampere,
        )

    @property
    def importance_cap(self) -> float:
        """Returns the config's cap on importance weights, or else 2 where one is needed and 0.

        In 16 bits, or with a lag, the sampler's distribution is not quite the trainer's.
        """
        if self.config.loss.importance_cap != AUTO:
            return self.config.loss.importance_cap
        return _IMPORTANCE_CAP if self.dtype != jnp.float32 or self.config.rollout.lag else 0.0

    @cached_property
    def optimizer(self) -> Optimizer:
        """Returns the config's optimizer. Only a run that trains may import its rule."""
        return Optimizer() if self._needs is None else Optimizer.of(self.config.optimizer)

    def pass_settings(self, vocab: int) -> PassSettings:
        """Returns the settings of the learner's passes, for a tokenizer of `vocab` tokens."""
        config = self.config
        # Only a run that trains may import the rule, which another's run folder could name.
        rule = Objective() if self._needs is None else Objective.of(config.loss)
        return PassSettings(
            self.arch,
            vocab,
            self.dtype,
            self.remat,
            self.backend.tree_attention(self._work),
            self.backend.logit_rows,
            LossSettings(rule, config.loss.kl_estimator, self.importance_cap, config.critic.clip),
            self.lora,
            self.backend.grouped_product(self._work),
            config.model.replay_routing,
        )

    def layout(self, dtype: Any) -> Params:
        """Returns the shapes and shardings of the whole model's weights in `dtype`."""
        shapes = param_shapes(self.arch)
        return jax.tree.map(
            lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=to),
            shapes,
            param_shardings(shapes, self.arch, self.mesh),
        )


def _check_mesh(work: Workload) -> None:
    """Refuses a `mesh.expert` or a `mesh.context` that cannot divide the model."""
    arch, sizes = work.arch, work.mesh.shape
    if arch.experts and arch.experts.total % sizes["expert"]:
        raise UserError(f"mesh.expert must divide the model's {arch.experts.total} experts.")
    if sizes["context"].bit_count() != 1:
        raise UserError("mesh.context must be a power of two.")
    heads = {"attention heads": work.heads.queries}
    if arch.delta:
        split = sizes["tensor"] if delta_axis(arch.delta, work.mesh) else 1
        heads["key heads of a recurrent layer"] = arch.delta.key_heads // split
    for name, count in heads.items():
        if count % sizes["context"]:
            raise UserError(f"mesh.context must divide the {count} {name} that a device holds.")


def _compute_type(name: str, arch: Architecture, backend: Backend) -> Any:
    if name == "float16" and not arch.fits_float16:
        raise UserError(
            "This family overflows in float16. Set model.dtype to auto, bfloat16 or float32."
        )
    return jnp.dtype(backend.usual_dtype(arch) if name == AUTO else name)


def _sum(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        total |= {name: total.get(name, 0) + size for name, size in part.items()}
    return total
