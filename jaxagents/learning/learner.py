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

from jaxagents.credit.rules import decided
from jaxagents.credit.table import Target
from jaxagents.distributed import hosts
from jaxagents.learning import passes
from jaxagents.learning.loss_scaling import largest_weight, loss_scales, unscaled
from jaxagents.learning.losses import Fixed
from jaxagents.learning.optimizer import Optimizer, TrainState
from jaxagents.learning.packing import Depth, Pack, Sets, Trie, build_tries, sets_of, to_pack
from jaxagents.learning.passes import PassSettings
from jaxagents.learning.prepared import Prepared, UpdateStats
from jaxagents.learning.sequences import slopes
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
    to_this_host,
)
from jaxagents.support.stopwatch import dispatch
from jaxagents.types.tree import Call

ScorePack = Callable[[Pack], jax.Array]
"""Fixed weights, as a function from a pack to each row's score."""

Anchor = ScorePack | Mapping[Call, np.ndarray]
"""The KL term's reference, or the log-probs that it has already given to every call."""


class Programs(NamedTuple):
    score: Any
    accumulate: Any
    zeros: Any
    start: Any
    init: Any
    apply: Any
    state_layout: TrainState
    """The shape, type and sharding of every array in the state."""


@cache
def programs(settings: PassSettings, optimizer: Optimizer, mesh: Mesh) -> Programs:
    """The jitted functions, with the sharding of every result pinned."""
    params = passes.trained_shapes(settings)
    shapes = TrainState(params, jax.eval_shape(optimizer.init, params))
    state = param_shardings(shapes, settings.arch, mesh)
    whole, rows = replicated(mesh), by_row(mesh)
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
        state_layout=jax.tree.map(
            lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to),
            shapes,
            state,
        ),
    )


