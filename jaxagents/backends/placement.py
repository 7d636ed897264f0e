"""A model's shape on a mesh of devices: its sizes, its memory and the settings of its programs."""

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
from jaxagents.config.defaults import AUTO
from jaxagents.config.roles import CRITIC, all_roles, earlier_weights, roles_on, trained_weights
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.objectives import Objective
from jaxagents.learning.passes import PassSettings
from jaxagents.models.architecture import Architecture
from jaxagents.models.buckets import round_up
from jaxagents.models.decoder import Params, param_shapes
from jaxagents.models.lora import Lora
from jaxagents.models.sharding import param_shardings, replica_shape
from jaxagents.retrieval.exact_search import SHARE_OF_MEMORY
from jaxagents.sampling.programs import SamplerSettings
from jaxagents.types.errors import UserError

_IMPORTANCE_CAP = 2.0
_AMPLE_PACK = 8192
"""The tokens past which a larger pack gains less than it does to keep the activations."""


class Placement:
    """It needs no weights, tokenizer or real device, so that a run can be planned anywhere.

    Args:
        needs: `Method.needs`, or None if the model only samples.
        index: Gives the bytes of a dense index on one device, or None if they are unknown. It is
            called only once a size is needed, by when the corpus may have been counted.
        key: Which of the config's models it is. None for a teacher.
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
        key: str | None = "",
    ) -> None:
        self.sampler_mesh = sampler_mesh or mesh
        self.lag = 0 if needs is None else config.rollout.lag
        if self.lag and mesh.shape["tensor"] > 1 and not config.mesh.sampler_devices:
            raise UserError(
                "With rollout.lag and a mesh.tensor above 1, set mesh.sampler_devices. On shared "
                "devices, the sampler's collectives and the learner's could wait for each other."
            )
        self.config, self.mesh, self.backend = config, mesh, backend
        self._needs, self._index, self.key = needs, cache(index), key or ""
        self.peers: Sequence[Placement] = (self,)
        """All the models on these devices."""
        self.teacher: Architecture | None = None
        self.trained = trained_weights(config, self.key)
        self.published = [*self.trained, *earlier_weights(config, self.key)]
        """The weights that the sampler gets anew at each step."""
        rank, targets = config.lora.rank, tuple(dict.fromkeys(config.lora.targets))
        self.lora = Lora(rank, targets) if rank else None
        self.arch = replace(arch, adapter_scale=config.lora.alpha / rank) if rank else arch
        self.dtype = _compute_type(config.model.dtype, arch, backend)
        self.start_dtype = jnp.dtype("float32")
        if self.lora or (key and not self.trained):  # Its weights never change.
            self.start_dtype = self.dtype
        self._roles = [] if key is None else roles_on(config, key)
        # A teacher and the critic read the calls of every model.
        reads_all = key is None or (not key and CRITIC in (needs or ()))
        read = self._roles + [role for role in all_roles(config) if reads_all and role.trained]
        self.max_length = max((r.max_prompt_tokens + r.max_tokens for r in read), default=2)
        if self.max_length > arch.max_positions:
            raise UserError(
                f"A role's max_prompt_tokens and max_tokens come to {self.max_length}, "
                f"and the model has {arch.max_positions} positions."
            )
        fused = config.model.fused_attention
        self._work = Workload(self.arch, self.dtype, mesh, self.max_length, fused)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.config, self.key, self._work, self.lora, self.backend)

    def _memory(self, sizes: Sequence[Sizes], update: dict[str, float]) -> Memory:
        """Each rollout in flight has its own weights and pool. All but one outlast an update."""
        needs, peers = self._needs, self.peers
        learner = _sum(p.footprint.training(needs, p.teacher) for p in peers if needs is not None)
        sampler = _sum({"frozen_sampler": peer.footprint.frozen_sampler()} for peer in peers)
        index: dict[str, float] = {"index": self._index() or 0}
        each = [peer.footprint.rollout(own) for peer, own in zip(peers, sizes, strict=True)]
        one = _sum(each) | {"sampling": max(own["sampling"] for own in each)}
        rollout = {name: (self.lag + 1) * size for name, size in one.items()}
        if self.config.mesh.sampler_devices:
            return Memory(index, sampler | rollout, learner | update)
        in_flight = {name: self.lag * size for name, size in one.items() if self.lag}
        return Memory(learner | sampler | index, rollout, update | in_flight)

    def _needed(self, memory: Memory, phase: dict[str, float]) -> float:
        """An index of unknown size is left all the room that it may take."""
        unknown = int(SHARE_OF_MEMORY * self.backend.memory) if self._index() is None else 0
        return sum(memory.always.values()) + unknown + sum(phase.values())

    def memory(self) -> Memory:
        """Of all the models, which update one at a time."""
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
        """The config's, or else `light` if that leaves room for an ample pack, and else `full`."""
        if (given := self.config.model.remat) != AUTO:
            return given
        if not self.backend.memory:
            return "light"
        tokens = max(self._packs_with("full"))
        if self.config.learner.pack_tokens == AUTO:
            tokens = min(tokens, max(_AMPLE_PACK, self.max_length))
        fits = self._update_needs("light", tokens) <= USABLE * self.backend.memory
        return "light" if fits else "full"

    @cached_property
    def pack_tokens(self) -> tuple[int, ...]:
        """The config's or the device's, and as many larger ones as the longest call needs."""
        return self._packs_with(self.remat)

    def _packs_with(self, remat: str) -> tuple[int, ...]:
        given = self.config.learner.pack_tokens
        if given == AUTO:
            given = self.backend.pack_tokens(self._work, partial(self._update_needs, remat))
        sizes = list(given)
        while max(sizes) < self.max_length:
            sizes.append(round_up(min(max(sizes) * 3 // 2, self.max_length), 256))
        return tuple(sizes)

    @cached_property
    def sampler_sizes(self) -> Sizes:
        given: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key in Sizes._fields
            if (value := self.config.sampler[key]) != AUTO
        }

        def needs(sizes: Sizes) -> float:
            """The others' pools grow with this one's, each in proportion to its demand."""
            pools: Any = (sizes.pool_tokens * peer._demand / self._demand for peer in self.peers)
            memory = self._memory(
                [sizes._replace(pool_tokens=n)._replace(**given) for n in pools], {}
            )
            return self._needed(memory, memory.rollout)

        pool = given.get("pool_tokens")
        return self.backend.sampler_sizes(self._work, needs, pool)._replace(**given)

    def sizes(self) -> dict[str, Any]:
        """Returns the sampler's sizes and, for a model that is trained, the update's."""
        update = {"pack_tokens": self.pack_tokens, "remat": self.remat} if self.trained else {}
        return self.sampler_sizes._asdict() | update

    @property
    def _demand(self) -> int:
        """The tokens of one longest call of each of its roles."""
        return sum(r.max_prompt_tokens + r.max_tokens for r in self._roles) or self.max_length

    def cramped(self) -> str:
        """What to do if the memory leaves so small a pool that few calls decode together."""
        chosen = self.config.sampler.pool_tokens != AUTO or not self.backend.memory
        if chosen or all(p.sampler_sizes.pool_tokens >= 4 * p.max_length for p in self.peers):
            return ""
        return (
            "The KV pool has room for only a few calls, so decoding will be slow. On a GPU, set "
            "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95. Or raise mesh.tensor, or set mesh.sampler_devices"
        )

    def fused_attention(self) -> dict[str, bool]:
        """Where a fused kernel is in use. On a device, that follows a trial of the kernel."""
        return self.backend.fused_attention(self._work)

    def sampler_settings(self, vocab: int, stop_ids: tuple[int, ...]) -> SamplerSettings:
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
        """In 16 bits, or with a lag, the sampler's distribution is not quite the trainer's."""
        if (given := self.config.loss.importance_cap) != AUTO:
            return given
        return _IMPORTANCE_CAP if self.dtype != jnp.float32 or self.config.rollout.lag else 0.0

    def pass_settings(self, vocab: int) -> PassSettings:
        config = self.config
        # Only a run that trains may import the rule, which another's run folder could name.
        objective = Objective() if self._needs is None else Objective.of(config.loss)
        return PassSettings(
            self.arch,
            vocab,
            self.dtype,
            self.remat,
            self.backend.tree_attention(self._work),
            self.backend.logit_rows,
            LossSettings(
                objective, config.loss.kl_estimator, self.importance_cap, config.critic.clip
            ),
            self.lora,
            self.backend.grouped_product(self._work),
            config.model.replay_routing,
        )

    def layout(self, dtype: Any) -> Params:
        """The shape, type and sharding of the whole model's weights."""
        shapes = param_shapes(self.arch)
        return jax.tree.map(
            lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=to),
            shapes,
            param_shardings(shapes, self.arch, self.mesh),
        )


def _compute_type(given: str, arch: Architecture, backend: Backend) -> Any:
    if given == "float16" and not arch.fits_float16:
        raise UserError(
            "This family overflows in float16. Set model.dtype to auto, bfloat16 or float32."
        )
    return jnp.dtype(backend.usual_dtype(arch) if given == AUTO else given)


def _sum(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        total |= {name: total.get(name, 0) + size for name, size in part.items()}
    return total
