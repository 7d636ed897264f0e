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
from dataclasses import dataclass, replace
from typing import Any

from jaxagents.errors import UserError
from jaxagents.generation import Completion, Request
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.scheduler import Pending, Scheduler
from jaxagents.rollout.setting import POLICY
from jaxagents.tree import Call, Place, Reply

Branches = frozenset[tuple[int, int]]
"""(fork, branch) pairs."""


@dataclass(frozen=True)
class Question:
    """One call as team code asked for it."""

    role: str
    request: Request
    stop: tuple[str, ...]
    trimmed: bool
    read: Callable[[Completion], Reply]


class Replay:
    """The calls and tool results of one tree."""

    def __init__(
        self,
        scheduler: Scheduler,
        plan: Plan,
        key: tuple,
        family: int,
        start_episode: Callable[[Branches], None],
    ) -> None:
        self.scheduler = scheduler
        self._plan, self._key, self._family = plan, key, family
        self._start_episode = start_episode
        self._started: set[Branches] = {frozenset()}
        self._served: dict[tuple[Place, Branches], tuple[Any, Any]] = {}
        self._turns: dict[Call, Counter[str]] = {}

    async def call(
        self, episode: Branches, place: Place, parents: Sequence[Call], question: Question
    ) -> Call:
        turns: Counter[str] = Counter()
        for parent in parents:
            turns |= self._turns[parent]
        inherited = _branches_of(parents)
        branches = self._fork(episode, inherited, question.role, turns, first=not parents)
        request = question.request

        def finish(completion: Completion) -> Call:
            wanted = branches != inherited or not self._plan.train_forks_only
            call = Call(
                question.role,
                question.read(completion),
                place,
                tuple(parents),
                tuple(sorted(branches)),
                trained=wanted and request.weights == POLICY,
                weights=request.weights,
                prompt=request.prompt,
                temperature=request.temperature,
                log_probs=tuple(completion.log_probs),
                entropies=tuple(completion.entropies),
                allowed=request.choices.along(completion.ids) if request.choices else (),
                trimmed=question.trimmed,
            )
            self._turns[call] = turns + Counter([question.role])
            return call

        def ask() -> Pending:
            identity = (self._key, place, sorted(pair for pair in branches if pair[1]))
            digest = hashlib.blake2b(repr(identity).encode(), digest_size=8).digest()
            seeded = replace(request, seed=int.from_bytes(digest), family=self._family)
            pending = Pending(seeded, finish)
            self.scheduler.request(identity, pending)
            return pending

        inputs = (request.prompt, request.max_tokens, request.choices, question.stop)
        pending = self._serve(place, branches, f"The call to {question.role!r}", inputs, ask)
        return await self.scheduler.wait_for(pending)

    async def use(
        self,
        place: Place,
        parents: Sequence[Call],
        name: str,
        arguments: str,
        run: Callable[[], Awaitable[Any]],
    ) -> Any:
        """A tool's result. Each episode gets its own copy, which it may change."""

        async def outcome() -> tuple[Any, Exception | None]:
            try:
                result = await run()
            except Exception as error:
                return None, error
            return _copy(result), None

        what = f"The use of {name!r}"
        task = self._serve(
            place, _branches_of(parents), what, arguments, lambda: self.scheduler.spawn(outcome())
        )
        result, error = await asyncio.shield(task)
        if error:
            raise error
        return _copy(result)

    def _fork(
        self, episode: Branches, branches: Branches, role: str, turns: Counter[str], first: bool
    ) -> Branches:
        """The branches of a new call. Starts the episodes that its forks give rise to."""
        mine = dict(episode)
        for index, fork in enumerate(self._plan.forks):
            if not (first if fork.role is None else (fork.role, fork.turn) == (role, turns[role])):
                continue
            # An episode that branched off beside this call only borrows it, and does not fork it.
            if index not in mine and episode <= branches:
                for branch in range(1, fork.width):
                    if (sibling := episode | {(index, branch)}) not in self._started:
                        self._started.add(sibling)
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


def _copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # It holds a lock or a file, so it can only be shared.
        return value