class Learner:
    def __init__(
        self,
        settings: PassSettings,
        optimizer: Optimizer,
        mesh: Mesh,
        buckets: Sequence[int],
        stream: Stream | None = None,
    ) -> None:
        self.programs = programs(settings, optimizer, mesh)
        self._mesh, self._arch = mesh, settings.arch
        self._loss, self._is_critic = settings.loss, settings.critic
        self._attention = settings.attention
        self._scales_loss = settings.dtype == jnp.float16
        self._buckets = buckets
        self._stream = stream or Stream()
        self.share = partial(hosts.all_gather, among=hosts.of(mesh))
        """Among the hosts that learn. Each gives its own targets to every method, in step."""
        self.packing_seconds = 0.0

    def init(self, params: Params) -> TrainState:
        return TrainState(params, self.programs.init(params))

    def scorer(self, params: Params) -> ScorePack:
        """For other weights than the sampler's, which go by their own router."""
        return partial(self._without_routes, params)

    def _without_routes(self, params: Params, pack: Pack) -> jax.Array:
        return self.programs.score(params, pack._replace(routes=None))

    def score(self, scorer: ScorePack, calls: Sequence[Call]) -> dict[Call, np.ndarray]:
        """A score for each token of each reply. Forced tokens have zero."""
        scores = {call: np.zeros(len(call.reply.ids)) for call in calls}
        targets = [Target(call) for call in scores if decided(call)]
        for tries, _, _, (result,) in dispatch("annotate", self._scored_packs, targets, [scorer]):
            for trie, row in zip(tries, to_this_host(result).tolist(), strict=False):
                for (target, index, _), value in zip(trie.rows, row, strict=False):
                    scores[target.call][index] = value
        return scores

    def update(
        self,
        state: TrainState,
        targets: Sequence[Target],
        rate: Any,
        *,
        base: Params | None = None,
        anchor: Anchor | None = None,
        minibatches: int = 1,
        epochs: int = 1,
        make_room: Callable[[], None] = lambda: None,
    ) -> tuple[TrainState, UpdateStats]:
        """Consumes `state`. With no targets it is returned as it is.

        `make_room` is called just before the gradient takes its memory.
        """
        parts = _split(targets, minibatches, self.share([*{t.tree_index for t in targets}]))
        several = len(parts) * epochs > 1
        old = partial(self.programs.score, overlay(base, state.params)) if several else None
        batches = [self.prepare(part, anchor, old) for part in parts]
        make_room()
        results = []
        for batch in batches * epochs:
            grads, losses = self.gradient(state.params, batch, base)
            state, norm = dispatch(
                "optimizer", self.programs.apply, state, grads, jax.tree.map(np.float32, rate)
            )
            del grads
            results.append((losses, norm))
        # Only now does the host wait for the devices.
        return state, UpdateStats.of(
            jax.device_get(results), [p for batch in batches for p in batch]
        )

    def prepare(
        self,
        targets: Sequence[Target],
        anchor: Anchor | None = None,
        old: ScorePack | None = None,
    ) -> list[Prepared]:
        """Packs targets, and scores them under the fixed weights that their loss needs."""
        anchor = anchor if any(self.share(any(t.kl_weight for t in targets))) else None
        scored = partial(self._scored_packs, targets, [old, anchor])
        packs = dispatch("reference", scored) if old or anchor is not None else scored()
        return [
            Prepared(
                tries,
                pack,
                Fixed(*scores),
                on_host.rows._replace(allowed=None),
                self._load(on_host),
            )
            for tries, on_host, pack, scores in packs
        ]

    def _load(self, pack: Pack) -> np.ndarray | None:
        """[layers, experts]: the tokens that the sampler sent to each."""
        if not (experts := self._arch.experts):
            return None
        layers = np.moveaxis(pack.routes, 2, 0)
        return np.stack([np.bincount(one[one >= 0], minlength=experts.total) for one in layers])

    def _scored_packs(
        self, targets: Sequence[Target], scorers: Sequence[Anchor | None]
    ) -> list[tuple[list[Trie], Pack, Pack, list[Any]]]:
        """Tries, their pack on the host and on the devices, and what each scorer makes of it."""

        def score(packed: tuple[list[Trie], Pack]) -> tuple:
            pack = from_each_host(packed[1], self._mesh)
            return *packed, pack, [scores_of(scorer, *packed, pack) for scorer in scorers]

        def scores_of(scorer: Anchor | None, tries: list[Trie], on_host: Pack, pack: Pack) -> Any:
            if not isinstance(scorer, Mapping):
                return scorer and scorer(pack)
            known = np.zeros_like(on_host.rows.advantage)
            for row, trie in zip(known, tries, strict=False):
                row[: len(trie.rows)] = [scorer[one.call][index] for one, index, _ in trie.rows]
            return from_each_host(known, self._mesh)

        # The host lays each pack out while the devices score the one before.
        return self._stream.map(score, self._packs(targets))

    def _packs(self, targets: Sequence[Target]) -> Iterator[tuple[list[Trie], Pack]]:
        """Each host packs its own targets, and all agree on the shape of each dispatch."""
        start, count = time.thread_time(), len(own_rows(self._mesh))
        tries = build_tries(targets, self._buckets, count, bool(self._arch.delta))
        dispatches = [tries[first : first + count] for first in range(0, len(tries), count)]
        needed = list(map(_shapes_of, dispatches))
        self.packing_seconds += time.thread_time() - start
        for number, shapes in enumerate(zip_longest(*self.share(needed), fillvalue=_shapes_of([]))):
            start = time.thread_time()
            size, depth, *sets = map(max, zip(*shapes, strict=True))
            some = dispatches[number] if number < len(dispatches) else []
            pack = to_pack(some, count, [fitting(size, self._buckets)], Sets(*sets), self._arch)
            if bucket := self._attention.depth_bucket(depth):
                pack = pack._replace(depth=Depth(bucket))
            self.packing_seconds += time.thread_time() - start
            yield some, pack

    def gradient(
        self, params: Params, batch: Sequence[Prepared], base: Params | None = None
    ) -> tuple[Params, list[Any]]:
        """The summed gradient, and the parts of the loss."""
        own = any(row[0].entropy_weight for p in batch for t in p.tries for row in t.rows)
        with_entropy = any(self.share(own))
        by_sequence = self._loss.objective.is_sequence_level and not self._is_critic
        of_rule = [self._set_slopes(overlay(base, params), batch)] if by_sequence and batch else []

        def add_pack(scale: Any, grads: Params, prepared: Prepared) -> tuple[Params, tuple]:
            grads, loss, scores = self.programs.accumulate(
                with_entropy, params, grads, prepared.pack, prepared.fixed, base, scale
            )
            return grads, (loss, *scores)

        def summed(scale: Any = None) -> tuple[Params, list[tuple]]:
            add = partial(add_pack, scale)
            return dispatch("gradient", self._stream.sum, add, batch, self.programs.zeros)

        grads, results = self._with_loss_scale(summed, batch) if self._scales_loss else summed()
        for prepared, (_, log_probs, clipped) in zip(batch, results, strict=True):
            prepared.log_probs.append(log_probs)
            if not by_sequence:
                prepared.clipped.append(clipped)
        return grads, [*(loss for loss, _, _ in results), *of_rule]

    def _with_loss_scale(
        self, summed: Callable[[Any], tuple[Params, list[tuple]]], batch: Sequence[Prepared]
    ) -> tuple[Params, list[tuple]]:
        """Sums the gradient at the largest loss scale at which it is finite, or else the least."""
        weight = max(self.share(largest_weight([prepared.rows for prepared in batch])))
        scales = loss_scales(weight)
        while True:
            grads, results = summed(scale := scales.pop(0))
            grads, is_finite = unscaled(grads, scale)
            if is_finite or not scales:
                return grads, results
            del grads  # Two gradients may not fit.

    def _set_slopes(self, params: Params, batch: Sequence[Prepared]) -> float:
        """The scoring pass of a sequence-level rule. Returns its loss over all hosts."""
        score = partial(self.programs.score, params)
        scores = dispatch("reference", self._stream.map, score, [one.pack for one in batch])
        loss, derivatives, clips = slopes(self._loss, batch, scores)
        for one, slope, clipped in zip(batch, derivatives, clips, strict=True):
            one.fixed = one.fixed._replace(slope=from_each_host(slope, self._mesh))
            one.clipped.append(clipped)
        return sum(self.share(loss))


def _shapes_of(tries: Sequence[Trie]) -> tuple[int, ...]:
    """Returns what a pack needs for these tries: its length, its depth, and then its `Sets`."""
    size = max((trie.size for trie in tries), default=0)
    depth = max((max(trie.positions) + 1 for trie in tries), default=0)
    return size, depth, *sets_of(tries)


def _split(
    targets: Sequence[Target], minibatches: int, of_hosts: list[list[int]]
) -> list[list[Target]]:
    """Deals whole trees out, and scales weights so that each part estimates the whole loss."""
    trees = sorted({index for own in of_hosts for index in own})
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
