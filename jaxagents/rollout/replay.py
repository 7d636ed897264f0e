"""Forks an episode by replay: the team's function runs again, and is served its earlier calls.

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
from dataclasses import dataclass, field, replace
from functools import partial
from types import CellType
from typing import Any, Literal, NamedTuple

from jaxagents.config.roles import ENDPOINT
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.outages import RateLimited
from jaxagents.rollout.scheduler import Pending, Scheduler
from jaxagents.rollout.state.missed_state import ToolState
from jaxagents.rollout.uncertainty import LeastSure
from jaxagents.text.rendering import Renderer
from jaxagents.text.replies import read_reply
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.engine import Completion, Request
from jaxagents.types.errors import Outage
from jaxagents.types.tree import Call, Place

Branches = frozenset[tuple[int, int]]
"""Branches are (fork, branch) pairs, which say which way an episode or a call went at each fork.

A fork is an index into `Plan.forks` or `Plan.least_sure`, or with `Plan.best_of` the number of a
turn. An episode with no pair for a fork takes its branch 0, so the first has no pairs at all.
"""


class Sibling(NamedTuple):
    """Says which of several parallel scopes, or of a reply's sub-agents, a scope is."""

    number: int = 0
    out_of: int = 1
    after: Sequence[Call] = ()
    """These are the calls that it began after. Its own turns are counted from there."""


ONLY_CHILD = Sibling()
_NO_INDEX_YET = -1
"""This stands for the forks of `Plan.least_sure` while their places are still open."""

Finish = Callable[[Completion], Call]
"""A Finish turns the completion of one request into its call."""

StartedCall = Pending | asyncio.Task | Call
"""A started call waits for the engine, or waits for an endpoint, or is there already."""


class Origin(NamedTuple):
    """An Origin describes the call at which an episode branched off."""

    role: str
    place: Place
    parents: Sequence[Call]
    sibling: Sibling = ONLY_CHILD


@dataclass(eq=False)
class Use:
    """A Use is one episode's wish to run a tool. If it does run, others may be served its result.

    Attributes:
        name: The tool's name.
        arguments: Its arguments, from `describe`. An episode that is served must have the same.
        run: Runs the tool, with its deadline and its retries.
        secrets: The keys and passwords among the arguments.
        state: The objects that the tool can reach, if another episode may be served its result.
        asked_roles: Whether the episode's gateway got a request while the tool ran. The tool may
            then be the agent itself.
        lineage: For a step of an environment, a digest of the steps before it.
        in_a_rerun: What a counterfactual or a probe does with a step. It may `run` it anew, run it
            but `keep` the first result, which may hold a time, or `refuse` to take it again.
        task: Where `run` runs, if this use was the first at its place in the tree.
    """

    name: str
    arguments: str
    run: Callable[[], Awaitable[Any]]
    secrets: tuple[str, ...]
    state: ToolState | None = None
    asked_roles: bool = False
    lineage: str = ""
    in_a_rerun: Literal["run", "keep", "refuse"] = "run"
    task: asyncio.Task | None = None


