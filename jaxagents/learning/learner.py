"""One update: packs the loss table, sums its gradient over the packs, and steps the optimizer."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxagents.credit.rules import loss_positions
from jaxagents.credit.table import Target
from jaxagents.distributed import hosts
from jaxagents.learning import passes
from jaxagents.learning.loss_scaling import largest_weight, loss_scales, unscaled
from jaxagents.learning.losses import StopGradient
from jaxagents.learning.optimizer import Optimizer, TrainState
from jaxagents.learning.packing import Depth, Pack, Sets, Trie, build_tries, sets_of, to_pack
from jaxagents.learning.passes import PassSettings
from jaxagents.learning.prepared import PreparedPack, UpdateStats
from jaxagents.learning.sequence_level import loss_and_derivatives
from jaxagents.learning.streams import Stream
from jaxagents.models.buckets import fitting
from jaxagents.models.decoder import Params
from jaxagents.models.lora import overlay
from jaxagents.models.sharding import (
    by_row,
    from_each_host,
    own_rows,
    param_shardings,
    replicated,
)
from jaxagents.support.stopwatch import dispatch
from jaxagents.types.tree import Call

ScorePack = Callable[[Pack], jax.Array]
"""This stands for fixed weights. It gives each row of a pack its score, [tries, rows]."""

Reference = ScorePack | Mapping[Call, np.ndarray]
"""This is the KL term's reference, or the log-probs that it has already given to every call."""

Minibatch = Sequence[PreparedPack]
"""These packs make one step of the optimizer."""


class Programs(NamedTuple):
    """Holds a learner's jitted functions. Most are those of `passes`, with settings bound."""

    score: Any
    accumulate: Any
    zeros: Any
    start: Any
    init: Any
    apply: Any
    state_layout: TrainState
    """This has the shape, type and sharding of every array in the state."""


@cache
def programs(settings: PassSettings, optimizer: Optimizer, mesh: Mesh) -> Programs:
    """Returns the jitted functions, with the sharding of every result pinned."""
    params = passes.trained_shapes(settings)
    shapes = TrainState(params, jax.eval_shape(optimizer.init, params))
    whole, rows = replicated(mesh), by_row(mesh)
    weight_shapes = {(path[-1], leaf.shape) for path, leaf in jax.tree.leaves_with_path(params)}

    def sharding(path: tuple, leaf: Any) -> Any:
        """Shards what has the name and the shape of a weight as that weight. The rest is small."""
        if (path[-1], leaf.shape) not in weight_shapes:
            return whole
        return param_shardings({path[-1].key: leaf}, settings.arch, mesh)[path[-1].key]

    state = jax.tree.map_with_path(sharding, shapes)
    return Programs(
        score=jax.jit(partial(passes.score, settings, mesh), out_shardings=rows),
        accumulate=jax.jit(
            partial(passes.accumulate, settings, mesh),
            static_argnums=0,
            donate_argnums=2,
            out_shardings=(state.params, whole, rows),
        ),
        zeros=jax.jit(lambda: jax.tree.map(jnp.zeros_like, params), out_shardings=state.params),
        start=jax.jit(partial(passes.starting_params, settings), out_shardings=state.params),
        init=jax.jit(optimizer.init, out_shardings=state.optimizer),
        apply=jax.jit(optimizer.apply, donate_argnums=0, out_shardings=(state, whole)),
        state_layout=jax.tree.map(lambda leaf, to: leaf.update(sharding=to), shapes, state),
    )


