"""The sampler: a replica for each group of devices, all decoding at once."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from jaxagents.distributed import hosts
from jaxagents.models.decoder import Params
from jaxagents.models.lora import overlay
from jaxagents.models.sharding import on_replica, replica_meshes
from jaxagents.sampling.programs import SamplerSettings, unstack
from jaxagents.sampling.replica import Replica, Weights
from jaxagents.sampling.transfer import moved
from jaxagents.support.stopwatch import dispatch
from jaxagents.types.engine import Completion, Request
from jaxagents.types.errors import UserError

# Samplers launch from several threads, and collectives must start in one order everywhere.
_LAUNCHING = threading.Lock()


class Sampler:
    def __init__(
        self,
        settings: SamplerSettings,
        mesh: Mesh,
        replica: Callable[..., Replica] = Replica,
        source: Mesh | None = None,
    ) -> None:
        """`source` has the devices that published weights are on, if those are others."""
        if settings.max_length > settings.pool_tokens:
            raise UserError(
                f"sampler.pool_tokens is {settings.pool_tokens}, but one call may need "
                f"{settings.max_length} tokens. Raise it, or lower the roles' token limits."
            )
        self.counts: Counter[str] = Counter()
        """Tokens of each kind since the last reset."""
        self.settings, self._mesh, self._source = settings, mesh, source or mesh
        self._kind = replica
        self._launching: Any = _LAUNCHING if mesh.shape["tensor"] > 1 else nullcontext()
        self._replicas = [replica(settings, part, self.counts) for part in replica_meshes(mesh)]

    def fork(self) -> "Sampler":
        """One with a pool of its own, which shares the weights that this one has now."""
        other = Sampler(self.settings, self._mesh, self._kind, self._source)
        for theirs, ours in zip(other._replicas, self._replicas, strict=True):
            theirs.weights = dict(ours.weights)
        return other

    def publish(self, weights: Mapping[str, Params], base: str | None = None) -> None:
        """Casts and reshards weights by name, device to device. What old ones cached is dropped.

        With `base`, they are all the adapters on the weights of that name. They share its arrays,
        and they and it decode as one batch.
        """
        if base is None:
            for name, params in weights.items():
                for replica, own in self._spread(params):
                    replica.weights[name] = Weights(name, own)
        elif weights:
            for replica, own in self._spread(*weights.values()):
                joined = Weights(base, overlay(replica.weights[base].params, own), tuple(weights))
                replica.weights |= dict.fromkeys((base, *weights), joined)

    def _spread(self, *parts: Params) -> list[tuple[Replica, Params]]:
        self.reset()
        arch, dtype, apart = self.settings.arch, self.settings.dtype, self._source != self._mesh
        if apart:
            hosts.barrier()  # A collective that waited for a host would hold up decoding.
        with self._launching:
            if apart:
                parts = tuple(moved(one, arch, dtype, self._source, self._mesh) for one in parts)
            if not self._replicas:
                return []
            weights = dispatch("publish", unstack, arch, self._mesh, dtype, *parts)
            if apart:
                jax.block_until_ready(weights)
        return [
            (replica, jax.tree.map(partial(on_replica, replica=replica.mesh), weights))
            for replica in self._replicas
        ]

    def withdraw(self, names: Sequence[str]) -> None:
        """Frees these weights and the pool, so that an update can use their memory."""
        for replica in self._replicas:
            for name in names:
                replica.weights.pop(name, None)
            replica.free_pool()

    def submit(self, request: Request) -> None:
        length = len(request.prompt) + request.max_tokens
        if not request.prompt or request.max_tokens < 1 or length > self.settings.max_length:
            raise UserError(
                f"A call needs a prompt and room for a reply within {self.settings.max_length} "
                f"tokens, but has {len(request.prompt)} + {request.max_tokens}."
            )
        self._replica_of(request).waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Stops sampling a submitted request, which `advance` then never returns."""
        self._replica_of(request).cancel(request)

    def _replica_of(self, request: Request) -> Replica:
        return self._replicas[request.tree_index % len(self._replicas)]

    def advance(self) -> list[tuple[Request, Completion]]:
        finished = []
        with self._launching:
            for replica in self._replicas:
                replica.launch()
            for replica in self._replicas:
                finished += replica.collect()
                if self.settings.runs_ahead:
                    replica.launch()
        return finished

    def reset(self) -> None:
        self.counts.clear()
        for replica in self._replicas:
            replica.reset()
