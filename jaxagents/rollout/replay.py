"""Forking by replay.

An episode is a run of the team's function with a branch number for some of the plan's forks. A
call is known by its place in the program and by the branches taken at or before it. Episodes that
agree on those share the call: the first to arrive asks for it, and the rest are served. A fork
starts its other branches at once, so they all decode together.
"""

import asyncio
import copy
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jaxagents.config.roles import ENDPOINT
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.scheduler import Pending, Scheduler
from jaxagents.text.rendering import Renderer
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.engine import Completion, Request
from jaxagents.types.errors import Outage, UserError
from jaxagents.types.tree import Call, Place

Branches = frozenset[tuple[int, int]]
"""(fork, branch) pairs."""


Finish = Callable[[Completion], Call]


class Origin(NamedTuple):
    """The call at which an episode branched off."""

    role: str
    place: Place
    parents: Sequence[Call]


class Replay:
    """The calls and tool results of one tree."""

    def __init__(
        self,
        scheduler: Scheduler,
        config: RolloutConfig,
        renderer: Callable[[Vocabulary], Renderer],
        plan: Plan,
        key: tuple,
        tree_index: int,
        start_episode: Callable[[Branches], None] = lambda branches: None,
    ) -> None:
        self.scheduler, self.plan, self.key, self.tree_index = scheduler, plan, key, tree_index
        self.config, self.renderer = config, renderer
        self.tag: tuple[str, ...] = ()  # Orders the calls of replays that share their keys.
        self._start_episode = start_episode
        self.origins: dict[Branches, Origin] = {}
        self.places: dict[Call, Place] = {}
        self.turn_of: dict[Call, int] = {}
        """With `Plan.best_of`, how many calls of trained roles lie on the way to each such call."""
        self._served: dict[tuple[Place, Branches], tuple[Any, Any]] = {}
        self._turns: dict[Call, Counter[str]] = {}

    async def call(
        self,
        episode: Branches,
        place: Place,
        parents: Sequence[Call],
        request: Request,
        shown: Place = (),
    ) -> Call:
        """`shown` is the call's place in the tree, if that is not the one that it is known by."""
        turns: Counter[str] = Counter()
        for parent in parents:
            turns |= self._turns[parent]
        inherited = _branches_of(parents)
        branches = self._fork(episode, inherited, Origin(request.role, place, parents), turns)
        turn = None
        if self.plan.best_of and self.config.role(request.role).trained:
            turn = sum(count for role, count in turns.items() if self.config.role(role).trained)
            branches |= {pair for pair in episode if pair[0] == turn}

        def finish(done: Completion) -> Call:
            wanted = branches != inherited or not self.plan.train_forks_only
            call = Call(
                request.role,
                self.config.vocabulary(request.role).read(
                    self._seeded(request, place, branches)[1], done
                ),
                shown or place,
                tuple(parents),
                tuple(sorted(branches)),
                trained=wanted and self.config.role(request.role).trained,
                weights=request.weights,
                version=self.config.version,
                prompt=request.prompt,
                temperature=request.temperature,
                log_probs=tuple(done.log_probs),
                entropies=tuple(done.entropies),
                allowed=limits.along(done.ids)
                if (limits := request.choices or request.grammar)
                else (),
                trimmed=request.trimmed,
                inputs=request.inputs,
                kept=tuple(done.kept) if request.top_k or request.top_p < 1 else (),
                routes=tuple(done.routes),
            )
            self._turns[call] = turns + Counter([request.role])
            self.places[call] = place
            if turn is not None:
                self.turn_of[call] = turn
            return call

        ask = partial(self._ask, place, branches, request, finish)
        what = f"The call to {request.role!r}"
        served = self._serve(place, branches, what, request.inputs, ask)
        if isinstance(served, Pending):
            return await self.scheduler.wait_for(served)
        return served if isinstance(served, Call) else await self._result_of(served)

    def _ask(
        self, place: Place, branches: Branches, request: Request, finish: Finish
    ) -> Pending | asyncio.Task | Call:
        return self._sample(request, finish, place, branches)

    def _seeded(
        self, request: Request, place: Place, branches: Branches, salt: tuple = ()
    ) -> tuple[tuple, Request]:
        identity = (self.key, place, sorted(pair for pair in branches if pair[1]), *salt)
        seed = int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest())
        return identity, replace(request, seed=seed, tree_index=self.tree_index)

    def _sample(
        self, request: Request, finish: Finish, place: Place, branches: Branches, salt: tuple = ()
    ) -> Pending | asyncio.Task:
        identity, request = self._seeded(request, place, branches, salt)
        role = self.config.role(request.role)

        def checked(done: Completion) -> Call:
            if done.error:
                raise Outage(done.error)
            if role.trained and not (
                0 < len(done.ids) == len(done.log_probs) == len(done.entropies)
            ):
                message = (
                    f"{request.role!r} is trained, so its engine must give ids, "
                    f"and a log-prob and an entropy for each."
                )
                raise self.scheduler.crash(UserError(message))
            return finish(done)

        async def ask_endpoint() -> Call:
            return checked(await self.scheduler.remote(role, self.config.tool_timeout, request))

        if role.weights == ENDPOINT:
            return self.scheduler.spawn(_settled(ask_endpoint))
        pending = Pending(request, checked)
        self.scheduler.request((identity, self.tag), pending)
        return pending

    async def use(
        self,
        place: Place,
        parents: Sequence[Call],
        name: str,
        arguments: str,
        run: Callable[[], Awaitable[Any]],
    ) -> Any:
        """A tool's result. Each episode gets its own copy, which it may change."""

        async def copied() -> Any:
            return copy_of(await run())

        def start() -> asyncio.Task:
            return self.scheduler.spawn(_settled(copied))

        task = self._serve(place, _branches_of(parents), f"The use of {name!r}", arguments, start)
        return copy_of(await self._result_of(task))

    async def _result_of(self, task: asyncio.Task) -> Any:
        waiting = asyncio.shield(task)
        result, error = await (waiting if task.done() else self.scheduler.outside(waiting))
        if error:
            raise error
        return result

    def _fork(
        self, episode: Branches, branches: Branches, origin: Origin, turns: Counter[str]
    ) -> Branches:
        """The branches of a new call. Starts the episodes that its forks give rise to."""
        mine, role, first = dict(episode), origin.role, not origin.parents
        for index, fork in enumerate(self.plan.forks):
            if not (first if fork.role is None else (fork.role, fork.turn) == (role, turns[role])):
                continue
            # An episode that branched off beside this call only borrows it, and does not fork it.
            if index not in mine and episode <= branches:
                for branch in range(1, fork.width):
                    if (sibling := episode | {(index, branch)}) not in self.origins:
                        self.origins[sibling] = origin
                        self._start_episode(sibling)
            branches |= {(index, mine.get(index, 0))}
        return branches

    def _serve(
        self, place: Place, branches: Branches, what: str, inputs: Any, make: Callable[[], Any]
    ) -> Any:
        if (place, branches) not in self._served:
            self._served[place, branches] = ((what, inputs), make())
        seen, served = self._served[place, branches]
        if seen != (what, inputs):
            where = ".".join(map(str, place))
            raise self.scheduler.crash(
                UserError(
                    f"{what} at place {where} got other inputs when the team was replayed, so the "
                    "team is not deterministic. Move randomness, clocks and shared state into a "
                    "tool. With `after`, list every reply that decides the prompt or how many "
                    "calls come before it."
                )
            )
        return served


def _branches_of(calls: Sequence[Call]) -> Branches:
    return frozenset(pair for call in calls for pair in call.branch)


async def _settled(run: Callable[[], Awaitable[Any]]) -> tuple[Any, Exception | None]:
    try:
        return await run(), None
    except Exception as error:
        return None, error


def copy_of(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # It holds a lock or a file, so it can only be shared.
        return value