class Learner:
    """Scores calls and takes gradient steps, for one model's shape on one mesh.

    It holds no weights. With several hosts, each gives its own targets or calls, and all must call
    the same methods in the same order.

    Args:
        buckets: The lengths that a pack may have. Each is one compiled program.
        stream: Feeds packs to the devices.
    """

    def __init__(
        self,
        settings: PassSettings,
        optimizer: Optimizer,
        mesh: Mesh,
        buckets: Sequence[int],
        stream: Stream | None = None,
    ) -> None:
        self.programs = programs(settings, optimizer, mesh)
        self._settings, self.mesh, self.buckets = settings, mesh, buckets
        self._stream = stream or Stream()
        self.all_gather = partial(hosts.all_gather, among=hosts.of(mesh))
        """This gathers a value from each of the hosts that learn."""
        self.packing_seconds = 0.0

    def init(self, params: Params) -> TrainState:
        """Returns the state in which these weights begin to be trained."""
        return TrainState(params, self.programs.init(params))

    def scorer(self, params: Params) -> ScorePack:
        """Returns a scorer for weights that did not sample, and so go by their own router."""
        return partial(self._without_routes, params)

    def _without_routes(self, params: Params, pack: Pack) -> jax.Array:
        return self.programs.score(params, pack._replace(routes=None))

    def score(self, scorer: ScorePack, calls: Sequence[Call]) -> dict[Call, np.ndarray]:
        """Returns a score for each token of each reply. Forced tokens have zero."""
        scores = {call: np.zeros(len(call.reply.ids)) for call in calls}
        targets = [Target(call) for call in scores if loss_positions(call)]
        for pack in dispatch("annotate", self._prepare, targets, None, scorer):
            rows = (row for trie in pack.tries for row in trie.rows)
            for row, value in zip(rows, pack.real_rows(pack.inputs.old).tolist(), strict=True):
                scores[row.target.call][row.position] = value
        return scores

    def minibatches(
        self,
        targets: Sequence[Target],
        params: Params,
        reference: Reference | None = None,
        count: int = 1,
        epochs: int = 1,
    ) -> Sequence[Minibatch]:
        """Returns a minibatch for each optimizer step. `params` are the whole weights before any.

        A single step needs no pass for old log-probs, as its own are the same.
        """
        trees_of_hosts = self.all_gather([*{target.tree_index for target in targets}])
        parts = _split(targets, count, trees_of_hosts)
        old = partial(self.programs.score, params) if len(parts) * epochs > 1 else None
        return [self.prepare(part, reference, old) for part in parts] * epochs

    def update(
        self,
        state: TrainState,
        minibatches: Sequence[Minibatch],
        rate: Any,
        base: Params | None = None,
    ) -> tuple[TrainState, UpdateStats]:
        """Takes an optimizer step for each minibatch. It consumes the buffers of `state`.

        If `state` holds an adapter, `base` is the model that it goes on.
        """
        results = []
        for minibatch in minibatches:
            grads, losses = self.gradient(state.params, minibatch, base)
            rates = jax.tree.map(np.float32, rate)
            state, norm = dispatch("optimizer", self.programs.apply, state, grads, rates)
            del grads
            results.append((losses, norm))
        packs = dict.fromkeys(pack for minibatch in minibatches for pack in minibatch)
        # Only now does the host wait for the devices.
        return state, UpdateStats.of(jax.device_get(results), list(packs))

    def prepare(
        self,
        targets: Sequence[Target],
        reference: Reference | None = None,
        old: ScorePack | None = None,
    ) -> list[PreparedPack]:
        """Packs targets, and scores them under the fixed weights that their loss needs."""
        if not any(self.all_gather(any(target.kl_weight for target in targets))):
            reference = None
        if old is None and reference is None:
            return self._prepare(targets, None, None)
        return dispatch("reference", self._prepare, targets, reference, old)

    def _prepare(
        self, targets: Sequence[Target], reference: Reference | None, old: ScorePack | None
    ) -> list[PreparedPack]:
        def prepared(packed: tuple[list[Trie], Pack]) -> PreparedPack:
            tries, on_host = packed
            pack = from_each_host(on_host, self.mesh)
            old_scores = old(pack) if old else None
            if isinstance(reference, Mapping):
                known = np.zeros_like(on_host.rows.advantage)
                for scores, trie in zip(known, tries, strict=False):
                    listed = [reference[row.target.call][row.position] for row in trie.rows]
                    scores[: len(listed)] = listed
                reference_scores = from_each_host(known, self.mesh)
            else:
                reference_scores = reference(pack) if reference else None
            inputs = StopGradient(old_scores, reference_scores)
            rows = on_host.rows._replace(allowed=None)
            return PreparedPack(tries, pack, inputs, rows, self._expert_load(on_host))

        # The host lays each pack out while the devices score the one before.
        return self._stream.map(prepared, self.packs(targets))

    def _expert_load(self, pack: Pack) -> np.ndarray | None:
        """Returns how many tokens the sampler sent to each expert, [layers, experts]."""
        if not (experts := self._settings.arch.experts):
            return None
        layers = np.moveaxis(pack.routes, 2, 0)
        return np.stack([np.bincount(ids[ids >= 0], minlength=experts.total) for ids in layers])

    def packs(self, targets: Sequence[Target]) -> Iterator[tuple[list[Trie], Pack]]:
        """Yields this host's packs. All hosts agree on the shape of each."""
        start, arch = time.thread_time(), self._settings.arch
        count = len(own_rows(self.mesh))
        tries = build_tries(targets, self.buckets, count, bool(arch.delta))
        dispatches = [tries[first : first + count] for first in range(0, len(tries), count)]
        needed = list(map(_shapes_of, dispatches))
        self.packing_seconds += time.thread_time() - start
        of_hosts = zip_longest(*self.all_gather(needed), fillvalue=_shapes_of([]))
        for index, shapes in enumerate(of_hosts):
            start = time.thread_time()
            packed = tries[index * count : (index + 1) * count]  # Another host may have more.
            size, depth, *sets = map(max, zip(*shapes, strict=True))
            pack = to_pack(packed, count, [fitting(size, self.buckets)], Sets(*sets), arch)
            if bucket := self._settings.attention.depth_bucket(depth):
                pack = pack._replace(depth=Depth(bucket))
            self.packing_seconds += time.thread_time() - start
            yield packed, pack

    def gradient(
        self, params: Params, minibatch: Minibatch, base: Params | None = None
    ) -> tuple[Params, list[Any]]:
        """Returns the gradient summed over the packs, and the parts that add up to the loss."""
        settings = self._settings
        rows = (row for pack in minibatch for trie in pack.tries for row in trie.rows)
        with_entropy = any(self.all_gather(any(row.target.entropy_weight for row in rows)))
        is_sequence_level = settings.loss.objective.is_sequence_level and not settings.critic
        losses = []
        if is_sequence_level and minibatch:
            losses.append(self._take_sequence_loss(overlay(base, params), minibatch))

        def add_pack(scale: Any, grads: Params, pack: PreparedPack) -> tuple[Params, tuple]:
            grads, loss, scores = self.programs.accumulate(
                with_entropy, params, grads, pack.pack, pack.inputs, base, scale
            )
            return grads, (loss, *scores)

        def summed(scale: Any = None) -> tuple[Params, list[tuple]]:
            add = partial(add_pack, scale)
            return dispatch("gradient", self._stream.sum, add, minibatch, self.programs.zeros)

        if settings.dtype == jnp.float16:
            grads, results = self._with_loss_scale(summed, minibatch)
        else:
            grads, results = summed()
        for pack, (loss, log_probs, clipped) in zip(minibatch, results, strict=True):
            losses.append(loss)
            pack.log_probs.append(log_probs)
            if not is_sequence_level:
                pack.clipped.append(clipped)
        return grads, losses

    def _with_loss_scale(
        self, summed: Callable[[Any], tuple[Params, list[tuple]]], minibatch: Minibatch
    ) -> tuple[Params, list[tuple]]:
        """Sums the gradient at the largest loss scale at which it is finite, or else the least."""
        weight = max(self.all_gather(largest_weight([pack.rows for pack in minibatch])))
        scales = loss_scales(weight)
        while True:
            scale = scales.pop(0)
            grads, results = summed(scale)
            grads, is_finite = unscaled(grads, scale)
            if is_finite or not scales:
                return grads, results
            del grads  # Two gradients may not fit.

    def _take_sequence_loss(self, params: Params, minibatch: Minibatch) -> float:
        """Gives each pack its dL/dlogp, and returns the rule's loss over all hosts."""
        score = partial(self.programs.score, params)
        scores = dispatch("reference", self._stream.map, score, [pack.pack for pack in minibatch])
        loss, derivatives, clips = loss_and_derivatives(self._settings.loss, minibatch, scores)
        for pack, derivative, clipped in zip(minibatch, derivatives, clips, strict=True):
            pack.inputs = pack.inputs._replace(d_log_prob=from_each_host(derivative, self.mesh))
            pack.clipped.append(clipped)
        return sum(self.all_gather(loss))


def _shapes_of(tries: Sequence[Trie]) -> tuple[int, ...]:
    """Returns what a pack needs for these tries: its length, its depth, and then its `Sets`."""
    size = max((trie.size for trie in tries), default=0)
    depth = max((max(trie.positions) + 1 for trie in tries), default=0)
    return size, depth, *sets_of(tries)


def _split(
    targets: Sequence[Target], minibatches: int, trees_of_hosts: list[list[int]]
) -> list[list[Target]]:
    """Deals whole trees out, and scales weights so that each part estimates the whole loss."""
    trees = sorted({index for indices in trees_of_hosts for index in indices})
    count = min(minibatches, len(trees))
    if count == 1:
        return [list(targets)]
    part_of = {tree_index: index % count for index, tree_index in enumerate(trees)}
    parts: list[list[Target]] = [[] for _ in range(count)]
    names = ("policy_weight", "kl_weight", "entropy_weight", "imitation_weight", "value_weight")
    for target in targets:
        scaled = {name: getattr(target, name) * count for name in names}
        parts[part_of[target.tree_index]].append(replace(target, **scaled))
    return parts
