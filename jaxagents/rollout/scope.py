"""Tracks one episode's way through its program: where each call stands, and what it depends on."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxagents.rollout.asking import Options, request_for
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.outages import CausedOutage
from jaxagents.rollout.replay import ONLY_CHILD, Branches, Replay, Sibling, Use, copy_of
from jaxagents.rollout.tools import blamed
from jaxagents.types.engine import Request
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Call, Episode, Place, Reply, ToolUse

if TYPE_CHECKING:
    from jaxagents.rollout.gateway.session import Session

_DEADLINE = "A deadline or a cancellation cut a call short."


class TooManyCalls(ActionError):
    """An episode went past a limit on its calls. It fails, whatever the team does next."""


@dataclass
class Scope:
    """A Scope does one thing after another. It is the team's function, or a gather's child.

    Attributes:
        prefix: What the place of everything in this scope begins with.
        latest: The calls so far that no later call of this scope depends on. By default they are
            the parents of its next call.
        count: How many places it has handed out.
        is_busy: Whether it is waiting for a call, a tool or a gather.
        sibling: Which of several parallel scopes it is, by which a fork may pick it.
    """

    prefix: Place = ()
    latest: list[Call] = field(default_factory=list)
    count: int = 0
    is_busy: bool = False
    sibling: Sibling = ONLY_CHILD


CURRENT: ContextVar[Scope] = ContextVar("scope")
"""This is the scope of the running asyncio task."""


@dataclass(eq=False, repr=False)
class EpisodeState:
    """Holds an episode while it runs, and makes the calls and tool uses that its `Team` asks for.

    Attributes:
        config: The settings of the team and its roles.
        replay: The episode's tree.
        branches: Which way the episode goes at each fork.
        is_judge: Whether this belongs to a judge of another episode. See `for_judge`.
        episode: The record of what it has done so far.
        outages: The message of each outage. Any one excludes the episode, even if it was caught.
        caused_outages: The outages that a reply is to blame for. Any one fails the episode.
        uses: The tool uses by place, which a rerun needs.
        closers: What closes each environment when the team's function ends.
        workspace_closers: What closes each workspace, once the reward has seen it.
        session: The episode's gateway, once the team has opened one.
        interrupt: Cancels the team's function.
        was_cut_short: Whether the team cancelled a call, a tool or a gather, as by a deadline.
        calls_asked: How many model calls it has asked for, in all of its scopes.
        has_ended: Whether the team's function has returned or raised.
    """

    config: RolloutConfig
    replay: Replay
    branches: Branches
    is_judge: bool = False
    episode: Episode = field(default_factory=Episode)
    outages: list[str] = field(default_factory=list)
    caused_outages: list[CausedOutage] = field(default_factory=list)
    uses: dict[Place, Use] = field(default_factory=dict)
    closers: list[Callable[[], Awaitable[Any]]] = field(default_factory=list)
    workspace_closers: list[Callable[[], Awaitable[Any]]] = field(default_factory=list)
    session: "Session | None" = None
    interrupt: Callable[[], Any] = lambda: None
    was_cut_short: bool = False
    calls_asked: int = 0
    has_ended: bool = False

    def for_judge(self, *purpose: str) -> "EpisodeState":
        """Returns the state for a judge of this episode, and puts the caller in a new scope.

        The judge's calls are no part of the episode and never fork, but its outages are the
        episode's. Judges with different `purpose`s get different seeds.
        """
        tree = self.replay
        key = (*tree.key, *purpose, repr(sorted(self.branches)))
        unforked = Replay(tree.scheduler, tree.config, tree.renderer, Plan(), key, tree.tree_index)
        unforked.tag, unforked.closers = tree.tag, self.closers
        judge = EpisodeState(self.config, unforked, frozenset(), is_judge=True)
        judge.outages, judge.caused_outages = self.outages, self.caused_outages
        judge.closers = judge.workspace_closers = self.closers
        CURRENT.set(Scope())
        return judge

    def request(self, role: str, prompt: Sequence[Any], options: Options) -> Request:
        """Returns the engine's request for a prompt to a role. It has no seed yet."""
        if self.is_judge and self.config.role(role).trained:
            raise self.replay.scheduler.user_error(
                f"A judge must not be trained. Set roles.{role}.weights to frozen or endpoint."
            )
        renderer = self.replay.renderer(self.config.vocabulary(role))
        return request_for(self.config, renderer, role, prompt, options)

    def refuse_race(self, scope: Scope | None) -> Scope:
        """Returns the scope if it is free, and stops the run if it is busy or missing."""
        if scope is None or scope.is_busy:
            raise self.replay.scheduler.user_error(
                "Two of the team's calls raced, or one outlived the team, so their order would "
                "depend on the clock. Use team.gather for parallel work, and give a tool that "
                "needs the team a `team` parameter."
            )
        return scope

    @contextmanager
    def _occupying(self, scope: Scope) -> Iterator[None]:
        """Marks a scope as busy. A cancellation meanwhile counts as an outage."""
        scope.is_busy = True
        try:
            yield
        except asyncio.CancelledError:
            if not self.session:  # A gateway's session tells for itself what was cut short.
                self.was_cut_short = True
                self.outages.append(_DEADLINE)
            raise
        finally:
            scope.is_busy = False

    def next_place(self, is_tool: bool = False) -> tuple[Scope, Place]:
        """Returns the caller's scope and its next place. Only tools behind a gateway may race."""
        scope = CURRENT.get(None)
        if not (is_tool and self.session and scope):
            scope = self.refuse_race(scope)
        if self.was_cut_short:  # From here on, it would not do what its other branches do.
            raise Outage(_DEADLINE)
        # The limit is for each scope, as a count over parallel scopes would depend on the clock.
        if scope.count >= self.config.max_calls:
            raise ActionError(
                f"The episode went past {self.config.max_calls} calls in one scope "
                "(rollout.max_calls)."
            )
        scope.count += 1
        return scope, (*scope.prefix, scope.count - 1)

    async def ask(self, request: Request, after: Sequence[Reply] | None) -> Reply:
        """Makes the next call of the caller's scope. `after` is as in `Team.ask`."""
        scope, place = self.next_place()
        parents = scope.latest if after is None else self._calls_of_replies(after)
        with self._occupying(scope):
            return (await self.call(scope, place, parents, request)).reply

    async def call(
        self,
        scope: Scope,
        place: Place,
        parents: Sequence[Call],
        request: Request,
        shown_place: Place = (),
    ) -> Call:
        """Gets a call from `Replay.call`, and adds it to the scope and to the episode."""
        self.calls_asked += 1
        self.refuse_too_many_calls()
        try:
            call = await self.replay.call(
                self.branches, place, parents, request, shown_place, scope.sibling
            )
        except (CausedOutage, Outage) as error:
            raise self._noted(error) from error.__cause__
        scope.latest = [*(earlier for earlier in scope.latest if earlier not in parents), call]
        self.episode.calls.append(call)
        return call

    def refuse_too_many_calls(self) -> None:
        """Fails an episode that has asked for more than `rollout.max_episode_calls`."""
        if self.calls_asked > (limit := self.config.max_episode_calls):
            raise TooManyCalls(f"The episode went past {limit} calls (rollout.max_episode_calls).")

    def calls_before_use(self, scope: Scope) -> Sequence[Call]:
        """Returns the calls that a scope's next tool use depends on.

        Behind a gateway, nothing says which those are, so they are all that have returned.
        """
        return list(self.episode.calls) if self.session else scope.latest

    def _calls_of_replies(self, replies: Sequence[Reply]) -> list[Call]:
        call_of = {call.reply: call for call in self.episode.calls}
        if not all(isinstance(reply, Reply) and reply in call_of for reply in replies):
            raise UserError("`after` takes replies from earlier in the same episode.")
        return [call_of[reply] for reply in dict.fromkeys(replies)]

    async def use(
        self, scope: Scope, place: Place, use: Use, unwrap_step: Callable[[Any], Any] | None = None
    ) -> Any:
        """Returns a tool's result, whether the tool ran or was served, and records the use.

        An environment passes `unwrap_step`, which takes its record of a step to the step's result.
        """
        record = partial(ToolUse, use.name, arguments=use.arguments, secrets=use.secrets)
        try:
            watched = self.session.watching(use) if self.session else self._occupying(scope)
            if self.session:
                place = self.session.conversation.place_of(use)
            with watched:
                parents = self.calls_before_use(scope)
                result = await self.replay.use(self.branches, place, parents, use)
            result = unwrap_step(result) if unwrap_step else result
        except (ActionError, Outage) as error:
            self.episode.tools.append(record(place, error=str(error)))
            raise self._noted(error) from error.__cause__
        except UserError as error:
            raise self.replay.scheduler.crash(error) from None
        self.uses[place] = use
        pure = not (unwrap_step or use.asked_roles)
        self.episode.tools.append(record(place, result=copy_of(result), pure=pure))
        return result

    def _noted(self, error: Exception) -> Exception:
        """Returns the error to raise, and keeps any that decides the status even if caught."""
        if isinstance(error, CausedOutage) and not (self.episode.calls or self.is_judge):
            error = error.outage  # There is no reply yet to blame.
        if isinstance(error, Outage):
            self.outages.append(str(error))
        elif isinstance(error, CausedOutage):
            self.caused_outages.append(error)
        return error

    async def without_deadline(
        self, function: Callable[..., Awaitable], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs a tool or a reward that asks roles. It waits for the sampler, so has no deadline."""
        try:
            return await function(*args, **kwargs)
        except Outage as error:
            self._noted(error)
            raise
        except (ActionError, UserError):
            raise
        except (Exception, SystemExit) as error:
            raise self._noted(blamed(function, error)) from error

    async def gather(
        self, children: Sequence[Coroutine], siblings: Sequence[Sibling] = ()
    ) -> list[Any]:
        """Runs each child in a scope of its own, and returns their results or the first error.

        By default the children are each other's `siblings`.
        """
        try:
            scope, place = self.next_place()
        except BaseException:
            for child in children:
                child.close()  # Otherwise Python warns that it was never awaited.
            raise
        if not children:
            return []
        scheduler, unfinished = self.replay.scheduler, len(children)
        siblings = siblings or [Sibling(n, unfinished, scope.latest) for n in range(unfinished)]
        scopes = [Scope((*place, n), scope.latest, sibling=s) for n, s in enumerate(siblings)]

        async def run_child(child: Awaitable[Any], child_scope: Scope) -> Any:
            nonlocal unfinished
            CURRENT.set(child_scope)
            try:
                result = await child
                self.refuse_race(child_scope)
                return result
            finally:
                unfinished -= 1
                if unfinished:  # The last child hands its count to the parent, which runs next.
                    scheduler.count_running(-1)

        scheduler.count_running(len(children) - 1)
        tasks = [scheduler.spawn(run_child(*pair)) for pair in zip(children, scopes, strict=True)]
        # Every child runs to its end, so that an error does not cut its siblings off by the clock.
        with self._occupying(scope):
            await asyncio.gather(*tasks, return_exceptions=True)
        # The next call depends on each child's latest calls, but for those that a sibling built on.
        built_on = {call for child in scopes for call in scope.latest if call not in child.latest}
        latest = dict.fromkeys(call for child in scopes for call in child.latest)
        scope.latest = [call for call in latest if call not in built_on]
        return [task.result() for task in tasks]
