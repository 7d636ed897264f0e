"""One episode's position in its program: scopes, places, and what each call depends on."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxagents.rollout.asking import Options, request_for
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.outages import CausedOutage
from jaxagents.rollout.replay import Branches, Replay, Use, copy_of
from jaxagents.rollout.tools import blamed
from jaxagents.types.engine import Request
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Call, Episode, Place, Reply, ToolUse

if TYPE_CHECKING:
    from jaxagents.rollout.gateway.session import Session

_RACE = (
    "Two of the team's calls raced, or one outlived the team, so their order would depend on the "
    "clock. Use team.gather for parallel work, and give a tool that needs the team a `team` "
    "parameter."
)
_DEADLINE = "A deadline or a cancellation cut a call short."


@dataclass
class Scope:
    """A sequence of operations: the team's function, or one child of a gather."""

    prefix: Place = ()
    latest: list[Call] = field(default_factory=list)
    """The calls so far that no later one in this scope depends on."""
    count: int = 0
    is_busy: bool = False


CURRENT: ContextVar[Scope] = ContextVar("scope")


class EpisodeState:
    def __init__(
        self, config: RolloutConfig, replay: Replay, branches: Branches, aside: bool = False
    ) -> None:
        self.config, self.replay, self.branches, self.aside = config, replay, branches, aside
        self.episode = Episode()
        self.outages: list[str] = []
        self.caused_outages: list[CausedOutage] = []
        self.uses: dict[Place, Use] = {}
        self.closers: list[Callable[[], Awaitable[Any]]] = []
        self.session: Session | None = None
        self.interrupt: Callable[[], Any] = lambda: None
        """Cancels the team's function."""
        self.was_cut_short = False

    def step_aside(self, *purpose: str) -> "EpisodeState":
        """For a judge of this episode, whose calls are no part of it. Its outages are."""
        replay = self.replay
        key = (*replay.key, *purpose, repr(sorted(self.branches)))
        unforked = Replay(
            replay.scheduler, self.config, replay.renderer, Plan(), key, replay.tree_index
        )
        state = EpisodeState(self.config, unforked, frozenset(), aside=True)
        unforked.tag = replay.tag
        state.outages, state.closers = self.outages, self.closers
        state.caused_outages = self.caused_outages
        CURRENT.set(Scope())
        return state

    def request(self, role: str, prompt: Sequence[Any], options: Options) -> Request:
        config, replay = self.config, self.replay
        if config.role(role).trained and self.aside:
            message = (
                f"A judge must not be trained. Set roles.{role}.weights to frozen or endpoint."
            )
            raise replay.scheduler.crash(UserError(message))
        return request_for(config, replay.renderer(config.vocabulary(role)), role, prompt, options)

    def refuse_race(self, scope: Scope | None) -> Scope:
        if scope is None or scope.is_busy:
            raise self.replay.scheduler.crash(UserError(_RACE))
        return scope

    @contextmanager
    def _occupying(self, scope: Scope) -> Iterator[None]:
        scope.is_busy = True
        try:
            yield
        except asyncio.CancelledError:
            if not self.session:  # What is cut short there, the session knows.
                self.was_cut_short = True
                self.outages.append(_DEADLINE)
            raise
        finally:
            scope.is_busy = False

    def next_place(self, shared: bool = True) -> tuple[Scope, Place]:
        """Returns the scope and its next place. Behind a gateway, what is not `shared` may race."""
        scope = CURRENT.get(None)
        if shared or not (self.session and scope):
            scope = self.refuse_race(scope)
        if self.was_cut_short:  # It would go on otherwise than its other branches do.
            raise Outage(_DEADLINE)
        # Counted in each scope, as a count over parallel scopes would depend on the clock.
        if scope.count >= self.config.max_calls:
            raise ActionError(f"The episode went past {self.config.max_calls} calls.")
        scope.count += 1
        return scope, (*scope.prefix, scope.count - 1)

    async def ask(self, request: Request, after: Sequence[Reply] | None) -> Reply:
        scope, place = self.next_place()
        parents = scope.latest if after is None else self._calls_behind(after)
        with self._occupying(scope):
            return (await self.call(scope, place, parents, request)).reply

    async def call(
        self,
        scope: Scope,
        place: Place,
        parents: Sequence[Call],
        request: Request,
        shown: Place = (),
    ) -> Call:
        try:
            call = await self.replay.call(self.branches, place, parents, request, shown)
        except (CausedOutage, Outage) as error:
            raise self._noted(error) from error.__cause__
        scope.latest = [*(earlier for earlier in scope.latest if earlier not in parents), call]
        self.episode.calls.append(call)
        return call

    def _calls_behind(self, replies: Sequence[Reply]) -> list[Call]:
        call_of = {call.reply: call for call in self.episode.calls}
        if not all(isinstance(reply, Reply) and reply in call_of for reply in replies):
            raise UserError("`after` takes replies from earlier in the same episode.")
        return [call_of[reply] for reply in dict.fromkeys(replies)]

    async def use(
        self,
        scope: Scope,
        place: Place,
        use: Use,
        unwrap: Callable[[Any], Any] | None = None,
        secrets: tuple[str, ...] = (),
    ) -> Any:
        """Runs a tool or has it served, and notes that in the episode.

        `unwrap` is for an environment's step, whose result depends on its earlier steps.
        """
        record = partial(ToolUse, use.name, arguments=use.arguments, secrets=secrets)
        try:
            if not self.session:
                with self._occupying(scope):
                    result = await self.replay.use(place, scope.latest, use)
            elif unwrap:  # An agent's branch takes its environment through the same steps.
                with self.session.watching(use):
                    result = await use.run()
            else:
                place = self.session.place_of(use)
                with self.session.watching(use):
                    result = await self.replay.use(place, list(self.episode.calls), use)
            result = unwrap(result) if unwrap else result
        except (ActionError, Outage) as error:
            self.episode.tools.append(record(place, error=str(error)))
            raise self._noted(error) from error.__cause__
        except UserError as error:
            raise self.replay.scheduler.crash(error) from None
        self.uses[place] = use
        pure = not (unwrap or use.asked_roles)
        self.episode.tools.append(record(place, result=copy_of(result), pure=pure))
        return result

    def _noted(self, error: Exception) -> Exception:
        """Returns the error to raise, and keeps any that decides the status even if caught."""
        if isinstance(error, CausedOutage) and not (self.episode.calls or self.aside):
            error = error.outage  # There is no reply yet to blame.
        if isinstance(error, Outage):
            self.outages.append(str(error))
        elif isinstance(error, CausedOutage):
            self.caused_outages.append(error)
        return error

    async def without_deadline(
        self, function: Callable[..., Awaitable], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs a tool or a reward that asks roles, and so waits for the sampler."""
        try:
            return await function(*args, **kwargs)
        except Outage as error:
            self.outages.append(str(error))
            raise
        except (ActionError, UserError):
            raise
        except (Exception, SystemExit) as error:
            found = blamed(function, error)
            if isinstance(found, Outage):
                self.outages.append(str(found))
            raise found from error

    async def gather(self, children: Sequence[Awaitable[Any]]) -> list[Any]:
        scope, place = self.next_place()
        if not children:
            return []
        scheduler, left = self.replay.scheduler, len(children)
        scopes = [Scope((*place, index), scope.latest) for index in range(left)]

        async def run_child(child: Awaitable[Any], own: Scope) -> Any:
            nonlocal left
            CURRENT.set(own)
            try:
                result = await child
                self.refuse_race(own)
                return result
            finally:
                left -= 1
                if left:  # The last child hands its count to the parent, which runs next.
                    scheduler.count_running(-1)

        scheduler.count_running(len(children) - 1)
        tasks = [scheduler.spawn(run_child(*pair)) for pair in zip(children, scopes, strict=True)]
        # Every child runs to its end, so that an error does not cut its siblings off by the clock.
        with self._occupying(scope):
            results = await asyncio.gather(*tasks, return_exceptions=True)
        consumed = {call for own in scopes for call in scope.latest if call not in own.latest}
        joined = dict.fromkeys(call for own in scopes for call in own.latest)
        scope.latest = [call for call in joined if call not in consumed]
        for task in tasks:
            task.result()
        return list(results)
