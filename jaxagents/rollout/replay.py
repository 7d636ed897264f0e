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
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from jaxagents.config.roles import ENDPOINT
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.outages import RateLimited
from jaxagents.rollout.scheduler import Pending, Scheduler
from jaxagents.rollout.tool_state import ToolState
from jaxagents.text.rendering import Renderer
from jaxagents.text.replies import read_reply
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


@dataclass(eq=False)
class Use:
    """One episode's use of a tool. If it is the one that runs, others may be served from it."""

    name: str
    arguments: str
    run: Callable[[], Awaitable[Any]]
    state: ToolState | None = None
    asked_roles: bool = False
    """Whether the episode's gateway had a request while it ran. The tool may then be the agent."""


class _Running(NamedTuple):
    use: Use
    task: asyncio.Task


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
        start_episode: Callable[[Branches], Any] = lambda branches: None,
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
            turn = self._trained_among(turns)
            branches |= {pair for pair in episode if pair[0] == turn}

        def finish(done: Completion) -> Call:
            wanted = branches != inherited or not self.plan.train_forks_only
            template = self.config.template(request.role, bool(request.tools))
            call = Call(
                request.role,
                read_reply(template, self._seeded(request, place, branches)[1], done),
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
                raise (RateLimited if done.rate_limited else Outage)(done.error)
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
            tries = partial(
                self.with_retries, (role.url, role.model), ask_endpoint, _is_worth_retrying
            )
            return self.scheduler.spawn(_settled(tries))
        pending = Pending(request, checked)
        self.scheduler.request((identity, self.tag), pending)
        return pending

    async def with_retries(
        self,
        service: Hashable,
        attempt: Callable[[], Awaitable[Any]],
        may_repeat: Callable[[Outage], bool] = lambda outage: True,
    ) -> Any:
        """Makes a call as `Retries.call` does, or just once if the episode is not scored."""
        if not self.config.is_scored:
            return await attempt()
        return await self.scheduler.retries.call(service, attempt, may_repeat)

    async def use(self, place: Place, parents: Sequence[Call], use: Use) -> Any:
        """Returns a tool's result. Each episode gets its own copy, which it may change."""

        async def copied() -> Any:
            return copy_of(await use.run())

        def start() -> _Running:
            return _Running(use, self.scheduler.spawn(_settled(copied)))

        what = f"The use of {use.name!r}"
        ran, task = self._serve(place, _branches_of(parents), what, use.arguments, start)
        if ran is not use and not ran.asked_roles:
            with suppress(Exception):
                await self._result_of(task)
        if ran is not use and ran.asked_roles:  # Its model calls belong to the other episode.
            return await use.run()
        self._refuse_missed_state(ran, use)
        use.state = ran.state  # A rerun of this episode is served what that one changed.
        return copy_of(await self._result_of(task))

    def _refuse_missed_state(self, ran: Use, served: Use) -> None:
        if ran is served or not (ran.state and served.state):
            return
        if (missed := ran.state.missed_by(served.state)) is not None:
            what = "variable" if isinstance(missed, CellType) else type(missed).__name__
            message = (
                f"The tool {ran.name!r} keeps state in a {what} that the episode made. A branch is "
                "served the tool's result, so its own copy would miss that call. Open what has "
                "state with team.env, and make a client with none outside the team's function."
            )
            raise self.scheduler.crash(UserError(message))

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
        mine, role = dict(episode), origin.role
        first = self.config.role(role).trained and not self._trained_among(turns)
        if not self.config.trains_a_role:
            first = not origin.parents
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

    def _trained_among(self, turns: Counter[str]) -> int:
        return sum(count for role, count in turns.items() if self.config.role(role).trained)

    def abandon(self) -> None:
        """Stops this tree's calls and tools, as no episode will read their results."""
        for _, served in self._served.values():
            work = served.task if isinstance(served, _Running) else served
            if isinstance(work, Pending):
                self.scheduler.abandon(work)
            elif isinstance(work, asyncio.Task):
                work.cancel()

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


def _is_worth_retrying(outage: Outage) -> bool:
    """Says whether to try an endpoint again, which is after any outage but a rate limit.

    An endpoint has already waited for its rate limit, for as long as it may.
    """
    return not isinstance(outage, RateLimited)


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