@dataclass(eq=False, repr=False)
class Replay:
    """A Replay holds the calls and tool results of one tree, and serves them to its episodes.

    Attributes:
        scheduler: Samples the calls of all the batch's trees.
        config: The settings of the team and its roles.
        renderer: Returns this tree's prompt renderer for a vocabulary.
        plan: Where the tree forks.
        key: What the seeds of the tree's calls derive from.
        tree_index: The tree's position in its batch.
        start_episode: Starts another run of the team's function, on the branches that it is given.
        tag: Orders this replay's requests among those of others that have the same key.
        origins: The call at which each later episode branched off.
        places: The place by which each call is known here. Behind a gateway, that is not its
            `Call.place`.
        turn_of: With `Plan.best_of`, the turn of each call of a trained role. That is how many
            such calls lie on the way to it.
        least_sure: With `Plan.least_sure`, the calls at which the tree will fork.
        closers: What frees each snapshot and closes each environment once the tree has ended.
    """

    scheduler: Scheduler
    config: RolloutConfig
    renderer: Callable[[Vocabulary], Renderer]
    plan: Plan
    key: tuple
    tree_index: int
    start_episode: Callable[[Branches], Any] = lambda branches: None
    tag: tuple[str, ...] = ()
    origins: dict[Branches, Origin] = field(default_factory=dict, init=False)
    places: dict[Call, Place] = field(default_factory=dict, init=False)
    turn_of: dict[Call, int] = field(default_factory=dict, init=False)
    least_sure: LeastSure = field(init=False)
    closers: list[Callable[[], Awaitable[Any]]] = field(default_factory=list, init=False)
    _started: dict[tuple[Place, Branches], tuple] = field(default_factory=dict, init=False)
    """This holds each call or use that has been started, after the inputs that it was given."""
    _turns_up_to: dict[Call, Counter[str]] = field(default_factory=dict, init=False)
    """This counts, by role, the calls on the way to each call, with that call itself."""
    _latest_turn: dict[Call, int] = field(default_factory=dict, init=False)
    """This is the highest `turn_of` on the way to each call, with that call itself."""

    def __post_init__(self) -> None:
        self.least_sure = LeastSure(len(self.plan.least_sure))

    async def call(
        self,
        episode_branches: Branches,
        place: Place,
        parents: Sequence[Call],
        request: Request,
        shown_place: Place = (),
        sibling: Sibling = ONLY_CHILD,
    ) -> Call:
        """Returns an episode's call at `place`. It is sampled unless the tree already has it.

        `shown_place` becomes `Call.place`, if that should differ from the place it is known by.
        """
        turns = self._turns_before(parents)
        inherited = self._inherited(episode_branches, parents)
        origin = Origin(request.role, place, parents, sibling)
        branches = self._fork(episode_branches, inherited, origin, turns)
        turn = None
        if self.plan.best_of and self.config.role(request.role).trained:
            turn = self._trained_among(turns)
            branches |= {(fork, branch) for fork, branch in episode_branches if fork == turn}
        if self.plan.least_sure and episode_branches:
            is_its_fork = self.origins[episode_branches].place == place
            branches |= episode_branches if is_its_fork else frozenset()

        def finish(completion: Completion) -> Call:
            plan_trains_it = branches != inherited or not self.plan.train_forks_only
            template = self.config.template(request.role, bool(request.tools))
            seeded = self._seeded(request, self._identity(place, branches))
            constraint = request.choices or request.grammar
            call = Call(
                request.role,
                read_reply(template, seeded, completion),
                shown_place or place,
                tuple(parents),
                tuple(sorted(branches)),
                trained=plan_trains_it and self.config.role(request.role).trained,
                weights=request.weights,
                version=self.config.version,
                prompt=request.prompt,
                temperature=request.temperature,
                log_probs=tuple(completion.log_probs),
                entropies=tuple(completion.entropies),
                allowed=constraint.along(completion.ids) if constraint else (),
                trimmed=request.trimmed,
                inputs=request.inputs,
                kept=tuple(completion.kept) if request.top_k or request.top_p < 1 else (),
                routes=tuple(completion.routes),
            )
            self._turns_up_to[call] = turns + Counter([request.role])
            self._latest_turn[call] = max([turn or 0, *map(self._latest_turn.__getitem__, parents)])
            self.places[call] = place
            if turn is not None:
                self.turn_of[call] = turn
            if self.plan.least_sure:
                self.least_sure.add(call, is_of_first_episode=not episode_branches)
            return call

        start = partial(self.start_call, place, branches, request, finish)
        what = f"The call to {request.role!r}"
        started = self._once(place, branches, what, request.inputs, start)
        if isinstance(started, Pending):
            return await self.scheduler.wait_for(started)
        return started if isinstance(started, Call) else await self._result_of(started)

    def start_call(
        self, place: Place, branches: Branches, request: Request, finish: Finish, salt: tuple = ()
    ) -> StartedCall:
        """Sends a new call to the engine or to its role's endpoint. A `salt` changes its seed."""
        identity = self._identity(place, branches) + salt
        request = self._seeded(request, identity)
        role = self.config.role(request.role)

        def check_and_finish(completion: Completion) -> Call:
            if completion.error:
                raise (RateLimited if completion.rate_limited else Outage)(completion.error)
            ids, log_probs, entropies = completion.ids, completion.log_probs, completion.entropies
            if role.trained and not 0 < len(ids) == len(log_probs) == len(entropies):
                raise self.scheduler.user_error(
                    f"{request.role!r} is trained, so its engine must give ids, "
                    f"and a log-prob and an entropy for each."
                )
            return finish(completion)

        async def ask_endpoint() -> Call:
            timeout = self.config.tool_timeout
            return check_and_finish(await self.scheduler.ask_endpoint(role, timeout, request))

        if role.weights == ENDPOINT:
            server = (role.url, role.model)
            ask = partial(self.with_retries, server, ask_endpoint, _is_worth_retrying)
            return self.scheduler.spawn(_settled(ask))
        return self.scheduler.queue(Pending(request, (identity, self.tag), check_and_finish))

    def _identity(self, place: Place, branches: Branches) -> tuple:
        """Returns what names a call in its run. Branch 0 is named as if there were no fork."""
        return self.key, place, sorted((fork, branch) for fork, branch in branches if branch)

    def _seeded(self, request: Request, identity: tuple) -> Request:
        seed = int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest())
        return replace(request, seed=seed, tree_index=self.tree_index)

    def _fork(
        self, episode_branches: Branches, branches: Branches, origin: Origin, turns: Counter[str]
    ) -> Branches:
        """Returns a new call's branches, and starts the other episodes of any fork at that call.

        `branches` are those of its parents, and `turns` counts the calls on the way to it by role.
        """
        branch_at = dict(episode_branches)
        is_first = self.config.role(origin.role).trained and not self._trained_among(turns)
        if not self.config.trains_a_role:
            is_first = not origin.parents
        for index, fork in enumerate(self.plan.forks):
            is_named, turn = fork.role == origin.role, turns[origin.role]
            if fork.sibling is not None:
                is_named &= fork.sibling % origin.sibling.out_of == origin.sibling.number
                turn -= self._turns_before(origin.sibling.after)[origin.role]
            is_named &= fork.turn == turn
            if not (is_first if fork.role is None else is_named):
                continue
            # An episode that branched off beside this call only borrows it, and does not fork it.
            if index not in branch_at and episode_branches <= branches:
                for branch in range(1, fork.width):
                    if (branched := episode_branches | {(index, branch)}) not in self.origins:
                        self.origins[branched] = origin
                        self.start_episode(branched)
            branches |= {(index, branch_at.get(index, 0))}
        return branches

    def _inherited(self, episode_branches: Branches, parents: Sequence[Call]) -> Branches:
        """Returns the branches of what follows these calls. Independent episodes share nothing."""
        if self.plan.independent:
            return episode_branches
        return frozenset(pair for call in parents for pair in call.branch)

    def forks_before(self, episode_branches: Branches, parents: Sequence[Call]) -> Branches:
        """Returns the branches of what follows these calls, at the forks that other episodes take.

        If this differs between two steps of an environment, others start from the state between.
        """
        branches = self._inherited(episode_branches, parents)
        if self.plan.forks:
            return frozenset(pair for pair in branches if self.plan.forks[pair[0]].width > 1)
        if self.plan.best_of > 1:  # The next turn will fork too, if this candidate proves the best.
            turn = max(fork for fork, _ in episode_branches)
            if any(self._latest_turn[call] > turn for call in parents):
                branches |= {(turn + 1, 0)}
        if candidates := self.least_sure.candidates_before(parents):
            branches |= {(_NO_INDEX_YET, len(candidates))}
        return branches

    def _turns_before(self, parents: Sequence[Call]) -> Counter[str]:
        turns: Counter[str] = Counter()
        for parent in parents:
            turns |= self._turns_up_to[parent]
        return turns

    def _trained_among(self, turns: Counter[str]) -> int:
        return sum(count for role, count in turns.items() if self.config.role(role).trained)

    async def use(
        self, episode_branches: Branches, place: Place, parents: Sequence[Call], use: Use
    ) -> Any:
        """Returns a tool's result. The tool runs unless the tree already has that result.

        Each episode gets a copy of its own, which it may change.
        """

        async def run_and_copy() -> Any:
            return copy_of(await use.run())

        def start() -> Use:
            use.task = self.scheduler.spawn(_settled(run_and_copy))
            return use

        what = f"The use of {use.name!r}"
        branches = self._inherited(episode_branches, parents)
        first = self._once(place, branches, what, use.arguments, start)
        if first is not use:
            if not first.asked_roles:  # It may still ask one, which shows only once it has ended.
                with suppress(Exception):
                    await self._result_of(first.task)
            if first.asked_roles:  # Its model calls belong to the other episode.
                return await use.run()
            self.refuse_missed_state(first, use)
            use.state = first.state  # A rerun of this episode must know what the tool changed.
        return copy_of(await self._result_of(first.task))

    def refuse_missed_state(self, first: Use, served: Use) -> None:
        """Stops the run if `first` kept state in an object of which `served` has its own copy."""
        if not (first.state and served.state):
            return
        if (missed := first.state.missed_by(served.state)) is not None:
            what = "variable" if isinstance(missed, CellType) else type(missed).__name__
            raise self.scheduler.user_error(
                f"The tool {first.name!r} keeps state in a {what} that the episode made. A branch "
                "is served the tool's result, so its own copy would miss that call. Open what has "
                "state with team.env, and make a client with none outside the team's function."
            )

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

    async def close(self) -> None:
        """Frees the tree's snapshots, and closes the environments that no episode has closed."""
        while self.closers:
            await self.closers.pop()()

    def abandon(self) -> None:
        """Stops this tree's calls and tools, as no episode will read their results."""
        for _, started in self._started.values():
            work = started.task if isinstance(started, Use) else started
            if isinstance(work, Pending):
                self.scheduler.abandon(work)
            elif isinstance(work, asyncio.Task):
                work.cancel()

    def _once(
        self, place: Place, branches: Branches, what: str, inputs: Any, start: Callable[[], Any]
    ) -> Any:
        """Calls `start` for the first episode to arrive here, and returns its result to each one.

        The run stops if a later episode comes with other inputs. `what` opens that error's text.
        """
        if (place, branches) not in self._started:
            self._started[place, branches] = ((what, inputs), start())
        first_inputs, started = self._started[place, branches]
        if first_inputs != (what, inputs):
            where = ".".join(map(str, place))
            raise self.scheduler.user_error(
                f"{what} at place {where} got other inputs when the team was replayed, so the "
                "team is not deterministic. Move randomness, clocks and shared state into a "
                "tool. With `after`, list every reply that decides the prompt or how many "
                "calls come before it. A team that cannot be replayed needs "
                "branching.rule=independent."
            )
        return started

    async def _result_of(self, task: asyncio.Task) -> Any:
        """Waits for a task of `_settled`, which goes on for other episodes if this one stops."""
        waiting = asyncio.shield(task)
        result, error = await (waiting if task.done() else self.scheduler.outside(waiting))
        if error:
            raise error
        return result


def _is_worth_retrying(outage: Outage) -> bool:
    """Says whether to try an endpoint again, which is after any outage but a rate limit.

    An endpoint has already waited for its rate limit, for as long as it may.
    """
    return not isinstance(outage, RateLimited)


async def _settled(run: Callable[[], Awaitable[Any]]) -> tuple[Any, Exception | None]:
    """Returns `(result, error)`, so that asyncio does not warn of an error that nobody awaits."""
    try:
        return await run(), None
    except Exception as error:
        return None, error


def copy_of(value: Any) -> Any:
    """Returns a deep copy, or the value itself if it holds a lock or a file, which cannot copy."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value
