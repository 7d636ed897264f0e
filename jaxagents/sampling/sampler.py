"""Defines the engines that sample on this job's devices, for one model and for several."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from jaxagents.config.roles import WeightsName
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
    """Samples from one model, with a replica on each tensor group of devices. It is an `Engine`.

    The caller publishes weights, submits requests, and calls `advance` until all have come back.

    Args:
        settings: The model's shape, and the sizes of the pool and the batches.
        mesh: The devices that sample.
        replica: Makes each replica. The benchmarks give subclasses.
        source: The devices that published weights are on, if those are others.
    """

    def __init__(
        self,
        settings: SamplerSettings,
        mesh: Mesh,
        replica: Callable[..., Replica] = Replica,
        source: Mesh | None = None,
    ) -> None:
        if settings.max_length > settings.pool_tokens:
            raise UserError(
                f"sampler.pool_tokens is {settings.pool_tokens}, but one call may need "
                f"{settings.max_length} tokens. Raise it, or lower the roles' token limits."
            )
        self.counts: Counter[str] = Counter()
        """Tokens of each kind since the last reset."""
        self.settings = settings
        self._mesh = mesh
        self._source = source or mesh
        self._make_replica = replica
        self._launching: Any = _LAUNCHING if mesh.shape["tensor"] > 1 else nullcontext()
        self._replicas = [replica(settings, part, self.counts) for part in replica_meshes(mesh)]

    def fork(self) -> "Sampler":
        """Returns a sampler with a pool of its own, which shares the weights that this has now."""
        fork = Sampler(self.settings, self._mesh, self._make_replica, self._source)
        for new, replica in zip(fork._replicas, self._replicas, strict=True):
            new.weights = dict(replica.weights)
        return fork

    def publish(self, weights: Mapping[str, Params], base: str | None = None) -> None:
        """Casts and reshards weights by name, device to device. Cached prefixes are dropped.

        With `base`, they are all the adapters on the weights of that name. They share its arrays,
        and they and it decode as one batch.
        """
        if base is None:
            for name, params in weights.items():
                for replica, copy in self._copies(params):
                    replica.weights[name] = Weights(name, copy)
        elif weights:
            for replica, copy in self._copies(*weights.values()):
                joined = Weights(base, overlay(replica.weights[base].params, copy), tuple(weights))
                replica.weights |= dict.fromkeys((base, *weights), joined)

    def _copies(self, *parts: Params) -> list[tuple[Replica, Params]]:
        """Resets the sampler, and returns each replica with its copy of `unstack(*parts)`."""
        self.reset()
        arch, dtype = self.settings.arch, self.settings.dtype
        if is_apart := self._source != self._mesh:
            hosts.barrier()  # A collective that waited for a host would hold up decoding.
        with self._launching:
            if is_apart:
                parts = tuple(moved(part, arch, dtype, self._source, self._mesh) for part in parts)
            if not self._replicas:
                return []
            weights = dispatch("publish", unstack, arch, self._mesh, dtype, *parts)
            if is_apart:
                jax.block_until_ready(weights)
        return [
            (replica, jax.tree.map(partial(on_replica, replica=replica.mesh), weights))
            for replica in self._replicas
        ]

    def withdraw(self, names: Sequence[str]) -> None:
        """Frees these weights and the pool, so that an update can use their memory."""
        for replica in self._replicas:
            replica.withdraw(names)

    def submit(self, request: Request) -> None:
        """Queues a request. Those of one tree go to one replica, where they share prefixes."""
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
        """Decodes some steps on every replica, and returns the requests that finished."""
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
        """Forgets all requests, counts and cached prefixes."""
        self.counts.clear()
        for replica in self._replicas:
            replica.reset()


class MultiModelSampler:
    """Samples from several models, with a `Sampler` for each on the same devices."""

    def __init__(self, by_model: Mapping[str, Sampler]) -> None:
        self._by_model = by_model

    @property
    def counts(self) -> Counter[str]:
        """Returns the token counts of all the models together."""
        return sum((sampler.counts for sampler in self._by_model.values()), Counter())

    def fork(self) -> "MultiModelSampler":
        """Returns an engine with a fork of each model's sampler."""
        return MultiModelSampler({key: sampler.fork() for key, sampler in self._by_model.items()})

    def publish(self, weights: Mapping[str, Params], base: str | None = None) -> None:
        """Gives each model's sampler the weights whose names belong to that model."""
        for key, sampler in self._by_model.items():
            of_model = {
                name: params for name, params in weights.items() if WeightsName(name).model == key
            }
            sampler.publish(of_model, base)

    def withdraw(self, names: Sequence[str]) -> None:
        """Frees these weights, and the pools of all the models."""
        for sampler in self._by_model.values():
            sampler.withdraw(names)

    def submit(self, request: Request) -> None:
        """Queues a request with the model that its weights belong to."""
        self._by_model[WeightsName(request.weights).model].submit(request)

    def cancel(self, request: Request) -> None:
        """Stops sampling a submitted request."""
        self._by_model[WeightsName(request.weights).model].cancel(request)

    def advance(self) -> list[tuple[Request, Completion]]:
        """Advances each model in turn, and returns the requests that finished."""
        return [pair for sampler in self._by_model.values() for pair in sampler.advance()]

    def reset(self) -> None:
        """Resets the sampler of every model."""
        for sampler in self._by_model.values():
            sampler.reset()
